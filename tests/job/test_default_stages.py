"""End-to-end tests of the default stages. No unsupervised stage may drop a predictive column."""

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import PipelineModel

from tests.job.conftest import create_churn_table, load_selection

pytestmark = pytest.mark.slow


def fit_table(sparkfs, table, options=""):
    """Return the content of selection.json, and the log."""
    table.to_parquet(sparkfs.directory / "table.parquet")
    captured = sparkfs(f"fit --input @table.parquet --label y --output @out --overwrite {options}")
    return load_selection(sparkfs.directory / "out"), captured.err


def test_both_terms_of_a_difference_are_selected(sparkfs, on_both_paths):
    rng = np.random.default_rng(0)
    before, difference, noise = rng.normal(size=(3, 20_000))
    table = pd.DataFrame({"before": before, "after": before + 0.25 * difference, "noise": noise})
    table["y"] = 2 * difference + rng.logistic(size=len(table)) > 0
    assert fit_table(sparkfs, table)[0]["selected"] == ["before", "after"]


def test_no_signal_is_dropped_for_its_name_or_for_a_correlation(sparkfs, on_both_paths):
    rng = np.random.default_rng(0)
    actual, error, star, noise = rng.normal(size=(4, 3000))
    table = pd.DataFrame(
        {
            "customer": rng.normal(size=3000),
            "estimate": actual + 0.4 * error,
            "incomplete": np.where(rng.uniform(size=3000) < 0.4, np.nan, actual),
            "actual": actual,
            "duplicate": 2 * actual,
            "lap_time": rng.integers(40_000, 48_001, 3000),
            "cpu_time": rng.integers(10**9, 2 * 10**9, 3000),
            "*": star,
        }
    )
    table["y"] = 3 * actual + table.lap_time / 2300 + table.cpu_time / 3e8 + star + 0.5 * noise
    result, log = fit_table(sparkfs, table, "--id customer --holdout 0.2")
    assert {"actual", "lap_time", "cpu_time", "*"} <= set(result["selected"])
    assert result["reasons"]["duplicate"].startswith("Redundant with 'actual'")
    # The noise limits R² to 0.98. With estimate instead of actual, the limit is 0.88.
    assert result["holdout"]["survivors"] > 0.95
    assert "Kept, but may be a date: 'cpu_time'." in log
    assert "customer" not in result["reasons"]

    sparkfs("apply --model @out --input @table.parquet --output @narrow")
    columns = pd.read_parquet(sparkfs.directory / "narrow").columns.tolist()
    assert columns == ["customer", *result["selected"], "y"]


@pytest.mark.filterwarnings("ignore::UserWarning")  # The job logs the selectors' warnings.
def test_an_id_that_predicts_the_label_is_reported_and_can_be_kept(sparkfs, on_both_paths):
    rng = np.random.default_rng(0)
    position = rng.permutation(3000) + 1
    table = pd.DataFrame({"search_position": position, "noise": rng.normal(size=3000)})
    table["y"] = 3 - position / 500 + rng.logistic(size=3000) > 0
    result, log = fit_table(sparkfs, table, "--keep search_position")
    assert result["selected"] == ["search_position"]

    result, log = fit_table(sparkfs, table)
    assert result["reasons"]["search_position"].startswith("Identifier")
    assert log.count("Cannot use 'search_position'") == 1
    assert "To keep an unusable column, name it in --keep" in log
    (warning,) = (line for line in log.splitlines() if "WARNING" in line and "search_pos" in line)
    assert "keepCols" in warning
    assert "label 'y'" in warning


@pytest.mark.parametrize("format", ["csv", "json", "parquet"])
def test_apply_passes_detected_ids_and_dates_through_without_requiring_them(sparkfs, format):
    def write_table(table, name):
        options = {"orient": "records", "lines": True} if format == "json" else {"index": False}
        getattr(table, f"to_{format}")(sparkfs.directory / f"{name}.{format}", **options)

    def apply_model(table, name):
        write_table(table, name)
        sparkfs(f"apply --model @out --input @{name}.{format} --output @{name}_output")
        return pd.read_parquet(sparkfs.directory / f"{name}_output")

    days = pd.date_range("2023-01-01", periods=400).strftime("%d/%m/%Y")
    table = create_churn_table().drop(columns="months").assign(row_id=range(400), day=days)
    write_table(table, "train")
    sparkfs(f"fit --input @train.{format} --label churn --output @out")
    assert load_selection(sparkfs.directory / "out")["ranked"] == ["tenure", "plan"]

    # In CSV, a key that was an integer in the fit may later have leading zeros.
    batch = table.assign(row_id=table.customer_id) if format == "csv" else table
    expected = batch.drop(columns="noise")
    pd.testing.assert_frame_equal(apply_model(batch, "full"), expected, check_like=True)
    features = table[["tenure", "plan"]]
    actual = apply_model(features, "features").dropna(axis=1, how="all")
    pd.testing.assert_frame_equal(actual, features, check_like=True)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_table_without_a_usable_column_is_reported(sparkfs):
    table = pd.DataFrame({"row_id": range(300), "constant": 1, "y": np.arange(300) % 2})
    result, log = fit_table(sparkfs, table)
    assert (result["selected"], result["dropped"]) == ([], ["row_id", "constant"])
    assert "selected none of the candidates" in log


def create_seasonal_table(row_count=2190):
    """Six rows a day in 2023, of 30 shops that span the year. `rolling_mean` is seasonal."""
    rng = np.random.default_rng(0)
    days = pd.date_range("2023-01-01", "2023-12-31").repeat(6)
    price, error, noise = rng.normal(size=(3, row_count))
    rolling_mean = 1.5 * np.sin(2 * np.pi * days.day_of_year.to_numpy() / 365) + error
    return pd.DataFrame(
        {
            "day": days.strftime("%y/%m/%d"),
            "shop": rng.integers(0, 30, row_count),
            "rolling_mean": rolling_mean,
            "price": price,
            "noise": noise,
            "y": 2 * rolling_mean + price + rng.logistic(size=row_count) > 0,
        }
    )


def test_the_time_column_splits_rows_without_dropping_columns(sparkfs, on_both_paths):
    options = "--time day --time-format %y/%m/%d --group shop --holdout-from 2023-11-01 --top 1"
    result, log = fit_table(sparkfs, create_seasonal_table(), options)
    assert result["stages"] == [
        {"selector": "AutoSelector", "selected": ["rolling_mean"], "dropped": ["price", "noise"]}
    ]
    assert f"Held out {61 * 6} rows: those with day from 2023-11-01 on" in log
    (stage,) = PipelineModel.load(str(sparkfs.directory / "out/model")).stages
    assert (stage.getGroupCol(), stage.getTimeCol(), stage.getNumFeatures()) == ("shop", "day", 1)


def test_max_psi_drops_by_drift_and_ambiguous_dates_need_a_format(sparkfs):
    options = "--time day --max-psi 0.25 --holdout 0.2"
    result, log = fit_table(sparkfs, create_seasonal_table(), f"{options} --time-format %y/%m/%d")
    assert [stage["selector"] for stage in result["stages"]] == ["QualityFilter", "AutoSelector"]
    assert result["stages"][0]["dropped"] == ["rolling_mean"]
    assert f"Held out {73 * 6} rows: the latest by day" in log

    error = sparkfs.get_error(f"fit --input @table.parquet --label y --output @other {options}")
    assert "ambiguous dates" in error
    assert "--time-format" in error


def test_random_walks_are_not_selected_with_a_time(sparkfs, on_both_paths):
    rng = np.random.default_rng(0)
    walks, signal = rng.normal(size=(1000, 13)).cumsum(axis=0), rng.normal(size=1000)
    table = pd.DataFrame(walks[:, 1:]).add_prefix("walk_").assign(signal=signal, step=range(1000))
    table["y"] = walks[:, 0] / walks[:, 0].std() + signal
    assert fit_table(sparkfs, table, "--time step")[0]["selected"] == ["signal"]

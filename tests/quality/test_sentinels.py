"""QualityFilter's likelySentinel, on synthetic columns and on real tables."""

import numpy as np
import pandas as pd
import pytest

from sparkfs import QualityFilter
from tests import datasets
from tests.tables import assemble_vector, to_spark

ROW_COUNT = 3000


def fit_sentinels(frame, **params):
    selector = QualityFilter(**{"inputCols": frame.columns, "dropIds": False} | params)
    report = selector.fit(frame).report().set_index("feature")
    assert report.selected.all()
    return report.likelySentinel.dropna().to_dict()


def inject_value(x, value, fraction):
    return np.where(np.arange(len(x)) < fraction * len(x), value, x)


def create_sentinel_table():
    """Return the table, and the expected sentinel of each column."""
    rng = np.random.default_rng(0)
    normal, ages = rng.normal(size=ROW_COUNT), rng.integers(18, 90, ROW_COUNT)
    amounts = rng.lognormal(9, 1, ROW_COUNT).round(2)
    cases = {
        "normal": (normal, -999),
        "age": (ages, -1),
        "age_nines": (ages, 9999),
        "amount": (amounts, 99999999),
        "zero_inflated": (amounts * (normal > 0), -999),
        "flag": (normal > 0, -9999),
        "fractional": (normal, -999.25),
        "short": (50 * normal, -32768),
        "negative": (-ages, 999),
        "two_codes": (inject_value(ages[::-1] % 10, 98, 0.005)[::-1], 99),
        "both_signs": (inject_value(normal, -999, 0.006)[::-1], 999),
        "incomplete": (np.where(ages < 60, np.nan, normal), -999),
    }
    columns, expected = {}, {}
    for name, (x, value) in cases.items():
        for fraction in (0.01, 0.6):
            columns[f"{name} {fraction:.0%}"] = inject_value(x, float(value), fraction)
            expected[f"{name} {fraction:.0%}"] = value
    return pd.DataFrame(columns), expected


def create_clean_table():
    rng = np.random.default_rng(1)
    normal, counts = rng.normal(size=ROW_COUNT), rng.poisson(2, ROW_COUNT)
    amounts = rng.lognormal(5, 1, ROW_COUNT)
    zero_inflated = (1000 + amounts / 100) * (normal > 0)
    columns = {
        "zero_inflated": zero_inflated,
        "standardized": (zero_inflated - zero_inflated.mean()) / zero_inflated.std(),
        "flag": 999.0 * (normal > 1),
        "imputed_flag": np.where(normal > 2, 1, 0.02 * (normal < -2)),
        "signed_flag": np.sign(normal),
        "scale": np.clip(counts - 1, -1, 3),
        "rare_large_count": inject_value(counts, 5000, 0.002),
        "outliers": np.where(normal > 2, 1e6 * amounts, counts),
        "top_coded": np.minimum(amounts.round(), 999),
        "top_coded_mean": np.where(amounts > 900, amounts[amounts > 900].mean(), amounts),
        "clipped": np.maximum(normal, -1),
        "dose": 10.0 ** (counts % 4),
        "text": np.where(normal > 1, "-999", np.where(normal > 0, "a", "b")),
    }
    return pd.DataFrame(columns)


@pytest.mark.connect
def test_sentinels_are_found_and_other_repeated_extremes_are_not(spark):
    table, expected = create_sentinel_table()
    assert fit_sentinels(to_spark(spark, table.join(create_clean_table()))) == expected


@pytest.mark.slow
@pytest.mark.usefixtures("on_executors")
def test_sampled_slots_of_a_vector_in_sorted_partitions(spark):
    table, expected = create_sentinel_table()
    # With 256 slots, the sketch keeps only 1,024 distinct values of each.
    padding = pd.DataFrame(np.eye(ROW_COUNT, 256)).add_prefix("padding")
    frame = to_spark(spark, table.join(padding)).repartitionByRange(5, "normal 1%")
    assert fit_sentinels(assemble_vector(frame, frame.columns), inputCols=None) == expected


def test_a_rescaled_column_reports_its_original_value(spark):
    expected = {"x": np.finfo(float).max, "y": -1e99}
    columns = {name: inject_value(np.arange(200.0), v, 0.1) for name, v in expected.items()}
    assert fit_sentinels(to_spark(spark, pd.DataFrame(columns))) == expected


def test_the_survey_codes_of_a_real_table(spark):
    table = datasets.load_rdataset("Ecdat/PSID").select_dtypes("number")
    assert fit_sentinels(to_spark(spark, table)) == {"educatn": 99, "kids": 99}

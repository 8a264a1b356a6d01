"""CorrelationFilter on categories, against scipy."""

import itertools

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.feature import StringIndexer
from scipy import stats

from sparkfs import CorrelationFilter
from tests import datasets
from tests.correlation.test_selector import fit
from tests.tables import assemble_vector, to_spark


def compute_cramers_v(a, b):
    table = pd.crosstab(a, b).to_numpy()
    n, (r, c) = table.sum(), table.shape
    phi2 = stats.chi2_contingency(table, correction=False).statistic / n
    max_df = max(r, c) - 1
    return np.sqrt(max(phi2 - (r - 1) * (c - 1) / (n - 1), 0) / (max_df - max_df**2 / (n - 1)))


def create_towns(row_count=1200, seed=0):
    rng = np.random.default_rng(seed)
    town = rng.integers(0, 12, row_count)
    return pd.DataFrame(
        {
            "coastal": np.where(town < 6, "yes", "no"),
            "town": [f"t{t}" for t in town],
            "alias": [f"name {11 - t}" for t in town],
            "flag": (town < 6).astype(int),
            "rain": town + 0.3 * rng.normal(size=row_count),
            "colour": rng.choice(["red", "green", "blue", None], row_count),
        }
    )


@pytest.mark.parametrize("executors", [False, True])
def test_cramers_v_matches_scipy(spark, request, executors):
    if executors:
        request.getfixturevalue("on_executors")
    table = create_towns()
    model = fit(spark, table, 3)
    for a, b in itertools.combinations(["coastal", "town", "alias", "flag", "colour"], 2):
        assert model.correlations.loc[a, b] == pytest.approx(compute_cramers_v(table[a], table[b]))
    assert model.droppedCols == ["alias", "flag"]
    assert np.isnan(model.correlations.loc["town", "rain"])


def test_indexed_columns_and_slots_are_categories(spark):
    names = ["town", "alias", "coastal"]
    indexed = [f"{name}_i" for name in names]
    frame = to_spark(spark, create_towns())
    frame = StringIndexer(inputCols=names, outputCols=indexed).fit(frame).transform(frame)
    reference = CorrelationFilter(inputCols=names).fit(frame).correlations.to_numpy()
    for model in (
        CorrelationFilter(inputCols=indexed).fit(frame),
        CorrelationFilter().fit(assemble_vector(frame, indexed)),
    ):
        np.testing.assert_allclose(model.correlations, reference)


def test_cross_type_drops_the_number_and_never_the_category(spark):
    table = create_towns()[["rain", "town"]]
    model = fit(spark, table, crossType=True)
    assert model.droppedCols == ["rain"]
    f = stats.f_oneway(*(group for _, group in table.groupby("town").rain)).statistic
    epsilon = np.sqrt((f - 1) / (f + (len(table) - 12) / 11))
    assert model.report().correlation[0] == pytest.approx(epsilon)
    assert fit(spark, table, crossType=True, keepCols=["rain"]).droppedCols == []


@pytest.mark.parametrize("row_count", [40, 3000])
def test_no_column_is_redundant_with_an_id(spark, row_count):
    table = create_towns(row_count)[["coastal", "rain", "colour"]]
    table.insert(0, "id", [f"customer-{i}" for i in range(row_count)])
    model = fit(spark, table, threshold=0.95, crossType=True)
    assert model.droppedCols == []
    assert "id" in model.report().reason[0]


def test_a_column_is_not_redundant_with_a_flag_that_pools_its_rare_levels(spark):
    city = ["capital" if i % 2 else f"village {i // 6}" for i in range(900)]
    table = pd.DataFrame({"urban": [c == "capital" for c in city], "city": city, "again": city})
    assert fit(spark, table).droppedCols == ["again"]


@pytest.mark.parametrize("classes", [["x", "y", "z"], [0, 1, 2]])
def test_a_label_of_classes_is_unordered(spark, classes):
    rng, index = np.random.default_rng(0), np.arange(900) % 3
    clean = 5.0 * (index == 1) + rng.normal(size=900)
    noisy = clean + 0.3 * index + 0.8 * rng.normal(size=900)
    table = pd.DataFrame({"noisy": noisy, "clean": clean, "label": np.array(classes)[index]})
    assert fit(spark, table, keep="label").selectedCols == ["clean"]


def test_weights_count_in_the_tables(spark):
    table = create_towns()[["coastal", "colour"]].fillna("none")
    table["w"] = np.where((table.coastal == "yes") == (table.colour < "h"), 50.0, 1.0)
    repeated = table.loc[table.index.repeat(table.w)].reset_index()
    actual = fit(spark, table, weightCol="w").correlations.iloc[0, 1]
    assert actual == pytest.approx(compute_cramers_v(repeated.coastal, repeated.colour), abs=2e-3)


def test_telco_keeps_both_fine_and_coarse_categorical_columns(spark):
    table = datasets.load_rdataset("modeldata/wa_churn").drop(columns="churn")
    model = fit(spark, table)
    assert {"phone_service", "multiple_lines", "internet_service", "monthly_charges"} <= set(
        model.selectedCols
    )
    for a, b in itertools.combinations(table.select_dtypes(exclude="number").columns, 2):
        assert model.correlations.loc[a, b] == pytest.approx(compute_cramers_v(table[a], table[b]))

"""Extreme scales and the kind of a label, for all selectors; many levels and exact ranks."""

import hashlib

import numpy as np
import pandas as pd
import pytest

from sparkfs import BorutaSelector, CorrelationFilter
from tests.correlation.test_selector import fit
from tests.sequential.test_selector import (
    create_classification_selector,
    create_regression_selector,
)
from tests.tables import assemble_vector, collect_vectors, create_signal_table, to_spark

pytestmark = pytest.mark.usefixtures("on_both_paths")

SELECTORS = {
    "least squares": create_regression_selector,
    "logistic": create_classification_selector,
    "Boruta": lambda columns, **params: BorutaSelector(inputCols=columns, **params),
}


def create_extreme_table():
    table = create_signal_table(401)
    longs = 1_700_000_000_000_000_000 + (15 * table.b).round().astype(np.int64)
    return table.assign(huge=1e160 * table.a, tiny=1e-170 * table.b, long=longs)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("signals", [["huge", "tiny"], ["a", "long"]], ids=" and ".join)
@pytest.mark.parametrize("name", SELECTORS)
def test_selection_is_scale_invariant_and_medians_keep_their_units(spark, name, signals):
    table = create_extreme_table()
    selector = SELECTORS[name]([*signals, "noise2"], outputCol="out", handleInvalid="impute")
    model = selector.fit(to_spark(spark, table))
    assert model.selectedCols == signals
    null_row = spark.range(1).selectExpr("id", *(f"double(NULL) AS `{name}`" for name in signals))
    np.testing.assert_allclose(
        collect_vectors(model.transform(null_row), "out")[0], table[signals].median()
    )


@pytest.mark.slow
def test_slots_labels_and_mllib_are_rescaled_too(spark):
    table = create_extreme_table().eval("y = 1e200 * y")
    frame = assemble_vector(to_spark(spark, table), ["noise1", "tiny"])
    for engine in ("auto", "spark"):
        selector = create_regression_selector(None, numFeatures=1, numFolds=2, engine=engine)
        assert selector.fit(frame).selectedCols == ["tiny"]


@pytest.mark.parametrize("weight", [1e306, 1e-306])
def test_correlations_are_invariant_to_weight_scale(spark, weight):
    table = create_signal_table()[["a", "copy", "b"]].assign(w=weight)
    model = fit(spark, table, weightCol="w")
    np.testing.assert_allclose(model.correlations, table.drop(columns="w").corr())
    assert model.droppedCols == ["copy"]


@pytest.mark.parametrize("classes", [[1, 2, 3], [-5, 10, 400]])
def test_numbered_classes_are_unordered_for_the_filter_as_for_boruta(spark, classes):
    rng, index = np.random.default_rng(0), np.arange(900) % 3
    clean = 5.0 * (index == 1) + rng.normal(size=900)
    noisy = clean + 0.3 * (index - 1) * np.sign(classes[0]) + 0.8 * rng.normal(size=900)
    table = pd.DataFrame({"noisy": noisy, "clean": clean, "label": np.array(classes)[index]})
    assert fit(spark, table, keep="label").selectedCols == ["clean"]


@pytest.mark.slow
@pytest.mark.parametrize(("levels", "others"), [(600, 0), (5000, 0), (600, 117)])
def test_a_code_and_its_name_are_the_same_at_any_number_of_levels(spark, levels, others):
    rng = np.random.default_rng(0)
    code = pd.Series(np.arange(10 * levels) % levels).map("code {}".format)
    name = code.map(lambda text: hashlib.md5(text.encode()).hexdigest())
    mistyped = name.where(rng.random(len(code)) > 0.01, rng.permutation(name))
    table = pd.DataFrame(rng.choice(list("xyz"), (len(code), others))).add_prefix("other")
    model = fit(spark, table.assign(code=code, name=name, mistyped=mistyped))
    assert model.correlations.loc["code", "name"] == pytest.approx(1)
    assert model.droppedCols == ["name", "mistyped"]


def test_frequent_levels_of_a_narrow_table_are_not_pooled(spark):
    rng = np.random.default_rng(0)
    code = pd.Series(rng.zipf(1.2, 50_000) % 900).map("code {}".format)
    mistyped = code.where(rng.random(len(code)) > 0.02, rng.permutation(code))
    assert fit(spark, pd.DataFrame({"code": code, "copy": mistyped})).correlations.iloc[0, 1] > 0.95


def test_monotone_transforms_of_a_large_table_have_rank_correlation_one(spark):
    frame = spark.range(120_000).selectExpr("randn(0) AS x", "randn(1) AS noise")
    frame = frame.selectExpr("x", "exp(x) AS up", "-x * x * x AS down", "x + noise / 1e3 AS near")
    selector = CorrelationFilter(inputCols=frame.columns, method="spearman", threshold=1)
    assert selector.fit(frame).selectedCols == ["x", "near"]

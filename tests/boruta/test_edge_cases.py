"""BorutaSelector on duplicates, rare classes, tails, groups, entities and skewed weights."""

import logging

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.classification import RandomForestClassifier

from sparkfs._spark.context import FitContext
from tests import datasets
from tests.boruta.test_selector import fit_boruta
from tests.tables import create_signal_table

pytestmark = pytest.mark.usefixtures("on_both_paths")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def create_normal_table(rng, row_count, column_count, prefix="x"):
    return pd.DataFrame(rng.normal(size=(row_count, column_count))).add_prefix(prefix)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*entities")
@pytest.mark.parametrize(
    "duplication", ["positives ten times", "every row three times", "at random", "one row"]
)
def test_duplicate_rows_do_not_inflate_significance(spark, rng, duplication):
    table = create_normal_table(rng, 3000, 40)
    table["label"] = table.x0 + table.x1 + rng.logistic(size=3000) > 2.5
    repeat_counts = {
        "positives ten times": np.where(table.label, 10, 1),
        "every row three times": 3,
        "at random": np.where(table.label, rng.poisson(8, 3000), 1),
        "one row": np.where(table.index == 0, 100, 1),
    }
    model = fit_boruta(spark, table.loc[table.index.repeat(repeat_counts[duplication])])
    assert model.selectedCols == ["x0", "x1"]
    assert not model.report()[["likelyLeak", "repeatsByEntity"]].any(axis=None)


def test_natural_duplicates_retain_power_for_a_small_effect(spark, rng):
    table = 1 * (create_normal_table(rng, 40_000, 5) > 0)
    table["label"] = rng.random(40_000) < 0.3 + 0.03 * table.x0
    assert fit_boruta(spark, table).confirmedCols == ["x0"]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [int, str])
def test_age_is_confirmed_for_car_claim_counts(spark, dtype):
    factors = ["veh_value", "veh_body", "veh_age", "gender", "area", "agecat"]
    table = datasets.load_csv("claims").astype({"numclaims": dtype})
    assert "agecat" in fit_boruta(spark, table, "numclaims", inputCols=factors).confirmedCols


@pytest.mark.parametrize("balanced", [False, True])
def test_rare_class_does_not_mask_other_classes(spark, rng, balanced):
    table = create_normal_table(rng, 30_000, 6)
    table["label"] = 1 * (rng.random(30_000) < 0.07 * np.exp(0.2 * table.x0))
    table.loc[:19, "label"] = [2] * 18 + [3] * 2
    table["w"] = 1 / table.groupby("label").label.transform("size") if balanced else 1.0
    assert fit_boruta(spark, table, weightCol="w").confirmedCols == ["x0"]


@pytest.mark.parametrize("nonzero_fraction", [0.0, 0.3, 1.0], ids="{:.0%} not zero".format)
def test_effect_on_the_label_tail_is_detected(spark, rng, nonzero_fraction):
    table = create_normal_table(rng, 20_000, 10)
    baseline = rng.exponential(size=20_000) * (rng.random(20_000) < nonzero_fraction)
    table["label"] = baseline + 500 * ((table.x0 > 1.5) & (rng.random(20_000) < 0.03))
    assert fit_boruta(spark, table).confirmedCols == ["x0"]


@pytest.mark.filterwarnings("ignore:.*selected none")
@pytest.mark.parametrize(
    ("group_count", "params"),
    [(5000, {"maxRowsPerTree": 7500}), pytest.param(100_000, {}, marks=pytest.mark.slow)],
)
def test_group_size_is_not_spuriously_relevant(spark, rng, group_count, params):
    table = pd.DataFrame({"g": range(group_count), "size": rng.choice([1, 19], group_count)})
    table["label"] = rng.random(group_count) < 0.05
    table = table.loc[table.index.repeat(table["size"])]
    table["noise"] = rng.normal(size=len(table))
    assert fit_boruta(spark, table, groupCol="g", **params).rejectedCols == ["size", "noise"]


@pytest.mark.slow
@pytest.mark.parametrize("binary", [False, True])
def test_row_level_and_group_level_signals_are_selected(spark, rng, binary):
    stores = create_normal_table(rng, 50, 12, "store").rename_axis("g").reset_index()
    table = stores.loc[stores.index.repeat(2000)].reset_index(drop=True)
    table = table.join(create_normal_table(rng, 100_000, 3, "row"))
    table["mixed"] = table.pop("row2") + table.store2
    y = 0.1 * table.row0 + 0.4 * table.store0 + 0.3 * table.pop("store1") + rng.normal(size=100_000)
    model = fit_boruta(spark, table.assign(label=y > 0 if binary else y), groupCol="g")
    assert model.selectedCols == ["store0", "row0"]


def test_entities_without_a_group_are_flagged(spark, rng):
    customers = create_normal_table(rng, 500, 19).assign(label=rng.random(500) < 0.5, g=range(500))
    table = customers.loc[customers.index.repeat(12)].assign(visit=rng.normal(size=6000))
    with pytest.warns(UserWarning, match="repeated entities.*'x0', 'x1'.*groupCol"):
        report = fit_boruta(spark, table.drop(columns="g")).report()
    assert report.repeatsByEntity.tolist() == [True] * 19 + [False]
    assert report.reason.str.contains("entities").equals(report.repeatsByEntity)
    with pytest.warns(UserWarning, match="selected none"):
        assert not fit_boruta(spark, table, groupCol="g").report().repeatsByEntity.any()


def test_skewed_weights_are_clipped(spark, rng, caplog):
    table = create_normal_table(rng, 20_000, 10).assign(w=np.exp(3 * rng.normal(size=20_000)))
    table["label"] = table.x0 + table.x1 > rng.logistic(size=20_000)
    with caplog.at_level(logging.INFO, "sparkfs"):
        assert fit_boruta(spark, table, weightCol="w").confirmedCols == ["x0", "x1"]
    assert "Trimmed the heaviest" in caplog.text


def test_spark_estimator_history_is_independent_of_core_count(spark, monkeypatch):
    table = create_signal_table(3000)[["a", "noise1", "label"]]
    initialize = FitContext.__init__
    histories = []
    params = {"estimator": RandomForestClassifier(numTrees=2), "maxIter": 2, "alpha": 0.49}
    for core_count in (1, 4):

        def initialize_with_cores(self, *args, core_count=core_count):
            initialize(self, *args)
            self.core_count, self.max_tasks = core_count, 4 * core_count

        monkeypatch.setattr(FitContext, "__init__", initialize_with_cores)
        histories.append(fit_boruta(spark, table, correction="none", **params).history)
    pd.testing.assert_frame_equal(*histories)


def test_groups_and_duplicates_with_reserved_keywords(spark):
    table = pd.concat([create_signal_table()[["a", "label", "id"]]] * 2)
    settings = {"spark.sql.ansi.enabled": "true", "spark.sql.ansi.enforceReservedKeywords": "true"}
    original_settings = {key: spark.conf.get(key) for key in settings}
    try:
        for key, value in settings.items():
            spark.conf.set(key, value)
        for estimator in (None, RandomForestClassifier(numTrees=2)):
            params = {"estimator": estimator, "alpha": 0.49, "maxIter": 2}
            assert fit_boruta(spark, table, groupCol="id", **params).confirmedCols == ["a"]
    finally:
        for key, value in original_settings.items():
            spark.conf.set(key, value)

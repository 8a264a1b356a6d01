"""Boruta with timeCol."""

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.regression import RandomForestRegressor

from sparkfs._spark.context import FitContext
from tests.boruta.test_selector import fit_boruta


def create_walk_table(row_count=1000):
    rng = np.random.default_rng(0)
    walks = rng.normal(size=(row_count, 13)).cumsum(axis=0)
    table = pd.DataFrame(walks[:, 1:]).add_prefix("walk").assign(signal=rng.normal(size=row_count))
    table["label"] = walks[:, 0] / walks[:, 0].std() + table.signal
    return table.assign(day=pd.date_range("2020-01-01", periods=row_count).date)


def test_of_random_walks_and_a_signal_only_the_signal_is_selected(spark, on_both_paths):
    table = create_walk_table()
    assert fit_boruta(spark, table, timeCol="day", numTrees=32).selectedCols == ["signal"]
    assert len(fit_boruta(spark, table.drop(columns="day"), numTrees=16).confirmedCols) > 10


@pytest.mark.slow
@pytest.mark.parametrize(
    "create_params",
    [
        lambda: {"importance": "permutation", "numTrees": 32},
        lambda: {"estimator": RandomForestRegressor(numTrees=10)},
        lambda: {"groupCol": "row_id", "numTrees": 16},
    ],
    ids=["permutation", "estimator", "groups of one row"],
)
def test_other_params_honor_time(spark, create_params):
    table = create_walk_table()
    params = create_params() | {"inputCols": list(table)[:13], "timeCol": "day", "maxIter": 30}
    assert fit_boruta(spark, table.assign(row_id=table.index), **params).confirmedCols == ["signal"]


@pytest.mark.slow
def test_time_with_duplicates_and_weights(spark):
    table = create_walk_table().assign(weight=np.arange(1000) % 3 + 1.0)
    params = {"timeCol": "day", "weightCol": "weight", "numTrees": 16, "maxIter": 30}
    assert fit_boruta(spark, pd.concat([table] * 3), **params).confirmedCols == ["signal"]


def test_columns_that_are_constant_within_a_time_are_not_entities(spark):
    rng, month = np.random.default_rng(0), np.arange(1000) // 10
    table = pd.DataFrame(rng.normal(size=(100, 3))[month], columns=["rate", "price", "index"])
    table = table.assign(label=table.rate + rng.normal(size=1000), month=month)
    model = fit_boruta(spark, table, timeCol="month", numTrees=16)
    assert model.selectedCols == ["rate"]
    assert not model.report().repeatsByEntity.any()


@pytest.mark.slow
@pytest.mark.parametrize("max_rows", [150, 150_000], ids=["many samples", "one sample"])
def test_history_does_not_depend_on_partitions_or_cores(spark, request, monkeypatch, max_rows):
    table = create_walk_table()
    table = table.assign(label=table.label > table.label.quantile(0.9), day=table.index // 7)
    table["store"] = table.index % 5
    params = {"timeCol": "day", "groupCol": "store", "maxRowsPerTree": max_rows, "numTrees": 32}
    params |= {"maxIter": 6, "alpha": 0.1, "correction": "none", "keepCols": ["signal"]}
    expected = fit_boruta(spark, table, **params).history
    initialize = FitContext.__init__

    def initialize_as_cluster(self, *args):
        initialize(self, *args)
        self.is_local, self.core_count, self.max_tasks = False, 9, 3

    monkeypatch.setattr(FitContext, "__init__", initialize_as_cluster)
    request.getfixturevalue("on_executors")
    actual = fit_boruta(spark, table.sort_values("signal"), partitions=3, **params).history
    pd.testing.assert_frame_equal(actual, expected, check_exact=True)

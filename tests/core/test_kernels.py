"""Every kernel gives the same result in plain Python, which is how NUMBA_DISABLE_JIT=1 runs it."""

import copy
import importlib
import pkgutil
from collections import Counter

import numba
import numpy as np
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.evaluation import BinaryClassificationEvaluator

import sparkfs
from sparkfs._core.jit import Kernel
from sparkfs._models.tree.base import ColumnSpec
from sparkfs._models.tree.boosting import GradientBoosting
from sparkfs._models.tree.ensemble import RandomForest
from sparkfs._models.tree.newton_boosting import NewtonBoosting
from sparkfs.quality.columns import SparseColumns
from sparkfs.quality.sketch import Sketch
from tests.models.tree.array_model import ArrayModel
from tests.pipelines import MIXED_COLUMNS, create_mixed_table
from tests.tables import to_spark

CALLS_REPLAYED = 3


def find_kernels():
    modules = pkgutil.walk_packages(sparkfs.__path__, "sparkfs.")
    modules = [module for module in modules if module.name != "sparkfs.__main__"]
    values = (
        value for info in modules for value in vars(importlib.import_module(info.name)).values()
    )
    return {value for value in values if isinstance(value, Kernel)}


def run_every_kernel(spark):
    data = to_spark(spark, create_mixed_table(120))
    # More distinct values than a sketch keeps.
    Sketch.create_empty(1, 32).add_rows(SparseColumns.from_dense(np.arange(100.0)[:, None], {}))
    sparkfs.QualityFilter(inputCols=MIXED_COLUMNS, labelCol="label").fit(data)
    SparseColumns.from_dense(np.arange(9.0)[:, None], {}).sum_weights_outside(*np.ones((2, 1)))
    sparkfs.BorutaSelector(inputCols=MIXED_COLUMNS, importance="permutation").fit(data)
    trend = data.selectExpr("id AS day", "id + a AS trend", "id + noise1 AS label")
    sparkfs.BorutaSelector(inputCols=["trend"], timeCol="day", numTrees=4, keepCols=["trend"]).fit(
        trend
    )
    sparkfs.SequentialFeatureSelector(
        inputCols=MIXED_COLUMNS,
        estimator=LogisticRegression(regParam=0.01, elasticNetParam=0.5),
        evaluator=BinaryClassificationEvaluator(),
        numFeatures=2,
        handleInvalid="impute",
    ).fit(data)

    table = create_mixed_table(120)
    values, label = np.c_[table.a, table.id % 4], table.label.to_numpy()
    forest = RandomForest(2, tree_count=1, feature_subset="1", impurity="entropy")
    boosting = GradientBoosting(2, tree_count=2, subsampling_rate=0.8, loss="logistic")
    for trees in (boosting, forest, NewtonBoosting(2, tree_count=2)):
        ArrayModel.fit(trees, [ColumnSpec(), ColumnSpec(level_count=4)], values, label).predict(
            values
        )
    # Enough nodes x classes for sparse outputs.
    deep_tree = RandomForest(
        1000, tree_count=1, max_depth=30, impurity="gini", is_bootstrapped=False
    )
    ArrayModel.fit(deep_tree, [ColumnSpec()] * 2, values, table.id.to_numpy(float)).predict(values)


def flatten_tuples(values):
    for value in values:
        yield from flatten_tuples(value) if isinstance(value, tuple) else [value]


def compute_outputs(kernel, arguments):
    """Return the arguments, which the kernel may modify, and its result."""
    arguments = copy.deepcopy(arguments)
    result = kernel(*arguments)
    return list(flatten_tuples([arguments, result]))


def test_kernels_give_the_same_results_with_the_compiler_disabled(spark, monkeypatch):
    call, counts, calls = Kernel.__call__, Counter(), []

    def record_call(kernel, *arguments):
        counts[kernel] += 1
        if counts[kernel] <= CALLS_REPLAYED:
            calls.append((kernel, copy.deepcopy(arguments)))
        return call(kernel, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Kernel, "__call__", record_call)
        run_every_kernel(spark)
    compiled = [compute_outputs(*entry) for entry in calls]

    monkeypatch.setattr(numba.config, "DISABLE_JIT", True)
    for kernel in find_kernels():
        monkeypatch.setattr(kernel, "_dispatcher", None)
    for (kernel, arguments), expected in zip(calls, compiled, strict=True):
        for actual, expected_output in zip(
            compute_outputs(kernel, arguments), expected, strict=True
        ):
            if expected_output is not None:
                np.testing.assert_allclose(
                    actual, expected_output, 1e-5, 1e-9, err_msg=str(kernel._function)
                )
    assert [k._function.__name__ for k in find_kernels() if k._dispatcher is None] == []

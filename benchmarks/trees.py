"""Times selection for tree models against MLlib loops and scikit-learn's in-memory selectors."""

from functools import cache, partial

import numpy as np
import pandas as pd
from pyspark.ml.classification import DecisionTreeClassifier, GBTClassifier, RandomForestClassifier
from pyspark.ml.evaluation import BinaryClassificationEvaluator
from pyspark.ml.feature import VectorAssembler
from sklearn import ensemble, feature_selection, tree
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold, cross_val_score

from benchmarks.targets import fit_selector
from benchmarks.workloads import create_nonlinear_table
from sparkfs import AutoSelector, SequentialFeatureSelector

SUBSET_COUNT = 132
"""Choosing 8 of 20 scores this many subsets, of 4.2 columns on average."""

COARSE_SIZES, FINE_SIZES = (2, 4, 6), (1, 2, 3, 4, 5, 6, 8)
"""The subset sizes from which a partial timing is extrapolated."""


def create_auc_evaluator():
    """Use probabilities, as scikit-learn does. A DecisionTree's raw predictions are counts."""
    return BinaryClassificationEvaluator(rawPredictionCol="probability")


def create_spark_xgboost():
    from xgboost.spark import SparkXGBClassifier

    return SparkXGBClassifier(n_estimators=30)


def create_xgboost():
    from xgboost import XGBClassifier

    return XGBClassifier(n_estimators=30, n_jobs=-1)


def create_lightgbm():
    """Create a classifier whose tree parameters match GBTClassifier's defaults."""
    from lightgbm import LGBMClassifier

    params = {"max_depth": 5, "num_leaves": 32, "max_bin": 32, "min_child_samples": 1}
    return LGBMClassifier(n_estimators=20, importance_type="gain", verbose=-1, n_jobs=-1, **params)


def create_forest():
    return ensemble.RandomForestClassifier(20, max_depth=5, n_jobs=-1, random_state=0)


def create_tree():
    return tree.DecisionTreeClassifier(max_depth=5, random_state=0)


@cache
def load_arrays(path):
    table = pd.read_parquet(path)
    return np.ascontiguousarray(table.filter(regex="^x")), table.label.to_numpy()


def time_sparkfs(bench, case, create_estimator, create_table, run_count=3, warm_up=True, **params):
    def select_features():
        selector = SequentialFeatureSelector(
            estimator=create_estimator(), evaluator=create_auc_evaluator(), **params
        )
        return fit_selector(bench, selector, create_table())

    def format_note(model):
        return f"{model.selectedFeatures}, AUC {model.history.score.iloc[-1]:.4f}"

    if bench.is_selected(name := f"{case}: sparkfs"):
        create_table()
        bench.time_case(name, select_features, run_count, warm_up, note=format_note)


def time_mllib_loop(bench, case, create_estimator, create_table):
    """Time MLlib's assemble, fit and evaluate on a cached frame: three subsets, one fold each."""
    if not bench.is_selected(name := f"{case}: MLlib loop"):
        return
    frame = bench.read_table(create_table()).selectExpr("*", "int(rand(0) * 3) AS fold").cache()

    def run_loop():
        for fold, size in enumerate(COARSE_SIZES):
            columns = [f"x{j}" for j in range(size)]
            data = VectorAssembler(inputCols=columns, outputCol="features").transform(frame)
            model = create_estimator().fit(data.where(f"fold != {fold}"))
            create_auc_evaluator().evaluate(model.transform(data.where(f"fold = {fold}")))

    bench.time_case(name, run_loop, run_count=1, scale=SUBSET_COUNT, note=lambda _: "3 of 396 fits")
    frame.unpersist()


def time_sklearn_selector(bench, name, create_model, create_table):
    if bench.is_selected(name):
        selector = feature_selection.SequentialFeatureSelector(
            create_model(), n_features_to_select=8, cv=3, scoring="roc_auc"
        )
        data = load_arrays(create_table())
        bench.time_case(
            name,
            lambda: selector.fit(*data),
            run_count=1,
            warm_up=False,
            note=lambda model: str(model.get_support(indices=True).tolist()),
        )


def time_sklearn_subsets(
    bench,
    name,
    create_model,
    create_table,
    sizes=FINE_SIZES,
    job_count=None,
    subset_count=SUBSET_COUNT,
):
    """Time scikit-learn's cross-validation of a few subsets. ``job_count`` is its ``n_jobs``."""
    if not bench.is_selected(name):
        return
    x, y = load_arrays(create_table())

    def score_subsets(sizes):
        for size in sizes:
            cross_val_score(
                create_model(), x[:, :size], y, cv=3, scoring="roc_auc", n_jobs=job_count
            )

    score_subsets([1])
    bench.time_case(
        name,
        lambda: score_subsets(sizes),
        run_count=1,
        warm_up=False,
        scale=subset_count / len(sizes),
        note=lambda _: f"{3 * len(sizes)} of {3 * subset_count:,} fits",
    )


def time_rfecv(bench, name, create_table, feature_count):
    """Time the equivalent of RFECV: an elimination on each fold, then one on all rows.

    RFECV drops a fixed number of columns per step, so this loop replaces it and drops a fifth.
    """
    if not bench.is_selected(name):
        return
    x, y = load_arrays(create_table())

    def eliminate_columns(train, test=None):
        indices = np.arange(x.shape[1])
        while True:
            model = create_lightgbm().fit(x[np.ix_(train, indices)], y[train])
            if test is not None:
                roc_auc_score(y[test], model.predict_proba(x[np.ix_(test, indices)])[:, 1])
            if len(indices) == feature_count:
                return indices.tolist()
            drop_count = min(max(len(indices) // 5, 1), len(indices) - feature_count)
            indices = np.sort(indices[model.feature_importances_.argsort()[drop_count:]])

    def select_features():
        for train, test in StratifiedKFold(3).split(x, y):
            eliminate_columns(train, test)
        return eliminate_columns(np.arange(len(y)))

    bench.time_case(name, select_features, run_count=1, warm_up=False, note=str)


def time_auto_selector(bench, row_count, width):
    """The peer is RFECV's ten steps on three folds, without its final elimination on all rows."""
    case = f"AutoSelector, {row_count // 1000}k x {width}"
    create_table = partial(create_nonlinear_table, row_count, width)
    if bench.is_selected(name := f"{case}: sparkfs"):
        fit_selector(bench, AutoSelector(), create_nonlinear_table(5000, 10))
        fit_auto = partial(fit_selector, bench, AutoSelector(), create_table())
        bench.time_case(name, fit_auto, 1, False, note=lambda model: str(model.selectedFeatures))

    def create_model():
        """Match the largest of AutoSelector's default models, which it chooses for this table."""
        sampling_params = {"subsample": 0.5, "subsample_freq": 1, "colsample_bynode": 0.5}
        return create_lightgbm().set_params(n_estimators=160, **sampling_params)

    sizes = width, width * 11 // 20, width // 10
    time_sklearn_subsets(
        bench, f"{case}: LightGBM", create_model, create_table, sizes, subset_count=10
    )


def run_suite(bench, row_count=100_000, width=500):
    def create_small_table():
        return create_nonlinear_table(row_count, 20)

    def create_large_table():
        return create_nonlinear_table(16 * row_count, 20)

    def create_wide_table():
        return create_nonlinear_table(row_count, width)

    prefix = f"Forward 8 of 20, {row_count // 1000}k"
    # JIT compilation of MLlib's trees takes a minute, so the largest ensemble runs first.
    for name, create_estimator in (
        ("GBT", GBTClassifier),
        ("random forest", RandomForestClassifier),
        ("decision tree", DecisionTreeClassifier),
    ):
        time_sparkfs(
            bench, f"{prefix}, {name}", create_estimator, create_small_table, numFeatures=8
        )
        time_mllib_loop(bench, f"{prefix}, {name}", create_estimator, create_small_table)
    time_sparkfs(
        bench,
        f"{prefix}, XGBoost",
        create_spark_xgboost,
        create_small_table,
        1,
        False,
        numFeatures=8,
    )
    time_mllib_loop(bench, f"{prefix}, XGBoost", create_spark_xgboost, create_small_table)
    time_sklearn_subsets(
        bench,
        f"{prefix}, decision tree: scikit-learn",
        create_tree,
        create_small_table,
        job_count=-1,
    )
    time_sklearn_subsets(
        bench, f"{prefix}, random forest: scikit-learn", create_forest, create_small_table
    )
    time_sklearn_selector(bench, f"{prefix}, GBT: LightGBM", create_lightgbm, create_small_table)
    time_sklearn_subsets(bench, f"{prefix}, XGBoost: xgboost", create_xgboost, create_small_table)

    case = f"Forward 8 of 20, {16 * row_count / 1e6:g}M, GBT"
    time_sparkfs(bench, case, GBTClassifier, create_large_table, 1, False, numFeatures=8)
    time_sklearn_subsets(
        bench, f"{case}: LightGBM", create_lightgbm, create_large_table, COARSE_SIZES
    )

    def create_medium_table():
        return create_nonlinear_table(row_count, 200)

    case = f"Forward 10 of 200, {row_count // 1000}k, GBT"
    time_sparkfs(bench, case, GBTClassifier, create_medium_table, 1, False, numFeatures=10)
    time_sklearn_subsets(
        bench,
        f"{case}: LightGBM",
        create_lightgbm,
        create_medium_table,
        range(1, 11),
        subset_count=1955,
    )

    case = f"Recursive 20 of {width}, {row_count // 1000}k, GBT"
    time_sparkfs(
        bench,
        case,
        GBTClassifier,
        create_wide_table,
        1,
        False,
        numFeatures=20,
        direction="recursive",
    )
    time_rfecv(bench, f"{case}: LightGBM", create_wide_table, 20)
    time_auto_selector(bench, 2 * row_count, 300)
    load_arrays.cache_clear()

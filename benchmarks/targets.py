"""Times the headline workloads and their peers. sparkfs times a whole fit from uncached Parquet."""

import json
import os
import subprocess
from functools import partial

import numpy as np
from pyspark.ml.classification import (
    DecisionTreeClassifier,
    GBTClassifier,
    LogisticRegression,
    RandomForestClassifier,
)
from pyspark.ml.evaluation import (
    BinaryClassificationEvaluator,
    MulticlassClassificationEvaluator,
    RegressionEvaluator,
)
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.regression import GeneralizedLinearRegression, LinearRegression
from pyspark.ml.stat import Correlation

from benchmarks import workloads
from benchmarks.workloads import (
    ROOT,
    create_labeled_table,
    create_linear_table,
    create_nonlinear_table,
    create_weak_table,
    list_candidates,
)
from sparkfs import (
    BorutaSelector,
    CorrelationFilter,
    DevianceEvaluator,
    MRMRSelector,
    SequentialFeatureSelector,
)
from tests.datasets import MADELON_CONFIRMED

PEER_PYTHON = os.environ.get("SPARKFS_PEER_PYTHON", ROOT / ".venv-peers" / "bin" / "python")
PEER_TIMEOUT_SECONDS = 300

LEARNERS = {
    "linear": lambda: (LinearRegression(labelCol="y"), RegressionEvaluator(labelCol="y")),
    "logistic": lambda: (LogisticRegression(), BinaryClassificationEvaluator()),
    "lasso": lambda: (
        LinearRegression(labelCol="y", regParam=0.01, elasticNetParam=1),
        RegressionEvaluator(labelCol="y"),
    ),
    "elastic net": lambda: (
        LogisticRegression(regParam=0.01, elasticNetParam=0.5),
        BinaryClassificationEvaluator(),
    ),
    "multinomial": lambda: (
        LogisticRegression(labelCol="five"),
        MulticlassClassificationEvaluator(labelCol="five", metricName="logLoss"),
    ),
    "Poisson": lambda: (
        GeneralizedLinearRegression(labelCol="count", family="poisson"),
        DevianceEvaluator(labelCol="count", family="poisson"),
    ),
    "tree": lambda: (DecisionTreeClassifier(), BinaryClassificationEvaluator()),
    "forest": lambda: (RandomForestClassifier(), BinaryClassificationEvaluator()),
    "GBT": lambda: (GBTClassifier(), BinaryClassificationEvaluator()),
}


def create_forward_selector(learner, feature_count, **params):
    estimator, evaluator = LEARNERS[learner]()
    return SequentialFeatureSelector(
        estimator=estimator, evaluator=evaluator, numFeatures=feature_count, **params
    )


def fit_selector(bench, selector, path):
    frame = bench.read_table(path)
    return selector.setInputCols(list_candidates(frame)).fit(frame)


def run_empty_map(bench, path):
    """Send all values to a Python worker as one array column: the lower bound for any library."""

    def consume_batches(batches):
        for _ in batches:
            pass
        return iter(())

    frame = bench.read_table(path)
    frame.selectExpr(f"array({','.join(list_candidates(frame))})").mapInArrow(
        consume_batches, "x int"
    ).collect()


def warm_up_reader(bench, selector):
    """Run large reads first, so that JIT compilation in the JVM does not slow the first case."""
    for _ in range(2):
        fit_selector(bench, selector, create_linear_table(1_000_000, 100))
        run_empty_map(bench, create_linear_table(1_000_000, 100))


def compute_mllib_correlation(bench, path, method):
    frame = bench.read_table(path)
    vectors = VectorAssembler(inputCols=list_candidates(frame), outputCol="v").transform(frame)
    return Correlation.corr(vectors, "v", method).head()[0].toArray()


def run_mllib_loop(bench, path, learner, subsets):
    """Assemble, fit and evaluate each of ``subsets`` on each fold of a cached frame, with MLlib."""
    estimator, evaluator = LEARNERS[learner]()
    frame = bench.read_table(path).selectExpr("*", "int(rand(0) * 3) AS fold").cache()
    for subset in subsets:
        data = VectorAssembler(inputCols=subset, outputCol="features").transform(frame)
        for fold in range(3):
            model = estimator.fit(data.where(f"fold != {fold}"))
            evaluator.evaluate(model.transform(data.where(f"fold = {fold}")))
    frame.unpersist()


def time_peer(bench, case, name, create_table, note=str):
    if bench.is_selected(f"{case}: {name}"):
        command = [PEER_PYTHON, ROOT / "benchmarks" / "peers.py", name, create_table()]
        try:
            output = subprocess.check_output(command, text=True, timeout=PEER_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            bench.record_result(
                f"{case}: {name}", PEER_TIMEOUT_SECONDS, "stopped unfinished", at_least=True
            )
            return
        result = json.loads(output.splitlines()[-1])
        bench.record_result(f"{case}: {name}", result["seconds"], note(result["selected"]))


def time_correlation(bench, case, method, shape, has_missing=False, use_mllib=True):
    def compute_correlations(*missing_args):
        return fit_selector(
            bench, CorrelationFilter(method=method), create_linear_table(*shape, *missing_args)
        ).correlations

    def format_difference(matrix):
        expected = (
            compute_mllib_correlation(bench, create_linear_table(*shape), method)
            if use_mllib
            else None
        )
        return (
            f"differs from MLlib by {np.abs(matrix - expected).max(axis=None):.0e}"
            if use_mllib
            else ""
        )

    bench.time_case(
        f"{case}: sparkfs",
        compute_correlations,
        note=format_difference if bench.is_selected(f"{case}: MLlib") else lambda _: "",
    )
    bench.time_case(
        f"{case}: empty mapInArrow", lambda: run_empty_map(bench, create_linear_table(*shape))
    )
    if has_missing:
        bench.time_case(f"{case}, 5% missing: sparkfs", lambda: compute_correlations(0.05))
    if use_mllib:
        bench.time_case(
            f"{case}: MLlib",
            lambda: compute_mllib_correlation(bench, create_linear_table(*shape), method),
            run_count=1,
            warm_up=False,
        )


def time_mrmr(bench, case, shape):
    selectors = {
        "sparkfs": MRMRSelector(numFeatures=50),
        "our Pearson with keep=label": CorrelationFilter(keep="label"),
    }
    for variant, selector in selectors.items():
        bench.time_case(
            f"{case}: {variant}",
            lambda selector=selector: fit_selector(bench, selector, create_linear_table(*shape)),
        )


def time_sequential(bench, learner):
    case, create_table = (
        f"Forward 8 of 20, 100k, {learner}",
        lambda: create_labeled_table(100_000, 20),
    )
    bench.time_case(
        f"{case}: sparkfs",
        lambda: fit_selector(bench, create_forward_selector(learner, 8), create_table()),
        note=lambda m: str(m.selectedFeatures),
    )
    # Extrapolate to all 132 subsets from one of each size from 1 to 8.
    subsets = [[f"x{j}" for j in range(size)] for size in range(1, 9)]
    if bench.is_selected(f"{case}: MLlib loop"):
        run_mllib_loop(bench, create_table(), learner, subsets[-1:])
    bench.time_case(
        f"{case}: MLlib loop",
        lambda: run_mllib_loop(bench, create_table(), learner, subsets),
        run_count=1,
        warm_up=False,
        scale=132 / 8,
    )
    time_peer(bench, case, f"scikit-learn {learner}", create_table)


def time_large_logistic(bench, name, row_count):
    case = f"Forward 8 of 50, {name}, logistic"
    for variant, learner in (("sparkfs", "logistic"), ("our least squares", "linear")):
        bench.time_case(
            f"{case}: {variant}",
            lambda learner=learner: fit_selector(
                bench, create_forward_selector(learner, 8), create_linear_table(row_count, 50)
            ),
            note=lambda model: str(model.selectedFeatures),
        )


def time_spark_engine(bench, name, row_count, subset_count):
    """Time a tree with engine="spark". The MLlib loop runs ``subset_count`` of the 10 subsets."""
    case, create_table = (
        f"Forward 1 of 10, {name}, MLlib fits",
        lambda: create_linear_table(row_count, 10),
    )
    singletons = [[f"x{j}"] for j in range(subset_count)]
    variants = {
        f"{case}: sparkfs": (
            lambda: fit_selector(
                bench, create_forward_selector("tree", 1, engine="spark"), create_table()
            ),
            1,
        ),
        f"{case}: MLlib loop": (
            lambda: run_mllib_loop(bench, create_table(), "tree", singletons),
            10 / subset_count,
        ),
    }
    # The JVM takes a minute to compile MLlib's trees, so both first run on the small table.
    for variant in filter(bench.is_selected, variants if subset_count == 10 else ()):
        variants[variant][0]()
    for variant, (action, scale) in variants.items():
        bench.time_case(variant, action, run_count=1, warm_up=False, scale=scale)


def time_boruta(bench, case, create_table, relevant_indices, peer_names, run_count=3):
    def format_recall(selected_indices):
        true_count = len(relevant_indices & set(selected_indices))
        false_count = len(set(selected_indices) - relevant_indices)
        return f"{true_count} of {len(relevant_indices)}, {false_count} false"

    bench.time_case(
        f"{case}: sparkfs",
        lambda: fit_selector(bench, BorutaSelector(), create_table()),
        run_count,
        note=lambda model: format_recall([int(name[1:]) for name in model.confirmedCols]),
    )
    for name in peer_names:
        time_peer(bench, case, name, create_table, format_recall)


def run_suite(bench):
    if bench.is_selected("Pearson 1M x 100: sparkfs"):
        warm_up_reader(bench, CorrelationFilter())
    time_correlation(bench, "Pearson 1M x 100", "pearson", (1_000_000, 100), has_missing=True)
    time_correlation(bench, "Pearson 100k x 1000", "pearson", (100_000, 1000), has_missing=True)
    time_correlation(bench, "Spearman 100k x 20", "spearman", (100_000, 20))
    time_correlation(bench, "Spearman 1M x 100", "spearman", (1_000_000, 100), use_mllib=False)
    time_mrmr(bench, "MRMR 50 of 1000, 100k", (100_000, 1000))
    for learner in ("linear", "lasso", "logistic", "elastic net", "multinomial", "Poisson"):
        time_sequential(bench, learner)
    bench.time_case(
        "Forward 10 of 100, 1M, linear: sparkfs",
        lambda: fit_selector(
            bench, create_forward_selector("linear", 10), create_linear_table(1_000_000, 100)
        ),
    )
    time_large_logistic(bench, "1M", 1_000_000)
    time_large_logistic(bench, "2M", 2_000_000)
    time_spark_engine(bench, "100k", 100_000, subset_count=10)
    time_spark_engine(bench, "2M", 2_000_000, subset_count=5)
    if workloads.MADELON_PATH.exists():
        relevant_indices = {int(name[1:]) - 1 for name in MADELON_CONFIRMED}
        time_boruta(
            bench,
            "Boruta Madelon",
            lambda: workloads.create_madelon_table(2000),
            relevant_indices,
            ["bankai-boruta", "BorutaPy", "boruta-fru"],
        )
    else:
        print(f"Skipping Madelon: {workloads.MADELON_PATH} does not exist. Set SPARKFS_TEST_DATA.")
    time_boruta(
        bench,
        "Boruta weak 200k x 100",
        lambda: create_weak_table(200_000, 100),
        set(range(14)),
        ["bankai-boruta"],
    )
    create_table = partial(create_nonlinear_table, 150_000, 120)
    time_boruta(bench, "Boruta curved 150k x 120", create_table, set(range(8)), ["bankai-boruta"])
    time_boruta(
        bench,
        "Boruta weak 2M x 100",
        lambda: create_weak_table(2_000_000, 100),
        set(range(14)),
        [],
        run_count=1,
    )

"""Times QualityFilter against Pearson and on a million slots, then maxVif and stability."""

import time
from functools import cache, partial

import numpy as np
import pandas as pd
from pyspark.ml.stat import Summarizer
from pyspark.sql import functions as F
from statsmodels.stats.outliers_influence import variance_inflation_factor

from benchmarks.surface import create_hashed_text_table
from benchmarks.targets import create_forward_selector, fit_selector, warm_up_reader
from benchmarks.workloads import (
    cache_as_parquet,
    create_linear_table,
    create_weak_table,
    list_candidates,
)
from sparkfs import BorutaSelector, CorrelationFilter, QualityFilter, StabilitySelector

SLOT_COUNT = 1 << 20


@cache_as_parquet
def create_counts_table(part_index, row_count, column_count):
    """Create the linear table as integers of 2 to 6 digits. x0 is a row index and x1 constant."""
    table = create_linear_table.__wrapped__(part_index, row_count, column_count)
    for j in range(column_count):
        table[f"x{j}"] = (table[f"x{j}"] * 10 ** (1 + j % 5)).round().astype(np.int64)
    return table.assign(x0=part_index * row_count + np.arange(row_count), x1=7)


def format_selected_count(model):
    return f"kept {len(model.selectedFeatures):,}"


def time_single_run(bench, name, action, create_table, **fields):
    """Time one call of ``action(path)``, after a warm-up on a small table."""
    if bench.is_selected(name):
        with bench.record_errors(name):
            action(create_linear_table(5000, 20))
            bench.time_case(
                name, partial(action, create_table()), run_count=1, warm_up=False, **fields
            )


def time_quality_filter(bench, case, create_table):
    """Time both filters. Each warms up on the same table, to exclude compiling its reader."""
    bench.time_case(
        f"{case}: sparkfs",
        lambda: fit_selector(bench, QualityFilter(), create_table()),
        2,
        note=format_selected_count,
    )
    bench.time_case(
        f"{case}: our Pearson", lambda: fit_selector(bench, CorrelationFilter(), create_table()), 2
    )
    time_drift(
        bench, case, lambda: bench.read_table(create_table()), QualityFilter(inputCols=["x*"])
    )


def time_drift(bench, case, read_frame, selector):
    """Time computeDrift on the rows of the fit. The warm-up fits the Model."""
    get_model = cache(lambda: selector.fit(read_frame()))
    bench.time_case(f"{case}: our computeDrift", lambda: get_model().computeDrift(read_frame()), 2)


def time_wide_vector(bench, case, row_count):
    def read_frame():
        return bench.read_table(create_hashed_text_table(bench, row_count, SLOT_COUNT, 500_000))

    def summarize_slots():
        metrics = Summarizer.metrics("min", "max", "numNonZeros")
        return read_frame().select(metrics.summary(F.col("features"))).collect()

    bench.time_case(
        f"{case}: sparkfs",
        lambda: QualityFilter().fit(read_frame()),
        run_count=2,
        note=format_selected_count,
    )
    bench.time_case(f"{case}: MLlib Summarizer", summarize_slots, run_count=2)
    time_drift(bench, case, read_frame, QualityFilter())


def time_vif(bench, case, create_table, with_statsmodels):
    def prepare_fit(**params):
        return partial(fit_selector, bench, CorrelationFilter(threshold=1, **params))

    time_single_run(bench, f"{case}: our Pearson", prepare_fit(), create_table)
    time_single_run(
        bench, f"{case}: sparkfs", prepare_fit(maxVif=5), create_table, note=format_selected_count
    )
    if with_statsmodels and bench.is_selected(f"{case}: statsmodels"):
        frame = pd.read_parquet(create_table())
        x = frame[list_candidates(frame)].to_numpy()
        x, start = np.column_stack([np.ones(len(x)), x]), time.perf_counter()
        while max(factors := [variance_inflation_factor(x, j) for j in range(1, x.shape[1])]) > 5:
            x = np.delete(x, 1 + np.argmax(factors), axis=1)
        bench.record_result(
            f"{case}: statsmodels", time.perf_counter() - start, f"kept {len(factors)}"
        )


def time_stability(bench, case, create_selector, create_table):
    def fit_stability():
        return fit_selector(bench, StabilitySelector(selector=create_selector()), create_table())

    def fit_subsample():
        frame = bench.read_table(create_table())
        return create_selector().setInputCols(list_candidates(frame)).fit(frame.sample(0.5, seed=0))

    bench.time_case(f"{case}: our fits in a loop", fit_subsample, run_count=1, scale=20)
    bench.time_case(
        f"{case}: sparkfs", fit_stability, run_count=1, warm_up=False, note=format_selected_count
    )


def run_suite(bench):
    if bench.is_selected("Quality 1M x 100: sparkfs"):
        warm_up_reader(bench, QualityFilter())
    time_quality_filter(bench, "Quality 1M x 100", lambda: create_linear_table(1_000_000, 100))
    time_quality_filter(bench, "Quality 100k x 1000", lambda: create_linear_table(100_000, 1000))
    time_quality_filter(
        bench,
        "Quality 1M x 100, whole numbers and an id",
        lambda: create_counts_table(1_000_000, 100),
    )
    time_wide_vector(bench, "Quality 200k x 1M sparse slots", 200_000)
    time_vif(
        bench, "maxVif 20k x 30", lambda: create_linear_table(20_000, 30), with_statsmodels=True
    )
    time_vif(
        bench,
        "maxVif 10k x 2000",
        lambda: create_linear_table(10_000, 2000),
        with_statsmodels=False,
    )
    time_stability(
        bench,
        "Stability of forward 8 of 20, 100k, linear",
        lambda: create_forward_selector("linear", 8),
        lambda: create_linear_table(100_000, 20),
    )
    time_stability(
        bench,
        "Stability of Boruta, weak 20k x 50",
        BorutaSelector,
        lambda: create_weak_table(20_000, 50),
    )

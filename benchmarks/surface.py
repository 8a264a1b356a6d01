"""Times every selector by interface, table shape, option and table size.

Each case runs once. Its result records its section of the page and, under the key "neighbour", its
baseline: the case that differs from it only in the factor under test.
"""

import tempfile
import time
from contextlib import contextmanager
from functools import partial

import numpy as np
from pyspark.ml.feature import HashingTF, VectorAssembler
from pyspark.sql import functions as F

from benchmarks.features import (
    DEFAULT_SELECTORS,
    MAIN_SELECTORS,
    OPTIONS,
    ROLE_SQL,
    create_imputing_selector,
    create_option_selector,
)
from benchmarks.interfaces import INTERFACES, prepare_column_fit, prepare_vector_fit
from benchmarks.targets import fit_selector
from benchmarks.workloads import (
    CACHE_DIRECTORY,
    cache_as_parquet,
    create_flights_table,
    create_labeled_table,
    create_linear_table,
    create_strings_table,
    list_candidates,
)
from sparkfs import CorrelationFilter, writeReport

SMALL_SHAPE, MEDIUM_SHAPE = "5k x 20", "300k x 30"
"""Rows of the first size are collected to the driver. The second stays on the executors."""

ROW_COUNT, BASE_SHAPE = 100_000, "100k x 30"
"""The size of the baseline for the shape and option cases."""

SHORT_SHAPE, LONG_SHAPE, NARROW_SHAPE, WIDE_SHAPE = "200k x 30", "2M x 30", "30k x 30", "30k x 300"
TABLES = {
    SMALL_SHAPE: lambda: create_labeled_table(5000, 20),
    MEDIUM_SHAPE: lambda: create_labeled_table(300_000, 30),
    BASE_SHAPE: lambda: create_labeled_table(ROW_COUNT, 30),
    SHORT_SHAPE: lambda: create_labeled_table(200_000, 30),
    LONG_SHAPE: lambda: create_labeled_table(2_000_000, 30),
    NARROW_SHAPE: lambda: create_labeled_table(30_000, 30),
    WIDE_SHAPE: lambda: create_labeled_table(30_000, 300),
}
EXECUTOR_SCALING_SELECTORS = ("Pearson", "Boruta")

_WORKER_IDLE_SECONDS = 20
"""Spark stops Python workers after an idle minute, and restarting them would slow the next case."""


@cache_as_parquet
def create_many_levels_table(part_index, row_count, column_count):
    """Create the labeled table with x0, the strongest column, as a string of 950 levels."""
    table = create_labeled_table.__wrapped__(part_index, row_count, column_count)
    levels = np.array([f"area {k}" for k in range(950)], dtype=object)
    return table.assign(
        x0=levels[(table.x0.rank(method="first") - 1).astype(int) * 950 // row_count]
    )


def create_hashed_text_table(bench, row_count, slot_count, vocabulary_size):
    """Return the path of a table of 50-word documents. The labels depend on words 1 to 8.

    Most words of the vocabulary are rare.
    """
    path = CACHE_DIRECTORY / f"hashed_text-{row_count}-{slot_count}-{vocabulary_size}"
    if not (path / "_SUCCESS").exists():
        word = f"string(int({vocabulary_size} * pow(pmod(xxhash64(id, k), 1000003) / 1000003, 3)))"
        words = f"transform(sequence(1, 50), k -> {word}) AS words"
        y = "size(filter(words, w -> int(w) BETWEEN 1 AND 8)) + randn(0) AS y"
        frame = bench.spark.range(row_count).selectExpr(words).selectExpr("words", y)
        hashing_tf = HashingTF(inputCol="words", outputCol="features", numFeatures=slot_count)
        frame = hashing_tf.transform(frame).selectExpr("features", "y", "double(y > 3) AS label")
        frame.write.mode("overwrite").parquet(str(path))
    return str(path)


@contextmanager
def override_setting(spark, key, value):
    spark.conf.set(key, value)
    try:
        yield
    finally:
        spark.conf.unset(key)


class CaseRunner:
    def __init__(self, bench):
        self.bench, self._warmed_up_names, self._last_ping_time = bench, set(), 0.0

    def time_case(self, section, name, prepare, baseline=None):
        """Time the callable that ``prepare()`` returns."""
        if self.bench.is_selected(name):
            fields = {"section": section, "neighbour": baseline}
            with self.bench.record_errors(name, **fields):
                action = prepare()
                self._ping_workers()
                self.bench.time_case(name, action, run_count=1, warm_up=False, **fields)

    def time_row(
        self,
        section,
        case,
        create_table,
        baseline_case=None,
        selector_names=MAIN_SELECTORS,
        interface=prepare_column_fit,
    ):
        """Time each selector on a table. ``baseline_case`` is the title of the baseline row."""

        def prepare_fit(selector_name):
            self._warm_up(selector_name)
            return interface(self.bench, DEFAULT_SELECTORS[selector_name](), create_table())

        for selector_name in selector_names:
            baseline = baseline_case and f"{baseline_case}: {selector_name}"
            self.time_case(
                section, f"{case}: {selector_name}", partial(prepare_fit, selector_name), baseline
            )

    def _warm_up(self, selector_name):
        """Load the kernels of ``selector_name`` on the driver and in the workers."""
        if selector_name not in self._warmed_up_names:
            self._warmed_up_names.add(selector_name)
            selector = DEFAULT_SELECTORS[selector_name]()
            if selector.hasParam("numFeatures"):
                selector.setNumFeatures(16 if selector_name == "recursive" else 2)
            fit_selector(self.bench, selector, TABLES[SMALL_SHAPE]())
            # The remaining selectors reuse these kernels.
            if selector_name in MAIN_SELECTORS and selector_name != "Stability":
                with override_setting(self.bench.spark, "spark.sparkfs.maxDriverBytes", "0"):
                    fit_selector(self.bench, selector, TABLES[SMALL_SHAPE]())

    def _ping_workers(self):
        if time.monotonic() - self._last_ping_time > _WORKER_IDLE_SECONDS:
            rows = self.bench.spark.range(2, numPartitions=2)
            rows.mapInArrow(lambda batches: batches, "id long").collect()
            self._last_ping_time = time.monotonic()


def time_interfaces(runner):
    for size in (SMALL_SHAPE, MEDIUM_SHAPE):
        for name, interface in INTERFACES.items():
            if size == SMALL_SHAPE and runner.bench.is_selected(
                first_name := f"{size}, {name}: Quality"
            ):
                # The first use of an interface loads its modules.
                with runner.bench.record_errors(first_name):
                    interface(runner.bench, DEFAULT_SELECTORS["Quality"](), TABLES[SMALL_SHAPE]())()
            baseline_case = None if name == "columns" else f"{size}, columns"
            runner.time_row(
                "interfaces", f"{size}, {name}", TABLES[size], baseline_case, interface=interface
            )


def time_shapes(runner):
    time_row, bench = partial(runner.time_row, "shapes", baseline_case=BASE_SHAPE), runner.bench
    runner.time_row(
        "shapes",
        BASE_SHAPE,
        TABLES[BASE_SHAPE],
        selector_names=[*MAIN_SELECTORS, "lasso", "Poisson"],
    )
    time_row("half missing", lambda: create_linear_table(ROW_COUNT, 30, 0.5))
    time_row("mostly strings", lambda: create_strings_table(ROW_COUNT, 30))
    level_selectors = ["Pearson", "linear", "logistic", "lasso", "GBT", "Boruta"]
    time_row(
        "a string of 950 levels",
        lambda: create_many_levels_table(ROW_COUNT, 30),
        selector_names=level_selectors,
    )
    time_row("flights, 100k", lambda: create_flights_table(ROW_COUNT))
    with override_setting(bench.spark, "spark.sql.files.maxPartitionBytes", "1m"):
        # Partitioning affects only the first pass, and these selectors cover all its variants.
        pass_selectors = ["Quality", "Pearson", "linear", "Boruta"]
        time_row(
            "1000 partitions",
            lambda: create_linear_table(ROW_COUNT, 30, file_count=1000),
            selector_names=pass_selectors,
        )
    # A forward search would fit 15 GBTs per candidate, so wide tables use "recursive".
    wide_selectors = [selector_name for selector_name in MAIN_SELECTORS if selector_name != "GBT"]
    time_row("300 x 3000", lambda: create_linear_table(300, 3000), selector_names=wide_selectors)
    create_text_table = partial(create_hashed_text_table, bench, 10_000, 2048, 5000)
    time_row(
        "hashed text, 10k x 2048",
        create_text_table,
        selector_names=wide_selectors,
        interface=prepare_vector_fit,
    )


def time_options(runner):
    bench = runner.bench

    def prepare_fit(selector_name, option, create_table):
        def fit_with_option(path):
            frame = bench.read_table(path).withColumns(
                {k: F.expr(sql) for k, sql in ROLE_SQL.items()}
            )
            selector = create_option_selector(selector_name, option)
            return selector.setInputCols(list_candidates(frame)).fit(frame)

        # The options of these selectors use separate kernels.
        if selector_name in ("Quality", "GBT", "Boruta"):
            fit_with_option(create_labeled_table(600, 30))
        return partial(fit_with_option, create_table())

    def time_option(selector_name, name, option, create_table, baseline_case):
        prepare_case = partial(prepare_fit, selector_name, option, create_table)
        runner.time_case(
            "options", f"{selector_name}: {name}", prepare_case, f"{baseline_case}: {selector_name}"
        )

    for selector_name, options in OPTIONS.items():
        for name, option in options.items():
            time_option(selector_name, name, option, TABLES[BASE_SHAPE], BASE_SHAPE)
    for selector_name in ("logistic", "GBT"):
        time_option(
            selector_name,
            "racing=False",
            {"racing": False},
            TABLES[MEDIUM_SHAPE],
            f"{MEDIUM_SHAPE}, columns",
        )
    for selector_name in ("linear", "logistic"):
        dummy_params = {"categoricalEncoding": "dummy", "outputCol": "features"}
        time_option(
            selector_name,
            "dummy encoding",
            dummy_params,
            lambda: create_strings_table(ROW_COUNT, 30),
            "mostly strings",
        )

    def prepare_report(has_holdout):
        frame = bench.read_table(TABLES[BASE_SHAPE]())
        model = fit_selector(bench, create_imputing_selector("logistic"), TABLES[BASE_SHAPE]())
        rows = (
            frame.where(f"{ROLE_SQL['holdout']} = {is_holdout}") for is_holdout in ("false", "true")
        )
        return partial(
            _call_with_temporary_path,
            lambda path: writeReport(model, path, *(rows if has_holdout else ())),
        )

    for name, has_holdout in (("writeReport", False), ("writeReport with train and test", True)):
        runner.time_case(
            "options",
            f"logistic: {name}",
            partial(prepare_report, has_holdout),
            f"{BASE_SHAPE}: logistic",
        )


def time_growth(runner):
    for size, selector_names in (
        (SHORT_SHAPE, DEFAULT_SELECTORS),
        (LONG_SHAPE, DEFAULT_SELECTORS),
        (NARROW_SHAPE, MAIN_SELECTORS),
        (WIDE_SHAPE, MAIN_SELECTORS),
    ):
        runner.time_row("growth", size, TABLES[size], selector_names=selector_names)


def time_wide_model(runner):
    bench, models = runner.bench, []

    def get_model():
        if not models:
            models.append(fit_selector(bench, CorrelationFilter(), create_linear_table(2000, 5000)))
        return models[0]

    def save_and_load(path):
        get_model().save(path)
        return type(get_model()).load(path)

    def prepare_query(build_query):
        """Return a callable that builds and executes the query, so planning is timed too."""
        frame, _ = bench.read_table(create_linear_table(2000, 5000)), get_model()
        return lambda: build_query(frame).write.format("noop").mode("overwrite").save()

    def assemble_selected(frame):
        return VectorAssembler(inputCols=get_model().selectedCols, outputCol="v").transform(frame)

    def time_case(name, prepare, baseline=None):
        baseline = baseline and f"5000 columns: {baseline}"
        runner.time_case("options", f"5000 columns: {name}", prepare, baseline)

    time_case("fit", lambda: create_linear_table(2000, 5000) and get_model)
    time_case(
        "save and load", lambda: get_model() and partial(_call_with_temporary_path, save_and_load)
    )
    time_case("df.drop", lambda: prepare_query(lambda frame: frame.drop(*get_model().droppedCols)))
    time_case("transform", lambda: prepare_query(get_model().transform), "df.drop")
    time_case(
        "VectorAssembler", lambda: prepare_query(lambda frame: assemble_selected(frame).select("v"))
    )
    time_case(
        "outputCol",
        lambda: prepare_query(
            lambda frame: get_model().setOutputCol("v").transform(frame).select("v")
        ),
        "VectorAssembler",
    )


def _call_with_temporary_path(action):
    with tempfile.TemporaryDirectory() as directory:
        return action(f"{directory}/output")


def run_suite(bench):
    runner = CaseRunner(bench)
    for time_section in (time_interfaces, time_shapes, time_options, time_growth, time_wide_model):
        time_section(runner)


def time_remote_interfaces(bench):
    """Time the interfaces that require a separate session."""
    runner = CaseRunner(bench)
    for size in (SMALL_SHAPE, MEDIUM_SHAPE):
        runner.time_row(
            "interfaces", f"{size}, {bench.environment}", TABLES[size], f"{size}, columns"
        )
    if bench.environment == "2 executors":
        time_executor_scaling(bench, runner)


def time_executor_scaling(bench, runner=None):
    runner = runner or CaseRunner(bench)
    runner.time_row(
        "growth",
        f"{LONG_SHAPE}, {bench.environment}",
        TABLES[LONG_SHAPE],
        selector_names=EXECUTOR_SCALING_SELECTORS,
    )


def time_first_fits(bench):
    """Time each selector's first fit, with a cold JVM, an empty numba cache and no workers."""
    path = TABLES[SMALL_SHAPE]()
    for name, create_selector in MAIN_SELECTORS.items():
        action = prepare_column_fit(bench, create_selector(), path)
        bench.time_case(f"first fit: {name}", action, run_count=1, warm_up=False, section="shapes")

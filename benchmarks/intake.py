"""Times ingestion against an empty ``mapInArrow``, then string columns and Boruta's options."""

from contextlib import suppress
from functools import partial

from benchmarks.targets import create_forward_selector, fit_selector, run_empty_map, warm_up_reader
from benchmarks.workloads import create_linear_table, create_strings_table
from sparkfs import BorutaSelector, CorrelationFilter

RUN_COUNT = 5
BASELINE_SHAPE = (200_000, 30)
SELECTORS = {
    "Pearson": CorrelationFilter,
    "Forward 5, linear": lambda: create_forward_selector("linear", 5),
    "Boruta": BorutaSelector,
}
BORUTA_OPTIONS = {
    "permutation importance": {"importance": "permutation"},
    "20 classes": {"labelCol": "twenty", "labelType": "categorical"},
}


class IngestionOnlyBoruta(BorutaSelector):
    """Reads, caches, summarizes, samples and encodes the rows, then stops before the first tree."""

    def _create_runner(self, table, preprocessor):
        # On the executors, encoding is lazy and would otherwise run in the first round.
        for runner in super()._create_runner(table, preprocessor)._level_runners:
            runner._row_samples.select([-1]).collect()
        raise InterruptedError

    def _fit(self, dataset):
        with suppress(InterruptedError):
            super()._fit(dataset)


def time_ingestion(bench, name, shape):
    """Time ingestion. Selecting one column by least squares costs ingestion and one more pass."""
    factories = {
        "Boruta": IngestionOnlyBoruta,
        "Sequential": lambda: create_forward_selector("linear", 1),
    }
    for selector_name, create_selector in factories.items():
        case = f"Intake for {selector_name}, {name}"
        bench.time_case(
            f"{case}: sparkfs",
            lambda create_selector=create_selector: fit_selector(
                bench, create_selector(), create_linear_table(*shape)
            ),
            RUN_COUNT,
        )
        bench.time_case(
            f"{case}: empty mapInArrow",
            lambda: run_empty_map(bench, create_linear_table(*shape)),
            RUN_COUNT,
        )


def time_with_baseline(
    bench, case, create_case, baseline_name, create_baseline, run_count=RUN_COUNT
):
    bench.time_case(f"{case}: sparkfs", lambda: fit_selector(bench, *create_case()), run_count)
    bench.time_case(
        f"{case}: our {baseline_name}", lambda: fit_selector(bench, *create_baseline()), run_count
    )


def run_suite(bench):
    if bench.is_selected("Intake for Boruta, 1M x 100: sparkfs"):
        warm_up_reader(bench, IngestionOnlyBoruta())
    time_ingestion(bench, "1M x 100", (1_000_000, 100))
    time_ingestion(bench, "150k x 120", (150_000, 120))

    def bind_case(create_selector, create_table):
        return lambda: (create_selector(), create_table())

    create_numeric = partial(create_linear_table, *BASELINE_SHAPE)
    for selector_name, create_selector in SELECTORS.items():
        for quantifier, numeric_stride in (("mostly", 5), ("all", 0)):
            create_string_case = bind_case(
                create_selector, partial(create_strings_table, *BASELINE_SHAPE, numeric_stride)
            )
            case = f"{selector_name}, 200k x 30, {quantifier} strings"
            time_with_baseline(
                bench,
                case,
                create_string_case,
                "fit on numbers",
                bind_case(create_selector, create_numeric),
                run_count=3,
            )
    for name, params in BORUTA_OPTIONS.items():
        create_case = bind_case(partial(BorutaSelector, **params), create_numeric)
        case = f"Boruta, 200k x 30, {name}"
        time_with_baseline(
            bench,
            case,
            create_case,
            "default fit",
            bind_case(BorutaSelector, create_numeric),
            run_count=3,
        )

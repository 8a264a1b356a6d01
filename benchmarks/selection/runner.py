"""Runs every method on one half of the tables. A spawned process cannot import `__main__`."""

import warnings

import pandas as pd

from benchmarks.selection import page, sparkfs_selectors
from benchmarks.selection.cases import create_cases, generate_friedman_cases
from benchmarks.selection.peer_selectors import PEERS
from benchmarks.selection.peers import select_with_peer
from benchmarks.selection.scoring import evaluate_selection
from tests.servers import JVM_OPTIONS, open_spark_session

SPARK_SETTINGS = {
    "spark.master": "local[1]",
    "spark.driver.extraJavaOptions": JVM_OPTIONS,
    "spark.sql.execution.arrow.pyspark.enabled": "true",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
}


def run_half(half):
    """Return one row per method and case. The held-out half includes the Friedman cases."""
    warnings.simplefilter("ignore", UserWarning)
    tasks = [
        (half, case, [*sparkfs_selectors.list_selectors(case), *PEERS])
        for case in create_cases(half)
    ]
    if half == "held-out":
        tasks += [("Friedman", case, page.BORUTA_METHODS) for case in generate_friedman_cases()]
    results = []
    with open_spark_session(SPARK_SETTINGS, None) as spark:
        for group, case, methods in tasks:
            frame = sparkfs_selectors.create_training_frame(spark, case)
            selections = {page.ALL: range(case.x.shape[1])}
            for name in methods:
                is_peer = name in PEERS
                selections[name] = (
                    select_with_peer(name, case)
                    if is_peer
                    else sparkfs_selectors.select_columns(name, case, frame)
                )
            case_key = {"group": group, "table": case.table, "split": case.split}
            results += [
                {**case_key, "method": method, **evaluate_selection(case, selected)}
                for method, selected in selections.items()
            ]
            print(f"{case.table}, split {case.split}", flush=True)
    return pd.DataFrame(results)

"""Turns the results into the tables of docs/selection-quality.md."""

import pandas as pd

from benchmarks.formatting import format_mean_and_error, write_tables
from benchmarks.peer_process import PEERS_VENV, get_version
from benchmarks.selection.cases import HALVES, create_cases
from benchmarks.selection.peer_selectors import PEERS
from benchmarks.selection.sparkfs_selectors import SELECTORS
from benchmarks.workloads import ROOT

PAGE = ROOT / "docs" / "selection-quality.md"
ALL = "All columns"
BORUTA_METHODS = ["Boruta", "BorutaPy", "bankai-boruta"]
METRIC_COLUMNS = ["copies", "real", "score"]


def build_summary_table(results, unit="table"):
    """Yield each method's means. ``unit`` is the independent unit; splits of a table are not."""
    results = results.set_index(["table", "split"])
    baseline = results.score[results.method == ALL]
    yield "Method", "Copies selected", "Real columns kept", "Score", "Against all columns"
    for method, method_results in results.groupby("method", sort=False):
        noise_count, real_count, score = method_results[METRIC_COLUMNS].mean()
        gains = (method_results.score - baseline[method_results.index]).groupby(unit).mean()
        gain = "" if method == ALL else format_mean_and_error(gains)
        yield method, f"{noise_count:.2f}", f"{real_count:.1f}", f"{score:.3f}", gain


def build_default_stop_table(results):
    """Yield each search's gain, scored by the model family that it selected for."""
    yield "Search", "Copies selected", "Real columns kept", *HALVES, "Both", "Median"
    results = results.set_index(["group", "table", "split"])
    for method in (name for name in SELECTORS if name.startswith(("Forward", "Recursive"))):
        score = "linear_score" if method.endswith("linear") else "score"
        method_results, baseline = (results[results.method == name] for name in (method, ALL))
        gains = (method_results[score] - baseline[score]).groupby(["group", "table"]).mean()
        means = (
            format_mean_and_error(group_gains)
            for group_gains in (*(gains[half] for half in HALVES), gains)
        )
        counts = f"{method_results.copies.mean():.2f}", f"{method_results.real.mean():.1f}"
        yield method, *counts, *means, f"{gains.median():+.3f}"


def build_peer_table(groups):
    yield "Boruta's score, less that of", *groups
    scores = [
        results.pivot_table("score", "split" if name == "Friedman" else "table", "method")
        for name, results in groups.items()
    ]
    for peer in BORUTA_METHODS[1:]:
        yield peer, *(format_mean_and_error(score.Boruta - score[peer]) for score in scores)


def build_dataset_table(results):
    methods = [ALL, *BORUTA_METHODS, "Forward, linear", "Recursive, forest", "RFECV"]
    means = results.pivot_table(METRIC_COLUMNS, "table", "method")
    yield "Table", "Half", "Task", "Rows", "Real columns (strings)", *methods
    for half in HALVES:
        for case in (case for case in create_cases(half) if case.split == 0):
            row, shape = (
                means.loc[case.table],
                f"{case.real_count} ({len(case.string_indices) // 2})",
            )
            cells = (
                f"{row['score', m]:.3f} ({row['real', m]:g}+{row['copies', m]:g})" for m in methods
            )
            yield case.table, half, case.task, f"{len(case.y):,}", shape, *cells


def build_version_table():
    yield "Peer", "Versions"
    for peer, (_, packages) in PEERS.items():
        yield (
            peer,
            ", ".join(f"{package} {get_version(PEERS_VENV, package)}" for package in packages),
        )


def write_page(results):
    development, held_out, friedman = (results[results.group == g] for g in (*HALVES, "Friedman"))
    combined = pd.concat([development, held_out])
    groups = {
        "Held-out": held_out,
        "Development": development,
        "Both": combined,
        "Friedman": friedman,
    }
    tables = {
        "held-out": build_summary_table(held_out),
        "development": build_summary_table(development),
        "default stop": build_default_stop_table(combined),
        "friedman": build_summary_table(friedman, unit="split"),
        "against peers": build_peer_table(groups),
        "by table": build_dataset_table(combined),
        "versions": build_version_table(),
    }
    write_tables(PAGE, tables)

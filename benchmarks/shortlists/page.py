"""Writes the saved results into docs/shortlists.md and its chart. Missing methods are skipped."""

import argparse
from itertools import product

import pandas as pd
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator

from benchmarks.formatting import format_mean_and_error, print_tables, write_tables
from benchmarks.shortlists.methods import DEFAULT_SIZE, METHODS, SIZES, score_result
from benchmarks.shortlists.scoring import METRIC_NAMES
from benchmarks.shortlists.tables import HALVES, SPLIT_COUNT, TABLES, list_tables, load_table
from benchmarks.workloads import ROOT

PAGE = ROOT / "docs" / "shortlists.md"
COMPARED_SIZES = (5, 10, 20)
DEFAULT_METHODS = ("auto", "rfecv")
SHORTLIST_METHOD = "auto_top"
CHART_STYLES = {
    "auto": {"color": "#c1121f", "marker": "*", "markersize": 14},
    "auto_top": {"color": "#c1121f", "linewidth": 2.5, "zorder": 3},
    "random": {"color": "#999999", "linestyle": ":"},
    "rfecv": {"color": "#333333", "marker": "D", "markersize": 7},
}
CHART_COLORS = ("#0072b2", "#009e73", "#e69f00", "#cc79a7", "#56b4e9", "#8c564b")


def load_results(half):
    """Return one row per selection. ``difference`` is its score minus that of all columns.

    A method is omitted unless it has a result on every split, so that all means are comparable.
    """
    cases = list(product(list_tables(half), range(SPLIT_COUNT)))
    records = []
    for name in METHODS:
        case_records = [score_result(name, *case) for case in cases]
        if missing_count := case_records.count([]):
            message = f"{name} has no result on {missing_count} of {len(cases)} {half} splits."
            if name == "all":
                raise SystemExit(f"{message} Run `python -m benchmarks.shortlists` first.")
            print(f"Skipped: {message}")
        else:
            records += [record for records in case_records for record in records]
    results = pd.DataFrame(records).set_index(["table", "split"])
    return results.assign(
        difference=results.score - results.score[results.method == "all"].reindex(results.index)
    )


def build_default_table(results):
    """Yield each table's means over its splits, for the methods that choose their own size."""
    names = [name for name in DEFAULT_METHODS if name in set(results.method)]
    means = results.pivot_table(["score", "difference", "column_count"], "table", "method")
    candidate_counts = means["column_count", "all"]
    titles = (title for name in names for title in (METHODS[name].title, "Size"))
    yield "Table", "Metric", "Rows", "Columns", "All columns", *titles

    def format_method_cells(row):
        for name in names:
            yield from (f"{row['difference', name]:+.4f}", f"{row['column_count', name]:.1f}")

    for table, row in means.iterrows():
        shape = f"{len(load_table(table)):,}", f"{candidate_counts[table]:,.0f}"
        metric = METRIC_NAMES[TABLES[table].task]
        yield table, metric, *shape, f"{row['score', 'all']:.4f}", *format_method_cells(row)
    baseline_cells = f"{candidate_counts.mean():.1f}", f"{means['score', 'all'].mean():.4f}"
    yield "**Mean**", "", "", *baseline_cells, *format_method_cells(means.mean())
    minimums = (f"{means['difference', name].min():+.4f}" for name in names)
    yield "**Worst**", "", "", "", "", *(cell for minimum in minimums for cell in (minimum, ""))


def build_size_table(results):
    """Yield each shortlist method's mean difference from all columns."""
    yield "Against all columns", *(f"Top {size}" for size in SIZES)
    for name, differences in compute_mean_curves(results).iterrows():
        yield METHODS[name].title, *(f"{value:+.4f}" for value in differences)


def build_peer_table(results):
    """Yield the paired differences of `SHORTLIST_METHOD` from each peer."""
    yield "AutoSelector minus", *(f"Top {size}" for size in COMPARED_SIZES), "All three"
    shortlists = results[results["size"].isin(COMPARED_SIZES)]
    scores = shortlists.set_index(["size", "method"], append=True).score.unstack("method")
    if SHORTLIST_METHOD not in scores:
        return
    for name in (name for name in METHODS if name in scores and name != SHORTLIST_METHOD):
        differences = (scores[SHORTLIST_METHOD] - scores[name]).unstack("size")
        # The sizes of one split are not independent, so they are averaged before the error.
        columns = *(differences[size] for size in COMPARED_SIZES), differences.mean(axis=1)
        yield METHODS[name].title, *map(_format_paired_difference, columns)


def build_credit_table():
    yield "Table", "Package", "Label", "Source", "Columns removed"
    for name, spec in TABLES.items():
        excluded_columns = ", ".join(f"`{column}`" for column in spec.excluded_columns)
        yield name, spec.source, f"`{spec.label}`", spec.credit, excluded_columns


def compute_mean_curves(results):
    """Return the mean difference from all columns, by shortlist method and size.

    A table with no more columns than the size keeps them all, so its difference is 0.
    """
    shortlists = results[results["size"] != DEFAULT_SIZE]
    differences = shortlists.set_index(["method", "size"], append=True).difference.unstack("size")
    curves = differences.reindex(columns=SIZES).fillna(0).groupby("method").mean()
    return curves.loc[[name for name in METHODS if name in curves.index]]


def create_chart(results_by_half):
    figure = Figure(figsize=(9, 4.9), layout="constrained")
    all_axes = figure.subplots(1, len(results_by_half), sharex=True, sharey=True, squeeze=False)[0]
    colors = dict(
        zip((n for n in METHODS if n not in {"all", *CHART_STYLES}), CHART_COLORS * 2, strict=False)
    )
    legend_handles, minimum = {}, 0
    for axes, (half, results) in zip(all_axes, results_by_half.items(), strict=True):
        axes.axhline(0, color="#888888", linewidth=1)
        for name, curve in compute_mean_curves(results).iterrows():
            style = {"color": colors.get(name), "marker": "o", "markersize": 4}
            (legend_handles[name],) = axes.plot(SIZES, curve, **style | CHART_STYLES.get(name, {}))
            # The random baseline would compress the other curves, so it may leave the chart.
            minimum = minimum if name == "random" else min(minimum, curve.min())
        for name in (name for name in DEFAULT_METHODS if name in set(results.method)):
            point = results.loc[results.method == name, ["column_count", "difference"]].mean()
            style = {"linestyle": "none", "zorder": 4} | CHART_STYLES[name]
            (legend_handles[name],) = axes.plot(*point, **style)
        axes.set(xscale="log", xlabel="Columns selected", title=f"{half.capitalize()} half")
        axes.xaxis.set_major_locator(FixedLocator([min(SIZES) * 2**power for power in range(9)]))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.grid(axis="y", color="#eeeeee")
        axes.spines[["top", "right"]].set_visible(False)
    all_axes[0].set_ylabel("Mean test score minus that of all columns")
    all_axes[0].set_ylim(bottom=1.15 * minimum - 0.005)
    names = [name for name in METHODS if name in legend_handles]
    handles, titles = [legend_handles[n] for n in names], [METHODS[n].title for n in names]
    figure.legend(handles, titles, loc="outside lower center", ncols=4, frameon=False)
    return figure


def build_tables(results_by_half):
    builders = {
        "default": build_default_table,
        "sizes": build_size_table,
        "peers": build_peer_table,
    }
    return {
        f"{half} {name}": build_table(results)
        for half, results in results_by_half.items()
        for name, build_table in builders.items()
    }


def _format_paired_difference(differences):
    """Format the mean with its standard error over table-split pairs, then over tables."""
    table_error = differences.groupby("table").mean().sem()
    return f"{format_mean_and_error(differences, decimal_count=4)} ({table_error:.4f})"


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.shortlists.page", description=__doc__)
    parser.add_argument("--half", choices=HALVES, help="print only this half, and write nothing")
    if half := parser.parse_args().half:
        print_tables(build_tables({half: load_results(half)}))
        return
    results_by_half = {half: load_results(half) for half in HALVES}
    write_tables(PAGE, build_tables(results_by_half) | {"credit": build_credit_table()})
    with rc_context({"svg.hashsalt": "sparkfs"}):
        create_chart(results_by_half).savefig(PAGE.with_suffix(".svg"), metadata={"Date": None})


if __name__ == "__main__":
    main()

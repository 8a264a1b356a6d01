"""Write the recorded results into the tables and the chart of docs/benchmarks.md.

Each table follows the comment with its key in `TABLES`, such as ``<!-- headline -->``.
"""

import math
import re
from collections import defaultdict

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.features import DEFAULT_SELECTORS, MAIN_SELECTORS
from benchmarks.harness import load_results
from benchmarks.scale_out import PROJECTED_CORE_COUNTS
from benchmarks.surface import LONG_SHAPE, NARROW_SHAPE, SHORT_SHAPE, SMALL_SHAPE, WIDE_SHAPE
from benchmarks.workloads import ROOT

PAGE_PATH = ROOT / "docs" / "benchmarks.md"
MAX_RATIO = 3
"""A case slower than its baseline by more than this factor is reported as a slowdown."""

REFERENCE_PATTERN = re.compile("sparkfs|scan|our |empty mapInArrow|bare Spark|asBuiltin|first run")
"""Matches reference timings, which the headline table and the chart exclude."""

SCALING_PAIRS = {
    f"10 x the rows, to {LONG_SHAPE}": (SHORT_SHAPE, LONG_SHAPE),
    f"10 x the columns, to {WIDE_SHAPE}": (NARROW_SHAPE, WIDE_SHAPE),
    f"From two executors to one, on {LONG_SHAPE}": (
        f"{LONG_SHAPE}, 2 executors",
        f"{LONG_SHAPE}, 1 executor",
    ),
}
LONG_GIGABYTES, WIDE_GIGABYTES = 8 * 2e6 * 30 / 1e9, 8 * 1e5 * 1000 / 1e9


def group_by_case(results, section=None):
    """Group results named "case: variant" by case, and add the ``ratio`` to the baseline or NaN."""
    cases = defaultdict(dict)
    for name, result in results.items():
        if section in (None, result.get("section")):
            case, _, variant = name.partition(": ")
            baseline = results.get(result.get("neighbour"), {"seconds": math.nan})
            cases[case][variant] = result | {"ratio": result["seconds"] / baseline["seconds"]}
    return dict(cases)


def format_number(value, is_lower_bound=False):
    if math.isnan(value):
        return "failed"
    return "over " * is_lower_bound + f"{value:.{int(value < 100) + int(value < 3)}f}"


def format_seconds(result):
    """Format the time of ``result``, in bold if its ratio exceeds `MAX_RATIO`."""
    if result is None:
        return ""
    text = format_number(result["seconds"], "at_least" in result)
    return f"**{text}**" if result["ratio"] > MAX_RATIO else text


def format_speedup(sparkfs_result, peer):
    return format_number(peer["seconds"] / sparkfs_result["seconds"], "at_least" in peer)


def format_megabytes(result):
    return f"{result['driver_mb']} / {result['worker_mb']}" if "driver_mb" in (result or ()) else ""


def get_peer_results(timings):
    return {
        variant: result
        for variant, result in timings.items()
        if not REFERENCE_PATTERN.match(variant)
    }


def build_headline_table(results):
    yield "Work", "sparkfs, s", "Peer", "Peer, s", "Peer / sparkfs", "Answer"
    for case, timings in group_by_case(results).items():
        if (sparkfs_result := timings.get("sparkfs")) and (peers := get_peer_results(timings)):
            yield case, format_seconds(sparkfs_result), "", "", "", sparkfs_result["note"]
            for variant, peer in peers.items():
                yield (
                    "",
                    "",
                    variant,
                    format_seconds(peer),
                    format_speedup(sparkfs_result, peer),
                    peer["note"],
                )


def build_reference_table(results):
    """Yield the cases whose reference is a sparkfs fit or an empty Spark job, or is absent."""
    yield "Work", "sparkfs, s", "Beside", "That, s", "sparkfs / that", "Answer"
    for case, timings in group_by_case(results).items():
        if sparkfs_result := timings.get("sparkfs"):
            peers = get_peer_results(timings)
            references = {
                variant: timing
                for variant, timing in timings.items()
                if variant not in ("sparkfs", *peers)
            }
            lines = [
                (variant, format_seconds(timing), format_speedup(timing, sparkfs_result))
                for variant, timing in references.items()
            ]
            for index, line in enumerate(lines or [("", "", "")] * (not peers)):
                yield (
                    ("", "", *line, "")
                    if index
                    else (case, format_seconds(sparkfs_result), *line, sparkfs_result["note"])
                )


def build_matrix(title, rows, format_cell):
    yield title, *MAIN_SELECTORS
    for name, timings in rows.items():
        yield name, *(format_cell(timings.get(selector_name)) for selector_name in MAIN_SELECTORS)


def build_interface_table(results):
    rows = group_by_case(results, "interfaces")
    sorted_cases = sorted(rows, key=lambda case: not case.startswith(SMALL_SHAPE))
    return build_matrix("Seconds", {case: rows[case] for case in sorted_cases}, format_seconds)


def build_shape_table(results):
    return build_matrix("Seconds", group_by_case(results, "shapes"), format_seconds)


def build_memory_table(results):
    cases = group_by_case(results)
    titles = [c for s in ("interfaces", "shapes", "growth") for c in group_by_case(results, s)]
    rows = {case: cases[case] for case in titles if not case.startswith(SMALL_SHAPE)}
    return build_matrix("Driver / worker, MB", rows, format_megabytes)


def build_option_table(results):
    yield "Fit", "With", "Seconds", "Plain, s", "Ratio", "Driver / worker, MB"
    for case, timings in group_by_case(results, "options").items():
        for index, (option, result) in enumerate(timings.items()):
            baseline, ratio = results.get(result["neighbour"]), result["ratio"]
            baseline_cells = (
                (format_number(baseline["seconds"]), format_number(ratio)) if baseline else ("", "")
            )
            yield (
                "" if index else case,
                option,
                format_seconds(result),
                *baseline_cells,
                format_megabytes(result),
            )


def build_growth_table(results):
    cases = group_by_case(results)
    pairs = {name: [cases.get(case, {}) for case in pair] for name, pair in SCALING_PAIRS.items()}
    yield "Fit", *SCALING_PAIRS
    for name in DEFAULT_SELECTORS:
        cells = [
            f"{format_seconds(start[name])} s to {format_seconds(end[name])} s: "
            f"{format_speedup(start[name], end[name])} x"
            if name in start and name in end
            else ""
            for start, end in pairs.values()
        ]
        yield name, *cells


def build_slowdown_table(results):
    """Yield the failed cases and those above `MAX_RATIO`, in descending order of ratio."""
    slowdowns = []
    for case, timings in group_by_case(results).items():
        ratios = {variant: result["ratio"] for variant, result in timings.items()}
        if sparkfs_result := timings.get("sparkfs"):
            references = {
                variant: timing for variant, timing in timings.items() if variant.startswith("our ")
            }
            ratios |= {
                f"beside {variant}": sparkfs_result["seconds"] / references[variant]["seconds"]
                for variant in references
            }
        ratios |= {
            variant: math.inf for variant in timings if math.isnan(timings[variant]["seconds"])
        }
        if excess_ratios := sorted(
            ((r, variant) for variant, r in ratios.items() if r > MAX_RATIO), reverse=True
        ):
            descriptions = (
                f"{variant} {'failed' if math.isinf(r) else f'{r:.1f} x'}"
                for r, variant in excess_ratios
            )
            slowdowns.append((excess_ratios[0][0], case, "; ".join(descriptions)))
    yield "Case", "Times its plain neighbour"
    yield from (row[1:] for row in sorted(slowdowns, reverse=True))


def build_sizing_table(results, row_count=1e9, column_count=1000, core_count=400):
    """Extrapolate the times at `LONG_SHAPE` linearly in bytes. 1 s/GB equals 1 ns/byte."""
    cases = group_by_case(results)
    yield "Fit", "A byte, core-ns", "Estimate, minutes"
    wide_run, narrow_run = (
        cases[f"Pearson {shape}"]["sparkfs"] for shape in ("100k x 1000", "1M x 100")
    )
    product_ns_per_byte = max(wide_run["seconds"] - narrow_run["seconds"], 0) / WIDE_GIGABYTES
    for variant in ("Quality", "Pearson", "Spearman", "linear", "logistic", "Boruta"):
        ns_per_byte = cases[LONG_SHAPE][variant]["seconds"] / LONG_GIGABYTES
        ns_per_byte += product_ns_per_byte * (variant in ("Pearson", "Spearman", "linear"))
        total_seconds = 2 * ns_per_byte * (8 * row_count * column_count / 1e9) / core_count
        yield variant, f"{2 * ns_per_byte:.0f}", f"{total_seconds / 60:.0f}"


def build_scale_out_table(results):
    projection_titles = (f"{core_count} cores, s" for core_count in PROJECTED_CORE_COUNTS)
    yield "Fit", "Tasks, s", "Critical path, s", "Of it, the driver", "Ratio", *projection_titles
    for name, result in group_by_case(results, "scale-out")["scale-out"].items():
        times = [result[f"{key}_seconds"] for key in ("task", "critical", "driver")]
        yield name, *map(format_number, [*times, times[0] / times[1], *result["projected_seconds"]])


TABLES = {
    "headline": build_headline_table,
    "yardsticks": build_reference_table,
    "interfaces": build_interface_table,
    "shapes": build_shape_table,
    "options": build_option_table,
    "gaps": build_slowdown_table,
    "growth": build_growth_table,
    "memory": build_memory_table,
    "scale-out": build_scale_out_table,
    "sizing": build_sizing_table,
}


def format_markdown(rows):
    header, *body = rows
    lines = (header, ["---"] * len(header), *body)
    return "".join(f"| {' | '.join(map(str, cells))} |\n" for cells in lines)


def replace_tables(page, results):
    for name, build_table in TABLES.items():
        marker = f"<!-- {name} -->\n\n"
        if marker not in page:
            print(f"{PAGE_PATH.name} has no marker for the {name} table.")
        try:
            page = re.sub(
                rf"{marker}(\|.*\n)*", marker + format_markdown(build_table(results)), page
            )
        except (KeyError, ValueError) as error:
            print(f"The {name} table is unchanged, because a result is missing: {error}.")
    return page


def write_chart(results):
    bars = {}
    for case, timings in group_by_case(results).items():
        valid_timings = {
            variant: timing
            for variant, timing in timings.items()
            if not math.isnan(timing["seconds"])
        }
        if "sparkfs" in valid_timings and (peers := get_peer_results(valid_timings)):
            fastest_peer = min(peers, key=lambda variant: peers[variant]["seconds"])
            name = fastest_peer.removesuffix(case.split(",")[-1])
            bars[f"{case}, against {name}"] = format_speedup(
                timings["sparkfs"], peers[fastest_peer]
            )
    lengths = [float(label.removeprefix("over ")) for label in bars.values()]

    figure = Figure(figsize=(8, 0.35 * len(bars) + 0.8), layout="constrained")
    axes = figure.subplots()
    container = axes.barh(list(bars), lengths, color="#2a6f97")
    axes.bar_label(container, [f"{label} x" for label in bars.values()], padding=3)
    axes.axvline(1, color="#888888", linewidth=1)
    axes.set(
        xlabel="Times faster than the fastest peer, on two cores", xlim=(0, 1.3 * max(lengths))
    )
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.hashsalt": "sparkfs"}):
        figure.savefig(PAGE_PATH.with_suffix(".svg"), metadata={"Date": None})


if __name__ == "__main__":
    PAGE_PATH.write_text(replace_tables(PAGE_PATH.read_text(), load_results()))
    write_chart(load_results())

"""The figure of a BorutaSelector: importances against the shadows, and hit counts."""

import math

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure
lazy from matplotlib.patches import Patch
lazy from matplotlib.ticker import MaxNLocator

from sparkfs._base.plotting import (
    GRAY,
    GREEN,
    MAX_TICK_LABELS,
    RED,
    YELLOW,
    abbreviate_names,
    create_figure,
)

_MAX_BOXES = 40
_DECISION_COLORS = {"confirmed": GREEN, "tentative": YELLOW, "rejected": RED}

_Box = tuple[str, np.ndarray, str]
"""A label, importances and a color."""


def plot_boruta(
    report: pd.DataFrame, history: pd.DataFrame, test_summary: tuple[int, int, int]
) -> Figure:
    """Plot each feature's importances against the shadows', and its hits against the null.

    ``test_summary`` is the round count, the maximum hit count to reject and the minimum to confirm.
    """
    boxes = _build_boxes(report, history)
    boxes_height = 1.5 + 0.17 * len(boxes)
    figure = create_figure(9, boxes_height + 4)
    box_axes, hit_axes = figure.subplots(2, 1, height_ratios=[boxes_height, 4])
    if boxes:
        _draw_importance_boxes(box_axes, boxes, history)
    _draw_hit_distribution(hit_axes, report, *test_summary)
    decision_counts = report["decision"].value_counts()
    handles = [
        Patch(color=color, label=f"{decision} ({decision_counts.get(decision, 0)})")
        for decision, color in _DECISION_COLORS.items()
    ]
    handles.append(Patch(color=GRAY, label="shadow threshold"))
    figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)
    return figure


def _build_boxes(report: pd.DataFrame, history: pd.DataFrame) -> list[_Box]:
    """Return the boxes in descending order of median importance."""
    importances = {name: x.to_numpy() for name, x in history.groupby("feature")["importance"]}
    decisions = dict(zip(report["feature"], report["decision"], strict=True))
    ranked_names = sorted(importances, key=lambda name: -np.median(importances[name]))
    colors = {name: _DECISION_COLORS[decisions[name]] for name in ranked_names}
    short_names = abbreviate_names(report["feature"])
    boxes = [(short_names[name], importances[name], colors[name]) for name in ranked_names]
    if len(ranked_names) > _MAX_BOXES:
        # After the first 15 rejected features, the others are pooled in one box per decision.
        named_count = min(int((report["decision"] != "rejected").sum()) + 15, _MAX_BOXES - 3)
        boxes, other_names = boxes[:named_count], ranked_names[named_count:]
        for decision, color in _DECISION_COLORS.items():
            if pooled_arrays := [
                importances[name] for name in other_names if decisions[name] == decision
            ]:
                boxes.append(
                    (f"{len(pooled_arrays)} more, {decision}", np.concatenate(pooled_arrays), color)
                )
    return boxes


def _draw_importance_boxes(axes: Axes, boxes: list[_Box], history: pd.DataFrame) -> None:
    shadow_thresholds = history.groupby("round")["shadowThreshold"].first().to_numpy()
    shadow_index = sum(np.median(values) > np.median(shadow_thresholds) for _, values, _ in boxes)
    boxes.insert(shadow_index, ("shadow threshold", shadow_thresholds, GRAY))

    labels, values, colors = zip(*boxes, strict=True)
    quartiles = [np.percentile(sample, [0, 25, 50, 75, 100]) for sample in values]
    low, q1, median, q3, high = np.transpose(quartiles)
    positions = np.arange(len(boxes))
    axes.hlines(positions, low, high, colors=colors, linewidth=1)
    axes.barh(positions, q3 - q1, left=q1, height=0.7, color=colors, zorder=2)
    axes.vlines(median, positions - 0.35, positions + 0.35, color="black", linewidth=1, zorder=3)
    axes.axvline(float(np.median(shadow_thresholds)), color=GRAY, linestyle="--", linewidth=1)
    axes.set_yticks(positions, labels, fontsize=8)
    for tick, color in zip(axes.get_yticklabels(), colors, strict=True):
        tick.set_color(color)
    axes.set_ylim(len(boxes) - 0.3, -0.7)
    axes.set_xlabel("feature importance")
    axes.set_ylabel("column")
    # On a linear scale, a few strong features would compress those near the threshold.
    if high.max() > 20 * shadow_thresholds.max() > 0:
        scale_functions = (lambda x: np.sign(x) * np.sqrt(np.abs(x)), lambda x: x * np.abs(x))
        axes.set_xscale("function", functions=scale_functions)
        ticks = sorted({float(f"{x:.1g}") for x in np.linspace(0, 1, 6) ** 2 * high.max()})
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.set_xlim(min(low.min(), 0), 1.05 * high.max())
        axes.set_xlabel(f"{axes.get_xlabel()} (on a square-root scale)")
    axes.set_title("Importance by round: median, quartiles and range")


def _draw_hit_distribution(
    axes: Axes, report: pd.DataFrame, round_count: int, max_reject_hits: int, min_confirm_hits: int
) -> None:
    bounds = [-0.5, max_reject_hits + 0.5, min_confirm_hits - 0.5, round_count + 0.5]
    edges = np.clip(bounds, -0.5, round_count + 0.5)
    for start, stop, color in zip(edges[:-1], edges[1:], (RED, YELLOW, GREEN), strict=True):
        axes.axvspan(start, stop, color=color, alpha=0.12, linewidth=0)
    support = range(round_count + 1)
    probabilities = np.array([math.comb(round_count, k) / 2 ** int(round_count) for k in support])
    max_probability = probabilities.max()
    axes.plot(support, probabilities, color="black", marker=".", markersize=3, linewidth=1)

    # A feature that was decided early had fewer rounds, so its hits are scaled up to all rounds.
    tested_rows = report[report["rounds"] > 0]
    hit_counts = (tested_rows["hits"] * round_count / tested_rows["rounds"]).round()
    for row_number, (decision, color) in enumerate(_DECISION_COLORS.items(), 1):
        feature_counts = hit_counts[tested_rows["decision"] == decision].value_counts()
        height = -0.09 * row_number * max_probability
        marker_sizes = 25 + 45 * np.log10(feature_counts.to_numpy(dtype=float))
        axes.scatter(
            feature_counts.index,
            [height] * len(feature_counts),
            s=marker_sizes,
            color=color,
            zorder=3,
        )

    _label_points(
        axes,
        tested_rows["feature"].map(abbreviate_names(report["feature"], 16)),
        hit_counts,
        round_count / MAX_TICK_LABELS,
        -0.35 * max_probability,
    )

    is_scaled = (tested_rows["rounds"] < round_count).any()
    label_suffix = " (rescaled if decided earlier)" if is_scaled else ""
    axes.set_xlabel(f"hits in {round_count} rounds{label_suffix}")
    axes.set_ylabel("probability at a hit rate of 0.5", loc="top")
    axes.set_xlim(-0.5 - round_count / 100, 0.5 + round_count * 1.01)
    axes.set_ylim(-1.4 * max_probability, 1.1 * max_probability)
    axes.set_yticks([tick for tick in axes.get_yticks() if 0 <= tick <= 1.1 * max_probability])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    threshold_text = f"reject at {max_reject_hits} or fewer, confirm at {min_confirm_hits} or more"
    axes.set_title(
        f"Binomial test: {threshold_text if max_reject_hits >= 0 else 'too few rounds to decide'}"
    )


def _label_points(
    axes: Axes, names: pd.Series, x_values: pd.Series, spacing: float, y: float
) -> None:
    """Label points. Those closer than ``spacing`` get one label: the first name and a count."""
    name_groups: dict[float, list[str]] = {}
    start = -np.inf
    for x, point_names in names.groupby(x_values):
        start = start if x - start < spacing else x
        name_groups.setdefault(start, []).extend(point_names)
    for x, (first_name, *remaining_names) in name_groups.items():
        suffix = f" +{len(remaining_names):,}" if remaining_names else ""
        label = first_name + suffix
        axes.text(x, y, label, rotation=90, ha="center", va="top", fontsize=7, clip_on=True)

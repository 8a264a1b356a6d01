"""Plot the score of a search: at each step, or against cost."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from sparkfs._base.plotting import (
    BLUE,
    GRAY,
    GREEN,
    MAX_TICK_LABELS,
    RED,
    YELLOW,
    abbreviate_names,
    create_figure,
)
from sparkfs._log import format_count

_MAX_STEP_LABELS = 40
_MAX_PLOTTED_ADDITIONS = 5


def plot_search(history: pd.DataFrame, details: Mapping[str, Any], budget: float | None) -> Figure:
    """Plot the ``history`` of a Model with ``details``: against cost if it has costs."""
    if "cost" not in history:
        return plot_search_history(history, details["metric"], details["selectedStep"])
    sign = 1 if details["isLargerBetter"] else -1
    return _plot_cost_history(history, details["additions"], details["metric"], sign, budget)


def plot_search_history(history: pd.DataFrame, metric_name: str, selected_index: int) -> Figure:
    """Plot each step's score and its range over the folds, and mark ``selected_index``.

    If ``history`` has a ``size`` column (recursive elimination), the x-axis is the subset size.
    """
    figure = create_figure(float(np.clip(3 + 0.2 * len(history), 7, 9)), 5)
    axes, is_recursive = figure.subplots(), "size" in history
    x = history["size" if is_recursive else "step"]
    axes.set_ylabel(abbreviate_names([metric_name])[metric_name])
    title = "Score by the number of candidates" if is_recursive else "Score by step"
    axes.set_title(title if len(history) else "No step was taken")

    fold_scores = [np.asarray(scores, dtype=float) for scores in history["foldScores"]]
    if any(len(scores) > 1 for scores in fold_scores):
        min_scores = [scores.min() for scores in fold_scores]
        max_scores = [scores.max() for scores in fold_scores]
        axes.fill_between(x, min_scores, max_scores, color=BLUE, alpha=0.15, linewidth=0)
        axes.vlines(x, min_scores, max_scores, color=BLUE, alpha=0.3, label="range over folds")
    marker_size = 6 if len(history) <= MAX_TICK_LABELS else 2
    axes.plot(x, history["score"], color=BLUE, linewidth=1)
    is_applied = history["step"] <= selected_index
    for mask, label, fill_color in (
        (is_applied, "taken", BLUE),
        (~is_applied, "explored", "white"),
    ):
        if mask.any():
            marker_style: dict[str, Any] = {
                "marker": "o",
                "markersize": marker_size,
                "linestyle": "",
                "mfc": fill_color,
            }
            axes.plot(x[mask], history["score"][mask], label=label, color=BLUE, **marker_style)

    if is_recursive:
        selected_x = x[is_applied].iloc[-1]
        selected_label = f"selected: {format_count(selected_x, 'candidate')}"
        _set_size_ticks(axes, x)
    else:
        selected_x = selected_index
        selected_label = (
            f"selected: step {selected_x}" if selected_x else "selected: the starting subset"
        )
        _set_step_ticks(axes, history)
    axes.axvline(selected_x, color=GREEN, linestyle="--", label=selected_label)
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside lower center", ncols=5, frameon=False, fontsize=9)
    return figure


def _plot_cost_history(
    history: pd.DataFrame,
    additions: pd.DataFrame,
    metric_name: str,
    sign: int,
    budget: float | None,
) -> Figure:
    """Plot each step, the best score at each cost, and the best ``additions`` to the last step."""
    figure = create_figure(8, 5)
    axes, selected = figure.subplots(), history.iloc[-1]
    short_names = abbreviate_names([metric_name, *additions["feature"]])
    axes.set(title="Score against cost", xlabel="total cost", ylabel=short_names[metric_name])
    points = pd.concat([rows[["cost", "score"]] for rows in (history, additions) if len(rows)])
    best_scores = sign * (sign * points["score"]).groupby(points["cost"]).max().cummax().ffill()
    axes.step(best_scores.index, best_scores, where="post", color=GRAY, lw=1, label="best found")
    axes.plot(history["cost"], history["score"], "o", color=BLUE, mfc="white", label="step")

    gains = sign * (additions["score"] - selected["score"]).astype(float)
    best_additions = additions.loc[gains[gains > 0].nlargest(_MAX_PLOTTED_ADDITIONS).index]
    for index, (name, cost, score) in enumerate(best_additions.itertuples(index=False)):
        axes.plot([selected["cost"], cost], [selected["score"], score], ":", color=YELLOW, lw=1)
        label = f"selected + {short_names[name]}"
        axes.plot(cost, score, "sD^vP"[index], color=YELLOW, mec="black", mew=0.5, label=label)
    label = f"selected: cost {selected['cost']:g}"
    axes.plot(selected["cost"], selected["score"], "*", color=GREEN, markersize=15, label=label)
    if budget is not None and budget <= 2 * points["cost"].max():  # Or it would squeeze the points.
        axes.axvline(budget, color=RED, linestyle="--", label=f"budget: {budget:g}")
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    return figure


def _set_step_ticks(axes: Axes, history: pd.DataFrame) -> None:
    """Label up to `_MAX_STEP_LABELS` evenly spaced steps with the candidate added or removed."""
    rows = history.iloc[:: max(-(-len(history) // _MAX_STEP_LABELS), 1)]
    signs = rows["action"].map({"add": "+", "remove": "\u2212"})
    short_names = rows["feature"].map(abbreviate_names(history["feature"]))
    label_parts = zip(rows["step"], signs, short_names, strict=True)
    labels = [f"{index}: {sign} {name}" for index, sign, name in label_parts]
    axes.set_xticks(list(rows["step"]), labels, rotation=60, ha="right", fontsize=8)
    axes.set_xlabel("step, and the candidate that it added (+) or removed (\u2212)")


def _set_size_ticks(axes: Axes, subset_sizes: pd.Series) -> None:
    """Label ``subset_sizes`` on a log-like axis, since they decay geometrically. Skip overlaps."""
    axes.set_xscale("function", functions=(np.arcsinh, np.sinh))  # Defined at 0, too.
    ticks, min_spacing = [subset_sizes.max()], np.ptp(np.arcsinh(subset_sizes.to_numpy())) / 20
    for size in sorted(subset_sizes, reverse=True)[1:]:
        ticks += [size] * bool(np.arcsinh(ticks[-1]) - np.arcsinh(size) >= min_spacing)
    axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks], fontsize=8)
    axes.minorticks_off()
    axes.invert_xaxis()
    axes.set_xlabel("remaining candidates, as the least important are removed")

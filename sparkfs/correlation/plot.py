"""The figures: CorrelationFilter's heat map of the associations, and MRMRSelector's ranking."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure
lazy from matplotlib.lines import Line2D
lazy from matplotlib.patches import Patch

from sparkfs._base.plotting import (
    MAX_TICK_LABELS,
    RED,
    abbreviate_names,
    create_figure,
    draw_selection_bars,
    set_row_labels,
)
from sparkfs._log import format_count

_MAX_DETAIL_COLUMNS = 30
_MAX_HEAT_MAP_COLUMNS = 1_000
"""The heat map's resolution in pixels. For a wider table, redundant pairs have priority."""

_RANKING_LABELS = {
    "relevance": "relevance to the label",
    "redundancy": "redundancy with the\nselected columns above",
    "score": "score (relevance / redundancy)",
}


def plot_correlations(
    correlations: pd.DataFrame, report: pd.DataFrame, ratios: np.ndarray | None = None
) -> Figure:
    """Plot a clustered heat map, with the dropped columns marked.

    Above `MAX_TICK_LABELS` columns, a second heat map shows the most associated redundant pairs.
    ``ratios``, of the same shape, fills the NaN cells between categorical and numeric columns.
    """
    if ratios is not None:
        correlations = correlations.where(correlations.notna(), ratios)
    dropped_rows = report[~report["selected"].astype(bool)]
    dropped_names, short_names = set(dropped_rows["feature"]), abbreviate_names(correlations.index)
    order = dropped_rows["correlation"].astype(float).abs().sort_values().index[::-1]
    pair_names = dropped_rows.loc[order][["partner", "feature"]].dropna().to_numpy().ravel()
    has_details = len(correlations) > MAX_TICK_LABELS
    detail_names = list(dict.fromkeys(pair_names))[:_MAX_DETAIL_COLUMNS] if has_details else []

    if len(correlations) > _MAX_HEAT_MAP_COLUMNS:
        visible_names = list(dict.fromkeys([*pair_names, *correlations]))[:_MAX_HEAT_MAP_COLUMNS]
        correlations = correlations.loc[visible_names, visible_names]

    side_inches = float(np.clip(3.5 + 0.13 * len(correlations), 5, 9))
    figure = create_figure(7.5, 12) if detail_names else create_figure(side_inches + 1, side_inches)
    panels = figure.subplots(2 if detail_names else 1, squeeze=False)[:, 0]
    image = _draw_heat_map(panels[0], correlations, dropped_names, short_names)
    panels[0].set_title(f"{len(dropped_rows):,} of {format_count(len(report), 'column')} dropped")
    if detail_names:
        _draw_heat_map(
            panels[1], correlations.loc[detail_names, detail_names], dropped_names, short_names
        )
        panels[1].set_title("The most redundant columns, and their partners")
    figure.colorbar(image, ax=panels, shrink=0.6, label="association (0 is unrelated)")
    handles: list[Any] = [Line2D([], [], color=RED, marker="s", linestyle="", label="dropped")]
    if correlations.isna().to_numpy().any():
        handles.append(Patch(color="#bbbbbb", label="undefined"))
    figure.legend(handles=handles, loc="outside lower right", ncols=2, frameon=False)
    return figure


def _draw_heat_map(
    axes: Axes, correlations: pd.DataFrame, dropped_names: set[str], short_names: dict[str, str]
) -> Any:
    order = _compute_cluster_order(correlations.to_numpy(dtype=float))
    matrix = correlations.iloc[order, order]
    axes.set_facecolor("#bbbbbb")
    image = axes.imshow(matrix.to_numpy(dtype=float), cmap="RdBu_r", vmin=-1, vmax=1)

    has_labels = len(matrix) <= MAX_TICK_LABELS
    dropped_indices = [index for index, name in enumerate(matrix.index) if name in dropped_names]
    # The markers are outside the axes, so they cover no cell.
    axes.plot(
        [1.015] * len(dropped_indices),
        dropped_indices,
        transform=axes.get_yaxis_transform(),
        marker="s" if has_labels else "_",
        markersize=4 if has_labels else 8,
        linestyle="",
        color=RED,
        clip_on=False,
    )
    axes.set_xlabel(f"{format_count(len(matrix), 'column')}, ordered by cluster")
    axes.set_ylabel("the same columns")
    labels = [short_names[name] for name in matrix.index] if has_labels else []
    axes.set_xticks(range(len(labels)), labels, rotation=90, fontsize=8)
    axes.set_yticks(range(len(labels)), labels, fontsize=8)
    for ticks in (axes.get_xticklabels(), axes.get_yticklabels()) if has_labels else ():
        for index in dropped_indices:
            ticks[index].set_color(RED)
    return image


def _compute_cluster_order(matrix: np.ndarray) -> Sequence[int]:
    if len(matrix) < 3:
        return range(len(matrix))
    distances = squareform(np.clip(1 - np.abs(np.nan_to_num(matrix)), 0, 1), checks=False)
    return hierarchy.leaves_list(hierarchy.linkage(distances, method="average"))


def plot_ranking(report: pd.DataFrame) -> Figure:
    """Plot an MRMRSelector's candidates by rank, with one panel per statistic."""
    rows = report.sort_values("rank")[:MAX_TICK_LABELS]
    is_selected = rows["selected"].to_numpy()
    figure = create_figure(9, 2 + 0.16 * len(rows))
    panels = figure.subplots(1, len(_RANKING_LABELS), sharey=True)
    for axes, (name, label) in zip(panels, _RANKING_LABELS.items(), strict=True):
        draw_selection_bars(axes, rows[name].fillna(0.0).to_numpy(), is_selected)
        axes.set_xlim(left=0)
        axes.set_xlabel(label)
    labels = rows["feature"].map(abbreviate_names(report["feature"])).tolist()
    set_row_labels(panels[0], labels, is_selected)

    title_suffix = f"; the best {len(rows)} are shown" if len(rows) < len(report) else ""
    count_text = format_count(len(report), "column")
    figure.suptitle(f"{report['selected'].sum():,} of {count_text} kept{title_suffix}")
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )
    return figure

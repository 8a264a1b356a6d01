"""The figure of a StabilitySelector: selection frequencies, and the selections by subsample."""

from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from sparkfs._base.plotting import (
    GRAY,
    MAX_TICK_LABELS,
    abbreviate_names,
    create_figure,
    draw_selection_bars,
    set_row_labels,
)
from sparkfs._log import format_count


def plot_stability(
    report: pd.DataFrame, history: pd.DataFrame, sample_count: int, min_frequency: float
) -> Figure:
    """Plot the candidates by rank. Interchangeable columns have complementary rows of markers."""
    rows = report.sort_values("rank")[:MAX_TICK_LABELS]
    is_selected = rows["selected"].to_numpy()
    figure = create_figure(9, 2 + 0.16 * len(rows))
    bar_axes, sample_axes = figure.subplots(1, 2, sharey=True)

    draw_selection_bars(bar_axes, rows["frequency"].to_numpy(), is_selected)
    line_label = f"needed: {min_frequency:.0%}"
    bar_axes.axvline(min_frequency, color=GRAY, linestyle="--", label=line_label)
    bar_axes.set_xticks(np.linspace(0, 1, 5), ["0", "25%", "50%", "75%", "100%"])
    bar_axes.set_xlim(0, 1.02)
    bar_axes.set_xlabel("fraction of the subsamples that selected it")
    labels = rows["feature"].map(abbreviate_names(report["feature"])).tolist()
    set_row_labels(bar_axes, labels, is_selected)

    row_indices = pd.Index(rows["feature"]).get_indexer(history["feature"])
    sample_numbers = history["sample"].to_numpy()[row_indices >= 0]
    row_indices = row_indices[row_indices >= 0]
    marker_size = min(30, (200 / sample_count) ** 2)
    style: dict[str, Any] = {"marker": "s", "linewidths": 0, "label": "selected in that subsample"}
    sample_axes.scatter(sample_numbers, row_indices, marker_size, GRAY, **style)
    sample_axes.set_xlim(0.3, sample_count + 0.7)
    sample_axes.locator_params(axis="x", integer=True)
    sample_axes.set_xlabel("subsample number")

    title_suffix = f"; the best {len(rows)} are shown" if len(rows) < len(report) else ""
    count_text = format_count(len(report), "column")
    figure.suptitle(f"{report['selected'].sum():,} of {count_text} kept{title_suffix}")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure

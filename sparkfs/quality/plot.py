"""The figure of a QualityFilter: one row per column and one panel per statistic."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes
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

_PANEL_LABELS = {
    "missing": "missing\nfraction",
    "dominant": "fraction of the most\nfrequent value",
    "distinct": "distinct\nvalues",
    "psi": "drift (stability\nindex)",
    "informationValue": "information\nvalue",
}
_CAUSE_LABELS = {
    "empty": "empty",
    "constant": "constant",
    "identifier": "identifier",
    "highMissingFraction": "missing values",
    "nearConstant": "near-constant",
    "drift": "drift",
    "lowInformationValue": "uninformative",
}
_MIN_SELECTED_ROWS = 15
"""The plot of a wide table shows at least this many selected columns."""


def plot_quality(report: pd.DataFrame, thresholds: Mapping[str, float | None]) -> Figure:
    """Plot the dropped columns first, by cause. A wide table shows a subset of each cause."""
    rows = _select_visible_rows(report)
    panel_keys = [name for name in _PANEL_LABELS if name in report]
    figure = create_figure(9, 2.2 + 0.16 * len(rows))
    panels = figure.subplots(1, len(panel_keys), sharey=True)
    for axes, name in zip(panels, panel_keys, strict=True):
        _draw_bars(axes, rows, name, thresholds.get(name))

    row_fields = zip(rows["feature"], rows["cause"], rows["selected"], strict=True)
    short_names = abbreviate_names(report["feature"])
    labels = [
        short_names[name] + ("" if is_selected else f" ({cause})")
        for name, cause, is_selected in row_fields
    ]
    set_row_labels(panels[0], labels, rows["selected"].to_numpy())
    title_suffix = f"; {len(rows)} are shown" if len(rows) < len(report) else ""
    count_text = format_count(len(report), "column")
    figure.suptitle(f"{(~report['selected']).sum():,} of {count_text} dropped{title_suffix}")
    handles = {
        label: handle
        for axes in panels
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=3, frameon=False)
    return figure


def _select_visible_rows(report: pd.DataFrame) -> pd.DataFrame:
    """Sort dropped rows by `cause`, and selected rows by descending `missing`."""
    dropped_rows, selected_rows = report[~report["selected"]], report[report["selected"]]
    dropped_rows = dropped_rows.assign(cause=dropped_rows["reasonCode"].map(_CAUSE_LABELS))
    round_robin_order = dropped_rows.groupby("cause").cumcount().to_numpy().argsort(kind="stable")
    max_dropped_count = MAX_TICK_LABELS - min(len(selected_rows), _MIN_SELECTED_ROWS)
    dropped_rows = dropped_rows.iloc[round_robin_order[:max_dropped_count]]
    selected_rows = selected_rows.sort_values("missing", ascending=False, kind="stable")
    selected_rows = selected_rows[: MAX_TICK_LABELS - len(dropped_rows)]
    parts = [dropped_rows.sort_values("cause", kind="stable"), selected_rows.assign(cause="")]
    return pd.concat([part for part in parts if len(part)])


def _draw_bars(axes: Axes, rows: pd.DataFrame, statistic: str, threshold: float | None) -> None:
    values = rows[statistic].to_numpy(dtype=float)
    draw_selection_bars(axes, values, rows["selected"].to_numpy())
    if threshold is not None:
        axes.axvline(threshold, color=GRAY, linestyle="--", linewidth=1, label="limit")
    if statistic in ("missing", "dominant"):
        axes.set_xticks([0, 0.5, 1], ["0", "50%", "100%"])
        axes.set_xlim(0, 1.05)
    else:
        # A logarithmic scale keeps the other bars visible next to an outlier.
        axes.set_xscale("symlog", linthresh=1 if statistic == "distinct" else 0.01, linscale=0.5)
        ticks = 10.0 ** np.arange(0 if statistic == "distinct" else -2, 13)
        x_max = 1.5 * max(values.max(), threshold or 0, ticks[0])
        ticks = ticks[ticks <= x_max]
        ticks = ticks[:: len(ticks) // 4 + 1]
        axes.set_xticks(ticks, [f"{tick:,.10g}" for tick in ticks])
        axes.set_xlim(0, x_max)
    axes.set_xlabel(_PANEL_LABELS[statistic], fontsize=9)
    axes.tick_params(axis="x", labelsize=8)
    axes.grid(axis="x", alpha=0.3)
    axes.set_axisbelow(True)

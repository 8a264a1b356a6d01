"""Lays out the statistics of some candidates as the columns of a table."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from sparkfs._base.number_formats import format_importances, format_statistic, get_importances
from sparkfs.report import formatting


class Column(NamedTuple):
    title: str
    cells: list[str]


class ImportanceBar(NamedTuple):
    """Positions, in percent of the plot's width. ``low`` and ``high`` are NaN without an error."""

    zero: float
    value: float
    low: float
    high: float


def list_statistic_columns(rows: pd.DataFrame) -> list[Column]:
    """Return a column for each statistic that a row has. A missing value is an empty cell."""
    names = [n for n in formatting.STATISTIC_FORMATS if n in rows]
    names += [n for n in rows if n not in (*names, *formatting.NON_STATISTIC_COLUMNS)]
    is_estimated = rows.get("estimated", pd.Series(False, rows.index)).eq(True)
    importance_cells = dict(
        zip(("importance", "importanceError"), format_importances(rows), strict=True)
    )
    columns = []
    for name in names:
        values = rows[name]
        is_shared = len(rows) > 1 and values.nunique(dropna=False) == 1
        is_redundant = {
            "rank": rows["selected"].any(),  # The table starts with the overall rank.
            "score": is_shared,
            "rowsScored": values.nunique() == 1,
        }.get(name, False)
        if values.isna().all() or is_redundant:
            continue
        title, _, formatter = formatting.STATISTIC_FORMATS.get(
            name, formatting.StatisticFormat(name, "")
        )
        formatter = formatter or partial(format_statistic, name)
        cells = importance_cells.get(name) or [
            ""
            if pd.isna(value)
            else "≈" * (name == "distinct" and is_approximate) + formatter(value)
            for value, is_approximate in zip(values, is_estimated, strict=True)
        ]
        columns.append(Column(title, cells))
    return columns


def list_importance_bars(
    rows: pd.DataFrame, scale_rows: pd.DataFrame
) -> list[ImportanceBar | None]:
    """Return a bar for each row that has an importance, on a scale that also spans ``scale_rows``.

    The list is empty if no importance is nonzero.
    """
    values, errors = np.hstack([get_importances(rows), get_importances(scale_rows)])
    points = np.column_stack([0 * values, values, values - errors, values + errors])
    if not np.nan_to_num(points[: len(rows)]).any():
        return []
    low, high = np.nanmin(points), np.nanmax(points)
    positions = (1 + 98 * (points[: len(rows)] - low) / (high - low)).round(1)
    return [None if np.isnan(row[1]) else ImportanceBar(*row) for row in positions.tolist()]

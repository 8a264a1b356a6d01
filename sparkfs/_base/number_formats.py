"""Rounds the statistics of ``report()`` for display, in a notebook and on the report's page."""

import math
from typing import Any

import numpy as np
import pandas as pd

_DIGIT_COUNT_BY_STATISTIC = {"score": 4, "scoreIfAdded": 4, "cost": 4, "likelySentinel": 15}


def format_number(value: float, digit_count: int = 4) -> str:
    """Round to ``digit_count`` significant digits, but never to 1 or within the integer part."""
    text = f"{value:.{digit_count}g}"
    if 10 ** (digit_count - 1) <= abs(float(text)) < 1e15:
        return f"{value:,.0f}"
    if float(text) == value:
        return text
    return f"{value:.6g}" if text in ("1", "-1") else f"{value:#.{digit_count}g}"


def format_statistic(name: str, value: Any) -> str:
    """Format a ``value`` of the column ``name``. Beyond three digits, most are sampling noise."""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, int | float | np.number):
        return format_number(float(value), _DIGIT_COUNT_BY_STATISTIC.get(name, 3))
    return str(value)


def count_decimals(value: float, digit_count: int) -> int:
    """Count the decimals that show ``digit_count`` significant digits of ``value``."""
    return max(digit_count - 1 - math.floor(math.log10(abs(value) or 1)), 0)


def get_importances(rows: pd.DataFrame) -> np.ndarray:
    """Return 2 x rows: the importances and their standard errors, or NaN if not finite."""
    values = rows.reindex(columns=["importance", "importanceError"]).to_numpy(float).T
    return np.where(np.isfinite(values), values, np.nan)


def format_importances(rows: pd.DataFrame) -> list[list[str]]:
    """Return the importances and their errors with equally many decimals, or "" if missing.

    They show one digit of the median error, and two to four digits of the largest importance.
    """
    values, errors = np.nan_to_num(columns := get_importances(rows))
    largest = np.abs(values).max()
    error = np.median(errors[errors > 0]) if errors.any() else largest / 100
    min_count, max_count = (count_decimals(largest, digit_count) for digit_count in (2, 4))
    decimal_count = np.clip(count_decimals(error, 1), min_count, max_count)
    return [["" if np.isnan(x) else f"{x:z,.{decimal_count}f}" for x in xs] for xs in columns]

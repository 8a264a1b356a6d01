"""Validation of data values, which the schema alone cannot provide."""

import re
from collections import Counter
from collections.abc import Set
from typing import Any, NamedTuple

import numpy as np

from sparkfs._data.input_spec import InputSpec
from sparkfs._data.statistics import TableStatistics
from sparkfs._log import format_names

MISSING_MARKERS = ("na", "n/a", "#n/a", "<na>", "?", "nan", "null", "none")
"""Missing values in a numeric column. In a string column they may be levels: NA is Namibia."""

MIN_NUMERIC_FRACTION = 0.9
"""A string column is numeric if this fraction of its rows or distinct values are numbers."""

MAX_NUMERIC_LEVELS = 32
"""Up to this many distinct values such as "3" or "36 months" are treated as category levels."""

_CURRENCY_SYMBOLS = "$¢-¥\u20a0-\u20cf"
DIGITS_PATTERN = r"[.,]?\d+([.,'\s]\d{3}|,\d\d(?=,)){0,6}([.,]\d*)?([eE][-+]?\d+)?"
NUMBER_PATTERN = re.compile(
    rf"[-+\u2212(]?[{_CURRENCY_SYMBOLS}]?\s?[-+]?{DIGITS_PATTERN}([-)]|\s?[%{_CURRENCY_SYMBOLS}])?"
)
"""Text that looks numeric: 1.234,5, $12, 7%, or (12) in accounting format."""


def check_batch_frame(frame: Any, name: str) -> None:
    """Raise unless the argument ``name`` is a batch Spark DataFrame."""
    if not hasattr(type(frame), "isStreaming"):
        raise TypeError(f"{name} must be a Spark DataFrame. Use spark.createDataFrame.")
    if frame.isStreaming:
        raise ValueError(
            f"{name} is a streaming DataFrame. Pass a batch DataFrame, for example in foreachBatch."
        )


def format_missing_error(quoted_names: str) -> str:
    return (
        f"Found missing values (null or NaN) in {quoted_names}, which MLlib models would "
        "score incorrectly. Impute them, or set handleInvalid to 'impute', 'skip' or 'keep'."
    )


def format_infinity_error(quoted_names: str) -> str:
    return f"Found infinity in {quoted_names}. Replace it with a finite number or null."


def check_row_count(row_count: int) -> None:
    if row_count < 2:
        raise ValueError(
            f"The data has {'only one row' if row_count else 'no rows'} to fit on, but selection "
            "requires at least 2. Check the filters before this stage. The count excludes rows "
            "with no label or a weight of 0, and rows dropped by handleInvalid='skip'."
        )


def check_statistics(statistics: TableStatistics, input_spec: InputSpec) -> None:
    check_row_count(statistics.row_count)
    infinite_indices = np.flatnonzero(statistics.slot_ranges.has_infinity).tolist()
    infinite_names = [input_spec.slot_names[i] for i in infinite_indices]
    infinite_names += [
        input_spec.roles[role]
        for role, ranges in statistics.role_ranges.items()
        if ranges.has_infinity[0]
    ]
    if infinite_names:
        raise ValueError(format_infinity_error(format_names(list(dict.fromkeys(infinite_names)))))
    for role, ranges in statistics.role_ranges.items():
        name = input_spec.roles[role]
        if missing_count := statistics.row_count - ranges.value_count[0]:
            raise ValueError(
                f"The {role} column {name!r} is missing (null or NaN) in {missing_count:,} rows. "
                "Impute those values, or drop those rows."
            )
        if role.endswith("weight") and ranges.low[0] < 0:
            raise ValueError(
                f"The weight column {name!r} has the value {ranges.low[0]:g}, but a weight "
                "cannot be negative. Use a weight of 0 to exclude a row."
            )
    if (label_counts := statistics.value_counts.get("label")) is not None:
        check_label_varies(input_spec.roles["label"], list(label_counts.row_counts or ()))
    if input_spec.handle_invalid == "error":
        check_no_missing(statistics, input_spec, set(input_spec.slot_names))


def check_label_varies(column_name: str, distinct_values: list[Any]) -> None:
    if len(distinct_values) == 1:
        raise ValueError(
            f"labelCol={column_name!r} has only one value, {distinct_values[0]!r}, "
            "but selection requires at least 2. Check labelCol and the filters before this stage."
        )


def check_no_missing(statistics: TableStatistics, input_spec: InputSpec, names: Set[str]) -> None:
    """Raise if a numeric candidate in `names` has a missing value. Categories are exempt."""
    slot_indices = np.setdiff1d(
        np.flatnonzero(statistics.missing_counts), input_spec.layout.categorical_slots
    )
    incomplete_names = dict.fromkeys(input_spec.slot_names[i] for i in slot_indices)
    if invalid_names := [name for name in incomplete_names if name in names]:
        raise ValueError(format_missing_error(format_names(invalid_names)))


class NumericStrings(NamedTuple):
    """A string column that looks numeric. As levels, its values are mostly noise."""

    message: str
    is_code: bool
    """Whether the values are a few integers, or zero-padded, and so may well be categories."""


def find_numeric_strings(column_name: str, value_counts: Counter[Any]) -> NumericStrings | None:
    nonblank_counts = Counter[str]()
    for value, row_count in value_counts.items():
        if value.strip().lower() not in ("", "-", ".", *MISSING_MARKERS):
            nonblank_counts[value.strip()] += row_count
    numeric_values = [value for value in nonblank_counts if NUMBER_PATTERN.fullmatch(value)]
    numeric_row_count = sum(nonblank_counts[value] for value in numeric_values)
    has_numeric_rows = numeric_row_count >= MIN_NUMERIC_FRACTION * nonblank_counts.total()
    has_numeric_values = len(numeric_values) >= MIN_NUMERIC_FRACTION * len(nonblank_counts)
    if not numeric_values or not (has_numeric_rows or has_numeric_values):
        return None
    examples = format_names(sorted(numeric_values), max_count=3)
    message = f"The string column {column_name!r} looks numeric ({examples})"
    hint = "Cast it to a number (try_cast converts blanks to null), or index it with StringIndexer"
    is_integer = all(value.strip("+-()").isdecimal() for value in numeric_values)
    if is_integer and (
        len(numeric_values) <= MAX_NUMERIC_LEVELS
        or any(re.match(r"0\d", n) for n in numeric_values)
    ):
        message += f", and is treated as unordered codes. {hint} to avoid this warning."
        return NumericStrings(message, is_code=True)
    return NumericStrings(f"{message}. {hint} if its values are categories.", is_code=False)

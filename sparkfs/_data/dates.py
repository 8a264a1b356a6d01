"""Parses dates that are stored as text or as digits, and detects date columns.

A selector would confirm a date whenever the label changes over time, but a model cannot generalize
from it: every later row has a date outside the training data. Detection reads values, not column
names, and accepts only calendar notation: any quantity can lie in the range of a year, a
spreadsheet's serial day or Unix time.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from datetime import date, datetime

from dateutil.parser import parse, parserinfo
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import NumericType

from sparkfs._data.checks import MIN_NUMERIC_FRACTION, MISSING_MARKERS
from sparkfs._data.schema import STRING_TYPES, Schema, is_nominal
from sparkfs._data.table import Table
from sparkfs._data.value_counts import select_aliased_columns

FIELD_ORDERS = ("mdy", "dmy", "ymd")
"""The orders of day, month and year in a date such as 11/03/05."""

_SAMPLE_ROW_COUNT = 300
_MAX_DATE_LENGTH = 50
_YEAR, _MONTH, _DAY = r"(?:19|20)\d\d", r"(?:0[1-9]|1[0-2])", r"(?:0[1-9]|[12]\d|3[01])"
_DIGIT_DATE_PATTERN = re.compile(
    rf"({_YEAR})({_MONTH})(?:({_DAY})(?:[0-2]\d[0-5]\d(?:[0-5]\d)?)?)?"
)
_MIN_NUMERIC_DATE = 190001
_MONTH_NAME = f"(?:{'|'.join(name for names in parserinfo.MONTHS for name in names)})"
_MONTH_PATTERN = re.compile(
    rf"(?P<month>{_MONTH_NAME}|0?[1-9]|1[0-2])[-/ ,]+(?P<year>{_YEAR})"
    rf"|(?P<year_>{_YEAR})[-/ m](?P<month_>{_MONTH_NAME}|{_MONTH})"
    rf"|(?P<month__>{_MONTH_NAME})[-/ ']+(?P<year__>\d\d)",
    re.I,
)
_QUARTER_PATTERN = re.compile(rf"{_YEAR}[-/ ]?q[1-4]|q[1-4][-/ ]?{_YEAR}", re.I)
_DATE_FIELDS_PATTERN = re.compile(
    rf"(?<![\d:])(\d{{1,4}})([-/. ]+\d\d?[-/. ]+|[-/. ]*{_MONTH_NAME}[-/., ]*)(\d{{1,4}})(?![\d:])",
    re.I,
)
_PARSER_INFO = parserinfo()
_CENTURY_PIVOT = 69  # As in strptime: 69 is 1969, and 68 is 2068.

_MIN_PERIOD_COUNT = 4
"""A column with fewer distinct values such as 202401 or Jan 2024 is categorical."""

_UNIX_TIME_RANGES = [(1e9 * 1000**power, 2**31 * 1000**power) for power in range(4)]
"""The years 2001 to 2038, in seconds, milliseconds, microseconds and nanoseconds."""


def sample_columns(
    data: DataFrame, names: Sequence[str], max_number: float
) -> dict[str, Sequence[object]]:
    """Sample the columns of `names` that can contain dates, independently of the partitioning.

    `max_number` is the largest value of any numeric column. If it is too small to be a date,
    numeric columns are skipped.
    """
    schema = Schema(data.schema)
    types = STRING_TYPES if max_number < _MIN_NUMERIC_DATE else (*STRING_TYPES, NumericType)
    fields = (schema.get_field(name, "include") for name in names)
    sampled_names = [f.name for f in fields if isinstance(f.dataType, types) and not is_nominal(f)]
    if not sampled_names:
        return {}
    rows = select_aliased_columns(data, [*sampled_names, *names], "The job")
    sample = rows.orderBy(F.xxhash64(*rows.columns[len(sampled_names) :])).limit(_SAMPLE_ROW_COUNT)
    columns = zip(*sample.select(*rows.columns[: len(sampled_names)]).collect(), strict=True)
    return dict(zip(sampled_names, columns, strict=True))


def sample_slot(table: Table, slot_index: int) -> Sequence[object]:
    """Return a sample as in `sample_columns`, or [] for a slot that cannot contain dates."""
    if table.input_spec.is_undeclared_string(slot_index):
        return list(table.count_sampled_values(slot_index, _SAMPLE_ROW_COUNT).elements())
    is_large = table.statistics.slot_ranges.high[slot_index] >= _MIN_NUMERIC_DATE
    if not is_large or slot_index in table.layout.categorical_slots:
        return []
    row_indices = table.sample.keys.argsort()[:_SAMPLE_ROW_COUNT]
    return table.sample.values[row_indices, slot_index].tolist()


def is_date_sample(values: Sequence[object]) -> bool:
    """Return whether nearly all of the rows, or of the distinct values, in a sample are dates."""
    if not any(isinstance(value, str) for value in values):
        # A fast path, which rejects most numeric columns without formatting a value.
        numbers = (float(value) for value in values if value is not None)  # type: ignore[arg-type]
        if not any(number >= _MIN_NUMERIC_DATE and number.is_integer() for number in numbers):
            return False
    value_counts = count_strings(values)
    for pattern in (_DIGIT_DATE_PATTERN, _MONTH_PATTERN, _QUARTER_PATTERN):
        if periods := _find_majority(value_counts, pattern.fullmatch):
            return len(periods) >= _MIN_PERIOD_COUNT
    return bool(
        _find_majority(value_counts, lambda text: not text.isdecimal() and parse_time(text))
    )


def is_in_unix_time_range(values: Sequence[object]) -> bool:
    """Return whether `values` lie in the range of Unix time, as durations or amounts can."""

    def is_in_range(text: str) -> bool:
        integer_part = text.partition(".")[0]
        return integer_part.isdecimal() and any(
            low <= float(integer_part) < high for low, high in _UNIX_TIME_RANGES
        )

    return bool(_find_majority(count_strings(values), is_in_range))


def parse_time(text: str, field_orders: Sequence[str] = FIELD_ORDERS) -> datetime | None:
    """Parse a time, a day, or the start of a month or quarter.

    The first of `field_orders` that gives a valid date applies. Return None for an incomplete
    date, such as "May" or "1.2.3".
    """
    if len(text) > _MAX_DATE_LENGTH or not re.search(r"\d\d", text):
        return None
    try:
        if match := _DIGIT_DATE_PATTERN.fullmatch(text):
            return parse(text if match[3] else f"{text}01")
        if match := _MONTH_PATTERN.fullmatch(text):
            parts = {key.strip("_"): part for key, part in match.groupdict().items() if part}
            return parse(f"1 {parts['month']} {parts['year']}", dayfirst=True)
        if _QUARTER_PATTERN.fullmatch(text):
            quarter, year = re.findall("(?i)q(.)", text)[0], re.findall(_YEAR, text)[0]
            return datetime(int(year), 3 * int(quarter) - 2, 1)
        if match := _DATE_FIELDS_PATTERN.search(text):
            # dateutil infers the order for each value separately, so it is passed an ISO date.
            dates = (_parse_date_fields(match, order) for order in field_orders)
            if (parsed_date := next(filter(None, dates), None)) is None:
                return None
            text = f"{text[: match.start()]}{parsed_date}{text[match.end() :]}"
        # A field that is missing from `text` comes from the default, so the two results differ.
        first_time, second_time = (
            parse(text, default=datetime(n, n, n), tzinfos=lambda name, offset: offset)
            for n in (1, 3)
        )
        return first_time if first_time == second_time and f"{first_time:%y}" in text else None
    except ValueError, ArithmeticError:
        return None


def find_field_orders(strings: Iterable[str]) -> list[str]:
    """Find the `FIELD_ORDERS` under which all `strings` are valid: one for each distinct result."""
    matches = list(filter(None, map(_DATE_FIELDS_PATTERN.search, strings)))
    order_by_dates = {
        tuple(_parse_date_fields(match, order) for match in matches): order
        for order in FIELD_ORDERS
    }
    return [order for dates, order in order_by_dates.items() if all(dates)]


def count_strings(values: Sequence[object]) -> Counter[str]:
    """Count the rows of each value, as text. Markers of missing values are omitted."""
    strings = (str(value).strip().removesuffix(".0") for value in values)
    return Counter(text for text in strings if text.lower() not in ("", *MISSING_MARKERS))


def _parse_date_fields(match: re.Match[str], order: str) -> date | None:
    """Parse a match of `_DATE_FIELDS_PATTERN`. A leading four-digit year overrides `order`."""
    strings = [field.strip("-/., ") for field in match.groups()]
    fields = dict(zip("ymd" if len(strings[0]) == 4 else order, strings, strict=True))
    if len(fields["y"]) not in (2, 4) or len(fields["d"]) > 2:
        return None
    year = int(fields["y"])
    if len(fields["y"]) == 2:
        year += 1900 if year >= _CENTURY_PIVOT else 2000
    try:
        return date(year, _PARSER_INFO.month(fields["m"]) or int(fields["m"]), int(fields["d"]))
    except ValueError:
        return None


def _find_majority(value_counts: Counter[str], predicate: Callable[[str], object]) -> list[str]:
    """Return the values that satisfy `predicate`, or [] if there are too few.

    They must be at least MIN_NUMERIC_FRACTION of the rows or of the distinct values.
    """
    matches = [text for text in value_counts if predicate(text)]
    row_count = sum(value_counts[text] for text in matches)
    has_most_rows = row_count >= MIN_NUMERIC_FRACTION * value_counts.total()
    has_most_values = len(matches) >= MIN_NUMERIC_FRACTION * len(value_counts)
    return matches if has_most_rows or has_most_values else []

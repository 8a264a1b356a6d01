"""Converts the job's time column, and the value of holdoutFrom, to comparable numbers."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

import pandas as pd
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import NumericType, StructField

from sparkfs._data import dates
from sparkfs._data.schema import STRING_TYPES, Schema
from sparkfs._data.value_counts import count_distinct_rows
from sparkfs._spark.sql import alias_columns, format_double

_SAMPLED_VALUE_COUNT = 2_000
_FORMAT_OPTION = "--time-format, or timeFormat under [input]"


@dataclass(frozen=True)
class _TimeParser:
    """Parses by `time_format`, which has strptime's codes, or else by `field_orders`."""

    time_format: str | None = None
    field_orders: Sequence[str] = dates.FIELD_ORDERS

    def parse_time(self, text: str) -> datetime | None:
        text = text.strip().removesuffix(".0")
        if self.time_format is None:
            return dates.parse_time(text, self.field_orders)
        if text.isdecimal():  # A numeric column has lost the leading zero of 050323.
            text = text.zfill(len(datetime(2000, 1, 1).strftime(self.time_format)))
        try:
            return datetime.strptime(text, self.time_format)
        except ValueError:
            return None


def convert_time_column(data: DataFrame, name: str, time_format: str | None = None) -> DataFrame:
    """Replace a time column of text, or of numbers in `time_format`, with Unix time in seconds."""
    column_index = Schema(data.schema).get_index(name, "time")
    if not is_parsed(data.schema[column_index], time_format):
        return data
    # Spark prints the double 20240203.0 as 2.0240203E7.
    is_number = isinstance(data.schema[column_index].dataType, NumericType)
    aliased_data = alias_columns(data)
    alias = aliased_data.columns[column_index]
    string_column = F.expr(f"string(try_cast({alias} AS bigint))" if is_number else alias)
    strings = aliased_data.select(string_column.alias("text")).dropna()
    sample = count_distinct_rows(strings, max_count=_SAMPLED_VALUE_COUNT)["text"].tolist()
    parser = _create_parser(list(dates.count_strings(sample)), time_format, name)

    def parse_unix_times(strings: pd.Series) -> pd.Series:
        times = {text: parser.parse_time(text) for text in strings.dropna().unique()}
        seconds = {text: _compute_unix_time(time) for text, time in times.items() if time}
        return strings.map(seconds).astype(float)

    seconds = F.pandas_udf(parse_unix_times, "double")(string_column)  # type: ignore[call-overload]
    return aliased_data.withColumn(alias, seconds).toDF(*data.columns)


def build_start_sql(holdout_from: str, column: StructField, time_format: str | None = None) -> str:
    """Build the SQL for `holdout_from` as a double. `column` is the unconverted time column."""
    needs_parsing = is_parsed(column, time_format)
    if isinstance(column.dataType, NumericType) and not needs_parsing:
        with suppress(ValueError):
            if math.isfinite(number := float(holdout_from)):
                return format_double(number)
        raise ValueError(
            f"holdoutFrom is {holdout_from!r}, but the time column {column.name!r} contains "
            "numbers. Specify a number in its units. If it contains dates such as 20240203, set "
            f"the format '%Y%m%d' with {_FORMAT_OPTION}."
        )
    start_time = _TimeParser(time_format).parse_time(holdout_from) if time_format else None
    if start_time is None:
        field_orders = dates.find_field_orders([holdout_from])
        start_time = (
            dates.parse_time(holdout_from, field_orders) if len(field_orders) == 1 else None
        )
    if start_time is None:
        raise ValueError(
            f"holdoutFrom is {holdout_from!r}, which is not an unambiguous date. Write it as "
            "2024-02-03 or 2024-02-03T10:30:00."
        )
    if needs_parsing:
        return format_double(_compute_unix_time(start_time))
    return f"double(timestamp('{start_time.isoformat()}'))"


def is_parsed(column: StructField, time_format: str | None) -> bool:
    """Return whether `convert_time_column` replaces `column` with Unix time."""
    is_formatted_number = time_format is not None and isinstance(column.dataType, NumericType)
    return is_formatted_number or isinstance(column.dataType, STRING_TYPES)


def _create_parser(strings: list[str], time_format: str | None, name: str) -> _TimeParser:
    """Create the parser for `strings` of the column `name`. Raise if invalid or ambiguous."""
    prefix = f"The time column {name!r} contains"
    parser = _TimeParser(time_format)
    invalid_value = next((text for text in strings if not parser.parse_time(text)), None)
    if invalid_value is not None:
        expected = f"a date in the format {time_format!r}" if time_format else "a date"
        raise ValueError(
            f"{prefix} {invalid_value!r}, which is not {expected}. Set the format with "
            f"{_FORMAT_OPTION}, or filter such rows out with --where."
        )
    if time_format:
        return parser
    field_orders = dates.find_field_orders(strings)
    if not field_orders:
        raise ValueError(
            f"{prefix} dates in more than one order of day, month and year. Write them all as "
            "2024-02-03."
        )
    if len(field_orders) > 1:
        example = max(strings, key=lambda text: len(dates.find_field_orders([text])))
        days = [f"{dates.parse_time(example, [order]):%Y-%m-%d}" for order in field_orders]
        raise ValueError(
            f"{prefix} ambiguous dates: {example!r} may be {' or '.join(dict.fromkeys(days))}. "
            f"Set the format with {_FORMAT_OPTION}, in strptime's codes, such as '%y/%m/%d' or "
            "'%d/%m/%Y'."
        )
    return _TimeParser(field_orders=field_orders)


def _compute_unix_time(time: datetime) -> float:
    """Return `time` in Unix seconds. A naive `time` is interpreted as UTC."""
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()

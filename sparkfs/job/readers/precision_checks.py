"""Detects numbers that a cast would change, so that the output of `apply` is lossless."""

from collections.abc import Mapping, Sequence
from decimal import Decimal

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from sparkfs._log import format_lines

DECIMAL_TYPE = "decimal(38,18)"
MAX_SAFE_DIGITS = 15
"""A double preserves any number with up to this many significant digits."""


def build_cast_sql(string_sql: str, sql_type: str, has_point: bool = False) -> str:
    """Build the SQL that casts a string. With `has_point`, 12.0 is cast to bigint via decimal."""
    if has_point and sql_type == "bigint":
        string_sql = f"try_cast({string_sql} AS {DECIMAL_TYPE})"
    return f"try_cast({string_sql} AS {sql_type})"


def build_is_code_sql(number_sql: str) -> str:
    """Build the SQL that tests for a leading zero or plus sign, as in 007 or +49301234."""
    has_prefix = " OR ".join(f"startswith({number_sql}, '{prefix}')" for prefix in ("0", "-0", "+"))
    return f"(({has_prefix}) AND {number_sql} NOT IN ('0', '-0'))"


def build_is_lossy_sql(number_sql: str, sql_type: str) -> str:
    """Build the SQL that tests whether a cast to `sql_type` changes the significant digits."""
    round_trip_sql = f"string({build_cast_sql(number_sql, sql_type, has_point=True)})"
    new_digits_sql, old_digits_sql = (
        f"btrim(regexp_replace({sql}, '[eE].*|[^0-9]', ''), '0')"
        for sql in (round_trip_sql, number_sql)
    )
    return f"NOT ({round_trip_sql} <=> {number_sql} OR {new_digits_sql} <=> {old_digits_sql})"


def build_is_rounded_sql(number_sql: str) -> str:
    """Build `build_is_lossy_sql` for a double, with a fast path for short numbers."""
    has_exponent = f"contains({number_sql}, 'e') OR contains({number_sql}, 'E')"
    needs_check = f"octet_length({number_sql}) > {MAX_SAFE_DIGITS} OR {has_exponent}"
    return f"(({needs_check}) AND {build_is_lossy_sql(number_sql, 'double')})"


def find_lossy_doubles(numbers: DataFrame, names: Sequence[str]) -> dict[str, str]:
    """Return an example `number` for each column that a double would change.

    C prints the double 0.1 as 0.10000000000000001, so a number that `build_is_rounded_sql` matches
    may still represent a double. Python can format that many digits to check it; SQL cannot.
    """

    def is_lossy(text: str) -> bool:
        digits = text.lower().partition("e")[0].replace(".", "").lstrip("+-").strip("0")
        return Decimal(f"{float(text):.{len(digits)}g}") != Decimal(text)

    rounded_rows = numbers.where(build_is_rounded_sql("number")).select("pos", "number")
    if rounded_rows.isEmpty():  # The usual case, which then needs no Python worker.
        return {}
    lossy_value = F.when(F.udf(is_lossy, "boolean", useArrow=False)("number"), F.col("number"))
    return collect_examples(rounded_rows.distinct(), lossy_value, names)


def collect_examples(rows: DataFrame, value: Column, names: Sequence[str]) -> dict[str, str]:
    """Return one non-null `value` for each column that has any. A row's column is `names[pos]`."""
    example_rows = rows.groupBy("pos").agg(F.max(value)).dropna().collect()
    return {names[index]: text for index, text in sorted(example_rows)}


def create_precision_error(
    lossy_values: Mapping[str, str], types: Mapping[str, str], remedy: str
) -> ValueError:
    """Create the error for `lossy_values`, which the fit's `types` cannot represent."""
    lines = [
        f"Column {name!r} contains {value!r}, which its type, {types[name]}, would change."
        for name, value in lossy_values.items()
    ]
    return ValueError(
        f"{format_lines(lines)}\nThe fit sets the types, so that all outputs of one model can be "
        f"read together. {remedy}, or fit again on data that has such values."
    )

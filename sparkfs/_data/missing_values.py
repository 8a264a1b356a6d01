"""The SQL that replaces the values in ``missingValues`` by null."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from sparkfs._data.schema import to_binary_literal

type MissingValue = int | float | str

_INTEGER_BITS = {"tinyint": 8, "smallint": 16, "int": 32, "bigint": 64}
_FLOAT_TYPES: dict[str, type[np.floating]] = {"float": np.float32, "double": np.float64}
_DECIMAL_PATTERN = re.compile(r"decimal\((\d+),(\d+)\)")


@dataclass(frozen=True)
class MissingValues:
    """The values that mean missing in one column."""

    values: Sequence[MissingValue] = ()
    collation: str | None = None
    """The collation under which strings are compared, or None to compare their bytes."""

    @property
    def numbers(self) -> list[int | float]:
        return [value for value in self.values if not isinstance(value, str)]

    def build_mask_sql(self, sql: str, type_name: str) -> str:
        """Build the SQL for `sql` with null for `values`. Return `sql` if none can match.

        `type_name` is the ``simpleString`` of its type.
        """
        value_sql, literals = sql, self.list_number_literals(type_name)
        if type_name.startswith(("string", "char", "varchar")):
            sql_type = f"string COLLATE {self.collation}" if self.collation else "binary"
            strings = (to_binary_literal(v) for v in self.values if isinstance(v, str))
            value_sql, *literals = (f"cast({x} AS {sql_type})" for x in (sql, *strings))
        return f"if({value_sql} IN ({','.join(literals)}), NULL, {sql})" if literals else sql

    def list_number_literals(self, type_name: str) -> list[str]:
        """List the SQL of the `numbers` that the type `type_name` can hold."""
        return [
            f"cast('{number}' AS {type_name})"
            for value in self.numbers
            if (number := _format_number(value, type_name)) is not None
        ]


def _format_number(value: float, type_name: str) -> str | None:
    """Format `value` for a cast to `type_name`. Only a floating-point type may round it."""
    if type_name in _FLOAT_TYPES:
        with np.errstate(over="ignore"):
            rounded = float(_FLOAT_TYPES[type_name](value))
        is_in_range = rounded == value or 0 < abs(rounded) < math.inf
        return repr(rounded) if is_in_range else None
    if not math.isfinite(value):
        return None
    exact = Fraction(str(value))
    if bit_count := _INTEGER_BITS.get(type_name):
        limit = 2 ** (bit_count - 1)
        return str(exact) if exact.is_integer() and -limit <= exact < limit else None
    if match := _DECIMAL_PATTERN.fullmatch(type_name):
        precision, scale = map(int, match.groups())
        unscaled = exact * 10**scale
        if unscaled.is_integer() and abs(unscaled) < 10**precision:
            return f"{unscaled}E-{scale}"
    return None

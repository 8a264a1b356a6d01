"""Infers each CSV column's type from its cell kinds, and converts the cells with `try_cast`.

Spark's inferSchema supports only one missing-value marker, and silently infers a string column if a
single cell is not a number.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkfs._data.checks import MISSING_MARKERS
from sparkfs._data.schema import create_name_resolver, to_binary_literal
from sparkfs.job.messages import format_choices, truncate_text
from sparkfs.job.readers import precision_checks
from sparkfs.job.readers.csv_records import ENCODING_REMEDY, RecordReader

MISSING_KINDS = {"blank", "marker"}
NUMERIC_KINDS = {"integer", "long", "numeric_code", "real", "rounded"}
"""A double may change a `long` or `rounded` number.

A `numeric_code` is an id: 007, or over 18 digits.
"""

_TYPE_KINDS = [
    ("double", set()),
    ("bigint", {"integer", "long"}),
    ("decimal(38,0)", {"integer", "long", "numeric_code"}),
    ("double", NUMERIC_KINDS),
    ("boolean", {"boolean"}),
    ("timestamp", {"timestamp"}),
]
_TOTAL_LABELS = ("total", "totals", "total:", "grand total", "sum")
# try_cast alone would parse the string 1D as a number, and a failed cast is slow.
# No pattern repeats a group: Java recurses on those, and a long cell would overflow its stack.
# A 'formatted_number' may be an amount or a date, such as $12 or Feb 3, 2024, but not A12.
_KIND_CASES_SQL = f"""
    WHEN NOT contains(number, '.') AND number RLIKE '^[-+]?[0-9]{{1,38}}$' THEN CASE
        WHEN octet_length(number) > 18 OR {precision_checks.build_is_code_sql("number")}
            THEN 'numeric_code'
        WHEN octet_length(number) > {precision_checks.MAX_SAFE_DIGITS} THEN 'long' ELSE 'integer'
        END
    WHEN number RLIKE '(?i)^[-+]?(([0-9]++[.]?[0-9]*+|[.][0-9]++)(e[-+]?[0-9]++)?|inf|infinity)$'
        THEN IF({precision_checks.build_is_rounded_sql("number")}, 'rounded', 'real')
    WHEN lower(cell) IN ('true', 'false') THEN 'boolean'
    WHEN lower(cell) IN {MISSING_MARKERS} THEN 'marker'
    WHEN lower(cell) IN {_TOTAL_LABELS} THEN 'total'
    WHEN cell LIKE '____-__-__%' AND isnotnull(try_cast(cell AS timestamp)) THEN 'timestamp'
    WHEN contains(cell, '\ufffd') THEN 'undecodable'
    WHEN contains(cell, '\n') OR contains(cell, '\r') THEN 'multiline'
    WHEN cell RLIKE '^[^a-zA-Z]*[0-9\uff10-\uff19]|[0-9][^0-9]++[0-9]{{2}}' THEN 'formatted_number'
    ELSE 'text'"""


class CellParser:
    def __init__(self, reader: RecordReader, inherited_text_columns: Sequence[str]) -> None:
        """Unlike the dialect's textCols, `inherited_text_columns` need not be in the input."""
        self.record_reader, self.column_names = reader, reader.column_names
        resolve_name = create_name_resolver(self.column_names)
        for name in (
            n for n in reader.dialect.textCols if resolve_name(n) not in self.column_names
        ):
            raise ValueError(
                f"textCols names {name!r}, not a column. {format_choices(name, self.column_names)}"
            )
        names = map(resolve_name, reader.dialect.textCols or inherited_text_columns)
        text_columns = [name for name in names if name in self.column_names]
        self.dialect = replace(reader.dialect, textCols=text_columns)

    @cached_property
    def cell_kinds(self) -> dict[str, set[str]]:
        """The cell kinds of each column, from one pass. Raises if a row is malformed."""
        reader, dialect = self.record_reader, self.record_reader.dialect
        reader.check_headers()
        kinds: dict[str, set[str]] = {name: set() for name in self.column_names}
        for index, kind in self.classify_cells().select("pos", "kind").distinct().collect():
            kinds[self.column_names[index]].add(kind)
        all_kinds = set().union(*kinds.values())
        if "undecodable" in all_kinds:
            raise ValueError(f"{reader.path} is not {dialect.encoding} text. {ENCODING_REMEDY}")
        if "ragged" in all_kinds:
            reader.handle_ragged_rows()
            return self.cell_kinds
        if "multiline" in all_kinds and dialect.multiLine is None:
            quote_counts = reader.count_unbalanced_quotes()
            for file in (file for file, count in quote_counts.items() if count % 2):
                raise ValueError(
                    f"{file} has an odd quote count: a quote that is never closed would include "
                    "the next rows in its value. Close it, or set the CSV option multiLine=false "
                    "if no value has a line break, or multiLine=true if the file is valid."
                )
        for name in self.column_names:
            if "total" in kinds[name] and name not in self.dialect.textCols:
                self._check_totals_row(name)
        for name, header_name in zip(self.column_names, reader.header, strict=False):
            # A separator at the end of every line creates a column with no name and no values.
            if dialect.header and not header_name and kinds[name] <= {"blank"}:
                del kinds[name]
        return kinds

    def get_type(self, name: str) -> str:
        """Return the narrowest SQL type for the values of the column `name`."""
        valid_types = (
            t for t, kinds in _TYPE_KINDS if self.cell_kinds[name] - MISSING_KINDS <= kinds
        )
        return "string" if name in self.dialect.textCols else next(valid_types, "string")

    def build_column_sql(self, name: str, sql_type: str | None) -> str:
        """Build the SQL for the column `name` as `sql_type`, or for its raw cells if None."""
        raw_sql = f"cells[{self.column_names.index(name)}]"
        if sql_type is None:
            return raw_sql
        cell_sql = f"trim({raw_sql})"
        if sql_type == "string":
            return f"IF({self._build_is_blank_sql(cell_sql)}, NULL, {cell_sql})"
        value_sql = cell_sql if sql_type == "timestamp" else self._build_number_sql(cell_sql)
        # A cast that fails is slow, so missing-value markers are replaced with null first.
        if self.dialect.missing or "marker" in self.cell_kinds[name]:
            is_missing = (
                f"{self._build_is_blank_sql(cell_sql)} OR lower({cell_sql}) IN {MISSING_MARKERS}"
            )
            value_sql = f"IF({is_missing}, NULL, {value_sql})"
        has_point = bool(self.cell_kinds[name] & {"real", "rounded"})
        return precision_checks.build_cast_sql(value_sql, sql_type, has_point=has_point)

    def classify_cells(self, names: Sequence[str] = ()) -> DataFrame:
        """Return `pos`, `cell`, `number` and `kind` for each cell of `names` (default: all)."""
        column_sqls = ", ".join(self.build_column_sql(name, None) for name in names)
        array_sql = f"array({column_sqls})" if names else "cells"
        cells = self.record_reader.read_rows().selectExpr("ragged", f"posexplode({array_sql})")
        cells = cells.selectExpr("*", "trim(col) AS cell")
        cells = cells.selectExpr("*", f"{self._build_number_sql('cell')} AS number")
        is_blank = self._build_is_blank_sql("cell")
        cases_sql = f"WHEN isnotnull(ragged) THEN 'ragged' WHEN {is_blank} THEN 'blank'"
        kind_sql = f"CASE {cases_sql} {_KIND_CASES_SQL} END AS kind"
        return cells.selectExpr("pos", "cell", "number", kind_sql)

    def _check_totals_row(self, name: str) -> None:
        """Raise if this column has a label such as Total, and only in the last rows of files."""
        is_total = f"lower(trim({self.build_column_sql(name, None)})) IN {_TOTAL_LABELS}"
        aggregates = ["max_by(cells, id) AS cells", "count(*) AS row_count"]
        aggregates.append(f"count_if({is_total}) AS label_count")
        last_rows = self.record_reader.read_rows().groupBy("file").agg(*map(F.expr, aggregates))
        is_category = F.expr(f"bool_or(label_count > int(ifnull({is_total}, false))) OVER ()")
        total_rows = last_rows.withColumn("is_category", is_category)
        total_rows = total_rows.where(f"row_count > 1 AND NOT is_category AND {is_total}")
        for file, cells, row_count, _ in total_rows.drop("is_category").sort("file").take(1):
            row_text = truncate_text(str(self.dialect.sep).join(cell or "" for cell in cells))
            raise ValueError(
                f"The last row of {file} (data row {row_count:,}) is a row of totals: "
                f"{row_text!r}. "
                f"Remove it. If it is data, set the CSV option textCols={name!r}."
            )

    def _build_is_blank_sql(self, cell_sql: str) -> str:
        blanks_sql = ", ".join(map(_format_literal, ["", *self.dialect.missing]))
        return f"isnull({cell_sql}) OR {cell_sql} IN ({blanks_sql})"

    def _build_number_sql(self, cell_sql: str) -> str:
        """Build the SQL that converts 1.234,5 to 1234.5. A misplaced separator is not removed."""
        if separator := self.dialect.thousands:
            # \h also matches the no-break space that spreadsheets write.
            separator = r"\h" if separator == " " else re.escape(separator)
            fraction = rf"{re.escape(self.dialect.decimal)}\d{{1,3}}"
            separator_pattern = rf"(?<=\d)(?<!\d{{4}}|^0|-0|{fraction}){separator}(?=\d{{3}}(?!\d))"
            cell_sql = f"regexp_replace({cell_sql}, {_format_literal(separator_pattern)}, '')"
        if (decimal_point := self.dialect.decimal) == ".":
            return cell_sql
        return f"translate({cell_sql}, {_format_literal(decimal_point + '.')}, '.,')"


def _format_literal(text: str) -> str:
    return f"string({to_binary_literal(text)})"

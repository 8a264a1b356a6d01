"""The CSV reader: typed columns for the model, and unchanged values for the output.

A string column is validated, because it may be a numeric column with a few malformed cells.
"""

import re
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import asdict
from typing import Any

from pyspark.ml import PipelineModel
from pyspark.sql import DataFrame, Row
from pyspark.sql import functions as F

from sparkfs._data.checks import (
    DIGITS_PATTERN,
    MAX_NUMERIC_LEVELS,
    MIN_NUMERIC_FRACTION,
    NUMBER_PATTERN,
)
from sparkfs._data.schema import NOMINAL_METADATA
from sparkfs._log import format_lines, format_names, logger
from sparkfs._spark.sql import list_aliases
from sparkfs.job.readers import precision_checks
from sparkfs.job.readers.base import FittedColumns, InputReader
from sparkfs.job.readers.csv_cells import MISSING_KINDS, NUMERIC_KINDS, CellParser
from sparkfs.job.readers.csv_records import Dialect, RecordReader

_BUCKET_COUNT = 64
_QUANTITY_PATTERN = re.compile(rf"{NUMBER_PATTERN.pattern}(\s([^\W\d]|[°/])+)?")


def check_string_columns(
    parser: CellParser, used_names: Sequence[str], label_names: Sequence[str]
) -> None:
    """Raise a ValueError that names each string column whose type is ambiguous."""
    string_names = [
        n
        for n in parser.cell_kinds
        if parser.get_type(n) == "string" and n not in parser.dialect.textCols
    ]
    if total_names := [name for name in string_names if "total" in parser.cell_kinds[name]]:
        name_list = format_names(total_names)
        logger.warning("Column %s seems to mark a row of totals, which is read as data", name_list)
    # A label's type is also ambiguous if it contains a marker such as NA.
    trigger_kinds = dict.fromkeys(used_names, "formatted_number")
    trigger_kinds |= dict.fromkeys(label_names, "marker")
    ambiguous_names = [
        n
        for n in string_names
        if n in trigger_kinds
        and parser.cell_kinds[n] & {*NUMERIC_KINDS, "formatted_number", trigger_kinds[n]}
    ]
    errors, mixed_columns = [], []
    for name, buckets in sample_values(parser, ambiguous_names).items():
        value_buckets = [bucket for bucket in buckets if bucket.kind not in MISSING_KINDS]
        distinct_count = sum(bucket.distinct for bucket in value_buckets)
        pattern = _QUANTITY_PATTERN if distinct_count > MAX_NUMERIC_LEVELS else NUMBER_PATTERN
        numeric_fraction = _compute_match_fraction(value_buckets, pattern.fullmatch)
        if numeric_fraction >= MIN_NUMERIC_FRACTION:
            errors.append(format_non_numeric_error(name, buckets))
        elif name in label_names and (markers := [b.cell for b in buckets if b.kind == "marker"]):
            errors.append(
                f"The label {name!r} contains {markers[0]!r}. Set the CSV option missing="
                f"{markers[0]!r} to exclude those rows, or textCols={name!r} to make it a class."
            )
        elif numeric_fraction:
            mixed_columns.append(f"{name!r} ({numeric_fraction:.0%})")
    if mixed_columns:
        column_list = format_names(mixed_columns, formatter=str)
        logger.warning("Read as strings, though partly numeric: %s", column_list)
    if errors:
        raise ValueError(format_lines(errors))


def sample_values(parser: CellParser, names: Sequence[str]) -> dict[str, list[Row]]:
    """Hash each column's values into buckets, largest first. `cell` is the mode of a bucket."""
    if not names:
        return {}
    rows = parser.classify_cells(names)
    value_counts = rows.groupBy("pos", "kind", F.expr("left(cell, 100) cell")).count()
    buckets = value_counts.groupBy("pos", "kind", F.expr(f"pmod(hash(cell), {_BUCKET_COUNT})")).agg(
        F.expr("max(struct(count, cell)).cell cell"),
        F.expr("sum(count) rows"),
        F.count("*").alias("distinct"),
    )
    samples: dict[str, list[Row]] = {name: [] for name in names}
    for bucket in sorted(buckets.collect(), key=lambda bucket: (-bucket.rows, str(bucket.cell))):
        samples[names[bucket.pos]].append(bucket)
    return samples


def format_non_numeric_error(name: str, buckets: list[Row]) -> str:
    value = next(b.cell for b in buckets if b.kind not in NUMERIC_KINDS | MISSING_KINDS)
    remedy = f"To read it as null, set missing={value!r}. Remove any row of units or totals"
    if re.fullmatch(f"[-+]?{DIGITS_PATTERN}", value) and not value.isdecimal():
        remedy = "Set the CSV option decimal=',' for 12,5, or thousands=',' for 1,234"
    elif _QUANTITY_PATTERN.fullmatch(value):
        remedy = "Write it as a plain number, with no unit, currency or brackets"
    return (
        f"Column {name!r} looks numeric, but contains {value!r}. {remedy}. "
        f"For categories, set the CSV option textCols={name!r}."
    )


def _compute_match_fraction(buckets: list[Row], predicate: Callable[[str], object]) -> float:
    """Return the larger of the fractions of rows and of distinct values that match `predicate`."""
    matches = [bucket for bucket in buckets if predicate(bucket.cell)]
    return max(
        sum(b[key] for b in matches) / sum(b[key] for b in buckets) for key in ("rows", "distinct")
    )


_LOSSLESS_KINDS = {
    "bigint": {"integer", "long"},
    "double": {"integer", "real"},
    "boolean": {"boolean"},
}
"""The non-string output types, and the cell kinds that each represents exactly."""


class CsvReader(InputReader):
    def __init__(
        self, reader: RecordReader, user_dialect: Dialect, inherited_text_columns: Sequence[str]
    ) -> None:
        """`user_dialect` has the options before `reader` inferred any, such as `sep`."""
        super().__init__(reader.read_rows())
        self._parser, self._user_dialect = CellParser(reader, inherited_text_columns), user_dialect
        self.separator = str(reader.dialect.sep)

    def get_preview(self, default_type: str) -> DataFrame:
        names, spark = self._parser.column_names, self._frame.sparkSession
        null_sqls = [f"CAST(NULL AS {default_type})"] * len(names)
        return spark.range(0).selectExpr(*null_sqls).toDF(*names)

    def read_frame(self) -> DataFrame:
        parser, names = self._parser, self._parser.cell_kinds
        aliases = dict(zip(names, list_aliases(len(names)), strict=True))
        sqls = (f"{parser.build_column_sql(n, parser.get_type(n))} AS {aliases[n]}" for n in names)
        frame = parser.record_reader.read_rows().selectExpr(*sqls)
        for name in parser.dialect.textCols:
            frame = frame.withMetadata(aliases[name], NOMINAL_METADATA)
        return frame.toDF(*names)

    def check_types(self, used_names: Sequence[str], label_names: Sequence[str]) -> None:
        check_string_columns(self._parser, used_names, label_names)

    def get_output_types(self, kept_names: Sequence[str], used_names: Set[str]) -> dict[str, str]:
        types = {name: self._parser.get_type(name) for name in kept_names if name in used_names}
        non_string_types = {name: t for name, t in types.items() if t in _LOSSLESS_KINDS}
        lossy_values = self._find_lossy_values(non_string_types)
        return {
            n: t if n in non_string_types and n not in lossy_values else "string"
            for n, t in types.items()
        }

    def get_inherited_options(self) -> dict[str, dict[str, Any]]:
        # If Total is a category in the fit's data, it is also one in later input.
        total_columns = [
            name for name, kinds in self._parser.cell_kinds.items() if "total" in kinds
        ]
        options = asdict(self._user_dialect) | {
            "textCols": self._parser.dialect.textCols + total_columns
        }
        defaults = asdict(Dialect())
        return {"csv": {key: value for key, value in options.items() if value != defaults[key]}}

    def read_features(self, fitted_columns: FittedColumns) -> DataFrame:
        """Cast each column to its type in the fit, after the original cells, ``sparkfs_cells``."""
        parser = self._parser
        inferred_types = {name: parser.get_type(name) for name in parser.cell_kinds}
        numeric_names = fitted_columns.get_numeric_features()
        mixed_names = [
            n for n in numeric_names if parser.cell_kinds[n] - MISSING_KINDS - NUMERIC_KINDS
        ]
        samples = sample_values(parser, mixed_names)
        if errors := [format_non_numeric_error(name, buckets) for name, buckets in samples.items()]:
            raise ValueError(format_lines(errors))
        # A bigint is a number too, and may have more digits than a double.
        types = inferred_types | {
            name: sql_type
            for name, sql_type in fitted_columns.types.items()
            if (inferred_types.get(name), sql_type) != ("bigint", "double")
        }
        input_sqls = (parser.build_column_sql(name, types[name]) for name in inferred_types)
        rows = parser.record_reader.read_rows().selectExpr("cells", *input_sqls)
        return rows.toDF("sparkfs_cells", *inferred_types)

    def transform(
        self, model: PipelineModel, fitted_columns: FittedColumns, is_text: bool
    ) -> DataFrame:
        # The output is built from the original cells, so that the casts cannot change it.
        parser = self._parser
        inferred_types = {name: parser.get_type(name) for name in parser.cell_kinds}
        if not fitted_columns.types:
            fitted_columns = FittedColumns(types=inferred_types)
        result = model.transform(self.read_features(fitted_columns))
        names = result.columns[1:]
        input_names = [name for name in names if name in inferred_types]
        output_types = {} if is_text else self._resolve_output_types(input_names, fitted_columns)
        # The model's output columns, such as a Vector, get aliases that are valid in SQL.
        aliases = list_aliases(len(names))
        output_sqls = (
            parser.build_column_sql(name, output_types.get(name))
            if name in inferred_types
            else alias
            for name, alias in zip(names, aliases, strict=True)
        )
        return result.toDF("cells", *aliases).selectExpr(*output_sqls).toDF(*names)

    def _resolve_output_types(
        self, names: list[str], fitted_columns: FittedColumns
    ) -> dict[str, str]:
        """Return the fit's output type for `names`. Omitted columns are written as strings."""
        target_types = fitted_columns.types | fitted_columns.output_types
        text_columns = self._parser.dialect.textCols
        used_names = (n for n in names if n in fitted_columns.types and n not in text_columns)
        types = {n: target_types[n] for n in used_names if target_types[n] in _LOSSLESS_KINDS}
        lossy_values = self._find_lossy_values(types)
        required_types = fitted_columns.output_types
        if invalid_values := {n: v for n, v in lossy_values.items() if n in required_types}:
            remedy = "Write CSV, name the column in the CSV option textCols to write it as text"
            raise precision_checks.create_precision_error(invalid_values, types, remedy)
        return {name: sql_type for name, sql_type in types.items() if name not in lossy_values}

    def _find_lossy_values(self, types: Mapping[str, str]) -> dict[str, str]:
        """Return an example cell for each column that a cast to `types` would change."""
        kinds = self._parser.cell_kinds
        names = [n for n in types if kinds[n] - MISSING_KINDS - _LOSSLESS_KINDS[types[n]]]
        if not names:
            return {}
        kind, target_type = F.col("kind"), F.lit([types[name] for name in names])[F.col("pos")]
        cells = self._parser.classify_cells(names).where(~kind.isin(MISSING_KINDS))
        is_code = (kind == "numeric_code") & F.expr(precision_checks.build_is_code_sql("number"))
        is_lossy_bigint = F.expr(precision_checks.build_is_lossy_sql("number", "bigint"))
        is_lossy = F.when(target_type == "boolean", kind != "boolean").otherwise(
            ~kind.isin(NUMERIC_KINDS) | is_code | ((target_type == "bigint") & is_lossy_bigint)
        )
        doubles = cells.where((target_type == "double") & kind.isin(NUMERIC_KINDS))
        lossy_doubles = precision_checks.find_lossy_doubles(doubles, names)
        examples = precision_checks.collect_examples(cells.where(is_lossy), F.col("cell"), names)
        return lossy_doubles | examples

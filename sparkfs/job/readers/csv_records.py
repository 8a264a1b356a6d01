"""Splits CSV files into records of strings according to a Dialect. The driver finds the header."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from statistics import mode
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StringType, StructField, StructType

from sparkfs._log import format_names
from sparkfs.job.messages import format_choices, truncate_text
from sparkfs.job.readers.partitions import read_lines

_SAMPLE_LINE_COUNT = 20
_SAMPLE_BYTES = 1 << 20
ENCODING_REMEDY = "Set the CSV option encoding, for example to windows-1252 or UTF-16."
_OPTION_ALIASES = {"delimiter": "sep", "charset": "encoding", "nullvalue": "missing"}


@dataclass(frozen=True)
class Dialect:
    sep: str | None = None
    quote: str = '"'
    escape: str = '"'
    comment: str | None = None
    encoding: str = "UTF-8"
    header: bool = True
    multiLine: bool | None = None
    skipRows: int = 0
    decimal: str = "."
    thousands: str | None = None
    missing: list[str] = field(default_factory=list)
    textCols: list[str] = field(default_factory=list)

    @classmethod
    def from_options(
        cls, options: Mapping[str, Any], inherited_options: Mapping[str, Any] | None = None
    ) -> Dialect:
        """Parse `options`: typed values from TOML, or strings from the command line.

        They override `inherited_options`, and an empty string restores an option's default.
        """
        # As in Spark, keys are case-insensitive. inferSchema=true is accepted and ignored.
        name_by_key = {option.name.lower(): option.name for option in fields(cls)} | _OPTION_ALIASES
        values = {k: v for k, v in (inherited_options or {}).items() if k != "textCols"}
        for key, value in options.items():
            if name := name_by_key.get(key.lower()):
                values[name] = getattr(cls(), name) if value == "" else _parse_option(name, value)
            elif f"{key}={value}".lower() != "inferschema=true":
                raise ValueError(
                    f"{key!r} is not a CSV option. {format_choices(key, name_by_key.values())}"
                )
        if (dialect := cls(**values)).decimal == dialect.thousands:
            raise ValueError("decimal and thousands must differ. For 1.234,5 set decimal=','.")
        return dialect


def _parse_option(name: str, value: Any) -> Any:
    text = str(value)
    if name in ("missing", "textCols"):
        return list(map(str, value)) if isinstance(value, list) else [text]
    if name == "encoding":
        try:
            codec_name = codecs.lookup(text).name
        except LookupError:
            raise ValueError(f"There is no encoding {text!r}. {ENCODING_REMEDY}") from None
        # Convert to Java's name. Java lacks Python aliases, such as latin-1 and utf-8-sig.
        return re.sub(r"-sig$|-(?=[lb]e$|roman$)", "", codec_name).replace("iso8859", "iso-8859")
    parsed_value: Any
    if name in ("header", "multiLine"):
        parsed_value, expected = {"true": True, "false": False}.get(text.lower()), "true or false"
    elif name == "skipRows":
        parsed_value, expected = int(text) if text.isdecimal() else None, "an integer, 0 or more"
    else:
        text = text.replace("\\t", "\t")
        parsed_value, expected = text if len(text) == 1 else None, "one character"
    if parsed_value is None:
        raise ValueError(f"The CSV option {name} must be {expected}, not {value!r}.")
    return parsed_value


class RecordReader:
    """The rows of one or more CSV files with the same header."""

    def __init__(self, spark: SparkSession, path: str, dialect: Dialect) -> None:
        """Read only the first lines, so that names are validated before any pass over the data."""
        self._spark, self.path = spark, path
        frame = read_lines(spark.read, path, lineSep="\n")
        lines, skip_count = _read_first_lines(frame, dialect), dialect.skipRows
        sep = dialect.sep or _detect_separator(lines[skip_count:], dialect)
        self.dialect = dialect = replace(dialect, sep=sep)
        records = _split_records(lines[skip_count:], dialect)
        rows_by_line = {index: row for index, row in enumerate(records, skip_count) if any(row)}
        if not rows_by_line:
            raise ValueError(f"{path} is empty: it has no header and no rows.")
        first_index = min(rows_by_line)
        if "\ufffd" in lines[first_index]:
            raise ValueError(f"{path} is not {dialect.encoding} text. {ENCODING_REMEDY}")
        self.header = (
            _parse_header(path, rows_by_line)
            if dialect.header
            else [""] * len(rows_by_line[first_index])
        )
        self._preamble = (
            _split_records(lines[:first_index], dialect) + [self.header] * dialect.header
        )
        self._line_separator = "\r" if lines[first_index][-1] == "\r" else "\n"
        # Directories such as day=2024-01-01 add columns, unless the files have them already.
        self._partition_aliases = {name: f"p{i}" for i, name in enumerate(frame.columns[1:])}
        header_names = {name.lower() for name in self.header}
        self.column_names = [name or f"_c{index}" for index, name in enumerate(self.header)]
        self.column_names += [
            name for name in self._partition_aliases if name.lower() not in header_names
        ]

    def read_rows(self, skip_preamble: bool = True) -> DataFrame:
        """Return the rows: `cells` (strings) and `ragged` (the record, if its width is wrong).

        `file` is the record's file, and `id` increases within each file.
        """
        dialect, cell_names = self.dialect, [f"_{index}" for index in range(len(self.header))]
        preamble = self._preamble if skip_preamble else []
        is_multi_line = dialect.multiLine is not False
        columns = [*cell_names, "_ragged", *self._partition_aliases]
        records = self._spark.read.csv(
            self.path,
            schema=StructType([StructField(name, StringType()) for name in columns]),
            header=(has_only_header := dialect.header and len(preamble) == 1),
            multiLine=is_multi_line,
            # Without this Spark rewrites line breaks in values. The CR of a CRLF is trimmed.
            lineSep=self._line_separator if is_multi_line else None,
            ignoreLeadingWhiteSpace=True,
            ignoreTrailingWhiteSpace=True,
            maxColumns=max(20_480, 2 * len(cell_names)),
            columnNameOfCorruptRecord="_ragged",
            **{k: getattr(dialect, k) for k in ("sep", "quote", "escape", "comment", "encoding")},
        ).toDF(*cell_names, "ragged", *self._partition_aliases.values())
        has_value = F.expr(f"isnotnull(coalesce({', '.join(cell_names)}))")
        has_text = F.translate("ragged", f"{dialect.sep} \t\r\n", "") != ""
        cells_sql = ", ".join(
            [
                *cell_names,
                *(self._partition_aliases[n] for n in self.column_names[len(cell_names) :]),
            ]
        )
        records = records.where(F.coalesce(has_text, has_value))
        location_sqls = ("input_file_name() AS file", "monotonically_increasing_id() AS id")
        records = records.selectExpr(f"array({cells_sql}) AS cells", "ragged", *location_sqls)
        if has_only_header or not preamble:
            return records
        # Spark can skip only one record in each file. To skip more, the records are numbered.
        row_number_sql = "row_number() OVER (PARTITION BY file ORDER BY id) AS n"
        numbered_records = records.selectExpr("*", row_number_sql)
        return numbered_records.where(F.col("n") > sum(map(any, preamble))).drop("n")

    def check_headers(self) -> None:
        """Raise if the files' headers differ, because Spark matches columns by position."""
        records = self.read_rows(skip_preamble=False)
        if self.dialect.header and len(records.inputFiles()) > 1:
            text = F.replace(F.concat_ws("\0", F.slice("cells", 1, len(self.header))), F.lit(" "))
            is_header = text == "\0".join(filter(None, self.header)).replace(" ", "")
            for file, has_header in records.groupBy("file").agg(F.max(is_header)).collect():
                if not has_header:
                    raise ValueError(
                        f"{file} lacks the header of another file ({format_names(self.header)}). "
                        "All must have the same columns in the same order."
                    )

    def handle_ragged_rows(self) -> None:
        """Set multiLine=False if mixed line endings caused the ragged rows. Otherwise raise."""
        ragged_rows, dialect = self.read_rows().dropna(subset="ragged"), self.dialect
        record = ragged_rows.take(1)[0].ragged.strip()
        if "\r" not in record or dialect.multiLine is not None or self.count_unbalanced_quotes():
            raise ValueError(
                f"{self.path} has {ragged_rows.count():,} row(s) without the {len(self.header)} "
                f"field(s) of its header, such as {truncate_text(record)!r}. Correct them, or set "
                "the CSV option skipRows for a title, sep for a separator other than "
                f"{dialect.sep!r}, escape for a backslash before quotes, or multiLine=false for an "
                "unbalanced quote."
            )
        # Spark ends records at both CR and LF only with multiLine=False.
        self.dialect = replace(dialect, multiLine=False)

    def count_unbalanced_quotes(self) -> dict[str, int]:
        """Count the lines with an odd number of quotes, for each file that has any."""
        lines = read_lines(self._spark.read, self.path)
        line = F.replace(F.col("_line"), F.lit(self.dialect.escape + self.dialect.quote))
        quote_count = F.length(line) - F.length(F.replace(line, F.lit(self.dialect.quote)))
        lines_by_file = lines.where(quote_count % 2 == 1).groupBy(F.input_file_name())
        return {row[0]: row[1] for row in lines_by_file.count().collect()}


def _read_first_lines(frame: DataFrame, dialect: Dialect) -> list[str]:
    line_count = dialect.skipRows + _SAMPLE_LINE_COUNT
    # As bytes, because Spark's text reader has no option for the encoding.
    lines = frame.selectExpr(f"left(binary(_line), {_SAMPLE_BYTES})").take(line_count)
    text = b"\n".join(line for (line,) in lines).decode(dialect.encoding, "replace")
    text = text.removeprefix("\ufeff").replace("\0", "\ufffd")  # NUL is UTF-16, read as UTF-8.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    return io.StringIO(text, newline="").readlines()[:line_count]


def _split_records(lines: list[str], dialect: Dialect) -> list[list[str]]:
    data_lines = ("" if line[0] == dialect.comment else line for line in lines)
    sep = str(dialect.sep)
    reader = csv.reader(data_lines, delimiter=sep, quotechar=dialect.quote, skipinitialspace=True)
    return [[cell.strip() for cell in record] for record in reader]


def _detect_separator(lines: list[str], dialect: Dialect) -> str:
    """Return the separator that splits the most records into the same number of fields."""

    def score_separator(sep: str) -> tuple[int, int]:
        width_counts = Counter(map(len, _split_records(lines, replace(dialect, sep=sep))))
        return max(
            ((count, width) for width, count in width_counts.items() if width > 1), default=(0, 1)
        )

    # A space is a candidate only between quoted names, as in the output of R's write.table.
    return max(",;\t| " if '" "' in "".join(lines[:1]) else ",;\t|", key=score_separator)


def _parse_header(path: str, rows_by_line: dict[int, list[str]]) -> list[str]:
    """Return the first record if it is a valid header. One name may be empty (pandas' index)."""
    header, *rows = rows_by_line.values()
    width = mode(map(len, rows_by_line.values()))
    nonempty_indices = {index for row in rows for index, cell in enumerate(row[:width]) if cell}
    complete_indices = [
        n
        for n, r in rows_by_line.items()
        if len(r) == width and sum(not r[i] for i in nonempty_indices) < 2
    ]
    name_counts = Counter(name.lower() for name in header if name)
    if min(rows_by_line) not in complete_indices:
        cause = f"does not name the {width} columns of its rows."
        if len(header) == width - 1:
            cause += " R's write.table leaves the header one field short: use row.names=FALSE."
    elif duplicate_names := sorted({name for name in header if name_counts[name.lower()] > 1}):
        cause = f"repeats {format_names(duplicate_names)}."
        cause += " Rename them, or set header=false if it is a row."
    else:
        return header
    skip_hint = next((f"={line}" for line in complete_indices if line > min(rows_by_line)), "")
    raise ValueError(
        f"The first line of {path} ({truncate_text(format_names(header))}) {cause} "
        f"If it is a title, set the CSV option skipRows{skip_hint}."
    )

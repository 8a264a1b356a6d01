"""Opens the job's input: a table, or files in any format that Spark reads."""

from pathlib import PurePosixPath

from py4j.protocol import Py4JJavaError
from pyspark.sql import SparkSession

from sparkfs._log import logger
from sparkfs.job.config import Input
from sparkfs.job.messages import format_error
from sparkfs.job.readers.base import FittedColumns, InputReader
from sparkfs.job.readers.csv_reader import CsvReader
from sparkfs.job.readers.csv_records import Dialect, RecordReader
from sparkfs.job.readers.json_reader import JsonReader
from sparkfs.job.readers.partitions import PartitionColumns, read_lines

_FORMAT_BY_SUFFIX = {
    **dict.fromkeys([".csv", ".tsv", ".txt"], "csv"),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    ".orc": "orc",
}


def get_path_format(path: str) -> str | None:
    """Return the format for the extension of `path`, such as .snappy.parquet or .csv.gz."""
    suffixes = PurePosixPath(path.lower()).suffixes[-2:]
    return next(
        (_FORMAT_BY_SUFFIX[suffix] for suffix in reversed(suffixes) if suffix in _FORMAT_BY_SUFFIX),
        None,
    )


def open_reader(
    spark: SparkSession, spec: Input, fitted_columns: FittedColumns | None = None
) -> InputReader:
    """Open the input `spec` and read its column names. Only JSON needs a pass over the data.

    `fitted_columns` has the types and reader options that the fit saved. It is None in a fit.
    """
    if spec.path is None:
        return InputReader(spark.read.options(**spec.options).table(str(spec.table)))
    fitted_columns = fitted_columns or FittedColumns()
    format_name = (spec.format or _detect_format(spark, spec.path)).lower()
    if format_name not in _FORMAT_BY_SUFFIX.values():
        return InputReader(spark.read.options(**spec.options).load(spec.path, spec.format))
    if inherited_options := fitted_columns.options.get(format_name, {}):
        logger.info("Inherited reader options (--option overrides them): %s", inherited_options)
    if format_name == "csv":
        dialect = Dialect.from_options(spec.options, inherited_options)
        record_reader = RecordReader(spark, spec.path, dialect)
        return CsvReader(record_reader, dialect, inherited_options.get("textCols", []))
    options = inherited_options | {key.lower(): value for key, value in spec.options.items()}
    string_columns = fitted_columns.get_string_columns()
    partitioning = PartitionColumns.from_path(spark, spec.path, options, string_columns)
    if format_name == "json":
        return JsonReader(spark, spec.path, options, partitioning, fitted_columns)

    # By default Spark takes the schema from one file, and omits the other files' extra columns.
    options = {"mergeschema": True, **options}
    try:
        reader = spark.read.options(**options | partitioning.get_file_options())
        file_frame = reader.load(spec.path, format_name)
    except Py4JJavaError as error:
        if "CANNOT_MERGE_SCHEMAS" not in format_error(error):
            raise
        raise ValueError(
            f"The files of {spec.path} have different types for one column. Rewrite them with "
            f"the same types, or process them separately. {format_error(error)}"
        ) from error
    frame, schema = file_frame, partitioning.extend_schema(file_frame.schema)
    if partitioning.types:
        frame = spark.read.options(**options).load(spec.path, format_name, schema)
    partitioning.check_file_values(file_frame, frame)
    return InputReader(frame, partitioning)


def _detect_format(spark: SparkSession, path: str) -> str:
    files = read_lines(spark.read, path).inputFiles()
    if not files:
        raise ValueError(
            f"{path} has no data. Spark skips empty files, and names that start with _ or a dot."
        )
    if format_name := get_path_format(min(files)) or get_path_format(path):
        return format_name
    raise ValueError(
        f"Cannot infer the format of {min(files)} from its extension. Set --format, or format "
        "under [input]: csv, json, orc or parquet."
    )

"""Reads and writes the line of JSON in the `metadata` directory of a saved stage.

sparkfs writes strict JSON, with tagged objects for pandas frames, arrays, NaN and infinities.
"""

import base64
import json
import math
import re
import zlib
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pyspark.sql import DataFrame, SparkSession

from sparkfs._spark.filesystem import get_file_system

_PART_FILE_PATTERN = re.compile(r"part-\d{5}(-[\w-]+)?(\.txt(\.\w+)?)?")

_MAX_UNCOMPRESSED_VALUES = 2000
"""Arrays and columns with more values than this are compressed."""


def find_file(spark: SparkSession, path: str) -> str | None:
    """Return the metadata file of the stage at ``path``, relative to it, if it is unique."""
    names = get_file_system(spark, path).list_names(f"{path}/metadata")
    files = [f"metadata/{name}" for name in names if _PART_FILE_PATTERN.fullmatch(name)]
    return files[0] if len(files) == 1 else None


def read_lines(spark: SparkSession, directory: str) -> DataFrame:
    """Read all files below ``directory``. A file with an invalid checksum yields no line."""
    reader = spark.read.option("ignoreCorruptFiles", True)
    return reader.text(directory, recursiveFileLookup=True)


def read_metadata(spark: SparkSession, path: str) -> dict[str, Any] | None:
    """Read the metadata of the stage at ``path``. Return None if it is absent or corrupt."""
    file = find_file(spark, path)
    first_rows = read_lines(spark, f"{path}/{file}").head(1) if file else []
    return parse_metadata(first_rows[0][0]) if first_rows else None


def parse_metadata(line: str) -> dict[str, Any] | None:
    try:
        document = json.loads(line, object_hook=_decode_object)
    except ValueError, zlib.error:
        return None
    return document if isinstance(document, dict) and "class" in document else None


def format_metadata(document: dict[str, Any]) -> str:
    return json.dumps(_encode_value(document), allow_nan=False, separators=(",", ":"))


def create_corruption_error(path: str, cause: str = "its metadata is corrupt") -> ValueError:
    return ValueError(
        f"The saved stage at {path} is truncated or incomplete: {cause}. "
        "Copy the whole directory again, or delete it and save the stage again."
    )


def _encode_value(value: Any) -> Any:
    if isinstance(value, pd.DataFrame):
        columns = [
            {"name": name, "dtype": str(column.dtype), "values": _encode_column(column)}
            for name, column in value.items()
        ]
        has_default_index = value.index.equals(pd.RangeIndex(len(value)))
        index_entry = {} if has_default_index else {"index": value.index.to_numpy()}
        return _encode_value({"$frame": columns} | index_entry)
    if isinstance(value, np.ndarray):
        return _encode_array(value)
    if isinstance(value, dict):
        return {key: _encode_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_encode_value(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": repr(value)}
    return value


def _encode_column(column: pd.Series) -> Any:
    """Encode a long numeric column as an array, and dictionary-encode a long string column."""
    if len(column) <= _MAX_UNCOMPRESSED_VALUES or not isinstance(column.dtype, np.dtype):
        return column.tolist()
    if column.dtype.kind in "bif":
        return column.to_numpy()
    if pd.api.types.infer_dtype(column) not in ("string", "empty"):
        return column.tolist()
    codes, strings = pd.factorize(column)
    return {"$strings": strings.tolist(), "codes": codes}


def _encode_array(array: NDArray[Any]) -> Any:
    is_small = array.size <= _MAX_UNCOMPRESSED_VALUES
    if array.dtype.kind == "f":
        data = array.astype("<f8").tobytes()
        return {"$floats": _encode_base64(data)} if is_small else {"$zipped": _compress_bytes(data)}
    if is_small:
        return array.tolist()
    # Delta encoding compresses ascending indices far better.
    deltas = np.diff(array.astype(int), prepend=0).astype("<i8")
    return {"$steps": _compress_bytes(deltas.tobytes())}


def _compress_bytes(data: bytes) -> str:
    return _encode_base64(zlib.compress(data, level=3))


def _encode_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _decode_object(value: dict[str, Any]) -> Any:
    if "$frame" in value:
        columns = {c["name"]: pd.Series(c["values"], dtype=c["dtype"]) for c in value["$frame"]}
        frame = pd.DataFrame(columns)
        if "index" in value:
            frame.index = pd.Index(value["index"], dtype="int64")
        return frame
    if "$strings" in value:
        return np.array([*value["$strings"], None], dtype=object)[value["codes"]]
    if "$floats" in value:
        return np.frombuffer(base64.b64decode(value["$floats"]), dtype="<f8")
    if "$zipped" in value:
        return np.frombuffer(zlib.decompress(base64.b64decode(value["$zipped"])), dtype="<f8")
    if "$steps" in value:
        return np.frombuffer(zlib.decompress(base64.b64decode(value["$steps"])), "<i8").cumsum()
    if "$float" in value:
        return float(value["$float"])
    return value

"""Slices a Vector in the JVM. A sparse Vector stays sparse, and a null stays null."""

import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np
from pyspark.ml.feature import VectorSlicer
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import StructField, StructType

from sparkfs._core.arrays import Ints
from sparkfs._data.slots import Slots

_MAX_SLICER_INDICES = 10_000
"""VectorSlicer gets its indices from Python one call at a time, and scans them all in each row."""

_WORD_BITS = 32


def create_temp_name() -> str:
    return f"sparkfs_{uuid.uuid4().hex[:12]}"


def format_array_literal(values: Sequence[Any], sql_type: str) -> str:
    """Format SQL that Spark folds into a constant. A long ``array(...)`` takes seconds to parse."""
    return f"cast(split('{','.join(map(str, values))}', ',') AS array<{sql_type}>)"


def get_vector_size(vector: Column) -> Column:
    fields = F.unwrap_udt(vector)
    return F.coalesce(fields["size"], F.array_size(fields["values"]))


def add_width_check(vector: Column, column_name: str, width: int) -> Column:
    size = get_vector_size(vector)
    message = F.concat(F.lit(format_width_error(column_name, width)), size.cast("string"))
    return F.when(size != width, F.raise_error(message)).otherwise(vector)


def format_width_error(column_name: str, width: int) -> str:
    return f"Assemble {column_name!r} as in the training data: its size was {width}, but is now "


def add_slice(
    frame: DataFrame, vector: Column, slots: Slots, output_column: str, metadata: dict[str, Any]
) -> DataFrame:
    """Add `slots` of `vector` with `metadata`, as a column whose name must need no quoting.

    It uses VectorSlicer up to `_MAX_SLICER_INDICES` slots, and a rank table in SQL above that.
    """
    input_name, slice_name = create_temp_name(), create_temp_name()
    # VectorSlicer fails on a null, and Spark may run it before the null check below.
    zeros = parse_vector_json(
        F.lit(f'{{"v":{{"type":0,"size":{slots.width},"indices":[],"values":[]}}}}')
    )
    frame = frame.select("*", F.coalesce(vector, zeros).alias(input_name, metadata={}))
    if len(slots) == slots.width:
        frame = frame.withColumn(slice_name, frame[input_name])
    elif len(slots) <= _MAX_SLICER_INDICES:
        slicer = VectorSlicer(
            inputCol=input_name, outputCol=slice_name, indices=slots.indices.tolist()
        )
        frame = slicer.transform(frame)
    else:
        frame = frame.withColumn(slice_name, _slice_by_lookup(F.col(input_name), slots))
    nullable_slice = F.when(vector.isNotNull(), F.col(slice_name))
    frame = frame.select("*", nullable_slice.alias(output_column, metadata=metadata))
    return frame.drop(input_name, slice_name)


def _slice_by_lookup(vector: Column, slots: Slots) -> Column:
    """Slice `vector` in time proportional to its stored values."""
    words = _build_rank_table(slots.indices, slots.width).tolist()
    rank_table = F.expr(format_array_literal(words, "bigint"))

    def get_word(index: Column) -> Column:
        return rank_table[F.shiftright(index, 5)]

    def is_selected(entry: Column) -> Column:
        return F.getbit(get_word(entry["index"]), entry["index"] % _WORD_BITS) == 1

    def get_new_index(entry: Column) -> Column:
        bits = get_word(entry["index"])
        mask = F.call_function("shiftleft", F.lit(1).cast("long"), entry["index"] % _WORD_BITS) - 1
        return F.shiftright(bits, _WORD_BITS) + F.bit_count(bits.bitwiseAND(mask))

    fields = F.unwrap_udt(vector)
    is_sparse = fields["type"] == 0
    indices = F.coalesce(fields["indices"], F.sequence(F.lit(0), F.size(fields["values"]) - 1))
    entries = F.arrays_zip(indices.alias("index"), fields["values"].alias("value"))

    def build_struct(kept_entries: Column) -> Column:
        return F.struct(
            fields["type"].alias("type"),
            F.when(is_sparse, len(slots)).alias("size"),
            F.when(is_sparse, F.transform(kept_entries, get_new_index)).alias("indices"),
            kept_entries["value"].alias("values"),
        )

    # A transform over one element binds the kept entries, so they are filtered only once.
    struct = F.transform(F.array(F.filter(entries, is_selected)), build_struct)[0]
    return parse_vector_json(F.to_json(F.struct(struct.alias("v"))))


def _build_rank_table(indices: Ints, width: int) -> Ints:
    """Build an int64 per 32 slots: a bitmask of `indices`, and their prefix count above it."""
    is_selected = np.zeros((-(-width // _WORD_BITS), _WORD_BITS), dtype=bool)
    is_selected.flat[indices] = True
    bitmasks = np.packbits(is_selected, bitorder="little").view("<u4")
    bit_counts = is_selected.sum(axis=1)
    return (np.cumsum(bit_counts) - bit_counts) << _WORD_BITS | bitmasks


def parse_vector_json(text: Column) -> Column:
    """Parse the Vector in ``{"v": ...}``. SQL has no other way to create a sparse one."""
    return F.from_json(text, StructType([StructField("v", VectorUDT())]))["v"]

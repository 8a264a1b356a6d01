"""Operations on Arrow batches of packed rows: row selection, concatenation and sampling by key.

Arrow would copy element by element. The packed lists all have the same length, so numpy can copy
them as the rows of a matrix, which is several times as fast.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sparkfs._core.arrays import Bools, Ints
from sparkfs._core.collection import coalesce_batches

_COALESCE_BYTES = 16 << 20
_SAMPLING_MODULUS = 1 << 30
_GOLDEN_RATIO_STEP = 663_608_943  # _SAMPLING_MODULUS divided by the golden ratio.


def unpack_numbers(rows: pa.RecordBatch) -> NDArray[np.float64]:
    """Return a (rows, numeric columns) matrix, with NaN for null. It may be read-only."""
    return rows["numbers"].flatten().to_numpy(zero_copy_only=False).reshape(rows.num_rows, -1)


def unpack_strings(rows: pa.RecordBatch) -> tuple[NDArray[np.int32], pa.Array]:
    """Return a (rows, string columns) matrix of indices, -1 for null, and their dictionary."""
    values = rows["strings"].flatten().dictionary_encode()  # A no-op if already encoded.
    indices = values.indices.fill_null(-1) if values.null_count else values.indices
    return indices.to_numpy().reshape(rows.num_rows, -1), values.dictionary


def split_strings(rows: pa.RecordBatch) -> pa.RecordBatch:
    """Replace ``concatenated_strings`` and ``lengths`` (-1 is null) by the list ``strings``."""
    columns = get_columns(rows)
    if "concatenated_strings" not in columns:
        return rows
    concatenation = columns.pop("concatenated_strings")
    lengths = columns.pop("lengths").flatten().to_numpy()
    _, offset_buffer, data_buffer = concatenation.buffers()
    offset_type = np.int64 if pa.types.is_large_binary(concatenation.type) else np.int32
    first_offset = np.frombuffer(offset_buffer, offset_type)[concatenation.offset]
    offsets = np.cumsum(np.append(first_offset, np.maximum(lengths, 0)), dtype=offset_type)
    validity = pa.py_buffer(np.packbits(lengths >= 0, bitorder="little"))
    values = pa.Array.from_buffers(
        concatenation.type, len(lengths), [validity, pa.py_buffer(offsets), data_buffer]
    )
    return pa.RecordBatch.from_pydict(columns | {"strings": _to_list_array(values, rows.num_rows)})


def pack_numbers(matrix: NDArray[np.float64]) -> pa.ListArray:
    return _to_list_array(pa.array(matrix.ravel()), len(matrix))


def pack_strings(indices: NDArray[np.int32], strings: pa.Array) -> pa.ListArray:
    """Invert `unpack_strings`."""
    return _to_list_array(to_dictionary_array(indices.ravel(), strings), len(indices))


def to_dictionary_array(indices: NDArray[np.int32], strings: pa.Array) -> pa.DictionaryArray:
    """Build the array, with -1 as null. Drop unused `strings` if the dictionary is large."""
    values = pa.array(indices, mask=indices < 0 if indices.min(initial=0) < 0 else None)
    if len(strings) > len(values) // 8:
        encoding = values.dictionary_encode()
        values, strings = encoding.indices, strings.take(encoding.dictionary)
    return pa.DictionaryArray.from_arrays(values, strings, safe=False)


def _to_list_array(values: pa.Array, row_count: int) -> pa.ListArray:
    offsets = np.arange(row_count + 1, dtype=np.int32) * (len(values) // row_count)
    return pa.ListArray.from_arrays(offsets, values)


def get_columns(rows: pa.RecordBatch) -> dict[str, pa.Array]:
    return dict(zip(rows.schema.names, rows.columns, strict=True))


def set_columns(rows: pa.RecordBatch, columns: Mapping[str, Any]) -> pa.RecordBatch:
    """Add or replace `columns`."""
    return pa.RecordBatch.from_pydict(get_columns(rows) | dict(columns))


def drop_columns(rows: pa.RecordBatch, names: Collection[str]) -> pa.RecordBatch:
    return rows.select([name for name in rows.schema.names if name not in names])


def take_rows(rows: pa.RecordBatch, row_indices: Ints) -> pa.RecordBatch:
    """Return the rows at `row_indices`, which must not be empty."""

    def take_column(name: str) -> pa.Array:
        if name == "numbers":
            return pack_numbers(unpack_numbers(rows).take(row_indices, axis=0))
        if name == "strings":
            indices, strings = unpack_strings(rows)
            return pack_strings(indices.take(row_indices, axis=0), strings)
        return rows[name].take(row_indices)

    return pa.RecordBatch.from_pydict({name: take_column(name) for name in rows.schema.names})


def filter_rows(rows: pa.RecordBatch, mask: Bools) -> list[pa.RecordBatch]:
    """Return a list of one batch with the rows in `mask`, or an empty list if there are none."""
    if not mask.any():
        return []
    return [rows if mask.all() else take_rows(rows, np.flatnonzero(mask))]


def concatenate_batches(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    if len(batches) == 1:
        return batches[0]
    names = batches[0].schema.names
    return pa.record_batch([pa.concat_arrays([b[name] for b in batches]) for name in names], names)


def sort_by_key(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    """Concatenate and sort `batches`, so that even rounding is independent of partitioning."""
    names = batches[0].schema.names
    other_columns = concatenate_batches([drop_columns(rows, ["numbers"]) for rows in batches])
    keys = other_columns["key"].to_numpy()
    duplicate_indices = other_columns["duplicate_index"].to_numpy()
    order = np.lexsort((duplicate_indices, keys)) if duplicate_indices.any() else np.argsort(keys)
    if "numbers" not in names:
        return take_rows(other_columns, order)
    # The column "numbers" is most of the bytes, so it is copied only once, in sorted order.
    target_indices, offset = np.empty_like(order), 0
    target_indices[order] = np.arange(len(order))
    matrix = np.empty((len(order), unpack_numbers(batches[0]).shape[1]))
    for rows in batches:
        matrix[target_indices[offset : offset + rows.num_rows]] = unpack_numbers(rows)
        offset += rows.num_rows
    return set_columns(take_rows(other_columns, order), {"numbers": pack_numbers(matrix)})


def coalesce_rows(
    batches: Iterable[pa.RecordBatch], min_rows: float = np.inf
) -> Iterator[pa.RecordBatch]:
    """Concatenate consecutive `batches` until they reach `min_rows` or `_COALESCE_BYTES`."""
    return coalesce_batches(
        batches, attrgetter("num_rows", "nbytes"), concatenate_batches, _COALESCE_BYTES, min_rows
    )


def is_sampled(rows: pa.RecordBatch, fraction: float) -> Bools:
    """Return the mask of a sample. A smaller `fraction` gives a subset of a larger one.

    Golden ratio steps distribute the duplicates of a row evenly.
    """
    keys, duplicate_indices = rows["key"].to_numpy(), rows["duplicate_index"].to_numpy()
    residues = (
        keys % _SAMPLING_MODULUS + duplicate_indices * _GOLDEN_RATIO_STEP
    ) % _SAMPLING_MODULUS
    return residues < fraction * _SAMPLING_MODULUS


def to_spark_batch(rows: pa.RecordBatch, names: list[str]) -> pa.RecordBatch:
    """Select the columns `names`, and decode the dictionary-encoded strings."""
    if "strings" in names:
        strings = _to_list_array(rows["strings"].flatten().dictionary_decode(), rows.num_rows)
        rows = set_columns(rows, {"strings": strings})
    return rows.select(names)

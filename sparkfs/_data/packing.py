"""Converts Spark rows to numpy arrays: packs each row in SQL, and unpacks it from Arrow.

All numeric columns form one ``array<double>``. The JVM sends that nearly twice as fast as separate
columns, and an Arrow batch of it can be read as a matrix without a copy. A row's strings are sent
as concatenated bytes and their lengths, and are then split in place into the list ``strings``.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfs._core.arrays import Floats, Ints, hash_keys
from sparkfs._data.batch import MAX_BATCH_BYTES, Batch
from sparkfs._data.record_batches import to_dictionary_array, unpack_numbers, unpack_strings
from sparkfs._data.schema import Candidate
from sparkfs._data.statistics import MAX_LEVELS, ColumnRange, Levels, TableStatistics, ValueCounts
from sparkfs._spark.errors import BadRowError

NAN_SQL = "double('NaN')"
_NULL_TYPE, _SPARSE_TYPE, _DENSE_TYPE = (
    -1,
    0,
    1,
)  # Vector storage types. One batch may contain all three.
_RANGE_BYTES, _VALUE_COUNTS_BYTES = 32, 32 << 10  # Approximate sizes per column.


@dataclass(frozen=True)
class Layout:
    """The columns that a fit reads, and their positions in a packed row and in a `Batch`."""

    columns: Sequence[Candidate]
    """The source columns of the slots, in order. ``featuresCol`` is one of kind ``vector``."""

    categorical_slots: Sequence[int] = ()
    roles: Mapping[str, str] = field(default_factory=dict)
    """Column names by role."""

    has_string_label: bool = False

    @cached_property
    def slot_offsets(self) -> Ints:
        return compute_slot_offsets(self.columns)

    @property
    def width(self) -> int:
        return int(self.slot_offsets[-1])

    @cached_property
    def number_indices(self) -> list[int]:
        return self._find_columns("number", "indexed")

    @cached_property
    def string_indices(self) -> list[int]:
        return self._find_columns("text")

    @cached_property
    def vector_indices(self) -> list[int]:
        return self._find_columns("vector")

    def _find_columns(self, *kinds: str) -> list[int]:
        return [i for i, column in enumerate(self.columns) if column.kind in kinds]

    @cached_property
    def packed_kinds(self) -> dict[str, str]:
        """The packed columns that hold candidates, each with the kind of its values."""
        kinds = {f"vector{i}": "vector" for i in self.vector_indices}
        kinds |= {"numbers": "number"} if self.number_indices else {}
        return kinds | ({"strings": "text"} if self.string_indices else {})

    @property
    def role_columns(self) -> tuple[str, ...]:
        """The packed columns that hold no candidate. "duplicate_count" needs duplicates."""
        return ("key", "duplicate_index", "duplicate_count", *self.roles)

    @property
    def statistics_bytes(self) -> int:
        return _RANGE_BYTES * self.width + _VALUE_COUNTS_BYTES * (len(self.categorical_slots) + 1)

    def drop_candidates(self) -> Layout:
        return Layout([], roles=self.roles, has_string_label=self.has_string_label)

    def build_pack_sql(self, expressions: Sequence[str], is_keyed: bool) -> dict[str, str]:
        """Build the SQL of each packed column from `expressions`, the SQL of each of `columns`."""
        # Spark's hash skips nulls, so (null, 1) and (1, null) would share a key.
        template = f"coalesce(double({{}}), {NAN_SQL})" if is_keyed else "double({})"
        packed_sql = {f"vector{i}": expressions[i] for i in self.vector_indices}
        if self.number_indices:
            numbers_sql = ",".join(template.format(expressions[i]) for i in self.number_indices)
            packed_sql["numbers"] = f"array({numbers_sql})"
        if self.string_indices:
            # The cast drops a column's collation, which might clash with another's.
            string_sqls = [f"string({expressions[i]})" for i in self.string_indices]
            values_sql = ",".join(f"coalesce({sql}, '')" for sql in string_sqls)
            lengths_sql = ",".join(f"coalesce(octet_length({sql}), -1)" for sql in string_sqls)
            packed_sql |= {
                "concatenated_strings": f"binary(concat({values_sql}))",
                "lengths": f"array({lengths_sql})",
            }
        return packed_sql

    def build_unpack_sql(self) -> list[str]:
        """Build the SQL that reads each of `columns` from `RowCache.frame`."""
        expressions = {i: f"vector{i}" for i in self.vector_indices}
        expressions |= {i: f"numbers[{j}]" for j, i in enumerate(self.number_indices)}
        expressions |= {i: f"strings[{j}]" for j, i in enumerate(self.string_indices)}
        return [expressions[i] for i in range(len(self.columns))]

    def split_rows(self, rows: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        """Split `rows` into slices of at most `MAX_BATCH_BYTES` when densified."""
        step = max(1, MAX_BATCH_BYTES // (8 * max(self.width, 1)))
        return (rows.slice(start, step) for start in range(0, rows.num_rows, step))

    def unpack_rows(self, rows: pa.RecordBatch, levels: Mapping[int | str, Levels]) -> Batch:
        """Convert `rows` to a `Batch`, encoding categories by `levels`. Other strings become 0."""
        values = self.unpack_values(rows)
        numeric_roles = [r for r in self.roles if r != "label" or not self.has_string_label]
        roles = {role: rows[role].to_numpy(zero_copy_only=False) for role in numeric_roles}
        if "group" in roles:
            roles["group"] = roles["group"].view(np.uint64)
        if self.has_string_label or any(i in levels for i in self.categorical_slots):
            values = np.require(values, requirements="W")
            for key, column in self.extract_categories(rows, values).items():
                if isinstance(key, int) and key in levels:
                    values[:, key] = encode_levels(column, levels[key])
                elif key == "label" and self.has_string_label:
                    label_levels = levels.get(key, Levels.from_counts(Counter()))
                    roles["label"] = encode_levels(column, label_levels)
        if "key" not in rows.schema.names:
            return Batch(values, np.empty(0, dtype=np.uint64), roles)
        hashes = rows["key"].to_numpy().view(np.uint64)
        duplicate_indices = rows["duplicate_index"].to_numpy()
        if "duplicate_count" in rows.schema.names:
            roles |= {
                "content_hash": hashes,
                "duplicate_index": duplicate_indices,
                "duplicate_count": rows["duplicate_count"].to_numpy(),
            }
        return Batch(values, hash_keys(hashes, duplicate_indices), roles)

    def extract_categories(self, rows: pa.RecordBatch, values: Floats) -> dict[int | str, pa.Array]:
        """Return the categorical slots and the label as Arrow arrays, with null for missing."""
        columns: dict[int | str, pa.Array] = {}
        if self.string_indices:
            indices, strings = unpack_strings(rows)
            for i, column in zip(self.string_indices, np.ascontiguousarray(indices.T), strict=True):
                columns[int(self.slot_offsets[i])] = to_dictionary_array(column, strings)
        for slot_index in self.categorical_slots:
            if slot_index not in columns:
                columns[slot_index] = pa.array(values[:, slot_index] + 0.0, from_pandas=True)
        if "label" in self.roles:
            columns["label"] = rows["label"]
        return columns

    def compute_statistics(self, rows: pa.RecordBatch, batch: Batch) -> TableStatistics:
        """Compute the statistics of `rows`. `batch` is `rows` unpacked without levels."""
        role_ranges = {
            role: ColumnRange.from_matrix(column[:, None])
            for role, column in batch.roles.items()
            if column.dtype == np.float64
        }
        value_counts = {
            key: ValueCounts(count_values(column, max_count=MAX_LEVELS))
            for key, column in self.extract_categories(rows, batch.values).items()
        }
        slot_ranges = ColumnRange.from_matrix(batch.values)
        return TableStatistics(len(batch), slot_ranges, role_ranges, value_counts)

    def unpack_values(self, rows: pa.RecordBatch) -> Floats:
        """Return a (rows, slots) matrix, in which a string is 0, or NaN if it is null."""
        row_count = rows.num_rows
        submatrices: list[tuple[Any, Floats]] = []
        if self.number_indices:
            submatrices.append((self.slot_offsets[self.number_indices], unpack_numbers(rows)))
        if self.string_indices:
            is_null = rows["strings"].flatten().is_null().to_numpy(zero_copy_only=False)
            placeholders = np.where(is_null, np.nan, 0.0).reshape(row_count, -1)
            submatrices.append((self.slot_offsets[self.string_indices], placeholders))
        for i in self.vector_indices:
            slot_slice = slice(self.slot_offsets[i], self.slot_offsets[i + 1])
            submatrices.append((slot_slice, densify_vectors(rows[f"vector{i}"], self.columns[i])))
        if len(submatrices) == 1:
            return submatrices[0][1]
        values = np.empty((row_count, self.width))
        for slot_indices, matrix in submatrices:
            values[:, slot_indices] = matrix
        return values


def compute_slot_offsets(columns: Sequence[Candidate]) -> Ints:
    """Return the first slot index of each column, followed by the total slot count."""
    return np.cumsum([0, *(column.width for column in columns)])


def count_values(column: pa.Array, max_count: int | None = None) -> Counter[Any] | None:
    """Count the rows per non-null value. Return None above `max_count` distinct values."""
    values, counts = pc.value_counts(column.drop_null()).flatten()
    if max_count is not None and len(values) > max_count:
        return None
    # Strings are sent as bytes, because Spark allows text that is not valid UTF-8.
    decoded_values = [
        v.decode(errors="surrogateescape") if isinstance(v, bytes) else v
        for v in values.to_pylist()
    ]
    return Counter(dict(zip(decoded_values, counts.to_pylist(), strict=True)))


def encode_levels(column: pa.Array, levels: Levels) -> Floats:
    if isinstance(column, pa.DictionaryArray):
        codes = np.append(encode_levels(column.dictionary, levels), np.nan)
        return codes[column.indices.fill_null(-1).to_numpy()]
    level_values = [
        v.encode(errors="surrogateescape") if isinstance(v, str) else v for v in levels.values
    ]
    value_set = pa.array(level_values, column.type)
    codes = pc.index_in(column, value_set).fill_null(len(levels)).to_numpy()
    return np.where(column.is_null().to_numpy(zero_copy_only=False), np.nan, codes)


def extract_nonzero_entries(
    vectors: pa.StructArray, column: Candidate
) -> tuple[Ints, Ints, Floats]:
    """Return the row, slot and value of each nonzero entry. A null Vector has none."""
    types, lengths, indices, values = _unpack_vectors(vectors, column)
    row_indices = np.repeat(np.arange(len(types)), lengths)
    slot_indices = np.empty(len(values), dtype=np.int64)
    is_dense_entry = np.repeat(types == _DENSE_TYPE, lengths)
    slot_indices[is_dense_entry] = np.tile(np.arange(column.width), np.sum(types == _DENSE_TYPE))
    slot_indices[~is_dense_entry] = indices
    selection = slice(None) if values.all() else values != 0
    return row_indices[selection], slot_indices[selection], values[selection]


def densify_vectors(
    vectors: pa.StructArray, column: Candidate, slot_indices: Ints | None = None
) -> Floats:
    """Return a matrix of `slot_indices`, by default all. A null Vector is NaN in every slot."""
    types, lengths, indices, values = _unpack_vectors(vectors, column)
    is_dense, is_sparse = types == _DENSE_TYPE, types == _SPARSE_TYPE
    selection = slice(None) if slot_indices is None else slot_indices
    if is_dense.all():
        return values.reshape(len(types), column.width)[:, selection]
    is_dense_entry = np.repeat(is_dense, lengths)
    row_indices = np.repeat(np.flatnonzero(is_sparse), lengths[is_sparse])
    entries = values[~is_dense_entry]
    if slot_indices is not None:
        is_selected = np.isin(indices, slot_indices)
        row_indices = row_indices[is_selected]
        indices = np.searchsorted(slot_indices, indices[is_selected])
        entries = entries[is_selected]
    matrix = np.zeros((len(types), column.width if slot_indices is None else len(slot_indices)))
    matrix[types == _NULL_TYPE] = np.nan
    matrix[is_dense] = values[is_dense_entry].reshape(-1, column.width)[:, selection]
    matrix[row_indices, indices] = entries
    return matrix


def _unpack_vectors(vectors: pa.StructArray, column: Candidate) -> tuple[Ints, Ints, Ints, Floats]:
    """Return each Vector's kind and value count, then all sparse indices and all values."""
    nullable_types, sparse_sizes, indices, values = vectors.flatten()
    types = nullable_types.fill_null(_NULL_TYPE).to_numpy()
    lengths = pc.list_value_length(values).fill_null(0).to_numpy()
    widths = np.where(
        types == _DENSE_TYPE, lengths, sparse_sizes.fill_null(column.width).to_numpy()
    )
    if (widths != column.width).any():
        raise BadRowError(
            f"The Vectors in {column.name!r} differ in size: found "
            f"{widths[widths != column.width][0]} and {column.width}. A Vector, or an array "
            "that is read as one, must have the same size in all rows. Pad or truncate it, or "
            "remove it from the candidates."
        )
    flat_values = values.flatten().to_numpy(zero_copy_only=False)
    return types, lengths, indices.flatten().to_numpy(), flat_values

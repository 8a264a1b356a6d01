"""The design matrix of the linear scorers: the Vectors of ``outputCol``, and an intercept.

The last column, at index `DesignLayout.width`, is the intercept. A string has one column per code.
`create_chunks` converts a table's rows to the `DesignChunk` objects that each pass reads.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any

import numpy as np
lazy from scipy.sparse import vstack

from sparkfs._core.arrays import Bools, Floats, Ints, compute_offsets, resolve_weights
from sparkfs._core.collection import Pairs, PartitionedCollection, coalesce_batches
from sparkfs._core.moments import to_sparse
from sparkfs._data.batch import MAX_BATCH_BYTES, Batch
from sparkfs._models.linear.matrix import DesignMatrix
from sparkfs._models.linear.model_batch import ModelBatch
from sparkfs._validation.folds import Folds
from sparkfs._validation.scorer import Moves, Subset

_MAX_SCHUR_LEVELS = 64
"""Above this level count, eliminating a string's levels costs less than a Schur complement."""


class DesignLayout:
    def __init__(
        self, candidate_ids: Ints, fill_values: Floats, level_masks: Mapping[int, Bools]
    ) -> None:
        """Create a layout from each slot's candidate, and the value that imputes it.

        ``level_masks`` maps each one-hot slot to the mask of its codes that have an indicator.
        """
        spans = np.ones(len(fill_values), dtype=np.int64)
        spans[list(level_masks)] = [len(mask) for mask in level_masks.values()]
        offsets, self.fill_values = compute_offsets(spans), fill_values
        self._candidate_by_column = np.repeat(candidate_ids, spans)
        self._columns_by_candidate = np.argsort(self._candidate_by_column, kind="stable")
        self._column_starts = compute_offsets(np.bincount(self._candidate_by_column))
        """Each candidate's start in `_columns_by_candidate`: its columns need not be adjacent."""
        self._one_hot_slot_ids = np.flatnonzero(spans > 1)
        self._numeric_slot_ids = np.flatnonzero(spans == 1)
        self._one_hot_starts = compute_offsets(spans[self._one_hot_slot_ids])[:-1]
        self.has_several_slots = np.bincount(candidate_ids) > 1
        self.candidate_count, self.width = len(self.has_several_slots), int(offsets[-1])

        # The following arrays have one entry per column, including the intercept.
        self.is_number = np.r_[np.repeat(spans == 1, spans), True]
        self.is_in_vector = np.ones(self.width + 1, dtype=bool)
        """False for a code that has no indicator, and so gets no coefficient."""
        for slot_id, mask in level_masks.items():
            self.is_in_vector[offsets[slot_id] : offsets[slot_id + 1]] = mask
        self.spans = np.r_[np.zeros(self.width, dtype=np.int64), 1]
        """As in `DesignMatrix.spans`."""
        self.spans[offsets[:-1]] = spans

    def get_columns(self, candidate_ids: Collection[int]) -> Ints:
        mask = np.zeros(self.candidate_count, dtype=bool)
        mask[list(candidate_ids)] = True
        return np.flatnonzero(mask[self._candidate_by_column])

    def get_model_columns(self, candidate_ids: Collection[int]) -> Ints:
        return np.append(self.get_columns(candidate_ids), self.width)

    def get_candidates(self, column_ids: Ints) -> Subset:
        return frozenset(self._candidate_by_column[column_ids[column_ids < self.width]].tolist())

    def split_strings(self, column_ids: Ints) -> list[Ints]:
        """Return the one-hot columns of each string in ``column_ids``."""
        start_ids = column_ids[self.spans[column_ids] > 1]
        return [np.arange(start, start + self.spans[start]) for start in start_ids]

    def find_widest_candidates(self, candidate_count: int) -> Subset:
        """Return the ``candidate_count`` candidates with the most columns."""
        return frozenset(np.argsort(-np.diff(self._column_starts))[:candidate_count].tolist())

    def group_by_width(self, candidate_ids: Sequence[int]) -> list[tuple[Ints, Ints]]:
        """Group ``candidate_ids`` by width, and return each group's indices and design columns."""
        column_starts = self._column_starts[list(candidate_ids)]
        widths = np.diff(self._column_starts)[list(candidate_ids)]
        groups = [(np.flatnonzero(widths == width), width) for width in np.unique(widths)]
        return [
            (indices, self._columns_by_candidate[column_starts[indices, None] + np.arange(width)])
            for indices, width in groups
        ]

    def create_model_batches(self, moves: Moves) -> list[tuple[Ints, ModelBatch]]:
        """Return the step's model batches, each with its indices among the step's subsets."""
        base_ids = self.get_model_columns(moves.base)
        if not moves.candidate_ids:
            return [(np.zeros(1, dtype=np.int64), ModelBatch.from_base(base_ids))]
        batches = []
        for indices, column_ids in self.group_by_width(moves.candidate_ids):
            is_wide = self.spans[column_ids].max(axis=1) > _MAX_SCHUR_LEVELS
            if not is_wide.all():
                batches.append(
                    (indices[~is_wide], ModelBatch.from_moves(base_ids, column_ids[~is_wide]))
                )
            for index, level_ids in zip(indices[is_wide, None], column_ids[is_wide], strict=True):
                batches.append((index, ModelBatch.from_base(np.setxor1d(base_ids, level_ids))))
        return batches

    def get_widest_string_mask(self, column_ids: Ints) -> Bools:
        """Return the mask of the widest string in ``column_ids``, if above `_MAX_SCHUR_LEVELS`."""
        start, mask = self.spans[column_ids].argmax(), np.zeros(len(column_ids), dtype=bool)
        level_count = self.spans[column_ids[start]]
        mask[start : start + level_count] = level_count > _MAX_SCHUR_LEVELS
        return mask

    def extract_numbers(self, values: Floats) -> Floats:
        """Return the imputed values as rows x numeric columns."""
        return self._impute_slots(values, self._numeric_slot_ids)

    def extract_codes(self, values: Floats) -> Ints:
        """Return rows x strings: the index of each row's 1 among all one-hot columns."""
        codes = self._impute_slots(values, self._one_hot_slot_ids).astype(np.int64)
        return codes + self._one_hot_starts

    def compute_medians(self, values: Floats) -> Floats:
        """Return the upper median of each numeric column."""
        return np.sort(self.extract_numbers(values), axis=0)[len(values) // 2]

    def build_matrix(self, values: Any, center: Floats) -> DesignMatrix:
        """Build the matrix from dense or sparse ``values``, centering numbers on ``center``."""
        if isinstance(values, np.ndarray):
            numbers = self.extract_numbers(values)
            codes = self._impute_slots(values, self._one_hot_slot_ids)
        else:
            numbers = values[:, self._numeric_slot_ids]
            codes = values[:, self._one_hot_slot_ids].toarray()
        return DesignMatrix.from_arrays(
            numbers, center, codes.T.astype(np.uint16, order="C"), self.spans
        )

    def _impute_slots(self, values: Floats, slot_ids: Ints) -> Floats:
        x = values if len(slot_ids) == values.shape[1] else values.take(slot_ids, axis=1)
        is_missing = np.isnan(x)
        return np.where(is_missing, self.fill_values[slot_ids], x) if is_missing.any() else x


_CHUNK_ROW_COUNT = 16_000
"""A row count that amortizes the overhead of a call, while a column still fits in the CPU cache."""

_ENTRY_BYTES = 24
"""12 bytes for a sparse entry, plus a margin for frequent terms, which are stored densely."""


@dataclass(frozen=True)
class DesignChunk:
    """Rows of one part of the folds, sorted by jackknife group."""

    part_id: int
    group_starts: Ints
    matrix: DesignMatrix
    label: Floats
    offset: Floats | None
    raw_fit_weights: Floats | None
    score_weights: Floats | None

    @property
    def fit_weights(self) -> Floats:
        return resolve_weights(self.raw_fit_weights, len(self.label))

    def iter_jackknife_groups(self) -> Pairs[slice]:
        """Yield the index and row slice of each nonempty jackknife group."""
        for group_id, (start, end) in enumerate(pairwise(self.group_starts.tolist())):
            if start < end:
                yield group_id, slice(start, end)

    def add_offset(self, margins: Floats) -> Floats:
        """Add the offset to ``margins`` in place."""
        return margins if self.offset is None else np.add(margins, self.offset, out=margins)


def estimate_row_bytes(values: Floats) -> float:
    """Estimate the bytes that a row of ``values`` takes in a `DesignChunk`."""
    sparse_values, role_bytes = to_sparse(values), 4 * 8
    return role_bytes + (
        values[0].nbytes
        if sparse_values is None
        else _ENTRY_BYTES * sparse_values.nnz / len(values)
    )


def create_chunks(
    batches: PartitionedCollection[Batch], design: DesignLayout, folds: Folds, center: Floats
) -> PartitionedCollection[DesignChunk]:
    def create_chunk(part_id: int, rows: Batch, values: Any, group_ids: Ints) -> DesignChunk:
        group_starts = np.searchsorted(group_ids, np.arange(folds.jackknife_group_count + 1))
        roles = (rows.roles.get(role) for role in ("offset", "fit_weight", "score_weight"))
        matrix = design.build_matrix(values, center)
        return DesignChunk(part_id, group_starts, matrix, rows.label, *roles)

    def split_batches(pairs: Pairs[Batch]) -> Pairs[DesignChunk]:
        min_rows = _CHUNK_ROW_COUNT * folds.part_count
        for batch, values in _coalesce_values((batch for _, batch in pairs), min_rows):
            part_ids = folds.assign_parts(batch)
            group_ids = folds.assign_jackknife_groups(batch).astype(np.uint8)
            for part_id in range(folds.part_count):
                part_indices = np.flatnonzero(part_ids == part_id)
                part_indices = part_indices[np.argsort(group_ids[part_indices], kind="stable")]
                for start in range(0, len(part_indices), 2 * _CHUNK_ROW_COUNT):
                    indices = part_indices[start : start + 2 * _CHUNK_ROW_COUNT]
                    rows = batch.select_rows(indices), values[indices]
                    yield part_id, create_chunk(part_id, *rows, group_ids[indices].astype(np.int64))

    return batches.transform(split_batches)


def _coalesce_values(batches: Iterable[Batch], min_rows: int) -> Iterator[tuple[Batch, Any]]:
    """Coalesce ``batches``, and pair each with its values, as a sparse matrix where possible."""

    def split_values(batch: Batch) -> tuple[Batch, Any]:
        sparse_values = to_sparse(batch.values)
        values = batch.values if sparse_values is None else sparse_values
        return replace(batch, values=np.empty((len(batch), 0))), values

    def get_size(pair: tuple[Batch, Any]) -> tuple[int, int]:
        x = pair[1]
        size_bytes = x.nbytes if isinstance(x, np.ndarray) else x.data.nbytes + x.indices.nbytes
        return x.shape[0], size_bytes

    def get_dense_row_bytes(pair: tuple[Batch, Any]) -> int:
        return pair[1][0].nbytes if isinstance(pair[1], np.ndarray) else 0

    for row_bytes, pairs in groupby(map(split_values, batches), get_dense_row_bytes):
        # A dense batch is full once another row would exceed the limit.
        max_bytes = MAX_BATCH_BYTES - MAX_BATCH_BYTES % (row_bytes or 1)
        yield from coalesce_batches(pairs, get_size, _concatenate_pairs, max_bytes, min_rows)


def _concatenate_pairs(pairs: list[tuple[Batch, Any]]) -> tuple[Batch, Any]:
    batch, values = Batch.concatenate([b for b, _ in pairs]), [x for _, x in pairs]
    if not isinstance(values[0], np.ndarray):
        return batch, vstack(values, format="csr")
    return batch, values[0] if len(values) == 1 else np.concatenate(values)

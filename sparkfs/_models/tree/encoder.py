"""Encoders that store columns compactly and build a learner's `FeatureMatrix` from them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from sparkfs._core.arrays import Bools, Floats, Ints
from sparkfs._core.collection import Pairs, PartitionedCollection
from sparkfs._core.jit import kernel
from sparkfs._data.batch import Batch
from sparkfs._models.tree.base import ColumnSpec, FeatureMatrix
from sparkfs._models.tree.binning import BinMapper, compute_mllib_edges

type EncodedArray = NDArray[Any]
_COLUMNS_PER_STATE = 64


class FeatureEncoder(Protocol):
    def encode(self, values: Floats) -> Sequence[EncodedArray]:
        """Return one array to store for each column of ``values`` (rows x columns)."""

    def build_matrix(
        self, arrays: Mapping[int, EncodedArray], row_indices: Ints, fold_id: int
    ) -> FeatureMatrix:
        """Return ``row_indices`` of the stored ``arrays``, encoded for the model of ``fold_id``."""


@dataclass(frozen=True)
class FloatEncoder:
    columns: Sequence[ColumnSpec]

    def encode(self, values: Floats) -> Sequence[EncodedArray]:
        fill_values = np.array([column.fill_value for column in self.columns])
        with np.errstate(over="ignore"):
            return list(
                np.where(np.isnan(values), fill_values, values).T.astype(np.float32, order="C")
            )

    def build_matrix(
        self, arrays: Mapping[int, EncodedArray], row_indices: Ints, fold_id: int
    ) -> FeatureMatrix:
        values = np.empty((len(arrays), len(row_indices)), dtype=np.float32)
        for out, array in zip(values, arrays.values(), strict=True):
            array.take(row_indices, out=out, mode="clip")
        return FeatureMatrix(
            values, [self.columns[j] for j in arrays], np.zeros(len(arrays), np.int64)
        )


class FoldBinEncoder:
    """Bins columns with separate edges per fold, as MLlib computes them from the training rows.

    A value is stored once, as its code among the edges of all folds. A lookup table maps it to
    each fold's bin.
    """

    def __init__(self, columns: Sequence[ColumnSpec], edges: Sequence[Sequence[Floats]]) -> None:
        """Build the lookup tables from ``edges``, which is indexed by column and then by fold."""
        self._columns = columns
        merged_edges = [np.unique(np.concatenate(column_edges)) for column_edges in edges]
        self._bin_mapper, self._lookup_tables = BinMapper.from_edges(merged_edges), []
        for column, all_edges, edges_by_fold in zip(columns, merged_edges, edges, strict=True):
            # Code 0 is missing, and every other code covers the values up to its edge.
            upper_bounds = np.r_[np.nan_to_num(column.fill_value), all_edges, np.inf]
            table = np.array(
                [np.searchsorted(fold_edges, upper_bounds) for fold_edges in edges_by_fold]
            )
            if column.slot_id_by_code is not None:
                table = column.slot_id_by_code[table] % (column.slot_count + 1)
            self._lookup_tables.append(table.astype(np.uint16))

    @staticmethod
    def fit(
        columns: Sequence[ColumnSpec],
        max_bins: int,
        sample: PartitionedCollection[Batch],
        get_training_mask: Callable[[Batch], Bools],
        task_bytes: int = 0,
    ) -> FoldBinEncoder:
        """Compute each fold's edges from ``sample``, which has ``task_bytes`` bytes per task.

        ``get_training_mask`` returns a mask of folds x rows.
        """

        def split_columns(batch: Batch) -> Pairs[list[Any]]:
            is_training, weights = get_training_mask(batch), batch.roles.get("fit_weight")
            for start in range(0, len(columns), _COLUMNS_PER_STATE):
                values = batch.values[:, start : start + _COLUMNS_PER_STATE].T.copy()
                yield start // _COLUMNS_PER_STATE, [(start, values, is_training, weights)]

        def compute_edges(chunks: list[Any]) -> list[list[Floats]]:
            column_starts, *arrays = zip(*chunks, strict=True)
            values, is_training, weights = (None if x[0] is None else np.hstack(x) for x in arrays)
            pairs = zip(columns[column_starts[0] :], values, strict=False)  # type: ignore[arg-type]
            fold_row_ids = [np.flatnonzero(mask) for mask in is_training]  # type: ignore[union-attr]
            return [
                _compute_fold_edges(column, x, weights, fold_row_ids, max_bins)
                for column, x in pairs
            ]

        edges_by_key = sample.aggregate(split_columns, task_bytes, compute_edges)
        return FoldBinEncoder(
            columns,
            [column_edges for key in sorted(edges_by_key) for column_edges in edges_by_key[key]],
        )

    def encode(self, values: Floats) -> Sequence[EncodedArray]:
        pairs = zip(self._bin_mapper.encode(values), self._lookup_tables, strict=True)
        return [x.astype(np.min_scalar_type(table.shape[1] - 1), copy=False) for x, table in pairs]

    def build_matrix(
        self, arrays: Mapping[int, EncodedArray], row_indices: Ints, fold_id: int
    ) -> FeatureMatrix:
        tables = [self._lookup_tables[j][fold_id] for j in arrays]
        bin_counts = np.array([table.max() for table in tables], dtype=np.int64) + 1
        values = np.empty(
            (len(arrays), len(row_indices)), np.min_scalar_type(bin_counts.max(initial=1) - 1)
        )
        for out, table, array in zip(values, tables, arrays.values(), strict=True):
            _look_up_bins(table, array, row_indices, out)
        return FeatureMatrix(values, [self._columns[j] for j in arrays], bin_counts)


def compute_level_edges(level_count: int) -> Floats:
    """Return the edges that give each level index its own bin."""
    return np.nextafter(np.arange(1.0, level_count), 0)


def _compute_fold_edges(
    column: ColumnSpec, x: Floats, weights: Floats | None, fold_row_ids: list[Ints], max_bins: int
) -> list[Floats]:
    if column.level_count:
        return [compute_level_edges(column.level_count)] * len(fold_row_ids)
    x = np.where(np.isnan(x), np.nan_to_num(column.fill_value), x)
    return [
        compute_mllib_edges(x[row_ids], None if weights is None else weights[row_ids], max_bins)
        for row_ids in fold_row_ids
    ]


@kernel
def _look_up_bins(
    table: NDArray[np.uint16], codes: EncodedArray, row_indices: Ints, out: EncodedArray
) -> None:
    for i in range(len(row_indices)):
        out[i] = table[codes[np.uint64(row_indices[i])]]

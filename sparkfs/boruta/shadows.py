"""The columns of a round, and the transposition of a bag's rows into the grower's matrix.

A shadow is an active column rotated by a random number of rows. The rows of a `RowSample` are in
random order, so a rotation is a shuffle.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy import uint64
from numpy.random import Generator

from sparkfs._core.arrays import Bools, Ints, Keys, compute_offsets
from sparkfs._core.jit import kernel
from sparkfs._models.tree.binning import Codes
from sparkfs.boruta import constants

_IDENTITY_CODES = np.arange(256, dtype=np.uint8)
_ROWS_PER_TILE, _MAX_SPAN = 512, 4096


@dataclass(frozen=True)
class ShiftedColumns:
    """Active columns and shadows: column j is ``codes[sources[j]]``, rotated by ``shifts[j]``."""

    codes: Codes
    source_indices: Ints
    shifts: Ints
    is_categorical: Bools

    def take(self, order: Ints) -> ShiftedColumns:
        return ShiftedColumns(
            self.codes, self.source_indices[order], self.shifts[order], self.is_categorical[order]
        )

    def append_columns(self, codes: Sequence[Codes], is_categorical: Bools) -> ShiftedColumns:
        """Return a copy with ``codes`` appended as unrotated columns."""
        new_indices = np.arange(sum(map(len, codes)))
        return ShiftedColumns(
            np.vstack([self.codes, *codes]),
            np.r_[self.source_indices, len(self.codes) + new_indices],
            np.r_[self.shifts, 0 * new_indices],
            np.r_[self.is_categorical, is_categorical],
        )

    def append_controls(
        self, active_count: int, group_ids: Ints, index_in_group: Ints, rng: Generator
    ) -> ShiftedColumns:
        """Return a copy with controls: the active columns, rotated within each group."""
        group_sizes = np.bincount(group_ids)
        group_starts = compute_offsets(group_sizes)[group_ids]
        group_order = np.empty_like(group_ids)
        group_order[group_starts + index_in_group] = np.arange(len(group_ids))
        codes, active_codes = [], self.codes[self.source_indices[:active_count]]
        for _ in range(constants.CONTROL_COUNT):
            rotated_indices = (index_in_group + rng.integers(group_sizes)[group_ids]) % group_sizes[
                group_ids
            ]
            codes.append(active_codes.take(group_order[group_starts + rotated_indices], axis=1))
        is_categorical = np.tile(self.is_categorical[:active_count], constants.CONTROL_COUNT)
        return self.append_columns(codes, is_categorical)

    def gather_rows(
        self, row_indices: Ints, code_map: Codes, column_indices: Ints | slice = slice(None)
    ) -> Codes:
        """Return the codes of ``row_indices``, shape (rows, columns), mapped by ``code_map``."""
        indices = np.arange(len(code_map))[column_indices]
        padded_indices = np.resize(indices, -(-len(indices) // 8) * 8)
        code_map = code_map[padded_indices]
        is_remapped = np.any(code_map != _IDENTITY_CODES, axis=1)
        words = np.empty((len(row_indices), len(padded_indices) // 8), dtype=np.uint64)
        source_indices = self.source_indices[padded_indices]
        shifts = self.shifts[padded_indices] % self.codes.shape[1]
        _transpose_codes(
            self.codes, row_indices, source_indices, shifts, code_map, is_remapped, words
        )
        return np.ascontiguousarray(words.view(np.uint8)[:, : len(indices)])

    def build_code_map(self, oob_indices: Ints, label: Codes, rng: Generator) -> Codes:
        """Return the mapping of each column's codes for one bag, in shape (columns, 256).

        Levels are ordered by their mean ``label`` in ``oob_indices``, which the trees are not
        trained on, so a high cardinality does not inflate the importance of a noise column.
        """
        code_map = np.tile(_IDENTITY_CODES, (len(self.source_indices), 1))
        indices = np.flatnonzero(self.is_categorical)
        if len(indices) and len(oob_indices):
            x = self.gather_rows(oob_indices, code_map, indices)
            level_count = int(x.max()) + 1
            cell_ids = (x + level_count * np.arange(len(indices))).ravel()
            y = label - label.mean()
            cell_count = level_count * len(indices)
            label_sums = np.bincount(cell_ids, np.repeat(y, len(indices)), cell_count)
            means = label_sums / np.maximum(np.bincount(cell_ids, minlength=cell_count), 1)
            means += 1e-9 * rng.random(cell_count)  # Break ties randomly.
            code_map[indices, :level_count] = 1 + means.reshape(-1, level_count).argsort().argsort()
        return code_map


@kernel
def _transpose_codes(
    codes: Codes,
    row_indices: Ints,
    source_indices: Ints,
    shifts: Ints,
    code_map: Codes,
    is_remapped: Bools,
    out: Keys,
) -> None:
    """Set byte j of ``out[i]`` to ``codes[source_indices[j], row_indices[i] + shifts[j]]``.

    Eight columns at a time are packed into 64-bit words. If the rows of a tile span at most
    ``_MAX_SPAN``, packing the whole span with SIMD instructions is faster than gathering first.
    """
    row_count = codes.shape[1]
    tile, words = np.empty((8, _MAX_SPAN), np.uint8), np.empty(_MAX_SPAN, np.uint64)
    for tile_start in range(0, len(row_indices), _ROWS_PER_TILE):
        tile_indices = row_indices[tile_start : tile_start + _ROWS_PER_TILE]
        min_index, span = tile_indices.min(), tile_indices.max() - tile_indices.min() + 1
        offsets = tile_indices - min_index if span <= _MAX_SPAN else np.arange(len(tile_indices))
        for j in range(len(source_indices)):
            column, tile_column = codes[source_indices[j]], tile[j & 7]
            if span <= _MAX_SPAN and not is_remapped[j]:
                start = (min_index + shifts[j]) % row_count
                head = column[start : start + span]
                for i in range(len(head)):
                    tile_column[i] = head[i]
                for i in range(len(head), span):
                    tile_column[i] = column[i - len(head)]
            else:
                shift, column_map = shifts[j], code_map[j]
                for i in range(len(tile_indices)):
                    # The subtraction is unsigned, so the minimum is row modulo row_count.
                    row_index = uint64(tile_indices[i] + shift)
                    code = column[min(row_index, row_index - uint64(row_count))]
                    tile_column[uint64(offsets[i])] = column_map[code]
            if j & 7 == 7:
                for i in range(span if span <= _MAX_SPAN else len(tile_indices)):
                    word = uint64(0)
                    for k in range(8):
                        word |= uint64(tile[k, i]) << uint64(8 * k)
                    words[i] = word
                for i in range(len(tile_indices)):
                    out[uint64(tile_start + i), uint64(j >> 3)] = words[uint64(offsets[i])]

"""Maps values to integer bin codes: 0 for missing, and from 1 up in ascending order of value.

Boruta's codes take one byte. Half of a column's edges are quantiles of its rows and half are
quantiles of its distinct values, so the nonzero values of a mostly zero column get separate bins.
The scorers that reproduce MLlib use its edges, and two-byte codes above 254 edges.

To encode a value, a lookup table of equal-width cells gives the first edge that may lie above it.
A binary search then runs over the edges in that cell: two steps for a normal column.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from sparkfs._core.arrays import Bools, Floats, Ints, add_extreme_edges
from sparkfs._core.jit import kernel

VALUE_EDGE_COUNT = 126
"""The number of edges at quantiles of the distinct values, for mostly constant columns.

At 0, ``benchmarks.forest`` selects 12 of 24 relevant columns."""


type Codes = NDArray[np.uint8]

MISSING_CODE = 0
MAX_EDGES = 2**16 - 2
_MAX_BYTE_EDGES = 252
_QUANTILE_BIN_COUNT = 64
_TAIL_FRACTIONS, _MIN_TAIL_ROWS = 2.0 ** -np.arange(7, 12), 5
"""Additional edges in each tail, beyond the outermost quantile, and the fewest rows beyond one."""

_CELL_COUNT = 1024
_TILE_ROW_COUNT = 128  # This many rows stay in the CPU cache while each column is encoded.


@dataclass(frozen=True)
class BinMapper:
    edges: Floats
    """Columns x a multiple of 256, padded with infinity. A bin includes its upper edge."""
    is_categorical: Bools

    @classmethod
    def from_edges(cls, edges: Sequence[Floats], is_categorical: Bools | None = None) -> BinMapper:
        """Create a mapper from each column's ascending ``edges``."""
        max_bin_count = max(map(len, edges), default=0) + 1
        padded_edges = np.full((len(edges), (max_bin_count // 256 + 1) * 256), np.inf)
        for row, column_edges in zip(padded_edges, edges, strict=True):
            row[: len(column_edges)] = column_edges
        return cls(
            padded_edges, np.zeros(len(edges), bool) if is_categorical is None else is_categorical
        )

    @classmethod
    def fit(
        cls, samples: Sequence[Floats], low: Floats, high: Floats, is_categorical: Bools
    ) -> BinMapper:
        """Compute edges from each column's sample, minimum ``low`` and maximum ``high``."""
        edges = [np.empty(0)] * len(is_categorical)
        for j in np.flatnonzero(~is_categorical).tolist():
            # The stable sort takes linear time if the sample is sorted already.
            edges[j] = _compute_quantile_edges(
                np.sort(np.r_[low[j], samples[j], high[j]], kind="stable")
            )
        return cls.from_edges(edges, is_categorical)

    def encode(self, values: Floats) -> Codes:
        """Encode ``values`` (rows x columns of numbers or level indices) as columns x rows."""
        codes = np.empty(values.shape[::-1], dtype=np.min_scalar_type(self.edges.shape[1] - 1))
        # Always C-contiguous and read-only, like Arrow's arrays, so numba compiles one signature.
        values = np.ascontiguousarray(values).view()
        values.flags.writeable = False
        _encode_values(values, self.edges, self.is_categorical, *self._lookup_tables, codes)
        return codes

    @cached_property
    def _lookup_tables(self) -> tuple[Floats, NDArray[np.uint16], Ints]:
        return _index_edges(self.edges)


def _compute_quantile_edges(sorted_values: Floats) -> Floats:
    sorted_values = sorted_values[~np.isnan(sorted_values)]
    distinct_values = np.append(
        sorted_values[:1], sorted_values[1:][sorted_values[1:] != sorted_values[:-1]]
    )
    if len(distinct_values) <= _MAX_BYTE_EDGES:
        return distinct_values[:-1]
    quantile_count = _MAX_BYTE_EDGES - VALUE_EDGE_COUNT
    row_quantiles = sorted_values[
        np.arange(1, quantile_count) * len(sorted_values) // quantile_count
    ]
    value_quantiles = distinct_values[
        np.linspace(0, len(distinct_values) - 2, VALUE_EDGE_COUNT).astype(int)
    ]
    return np.union1d(row_quantiles, value_quantiles)


def compute_tail_edges(sample: Floats, low: float, high: float) -> Floats:
    """Return quantiles of the sorted ``sample``, finer in the tails. They isolate each bound."""
    if not low < high:
        return np.empty(0)
    ranks = (_TAIL_FRACTIONS * len(sample)).astype(np.int64)
    ranks = ranks[ranks >= _MIN_TAIL_ROWS]
    quantiles = compute_mllib_edges(sample, None, _QUANTILE_BIN_COUNT)
    return add_extreme_edges(np.r_[quantiles, sample[ranks], sample[~ranks]], low, high)


def compute_mllib_edges(values: Floats, weights: Floats | None, max_bins: int) -> Floats:
    """Return all midpoints of distinct values, or those nearest the ``max_bins`` quantiles."""
    value_counts: Ints | Floats
    if weights is None:
        distinct_values, value_counts = np.unique(values, return_counts=True)
    else:
        distinct_values, value_indices = np.unique(values, return_inverse=True)
        value_counts = np.bincount(value_indices, weights)
    midpoints = (distinct_values[:-1] + distinct_values[1:]) / 2
    if len(distinct_values) <= max_bins:
        return midpoints
    return midpoints[_select_quantile_midpoints(np.cumsum(value_counts, dtype=float), max_bins)]


@kernel
def _select_quantile_midpoints(cumulative_counts: Floats, bin_count: int) -> Bools:
    """Return the mask of midpoints used as edges. Quantiles within a tie use the next midpoints."""
    is_edge = np.zeros(len(cumulative_counts) - 1, dtype=np.bool_)
    target = stride = cumulative_counts[-1] / bin_count
    for index in range(len(is_edge)):
        if abs(cumulative_counts[index] - target) < abs(cumulative_counts[index + 1] - target):
            is_edge[index] = True
            target += stride
    return is_edge


@kernel
def _find_cell(value: float, first_edge: float, scale: float) -> int:
    """Return the cell index, which is nondecreasing in ``value`` despite rounding."""
    position = (value - first_edge) * scale
    return int(min(position, _CELL_COUNT - 1.0)) if position > 0 else 0


@kernel
def _index_edges(edges: Floats) -> tuple[Floats, NDArray[np.uint16], Ints]:
    """Return each column's cell scale, first edge index per cell and binary search step count."""
    scales, step_counts = np.zeros(len(edges)), np.zeros(len(edges), dtype=np.int64)
    edge_offsets = np.zeros((len(edges), _CELL_COUNT), dtype=np.uint16)
    for j in range(len(edges)):
        edge_count = 0
        while edges[j, edge_count] < np.inf:
            edge_count += 1
        if edge_count > 1:
            scales[j] = _CELL_COUNT / (edges[j, edge_count - 1] - edges[j, 0])
        edge_index = 0
        for cell_id in range(_CELL_COUNT):
            edge_offsets[j, cell_id] = start = edge_index
            while (
                edge_index < edge_count
                and _find_cell(edges[j, edge_index], edges[j, 0], scales[j]) == cell_id
            ):
                edge_index += 1
            while edge_index - start >= 1 << step_counts[j]:
                step_counts[j] += 1
    return scales, edge_offsets, step_counts


@kernel
def _encode_values(
    values: Floats,
    edges: Floats,
    is_categorical: Bools,
    scales: Floats,
    edge_offsets: NDArray[np.uint16],
    step_counts: Ints,
    codes: Codes,
) -> None:
    """Fill ``codes``. Each search step loops over a tile, so that comparisons are independent."""
    x, bin_indices = np.empty(_TILE_ROW_COUNT), np.empty(_TILE_ROW_COUNT, dtype=np.uint64)
    last_index, uint_one = np.uint64(edges.shape[1] - 1), np.uint64(1)
    for start in range(0, len(values), _TILE_ROW_COUNT):
        tile = values[start : start + _TILE_ROW_COUNT]
        for j in range(values.shape[1]):
            column_edges = edges[j]
            scale = scales[j]
            out = codes[j, start : start + _TILE_ROW_COUNT]
            for i in range(len(tile)):
                x[i] = tile[i, j]
            if is_categorical[j]:
                for i in range(len(tile)):
                    # Levels are in descending order of frequency. Rare ones share the upper codes.
                    level_id = 0 if np.isnan(x[i]) else int(x[i])
                    bin_indices[i] = level_id if level_id < 254 else 127 + level_id % 127
            else:
                for i in range(len(tile)):
                    bin_indices[i] = edge_offsets[
                        j, np.uint64(_find_cell(x[i], column_edges[0], scale))
                    ]
                for bit in range(step_counts[j] - 1, -1, -1):
                    step = np.uint64(1 << bit)
                    for i in range(len(tile)):
                        is_above = (
                            column_edges[min(bin_indices[i] + step - uint_one, last_index)] < x[i]
                        )
                        bin_indices[i] += step * np.uint64(is_above)
            for i in range(len(tile)):
                out[i] = MISSING_CODE if np.isnan(x[i]) else bin_indices[i] + uint_one

"""Grows one tree on binned columns, as MLlib's trees, forests and boosting all do.

Codes are columns x rows. The tree grows depth first, so it stores one histogram per depth. A node's
rows are a range of one array of row indices, which each split partitions and keeps ascending.
"""

from typing import NamedTuple

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from sparkfs._core.arrays import Bools, Floats, Ints
from sparkfs._core.jit import kernel
from sparkfs._models.tree.binning import Codes
from sparkfs._models.tree.splitter import (
    FeatureLayout,
    RowStatistics,
    SplitConstraints,
    find_best_split,
)

type RowIndices = NDArray[np.uint32]

_MAX_SLOTS_PER_SAMPLED_SLOT = 3
"""Histogram subtraction scans all columns of the smaller child, about a third of the rows. That is
faster than scanning the sampled columns of both children if at least 1/3 of slots are sampled."""

_RNG_PARAMS = 48271, 2**31 - 1
"""The multiplier and modulus of Park and Miller's random number generator."""


class Tree(NamedTuple):
    """Arrays with an entry for each node. The root is 0, and children follow their parent."""

    left_ids: Ints
    """The left child's index, or 0 for a leaf. The right child's index is one more."""

    column_ids: Ints
    """The split column's index in the `FeatureLayout`."""

    gains: Floats
    right_bitsets: NDArray[np.uint8]
    """Nodes x bytes: a bitset of the codes that go to the right child."""

    sums: Ints
    """Nodes x statistics, in fixed point."""

    def drop_sums(self) -> Tree:
        """Return the tree without `sums`, which no prediction reads."""
        return self._replace(sums=np.empty((0, 0), dtype=np.int64))


def grow_tree(
    codes: Codes,
    layout: FeatureLayout,
    statistics: RowStatistics,
    constraints: SplitConstraints,
    row_indices: RowIndices,
    seed: int,
) -> Tree:
    """Grow a tree on ``row_indices``, which must be ascending and are reordered in place."""
    max_nodes = min(2 << constraints.max_depth, 2 * len(row_indices) + 1)
    tree = Tree(
        np.zeros(max_nodes, dtype=np.int64),
        np.zeros(max_nodes, dtype=np.int64),
        np.zeros(max_nodes),
        np.zeros((max_nodes, -(-layout.max_width // 8)), dtype=np.uint8),
        np.zeros((max_nodes, len(statistics.term_indices)), dtype=np.int64),
    )
    node_count = _grow_nodes(codes, layout, statistics, constraints, row_indices, seed, tree)
    if 2 * node_count > max_nodes:
        return tree
    return Tree._make(array[:node_count].copy() for array in tree)


@kernel
def _grow_nodes(
    codes: Codes,
    layout: FeatureLayout,
    statistics: RowStatistics,
    constraints: SplitConstraints,
    row_indices: RowIndices,
    seed: int,
    tree: Tree,
) -> int:
    slot_count, all_ids = layout.slot_starts[-1], np.arange(len(layout.column_indices))
    is_subtracting = slot_count <= _MAX_SLOTS_PER_SAMPLED_SLOT * constraints.slots_per_node
    shape = (constraints.max_depth + 1, len(statistics.term_indices), layout.bin_starts[-1])
    histograms, buffer = np.empty(shape, dtype=np.int64), np.empty_like(row_indices)
    is_right = np.zeros(8 * tree.right_bitsets.shape[1], dtype=np.uint8)
    is_sampled = np.ones(slot_count, dtype=np.bool_)
    sampled_ids = all_ids.copy()
    column_ids = all_ids
    rng_state, left_sums = seed % (_RNG_PARAMS[1] - 1) + 1, np.empty(shape[1], dtype=np.int64)

    # A pending node's index in `stack` is also its index in `histograms`.
    stack, node_count = [(0, 0, len(row_indices), 0)], 1
    while stack:
        node_id, start, end, depth = stack.pop()
        histogram = histograms[len(stack)]
        row_ids = row_indices[start:end]
        node_sums = tree.sums[node_id]
        if constraints.slots_per_node < slot_count:
            rng_state, column_count = _sample_slots(
                layout.slot_starts,
                constraints.slots_per_node,
                rng_state,
                is_sampled,
                sampled_ids,
            )
            column_ids = sampled_ids[:column_count]
        if node_id == 0 or not is_subtracting:
            scanned_ids = all_ids if is_subtracting else column_ids
            _build_histogram(codes, layout, scanned_ids, statistics, row_ids, histogram)
        if node_id == 0:
            for s in range(len(node_sums)):
                for bin_index in range(
                    layout.bin_starts[column_ids[0]], layout.bin_starts[column_ids[0] + 1]
                ):
                    node_sums[s] += histogram[s, bin_index]
        column_id, gain = find_best_split(
            histogram,
            layout,
            column_ids,
            is_sampled,
            statistics,
            constraints,
            node_sums,
            left_sums,
            is_right,
        )
        if gain == 0 or constraints.max_depth == 0:
            continue

        left_id, node_count = node_count, node_count + 2
        tree.left_ids[node_id], tree.column_ids[node_id], tree.gains[node_id] = (
            left_id,
            column_id,
            gain,
        )
        for s in range(len(node_sums)):
            tree.sums[left_id, s], tree.sums[left_id + 1, s] = (
                left_sums[s],
                node_sums[s] - left_sums[s],
            )
        for code in range(layout.bin_starts[column_id + 1] - layout.bin_starts[column_id]):
            tree.right_bitsets[node_id, code >> 3] |= is_right[code] << (code & 7)
        if depth + 1 == constraints.max_depth:
            continue

        middle = start + partition_rows(
            codes[layout.column_indices[column_id]], is_right, row_ids, buffer
        )
        larger_child = (left_id, start, middle, depth + 1)
        smaller_child = (left_id + 1, middle, end, depth + 1)
        if middle - start < end - middle:
            larger_child, smaller_child = smaller_child, larger_child
        if is_subtracting:
            sibling_histogram = histograms[len(stack) + 1]
            child_row_ids = row_indices[smaller_child[1] : smaller_child[2]]
            _build_histogram(codes, layout, all_ids, statistics, child_row_ids, sibling_histogram)
            for s in range(len(node_sums)):
                for bin_index in range(histogram.shape[1]):
                    histogram[s, bin_index] -= sibling_histogram[s, bin_index]
        stack.append(larger_child)
        stack.append(smaller_child)
    return node_count


@kernel
def _sample_slots(
    slot_starts: Ints, remaining_count: int, rng_state: int, is_sampled: Bools, column_ids: Ints
) -> tuple[int, int]:
    """Sample slots by Knuth's selection sampling. Return the RNG state and the column count."""
    column_count = 0
    for column_id in range(len(column_ids)):
        previous_count = remaining_count
        for slot_id in range(slot_starts[column_id], slot_starts[column_id + 1]):
            rng_state = rng_state * _RNG_PARAMS[0] % _RNG_PARAMS[1]
            is_sampled[slot_id] = (
                rng_state * (len(is_sampled) - slot_id) < remaining_count * _RNG_PARAMS[1]
            )
            remaining_count -= int(is_sampled[slot_id])
        if remaining_count < previous_count:
            column_ids[column_count], column_count = column_id, column_count + 1
    return rng_state, column_count


@kernel
def _build_histogram(
    codes: Codes,
    layout: FeatureLayout,
    scanned_ids: Ints,
    statistics: RowStatistics,
    row_ids: RowIndices,
    histogram: Ints,
) -> None:
    """Fill ``histogram`` for ``scanned_ids``, up to four per pass to load ``terms`` once."""
    column_indices, bin_starts = layout.column_indices, layout.bin_starts
    for s in range(len(histogram)):
        sums, terms = histogram[s], statistics.terms[statistics.term_indices[s]]
        term_row_ids = row_ids[
            _search_sorted(row_ids, statistics.row_starts[s]) : _search_sorted(
                row_ids, statistics.row_ends[s]
            )
        ]
        for column_id in scanned_ids:
            for bin_index in range(bin_starts[column_id], bin_starts[column_id + 1]):
                sums[uint64(bin_index)] = 0
        offset = 0
        while offset < len(scanned_ids):
            a, remaining_count = scanned_ids[offset], len(scanned_ids) - offset
            x_a, sums_a = codes[column_indices[a]], sums[bin_starts[a] :]
            if remaining_count == 1:
                for row_id in term_row_ids:
                    sums_a[x_a[row_id]] += terms[row_id]
                break
            b = scanned_ids[offset + 1]
            x_b, sums_b = codes[column_indices[b]], sums[bin_starts[b] :]
            if remaining_count == 2 or remaining_count == 5:
                for row_id in term_row_ids:
                    term = terms[row_id]
                    sums_a[x_a[row_id]] += term
                    sums_b[x_b[row_id]] += term
                offset += 2
                continue
            c = scanned_ids[offset + 2]
            x_c, sums_c = codes[column_indices[c]], sums[bin_starts[c] :]
            if remaining_count == 3:
                for row_id in term_row_ids:
                    term = terms[row_id]
                    sums_a[x_a[row_id]] += term
                    sums_b[x_b[row_id]] += term
                    sums_c[x_c[row_id]] += term
                break
            d = scanned_ids[offset + 3]
            x_d, sums_d = codes[column_indices[d]], sums[bin_starts[d] :]
            for row_id in term_row_ids:
                term = terms[row_id]
                sums_a[x_a[row_id]] += term
                sums_b[x_b[row_id]] += term
                sums_c[x_c[row_id]] += term
                sums_d[x_d[row_id]] += term
            offset += 4


@kernel
def _search_sorted(row_indices: RowIndices, row_index: int) -> int:
    """Return ``np.searchsorted(rows, row)``, which numba is slow to compile."""
    low, high = 0, len(row_indices)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if row_indices[middle] < row_index else (low, middle)
    return low


@kernel
def partition_rows(
    codes: Codes, is_right: NDArray[np.uint8], row_indices: RowIndices, buffer: RowIndices
) -> int:
    """Move the left child's rows to the front and return their count. Two writes avoid a branch."""
    right_count = uint64(0)
    for i in range(len(row_indices)):
        row_index = row_indices[i]
        row_indices[uint64(i) - right_count] = buffer[right_count] = row_index
        right_count += uint64(is_right[codes[row_index]])
    right_indices = row_indices[len(row_indices) - int(right_count) :]
    for i in range(len(right_indices)):
        right_indices[i] = buffer[i]
    return len(row_indices) - len(right_indices)

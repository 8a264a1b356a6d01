"""Randomized trees on byte codes, for a binary label.

As in extremely randomized trees (Geurts, Ernst and Wehenkel 2006), thresholds are random: a node
draws one of its rows, and tests every column at that row's value. That costs a few SIMD
instructions per row. Each pass over the rows adds one level to `_TREES_PER_PASS` trees.

Every tested split adds to its column's log likelihood ratio, not only the chosen one, so a strong
column masks neither a weak column nor its own duplicates.

A code is above a split if ``(code - start) % 256 > threshold``. With ``start`` 0, missing values
are below it. With 1, they wrap around and are above it. Any other ``start`` separates a central
interval from both tails.

A tree is a heap of shape (nodes, 5), with the fields column, start, threshold, negatives and
positives. Node 1 is the root, node i has the children 2i and 2i + 1, and `LEAF_MARKER` is a leaf.
Unsigned indices avoid numba's check for negative ones, which would cost more than the computation.
"""

from typing import NamedTuple

import numpy as np
from numpy import int64, uint8, uint64
from numpy.random import Generator
from numpy.typing import NDArray

from sparkfs._core.arrays import Bools, Floats, Ints, Keys
from sparkfs._core.jit import kernel
from sparkfs._models.tree.binning import MISSING_CODE, Codes
from sparkfs.boruta import constants
from sparkfs.boruta.split_statistics import (
    accumulate_chi2,
    accumulate_log_likelihood_ratio,
    compute_split_moments,
)

type TreeArray = NDArray[np.int32]

COLUMN_FIELD, START_FIELD, THRESHOLD_FIELD, NEGATIVE_COUNT_FIELD, POSITIVE_COUNT_FIELD = range(5)
LEAF_MARKER = -1
_TREES_PER_PASS = 4
_CPU_CACHE_BYTES = 300_000
"""The size of the slice of ``x`` that all trees of a pass read while it is in the CPU cache."""


class ExplorationConfig(NamedTuple):
    """How a node chooses its column when it does not take the best split."""

    column_count: int
    """The node samples from the first ``column_count`` columns."""
    trial_count: int
    """The maximum number of columns that it samples."""


def grow_trees(
    x: Codes,
    y: Codes,
    label_thresholds: Codes,
    depth: int,
    exploration: ExplorationConfig,
    rng: Generator,
    prior: float = 1.0,
) -> tuple[TreeArray, Floats]:
    """Grow one tree of ``depth`` levels on ``y > threshold`` for each of ``label_thresholds``.

    ``x`` has shape (rows, columns), with the rows in random order, and ``y`` has shape (rows,).
    Returns the trees, of shape (trees, nodes, 5), and each column's log(1 + ``prior`` * mean
    likelihood ratio) over all trees.
    """
    trees = np.full((len(label_thresholds), 2 << depth, 5), LEAF_MARKER, dtype=np.int32)
    threshold_limits = _compute_threshold_limits(x)
    log_ratios = np.zeros(x.shape[1])
    test_weight = prior / (len(trees) * depth)
    rng_state = rng.integers(2**63, size=1, dtype=np.uint64)
    # All nodes of a level use one kind of split, so that their contingency tables can be pooled.
    split_rates = (
        constants.MISSING_SPLIT_RATE,
        constants.MISSING_HIGH_RATE,
        constants.TWO_SIDED_RATE,
    )
    split_kinds = rng.random((depth, len(trees), len(split_rates))) < split_rates
    for tree_index in range(0, len(trees), _TREES_PER_PASS):
        tree_slice = slice(tree_index, tree_index + _TREES_PER_PASS)
        pass_trees = trees[tree_slice]
        labels = (y > label_thresholds[tree_slice, None]).view(np.uint8)
        node_ids = np.ones(labels.shape, dtype=np.uint16)
        for level, level_kinds in enumerate(split_kinds[:, tree_slice]):
            # Each node of the level has one slot, ordered by tree.
            splits = np.empty((len(pass_trees) << level, 2, x.shape[1]), dtype=np.uint8)
            row_counts = np.zeros(2 * len(splits), dtype=np.int64)
            above_counts = np.zeros((len(row_counts), x.shape[1]), dtype=np.int32)
            histogram = splits, row_counts, above_counts
            _count_rows(
                x,
                labels,
                threshold_limits,
                level_kinds,
                pass_trees,
                node_ids,
                rng_state,
                *histogram,
            )
            _split_nodes(
                pass_trees, *exploration, rng_state, *histogram, len(x), test_weight, log_ratios
            )
    return trees, log_ratios


@kernel
def _compute_threshold_limits(x: Codes) -> Codes:
    """Return the minimum and maximum threshold that splits each column, in shape (2, columns)."""
    low, high = np.full(x.shape[1], 255, np.uint8), np.ones(x.shape[1], np.uint8)
    for i in range(len(x)):
        for j in range(len(low)):
            low[j], high[j] = min(low[j], x[i, j]), max(high[j], x[i, j])
    threshold_limits = np.empty((2, len(low)), np.uint8)
    for j in range(len(low)):
        threshold_limits[0, j], threshold_limits[1, j] = low[j], high[j] - 1
    return threshold_limits


@kernel
def _count_rows(
    x: Codes,
    labels: Codes,
    threshold_limits: Codes,
    split_kinds: Bools,
    trees: TreeArray,
    node_ids: Ints,
    rng_state: Keys,
    splits: Codes,
    row_counts: Ints,
    above_counts: Ints,
) -> None:
    """Route each row down one level, draw each node's ``splits``, and count the rows.

    Slot s has the cells 2s and 2s + 1, for negative and positive rows. ``row_counts`` receives each
    cell's row count, and ``above_counts`` its count above each column's split.
    """
    (row_count, width), node_count = x.shape, len(splits) // len(trees)
    # A SIMD register holds four times as many byte counters. They are flushed before overflow.
    byte_counts = np.zeros(above_counts.shape, np.uint8)
    slice_size = min(row_count, max(_CPU_CACHE_BYTES // width, 256))
    row_indices = np.empty((2 * node_count, slice_size), np.uint32)
    cell_sizes = np.empty(2 * node_count, np.int64)
    for start_index in range(0, row_count, slice_size):
        end_index = min(start_index + slice_size, row_count)
        # Store the result, or the compiler would eliminate the call.
        row_indices[0, 0] = _prefetch_codes(x[start_index:end_index].reshape(-1))
        for t in range(len(trees)):
            _route_rows(
                x, start_index, end_index, labels[t], trees[t], node_ids[t], row_indices, cell_sizes
            )
            for k in range(2 * node_count):
                cell, cell_size = uint64(2 * t * node_count + k), cell_sizes[k]
                slot = cell >> uint64(1)
                if cell_size and not row_counts[slot + slot] + row_counts[slot + slot + uint64(1)]:
                    # A node draws its thresholds from one of the first rows that reach it.
                    i = draw_integer(
                        rng_state, cell_size + (cell_sizes[k + 1] if k % 2 == 0 else 0)
                    )
                    row_index = (
                        row_indices[k, i] if i < cell_size else row_indices[k + 1, i - cell_size]
                    )
                    _choose_thresholds(
                        x[row_index], threshold_limits, split_kinds[t], rng_state, splits[slot]
                    )
                # Unrolling by four rows avoids most loads and stores of the counts.
                index = 0
                while index < cell_size:
                    unroll_count, i0 = 4 if cell_size - index >= 4 else 1, row_indices[k, index]
                    if unroll_count == 4:
                        i1 = row_indices[k, index + 1]
                        i2 = row_indices[k, index + 2]
                        i3 = row_indices[k, index + 3]
                        for j in range(width):
                            start, threshold = splits[slot, 0, j], splits[slot, 1, j]
                            byte_counts[cell, j] += (
                                uint8(uint8(x[i0, j] - start) > threshold)
                                + uint8(uint8(x[i1, j] - start) > threshold)
                                + uint8(uint8(x[i2, j] - start) > threshold)
                                + uint8(uint8(x[i3, j] - start) > threshold)
                            )
                    else:
                        for j in range(width):
                            start, threshold = splits[slot, 0, j], splits[slot, 1, j]
                            byte_counts[cell, j] += uint8(x[i0, j] - start) > threshold
                    index += unroll_count
                    row_counts[cell] += unroll_count
                    if row_counts[cell] & 127 < unroll_count:
                        _flush_counts(byte_counts[cell], above_counts[cell])
    for k in range(len(row_counts)):
        _flush_counts(byte_counts[k], above_counts[k])


@kernel
def _prefetch_codes(codes: Codes) -> int:
    """Read one byte of each cache line, because sequential access is faster than random access."""
    checksum = int64(0)
    for index in range(0, len(codes), 64):
        checksum += int64(codes[uint64(index)])
    return int(checksum)


@kernel
def _route_rows(
    x: Codes,
    start_index: int,
    end_index: int,
    labels: Codes,
    tree: Ints,
    node_ids: Ints,
    row_indices: Ints,
    cell_sizes: Ints,
) -> None:
    """Route ``start_index:end_index`` down a level, and list them by cell in ``row_indices``."""
    cell_sizes[:] = 0
    for i in range(uint64(start_index), uint64(end_index)):
        node = uint64(node_ids[i])
        if len(cell_sizes) > 2:
            if tree[node, COLUMN_FIELD] == LEAF_MARKER:
                continue
            code = int64(x[i, uint64(tree[node, COLUMN_FIELD])])
            node += node + uint64(
                (code - tree[node, START_FIELD]) & 255 > tree[node, THRESHOLD_FIELD]
            )
            node_ids[i] = node
        cell = node + node + uint64(labels[i]) - uint64(len(cell_sizes))
        row_indices[cell, uint64(cell_sizes[cell])] = i
        cell_sizes[cell] += 1


@kernel
def _split_nodes(
    trees: TreeArray,
    explored_count: int,
    trial_count: int,
    rng_state: Keys,
    splits: Codes,
    row_counts: Ints,
    above_counts: Ints,
    row_count: int,
    test_weight: float,
    log_ratios: Floats,
) -> None:
    """Add the tests of one level to ``log_ratios``, and choose a split for each node."""
    width, node_count = len(log_ratios), len(splits) // len(trees)
    scores, moments = np.empty(width, np.float32), np.empty((3, width), np.float32)
    for t in range(len(trees)):
        tree, pooled_moments = trees[t], np.zeros((3, width), np.float32)
        node_chi2, pooled_chi2 = np.zeros(width), np.zeros(width)
        for node in range(node_count, 2 * node_count):
            slot = t * node_count + node - node_count
            negative_count, positive_count = row_counts[2 * slot], row_counts[2 * slot + 1]
            if not negative_count or not positive_count:
                continue
            neg_above_counts, pos_above_counts = above_counts[2 * slot], above_counts[2 * slot + 1]
            compute_split_moments(
                neg_above_counts, pos_above_counts, negative_count, positive_count, moments
            )
            for k in range(3):
                for j in range(width):
                    pooled_moments[k, j] += moments[k, j]
            row_fraction = (negative_count + positive_count) / row_count
            accumulate_chi2(moments, row_fraction, scores, node_chi2)

            if _draw_bernoulli(rng_state, constants.EXPLORATION_RATE):
                column_index = _sample_relevant_column(
                    log_ratios[:explored_count], trial_count, rng_state
                )
            else:
                column_index = _find_argmax(scores, draw_integer(rng_state, width))
            tree[node, COLUMN_FIELD] = column_index
            tree[node, START_FIELD] = splits[slot, 0, column_index]
            tree[node, THRESHOLD_FIELD] = splits[slot, 1, column_index]
            for label in range(2):
                label_count = row_counts[2 * slot + label]
                right_count = above_counts[2 * slot + label, column_index]
                field_index = NEGATIVE_COUNT_FIELD + label
                tree[node, field_index] = label_count
                tree[2 * node, field_index] = label_count - right_count
                tree[2 * node + 1, field_index] = right_count
        accumulate_chi2(pooled_moments, 1.0, scores, pooled_chi2)
        accumulate_log_likelihood_ratio(pooled_chi2, test_weight, log_ratios)
        accumulate_log_likelihood_ratio(node_chi2, test_weight, log_ratios)


@kernel
def draw_integer(rng_state: Keys, bound: int) -> int:
    """Draw an integer below ``bound`` from the upper 32 bits of Knuth's 64-bit LCG."""
    rng_state[0] = rng_state[0] * uint64(6364136223846793005) + uint64(1442695040888963407)
    return int(int64(rng_state[0] >> uint64(32)) * bound >> 32)


@kernel
def _draw_bernoulli(rng_state: Keys, probability: float) -> bool:
    return draw_integer(rng_state, int64(1024)) < 1024 * probability


@kernel
def _choose_thresholds(
    row: Codes, threshold_limits: Codes, split_kind: Bools, rng_state: Keys, splits: Codes
) -> None:
    """Set each column's split just above or below its value in ``row``, or at the missing code."""
    is_missing_split = split_kind[0]
    missing_offset = 1 if split_kind[1] else 0
    is_two_sided = split_kind[2]
    is_below = _draw_bernoulli(rng_state, constants.LOW_SPLIT_RATE)
    for j in range(len(row)):
        low, high = int(int64(threshold_limits[0, j])), int(int64(threshold_limits[1, j]))
        start, end = missing_offset, min(max(int(int64(row[j])) - is_below, low), high)
        if is_two_sided:
            mirrored_end = max(low, 1) + high - end
            start, end = min(end, mirrored_end) + 1, max(end, mirrored_end)
        if is_missing_split & (low == MISSING_CODE):
            start = end = MISSING_CODE
        splits[0, j], splits[1, j] = start, max(end - start, 0)


@kernel
def _flush_counts(byte_counts: Codes, above_counts: Ints) -> None:
    for j in range(len(byte_counts)):
        above_counts[j] += byte_counts[j]
        byte_counts[j] = 0


@kernel
def _find_argmax(values: Floats, start: int) -> int:
    """Return the index of the maximum. Ties go to the first in cyclic order from ``start``."""
    best_index, max_value = start, values[start]
    for index in range(start, start + len(values)):
        j = index if index < len(values) else index - len(values)
        if values[uint64(j)] > max_value:
            best_index, max_value = j, values[uint64(j)]
    return best_index


@kernel
def _sample_relevant_column(log_ratios: Floats, trial_count: int, rng_state: Keys) -> int:
    """Return the first of ``trial_count`` random columns above ``MIN_LOG_RATIO``, or the best.

    All columns above that limit are equally likely, so the strongest do not exclude the others.
    """
    best_index = draw_integer(rng_state, len(log_ratios))
    for _ in range(trial_count - 1):
        if log_ratios[best_index] > constants.MIN_LOG_RATIO:
            break
        column_index = draw_integer(rng_state, len(log_ratios))
        if log_ratios[column_index] > log_ratios[best_index]:
            best_index = column_index
    return best_index

"""Permutation importance: the increase in out-of-bag error when a column is shuffled."""

import numpy as np
from numpy import int64, uint64

from sparkfs._core.arrays import Floats, Ints
from sparkfs._core.jit import kernel
from sparkfs._models.tree.binning import Codes
from sparkfs.boruta import constants
from sparkfs.boruta.grower import (
    COLUMN_FIELD,
    NEGATIVE_COUNT_FIELD,
    POSITIVE_COUNT_FIELD,
    START_FIELD,
    THRESHOLD_FIELD,
    TreeArray,
)

_ROWS_PER_TILE = 256


def compute_losses(x: Codes, y: Codes, thresholds: Codes, trees: TreeArray) -> Floats:
    """Return each column's increase in squared error, summed over the rows and ``trees``.

    The rows of ``x`` are in random order, so a row takes its permuted values from a later row.
    """
    losses, positive_fractions = np.zeros(x.shape[1]), _compute_positive_fractions(trees)
    _add_losses(x, (y > thresholds[:, None]).view(np.uint8), trees, positive_fractions, losses)
    return losses


def _compute_positive_fractions(trees: TreeArray) -> Floats:
    """Return the fraction of positive rows in each node, shrunk toward that of its parent."""
    positive_counts = np.maximum(trees[..., POSITIVE_COUNT_FIELD], 0)
    row_counts = positive_counts + np.maximum(trees[..., NEGATIVE_COUNT_FIELD], 0)
    prior_count = constants.LEAF_PRIOR_COUNT
    fractions = positive_counts / np.maximum(row_counts, 1)
    for level in range(1, trees.shape[1].bit_length() - 1):
        node_ids = np.arange(1 << level, 2 << level)
        smoothed_counts = positive_counts[:, node_ids] + prior_count * fractions[:, node_ids // 2]
        fractions[:, node_ids] = smoothed_counts / (row_counts[:, node_ids] + prior_count)
    return fractions


@kernel
def _add_losses(
    x: Codes, labels: Codes, trees: TreeArray, positive_fractions: Floats, losses: Floats
) -> None:
    """Add to ``losses``, routing a tile of rows through each tree without branching.

    Where a permuted value would route a row to the other child, a permuted path starts: a copy of
    the row that reads this one column from the source row. Nodes below a leaf have the leaf's value
    in ``positive_fractions``.
    """
    row_count, depth = uint64(len(x)), int(np.log2(trees.shape[1])) - 1
    node_ids = np.empty(_ROWS_PER_TILE, np.uint64)
    # Whether each (row, column) has a permuted path, and each path's row, column and node.
    has_permuted_path = np.zeros((_ROWS_PER_TILE, x.shape[1]), np.uint8)
    permuted_paths = np.empty((_ROWS_PER_TILE * depth + 1, 3), np.uint64)

    def get_child(tree: Ints, node: uint64, code: int) -> uint64:
        return (
            node
            + node
            + uint64((int64(code) - tree[node, START_FIELD]) & 255 > tree[node, THRESHOLD_FIELD])
        )

    def wrap_index(index: uint64) -> uint64:
        return min(index, index - row_count)

    for start in range(0, len(x), _ROWS_PER_TILE):
        rows = x[start : start + _ROWS_PER_TILE]
        for t in range(len(trees)):
            tree, source_start, path_count = trees[t], uint64(start + (1 + t) % len(x)), 0
            node_ids[:] = 1
            for _ in range(depth):
                for k in range(path_count):
                    i = permuted_paths[k, 0]
                    permuted_index = permuted_paths[k, 1]
                    node = permuted_paths[k, 2]
                    column_index = uint64(max(tree[node, COLUMN_FIELD], 0))
                    is_permuted = column_index == permuted_index
                    read_index = wrap_index(source_start + i) if is_permuted else uint64(start) + i
                    permuted_paths[k, 2] = get_child(tree, node, x[read_index, column_index])
                for i in range(len(rows)):
                    node, source_index = node_ids[i], wrap_index(source_start + uint64(i))
                    column_index = uint64(max(tree[node, COLUMN_FIELD], 0))
                    node_ids[i] = get_child(tree, node, rows[i, column_index])
                    permuted_child = get_child(tree, node, x[source_index, column_index])
                    path_index = uint64(path_count)
                    permuted_paths[path_index, 0], permuted_paths[path_index, 1] = i, column_index
                    permuted_paths[path_index, 2] = permuted_child
                    is_new_path = (permuted_child != node_ids[i]) & (
                        has_permuted_path[i, column_index] == 0
                    )
                    has_permuted_path[i, column_index] |= is_new_path
                    path_count += is_new_path
            for k in range(path_count):
                i = permuted_paths[k, 0]
                permuted_index = permuted_paths[k, 1]
                node = permuted_paths[k, 2]
                has_permuted_path[i, permuted_index] = 0
                label = labels[t, uint64(start) + i]
                base_error = (positive_fractions[t, node_ids[i]] - label) ** 2
                losses[permuted_index] += (positive_fractions[t, node] - label) ** 2 - base_error

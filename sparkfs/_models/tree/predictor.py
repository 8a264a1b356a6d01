"""Finds the leaf of each row in a grown tree."""

from typing import Any

import numpy as np
from numpy import uint8
from numpy.typing import NDArray

from sparkfs._core.arrays import Ints
from sparkfs._core.jit import kernel
from sparkfs._models.tree.binning import Codes
from sparkfs._models.tree.grower import RowIndices, Tree, partition_rows

type LeafIndices = NDArray[np.unsignedinteger[Any]]

_TILE_ROW_COUNT = 1 << 14
"""The node indices and one column of codes for this many rows fit in the L1 cache."""


def find_leaves(tree: Tree, codes: Codes, column_indices: Ints) -> LeafIndices:
    """Return the leaf index of each row. ``column_indices`` is as in `FeatureLayout`."""
    if len(tree.left_ids) <= 256:
        node_indices = np.zeros(codes.shape[1], dtype=np.uint8)
        if _route_by_scan(tree, codes, column_indices, node_indices):
            return node_indices
    leaf_indices = np.zeros(codes.shape[1], dtype=np.uint32)
    row_indices = np.arange(len(leaf_indices), dtype=np.uint32)
    _route_by_partition(tree, codes, column_indices, row_indices, leaf_indices)
    return leaf_indices


@kernel
def _route_by_scan(
    tree: Tree, codes: Codes, column_indices: Ints, node_indices: NDArray[np.uint8]
) -> bool:
    """Scan all rows once per node. This vectorizes: five times as fast as `_route_by_partition`.

    Return False unless each split's right child has one contiguous range of codes.
    """
    code_ranges = np.zeros((len(tree.left_ids), 2), dtype=codes.dtype)
    for node_id in range(len(tree.left_ids)):
        code_count = 0
        for code in range(8 * tree.right_bitsets.shape[1] if tree.left_ids[node_id] else 0):
            if tree.right_bitsets[node_id, code >> 3] >> (code & 7) & 1:
                if code_count and code > code_ranges[node_id, 1] + 1:
                    return False
                code_ranges[node_id, 0], code_ranges[node_id, 1] = code - code_count, code
                code_count += 1

    for start in range(0, len(node_indices), _TILE_ROW_COUNT):
        node_ids = node_indices[start : start + _TILE_ROW_COUNT]
        for node_id in range(len(tree.left_ids)):
            if tree.left_ids[node_id]:
                x = codes[column_indices[tree.column_ids[node_id]], start : start + _TILE_ROW_COUNT]
                parent_id, left_id = uint8(node_id), uint8(tree.left_ids[node_id])
                low, high = code_ranges[node_id, 0], code_ranges[node_id, 1]
                for i in range(len(node_ids)):
                    child_id = uint8(left_id + uint8((x[i] >= low) & (x[i] <= high)))
                    node_ids[i] = child_id if node_ids[i] == parent_id else node_ids[i]
    return True


@kernel
def _route_by_partition(
    tree: Tree,
    codes: Codes,
    column_indices: Ints,
    row_indices: RowIndices,
    leaf_indices: RowIndices,
) -> None:
    """Fill ``leaf_indices`` by partitioning ``row_indices`` at each node, as `grow_tree` does."""
    is_right = np.empty(8 * tree.right_bitsets.shape[1], dtype=np.uint8)
    stack, buffer = [(0, 0, len(row_indices))], np.empty_like(row_indices)
    while stack:
        node_id, start, end = stack.pop()
        left_id, row_ids = tree.left_ids[node_id], row_indices[start:end]
        if left_id == 0 or start == end:
            for row_id in row_ids:
                leaf_indices[row_id] = node_id
            continue
        for code in range(len(is_right)):
            is_right[code] = tree.right_bitsets[node_id, code >> 3] >> (code & 7) & 1
        middle = start + partition_rows(
            codes[column_indices[tree.column_ids[node_id]]], is_right, row_ids, buffer
        )
        stack.append((left_id, start, middle))
        stack.append((left_id + 1, middle, end))

"""Array types, and the array operations that several subpackages share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Floats = NDArray[np.float64]
type Ints = NDArray[np.int64]
type Bools = NDArray[np.bool_]
type Keys = NDArray[np.uint64]
"""Pseudorandom bits that depend only on a row's content and the seed.

Folds, samples and jackknife groups depend only on the key, not on partitioning or row order.
"""

TIE_TOLERANCE = 1e-10
"""The relative tolerance within which values are equal, so rounding never breaks a tie."""


def is_greater(a: Floats | float, b: Floats | float) -> Bools:
    """Return whether ``a`` exceeds ``b`` by more than `TIE_TOLERANCE`. NaN gives False."""
    return np.greater(a, b) & ~np.isclose(a, b, rtol=TIE_TOLERANCE, atol=0.0)


def argsort_descending(scores: Floats) -> Ints:
    """Return the indices by descending score. Ties keep input order, and NaN is last."""
    sort_keys = np.where(np.isnan(scores), -np.inf, scores)
    order = np.argsort(-sort_keys, kind="stable")
    dense_ranks = np.zeros(len(order), dtype=np.int64)
    dense_ranks[1:] = np.cumsum(is_greater(sort_keys[order[:-1]], sort_keys[order[1:]]))
    return order[np.lexsort((order, dense_ranks))]


def compute_offsets(lengths: Sequence[int] | Ints | Bools) -> Ints:
    """Return the start of each consecutive segment, followed by the total length."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def reduce_by_id(ufunc: np.ufunc, values: ArrayLike, ids: Ints) -> NDArray[Any]:
    """Reduce the ``values`` that have equal, non-negative ``ids``. The result is in id order."""
    order = np.argsort(ids, kind="stable")
    return ufunc.reduceat(
        np.asarray(values)[order], np.flatnonzero(np.diff(ids[order], prepend=-1))
    )


def compute_midpoints(sizes: Floats | Ints) -> Floats:
    """Return each consecutive segment's center on the last axis: for counts, the mid-ranks."""
    return np.cumsum(sizes, axis=-1) - sizes / 2


def compute_stratum_quota(row_counts: Ints, sample_size: float) -> float:
    """Return the row limit per stratum at which they total ``sample_size`` (max-min fairness)."""
    sorted_counts = np.sort(row_counts)
    remaining_sizes = sample_size - compute_offsets(sorted_counts)[:-1]
    return float(np.max(remaining_sizes / np.arange(len(row_counts), 0, -1)))


def add_extreme_edges(edges: Floats, low: float, high: float) -> Floats:
    """Return sorted, distinct bin edges that give ``low`` and ``high`` their own bins."""
    return np.union1d(edges, [low, np.nextafter(high, -np.inf)])


def find_sorted_indices(sorted_values: NDArray[Any], values: ArrayLike) -> Ints:
    """Return each value's index in ``sorted_values``. An absent value gets a neighbor's index."""
    return np.minimum(np.searchsorted(sorted_values, values), len(sorted_values) - 1)


def resolve_weights(weights: Floats | None, row_count: int) -> Floats:
    return np.ones(row_count) if weights is None else weights


def mix_bits(bits: Keys) -> Keys:
    """Apply the SplitMix64 finalizer, a bijection. It also compiles as a kernel on one integer."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def hash_keys(keys: Keys, salt: Ints | int) -> Keys:
    """Return independent keys for each ``salt``: SplitMix64 (Steele, Lea and Flood 2014)."""
    salts = np.atleast_1d(salt).astype(np.uint64) + np.uint64(1)
    return mix_bits(keys + salts * np.uint64(0x9E3779B97F4A7C15))


def hash_to_buckets(keys: Keys, salt: int, bucket_count: Ints | int) -> Ints:
    """Return a uniform pseudorandom integer below ``bucket_count`` for each key."""
    return (hash_keys(keys, salt) % np.asarray(bucket_count, dtype=np.uint64)).astype(np.int64)


def rank_within_groups(group_keys: Keys, order: Ints) -> tuple[Ints, Ints]:
    """Return each row's group index, and its rank in the group when rows are sorted by ``order``.

    Both are zero-based. With a random ``order``, rank 0 selects one random row of each group.
    """
    sorted_indices = order[np.argsort(group_keys[order], kind="stable")]
    is_first = np.r_[True, np.diff(group_keys[sorted_indices]) != 0]
    group_indices, ranks = np.empty((2, len(group_keys)), dtype=np.int64)
    group_indices[sorted_indices] = group_ids = np.cumsum(is_first) - 1
    ranks[sorted_indices] = np.arange(len(group_keys)) - np.flatnonzero(is_first)[group_ids]
    return group_indices, ranks

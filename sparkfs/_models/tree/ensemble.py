"""The base of MLlib's tree ensembles, and its random forest. A decision tree has tree_count=1."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from sparkfs._core.arrays import Floats, Ints, Keys, hash_keys, resolve_weights
from sparkfs._core.jit import kernel
from sparkfs._models.tree import splitter
from sparkfs._models.tree.base import ColumnSpec, FeatureMatrix, Targets
from sparkfs._models.tree.grower import RowIndices, Tree, grow_tree
from sparkfs._models.tree.predictor import LeafIndices, find_leaves
from sparkfs._models.tree.splitter import (
    FeatureLayout,
    RowStatistics,
    SampleCounts,
    SplitConstraints,
)

_IMPURITY_CODES = {
    "variance": splitter.VARIANCE,
    "gini": splitter.GINI,
    "entropy": splitter.ENTROPY,
}
_DRAW_BITS = 16

_MAX_DENSE_OUTPUTS = 1 << 16
"""Above this many nodes x classes, a tree stores `SparseOutputs`, whose lookups are slower."""

_NODE_BYTES, _SPARSE_OUTPUT_BYTES, _ROW_BYTES = 40, 16, 100
"""The sizes of a node without its bitset, a `SparseOutputs` entry, and a row's work arrays."""


class SparseOutputs(NamedTuple):
    """Nodes x classes in CSR format. Only leaves have entries, at most one for a training row."""

    node_starts: Ints
    class_ids: Ints
    values: Floats


class EnsembleMember(NamedTuple):
    tree: Tree
    outputs: Floats | SparseOutputs
    """Outputs x nodes: each leaf's term of the raw prediction."""

    weights: Floats
    """The total weight of each node's training rows."""


@dataclass(frozen=True)
class Ensemble:
    members: list[EnsembleMember]
    column_indices: Ints
    offset: float | Floats
    is_normalized: bool
    """Whether each tree's importances are normalized to sum to 1 before they are added."""

    output_count: int = 1

    def predict(self, values: NDArray[Any], base_margin: Floats | None = None) -> Floats:
        raw_predictions = np.full((self.output_count, values.shape[1]), self.offset)
        for tree, outputs, _ in self.members:
            add_outputs = (
                _add_sparse_leaf_outputs if isinstance(outputs, SparseOutputs) else add_leaf_outputs
            )
            add_outputs(outputs, find_leaves(tree, values, self.column_indices), raw_predictions)
        return raw_predictions

    def select_trees(self, column_indices: Collection[int]) -> Ensemble | None:
        pairs = zip(self.members, self._split_column_ids, strict=True)
        members = [
            member
            for member, split_column_ids in pairs
            if not split_column_ids.isdisjoint(column_indices)
        ]
        return replace(self, members=members) if members else None

    def compute_importances(self) -> Floats:
        """Compute MLlib's ``featureImportances``, summed over the slots of a one-hot column."""
        importances = np.zeros(len(self.column_indices))
        for tree, _, weights in self.members:
            is_internal = tree.left_ids > 0
            gains = np.bincount(
                tree.column_ids[is_internal], (tree.gains * weights)[is_internal], len(importances)
            )
            importances += gains / (gains.sum() or 1.0) if self.is_normalized else gains
        return importances / (importances.sum() or 1.0)

    @cached_property
    def _split_column_ids(self) -> list[set[int]]:
        trees = (member.tree for member in self.members)
        return [
            set(self.column_indices[tree.column_ids[tree.left_ids > 0]].tolist()) for tree in trees
        ]


@dataclass(frozen=True)
class BaseTreeLearner:
    """The Params that MLlib's trees share, with its defaults.

    Attributes:
        class_count: 0 for a regressor.
        tree_count: ``numTrees``, or ``maxIter`` for boosting.
        min_rows, min_weight_fraction, min_gain: ``minInstancesPerNode``,
            ``minWeightFractionPerNode`` and ``minInfoGain``.
        feature_subset: ``featureSubsetStrategy``, with "auto" already resolved.
        max_depth, max_bins, subsampling_rate, seed: The Params of the same names.
    """

    class_count: int = 0
    tree_count: int = 20
    max_depth: int = 5
    max_bins: int = 32
    min_rows: int = 1
    min_weight_fraction: float = 0.0
    min_gain: float = 0.0
    subsampling_rate: float = 1.0
    feature_subset: str = "all"
    seed: int = 0

    def estimate_bytes(self, row_count: int, columns: Sequence[ColumnSpec]) -> int:
        sampled_count = math.ceil(row_count * self._sampled_fraction)
        node_count = 2 * min(1 << self.max_depth, sampled_count // self.min_rows + 1)
        bin_counts = [column.level_count or min(self.max_bins, row_count) for column in columns]
        statistic_count = max(self.class_count, 2)
        dense_bytes = 8 * statistic_count * node_count
        max_output_bytes = max(8 * _MAX_DENSE_OUTPUTS, _SPARSE_OUTPUT_BYTES * sampled_count)
        tree_bytes = node_count * (_NODE_BYTES + max(bin_counts, default=0) // 8)
        tree_bytes += min(dense_bytes, max_output_bytes) if self.class_count else 0
        histogram_bytes = 8 * statistic_count * sum(bin_counts) * (self.max_depth + 1)
        # The growing tree has dense sums, which `grow_tree` may copy.
        return (
            self.tree_count * tree_bytes
            + 2 * dense_bytes
            + histogram_bytes
            + _ROW_BYTES * row_count
        )

    @property
    def _sampled_fraction(self) -> float:
        """The expected fraction of the rows that are in a tree's sample."""
        return self.subsampling_rate

    def _build_features(
        self, matrix: FeatureMatrix, indices: Ints
    ) -> tuple[NDArray[Any], FeatureLayout]:
        if not len(indices):  # With one constant column, each tree is a single leaf.
            zeros = np.zeros((1, matrix.values.shape[1]), dtype=np.uint8)
            matrix, indices = FeatureMatrix(zeros, [ColumnSpec()], np.array([1])), np.array([0])
        specs = [matrix.columns[j] for j in indices]
        split_kinds = np.array(
            [self._get_split_kind(column, matrix.values.shape[1]) for column in specs]
        )
        slot_counts = np.array([column.slot_count for column in specs])
        return matrix.values, FeatureLayout.from_columns(
            indices, split_kinds, matrix.bin_counts[indices], slot_counts
        )

    def _get_split_kind(self, column: ColumnSpec, row_count: int) -> int:
        if column.slot_id_by_code is not None:
            return splitter.ONE_HOT
        if column.level_count < 2:
            return splitter.NUMERIC
        has_few_levels = column.level_count <= int(
            math.log(min(self.max_bins, row_count) // 2 + 1) / math.log(2) + 1
        )
        return splitter.UNORDERED if self.class_count > 2 and has_few_levels else splitter.ORDERED

    def _build_constraints(
        self, impurity: str, layout: FeatureLayout, targets: Targets
    ) -> SplitConstraints:
        total_weight = len(targets.label) if targets.weights is None else targets.weights.sum()
        return SplitConstraints(
            _IMPURITY_CODES[impurity],
            self.max_depth,
            self.min_rows,
            float(self.min_weight_fraction * total_weight),
            float(self.min_gain),
            compute_slots_per_node(self.feature_subset, int(layout.slot_starts[-1])),
        )

    def _generate_samples(
        self, keys: Keys, is_bootstrapped: bool
    ) -> Iterator[tuple[SampleCounts, RowIndices, int]]:
        """Yield each tree's sample count per row, sampled row indices and seed."""
        sample_counts = np.ones(len(keys), np.uint8)
        all_indices = np.arange(len(keys), dtype=np.uint32)
        for tree_hash in hash_keys(
            np.array([self.seed % 2**64], np.uint64), np.arange(self.tree_count)
        ):
            indices = all_indices.copy()
            if is_bootstrapped or self.subsampling_rate < 1:
                quantiles = _compute_count_quantiles(self.subsampling_rate, is_bootstrapped)
                indices = indices[
                    : _sample_rows(keys, tree_hash | uint64(1), quantiles, sample_counts, indices)
                ]
            yield sample_counts, indices, int(tree_hash) >> 1


@dataclass(frozen=True)
class RandomForest(BaseTreeLearner):
    """MLlib's random forest: independent trees on row samples, whose outputs are summed.

    Attributes:
        impurity: "variance" for a regressor; "gini" or "entropy" for a classifier.
        bootstrap: Whether a row's sample count is Poisson rather than Bernoulli distributed.
        prune: Whether to merge sibling leaves that predict the same class.
        normalize_leaves: Whether a leaf outputs class fractions. A single decision tree outputs
            class weights.
    """

    impurity: str = "variance"
    is_bootstrapped: bool = True
    is_pruned: bool = True
    has_normalized_leaves: bool = True

    def fit(self, matrix: FeatureMatrix, column_indices: Ints, targets: Targets) -> Ensemble:
        codes, layout = self._build_features(matrix, column_indices)
        constraints = self._build_constraints(self.impurity, layout, targets)
        label = targets.label
        weights = resolve_weights(targets.weights, len(label))
        if self.class_count:
            center, class_starts = 0.0, np.searchsorted(label, np.arange(self.class_count + 1))
        else:
            center = estimate_median(label)
            weighted_label = (label - center) * weights
        members = []
        for sample_counts, row_indices, seed in self._generate_samples(
            targets.keys, self.is_bootstrapped
        ):
            if self.class_count:
                statistics = RowStatistics.from_classes(class_starts, weights, sample_counts)
            else:
                statistics = RowStatistics.from_labels(
                    weighted_label, targets.weights, sample_counts
                )
            tree = grow_tree(codes, layout, statistics, constraints, row_indices, seed)
            members.append(self._create_member(tree, statistics))
            del tree  # Frees its sums before the next tree grows.
        output_count = self.class_count or 1
        return Ensemble(
            members, column_indices, center, is_normalized=True, output_count=output_count
        )

    def compute_probabilities(self, raw_predictions: Floats) -> Floats:
        return raw_predictions / raw_predictions.sum(axis=0)

    @property
    def _sampled_fraction(self) -> float:
        return (
            -math.expm1(-self.subsampling_rate) if self.is_bootstrapped else self.subsampling_rate
        )

    def _create_member(self, tree: Tree, statistics: RowStatistics) -> EnsembleMember:
        """Overwrite ``tree.sums``, which is too large to copy for a deep tree of many classes."""
        if not self.class_count:
            means, weights = statistics.compute_means(tree.sums)
            return EnsembleMember(tree.drop_sums(), means[None] / self.tree_count, weights)
        # All classes have the same fixed-point scale, which cancels in their fractions.
        sums = np.right_shift(tree.sums, statistics.count_bits, out=tree.sums)
        if self.is_pruned:
            _prune_tree(tree.left_ids, sums.argmax(axis=1))
        node_sums = sums.sum(axis=1)
        divisors = np.maximum(
            node_sums if self.has_normalized_leaves else np.full_like(node_sums, node_sums[0]), 1
        )
        outputs = _compute_outputs(tree.left_ids, sums, divisors)
        return EnsembleMember(tree.drop_sums(), outputs, node_sums * statistics.units[0])


def _compute_outputs(left_ids: Ints, sums: Ints, divisors: Ints) -> Floats | SparseOutputs:
    """Return each leaf's ``sums`` / ``divisors``. The ``sums`` of other nodes may be zeroed."""
    if sums.size <= _MAX_DENSE_OUTPUTS:
        return np.divide(sums.T, divisors, order="C")
    # Pruning leaves unreachable nodes in the tree.
    is_reachable = np.zeros(len(left_ids), dtype=bool)
    is_reachable[np.r_[0, left_ids[left_ids > 0], left_ids[left_ids > 0] + 1]] = True
    sums[(left_ids > 0) | ~is_reachable] = 0
    node_ids, class_ids = np.divmod(np.flatnonzero(sums), sums.shape[1])
    node_starts = np.searchsorted(node_ids, np.arange(len(left_ids) + 1))
    return SparseOutputs(node_starts, class_ids, sums[node_ids, class_ids] / divisors[node_ids])


def compute_slots_per_node(strategy: str, slot_count: int) -> int:
    """Return the slots sampled per node for a ``featureSubsetStrategy`` other than "auto"."""
    count_by_strategy = {
        "all": slot_count,
        "sqrt": math.sqrt(slot_count),
        "onethird": slot_count / 3,
        "log2": math.log(max(slot_count, 2)) / math.log(2),
    }
    if strategy in count_by_strategy:
        return min(math.ceil(count_by_strategy[strategy]), slot_count)
    if strategy.isdecimal():
        return min(int(strategy), slot_count)
    return math.ceil(float(strategy) * slot_count)


def estimate_median(label: Floats) -> float:
    """Return a label near the median. Centering on it preserves the fixed-point sums' precision."""
    sample = np.sort(label[:: len(label) // 100 + 1])
    return float(sample[len(sample) // 2])


@cache
def _compute_count_quantiles(rate: float, is_bootstrapped: bool) -> SampleCounts:
    """Return uniform quantiles of a row's count: Poisson if ``is_bootstrapped``, or Bernoulli."""
    pmf = [rate**k / math.factorial(k) / math.exp(rate) for k in range(12)]
    cdf = np.cumsum(pmf) if is_bootstrapped else np.array([1 - rate])
    return np.searchsorted(cdf, (np.arange(2**_DRAW_BITS) + 0.5) / 2**_DRAW_BITS).astype(np.uint8)


@kernel
def _sample_rows(
    keys: Keys,
    multiplier: int,
    quantiles: SampleCounts,
    sample_counts: SampleCounts,
    row_indices: RowIndices,
) -> int:
    """Fill ``sample_counts`` and ``row_indices`` by multiply-shift hashing. Return the size."""
    sampled_count = uint64(0)
    for i in range(len(keys)):
        sample_counts[i] = sample_count = quantiles[keys[i] * multiplier >> uint64(64 - _DRAW_BITS)]
        row_indices[sampled_count] = i
        sampled_count += uint64(sample_count > 0)
    return int(sampled_count)


@kernel
def _prune_tree(left_ids: Ints, predictions: Ints) -> None:
    """Merge sibling leaves that predict the same class, bottom-up."""
    for node_id in range(len(left_ids) - 1, -1, -1):
        child_id = left_ids[node_id]
        has_two_leaves = child_id != 0 and left_ids[child_id] == 0 and left_ids[child_id + 1] == 0
        if has_two_leaves and predictions[child_id] == predictions[child_id + 1]:
            left_ids[node_id] = 0


@kernel
def add_leaf_outputs(outputs: Floats, leaf_indices: LeafIndices, raw_predictions: Floats) -> None:
    for output_index in range(len(raw_predictions)):
        leaf_values, predictions = outputs[output_index], raw_predictions[output_index]
        for i in range(len(predictions)):
            predictions[i] += leaf_values[leaf_indices[i]]


@kernel
def _add_sparse_leaf_outputs(
    outputs: SparseOutputs, leaf_indices: LeafIndices, raw_predictions: Floats
) -> None:
    for i in range(len(leaf_indices)):
        leaf_id = np.int64(leaf_indices[i])
        for entry_index in range(outputs.node_starts[leaf_id], outputs.node_starts[leaf_id + 1]):
            raw_predictions[outputs.class_ids[entry_index], i] += outputs.values[entry_index]

"""AutoSelector's default model: boosted trees for any label, with strings as they are.

Each tree is grown on the gradient of a random half of the rows, and its leaves take one Newton step
on all rows (Friedman 2001, 2002). Two things differ from the usual method:

- With more than two classes, a tree is grown on a random projection of the gradients, and each leaf
  has a value for every class (Iosipoi and Vakhrushev 2022). So it is one tree for each round.
- A categorical column's levels are ordered, for each tree, by the mean gradient of the rows outside
  its sample. So a column of many levels has no more chances to overfit than a numeric one.
"""

from dataclasses import dataclass

import numpy as np

from sparkfs._core.arrays import Floats, Ints, resolve_weights
from sparkfs._core.jit import kernel
from sparkfs._models.tree import splitter
from sparkfs._models.tree.base import FeatureMatrix, Targets
from sparkfs._models.tree.binning import Codes
from sparkfs._models.tree.ensemble import (
    BaseTreeLearner,
    Ensemble,
    EnsembleMember,
    add_leaf_outputs,
)
from sparkfs._models.tree.grower import Tree, grow_tree
from sparkfs._models.tree.predictor import LeafIndices, find_leaves
from sparkfs._models.tree.splitter import FeatureLayout, RowStatistics

_MAX_RANK_COUNT = 128
"""A categorical column with more levels shares each bin among levels of similar gradient."""

_LEVEL_PRIOR_WEIGHT = 5.0
"""A level's mean gradient is shrunk as if it had this many more rows with a gradient of zero."""


@dataclass(frozen=True)
class NewtonBoosting(BaseTreeLearner):
    """Minimizes the squared error, or the log loss if ``class_count`` is not 0.

    The raw prediction has one row, or one per class if there are more than two.

    Attributes:
        step_size: The multiplier of each tree's outputs.
        l2_penalty: Added to the Hessian of each leaf, in units of the mean row weight.
    """

    min_rows: int = 5
    subsampling_rate: float = 0.5
    feature_subset: str = "0.5"
    step_size: float = 0.1
    l2_penalty: float = 1.0

    def fit(self, matrix: FeatureMatrix, column_indices: Ints, targets: Targets) -> Ensemble:
        weights = resolve_weights(targets.weights, len(targets.label))
        weights = weights / weights.mean()
        outcomes, offset = self._encode_label(targets.label, weights)
        ensemble = Ensemble([], column_indices, offset, False, output_count=len(outcomes))
        if not len(column_indices):
            return ensemble

        codes, layout, level_codes = _copy_columns(matrix, column_indices)
        tree_weights = None if targets.weights is None else weights
        constraints = self._build_constraints("variance", layout, targets)
        margins = np.repeat(offset, len(weights), axis=1)
        for sample_counts, row_indices, seed in self._generate_samples(targets.keys, False):
            residuals, hessians = self._compute_derivatives(margins, outcomes, weights)
            gradient = residuals[0]
            if len(residuals) > 1:
                gradient = np.random.default_rng(seed).standard_normal(len(residuals)) @ residuals
            ranks = {
                index: _rank_levels(levels, level_count, gradient, weights, sample_counts)
                for index, (levels, level_count) in level_codes.items()
            }
            for index, (levels, _) in level_codes.items():
                ranks[index].take(levels, out=codes[index], mode="clip")
            statistics = RowStatistics.from_labels(gradient, tree_weights, sample_counts)
            tree = grow_tree(codes, layout, statistics, constraints, row_indices, seed)

            leaf_indices = find_leaves(tree, codes, layout.column_indices)
            residual_sums, hessian_sums = (
                _sum_by_leaf(terms, leaf_indices, len(tree.left_ids))
                for terms in (residuals, hessians)
            )
            outputs = self.step_size * residual_sums / (hessian_sums + self.l2_penalty)
            add_leaf_outputs(outputs, leaf_indices, margins)
            node_weights = statistics.compute_means(tree.sums)[1]
            ensemble.members.append(
                EnsembleMember(_restore_levels(tree, ranks), outputs, node_weights)
            )
        return ensemble

    def compute_probabilities(self, raw_predictions: Floats) -> Floats:
        if len(raw_predictions) == 1:
            raw_predictions = np.vstack([np.zeros_like(raw_predictions), raw_predictions])
        odds = np.exp(raw_predictions - raw_predictions.max(axis=0))
        return odds / odds.sum(axis=0)

    def _encode_label(self, label: Floats, weights: Floats) -> tuple[Floats, Floats]:
        """Return what each output predicts (outputs x rows), and its best constant margin."""
        if not self.class_count:
            return label[None], np.full((1, 1), np.average(label, weights=weights))
        indicators = 1.0 * (label == np.arange(self.class_count)[:, None])
        # Half a row of each class keeps the margin of an absent class finite.
        log_counts = np.log(indicators @ weights + 0.5)[:, None]
        if self.class_count == 2:
            return indicators[1:], log_counts[1:] - log_counts[0]
        return indicators, log_counts

    def _compute_derivatives(
        self, margins: Floats, outcomes: Floats, weights: Floats
    ) -> tuple[Floats, Floats]:
        """Return the weighted negative gradient and the Hessian's diagonal, as outputs x rows."""
        if not self.class_count:
            return (outcomes - margins) * weights, weights[None]
        if self.class_count == 2:
            means = 0.5 + 0.5 * np.tanh(0.5 * margins)
        else:
            means = self.compute_probabilities(margins)
        return (outcomes - means) * weights, means * (1 - means) * weights


def _copy_columns(
    matrix: FeatureMatrix, column_indices: Ints
) -> tuple[Codes, FeatureLayout, dict[int, tuple[Codes, int]]]:
    """Return writable codes and their layout, and each categorical column's codes and level count.

    In the layout every column is numeric, since a categorical one holds the ranks of its levels.
    """
    bin_counts = matrix.bin_counts[column_indices]
    level_codes = {
        index: (matrix.values[column_index], int(bin_counts[index]))
        for index, column_index in enumerate(column_indices)
        if matrix.columns[column_index].level_count
    }
    bin_counts[list(level_codes)] = bin_counts[list(level_codes)].clip(max=_MAX_RANK_COUNT)
    kinds = np.full_like(bin_counts, splitter.NUMERIC)
    layout = FeatureLayout.from_columns(
        np.arange(len(kinds)), kinds, bin_counts, np.ones_like(kinds)
    )
    return matrix.values[column_indices].astype(np.uint8, copy=False), layout, level_codes


def _rank_levels(
    levels: Codes, level_count: int, gradient: Floats, weights: Floats, sample_counts: Codes
) -> Codes:
    """Return each level's bin, by its mean ``gradient`` on the rows outside the tree's sample."""
    means = _compute_level_means(levels, level_count, gradient, weights, sample_counts)
    ranks = means.argsort(kind="stable").argsort()
    return (ranks * min(level_count, _MAX_RANK_COUNT) // level_count).astype(np.uint8)


def _restore_levels(tree: Tree, ranks: dict[int, Codes]) -> Tree:
    """Return ``tree`` with each split on the bins in ``ranks`` rewritten as a set of levels."""
    if not ranks:
        return tree.drop_sums()
    goes_right = np.unpackbits(tree.right_bitsets, axis=1, bitorder="little")
    width = max(goes_right.shape[1], *map(len, ranks.values()))
    restored_bits = np.zeros((len(goes_right), width), dtype=np.uint8)
    restored_bits[:, : goes_right.shape[1]] = goes_right
    for node in np.flatnonzero(tree.left_ids).tolist():
        if (level_ranks := ranks.get(int(tree.column_ids[node]))) is not None:
            restored_bits[node, : len(level_ranks)] = goes_right[node, level_ranks]
    packed_bits = np.packbits(restored_bits, axis=1, bitorder="little")
    return tree.drop_sums()._replace(right_bitsets=packed_bits)


@kernel
def _compute_level_means(
    levels: Codes, level_count: int, gradient: Floats, weights: Floats, sample_counts: Codes
) -> Floats:
    gradient_sums, weight_sums = np.zeros(level_count), np.full(level_count, _LEVEL_PRIOR_WEIGHT)
    for i in range(len(levels)):
        is_unsampled = sample_counts[i] == 0
        gradient_sums[levels[i]] += gradient[i] * is_unsampled
        weight_sums[levels[i]] += weights[i] * is_unsampled
    for level in range(level_count):
        gradient_sums[level] /= weight_sums[level]
    return gradient_sums


@kernel
def _sum_by_leaf(terms: Floats, leaf_indices: LeafIndices, node_count: int) -> Floats:
    """Sum ``terms`` (outputs x rows) by leaf, as outputs x nodes."""
    sums = np.zeros((len(terms), node_count))
    for output_index in range(len(terms)):
        for i in range(len(leaf_indices)):
            sums[output_index, leaf_indices[i]] += terms[output_index, i]
    return sums

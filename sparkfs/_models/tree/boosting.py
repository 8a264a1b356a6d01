"""MLlib's gradient-boosted trees.

The first tree fits the labels, as -1 and 1 for classes, with weight 1. Each later tree fits the
negative gradient of the loss, and its leaf values are the means of that gradient.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from sparkfs._core.arrays import Floats, Ints
from sparkfs._core.jit import kernel
from sparkfs._models.tree.base import FeatureMatrix, Targets
from sparkfs._models.tree.binning import Codes
from sparkfs._models.tree.ensemble import (
    BaseTreeLearner,
    Ensemble,
    EnsembleMember,
    add_leaf_outputs,
    estimate_median,
)
from sparkfs._models.tree.grower import grow_tree
from sparkfs._models.tree.predictor import LeafIndices, find_leaves
from sparkfs._models.tree.splitter import FeatureLayout, RowStatistics

_MIN_ROWS_PER_CELL = 2
"""The minimum compression ratio of merged rows, whose weights double the cost of a histogram."""


@dataclass(frozen=True)
class GradientBoosting(BaseTreeLearner):
    """MLlib's GBTClassifier (binary only) and GBTRegressor. The raw prediction is 1 x rows.

    Attributes:
        loss: ``lossType``: "logistic" for a classifier; "squared" or "absolute" for a regressor.
        step_size: ``stepSize``, the multiplier of each tree's outputs after the first tree.
    """

    loss: Literal["logistic", "squared", "absolute"] = "squared"
    step_size: float = 0.1

    def fit(self, matrix: FeatureMatrix, column_indices: Ints, targets: Targets) -> Ensemble:
        codes, layout = self._build_features(matrix, column_indices)
        constraints = self._build_constraints("variance", layout, targets)
        center = 0.0 if self.class_count else estimate_median(targets.label)
        targets = targets._replace(label=targets.label - center)
        if self.subsampling_rate == 1 and self.min_rows == 1 and self.loss != "absolute":
            codes, layout, targets = _merge_duplicate_rows(codes, layout, targets, self.class_count)

        label, members = targets.label, list[EnsembleMember]()
        residuals = 2 * label - 1 if self.class_count else label.copy()
        # Classification: the odds of each row's true class. Regression: label minus prediction.
        state = np.ones(len(label)) if self.class_count else label.copy()
        negative_count = int(np.count_nonzero(label == 0))
        for sample_counts, row_indices, seed in self._generate_samples(
            targets.keys, is_bootstrapped=False
        ):
            if targets.weights is not None:
                residuals *= targets.weights
            statistics = RowStatistics.from_labels(residuals, targets.weights, sample_counts)
            tree = grow_tree(codes, layout, statistics, constraints, row_indices, seed)
            means, weights = statistics.compute_means(tree.sums)
            if not members:
                tolerance = statistics.units[0] * len(label) / (weights[0] or 1.0)
            outputs = means * (self.step_size if members else 1.0)
            members.append(EnsembleMember(tree.drop_sums(), outputs[None], weights))

            leaf_indices = find_leaves(tree, codes, layout.column_indices)
            if self.class_count:
                _update_logistic_residuals(outputs, leaf_indices, negative_count, state, residuals)
                continue
            add_leaf_outputs(-outputs[None], leaf_indices, state[None])
            # The only row of a leaf has zero error, which is treated as a positive residual.
            residuals = 2 * state if self.loss == "squared" else 1.0 - 2 * (state < -tolerance)
        return Ensemble(members, column_indices, center, is_normalized=False)

    def compute_probabilities(self, raw_predictions: Floats) -> Floats:
        with np.errstate(over="ignore"):
            return 1 / (1 + np.exp([2 * raw_predictions[0], -2 * raw_predictions[0]]))


def _merge_duplicate_rows(
    codes: Codes, layout: FeatureLayout, targets: Targets, class_count: int
) -> tuple[Codes, FeatureLayout, Targets]:
    """Merge rows with equal bins and class into one weighted row, if `_MIN_ROWS_PER_CELL` is met.

    Rows with equal bins reach the same leaves, so the trees are unchanged.
    """
    shape = [class_count or 1, *np.diff(layout.bin_starts).tolist()]
    max_cells = len(targets.label) // _MIN_ROWS_PER_CELL
    if len(shape) > max_cells.bit_length() or math.prod(shape) > max_cells:
        return codes, layout, targets
    cell_indices = (
        targets.label.astype(np.intp) if class_count else np.zeros(len(targets.label), np.intp)
    )
    for column_index, bin_count in zip(layout.column_indices, shape[1:], strict=True):
        cell_indices *= bin_count
        cell_indices += codes[column_index]
    weights = np.bincount(cell_indices, targets.weights).astype(float)
    nonempty_ids = np.flatnonzero(weights)
    label, *cell_codes = np.unravel_index(nonempty_ids, shape)
    if not class_count:
        weighted_label = targets.label * (1.0 if targets.weights is None else targets.weights)
        label = np.bincount(cell_indices, weighted_label)[nonempty_ids] / weights[nonempty_ids]
    merged_targets = Targets(
        label.astype(float), targets.keys[: len(nonempty_ids)], weights[nonempty_ids]
    )
    return (
        np.array(cell_codes, codes.dtype),
        layout._replace(column_indices=np.arange(len(cell_codes))),
        merged_targets,
    )


@kernel
def _update_logistic_residuals(
    outputs: Floats, leaf_indices: LeafIndices, negative_count: int, odds: Floats, residuals: Floats
) -> None:
    """Update ``odds`` = exp(2 y F) and ``residuals`` in place, with one exp per node and class."""
    for sign, start, end in ((-1.0, 0, negative_count), (1.0, negative_count, len(odds))):
        factors = np.exp(2 * sign * outputs)
        class_leaf_indices = leaf_indices[start:end]
        class_odds = odds[start:end]
        class_residuals = residuals[start:end]
        for i in range(len(class_odds)):
            class_odds[i] *= factors[class_leaf_indices[i]]
        for i in range(len(class_odds)):
            class_residuals[i] = 4 * sign / (1 + class_odds[i])

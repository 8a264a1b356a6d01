"""The gradient-boosted model, with fixed hyperparameters, that scores a set of columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparkfs._core.arrays import Floats, Ints, hash_to_buckets, resolve_weights
from sparkfs._data.batch import Batch
from sparkfs._data.statistics import MAX_LEVELS, ColumnRange
from sparkfs._models.tree.base import ColumnSpec, FeatureMatrix, Targets
from sparkfs._models.tree.binning import BinMapper, Codes, compute_tail_edges
from sparkfs._models.tree.boosting import GradientBoosting

_MODEL_COUNT = 4
_TREE_COUNT = 100
_MAX_DEPTH = 4
_STEP_SIZE = 0.05
_SUBSAMPLING_RATE = 0.5
"""MLlib's first tree has full weight, so one model has high variance. Several are averaged.

On ten public tables the mean score is 0.01 below that of scikit-learn's default histogram boosting.
One model of 200 trees was 0.05 below it in R².
"""

_MIN_LEAF_ROWS = 5
"""Independent of the row count, so that a tree can split on a rare binary feature."""

_MAX_SPLIT_LEVELS, _MIN_LEVEL_ROWS = 32, 20
"""Limits on levels that trees split directly. At 250, a 200-level noise column cost 0.1 in R²."""

_ENCODING_FOLD_COUNT, _PRIOR_WEIGHT, _ENCODING_BIN_COUNT = 5, 10, 256
_FOLD_SALT = 1 << 21


@dataclass(frozen=True)
class ReferenceGBT:
    bin_mapper: BinMapper
    max_codes: Floats
    """Per slot, the first code of the pooled levels. Infinite for a numeric slot."""

    encoded_slot_indices: Ints
    """The slots with several pooled levels. Each also gets a target-encoded column."""

    @staticmethod
    def from_samples(
        samples: Sequence[Floats], ranges: ColumnRange, level_counts: dict[int, Ints]
    ) -> ReferenceGBT:
        """Compute bins from each slot's sorted sample and range, and the counts of its levels."""
        max_codes = np.full(len(samples), np.inf)
        for slot, row_counts in level_counts.items():
            max_codes[slot] = min(np.sum(row_counts >= _MIN_LEVEL_ROWS), _MAX_SPLIT_LEVELS)
        slot_indices = [
            s for s, row_counts in level_counts.items() if len(row_counts) > max_codes[s] + 1
        ]
        edges = list(map(compute_tail_edges, samples, ranges.low, ranges.high, strict=True))
        bin_mapper = BinMapper.from_edges(edges, np.isfinite(max_codes))
        return ReferenceGBT(bin_mapper, max_codes, np.array(slot_indices, dtype=np.int64))

    def encode(self, batch: Batch) -> Batch:
        """Bin the values, with 0 for missing. The role ``levels`` holds `encoded_slot_indices`."""
        levels = np.nan_to_num(batch.values[:, self.encoded_slot_indices], nan=MAX_LEVELS + 1)
        codes: NDArray[Any] = self.bin_mapper.encode(np.minimum(batch.values, self.max_codes)).T
        return Batch(codes, batch.keys, batch.roles | {"levels": levels.astype(np.uint16)})

    def predict(
        self, train: Batch, label: Floats, test: Batch, slot_indices: Ints, is_binary: bool
    ) -> Floats:
        """Fit on ``slot_indices`` of ``train``, and predict ``test`` (margins if binary).

        The role ``unit`` is equal for the rows of a group, or for duplicate rows.
        """
        is_categorical = self.bin_mapper.is_categorical
        edge_counts = np.isfinite(self.bin_mapper.edges).sum(axis=1)
        bin_counts = 2 + np.where(is_categorical, self.max_codes, edge_counts)
        encoded_indices = np.flatnonzero(np.isin(self.encoded_slot_indices, slot_indices))
        columns = [ColumnSpec(int(level_count)) for level_count in bin_counts * is_categorical]
        columns += [ColumnSpec()] * len(encoded_indices)
        slot_indices = np.r_[slot_indices, len(bin_counts) : len(columns)]
        bin_counts = np.r_[bin_counts, [_ENCODING_BIN_COUNT] * len(encoded_indices)].astype(int)
        train_codes, test_codes = _append_target_encodings(train, label, test, encoded_indices)
        for slot in np.flatnonzero(is_categorical).tolist():
            # Map unseen levels to the mode. A tree would group them with the highest-mean levels.
            code_counts = np.bincount(train_codes[slot], minlength=bin_counts[slot])
            test_codes[slot, code_counts[test_codes[slot]] == 0] = code_counts.argmax()

        targets = Targets(label, train.keys, train.weights)
        row_order = targets.sort_by_class(np.arange(len(train)), 2 * is_binary)
        learner = GradientBoosting(
            class_count=2 * is_binary,
            tree_count=_TREE_COUNT,
            max_depth=_MAX_DEPTH,
            min_rows=_MIN_LEAF_ROWS,
            loss="logistic" if is_binary else "squared",
            step_size=_STEP_SIZE,
            subsampling_rate=_SUBSAMPLING_RATE,
        )
        matrix = FeatureMatrix(train_codes.take(row_order, axis=1), columns, bin_counts)
        targets = targets.take(row_order)
        models = (
            replace(learner, seed=k).fit(matrix, slot_indices, targets) for k in range(_MODEL_COUNT)
        )
        return np.mean([model.predict(test_codes)[0] for model in models], axis=0)


def _append_target_encodings(
    train: Batch, label: Floats, test: Batch, encoded_indices: Ints
) -> tuple[Codes, Codes]:
    """Return train and test codes, columns x rows, with a column added per ``encoded_indices``.

    Training rows are encoded out of fold, so that no identifier leaks its label. A unit stays in
    one fold, unless most test rows belong to units of the training rows, as after a split by time.
    """
    train_codes: list[NDArray[Any]] = [train.values.T]
    test_codes: list[NDArray[Any]] = [test.values.T]
    if len(encoded_indices):
        has_common_units = np.isin(test.roles["unit"], train.roles["unit"]).mean() > 0.5
        keys = train.keys if has_common_units else train.roles["unit"]
        fold_ids = hash_to_buckets(keys, _FOLD_SALT, _ENCODING_FOLD_COUNT)
        weights = resolve_weights(train.weights, len(train))
        for index in encoded_indices.tolist():
            train_levels, test_levels = (batch.roles["levels"][:, index] for batch in (train, test))
            codes = _encode_levels(train_levels, fold_ids, label, weights / weights.mean())
            train_codes.append(codes[fold_ids, train_levels])
            test_codes.append(codes[-1, test_levels])
    return np.ascontiguousarray(np.vstack(train_codes)), np.ascontiguousarray(np.vstack(test_codes))


def _encode_levels(
    levels: NDArray[np.uint16], fold_ids: Ints, label: Floats, weights: Floats
) -> Codes:
    """Return binned mean labels, (folds + 1) x levels: excluding each fold, and then of all rows.

    The means are shrunk to the overall mean. The bins have equal width, so that a level with an
    extreme mean gets a separate bin.
    """
    shape = _ENCODING_FOLD_COUNT + 1, MAX_LEVELS + 2
    cell_indices = fold_ids * shape[1] + levels
    residuals = label - np.average(label, weights=weights)
    residual_sums, weight_sums = (
        np.bincount(cell_indices, terms, shape[0] * shape[1]).reshape(shape)
        for terms in (residuals * weights, weights)
    )
    means = (residual_sums.sum(axis=0) - residual_sums) / (
        weight_sums.sum(axis=0) - weight_sums + _PRIOR_WEIGHT
    )
    scaled_means = (means - means.min()) / (np.ptp(means) or 1.0)
    return np.rint(scaled_means * (_ENCODING_BIN_COUNT - 1)).astype(np.uint8)

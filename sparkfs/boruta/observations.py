"""Preprocess rows for Boruta: convert duplicates to weights, and clip the largest weights."""

from dataclasses import dataclass, replace

import numpy as np

from sparkfs._core.arrays import Floats, Ints
from sparkfs._data.batch import Batch
from sparkfs._data.duplicate_model import DuplicateModel
from sparkfs._data.label_codes import ClassTarget, Target
from sparkfs._data.table import Table
from sparkfs._data.weights import compute_effective_size, compute_weight_cap
from sparkfs._log import logger


@dataclass(frozen=True)
class RowPreprocessor:
    target: Target
    duplicate_model: DuplicateModel | None = None
    max_weights: Floats | None = None
    """The maximum weight of each class. The ratio between classes is not limited."""
    sentinels: Floats | None = None
    """For each slot, the value that encodes a missing value, or NaN."""

    @staticmethod
    def fit(table: Table, target: Target) -> RowPreprocessor:
        preprocessor = RowPreprocessor(target, table.duplicate_model)
        if table.duplicate_model is not None:
            logger.info("Boruta merges each set of duplicate rows into one weighted row")
        sample = preprocessor.transform(table.sample)
        if (weights := sample.weights) is None:
            return preprocessor
        class_ids = preprocessor.get_class_indices(sample)
        max_weights = np.array(
            [compute_weight_cap(weights[class_ids == k]) for k in range(preprocessor.class_count)]
        )
        if np.isinf(max_weights).all():
            return preprocessor
        logger.info(
            "Trimmed the heaviest %.1f%% of the weights, from up to %.4g down to at most %.4g. "
            "That increases the effective sample size from %.2g%% of the rows to %.2g%%",
            100 * np.mean(weights > max_weights[class_ids]),
            weights.max(),
            max_weights[np.isfinite(max_weights)].max(),
            100 * compute_effective_size(weights) / len(weights),
            100
            * compute_effective_size(np.minimum(weights, max_weights[class_ids]))
            / len(weights),
        )
        return replace(preprocessor, max_weights=max_weights)

    def replace_sentinel(self, table: Table, sentinel: float) -> RowPreprocessor:
        """Return a copy that treats ``sentinel``, in the input's units, as a missing value."""
        if np.isnan(sentinel):
            return self
        offsets, factors = table.input_spec.slot_rescaling
        sentinels = (sentinel - offsets) * factors
        sentinels[list(table.layout.categorical_slots)] = np.nan
        return replace(self, sentinels=sentinels)

    @property
    def class_count(self) -> int:
        """The number of classes, or 1 for a continuous label."""
        return len(self.target) if isinstance(self.target, ClassTarget) else 1

    def transform(self, batch: Batch) -> Batch:
        """Apply ``duplicate_model``, ``sentinels`` and ``max_weights``. The result may be empty."""
        # fit_weight is the weightCol of a subset search's estimator.
        if batch.weights is None and "fit_weight" in batch.roles:
            batch = replace(batch, roles=batch.roles | {"weight": batch.roles["fit_weight"]})
        if self.duplicate_model is not None:
            batch = self.duplicate_model.to_weighted_rows(batch)
        if self.sentinels is not None:
            with np.errstate(over="ignore"):  # In single precision, as xgboost compares them.
                is_missing = batch.values.astype(np.float32) == self.sentinels.astype(np.float32)
            batch = replace(batch, values=np.where(is_missing, np.nan, batch.values))
        if self.max_weights is None or batch.weights is None:
            return batch
        clipped_weights = np.minimum(batch.weights, self.max_weights[self.get_class_indices(batch)])
        return replace(batch, roles=batch.roles | {"weight": clipped_weights})

    def get_class_indices(self, batch: Batch) -> Ints:
        return self.target.encode_label(batch.label) * (self.class_count > 1)

    def count_class_rows(self, table: Table) -> Ints:
        """Count the preprocessed rows of each class. With duplicates, this requires a pass."""
        if self.duplicate_model is None:
            if isinstance(self.target, ClassTarget):
                return self.target.row_counts
            return np.array([table.row_count])
        return table.role_batches.sum(
            lambda batch: np.bincount(
                self.get_class_indices(self.transform(batch)), minlength=self.class_count
            )
        )

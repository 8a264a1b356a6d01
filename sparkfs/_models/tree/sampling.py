"""Samples a table that exceeds a fit's row limit.

A stratum is one class in one part of the folds. Small strata are oversampled, and
inverse-probability weights remove the bias.
"""

from dataclasses import dataclass, replace

import numpy as np

from sparkfs._core.arrays import Floats, Ints, hash_keys
from sparkfs._data.batch import Batch
from sparkfs._validation.folds import Folds

_SMALL_STRATA_FRACTION = 0.1
"""The maximum fraction of a fit's rows that is reserved for oversampling small strata."""

_MARGIN_STDDEVS = 5
"""A sample's size exceeds its mean by this many standard deviations with probability 3e-7."""

# Distinct from the folds' salts, so that sampling is independent of the folds.
_SAMPLING_SALT = 1 << 40


@dataclass(frozen=True)
class StratifiedSampler:
    folds: Folds
    rates: Floats
    """The sampling rates, parts x classes. A regressor has one class."""

    row_count: int
    """The expected row count of the sample."""

    @staticmethod
    def from_counts(folds: Folds, stratum_sizes: Ints, max_rows: int) -> StratifiedSampler | None:
        """Create a sampler from stratum sizes, or return None if all folds fit in ``max_rows``."""

        def compute_max_fold_size(rates: Floats | float) -> float:
            part_sizes = (stratum_sizes * rates).sum(axis=1)
            training_sizes = folds.training_mask @ part_sizes
            return float(np.append(training_sizes, part_sizes[folds.validation_part_ids]).max())

        if compute_max_fold_size(1.0) <= max_rows:
            return None
        row_budget = max(max_rows - _MARGIN_STDDEVS * max_rows**0.5, max_rows / 2)
        min_rows = _SMALL_STRATA_FRACTION * row_budget / np.count_nonzero(stratum_sizes)
        min_rates = np.where(stratum_sizes > 0, min_rows / stratum_sizes.clip(min=min_rows), 0.0)
        low, high = 0.0, 1.0
        for _ in range(50):
            rate = (low + high) / 2
            is_within_budget = compute_max_fold_size(min_rates.clip(min=rate)) <= row_budget
            low, high = (rate, high) if is_within_budget else (low, rate)
        rates = min_rates.clip(min=low)
        return StratifiedSampler(folds, rates, round((stratum_sizes * rates).sum()))

    def sample_rows(self, batch: Batch) -> Batch:
        label = batch.label.astype(np.intp) if self.rates.shape[1] > 1 else 0
        rates = self.rates[self.folds.assign_parts(batch), label]
        is_sampled = hash_keys(batch.keys, _SAMPLING_SALT) / 2.0**64 < rates
        batch = batch.select_rows(is_sampled)
        if self.rates.min() == self.rates.max():
            return batch
        roles = ("fit_weight", "score_weight")
        weights = {role: batch.roles.get(role, 1.0) / rates[is_sampled] for role in roles}
        return replace(batch, roles=batch.roles | weights)

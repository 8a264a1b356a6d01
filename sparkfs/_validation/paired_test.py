"""The paired test of whether the larger of two subsets scores significantly better.

Each fold's held-out rows are split into jackknife groups. Scoring the fold without a group gives
that group's contribution: its jackknife pseudo-value (Tukey 1958). Two subsets are compared group
by group, so variation common to both cancels, and neither the metric's scale nor its optimum
matters. Unlike a group's own score, a pseudo-value exists even if the group is small or lacks a
class. The critical value is a quantile of the maximum t-statistic of many noise columns, simulated
on the same folds.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from sparkfs._core.arrays import Floats
from sparkfs._validation.folds import Folds

STEP_FALSE_POSITIVE_RATE = 0.15
"""The maximum probability that any remaining noise column exceeds the critical value.

With three signals of t = 6 among 20 columns, it keeps all three in 97% of the runs, and 0.11 noise
columns per run. At a rate of 0.2, those figures are 98% and 0.19.
"""

_EXTRA_COMPARISON_COUNT = 2
"""Added to ``comparison_count``, so that a single noise column is accepted 5% of the time."""

_SIGNIFICANCE_LEVEL = 0.05
_NULL_SAMPLE_SIZE = 40_000
_SIMULATION_COUNT = 400
_GROUPS_PER_OUTLIER = 12  # One jackknife group in this many is winsorized.


@dataclass(frozen=True)
class Comparison:
    """All values are in the metric's units, and higher is better."""

    gain: float
    required_gain: float
    standard_error: float


def compute_pseudo_values(fold_scores: Floats, jackknife_scores: Floats) -> Floats:
    """Return one value per jackknife group of each fold. Those of a fold average to its score.

    ``jackknife_scores`` is folds x groups. A non-finite entry is treated as no change.
    """
    differences = np.nan_to_num(fold_scores[:, None] - jackknife_scores, posinf=0.0, neginf=0.0)
    differences -= differences.mean(axis=1, keepdims=True)
    return (fold_scores[:, None] + (differences.shape[1] - 1) * differences).ravel()


@dataclass(frozen=True)
class PairedTest:
    """A paired t-test. A noise column's held-out gain depends on the model and on the metric.

    - It tends to worsen a loss, with any model, and to degrade a linear model's ranking. A small
      t-statistic is then already significant.
    - It changes any other score symmetrically, so the critical value is that of a t-test.
    - The empty subset has no ranking to degrade, so there its gain is only sampling error. That is
      correlated across folds, since each trains on the others' rows, so the critical value rises.
    """

    folds: Folds
    is_smooth: bool
    """Whether the score is a smooth function of a column's coefficient, as in a linear model."""

    is_loss: bool = True
    """Whether the metric is an error, a deviance or logLoss, which all penalize overfitting."""

    def compare(
        self, gains: Floats, added_count: int, comparison_count: int, is_base_empty: bool = False
    ) -> Comparison:
        """Test ``added_count`` columns that were the best of ``comparison_count`` candidates.

        ``gains`` has the difference of pseudo-values for each jackknife group of each fold.
        """
        # This many of the simulated columns exceed the critical value.
        adjusted_count = comparison_count + _EXTRA_COMPARISON_COUNT
        rank = int(_NULL_SAMPLE_SIZE * STEP_FALSE_POSITIVE_RATE / adjusted_count)
        critical_value = max(self._get_null_statistics(is_base_empty)[rank], 0.0)
        return _create_comparison(critical_value * np.sqrt(added_count), gains)

    def compare_best_subset(
        self, gains: Floats, added_count: int, comparison_count: int, is_base_empty: bool = False
    ) -> Comparison:
        """Test as `compare` does, for any ``added_count`` up to ``comparison_count``.

        It is a one-sided t-test. If ``is_smooth``, the critical value rises to the joint statistic
        of the best ``added_count`` noise columns. For a GBT, that lowered the held-out score by
        about 0.01 on seven real tables, and the uncorrected test keeps 0.2 of 45 noise columns.

        Unless ``is_loss``, it also rises against the empty subset, or trees would keep 1.5 of 16
        noise columns. That case uses `STEP_FALSE_POSITIVE_RATE`: at 5%, logistic regression
        selected nothing from three of 14 real tables.
        """
        if len(gains) == 1:
            return _create_comparison(0.0, gains)
        t_quantile = special.stdtrit(len(gains) - 1, 1 - _SIGNIFICANCE_LEVEL)
        is_empty_ranking = is_base_empty and not self.is_loss
        if not (self.is_smooth or is_empty_ranking):
            return _create_comparison(t_quantile, gains)
        null_statistics = self._get_null_statistics(is_base_empty)
        samples = np.random.default_rng(0).choice(
            null_statistics, (_SIMULATION_COUNT, comparison_count)
        )
        max_statistics = np.sort(samples)[:, -added_count:].sum(axis=1) / np.sqrt(added_count)
        false_positive_rate = STEP_FALSE_POSITIVE_RATE if is_empty_ranking else _SIGNIFICANCE_LEVEL
        return _create_comparison(
            max(t_quantile, np.quantile(max_statistics, 1 - false_positive_rate)), gains
        )

    def _get_null_statistics(self, is_base_empty: bool) -> Floats:
        """Return the t-statistics of simulated noise columns, in descending order."""
        if is_base_empty and not self.is_loss:
            return self._empty_base_null_statistics
        return self._null_statistics

    @cached_property
    def _null_statistics(self) -> Floats:
        if not (self.is_loss or self.is_smooth):
            return self._simulate_null(lambda z, b: z)
        # In a group with correlation z, a slope b lowers the squared error by z^2 - (z - b)^2.
        return self._simulate_null(lambda z, b: b * (2 * z - b))

    @cached_property
    def _empty_base_null_statistics(self) -> Floats:
        # A ranking by one column depends only on the sign of its slope.
        return self._simulate_null(lambda z, b: np.sign(b) * z)

    def _simulate_null(self, compute_gain: Callable[[Floats, Floats], Floats]) -> Floats:
        folds, rng = self.folds, np.random.default_rng(0)
        if folds.fold_count * folds.jackknife_group_count == 1:
            return np.zeros(_NULL_SAMPLE_SIZE)
        # A noise column's sample correlation with the label, by part and jackknife group.
        shape = _NULL_SAMPLE_SIZE, folds.part_count, folds.jackknife_group_count
        correlations = rng.standard_normal(shape)
        # Least squares learns the mean correlation of the training parts as the slope.
        slopes = correlations.mean(axis=2) @ folds.training_mask.T / folds.training_mask.sum(axis=1)
        gains = compute_gain(correlations[:, folds.validation_part_ids], slopes[..., None])
        mean, standard_error = _compute_winsorized_mean_and_error(
            gains.reshape(_NULL_SAMPLE_SIZE, -1)
        )
        return np.sort(mean / standard_error)[::-1]


def _create_comparison(critical_value: float, gains: Floats) -> Comparison:
    winsorized_mean, standard_error = _compute_winsorized_mean_and_error(gains)
    # The test is on the winsorized mean, so the required gain includes the clipped amount.
    gain = float(gains.mean())
    return Comparison(
        gain,
        max(float(critical_value * standard_error + gain - winsorized_mean), 0.0),
        float(standard_error),
    )


def _compute_winsorized_mean_and_error(gains: Floats) -> tuple[Floats, Floats]:
    """Return the mean and standard error on the last axis, after winsorizing the largest values.

    Otherwise one group with an outlier would dominate the error, and mask a gain in the others.
    """
    group_count = gains.shape[-1]
    max_abs_gain = np.sort(np.abs(gains))[..., -1 - group_count // _GROUPS_PER_OUTLIER, None]
    clipped_gains = np.clip(gains, -max_abs_gain, max_abs_gain)
    standard_error = clipped_gains.std(axis=-1) / np.sqrt(max(group_count - 1, 1))
    return clipped_gains.mean(axis=-1), standard_error

"""A column's association with the label: the mean likelihood ratio of all its split tests.

A split at a node gives a 2 x 2 contingency table. Each level of each tree tests a column twice:

- Pooled: the tables are combined as strata, as in the Cochran-Mantel-Haenszel test. This uses all
  rows and conditions on the ancestors' columns, so it detects a weak effect among strong ones.
- Per node: each node adds the excess of its chi-squared over the null statistic. This detects an
  effect in one subgroup, or one whose sign differs between nodes.

A test with the chi-squared z has the likelihood ratio exp(z / 2). The largest ratios dominate the
mean, so the splits that miss an effect in a narrow range do not dilute it. A column's log ratio is
the logarithm of one plus that mean.
"""

import numpy as np
from numpy import float32, float64

from sparkfs._core.arrays import Floats, Ints
from sparkfs._core.jit import kernel
from sparkfs.boruta import constants

DEVIATION_ROW, VARIANCE_ROW, THIRD_MOMENT_ROW = range(3)
"""The rows of ``moments``: observed minus expected positives above a split, and null moments."""


@kernel
def compute_split_moments(
    neg_above_counts: Ints,
    pos_above_counts: Ints,
    negative_count: int,
    positive_count: int,
    moments: Floats,
) -> None:
    """Set ``moments`` from a node's negative and positive row counts above each column's split."""
    n = negative_count + positive_count
    positive_fraction, row_count = float32(positive_count / n), float32(n)
    scale = float32(negative_count / n * positive_count / n / (n - 1))
    skew = float32((negative_count - positive_count) / n / n)
    # Each loop writes one array, or older compilers would not vectorize it.
    for j in range(len(neg_above_counts)):
        above_count = float32(neg_above_counts[j] + pos_above_counts[j])
        moments[DEVIATION_ROW, j] = float32(pos_above_counts[j]) - positive_fraction * above_count
    for j in range(len(neg_above_counts)):
        above_count = float32(neg_above_counts[j] + pos_above_counts[j])
        moments[VARIANCE_ROW, j] = scale * above_count * (row_count - above_count)
    for j in range(len(neg_above_counts)):
        above_count = float32(neg_above_counts[j] + pos_above_counts[j])
        imbalance = row_count - above_count - above_count
        moments[THIRD_MOMENT_ROW, j] = moments[VARIANCE_ROW, j] * skew * imbalance


@kernel
def accumulate_chi2(
    moments: Floats, row_fraction: float, scores: Floats, excess_chi2: Floats
) -> None:
    """Set ``scores`` to each column's chi-squared, and add its significant part to ``excess_chi2``.

    A node with a small ``row_fraction`` is one of many comparisons, so its critical value is
    higher.
    """
    null_statistic = constants.NULL_STATISTIC - 2 * np.log(row_fraction)
    critical_value, significant_count = float32(null_statistic), 0
    for j in range(len(scores)):
        deviation, variance = moments[DEVIATION_ROW, j], moments[VARIANCE_ROW, j]
        score = deviation * deviation / variance if variance > 0 else float32(0)
        scores[j] = score
        significant_count += 1 if score > critical_value else 0
    for j in range(len(scores) if significant_count else 0):
        if scores[j] > critical_value:
            skew = (
                moments[THIRD_MOMENT_ROW, j]
                * moments[DEVIATION_ROW, j]
                / moments[VARIANCE_ROW, j] ** 2
            )
            corrected_score = _correct_skewness(float64(scores[j]), float64(skew))
            excess_chi2[j] += max(corrected_score - null_statistic, 0.0)


@kernel
def accumulate_log_likelihood_ratio(excess_chi2: Floats, weight: float, log_ratios: Floats) -> None:
    """Add a weighted likelihood ratio to ``log_ratios`` where ``excess_chi2`` is positive."""
    log_weight = np.log(weight) + constants.NULL_STATISTIC / 2
    for j in range(len(excess_chi2)):
        if excess_chi2[j] > 0:
            log_ratios[j] = np.logaddexp(log_ratios[j], log_weight + excess_chi2[j] / 2)


@kernel
def _correct_skewness(score: float, skew: float) -> float:
    """Return the deviance of a Poisson count with the same three moments.

    The chi-squared ``score`` overstates significance if both the values and the labels are rare.
    """
    if skew < 1e-3:
        return score
    return score * 2 * ((1 + skew) * np.log1p(skew) - skew) / skew**2

"""The divergence between two groups' histograms, corrected for sampling error.

The population stability index and the information value are one formula: the sum over the bins of
(p - q) ln(p / q), where p and q are the bin fractions of two periods or classes. Sampling error
adds about 1 / n + 1 / m per bin for groups of n and m observations. The bins are therefore merged
into a few *coarse* bins, whose divergence is not corrected. The divergence within a coarse bin is
added only if a chi-squared test is significant, and is reduced by its expected null fraction.
"""

from typing import NamedTuple

import numpy as np
lazy import scipy.special

from sparkfs._core.arrays import Bools, Floats, Ints, compute_offsets

MAX_BINS = 10
OBSERVATIONS_PER_BIN = 30
"""The smaller group's observations per coarse bin. It limits the null divergence to about 0.067."""

SIGNIFICANCE_LEVEL = 1e-4
"""The level of each chi-squared test. A column has up to 40: ten coarse bins in four periods."""

_MIN_EXPECTED_COUNT = 5  # Cochran's rule for the cells of a contingency table.
_EMPTY_BIN_COUNT = 0.5  # An empty bin would make the logarithm infinite.
_DECIMAL_COUNT = 6  # Sums of weights round differently under each partitioning.


class BinTerms(NamedTuple):
    """The terms of each column's divergence."""

    values: Floats
    merged_ids: Ints
    """For each bin, the first of the bins that it was merged with. Only that one has a term."""

    bin_offsets: Ints
    group_sizes: Floats

    @property
    def divergences(self) -> Floats:
        return np.add.reduceat(self.values, self.bin_offsets[:-1])


def compute_bin_terms(
    bin_counts: Floats,
    square_sums: Floats,
    group_sizes: Floats,
    bin_offsets: Ints,
    is_categorical: Bools,
) -> BinTerms:
    """Merge the bins, and return their terms. Significant ones are scaled instead of merged.

    ``bin_counts`` is 2 groups x bins, and ``group_sizes`` has each group's observations.
    ``square_sums`` has the sum of the squared weights of each bin's observations. ``bin_offsets``
    has each column's first bin, then the number of bins. A column's last bin is for missing values.
    """
    is_nonempty = bin_counts.any(axis=0)
    terms, merged_ids = np.zeros(len(is_nonempty)), np.arange(len(is_nonempty))
    terms[is_nonempty] = _compute_terms(bin_counts.compress(is_nonempty, axis=1), group_sizes)
    can_merge = np.add.reduceat(is_nonempty, bin_offsets[:-1], dtype=np.int64) > 2
    bin_ids = np.flatnonzero(is_nonempty & np.repeat(can_merge, np.diff(bin_offsets)))
    if not len(bin_ids):
        return BinTerms(terms, merged_ids, bin_offsets, group_sizes)

    bin_counts = bin_counts[:, bin_ids]
    slots = np.searchsorted(bin_offsets, bin_ids, side="right") - 1
    is_missing = bin_ids == bin_offsets[slots + 1] - 1
    coarse_ids = _merge_bins(
        bin_counts.sum(axis=0), group_sizes, slots, is_missing, is_categorical[slots]
    )
    coarse_counts = np.array([np.bincount(coarse_ids, group_counts) for group_counts in bin_counts])
    coarse_terms = _compute_terms(coarse_counts, group_sizes)
    term_sums = np.bincount(coarse_ids, terms[bin_ids])
    inner_terms = np.maximum(term_sums - coarse_terms, 0.0) * _compute_signal_fractions(
        bin_counts, square_sums[bin_ids], coarse_counts, coarse_ids
    )
    is_split, first_ids = inner_terms > 0, np.full(len(coarse_terms), len(terms))
    np.minimum.at(first_ids, coarse_ids, bin_ids)
    merged_ids[bin_ids] = np.where(is_split[coarse_ids], bin_ids, first_ids[coarse_ids])
    factors = (coarse_terms + inner_terms) / np.where(is_split, term_sums, np.inf)
    terms[bin_ids] *= factors[coarse_ids]
    terms[first_ids[~is_split]] = coarse_terms[~is_split]
    return BinTerms(terms, merged_ids, bin_offsets, group_sizes)


def assign_quantiles(bin_sizes: Floats, slots: Ints, quantile_count: int) -> Ints:
    """Return the quantile of its column that has each bin's midpoint. ``slots`` is ascending."""
    fractions = bin_sizes / np.bincount(slots, bin_sizes)[slots]
    preceding_sums = np.cumsum(fractions) - fractions
    offsets = compute_offsets(np.bincount(slots))[slots]
    midpoints = preceding_sums - preceding_sums[offsets] + fractions / 2
    quantile_ids = (midpoints * quantile_count).round(_DECIMAL_COUNT).astype(np.int64)
    return np.minimum(quantile_ids, quantile_count - 1)


def compute_fractions(bin_counts: Floats, group_sizes: Floats) -> tuple[Floats, Floats]:
    """Return p and q of non-empty bins. A 0 counts as 0.5, capped at the other group's fraction."""
    (p, q), floors = bin_counts / group_sizes[:, None], _EMPTY_BIN_COUNT / group_sizes
    new_p = np.where(p > 0, p, np.minimum(floors[0], q))
    return new_p, np.where(q > 0, q, np.minimum(floors[1], p))


def _compute_terms(bin_counts: Floats, group_sizes: Floats) -> Floats:
    p, q = compute_fractions(bin_counts, group_sizes)
    return (p - q) * np.log(p / q)


def _merge_bins(
    bin_sizes: Floats, group_sizes: Floats, slots: Ints, is_missing: Bools, is_categorical: Bools
) -> Ints:
    """Return each non-empty bin's coarse bin. All arrays except ``group_sizes`` are indexed by bin.

    A numeric column with too many bins is merged at its quantiles. Any other column keeps its
    largest bins and pools the rest. The bin of missing values is never merged.
    """
    max_bins = int(
        np.clip(group_sizes.min().round(_DECIMAL_COUNT) // OBSERVATIONS_PER_BIN, 2, MAX_BINS)
    )
    offsets, bin_sizes = np.searchsorted(slots, slots), np.where(is_missing, 0.0, bin_sizes)
    is_ordered = ~is_categorical & (np.bincount(slots, ~is_missing)[slots] > max_bins)

    quantile_ids = assign_quantiles(bin_sizes, slots, max_bins)

    expected_counts = (bin_sizes * group_sizes.min() / group_sizes.sum()).round(_DECIMAL_COUNT)
    ranks, level_ids = np.zeros(len(bin_sizes), dtype=np.int64), np.flatnonzero(is_categorical)
    ranks[level_ids[np.lexsort((-expected_counts[level_ids], slots[level_ids]))]] = (
        level_ids - offsets[level_ids]
    )
    is_large = (ranks < max_bins) & (expected_counts >= _MIN_EXPECTED_COUNT)

    merged_keys = slots * MAX_BINS + np.where(is_ordered, quantile_ids, 0)
    keys = np.where(
        is_missing | (is_large & ~is_ordered), -1 - np.arange(len(bin_sizes)), merged_keys
    )
    return np.unique(keys, return_inverse=True)[1]


def _compute_signal_fractions(
    bin_counts: Floats, square_sums: Floats, coarse_counts: Floats, coarse_ids: Ints
) -> Floats:
    """Return the fraction of each coarse bin's Pearson statistic that exceeds its null mean.

    It is 0 unless the statistic is significant. Uneven weights and small expected counts change its
    null distribution, so a scaled chi-squared distribution is matched to its mean and variance.
    """

    def sum_bins(terms: Floats) -> Floats:
        return np.bincount(coarse_ids, terms)

    bin_sizes, coarse_sizes = bin_counts.sum(axis=0), coarse_counts.sum(axis=0)
    rates, dispersions = coarse_counts[1] / coarse_sizes, square_sums / bin_sizes
    variances = rates * (1 - rates)
    deviations = sum_bins((bin_counts[1] - bin_sizes * rates[coarse_ids]) ** 2 / bin_sizes)
    # Without weights every dispersion is 1, and these are the degrees of freedom.
    null_means = sum_bins(dispersions) - sum_bins(square_sums) / coarse_sizes
    is_testable = (np.bincount(coarse_ids) > 1) & (variances > 0) & (null_means > 0)
    test_ids = np.flatnonzero(is_testable & (deviations > null_means * variances))

    statistics, null_means = deviations[test_ids] / variances[test_ids], null_means[test_ids]
    kurtoses = (
        np.maximum(1 / variances[test_ids] - 6, 0.0)
        * sum_bins(dispersions**3 / bin_sizes)[test_ids]
    )
    scales = sum_bins(dispersions**2)[test_ids] / sum_bins(dispersions)[test_ids]
    scales += kurtoses / (2 * null_means)
    p_values = scipy.special.chdtrc(null_means / scales, statistics / scales)
    fractions = np.zeros(len(rates))
    fractions[test_ids] = np.where(p_values < SIGNIFICANCE_LEVEL, 1 - null_means / statistics, 0.0)
    return fractions

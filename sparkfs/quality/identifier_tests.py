"""Statistical tests for identifier columns, and for their association with the label.

A string column is an identifier if nearly all its values are distinct. Quantities with a wide range
are also distinct, so an integer column is an identifier only if it has no duplicates although its
values are so dense that independent draws would collide.
"""

from typing import NamedTuple

import numpy as np
lazy import scipy.special

from sparkfs._core.arrays import Bools, Floats, Ints, compute_midpoints
from sparkfs._data.statistics import MAX_AUTO_CLASSES
from sparkfs.quality.divergence import MAX_BINS, OBSERVATIONS_PER_BIN, SIGNIFICANCE_LEVEL

MIN_DISTINCT_FRACTION = 0.9
"""Personal and geographic names have duplicates: those of 1,994 US towns are 92% distinct."""

MIN_EXPECTED_COLLISIONS = 20
"""Independent draws then have no collision with probability 2e-9. 46 consecutive ids reach it."""

_MAX_DOMINANT_FRACTION = 0.05
_NEIGHBOR_COUNT = 8
_YEAR_RANGE = (1600, 2100)


def has_no_dominant_value(dominant_count: Ints, row_count: int) -> Bools:
    """Return whether ``dominant_count`` is at most `_MAX_DOMINANT_FRACTION` of ``row_count``."""
    return dominant_count <= _MAX_DOMINANT_FRACTION * row_count


def estimate_collisions(sample: Floats, value_count: int) -> float:
    """Estimate the equal pairs among ``value_count`` integers distributed like ``sample``.

    The values of ``sample`` are distinct. Their density is a nearest-neighbor estimate, which is
    robust to gaps and outliers. Years return 0, since they are a feature of a yearly table.
    """
    values = np.sort(sample)
    if len(values) <= _NEIGHBOR_COUNT or not np.isfinite(values).all():
        return 0.0
    if _YEAR_RANGE[0] <= values[0] and values[-1] <= _YEAR_RANGE[1]:
        return 0.0
    # At a density d, the inverse of the span of k gaps is d / (k - 1) on average.
    spans = values[_NEIGHBOR_COUNT:] - values[:-_NEIGHBOR_COUNT]
    density = np.mean((_NEIGHBOR_COUNT - 1) / spans) * value_count / len(values)
    return float(value_count * density / 2)


class LabelAssociation(NamedTuple):
    measure_name: str
    strength: float
    """From 0 to 1."""


def find_label_association(
    values: Floats, label: Floats, is_categorical: bool
) -> LabelAssociation | None:
    """Test whether ``label`` differs between quantile bins of ``values``. Return None if not.

    Classes get Pearson's chi-squared test, and a continuous label the Kruskal-Wallis test.
    At `SIGNIFICANCE_LEVEL`, one unrelated id in 10,000 gets a warning.
    """
    is_present = ~np.isnan(values)
    row_count = int(is_present.sum())
    _, codes, code_counts = np.unique(label[is_present], return_inverse=True, return_counts=True)
    if len(code_counts) < 2:
        return None
    bin_count = int(np.clip(row_count // OBSERVATIONS_PER_BIN, 2, MAX_BINS))
    sorted_values = np.sort(values[is_present])
    bin_ids = np.searchsorted(sorted_values, values[is_present]) * bin_count // row_count
    if is_categorical:
        measure_name = "Cramér's V"
        statistic, label_df = _compute_chi_squared(bin_ids, codes, code_counts)
    else:
        measure_name, label_df = "rank correlation ratio", 1
        ranks = compute_midpoints(code_counts)[codes] - row_count / 2
        statistic = np.sum(np.bincount(bin_ids, ranks) ** 2 / np.bincount(bin_ids)) / ranks.var()
    if not scipy.special.chdtrc((bin_count - 1) * label_df, statistic) < SIGNIFICANCE_LEVEL:
        return None
    strength = float(statistic / row_count / min(label_df, bin_count - 1)) ** 0.5
    return LabelAssociation(measure_name, strength)


def _compute_chi_squared(bin_ids: Ints, codes: Ints, code_counts: Ints) -> tuple[float, int]:
    """Return the statistic and the class count minus 1. The rarest of many classes are pooled."""
    frequency_ranks = np.argsort(-code_counts, kind="stable").argsort()
    class_ids = np.minimum(frequency_ranks, MAX_AUTO_CLASSES)[codes]
    observed = np.zeros((bin_ids.max() + 1, class_ids.max() + 1))
    np.add.at(observed, (bin_ids, class_ids), 1.0)
    expected = np.outer(observed.sum(axis=1), observed.sum(axis=0)) / len(bin_ids)
    return float(np.sum((observed - expected) ** 2 / expected)), int(class_ids.max())

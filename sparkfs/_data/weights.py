"""Trims the largest weights, where a few rows would otherwise dominate the table.

Of n rows, at most the min(n / 20, 3 sqrt(n)) largest weights are clipped to the next largest. This
is weight trimming as in survey statistics: a small bias, for a much larger effective sample.
"""

import numpy as np

from sparkfs._core.arrays import Floats

_MIN_EFFECTIVE_SIZE_RATIO = 2.0
"""Weights are trimmed only if that multiplies the effective sample size by at least this."""


def compute_effective_size(weights: Floats) -> float:
    """Return the number of equally weighted rows whose mean is as precise (Kish 1965)."""
    return float(compute_effective_sizes(weights.sum(), weights @ weights))


def compute_effective_sizes(sums: Floats | float, square_sums: Floats | float) -> Floats:
    """Compute `compute_effective_size` from `sums` and `square_sums` of weights; 0 if empty."""
    return np.square(sums) / np.where(square_sums > 0, square_sums, np.inf)


def compute_weight_cap(weights: Floats) -> float:
    """Compute the cap from a sample of `weights`. It is infinite if they need no trimming."""
    trim_count = int(min(len(weights) / 20, 3 * np.sqrt(len(weights))))
    if not trim_count:
        return np.inf
    cap = np.sort(weights)[-1 - trim_count]
    trimmed_size = compute_effective_size(np.minimum(weights, cap))
    return (
        float(cap)
        if trimmed_size >= _MIN_EFFECTIVE_SIZE_RATIO * compute_effective_size(weights)
        else np.inf
    )

"""The unit deviances of Spark's GLM families (Jørgensen 1997)."""

import numpy as np

from sparkfs._core.arrays import Floats

MIN_MEAN = 1e-16
"""Spark's GLMs clip a mean to at least this distance from the bounds of its range."""

VARIANCE_POWERS = {"gaussian": 0.0, "poisson": 1.0, "gamma": 2.0, "binomial": None}
"""The variance of the label is its mean to this power. The binomial family has no such power."""


def compute_unit_deviances(label: Floats, mean: Floats, power: float | None) -> Floats:
    """Return the deviances of ``mean`` (models x rows), after clipping it to the family's range."""
    if power == 0:
        return (label - mean) ** 2
    mean = mean.clip(MIN_MEAN, None if power else 1 - MIN_MEAN)
    if power is None:
        return 2 * (_compute_entropy_term(label, mean) + _compute_entropy_term(1 - label, 1 - mean))
    if power == 1:
        return 2 * (_compute_entropy_term(label, mean) - label + mean)
    if power == 2:
        return 2 * (label / mean - np.log(label / mean) - 1)
    label_term = label ** (2 - power) / ((1 - power) * (2 - power))
    return 2 * (label_term + mean ** (1 - power) * (mean / (2 - power) - label / (1 - power)))


def check_label(label_column: str, low: float, high: float, power: float | None) -> None:
    """Raise ValueError if the label's range, ``low`` to ``high``, is invalid for the family."""
    if power is None:
        family, expected, actual = "binomial", "from 0 to 1", low if low < 0 else high
        is_valid = low >= 0 and high <= 1
    else:
        family = {1: "poisson", 2: "gamma"}.get(power, "tweedie")  # type: ignore[call-overload]
        expected, actual = "above 0" if power >= 2 else "of 0 or more", low
        is_valid = power == 0 or low > 0 or (low == 0 and power < 2)
    if not is_valid:
        raise ValueError(
            f"labelCol={label_column!r} holds {actual:g}, but the {family} family needs values "
            f"{expected}. Filter those rows out, or set another family: 'tweedie' with a "
            "variancePower between 1 and 2 accepts values of 0 or more, and 'gaussian' any number."
        )


def _compute_entropy_term(label: Floats, mean: Floats) -> Floats:
    """Return ``label * log(label / mean)``, or 0 where ``label`` is 0."""
    return label * (np.log(np.where(label > 0, label, 1.0)) - np.log(mean))

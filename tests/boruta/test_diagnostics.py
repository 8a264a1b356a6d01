"""Detection of entity columns and label leaks."""

import numpy as np
import pytest

from sparkfs.boruta.diagnostics import compute_explained_fraction, find_entity_columns, is_leak

ROW_COUNT = 6000


def test_entity_columns_exclude_derived_and_rounded_columns():
    rng = np.random.default_rng(0)
    age, rounded = rng.integers(18, 90, ROW_COUNT), rng.normal(size=(ROW_COUNT, 2)).round(2)
    row_level = np.c_[age, age**2, -np.log(age), age // 10, rounded, rng.random(ROW_COUNT) < 0.001]
    by_customer = np.c_[rng.normal(size=(500, 2)), rng.integers(2, size=500)].repeat(12, axis=0)
    actual = find_entity_columns(np.c_[row_level, by_customer], np.zeros(10, bool), np.arange(10))
    assert actual.tolist() == [False] * 7 + [True] * 3


rng = np.random.default_rng(0)
N = 5000
NOISE = rng.normal(size=N)
LABEL = (rng.random(N) < 0.3).astype(int)
RARE = (rng.random(N) < 0.004).astype(int)
AMOUNT = rng.lognormal(size=N) * LABEL * (rng.random(N) < 0.85)


@pytest.mark.parametrize(
    ("column", "label", "leak"),
    [
        (LABEL + 0.1 * NOISE, LABEL, True),
        (RARE + 0.1 * NOISE, RARE, True),
        (np.where(LABEL, NOISE, np.nan), LABEL, True),
        (np.where(LABEL & (NOISE > 0), NOISE, np.nan), LABEL, True),
        (AMOUNT, LABEL, True),
        (np.where(AMOUNT > 0, -AMOUNT, -999), LABEL, True),
        (np.sign(AMOUNT), LABEL, True),
        (np.where(~LABEL.astype(bool) & (NOISE > 1), np.nan, AMOUNT), LABEL, True),
        (np.where(AMOUNT > 0, 0, NOISE), LABEL, True),
        (np.where(NOISE > 1.5, AMOUNT, 0), LABEL, False),
        (np.where(NOISE > 1.5, NOISE, AMOUNT), LABEL, False),
        (np.where((RARE == 0) & (NOISE > 0), NOISE, 0), RARE, False),
        (np.zeros(N), LABEL, False),
        (LABEL + 0.5 * NOISE, LABEL, False),
        (np.arange(N) * 1.0, LABEL, False),
        (np.where((RARE == 0) & (NOISE > 0), NOISE, np.nan), RARE, False),
        (np.full(N, np.nan), LABEL, False),
        (NOISE, np.zeros(N, dtype=int), False),
    ],
)
def test_leak_detection_for_a_categorical_label(column, label, leak):
    assert is_leak(column, label, is_categorical=True) == leak


@pytest.mark.parametrize("noise", [0.1, 1.0, 3.0])
def test_explained_fraction_estimates_r_squared(noise):
    y = np.round(20 * (NOISE + noise * np.random.default_rng(1).normal(size=N))).astype(int)
    assert compute_explained_fraction(NOISE, y, is_categorical=False) == pytest.approx(
        1 / (1 + noise**2), abs=0.04
    )

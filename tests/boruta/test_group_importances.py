"""The false positive rate and the power of the test of a feature group, without Spark."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from scipy.stats import chi2

from sparkfs.boruta.binomial_test import CONFIRMED_CODE, BorutaTest
from sparkfs.boruta.group_importances import compute_group_importances
from sparkfs.boruta.rounds import run_rounds
from tests.boruta.test_forest import create_forest

WIDTHS = np.array([40, 1, *[40] * 3, *[5] * 12, *[1] * 60])
"""The first slot of each of the first two groups is informative. All others are noise."""

GROUP_IDS = np.repeat(np.arange(len(WIDTHS)), WIDTHS)


def find_confirmed_groups(seed, tested_ids=GROUP_IDS, **options):
    """Return the mask of groups with a confirmed slot, if Boruta tests ``tested_ids``."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(500, len(GROUP_IDS)))
    y = x[:, 0] + x[:, WIDTHS[0]] > rng.logistic(size=len(x))
    forest, row_sample = create_forest(x, y, seed=seed, **options)

    def run_forest(slot_indices, round_range):
        for index in round_range:
            bags = forest.compute_importances(row_sample, slot_indices, index, slice(None))
            yield sum(bags.values())

    test = BorutaTest(tested_ids[-1] + 1)
    run_rounds(Mock(), SimpleNamespace(run=run_forest), test, tested_ids)
    is_confirmed = test.decisions[tested_ids] == CONFIRMED_CODE
    return np.isin(np.arange(len(WIDTHS)), GROUP_IDS[is_confirmed])


def test_a_wide_group_is_confirmed_for_one_informative_slot_but_not_for_noise():
    is_confirmed = np.array([find_confirmed_groups(seed, tree_count=32) for seed in range(10)])
    assert is_confirmed[:, :2].all()
    noise_rates = [is_confirmed[:, 2:][:, WIDTHS[2:] == width].mean() for width in (40, 5, 1)]
    assert noise_rates[0] <= noise_rates[2]
    assert max(noise_rates) < 0.01


@pytest.mark.parametrize("width", [4, 50])
def test_the_median_threshold_is_that_of_real_shadows_of_the_same_width(width):
    """A group is confirmed if it scores a hit in most rounds, so the median decides."""
    rounds = np.random.default_rng(0).chisquare(1, size=(2000, 160))
    thresholds = [
        shadows.max()
        - compute_group_importances(np.r_[[0] * width, shadows], np.zeros(width, int))[0]
        for shadows in rounds
    ]
    expected = chi2.ppf(0.5 ** (1 / (160 * width)), 1)
    assert np.median(thresholds) == pytest.approx(expected, rel=0.06)


def test_single_slots_keep_their_importances():
    importances = np.random.default_rng(0).normal(size=200)
    actual = compute_group_importances(importances, np.array([2, 5, 9]))
    np.testing.assert_array_equal(actual, importances)

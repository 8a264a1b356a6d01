"""The association between an id and the label, against scipy."""

import numpy as np
import pytest
from scipy import stats

from sparkfs.quality.identifier_tests import find_label_association


def test_the_strength_matches_scipy():
    rng = np.random.default_rng(0)
    values = 1.0 * rng.permutation(3000)
    label, deciles = np.round(np.abs(values - 1500) / 500 + rng.normal(size=3000)), values // 300
    statistic = stats.kruskal(*(label[deciles == k] for k in range(10))).statistic
    association = find_label_association(values, label, is_categorical=False)
    assert association.strength == pytest.approx(np.sqrt(statistic / 2999))
    classes = label.clip(0, 3)
    expected = stats.contingency.association(stats.contingency.crosstab(deciles, classes).count)
    assert find_label_association(values, classes, is_categorical=True).strength == pytest.approx(
        expected
    )


@pytest.mark.parametrize("row_count", [50, 3000])
def test_an_independent_label_has_no_association(row_count):
    rng = np.random.default_rng(0)
    values = np.r_[np.nan, np.arange(row_count - 1)]
    for _ in range(50):
        for label, is_categorical in [
            (1.0 * (rng.random(row_count) < 0.02), True),
            (1.0 * rng.geometric(0.2, row_count), True),
            (rng.lognormal(0, 3, row_count), False),
        ]:
            assert find_label_association(values, label, is_categorical) is None

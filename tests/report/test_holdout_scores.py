import numpy as np
import pytest

from sparkfs._validation.metrics import AreaUnderCurve, RegressionMetric
from sparkfs.report.holdout_scores import (
    JACKKNIFE_GROUP_COUNT,
    SubsetScores,
    compute_margin_of_error,
)


@pytest.mark.parametrize("metric", [AreaUnderCurve("areaUnderROC"), RegressionMetric("r2")])
@pytest.mark.parametrize(("unit_count", "duplicate_count"), [(150, 1), (40, 5)])
def test_the_interval_covers_the_true_difference_95_times_in_100(
    metric, unit_count, duplicate_count
):
    """The two models are equally accurate. With 40 units, many jackknife groups are empty."""
    rng, covered = np.random.default_rng(0), []
    for _ in range(300):
        values = rng.normal(size=(3, unit_count)).repeat(duplicate_count, axis=1)
        group_ids = rng.integers(JACKKNIFE_GROUP_COUNT, size=unit_count).repeat(duplicate_count)
        label, effective_size = values.sum(axis=0), unit_count
        if isinstance(metric, AreaUnderCurve):
            label = 1.0 * (label > 1)
            effective_size = int(label.sum()) // duplicate_count
        scores = np.transpose(
            [
                metric.compute_score(values[:2], label, None, np.flatnonzero(group_ids != index))
                for index in range(-1, JACKKNIFE_GROUP_COUNT)
            ]
        )
        first, second = (SubsetScores(row[0], row[1:], np.empty(0)) for row in scores)
        margin = compute_margin_of_error(first, second, effective_size)
        covered.append(abs(first.overall - second.overall) <= margin)
    assert 0.92 < np.mean(covered) < 0.985


def test_one_unit_gives_an_infinite_margin():
    scores = SubsetScores(0.5, np.full(JACKKNIFE_GROUP_COUNT, 0.5), np.empty(0))
    assert compute_margin_of_error(scores, scores, 1) == np.inf

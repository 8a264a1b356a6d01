"""The metrics against scikit-learn's."""

import numpy as np
import pytest
from sklearn import metrics

from sparkfs._validation.metrics import AreaUnderCurve, Deviance, RegressionMetric


def score_merged_states(metric, output, label, weights):
    first, second = (
        metric.compute_state(output[:, i::2], label[i::2], weights[i::2]) for i in (0, 1)
    )
    return metric.finalize(first + second)


@pytest.mark.parametrize("row_count", [20_000, 100_000])
@pytest.mark.parametrize(("exact", "tolerance"), [(True, 1e-7), (False, 2e-5)])
def test_area_under_roc_with_weights_and_ties(row_count, exact, tolerance):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=row_count), rng.random(row_count) * (np.arange(row_count) % 7 > 0)
    label = 1.0 * (x + rng.logistic(size=row_count) > 1)
    rankings = np.array([x, x.round(), np.where(x > 1, np.exp(3 * x) / 1e4, 0), 0 * x])
    expected = [metrics.roc_auc_score(label, s, sample_weight=w) for s in rankings]
    actual = score_merged_states(AreaUnderCurve("areaUnderROC", exact), rankings, label, w)
    np.testing.assert_allclose(actual, expected, atol=tolerance)


@pytest.mark.parametrize("exact", [True, False])
def test_area_under_pr_starts_at_the_first_precision_and_needs_a_positive(exact):
    metric, label = AreaUnderCurve("areaUnderPR", exact), np.array([1.0, 0, 1, 0])
    rankings = np.array([[4.0, 3, 2, 1], [-1, -1, -2, -3]])
    expected = [1 / 2 + (1 / 2 + 2 / 3) / 4, 1 / 4 + (1 / 2 + 2 / 3) / 4]
    np.testing.assert_allclose(metric.compute_score(rankings, label, None), expected)
    assert np.isnan(metric.compute_score(rankings, 0 * label, None)).all()


@pytest.mark.parametrize("power", [0, 1, 1.5, 2, 3])
def test_deviance(power):
    rng = np.random.default_rng(0)
    label, w = rng.poisson(2, 200) + 0.5 * (power >= 2), rng.random(200)
    mean = rng.gamma(2, size=(1, 200))
    expected = metrics.mean_tweedie_deviance(label, mean[0], sample_weight=w, power=power)
    assert score_merged_states(Deviance("deviance", power), mean, label, w) == pytest.approx(
        [expected]
    )


def test_r2_of_a_label_far_from_zero():
    rng = np.random.default_rng(0)
    label, w = rng.integers(0, 100, 200).astype(float), rng.random(200)
    output = label + rng.integers(-20, 20, (1, 200))
    actual = score_merged_states(
        RegressionMetric("r2", center=1e12), output + 1e12, label + 1e12, w
    )
    assert actual == pytest.approx([metrics.r2_score(label, output[0], sample_weight=w)])

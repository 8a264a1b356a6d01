"""Tests of AutoSelector's default model, against scikit-learn's histogram boosting."""

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import log_loss, r2_score

from sparkfs._core.arrays import hash_keys
from sparkfs._models.tree.base import ColumnSpec, FeatureMatrix, Targets
from sparkfs._models.tree.newton_boosting import NewtonBoosting

TRAINING_ROW_COUNT, BIN_COUNT = 4000, 32


def fit_and_predict(learner, codes, label, level_counts=(), weights=None):
    """Fit on the first rows of ``codes`` (columns x rows), and predict the others."""
    level_counts = [*level_counts, *[0] * (len(codes) - len(level_counts))]
    codes = codes.astype(np.min_scalar_type(codes.max()))
    training_codes, test_codes = map(np.copy, np.split(codes, [TRAINING_ROW_COUNT], axis=1))
    bin_counts = np.array([count or BIN_COUNT for count in level_counts])
    matrix = FeatureMatrix(training_codes, list(map(ColumnSpec, level_counts)), bin_counts)
    keys = hash_keys(np.arange(TRAINING_ROW_COUNT, dtype=np.uint64), 0)
    targets = Targets(1.0 * label[:TRAINING_ROW_COUNT], keys, weights)
    model = learner.fit(matrix, np.arange(len(codes)), targets)
    return model.predict(test_codes), model


@pytest.mark.parametrize("class_count", [0, 2, 6])
def test_scores_as_well_as_scikit_learn(class_count):
    rng = np.random.default_rng(class_count)
    codes = rng.integers(BIN_COUNT, size=(6, 2 * TRAINING_ROW_COUNT))
    x = codes / BIN_COUNT - 0.5
    label = 4 * x[0] + 12 * x[1] * x[2] + np.sin(9 * x[3]) + rng.normal(size=x.shape[1]) / 2
    if class_count:
        label = np.searchsorted(np.quantile(label, np.arange(1, class_count) / class_count), label)
    learner = NewtonBoosting(class_count, tree_count=160, max_depth=5)
    raw_predictions, _ = fit_and_predict(learner, codes, label)

    model_class = HistGradientBoostingClassifier if class_count else HistGradientBoostingRegressor
    (training_x, test_x), (training_y, test_y) = np.split(codes.T, 2), np.split(label, 2)
    reference = model_class(max_depth=5, random_state=0).fit(training_x, training_y)
    if class_count:
        loss = log_loss(test_y, learner.compute_probabilities(raw_predictions).T)
        assert loss < 1.1 * log_loss(test_y, reference.predict_proba(test_x))
    else:
        assert r2_score(test_y, raw_predictions[0]) > reference.score(test_x, test_y) - 0.02


def test_many_levels_are_learned_if_they_matter_and_not_overfitted_if_not():
    rng = np.random.default_rng(0)
    codes = rng.integers([[300], [300], [BIN_COUNT]], size=(3, 2 * TRAINING_ROW_COUNT))
    signal = rng.normal(size=300)[codes[0]] + codes[2] / 10
    label = signal + rng.normal(size=len(signal))
    predictions, model = fit_and_predict(NewtonBoosting(0, 50, 3), codes, label, [300, 300])
    test_label, test_signal = label[TRAINING_ROW_COUNT:], signal[TRAINING_ROW_COUNT:]
    assert r2_score(test_label, predictions[0]) > r2_score(test_label, test_signal) - 0.06
    assert model.compute_importances()[1] < 0.05


def test_weights_set_the_mean_and_their_scale_is_irrelevant():
    rng = np.random.default_rng(0)
    codes, label = rng.integers(2, size=(2, 2 * TRAINING_ROW_COUNT))
    weights = 1.0 + 3 * label[:TRAINING_ROW_COUNT]
    learner = NewtonBoosting(2, 50, 2)
    predictions, scaled_predictions = (
        fit_and_predict(learner, codes[None], label, weights=weights * scale)[0]
        for scale in (1, 2.0**-20)
    )
    np.testing.assert_allclose(learner.compute_probabilities(predictions)[1], 0.8, atol=0.02)
    np.testing.assert_allclose(scaled_predictions, predictions)

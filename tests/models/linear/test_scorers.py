"""The fast scorers against scikit-learn, subset by subset."""

import itertools
import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.special import expit
from sklearn import linear_model, metrics
from sklearn.base import clone

from sparkfs._models.linear.families import Binomial, compute_log_losses
from sparkfs._validation.metrics import AreaUnderCurve, ClassMetric, LogLoss, RegressionMetric
from sparkfs._validation.scorer import Moves
from tests.models.linear.scorers import FOLDS, GAUSSIAN, create_batch, create_design, create_scorer

LARGE_TABLE_FOLDS = replace(FOLDS, effective_size=10**9)
# Candidates: a number, its double, a pair of numbers, four levels, and a constant.
DESIGN = create_design([1, 1, 2, 1, 1], {4: 4})
EXACT_LOGISTIC = linear_model.LogisticRegression(
    alpha=0, solver="newton-cholesky", tol=1e-10, fit_intercept=False
)
ERRORS = {
    "rmse": metrics.root_mean_squared_error,
    "r2": metrics.r2_score,
    "mae": metrics.mean_absolute_error,
}
subsets = st.frozensets(st.integers(0, 4))


def generate_batch(seed, binary, row_count=300):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 6))
    x[:, 1], x[:, 4], x[:, 5] = 2 * x[:, 0], rng.integers(0, 4, row_count), 0.3
    y = x[:, 0] + x[:, 2] + x[:, 4] % 2 + rng.logistic(size=row_count)
    x[:, 3] += 1e4
    return create_batch(x, 1.0 * (y > 0) if binary else y)


def create_least_squares_scorer(batch, metric="rmse"):
    return create_scorer(batch, DESIGN, GAUSSIAN, RegressionMetric(metric))


def create_logistic_scorer(batch, metric, folds=FOLDS):
    kind = {"logLoss": LogLoss, "areaUnderROC": AreaUnderCurve}.get(metric, ClassMetric)
    return create_scorer(batch, DESIGN, Binomial(threshold=0.5), kind(metric), folds=folds)


def compute_log_loss(fitted, x, y):
    return metrics.log_loss(y, fitted.predict_proba(x))


def compute_expected(batch, subset, model, score):
    one_hot = np.eye(4)[batch.values[:, 4].astype(int)]
    x = np.c_[batch.values[:, :4], one_hot, batch.values[:, 5]][:, DESIGN.get_columns(subset)]
    u, s, _ = np.linalg.svd(np.c_[x - x.mean(axis=0), np.ones(len(x))], full_matrices=False)
    x, y = u[:, s > 1e-8] * 10, batch.label
    held_out = [batch.roles["fold"] == fold for fold in range(3)]
    return [score(model.fit(x[~h], y[~h]), x[h], y[h]) for h in held_out]


def assert_moves_match(scorer, batch, base, model, score, tolerance):
    for moves in (Moves(base, m) for m in ((), sorted(base), sorted(set(range(5)) - base))):
        expected = [compute_expected(batch, subset, model, score) for subset in moves.subsets]
        np.testing.assert_allclose(scorer.score([moves]), expected, atol=tolerance)


@settings(max_examples=30)
@given(st.integers(0, 1000), subsets, st.sampled_from(list(ERRORS)))
def test_least_squares_moves_match_scikit_learn(seed, base, metric):
    batch, compute_error = generate_batch(seed, binary=False), ERRORS[metric]
    model = linear_model.LinearRegression(fit_intercept=False)
    scorer = create_least_squares_scorer(batch, metric=metric)
    assert_moves_match(
        scorer, batch, base, model, lambda m, x, y: compute_error(y, m.predict(x)), 1e-9
    )


@settings(max_examples=20)
@given(st.integers(0, 1000), subsets)
def test_logistic_moves_match_scikit_learn(seed, base):
    batch = generate_batch(seed, binary=True)
    assert_moves_match(
        create_logistic_scorer(batch, "logLoss"),
        batch,
        base,
        EXACT_LOGISTIC,
        compute_log_loss,
        1e-5,
    )


def test_the_series_for_the_log_loss_hold_at_any_margin():
    margin = np.r_[0, np.geomspace(1e-12, 1e300, 2000), np.linspace(0, 50, 2000)]
    margin = np.r_[margin, -margin]
    for label in (0.0, 1.0):
        losses, residuals = compute_log_losses(margin[:, None].copy(), np.r_[label], np.r_[2.0])
        expected = 2 * np.logaddexp(0, margin * (1 - 2 * label))
        np.testing.assert_allclose(losses, expected, rtol=1e-11, atol=1e-16)
        np.testing.assert_allclose(residuals[:, 0], 2 * (expit(margin) - label), atol=1e-12)


def test_the_looser_tolerance_of_a_large_table_keeps_the_scores():
    batch, base = generate_batch(0, binary=True, row_count=120_000), frozenset({3})
    scorer = create_logistic_scorer(batch, "logLoss", LARGE_TABLE_FOLDS)
    assert_moves_match(scorer, batch, base, EXACT_LOGISTIC, compute_log_loss, 1e-5)


@pytest.mark.parametrize("metric", ["logLoss", "areaUnderROC"])
@pytest.mark.parametrize("seed", range(5))
def test_duplicate_or_constant_column_does_not_change_scores(seed, metric):
    batch = generate_batch(seed, binary=True, row_count=3000)
    scorer = create_logistic_scorer(batch, metric, LARGE_TABLE_FOLDS)
    for base, moves in (({0, 2, 3}, [1, 4]), ({0, 1, 2, 3, 4}, [0, 1, 4])):
        before = scorer.score([Moves(frozenset(base))])[0]
        after = scorer.score([Moves(frozenset(base), moves)])
        np.testing.assert_allclose(after, [before] * len(moves), rtol=1e-11)


def test_logistic_recovers_when_a_separating_column_is_removed():
    batch = generate_batch(0, binary=True)
    batch.values[:, 1] = batch.label + 0.1 * batch.values[:, 2]
    scorer, all_candidates = create_logistic_scorer(batch, "logLoss"), frozenset(range(5))
    assert scorer.score([Moves(all_candidates)]).max() < 1e-4
    expected = create_logistic_scorer(batch, "logLoss").score([Moves(all_candidates - {1})])
    np.testing.assert_allclose(scorer.score([Moves(all_candidates, [1])]), expected, atol=1e-4)


def compute_expected_jackknife(batch, subset, model, score):
    """Return jackknife scores. Folds are scored in order, which determines the groups."""
    fold_groups = iter(
        [FOLDS.assign_jackknife_groups(batch)[batch.roles["fold"] == fold] for fold in range(3)]
    )

    def score_jackknife(fitted, x, y):
        groups = next(fold_groups)
        return [
            score(fitted, x[groups != b], y[groups != b])
            for b in range(FOLDS.jackknife_group_count)
        ]

    return compute_expected(batch, subset, model, score_jackknife)


@pytest.mark.parametrize("narrow", [True, False])
@pytest.mark.parametrize("metric", list(ERRORS))
def test_least_squares_jackknife_matches_scikit_learn(metric, narrow, monkeypatch):
    monkeypatch.setattr("sparkfs._models.linear.least_squares._MAX_JACKKNIFE_BYTES", 10**9 * narrow)
    batch = generate_batch(0, binary=False)
    model = linear_model.LinearRegression(fit_intercept=False)
    for subset in map(frozenset, [(), (0, 1, 2, 3)]):
        expected = compute_expected_jackknife(
            batch, subset, model, lambda m, x, y: ERRORS[metric](y, m.predict(x))
        )
        actual = create_least_squares_scorer(batch, metric=metric).score_jackknife(subset)
        np.testing.assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.parametrize(
    ("metric", "score"),
    [
        ("logLoss", compute_log_loss),
        ("areaUnderROC", lambda m, x, y: metrics.roc_auc_score(y, m.decision_function(x))),
        ("accuracy", lambda m, x, y: m.score(x, y)),
    ],
)
def test_logistic_jackknife_matches_scikit_learn(metric, score):
    batch, subset = generate_batch(0, binary=True), frozenset({0, 2, 3})
    expected = compute_expected_jackknife(batch, subset, EXACT_LOGISTIC, score)
    np.testing.assert_allclose(
        create_logistic_scorer(batch, metric).score_jackknife(subset), expected, 1e-4
    )


@pytest.mark.parametrize("binary", [False, True])
def test_per_group_scores_of_several_steps_match_scikit_learn(binary):
    batch = generate_batch(0, binary)
    steps = [Moves(frozenset()), Moves(frozenset({0}), [3, 2]), Moves(frozenset({0, 2, 3}), [2])]
    model = EXACT_LOGISTIC if binary else linear_model.LinearRegression(fit_intercept=False)
    score = compute_log_loss if binary else lambda m, x, y: ERRORS["rmse"](y, m.predict(x))

    def compute_group_scores(subset):
        fold_groups = iter(
            [FOLDS.assign_jackknife_groups(batch)[batch.roles["fold"] == fold] for fold in range(3)]
        )

        def score_groups(fitted, x, y):
            groups = next(fold_groups)
            return [
                score(fitted, x[groups == b], y[groups == b])
                for b in range(FOLDS.jackknife_group_count)
            ]

        return np.ravel(compute_expected(batch, subset, model, score_groups))

    expected = [compute_group_scores(subset) for moves in steps for subset in moves.subsets]
    subset_scorer = (
        create_logistic_scorer(batch, "logLoss") if binary else create_least_squares_scorer(batch)
    )
    np.testing.assert_allclose(subset_scorer.score(steps, is_per_group=True), expected, atol=1e-4)


@pytest.mark.parametrize("binary", [False, True])
def test_refits_match_fits_without_each_candidate(binary):
    batch, subset = generate_batch(0, binary), frozenset({0, 2, 3})
    model = EXACT_LOGISTIC if binary else linear_model.LinearRegression(fit_intercept=False)
    metric = compute_log_loss if binary else lambda m, x, y: ERRORS["rmse"](y, m.predict(x))
    subsets = [subset, *(subset - {candidate} for candidate in sorted(subset))]
    expected = [compute_expected(batch, refit_subset, model, metric) for refit_subset in subsets]
    subset_scorer = (
        create_logistic_scorer(batch, "logLoss") if binary else create_least_squares_scorer(batch)
    )
    np.testing.assert_allclose(
        subset_scorer.score_refits(subset), expected, rtol=0.02 if binary else 1e-7
    )


def test_sparse_columns_are_pickled_compactly_and_losslessly():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(500, 200)) * (rng.random((500, 200)) < 0.01)
    columns = create_design([1] * 200).build_matrix(values, np.zeros(200))
    pickled = pickle.dumps(columns)
    assert len(pickled) < values.nbytes / 10
    np.testing.assert_array_equal(pickle.loads(pickled).take_numeric(np.arange(200)), values.T)


def generate_term_counts(rng, row_count=600, width=300):
    """Return counts of rare terms, with a common one, a number far from 0 and a constant."""
    x = rng.poisson(0.02, (row_count, width)).astype(float)
    x[:, 0], x[:, 1], x[:, 2] = rng.poisson(1, row_count), 1e6 + rng.normal(size=row_count), 3.0
    x[:, 3] = 0.0
    return x


@pytest.mark.parametrize("as_array", [np.asarray, sparse.csr_array])
def test_sparse_columns_multiply_as_dense_ones(as_array):
    rng = np.random.default_rng(0)
    x, weights = generate_term_counts(rng, width=12), rng.random(600) * (rng.random(600) < 0.7)
    x[:, 5], x[:, 11] = -x[:, 5], rng.integers(3, size=600)
    center = np.r_[0, 1e6, np.zeros(8), 0.5]
    columns = create_design([1] * 12, {11: 3}).build_matrix(as_array(x), center)
    dense = np.c_[x[:, :11] - center, np.eye(3)[x[:, 11].astype(int)], np.ones(600)]
    assert len(columns.dense_values) == 5

    weighted_rows = dense[weights > 0]
    expected = (
        weights @ dense,
        weights @ dense**2,
        weighted_rows.min(axis=0),
        weighted_rows.max(axis=0),
    )
    np.testing.assert_allclose(columns.summarize(weights), expected)
    shared, added = np.array([0, 4, 11, 12, 13, 14]), np.array([[5], [1], [3]])
    model_matrices = np.array([dense[:, np.r_[shared, column]] for column in added])
    slopes, residuals = rng.normal(size=(3, 7)), rng.normal(size=(3, 600))
    margins = columns.multiply(shared, added, slopes)
    gradients = columns.project(shared, added, residuals)
    np.testing.assert_allclose(margins, np.einsum("mik,mk->mi", model_matrices, slopes))
    np.testing.assert_allclose(gradients, np.einsum("mik,mi->mk", model_matrices, residuals))
    gram = columns.compute_gram(shared[:2], np.arange(15), weights)
    np.testing.assert_allclose(gram, dense[:, shared[:2]].T * weights @ dense)


@pytest.mark.parametrize("metric", ["rmse", "mae", "logLoss"])
def test_hashed_text_scores_as_in_scikit_learn(metric):
    rng = np.random.default_rng(1)
    x, weights = generate_term_counts(rng), 1 + rng.random(600)
    y = x[:, 0] + x[:, 4:8].sum(axis=1) + rng.normal(size=600)
    family = GAUSSIAN
    scorer_metric = RegressionMetric(metric)
    model = linear_model.LinearRegression()
    if metric == "logLoss":
        y = 1.0 * (y + 2 * rng.normal(size=600) > 1)
        family = Binomial()
        scorer_metric = LogLoss(metric)
        model = clone(EXACT_LOGISTIC).set_params(fit_intercept=True)
    compute_reference_metric = ERRORS.get(metric, metrics.log_loss)
    subset_scorer = create_scorer(
        create_batch(x, y, fit_weight=weights), create_design([1] * 300), family, scorer_metric
    )
    scores = subset_scorer.score([Moves(frozenset([0, 1, 4]), [5, 6])])

    x[:, 1] -= 1e6
    for (index, added), fold in itertools.product(enumerate([5, 6]), range(3)):
        held_out, columns = np.arange(600) % 3 == fold, x[:, [0, 1, 4, added]]
        model.fit(columns[~held_out], y[~held_out], weights[~held_out])
        predicted = getattr(model, "predict_proba", model.predict)(columns[held_out])
        assert scores[index, fold] == pytest.approx(
            compute_reference_metric(y[held_out], predicted), rel=1e-4
        )

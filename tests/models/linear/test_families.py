"""GLMs, penalties and many-level strings against statsmodels and scikit-learn."""

import itertools
import warnings
from dataclasses import replace

import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import linear_model, metrics

from sparkfs._models.linear import coordinate_descent
from sparkfs._models.linear.families import Binomial, GlmFamily, Multinomial
from sparkfs._models.linear.glm import WarmStarts
from sparkfs._models.linear.links import LINKS, Power
from sparkfs._models.linear.penalty import Objective
from sparkfs._models.linear.training import TrainingData
from sparkfs._validation.metrics import Deviance, LogLoss, RegressionMetric
from sparkfs._validation.scorer import Moves
from tests.models.linear.scorers import GAUSSIAN, create_batch, create_design, create_scorer

links, families = sm.families.links, sm.families
STEPS = [
    Moves(frozenset()),
    Moves(frozenset({0}), [1, 2, 3]),
    Moves(frozenset({0, 1, 2, 3}), [0, 2, 3]),
    Moves(frozenset({2, 3}), [0, 1]),
]


def create_table(seed, row_count=900, level_count=4):
    """Return two numeric and two string columns, their design, dense forms, signal and RNG."""
    rng = np.random.default_rng(seed)
    x = np.c_[
        rng.normal(size=(row_count, 2)),
        np.arange(row_count) // 3 % level_count,
        rng.integers(0, 3, row_count),
    ]
    x[:, 1] = 50 * (x[:, 1] + x[:, 0]) + 300
    signal = 0.6 * x[:, 0] + 0.5 * (x[:, 2] % 2) - 0.3 * (x[:, 3] == 1)
    dense = [
        x[:, :1],
        x[:, 1:2],
        np.eye(level_count)[x[:, 2].astype(int)],
        np.eye(3)[x[:, 3].astype(int)],
    ]
    return x, create_design([1, 1, 1, 1], {2: level_count, 3: 3}), dense, signal, rng


def assert_scores_match(subset_scorer, dense, fit_and_score, tolerance, steps=STEPS):
    fold, expected = np.arange(len(dense[0])) % 3, []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for subset in (subset for moves in steps for subset in moves.subsets):
            x = np.hstack([np.zeros((len(fold), 1)), *(dense[c] for c in sorted(subset))])
            expected.append([fit_and_score(x, fold != f, fold == f) for f in range(3)])
    np.testing.assert_allclose(
        np.vstack([subset_scorer.score([m]) for m in steps]), expected, tolerance
    )


@pytest.mark.parametrize(
    ("power", "link", "reference_link"),
    [
        (1.0, LINKS["log"], links.Log()),
        (1.0, LINKS["sqrt"], links.Sqrt()),
        (1.0, LINKS["identity"], links.Identity()),
        (2.0, LINKS["inverse"], links.InversePower()),
        (2.0, LINKS["log"], links.Log()),
        (1.5, LINKS["log"], links.Log()),
        (1.5, Power(-0.5), links.Power(-0.5)),
        (0.0, LINKS["log"], links.Log()),
        (None, LINKS["logit"], links.Logit()),
        (None, LINKS["probit"], links.Probit()),
        (None, LINKS["cloglog"], links.CLogLog()),
    ],
)
def test_glms_with_weights_and_an_offset(power, link, reference_link):
    x, design, dense, signal, rng = create_table(0)
    w, offset = rng.integers(1, 4, len(x)).astype(float), rng.random(len(x)) / 50
    if power is None:
        y = rng.binomial(w.astype(int), 1 / (1 + np.exp(-signal))) / w
    else:
        y = rng.poisson(6 * np.exp(signal / 4)) + 0.5 * (power in (0, 2))
    batch = create_batch(x, y, offset=offset, fit_weight=w, score_weight=w)
    subset_scorer = create_scorer(
        batch, design, GlmFamily.from_link(power, link), Deviance("", power), Objective("irls")
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        family = (
            families.Binomial(reference_link)
            if power is None
            else families.Tweedie(reference_link, power)
        )

    def compute_expected(x, train, test):
        u, s, _ = np.linalg.svd(np.c_[x, np.ones(len(x))], full_matrices=False)
        x = u[:, s > 1e-8]
        model = sm.GLM(y[train], x[train], family, offset[train], var_weights=w[train])
        mean = model.fit(tol=1e-12).predict(x[test], offset=offset[test])
        return family.deviance(y[test], mean, w[test]) / w[test].sum()

    assert_scores_match(subset_scorer, dense, compute_expected, 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("level_count", [4, 70])
@pytest.mark.parametrize(
    ("class_count", "reg_param", "l1_ratio"),
    [(2, 0.01, 0.0), (2, 0.01, 0.5), (2, 0.02, 1.0), (4, 0.01, 0.0), (4, 0.02, 0.5)],
)
def test_penalized_logistic_regression(level_count, class_count, reg_param, l1_ratio):
    x, design, dense, signal, rng = create_table(1, 630, level_count)
    y = np.digitize(2 * signal + rng.logistic(size=len(x)), [0, 1, 3][: class_count - 1]).astype(
        float
    )
    family = Binomial() if class_count == 2 else Multinomial(class_count)
    subset_scorer = create_scorer(
        create_batch(x, y), design, family, LogLoss(""), Objective("l-bfgs", reg_param, l1_ratio)
    )

    def compute_expected(x, train, test):
        x = (x - x.mean(axis=0)) / np.maximum(x[train].std(axis=0, ddof=1), 1e-9)
        solver, c = "saga" if l1_ratio else "newton-cholesky", 1 / (reg_param * train.sum())
        model = linear_model.LogisticRegression(
            alpha=1 / c, l1_ratio=l1_ratio, solver=solver, tol=1e-6
        )
        # Before scikit-learn 1.8, the default penalty ignores l1_ratio.
        if l1_ratio and model.get_params().get("penalty") == "l2":
            model.set_params(penalty="elasticnet")
        if not x.any():
            return metrics.log_loss(
                y[test], [np.bincount(y[train].astype(int)) / train.sum()] * 210
            )
        fitted = model.set_params(max_iter=2000, random_state=0).fit(x[train], y[train])
        return metrics.log_loss(y[test], fitted.predict_proba(x[test]))

    assert_scores_match(subset_scorer, dense, compute_expected, 1e-4, STEPS[1:3])


@settings(max_examples=12)
@given(st.integers(0, 99), st.sampled_from([4, 70]), st.sampled_from([0, 0.3, 1]), st.booleans())
def test_penalized_least_squares(seed, level_count, l1_ratio, moments):
    x, design, dense, signal, rng = create_table(seed, 630, level_count)
    y, objective = 1e3 + 3 * signal + rng.normal(size=len(x)), Objective("normal", 0.05, l1_ratio)
    subset_scorer = create_scorer(
        create_batch(x, y), design, GAUSSIAN, RegressionMetric("mse"), objective, moments=moments
    )

    def compute_expected(x, train, test):
        x, deviation = x / np.maximum(x[train].std(axis=0), 1e-9), y[train].std()
        model = linear_model.ElasticNet(
            0.05 / deviation, l1_ratio=l1_ratio, tol=1e-12, max_iter=9999
        )
        model = model if l1_ratio else linear_model.Ridge(0.05 / deviation * train.sum())
        predicted = model.fit(x[train], y[train] / deviation).predict(x[test]) * deviation
        return metrics.mean_squared_error(y[test], predicted)

    assert_scores_match(subset_scorer, dense, compute_expected, 1e-6 if moments else 1e-4)


def test_weak_lasso_on_many_levels_converges_in_few_sweeps(monkeypatch):
    """The levels are collinear with the intercept, which slows plain coordinate descent."""
    rng = np.random.default_rng(0)
    codes = (70 * rng.random(900) ** 2).astype(int)
    y = 5 + rng.exponential(size=70)[codes] + rng.normal(size=900)
    x = np.c_[codes, rng.normal(size=900) + y]

    def compute_scores():
        objective, metric = Objective("normal", 1e-4, 1.0), RegressionMetric("mse")
        subset_scorer = create_scorer(
            create_batch(x, y), create_design([1, 1], {0: 70}), GAUSSIAN, metric, objective
        )
        return subset_scorer.score([Moves(frozenset([0]), [1])])

    converged = compute_scores()
    # Only the interpreted kernel reads the patched _MAX_SWEEPS.
    monkeypatch.setattr(
        coordinate_descent, "_run_descent", coordinate_descent._run_descent._run_interpreted
    )
    monkeypatch.setattr(coordinate_descent, "_MAX_SWEEPS", 200)
    np.testing.assert_allclose(compute_scores(), converged, rtol=1e-6)


def test_many_levels_without_a_penalty_take_no_large_decomposition(monkeypatch):
    x, design, dense, signal, rng = create_table(0, 1800, 150)
    y, sizes, eigh = signal + rng.normal(size=len(x)), [], np.linalg.eigh
    monkeypatch.setattr(np.linalg, "eigh", lambda a: sizes.append(a.shape[-1]) or eigh(a))

    def compute_expected(x, train, test):
        predicted = linear_model.LinearRegression().fit(x[train], y[train]).predict(x[test])
        return metrics.mean_squared_error(y[test], predicted)

    for moments in (True, False):
        subset_scorer = create_scorer(
            create_batch(x, y), design, GAUSSIAN, RegressionMetric("mse"), moments=moments
        )
        assert_scores_match(subset_scorer, dense, compute_expected, 1e-7)
    assert 0 < max(sizes) < 10


@pytest.mark.parametrize("family", [GAUSSIAN, Binomial(), Multinomial(2)])
def test_a_column_that_the_lasso_leaves_at_zero_gains_nothing(family):
    x, _, _, signal, rng = create_table(0)
    x = np.c_[x[:, 0], x[:, 0], rng.normal(size=len(x))]
    batch, metric = create_batch(x, 1.0 * (signal + rng.logistic(size=len(x)) > 0)), LogLoss("")
    metric = RegressionMetric("mse") if family == GAUSSIAN else metric
    subset_scorer = create_scorer(
        batch, create_design([1, 1, 1]), family, metric, Objective("l-bfgs", 0.06, 1.0)
    )
    null_scores, base_scores = subset_scorer.score([Moves(frozenset()), Moves(frozenset({0}))])
    assert (base_scores < null_scores).all()
    np.testing.assert_allclose(
        subset_scorer.score([Moves(frozenset({0}), [1, 2])]), [base_scores] * 2, 1e-11
    )


def test_a_class_that_no_row_has_changes_nothing():
    x, design, _, signal, rng = create_table(0)
    y = 1.0 * (signal + rng.logistic(size=len(x)) > 0)
    expected = create_scorer(create_batch(x, y), design, Binomial(), LogLoss("")).score(STEPS)
    actual = create_scorer(create_batch(x, 2 * y), design, Multinomial(3), LogLoss("")).score(STEPS)
    np.testing.assert_allclose(actual, expected, 1e-4)


def test_warm_starts_from_a_sample_give_the_same_scores():
    x, design, _, signal, rng = create_table(0, 90_000)
    batch = create_batch(x, 1.0 * (signal + rng.logistic(size=len(x)) > 0))
    starts = WarmStarts("abcd", {})
    create_scorer(
        batch.select_rows(slice(30_000)), design, Binomial(), LogLoss(""), warm_starts=starts
    ).score(STEPS)
    expected = create_scorer(batch, design, Binomial(), LogLoss("")).score(STEPS)
    actual = create_scorer(batch, design, Binomial(), LogLoss(""), warm_starts=starts).score(STEPS)
    np.testing.assert_allclose(actual, expected, 1e-6)


@pytest.mark.parametrize(("rejected_pass_count", "converges"), [(9, True), (1000, False)])
def test_exhausted_backtracking_is_not_convergence(monkeypatch, rejected_pass_count, converges):
    """Every step overshoots for some passes. The fit must then resume, or report the failure."""
    x, design, _, signal, rng = create_table(0)
    batch = create_batch(x, 1.0 * (signal + rng.logistic(size=len(x)) > 0))
    steps = [Moves(frozenset(), [0, 1])]
    expected = create_scorer(batch, design, Binomial(), LogLoss("")).score(steps)
    reports, pass_numbers, compute_losses = [], itertools.count(), TrainingData.compute_losses

    def compute_inflated_losses(training, proposals):
        increase = 1e6 * (next(pass_numbers) < rejected_pass_count)
        losses = compute_losses(training, proposals)
        return [replace(entry, loss=entry.loss + increase) for entry in losses]

    subset_scorer = create_scorer(
        batch, design, Binomial(), LogLoss(""), on_unconverged=lambda: reports.append(1)
    )
    subset_scorer.score([Moves(frozenset())])
    monkeypatch.setattr(TrainingData, "compute_losses", compute_inflated_losses)
    actual = subset_scorer.score(steps)
    assert (np.allclose(actual, expected, 1e-4), not reports) == (converges, converges)


@pytest.mark.parametrize("seed", range(4))
def test_fits_that_separate_a_tiny_class_converge(seed):
    x, warnings = np.random.default_rng(seed).normal(size=(3000, 6)), []
    x[:3, 0] += 3
    batch, base = create_batch(x, 1.0 * (np.arange(len(x)) < 3)), frozenset()
    options = {"on_unconverged": lambda: warnings.append(1)}
    subset_scorer = create_scorer(batch, create_design([1] * 6), Binomial(), LogLoss(""), **options)
    for added in range(5):
        assert np.isfinite(subset_scorer.score([Moves(base, range(added, 6))])).all()
        base |= {added}
    assert not warnings

"""Information value and PSI on arrays: against the formula, the population's value, and noise."""

import numpy as np
import pytest
from scipy import special

from sparkfs.quality.binning import HistogramBins, HistogramBuilder
from sparkfs.quality.columns import SparseColumns


def compute_divergences(values, groups, categorical=False, weights=None, reference=None):
    """Return the divergence of each column of ``values`` between groups 0 and 1."""
    values = np.reshape(values, (len(groups), -1)).astype(float)
    columns = SparseColumns.from_dense(values, {} if weights is None else {"weight": weights})
    reference = np.ones(len(groups), dtype=bool) if reference is None else reference
    bins = HistogramBins.from_sample(
        columns.sort_values(), reference, np.full(columns.width, categorical)
    )
    builder = HistogramBuilder(bins, 2, has_frequency_weights=not (columns.weights % 1).any())
    builder.add_rows(columns, groups.astype(np.int64))
    return next(builder.build_histograms().compare_groups(bins)).divergences


def apply_formula(first, second):
    p, q = first / first.sum(), second / second.sum()
    return np.sum((p - q) * np.log(p / q))


@pytest.mark.parametrize("categorical", [False, True])
def test_counts_as_weights_equal_the_expanded_rows(categorical):
    rng = np.random.default_rng(0)
    values = np.column_stack([rng.integers(k, size=400) for k in (3, 12, 40, 300)])
    groups, counts = rng.random(400) < 0.2, rng.integers(1, 60, 400)
    expanded = np.repeat(np.arange(400), counts)
    np.testing.assert_allclose(
        compute_divergences(values, groups, categorical, 1.0 * counts),
        compute_divergences(values[expanded], groups[expanded], categorical),
    )


def test_fractional_weights_are_scale_invariant():
    rng = np.random.default_rng(0)
    values, weights = rng.integers(40, size=3000), rng.uniform(0.5, 2, 3000)
    groups = rng.random(3000) < 0.1 + 0.3 * (values % 2)
    small, large = (compute_divergences(values, groups, True, weights * k) for k in (1e-6, 1e6))
    assert small == pytest.approx(large)
    assert small > 0.3


@pytest.mark.parametrize("codes", [(-9, -8), (998, 999)])
def test_special_codes_beside_a_continuous_range_have_their_own_bins(codes):
    rng = np.random.default_rng(0)
    kind = rng.choice(3, 50_000, p=[0.94, 0.03, 0.03])
    groups = rng.random(len(kind)) < np.array([0.1, 0.19, 0.01])[kind]
    values = np.choose(kind, [rng.normal(size=len(kind)), *codes])
    expected = apply_formula(np.bincount(kind[groups]), np.bincount(kind[~groups]))
    assert compute_divergences(values, groups) == pytest.approx(expected, abs=0.006)


@pytest.mark.parametrize("level_count", [200, 900, 5000])
def test_high_cardinality_noise_has_low_divergence(level_count):
    rng = np.random.default_rng(level_count)
    values, groups = rng.integers(level_count, size=(10_000, 20)), rng.random(10_000) < 0.03
    assert compute_divergences(values, groups, True).max() < 0.01


@pytest.mark.parametrize("level_count", [30, 200, 900])
def test_a_signal_of_many_levels_gets_about_its_population_value(level_count):
    rng = np.random.default_rng(level_count)
    rates = special.expit(-2 + 0.7 * rng.normal(size=level_count))
    values = rng.integers(level_count, size=40_000)
    actual = compute_divergences(values, rng.random(len(values)) < rates[values], True)
    assert actual == pytest.approx(apply_formula(rates, 1 - rates), rel=0.2)


def test_a_u_shape_is_detected_with_few_events():
    rng = np.random.default_rng(0)
    values = rng.normal(size=3000)
    groups = rng.random(3000) < np.where(np.abs(values) > 1.3, 0.08, 0.005)
    assert groups.sum() < 90
    assert compute_divergences(values, groups) > 1


@pytest.mark.parametrize(("level_count", "row_count"), [(30, 500), (300, 2000), (5000, 50_000)])
def test_only_renamed_levels_drift(level_count, row_count):
    stable = np.random.default_rng(0).integers(level_count, size=row_count)
    is_late = np.arange(row_count) >= row_count / 2
    values = np.column_stack([stable, stable + level_count * is_late])
    stable_psi, renamed_psi = compute_divergences(values, is_late, True, reference=~is_late)
    assert stable_psi < 0.15
    assert renamed_psi > 1


def test_drift_detection_is_robust_to_uneven_weights():
    rng, row_indices = np.random.default_rng(0), np.arange(4000)
    stable, is_late = rng.integers(300, size=4000), row_indices >= 2000
    values = np.column_stack([stable, row_indices, stable + 300 * is_late])
    weights = np.where(rng.random(4000) < 0.03, 15, 0.5)
    *stable_psis, renamed_psi = compute_divergences(values, is_late, True, weights)
    assert max(stable_psis) < 0.25 < renamed_psi


@pytest.mark.outside_ci
@pytest.mark.parametrize("sigma", [0.0, 1.0])
@pytest.mark.parametrize("event_rate", [0.003, 0.03, 0.5])
@pytest.mark.parametrize("level_count", [20, 200, 2000])
def test_null_divergence_of_skewed_levels_is_near_that_of_ten_bins(level_count, event_rate, sigma):
    rng, row_count = np.random.default_rng(1), 10_000
    values = (level_count * rng.random((row_count, 300)) ** 2).astype(int)
    groups, weights = rng.random(row_count) < event_rate, rng.lognormal(0, sigma, row_count)
    bin_noise = sum(np.sum(weights[g] ** 2) / weights[g].sum() ** 2 for g in (groups, ~groups))
    divergences = compute_divergences(values, groups, True, weights)
    # On ten bins, noise averages 10 times bin_noise.
    assert divergences.mean() < 15 * bin_noise

"""The correlations of sparse columns, against numpy and scipy."""

import pickle

import numpy as np
import pytest
from scipy import stats

from sparkfs._core.collection import DriverCollection
from sparkfs._core.moments import LazyMoments, to_sparse
from sparkfs._data.batch import Batch
from sparkfs.correlation.pearson import AssociationMatrix, PearsonAggregator
from sparkfs.correlation.spearman import RankGrid, _SparsePickledBatch, compute_exact_ranks

ROW_COUNT, WIDTH = 400, 520


def create_word_counts(seed=0):
    """Return sparse counts, plus offset, constant, all-zero and negative columns."""
    rng = np.random.default_rng(seed)
    x = rng.poisson(0.025, (ROW_COUNT, WIDTH)).astype(float)
    x[:, 0], x[:, 1], x[:, 2], x[:, 3] = 1e9 + rng.integers(9, size=ROW_COUNT), 0.1, 0.0, -x[:, 4]
    return x


def create_batches(x, weights=None):
    batch = Batch(x, np.arange(len(x), dtype=np.uint64), {} if weights is None else weights)
    return DriverCollection.from_values(
        [batch.select_rows(slice(start, start + 100)) for start in range(0, len(x), 100)], 2
    )


def compute_correlations(batches):
    tiles, matrix = PearsonAggregator(np.arange(WIDTH), 0.5), AssociationMatrix(WIDTH)
    deviations = tiles.fill_matrix(
        matrix, batches.aggregate(tiles.compute_states, finalize=tiles.finalize)
    )
    return matrix.values, deviations


def compute_reference(x, weights=None):
    covariances = np.cov(x - x[0], rowvar=False, fweights=weights)
    deviations = np.sqrt(covariances.diagonal())
    with np.errstate(invalid="ignore"):
        return covariances / np.outer(deviations, deviations), deviations


@pytest.mark.parametrize("with_a_dense_batch", [False, True])
def test_sparse_batches_match_numpy(with_a_dense_batch):
    x = create_word_counts()
    x[:100, 5:] += with_a_dense_batch * np.random.default_rng(1).normal(size=(100, WIDTH - 5))
    assert (to_sparse(x[:100]) is None) == with_a_dense_batch
    assert to_sparse(x[100:200]) is not None
    for actual, expected in zip(
        compute_correlations(create_batches(x)), compute_reference(x), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_a_dominant_weight_loses_no_precision():
    x, weights = create_word_counts(), np.ones(ROW_COUNT, dtype=int)
    x[0, 5], weights[0] = 7.3, 10**12
    actual, _ = compute_correlations(create_batches(x, {"weight": 1.0 * weights}))
    np.testing.assert_allclose(actual, compute_reference(x, weights)[0], atol=1e-9)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_value_uses_the_dense_path(value):
    x = create_word_counts()
    x[7, 9] = value
    assert to_sparse(x) is None


def test_rows_are_buffered_only_while_smaller_than_their_moments():
    x = to_sparse(create_word_counts())[:, 4:24]
    state = LazyMoments.from_sparse(x[:50], x[:50], None)
    assert len((state + state).pending_rows) == 2
    total = sum([state] * 19, state)
    assert total.entry_count <= 20 * 20
    np.testing.assert_allclose(
        total.to_moments().cross_product, 20 * state.to_moments().cross_product, atol=1e-9
    )


@pytest.mark.parametrize(("shift", "max_ratio"), [(0, 0.1), (1, 1.01)])
def test_a_shuffled_batch_pickles_compactly(shift, max_ratio):
    x = np.asfortranarray(create_word_counts() + shift)
    x[3, 7] = np.nan
    pickled = pickle.dumps(
        _SparsePickledBatch(x, np.arange(ROW_COUNT), {"weight": np.ones(ROW_COUNT)})
    )
    assert len(pickled) < max_ratio * x.nbytes
    restored = pickle.loads(pickled)
    np.testing.assert_array_equal(restored.values, x)
    assert len(restored.keys) == len(restored.weights) == ROW_COUNT


@pytest.mark.parametrize("exact", [True, False])
def test_ranks_stay_sparse_and_match_scipy(exact):
    x = create_word_counts()
    if exact:
        ranks = compute_exact_ranks(create_batches(x), ROW_COUNT, WIDTH)
    else:
        grid = RankGrid(list(np.sort(x.T)))
        table = create_batches(x).aggregate(grid.compute_states, finalize=grid.finalize)[0]
        ranks = create_batches(x).map(lambda batch: grid.rank_batch(batch, table))
    assert all(to_sparse(batch.values) is not None for _, batch in ranks.collect())
    expected, _ = compute_reference(stats.rankdata(x, axis=0))
    np.testing.assert_allclose(compute_correlations(ranks)[0], expected, atol=1e-6)

"""Tests of `TreeScorer` against individual fits, and of `StratifiedSampler`."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from sparkfs._core.arrays import hash_keys
from sparkfs._core.collection import DriverCollection
from sparkfs._data.batch import Batch
from sparkfs._models.tree.base import ColumnSpec
from sparkfs._models.tree.boosting import GradientBoosting
from sparkfs._models.tree.encoder import FoldBinEncoder
from sparkfs._models.tree.sampling import StratifiedSampler
from sparkfs._models.tree.scorer import ScoringConfig, TreeScorer, encode_columns
from sparkfs._validation.folds import Folds
from sparkfs._validation.metrics import AreaUnderCurve
from sparkfs._validation.scorer import Moves
from tests.models.tree.array_model import ArrayModel

LEARNER = GradientBoosting(2, tree_count=4, max_depth=3, loss="logistic")
COLUMN_STARTS = np.array([0, 1, 3, 4, 5])
"""The second candidate has two columns. The last is constant."""

FOLDS = Folds(
    lambda batch: (batch.keys % np.uint64(3)).astype(int),
    ~np.eye(3, dtype=bool),
    np.arange(3),
    jackknife_group_count=2,
    compute_jackknife_keys=lambda batch: (batch.keys >> np.uint64(40)).astype(int),
)


def create_batch(row_count, shift=0.0):
    rng = np.random.default_rng(0)
    x = np.c_[rng.normal(size=(row_count, 4)), np.ones(row_count)]
    label = 1.0 * (2 * x[:, 0] + x[:, 2] + rng.logistic(size=row_count) > shift)
    return Batch(x, np.sort(hash_keys(np.arange(row_count, dtype=np.uint64), 0)), {"label": label})


def create_scorer(batch, core_count=1, batch_count=1, max_tasks=8):
    order = np.random.default_rng(batch_count).permutation(len(batch))
    batches = DriverCollection.from_values(
        [batch.select_rows(indices) for indices in np.array_split(order, batch_count)], core_count
    )
    encoder = FoldBinEncoder.fit(
        [ColumnSpec()] * 5, 32, batches, lambda b: FOLDS.training_mask[:, FOLDS.assign_parts(b)]
    )
    arrays = encode_columns(batches, encoder, FOLDS, 2).cache()
    config = ScoringConfig(LEARNER, AreaUnderCurve("areaUnderROC"))
    candidate_ids = np.repeat(np.arange(4), np.diff(COLUMN_STARTS))
    return TreeScorer(arrays, len(batch), encoder, candidate_ids, FOLDS, config, max_tasks)


def compute_expected_auc(
    batch, subset, fold, select_groups=lambda blocks: blocks >= 0, shuffled_candidate=None
):
    is_held_out = FOLDS.assign_parts(batch) == fold
    train, test = batch.select_rows(~is_held_out), batch.select_rows(is_held_out)
    columns = [
        j for c in sorted(subset) for j in range(COLUMN_STARTS[c], COLUMN_STARTS[c + 1])
    ] or [4]
    model = ArrayModel.fit(
        LEARNER, [ColumnSpec()] * len(columns), train.values[:, columns], train.label
    )
    if shuffled_candidate is not None:
        column_slice = slice(
            COLUMN_STARTS[shuffled_candidate], COLUMN_STARTS[shuffled_candidate + 1]
        )
        test.values[:, column_slice] = np.roll(test.values[:, column_slice], 1, axis=0)
    test = test.select_rows(select_groups(FOLDS.assign_jackknife_groups(test)))
    return roc_auc_score(test.label, model.predict(test.values[:, columns])[0].astype(np.float32))


@pytest.mark.parametrize(
    ("core_count", "batch_count", "max_tasks"), [(1, 1, 8), (2, 5, 8), (7, 3, 28), (7, 3, 1)]
)
def test_steps_score_as_single_fits_do(core_count, batch_count, max_tasks):
    batch = create_batch(900)
    steps = [Moves(frozenset()), Moves(frozenset({1}), [0, 3]), Moves(frozenset({0, 1, 2}), [1])]
    subsets = [subset for step in steps for subset in step.subsets]
    expected = [
        [compute_expected_auc(batch, subset, fold) for fold in range(3)] for subset in subsets
    ]
    scores = create_scorer(batch, core_count, batch_count, max_tasks).score(steps)
    np.testing.assert_allclose(scores, expected, atol=1e-12)


def test_jackknife_scores_match_single_fits():
    batch, subset = create_batch(900), frozenset({0, 1})
    group_scores = [
        [compute_expected_auc(batch, subset, f, lambda groups, b=b: groups == b) for b in (0, 1)]
        for f in range(3)
    ]
    np.testing.assert_allclose(
        create_scorer(batch).score_jackknife(subset), np.fliplr(group_scores)
    )


def test_shuffled_scores_are_those_of_predicting_again():
    batch, subset = create_batch(900), frozenset(range(4))
    expected = [
        [compute_expected_auc(batch, subset, f, shuffled_candidate=c) for f in range(3)]
        for c in (None, *subset)
    ]
    np.testing.assert_allclose(
        create_scorer(batch, 2, 3).score_shuffled(subset), expected, atol=1e-12
    )


def test_a_fold_with_no_rows_has_no_score():
    batch = create_batch(300)
    scores = create_scorer(batch.select_rows(FOLDS.assign_parts(batch) > 0)).score(
        [Moves(frozenset({0}))]
    )
    assert np.isnan(scores[0]).tolist() == [True, False, False]


def count_strata(batch, folds=FOLDS, weights=None):
    cells = 2 * folds.assign_parts(batch) + batch.label.astype(int)
    return np.bincount(cells, weights, 2 * folds.part_count).reshape(-1, 2)


def test_a_sample_of_even_classes_fills_the_limit_and_has_no_weights():
    batch = create_batch(60_000)
    assert StratifiedSampler.from_counts(FOLDS, count_strata(batch), 41_000) is None
    sampler = StratifiedSampler.from_counts(FOLDS, count_strata(batch), 10_000)
    sampled_batch = sampler.sample_rows(batch)
    assert set(sampled_batch.roles) == {"label"}
    assert 9000 < (FOLDS.training_mask @ count_strata(sampled_batch).sum(axis=1)).max() <= 10_000
    halves = [
        sampler.sample_rows(batch.select_rows(slice(first, None, 2))).keys for first in (0, 1)
    ]
    np.testing.assert_array_equal(np.sort(np.concatenate(halves)), sampled_batch.keys)


def test_rare_class_is_fully_sampled_and_weights_restore_class_totals():
    batch = create_batch(60_000, shift=9)
    counts = count_strata(batch)
    sampled_batch = StratifiedSampler.from_counts(FOLDS, counts, 5000).sample_rows(batch)
    assert 0 < counts[:, 1].max() < 50
    np.testing.assert_array_equal(count_strata(sampled_batch)[:, 1], counts[:, 1])
    assert (FOLDS.training_mask @ count_strata(sampled_batch).sum(axis=1)).max() <= 5000
    for role in ("fit_weight", "score_weight"):
        np.testing.assert_allclose(
            count_strata(sampled_batch, weights=sampled_batch.roles[role]), counts, rtol=0.06
        )


def test_held_out_rows_are_bounded_too():
    batch = create_batch(60_000)
    folds = Folds(lambda b: 1 * (b.values[:, 3] > -2), np.array([[True, False]]), np.array([1]))
    sampled_batch = StratifiedSampler.from_counts(
        folds, count_strata(batch, folds), 5000
    ).sample_rows(batch)
    training, held_out = count_strata(sampled_batch, folds).sum(axis=1)
    assert training > 150
    assert 4000 < held_out <= 5000

"""Racing on scripted scores, and against the exact search where samples may be misleading."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from benchmarks.racing import compare_searches
from sparkfs._core.collection import DriverCollection
from sparkfs._data.batch import Batch
from sparkfs._validation.folds import Folds, count_class_events, count_regression_events
from sparkfs._validation.scorer import Moves
from sparkfs.sequential import racing
from sparkfs.sequential.racing import Race, RacingSample, compute_sample_sizes
from sparkfs.sequential.scorers.projection import ProjectedScorer
from sparkfs.sequential.search import StoppingCriterion
from sparkfs.sequential.stepwise import StepwiseSearch
from tests.sequential.test_stepwise import PAIRED_TEST, ScriptedScorer

NO_REQUIRED_INDICES = frozenset()


class NoisyScorer(ScriptedScorer):
    """Adds zero-mean noise to the score of each jackknife group, and records each call's steps."""

    def __init__(self, score_subset, noise=0.0):
        super().__init__(score_subset)
        self.noise, self.calls = noise, []

    def score(self, steps, is_per_group=False):
        self.calls.append(list(steps))
        if not is_per_group:
            return super().score(steps)
        subsets = [subset for moves in steps for subset in moves.subsets]
        deviations = np.array(
            [np.random.default_rng([2, *sorted(s)]).normal(size=24) for s in subsets]
        )
        deviations -= deviations.mean(axis=1, keepdims=True)
        return np.array(
            [
                self.function(s) + self.noise * row
                for s, row in zip(subsets, deviations, strict=True)
            ]
        )


def create_additive_score(*effects):
    return lambda subset: sum(effects[candidate] for candidate in sorted(subset))


def run_search(
    score_subset,
    candidate_count,
    criterion,
    noises=(0.1, 0.01),
    forward=True,
    floating=False,
    score_sample=None,
    widths=None,
    **options,
):
    samples = [
        RacingSample(
            100 * 4**i, NoisyScorer(score_sample or score_subset, n), np.full(candidate_count, True)
        )
        for i, n in enumerate(noises)
    ]
    race = (
        Race(samples, 10_000, np.array(widths or [1] * candidate_count), sign=1, **options)
        if samples
        else None
    )
    search = StepwiseSearch(
        NoisyScorer(score_subset), candidate_count, NO_REQUIRED_INDICES, 1, PAIRED_TEST, race
    )
    return search, search.steps[search.run_stepwise(forward, floating, criterion)].subset


@given(
    st.integers(0, 10_000),
    st.booleans(),
    st.booleans(),
    st.sampled_from(
        [
            StoppingCriterion(),
            StoppingCriterion(3),
            StoppingCriterion(min_gain=0.1),
            StoppingCriterion(5, -0.2),
        ]
    ),
    st.sampled_from([0.01, 0.3, 3.0]),
)
def test_unbiased_samples_give_the_exact_path_and_scores(seed, forward, floating, criterion, noise):
    def score_subset(subset):
        return np.random.default_rng([seed, *sorted(subset)]).random() + 0.2 * len(subset)

    raced, subset = run_search(score_subset, 7, criterion, (noise, noise / 2), forward, floating)
    exact, expected = run_search(score_subset, 7, criterion, (), forward, floating)
    assert subset == expected
    assert [(s.moved_indices, s.score) for s in raced.steps] == [
        (s.moved_indices, s.score) for s in exact.steps
    ]
    assert len(raced.scorer.scored_subsets) == len(set(raced.scorer.scored_subsets))
    assert set(raced.rank_candidates(0)) == set(range(7))


def test_all_steps_share_one_call_on_each_larger_sample_and_on_all_rows():
    search, subset = run_search(
        create_additive_score(9, 8.93, 5, 4.93, 1, *[0] * 7), 12, StoppingCriterion(5)
    )
    _, second = search.race.samples
    assert subset == search.race.prefetch_indices == set(range(5))
    assert [[m.candidate_ids for m in call] for call in second.scorer.calls] == [[[0, 1], [2, 3]]]
    assert [[list(m.candidate_ids) for m in call] for call in search.scorer.calls] == [
        [[], [0], [1], [2], [3], [4]]
    ]
    assert search.trials[1][0].elimination == pytest.approx((400, 8.93, 9))
    assert search.trials[7][-1].elimination.row_count == 100


def test_scorers_that_share_no_passes_get_one_step_at_a_time():
    search, _ = run_search(
        create_additive_score(9, 5, 1, 0), 4, StoppingCriterion(3), has_shared_passes=False
    )
    assert [len(call) for call in search.scorer.calls] == [2, 1, 1]


def test_scores_on_all_rows_override_the_sample_ranking():
    score_subset = create_additive_score(5, 5.01, 1, 0)
    score_sample = create_additive_score(5.01, 5, 1, 0)
    search, _ = run_search(score_subset, 4, StoppingCriterion(3), (0.1,), score_sample=score_sample)
    assert [step.moved_indices for step in search.steps[1:]] == [(1,), (0,), (2,)]


def test_near_ties_cause_no_speculative_scoring():
    effects = np.random.default_rng(0).normal(size=(2, 20)) * 1e-3
    search, _ = run_search(
        create_additive_score(*effects[0]),
        20,
        StoppingCriterion(8),
        (0.1,),
        score_sample=create_additive_score(*effects[1]),
    )
    assert len(search.scorer.scored_subsets) == 1 + sum(range(13, 21))


@pytest.mark.parametrize(
    ("widths", "is_eliminated"), [([1, 1], True), ([1, 400], False), ([400, 1], False)]
)
def test_a_wide_candidate_requires_a_larger_score_difference(widths, is_eliminated):
    search, _ = run_search(
        create_additive_score(0.25, 0), 2, StoppingCriterion(1), (0.1,), widths=widths
    )
    assert (search.trials[1][0].elimination is not None) == is_eliminated


def test_a_nan_group_score_eliminates_no_candidate():
    def score_sample(subset):
        # Group 0 is empty for every subset.
        group_scores = np.r_[np.nan, np.full(23, 5.0 * (0 in subset))]
        return np.where((np.arange(24) == 5) & (1 in subset), np.nan, group_scores)

    search, subset = run_search(
        create_additive_score(5, 9, 0), 3, StoppingCriterion(1), score_sample=score_sample
    )
    assert subset == {1}
    assert search.trials[2][0].elimination
    assert run_search(
        create_additive_score(5, 9, 0), 3, StoppingCriterion(1), score_sample=lambda subset: np.nan
    )[1] == {1}


def test_eliminated_candidates_are_rescored_if_all_others_score_nan():
    assert run_search(
        create_additive_score(np.nan, 1, 2),
        3,
        StoppingCriterion(1),
        score_sample=create_additive_score(9, 1, 2),
    )[1] == {2}


@pytest.mark.parametrize(
    ("row_count", "event_count", "expected"),
    [
        (250_000, 1e5, [100_000]),
        (2_000_000, 1e5, [100_000, 400_000]),
        (10_000_000, 5000, [1_000_000, 4_000_000]),
        (10_000_000, 900, []),
        (10_000_000, 0, []),
    ],
)
def test_a_sample_holds_enough_events_and_at_most_half_the_rows(row_count, event_count, expected):
    assert compute_sample_sizes(row_count, event_count) == expected


def test_the_event_count_is_determined_by_the_part_with_fewest_events():
    def create_batches(label, fold, **roles):
        rows = Batch(
            np.empty((len(label), 0)),
            np.arange(len(label)),
            {"label": label, "fold": fold, **roles},
        )
        return DriverCollection.from_values(
            [rows.select_rows(slice(100)), rows.select_rows(slice(100, None))]
        )

    label, fold, classes = 1.0 * (np.arange(900) < 30), np.arange(900) % 3, np.array([0.0, 1.0])
    assert count_class_events(create_batches(label, fold), Folds.from_fold_column(3), classes) == 30
    assert (
        count_class_events(create_batches(label, np.sort(fold)), Folds.from_fold_column(3), classes)
        == 0
    )
    skewed_weights = np.where(np.arange(900) == 0, 1e6, 1.0)
    weighted = count_class_events(
        create_batches(label, fold, fit_weight=skewed_weights), Folds.from_fold_column(3), classes
    )
    assert weighted == pytest.approx(3, rel=1e-3)
    y = 1e9 + np.random.default_rng(0).lognormal(size=900)
    actual = count_regression_events(
        create_batches(y, 0 * fold), Folds.from_fold_column(1), y.min(), y.max()
    )
    assert actual == pytest.approx(900 / stats.kurtosis(y, fisher=False))


def test_a_projected_scorer_reuses_projections_and_gives_the_same_scores():
    projections, effects = [], 2.0 ** np.arange(12)

    def build_scorer(candidates):
        projections.append(candidates)
        return ScriptedScorer(
            create_additive_score(*(effects if candidates is None else effects[candidates]))
        )

    scorer = ProjectedScorer(build_scorer, 12, 3, prefetch_indices={3})
    for base, moves in [
        ({7}, [2, 9]),
        ({9}, [7]),
        ({7, 9}, [1]),
        ({1}, []),
        ({0}, [2]),
        ({5}, [11]),
    ]:
        step = Moves(frozenset(base), moves)
        assert scorer.score([step])[:, 0].tolist() == list(
            map(create_additive_score(*effects), step.subsets)
        )
    assert projections == [[2, 3, 7, 9], [1, 2, 3, 7, 9], [0, 1, 2, 3, 7, 9], None]


@pytest.mark.parametrize(
    "title",
    [
        "near_copies",
        "stores",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("backward", "drift", "seasons", "customers", "rare_flags", "log_loss")
        ),
    ],
)
def test_a_race_finds_the_exact_subset(monkeypatch, title):
    monkeypatch.setattr(racing, "FIRST_SAMPLE_SIZE", 8000)
    comparison = compare_searches(title, seed=1, row_count=64_000)
    assert comparison.sample_sizes
    assert comparison.is_same_subset
    assert comparison.cost_ratio < 1.5  # Samples this small eliminate few candidates.

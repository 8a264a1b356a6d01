"""Build the stages of a `Race`: its row samples and, for a `FitScorer`, their first folds."""

from dataclasses import replace
from typing import Any

import numpy as np

from sparkfs._core.arrays import Floats, reduce_by_id
from sparkfs._log import logger
from sparkfs._validation.fit_scorer import CachedFitScorer
from sparkfs._validation.folds import JACKKNIFE_GROUP_COUNT, Folds, count_jackknife_groups
from sparkfs._validation.scorer import Scorer
from sparkfs.sequential.config import SearchConfig
from sparkfs.sequential.folds import count_events
from sparkfs.sequential.racing import (
    MAX_EXACT_ROWS,
    MIN_EVENTS,
    MIN_FOLD_EVENTS,
    Race,
    RacingSample,
    compute_fold_counts,
    compute_sample_sizes,
)
from sparkfs.sequential.scorers.base import ScorerFactory
from sparkfs.sequential.scorers.projection import ProjectedScorer
from sparkfs.sequential.skipping import MoveSkipper

_FREQUENCY_SAMPLE_SIZE = 10_000
"""A value with `MIN_EVENTS` rows in `FIRST_SAMPLE_SIZE` occurs about 50 times in this sample."""


def create_race(factory: ScorerFactory) -> tuple[Scorer, Race | None]:
    """Return the scorer of all rows and folds, and the race that precedes it, if any."""
    table, folds, row_count = factory.table, factory.folds, factory.scored_row_count
    can_race_folds = folds.is_random and factory.can_race_folds
    is_large = factory.can_race and row_count > MAX_EXACT_ROWS
    if not (factory.config.can_race and (can_race_folds or is_large)):
        return factory.create_scorer(), None
    event_count = count_events(table, factory.estimator_spec, folds)
    sample_sizes = compute_sample_sizes(table.row_count, event_count) if is_large else []
    sample_sizes = [size for size in sample_sizes if size <= row_count / 2]
    fold_counts = compute_fold_counts(folds.fold_count, min(event_count, folds.effective_size))
    fold_counts = fold_counts if can_race_folds else []
    if not (sample_sizes or fold_counts):
        logger.info("Racing is disabled: no sample or fold has enough label events")
        return factory.create_scorer(), None
    if sample_sizes:
        logger.info(
            "Racing on samples of about %s rows", " and ".join(map("{:,}".format, sample_sizes))
        )

    builder = _StageBuilder(factory, fold_counts, is_projected=bool(sample_sizes))
    samples = [stage for size in sample_sizes for stage in builder.create_sample_stages(size)]
    scorer, final_stages = builder.create_final_stages()
    return scorer, Race(
        samples + final_stages,
        row_count,
        factory.effect_counts,
        factory.estimator_spec.sign,
        has_shared_passes=not factory.is_fit_scorer,
        prefetch_indices=builder.prefetch_indices,
    )


def create_skipper(config: SearchConfig, race: Race | None) -> MoveSkipper | None:
    """Return a skipper for a plain forward search that races over folds."""
    if race is None or config.direction != "forward" or config.is_floating:
        return None
    _, scorer, is_eliminable, is_full_size = race.samples[0]
    if not isinstance(scorer, CachedFitScorer):
        return None
    # A sample underestimates the gain of a candidate with many effects, which it overfits.
    is_unbiased = is_full_size | (race.effect_counts == 1)
    return MoveSkipper(scorer, race.sign, is_eliminable & is_unbiased)


class _StageBuilder:
    """Without ``fold_counts``, a sample is one stage. With them, it has one more for each."""

    def __init__(self, factory: ScorerFactory, fold_counts: list[int], is_projected: bool) -> None:
        self._factory, self._fold_counts = factory, fold_counts
        self._rare_fractions = _find_rare_fractions(factory)
        is_projected = is_projected and factory.has_projection
        self.prefetch_indices = set(() if is_projected else range(factory.config.candidate_count))

    def create_sample_stages(self, row_count: int) -> list[RacingSample]:
        folds = self._factory.folds
        is_eliminable = row_count * self._rare_fractions >= MIN_EVENTS
        fraction = row_count / self._factory.table.row_count
        if not self._fold_counts:
            scorer = self._create_scorer(fraction, folds.use_row_jackknife())
            return [RacingSample(row_count, scorer, is_eliminable)]
        cached_scorer = self._create_cached_scorer(fraction, row_count)
        return [
            *self._create_fold_stages(cached_scorer, row_count, is_eliminable),
            RacingSample(row_count, cached_scorer, is_eliminable),
        ]

    def create_final_stages(self) -> tuple[Scorer, list[RacingSample]]:
        """Return the scorer of all rows and folds, and the stages on its first folds."""
        if not self._fold_counts:
            return self._create_scorer(1.0, self._factory.folds), []
        row_count = self._factory.scored_row_count
        scorer = self._create_cached_scorer(1.0, row_count)
        stages = self._create_fold_stages(scorer, row_count, np.True_)
        return scorer, [stage._replace(is_full_size=True) for stage in stages]

    def _create_fold_stages(
        self, scorer: CachedFitScorer, row_count: int, is_eliminable: Any
    ) -> list[RacingSample]:
        stages = []
        for fold_count in self._fold_counts:
            held_out_count = row_count * fold_count // scorer.fold_count
            has_rare_values = held_out_count * self._rare_fractions >= MIN_FOLD_EVENTS
            fold_scorer = replace(scorer, fold_count=fold_count)
            stages.append(
                RacingSample(held_out_count, fold_scorer, is_eliminable & has_rare_values)
            )
        return stages

    def _create_cached_scorer(self, fraction: float, row_count: int) -> CachedFitScorer:
        factory, fold_count = self._factory, self._factory.folds.fold_count
        folds = replace(factory.folds, jackknife_group_count=count_jackknife_groups(fold_count))
        scorer = self._create_scorer(fraction, folds)
        return CachedFitScorer(scorer, fold_count, factory.count_free_fits(row_count))

    def _create_scorer(self, fraction: float, folds: Folds) -> ProjectedScorer:
        def create_scorer(indices: list[int] | None) -> Scorer:
            factory = self._factory.restrict_table(indices, fraction)
            factory.folds = folds
            return factory.create_scorer()

        candidate_count = self._factory.config.candidate_count
        return ProjectedScorer(
            create_scorer, candidate_count, folds.fold_count, self.prefetch_indices
        )


def _find_rare_fractions(factory: ScorerFactory) -> Floats:
    """Return each candidate's fraction of rows in its rarest level or outside its mode."""
    table = factory.table
    values = factory.sample_values(_FREQUENCY_SAMPLE_SIZE)
    # A slot's majority value, if any, is its median. NaN sorts last, and counts as a value.
    median = np.sort(values, axis=0)[len(values) // 2]
    fractions = 1 - np.mean((values == median) | (np.isnan(values) & np.isnan(median)), axis=0)
    for slot_index in table.layout.categorical_slots:
        row_counts = np.append(
            table.levels[slot_index].row_counts, table.statistics.missing_counts[slot_index]
        )
        # A level with fewer rows than jackknife groups has no measurable effect.
        fractions[slot_index] = (
            row_counts[row_counts >= JACKKNIFE_GROUP_COUNT].min(initial=table.row_count)
            / table.row_count
        )
    return reduce_by_id(np.minimum, fractions, factory.groups.slot_ids)

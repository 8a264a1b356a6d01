"""The base of the linear scorers, which computes held-out scores from coefficients in one pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from sparkfs._core.arrays import Floats, Ints
from sparkfs._core.collection import Pairs, PartitionedCollection
from sparkfs._data.batch import Batch
from sparkfs._models.linear.design import DesignChunk, DesignLayout, create_chunks
from sparkfs._models.linear.families import Family
from sparkfs._models.linear.matrix import DesignMatrix
from sparkfs._models.linear.model_batch import BatchFit
from sparkfs._models.linear.penalty import Objective
from sparkfs._validation.folds import Folds
from sparkfs._validation.metrics import AreaUnderCurve, Metric
from sparkfs._validation.scorer import Moves, Subset

PILOT_SAMPLE_SIZE = 4096
"""The row count of the sample that gives the medians and a multinomial Hessian's basis."""

_MAX_EXACT_AREA_CELLS = 1_000_000  # The maximum rows x candidates for an exact area under a curve.
_MAX_PILOT_BYTES = 16 << 20  # The pilot sample is sent to tasks, so its size is limited.
_MARGINS_PER_STATE = 32
"""Histogram states are large, so a key holds few margins and many tasks share the merging."""

type StepFits = list[tuple[Ints, list[BatchFit]]]
"""For each `ModelBatch` of a step: its indices among the step's subsets, and its fits by fold."""


@dataclass(frozen=True)
class LinearProblem:
    """The model and data of a linear scorer.

    Attributes:
        design: The mapping from candidates to design matrix columns.
        folds: The training and validation parts of each fold.
        family, objective: The loss, and the penalty and intercept settings.
        metric: The metric that is computed on each fold's held-out rows.
        batches: The ``row_count`` input rows, with values as rows x slots.
        label_center: A value within the label's range, subtracted before its variance is computed.
        get_pilot_sample: Returns about `PILOT_SAMPLE_SIZE` random rows x slots. It may run a pass.
        cache_chunks: Caches the design chunks for later passes.
    """

    design: DesignLayout
    folds: Folds
    family: Family
    objective: Objective
    metric: Metric
    batches: PartitionedCollection[Batch]
    row_count: int
    label_center: float
    get_pilot_sample: Callable[[], Floats]
    cache_chunks: Callable[
        [PartitionedCollection[DesignChunk]], PartitionedCollection[DesignChunk]
    ] = lambda chunks: chunks.cache()


@dataclass(frozen=True)
class _FoldPredictor:
    """Predicts a batch of models on one fold's held-out rows."""

    fold_id: int
    intercepts: Floats
    compute_margins: Callable[[DesignChunk], Floats]
    """Excludes the intercepts, so that the input of a ranking metric is centered near 0."""

    @staticmethod
    def from_fits(fits: BatchFit) -> _FoldPredictor:
        slopes, intercepts = fits.split_intercepts()
        return _FoldPredictor(
            fits.fold_id, intercepts, lambda chunk: slopes.compute_margins(chunk.matrix)
        )


class LinearScorer(ABC):
    center: Floats
    """The value subtracted from each numeric column, so that the margins lose no precision."""

    def __init__(self, problem: LinearProblem) -> None:
        self.problem, self.design, self.folds = problem, problem.design, problem.folds
        self.family, self.objective, self.metric = problem.family, problem.objective, problem.metric
        self._models_per_state = max(_MARGINS_PER_STATE // self.family.margin_count, 1)
        if isinstance(self.metric, AreaUnderCurve):
            is_exact = problem.row_count * self.design.candidate_count <= _MAX_EXACT_AREA_CELLS
            self.metric = replace(self.metric, is_exact=is_exact)

    @abstractmethod
    def _fit_steps(self, steps: Sequence[Moves]) -> list[StepFits]: ...

    def score(self, steps: Sequence[Moves], is_per_group: bool = False) -> Floats:
        return self._score_steps(self._fit_steps(steps), is_per_group)

    def score_refits(self, subset: Subset) -> Floats:
        step_fits = [*self._fit_steps([Moves(subset)]), self._fit_removals(subset)]
        return self._score_steps(step_fits, is_per_group=False)

    def _fit_removals(self, subset: Subset) -> StepFits:
        return self._fit_steps([Moves(subset, sorted(subset))])[0]

    def _score_steps(self, step_fits: list[StepFits], is_per_group: bool) -> Floats:
        """Return one row of scores per subset, ordered by step and then by index in the step."""
        fits_by_batch = [fits for step in step_fits for _, fits in step]
        indices = [np.concatenate([indices for indices, _ in step]) for step in step_fits]
        step_indices = np.repeat(np.arange(len(indices)), [*map(len, indices)])
        order = np.lexsort((np.concatenate(indices), step_indices))
        return np.ascontiguousarray(self._score_held_out(fits_by_batch, is_per_group)[order])

    def score_jackknife(self, subset: Subset) -> Floats:
        folds, metric = self.folds, self.metric
        predictors = list(map(_FoldPredictor.from_fits, self._fit_subset(subset)))
        states = self._aggregate_states(predictors, metric, is_per_group=True)
        cell_states = {}
        for key, state in states.items():
            fold_id, group_id = divmod(key, folds.jackknife_group_count)
            cell_states[
                int(folds.validation_part_ids[fold_id]) * folds.jackknife_group_count + group_id
            ] = state
        scores = [metric.finalize(state) for state in folds.iterate_jackknife_sums(cell_states)]
        return np.reshape(scores, (folds.fold_count, -1))

    @cached_property
    def _chunks(self) -> PartitionedCollection[DesignChunk]:
        chunks = create_chunks(self.problem.batches, self.design, self.folds, self.center)
        return self.problem.cache_chunks(chunks)

    @cached_property
    def _pilot_sample(self) -> DesignMatrix:
        values = self.problem.get_pilot_sample()
        return self.design.build_matrix(values[: _MAX_PILOT_BYTES // values[0].nbytes], self.center)

    def _fit_subset(self, subset: Subset) -> list[BatchFit]:
        [[(_, fits)]] = self._fit_steps([Moves(subset)])
        return fits

    def _score_held_out(self, batches: Sequence[list[BatchFit]], is_per_group: bool) -> Floats:
        """Return one row of scores for each model of each batch."""
        splits = (
            zip(*(fit.split(self._models_per_state) for fit in fits), strict=True)
            for fits in batches
        )
        predictors = [
            list(map(_FoldPredictor.from_fits, fold_fits))
            for split in splits
            for fold_fits in split
        ]
        return self._score_predictors(predictors, is_per_group)

    def _score_predictors(self, batches: list[list[_FoldPredictor]], is_per_group: bool) -> Floats:
        metric = self.metric
        group_count = self.folds.jackknife_group_count if is_per_group else 1
        if is_per_group and isinstance(metric, AreaUnderCurve):
            metric = metric.reduce_precision()
        predictors = [predictor for fold_predictors in batches for predictor in fold_predictors]
        scores = self._aggregate_states(predictors, metric, is_per_group, metric.finalize)
        key_count, batch_scores = self.folds.fold_count * group_count, []
        for i, fold_predictors in enumerate(batches):
            nan_scores = np.full(len(fold_predictors[0].intercepts), np.nan)
            batch_scores.append(
                np.column_stack(
                    [scores.get(i * key_count + j, nan_scores) for j in range(key_count)]
                )
            )
        return np.vstack(batch_scores)

    def _aggregate_states(
        self,
        predictors: list[_FoldPredictor],
        metric: Metric,
        is_per_group: bool,
        finalize: Callable[[Any], Any] = lambda state: state,
    ) -> dict[int, Any]:
        """Aggregate metric states in one pass, keyed by predictor index * group count + group."""
        validation_part_ids = self.folds.validation_part_ids
        group_count = self.folds.jackknife_group_count if is_per_group else 1
        compute_output = partial(_compute_output, self.family, metric)

        def compute_states(chunk: DesignChunk) -> Pairs[Any]:
            label, weights = chunk.label, chunk.score_weights
            group_slices = [*chunk.iter_jackknife_groups()] if is_per_group else [(0, slice(None))]
            for i, predictor in enumerate(predictors):
                if validation_part_ids[predictor.fold_id] == chunk.part_id:
                    output = compute_output(predictor, chunk)
                    for group_id, row_slice in group_slices:
                        row_weights = None if weights is None else weights[row_slice]
                        state = metric.compute_state(
                            output[:, row_slice], label[row_slice], row_weights
                        )
                        yield i * group_count + group_id, state

        model_count = sum(len(predictor.intercepts) for predictor in predictors)
        return self._chunks.aggregate(
            compute_states, metric.bytes_per_model * model_count * group_count, finalize
        )


def _compute_output(
    family: Family, metric: Metric, predictor: _FoldPredictor, chunk: DesignChunk
) -> Floats:
    margins = chunk.add_offset(predictor.compute_margins(chunk))
    if metric.input_kind != "ranking":
        margins += predictor.intercepts
    with np.errstate(all="ignore"):
        return family.compute_output(margins, chunk.label, metric.input_kind)

"""Scores subsets as Spark's LogisticRegression and GLMs would, all of a step's fits together.

A step starts from the base subset's solution. One pass computes its Hessian, which gives every
model its Newton step. Then each pass computes the gradients of all unconverged models, in
O(rows x k) for a model of k columns. A last pass computes the metric. A step needs 4 to 10 passes
over the cached chunks, regardless of the candidate count and fold count.

A subset that was fitted on a sample of the rows starts from that solution. One Newton step is then
usually sufficient, for any number of such subsets.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from sparkfs._core.arrays import Floats, Ints
from sparkfs._models.linear.design import DesignLayout
from sparkfs._models.linear.fitting import FoldJob, GlmFitter
from sparkfs._models.linear.model_batch import BatchFit, ModelBatch
from sparkfs._models.linear.scorer import LinearProblem, LinearScorer, StepFits
from sparkfs._models.linear.training import TrainingData
from sparkfs._validation.scorer import Moves, Subset

_WARM_STARTS_PER_STEP = 4
"""The number of a step's solutions, those with the lowest losses, kept as warm starts."""

_ARRAYS_PER_SOLVER = 24  # A solver's points and gradients, including the quasi-Newton history.
_MAX_STEP_BYTES = 256 << 20
"""Steps share passes while their Hessians and coefficients total at most this many bytes."""


@dataclass(frozen=True)
class WarmStarts:
    """Solutions shared between scorers that have the same pilot sample."""

    candidate_ids: Sequence[Hashable]
    """An identifier for each of this scorer's candidates that is the same in all scorers."""

    solutions: dict[frozenset[Hashable], Floats]
    """Folds x margins x the subset's columns."""

    def get(self, subset: Subset) -> Floats | None:
        return self.solutions.get(self._get_key(subset))

    def put(self, subset: Subset, solution: Floats) -> None:
        self.solutions[self._get_key(subset)] = solution

    def _get_key(self, subset: Subset) -> frozenset[Hashable]:
        return frozenset(self.candidate_ids[index] for index in subset)


class GlmScorer(LinearScorer):
    """A `RefittingScorer` that fits GLMs by a Newton step followed by quasi-Newton iterations.

    Args:
        problem: The model and data. The constructor runs a pass that summarizes each fold.
        warm_starts: Initial coefficients by subset. Each step adds its best solutions.
        on_unconverged: Called if a model has not converged after `fitting.MAX_PASSES` passes.
    """

    def __init__(
        self,
        problem: LinearProblem,
        warm_starts: WarmStarts | None = None,
        on_unconverged: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(problem)
        medians = self.design.compute_medians(problem.get_pilot_sample())
        self.center = medians * self.objective.has_intercept
        self._training_data = TrainingData(problem, self._chunks)
        self._fitter = GlmFitter(problem, self._training_data, self._pilot_sample, on_unconverged)
        self._warm_starts = warm_starts
        self._latest_fits: dict[Subset, tuple[list[BatchFit], int]] = {}
        """For each subset of the latest steps: its batch's fits by fold, and its model index."""

        self._solutions: dict[Subset, Floats] = {}
        """The solutions of bases and standalone subsets: folds x margins x subset columns."""

    def _fit_steps(self, steps: Sequence[Moves]) -> list[StepFits]:
        flagged_steps = [(moves, self._is_standalone(moves)) for moves in steps]
        subset_lists = (
            step.subsets if is_standalone else [step.base] for step, is_standalone in flagged_steps
        )
        self._cache_solutions(
            [*dict.fromkeys(subset for subsets in subset_lists for subset in subsets)]
        )
        shared_steps = [moves for moves, is_standalone in flagged_steps if not is_standalone]
        if shared_steps:
            self._latest_fits = {}
        shared_fits = iter(self._solve_steps(shared_steps))
        return [
            [(np.array([i]), self._get_cached_fits(s)) for i, s in enumerate(moves.subsets)]
            if is_standalone
            else next(shared_fits)
            for moves, is_standalone in flagged_steps
        ]

    def _fit_removals(self, subset: Subset) -> StepFits:
        """Approximate each refit by one Newton step, because convergence would take many passes."""
        moves = Moves(subset, sorted(subset))
        subset_indices, batches = zip(*self.design.create_model_batches(moves), strict=True)
        jobs = [
            FoldJob(fold_id, moves, point, [*batches])
            for fold_id, point in enumerate(self._get_initial_point(subset))
        ]
        fits_by_batch = zip(*self._fitter.take_newton_steps(jobs), strict=True)
        return list(zip(subset_indices, map(list, fits_by_batch), strict=True))

    def _is_standalone(self, moves: Moves) -> bool:
        """Return whether the step's subsets start from their own solutions, not the base's."""
        if not moves.candidate_ids:
            return True
        if self._warm_starts is None or len(moves.candidate_ids) > _WARM_STARTS_PER_STEP:
            return False
        return all(self._warm_starts.get(subset) is not None for subset in moves.subsets)

    def _cache_solutions(self, subsets: list[Subset]) -> None:
        self._solve_steps(
            [Moves(s) for s in subsets if s not in self._solutions and s not in self._latest_fits]
        )
        for subset in subsets:
            if subset not in self._solutions:
                self._solutions[subset] = self._get_latest_solution(subset)

    def _solve_steps(self, steps: list[Moves]) -> list[StepFits]:
        """Fit each step's models on each fold, starting from its base."""
        step_fits = []
        for step_group in self._group_steps(steps):
            step_batches = [self.design.create_model_batches(moves) for moves in step_group]
            jobs = [
                FoldJob(fold_id, moves, point, [models for _, models in batches])
                for moves, batches in zip(step_group, step_batches, strict=True)
                for fold_id, point in enumerate(self._get_initial_point(moves.base))
            ]
            results, fold_count = self._fitter.fit(jobs), self.folds.fold_count
            for i, (moves, batches) in enumerate(zip(step_group, step_batches, strict=True)):
                batch_results = list(
                    zip(*results[i * fold_count : (i + 1) * fold_count], strict=True)
                )
                fits = [[fits for fits, _ in fold_results] for fold_results in batch_results]
                losses = [
                    np.sum([loss for _, loss in fold_results], axis=0)
                    for fold_results in batch_results
                ]
                step_fits.append(
                    [
                        (indices, fold_fits)
                        for (indices, _), fold_fits in zip(batches, fits, strict=True)
                    ]
                )
                self._record_fits(moves, step_fits[-1], np.concatenate(losses))
        return step_fits

    def _record_fits(self, moves: Moves, step_fits: StepFits, losses: Floats) -> None:
        """Store ``step_fits`` and their warm starts. ``losses`` is inf for an unchanged model."""
        subsets, solved_subsets = moves.subsets, []
        for subset_indices, fits in step_fits:
            for model_index, subset_index in enumerate(subset_indices.tolist()):
                self._latest_fits[subsets[subset_index]] = fits, model_index
                solved_subsets.append(subsets[subset_index])
        for best_index in np.argsort(losses, kind="stable")[:_WARM_STARTS_PER_STEP].tolist():
            if self._warm_starts is not None and np.isfinite(losses[best_index]):
                subset = solved_subsets[best_index]
                self._warm_starts.put(subset, self._get_latest_solution(subset))

    def _get_latest_solution(self, subset: Subset) -> Floats:
        (fits, model_index), column_indices = (
            self._latest_fits[subset],
            self.design.get_model_columns(subset),
        )
        return np.array(
            [
                fit.expand_coefficients(model_index, self.design.width + 1)[:, column_indices]
                for fit in fits
            ]
        )

    def _get_cached_fits(self, subset: Subset) -> list[BatchFit]:
        models = ModelBatch.from_base(self.design.get_model_columns(subset))
        return [
            BatchFit(fold_id, models, point[None])
            for fold_id, point in enumerate(self._solutions[subset])
        ]

    def _get_initial_point(self, subset: Subset) -> Floats:
        """Return folds x margins x all columns: the solution, a warm start or the null model."""
        point = np.array([fold.null_point for fold in self._training_data.folds])
        warm_start = self._warm_starts.get(subset) if self._warm_starts else None
        solution = self._solutions.get(subset, warm_start)
        if solution is not None:
            point[..., self.design.get_model_columns(subset)] = solution
        return point

    def _group_steps(self, steps: list[Moves]) -> list[list[Moves]]:
        shape = self.design, self.family.margin_count, self.folds.fold_count
        step_bytes = [estimate_step_bytes(*shape, moves.base) for moves in steps]
        group_ids: Ints = np.cumsum(step_bytes, dtype=np.int64) // _MAX_STEP_BYTES
        return [
            [steps[i] for i in np.flatnonzero(group_ids == group_id)]
            for group_id in np.unique(group_ids)
        ]


def estimate_step_bytes(
    design: DesignLayout, margin_count: int, fold_count: int, base: Subset
) -> int:
    """Estimate the driver memory for a step from ``base``."""
    width = len(design.get_model_columns(base))
    hessian_size = width * design.width
    point_size = (width + 1) * design.candidate_count + design.width
    return 8 * fold_count * margin_count * (2 * hessian_size + _ARRAYS_PER_SOLVER * point_size)

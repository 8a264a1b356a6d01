"""Fits many GLMs in shared passes: Newton's step from a nearby solution, then quasi-Newton."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from sparkfs._core.arrays import Bools, Floats
from sparkfs._models.linear.coordinate_descent import LassoProblems
from sparkfs._models.linear.gram import GramPlan, SystemCache
from sparkfs._models.linear.matrix import DesignMatrix
from sparkfs._models.linear.model_batch import BatchFit, ModelBatch
from sparkfs._models.linear.penalty import Penalty
from sparkfs._models.linear.quasi_newton import (
    ConvergenceCriterion,
    HessianEstimate,
    InverseHessians,
    Losses,
    ProximalHessians,
    QuasiNewton,
)
from sparkfs._models.linear.scorer import LinearProblem
from sparkfs._models.linear.training import Derivatives, ExpansionPoint, TrainingData
from sparkfs._validation.scorer import Moves

MAX_PASSES = 100

_HESSIAN_REFRESH_PASSES = (5, 10, 20)
"""The passes at which each unconverged model gets a new Hessian at its current point.

Batches of several models share work, so they skip the first refresh. No refresh follows pass 20: a
model that separates the classes needs the quasi-Newton history, which a refresh discards.
"""

_NEWTON_TOLERANCE_FACTOR = 20
"""An exact Newton step is accepted unevaluated if it predicts a gain below this many tolerances."""

_MIN_RELATIVE_GAIN = 1e-2
"""With a lasso penalty, a coefficient stays 0 if its gain is below this many tolerances."""


@dataclass(frozen=True)
class FoldJob:
    """A step's models on one fold."""

    fold_id: int
    moves: Moves
    initial_point: Floats
    """Margins x all columns: the base's solution, or an initial point if there are no moves."""

    batches: list[ModelBatch]


@dataclass
class _SolverRun:
    """The solver state of one `ModelBatch` of a job."""

    job: FoldJob
    models: ModelBatch
    solver: QuasiNewton
    is_unchanged: Bools
    """The mask of models whose predictions equal the base's."""

    @property
    def is_unsolved(self) -> Bools:
        """The mask of active or stalled models. Passes skip stalled ones until a refresh."""
        return self.solver.is_active | self.solver.is_stalled

    def get_proposals(self) -> BatchFit:
        active_indices = np.flatnonzero(self.solver.is_active)
        return BatchFit(self.job.fold_id, self.models, self.solver.proposal).take(active_indices)

    def get_result(self) -> tuple[BatchFit, Floats]:
        losses = np.where(self.is_unchanged, np.inf, self.solver.loss)
        return BatchFit(self.job.fold_id, self.models, self.solver.point), losses


class GlmFitter:
    def __init__(
        self,
        problem: LinearProblem,
        training_data: TrainingData,
        pilot_sample: DesignMatrix,
        on_unconverged: Callable[[], None],
    ) -> None:
        self._problem = problem
        self._training_data = training_data
        self._pilot_sample = pilot_sample
        self._design, self._on_unconverged = problem.design, on_unconverged

    def fit(self, jobs: Sequence[FoldJob]) -> list[list[tuple[BatchFit, Floats]]]:
        """Return the fits and their training losses, for each batch of each job."""
        runs_by_job = self._start_runs(jobs)
        runs = [run for job_runs in runs_by_job for run in job_runs]
        restarts: list[tuple[tuple[_SolverRun, int], _SolverRun]] = []
        for pass_number in range(1, MAX_PASSES + 1):
            runs = [run for run in runs if run.is_unsolved.any()]
            if pass_number in _HESSIAN_REFRESH_PASSES:
                is_full_refresh = pass_number > _HESSIAN_REFRESH_PASSES[0]
                stale_runs = [run for run in runs if is_full_refresh or len(run.models) == 1]
                unsolved_models = [
                    (run, int(i)) for run in stale_runs for i in np.flatnonzero(run.is_unsolved)
                ]
                new_jobs = [self._detach_model(*pair) for pair in unsolved_models]
                new_runs = [run for (run,) in self._start_runs(new_jobs)]
                restarts += zip(unsolved_models, new_runs, strict=True)
                runs = [run for run in runs + new_runs if run.is_unsolved.any()]
            if not runs:
                break
            if active_runs := [run for run in runs if run.solver.is_active.any()]:
                all_losses = self._training_data.compute_losses(
                    [run.get_proposals() for run in active_runs]
                )
                for run, losses in zip(active_runs, all_losses, strict=True):
                    run.solver.update(losses)
        if any(run.is_unsolved.any() for run in runs):
            self._on_unconverged()
        for (run, model_index), restarted_run in reversed(restarts):
            solution = restarted_run.get_result()[0].expand_coefficients(0, self._design.width + 1)
            run.solver.point[model_index] = solution[:, run.models.column_ids[model_index]]
            run.solver.loss[model_index] = restarted_run.solver.loss[0]
        return [[run.get_result() for run in job_runs] for job_runs in runs_by_job]

    def take_newton_steps(self, jobs: Sequence[FoldJob]) -> list[list[BatchFit]]:
        """Return the fits after one Newton step, for each batch of each job, in one pass."""

        def get_first_step(run: _SolverRun) -> BatchFit:
            solver = run.solver
            points = np.where(solver.is_active[:, None, None], solver.proposal, solver.point)
            return BatchFit(run.job.fold_id, run.models, points)

        return [list(map(get_first_step, runs)) for runs in self._start_runs(jobs)]

    def _detach_model(self, run: _SolverRun, model_index: int) -> FoldJob:
        """Deactivate ``model_index``, and return a single-model job that resumes from its point."""
        run.solver.is_active[model_index] = run.solver.is_stalled[model_index] = False
        point = run.get_result()[0].expand_coefficients(model_index, self._design.width + 1)
        column_ids = np.sort(
            np.delete(run.models.column_ids[model_index], run.models.removed_indices[model_index])
        )
        moves = Moves(self._design.get_candidates(column_ids))
        return FoldJob(run.job.fold_id, moves, point, [ModelBatch.from_base(column_ids)])

    def _start_runs(self, jobs: Sequence[FoldJob]) -> list[list[_SolverRun]]:
        """Create each job's solver runs, in one pass unless ``jobs`` is empty."""
        expansions = list(map(self._create_expansion_point, jobs))
        derivatives = self._training_data.compute_derivatives(expansions) if jobs else []
        return [
            _SolverFactory(self._problem, self._training_data, *args).create_runs()
            for args in zip(jobs, expansions, derivatives, strict=True)
        ]

    def _create_expansion_point(self, job: FoldJob) -> ExpansionPoint:
        (base, candidate_ids), family = job.moves, self._problem.family
        models = ModelBatch.from_base(self._design.get_model_columns(base))
        point = BatchFit(job.fold_id, models, models.gather(job.initial_point))
        # A lasso penalty is not rotation invariant, so it requires the identity basis.
        can_rotate = family.margin_count > 1 and not self._problem.objective.has_lasso
        basis = np.eye(family.margin_count)
        if can_rotate:
            basis = family.compute_basis(point.compute_margins(self._pilot_sample)[0])
        plan = GramPlan(self._design, base, [c for c in candidate_ids if c not in base])
        return ExpansionPoint(point, plan, basis)


class _SolverFactory:
    """Creates a job's solvers from the derivatives at its initial point."""

    def __init__(
        self,
        problem: LinearProblem,
        training_data: TrainingData,
        job: FoldJob,
        expansion: ExpansionPoint,
        derivatives: Derivatives,
    ) -> None:
        self._problem, self._job, self._fold = problem, job, training_data.folds[job.fold_id]
        self._basis, self._base_ids = expansion.basis, expansion.point.models.base_ids
        self._losses, self._hessians = derivatives.losses, derivatives.hessians
        ridge = self._losses.ridge_factor * self._fold.penalty.ridge
        self._gradient = self._losses.gradient[0] + ridge * job.initial_point
        self._systems = [SystemCache(hessian, problem.design) for hessian in self._hessians]
        # Stopping at e above the minimum loss changes a held-out score by about e + sqrt(e / rows),
        # so more rows allow a larger tolerance. Scores are accurate to about 1e-5.
        tolerance = float(np.clip(2e-11 * problem.folds.effective_size, 1e-9, 1e-5))
        self._criterion = ConvergenceCriterion(
            tolerance, problem.family.get_min_loss(self._fold.null_loss)
        )

    def create_runs(self) -> list[_SolverRun]:
        return [self._create_run(models) for models in self._job.batches]

    def _create_run(self, models: ModelBatch) -> _SolverRun:
        job, fold, model_count = self._job, self._fold, len(models)
        point, candidate_ids = models.gather(job.initial_point), job.moves.candidate_ids
        is_removal = bool(candidate_ids) and candidate_ids[0] in job.moves.base
        family, objective = self._problem.family, self._problem.objective
        has_lasso = objective.has_lasso
        compute_step = self._compute_proximal_step if has_lasso else self._compute_newton_step
        curvature, proposal, baseline, is_unchanged = compute_step(models, is_removal)

        loss = np.full(model_count, np.inf if is_removal else self._losses.loss[0])
        gradient = models.gather(self._losses.gradient[0])
        initial_losses = Losses(loss, gradient, self._losses.ridge_factor.repeat(model_count))
        penalty = Penalty(
            *(models.gather(p[None]) for p in (fold.penalty.ridge, fold.penalty.lasso))
        )
        fallback = models.gather(fold.null_point), 2 * max(fold.null_loss, self._losses.loss[0])
        solver = QuasiNewton(
            curvature, penalty, self._criterion, (point, initial_losses), proposal, fallback
        )
        if not candidate_ids:
            is_exact = family.margin_count == 1 and not objective.has_adaptive_ridge
            is_solved = solver.is_gain_below(_NEWTON_TOLERANCE_FACTOR if is_exact else 1)
            solver.set_solutions(is_solved, proposal)
            return _SolverRun(job, models, solver, np.zeros(1, dtype=bool))
        # Adding or removing an uninformative column must not change the base's predictions.
        # Otherwise, additional iterations would produce a spurious gain.
        solver.set_solutions(is_unchanged, baseline)
        return _SolverRun(job, models, solver, is_unchanged)

    def _compute_newton_step(
        self, models: ModelBatch, is_removal: bool
    ) -> tuple[HessianEstimate, Floats, Floats, Bools]:
        """Return the Hessians, Newton proposal, base-equivalent point and unchanged-model mask."""
        basis, systems = self._basis, [cache.create_systems(models) for cache in self._systems]

        def solve_rotated(rhs: Floats) -> Floats:
            return basis.T @ np.stack([s.solve(rhs[:, i]) for i, s in enumerate(systems)], 1)

        pairs = zip(self._hessians, basis @ self._job.initial_point, strict=True)
        target = np.array([hessian.multiply(point) for hessian, point in pairs])
        proposal = solve_rotated(models.gather(target - basis @ self._gradient))
        baseline = (
            solve_rotated(models.gather(target))
            if is_removal
            else models.gather(self._job.initial_point)
        )
        is_unchanged = systems[0].ranks == self._systems[0].get_base_system(self._base_ids).rank
        curvature = InverseHessians(lambda gradient: solve_rotated(basis @ gradient))
        return curvature, proposal, baseline, is_unchanged

    def _compute_proximal_step(
        self, models: ModelBatch, is_removal: bool
    ) -> tuple[HessianEstimate, Floats, Floats, Bools]:
        point, design = models.gather(self._job.initial_point), self._problem.design
        problems = LassoProblems(self._hessians, models, self._fold.penalty.lasso, design.spans)
        curvature, model_mask = ProximalHessians(problems, point.shape), np.ones(len(models), bool)
        min_gain = self._criterion.compute_min_gain(self._losses.loss).repeat(len(models))
        # A removed high-cardinality string is not in `models.base_ids`, which shifts the gradient.
        dropped_slopes = self._job.initial_point.copy()
        dropped_slopes[:, models.base_ids] = 0.0
        shift = np.array(
            [
                hessian.multiply(slopes)
                for hessian, slopes in zip(self._hessians, dropped_slopes, strict=True)
            ]
        )
        gradient = models.gather(self._gradient - shift)
        proposal = point + curvature.compute_step(point, gradient, model_mask, min_gain)
        if is_removal:
            removed_slopes = np.take_along_axis(point, models.removed_indices[:, None, :], axis=2)
            is_unchanged = np.abs(removed_slopes).sum((1, 2)) + np.abs(dropped_slopes).sum() == 0
            return curvature, proposal, point, is_unchanged
        is_added = ~np.isin(models.column_ids, self._base_ids)[:, None, :]
        diagonal = models.gather(self._hessians[0].diagonal[None])
        gains = (proposal**2 * is_added * diagonal).sum((1, 2))
        return curvature, proposal, point, gains < _MIN_RELATIVE_GAIN * min_gain

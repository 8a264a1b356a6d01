"""A quasi-Newton method for many problems, which share each pass over the data.

It starts from the exact Hessian of a nearby problem, so the first step is Newton's, and a few more
converge on gradients alone. A smooth problem takes L-BFGS steps (Liu and Nocedal 1989). With a
lasso penalty, a step minimizes the BFGS quadratic plus the penalty (Lee, Sun and Saunders 2014).

Points and gradients are problems x margins x columns.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from sparkfs._core.arrays import Bools, Floats
from sparkfs._models.linear.coordinate_descent import LassoProblems
from sparkfs._models.linear.penalty import Penalty

_HISTORY_SIZE = 20
_SUFFICIENT_DECREASE = 1e-4  # Armijo's condition.
_BACKTRACK_RANGE = (0.05, 0.5)  # The minimum and maximum scale applied to a rejected step.
_INNER_TOLERANCE = 1e-4  # Coordinate descent's tolerance, relative to the outer tolerance.

_STALL_TOLERANCE_FACTOR = 20
"""If a full step's predicted gain exceeds this many tolerances and backtracking finds no decrease,
the problem is stalled. A smaller predicted gain may be an error of the estimated Hessian."""


class HessianEstimate(Protocol):
    """An estimate of each problem's Hessian, including the ridge."""

    def compute_step(
        self, point: Floats, gradient: Floats, mask: Bools, min_gain: Floats
    ) -> Floats:
        """Return the step to the estimated minimum, for at least the problems in ``mask``."""

    def update(self, step: Floats, change: Floats, inverse_product: Floats) -> None:
        """Record the gradient's ``change`` along ``step``, and 1 / (step . change)."""


class InverseHessians:
    def __init__(self, solve: Callable[[Floats], Floats]) -> None:
        self._solve = solve
        self._history: deque[tuple[Floats, Floats, Floats]] = deque(maxlen=_HISTORY_SIZE)

    def compute_step(
        self, point: Floats, gradient: Floats, mask: Bools, min_gain: Floats
    ) -> Floats:
        """Compute the step by the L-BFGS two-loop recursion."""
        q, alphas = -gradient, []
        for step, change, rho in reversed(self._history):
            alphas.append(rho * _compute_dot(step, q))
            q -= _expand_dims(alphas[-1]) * change
        q = self._solve(q)
        for step, change, rho in self._history:
            q += _expand_dims(alphas.pop() - rho * _compute_dot(change, q)) * step
        return q

    def update(self, step: Floats, change: Floats, inverse_product: Floats) -> None:
        self._history.append((step, change, inverse_product))


class ProximalHessians:
    def __init__(self, problems: LassoProblems, shape: tuple[int, ...]) -> None:
        self._problems, self._step, self._product = problems, np.zeros(shape), np.zeros(shape)

    def compute_step(
        self, point: Floats, gradient: Floats, mask: Bools, min_gain: Floats
    ) -> Floats:
        solution, product = self._problems.solve(point, gradient, mask, _INNER_TOLERANCE * min_gain)
        self._step[mask], self._product[mask] = (solution - point)[mask], product[mask]
        return solution - point

    def update(self, step: Floats, change: Floats, inverse_product: Floats) -> None:
        # The BFGS update is the same for any multiple of the step.
        curvature = _compute_dot(self._step, self._product)
        is_valid = (inverse_product > 0) & (curvature > 0)
        self._problems.add_term(change, inverse_product * is_valid)
        self._problems.add_term(self._product.copy(), -1 / np.where(is_valid, curvature, np.inf))


@dataclass(frozen=True)
class Losses:
    """The mean loss at a point of each problem, and its gradient, both without the penalty."""

    loss: Floats
    gradient: Floats
    ridge_factor: Floats
    """The multiplier of the ridge penalty at that point."""


@dataclass(frozen=True)
class ConvergenceCriterion:
    """Convergence means a full step's predicted gain is below ``tolerance`` times the loss."""

    tolerance: float
    min_loss: float
    """The lower bound on the loss in that test."""

    def compute_min_gain(self, loss: Floats) -> Floats:
        return self.tolerance * np.fmax(np.nan_to_num(loss, posinf=0.0), self.min_loss)


class QuasiNewton:
    """The caller evaluates the `is_active` problems at `proposal`, then calls `update`."""

    def __init__(
        self,
        curvature: HessianEstimate,
        penalty: Penalty,
        criterion: ConvergenceCriterion,
        initial_state: tuple[Floats, Losses],
        proposal: Floats,
        fallback: tuple[Floats, float],
    ) -> None:
        """Start each problem at ``initial_state``, or at ``proposal`` if its loss is infinite.

        ``fallback`` is (point, max_loss): a proposal above max_loss is replaced by that point.
        """
        self._curvature, self._penalty, self._criterion = curvature, penalty, criterion
        self.point, self.proposal = initial_state[0].copy(), proposal
        self.loss, self._gradient = initial_state[1].loss.copy(), initial_state[1].gradient.copy()
        self._ridge = _expand_dims(initial_state[1].ridge_factor) * penalty.ridge
        self._fallback, self._max_loss = fallback[0], np.full(len(proposal), fallback[1])
        self.is_active: Bools = np.ones(len(proposal), dtype=bool)
        self.is_stalled: Bools = np.zeros(len(proposal), dtype=bool)
        """The mask of problems that stopped unsolved, because backtracking found no decrease."""

        self._is_full_step_small = self.is_gain_below(_STALL_TOLERANCE_FACTOR)

    def set_solutions(self, mask: Bools, solutions: Floats) -> None:
        self.point[mask] = solutions[mask]
        self.is_active &= ~mask

    def is_gain_below(self, factor: float) -> Bools:
        """Return whether the proposal's predicted gain is at most ``factor`` tolerances."""
        expected_gain = -self._compute_slope(self.proposal - self.point)
        max_gain = factor * self._criterion.compute_min_gain(self.loss)
        return np.isfinite(self.loss) & (expected_gain <= max_gain)

    def update(self, losses: Losses) -> None:
        """Accept or backtrack each proposal, given the ``losses`` of the active problems only."""
        is_active, loss, gradient = self.is_active, self.loss.copy(), self._gradient.copy()
        loss[is_active], gradient[is_active] = losses.loss, losses.gradient
        step, is_initial = self.proposal - self.point, ~np.isfinite(self.loss)
        with np.errstate(all="ignore"):  # A step may leave the link's range, or overflow.
            slope = self._compute_slope(step)
            objective = loss + self._compute_penalty(self.proposal)
            increase = objective - self.loss - self._compute_penalty(self.point)
            is_improved = np.where(
                is_initial, loss < self._max_loss, increase <= _SUFFICIENT_DECREASE * slope
            )
            is_accepted = is_active & is_improved & np.isfinite(_compute_dot(gradient, gradient))
            # After an overshoot, backtrack to the minimum of the quadratic interpolant.
            scale = np.clip(np.nan_to_num(-slope / (2 * (increase - slope))), *_BACKTRACK_RANGE)
            scale[~np.isfinite(loss)] = _BACKTRACK_RANGE[1]

        change = gradient - self._gradient + self._ridge * step
        change[~is_accepted | is_initial] = 0.0
        if ((product := _compute_dot(step, change)) > 0).any():
            self._curvature.update(step, change, 1 / np.where(product > 0, product, np.inf))
        self.point[is_accepted] = self.proposal[is_accepted]
        self.loss[is_accepted] = loss[is_accepted]
        self._gradient[is_accepted] = gradient[is_accepted]
        ridge_factors = _expand_dims(losses.ridge_factor[is_accepted[is_active]])
        self._ridge[is_accepted] = ridge_factors * self._penalty.ridge[is_accepted]

        min_gain = self._criterion.compute_min_gain(self.loss)
        next_step = self._curvature.compute_step(
            self.point, self._smooth_gradient, is_accepted, min_gain
        )
        self.proposal = self.point + np.where(
            _expand_dims(is_accepted), next_step, _expand_dims(scale) * step
        )
        # A step below the tolerance is applied without evaluation, because it squares the error.
        is_finished = is_active & self.is_gain_below(1)
        is_step_small = self.is_gain_below(_STALL_TOLERANCE_FACTOR)
        self._is_full_step_small[is_accepted] = is_step_small[is_accepted]
        self.is_stalled |= is_finished & ~self._is_full_step_small
        self.set_solutions(
            is_finished, np.where(_expand_dims(is_accepted), self.proposal, self.point)
        )
        is_restarted = self.is_active & is_initial & ~is_accepted
        self.proposal[is_restarted] = self.point[is_restarted] = self._fallback[is_restarted]
        self._max_loss[is_restarted] = np.inf

    @property
    def _smooth_gradient(self) -> Floats:
        return self._gradient + self._ridge * self.point

    def _compute_penalty(self, point: Floats) -> Floats:
        return (self._ridge * point**2 / 2 + self._penalty.lasso * np.abs(point)).sum(axis=(1, 2))

    def _compute_slope(self, step: Floats) -> Floats:
        """Return the objective's change along ``step``, with its smooth part linearized."""
        lasso_change = self._penalty.lasso * (np.abs(self.point + step) - np.abs(self.point))
        return _compute_dot(step, self._smooth_gradient) + lasso_change.sum(axis=(1, 2))


def _compute_dot(a: Floats, b: Floats) -> Floats:
    return np.einsum("mck,mck->m", a, b)


def _expand_dims(values: np.ndarray) -> np.ndarray:
    """Reshape one value per problem to broadcast against points."""
    return values[:, None, None]

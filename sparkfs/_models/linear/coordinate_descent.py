"""Minimizes a quadratic plus a lasso penalty, for all models of a `ModelBatch`.

This is cyclic coordinate descent on covariances (Friedman, Hastie and Tibshirani 2010). A sweep
costs O(k) per updated coefficient. A level's update skips the other levels of the same string.

Where columns are nearly collinear, as a string's levels are with the intercept, successive sweeps
take small steps in one direction. So a periodic line search extrapolates the last sweep's step
(the pattern move of Hooke and Jeeves 1961).
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparkfs._core.arrays import Bools, Floats, Ints
from sparkfs._core.jit import fastmath_kernel
from sparkfs._models.linear.gram import Gram
from sparkfs._models.linear.model_batch import ModelBatch

_MAX_SWEEPS = 5000
"""Only near-duplicate columns with a near-zero penalty need more, without effect on predictions."""

_SWEEPS_PER_SEARCH = 8
"""Between line searches, the error in the fast-converging directions must decay again."""

_MAX_DOUBLINGS = 20


class LassoProblems:
    """One lasso problem per model, with a block-diagonal matrix: one of ``grams`` per margin.

    `add_term` adds rank-one terms to that matrix.
    """

    def __init__(
        self, grams: Sequence[Gram], models: ModelBatch, lasso: Floats, spans: Ints
    ) -> None:
        """Create the problems. ``lasso`` and ``spans`` have one entry per design column."""
        self._base_grams = np.array(
            [gram.take(models.base_ids[:, None], models.base_ids) for gram in grams]
        )
        self._added_rows = np.array(
            [np.concatenate(g.take_added_columns(models), axis=2) for g in grams]
        )
        self._lasso, self._spans = models.gather(lasso), spans[models.base_ids]
        self._is_free = models.gather(grams[0].diagonal > 0).copy()  # type: ignore[arg-type]
        np.put_along_axis(self._is_free, models.removed_indices, False, axis=1)
        self._terms = np.empty((len(models), len(grams), self._is_free.shape[1], 0))
        self._factors = np.empty((len(models), 0))

    def add_term(self, vectors: Floats, factors: Floats) -> None:
        """Add factor * v v' to each model's matrix."""
        self._terms = np.concatenate([self._terms, vectors[..., None]], axis=3)
        self._factors = np.column_stack([self._factors, factors])

    def solve(
        self, point: Floats, gradient: Floats, model_mask: Bools, min_gain: Floats
    ) -> tuple[Floats, Floats]:
        """Return the minimizers for ``model_mask``, and the matrix times the step to each.

        ``gradient`` is the quadratic's gradient at ``point``. An update whose gain is below
        ``min_gain`` is skipped, so adding an uninformative column leaves a solution unchanged.
        """
        point, new_gradient = np.array(point, order="C"), np.array(gradient, order="C")
        matrices = self._base_grams, self._added_rows, self._terms, self._factors
        column_data = self._spans, np.ascontiguousarray(self._lasso), self._is_free
        _run_descent(
            *matrices, *column_data, np.flatnonzero(model_mask), min_gain, point, new_gradient
        )
        return point, new_gradient - gradient


@fastmath_kernel
def _run_descent(
    base_grams: Floats,
    added_rows: Floats,
    terms: Floats,
    all_factors: Floats,
    spans: Ints,
    lasso: Floats,
    is_free: Bools,
    model_indices: Ints,
    min_gain: Floats,
    points: Floats,
    gradients: Floats,
) -> None:
    """Overwrite ``points`` with the solutions, and ``gradients`` with the gradients there."""
    k, (_, margin_count, column_count) = len(spans), points.shape
    for model_id in model_indices:
        point = points[model_id]
        gradient = gradients[model_id]
        model_terms = terms[model_id]
        factors = all_factors[model_id]
        scales = np.zeros(len(factors))  # For each term, its factor times v'(point - start).
        old_state = point.copy(), gradient.copy(), scales.copy()
        for sweep_index in range(_MAX_SWEEPS):
            if sweep_index % _SWEEPS_PER_SEARCH == 0:
                _run_line_search((point, gradient, scales), old_state, model_terms, lasso[model_id])
            elif sweep_index % _SWEEPS_PER_SEARCH == _SWEEPS_PER_SEARCH - 1:
                old_state = point.copy(), gradient.copy(), scales.copy()
            has_converged = True
            for margin_id in range(margin_count):
                g = gradient[margin_id]
                gram_rows = added_rows[margin_id, model_id]
                start = 0
                end = 0
                for j in range(column_count):
                    gram_row = base_grams[margin_id, j] if j < k else gram_rows[j - k]
                    if j >= k or spans[j]:
                        start, end = j, j + (spans[j] if j < k else 1)
                    slope = g[j]
                    curvature = gram_row[j]
                    old_value = point[margin_id, j]
                    new_value = 0.0
                    for t in range(len(factors)):
                        slope += scales[t] * model_terms[margin_id, j, t]
                        curvature += factors[t] * model_terms[margin_id, j, t] ** 2
                    if is_free[model_id, j] and curvature > 0:
                        target = curvature * old_value - slope
                        new_value = (
                            np.sign(target) * max(abs(target) - lasso[model_id, j], 0.0) / curvature
                        )
                    delta = new_value - old_value
                    if delta == 0 or (
                        new_value != 0 and curvature * delta * delta <= min_gain[model_id]
                    ):
                        continue
                    point[margin_id, j], has_converged = new_value, False
                    g[j] += delta * gram_row[j]
                    for i in range(start):
                        g[i] += delta * gram_row[i]
                    for i in range(end, len(gram_row)):
                        g[i] += delta * gram_row[i]
                    for i in range(len(gram_row), column_count):
                        g[i] += delta * gram_rows[i - k, j]
                    for t in range(len(factors)):
                        scales[t] += factors[t] * model_terms[margin_id, j, t] * delta
            if has_converged:
                break
        for margin_id in range(margin_count):
            for j in range(column_count):
                for t in range(len(factors)):
                    gradient[margin_id, j] += scales[t] * model_terms[margin_id, j, t]


@fastmath_kernel
def _run_line_search(state: Any, old_state: Any, terms: Floats, lasso: Floats) -> None:
    """Extrapolate ``state`` from ``old_state`` in place, doubling the step while loss decreases.

    Both are tuples (point, gradient, rank-one term scales), whose items are linear in the step.
    """
    (point, gradient, scales), (old_point, old_gradient, old_scales) = state, old_state
    slope = curvature = 0.0
    for margin_id, j in np.ndindex(point.shape):
        derivative = gradient[margin_id, j]
        gradient_change = gradient[margin_id, j] - old_gradient[margin_id, j]
        for t in range(len(scales)):
            derivative += scales[t] * terms[margin_id, j, t]
            gradient_change += (scales[t] - old_scales[t]) * terms[margin_id, j, t]
        slope += (point[margin_id, j] - old_point[margin_id, j]) * derivative
        curvature += (point[margin_id, j] - old_point[margin_id, j]) * gradient_change

    best_step = min_change = 0.0
    for exponent in range(_MAX_DOUBLINGS):
        step = 2.0**exponent
        loss_change = step * (slope + step * max(curvature, 0.0) / 2)
        for margin_id, j in np.ndindex(point.shape):
            x = point[margin_id, j]
            loss_change += lasso[j] * (abs(x + step * (x - old_point[margin_id, j])) - abs(x))
        if not loss_change < min_change:
            break
        best_step, min_change = step, loss_change

    for margin_id, j in np.ndindex(point.shape):
        point[margin_id, j] += best_step * (point[margin_id, j] - old_point[margin_id, j])
        gradient[margin_id, j] += best_step * (gradient[margin_id, j] - old_gradient[margin_id, j])
    for t in range(len(scales)):
        scales[t] += best_step * (scales[t] - old_scales[t])

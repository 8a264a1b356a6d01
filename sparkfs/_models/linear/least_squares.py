"""Scores subsets as Spark's LinearRegression would, from co-moments taken in one pass.

The co-moments of a fold's training parts give every subset's coefficients, and those of its
validation part give the squared error, with no further pass. Other metrics, such as
the mean absolute error, need a pass for each step. The driver holds 2 x folds x columns^2 doubles.

Paired comparisons need the error per jackknife group. Within `_MAX_JACKKNIFE_BYTES`, co-moments are
kept per group too. Otherwise, each subset to be compared costs a pass.

`MixedMoments` never builds dense one-hot columns. For s strings and p numbers a row costs
O((s + p)^2), regardless of the level count. A state holds only the level pairs that co-occur.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
lazy import scipy.sparse

from sparkfs._core.arrays import Bools, Floats, Ints
from sparkfs._core.collection import Pairs, sum_by_key
from sparkfs._core.moments import CenteredBlock, LazyMoments, Moments, to_sparse
from sparkfs._data.batch import Batch
from sparkfs._models.linear.coordinate_descent import LassoProblems
from sparkfs._models.linear.design import DesignLayout
from sparkfs._models.linear.families import GlmFamily
from sparkfs._models.linear.gram import Gram, SystemCache
from sparkfs._models.linear.links import LINKS
from sparkfs._models.linear.model_batch import BatchFit, ModelBatch
from sparkfs._models.linear.penalty import Objective
from sparkfs._models.linear.scorer import LinearProblem, LinearScorer, StepFits
from sparkfs._validation.folds import Folds
from sparkfs._validation.metrics import RegressionMetric
from sparkfs._validation.scorer import Moves, Subset

_CONSTANT_TOLERANCE = 1e-12
"""An indicator column is constant if its level's weight fraction exceeds 1 minus this value."""


@dataclass(frozen=True)
class Covariances:
    mean: Floats
    matrix: Floats


@dataclass(frozen=True)
class MixedMoments:
    """Mergeable co-moments of numeric and one-hot columns without missing values."""

    numeric_moments: Moments
    pair_weights: Any = None
    """Sparse, levels x levels: the total weight of the rows that have both levels."""

    level_sums: Any = None
    """Levels x numbers: the weighted sum of the deviations from the numbers' means."""

    @staticmethod
    def from_codes(centered_values: CenteredBlock, codes: Ints, level_count: int) -> MixedMoments:
        """Compute the moments. ``codes`` is rows x strings: the one-hot column of each 1."""
        moments = Moments.from_blocks(centered_values, centered_values)
        row_count, string_count = codes.shape
        sqrt_weights = (
            np.ones(row_count)
            if centered_values.weights is None
            else np.sqrt(centered_values.weights)
        )
        row_starts = string_count * np.arange(row_count + 1)
        entries = np.repeat(sqrt_weights, string_count), codes.ravel(), row_starts
        x = scipy.sparse.csr_array(entries, shape=(row_count, level_count))
        pair_weights = x.T @ x
        sums = x.T @ centered_values.deviations - np.outer(
            pair_weights.diagonal(), moments.x.offset
        )
        return MixedMoments(moments, pair_weights, sums)

    def __add__(self, other: MixedMoments) -> MixedMoments:
        moments = self.numeric_moments + other.numeric_moments
        if self.level_sums is None:
            return MixedMoments(moments)
        sums = self._recenter_sums(moments) + other._recenter_sums(moments)
        return MixedMoments(moments, self.pair_weights + other.pair_weights, sums)

    def compute_covariances(self, is_number: Bools) -> Covariances:
        """Return the covariances of all columns, in the order of ``is_number``."""
        weight = self.numeric_moments.pair_weights.item()
        number_means = self.numeric_moments.x.mean[:, 0]
        if self.level_sums is None:
            return Covariances(number_means, self.numeric_moments.cross_product / weight)
        number_ids, level_ids = np.flatnonzero(is_number), np.flatnonzero(~is_number)
        mean, fractions = np.zeros(len(is_number)), self.pair_weights.diagonal() / weight
        mean[level_ids] = fractions
        matrix, pairs = np.outer(-mean, mean), self.pair_weights.tocoo()
        matrix[level_ids[pairs.row], level_ids[pairs.col]] += pairs.data / weight
        constant_ids = level_ids[fractions > 1 - _CONSTANT_TOLERANCE]
        matrix[constant_ids] = matrix[:, constant_ids] = 0.0
        mean[number_ids], matrix[np.ix_(number_ids, number_ids)] = (
            number_means,
            self.numeric_moments.cross_product / weight,
        )
        matrix[np.ix_(level_ids, number_ids)] = self.level_sums / weight
        matrix[np.ix_(number_ids, level_ids)] = self.level_sums.T / weight
        return Covariances(mean, matrix)

    def _recenter_sums(self, merged_moments: Moments) -> Floats:
        source, target = self.numeric_moments.x, merged_moments.x
        shift = (source.center - target.center) + (source.offset - target.offset)
        return self.level_sums + np.outer(self.pair_weights.diagonal(), shift)


_MIN_RELATIVE_MSE = 1e-13
"""An MSE below this fraction of the label's variance is rounding error, and may be negative."""

_LASSO_TOLERANCE = 1e-15
"""Coordinate descent skips updates whose gain is below this fraction of the label's variance."""

_MAX_JACKKNIFE_BYTES = 32 << 20


@dataclass(frozen=True)
class FoldCovariances:
    """The covariances of the design's columns, with the label at the intercept's index."""

    training_moments: list[Covariances]
    validation_moments: list[Covariances]
    jackknife_moments: list[Covariances] | None
    """Per fold, with each jackknife group left out. None above `_MAX_JACKKNIFE_BYTES`."""


class MomentAggregator:
    """Aggregates moments by part and jackknife group, for each distinct weight role."""

    def __init__(self, design: DesignLayout, folds: Folds, weight_roles: list[str | None]) -> None:
        self._design, self._weight_roles = design, list(dict.fromkeys(weight_roles))
        group_bytes = 8 * len(self._weight_roles) * folds.part_count * (design.width + 1) ** 2
        is_narrow = group_bytes * folds.jackknife_group_count <= _MAX_JACKKNIFE_BYTES
        self._folds = folds if is_narrow else replace(folds, jackknife_group_count=1)
        self.nbytes = group_bytes * self._folds.jackknife_group_count

    def compute_states(self, batch: Batch) -> Pairs[MixedMoments | LazyMoments]:
        """Yield the moments by cell and weight role, as `LazyMoments` if no column is a string."""
        design, cell_ids = self._design, self._folds.assign_cells(batch)
        level_count = int(np.count_nonzero(~design.is_number))
        codes = design.extract_codes(batch.values)
        numbers = design.extract_numbers(batch.values)
        label = batch.label - batch.roles.get("offset", 0.0)
        sparse_z = None if level_count else to_sparse(numbers, label)
        for cell_id in np.flatnonzero(np.bincount(cell_ids)).tolist():
            row_ids = np.flatnonzero(cell_ids == cell_id)
            z = (
                np.column_stack([numbers[row_ids], label[row_ids]])
                if sparse_z is None
                else sparse_z[row_ids]
            )
            for i, role in enumerate(self._weight_roles):
                key = len(self._weight_roles) * cell_id + i
                weights = batch.roles[role][row_ids] if role else None
                if sparse_z is not None:
                    yield key, LazyMoments.from_sparse(z, z, weights)
                elif level_count:
                    centered_values = CenteredBlock(z, weights)
                    yield key, MixedMoments.from_codes(centered_values, codes[row_ids], level_count)
                else:
                    centered_values = CenteredBlock(z, weights)
                    yield key, LazyMoments(Moments.from_blocks(centered_values, centered_values))

    def compute_covariances(self, states: dict[int, MixedMoments | LazyMoments]) -> FoldCovariances:
        folds, role_count, is_number = self._folds, len(self._weight_roles), self._design.is_number
        sums = {
            key: MixedMoments(state.to_moments()) if isinstance(state, LazyMoments) else state
            for key, state in states.items()
        }
        fit_moments, score_moments = (
            {key // role_count: moments for key, moments in sums.items() if key % role_count == i}
            for i in (0, role_count - 1)
        )
        part_moments = self._sum_by_part(score_moments)
        jackknife_sums = folds.iterate_jackknife_sums(score_moments)
        return FoldCovariances(
            [
                state.compute_covariances(is_number)
                for state in folds.sum_training_states(self._sum_by_part(fit_moments))
            ],
            [
                part_moments[part_id].compute_covariances(is_number)
                for part_id in folds.validation_part_ids
            ],
            [state.compute_covariances(is_number) for state in jackknife_sums]
            if folds.jackknife_group_count > 1
            else None,
        )

    def _sum_by_part(self, cell_moments: dict[int, MixedMoments]) -> dict[int, MixedMoments]:
        return sum_by_key(
            (cell_id // self._folds.jackknife_group_count, cell_moments[cell_id])
            for cell_id in sorted(cell_moments)
        )


class _NormalEquations:
    """One fold's normal equations. Numeric columns are mean-centered; one-hot columns are not."""

    def __init__(
        self, covariances: Covariances, design: DesignLayout, objective: Objective
    ) -> None:
        """Build the equations, overwriting ``covariances.matrix``."""
        matrix, self._design, self._has_lasso = covariances.matrix, design, objective.has_lasso
        self.origin = covariances.mean * design.is_number * objective.has_intercept
        mean, variances = covariances.mean - self.origin, matrix.diagonal().copy()
        self._rhs = np.r_[matrix[-1, :-1] + mean[:-1] * mean[-1], 0.0]
        self._min_gain = _LASSO_TOLERANCE * (variances[-1] + mean[-1] ** 2)
        matrix[-1] = matrix[:, -1] = 0.0
        mean[-1] = 1.0
        uncentered_ids = np.flatnonzero(mean)
        matrix[uncentered_ids] += np.outer(mean[uncentered_ids], mean)

        penalty = objective.compute_penalty(variances, variances[-1])
        is_varying = (variances > 0) & design.is_in_vector
        is_varying[-1] = objective.has_intercept
        self._gram = Gram.from_matrix(matrix).add_ridge(penalty.ridge, is_varying)
        self._lasso = penalty.lasso

    def solve(self, base_model: ModelBatch, batches: list[ModelBatch]) -> list[Floats]:
        """Return the coefficients of each batch as models x 1 x columns."""
        if not self._has_lasso:
            systems = SystemCache(self._gram, self._design)
            return [
                systems.create_systems(models).solve(models.gather(self._rhs))[:, None]
                for models in batches
            ]
        point = np.zeros(len(self._rhs))
        point[base_model.base_ids] = self._solve_lasso(base_model, point)[0, 0]
        return [self._solve_lasso(models, point) for models in batches]

    def _solve_lasso(self, models: ModelBatch, base_point: Floats) -> Floats:
        base_point = base_point * np.isin(np.arange(len(base_point)), models.base_ids)
        support_ids = np.flatnonzero(base_point)
        gradient = (
            self._gram.take(np.arange(len(base_point))[:, None], support_ids)
            @ base_point[support_ids]
            - self._rhs
        )
        problems = LassoProblems([self._gram], models, self._lasso, self._design.spans)
        model_mask, min_gain = np.ones(len(models), bool), np.full(len(models), self._min_gain)
        point, model_gradients = models.gather(base_point[None]), models.gather(gradient[None])
        return problems.solve(point, model_gradients, model_mask, min_gain)[0]


@dataclass(frozen=True)
class _RoundedGaussian(GlmFamily):
    """A Gaussian family that predicts the exact label if the error is below ``tolerance``."""

    tolerance: float

    def compute_output(self, margins: Floats, label: Floats, output_kind: str) -> Floats:
        return np.where(np.abs(margins[:, 0] - label) < self.tolerance, label, margins[:, 0])


class LeastSquaresScorer(LinearScorer):
    """A `RefittingScorer` that solves the normal equations, or a lasso problem, on the driver.

    Args:
        problem: The model and data.
        covariances: The result of `MomentAggregator.compute_covariances`. Each matrix is square,
            of size ``design.width + 1``. The training matrices are overwritten.
        needs_pass: Whether the metric needs a pass, because ``covariances`` do not determine it.
    """

    def __init__(
        self, problem: LinearProblem, covariances: FoldCovariances, is_pass_needed: bool
    ) -> None:
        super().__init__(problem)
        self._validation_moments = covariances.validation_moments
        self._jackknife_moments = covariances.jackknife_moments
        label_std = np.sqrt(min(moments.matrix[-1, -1] for moments in self._validation_moments))
        self.family = _RoundedGaussian(0.0, LINKS["identity"], _MIN_RELATIVE_MSE**0.5 * label_std)
        self._is_pass_needed = is_pass_needed
        self._equations = [
            _NormalEquations(training_moments, self.design, self.objective)
            for training_moments in covariances.training_moments
        ]
        # Use the median over folds, because an outlier can distort one part's mean.
        fold_moments = [
            (moments.mean, moments.matrix.diagonal()) for moments in self._validation_moments
        ]
        means, variances = np.sort(fold_moments, axis=0)[self.folds.fold_count // 2]
        # A column within a standard deviation of 0 loses no precision uncentered, and stays sparse.
        is_centered = self.design.is_number & (means**2 > variances)
        self._origin = means * is_centered * self.objective.has_intercept
        self.center = self._origin[self.design.is_number][:-1]

    def score_jackknife(self, subset: Subset) -> Floats:
        if self._is_pass_needed or self._jackknife_moments is None:
            return super().score_jackknife(subset)
        fits, group_count = self._fit_subset(subset), self.folds.jackknife_group_count
        scores = [
            self._score_fits(fits[i // group_count], moments)
            for i, moments in enumerate(self._jackknife_moments)
        ]
        return np.reshape(scores, (self.folds.fold_count, -1))

    def _fit_steps(self, steps: Sequence[Moves]) -> list[StepFits]:
        return [self._solve_step(moves) for moves in steps]

    def _solve_step(self, moves: Moves) -> StepFits:
        subset_indices, batches = zip(*self.design.create_model_batches(moves), strict=True)
        base_model = ModelBatch.from_base(self.design.get_model_columns(moves.base))
        solutions = [equations.solve(base_model, list(batches)) for equations in self._equations]
        fits = (
            [
                self._recenter_fits(BatchFit(fold_id, models, beta[i]))
                for fold_id, beta in enumerate(solutions)
            ]
            for i, models in enumerate(batches)
        )
        return list(zip(subset_indices, fits, strict=True))

    def _recenter_fits(self, fits: BatchFit) -> BatchFit:
        """Shift the intercepts in place, from the fold's origin to the common ``_origin``."""
        origin = self._equations[fits.fold_id].origin
        shift = fits.models.gather(np.r_[(self._origin - origin)[:-1], 0.0])
        intercept_index, coefficients = len(fits.models.base_ids) - 1, fits.coefficients[:, 0]
        coefficients[:, intercept_index] += (coefficients * shift).sum(axis=1) + origin[-1]
        return fits

    def _score_held_out(self, batches: Sequence[list[BatchFit]], is_per_group: bool) -> Floats:
        if self._is_pass_needed or is_per_group:
            return super()._score_held_out(batches, is_per_group)
        fold_moments = self._validation_moments
        return np.vstack(
            [
                np.column_stack([self._score_fits(f, fold_moments[f.fold_id]) for f in fits])
                for fits in batches
            ]
        )

    def _score_fits(self, fits: BatchFit, moments: Covariances) -> Floats:
        assert isinstance(self.metric, RegressionMetric)
        (slopes, intercepts), models = fits.split_intercepts(), fits.models
        beta, variance, mean = slopes.coefficients[:, 0], moments.matrix[-1, -1], moments.mean[-1]
        column_means = models.gather(moments.mean - self._origin)
        bias = mean - intercepts.ravel() - (beta * column_means).sum(1)
        covariance = (beta * models.gather(moments.matrix[-1])).sum(axis=1)
        prediction_variance = _compute_quadratic_form(models, beta, moments.matrix)
        mse = variance - 2 * covariance + prediction_variance + bias**2
        mse = np.where(mse < _MIN_RELATIVE_MSE * variance, 0.0, mse)
        return self.metric.convert_mean_loss(mse, mean, variance)


def _compute_quadratic_form(models: ModelBatch, coefficients: Floats, matrix: Floats) -> Floats:
    base_part, added_part = np.hsplit(coefficients, [len(models.base_ids)])
    cross_gram, added_gram = Gram.from_matrix(matrix).take_added_columns(models)
    return (
        np.einsum(
            "mk,mk->m", base_part @ matrix[models.base_ids].take(models.base_ids, axis=1), base_part
        )
        + 2 * np.einsum("mw,mwk,mk->m", added_part, cross_gram, base_part)
        + np.einsum("mw,mwv,mv->m", added_part, added_gram, added_part)
    )

"""The passes over a GLM's training rows: their summary, Hessians, and losses with gradients."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sparkfs._core.arrays import Bools, Floats
from sparkfs._core.collection import Pairs, PartitionedCollection
from sparkfs._models.linear.design import DesignChunk
from sparkfs._models.linear.families import Family, GlmFamily
from sparkfs._models.linear.gram import Gram, GramPlan
from sparkfs._models.linear.model_batch import BatchFit
from sparkfs._models.linear.penalty import Penalty
from sparkfs._models.linear.quasi_newton import Losses
from sparkfs._models.linear.scorer import LinearProblem

_MIN_CURVATURE = 1e-4
"""Each row's minimum curvature, relative to the null model's. It keeps Hessians invertible."""

_MIN_CLASS_CURVATURE = 1e-12  # For a class that is absent from a fold.
_MAX_CACHED_MARGINS = 1 << 15
_MIN_MODELS_PER_CALL = 8


@dataclass(frozen=True)
class _TrainingSummary:
    """Mergeable sums and ranges of a set of rows, with the training weights w."""

    weight_sums: Floats  # [sum(w), sum(w**2), sum(w * saturated loss), sum(w * offset)]
    target_sums: Floats  # sum(w * t) for each of the family's targets t
    power_sums: Floats  # [sum(w * x), sum(w * x**2)] for each column x, and then for the label
    low: Floats  # For each column, and then for the offset.
    high: Floats

    @staticmethod
    def from_chunk(chunk: DesignChunk, family: Family, label_center: float) -> _TrainingSummary:
        w, label = chunk.fit_weights, chunk.label
        offset = np.zeros(len(w)) if chunk.offset is None else chunk.offset
        is_additive = isinstance(family, GlmFamily) and family.is_least_squares
        y = label - label_center - offset * is_additive
        label_summary = np.array([[w @ y], [w @ y**2], [offset.min()], [offset.max()]])
        summary = np.hstack([chunk.matrix.summarize(w), label_summary])
        weight_sums = np.array(
            [w.sum(), w @ w, w @ family.compute_saturated_losses(label), w @ offset]
        )
        return _TrainingSummary(
            weight_sums, family.encode_targets(label) @ w, summary[:2], *summary[2:]
        )

    def __add__(self, other: _TrainingSummary) -> _TrainingSummary:
        sums = self.weight_sums + other.weight_sums, self.target_sums + other.target_sums
        low, high = np.fmin(self.low, other.low), np.fmax(self.high, other.high)
        return _TrainingSummary(*sums, self.power_sums + other.power_sums, low, high)


@dataclass(frozen=True)
class TrainingFold:
    weight: float
    saturated_loss: float
    penalty: Penalty
    is_varying: Bools
    """Whether each column has a coefficient. Spark fits none for a constant column."""

    null_margins: Floats
    """The margins that predict the label's mean."""

    null_point: Floats
    """Margins x columns: the optimal intercept-only model, approximate if there is an offset."""

    null_loss: float

    @staticmethod
    def from_summary(summary: _TrainingSummary, problem: LinearProblem) -> TrainingFold:
        family, objective = problem.family, problem.objective
        weight, square_sum, loss_sum, offset_sum = summary.weight_sums
        x, xx = summary.power_sums / weight
        variances, means = xx - x**2, summary.target_sums / weight
        bessel_factor = weight / (weight - square_sum / weight) if weight**2 > square_sum else 1.0
        is_varying = (summary.low < summary.high)[:-1] & problem.design.is_in_vector
        is_varying[-1] = objective.has_intercept

        has_positive_domain = isinstance(family, GlmFamily) and family.has_positive_domain
        point = np.zeros((family.margin_count, len(is_varying)))
        margins = family.compute_null_margins(means)
        if objective.has_intercept:
            point[:, -1] = margins - (
                summary.low[-1] if has_positive_domain else offset_sum / weight
            )
        penalty = objective.compute_penalty(variances[:-1], variances[-1], bessel_factor)
        null_loss = family.estimate_null_loss(means, variances[-1])
        return TrainingFold(
            weight, loss_sum / weight, penalty, is_varying, margins, point, null_loss
        )


@dataclass(frozen=True)
class ExpansionPoint:
    """A point at which to compute derivatives: one model, and the columns that its moves add."""

    point: BatchFit
    plan: GramPlan
    basis: Floats
    """Directions x margins. One Hessian is computed per direction, without cross terms."""


@dataclass(frozen=True)
class Derivatives:
    losses: Losses
    """The loss of one problem, with the gradient for all columns."""

    hessians: list[Gram]
    """One Hessian per direction of the basis, including the ridge."""


class TrainingData:
    def __init__(self, problem: LinearProblem, chunks: PartitionedCollection[DesignChunk]) -> None:
        """Summarize each fold's training rows in one pass."""
        self._problem, self._chunks = problem, chunks
        family, center = problem.family, problem.label_center
        summaries = chunks.aggregate(
            lambda chunk: [(chunk.part_id, _TrainingSummary.from_chunk(chunk, family, center))]
        )
        self.folds = [
            TrainingFold.from_summary(summary, problem)
            for summary in problem.folds.sum_training_states(summaries)
        ]

    def compute_derivatives(self, expansions: Sequence[ExpansionPoint]) -> list[Derivatives]:
        """Compute the loss, gradient and Hessians at each of ``expansions``, in one pass."""
        family, is_training = self._problem.family, self._problem.folds.training_mask
        min_curvatures = [self._compute_min_curvature(expansion) for expansion in expansions]

        def compute_states(chunk: DesignChunk) -> Pairs[Floats]:
            for key, expansion in enumerate(expansions):
                if is_training[expansion.point.fold_id, chunk.part_id]:
                    yield key, _sum_derivatives(expansion, min_curvatures[key], family, chunk)

        entry_count = sum(expansion.plan.entry_count for expansion in expansions)
        sums = self._chunks.aggregate(compute_states, 8 * family.margin_count * entry_count)
        return [
            self._unpack_derivatives(expansion, sums[key])
            for key, expansion in enumerate(expansions)
        ]

    def compute_losses(self, proposals: Sequence[BatchFit]) -> list[Losses]:
        """Compute the losses and gradients of all ``proposals``, in one pass."""
        family, is_training = self._problem.family, self._problem.folds.training_mask
        is_adaptive = self._problem.objective.has_adaptive_ridge

        def compute_states(chunk: DesignChunk) -> Pairs[Floats]:
            for key, fits in enumerate(proposals):
                if is_training[fits.fold_id, chunk.part_id]:
                    yield key, _sum_losses(fits, family, chunk, is_adaptive)

        sums = self._chunks.aggregate(
            compute_states, sum(fits.coefficients.nbytes for fits in proposals)
        )
        return [
            self._unpack_losses(fits.fold_id, sums[key], fits.coefficients.shape)
            for key, fits in enumerate(proposals)
        ]

    def _unpack_losses(self, fold_id: int, sums: Floats, shape: tuple[int, ...]) -> Losses:
        """Convert ``sums``, models x [loss, working weight, gradient...], to mean losses."""
        means = sums / self.folds[fold_id].weight
        is_adaptive = self._problem.objective.has_adaptive_ridge
        loss = np.nan_to_num(means[:, 0], nan=np.inf, posinf=np.inf, neginf=np.inf)
        ridge_factor = means[:, 1] if is_adaptive else np.ones(len(means))
        return Losses(
            loss - self.folds[fold_id].saturated_loss, means[:, 2:].reshape(shape), ridge_factor
        )

    def _unpack_derivatives(self, expansion: ExpansionPoint, sums: Floats) -> Derivatives:
        plan, fold = expansion.plan, self.folds[expansion.point.fold_id]
        margin_count = self._problem.family.margin_count
        loss_sums, hessians = np.split(sums, [2 + margin_count * len(plan.column_ids)])
        losses = self._unpack_losses(
            expansion.point.fold_id, loss_sums[None], (1, margin_count, -1)
        )
        gradient = np.zeros((1, margin_count, len(fold.is_varying)))
        gradient[:, :, plan.column_ids] = np.nan_to_num(losses.gradient)
        ridge = losses.ridge_factor * fold.penalty.ridge
        grams = map(plan.build_gram, hessians.reshape(len(expansion.basis), -1) / fold.weight)
        ridge_grams = [gram.add_ridge(ridge, fold.is_varying) for gram in grams]
        return Derivatives(Losses(losses.loss, gradient, losses.ridge_factor), ridge_grams)

    def _compute_min_curvature(self, expansion: ExpansionPoint) -> Floats:
        family = self._problem.family
        null_margins = self.folds[expansion.point.fold_id].null_margins
        bound = _MIN_CURVATURE * family.compute_information(null_margins[:, None], expansion.basis)
        return bound + _MIN_CLASS_CURVATURE * (family.margin_count > 1)


def _sum_derivatives(
    expansion: ExpansionPoint, min_curvature: Floats, family: Family, chunk: DesignChunk
) -> Floats:
    x, w = chunk.matrix, chunk.fit_weights
    with np.errstate(all="ignore"):
        margins = chunk.add_offset(expansion.point.compute_margins(x))
        information = family.compute_information(margins[0], expansion.basis)
        information[~np.isfinite(information)] = 0.0
        loss, residuals = family.compute_losses(margins, chunk.label, w)
        gradient = x.compute_inner_products(residuals[0], expansion.plan.column_ids)
        hessians = [
            expansion.plan.compute_sums(x, weights)
            for weights in np.maximum(information, min_curvature) * w
        ]
    return np.concatenate([loss, [information[0] @ w], gradient.ravel(), *hessians])


def _sum_losses(fits: BatchFit, family: Family, chunk: DesignChunk, is_adaptive: bool) -> Floats:
    sums, w = [], chunk.fit_weights
    batch_size = max(_MAX_CACHED_MARGINS // len(w), _MIN_MODELS_PER_CALL) // family.margin_count
    with np.errstate(all="ignore"):
        for batch in fits.split(max(batch_size, 1)):
            margins = chunk.add_offset(batch.compute_margins(chunk.matrix))
            working_weights = np.zeros(len(margins))
            if is_adaptive:
                working_weights = family.compute_information(margins[:, 0], np.ones((1, 1))) @ w
            losses, residuals = family.compute_losses(margins, chunk.label, w)
            gradients = batch.project(residuals, chunk.matrix).reshape(len(losses), -1)
            sums.append(np.column_stack([losses, working_weights, gradients]))
    return np.vstack(sums)

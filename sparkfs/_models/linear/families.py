"""The losses of the linear family, as functions of a model's margins.

Margins are models x margins x rows. The caller silences floating-point warnings: a model whose
margins overflow, or leave the link's range, gets a loss that is not finite.

Without AVX-512, neither numpy nor numba vectorizes ``exp`` or ``log`` for doubles, so
`compute_log_losses` evaluates their series: a few nanoseconds per margin, accurate to 1e-11.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from sparkfs._core.arrays import Floats
from sparkfs._core.jit import fastmath_kernel
from sparkfs._models.linear.links import LINKS, Link, Log, Logit, Power
from sparkfs._validation.deviance import MIN_MEAN, compute_unit_deviances

_MAX_MARGIN = 40.0
"""Beyond this margin, a probability rounds to 0 or 1."""

_SQUARING_COUNT = 7
_EXP_SERIES = tuple(1 / math.factorial(n) for n in reversed(range(11)))
_ARTANH_SERIES = tuple(1 / (2 * n + 1) for n in reversed(range(11)))


@fastmath_kernel
def compute_log_losses(margins: Floats, label: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Return each model's loss and gradient, which overwrites ``margins`` (models x rows)."""
    # Three short loops run faster than one long one, whose operations form a dependency chain.
    odds, losses = np.empty(len(label)), np.empty(len(margins))
    for model_index in range(len(margins)):
        margin, loss = margins[model_index], 0.0

        # odds = exp(-|margin|), by squaring the exponential of a small fraction of it.
        for i in range(len(margin)):
            x, power = -min(abs(margin[i]), _MAX_MARGIN) / 2**_SQUARING_COUNT, _EXP_SERIES[0]
            for coefficient in _EXP_SERIES[1:]:
                power = power * x + coefficient
            for _ in range(_SQUARING_COUNT):
                power *= power
            odds[i] = power

        # log(1 + odds) = 2 artanh(z), with z at most 1/3.
        for i in range(len(margin)):
            z, series = odds[i] / (2.0 + odds[i]), _ARTANH_SERIES[0]
            for coefficient in _ARTANH_SERIES[1:]:
                series = series * (z * z) + coefficient
            loss += 2.0 * weights[i] * z * series

        for i in range(len(margin)):
            # The loss and the residual if the margin were infinite, and the finite correction.
            limit_residual = (1.0 if margin[i] > 0 else 0.0) - label[i]
            correction = odds[i] / (1.0 + odds[i])
            loss += weights[i] * limit_residual * margin[i]
            margin[i] = weights[i] * (
                limit_residual - correction if margin[i] > 0 else limit_residual + correction
            )
        losses[model_index] = loss
    return losses, margins


_MIN_PROBABILITY = 1e-15  # The lower bound on a class frequency, for classes absent from a fold.
_MARGIN_TOLERANCE = 1e-9  # A margin within this distance of a cutoff is treated as equal to it.
_MIN_RELATIVE_LOSS = 1e-8
"""The lower bound on a regression loss in the convergence test, as a fraction of the null loss."""


class Family(ABC):
    margin_count: int = 1

    def encode_targets(self, label: Floats) -> Floats:
        """Return margins x rows: the targets whose mean the model predicts."""
        return label[None]

    @abstractmethod
    def compute_null_margins(self, means: Floats) -> Floats:
        """Return the margins that predict ``means``, the means of `encode_targets`."""

    @abstractmethod
    def estimate_null_loss(self, means: Floats, variance: float) -> float:
        """Estimate the mean loss of predicting ``means``, given the label's ``variance``."""

    def get_min_loss(self, null_loss: float) -> float:
        """Return the lower bound on the loss that the relative convergence tolerance multiplies."""
        return null_loss

    @abstractmethod
    def compute_losses(
        self, margins: Floats, label: Floats, weights: Floats
    ) -> tuple[Floats, Floats]:
        """Return each model's total loss and its gradient. ``margins`` may be overwritten."""

    def compute_saturated_losses(self, label: Floats) -> Floats:
        """Return each row's `compute_losses` value for an exact prediction."""
        return np.zeros(len(label))

    @abstractmethod
    def compute_information(self, margins: Floats, basis: Floats) -> Floats:
        """Return directions x rows: the loss's expected curvature along each row of ``basis``.

        ``margins`` is margins x rows, for one model.
        """

    def compute_basis(self, margins: Floats) -> Floats:
        """Return an orthonormal basis of the margins in which the curvature is nearly diagonal."""
        return np.ones((1, 1))

    @abstractmethod
    def compute_output(self, margins: Floats, label: Floats, output_kind: str) -> Floats:
        """Return models x rows: the input of a `Metric` whose ``input_kind`` is ``output_kind``."""


@dataclass(frozen=True)
class GlmFamily(Family):
    """Half the unit deviance, for any family and link."""

    power: float | None
    """The variance power, as in `deviance.VARIANCE_POWERS`. None is the binomial family."""

    link: Link

    @staticmethod
    def from_link(power: float | None, link: Link) -> GlmFamily:
        """Create the fastest implementation for ``power`` and ``link``."""
        if power is None:
            return Binomial() if isinstance(link, Logit) else GlmFamily(power, link)
        return (_LogLinear if isinstance(link, Log) else GlmFamily)(power, link)

    @property
    def is_least_squares(self) -> bool:
        return self.power == 0 and self.link == LINKS["identity"]

    @property
    def has_positive_domain(self) -> bool:
        return isinstance(self.link, Power) and not self.is_least_squares

    def compute_null_margins(self, means: Floats) -> Floats:
        mean = means[0]
        if self.power != 0:
            mean = np.clip(mean, _MIN_PROBABILITY, None if self.power else 1 - _MIN_PROBABILITY)
        return np.array([self.link.to_margin(mean)])

    def estimate_null_loss(self, means: Floats, variance: float) -> float:
        if self.power is None:
            return _compute_entropy(np.r_[means, 1 - means])
        return float(variance / self._compute_variance(self._clip_means(means))[0] / 2)

    def get_min_loss(self, null_loss: float) -> float:
        return null_loss * (1.0 if self.power is None else _MIN_RELATIVE_LOSS)

    def compute_losses(
        self, margins: Floats, label: Floats, weights: Floats
    ) -> tuple[Floats, Floats]:
        means, slopes = self._invert_link(margins)
        losses = compute_unit_deviances(label, means[:, 0], self.power) @ weights / 2
        if self.has_positive_domain:
            losses[margins.min(axis=(1, 2), where=weights > 0, initial=1.0) <= 0] = np.inf
        residuals = np.nan_to_num((means - label) * slopes / self._compute_variance(means))
        return losses, residuals * weights

    def compute_information(self, margins: Floats, basis: Floats) -> Floats:
        means, slopes = self._invert_link(margins)
        return slopes**2 / self._compute_variance(means)

    def compute_output(self, margins: Floats, label: Floats, output_kind: str) -> Floats:
        if output_kind == "ranking":
            return margins[:, 0]
        return self._clip_means(self.link.to_mean(margins[:, 0]))

    def _invert_link(self, margins: Floats) -> tuple[Floats, Floats]:
        means = self.link.to_mean(margins)
        return self._clip_means(means), self.link.compute_slope(margins, means)

    def _clip_means(self, means: Floats) -> Floats:
        if self.power == 0:
            return means
        return means.clip(MIN_MEAN, None if self.power else 1 - MIN_MEAN)

    def _compute_variance(self, means: Floats) -> Floats:
        return means * (1 - means) if self.power is None else means**self.power


class _LogLinear(GlmFamily):
    """With the log link, the loss is a sum of exponentials of the margin, and needs no logarithm.

    For the power p it is F(2 - p) - y F(1 - p), where F(a) is the integral of exp(a * margin).
    """

    power: float

    def compute_losses(
        self, margins: Floats, label: Floats, weights: Floats
    ) -> tuple[Floats, Floats]:
        mean_term, mean_slopes = _integrate_exp(margins, 2 - self.power, weights)
        label_term, label_slopes = _integrate_exp(margins, 1 - self.power, weights * label)
        return mean_term - label_term, mean_slopes - label_slopes

    def compute_saturated_losses(self, label: Floats) -> Floats:
        # The loss at a margin of 0, minus half the deviance at that margin.
        integrals = [1 / a if a else 0.0 for a in (2 - self.power, 1 - self.power)]
        deviances = compute_unit_deviances(label, np.ones(1), self.power)
        return integrals[0] - label * integrals[1] - deviances / 2


@dataclass(frozen=True)
class Binomial(GlmFamily):
    """The binomial family with the logit link, computed by a compiled kernel."""

    power: None = None
    link: Link = LINKS["logit"]
    threshold: float | None = None
    """The probability above which class 1 is predicted. If None, the probability is predicted."""

    def compute_losses(
        self, margins: Floats, label: Floats, weights: Floats
    ) -> tuple[Floats, Floats]:
        losses, residuals = compute_log_losses(margins[:, 0], label, weights)
        return losses, residuals[:, None]

    def compute_output(self, margins: Floats, label: Floats, output_kind: str) -> Floats:
        if output_kind == "probability":
            return self.link.to_mean(margins[:, 0] * (2 * label - 1))
        if output_kind == "prediction" and self.threshold is not None:
            cutoff = self.link.to_margin(self.threshold) + _MARGIN_TOLERANCE
            return (margins[:, 0] > cutoff).astype(float)
        return super().compute_output(margins, label, output_kind)


@dataclass(frozen=True)
class Multinomial(Family):
    margin_count: int
    """The class count."""

    def encode_targets(self, label: Floats) -> Floats:
        return 1.0 * (label == np.arange(self.margin_count)[:, None])

    def compute_null_margins(self, means: Floats) -> Floats:
        log_means = np.log(means.clip(min=_MIN_PROBABILITY))
        return log_means - log_means.mean()

    def estimate_null_loss(self, means: Floats, variance: float) -> float:
        return _compute_entropy(means)

    def compute_losses(
        self, margins: Floats, label: Floats, weights: Floats
    ) -> tuple[Floats, Floats]:
        weighted_targets = self.encode_targets(label) * weights
        margins -= margins.max(axis=1, keepdims=True)
        label_margins = margins.reshape(len(margins), -1) @ weighted_targets.ravel()
        exp_sums = np.exp(margins, out=margins).sum(axis=1, keepdims=True)
        margins *= weights / exp_sums
        margins -= weighted_targets
        return np.log(exp_sums[:, 0]) @ weights - label_margins, margins

    def compute_information(self, margins: Floats, basis: Floats) -> Floats:
        p = _compute_softmax(margins[None])[0]
        return (basis**2 @ p - (basis @ p) ** 2).clip(min=0)

    def compute_basis(self, margins: Floats) -> Floats:
        """Return the mean curvature's eigenvectors, except the constant shift of all margins."""
        p = _compute_softmax(margins[None])[0]
        curvature = np.diag(p.mean(axis=1)) - p @ p.T / p.shape[1]
        # Subtracting 1 gives the constant shift the smallest eigenvalue.
        return np.linalg.eigh(curvature - 1)[1].T[1:]

    def compute_output(self, margins: Floats, label: Floats, output_kind: str) -> Floats:
        if output_kind == "ranking":
            return margins[:, 1] - margins[:, 0]
        if output_kind == "probability":
            return _compute_softmax(margins)[:, label.astype(np.intp), np.arange(len(label))]
        # Spark breaks ties by the lowest class index.
        cutoff = margins.max(axis=1, keepdims=True) - _MARGIN_TOLERANCE
        return (margins >= cutoff).argmax(axis=1).astype(float)


def _integrate_exp(margins: Floats, rate: float, weights: Floats) -> tuple[Floats, Floats]:
    """Return the weighted sum of the integral of exp(rate * margin), and its gradient."""
    if not rate:
        return margins[:, 0] @ weights, weights
    slopes = np.exp(margins if rate == 1 else rate * margins)
    slopes *= weights
    return slopes.sum(axis=(1, 2)) / rate, slopes


def _compute_softmax(margins: Floats) -> Floats:
    odds = np.exp(margins - margins.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


def _compute_entropy(fractions: Floats) -> float:
    fractions = fractions.clip(min=_MIN_PROBABILITY)
    return float(-fractions @ np.log(fractions))

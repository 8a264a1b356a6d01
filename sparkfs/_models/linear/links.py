"""The link functions of Spark's GLMs: from a mean to a margin (the linear predictor), and back."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
lazy from scipy.special import ndtr

from sparkfs._core.arrays import Floats


@dataclass(frozen=True)
class Link(ABC):
    @abstractmethod
    def to_margin(self, mean: float) -> float: ...

    @abstractmethod
    def to_mean(self, margins: Floats) -> Floats: ...

    @abstractmethod
    def compute_slope(self, margins: Floats, means: Floats) -> Floats:
        """Return the derivative of the mean with respect to the margin."""


@dataclass(frozen=True)
class Power(Link):
    """The margin is the mean to this power: 1 is the identity, and -1 the inverse."""

    exponent: float

    def to_margin(self, mean: float) -> float:
        return float(np.float64(mean) ** self.exponent)

    def to_mean(self, margins: Floats) -> Floats:
        return margins ** (1 / self.exponent)

    def compute_slope(self, margins: Floats, means: Floats) -> Floats:
        return margins ** (1 / self.exponent - 1) / self.exponent


class Log(Link):
    def to_margin(self, mean: float) -> float:
        return float(np.log(mean))

    def to_mean(self, margins: Floats) -> Floats:
        return np.exp(margins)

    def compute_slope(self, margins: Floats, means: Floats) -> Floats:
        return means


class Logit(Link):
    def to_margin(self, mean: float) -> float:
        return float(np.log(mean) - np.log1p(-mean))

    def to_mean(self, margins: Floats) -> Floats:
        return 1 / (1 + np.exp(-margins))

    def compute_slope(self, margins: Floats, means: Floats) -> Floats:
        return means * (1 - means)


class Probit(Link):
    def to_margin(self, mean: float) -> float:
        return NormalDist().inv_cdf(mean)

    def to_mean(self, margins: Floats) -> Floats:
        return ndtr(margins)

    def compute_slope(self, margins: Floats, means: Floats) -> Floats:
        return np.exp(-(margins**2) / 2) / np.sqrt(2 * np.pi)


class CLogLog(Link):
    def to_margin(self, mean: float) -> float:
        return float(np.log(-np.log1p(-mean)))

    def to_mean(self, margins: Floats) -> Floats:
        return -np.expm1(-np.exp(margins))

    def compute_slope(self, margins: Floats, means: Floats) -> Floats:
        return np.exp(margins - np.exp(margins))


LINKS: dict[str, Link] = {
    "identity": Power(1.0),
    "inverse": Power(-1.0),
    "sqrt": Power(0.5),
    "log": Log(),
    "logit": Logit(),
    "probit": Probit(),
    "cloglog": CLogLog(),
}

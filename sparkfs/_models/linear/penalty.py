"""The penalties of Spark's linear models, on the scale of the mean loss."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from sparkfs._core.arrays import Floats


@dataclass(frozen=True)
class Penalty:
    """sum(ridge * b**2) / 2 + sum(lasso * |b|), over all columns except the intercept."""

    ridge: Floats
    lasso: Floats


@dataclass(frozen=True)
class Objective:
    """The Params of a Spark linear model that determine its solution, besides its family."""

    solver: Literal["normal", "l-bfgs", "irls"]
    """The Spark solver, which determines the scaling of the penalty.

    "normal" (least squares) divides the ridge by the label's standard deviation. "l-bfgs"
    (logistic) standardizes by the sample variance. "irls" (other GLMs) never standardizes. The
    scorer multiplies its ridge by the mean working weight, which depends on the solution.
    """

    reg_param: float = 0.0
    l1_ratio: float = 0.0
    has_intercept: bool = True
    is_standardized: bool = True

    @property
    def has_lasso(self) -> bool:
        return self.reg_param * self.l1_ratio > 0

    @property
    def has_adaptive_ridge(self) -> bool:
        return self.solver == "irls" and self.reg_param > 0

    def compute_penalty(
        self, variances: Floats, label_variance: float, bessel_factor: float = 1.0
    ) -> Penalty:
        """Compute the penalty. ``variances`` times ``bessel_factor`` are the sample variances."""
        scale = np.ones(len(variances))
        if self.is_standardized and self.solver != "irls":
            scale = variances.clip(min=0) * (bessel_factor if self.solver == "l-bfgs" else 1.0)
        scale[-1] = 0.0
        ridge = self.reg_param * (1 - self.l1_ratio)
        if self.solver == "normal":
            ridge = ridge / np.sqrt(label_variance) if label_variance > 0 else 0.0
        return Penalty(ridge * scale, self.reg_param * self.l1_ratio * np.sqrt(scale))

"""Scorer factories that translate a linear model's Params into a family and an objective."""

from abc import abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np

from sparkfs._core.arrays import Floats
from sparkfs._core.collection import DriverCollection, PartitionedCollection
from sparkfs._data.packing import compute_slot_offsets
from sparkfs._estimators.evaluators import create_metric, get_variance_power
from sparkfs._estimators.param_support import (
    COLUMN_PARAMS,
    UnsupportedEstimatorError,
    allow_any_value,
)
from sparkfs._estimators.spec import MAX_INFERRED_CLASSES
from sparkfs._log import logger, warn
from sparkfs._models.linear.design import DesignChunk, estimate_row_bytes
from sparkfs._models.linear.families import Binomial, Family, GlmFamily, Multinomial
from sparkfs._models.linear.fitting import MAX_PASSES
from sparkfs._models.linear.glm import GlmScorer, WarmStarts, estimate_step_bytes
from sparkfs._models.linear.least_squares import LeastSquaresScorer, MomentAggregator
from sparkfs._models.linear.links import LINKS, Link, Power
from sparkfs._models.linear.penalty import Objective
from sparkfs._models.linear.scorer import PILOT_SAMPLE_SIZE, LinearProblem, LinearScorer
from sparkfs._spark.compat import get_default_values
from sparkfs._validation.metrics import (
    AreaUnderCurve,
    BoundedMetric,
    ClassMetric,
    Deviance,
    LogLoss,
    Metric,
    RegressionMetric,
)
from sparkfs.sequential.racing import MAX_EXACT_ROWS
from sparkfs.sequential.scorers.base import ScorerFactory

_MAX_MOMENT_SLOTS = 4096
"""With more slots, the moments of all slot pairs cost more than a few passes per step."""

_GLM_TOLERANCE, _LASSO_TOLERANCE = 5e-6, 1e-7
"""Relative score tolerances. From two initial points, one model's scores differed by up to 2e-6
with quasi-Newton, and by 1e-9 with coordinate descent on moments."""

_COMMON_VALIDATORS = allow_any_value(
    *(*COLUMN_PARAMS, "aggregationDepth", "maxBlockSizeInMB", "maxIter", "tol"),
    *("regParam", "elasticNetParam", "fitIntercept", "standardization"),
)
_GLM_VALIDATORS = _COMMON_VALIDATORS | allow_any_value(
    "family", "link", "variancePower", "linkPower", "offsetCol", "linkPredictionCol"
)
_VALID_LINKS = {
    "gaussian": ("identity", "log", "inverse"),
    "binomial": ("logit", "probit", "cloglog"),
    "poisson": ("log", "identity", "sqrt"),
    "gamma": ("inverse", "identity", "log"),
}
"""The links of each family. The first is Spark's default."""


@dataclass(eq=False)
class LinearFactory(ScorerFactory):
    solver: ClassVar[Literal["normal", "l-bfgs", "irls"]]

    _pilot_columns: dict[str, Floats] = field(default_factory=dict)
    _warm_start_solutions: dict = field(default_factory=dict)

    @classmethod
    def create_objective(cls, params: dict[str, Any]) -> Objective:
        """Create the `Objective` of ``params``. A GLM lacks elasticNetParam and standardization."""
        return Objective(
            cls.solver,
            params["regParam"],
            params.get("elasticNetParam", 0.0),
            params["fitIntercept"],
            params.get("standardization", True),
        )

    @property
    def objective(self) -> Objective:
        return self.create_objective(self.estimator_params)

    @property
    @abstractmethod
    def family(self) -> Family: ...

    def check_data(self) -> None:
        self._check_no_nan()
        super().check_data()
        if has_early_stop(self.estimator_spec.estimator):
            params = self.estimator_params
            hint = " Set engine='spark' to reproduce MLlib's results exactly."
            logger.info(
                "The fit converges, and ignores maxIter=%d and tol=%g.%s",
                *(params["maxIter"], params["tol"], hint * self.config.is_configurable),
            )

    @property
    def tolerance(self) -> float:
        return _GLM_TOLERANCE

    def estimate_driver_bytes(self) -> int:
        subset = self.design.find_widest_candidates(self.config.max_subset_size)
        return estimate_step_bytes(
            self.design, self.family.margin_count, self.folds.fold_count, subset
        )

    def create_scorer(self) -> LinearScorer:
        can_race = self.table.statistics.row_count > MAX_EXACT_ROWS
        warm_starts = (
            WarmStarts(self.groups.names, self._warm_start_solutions) if can_race else None
        )
        return GlmScorer(self._build_linear_problem(), warm_starts, self._warn_nonconvergence)

    def _build_linear_problem(self) -> LinearProblem:
        table, metric = self.table, self.metric
        if self.mean_bounds is not None:
            metric = BoundedMetric(metric.name, metric, self.mean_bounds)
        center = float(table.statistics.role_ranges["label"].offset[0])
        model_args = self.design, self.folds, self.family, self.objective, metric
        data_args = table.batches, table.row_count, center, self._get_pilot_values
        return LinearProblem(*model_args, *data_args, self._cache_chunks)

    def _cache_chunks(
        self, chunks: PartitionedCollection[DesignChunk]
    ) -> PartitionedCollection[DesignChunk]:
        """Cache ``chunks``, on the driver if sparse rows fit there, so a pass needs no job."""
        context = self.table.context
        if (
            self.table.layout.vector_indices
            and context.is_local
            and not isinstance(chunks, DriverCollection)
        ):
            size_bytes = self.table.row_count * estimate_row_bytes(self._get_pilot_values())
            if size_bytes <= context.max_driver_bytes:
                return DriverCollection.from_values(
                    [c for _, c in chunks.collect()], context.driver_thread_count
                )
        return chunks.cache()

    def _get_pilot_values(self) -> Floats:
        """Return the first scored table's pilot sample, cached so that its subsets run no job."""
        candidate_names = [candidate.name for candidate in self.table.input_spec.candidates]
        if not self._pilot_columns.keys() >= set(candidate_names):
            values = self.sample_values(PILOT_SAMPLE_SIZE)
            columns = np.hsplit(
                values, compute_slot_offsets(self.table.input_spec.candidates)[1:-1]
            )
            self._pilot_columns.clear()  # In place, because `restrict_table` shares it.
            self._pilot_columns.update(zip(candidate_names, columns, strict=True))
            self._warm_start_solutions.clear()
        return np.hstack([self._pilot_columns[name] for name in candidate_names])

    def _warn_nonconvergence(self) -> None:
        self._log_once(
            warn,
            f"Some fits had not converged after {MAX_PASSES} passes, or when their line search "
            "found no decrease, so their scores are approximate. Columns that nearly separate "
            "the classes cause this, as do means at the boundary of a link's range. Set a small "
            "regParam, or use the log link.",
        )


class LeastSquaresFactory(LinearFactory):
    """LinearRegression, and the equivalent GLM: the gaussian family with the identity link."""

    solver, metric_types = "normal", (RegressionMetric, Deviance)
    param_validators = _GLM_VALIDATORS | {"solver": lambda value, _: value == "normal"}

    @property
    def can_race(self) -> bool:
        return self._is_multi_pass

    @property
    def family(self) -> Family:
        return GlmFamily(0.0, LINKS["identity"])

    @property
    def metric(self) -> Metric:
        is_squared = (metric := super().metric) == Deviance("deviance", 0.0)
        return RegressionMetric("mse") if is_squared else metric

    @property
    def tolerance(self) -> float:
        if self.design.width > _MAX_MOMENT_SLOTS:
            return super().tolerance
        return _LASSO_TOLERANCE * self.objective.has_lasso

    def estimate_driver_bytes(self) -> int:
        if self.design.width > _MAX_MOMENT_SLOTS:
            return super().estimate_driver_bytes()
        return 3 * 8 * self.folds.fold_count * self.design.width**2

    def create_scorer(self) -> LinearScorer:
        if self.design.width > _MAX_MOMENT_SLOTS:
            return super().create_scorer()
        weight_columns = self.estimator_spec.weight_columns
        # Two roles that name one column need one set of moments.
        role_by_column = {column: role for role, column in weight_columns.items() if column}
        roles = [role_by_column.get(column or "") for column in weight_columns.values()]
        aggregator = MomentAggregator(self.design, self.folds, roles)
        covariances = aggregator.compute_covariances(
            self.table.aggregate(aggregator.compute_states, aggregator.nbytes)
        )
        return LeastSquaresScorer(self._build_linear_problem(), covariances, self._is_multi_pass)

    @cached_property
    def _is_multi_pass(self) -> bool:
        metric = create_metric(self.estimator_spec.evaluator)
        if isinstance(metric, Deviance):
            return metric.power != 0
        # The moments are those of the label minus the offset, but r2 needs the label's variance.
        return metric.name not in (
            "rmse",
            "mse",
            *["r2"] * (not self.estimator_params.get("offsetCol")),
        )


class LogisticFactory(LinearFactory):
    solver, metric_types = "l-bfgs", (AreaUnderCurve, LogLoss, ClassMetric)
    param_validators = _COMMON_VALIDATORS | allow_any_value("threshold", "family")

    @property
    def family(self) -> Family:
        class_count = self._count_classes()
        if class_count > 2 or self.estimator_params["family"].lower() == "multinomial":
            return Multinomial(class_count)
        return Binomial(threshold=self.estimator_params["threshold"])

    def check_data(self) -> None:
        class_count = self._count_classes()
        label_range = self.table.statistics.role_ranges["label"]
        if class_count > 2 and self.estimator_params["family"].lower() == "binomial":
            raise ValueError(
                "family='binomial' requires 2 classes, but labelCol="
                f"{self.estimator_spec.label_column!r} has {class_count}. Set family='auto'."
            )
        if class_count > MAX_INFERRED_CLASSES:
            raise UnsupportedEstimatorError(
                f"the label has more than {MAX_INFERRED_CLASSES} classes"
            )
        if label_range.high[0] > 1 and isinstance(self.metric, AreaUnderCurve):
            raise UnsupportedEstimatorError(
                "the fast scorer's areaUnderROC and areaUnderPR require labels of 0 and 1"
            )
        super().check_data()

    def _count_classes(self) -> int:
        """Count the classes as Spark does, including those that the label's metadata declares."""
        observed_count = self.table.label.class_count
        return max(observed_count, self.declared_class_count)


class GlmFactory(LinearFactory):
    solver, metric_types = "irls", (RegressionMetric, Deviance, AreaUnderCurve)
    param_validators = _GLM_VALIDATORS
    ranking_params = ("predictionCol", "linkPredictionCol")

    @property
    def family(self) -> GlmFamily:
        return get_glm_family(self.estimator_spec.estimator)

    def check_data(self) -> None:
        family = self.family
        label_range = self.table.statistics.role_ranges["label"]
        self._check_label_range(family.power)
        if family.power == 0 and label_range.low[0] <= 0:
            raise UnsupportedEstimatorError(
                "the fast scorer requires a positive label for family='gaussian' with this link"
            )
        if family.has_positive_domain and not self.objective.has_intercept:
            raise UnsupportedEstimatorError(
                "no fast scorer implements fitIntercept=False with this link"
            )
        is_binary = (
            family.power is None
            and not label_range.has_interior_value[0]
            and label_range.high[0] == 1
        )
        if isinstance(self.metric, AreaUnderCurve) and not (is_binary and label_range.low[0] == 0):
            raise UnsupportedEstimatorError(
                "the fast scorer's AUC for a GLM requires family='binomial' and labels of 0 and 1"
            )
        super().check_data()


def has_early_stop(estimator: Any) -> bool:
    """Return whether maxIter or tol may stop MLlib before the optimum that a fast scorer finds."""
    defaults = get_default_values(estimator)
    return estimator.getMaxIter() < defaults["maxIter"] or estimator.getTol() > defaults["tol"]


def get_glm_family(estimator: Any) -> GlmFamily:
    """Return the family. As in Spark, 'tweedie' reads only linkPower, and the others only link."""
    family_name = estimator.getFamily().lower()
    power = get_variance_power(family_name, estimator.getVariancePower())
    link: Link
    if family_name == "tweedie" and estimator.isSet("linkPower"):
        link = Power(estimator.getLinkPower()) if estimator.getLinkPower() else LINKS["log"]
    elif family_name == "tweedie":
        link = LINKS["log"] if power == 1 else Power(1 - estimator.getVariancePower())
    else:
        valid_links = _VALID_LINKS.get(family_name, ())
        link_name = (
            estimator.getLink().lower() if estimator.isSet("link") else next(iter(valid_links), "")
        )
        if link_name not in valid_links:
            raise ValueError(
                f"Spark has no GLM with family={family_name!r} and link={link_name!r}. Set family "
                f"to 'tweedie', or family and link to a combination in {_VALID_LINKS}."
            )
        link = LINKS[link_name]
    return GlmFamily.from_link(power, link)

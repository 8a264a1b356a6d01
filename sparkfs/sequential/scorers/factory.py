"""Chooses the `ScorerFactory` of a search: a fast engine's, or the MLlib fallback."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from pyspark.ml.classification import LogisticRegression
from pyspark.ml.regression import GeneralizedLinearRegression, LinearRegression

from sparkfs._data.table import Table
from sparkfs._encoding.assembler import Assembler
from sparkfs._estimators.defaults import DefaultClassifier, DefaultRegressor
from sparkfs._estimators.param_support import SPARK_ENGINE, UnsupportedEstimatorError
from sparkfs._estimators.spec import EstimatorSpec
from sparkfs._estimators.tree_learners import find_tree_engine
from sparkfs._log import logger, warn
from sparkfs._validation.folds import Folds
from sparkfs.sequential.config import SearchConfig
from sparkfs.sequential.scorers.base import ScorerFactory
from sparkfs.sequential.scorers.default_model import DefaultModelFactory
from sparkfs.sequential.scorers.linear import (
    GlmFactory,
    LeastSquaresFactory,
    LogisticFactory,
    get_glm_family,
)
from sparkfs.sequential.scorers.mean_bounds import compute_mean_bounds
from sparkfs.sequential.scorers.mllib import MLlibScorer
from sparkfs.sequential.scorers.predictions import PredictionEvaluator
from sparkfs.sequential.scorers.tree import MLlibTreeFactory, XGBoostFactory

FACTORY_BY_ENGINE: dict[str, type[ScorerFactory]] = {
    "leastSquares": LeastSquaresFactory,
    "glm": GlmFactory,
    "logistic": LogisticFactory,
    "decisionTree": MLlibTreeFactory,
    "randomForest": MLlibTreeFactory,
    "gbt": MLlibTreeFactory,
    "xgboost": XGBoostFactory,
    "defaultModel": DefaultModelFactory,
}
_ENGINE_BY_TYPE: dict[type, str] = {
    DefaultRegressor: "defaultModel",
    DefaultClassifier: "defaultModel",
    LinearRegression: "leastSquares",
    LogisticRegression: "logistic",
}

FIT_WARNING_THRESHOLD = 100
"""A fallback that needs more MLlib fits than this emits a warning."""

_TIMED_FIT_COUNTS = (8, 24)
"""Fit time is measured between these fit counts, which excludes the JVM's warm-up."""


def create_scorer_factory(
    table: Table,
    estimator_spec: EstimatorSpec,
    folds: Folds,
    assembler: Assembler,
    config: SearchConfig,
    relevance_bytes: int,
) -> ScorerFactory:
    """Return the factory of the fastest engine that supports the estimator, metric and data.

    ``assembler`` encodes the candidates of ``table``. Raise ValueError if the search, plus
    ``relevance_bytes`` for its stopping criterion's Boruta run, exceeds the memory limit.
    """
    mean_bounds = compute_mean_bounds(estimator_spec, table)
    fallback = MLlibFactory(
        SPARK_ENGINE, table, estimator_spec, folds, assembler, config, mean_bounds
    )
    reason = "engine is 'spark'"
    if not config.is_mllib_forced:
        try:
            factory = create_fast_factory(fallback)
        except UnsupportedEstimatorError as error:
            reason = str(error)
        else:
            factory.check_memory(relevance_bytes)
            table.context.progress.report_status(
                f"scoring subsets with the {factory.engine} scorer"
            )
            return factory
    fallback.check_memory(relevance_bytes)
    fallback.report_expected_fits(reason)
    return fallback


def create_fast_factory(fallback: ScorerFactory) -> ScorerFactory:
    """Return a fast factory for ``fallback``'s inputs, or raise `UnsupportedEstimatorError`."""
    engine = find_engine(fallback.estimator_spec)
    common_args = fallback.table, fallback.estimator_spec, fallback.folds, fallback.assembler
    factory = FACTORY_BY_ENGINE[engine](engine, *common_args, fallback.config, fallback.mean_bounds)
    factory.check_data()
    return factory


def find_engine(estimator_spec: EstimatorSpec) -> str:
    """Return the fast engine that supports the estimator's exact class, its Params and the metric.

    Raise `UnsupportedEstimatorError` if there is none.
    """
    estimator = estimator_spec.estimator
    engine = _ENGINE_BY_TYPE.get(type(estimator)) or find_tree_engine(estimator)
    if type(estimator) is GeneralizedLinearRegression:
        engine = "leastSquares" if get_glm_family(estimator).is_least_squares else "glm"
    if engine is None:
        raise UnsupportedEstimatorError(f"no fast scorer exists for {type(estimator).__name__}")
    FACTORY_BY_ENGINE[engine].check_support(estimator_spec)
    return engine


@dataclass(eq=False)
class MLlibFactory(ScorerFactory):
    """The fallback, which supports every estimator and evaluator."""

    is_fit_scorer = True

    _on_fit: Callable[[], object] = lambda: None

    @property
    def can_race_folds(self) -> bool:
        evaluator = PredictionEvaluator(self.estimator_spec, self.table.statistics)
        return evaluator.can_collect(self.table.row_count)

    def create_scorer(self) -> MLlibScorer:
        return MLlibScorer(self, self._on_fit)

    def report_expected_fits(self, reason: str) -> None:
        """Report the number of fits, and start counting them. ``reason`` explains the fallback."""
        progress = self.table.context.progress
        fit_count = self.config.max_subset_count * self.folds.fold_count
        total_fit_count = fit_count * self.estimator_spec.fit_count_per_call
        message = f"up to about {total_fit_count:,} MLlib fits, because {reason}"
        progress.report_status(f"expect {message}")
        should_warn = total_fit_count > FIT_WARNING_THRESHOLD and not self.config.is_mllib_forced
        if should_warn:
            hint = "" if self.config.direction == "recursive" else ", or direction='recursive'"
            suffix = " Set engine='spark' to suppress this warning." * self.config.is_configurable
            warn(
                f"This search requires {message}. To speed it up, remove that cause, or use fewer "
                f"candidates{hint}.{suffix}"
            )
        self._on_fit = FitTimeEstimator(
            fit_count,
            progress.create_counter(fit_count, "fits"),
            warn if should_warn else logger.info,
        )


class FitTimeEstimator:
    """Counts fits from any thread, and logs one estimate of the remaining time."""

    def __init__(
        self, fit_count: int, on_fit: Callable[[], object], log: Callable[[str], None]
    ) -> None:
        self._fit_count, self._on_fit, self._log = fit_count, on_fit, log
        self._lock, self._completed_count, self._start_time = threading.Lock(), 0, 0.0

    def __call__(self) -> None:
        start_count, end_count = _TIMED_FIT_COUNTS
        with self._lock:
            self._on_fit()
            self._completed_count += 1
            if self._completed_count == start_count:
                self._start_time = time.monotonic()
            elif self._completed_count == end_count < self._fit_count:
                seconds_per_fit = (time.monotonic() - self._start_time) / (end_count - start_count)
                self._log(
                    f"Based on its first {end_count} MLlib fits, the search may take about "
                    f"{_format_duration(seconds_per_fit * (self._fit_count - end_count))} more. "
                    "Larger "
                    "subsets and more rows increase that time, and early stopping reduces it."
                )


def _format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:,.0f} hours"

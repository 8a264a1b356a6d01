"""Resolves the estimator and evaluator that the report scores: the arguments', or a selector's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pyspark.ml import Estimator, Pipeline, PipelineModel
from pyspark.ml.evaluation import Evaluator
from pyspark.ml.tuning import CrossValidatorModel, TrainValidationSplitModel

from sparkfs._base.estimator import Selector
from sparkfs._base.model import SelectorModel
from sparkfs._estimators.param_support import SPARK_ENGINE
from sparkfs._estimators.spec import (
    EstimatorSpec,
    find_predictor,
    get_param_value,
    walk_stages,
)
from sparkfs.auto.estimators import check_estimator_spec, create_estimator_spec, get_label_type

type TunedModel = CrossValidatorModel | TrainValidationSplitModel

_TUNED_TYPES = (CrossValidatorModel, TrainValidationSplitModel)


def flatten_stages(model: Any) -> Iterator[Any]:
    """Yield the leaves of nested Pipelines or PipelineModels. A tuned model yields its best."""
    if isinstance(model, _TUNED_TYPES):
        yield from flatten_stages(model.bestModel)
    elif isinstance(model, Pipeline | PipelineModel):
        stages = model.getStages() if isinstance(model, Pipeline) else model.stages
        yield from (leaf for stage in stages for leaf in flatten_stages(stage))
    else:
        yield model


@dataclass(frozen=True)
class ScoredModel:
    """An estimator and an evaluator. One of them may be None, which selects AutoSelector's."""

    estimator: Estimator | None
    evaluator: Evaluator | None
    selector_stages: Sequence[Any]
    """The selector that provides the defaults, preceded by those that it is nested in."""

    is_explicit: bool
    """Whether it comes from an argument, so that a failure must raise."""

    features_column: str | None = None
    """The output of the selector that was removed from a Pipeline ``estimator``."""

    @staticmethod
    def from_stages(
        stages: Sequence[Any],
        estimator: Estimator | TunedModel | None = None,
        evaluator: Evaluator | None = None,
    ) -> ScoredModel | None:
        """Fill in the defaults from ``stages``. Return None for the reference GBT."""
        if isinstance(estimator, _TUNED_TYPES):
            evaluator = evaluator or estimator.getEvaluator()
            estimator = _create_best_estimator(estimator)
        for name, value, expected_type in (
            ("estimator", estimator, Estimator),
            ("evaluator", evaluator, Evaluator),
        ):
            if not isinstance(value, expected_type | None):
                raise TypeError(
                    f"{name} must be a pyspark.ml {expected_type.__name__}, but got "
                    f"{type(value).__name__}. Of fitted models, only a tuner's is supported."
                )
        is_explicit = estimator is not None or evaluator is not None
        selectors = _find_selector(stages)
        default_estimator, default_evaluator = (
            _get_weighted_stage(selectors, name) for name in ("estimator", "evaluator")
        )
        features_column = None
        if estimator is None:
            estimator = default_estimator
        else:
            estimator, features_column = _remove_selectors(estimator)
            if get_label_type(estimator, None) != get_label_type(None, default_evaluator):
                default_evaluator = None
        evaluator = evaluator or default_evaluator
        if estimator is None and evaluator is None:
            return None
        return ScoredModel(estimator, evaluator, selectors, is_explicit, features_column)

    def apply_seed(self) -> ScoredModel:
        """Return a copy with the selector's seed for each unset one, which varies by process."""
        if self.estimator is None:
            return self
        spec = EstimatorSpec(self.estimator, self.create_spec("label").evaluator)
        return replace(
            self, estimator=spec.apply_seed(self.selector_stages[-1].getSeed()).estimator
        )

    def list_role_stages(self) -> list[Any]:
        """List the stages whose Params name the label and the other roles, by precedence."""
        return [*filter(None, (self.estimator, self.evaluator)), self.selector_stages[0]]

    @property
    def label_type(self) -> str:
        return get_label_type(self.estimator, self.evaluator)

    @property
    def is_mllib_forced(self) -> bool:
        return self._get_selector_param("engine") == SPARK_ENGINE

    def create_spec(self, label_column: str, class_count: int = 2) -> EstimatorSpec:
        """Complete the stages. Their columns do not depend on the label's ``class_count``."""
        class_count *= self.label_type == "categorical"
        spec = create_estimator_spec(self.estimator, self.evaluator, label_column, class_count)
        if self.estimator is None and (column := self._get_selector_param("weightCol")):
            spec.estimator.set(spec.estimator.getParam("weightCol"), column)
        check_estimator_spec(spec)
        return spec.rank_by_probability() if self.evaluator is None else spec

    def get_encoding_params(self, spec: EstimatorSpec) -> tuple[str, str]:
        """Return the categoricalEncoding and handleInvalid of the estimator's input.

        No row is rejected or skipped, because both models must be scored on the same rows.
        """
        if self.estimator is None:
            return "index", "keep"
        is_imputed = self._get_selector_param("handleInvalid") == "impute"
        keeps_nan = spec.takes_missing_values and not is_imputed
        scheme = self._get_selector_param("categoricalEncoding") or "onehot"
        return scheme, "keep" if keeps_nan else "impute"

    def _get_selector_param(self, name: str) -> Any:
        return _get_innermost_param(self.selector_stages, name)


def _get_innermost_param(selectors: Sequence[Any], name: str) -> Any:
    """Return the value that the innermost of ``selectors`` sets or inherits, or else None."""
    values = (
        s.getOrDefault(name) for s in reversed(selectors) if s.hasParam(name) and s.isSet(name)
    )
    return next(values, None)


def _find_selector(stages: Sequence[Any]) -> list[Any]:
    """Return the last selector with a supervised model, or else the last one, with its wrappers."""
    chains = [
        [child for child in walk_stages(stage) if isinstance(child, Selector | SelectorModel)]
        for stage in reversed(stages)
        if isinstance(stage, SelectorModel)
    ]
    return next((chain for chain in chains if _has_supervised_model(chain[-1])), chains[0])


def _has_supervised_model(selector: Any) -> bool:
    """Boruta has no evaluator Param: its estimator only computes importances."""
    if not selector.hasParam("evaluator"):
        return False
    if (estimator := selector.getEstimator()) is None:
        return selector.getEvaluator() is not None
    return find_predictor(estimator).hasParam("labelCol")


def _get_weighted_stage(selectors: Sequence[Any], name: str) -> Any:
    """Return the selector's estimator or evaluator, with the selector's weightCol if it has one."""
    if not _has_supervised_model(selectors[-1]):
        return None
    stage = get_param_value(selectors[-1], name)
    if stage is None or (column := _get_innermost_param(selectors, "weightCol")) is None:
        return stage
    evaluators = (child for child in walk_stages(stage) if isinstance(child, Evaluator))
    weighted_stages = (find_predictor(stage), *evaluators)
    return stage.copy({child.getParam("weightCol"): column for child in weighted_stages})


def _create_best_estimator(model: TunedModel) -> Estimator:
    metrics = (
        model.avgMetrics if isinstance(model, CrossValidatorModel) else model.validationMetrics
    )
    choose_best = max if model.getEvaluator().isLargerBetter() else min
    best_index = choose_best(range(len(metrics)), key=metrics.__getitem__)
    return model.getEstimator().copy(model.getEstimatorParamMaps()[best_index])


def _remove_selectors(estimator: Estimator) -> tuple[Estimator, str | None]:
    """Return the stages of a Pipeline after its last selector, and that selector's outputCol."""
    stages = list(flatten_stages(estimator))
    indices = [i for i, s in enumerate(stages) if isinstance(s, Selector | SelectorModel)]
    if not indices:
        return estimator, None
    selector, *stages = stages[indices[-1] :]
    if not stages:
        raise TypeError("estimator has no stage after its last selector. Pass a predictor.")
    return stages[0] if len(stages) == 1 else Pipeline(stages=stages), selector.getOutputCol()

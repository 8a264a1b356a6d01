"""`EstimatorSpec`, and functions that find the label and other role columns in stages' Params."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from pyspark.ml import Estimator, Pipeline
from pyspark.ml.classification import (
    DecisionTreeClassifier,
    LinearSVC,
    LogisticRegression,
    MultilayerPerceptronClassifier,
    NaiveBayes,
)
from pyspark.ml.evaluation import (
    BinaryClassificationEvaluator,
    Evaluator,
    MulticlassClassificationEvaluator,
)
from pyspark.ml.feature import StringIndexer, StringIndexerModel
from pyspark.ml.param import Params
from pyspark.ml.param.shared import HasParallelism
from pyspark.ml.regression import GeneralizedLinearRegression, LinearRegression
from pyspark.ml.tuning import CrossValidator, TrainValidationSplit

from sparkfs._estimators.lightgbm import clear_fit_state, is_lightgbm
from sparkfs._log import format_names

MAX_INFERRED_CLASSES = 100
"""Spark's trees reject more classes than this, unless the label's metadata declares them."""

LINEAR_MODELS = (LinearRegression, LogisticRegression, GeneralizedLinearRegression, LinearSVC)
_UNNORMALIZED_CLASSIFIERS = (DecisionTreeClassifier, NaiveBayes, MultilayerPerceptronClassifier)
"""Their raw prediction for class 1 is a leaf's row count, a joint log-likelihood or one input of a
softmax. None of these orders the rows as the probability does."""

_LOSS_METRICS = ("rmse", "mse", "r2", "mae", "deviance", "logLoss")
_TUNER_TYPES = (CrossValidator, TrainValidationSplit)
_COLUMN_PARAM_REGEX = re.compile("(Col|_col)s?$")
"""xgboost names its own Params in snake case."""

_OUTPUT_PATTERN = "output|prediction|probability|variance|leaf|quantiles|contrib"
_OUTPUT_PARAM_REGEX = re.compile(f"({_OUTPUT_PATTERN})_?cols?$", re.I)


@dataclass(frozen=True)
class EstimatorSpec:
    """An estimator and its evaluator, with the columns and metric that their Params specify.

    ``estimator`` may be a Pipeline or a tuner. Its predictor is the last stage that reads a label.
    Methods that set a Param return a copy, so the user's stages are never modified.
    """

    estimator: Estimator
    evaluator: Evaluator

    def apply_weight_column(self, column: str | None) -> EstimatorSpec:
        """Return a copy whose predictor and evaluators have ``column`` as their weightCol."""
        if column is None:
            return self
        param_map = {}
        inner_evaluators = [s for s in walk_stages(self.estimator) if isinstance(s, Evaluator)]
        for stage in (self._predictor, self.evaluator, *inner_evaluators):
            if not stage.hasParam("weightCol"):
                raise ValueError(
                    f"weightCol={column!r}, but {type(stage).__name__} has no weightCol Param. "
                    "Unset weightCol, or use an estimator and an evaluator that support weights."
                )
            if (stage_column := get_param_value(stage, "weightCol")) not in (None, column):
                raise ValueError(
                    f"weightCol={column!r} conflicts with {type(stage).__name__}'s "
                    f"weightCol={stage_column!r}. Unset one of them."
                )
            param_map[stage.getParam("weightCol")] = column
        return EstimatorSpec(self.estimator.copy(param_map), self.evaluator.copy(param_map))

    def rank_by_probability(self) -> EstimatorSpec:
        """Return a copy whose evaluator ranks by probability for `_UNNORMALIZED_CLASSIFIERS`.

        An explicitly set rawPredictionCol is not changed.
        """
        evaluator = self.evaluator
        probability_column = get_param_value(self._predictor, "probabilityCol")
        if (
            isinstance(self._predictor, _UNNORMALIZED_CLASSIFIERS)
            and isinstance(evaluator, BinaryClassificationEvaluator)
            and not evaluator.isSet("rawPredictionCol")
            and probability_column
        ):
            return replace(
                self, evaluator=evaluator.copy({evaluator.rawPredictionCol: probability_column})
            )
        return self

    @property
    def glm(self) -> GeneralizedLinearRegression | None:
        """The predictor if it is a GLM, else None."""
        predictor = self._predictor
        return predictor if isinstance(predictor, GeneralizedLinearRegression) else None

    @property
    def features_column(self) -> str:
        """The column from which the estimator reads the candidates' Vector."""
        stage: Params = self.estimator
        while isinstance(stage, (Pipeline, *_TUNER_TYPES)):
            stage = list(walk_stages(stage))[1]
        if columns := get_param_value(stage, "features_cols"):
            raise ValueError(
                f"The estimator's features_col lists {format_names(columns)}, but each subset is "
                "passed as one Vector. Unset features_col, and give these columns as inputCols."
            )
        return get_param_value(stage, "featuresCol") or "features"

    @property
    def label_column(self) -> str | None:
        """The label column before any StringIndexer of a Pipeline, or None if there is no label."""
        param_values = (
            get_param_value(stage, "labelCol") for stage in (self._predictor, self.evaluator)
        )
        columns = list(dict.fromkeys(filter(None, param_values)))
        if len(columns) > 1:
            raise ValueError(
                "The estimator and the evaluator must agree on the label, but their labelCol "
                f"values are {format_names(columns)}. Set both to the same column."
            )
        input_by_output = _map_indexed_columns(walk_stages(self.estimator))
        return input_by_output.get(columns[0], columns[0]) if columns else None

    @property
    def is_label_indexed(self) -> bool:
        predictor_label = get_param_value(self._predictor, "labelCol")
        return self.label_column != (predictor_label or self.label_column)

    @property
    def weight_columns(self) -> dict[str, str | None]:
        return {
            "fit_weight": get_param_value(self._predictor, "weightCol"),
            "score_weight": get_param_value(self.evaluator, "weightCol"),
        }

    @property
    def is_classification(self) -> bool:
        evaluator_types = BinaryClassificationEvaluator | MulticlassClassificationEvaluator
        return self.has_classifier or isinstance(self.evaluator, evaluator_types)

    @property
    def has_classifier(self) -> bool:
        return is_classifier(self._predictor)

    @property
    def offset_column(self) -> str | None:
        """The column that the estimator adds to its margin."""
        columns = (
            get_param_value(self.estimator, name) for name in ("offsetCol", "base_margin_col")
        )
        return next(filter(None, columns), None)

    @property
    def has_smooth_score(self) -> bool:
        """Whether this is a linear model, with a metric that does not count correct predictions."""
        is_multiclass = isinstance(self.evaluator, MulticlassClassificationEvaluator)
        is_smooth_metric = not is_multiclass or self.metric_name == "logLoss"
        return isinstance(self._predictor, LINEAR_MODELS) and is_smooth_metric

    @property
    def sign(self) -> int:
        """1 if a larger score is better, else -1."""
        return 1 if self.evaluator.isLargerBetter() else -1

    @property
    def has_loss_metric(self) -> bool:
        """Whether the metric is a mean loss or, like r2, a function of one."""
        return self.metric_name in _LOSS_METRICS

    def apply_seed(self, seed: int) -> EstimatorSpec:
        """Return a copy with ``seed`` for each unset seed, whose default varies by process."""
        stages = [stage for stage in self._list_stages() if stage.hasParam("seed")]
        param_map = {stage.getParam("seed"): seed for stage in stages if not stage.isSet("seed")}
        return EstimatorSpec(self.estimator.copy(param_map), self.evaluator)

    @property
    def has_lightgbm(self) -> bool:
        return any(map(is_lightgbm, self._list_stages()))

    def prepare_lightgbm(self) -> EstimatorSpec:
        """Return a copy with no state from an earlier fit, whose tuners run one fit at a time."""
        spec = EstimatorSpec(self.estimator.copy(), self.evaluator)
        for stage in spec._list_stages():
            clear_fit_state(stage)
            if isinstance(stage, HasParallelism):
                stage.set(stage.parallelism, 1)
        return spec

    def _list_stages(self) -> list[Params]:
        """List the estimator's nested stages, and the classifier of each OneVsRest."""
        stages = list(walk_stages(self.estimator))
        return [*stages, *filter(None, (get_param_value(stage, "classifier") for stage in stages))]

    @property
    def metric_name(self) -> str:
        return get_param_value(self.evaluator, "metricName") or "score"

    @property
    def fit_count_per_call(self) -> int:
        """The fit count of one ``fit``. A tuner fits its grid on each fold, then refits once."""
        fit_count = 1
        for stage in walk_stages(self.estimator):
            if isinstance(stage, _TUNER_TYPES):
                fold_count = stage.getNumFolds() if isinstance(stage, CrossValidator) else 1
                fit_count *= len(stage.getEstimatorParamMaps()) * fold_count + 1
        return fit_count

    def list_input_columns(self, available_columns: list[str]) -> list[str]:
        """List the ``available_columns`` that a Param names as an input and no stage writes."""
        inputs, outputs = set[str](), {self.features_column}
        for stage in (*walk_stages(self.estimator), self.evaluator):
            for param, value in stage.extractParamMap().items():
                if _COLUMN_PARAM_REGEX.search(param.name) and value:
                    columns = [value] if isinstance(value, str) else value
                    (outputs if _OUTPUT_PARAM_REGEX.search(param.name) else inputs).update(columns)
        lowercase_names = {name.lower() for name in available_columns}
        return sorted(name for name in inputs - outputs if name.lower() in lowercase_names)

    @property
    def takes_missing_values(self) -> bool:
        """Whether the predictor is xgboost's or LightGBM's, which accept NaN."""
        return self._predictor.hasParam("missing") or is_lightgbm(self._predictor)

    @property
    def _predictor(self) -> Params:
        return find_predictor(self.estimator)


def find_predictor(estimator: Params) -> Params:
    """Return the last stage of ``estimator`` that reads a label."""
    stages = [stage for stage in walk_stages(estimator) if not isinstance(stage, Evaluator)]
    return next((stage for stage in reversed(stages) if stage.hasParam("labelCol")), estimator)


def get_param_value(stage: Params, name: str) -> Any:
    """Return the value of the Param ``name``, or None if it is absent, undefined or empty."""
    is_defined = stage.hasParam(name) and stage.isDefined(name)
    return (stage.getOrDefault(name) or None) if is_defined else None


def walk_stages(stage: Params) -> Iterator[Params]:
    """Yield ``stage`` and its nested stages, in preorder."""
    yield stage
    children = [get_param_value(stage, name) for name in ("selector", "estimator", "evaluator")]
    for child in filter(None, [*children, *(get_param_value(stage, "stages") or [])]):
        yield from walk_stages(child)


def find_role_column(
    stages: Iterable[Params], param_name: str, columns: Collection[str]
) -> str | None:
    """Return the first of ``columns`` that a stage names in ``param_name``. Defaults rank last.

    The outputCol of a StringIndexer among ``stages`` is resolved to its inputCol.
    """
    all_stages = list(_flatten_stages(stages))
    input_by_output = _map_indexed_columns(all_stages)
    column_by_name = {name.lower(): name for name in columns} | {name: name for name in columns}
    stages_with_param = [stage for stage in all_stages if get_param_value(stage, param_name)]
    for stage in sorted(stages_with_param, key=lambda stage: not stage.isSet(param_name)):
        value = get_param_value(stage, param_name)
        for name in filter(None, (value, input_by_output.get(value))):
            if column := column_by_name.get(name, column_by_name.get(name.lower())):
                return column
    return None


def infer_label_type(stages: Iterable[Params]) -> str:
    """Return "categorical" or "continuous" if a labelType or a predictor implies it, or "auto"."""
    all_stages = list(_flatten_stages(stages))
    for stage in all_stages:
        if get_param_value(stage, "labelType") in ("categorical", "continuous"):
            return get_param_value(stage, "labelType")
    class_evaluators = (s for s in all_stages if isinstance(s, MulticlassClassificationEvaluator))
    if any(map(is_classifier, all_stages)) or any(class_evaluators):
        return "categorical"
    return "continuous" if any(stage.hasParam("predictionCol") for stage in all_stages) else "auto"


def is_classifier(stage: Params) -> bool:
    """Detect a classifier by its Params, because xgboost's is not a pyspark Classifier.

    A binomial GLM is a regressor: its label may hold proportions.
    """
    return stage.hasParam("rawPredictionCol")


def _map_indexed_columns(stages: Iterable[Params]) -> dict[str, str]:
    """Map the outputCol of each StringIndexer to its inputCol."""
    return {
        get_param_value(stage, "outputCol"): get_param_value(stage, "inputCol")
        for stage in stages
        if isinstance(stage, StringIndexer | StringIndexerModel)
    }


def _flatten_stages(stages: Iterable[Params]) -> Iterator[Params]:
    return (child for stage in stages for child in walk_stages(stage))

"""Completes and validates the estimator and evaluator, either of which a user may leave unset."""

from typing import cast

from pyspark.ml import Estimator
from pyspark.ml.evaluation import (
    BinaryClassificationEvaluator,
    Evaluator,
    MulticlassClassificationEvaluator,
    RegressionEvaluator,
)
from pyspark.ml.feature import StringIndexer, StringIndexerModel
from pyspark.ml.param import Params
from pyspark.ml.regression import GeneralizedLinearRegression

from sparkfs._estimators.defaults import DefaultClassifier, DefaultRegressor
from sparkfs._estimators.param_support import OUTPUT_PARAMS, UnsupportedEstimatorError
from sparkfs._estimators.slot_params import find_slot_params
from sparkfs._estimators.spec import (
    EstimatorSpec,
    find_predictor,
    get_param_value,
    is_classifier,
    walk_stages,
)
from sparkfs.evaluation import DevianceEvaluator
from sparkfs.sequential.scorers.default_model import DefaultModelFactory

_CLASS_EVALUATORS = (BinaryClassificationEvaluator, MulticlassClassificationEvaluator)


def get_label_type(estimator: Estimator | None, evaluator: Evaluator | None) -> str:
    """Return the label type that the stages require, or "auto" if both are None."""
    if estimator is None and evaluator is None:
        return "auto"
    has_classifier = estimator is not None and is_classifier(find_predictor(estimator))
    is_categorical = has_classifier or isinstance(evaluator, _CLASS_EVALUATORS)
    return "categorical" if is_categorical else "continuous"


def create_estimator_spec(
    estimator: Estimator | None, evaluator: Evaluator | None, label_column: str, class_count: int
) -> EstimatorSpec:
    """Fill in the stages that are None. ``class_count`` is 0 for a continuous label.

    A stage with no labelCol gets that of another stage, or else the output of a StringIndexer of
    ``label_column``, or else ``label_column``.
    """
    if estimator is None:
        estimator = cast(Estimator, DefaultClassifier() if class_count else DefaultRegressor())
    evaluator = evaluator or _create_evaluator(find_predictor(estimator), class_count)
    stages = [*walk_stages(estimator), evaluator]
    labeled_stages = [stage for stage in stages if stage.hasParam("labelCol")]
    explicit_columns = [s.getOrDefault("labelCol") for s in labeled_stages if s.isSet("labelCol")]
    indexed_columns = [
        stage.getOutputCol()
        for stage in stages
        if isinstance(stage, StringIndexer | StringIndexerModel)
        and get_param_value(stage, "inputCol") == label_column
    ]
    column = [*explicit_columns, *indexed_columns, label_column][0]
    param_map = {s.getParam("labelCol"): column for s in labeled_stages if not s.isSet("labelCol")}
    return EstimatorSpec(estimator.copy(param_map), evaluator.copy(param_map))


def check_estimator_spec(spec: EstimatorSpec) -> None:
    """Raise if no data can be scored with ``spec``."""
    if isinstance(spec.estimator, DefaultRegressor):
        try:
            DefaultModelFactory.check_support(spec)
        except UnsupportedEstimatorError as error:
            raise ValueError(
                f"The default model cannot use this evaluator: {error}. Set estimator too."
            ) from None
    elif not find_predictor(spec.estimator).hasParam("labelCol"):
        raise TypeError(
            f"estimator is a {type(spec.estimator).__name__}, which has no labelCol. Use a "
            "classifier or a regressor, or SequentialFeatureSelector for clustering."
        )
    find_slot_params(spec)  # Raises if a per-slot Param cannot be remapped.


def _create_evaluator(predictor: Params, class_count: int) -> Evaluator:
    evaluator: Evaluator
    if isinstance(predictor, GeneralizedLinearRegression) and (
        (family := predictor.getFamily().lower()) != "gaussian"
    ):
        evaluator = DevianceEvaluator(family=family, variancePower=predictor.getVariancePower())
    elif not is_classifier(predictor):
        evaluator = RegressionEvaluator()
    elif class_count <= 2:
        evaluator = BinaryClassificationEvaluator()
    elif predictor.hasParam("probabilityCol"):
        evaluator = MulticlassClassificationEvaluator(metricName="logLoss")  # type: ignore[arg-type]
    else:
        evaluator = MulticlassClassificationEvaluator()
    for name in (*OUTPUT_PARAMS, "weightCol"):
        column = get_param_value(predictor, name)
        if evaluator.hasParam(name) and column not in (None, get_param_value(evaluator, name)):
            evaluator.set(evaluator.getParam(name), column)
    return evaluator

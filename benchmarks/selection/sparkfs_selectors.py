"""The sparkfs selectors, called through the public API with default Params."""

from functools import partial

from pyspark.ml.classification import LogisticRegression, RandomForestClassifier
from pyspark.ml.evaluation import (
    BinaryClassificationEvaluator,
    MulticlassClassificationEvaluator,
    RegressionEvaluator,
)
from pyspark.ml.regression import LinearRegression, RandomForestRegressor

from sparkfs import (
    BorutaSelector,
    CorrelationFilter,
    QualityFilter,
    SequentialFeatureSelector,
    StabilitySelector,
)

STABILITY = "Stability of Boruta, first split only"
EVALUATORS = {
    "regression": RegressionEvaluator,
    "binary": BinaryClassificationEvaluator,
    "multiclass": partial(MulticlassClassificationEvaluator, metricName="logLoss"),
}


def create_linear_selector(task, **params):
    model = LinearRegression() if task == "regression" else LogisticRegression()
    return SequentialFeatureSelector(estimator=model, evaluator=EVALUATORS[task](), **params)


def create_forest_selector(task, **params):
    model = RandomForestRegressor() if task == "regression" else RandomForestClassifier()
    return SequentialFeatureSelector(estimator=model, evaluator=EVALUATORS[task](), **params)


SELECTORS = {
    "Boruta": lambda task: BorutaSelector(),
    "Forward, linear": create_linear_selector,
    "Forward, forest": create_forest_selector,
    "Recursive, linear": partial(create_linear_selector, direction="recursive"),
    "Recursive, forest": partial(create_forest_selector, direction="recursive"),
    STABILITY: lambda task: StabilitySelector(selector=BorutaSelector()),
    "CorrelationFilter": lambda task: CorrelationFilter(),
    "QualityFilter": lambda task: QualityFilter(),
}
"""For each name, a function that creates the selector for a task."""


def list_selectors(case):
    """Return the selectors to run. StabilitySelector costs as much as all the others together."""
    return [name for name in SELECTORS if name != STABILITY or case.split == 0]


def create_training_frame(spark, case):
    return spark.createDataFrame(case.features.assign(label=1.0 * case.y)[case.train]).coalesce(1)


def select_columns(name, case, frame):
    """Return the indices of the columns that selector ``name`` selects."""
    columns = case.features.columns
    selector = SELECTORS[name](case.task).setInputCols(list(columns))
    return columns.get_indexer(selector.fit(frame).selectedCols).tolist()

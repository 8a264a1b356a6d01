"""A Pipeline of all three selectors on a small mixed table, and ways to compare saved stages."""

import numpy as np
from pyspark.ml import Pipeline
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.evaluation import BinaryClassificationEvaluator

import sparkfs
from tests.tables import CANDIDATES, create_signal_table

MIXED_COLUMNS = [*CANDIDATES, "plan"]
MIXED_SIGNAL = ["a", "b", "plan"]


def create_mixed_table(row_count=600):
    """Create a table whose label depends on a, b and the string ``plan``. Some of b is missing."""
    table = create_signal_table(row_count)
    table["plan"] = np.array(["basic", "plus", "première"])[table.id % 3]
    noise = np.random.default_rng(1).logistic(size=row_count)
    table["label"] = (table.y + 4 * (table.id % 3 - 1) + noise > 0).astype(float)
    table.loc[::50, "b"] = np.nan
    return table


def create_pipeline(columns=MIXED_COLUMNS, size=3, classifier=None):
    shared_params = {"inputCols": columns, "allowMissingColumns": True}
    return Pipeline(
        stages=[
            sparkfs.CorrelationFilter(inputCols=columns, method="spearman"),
            sparkfs.BorutaSelector(**shared_params),
            sparkfs.SequentialFeatureSelector(
                **shared_params,
                estimator=LogisticRegression(regParam=0.01),
                evaluator=BinaryClassificationEvaluator(),
                numFeatures=size,
                handleInvalid="impute",
                outputCol="features",
            ),
            classifier or LogisticRegression(maxIter=5),
        ]
    )


def describe_stage(stage):
    """Return a stage's class, uid, set Params and report, recursing into nested stages."""
    if isinstance(stage, list):
        return [describe_stage(item) for item in stage]
    if not hasattr(stage, "uid"):
        return stage
    return {
        "class": type(stage).__name__,
        "uid": stage.uid,
        "params": {
            p.name: describe_stage(stage.getOrDefault(p)) for p in stage.params if stage.isSet(p)
        },
        "report": stage.report().to_csv() if hasattr(stage, "report") else None,
        "stages": describe_stage(stage.stages)
        if isinstance(vars(stage).get("stages"), list)
        else None,
    }


def get_selections(pipeline_model):
    return [stage.selectedCols for stage in pipeline_model.stages[:-1]]


def collect_predictions(scored):
    return scored.select("id", "features", "probability", "prediction").orderBy("id").collect()

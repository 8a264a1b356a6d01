"""The sparkfs methods, called through the public API on ``local[2]`` with default Params."""

import os
from functools import cache


def select_automatically(split):
    return _list_selected_features(_fit_auto_selector(split))


def select_shortlists(split, sizes):
    """Fit the largest size. A smaller ``numFeatures`` selects a prefix of its ranking."""
    ranking = _list_selected_features(_fit_auto_selector(split, numFeatures=max(sizes)))
    return {size: ranking[:size] for size in sizes}


def select_by_mrmr(split, sizes):
    from sparkfs import MRMRSelector

    selector = MRMRSelector(inputCols=split.candidates, labelCol=split.spec.label)
    model = selector.setNumFeatures(max(sizes)).fit(_create_training_frame(split))
    return {size: _list_selected_features(model)[:size] for size in sizes}


def _list_selected_features(model):
    return model.report().query("selected").sort_values("rank")["feature"].tolist()


def _fit_auto_selector(split, **params):
    from sparkfs import AutoSelector

    params |= {"labelCol": split.spec.label, "groupCol": split.spec.group_column}
    return AutoSelector(seed=split.index, **params).fit(_create_training_frame(split))


def _create_training_frame(split):
    return _get_spark_session().createDataFrame(split.train)


@cache
def _get_spark_session():
    """Start Spark on first use, so that a run of the peers needs no JVM."""
    from pyspark.sql import SparkSession

    from benchmarks.selection.runner import SPARK_SETTINGS
    from tests.servers import ENVIRONMENT

    os.environ.update(ENVIRONMENT)
    settings = SPARK_SETTINGS | {"spark.master": "local[2]"}
    spark = SparkSession.builder.config(map=settings).getOrCreate()
    spark.sparkContext.setLogLevel("ERROR")
    return spark

"""Small test tables, and conversions to and from Spark."""

import uuid

import numpy as np
import pandas as pd
from pyspark.ml.feature import VectorAssembler

SIGNAL = ["a", "b"]
CANDIDATES = ["a", "copy", "b", "noise1", "noise2"]


def create_signal_table(row_count=400, seed=0):
    """Create a table where ``y`` and ``label`` depend on a and b, and ``copy`` is a noisy a."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(row_count, 5)), columns=CANDIDATES)
    table["copy"] = table.a + 0.3 * table["copy"]
    table["y"] = 3 * table.a + 2 * table.b + 0.3 * rng.normal(size=row_count)
    table["label"] = (table.y + rng.logistic(size=row_count) > 0).astype(float)
    return table.assign(id=np.arange(row_count))


def to_spark(spark, table, partition_count=None):
    """Convert `table` to a Spark DataFrame, with null for both NaN and None."""
    frame = spark.createDataFrame(table.reset_index(drop=True))
    return frame.repartition(partition_count) if partition_count else frame


def assemble_vector(frame, columns, name="features"):
    return VectorAssembler(inputCols=columns, outputCol=name, handleInvalid="keep").transform(frame)


def collect_vectors(frame, name="features", by="id"):
    return np.array([row[name].toArray() for row in frame.orderBy(by).select(name).collect()])


def get_slot_names(frame, name="features"):
    groups = frame.schema[name].metadata["ml_attr"]["attrs"].values()
    return [slot["name"] for slot in sorted(sum(groups, []), key=lambda slot: slot["idx"])]  # noqa: RUF017


def count_jobs(spark, action):
    group = uuid.uuid4().hex
    context = spark.sparkContext
    context.setJobGroup(group, "counted")
    try:
        action()
    finally:
        for key in ("spark.jobGroup.id", "spark.job.description"):
            context.setLocalProperty(key, None)
    context._jsc.sc().listenerBus().waitUntilEmpty()
    return len(context.statusTracker().getJobIdsForGroup(group))

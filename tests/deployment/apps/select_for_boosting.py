"""Selects features for a GBTClassifier and writes result.json. The argument is the row count."""

import json
import logging
import re
import sys
from pathlib import Path

import pyarrow as pa
from pyspark.ml.classification import GBTClassifier
from pyspark.ml.evaluation import BinaryClassificationEvaluator
from pyspark.sql import SparkSession

from sparkfs import SequentialFeatureSelector

logging.basicConfig()
logging.getLogger("sparkfs").setLevel(logging.INFO)


def get_process_state():
    """Return this process's peak RSS, and whether it has called the tree-growing kernel."""
    from sparkfs._models.tree import grower

    peak = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]
    return {"peak": 1024 * int(peak), "grew": grower._grow_nodes._dispatcher is not None}


def report_state(batches):
    list(batches)
    yield pa.RecordBatch.from_pylist([get_process_state()])


spark, row_count = SparkSession.builder.getOrCreate(), int(sys.argv[1])
names = [f"x{i}" for i in range(20)]
data = spark.range(row_count, numPartitions=row_count // 1_000_000 + 2)
data = data.selectExpr("id", *(f"xxhash64(id, {i}) / 1e19 AS x{i}" for i in range(20)))
data = data.selectExpr("*", "double(x1 + abs(x2) + xxhash64(id, -1) / 1e19 > 0.5) AS label")
model = SequentialFeatureSelector(
    inputCols=names,
    estimator=GBTClassifier(),
    evaluator=BinaryClassificationEvaluator(),
    numFeatures=2,
).fit(data)

# Spark reuses idle workers in rotation, so these tasks run in the workers of the fit.
tasks = (
    spark.range(8, numPartitions=8).mapInArrow(report_state, "peak long, grew boolean").collect()
)
result = {
    "selected": model.selectedCols,
    "driver": get_process_state(),
    "tasks": [t.asDict() for t in tasks],
}
Path("result.json").write_text(json.dumps(result))

"""Fits one selector on generated rows, and writes the outcome and peak memory to result.json.

Arguments: the selector, "Poisson" or "DeepForest", rows, columns, partitions.
A table.parquet replaces the generated rows.
"""

import json
import re
import resource
import sys
from pathlib import Path

import pyarrow as pa
from pyspark.ml.classification import RandomForestClassifier
from pyspark.ml.evaluation import MulticlassClassificationEvaluator, RegressionEvaluator
from pyspark.ml.regression import GeneralizedLinearRegression, LinearRegression
from pyspark.sql import SparkSession

import sparkfs

name, row_count, width, partition_count = sys.argv[1], *map(int, sys.argv[2:])
MAX_DRIVER_BYTES = (3 if width == 10_000 else 2) << 30
resource.setrlimit(resource.RLIMIT_DATA, (MAX_DRIVER_BYTES, MAX_DRIVER_BYTES))


def get_peak_bytes():
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", status)[1])


def get_worker_peak_bytes():
    """Return the workers' peak RSS. Spark reuses idle workers, so these tasks reach the fit's."""

    def report_peak(batches):
        list(batches)
        yield pa.RecordBatch.from_pydict({"peak": [get_peak_bytes()]})

    return max(spark.range(8, numPartitions=8).mapInArrow(report_peak, "peak long").collect())[0]


# The last column is a copy of the first, and the label depends on x1 and x2.
spark = SparkSession.builder.getOrCreate()
names = [f"x{i}" for i in range(width)]
values = [f"xxhash64(id, {i % (width - 1)}) / 1e18" for i in range(width)]
label = f"{values[1]} + {values[2]} + xxhash64(id, -1) / 1e18 AS label"
if Path("table.parquet").exists():
    data = spark.read.parquet("table.parquet")
else:
    data = spark.range(row_count, numPartitions=partition_count)
    data = data.selectExpr(*map("{} AS {}".format, values, names, strict=True), label)

if name == "Poisson":
    data = data.withColumn("label", (data.label / 10 + 3).cast("int"))
    selector = sparkfs.SequentialFeatureSelector(
        estimator=GeneralizedLinearRegression(family="poisson"),
        evaluator=sparkfs.DevianceEvaluator(family="poisson"),
        numFeatures=3,
    )
elif name == "DeepForest":
    label = "double(pmod(int(5 * x1 + 50) + pmod(xxhash64(x0, x1), 20), 100)) AS label"
    data = data.selectExpr("x0", "x1", "xxhash64(x0) / 1e18 AS x2", label)
    selector = sparkfs.SequentialFeatureSelector(
        estimator=RandomForestClassifier(maxDepth=30),
        evaluator=MulticlassClassificationEvaluator(),
        direction="recursive",
        numFeatures=1,
    )
else:
    selector = getattr(sparkfs, name)()
selector.setInputCols(names)
if name == "SequentialFeatureSelector":
    selector.setParams(estimator=LinearRegression(), evaluator=RegressionEvaluator())
model = selector.fit(data)
result = {
    "selected": model.selectedCols,
    "driver": get_peak_bytes(),
    "task": get_worker_peak_bytes(),
}
Path("result.json").write_text(json.dumps(result))

"""Fits least squares on table.parquet, and writes result.json."""

import json
from pathlib import Path

from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.functions import array_to_vector
from pyspark.ml.regression import LinearRegression
from pyspark.sql import SparkSession

from sparkfs import SequentialFeatureSelector

spark = SparkSession.builder.getOrCreate()
data = spark.read.parquet("table.parquet").repartition(2)
data = data.withColumn("features", array_to_vector("features"))
search = SequentialFeatureSelector(
    estimator=LinearRegression(),
    evaluator=RegressionEvaluator(),
    foldCol="fold",
    numFolds=10,
    numFeatures=2,
).fit(data)
result = {
    "selected": search.selectedFeatures,
    "score": search.history.score.iloc[-1],
    "cached": spark.sparkContext._jsc.getPersistentRDDs().size(),
}
Path("result.json").write_text(json.dumps(result))

"""Scores DIRECTORY/data with DIRECTORY/model, refits DIRECTORY/pipeline, and saves both results."""

import sys

from pyspark.ml import Pipeline, PipelineModel
from pyspark.sql import SparkSession

import sparkfs

directory = sys.argv[1]
spark = SparkSession.builder.getOrCreate()
print(f"Spark {spark.version}, {type(spark).__module__}, {sparkfs.__file__}")
data = spark.read.parquet(f"{directory}/data")
score_columns = ["id", "features", "probability", "prediction"]

loaded_model = PipelineModel.load(f"{directory}/model")
loaded_model.transform(data).select(score_columns).write.parquet(f"{directory}/scored")
assert "numba" not in sys.modules

pipeline = Pipeline.load(f"{directory}/pipeline")
pipeline.save(f"{directory}/pipeline again")
model = pipeline.fit(data)
model.save(f"{directory}/model again")
model.transform(data).select(score_columns).write.parquet(f"{directory}/scored again")

for stage in (loaded_model.stages[0], model.stages[2]):
    stage.write().overwrite().save(f"{directory}/selector")
spark.stop()

"""On Connect, fits a frame whose SQL text calls ``rand()``, seeded anew in each request."""

import sys

from pyspark.sql import SparkSession

from sparkfs import CorrelationFilter
from sparkfs._spark.context import open_fit_context

spark = SparkSession.builder.getOrCreate()
data = spark.range(4000).where("rand() < 0.5").selectExpr("id AS a", "-id AS b", "rand() AS c")
user_cached = spark.range(10).cache()
with open_fit_context(spark, "test") as context:
    context.resources.persist(user_cached)
    first = context.resources.persist(data)
    rows = first.collect()
    second = context.resources.persist(first.select("*"))
    assert second.collect() == rows
    context.resources.release(first)
    assert second.is_cached
assert user_cached.is_cached

model = CorrelationFilter(inputCols=data.columns, method="spearman", outputCol="v").fit(data)
assert model.droppedCols == ["b"]
assert not spark.catalog.listTables()
model.asBuiltin().save(sys.argv[1])
spark.stop()

"""Fits DIRECTORY/pipeline on DIRECTORY/data, on Connect with Databricks serverless's limits.

The Databricks documentation states that the cache API raises an error, and that only a few settings
exist.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from pyspark.errors.exceptions.connect import AnalysisException
from pyspark.ml import Pipeline
from pyspark.sql import SparkSession
from pyspark.sql.connect.conf import RuntimeConf
from pyspark.sql.connect.dataframe import DataFrame

import sparkfs._spark.context

SETTINGS = {
    "spark.databricks.execution.timeout",
    "spark.sql.ansi.enabled",
    "spark.sql.files.maxPartitionBytes",
    "spark.sql.legacy.timeParserPolicy",
    "spark.sql.session.timeZone",
    "spark.sql.shuffle.partitions",
}


def raise_cache_error(*_, **__):
    raise AnalysisException(
        "[NOT_SUPPORTED_WITH_SERVERLESS] PERSIST TABLE is not supported on serverless compute."
    )


def restrict_settings(method):
    def call_if_allowed(conf, key, *arguments):
        # Allow reads from within pyspark, as the Databricks client does.
        is_client_call = sys._getframe(1).f_globals["__name__"].startswith("pyspark.")
        if key not in SETTINGS and not is_client_call:
            raise AnalysisException(f"[CONFIG_NOT_AVAILABLE] Configuration {key} is not available.")
        return method(conf, key, *arguments)

    return call_if_allowed


for name in ("cache", "persist", "unpersist", "checkpoint", "localCheckpoint"):
    setattr(DataFrame, name, raise_cache_error)
for name in ("get", "set", "unset", "isModifiable"):
    setattr(RuntimeConf, name, restrict_settings(getattr(RuntimeConf, name)))

directory = Path(sys.argv[1])
spark = SparkSession.builder.getOrCreate()
data = spark.read.parquet(str(directory / "data"))
selectors = Pipeline.load(str(directory / "pipeline")).getStages()

with pytest.raises(RuntimeError, match="refuses to cache.*SPARKML_TEMP_DFS_PATH"):
    selectors[0].fit(data)
assert not spark.catalog.listTables()

os.environ["SPARKML_TEMP_DFS_PATH"] = str(directory / "volume")
# Force the executor path. spark.sparkfs.maxDriverBytes cannot be set in this session.
sparkfs._spark.context._DEFAULT_DRIVER_BYTES = 0
for index, selector in enumerate(selectors):
    selector.fit(data).save(str(directory / f"model{index}"))
with ThreadPoolExecutor(1) as pool, pytest.raises(ValueError, match="infinity"):
    pool.submit(selectors[0].fit, data.withColumn("a", data.a * float("inf"))).result()
spark.stop()

"""Caches a frame's rows for several passes, in Spark's cache or in temporary files."""

import os
import posixpath
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from pyspark import StorageLevel
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from sparkfs._spark import paths
from sparkfs._spark.compat import delete_directory, is_connect
from sparkfs._spark.errors import CleanupStack, translate_spark_errors
from sparkfs._spark.settings import override_default
from sparkfs._spark.sql import alias_columns, extract_partition_id

TEMP_DFS_PATH_KEY = "SPARKML_TEMP_DFS_PATH"
"""The environment variable that makes pyspark's tuners write files instead of caching."""


@contextmanager
def cache_frame(frame: DataFrame) -> Iterator[DataFrame]:
    """Yield a cached equivalent of ``frame``, whose rows are computed only once."""
    with CleanupStack() as stack:
        directory = os.environ.get(TEMP_DFS_PATH_KEY)
        yield _spill_frame(frame, directory, stack) if directory else _persist_frame(frame, stack)


class ResourceScope(CleanupStack):
    """The caches and settings that a fit holds until it ends."""

    def __init__(self, spark: SparkSession) -> None:
        super().__init__()
        self._spark, self._caches = spark, dict[int, ExitStack]()

    def persist(self, frame: DataFrame) -> DataFrame:
        """Return a cached equivalent of ``frame``."""
        stack = self.enter_context(ExitStack())
        frame = stack.enter_context(cache_frame(frame))
        self._caches[id(frame)] = stack
        return frame

    def release(self, frame: DataFrame) -> None:
        """Uncache a frame that `persist` returned. It cannot be read again."""
        self._caches[id(frame)].close()

    def set_default(self, setting: str, value: int | str) -> None:
        """Set an unset ``setting`` until the fit ends. It must not affect any result."""
        self.enter_context(override_default(self._spark, setting, str(value)))


def _persist_frame(frame: DataFrame, stack: ExitStack) -> DataFrame:
    spark, unique_name = frame.sparkSession, _generate_unique_name()
    # Spark shares one cache between equal plans. A unique condition gives this plan a separate
    # cache, so that unpersisting it does not affect the user's or another fit's.
    frame = frame.where(f"'{unique_name}' IS NOT NULL")
    if is_connect(spark):
        # The server analyzes each request again, so a rand() in SQL text gets a new seed and the
        # plan no longer matches its cache. A temporary view holds a plan that is already analyzed.
        frame.createTempView(unique_name)
        stack.callback(spark.catalog.dropTempView, unique_name)
        frame = spark.table(unique_name)
    try:
        frame.persist(StorageLevel.MEMORY_AND_DISK_DESER)
    except PySparkException as error:
        if "SERVERLESS" not in str(error):
            raise
        raise RuntimeError(
            "This serverless compute refuses to cache a DataFrame, but a fit makes several "
            "passes. Set a directory for temporary files, such as a Unity Catalog volume: "
            f'os.environ["{TEMP_DFS_PATH_KEY}"] = "/Volumes/CATALOG/SCHEMA/VOLUME".'
        ) from error
    stack.callback(frame.unpersist, blocking=True)
    return frame


def _spill_frame(frame: DataFrame, directory: str, stack: ExitStack) -> DataFrame:
    """Write ``frame`` to Parquet, and read it back with the same partitions and row order.

    Spark's reader splits and packs files by size, which would separate the rows of one pickle and
    change the samples that MLlib draws. So each read shuffles the rows to their original partition.
    """
    spark, names = frame.sparkSession, frame.columns
    path = paths.validate_path(spark, posixpath.join(directory, _generate_unique_name()))
    rows = alias_columns(frame).selectExpr("*", "monotonically_increasing_id() AS position")
    stack.callback(delete_directory, spark, path)
    with translate_spark_errors():
        rows.write.parquet(path)
    rows = spark.read.schema(rows.schema).parquet(path)
    partition_id = extract_partition_id("position")
    max_id = rows.select(F.max(partition_id)).collect()[0][0] or 0
    rows = rows.repartitionById(max_id + 1, partition_id).sortWithinPartitions("position")
    return rows.drop("position").toDF(*names)


def _generate_unique_name() -> str:
    return f"sparkfs_{uuid.uuid4().hex}"

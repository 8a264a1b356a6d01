"""A `PartitionedCollection` on executors, implemented with ``mapInArrow``."""

import math
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, BinaryType, StringType, StructField, StructType

from sparkfs._core.collection import DriverCollection, Pairs, PartitionedCollection
from sparkfs._log import logger
from sparkfs._spark.caching import cache_frame
from sparkfs._spark.compat import unwrap_vectors
from sparkfs._spark.context import FitContext
from sparkfs._spark.errors import SPARK_ERRORS, translate_spark_errors
from sparkfs._spark.serialization import SEGMENT_SCHEMA, read_groups, read_pairs, write_pairs
from sparkfs._spark.settings import read_setting
from sparkfs._spark.sql import extract_partition_id

_ARROW_BATCH_BYTES = 2 << 20
"""The JVM pools buffers of this size. Larger ones are allocated, which doubles a pass's cost."""

_MAX_JOB_ATTEMPTS = 4
"""Spark's default for a stage. A repeated job may find that more shuffle files are lost."""

_RESULT_SIZE_KEY = "spark.driver.maxResultSize"
_MAX_PAGE_BYTES = 64 << 20
"""Spark holds several copies of a result in the heap, and the default heap is 1 GB."""


class ExecutorCollection[T](PartitionedCollection[T]):
    """The (key, value) pairs that ``compute`` yields from each partition of ``frame``.

    ``compute`` receives the partition's Arrow batches. ``partition_count`` bounds the task count.
    Transformations are lazy, and are fused into one ``mapInArrow`` call until a shuffle or cache.
    """

    def __init__(
        self,
        context: FitContext,
        frame: DataFrame,
        partition_count: int,
        compute: Callable[[Iterable[pa.RecordBatch]], Pairs[T]],
    ) -> None:
        self._context, self._frame, self._compute = context, frame, compute
        self.partition_count, self.core_count = partition_count, context.core_count

    @staticmethod
    def from_frame(
        context: FitContext, frame: DataFrame, partition_count: int
    ) -> ExecutorCollection[pa.RecordBatch]:
        """Return ``frame`` as Arrow batches, read by at most ``partition_count`` tasks."""
        rows = unwrap_vectors(frame).coalesce(partition_count)
        return ExecutorCollection(context, rows, partition_count, enumerate)

    def transform[U](self, function: Callable[[Pairs[T]], Pairs[U]]) -> ExecutorCollection[U]:
        compute = self._compute
        return ExecutorCollection(
            self._context,
            self._frame,
            self.partition_count,
            lambda batches: function(compute(batches)),
        )

    def group_by_key(self, partition_count: int) -> PartitionedCollection[Iterator[T]]:
        segments = self._shuffle_segments("key", partition_count)
        return ExecutorCollection(self._context, segments, partition_count, read_groups)

    def coalesce(self, partition_count: int) -> PartitionedCollection[T]:
        segments = self._shuffle_segments("spark_partition_id()", partition_count)
        return ExecutorCollection(self._context, segments, partition_count, read_pairs)

    def repartition(self, partition_count: int) -> PartitionedCollection[T]:
        key_sql = "key + pair_id % 4294967296 + shiftright(pair_id, 32)"
        segments = self._shuffle_segments(key_sql, partition_count)
        return ExecutorCollection(self._context, segments, partition_count, read_pairs)

    def select(self, keys: Collection[int]) -> ExecutorCollection[T]:
        condition = f"key IN ({','.join(map(str, keys)) or 'NULL'})"
        return self._wrap_segments(self._to_segments().where(condition))

    def cache(self) -> ExecutorCollection[T]:
        resources = self._context.resources
        if (directory := resources.enter_context(self._create_shared_directory())) is None:
            resources.set_default("spark.sql.execution.arrow.maxBytesPerBatch", _ARROW_BATCH_BYTES)
        return self._wrap_segments(resources.persist(self._to_segments(directory)))

    def release(self) -> None:
        """Uncache a result of `cache`. Its files remain, because a shuffle may reference them."""
        self._context.resources.release(self._frame)

    def collect(self, nbytes: int = 0) -> list[tuple[int, T]]:
        with self._create_shared_directory() as directory:
            table = to_arrow(self._to_segments(directory), 0 if directory else nbytes)
            return list(read_pairs(table.to_batches()))

    def key_by_partition(self) -> ExecutorCollection[T]:
        """Replace each key by the index of its partition."""
        partition_id = F.spark_partition_id().cast("long")
        return self._wrap_segments(self._to_segments().withColumn("key", partition_id))

    def cogroup(self, other: PartitionedCollection[Any]) -> PartitionedCollection[Iterator[Any]]:
        """Group both collections by key. Under each key, the values of ``other`` come first."""
        assert isinstance(other, ExecutorCollection)
        other_segments = other._to_segments().withColumn("pair_id", F.col("pair_id") - (1 << 62))
        union = self._wrap_segments(other_segments.union(self._to_segments()))
        return union.group_by_key(self.partition_count)

    def to_frame(self, schema: StructType) -> DataFrame:
        """Convert a collection of Arrow batches to a DataFrame."""
        compute = self._compute
        return self._frame.mapInArrow(
            # `write_pairs` consumes all input before it emits output, which prevents a deadlock.
            lambda batches: (batch for _, batch in read_pairs(write_pairs(compute(batches)))),
            schema,
        )

    def _wrap_segments(self, segments: DataFrame) -> ExecutorCollection[T]:
        return ExecutorCollection(self._context, segments, self.partition_count, read_pairs)

    def _create_shared_directory(self) -> AbstractContextManager[str | None]:
        """Create a temporary directory for the driver and workers, if they share a disk."""
        if (root := self._context.shared_directory) is None:
            return nullcontext()
        # A task of a canceled job may still be writing to it.
        return tempfile.TemporaryDirectory(prefix="sparkfs_", dir=root, ignore_cleanup_errors=True)

    def _shuffle_segments(self, key_sql: str, partition_count: int) -> DataFrame:
        partition_id = F.expr(f"int(pmod({key_sql}, {partition_count}))")
        segments = self._to_segments().repartitionById(partition_count, partition_id)
        return segments.sortWithinPartitions("key", "pair_id", "segment_id")

    def _to_segments(self, directory: str | None = None) -> DataFrame:
        """Return the pairs as a frame of segments, in the format of `serialization`."""
        compute = self._compute
        if compute is read_pairs:
            return self._frame
        return self._frame.mapInArrow(
            lambda batches: write_pairs(compute(batches), directory), SEGMENT_SCHEMA
        )


def join_and_cache[T, U](
    context: FitContext,
    parts: PartitionedCollection[T],
    join_parts: Callable[[list[T]], U],
    key_count: int,
    replica_count: int,
    nbytes: int,
) -> PartitionedCollection[U]:
    """Call ``join_parts`` on the parts of each key, and cache them with `cache_for_workers`.

    The keys are 0 to ``key_count - 1``. For parallelism, each result is stored ``replica_count``
    times, under ``key + key_count * replica``. ``nbytes`` is the size of the results.
    """
    output_count = key_count * replica_count
    is_small = context.is_local and nbytes <= context.max_driver_bytes
    if not is_small and not isinstance(parts, DriverCollection):
        replicas = parts.flat_map(
            lambda key, part: ((k, part) for k in range(key, output_count, key_count))
        )
        groups = replicas.group_by_key(min(output_count, context.max_tasks))
        return groups.map(lambda group: join_parts(list(group))).cache()
    pairs = parts.collect()
    results = [join_parts([part for k, part in pairs if k == key]) for key in range(key_count)]
    results *= replica_count
    if context.is_local:
        return DriverCollection.from_values(results, context.driver_thread_count)
    return _send_to_executors(context, [[pair] for pair in enumerate(results)])


def cache_for_workers[T](
    context: FitContext, collection: PartitionedCollection[T], nbytes: int
) -> PartitionedCollection[T]:
    """Cache ``collection``, of size ``nbytes``, where all cores can process it.

    That is on the executors, unless the master is local and the collection fits on the driver.
    """
    if isinstance(collection, DriverCollection):
        if context.is_local:
            return collection.cache()
        return _send_to_executors(context, [collection.collect()])
    if context.is_local and nbytes <= context.max_driver_bytes:
        return DriverCollection([collection.collect()], context.driver_thread_count)
    return collection.cache()


def _send_to_executors[T](
    context: FitContext, partitions: list[list[tuple[int, T]]]
) -> PartitionedCollection[T]:
    id_frame = context.spark.range(len(partitions), numPartitions=len(partitions))
    id_batches = ExecutorCollection.from_frame(context, id_frame, len(partitions))
    return id_batches.flat_map(
        lambda _, rows: [pair for index in rows["id"].to_pylist() for pair in partitions[index]]
    ).cache()


def to_arrow(frame: DataFrame, nbytes: int = 0) -> pa.Table:
    """Collect a frame of any size, in partition order.

    A result above ``spark.driver.maxResultSize`` is collected in pages. If the estimate ``nbytes``
    does not predict that, Spark aborts the first job, and the frame is computed again.

    Recomputed rows can have another order, for example after a join, so their sums round
    differently. Spark then aborts a job that has already returned results, since it cannot roll
    them back. This function discards the partial results and runs the job again.
    """
    with translate_spark_errors():
        if nbytes and nbytes > _get_max_result_bytes(frame.sparkSession):
            return _collect_pages(frame)
        for _ in range(_MAX_JOB_ATTEMPTS - 1):
            try:
                return frame.toArrow()
            except SPARK_ERRORS as error:
                if _RESULT_SIZE_KEY in str(error):
                    logger.info(
                        "A result exceeds %s, so it is collected in pages", _RESULT_SIZE_KEY
                    )
                    return _collect_pages(frame)
                if "cannot rollback" not in str(error):
                    raise
            logger.warning(
                "Spark lost shuffle files and cannot roll back the job, so it runs again."
            )
        return frame.toArrow()


def _collect_pages(frame: DataFrame) -> pa.Table:
    """Cache the frame, and collect each range of its rows in a separate job."""
    page_bytes = min(_get_max_result_bytes(frame.sparkSession), _MAX_PAGE_BYTES)
    with cache_frame(frame.withColumn("row_id", F.monotonically_increasing_id())) as rows:
        # The ids of a partition are consecutive.
        partitions = rows.groupBy(extract_partition_id("row_id"))
        row_bytes = sum(map(_measure_value_bytes, frame.schema), F.lit(0))
        aggregates = F.min("row_id"), F.max("row_id"), F.max(row_bytes)
        id_ranges = sorted(partitions.agg(*aggregates).collect())
        if not id_ranges:
            return frame.limit(0).toArrow()
        row_ids = np.concatenate(
            [np.arange(min_id, max_id + 1) for _, min_id, max_id, _ in id_ranges]
        )
        rows_per_page = max(int(page_bytes // max(id_range[-1] for id_range in id_ranges)), 1)
        start_ids = row_ids[::rows_per_page].tolist()
        pages = (
            rows.where(f"row_id >= {start} AND row_id < {end}").drop("row_id").toArrow()
            for start, end in zip(start_ids, [*start_ids[1:], row_ids[-1] + 1], strict=True)
        )
        return pa.concat_tables(pages)


def _measure_value_bytes(field: StructField) -> Column:
    """Return an upper bound on a value's size in Arrow. An array must be numeric."""
    if isinstance(field.dataType, BinaryType | StringType):
        return 8 + F.zeroifnull(F.octet_length(field.name))
    if isinstance(field.dataType, ArrayType):
        return 8 + 8 * F.zeroifnull(F.array_size(field.name))
    return F.lit(8)


def _get_max_result_bytes(spark: SparkSession) -> float:
    """Return half of ``spark.driver.maxResultSize``, since task metrics also count toward it."""
    setting = (read_setting(spark, _RESULT_SIZE_KEY) or "1g").lower()
    number, unit = re.findall(r"(\d+)([kmgtp]?)", setting)[0]
    return int(number) * 1024 ** "bkmgtp".index(unit or "b") / 2 or math.inf

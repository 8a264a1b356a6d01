"""The first pass of a fit: computes table statistics, and caches the packed rows in batches.

Spark sends a packed row to Python value by value, but a cached batch as raw bytes. So the slow
transfer happens once, and Spark caches the output of this pass.

Two projections are cached with each batch, so that most passes need not read it: the keys and roles
of its rows, and a fixed row sample.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark import TaskContext
from pyspark.sql import DataFrame

from sparkfs._core.arrays import Bools
from sparkfs._core.collection import DriverCollection, Pairs, PartitionedCollection
from sparkfs._data import checks, record_batches
from sparkfs._data.batch import MAX_BATCH_BYTES
from sparkfs._data.input_spec import InputSpec
from sparkfs._data.packing import Layout
from sparkfs._data.statistics import TableStatistics
from sparkfs._log import logger, warn
from sparkfs._spark.context import FitContext
from sparkfs._spark.partitions import ExecutorCollection, to_arrow

ROWS_KEY, SAMPLE_KEY, ROLES_KEY, COUNTS_KEY, STATISTICS_KEY = range(5)
"""The keys of the entries in the output of the pass."""

SAMPLE_FRACTION = 1 / 16
"""The cached sample's fraction. It contains `Table.sample` once a pass takes about a second."""

_CACHED_BATCH_SIZE = 10_000
FLAG_COLUMNS = ["is_unlabeled", "is_incomplete"]
_PARQUET_BATCH_BYTES = 512 << 10
_PARQUET_BATCH_ROW_RANGE = (128, 4096)
_ARROW_BATCH_SIZE = 10_000  # Spark's default.
_MAX_DENSE_SLOTS = 25_000  # A selector reads more slots only as sparse Vectors.
_MAX_CODEGEN_COLUMNS = 500
_SKIP_WARNING_FRACTION = 0.1
_MAX_STATISTICS_SLOTS = 2000
"""Above this width the pass skips statistics, which densify a Vector that a fit may keep sparse."""

type PackedPredicate = Callable[[pa.RecordBatch], Bools]
"""A row predicate that reads only the keys and roles of packed rows."""

type RepackFunction = Callable[[pa.RecordBatch], pa.RecordBatch]


@dataclass(frozen=True)
class IngestionCounts:
    row_count: int = 0
    """The number of rows that the fit uses."""

    unlabeled_count: int = 0
    incomplete_count: int = 0
    string_bytes: int = 0
    dictionary_bytes: int = 0
    """The stored size of the strings: a cached batch holds each distinct string once."""

    partition_ids: tuple[int, ...] = ()
    """The partitions with a usable row."""

    def __add__(self, other: IngestionCounts) -> IngestionCounts:
        return IngestionCounts(*map(operator.add, astuple(self), astuple(other), strict=True))


@dataclass(frozen=True)
class CachedBatches:
    row_batches: PartitionedCollection[pa.RecordBatch]
    sample_batches: PartitionedCollection[pa.RecordBatch]
    """`SAMPLE_FRACTION` of the table's rows."""

    role_batches: PartitionedCollection[pa.RecordBatch]

    @staticmethod
    def from_collection(collection: PartitionedCollection[Any]) -> CachedBatches:
        return CachedBatches(
            *(collection.select([key]) for key in (ROWS_KEY, SAMPLE_KEY, ROLES_KEY))
        )

    def select_fraction(self, fraction: float) -> CachedBatches:
        """Return the smallest cached batches that contain a sample of `fraction` of the table."""
        sampled_batches = CachedBatches(self.sample_batches, self.sample_batches, self.role_batches)
        return self if fraction > SAMPLE_FRACTION else sampled_batches

    def filter_rows(
        self, predicate: PackedPredicate, repack: RepackFunction, layout: Layout
    ) -> CachedBatches:
        """Return the rows that satisfy `predicate`, repacked into `layout`, which may be dense."""

        def repack_chunks(key: int, rows: pa.RecordBatch) -> Pairs[pa.RecordBatch]:
            return ((key, repack(chunk)) for chunk in layout.split_rows(rows))

        rows, sample = (
            filter_batches(batches, predicate).flat_map(repack_chunks)
            for batches in (self.row_batches, self.sample_batches)
        )
        return CachedBatches(rows, sample, filter_batches(self.role_batches, predicate))


def prepare_input(context: FitContext, input_spec: InputSpec, seed: int | None) -> DataFrame:
    """Return the packed rows, after configuring Spark for the width of `input_spec`."""
    if input_spec.layout.width > _MAX_DENSE_SLOTS:
        return input_spec.pack_rows(seed)
    row_bytes = 8 * input_spec.layout.width
    # Spark's limit in bytes counts a sparse Vector as it is stored, not as it is unpacked.
    if (batch_size := MAX_BATCH_BYTES // row_bytes) < _ARROW_BATCH_SIZE:
        context.resources.set_default("spark.sql.execution.arrow.maxRecordsPerBatch", batch_size)
    # Spark decodes a batch of each column and then reads across them, row by row. At 1,000 columns
    # that takes 40% less time if the batches fit in the processor's cache together.
    batch_size = max(_PARQUET_BATCH_BYTES // row_bytes, _PARQUET_BATCH_ROW_RANGE[0])
    if batch_size < _PARQUET_BATCH_ROW_RANGE[1]:
        context.resources.set_default("spark.sql.parquet.columnarReaderBatchSize", batch_size)
    # Spark turns off whole-stage code generation above 100 columns, but counts an array as one.
    # Compiling thousands of computed columns into one method would exhaust the driver's heap.
    if len(input_spec.columns) > _MAX_CODEGEN_COLUMNS:
        context.resources.set_default("spark.sql.codegen.wholeStage", "false")
    return input_spec.pack_rows(seed)


def read_input(
    context: FitContext, input_spec: InputSpec, packed_frame: DataFrame
) -> PartitionedCollection[pa.RecordBatch]:
    """Read the result of `prepare_input`, on the driver if the input is known to be small."""
    # Spark cannot collect a null Vector as Arrow, since it declares its first field as never null.
    if context.is_input_small and not (
        input_spec.layout.vector_indices or input_spec.has_non_role_passthrough
    ):
        batches = (rows for rows in to_arrow(packed_frame).to_batches() if rows.num_rows)
        return DriverCollection.from_values(
            map(record_batches.split_strings, batches), context.driver_thread_count
        )
    return read_on_executors(context, packed_frame)


def read_on_executors(
    context: FitContext, packed_frame: DataFrame
) -> ExecutorCollection[pa.RecordBatch]:
    return ExecutorCollection.from_frame(context, packed_frame, context.max_tasks).transform(
        lambda pairs: (
            (key, record_batches.split_strings(rows)) for key, rows in pairs if rows.num_rows
        )
    )


def ingest_rows(
    rows: PartitionedCollection[pa.RecordBatch], layout: Layout
) -> PartitionedCollection[Any]:
    """Define the first pass over the packed `rows`, and cache its output."""
    return rows.transform(lambda pairs: _ingest_partition(pairs, layout)).cache()


def collect_statistics(
    pass_output: PartitionedCollection[Any], layout: Layout
) -> tuple[IngestionCounts, TableStatistics | None]:
    """Merge the counts and statistics of all partitions. Raise if too few rows are usable."""
    state_bytes = _needs_statistics(layout) * layout.statistics_bytes
    merged_states = pass_output.select([COUNTS_KEY, STATISTICS_KEY]).merge(state_bytes)
    _check_counts(counts := merged_states.get(COUNTS_KEY, IngestionCounts()))
    return counts, merged_states.get(STATISTICS_KEY)


def filter_batches(
    batches: PartitionedCollection[pa.RecordBatch], predicate: PackedPredicate
) -> PartitionedCollection[pa.RecordBatch]:
    return batches.flat_map(
        lambda key, rows: [
            (key, chunk) for chunk in record_batches.filter_rows(rows, predicate(rows))
        ]
    )


def select_role_columns(rows: pa.RecordBatch, layout: Layout) -> pa.RecordBatch:
    return rows.select([name for name in rows.schema.names if name in layout.role_columns])


def iterate_cache_entries(
    batches: Iterable[pa.RecordBatch], layout: Layout
) -> Pairs[pa.RecordBatch]:
    """Yield each batch, its role columns and its row sample, under their cache keys."""
    for rows in batches:
        yield ROWS_KEY, rows
        yield ROLES_KEY, select_role_columns(rows, layout)
        for sample in record_batches.filter_rows(
            rows, record_batches.is_sampled(rows, SAMPLE_FRACTION)
        ):
            yield SAMPLE_KEY, sample


def _needs_statistics(layout: Layout) -> bool:
    return not layout.vector_indices or layout.width <= _MAX_STATISTICS_SLOTS


def _check_counts(counts: IngestionCounts) -> None:
    """Log the excluded rows, and raise if fewer than two remain."""
    unlabeled_count, incomplete_count = counts.unlabeled_count, counts.incomplete_count
    total_count = counts.row_count + unlabeled_count + incomplete_count
    if unlabeled_count:
        logger.info(
            "Excluded %d of %d rows, which have no label",
            *(unlabeled_count, total_count),
            extra={"topic": "unlabeled"},
        )
    if incomplete_count:
        labeled_count = total_count - unlabeled_count
        message = f"handleInvalid='skip' excludes {incomplete_count:,} of {labeled_count:,} rows"
        if incomplete_count > _SKIP_WARNING_FRACTION * labeled_count:
            warn(f"{message}. Use 'impute', or remove the candidates that are often missing.")
        else:
            logger.info("%s", message)
    checks.check_row_count(counts.row_count)


def _ingest_partition(pairs: Pairs[pa.RecordBatch], layout: Layout) -> Pairs[Any]:
    """Yield the cache entries of one partition, then its counts and statistics."""
    counts, statistics, needs_statistics = IngestionCounts(), None, _needs_statistics(layout)

    def iterate_valid_batches() -> Iterator[pa.RecordBatch]:
        nonlocal counts
        for rows in record_batches.coalesce_rows((rows for _, rows in pairs), _CACHED_BATCH_SIZE):
            for cached_batch in _drop_flagged_rows(rows):
                counts += _compute_counts(cached_batch)
                yield cached_batch
            is_unlabeled, is_incomplete = (_read_flag(rows, name) for name in FLAG_COLUMNS)
            counts += IngestionCounts(
                0, int(is_unlabeled.sum()), int((is_incomplete & ~is_unlabeled).sum())
            )

    for key, rows in iterate_cache_entries(iterate_valid_batches(), layout):
        yield key, rows
        for chunk in layout.split_rows(rows) if key == ROWS_KEY and needs_statistics else ():
            chunk_statistics: TableStatistics = layout.compute_statistics(
                chunk, layout.unpack_rows(chunk, {})
            )
            statistics = chunk_statistics if statistics is None else statistics + chunk_statistics
    if counts.row_count and (task_context := TaskContext.get()):
        counts += IngestionCounts(partition_ids=(task_context.partitionId(),))
    yield COUNTS_KEY, counts
    if statistics is not None:
        yield STATISTICS_KEY, statistics


def _drop_flagged_rows(rows: pa.RecordBatch) -> list[pa.RecordBatch]:
    """Drop unlabeled and incomplete rows, dictionary-encode strings, and add a duplicate index."""
    columns = record_batches.get_columns(record_batches.drop_columns(rows, FLAG_COLUMNS))
    columns["duplicate_index"] = np.zeros(rows.num_rows, dtype=np.int64)
    if "numbers" in columns:  # Convert to the Arrow type of `take_rows`, without a copy.
        columns["numbers"] = record_batches.pack_numbers(record_batches.unpack_numbers(rows))
    if "strings" in columns:
        columns["strings"] = record_batches.pack_strings(*record_batches.unpack_strings(rows))
    is_flagged = np.logical_or.reduce([_read_flag(rows, name) for name in FLAG_COLUMNS])
    return record_batches.filter_rows(pa.RecordBatch.from_pydict(columns), ~is_flagged)


def _read_flag(rows: pa.RecordBatch, name: str) -> Bools:
    return rows[name].to_numpy(zero_copy_only=False)


def _compute_counts(cached_batch: pa.RecordBatch) -> IngestionCounts:
    if "strings" not in cached_batch.schema.names:
        return IngestionCounts(cached_batch.num_rows)
    indices, strings = record_batches.unpack_strings(cached_batch)
    lengths = np.append(pc.binary_length(strings).to_numpy(), 0)  # Index -1 is null.
    string_bytes, dictionary_bytes = int(lengths[indices].sum()), int(lengths.sum())
    return IngestionCounts(
        cached_batch.num_rows, string_bytes=string_bytes, dictionary_bytes=dictionary_bytes
    )

"""Reads a fit's input once, and caches the rows on the executors and, if they fit, the driver.

Reading once makes a ``sample()`` or a ``rand()`` column the same in every pass, and keeps an
expensive upstream plan from running twice. A pass on the driver runs no Spark job.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import DataFrame
from pyspark.sql.types import (
    ArrayType,
    BinaryType,
    DoubleType,
    LongType,
    StringType,
    StructField,
    StructType,
)

from sparkfs._core.collection import DriverCollection, PartitionedCollection
from sparkfs._data import checks, duplicates, ingestion, record_batches
from sparkfs._data.collation import get_collation
from sparkfs._data.ingestion import (
    COUNTS_KEY,
    ROWS_KEY,
    CachedBatches,
    PackedPredicate,
    RepackFunction,
)
from sparkfs._data.input_spec import InputSpec
from sparkfs._data.packing import Layout
from sparkfs._data.projection import Projection, project_columns, split_vectors
from sparkfs._data.statistics import TableStatistics
from sparkfs._spark.context import FitContext
from sparkfs._spark.partitions import ExecutorCollection
from sparkfs._spark.settings import is_enabled, read_setting

_BATCH_SIZE = 25_000
_TASK_RESULT_BYTES, _MAX_DIRECT_RESULT_COUNT = 16 << 20, 4
_PACKED_TYPES = {
    "number": ArrayType(DoubleType()),
    "text": ArrayType(BinaryType()),
    "vector": VectorUDT(),
}
_VALIDATE_SCHEMA_KEY = "spark.sql.execution.arrow.pyspark.validateSchema.enabled"


@dataclass(frozen=True)
class RowCache:
    """The packed rows of a table, or a subset of them that shares their cache."""

    context: FitContext
    input_spec: InputSpec
    packed_frame: DataFrame
    row_count: int
    nbytes: int
    """The size of the rows as dense arrays and plain strings, independent of partitioning."""

    stored_bytes: int
    """The size of the rows with dictionary-encoded strings."""

    statistics: TableStatistics | None
    """The unvalidated statistics of exactly these rows, if the first pass computed them."""

    has_duplicates: bool
    driver_rows: pa.RecordBatch | None
    """All rows, with their duplicate indices and sorted by key, if they fit on the driver."""

    load_executor_batches: Callable[[], CachedBatches]
    """Called at most once, and rarely if `driver_rows` is set."""

    table_fraction: float = 1.0
    """A sample of this fraction of the whole table contains all of these rows."""

    @staticmethod
    def from_input(context: FitContext, input_spec: InputSpec, seed: int) -> RowCache:
        """Run the first pass over the input. `seed` determines the row keys."""
        context.progress.report_status("reading the data")
        packed_frame = ingestion.prepare_input(context, input_spec, seed)
        rows = ingestion.read_input(context, input_spec, packed_frame)
        reread_rows = partial(ingestion.read_on_executors, context, packed_frame)
        return RowCache._from_rows(context, input_spec, packed_frame, rows, reread_rows)

    def reingest_rows(self, repack: RepackFunction) -> RowCache:
        """Run the first pass on these rows, which `repack` gives new keys and the flag columns."""
        return RowCache._from_rows(
            *(self.context, self.input_spec, self.packed_frame),
            self.get_batches().map(repack),
            lambda: self._executor_batches.row_batches.map(repack),
        )

    @staticmethod
    def _from_rows(
        context: FitContext,
        input_spec: InputSpec,
        packed_frame: DataFrame,
        rows: PartitionedCollection[pa.RecordBatch],
        reread_rows: Callable[[], PartitionedCollection[pa.RecordBatch]],
    ) -> RowCache:
        """If `rows` are on the driver, `reread_rows` returns them on the executors."""
        layout = input_spec.layout
        pass_output = ingestion.ingest_rows(rows, layout)
        counts, statistics = ingestion.collect_statistics(pass_output, layout)
        if counts.partition_ids:  # Any later partitions are empty.
            pass_output.partition_count = max(counts.partition_ids) + 1
        row_count = counts.row_count
        dense_bytes = 8 * row_count * (layout.width + len(layout.roles) + 2)
        stored_bytes = dense_bytes + counts.dictionary_bytes

        driver_rows = _collect_if_small(
            context, pass_output.select([ROWS_KEY]), input_spec, stored_bytes
        )
        if driver_rows is None:
            batches = _collect_roles(context, pass_output, layout, row_count)
            has_duplicates = (
                duplicates.count_distinct_hashes(batches.role_batches, "key", row_count) < row_count
            )
        else:
            driver_rows = duplicates.add_duplicate_index_locally(driver_rows)
            has_duplicates = "duplicate_count" in driver_rows.schema.names
        needs_repartition = (
            driver_rows is None and 4 * len(counts.partition_ids) <= context.core_count
        )

        def load_executor_batches() -> CachedBatches:
            cache_entries = pass_output
            if isinstance(cache_entries, DriverCollection):
                cache_entries = ingestion.ingest_rows(reread_rows(), layout)
            if has_duplicates or needs_repartition:
                cache_entries = _rebuild_cache(
                    cache_entries, layout, row_count, has_duplicates, needs_repartition
                )
            if driver_rows is not None:
                return CachedBatches.from_collection(cache_entries)
            return (
                batches
                if cache_entries is pass_output
                else _collect_roles(context, cache_entries, layout, row_count)
            )

        nbytes = dense_bytes + counts.string_bytes
        return RowCache(
            context,
            input_spec,
            packed_frame,
            row_count,
            nbytes,
            stored_bytes,
            statistics,
            has_duplicates,
            driver_rows,
            load_executor_batches,
        )

    def select_subset(self, candidate_indices: Sequence[int] | None, fraction: float) -> RowCache:
        """Sample about `fraction` of the rows by key, and keep the columns of `candidate_indices`.

        A smaller fraction gives a subset of the rows of a larger one.
        """
        fraction *= self.table_fraction
        predicate = partial(record_batches.is_sampled, fraction=fraction)
        projection = project_columns(self.input_spec, candidate_indices)
        return self._derive_cache(predicate, projection, fraction)

    def filter_rows(self, predicate: PackedPredicate) -> RowCache:
        """Return the rows that satisfy `predicate`, which reads only `role_columns`."""
        projection = project_columns(self.input_spec, None)
        return self._derive_cache(predicate, projection, self.table_fraction)

    def split_vectors(self) -> RowCache:
        """Return the same rows, with a column for each slot of each Vector."""
        return self._derive_cache(
            lambda rows: np.ones(rows.num_rows, dtype=bool),
            split_vectors(self.input_spec),
            self.table_fraction,
        )

    def map_rows(self, repack: RepackFunction) -> RowCache:
        """Apply `repack`, which keeps the keys, and accepts a batch of only the role columns."""

        def load_batches() -> CachedBatches:
            collections = vars(self._executor_batches).values()
            return CachedBatches(*(batches.map(repack) for batches in collections))

        rows = None if self.driver_rows is None else repack(self.driver_rows)
        return replace(self, statistics=None, driver_rows=rows, load_executor_batches=load_batches)

    def get_batches(self, roles_only: bool = False) -> PartitionedCollection[pa.RecordBatch]:
        if (rows := self.driver_rows) is None:
            return (
                self._executor_batches.role_batches
                if roles_only
                else self._executor_batches.row_batches
            )
        if roles_only:
            rows = ingestion.select_role_columns(rows, self.input_spec.layout)
        return _to_driver_collection(self.context, rows)

    def sample_rows(self, fraction: float) -> pa.RecordBatch:
        """Return about `fraction` of the rows, sampled and sorted by key."""
        table_fraction = fraction * self.table_fraction
        predicate = partial(record_batches.is_sampled, fraction=table_fraction)
        if self.driver_rows is not None:
            return record_batches.filter_rows(self.driver_rows, predicate(self.driver_rows))[0]
        batches = self._executor_batches.select_fraction(table_fraction)
        sampled_batches = ingestion.filter_batches(batches.row_batches, predicate)
        return _collect_sorted_rows(
            sampled_batches, self.input_spec, min(fraction, 1) * self.stored_bytes
        )

    @cached_property
    def group_count(self) -> int:
        return duplicates.count_distinct_hashes(
            self.get_batches(roles_only=True), "group", self.row_count
        )

    @property
    def role_columns(self) -> list[str]:
        names = self.input_spec.layout.role_columns
        return [name for name in names if name != "duplicate_count" or self.has_duplicates]

    @property
    def frame(self) -> DataFrame:
        """The packed rows with their duplicate indices, as a DataFrame for MLlib to read."""
        kinds, aliases = self.input_spec.layout.packed_kinds, self.input_spec.passthrough_aliases
        fields = [StructField(name, _PACKED_TYPES[kind]) for name, kind in kinds.items()]
        input_fields = {field.name: field for field in self.packed_frame.schema}
        for name in (*self.role_columns, *aliases):
            field = input_fields.get(name, StructField(name, LongType()))
            # Match Arrow's type, nullable and with no collation, for Spark's schema validation.
            data_type = StringType() if get_collation(field.dataType) else field.dataType
            fields.append(StructField(name, data_type, metadata=field.metadata))
        _check_schema_validation(self.context, fields)
        batches = self._executor_batches.row_batches.map(
            partial(record_batches.to_spark_batch, names=[f.name for f in fields])
        )
        assert isinstance(batches, ExecutorCollection)
        return batches.to_frame(StructType(fields).toNullable())

    @cached_property
    def _executor_batches(self) -> CachedBatches:
        return self.load_executor_batches()

    def _derive_cache(
        self, predicate: PackedPredicate, projection: Projection, table_fraction: float
    ) -> RowCache:
        """Filter and project the rows, without caching them again on the executors."""
        input_spec, repack = projection
        row_count = self.get_batches(roles_only=True).sum(lambda rows: int(predicate(rows).sum()))
        checks.check_row_count(row_count)
        layout, fixed_width = input_spec.layout, len(input_spec.roles) + 2
        width_ratio = (layout.width + fixed_width) / (self.input_spec.layout.width + fixed_width)
        size_ratio = width_ratio * row_count / self.row_count
        stored_bytes = round(size_ratio * self.stored_bytes)

        def load_batches() -> CachedBatches:
            batches = self._executor_batches.select_fraction(table_fraction)
            return batches.filter_rows(predicate, repack, layout)

        if (rows := self.driver_rows) is None:
            rows = _collect_if_small(
                self.context, load_batches().row_batches, input_spec, stored_bytes
            )
        else:
            rows = repack(record_batches.filter_rows(rows, predicate(rows))[0])
        return replace(
            self,
            input_spec=input_spec,
            row_count=row_count,
            nbytes=round(size_ratio * self.nbytes),
            stored_bytes=stored_bytes,
            statistics=None,
            driver_rows=rows,
            load_executor_batches=load_batches,
            table_fraction=table_fraction,
        )


def _collect_if_small(
    context: FitContext,
    batches: PartitionedCollection[pa.RecordBatch],
    input_spec: InputSpec,
    nbytes: int,
) -> pa.RecordBatch | None:
    """Return the rows sorted by key, or None if they must stay on the executors."""
    is_small = nbytes <= context.max_driver_bytes or isinstance(batches, DriverCollection)
    return _collect_sorted_rows(batches, input_spec, nbytes) if is_small else None


def _collect_roles(
    context: FitContext, pass_output: PartitionedCollection[Any], layout: Layout, row_count: int
) -> CachedBatches:
    """Move the keys and roles to the driver if they fit, so a pass over them runs no job."""
    batches = CachedBatches.from_collection(pass_output)
    if 8 * row_count * len(layout.role_columns) > context.max_driver_bytes:
        return batches
    role_rows = record_batches.concatenate_batches(
        [rows for _, rows in batches.role_batches.collect()]
    )
    return replace(batches, role_batches=_to_driver_collection(context, role_rows))


def _rebuild_cache(
    pass_output: PartitionedCollection[Any],
    layout: Layout,
    row_count: int,
    has_duplicates: bool,
    needs_repartition: bool,
) -> PartitionedCollection[Any]:
    """Replace `pass_output` by a cache with duplicate indices, or a partition for each core."""
    assert isinstance(pass_output, ExecutorCollection)
    if has_duplicates:
        batches = duplicates.add_duplicate_index(pass_output, row_count)
    else:
        batches = pass_output.select([ROWS_KEY])
    if needs_repartition:
        batches = batches.repartition(pass_output.core_count)
    new_output = batches.transform(
        lambda pairs: ingestion.iterate_cache_entries((batch for _, batch in pairs), layout)
    ).cache()
    new_output.select([COUNTS_KEY]).collect()  # It returns nothing, but fills the cache.
    pass_output.release()
    return new_output


def _to_driver_collection(
    context: FitContext, rows: pa.RecordBatch
) -> PartitionedCollection[pa.RecordBatch]:
    batches = (rows.slice(start, _BATCH_SIZE) for start in range(0, rows.num_rows, _BATCH_SIZE))
    return DriverCollection.from_values(batches, context.driver_thread_count)


def _collect_sorted_rows(
    batches: PartitionedCollection[pa.RecordBatch], input_spec: InputSpec, nbytes: float
) -> pa.RecordBatch:
    """Collect all rows, sorted by key."""
    if input_spec.has_non_role_passthrough:
        aliases = input_spec.passthrough_aliases
        batches = batches.map(lambda rows: record_batches.drop_columns(rows, aliases))
    # Spark holds a task's result in the heap several times over, so none may be large.
    if (task_count := round(nbytes / _TASK_RESULT_BYTES)) > _MAX_DIRECT_RESULT_COUNT:
        batches = batches.repartition(task_count)
    return record_batches.sort_by_key([rows for _, rows in batches.collect()])


def _check_schema_validation(context: FitContext, fields: list[StructField]) -> None:
    """Raise if Spark's validation would reject a Vector in `fields`: from Arrow it is a struct."""
    has_vector = any(field.dataType == VectorUDT() for field in fields)
    if has_vector and is_enabled(read_setting(context.spark, _VALIDATE_SCHEMA_KEY)):
        raise ValueError(
            f"{_VALIDATE_SCHEMA_KEY} is true, so Spark rejects the Vectors that this fit passes "
            "from Python to MLlib. Set it to false, or list only scalar columns in inputCols."
        )

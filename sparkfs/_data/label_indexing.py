"""Replaces the label of a cached table by class indices, without rereading the input."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import Column
from pyspark.sql import functions as F

from sparkfs._data import record_batches
from sparkfs._data.input_spec import InputSpec
from sparkfs._data.packing import encode_levels
from sparkfs._data.schema import alias_columns_for_sql, build_class_metadata
from sparkfs._data.statistics import ColumnRange, Levels, TableStatistics, ValueCounts
from sparkfs._data.table import Table


def build_class_index(label: Column, classes: list[Any]) -> Column:
    """Return the index of `label` in `classes` as a double, or null if it is not among them."""
    cases = (F.when(label == value, float(index)) for index, value in enumerate(classes))
    return F.coalesce(*cases, F.lit(None).cast("double"))


def index_label(table: Table, classes: list[Any]) -> Table:
    """Replace each label, also where it is passed through, by its index in `classes`."""
    input_spec, row_counts = table.input_spec, table.label.value_counts or Counter()
    levels = Levels(classes, np.array([row_counts[value] for value in classes]))
    pairs = zip(input_spec.passthrough_aliases, input_spec.passthrough_columns, strict=True)
    label_name = input_spec.roles["label"].lower()
    aliases = ["label", *(alias for alias, name in pairs if name.lower() == label_name)]

    def index_rows(rows: pa.RecordBatch) -> pa.RecordBatch:
        indices = pa.array(encode_levels(rows["label"], levels))
        names = (name for name in aliases if name in rows.schema.names)
        return record_batches.set_columns(rows, dict.fromkeys(names, indices))

    # Only the schemas of the two frames are read. MLlib takes the class count from the metadata.
    metadata = build_class_metadata(len(classes))
    packed_frame = table.row_cache.packed_frame.withColumns(dict.fromkeys(aliases, F.lit(0.0)))
    for alias in aliases:
        packed_frame = packed_frame.withMetadata(alias, metadata)
    input_spec = _replace_label_field(input_spec, metadata)
    statistics = _replace_label_statistics(table.statistics, levels)
    indexed_table = replace(table, input_spec=input_spec, _statistics=statistics)
    row_cache = table.row_cache.map_rows(index_rows)
    indexed_table.row_cache = replace(row_cache, input_spec=input_spec, packed_frame=packed_frame)
    return indexed_table


def _replace_label_field(input_spec: InputSpec, metadata: dict[str, Any]) -> InputSpec:
    frame, column_sqls = alias_columns_for_sql(input_spec.dataset)
    columns = list(map(F.expr, column_sqls))
    label_index = input_spec.schema.get_index(input_spec.roles["label"], "labelCol")
    columns[label_index] = F.lit(0.0).alias("label", metadata=metadata)
    return replace(input_spec, dataset=frame.select(*columns).toDF(*input_spec.dataset.columns))


def _replace_label_statistics(statistics: TableStatistics, levels: Levels) -> TableStatistics:
    indices = np.arange(len(levels), dtype=float)
    label_range = ColumnRange.from_matrix(indices[:, None])
    label_range = replace(label_range, value_count=np.array([statistics.row_count]))
    row_counts = Counter(dict(zip(indices.tolist(), levels.row_counts.tolist(), strict=True)))
    return replace(
        statistics,
        role_ranges=statistics.role_ranges | {"label": label_range},
        value_counts=statistics.value_counts | {"label": ValueCounts(row_counts)},
    )

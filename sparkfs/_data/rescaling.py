"""Rescales the rare columns that a double cannot represent accurately, for every selector.

Those are longs and decimals that vary only in digits that a double drops, and values whose products
overflow or underflow. Only the table statistics reveal them, so the fit restarts on rescaled data.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from pyspark.ml.functions import array_to_vector, vector_to_array
from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql.types import DecimalType, LongType, StructField

from sparkfs._core.arrays import Bools, Floats
from sparkfs._data.input_spec import InputSpec, Rescaling
from sparkfs._data.schema import alias_columns_for_sql, get_column_kind
from sparkfs._data.statistics import TableStatistics

_MAX_EXACT_INTEGER = 2.0**53
_MAX_MAGNITUDE_RATIO = 1e5
_MAX_EXPONENT = 1000  # 2 to this power, and its inverse, are still normal doubles.

_MAX_SAFE_MAGNITUDE = 1e60
"""A weight times two such values, summed over any number of rows, is still far from overflow."""


class RescalingRequest(Exception):
    """Control flow, not an error: `run_on_table` catches it and restarts the fit."""

    def __init__(self, lossy_columns: list[str], factors: dict[str, Floats]) -> None:
        """`lossy_columns` lose digits as doubles. `factors` has a factor per slot, by column."""
        super().__init__()
        self.lossy_columns, self.factors_by_column = lossy_columns, factors

    def rescale_input(self, spec: InputSpec) -> InputSpec:
        """Apply `factors`, and subtract each lossy column's minimum, which runs a Spark job."""
        frame, column_sqls = alias_columns_for_sql(spec.dataset)
        names = (*self.lossy_columns, *self.factors_by_column)
        indices = {name: spec.schema.get_index(name, "") for name in names}
        columns, rescalings = [F.expr(expression) for expression in column_sqls], {}
        for name, factors in self.factors_by_column.items():
            index = indices[name]
            columns[index] = _scale_column(columns[index], spec.get_field(name), factors)
            rescalings[name] = Rescaling(0.0, factors)
        if self.lossy_columns:
            minimums = frame.select(
                *(F.min(column_sqls[indices[name]]) for name in self.lossy_columns)
            ).collect()[0]
            for name, offset in zip(self.lossy_columns, minimums, strict=True):
                columns[indices[name]] -= F.lit(offset)
                rescalings[name] = Rescaling(offset, np.ones(1))
        dataset = frame.select(*columns).toDF(*spec.dataset.columns)
        return replace(spec, dataset=dataset, column_rescalings=rescalings)


def check_scales(statistics: TableStatistics, spec: InputSpec) -> None:
    all_ranges = (statistics.slot_ranges, *statistics.role_ranges.values())
    has_infinity = any(ranges.has_infinity.any() for ranges in all_ranges)
    if spec.column_rescalings or has_infinity:  # `check_statistics` raises on infinity.
        return
    lossy_columns, factors = [], {}
    for name, low, high in _iterate_extreme_ranges(statistics, spec):
        magnitude = _compute_magnitude(low, high)
        if (is_extreme := _is_extreme(magnitude)).any():
            # Multiplying by a power of two is exact.
            powers = np.ldexp(1.0, np.clip(-np.frexp(magnitude)[1], -_MAX_EXPONENT, _MAX_EXPONENT))
            factors[name] = np.where(is_extreme, powers, 1.0)
        elif name in spec.schema and _is_lossy(spec.get_field(name), low, high):  # Else a slot.
            lossy_columns.append(name)
    weight_columns = {name for role, name in spec.roles.items() if role.endswith("weight")}
    if (lossy_columns := sorted(set(lossy_columns) - weight_columns)) or factors:
        raise RescalingRequest(lossy_columns, factors)


def _iterate_extreme_ranges(
    statistics: TableStatistics, spec: InputSpec
) -> Iterator[tuple[str, Floats, Floats]]:
    """Yield the name and the bounds per slot of each numeric column that may need rescaling."""
    low, high = statistics.slot_ranges.low, statistics.slot_ranges.high
    offsets = spec.layout.slot_offsets
    needs_check = _is_narrow(low, high) | _is_extreme(_compute_magnitude(low, high))
    for i in np.flatnonzero(np.logical_or.reduceat(needs_check, offsets[:-1])).tolist():
        if not spec.columns[i].is_categorical:
            slot_slice = slice(offsets[i], offsets[i + 1])
            yield spec.columns[i].name, low[slot_slice], high[slot_slice]
    for role, ranges in statistics.role_ranges.items():
        name = spec.roles[role]
        if role != "label" or get_column_kind(spec.get_field(name)) == "number":
            yield name, ranges.low, ranges.high


def _compute_magnitude(low: Floats, high: Floats) -> Floats:
    return np.maximum(np.abs(low), np.abs(high))


def _is_extreme(magnitude: Floats) -> Bools:
    return (magnitude > _MAX_SAFE_MAGNITUDE) | (
        (magnitude > 0) & (magnitude < 1 / _MAX_SAFE_MAGNITUDE)
    )


def _is_narrow(low: Floats, high: Floats) -> Bools:
    """Return whether a range is small relative to its magnitude. Halving avoids overflow."""
    return _compute_magnitude(low, high) / _MAX_MAGNITUDE_RATIO > high / 2 - low / 2


def _is_lossy(column: StructField, low: Floats, high: Floats) -> bool:
    data_type, magnitude = column.dataType, _compute_magnitude(low, high)[0]
    if not isinstance(data_type, LongType | DecimalType):
        return False
    scale = data_type.scale if isinstance(data_type, DecimalType) else 0
    is_rounded = magnitude * 10.0**scale >= _MAX_EXACT_INTEGER or (scale > 0 and low[0] < high[0])
    return is_rounded and _is_narrow(low, high)[0]


def _scale_column(column: Column, field: StructField, factors: Floats) -> Column:
    if get_column_kind(field) != "vector":
        return column * float(factors[0])
    products = F.zip_with(vector_to_array(column), F.lit(factors.tolist()), lambda x, y: x * y)
    return F.when(column.isNotNull(), array_to_vector(products))

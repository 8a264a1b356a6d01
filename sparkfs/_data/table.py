"""The input of a fit: passes over batches of arrays, and statistics of the rows.

Every property is computed lazily, and has the same value on the driver and on executors.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfs._core.arrays import Bools, Floats, Keys, hash_keys
from sparkfs._core.collection import Pairs, PartitionedCollection
from sparkfs._data import checks, ingestion
from sparkfs._data.batch import Batch
from sparkfs._data.duplicate_model import DuplicateModel
from sparkfs._data.input_spec import InputSpec
from sparkfs._data.label_info import LabelInfo
from sparkfs._data.packing import Layout, compute_slot_offsets, count_values
from sparkfs._data.rescaling import RescalingRequest, check_scales
from sparkfs._data.row_cache import RowCache
from sparkfs._data.statistics import (
    MAX_LEVELS,
    Levels,
    TableStatistics,
    reindex_slots,
)
from sparkfs._log import warn
from sparkfs._spark.context import FitContext

_SAMPLE_BYTES = 32 << 20
_SAMPLE_SIZE_RANGE = (2048, 100_000)
_STATISTICS_KEY = -1  # The key of TableStatistics among the states of a pass.

type RowPredicate = Callable[[Batch], Bools]


@dataclass
class Table:
    """The rows of `input_spec`, read once and cached in the resources of `context`.

    A pass (`aggregate`, `batches`) reads each `Batch` of shape (rows, slots). `seed` determines the
    row keys, and so every sample and fold, independently of partitioning.
    """

    context: FitContext
    input_spec: InputSpec
    seed: int = 0
    is_single_pass: bool = False
    """Whether the caller needs only one `aggregate`, so that nothing has to be cached."""

    has_numeric_string_check: bool = True
    """Whether `levels` rejects numeric strings. If not, the fit checks its selected features."""

    _statistics: TableStatistics | None = None

    @property
    def layout(self) -> Layout:
        return self.input_spec.layout

    @cached_property
    def row_cache(self) -> RowCache:
        return RowCache.from_input(self.context, self.input_spec, self.seed)

    def select_subset(
        self, candidate_indices: Sequence[int] | None = None, fraction: float = 1.0
    ) -> Table:
        """Return a table of `candidate_indices` (ascending) and about `fraction` of the rows.

        It shares this table's statistics, levels and duplicates, so its codes and folds match.
        """
        offsets = compute_slot_offsets(self.input_spec.candidates)
        all_indices = range(len(self.input_spec.candidates))
        slot_indices = [
            slot_index
            for i in candidate_indices or all_indices
            for slot_index in range(offsets[i], offsets[i + 1])
        ]
        statistics = self.statistics.select_slots(slot_indices)
        row_cache = self.row_cache.select_subset(candidate_indices, fraction)
        table = Table(self.context, row_cache.input_spec, self.seed, _statistics=statistics)
        table.row_cache = row_cache
        table.duplicate_model = self.duplicate_model
        table.levels = reindex_slots(self.levels, slot_indices)
        return table

    def filter_rows(self, predicate: RowPredicate, context: FitContext) -> Table:
        """Return the rows whose keys and roles satisfy `predicate`, without rereading the input.

        `predicate` must be equal for duplicates. Unlike `select_subset`, the result has its own
        statistics and levels. `context` owns any cache that it creates.
        """
        layout, levels = self.layout.drop_candidates(), self.levels
        table = Table(
            context,
            self.input_spec,
            self.seed,
            has_numeric_string_check=self.has_numeric_string_check,
        )
        table.row_cache = self.row_cache.filter_rows(
            lambda rows: predicate(layout.unpack_rows(rows, levels))
        )
        table.duplicate_model = self.duplicate_model
        if self.duplicate_model is not None and layout.has_string_label:
            # A string label's codes are ordered by class size, which filtering may change.
            old_codes = [*map(levels["label"].get_code, table.levels["label"].values)]
            table.duplicate_model = self.duplicate_model.remap_classes(old_codes)
        return table

    def split_vectors(self) -> Table:
        """Return a table in which each slot of a Vector in ``inputCols`` is a candidate.

        It reads this table's cache, and has its own statistics, which count nominal slots' levels.
        """
        self.is_single_pass = False
        _ = self.statistics  # Validates the values, and may request a rescaling of whole Vectors.
        row_cache = self.row_cache.split_vectors()
        table = replace(self, input_spec=row_cache.input_spec, _statistics=None)
        table.row_cache, table.duplicate_model = row_cache, self.duplicate_model
        return table

    @property
    def row_count(self) -> int:
        return self.row_cache.row_count

    @property
    def statistics(self) -> TableStatistics:
        """The validated statistics. They cost a pass, unless an earlier pass computed them."""
        statistics = self._get_cached_statistics()
        return statistics or self._aggregate_with_statistics(lambda batch: (), 0, lambda x: x)[0]

    @property
    def label(self) -> LabelInfo:
        """The column with the role "label". Its type is inferred as for ``labelType="auto"``."""
        statistics = self.statistics
        column = self.input_spec.get_field(self.input_spec.roles["label"])
        counts = statistics.value_counts["label"].row_counts
        max_value = statistics.role_ranges["label"].high[0]
        return LabelInfo(column, counts, statistics.row_count, max_value)

    @property
    def batches(self) -> PartitionedCollection[Batch]:
        return self.encode_batches(self.levels)

    def encode_batches(self, levels: Mapping[int | str, Levels]) -> PartitionedCollection[Batch]:
        """Return batches with the slots in `levels` encoded as categories, even numeric ones."""
        layout = replace(self.layout, categorical_slots=[k for k in levels if isinstance(k, int)])
        return self._packed_chunks.map(lambda rows: layout.unpack_rows(rows, levels))

    @property
    def role_batches(self) -> PartitionedCollection[Batch]:
        """Batches with keys and roles but no values, for an inexpensive pass."""
        layout, levels = self.layout.drop_candidates(), self.levels
        batches = self.row_cache.get_batches(roles_only=True)
        return batches.map(lambda rows: layout.unpack_rows(rows, levels))

    def aggregate(
        self,
        compute_states: Callable[[Batch], Pairs[Any]],
        nbytes: int = 0,
        finalize: Callable[[Any], Any] = lambda state: state,
        numbers_only: bool = False,
    ) -> dict[int, Any]:
        """Run `PartitionedCollection.aggregate` on the batches, and compute missing `statistics`.

        `compute_states` must use non-negative keys, and may receive data that validation then
        rejects. Encoding categories needs the statistics first, which costs a pass, unless
        `numbers_only`.
        """
        if self._get_cached_statistics() or (not numbers_only and self.levels):
            return self.batches.aggregate(compute_states, nbytes, finalize)
        return self._aggregate_with_statistics(compute_states, nbytes, finalize)[1]

    @cached_property
    def sample(self) -> Batch:
        """A random sample, independent of partitioning. For a small table it has all rows."""
        return self.layout.unpack_rows(self.sampled_rows, self.levels)

    @cached_property
    def duplicate_model(self) -> DuplicateModel | None:
        """The model of which rows duplicate one observation, or None if none do."""
        if not self.row_cache.has_duplicates:
            return None
        return DuplicateModel.from_sample(self.sample, self.row_count)

    def create_unit_key_function(self) -> Callable[[Batch], Keys]:
        """Return a function that gives one key to a group, or else to the duplicates of a row."""
        if "group" in self.input_spec.roles:
            return lambda batch: batch.roles["group"]
        model = self.duplicate_model
        return model.compute_observation_keys if model else lambda batch: batch.keys

    @cached_property
    def levels(self) -> dict[int | str, Levels]:
        """The levels of each categorical slot, and under ``"label"`` those of a string label."""
        keys: list[int | str] = [
            *self.layout.categorical_slots,
            *(["label"] * self.layout.has_string_label),
        ]
        return {key: self._compute_levels(key) for key in keys}

    def order_levels_by_occurrence(self, slot_index: int, min_rows: int) -> Levels:
        """Return the levels of `slot_index`: first those with at least `min_rows`, in sample order.

        That order favors frequent levels, and is independent of the level names.
        """
        levels, sample_counts = self.levels[slot_index], self.count_sampled_values(slot_index)
        row_counts = dict(zip(levels.values, levels.row_counts.tolist(), strict=True))
        if not levels.is_complete:
            scale = self.row_count / self.sampled_rows.num_rows
            row_counts = {
                value: round(count * scale) for value, count in sample_counts.items() if count > 1
            }
        ordered_values = dict.fromkeys(
            [*(v for v in sample_counts if v in row_counts), *row_counts]
        )
        values = sorted(ordered_values, key=lambda value: row_counts[value] < min_rows)[:MAX_LEVELS]
        return Levels(values, np.array([row_counts[value] for value in values]), levels.is_complete)

    @cached_property
    def column_samples(self) -> list[Floats]:
        """For each slot, a sorted random sample of its non-missing values.

        A column that is mostly missing leaves few values in a sample of rows, so a further pass
        samples those columns, each at its own rate.
        """
        columns = [np.sort(x[~np.isnan(x)]) for x in map(np.copy, self.sample.values.T)]
        sample_size = _SAMPLE_SIZE_RANGE[0]
        sparse_indices = [index for index, x in enumerate(columns) if len(x) < sample_size // 2]
        if sparse_indices and len(self.sample) < self.row_count:
            value_counts = self.statistics.slot_ranges.value_count[sparse_indices]
            fractions = sample_size / np.maximum(value_counts, 1)

            def sample_values(batch: Batch) -> Pairs[list[float]]:
                uniforms = hash_keys(batch.keys, 0) / 2.0**64
                for index, fraction in zip(sparse_indices, fractions, strict=True):
                    x = batch.values[uniforms < fraction, index]
                    yield index, x[~np.isnan(x)].tolist()

            for index, values in self.batches.aggregate(sample_values).items():
                columns[index] = np.sort(values)
        return columns

    @cached_property
    def packed_rows(self) -> PartitionedCollection[pa.RecordBatch]:
        """The rows for a pass that unpacks them itself. It may call `set_statistics`."""
        if not self.is_single_pass:
            return self.row_cache.get_batches()
        packed_frame = ingestion.prepare_input(self.context, self.input_spec, seed=None)
        return ingestion.read_input(self.context, self.input_spec, packed_frame)

    def set_statistics(self, statistics: TableStatistics | None, rescale: bool = True) -> None:
        """Validate and store the `statistics` that a pass computed. None means no rows."""
        checks.check_row_count(0 if statistics is None else statistics.row_count)
        assert statistics is not None
        if rescale:
            check_scales(statistics, self.input_spec)
        checks.check_statistics(statistics, self.input_spec)
        self._statistics = statistics

    def _get_cached_statistics(self) -> TableStatistics | None:
        needs_cache = self._statistics is None and not self.is_single_pass
        if needs_cache and self.row_cache.statistics is not None:
            self.set_statistics(self.row_cache.statistics)
        return self._statistics

    @property
    def _packed_chunks(self) -> PartitionedCollection[pa.RecordBatch]:
        split_rows = self.layout.split_rows
        return self.packed_rows.flat_map(lambda key, rows: ((key, c) for c in split_rows(rows)))

    def _aggregate_with_statistics(
        self,
        compute_states: Callable[[Batch], Pairs[Any]],
        nbytes: int,
        finalize: Callable[[Any], Any],
    ) -> tuple[TableStatistics, dict[int, Any]]:
        layout = self.layout

        def compute_all_states(rows: pa.RecordBatch) -> Pairs[Any]:
            batch = layout.unpack_rows(rows, {})
            yield _STATISTICS_KEY, layout.compute_statistics(rows, batch)
            yield from compute_states(batch)

        def finalize_state(state: Any) -> Any:
            return state if isinstance(state, TableStatistics) else finalize(state)

        states = self._packed_chunks.aggregate(
            compute_all_states, nbytes + layout.statistics_bytes, finalize_state
        )
        self.set_statistics(statistics := states.pop(_STATISTICS_KEY, None))
        return statistics, states

    @cached_property
    def sampled_rows(self) -> pa.RecordBatch:
        """The packed rows of `sample`."""
        sample_size = np.clip(
            _SAMPLE_BYTES * self.row_count / self.row_cache.nbytes, *_SAMPLE_SIZE_RANGE
        )
        return self.row_cache.sample_rows(sample_size / self.row_count)

    def _compute_levels(self, key: int | str) -> Levels:
        if isinstance(key, int) and self.has_numeric_string_check:
            self.check_not_numeric(key)
        if (counts := self._get_exact_counts(key)) is not None:
            return Levels.from_counts(counts)
        sample_counts = self.count_sampled_values(key)
        repeated_counts = Counter({v: count for v, count in sample_counts.items() if count > 1})
        scale = self.row_count / self.sampled_rows.num_rows
        return Levels.from_counts(repeated_counts, scale, is_complete=False)

    def _get_exact_counts(self, key: int | str) -> Counter[Any] | None:
        """Return None above `MAX_LEVELS` values, or if `set_statistics` received no counts."""
        value_counts = self.statistics.value_counts
        return value_counts[key].row_counts if key in value_counts else None

    def check_not_numeric(self, slot_index: int) -> None:
        if numeric_strings := self.find_numeric_strings(slot_index):
            if not numeric_strings.is_code:
                raise ValueError(numeric_strings.message)
            warn(numeric_strings.message)

    def find_numeric_strings(self, slot_index: int) -> checks.NumericStrings | None:
        if not self.input_spec.is_undeclared_string(slot_index):
            return None
        counts = self._get_exact_counts(slot_index)
        counts = self.count_sampled_values(slot_index) if counts is None else counts
        return checks.find_numeric_strings(self.input_spec.slot_names[slot_index], counts)

    def count_sampled_values(self, key: int | str, row_count: int | None = None) -> Counter[Any]:
        """Count the values of a categorical slot in the sample, or in `row_count` of its rows."""
        return count_values(self._sampled_categories[key][:row_count]) or Counter()

    @cached_property
    def _sampled_categories(self) -> dict[int | str, pa.Array]:
        """The categorical columns of the sample, shuffled so that duplicates are not adjacent."""
        batch = self.layout.unpack_rows(self.sampled_rows, {})
        columns = self.layout.extract_categories(self.sampled_rows, batch.values)
        order = batch.keys.argsort()
        return {key: column.take(order) for key, column in columns.items()}


def run_on_table[T](
    context: FitContext, input_spec: InputSpec, function: Callable[[Table], T]
) -> T:
    """Call `function` on a Table, and again on rescaled input if it has extreme values."""
    try:
        return function(Table(context, input_spec))
    except RescalingRequest as rescale_request:
        return function(Table(context, rescale_request.rescale_input(input_spec)))

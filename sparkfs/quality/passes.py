"""The data passes of a QualityFilter: the sketch, the exact counts and the histograms.

Packed rows are read as `SparseColumns`. A sparse Vector stays sparse, and a string is hashed.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sparkfs._core.arrays import Bools, Floats, Ints
from sparkfs._core.collection import Pairs, PartitionedCollection
from sparkfs._data.batch import Batch
from sparkfs._data.packing import Layout, extract_nonzero_entries
from sparkfs._data.record_batches import coalesce_rows, unpack_strings
from sparkfs._data.statistics import Levels, TableStatistics
from sparkfs._data.table import Table
from sparkfs._log import warn
from sparkfs._validation.folds import Folds
from sparkfs.quality.bin_table import summarize_label_bins
from sparkfs.quality.binning import HistogramBins, HistogramBuilder, Histograms, merge_small_periods
from sparkfs.quality.columns import SparseColumns, add_fields
from sparkfs.quality.divergence import OBSERVATIONS_PER_BIN
from sparkfs.quality.profile import ColumnProfile, compute_exact_counts
from sparkfs.quality.quantiles import QuantileSketch
from sparkfs.quality.reference import ReferenceBins, WeightSums
from sparkfs.quality.sentinels import Extremes, find_sentinels
from sparkfs.quality.sketch import Sketch, compute_capacity, estimate_sketch_bytes, hash_strings


@dataclass(frozen=True)
class ColumnReader:
    """Reads packed rows. A Vector stays sparse if it is the only column."""

    layout: Layout
    label_levels: Mapping[int | str, Levels]

    @staticmethod
    def from_layout(layout: Layout, label_counts: Counter[Any] | None = None) -> ColumnReader:
        """Encode a string label by ``label_counts``, and read a Vector's slots as numeric."""
        layout = replace(layout, categorical_slots=()) if layout.vector_indices else layout
        if not label_counts:
            return ColumnReader(layout, {})
        return ColumnReader(layout, {"label": Levels.from_counts(label_counts)})

    def read_columns(self, rows: pa.RecordBatch) -> SparseColumns:
        if self._is_sparse(rows):
            return self._read_sparse(rows)
        return self._read_dense(rows, self.layout.unpack_rows(rows, self.label_levels))

    def read_chunks(self, rows: pa.RecordBatch) -> Iterable[SparseColumns]:
        """Read ``rows`` in chunks that are small even if a sparse Vector must be densified."""
        chunks = [rows] if self._is_sparse(rows) else self.layout.split_rows(rows)
        return map(self.read_columns, chunks)

    def read_with_statistics(self, rows: pa.RecordBatch) -> tuple[SparseColumns, TableStatistics]:
        if not self._is_sparse(rows):
            batch = self.layout.unpack_rows(rows, self.label_levels)
            return self._read_dense(rows, batch), self.layout.compute_statistics(rows, batch)
        columns, role_layout = self._read_sparse(rows), self.layout.drop_candidates()
        statistics = role_layout.compute_statistics(rows, role_layout.unpack_rows(rows, {}))
        return columns, replace(statistics, slot_ranges=columns.compute_ranges())

    def _is_sparse(self, rows: pa.RecordBatch) -> bool:
        if not self.layout.vector_indices or len(self.layout.columns) > 1:
            return False
        stored_count = len(rows["vector0"].flatten()[-1].flatten())
        return stored_count < rows.num_rows * self.layout.width

    def _read_dense(self, rows: pa.RecordBatch, batch: Batch) -> SparseColumns:
        columns = SparseColumns.from_dense(batch.values, batch.roles)
        if self.layout.string_indices:
            matrix = columns.entries.values.reshape(columns.width, -1)
            indices, strings = unpack_strings(rows)
            hashes = np.append(_hash_array(strings), 0.0)  # The last entry is for null.
            matrix[self.layout.slot_offsets[self.layout.string_indices]] += hashes[indices.T]
        return columns

    def _read_sparse(self, rows: pa.RecordBatch) -> SparseColumns:
        vectors = rows["vector0"]
        role_batch = self.layout.drop_candidates().unpack_rows(rows, self.label_levels)
        entries = extract_nonzero_entries(vectors, self.layout.columns[0])
        is_null = vectors.is_null().to_numpy(zero_copy_only=False)
        return SparseColumns.from_entries(*entries, self.layout.width, is_null, role_batch.roles)


def _hash_array(strings: pa.Array) -> Floats:
    strings = strings.cast(pa.large_binary())
    _, offsets, data = strings.buffers()
    indptr = np.frombuffer(offsets, np.int64)[strings.offset : strings.offset + len(strings) + 1]
    return hash_strings(indptr.copy(), np.frombuffer(data or b"", np.uint8).copy())


PERIOD_COUNT = 5
_STATISTICS_KEY, _SUMMARY_KEY = 0, 1
_MAX_SORTED_ROWS = 35_000
"""Estimates a decile to within 0.3% of the rows. Sorting 100,000 rows took 20% of the fit time."""

_MAX_EXPANDED_TIMES = 1 << 20

type Grouping = Callable[[SparseColumns], Ints]


@dataclass(frozen=True)
class _ValueSummary:
    sketch: Sketch
    extremes: Extremes
    quantiles: QuantileSketch
    weight_sums: WeightSums

    def __add__(self, other: _ValueSummary) -> _ValueSummary:
        return add_fields(self, other)


class TableProfile(NamedTuple):
    columns: ColumnProfile
    sentinels: Floats
    """Each slot's likely sentinel, or NaN."""

    bins: ReferenceBins
    """Of all slots. `select_bins` completes them."""


def compute_profile(table: Table) -> TableProfile:
    """Sketch every column and set the table's `TableStatistics`, in one pass."""
    reader, width = ColumnReader.from_layout(table.layout), table.layout.width
    table.context.progress.report_status(f"counting the values of {width:,} columns")
    rescaling = table.input_spec.slot_rescaling
    factors = rescaling.factor if table.input_spec.column_rescalings else 1.0
    is_numeric = ~np.isin(np.arange(width), table.layout.categorical_slots)

    def compute_states(pairs: Pairs[pa.RecordBatch]) -> Pairs[Any]:
        sketch, statistics = Sketch.create_empty(width, compute_capacity(width)), None
        extremes, weight_sums = Extremes.create_empty(width), WeightSums()
        quantiles = QuantileSketch.create_empty(is_numeric)
        # add_rows copies the sketch, so the record batches are coalesced first.
        for record_batch in coalesce_rows(batch for _, batch in pairs):
            columns, batch_statistics = reader.read_with_statistics(record_batch)
            sketch, quantiles = sketch.add_rows(columns), quantiles.add_rows(columns)
            weight_sums += WeightSums.from_weights(columns.weights)
            extremes += Extremes.from_columns(columns)
            statistics = batch_statistics if statistics is None else statistics + batch_statistics
        if statistics is None:
            return []
        summary = _ValueSummary(sketch, extremes, quantiles, weight_sums)
        return [(_STATISTICS_KEY, statistics), (_SUMMARY_KEY, summary)]

    def finalize_state(state: Any) -> Any:
        if not isinstance(state, _ValueSummary):
            return state
        sentinels = find_sentinels(state.sketch, state.extremes, factors)
        bins = ReferenceBins.from_sketches(state.sketch, state.quantiles, state.weight_sums)
        return ColumnProfile.from_sketch(state.sketch), sentinels, bins

    states = table.packed_rows.transform(compute_states)
    results = states.merge(estimate_sketch_bytes(width), finalize_state)
    # The sketch accepts any scale, but a long may have lost precision in the cast to double.
    table.set_statistics(results.get(_STATISTICS_KEY), rescale=not table.layout.vector_indices)
    profile, sentinel_by_slot, bins = results[_SUMMARY_KEY]
    sentinels = np.full(width, np.nan)
    sentinels[list(sentinel_by_slot)] = list(sentinel_by_slot.values())
    sentinels[list(table.layout.categorical_slots)] = np.nan
    ranges = table.statistics.slot_ranges
    bins = bins.set_ranges(ranges.low, ranges.high, rescaling.factor)
    return TableProfile(profile, sentinels + rescaling.offset, bins)


def select_bins(table: Table, bins: ReferenceBins, slot_mask: Bools) -> ReferenceBins:
    """Return the ``bins`` of ``slot_mask``, with the frequent levels that the sketch omitted."""
    bins = bins.select_slots(slot_mask)
    if not bins.sketch_levels.any():
        return bins
    sample = ColumnReader.from_layout(table.layout).read_columns(table.sampled_rows)
    return bins.add_frequent_levels(sample, np.flatnonzero(slot_mask))


def recount_slots(table: Table, profile: ColumnProfile, slots: list[int]) -> None:
    """Replace the estimates of ``slots`` by exact counts. An uncached table rereads only those."""
    if not slots:
        return
    table.context.progress.report_status(f"computing exact counts of {len(slots):,} columns")
    indices = slots
    if table.is_single_pass and not table.layout.vector_indices:
        columns = [table.input_spec.columns[slot] for slot in slots]
        input_spec = replace(table.input_spec, columns=columns, candidates=columns)
        table = Table(table.context, input_spec, is_single_pass=True)
        indices = list(range(len(slots)))
    batches = _read_columns(table, ColumnReader.from_layout(table.layout))
    exact_counts = compute_exact_counts(batches, indices, profile.row_count)
    for slot, index in zip(slots, indices, strict=True):
        profile.set_exact_counts(slot, exact_counts[index])


def compare_groups(
    table: Table, is_categorical: Bools, has_binary_label: bool
) -> tuple[dict[str, Floats], dict[str, Any]]:
    """Compute ``psi`` over the periods and ``informationValue`` over the classes, in one pass.

    With ``has_binary_label``, also return what the Model saves for ``getBins``.
    """
    label_counts = table.statistics.value_counts["label"].row_counts if has_binary_label else None
    reader = ColumnReader.from_layout(table.layout, label_counts)
    row_count = table.sampled_rows.num_rows
    indices = np.arange(0, row_count, -(-row_count // _MAX_SORTED_ROWS))
    sample = reader.read_columns(table.sampled_rows.take(indices)).sort_values()
    label = sample.roles["label"] if label_counts else None
    has_frequency_weights = _has_frequency_weights(sample.weights, label)
    specs: dict[str, tuple[HistogramBins, int, Grouping]] = {}
    if "time" in table.input_spec.roles:
        frequencies = sample.weights if has_frequency_weights else np.ones(sample.row_count)
        period_count, get_periods = _split_periods(table, sample, frequencies)
        bins = HistogramBins.from_sample(sample, get_periods(sample) == 0, is_categorical)
        specs["time"] = bins, period_count, get_periods
    if label_counts:
        min_label = 0.0 if table.layout.has_string_label else min(label_counts)
        bins = HistogramBins.from_sample(sample, np.ones(sample.row_count, bool), is_categorical)
        specs["label"] = (
            bins,
            2,
            lambda columns: (columns.roles["label"] != min_label).astype(np.int64),
        )
    table.context.progress.report_status(f"comparing the columns by {' and by '.join(specs)}")
    histograms = _count_bins(_read_columns(table, reader), specs, has_frequency_weights)
    statistics: dict[str, Floats] = {}
    if "time" in specs:
        all_terms = histograms[0].compare_groups(specs["time"][0])
        statistics["psi"] = np.array([terms.divergences for terms in all_terms]).max(axis=0)
    if "label" not in specs:
        return statistics, {}
    bins, histogram = specs["label"][0], histograms[len(specs) - 1]
    (terms,) = histogram.compare_groups(bins)
    weights = [histogram.compute_fractions(bins, i) * histogram.weight_sums[0, i] for i in range(2)]
    rows = summarize_label_bins(bins, np.array(weights), terms)
    rows[["low", "high"]] /= table.input_spec.slot_rescaling.factor[rows["slot"], None]
    levels = []
    if table.layout.string_indices:
        levels = find_level_names(unpack_strings(table.sampled_rows)[1], rows["high"].to_numpy())
    names = None if table.input_spec.is_vector_input else list(table.input_spec.candidate_names)
    state = {"rows": rows, "features": names, "levels": levels}
    return statistics | {"informationValue": terms.divergences}, state


def find_level_names(strings: pa.Array, hashes: Floats) -> list[tuple[float, str]]:
    """Return the hash and the text of each of the binary ``strings`` that is among ``hashes``."""
    all_hashes = _hash_array(strings)
    indices = np.flatnonzero(np.isin(all_hashes, hashes))
    names = (name.decode(errors="replace") for name in strings.take(indices).to_pylist())
    return sorted(set(zip(all_hashes[indices].tolist(), names, strict=True)))


def _has_frequency_weights(weights: Floats, label: Floats | None) -> bool:
    """Return whether ``weights`` are integers, other than class weights (one value per class)."""
    if (weights % 1).any():
        return False
    if label is None or not np.ptp(weights):
        return True
    return any(np.ptp(weights[label == value]) for value in np.unique(label))


def _count_bins(
    batches: PartitionedCollection[SparseColumns],
    specs: Mapping[str, tuple[HistogramBins, int, Grouping]],
    has_frequency_weights: bool,
) -> dict[int, Histograms]:
    def compute_states(pairs: Pairs[SparseColumns]) -> Pairs[Histograms]:
        builders = [
            HistogramBuilder(bins, group_count, has_frequency_weights)
            for bins, group_count, _ in specs.values()
        ]
        for _, columns in pairs:
            for builder, (_, _, get_groups) in zip(builders, specs.values(), strict=True):
                builder.add_rows(columns, get_groups(columns))
        return enumerate(builder.build_histograms() for builder in builders)

    nbytes = sum(8 * n * int(bins.bin_offsets[-1]) for bins, n, _ in specs.values())
    return batches.transform(compute_states).merge(nbytes if has_frequency_weights else 2 * nbytes)


def _read_columns(table: Table, reader: ColumnReader) -> PartitionedCollection[SparseColumns]:
    def read_batches(pairs: Pairs[pa.RecordBatch]) -> Pairs[SparseColumns]:
        return enumerate(map(reader.read_columns, coalesce_rows(batch for _, batch in pairs)))

    return table.packed_rows.transform(read_batches)


def _split_periods(
    table: Table, sample: SparseColumns, frequencies: Floats
) -> tuple[int, Grouping]:
    """Return the count of equal-frequency periods, and a function that assigns rows to them.

    ``frequencies`` has the observations per row of ``sample``. Few or skewed times give fewer
    periods.
    """
    time_column, times = table.input_spec.roles["time"], sample.roles["time"]
    if (period_count := min(len(np.unique(times)), PERIOD_COUNT)) == 1:
        raise ValueError(
            f"timeCol={time_column!r} has one value in all or nearly all rows, so there are no "
            "periods to compare. Use a time column with a higher resolution, or unset timeCol."
        )
    repeat_counts = np.ceil(frequencies * min(_MAX_EXPANDED_TIMES / frequencies.sum(), 1.0)).astype(
        np.int64
    )
    assign_parts = Folds.from_times(period_count - 1, np.repeat(times, repeat_counts)).assign_parts

    def get_part_ids(columns: SparseColumns) -> Ints:
        values = np.empty((columns.row_count, 0))
        return assign_parts(Batch(values, np.empty(0, np.uint64), columns.roles))

    period_ids = merge_small_periods(np.bincount(get_part_ids(sample), frequencies))
    period_sizes = (
        np.bincount(period_ids[get_part_ids(sample)], frequencies) * table.row_count / len(times)
    )
    if (min_size := round(period_sizes.min())) < 2 * OBSERVATIONS_PER_BIN:
        warn(
            f"A period of timeCol={time_column!r} has only {min_size} rows, so sampling error may "
            "inflate a column's PSI. Fit on more rows, or increase maxPsi."
        )
    return len(period_sizes), lambda columns: period_ids[get_part_ids(columns)]

"""Time shadows: copies of a column that are shifted in time, and so keep its autocorrelation.

If a column and the label are both autocorrelated, their spurious association exceeds that of a
shuffled shadow. Such a column must also exceed its time shadows. Other columns are exempt, so a
drifting label does not mask a serially independent signal.

A time shadow is a circular shift of the column, in which random segments are then reversed. That
preserves high and low frequencies, but not the phase of a cycle. A plain shift of a seasonal column
would predict a seasonal label as well as the column does.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
lazy from scipy import fft

from sparkfs._core.arrays import Bools, Floats, Ints, Keys, compute_offsets
from sparkfs._core.jit import kernel
from sparkfs._models.tree.binning import Codes
from sparkfs.boruta import constants
from sparkfs.boruta.grower import draw_integer
from sparkfs.boruta.row_samples import RowSample


@dataclass(frozen=True)
class Timeline:
    """The rows of a `RowSample` in time order, as one series or as one series for each group.

    A *period* is the rows of a series that have the same time. A period is shifted as a unit.
    """

    row_order: Ints
    """The row indices, sorted by series and then by time."""
    period_starts: Ints
    """The index in ``order`` of each period's first row, then the number of rows."""
    series_starts: Ints
    """The index of each series' first period, then the number of periods."""
    inflation: Floats
    """Each column's null variance of correlation with the label, relative to a shuffled column."""
    is_period_aligned: Bools
    """Whether most of each column's variance is between periods, as for a monthly index."""

    @classmethod
    def from_sample(
        cls, row_sample: RowSample, class_count: int, is_grouped: bool = False
    ) -> Timeline:
        """Build the timeline of ``row_sample``. ``class_count`` is 0 for a continuous label."""
        order, period_starts, series_starts = _find_periods(row_sample, is_grouped)
        series_sizes = np.diff(period_starts[series_starts])
        if class_count:
            class_ids = row_sample.label[order] % constants.MAX_CLASS_GROUPS
            labels = [_center_series(class_ids == k, series_sizes) for k in np.unique(class_ids)]
        else:
            labels = _compute_deviations(row_sample.label[order], series_sizes)
        label_spectra, band_sizes = _compute_spectra(labels)

        has_tie = np.ones(len(order), dtype=bool)
        has_tie[period_starts[:-1]] = False
        tie_indices = np.flatnonzero(has_tie)
        inflation = np.zeros(len(row_sample.codes))
        is_period_aligned = np.zeros(len(row_sample.codes), bool)
        for index, codes in enumerate(row_sample.codes):
            deviations = _compute_deviations(codes[order], series_sizes)
            # Bartlett's formula, in the frequency domain. It is 1 if either spectrum is flat.
            products = _compute_spectra(deviations)[0][:, None] * label_spectra / band_sizes
            inflation[index] = products.sum(axis=-1).max() * band_sizes.sum()
            # The mean squared difference of tied rows is twice the variance within periods.
            values = deviations[0]
            differences = values[tie_indices] - values[tie_indices - 1]
            is_period_aligned[index] = np.sum(differences**2) < len(tie_indices) * np.mean(
                values**2
            )
        # Centering removes one degree of freedom from each series.
        inflation *= 1 - len(series_sizes) / len(order)
        return cls(order, period_starts, series_starts, inflation, is_period_aligned)

    def find_inflated_columns(self) -> Ints:
        """Return the indices of the columns that must exceed time shadows."""
        return np.flatnonzero(self.inflation > constants.MIN_INFLATION)

    def shift_columns(self, codes: Codes, source_indices: Ints, rng: Generator) -> Codes:
        """Return time shadows of ``source_indices``, shape (shadows, rows of ``codes``)."""
        shadows = np.empty((len(source_indices), codes.shape[1]), dtype=np.uint8)
        rng_state = rng.integers(2**63, size=1, dtype=np.uint64)
        layout = self.row_order, self.period_starts, self.series_starts
        segment_count = constants.TIME_SEGMENT_COUNT
        for index, shadow in zip(source_indices.tolist(), shadows, strict=True):
            is_aligned = bool(self.is_period_aligned[index])
            _shift_column(codes[index], *layout, is_aligned, segment_count, rng_state, shadow)
        return shadows


@dataclass(frozen=True)
class TimeShadows:
    """The time shadows of one round on one timeline."""

    timeline: Timeline
    source_indices: Ints
    """The column that each shadow copies."""

    @classmethod
    def draw(
        cls, timeline: Timeline, active_indices: Ints, shadow_count: int, rng: Generator
    ) -> TimeShadows:
        """Draw ``shadow_count`` sources among the inflated columns, half from active ones only.

        The other half includes rejected columns, because the shifts of one slowly varying column
        are too correlated to represent the null distribution.
        """
        inflated_indices = timeline.find_inflated_columns()
        source_sets = np.intersect1d(inflated_indices, active_indices), inflated_indices
        index_arrays = [np.resize(rng.permutation(s), shadow_count // 2) for s in source_sets]
        return cls(timeline, np.concatenate(index_arrays))

    def compute_thresholds(self, active_indices: Ints, importances: Floats) -> Floats:
        """Return each active column's threshold: the maximum of ``importances`` times a margin.

        The shadow of a column with more inflation is first scaled down to the active column's.
        """
        inflation = self.timeline.inflation
        source_indices, inverse_indices = np.unique(self.source_indices, return_inverse=True)
        max_importances = np.zeros(len(source_indices))
        np.maximum.at(max_importances, inverse_indices, importances)
        thresholds = np.zeros(len(active_indices))
        for index in np.flatnonzero(inflation[active_indices] > constants.MIN_INFLATION):
            scales = np.minimum(inflation[active_indices[index]] / inflation[source_indices], 1)
            thresholds[index] = np.max(max_importances * scales)
        min_margin, max_margin = constants.TIME_MARGINS
        series_count = len(self.timeline.series_starts) - 1
        return thresholds * (max_margin - (max_margin - min_margin) / series_count)


def _find_periods(row_sample: RowSample, is_grouped: bool) -> tuple[Ints, Ints, Ints]:
    """Return the ``order``, ``period_starts`` and ``series_starts`` of a `Timeline`."""
    assert row_sample.times is not None
    series_ids = row_sample.group_keys if is_grouped else np.zeros(len(row_sample), dtype=np.uint64)
    assert series_ids is not None
    order = np.lexsort((row_sample.times, series_ids))  # Stable, so ties stay in key order.
    series_ids, times = series_ids[order], row_sample.times[order]
    is_series_start = np.r_[True, series_ids[1:] != series_ids[:-1]]
    period_starts = np.flatnonzero(is_series_start | np.r_[True, times[1:] != times[:-1]])
    if row_sample.uniform_mask is not None:
        # The sample is denser where a rare class is frequent. With one uniformly sampled time in
        # each period, a shift by periods moves all rows by the same offset in the table.
        is_sampled = np.logical_or.reduceat(row_sample.uniform_mask[order], period_starts)
        period_starts = period_starts[is_sampled | is_series_start[period_starts]]
    series_starts = np.append(np.flatnonzero(is_series_start[period_starts]), len(period_starts))
    return order, np.append(period_starts, len(order)), series_starts


def _center_series(values: Floats | Ints | Bools | Codes, series_sizes: Ints) -> Floats:
    """Subtract each series' mean."""
    sums = np.add.reduceat(values, compute_offsets(series_sizes)[:-1], dtype=np.float64)
    return np.subtract(values, np.repeat(sums / series_sizes, series_sizes), dtype=np.float64)


def _compute_deviations(values: Ints | Codes, series_sizes: Ints) -> list[Floats]:
    """Return the centered values, and their centered magnitudes to detect volatility clustering."""
    deviations = _center_series(values, series_sizes)
    return [deviations, _center_series(np.abs(deviations), series_sizes)]


def _compute_spectra(signals: Sequence[Floats]) -> tuple[Floats, Ints]:
    """Return the variance fractions, in shape (signals, octaves), and the size of each octave."""
    fft_length = fft.next_fast_len(max(len(signals[0]), 2), real=True)
    power = np.abs(fft.rfft(np.array(signals, dtype=np.float32), fft_length)[:, 1:]) ** 2
    band_starts = 2 ** np.arange(power.shape[1].bit_length()) - 1
    spectra = np.add.reduceat(power, band_starts, axis=1, dtype=np.float64)
    total_power = spectra.sum(axis=1, keepdims=True)
    return spectra / np.where(total_power > 0, total_power, 1), np.diff(
        band_starts, append=power.shape[1]
    )


@kernel
def _shift_column(
    codes: Codes,
    order: Ints,
    period_starts: Ints,
    series_starts: Ints,
    is_aligned: bool,
    segment_count: int,
    rng_state: Keys,
    shadow: Codes,
) -> None:
    """Write the periods of each series to ``shadow`` in a new order.

    If ``is_aligned``, each period is filled from exactly one other, whose values are repeated or
    truncated to its size. Otherwise every value is used once, and period boundaries may move.
    """
    sorted_codes, offset = codes[order], 0
    for series_index in range(len(series_starts) - 1):
        first_period = series_starts[series_index]
        period_count = series_starts[series_index + 1] - series_starts[series_index]
        min_shift = int(period_count * constants.MIN_TIME_SHIFT)
        shift = min_shift + draw_integer(rng_state, period_count - 2 * min_shift)
        segment_start = segment_end = 0
        for period in range(period_count):
            if period == segment_end:
                length = 1 + draw_integer(rng_state, 2 * period_count // segment_count + 1)
                segment_start, segment_end = period, min(period + length, period_count)
            source_period = shift + segment_start + segment_end - 1 - period
            source_period = first_period + (
                source_period if source_period < period_count else source_period - period_count
            )
            start, end = period_starts[source_period], period_starts[source_period + 1]
            source_index = start + (draw_integer(rng_state, end - start) if end - start > 1 else 0)
            next_offset = (
                period_starts[first_period + period + 1] if is_aligned else offset + end - start
            )
            for index in range(offset, next_offset):
                shadow[order[index]] = sorted_codes[source_index]
                source_index = source_index + 1 if source_index + 1 < end else start
            offset = next_offset

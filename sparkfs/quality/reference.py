"""The bins that a Model saves of each column, and their comparison with other rows.

A *discrete* column is categorical, or has at most `MAX_BINS` values. Each of its frequent levels
has a bin, and its other levels share up to `MAX_BINS`. Unseen levels have a bin too, which at the
fit holds the levels that occur once, since their weight estimates that of the levels that a new
sample adds (Good 1953). The bins of any other column are its deciles, the outer two unbounded.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from operator import attrgetter
from typing import Any

import numpy as np

from sparkfs._core.arrays import TIE_TOLERANCE, Bools, Floats, Ints, compute_offsets
from sparkfs._core.sparse import reduce_columns
from sparkfs._data.weights import compute_effective_sizes
from sparkfs.quality.binning import HistogramBins, HistogramBuilder, Histograms
from sparkfs.quality.columns import SparseColumns, add_fields
from sparkfs.quality.divergence import (
    MAX_BINS,
    OBSERVATIONS_PER_BIN,
    assign_quantiles,
    compute_bin_terms,
)
from sparkfs.quality.quantiles import QuantileSketch
from sparkfs.quality.sketch import COUNT_INDEX, WEIGHT_INDEX, Sketch, is_in_distinct_sample

_MIN_LEVEL_FRACTION = 0.05
"""A level is frequent if it has this fraction of the weight, or `OBSERVATIONS_PER_BIN` rows."""

_EDGE_FIELDS = ("edges", "fractions", "is_pooled", "is_singleton")


@dataclass(frozen=True)
class WeightSums:
    total: float = 0.0
    square_sum: float = 0.0
    fractional_count: int | np.intp = 0

    @staticmethod
    def from_weights(weights: Floats) -> WeightSums:
        return WeightSums(weights.sum(), (weights**2).sum(), np.count_nonzero(weights % 1))

    def __add__(self, other: WeightSums) -> WeightSums:
        return add_fields(self, other)

    @property
    def observation_count(self) -> float:
        """The sum of integer weights, which are frequencies, and else the effective size."""
        if not self.fractional_count:
            return float(self.total)
        return float(compute_effective_sizes(self.total, self.square_sum))


@dataclass(frozen=True)
class BinCounts:
    """The weights of some rows in `ReferenceBins`."""

    histograms: Histograms
    weight_sums: WeightSums
    out_of_range_weights: Floats
    sampled_unseen_weights: Floats
    """For a column with a distinct sample, the weight of the levels that it would have added."""

    def __add__(self, other: BinCounts) -> BinCounts:
        return add_fields(self, other)


@dataclass(frozen=True)
class ReferenceBins:
    """Fractions are weighted, and of all rows. `_EDGE_FIELDS` are by edge, the rest by slot."""

    observation_count: float
    total_weight: float
    edge_counts: Ints
    edges: Floats
    """A discrete column's levels, with strings hashed. Otherwise each bin's maximum."""

    fractions: Floats
    is_pooled: Bools
    is_singleton: Bools
    is_categorical: Bools
    is_discrete: Bools
    sketch_levels: Ints
    """Above 0, the pooled levels are a distinct sample, as in `Sketch`."""

    missing_fractions: Floats
    lows: Floats
    highs: Floats

    @staticmethod
    def from_sketches(
        sketch: Sketch, quantiles: QuantileSketch, weight_sums: WeightSums
    ) -> ReferenceBins:
        """Build the bins, except for ``lows`` and ``highs``, which `set_ranges` adds."""
        is_categorical, zero_sums = ~quantiles.is_numeric, sketch.zero_sums
        all_slots, has_zeros = np.arange(len(is_categorical)), zero_sums[:, COUNT_INDEX] > 0
        has_few_values = (sketch.levels == 0) & (np.diff(sketch.offsets) + has_zeros <= MAX_BINS)
        is_discrete = is_categorical | has_few_values
        level_slots = np.repeat(all_slots, np.diff(sketch.offsets))
        interval_slots = np.repeat(all_slots, np.diff(quantiles.offsets))
        is_level, is_interval = is_discrete[level_slots], ~is_discrete[interval_slots]
        chunks = [
            [x[is_level] for x in (level_slots, sketch.values, *sketch.value_sums.T)],
            [x[has_zeros] for x in (all_slots, 0.0 * all_slots, *zero_sums.T)],
            [
                x[is_interval]
                for x in (interval_slots, quantiles.maximums, 0 * interval_slots, quantiles.weights)
            ],
        ]
        slots, values, row_counts, weights = map(np.concatenate, zip(*chunks, strict=True))
        order = np.lexsort((values, slots))
        slots, values, row_counts = slots[order], values[order], row_counts[order]
        fractions = weights[order] / weight_sums.total

        bin_keys = slots * MAX_BINS + assign_quantiles(fractions, slots, MAX_BINS)
        is_edge = is_discrete[slots] | (np.diff(bin_keys, append=-1) != 0)
        fractions = np.bincount(np.cumsum(is_edge) - is_edge, fractions).astype(float)
        slots, row_counts = slots[is_edge], row_counts[is_edge]
        is_pooled = is_discrete[slots] & ~_is_frequent(row_counts, fractions)
        is_pooled |= (is_categorical & (sketch.levels > 0))[slots]
        return ReferenceBins(
            weight_sums.observation_count,
            float(weight_sums.total),
            np.bincount(slots, minlength=len(all_slots)),
            values[is_edge],
            fractions,
            is_pooled,
            is_pooled & (row_counts == 1),
            is_categorical,
            is_discrete,
            sketch.levels * is_categorical,
            sketch.missing_sums[:, WEIGHT_INDEX] / sketch.total_sums[WEIGHT_INDEX],
            *np.zeros((2, 0)),
        )

    @staticmethod
    def from_state(state: Mapping[str, Any]) -> ReferenceBins:
        """Restore ``vars`` of an instance, which JSON may have converted to lists or integers."""
        dtypes = {"Bools": bool, "Ints": np.int64, "Floats": float}
        values: dict[str, Any] = {
            field.name: np.asarray(state[field.name], dtypes.get(field.type.__name__))[()]  # type: ignore[union-attr]
            for field in fields(ReferenceBins)
        }
        return ReferenceBins(**values)

    @property
    def histogram_bins(self) -> HistogramBins:
        return HistogramBins(compute_offsets(self.edge_counts), self.edges, self.is_discrete)

    @property
    def edge_slots(self) -> Ints:
        return np.repeat(np.arange(len(self.edge_counts)), self.edge_counts)

    def set_ranges(self, lows: Floats, highs: Floats, factors: Floats) -> ReferenceBins:
        """Return a copy with the ranges, in which all values are divided by ``factors``."""
        lows, highs = (np.where(self.is_categorical, np.nan, x / factors) for x in (lows, highs))
        return replace(self, edges=self.edges / factors[self.edge_slots], lows=lows, highs=highs)

    def select_slots(self, slot_mask: Bools) -> ReferenceBins:
        edge_mask = np.repeat(slot_mask, self.edge_counts)
        arrays = {name: value for name, value in vars(self).items() if np.ndim(value)}
        masks = {name: edge_mask if name in _EDGE_FIELDS else slot_mask for name in arrays}
        return replace(self, **{name: value[masks[name]] for name, value in arrays.items()})

    def add_frequent_levels(self, sample: SparseColumns, slots: Ints) -> ReferenceBins:
        """Add to each distinct sample the frequent levels of the ``slots`` of ``sample``."""
        edge_slots, is_kept, chunks = self.edge_slots, np.ones(len(self.edges), bool), []
        for index in np.flatnonzero(self.sketch_levels).tolist():
            column = sample.get_column(slots[index])
            is_present = ~np.isnan(column)
            levels, codes, row_counts = np.unique(
                column[is_present], return_inverse=True, return_counts=True
            )
            weights = np.bincount(codes, sample.weights[is_present])
            fractions = weights / weights.sum() * (1 - self.missing_fractions[index])
            is_frequent = _is_frequent(row_counts, fractions)
            levels, fractions = levels[is_frequent], fractions[is_frequent]
            is_kept[edge_slots == index] = ~np.isin(self.edges[edge_slots == index], levels)
            flags = np.zeros((2, len(levels)), bool)
            chunks.append([np.full(len(levels), index), levels, fractions, *flags])
        chunks.append([x[is_kept] for x in (edge_slots, *attrgetter(*_EDGE_FIELDS)(self))])
        edge_slots, *arrays = map(np.concatenate, zip(*chunks, strict=True))
        order = np.lexsort((arrays[0], edge_slots))
        changes: dict[str, Any] = dict(zip(_EDGE_FIELDS, (x[order] for x in arrays), strict=True))
        edge_counts = np.bincount(edge_slots, minlength=len(self.edge_counts))
        return replace(self, edge_counts=edge_counts, **changes)

    def count_rows(self, columns: SparseColumns) -> BinCounts:
        bins, weights = self.histogram_bins, columns.weights
        builder = HistogramBuilder(bins, group_count=1, has_frequency_weights=True)
        builder.add_rows(columns, np.zeros(columns.row_count, np.int64))
        unseen_weights = np.zeros(columns.width)
        for slot in np.flatnonzero(self.sketch_levels).tolist():
            column = columns.get_column(slot)
            levels = self.edges[slice(*bins.edge_offsets[slot : slot + 2])]
            is_sampled = is_in_distinct_sample(column, self.sketch_levels[slot])
            unseen_weights[slot] = weights[is_sampled] @ ~np.isin(column[is_sampled], levels)
        return BinCounts(
            builder.build_histograms(),
            WeightSums.from_weights(weights),
            columns.sum_weights_outside(self.lows, self.highs),
            unseen_weights,
        )

    def compare_counts(self, counts: BinCounts) -> dict[str, Floats]:
        """Return the columns of ``computeDrift``, with an entry for each slot."""
        bins, total_weight = self.histogram_bins, counts.weight_sums.total
        edge_offsets, all_fractions = bins.edge_offsets, counts.histograms.compute_fractions(bins)
        other_ids, missing_ids = bins.bin_offsets[1:] - 2, bins.bin_offsets[1:] - 1
        others, missing = all_fractions[other_ids], all_fractions[missing_ids]
        fractions = np.delete(all_fractions, np.append(other_ids, missing_ids))
        fractions[edge_offsets[1:][~self.is_discrete] - 1] += others[~self.is_discrete]
        others *= self.is_discrete

        def sum_edges(values: Floats) -> Floats:
            return reduce_columns(np.add, values, edge_offsets, 0.0)

        # The infrequent levels are split into seen and unseen ones as their distinct sample is.
        is_sampled, pooled = self.sketch_levels > 0, sum_edges(fractions * self.is_pooled)
        sampled_unseen = np.where(is_sampled, counts.sampled_unseen_weights / total_weight, others)
        unseen_rate = _divide(sampled_unseen, sampled_unseen + pooled)
        unseen = (pooled + others) * unseen_rate
        fit_pooled = sum_edges(self.fractions * self.is_pooled)
        fit_tail = 1 - self.missing_fractions - sum_edges(self.fractions * ~self.is_pooled)
        singleton_rate = _divide(sum_edges(self.fractions * self.is_singleton), fit_pooled)
        # Fewer unseen levels than expected are no drift: the rows of the fit have none.
        fit_unseen = fit_tail * np.minimum(singleton_rate, unseen_rate)

        sizes = np.array([self.observation_count, counts.weight_sums.observation_count])
        seen = np.stack([fit_tail - fit_unseen, pooled + others - unseen])
        # A distinct sample has too few of the rows to show a shift among its levels.
        edge_slots, is_split = self.edge_slots, ~is_sampled & (fit_pooled > 0)
        scales = is_split * _divide(seen.ravel(), np.r_[fit_pooled, pooled]).reshape(2, -1)
        edge_fractions = np.stack([self.fractions, fractions])
        edge_fractions *= np.where(self.is_pooled, scales[:, edge_slots], 1.0)
        bin_ids = self._assign_pooled_levels()
        last_bins = np.array(
            [seen * ~is_split, [fit_unseen, unseen], [self.missing_fractions, missing]]
        )
        bin_fractions = np.insert(
            np.stack([np.bincount(bin_ids, x, len(bin_ids)) for x in edge_fractions]).astype(float),
            np.repeat(edge_offsets[1:], 3),
            last_bins.transpose(1, 2, 0).reshape(2, -1),
            axis=1,
        )
        bin_counts = np.where(bin_fractions > TIE_TOLERANCE, bin_fractions, 0.0) * sizes[:, None]
        offsets = compute_offsets(self.edge_counts + 3)
        terms = compute_bin_terms(
            bin_counts, bin_counts.sum(axis=0), sizes, offsets, self.is_discrete
        )
        return {
            "psi": terms.divergences,
            "missing": missing,
            "missingAtFit": self.missing_fractions,
            "unseen": unseen * self.is_categorical,
            "outOfRange": counts.out_of_range_weights / total_weight,
        }

    def _assign_pooled_levels(self) -> Ints:
        """Return each edge's bin, as an edge index. Pooled levels are merged at their deciles."""
        bin_ids, edge_ids = np.arange(len(self.edges)), np.flatnonzero(self.is_pooled)
        slots = self.edge_slots[edge_ids]
        keys = slots * MAX_BINS + assign_quantiles(self.fractions[edge_ids], slots, MAX_BINS)
        bin_ids[edge_ids] = edge_ids[np.searchsorted(keys, keys)]
        return bin_ids


def _is_frequent(row_counts: Floats | Ints, fractions: Floats) -> Bools:
    return (row_counts >= OBSERVATIONS_PER_BIN) | (fractions > _MIN_LEVEL_FRACTION - TIE_TOLERANCE)


def _divide(numerators: Floats, denominators: Floats) -> Floats:
    """Return the ratios, with 1 for 0 / 0."""
    return np.divide(numerators, denominators, out=np.ones(len(numerators)), where=denominators > 0)

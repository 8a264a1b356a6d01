"""Finds the best split of a node from its histogram, by MLlib's rules.

A histogram is statistics x bins, in fixed point: the low bits of an int64 count the rows, and the
high bits hold their sum. So one addition updates both, no sum depends on the order of the rows, and
a sibling's histogram is an exact difference. Shi and others (2022) quantize gradients to a few
bits; here a row keeps 27 bits among 100,000 rows, and 21 among a million.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparkfs._core.arrays import Bools, Floats, Ints, compute_offsets
from sparkfs._core.jit import fastmath_kernel, kernel

NUMERIC, ORDERED, UNORDERED, ONE_HOT = range(4)
"""The split kinds: a threshold on the value; a threshold on the levels, sorted by a label
statistic; any partition of the levels into two sets; and one level versus the rest."""

VARIANCE, GINI, ENTROPY = range(3)

type SampleCounts = NDArray[np.uint8]
"""The number of occurrences of each row in a tree's sample."""


class FeatureLayout(NamedTuple):
    """The columns that a tree may split on."""

    column_indices: Ints
    """Each column's index in the matrix of codes."""

    split_kinds: Ints
    bin_starts: Ints
    """Each column's first bin in a histogram, followed by the total bin count."""

    slot_starts: Ints
    """The same offsets in MLlib's Vector. A one-hot column's lowest codes have one slot each."""

    max_width: int
    """An upper bound on any column's bin count and split count."""

    @staticmethod
    def from_columns(
        column_indices: Ints, kinds: Ints, bin_counts: Ints, slot_counts: Ints
    ) -> FeatureLayout:
        split_bounds = np.where(
            kinds == UNORDERED, 1 << (bin_counts * (kinds == UNORDERED)), bin_counts
        )
        bin_starts, slot_starts = compute_offsets(bin_counts), compute_offsets(slot_counts)
        return FeatureLayout(column_indices, kinds, bin_starts, slot_starts, split_bounds.max())


class RowStatistics(NamedTuple):
    """The rows' histogram terms. Statistic s sums ``terms[term_indices[s], starts[s]:ends[s]]``.

    For `VARIANCE` they are the weighted label and, if there are weights, the weight. Otherwise they
    are the weight of each class, and the rows are sorted by class.
    """

    terms: NDArray[np.int64]
    term_indices: Ints
    row_starts: Ints
    row_ends: Ints
    units: Floats
    """The fixed-point scale of each statistic: the value of 1 in its high bits."""

    count_bits: int

    @staticmethod
    def from_labels(
        weighted_label: Floats, weights: Floats | None, sample_counts: SampleCounts
    ) -> RowStatistics:
        """Create regression statistics. ``weighted_label`` is each row's label times its weight."""
        values = [weighted_label] if weights is None else [weighted_label, weights]
        indices = np.arange(len(values))
        terms, units, count_bits = _to_fixed_point(values, sample_counts)
        return RowStatistics(
            terms, indices, 0 * indices, 0 * indices + len(sample_counts), units, count_bits
        )

    @staticmethod
    def from_classes(
        class_starts: Ints, weights: Floats, sample_counts: SampleCounts
    ) -> RowStatistics:
        """Create class statistics. ``class_starts`` has each class's first row, then the total."""
        terms, units, count_bits = _to_fixed_point([weights], sample_counts)
        term_indices = np.zeros(len(class_starts) - 1, dtype=np.int64)
        return RowStatistics(
            terms,
            term_indices,
            class_starts[:-1],
            class_starts[1:],
            units[term_indices],
            count_bits,
        )

    def decode_sums(self, sums: Ints) -> Floats:
        """Convert fixed-point ``sums`` (nodes x statistics) to floating point."""
        return (sums >> self.count_bits) * self.units

    def compute_means(self, sums: Ints) -> tuple[Floats, Floats]:
        """Return each node's mean label (0 if it is empty) and weight, for `VARIANCE`."""
        values, row_counts = self.decode_sums(sums), sums[:, 0] & (1 << self.count_bits) - 1
        weights = values[:, 1] if len(self.units) > 1 else row_counts.astype(float)
        return values[:, 0] / np.where(weights > 0, weights, np.inf), weights


class SplitConstraints(NamedTuple):
    impurity: int
    max_depth: int
    min_rows: int
    min_weight: float
    min_gain: float
    slots_per_node: int


def _to_fixed_point(values: list[Floats], sample_counts: SampleCounts) -> tuple[Ints, Floats, int]:
    # A bootstrap sample has under twice the row count. Adding 64 covers very small row counts.
    count_bits = (2 * len(sample_counts) + 64).bit_length()
    terms = np.empty((len(values), len(sample_counts)), dtype=np.int64)
    units = [
        _pack_terms(array, sample_counts, count_bits, out)
        for array, out in zip(values, terms, strict=True)
    ]
    return terms, np.array(units), count_bits


@fastmath_kernel
def _pack_terms(values: Floats, sample_counts: SampleCounts, count_bits: int, terms: Ints) -> float:
    """Fill ``terms`` and return their unit: the smallest power of two that avoids overflow.

    Integer ``values`` stay exact.
    """
    abs_sum = 0.0
    for i in range(len(values)):
        abs_sum += abs(values[i]) * sample_counts[i]
    scale = 2.0 ** (62 - count_bits - math.frexp(abs_sum)[1])
    for i in range(len(values)):
        terms[i] = (
            (np.int64(np.rint(values[i] * sample_counts[i] * scale))) << count_bits
        ) + sample_counts[i]
    return 1 / scale


@kernel
def find_best_split(
    histogram: Ints,
    layout: FeatureLayout,
    column_ids: Ints,
    is_sampled: Bools,
    statistics: RowStatistics,
    constraints: SplitConstraints,
    node_sums: Ints,
    best_left_sums: Ints,
    is_right: NDArray[np.uint8],
) -> tuple[int, float]:
    """Return the first best column and its gain, or a gain of 0 if no split is valid.

    Only the ``is_sampled`` slots of ``column_ids`` are evaluated. The left child's sums are written
    to ``best_left_sums``, and each code's direction to ``is_right``.
    """
    units, count_bits = statistics.units, statistics.count_bits
    left_sums = np.empty((len(node_sums), len(is_right)), dtype=np.int64)
    gains, level_order = np.empty(len(is_right)), np.empty(len(is_right), dtype=np.int64)
    best_column_id, best_gain = 0, 0.0
    for column_id in column_ids:
        kind, start = layout.split_kinds[column_id], layout.bin_starts[column_id]
        bin_count = layout.bin_starts[column_id + 1] - start
        first_slot_id = layout.slot_starts[column_id]
        if kind == ONE_HOT:
            split_count = layout.slot_starts[column_id + 1] - first_slot_id
            for s in range(len(node_sums)):
                for code in range(split_count):
                    other_levels_sum = node_sums[s] - histogram[s, start + code]
                    left_sums[s, code] = other_levels_sum * is_sampled[first_slot_id + code]
        elif kind == UNORDERED:
            split_count = (1 << (bin_count - 1)) - 1
            for s in range(len(node_sums)):
                for split_id in range(split_count):
                    left_sums[s, split_id] = 0
                    for code in range(bin_count):
                        is_left = (split_id + 1) >> code & 1
                        left_sums[s, split_id] += histogram[s, start + code] * is_left
        else:
            split_count = bin_count - 1
            if kind == ORDERED:
                _sort_levels(
                    histogram, start, bin_count, count_bits, constraints.impurity, level_order
                )
            for s in range(len(node_sums)):
                running_sum = 0
                for split_id in range(split_count):
                    code = level_order[split_id] if kind == ORDERED else split_id
                    running_sum += histogram[s, start + code]
                    left_sums[s, split_id] = running_sum

        if constraints.impurity == VARIANCE:
            _compute_variance_gains(
                left_sums, split_count, node_sums, units, count_bits, constraints, gains
            )
        else:
            _compute_class_gains(
                left_sums, split_count, node_sums, units[0], count_bits, constraints, gains
            )
        best_index = -1
        for split_id in range(split_count):
            if gains[split_id] > best_gain and gains[split_id] >= constraints.min_gain:
                best_column_id, best_gain, best_index = column_id, gains[split_id], split_id
        if best_index < 0:
            continue
        for s in range(len(node_sums)):
            best_left_sums[s] = left_sums[s, best_index]
        for code in range(bin_count):
            if kind == ONE_HOT:
                is_right[code] = code == best_index
            elif kind == UNORDERED:
                is_right[code] = not (best_index + 1) >> code & 1
            else:
                is_right[level_order[code] if kind == ORDERED else code] = code > best_index
    return best_column_id, best_gain


@kernel
def _compute_variance_gains(
    left_sums: Ints,
    split_count: int,
    node_sums: Ints,
    units: Floats,
    count_bits: int,
    constraints: SplitConstraints,
    gains: Floats,
) -> None:
    count_mask, is_weighted = (1 << count_bits) - 1, len(node_sums) > 1
    row_count, label_sum = node_sums[0] & count_mask, node_sums[0] >> count_bits
    weight_sum, weight_unit = (
        (node_sums[-1] >> count_bits, units[-1]) if is_weighted else (row_count, 1.0)
    )
    scale = units[0] / (weight_unit * weight_sum)
    for split_id in range(split_count):
        left_count = left_sums[0, split_id] & count_mask
        left_label_sum = left_sums[0, split_id] >> count_bits
        left_weight_sum = left_sums[1, split_id] >> count_bits if is_weighted else left_count
        left_weight, right_weight = float(left_weight_sum), float(weight_sum - left_weight_sum)
        min_child_weight = min(left_weight, right_weight)
        is_valid = min(left_count, row_count - left_count) >= constraints.min_rows
        is_valid &= min_child_weight > 0
        is_valid &= min_child_weight * weight_unit >= constraints.min_weight
        right_mean = (label_sum - left_label_sum) / right_weight
        difference = (left_label_sum / left_weight - right_mean) * scale
        gains[split_id] = left_weight * right_weight * difference * difference if is_valid else 0.0


@kernel
def _compute_class_gains(
    left_sums: Ints,
    split_count: int,
    node_sums: Ints,
    unit: float,
    count_bits: int,
    constraints: SplitConstraints,
    gains: Floats,
) -> None:
    """Fill ``gains`` in MLlib's order of operations, so that near ties round the same way."""
    count_mask = (1 << count_bits) - 1
    row_count = 0
    weight = 0
    parent_impurity = _get_impurity_offset(constraints.impurity)
    for packed_sum in node_sums:
        row_count = row_count + (packed_sum & count_mask)
        weight = weight + (packed_sum >> count_bits)
    for packed_sum in node_sums:
        parent_impurity -= _compute_impurity_term(
            (packed_sum >> count_bits) / weight, constraints.impurity
        )
    for split_id in range(split_count):
        packed_sum = 0
        for s in range(len(node_sums)):
            packed_sum += left_sums[s, split_id]
        left_count = packed_sum & count_mask
        left_weight = packed_sum >> count_bits
        right_weight = weight - (packed_sum >> count_bits)
        min_child_weight, gains[split_id] = min(left_weight, right_weight), 0.0
        is_too_small = min(left_count, row_count - left_count) < constraints.min_rows
        is_underweight = min_child_weight == 0 or min_child_weight * unit < constraints.min_weight
        if is_too_small or is_underweight:
            continue
        left_impurity = right_impurity = _get_impurity_offset(constraints.impurity)
        for s in range(len(node_sums)):
            left_fraction = (left_sums[s, split_id] >> count_bits) / left_weight
            right_fraction = (node_sums[s] - left_sums[s, split_id] >> count_bits) / right_weight
            left_impurity -= _compute_impurity_term(left_fraction, constraints.impurity)
            right_impurity -= _compute_impurity_term(right_fraction, constraints.impurity)
        gains[split_id] = (
            parent_impurity
            - left_weight / weight * left_impurity
            - right_weight / weight * right_impurity
        )


@kernel
def _get_impurity_offset(impurity: int) -> float:
    """Return the constant from which each class's `_compute_impurity_term` is subtracted."""
    return 1.0 if impurity == GINI else 0.0


@kernel
def _compute_impurity_term(fraction: float, impurity: int) -> float:
    if impurity == GINI:
        return fraction * fraction
    return fraction * (np.log(fraction) / np.log(2.0)) if fraction > 0 else 0.0


@kernel
def _sort_levels(
    histogram: Ints, start: int, bin_count: int, count_bits: int, impurity: int, order: Ints
) -> None:
    """Sort levels by mean label, class 1 weight or multiclass impurity, with empty levels last."""
    sort_keys, statistic_count = np.full(bin_count, np.inf), len(histogram)
    for code in range(bin_count):
        index, weight = start + code, 0
        if impurity == VARIANCE:
            weight = (
                histogram[1, index] >> count_bits
                if statistic_count > 1
                else histogram[0, index] & (1 << count_bits) - 1
            )
        else:
            for s in range(statistic_count):
                weight += histogram[s, index] >> count_bits
        if weight == 0:
            continue
        if impurity == VARIANCE:
            sort_keys[code] = (histogram[0, index] >> count_bits) / weight
        elif statistic_count == 2:
            sort_keys[code] = histogram[1, index] >> count_bits
        else:
            sort_keys[code] = _get_impurity_offset(impurity)
            for s in range(statistic_count):
                fraction = (histogram[s, index] >> count_bits) / weight
                sort_keys[code] -= _compute_impurity_term(fraction, impurity)
    # An insertion sort is stable, and compiles in a fraction of the time that numpy's sorts take.
    for code in range(bin_count):
        index = code
        while index and sort_keys[order[index - 1]] > sort_keys[code]:
            order[index] = order[index - 1]
            index -= 1
        order[index] = code

"""Assigns rows to parts by a function of the row alone, and parts to training and validation.

All scorers of a fit share one `Folds`. This module also counts a label's effective events, which
determine the minimum size of a row sample.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.polynomial.polynomial import polypow

from sparkfs._core.arrays import Bools, Floats, Ints, Keys, compute_midpoints, find_sorted_indices
from sparkfs._core.collection import Pairs, PartitionedCollection
from sparkfs._data.batch import Batch
from sparkfs._data.weights import compute_effective_sizes

MAX_STRATIFIED_UNITS = 20_000
"""A class of up to this many rows or groups is assigned round-robin; a larger one, by hash."""

JACKKNIFE_GROUP_COUNT = 24
"""The approximate number of jackknife groups in the held-out rows of all folds together."""

type UnitKeyFunction = Callable[[Batch], Keys]
"""Returns a pseudorandom key per row. Rows that must be in the same fold have equal keys."""


@dataclass(frozen=True)
class Folds:
    """Cross-validation folds over disjoint parts. ``assign_parts`` returns each row's part index.

    Fold i trains on ``training_mask[i]``, and is scored on ``validation_part_ids[i]``.
    """

    assign_parts: Callable[[Batch], Ints]
    training_mask: Bools
    """Shape: folds x parts."""

    validation_part_ids: Ints
    """The part that each fold is scored on."""

    jackknife_group_count: int = 1
    """The number of jackknife groups per part, for paired comparisons."""

    compute_jackknife_keys: Callable[[Batch], Ints] = lambda batch: np.zeros(len(batch), np.int64)
    """Each row's key. Modulo ``jackknife_group_count``, it is the row's jackknife group."""

    effective_size: int = 1
    """The number of independent observations: rows or groups, in total or of the rarest class."""

    is_random: bool = False
    """Whether the parts are exchangeable, so that one fold's scores predict the others'."""

    @property
    def fold_count(self) -> int:
        return len(self.validation_part_ids)

    @property
    def part_count(self) -> int:
        return int(self.training_mask.shape[1])

    def assign_jackknife_groups(self, batch: Batch) -> Ints:
        return self.compute_jackknife_keys(batch) % self.jackknife_group_count

    def assign_cells(self, batch: Batch) -> Ints:
        """Return ``part * jackknife_group_count + jackknife_group`` for each row."""
        offsets = self.assign_parts(batch) * self.jackknife_group_count
        return offsets + self.assign_jackknife_groups(batch)

    def randomize_jackknife_groups(self, get_unit_keys: UnitKeyFunction) -> Folds:
        return replace(self, compute_jackknife_keys=lambda batch: _to_int64(get_unit_keys(batch)))

    def use_row_jackknife(self) -> Folds:
        """Return these folds with jackknife groups that ignore groups, periods and duplicates."""
        folds = self.randomize_jackknife_groups(lambda batch: batch.keys)
        return replace(folds, jackknife_group_count=count_jackknife_groups(self.fold_count))

    def sum_training_states[T](self, state_by_part: Mapping[int, T]) -> list[T]:
        """Return the sum of the states of each fold's training parts."""
        fold_states = (
            [state_by_part[part_id] for part_id in np.flatnonzero(mask).tolist()]
            for mask in self.training_mask
        )
        return [functools.reduce(operator.add, states) for states in fold_states]

    def iterate_jackknife_sums[T](self, state_by_cell: Mapping[int, T]) -> Iterator[T]:
        """Yield, by fold and jackknife group, the sum of the states of the fold's other groups."""
        group_count = self.jackknife_group_count
        for part_index in self.validation_part_ids.tolist():
            cell_indices = range(part_index * group_count, (part_index + 1) * group_count)
            for omitted_index in cell_indices:
                states = (
                    state_by_cell[i]
                    for i in cell_indices
                    if i != omitted_index and i in state_by_cell
                )
                yield functools.reduce(operator.add, states)

    @staticmethod
    def create_k_fold(fold_count: int, assign_parts: Callable[[Batch], Ints]) -> Folds:
        """Create folds that each hold out one part. A single part is scored on itself."""
        mask = ~np.eye(fold_count, dtype=bool) if fold_count > 1 else np.ones((1, 1), dtype=bool)
        return Folds(assign_parts, mask, np.arange(fold_count))

    @staticmethod
    def from_fold_column(fold_count: int) -> Folds:
        return Folds.create_k_fold(fold_count, lambda batch: batch.roles["fold"].astype(np.int64))

    @staticmethod
    def from_validation_column(role: str = "validation") -> Folds:
        """Create one fold, which is scored on the rows that are marked for validation."""
        mask, part_indices = np.array([[True, False]]), np.array([1])
        return Folds(lambda batch: batch.roles[role].astype(np.int64), mask, part_indices)

    @staticmethod
    def from_times(fold_count: int, sampled_times: Floats, jackknife_group_count: int = 1) -> Folds:
        """Create ``fold_count + 1`` equal-frequency periods. A fold trains on all earlier periods.

        ``sampled_times`` needs more than ``fold_count`` distinct times. Equal times share a period.
        The jackknife groups are shorter periods.
        """
        times, row_counts = np.unique(sampled_times, return_counts=True)
        fold_indices = np.arange(fold_count)
        start_ranks = (fold_indices + 1) * len(sampled_times) / (fold_count + 1)
        start_indices = np.searchsorted(compute_midpoints(row_counts), start_ranks)
        # Each period gets at least one distinct time, however skewed the times are.
        offsets = np.maximum.accumulate(start_indices - fold_indices)
        period_starts = times[np.clip(offsets, 1, len(times) - fold_count) + fold_indices]
        sorted_times = np.sort(sampled_times)
        periods = np.split(sorted_times, np.searchsorted(sorted_times, period_starts))
        group_starts = np.concatenate(
            [t[np.arange(jackknife_group_count) * len(t) // jackknife_group_count] for t in periods]
        )
        return Folds(
            lambda batch: np.searchsorted(period_starts, batch.roles["time"], side="right"),
            np.tri(fold_count, fold_count + 1, dtype=bool),
            fold_indices + 1,
            jackknife_group_count,
            lambda batch: np.searchsorted(group_starts[1:], batch.roles["time"], side="right"),
        )

    @staticmethod
    def create_random(
        fold_count: int, get_unit_keys: UnitKeyFunction, units_by_class: Mapping[int, UnitKeySet]
    ) -> Folds:
        """Create stratified random folds from the result of `collect_units_by_class`."""
        ordered_keys = np.empty(0, dtype=np.uint64)
        small_classes = [
            (len(u.keys), class_index, u.keys)
            for class_index, u in units_by_class.items()
            if u.keys is not None
        ]
        # A group may hold several classes. The rarest is assigned first, to balance it best.
        for _, _, keys in sorted(small_classes, key=lambda entry: entry[:2]):
            ordered_keys = np.concatenate([ordered_keys, keys[~np.isin(keys, ordered_keys)]])
        order = np.argsort(ordered_keys)
        sorted_keys = ordered_keys[order]

        def compute_ordinals(batch: Batch) -> Ints:
            keys = get_unit_keys(batch)
            ordinals = _to_int64(keys)
            if len(sorted_keys):
                indices = find_sorted_indices(sorted_keys, keys)
                np.copyto(ordinals, order[indices], where=sorted_keys[indices] == keys)
            return ordinals

        folds = Folds.create_k_fold(fold_count, lambda batch: compute_ordinals(batch) % fold_count)
        return replace(
            folds,
            compute_jackknife_keys=lambda batch: compute_ordinals(batch) // fold_count,
            is_random=True,
        )


@dataclass(frozen=True)
class UnitKeySet:
    """The sorted keys of a class's rows or groups, or None above `MAX_STRATIFIED_UNITS` keys."""

    keys: Keys | None

    @staticmethod
    def from_keys(keys: Keys) -> UnitKeySet:
        unique_keys = np.unique(keys)
        return UnitKeySet(unique_keys if len(unique_keys) <= MAX_STRATIFIED_UNITS else None)

    def __add__(self, other: UnitKeySet) -> UnitKeySet:
        if self.keys is None or other.keys is None:
            return UnitKeySet(None)
        return UnitKeySet.from_keys(np.concatenate([self.keys, other.keys]))


def count_jackknife_groups(fold_count: int) -> int:
    return -(-JACKKNIFE_GROUP_COUNT // fold_count)


def collect_units_by_class(
    batches: PartitionedCollection[Batch], get_unit_keys: UnitKeyFunction, classes: Floats | None
) -> dict[int, UnitKeySet]:
    """Collect keys in one pass. ``classes`` has the sorted label values; None means one class."""

    def compute_states(batch: Batch) -> Pairs[UnitKeySet]:
        keys, class_indices = get_unit_keys(batch), get_class_indices(batch, classes)
        for class_index in np.unique(class_indices).tolist():
            yield class_index, UnitKeySet.from_keys(keys[class_indices == class_index])

    class_count = 1 if classes is None else len(classes)
    return batches.aggregate(compute_states, 8 * MAX_STRATIFIED_UNITS * class_count)


def count_rows_by_cell(
    batches: PartitionedCollection[Batch], folds: Folds, classes: Floats | None
) -> Ints:
    """Count the rows in one pass, as parts x jackknife groups x classes."""
    class_count = 1 if classes is None else len(classes)

    def count_rows(batch: Batch) -> Any:
        cell_indices = folds.assign_cells(batch) * class_count + get_class_indices(batch, classes)
        return np.bincount(
            cell_indices, minlength=folds.part_count * folds.jackknife_group_count * class_count
        )

    return batches.sum(count_rows).reshape(
        folds.part_count, folds.jackknife_group_count, class_count
    )


def _to_int64(keys: Keys) -> Ints:
    return (keys >> np.uint64(1)).astype(np.int64)


def get_class_indices(batch: Batch, classes: Floats | None) -> Ints:
    if classes is None:
        return np.zeros(len(batch), dtype=np.int64)
    return find_sorted_indices(classes, batch.label)


def count_class_events(
    batches: PartitionedCollection[Batch], folds: Folds, classes: Floats | None
) -> float:
    """Return the minimum effective size of a class in a part, times the part count, in one pass.

    Unequal weights count as fewer rows (Kish 1965). Without ``classes``, all rows are one class.
    """
    class_count = 1 if classes is None else len(classes)

    def compute_sums(batch: Batch) -> Any:
        cell_indices = folds.assign_parts(batch) * class_count + get_class_indices(batch, classes)
        weights = _get_weights(batch)
        return np.array(
            [
                np.bincount(cell_indices, values, folds.part_count * class_count)
                for values in (weights, weights**2)
            ]
        )

    return folds.part_count * float(compute_effective_sizes(*batches.sum(compute_sums)).min())


def count_regression_events(
    batches: PartitionedCollection[Batch], folds: Folds, low: float, high: float
) -> float:
    """Return the effective event count of a continuous label from ``low`` to ``high``.

    That is the row count divided by the kurtosis: a third of the rows for a normal label, and about
    the number of nonzero rows for a zero-inflated label.
    """

    def compute_sums(batch: Batch) -> Any:
        """Return 2 x 5 x parts: ``sum(w * y**k)`` and ``sum(w**2 * y**k)``, for k from 0 to 4."""
        part_indices, w = folds.assign_parts(batch), _get_weights(batch)
        powers = np.vander((batch.label - low) / (high - low), 5, increasing=True).T
        return np.array(
            [
                [np.bincount(part_indices, v * y, folds.part_count) for y in powers]
                for v in (w, w**2)
            ]
        )

    weight_sums, squared_weight_sums = batches.sum(compute_sums)
    mean = weight_sums[1].sum() / weight_sums[0].sum()
    deviation_polynomial = [-mean, 1.0]  # y - mean, as a polynomial in y.
    square_sums = polypow(deviation_polynomial, 2) @ weight_sums[:3]
    fourth_power_sums = polypow(deviation_polynomial, 4) @ squared_weight_sums
    return folds.part_count * float(compute_effective_sizes(square_sums, fourth_power_sums).min())


def _get_weights(batch: Batch) -> Floats:
    return batch.roles.get("score_weight", batch.roles.get("fit_weight", np.ones(len(batch))))

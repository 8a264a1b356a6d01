"""The binary classification tasks that the trees of a Boruta round are fitted to.

A multiclass label needs one-vs-rest tasks. A continuous label is binarized at a different quantile
in each tree, which seldom isolates a tail, so each tail gets separate tasks.

Rows of one group are not independent, so grouped data has two kinds of task. A between-group task
takes one row per group. A within-group task takes equally many positive and negative rows from each
group, as a matched case-control study does, so that the group's mean label is uninformative.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.random import Generator

from sparkfs._core.arrays import Bools, Floats, Ints
from sparkfs._core.jit import kernel
from sparkfs._data.label_codes import RankTarget
from sparkfs._data.weights import compute_effective_size
from sparkfs._models.tree.binning import Codes
from sparkfs.boruta import constants
from sparkfs.boruta.row_samples import RowSample


@dataclass(frozen=True)
class BinaryTask:
    row_indices: Ints
    """Ascending row indices into the `RowSample`."""

    label: Codes
    """For each of ``rows``: 0 or 1, or an ordinal code."""

    draw_rates: Floats
    """For each of ``rows``, the expected number of draws in a bag."""

    is_tail: bool = False

    def sample_bag(self, rng: Generator) -> tuple[Ints, Ints]:
        """Return in-bag and out-of-bag indices into ``row_indices``, with the same distribution."""
        return _sample_bag(self.draw_rates, rng.random(len(self.draw_rates)))


@kernel
def _sample_bag(draw_rates: Floats, uniform_draws: Floats) -> tuple[Ints, Ints]:
    """Return the in-bag rows (high ``uniform_draws``, repeated) and the out-of-bag rows (low)."""
    bag_indices = np.empty(int(draw_rates.sum()) + len(draw_rates) + 1, np.int64)
    oob_indices, bag_count, oob_count = np.empty(len(draw_rates), np.int64), 0, 0
    for i in range(len(draw_rates)):
        draw_count = int(draw_rates[i] + uniform_draws[i])
        # Write unconditionally, because a branch would often be mispredicted.
        bag_indices[bag_count] = oob_indices[oob_count] = i
        for offset in range(1, draw_count):
            bag_indices[bag_count + offset] = i
        bag_count += draw_count
        is_low = uniform_draws[i] * constants.BAG_FRACTION < draw_rates[i] * (
            1 - constants.BAG_FRACTION
        )
        oob_count += (draw_count == 0) & is_low
    return bag_indices[:bag_count], oob_indices[:oob_count]


@dataclass(frozen=True)
class BinaryTaskFactory:
    """Creates the binary tasks of one round."""

    row_sample: RowSample
    class_count: int
    """0 for a continuous label."""

    max_rows: int
    rng: Generator

    def create_row_tasks(self, row_indices: Ints) -> list[BinaryTask]:
        label = self.row_sample.label[row_indices]
        tasks = [self._create_balanced_task(row_indices, y) for y in self._binarize_label(label)]
        return tasks if self.class_count else tasks + self._create_tail_tasks(row_indices, label)

    def create_between_group_tasks(self) -> list[BinaryTask]:
        """Create tasks for the label of one row per group and, in large groups, the mean label."""
        order = self.rng.permutation(len(self.row_sample))
        group_ids, index_in_group = self.row_sample.compute_group_indices(order)
        tasks = self.create_row_tasks(np.flatnonzero(index_in_group == 0))
        group_sizes = np.bincount(group_ids)
        # A mean over fewer rows is more often extreme, which would confound it with the group size.
        min_size = int(np.quantile(group_sizes, constants.GROUP_SIZE_QUANTILE))
        if min_size < constants.MIN_ROWS_PER_MEAN:
            return tasks
        row_indices = np.flatnonzero((index_in_group == 0) & (group_sizes[group_ids] >= min_size))
        weights = (index_in_group < min_size) * self._weights
        for binary_label in self._binarize_label(self.row_sample.label):
            group_means = np.bincount(group_ids, weights * binary_label) / np.bincount(
                group_ids, weights
            )
            means = group_means[group_ids[row_indices]]
            ranks = RankTarget.from_sample(means, means.min(), means.max()).encode_label(means)
            tasks.append(self._create_balanced_task(row_indices, ranks))
        return tasks

    def create_within_group_tasks(self, group_ids: Ints) -> list[BinaryTask]:
        """Create matched tasks. ``group_ids`` is the zero-based group index of each row."""
        tasks = []
        for task in self.create_row_tasks(np.arange(len(self.row_sample))):
            thresholds = [0]
            if task.label.max() > 1:
                threshold_count = constants.MATCHED_THRESHOLD_COUNT
                fractions = (np.arange(threshold_count) + self.rng.random()) / threshold_count
                quantiles = np.quantile(task.label, fractions, method="lower")
                thresholds = np.minimum(quantiles, task.label.max() - 1).tolist()
            tasks += [
                self._create_matched_task(task, t, group_ids[task.row_indices]) for t in thresholds
            ]
        return tasks

    @cached_property
    def _weights(self) -> Floats:
        """Weights with mean 1 in each class, so that no class dominates a one-vs-rest task."""
        weights, label = self.row_sample.weights, self.row_sample.label * (self.class_count > 0)
        if weights is None:
            return np.ones(len(label))
        return weights * np.bincount(label)[label] / np.bincount(label, weights)[label]

    def _create_balanced_task(self, row_indices: Ints, label: Ints) -> BinaryTask:
        """Create a task that undersamples the most frequent label and draws rows by weight."""
        codes = label.astype(np.uint8)
        label_counts = np.bincount(codes)
        is_majority = (codes == label_counts.argmax()).view(np.uint8)
        weights = None if self.row_sample.weights is None else self._weights[row_indices]
        if weights is None:
            weight_sums = np.array(
                [len(row_indices) - label_counts.max(), label_counts.max()], dtype=np.float64
            )
            bag_sizes = weight_sums.copy()
        else:  # Draws beyond the effective sample size would only repeat the high-weight rows.
            weight_sums = np.bincount(is_majority, weights, 2).astype(np.float64)
            bag_sizes = np.array(
                [compute_effective_size(weights[is_majority == k]) for k in range(2)]
            )
        bag_sizes[1] = min(bag_sizes[1], constants.MAX_MAJORITY_RATIO * max(bag_sizes[0], 1))
        bag_sizes *= min(constants.BAG_FRACTION, self.max_rows / bag_sizes.sum())
        draw_rates = (bag_sizes / np.where(weight_sums > 0, weight_sums, 1)).take(is_majority)
        return BinaryTask(
            row_indices, codes, draw_rates if weights is None else draw_rates * weights
        )

    def _binarize_label(self, label: Ints) -> list[Ints]:
        """Return one label per task: one-vs-rest on random class groups for a multiclass label."""
        if self.class_count <= 2:
            return [label]
        group_count = min(self.class_count, constants.MAX_CLASS_GROUPS)
        group_ids = (self.rng.permutation(self.class_count) % group_count).astype(np.uint8)[label]
        return [(group_ids == k).view(np.uint8) for k in range(group_count)]

    def _create_tail_tasks(self, row_indices: Ints, label: Ints) -> list[BinaryTask]:
        """Create a tail-vs-rest task for each end of ``label`` and each of ``TAIL_FRACTIONS``."""
        tasks, (min_rows, max_rows) = [], constants.TAIL_SIZE_RANGE
        for codes in (label, label.max() - label):
            tail_counts = np.cumsum(np.bincount(codes)[::-1])[::-1]
            max_sizes = (fraction * len(row_indices) for fraction in constants.TAIL_FRACTIONS)
            tail_sizes = {
                int(tail_counts[tail_counts <= bound].max(initial=0)) for bound in max_sizes
            }
            for size in sorted(size for size in tail_sizes if size >= min_rows):
                is_tail = codes >= np.argmax(tail_counts == size)
                tail_indices = self._sample_rows(is_tail, max_rows)
                max_other_rows = constants.MAX_MAJORITY_RATIO * min(size, max_rows)
                indices = np.union1d(tail_indices, self._sample_rows(~is_tail, max_other_rows))
                task = self._create_balanced_task(
                    row_indices[indices], is_tail[indices].view(np.uint8)
                )
                tasks.append(replace(task, is_tail=True))
        return tasks

    def _sample_rows(self, mask: Bools, max_rows: int) -> Ints:
        """Return up to ``max_rows`` consecutive indices of ``mask``. The row order is random."""
        row_indices = np.flatnonzero(mask)
        start = self.rng.integers(max(len(row_indices) - max_rows, 0) + 1)
        return row_indices[start : start + max_rows]

    def _create_matched_task(self, task: BinaryTask, threshold: int, group_ids: Ints) -> BinaryTask:
        label = (task.label > threshold).view(np.uint8)
        cell_ids, cell_count = 2 * group_ids + label, 2 * (group_ids.max() + 1)
        pair_counts = np.bincount(cell_ids, minlength=cell_count).reshape(-1, 2).min(axis=1)
        weights = self._weights[task.row_indices]
        # Weight a group by its mean weight, and a row by its fraction of its (group, label) cell.
        weight_sums, group_sizes = np.bincount(group_ids, weights), np.bincount(group_ids)
        group_weights = pair_counts[group_ids] * weight_sums[group_ids] / group_sizes[group_ids]
        draw_rates = group_weights * weights / np.bincount(cell_ids, weights)[cell_ids]
        if draw_rates.any():
            bag_size = min(
                constants.BAG_FRACTION * compute_effective_size(draw_rates), self.max_rows
            )
            draw_rates *= bag_size / draw_rates.sum()
        return replace(task, label=label, draw_rates=draw_rates)

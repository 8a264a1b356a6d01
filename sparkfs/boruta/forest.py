"""One Boruta round on one `RowSample`: the importances of the active columns and their shadows.

A round consists of a few bags, each for one `BinaryTask`. A bag samples up to three quarters of the
task's rows, builds their matrix and grows trees on it. The out-of-bag rows order the levels of each
categorical column and measure permutation importance. Each bag has its own seed, so the result is
independent of where and in which order the bags run.

A column's importance is its mean log likelihood ratio over the bags. Its null distribution is
nearly independent of the bag size, so a task with few rows adds no more noise than one with many.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Literal

import numpy as np
from numpy.random import Generator, default_rng

from sparkfs._core.arrays import Bools, Floats, Ints
from sparkfs.boruta import constants, grower, permutation
from sparkfs.boruta.binary_tasks import BinaryTask, BinaryTaskFactory
from sparkfs.boruta.row_samples import RowSample
from sparkfs.boruta.shadows import ShiftedColumns
from sparkfs.boruta.time_shadows import Timeline, TimeShadows

MAX_SAMPLE_BYTES = 128 << 20
"""The maximum size of the codes of a `RowSample`."""

_BYTES_PER_LEAF = 70
"""The size of the grower's thresholds and counts per column and leaf."""


def compute_round_width(column_count: int, row_count: float = np.inf) -> int:
    """Return the number of active columns plus shadows: a multiple of 32, for SIMD instructions.

    Shadows replace rejected columns. If the shadow count decreased with the active count, the noise
    column with the highest spurious importance would exceed the few shadows, and be confirmed.
    """
    max_shadows = constants.MAX_SHADOW_CELLS / row_count
    shadow_count = min(constants.SHADOWS_PER_COLUMN * column_count, max_shadows)
    shadow_count = int(np.clip(shadow_count, constants.MIN_SHADOWS, constants.MAX_SHADOWS))
    return -(-(column_count + max(column_count, shadow_count)) // 32) * 32


def append_shadows(active_indices: Ints, width: int, rng: Generator) -> Ints:
    """Return ``active_indices``, followed by the source column of each shadow, up to ``width``."""
    source_indices = np.resize(rng.permutation(active_indices), width - len(active_indices))
    return np.append(active_indices, source_indices)


@dataclass(frozen=True)
class Bag:
    task: BinaryTask
    tree_count: int
    weight: float
    """The weight of the bag's importances in the round's sum."""
    prior: float = 1.0
    """The prior probability that a column is relevant to this task: 1 / the main task count."""


@dataclass(frozen=True)
class BorutaForest:
    is_categorical: Bools
    class_count: int
    """0 for a continuous label."""
    max_rows: int
    tree_count: int | None = None
    max_depth: int | None = None
    is_permutation: bool = False
    seed: int = 0
    level: Literal["rows", "between groups", "within groups"] = "rows"
    row_count: float = np.inf
    """The row count of the table. A small table gets more shadows."""

    @property
    def width(self) -> int:
        return compute_round_width(len(self.is_categorical), self.row_count)

    @property
    def sample_size(self) -> int:
        """The target row count of a `RowSample`. The actual count may be twice as large."""
        max_rows = MAX_SAMPLE_BYTES // (2 * len(self.is_categorical))
        return min(int(self.max_rows / constants.BAG_FRACTION), max_rows)

    def estimate_bytes(self, row_count: int) -> int:
        """Estimate the peak memory of a round on ``row_count`` rows, including its `RowSample`."""
        row_count = min(row_count, 2 * self.sample_size)
        sample_bytes = min(row_count * len(self.is_categorical), MAX_SAMPLE_BYTES)
        return sample_bytes + self._estimate_fit_bytes(min(row_count, self.max_rows))

    def _estimate_fit_bytes(self, row_count: int) -> int:
        depth = self.max_depth or constants.DEPTH_RANGE[1]
        return self.width * (row_count + (_BYTES_PER_LEAF << depth))

    def build_timelines(self, row_sample: RowSample) -> list[Timeline]:
        """Build the ``timelines`` of `compute_importances`: none if ``row_sample`` has no times.

        A shift across all groups preserves their common variation, and a shift within each group
        preserves that group's. Only the within-group level has several rows per group.
        """
        if row_sample.times is None:
            return []
        group_flags = (False, True) if self.level == "within groups" else (False,)
        return [
            Timeline.from_sample(row_sample, self.class_count, is_grouped)
            for is_grouped in group_flags
        ]

    def compute_importances(
        self,
        row_sample: RowSample,
        active_indices: Ints,
        round_index: int,
        bag_slice: slice,
        timelines: Sequence[Timeline] = (),
    ) -> dict[int, Floats]:
        """Fit the bags in ``bag_slice`` of round ``round_index``, and return their importances.

        Returns a dict from bag index to an array of shape (``width``,): the columns in
        ``active_indices``, then the shadows. The arrays of all bags sum to the round's importances.
        With ``timelines``, each column's importance is reduced by the excess of its time shadow
        threshold over the maximum shadow importance.
        """
        rng = default_rng([self.seed, round_index])
        source_indices = append_shadows(active_indices, self.width, rng)
        shifts = rng.integers(1, max(len(row_sample), 2), self.width)
        shifts[: len(active_indices)] = 0
        columns = ShiftedColumns(
            row_sample.codes, source_indices, shifts, self.is_categorical[source_indices]
        )
        time_shadows = []
        for timeline in timelines:
            if np.isin(inflated_indices := timeline.find_inflated_columns(), active_indices).any():
                time_width = compute_round_width(len(inflated_indices), self.row_count)
                shadow_count = (time_width - len(inflated_indices)) // 32 * 32
                time_shadows.append(TimeShadows.draw(timeline, active_indices, shadow_count, rng))
        if not time_shadows:
            return self._compute_bag_importances(
                row_sample, columns, active_indices, round_index, bag_slice, rng
            )
        if bag_slice.start:  # A threshold needs the sum of all bags, so one Spark task fits all.
            return {}

        shadow_codes = [
            s.timeline.shift_columns(row_sample.codes, s.source_indices, rng) for s in time_shadows
        ]
        time_source_indices = np.concatenate([shadows.source_indices for shadows in time_shadows])
        columns = columns.append_columns(shadow_codes, self.is_categorical[time_source_indices])
        bag_importances = self._compute_bag_importances(
            row_sample, columns, active_indices, round_index, slice(None), rng
        )
        split_offsets = np.cumsum(
            [self.width, *(len(shadows.source_indices) for shadows in time_shadows[:-1])]
        )
        importance_sums = np.sum([*bag_importances.values()], axis=0)
        importances, *shadow_importances = np.split(importance_sums, split_offsets)
        thresholds = [
            shadows.compute_thresholds(active_indices, x)
            for shadows, x in zip(time_shadows, shadow_importances, strict=True)
        ]
        # After this, a column scores a hit only if it also exceeds its time shadow threshold.
        excess = np.max(thresholds, axis=0) - max(importances[len(active_indices) :].max(), 0)
        importances[: len(active_indices)] -= np.maximum(excess, 0)
        return {0: importances}

    def _compute_bag_importances(
        self,
        row_sample: RowSample,
        columns: ShiftedColumns,
        active_indices: Ints,
        round_index: int,
        bag_slice: slice,
        rng: Generator,
    ) -> dict[int, Floats]:
        """Return the importances of ``columns`` in each bag of ``bag_slice``, by bag index."""
        column_count, active_count = len(columns.source_indices), len(active_indices)
        factory = BinaryTaskFactory(row_sample, self.class_count, self.max_rows, rng)
        if self.level == "rows":
            tasks = factory.create_row_tasks(np.arange(len(row_sample)))
        elif self.level == "between groups":
            tasks = factory.create_between_group_tasks()
        else:
            group_ids, index_in_group = row_sample.compute_group_indices(np.arange(len(row_sample)))
            tasks = factory.create_within_group_tasks(group_ids)
            columns = columns.append_controls(active_count, group_ids, index_in_group, rng)
        width = len(columns.source_indices)

        # Every node tests every column, so exploring shadows would add no information. Permutation
        # importance measures only chosen splits, so there shadows must be explored equally often.
        explored_count = width if self.is_permutation else active_count

        main_tasks = [task for task in tasks if not task.is_tail]
        bags = self._create_bags(main_tasks, [task for task in tasks if task.is_tail])
        bag_importances = {}
        for index, bag in list(enumerate(bags))[bag_slice]:
            rng = default_rng([self.seed, round_index, index + 1])
            order = np.append(rng.permutation(explored_count), np.arange(explored_count, width))
            importances = self._fit_bag(columns.take(order), bag, explored_count, rng)
            importances = importances[np.argsort(order)] * bag.weight
            importances, control_importances = np.split(importances, [column_count])
            # A control's negative permutation importance must not increase that of its column.
            control_importances = np.maximum(control_importances, 0).reshape(-1, active_count)
            importances[:active_count] -= control_importances.sum(axis=0)
            bag_importances[index] = importances
        return bag_importances

    def _create_bags(self, main_tasks: list[BinaryTask], tail_tasks: list[BinaryTask]) -> list[Bag]:
        task_count = len(main_tasks)
        row_count = max(sum(task.draw_rates.sum() for task in main_tasks) / task_count, 1)
        min_trees = constants.MIN_PERMUTATION_TREES if self.is_permutation else constants.MIN_TREES
        target_tree_count = constants.CELLS_PER_ROUND / (row_count * self.width)
        total_tree_count = self.tree_count or int(
            np.clip(target_tree_count, min_trees, constants.MAX_TREES)
        )
        total_tree_count = max(total_tree_count, task_count)
        max_bags = min(total_tree_count // constants.TREES_PER_BAG, constants.MAX_BAGS)
        bag_count = task_count * max(1, max_bags // task_count)
        tree_counts = [len(range(index, total_tree_count, bag_count)) for index in range(bag_count)]
        bags = [
            Bag(task, tree_count, tree_count / (total_tree_count * row_count), 1 / task_count)
            for task, tree_count in zip(cycle(main_tasks), tree_counts)
        ]
        tail_weight = constants.TAIL_WEIGHT / row_count
        return bags + [Bag(task, constants.TAIL_TREE_COUNT, tail_weight) for task in tail_tasks]

    def _fit_bag(
        self, columns: ShiftedColumns, bag: Bag, explored_count: int, rng: Generator
    ) -> Floats:
        """Grow the trees of ``bag``, and return each column's importance."""
        task, tree_count = bag.task, bag.tree_count
        bag_indices, oob_indices = task.sample_bag(rng)
        bag_indices = bag_indices[: self.max_rows]
        y = task.label[bag_indices]
        if not len(y) or y.min() == y.max():
            return np.zeros(len(columns.source_indices))

        # The level order is fitted to the labels of encoding_rows, so test_rows must be disjoint.
        encoding_indices = test_indices = oob_indices
        if self.is_permutation and self.is_categorical.any():
            encoding_indices, test_indices = oob_indices[::2], oob_indices[1::2]
        code_map = columns.build_code_map(
            task.row_indices[encoding_indices], task.label[encoding_indices], rng
        )
        # Each tree binarizes a continuous label at a different quantile, so only ranks matter.
        offsets = (np.arange(tree_count) + rng.random()) / tree_count - 0.5
        ranks = ((0.5 + offsets * constants.LABEL_QUANTILE_RANGE) * len(y)).astype(int)
        thresholds = np.minimum(np.sort(y, kind="stable")[rng.permutation(ranks)], y.max() - 1)
        target_depth = np.log2(len(y) / constants.ROWS_PER_LEAF)
        depth = self.max_depth or int(np.clip(target_depth, *constants.DEPTH_RANGE))
        x = columns.gather_rows(task.row_indices[bag_indices], code_map)
        explored_fraction = constants.EXPLORED_FRACTION
        if self.is_permutation:
            explored_fraction = constants.PERMUTATION_EXPLORED_FRACTION
        exploration = grower.ExplorationConfig(
            explored_count, int(explored_count * explored_fraction) + 1
        )
        trees, log_ratios = grower.grow_trees(x, y, thresholds, depth, exploration, rng, bag.prior)
        if not self.is_permutation:
            return log_ratios

        if task.is_tail:
            # The non-tail rows are consecutive, so adjacent rows mostly have the same label.
            test_indices = rng.permutation(test_indices)
        x = columns.gather_rows(task.row_indices[test_indices], code_map)
        losses = permutation.compute_losses(x, task.label[test_indices], thresholds, trees)
        return losses * len(y) / max(len(test_indices) * tree_count, 1)


def combine_level_importances(level_importances: list[Floats], active_count: int) -> Floats:
    """Return each column's maximum over the levels of importance / maximum shadow importance."""
    if len(level_importances) == 1:
        return level_importances[0]
    # The lower bound applies to a level at which no shadow has a positive importance.
    scales = [max(x[active_count:].max(), 1e-6 * x.max(), 0) or 1 for x in level_importances]
    return (np.array(level_importances) / np.array(scales, dtype=float)[:, None]).max(axis=0)

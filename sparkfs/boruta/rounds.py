"""Run Boruta's rounds, for BorutaSelector and SequentialFeatureSelector's stopping criterion.

`ForestRoundRunner` encodes the rows once into n cached row samples, and round r reads sample r mod
n. With more cores than samples, each sample is replicated under the keys sample index + n * replica
index, and its rounds and bags are distributed over the replicas.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

import numpy as np

from sparkfs._core.arrays import Floats, Ints, hash_keys
from sparkfs._core.collection import Pairs, PartitionedCollection
from sparkfs._data.batch import Batch
from sparkfs._data.label import infer_target
from sparkfs._data.label_codes import ClassTarget
from sparkfs._data.table import Table
from sparkfs._models.tree.binning import BinMapper
from sparkfs._spark.context import Progress
from sparkfs._spark.partitions import join_and_cache
from sparkfs._validation.scorer import Subset
from sparkfs.boruta.binomial_test import TENTATIVE_CODE, BorutaTest
from sparkfs.boruta.forest import BorutaForest, combine_level_importances
from sparkfs.boruta.group_importances import compute_group_importances
from sparkfs.boruta.observations import RowPreprocessor
from sparkfs.boruta.row_samples import RowSample, RowSamplePlan
from sparkfs.boruta.time_shadows import Timeline

MAX_ROWS_PER_TREE = 150_000
DRIVER_BYTES_PER_SLOT = 40_000
"""The size of a slot's binning sample and importances."""

_ROW_BYTES, _TIME_BYTES = 32, 40
"""The bytes per row for the label, key, weight and group, and for the timelines."""

_MAX_ROWS_PER_GROUP = 1000
_SAMPLING_TASK_BYTES = 64 << 20

type _PreparedSample = tuple[RowSample, list[Timeline]]


class ForestRoundRunner:
    def __init__(
        self, table: Table, preprocessor: RowPreprocessor, forest: BorutaForest, max_rounds: int
    ) -> None:
        low, high = table.statistics.slot_ranges.low, table.statistics.slot_ranges.high
        bin_mapper = BinMapper.fit(table.column_samples, low, high, forest.is_categorical)

        def encode_batch(key: int, batch: Batch) -> Pairs[RowSample]:
            if len(rows := preprocessor.transform(batch)):
                codes = bin_mapper.encode(rows.values)
                label = preprocessor.target.encode_label(rows.label)
                group_keys, times = rows.roles.get("group"), rows.roles.get("time")
                yield key, RowSample(codes, label, rows.keys, rows.weights, group_keys, times)

        table.context.progress.report_status("encoding the rows")
        encoded_rows = table.batches.flat_map(encode_batch)
        class_counts = preprocessor.count_class_rows(table)
        if "group" not in table.input_spec.roles or table.row_cache.group_count == table.row_count:
            self._level_runners = [
                _LevelRunner(table, encoded_rows, class_counts, forest, max_rounds)
            ]
            return
        encoded_rows = encoded_rows.cache()
        sampled_rows, sampled_counts = _sample_groups(
            table, encoded_rows, forest, len(class_counts)
        )
        between_forest = replace(forest, level="between groups")
        within_forest = replace(forest, level="within groups")
        self._level_runners = [
            _LevelRunner(table, sampled_rows, sampled_counts, between_forest, max_rounds),
            _LevelRunner(table, encoded_rows, class_counts, within_forest, max_rounds),
        ]

    def run(self, active_indices: Ints, round_range: range) -> Iterator[Floats]:
        """Yield each round's importances: those of ``active_indices``, then of the shadows."""
        iterators = [runner.run(active_indices, round_range) for runner in self._level_runners]
        for level_importances in zip(*iterators, strict=True):
            yield combine_level_importances(list(level_importances), len(active_indices))


def _sample_groups(
    table: Table,
    encoded_rows: PartitionedCollection[RowSample],
    forest: BorutaForest,
    class_count: int,
) -> tuple[PartitionedCollection[RowSample], Ints]:
    """Return a random sample of each group's rows, and its class counts.

    Either the sample fits in one `RowSample`, or it has one row per group. So no class is
    undersampled before a group's row is chosen, which would bias large groups toward the other
    class.
    """
    width = table.layout.width
    max_rows = forest.sample_size
    rows_per_group = int(np.clip(max_rows // table.row_cache.group_count, 1, _MAX_ROWS_PER_GROUP))
    min_tasks = table.row_count * (width + _ROW_BYTES) // _SAMPLING_TASK_BYTES + 1
    task_count = min(max(min_tasks, table.context.core_count), table.context.max_tasks)

    def route_groups(_: int, row_sample: RowSample) -> Pairs[RowSample]:
        group_sample = RowSample.sample_groups([row_sample], rows_per_group)
        task_ids = np.asarray(group_sample.group_keys) % np.uint64(task_count)
        return (
            (k, group_sample.take(np.flatnonzero(task_ids == k)))
            for k in np.unique(task_ids).tolist()
        )

    def merge_samples(subsets: Iterator[RowSample]) -> RowSample:
        group_sample = RowSample.sample_groups(subsets, rows_per_group)
        # The sample has each group's lowest keys, which depend on the group size, so rehash them.
        return replace(group_sample, keys=hash_keys(group_sample.keys, 0))

    def count_classes(row_sample: RowSample) -> Ints:
        return np.bincount(row_sample.label * (class_count > 1), minlength=class_count)

    samples = (
        encoded_rows.flat_map(route_groups).group_by_key(task_count).map(merge_samples).cache()
    )
    return samples, samples.sum(count_classes)


class _LevelRunner:
    """Caches the row samples of one `BorutaForest.level`, and runs rounds on them."""

    def __init__(
        self,
        table: Table,
        encoded_rows: PartitionedCollection[RowSample],
        class_counts: Ints,
        forest: BorutaForest,
        max_rounds: int,
    ) -> None:
        self._forest, self._context = forest, table.context
        plan = RowSamplePlan.from_counts(class_counts, forest.sample_size, max_rounds)
        self._sample_count = plan.sample_count
        self._replica_count = max(1, self._context.core_count // plan.sample_count)

        def build_sample(subsets: list[RowSample]) -> _PreparedSample:
            row_sample = RowSample.concatenate(subsets)
            return row_sample, forest.build_timelines(row_sample)

        chunks = encoded_rows.flat_map(lambda _, chunk: plan.split(chunk))
        has_time = "time" in table.input_spec.roles
        row_bytes = table.layout.width + _ROW_BYTES + _TIME_BYTES * has_time
        total_bytes = (
            plan.sample_count * int(np.sum(class_counts / plan.partition_counts)) * row_bytes
        )
        self._row_samples = join_and_cache(
            table.context, chunks, build_sample, plan.sample_count, self._replica_count, total_bytes
        )

    def run(self, active_indices: Ints, round_range: range) -> Iterator[Floats]:
        forest, schedule = self._forest, self._schedule_rounds(round_range)

        def fit_bags(key: int, prepared_sample: _PreparedSample) -> Pairs[dict[int, Floats]]:
            row_sample, timelines = prepared_sample
            for round_index, bag_slice in schedule[key]:
                importances = forest.compute_importances(
                    row_sample, active_indices, round_index, bag_slice, timelines
                )
                yield round_index, importances

        importances_by_round: dict[int, dict[int, Floats]] = {index: {} for index in round_range}
        results = self._row_samples.select(schedule.keys()).flat_map(fit_bags).collect()
        for round_index, task_importances in results:
            importances_by_round[round_index] |= task_importances
        for bag_importances in importances_by_round.values():
            # Sum in bag order, so that rounding does not depend on the schedule.
            yield np.sum([bag_importances[index] for index in sorted(bag_importances)], axis=0)

    def _schedule_rounds(self, round_range: range) -> dict[int, list[tuple[int, slice]]]:
        """Return the (round index, bag slice) pairs to run under each key of the row samples."""
        schedule: dict[int, list[tuple[int, slice]]] = {}
        sample_count, replica_count = self._sample_count, self._replica_count
        for sample_index in range(sample_count):
            round_indices = [r for r in round_range if r % sample_count == sample_index]
            step = max(1, replica_count // max(len(round_indices), 1))
            round_slices = [
                (r, slice(start, None, step)) for start in range(step) for r in round_indices
            ]
            for replica_index in range(min(replica_count, len(round_slices))):
                schedule[sample_index + sample_count * replica_index] = round_slices[
                    replica_index::replica_count
                ]
        return schedule


class RoundRunner(Protocol):
    def run(self, active_indices: Ints, round_range: range) -> Iterator[Floats]: ...


def run_rounds(
    progress: Progress,
    runner: RoundRunner,
    test: BorutaTest,
    group_by_slot: Ints,
    tail_factor: float = 1.0,
) -> None:
    """Run batches of rounds with ``runner``, and record them in ``test`` until it is finished.

    ``test`` decides feature groups. Each batch uses the slots of those that are active at its
    start.
    """
    count_round = progress.create_counter(test.max_rounds, "rounds")
    for round_range in test.generate_batches():
        active_ids = test.active_indices
        slot_indices = np.flatnonzero(np.isin(group_by_slot, active_ids))
        tentative_count = np.sum(test.decisions == TENTATIVE_CODE)
        status = (
            f"rounds {round_range.start + 1} to {round_range.stop}, {tentative_count} tentative"
        )
        progress.report_status(status)
        for importances in runner.run(slot_indices, round_range):
            group_importances = compute_group_importances(
                importances, group_by_slot[slot_indices], tail_factor
            )
            test.record_round(active_ids, group_importances)
            count_round()
            if test.is_finished:
                break
    progress.remove_counter("rounds")


def find_relevant_candidates(table: Table, is_classification: bool) -> Subset:
    """Return the feature groups that BorutaSelector selects under its default Params."""
    table.context.progress.report_status("comparing the candidates with shuffled copies")
    target = infer_target(table, "categorical" if is_classification else "continuous")
    groups = table.input_spec.feature_groups
    forest = create_default_forest(table, len(target) if isinstance(target, ClassTarget) else 0)
    test = BorutaTest(len(groups))
    runner = ForestRoundRunner(table, RowPreprocessor.fit(table, target), forest, test.max_rounds)
    run_rounds(table.context.progress, runner, test, groups.slot_ids)
    return frozenset(np.flatnonzero(test.resolve_tentative()).tolist())


def estimate_relevance_bytes(table: Table) -> int:
    """Estimate the memory that `find_relevant_candidates` uses on the driver's host."""
    task_bytes = create_default_forest(table, class_count=0).estimate_bytes(table.row_count)
    return DRIVER_BYTES_PER_SLOT * table.layout.width + table.context.is_colocated * task_bytes


def create_default_forest(table: Table, class_count: int) -> BorutaForest:
    """Return the built-in forest under BorutaSelector's default Params."""
    return BorutaForest(
        is_categorical=np.isin(np.arange(table.layout.width), table.layout.categorical_slots),
        class_count=class_count,
        max_rows=MAX_ROWS_PER_TREE,
        seed=table.seed % 2**64,
        row_count=table.row_count,
    )

"""Finds identical rows by their keys, and assigns each a duplicate index.

Identical rows have the same ``key``, and the column ``duplicate_index`` indexes them from 0. They
are interchangeable, so the order is irrelevant. If a key repeats, ``duplicate_count`` has each
key's row count.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sparkfs._core.arrays import Ints, rank_within_groups
from sparkfs._core.collection import Pairs, PartitionedCollection
from sparkfs._data import record_batches
from sparkfs._data.ingestion import ROLES_KEY, ROWS_KEY
from sparkfs._spark.partitions import ExecutorCollection

_KEYS_PER_TASK = 1 << 21


class _PartitionCounts(NamedTuple):
    """Distinct values and their row counts in one chunk of a partition."""

    partition_id: int
    values: Ints
    row_counts: Ints


class _DuplicateRanges(NamedTuple):
    """For each repeated key in one partition: its first duplicate index and total row count."""

    keys: Ints
    start_indices: Ints
    row_counts: Ints


def count_distinct_hashes(
    role_batches: PartitionedCollection[pa.RecordBatch], column: str, row_count: int
) -> int:
    """Count the distinct values in `column`, which holds hashes."""

    def count_hashes(partial_counts: Iterator[_PartitionCounts]) -> int:
        hashes = np.sort(np.concatenate([counts.values for counts in partial_counts]))
        return 1 + int(np.count_nonzero(hashes[1:] != hashes[:-1]))

    return _shuffle_value_counts(role_batches, column, row_count).sum(count_hashes)


def add_duplicate_index_locally(rows: pa.RecordBatch) -> pa.RecordBatch:
    """Add the duplicate index and count to a whole table sorted by key, if any key repeats."""
    keys = rows["key"].to_numpy()
    if (keys[1:] != keys[:-1]).all():
        return rows
    run_offsets = np.searchsorted(keys, keys)
    duplicate_indices = np.arange(len(keys)) - run_offsets
    repeat_counts = np.bincount(run_offsets)[run_offsets]
    return record_batches.set_columns(
        rows, {"duplicate_index": duplicate_indices, "duplicate_count": repeat_counts}
    )


def add_duplicate_index(
    pass_output: ExecutorCollection[Any], row_count: int
) -> PartitionedCollection[pa.RecordBatch]:
    """Return the batches cached by the first pass, with the duplicate index and count set.

    Sorting by key would send all duplicates of a row to one task. So only the key counts are
    shuffled, and each partition receives the first duplicate index of each of its keys.
    """
    batches, role_batches = (
        pass_output.select([key]).key_by_partition() for key in (ROWS_KEY, ROLES_KEY)
    )
    partial_counts = _shuffle_value_counts(role_batches, "key", row_count)
    duplicate_ranges = partial_counts.flat_map(
        lambda _, group: _assign_duplicate_ranges(list(group))
    )
    return batches.cogroup(duplicate_ranges).flat_map(_index_partition)


def _shuffle_value_counts(
    role_batches: PartitionedCollection[pa.RecordBatch], column: str, row_count: int
) -> PartitionedCollection[Iterator[_PartitionCounts]]:
    """Send a value's counts to one task. Their ``partition_id`` is the key in `role_batches`."""
    task_count = row_count // _KEYS_PER_TASK + 1

    def route_counts(pairs: Pairs[pa.RecordBatch]) -> Pairs[_PartitionCounts]:
        for partition_id, run in itertools.groupby(pairs, key=lambda pair: pair[0]):
            for chunk in record_batches.coalesce_rows(batch.select([column]) for _, batch in run):
                values, row_counts = np.unique(chunk[column].to_numpy(), return_counts=True)
                for task_id, indices in _iterate_group_indices(values % task_count):
                    yield (
                        task_id,
                        _PartitionCounts(partition_id, values[indices], row_counts[indices]),
                    )

    return role_batches.transform(route_counts).group_by_key(task_count)


def _assign_duplicate_ranges(partial_counts: list[_PartitionCounts]) -> Pairs[_DuplicateRanges]:
    partition_ids = np.concatenate(
        [np.full(len(entry.values), entry.partition_id) for entry in partial_counts]
    )
    keys, row_counts = (np.concatenate([counts[i] for counts in partial_counts]) for i in (1, 2))
    order = np.lexsort((partition_ids, keys))
    partition_ids, keys, row_counts = partition_ids[order], keys[order], row_counts[order]

    is_new_key = np.r_[True, keys[1:] != keys[:-1]]
    key_offsets, key_indices = np.flatnonzero(is_new_key), np.cumsum(is_new_key) - 1
    prefix_sums = np.cumsum(row_counts) - row_counts
    offsets = prefix_sums - prefix_sums[key_offsets][key_indices]
    repeat_counts = np.add.reduceat(row_counts, key_offsets)[key_indices]
    is_new_partition = is_new_key | np.r_[True, partition_ids[1:] != partition_ids[:-1]]
    range_offsets = np.flatnonzero(is_new_partition & (repeat_counts > 1))
    for partition_id, indices in _iterate_group_indices(partition_ids[range_offsets]):
        entry_indices = range_offsets[indices]
        yield (
            partition_id,
            _DuplicateRanges(
                keys[entry_indices], offsets[entry_indices], repeat_counts[entry_indices]
            ),
        )


def _index_partition(partition_id: int, entries: Iterator[Any]) -> Pairs[pa.RecordBatch]:
    """Index one partition. `entries` yields its `_DuplicateRanges`, then its record batches."""
    # No key is negative, so the first entry is a sentinel for every unique row.
    ranges = [_DuplicateRanges(*np.array([[-1], [0], [1]]))]
    while isinstance(entry := next(entries), _DuplicateRanges):
        ranges.append(entry)
    range_matrix = np.hstack(ranges)
    duplicate_keys, next_indices, repeat_counts = range_matrix[:, np.argsort(range_matrix[0])]

    for record_batch in itertools.chain([entry], entries):
        keys = record_batch["key"].to_numpy()
        range_ids = np.searchsorted(duplicate_keys, keys, "right") - 1
        range_ids[duplicate_keys[range_ids] != keys] = 0
        ranks = rank_within_groups(keys, np.arange(len(keys)))[1]
        columns = {
            "duplicate_index": next_indices[range_ids] + ranks,
            "duplicate_count": repeat_counts[range_ids],
        }
        np.add.at(next_indices, range_ids[range_ids > 0], 1)
        yield partition_id, record_batches.set_columns(record_batch, columns)


def _iterate_group_indices(group_ids: Ints) -> Iterator[tuple[int, Ints]]:
    """Yield each distinct id, a small non-negative integer, with its indices in `group_ids`."""
    group_sizes, order = np.bincount(group_ids), np.argsort(group_ids, kind="stable")
    for group_id, indices in enumerate(np.split(order, np.cumsum(group_sizes)[:-1])):
        if len(indices):
            yield group_id, indices

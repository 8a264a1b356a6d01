"""A partitioned collection of (integer key, value) pairs, and its in-process form.

An algorithm written against `PartitionedCollection` runs unchanged on the driver's threads or,
through `ExecutorCollection`, on executors. Operations are lazy until `cache` or `collect`.

A task may run twice, and must then yield pairs that pickle to the same bytes: no unseeded random
numbers, no sets, and no uninitialized elements of ``np.empty``.
"""

import functools
import math
import operator
import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from threadpoolctl import ThreadpoolController

from sparkfs._core.cancellation import iterate_until_cancelled, map_in_threads

type Pairs[T] = Iterable[tuple[int, T]]

_DIRECT_MERGE_BYTES = 64 << 20
_MAX_STATES_PER_TASK = 64
_MAX_BYTES_PER_TASK = 64 << 20


class PartitionedCollection[T](ABC):
    """Pairs of an integer key and a value of type ``T``. One task processes each partition."""

    partition_count: int
    """The maximum number of tasks that read the collection."""

    core_count: int
    """The number of tasks that can run concurrently."""

    @abstractmethod
    def transform[U](self, function: Callable[[Pairs[T]], Pairs[U]]) -> PartitionedCollection[U]:
        """Apply ``function`` to the pairs of each partition."""

    @abstractmethod
    def group_by_key(self, partition_count: int) -> PartitionedCollection[Iterator[T]]:
        """Return one pair per key, with all of its values, in partition ``key % partition_count``.

        The values are ordered by source partition and then by creation, so their sum is
        deterministic. They can be iterated once, and only before advancing to the next pair.
        """

    def coalesce(self, partition_count: int) -> PartitionedCollection[T]:
        """Compute the pairs with the current parallelism, then move them to fewer partitions."""
        return self

    def repartition(self, partition_count: int) -> PartitionedCollection[T]:
        """Distribute the pairs over ``partition_count`` partitions."""
        return self

    @abstractmethod
    def select(self, keys: Collection[int]) -> PartitionedCollection[T]:
        """Return the pairs with ``keys``. A cached collection does not read the others."""

    @abstractmethod
    def cache(self) -> PartitionedCollection[T]:
        """Cache the computed pairs until the fit ends."""

    @abstractmethod
    def collect(self, nbytes: int = 0) -> list[tuple[int, T]]:
        """Return all pairs. ``nbytes`` estimates their total size, and affects only speed."""

    def flat_map[U](self, function: Callable[[int, T], Pairs[U]]) -> PartitionedCollection[U]:
        return self.transform(lambda pairs: (item for pair in pairs for item in function(*pair)))

    def map[U](self, function: Callable[[T], U]) -> PartitionedCollection[U]:
        return self.flat_map(lambda key, value: [(key, function(value))])

    def aggregate(
        self,
        compute_states: Callable[[T], Pairs[Any]],
        nbytes: int = 0,
        finalize: Callable[[Any], Any] = lambda state: state,
    ) -> dict[int, Any]:
        """Apply ``compute_states`` to every value, and `merge` the states."""

        def sum_states(pairs: Pairs[T]) -> Pairs[Any]:
            return sum_by_key(s for _, value in pairs for s in compute_states(value)).items()

        return self.transform(sum_states).merge(nbytes, finalize)

    def merge(
        self, nbytes: int, finalize: Callable[[Any], Any] = lambda sum_: sum_
    ) -> dict[int, Any]:
        """Sum the values by key with ``+``, and apply ``finalize`` to each sum.

        ``nbytes`` estimates the size of one task's values. If the total over all tasks exceeds
        `_DIRECT_MERGE_BYTES`, a shuffle merges them, and only the final results are collected.
        """
        partial_sums: PartitionedCollection[Any] = self
        if self.partition_count * nbytes <= _DIRECT_MERGE_BYTES:
            return {
                key: finalize(state) for key, state in sum_by_key(partial_sums.collect()).items()
            }
        if self.core_count > _MAX_STATES_PER_TASK:
            # Merge in two levels, so that no task sums the states of all other tasks.
            coalesced_sums = partial_sums.coalesce(math.isqrt(self.partition_count))
            partial_sums = coalesced_sums.transform(lambda pairs: sum_by_key(pairs).items())
        # Spark holds several copies of a task's result in the heap, so its size is limited.
        task_count = max(min(self.core_count, nbytes >> 20), nbytes // _MAX_BYTES_PER_TASK, 1)
        groups = partial_sums.group_by_key(task_count)
        sums = groups.map(lambda states: finalize(functools.reduce(operator.add, states)))
        return dict(sums.collect(nbytes))

    def sum[U](self, compute_state: Callable[[T], U], nbytes: int = 0) -> U:
        """Return the sum of ``compute_state`` over all values."""
        return self.aggregate(lambda value: [(0, compute_state(value))], nbytes)[0]


def sum_by_key(states: Pairs[Any]) -> dict[int, Any]:
    sums: dict[int, Any] = {}
    for key, state in iterate_until_cancelled(states):
        sums[key] = sums[key] + state if key in sums else state
    return sums


def coalesce_batches[T, U](
    batches: Iterable[T],
    get_size: Callable[[T], tuple[int, int]],
    concatenate: Callable[[list[T]], U],
    max_bytes: int,
    min_rows: float = math.inf,
) -> Iterator[U]:
    """Concatenate consecutive batches until they reach `max_bytes` or `min_rows`.

    `get_size` returns a batch's row count and its size in bytes.
    """
    buffer: list[T] = []
    row_count = nbytes = 0
    for batch in batches:
        buffer.append(batch)
        batch_row_count, batch_bytes = get_size(batch)
        row_count, nbytes = row_count + batch_row_count, nbytes + batch_bytes
        if row_count >= min_rows or nbytes >= max_bytes:
            yield concatenate(buffer)
            buffer, row_count, nbytes = [], 0, 0
    if buffer:
        yield concatenate(buffer)


class DriverCollection[T](PartitionedCollection[T]):
    """A collection in the driver process, computed with one thread per partition."""

    def __init__(
        self,
        partition_pairs: Sequence[list[tuple[int, Any]]],
        core_count: int,
        compute: Callable[[Pairs[Any]], Pairs[T]] = iter,
    ) -> None:
        self._partitions, self._compute = partition_pairs, compute
        self.partition_count, self.core_count = len(partition_pairs), core_count

    @staticmethod
    def from_values[U](values: Iterable[U], core_count: int = 1) -> DriverCollection[U]:
        pairs = list(enumerate(values))
        partitions = [pairs[i::core_count] for i in range(min(core_count, len(pairs)))]
        return DriverCollection(partitions, core_count)

    def transform[U](self, function: Callable[[Pairs[T]], Pairs[U]]) -> PartitionedCollection[U]:
        return DriverCollection(
            self._partitions, self.core_count, lambda pairs: function(self._compute(pairs))
        )

    def group_by_key(self, partition_count: int) -> PartitionedCollection[Iterator[T]]:
        groups = defaultdict(list)
        for key, value in self.collect():
            groups[key].append(value)
        partition_pairs: list[list[tuple[int, list[T]]]] = [[] for _ in range(partition_count)]
        for key in sorted(groups):
            partition_pairs[key % partition_count].append((key, groups[key]))
        return DriverCollection[list[T]](partition_pairs, self.core_count).map(iter)

    def select(self, keys: Collection[int]) -> PartitionedCollection[T]:
        return self.transform(lambda pairs: (pair for pair in pairs if pair[0] in keys))

    def cache(self) -> PartitionedCollection[T]:
        return DriverCollection(self._compute_partitions(), self.core_count)

    def collect(self, nbytes: int = 0) -> list[tuple[int, T]]:
        return [pair for partition in self._compute_partitions() for pair in partition]

    def _compute_partitions(self) -> list[list[tuple[int, T]]]:
        def run_task(pairs: Pairs[Any]) -> list[tuple[int, T]]:
            return list(self._compute(iterate_until_cancelled(pairs)))

        if self.partition_count == 1:
            return [run_task(self._partitions[0])]
        # On two cores, three equal partitions finish sooner with three threads than with two.
        can_oversubscribe = 0 < self.partition_count < 2 * self.core_count
        thread_count = self.partition_count if can_oversubscribe else self.core_count
        with _limit_blas_threads():
            return map_in_threads(run_task, self._partitions, thread_count)


class _BlasThreadLimiter:
    """Limits BLAS to one thread while the collection's threads use all cores.

    The limit is process-wide, so concurrent fits share it and the last to finish restores it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reference_count = 0
        self._exit_stack = ExitStack()
        self._get_controller = functools.cache(ThreadpoolController)

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._reference_count:
                self._exit_stack.enter_context(
                    self._get_controller().limit(limits=1, user_api="blas")
                )
            self._reference_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._reference_count -= 1
                if not self._reference_count:
                    self._exit_stack.close()


_limit_blas_threads = _BlasThreadLimiter()

"""Serializes (key, value) pairs between Python stages: each value is pickled and segmented.

A segment is one small binary row. Spark ends an Arrow batch only between rows, so only small rows
keep a batch within the heap.

A pair's id combines its partition id and its index among that partition's pairs with the same key.
So a retried task writes the same rows, which Spark verifies by checksum, and sorting by id gives
shuffled values a deterministic order.

If the driver and all workers share a disk, a value can be stored in a file. Its only segment is
then a `_FileReference`, and the value bypasses the JVM.
"""

import itertools
import os
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import pyarrow as pa
from pyspark import TaskContext

from sparkfs._core.collection import Pairs, coalesce_batches
from sparkfs._spark.compat import freeze_worker_objects

SEGMENT_SCHEMA = "key long, pair_id long, segment_id long, data binary"
_SEGMENT_BYTES = 8 << 10
_BATCH_BYTES = 64 << 10
_MAX_SPOOL_MEMORY_BYTES = 64 << 20


@dataclass(frozen=True)
class _FileReference:
    """Unpickles as the value that is pickled at ``offset`` in ``path``."""

    path: str
    offset: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_pickle, (self.path, self.offset)


def _load_pickle(path: str, offset: int) -> Any:
    with open(path, "rb") as file:
        file.seek(offset)
        return pickle.load(file)


def _open_spool(directory: str | None) -> IO[bytes]:
    if directory is not None:
        return tempfile.NamedTemporaryFile(dir=directory, delete=False)
    temp_directory = os.environ.get("SPARK_LOCAL_DIRS", "").split(",")[0] or None
    return tempfile.SpooledTemporaryFile(_MAX_SPOOL_MEMORY_BYTES, dir=temp_directory)


def write_pairs(pairs: Pairs[Any], directory: str | None = None) -> Iterator[pa.RecordBatch]:
    """Serialize ``pairs``. With ``directory``, write values to a file that the caller deletes."""
    freeze_worker_objects()
    # Consume all input before emitting output: simultaneous bulk traffic in both directions can
    # deadlock the worker's socket.
    with _open_spool(directory) as spool:
        byte_ranges = []
        for key, value in pairs:
            start = spool.tell()
            pickle.dump(value, spool, protocol=5)
            byte_ranges.append((key, start, spool.tell() - start))
        spool.seek(0)
        if directory is None:
            pickled_pairs = ((key, spool.read(size)) for key, _, size in byte_ranges)
        else:
            pickled_pairs = (
                (k, pickle.dumps(_FileReference(spool.name, i))) for k, i, _ in byte_ranges
            )
        yield from _iterate_segment_batches(pickled_pairs)


def _iterate_segment_batches(pickled_pairs: Pairs[bytes]) -> Iterator[pa.RecordBatch]:
    """Yield batches of segments. Each ends after the pair that reaches `_BATCH_BYTES`."""
    task_context: Any = TaskContext.get()
    id_counters = defaultdict[int, Iterator[int]](
        lambda: itertools.count(task_context.partitionId() << 32)
    )
    records = ((key, next(id_counters[key]), data) for key, data in pickled_pairs)
    return coalesce_batches(
        records, lambda record: (1, len(record[2])), _build_segment_batch, _BATCH_BYTES
    )


def _build_segment_batch(records: list[tuple[int, int, bytes]]) -> pa.RecordBatch:
    keys, pair_ids, sizes = np.array(
        [(key, pair_id, len(data)) for key, pair_id, data in records], dtype=np.int64
    ).T
    segment_counts = -(-sizes // _SEGMENT_BYTES)
    pair_indices = np.repeat(np.arange(len(sizes)), segment_counts)
    segment_ids = (
        np.arange(len(pair_indices)) - (np.cumsum(segment_counts) - segment_counts)[pair_indices]
    )
    offsets = np.append(
        (np.cumsum(sizes) - sizes)[pair_indices] + segment_ids * _SEGMENT_BYTES, sizes.sum()
    )
    buffers = offsets.astype(np.int32), b"".join(data for _, _, data in records)
    data = pa.Array.from_buffers(
        pa.binary(), len(pair_indices), [None, *map(pa.py_buffer, buffers)]
    )
    columns = {
        "key": keys[pair_indices],
        "pair_id": pair_ids[pair_indices],
        "segment_id": segment_ids,
        "data": data,
    }
    return pa.RecordBatch.from_pydict(columns)


def read_pairs(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[int, Any]]:
    key, chunks = 0, list[pa.Buffer]()
    for run_key, is_first, data in (run for b in batches if b.num_rows for run in _iterate_runs(b)):
        if is_first and chunks:
            yield key, pickle.loads(b"".join(chunks))
            chunks = []
        key = run_key
        chunks.append(data)
    if chunks:
        yield key, pickle.loads(b"".join(chunks))


def _iterate_runs(batch: pa.RecordBatch) -> Iterator[tuple[int, bool, pa.Buffer]]:
    """Yield the key, whether it starts in ``batch``, and the bytes in ``batch`` of each pair."""
    is_first, data = batch["segment_id"].to_numpy() == 0, batch["data"].cast(pa.large_binary())
    _, offset_buffer, data_buffer = data.buffers()
    byte_offsets = np.frombuffer(offset_buffer, np.int64)[data.offset :]
    for start, stop in itertools.pairwise([0, *np.flatnonzero(is_first[1:]) + 1, len(is_first)]):
        yield (
            batch["key"][start].as_py(),
            is_first[start],
            data_buffer[byte_offsets[start] : byte_offsets[stop]],
        )


def read_groups(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[int, Iterator[Any]]]:
    for key, run in itertools.groupby(read_pairs(batches), key=lambda pair: pair[0]):
        yield key, (value for _, value in run)

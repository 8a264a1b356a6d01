"""Rejects a fit whose estimated memory exceeds that of the driver or of an executor."""

import math
import os
from contextlib import suppress
from pathlib import Path

from sparkfs._log import format_bytes
from sparkfs._spark.context import FitContext
from sparkfs._spark.partitions import ExecutorCollection

_CGROUP_LIMIT_PATHS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

_MIN_WORKER_BYTES = 600_000_000
"""The documented minimum for a Python worker. Smaller tasks skip the job that checks memory."""


def check_driver_memory(bytes_by_hint: dict[str, int]) -> float:
    """Return the driver's remaining bytes. Raise if the sum of ``bytes_by_hint`` exceeds its limit.

    Each key is a hint on how to reduce its value. The error includes that of the largest value.
    """
    if (required_bytes := sum(bytes_by_hint.values())) <= (max_bytes := get_memory_limit()):
        return max_bytes - required_bytes
    hint = max(bytes_by_hint, key=bytes_by_hint.__getitem__)
    raise ValueError(
        f"This search would need about {format_bytes(required_bytes)} of memory in the driver's "
        f"Python process, but its machine or container has {format_bytes(max_bytes)}. Reduce the "
        f"number of candidates, or {hint}."
    )


def check_task_memory(context: FitContext, task_bytes: int, hint: str) -> None:
    """Raise unless one task of ``task_bytes`` fits on each machine that runs tasks."""
    if context.is_colocated:
        max_bytes = get_memory_limit()
    elif task_bytes > _MIN_WORKER_BYTES:
        id_frame = context.spark.range(context.core_count, numPartitions=context.core_count)
        tasks = ExecutorCollection.from_frame(context, id_frame, context.core_count)
        memory_limits = tasks.map(lambda _: get_memory_limit())
        max_bytes = min(value for _, value in memory_limits.collect())
    else:
        return
    if task_bytes > max_bytes:
        raise ValueError(
            f"One fit of the trees would need up to {format_bytes(task_bytes)} of memory, but the "
            f"machine or container that runs it has {format_bytes(max_bytes)}. Reduce the number "
            "of "
            f"candidates, or {hint}."
        )


def get_memory_limit() -> float:
    """Return the lower of the physical and cgroup memory in bytes, or infinity if unknown."""
    limits = [math.inf]
    with suppress(AttributeError, ValueError):  # Windows has no sysconf.
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CGROUP_LIMIT_PATHS:
        with suppress(OSError, ValueError):  # Without a limit, the file contains "max".
            limits.append(int(Path(path).read_text()))
    return min(limits)

"""The context of one fit: its session, parallelism and size limits, and progress reporting."""

import itertools
import logging
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from pyspark.sql import SparkSession
lazy from pyspark import SparkFiles  # The client package for Connect lacks it.

from sparkfs._log import logger
from sparkfs._progress import show_progress
from sparkfs._spark.caching import TEMP_DFS_PATH_KEY, ResourceScope
from sparkfs._spark.compat import check_pandas_and_arrow, is_connect
from sparkfs._spark.errors import CleanupStack
from sparkfs._spark.settings import is_enabled, read_context_setting, read_setting

MAX_DRIVER_BYTES_KEY = "spark.sparkfs.maxDriverBytes"
MLLIB_PARTITION_BYTES = 32 << 20
_DEFAULT_DRIVER_BYTES = 64 << 20
_MAX_DRIVER_THREADS = 8
_JOB_DESCRIPTION_KEY = "spark.job.description"

# A cluster may scale up during a job, so `max_tasks` has this lower bound at any size.
_MIN_CLUSTER_TASKS = 512

_is_input_small = ContextVar("is_input_small", default=False)


class Progress(CleanupStack):
    """Reports a fit's status, and tags its jobs so that they can be canceled."""

    def __init__(self, spark: SparkSession, fit_name: str) -> None:
        super().__init__()
        self._spark, self._fit_name, self._tag = spark, fit_name, f"sparkfs-{uuid.uuid4().hex}"
        spark_context: Any = None if is_connect(spark) else spark.sparkContext
        self._spark_context = spark_context
        if spark_context:
            description = spark_context.getLocalProperty(_JOB_DESCRIPTION_KEY)
            self.callback(spark_context.setLocalProperty, _JOB_DESCRIPTION_KEY, description)
            spark_context.addJobTag(self._tag)
            self.callback(spark_context.removeJobTag, self._tag)
        else:
            spark.addTag(self._tag)
            self.callback(spark.removeTag, self._tag)
        self._line = self.enter_context(show_progress(fit_name))

    def __exit__(self, *exc_info: Any) -> None:
        if exc_info[0] is not None:
            # Ctrl-C interrupts only Python. The jobs would continue, and repopulate the caches.
            self.callback(self.cancel_jobs)
        super().__exit__(*exc_info)

    def report_status(self, status: str) -> None:
        """Report the next step in the log, the progress line and the Spark UI."""
        logger.log(self._line.log_level, "%s: %s", self._fit_name, status)
        self._line.status = status
        if self._spark_context is not None:
            self._spark_context.setJobDescription(f"{self._fit_name}: {status}")

    @contextmanager
    def demote_statuses(self) -> Iterator[None]:
        """Log statuses at level DEBUG, also those of nested fits, to avoid repeated lines."""
        previous_level, self._line.log_level = self._line.log_level, logging.DEBUG
        try:
            yield
        finally:
            self._line.log_level = previous_level

    def create_counter(self, max_count: int, unit: str) -> Callable[[], None]:
        """Return a function that counts one more ``unit``, a plural, in the progress line."""
        counts = itertools.count(1)

        def increment_count() -> None:
            count = next(counts)
            self._line.counters[unit] = count, max(count, max_count)

        return increment_count

    def remove_counter(self, unit: str) -> None:
        self._line.counters.pop(unit, None)

    def cancel_jobs(self) -> None:
        if self._spark_context is not None:
            self._spark_context.cancelJobsWithTag(self._tag)
        else:
            self._spark.interruptTag(self._tag)


class FitContext:
    """The session, with the limits that determine where a pass runs and its task count."""

    def __init__(self, spark: SparkSession, resources: ResourceScope, progress: Progress) -> None:
        self.spark, self.resources, self.progress = spark, resources, progress
        master = read_context_setting(spark, "spark.master") or ""

        self.is_local = master == "local" or master.startswith("local[")
        self.is_colocated = self.is_local and not is_connect(spark)
        """Whether the tasks share this process's machine, and so its memory."""
        if not is_connect(spark):
            self.core_count = spark.sparkContext.defaultParallelism
        else:
            # Connect does not expose the core count, but `range` has one partition per core.
            probe = spark.range(1 << 16).selectExpr("spark_partition_id() AS id")
            self.core_count = probe.selectExpr("max(id) + 1").collect()[0][0]
        # A Python task has a fixed overhead and returns a state, so fewer tasks are faster. But
        # partitions are skewed (a file's later splits are often empty), so allow several per core.
        self.max_tasks = max(4 * self.core_count, 0 if self.is_local else _MIN_CLUSTER_TASKS)
        self.driver_thread_count = min(self.core_count, os.cpu_count() or 1, _MAX_DRIVER_THREADS)

        byte_limit = read_setting(spark, MAX_DRIVER_BYTES_KEY) or str(_DEFAULT_DRIVER_BYTES)
        if not byte_limit.isdecimal():
            raise ValueError(
                f"{MAX_DRIVER_BYTES_KEY} is {byte_limit!r}. Set it to a number of bytes."
            )
        self.max_driver_bytes = int(byte_limit)
        self.is_input_small = _is_input_small.get()
        self.shared_directory = _get_shared_directory(spark) if self.is_local else None


def _get_shared_directory(spark: SparkSession) -> str | None:
    """Return a directory under ``spark.local.dir`` that Spark deletes when it stops.

    Return None on Connect, with I/O encryption, or if ``SPARKML_TEMP_DFS_PATH`` is set.
    """
    if is_connect(spark) or os.environ.get(TEMP_DFS_PATH_KEY):
        return None
    if is_enabled(read_context_setting(spark, "spark.io.encryption.enabled")):
        return None
    directory = SparkFiles.getRootDirectory()
    # It is empty between fits, so a temporary-file cleanup may have removed it.
    os.makedirs(directory, mode=0o700, exist_ok=True)
    return directory


@contextmanager
def assume_small_input() -> Iterator[None]:
    """Make fits collect their input without Python workers, which take seconds to start.

    The caller guarantees that the input is cached and within ``spark.sparkfs.maxDriverBytes``.
    """
    token = _is_input_small.set(True)
    try:
        yield
    finally:
        _is_input_small.reset(token)


@contextmanager
def open_fit_context(spark: SparkSession, fit_name: str) -> Iterator[FitContext]:
    """Yield the context of the fit ``fit_name``, which labels its jobs and its progress line.

    On exit, release the fit's caches, and restore the session's settings and job labels.
    """
    check_pandas_and_arrow()
    with ResourceScope(spark) as resources, Progress(spark, fit_name) as progress:
        yield FitContext(spark, resources, progress)

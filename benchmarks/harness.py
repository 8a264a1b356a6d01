"""The Spark session, the timer and the results file of the benchmarks."""

import ctypes
import gc
import json
import math
import os
import re
import statistics
import tempfile
import threading
import time
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pyarrow as pa

from benchmarks.workloads import CACHE_DIRECTORY
from tests.servers import ENVIRONMENT, link_spark_home, open_spark_session

RESULTS_PATH = CACHE_DIRECTORY / "results.json"
MASTER_BY_ENVIRONMENT = {
    "local": "local[2]",
    "cold": "local[2]",
    "Connect": "local[2]",
    "1 executor": "local-cluster[1,1,6144]",
    "2 executors": "local-cluster[2,1,6144]",
    "event log": "local-cluster[2,1,6144]",
}
PLANNED_CORE_COUNT = 64
"""The default parallelism of the environment "event log", which has two cores."""

_POLL_SECONDS, _POLLS_PER_SCAN = 0.1, 5
"""The memory polling interval, and the polls between the costlier scans for new workers."""


@contextmanager
def open_session(environment):
    """Yield a session in a new JVM. If ``environment`` is "cold", numba's cache is empty too."""
    settings = {
        "spark.master": MASTER_BY_ENVIRONMENT[environment],
        "spark.driver.memory": "6g",
        "spark.executor.memory": "6g",
        "spark.ui.showConsoleProgress": "false",
    }
    if environment == "1 executor" and hasattr(os, "sched_setaffinity"):
        # Pin to one core. Otherwise the JVM and the Python worker use both, as two executors do.
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    with tempfile.TemporaryDirectory() as directory:
        home = link_spark_home(Path(directory))
        os.environ.update(ENVIRONMENT, SPARK_HOME=directory)
        if environment == "cold":
            os.environ["NUMBA_CACHE_DIR"] = str(home / "numba")
        if environment == "event log":
            (home / "events").mkdir()
            settings |= {
                "spark.default.parallelism": str(PLANNED_CORE_COUNT),
                "spark.eventLog.enabled": "true",
                "spark.eventLog.dir": (home / "events").as_uri(),
                "spark.eventLog.compress": "false",
                "spark.eventLog.rolling.enabled": "false",
            }
        # Spark recommends this. Without it, MLlib's correlations take twice as long. Only the JVM
        # inherits the variable.
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        with open_spark_session(settings, home, connect=environment == "Connect") as spark:
            del os.environ["OPENBLAS_NUM_THREADS"]
            yield spark


def load_results():
    return json.loads(RESULTS_PATH.read_text()) if RESULTS_PATH.exists() else {}


class Benchmark:
    def __init__(self, spark, pattern, environment="local"):
        self.spark, self._pattern, self.environment = spark, pattern, environment
        self.failed_names = []

    def is_selected(self, name):
        return re.search(self._pattern, name) is not None

    def read_table(self, path):
        return self.spark.read.parquet(path)

    def time_case(
        self, name, action, run_count=3, warm_up=True, scale=1.0, note=lambda result: "", **fields
    ):
        """Record the median time of ``run_count`` calls of ``action``, multiplied by ``scale``.

        ``scale`` extrapolates from a partial workload. ``note`` formats the last call's result, and
        ``fields`` are stored with the time.
        """
        if not self.is_selected(name):
            return
        with self.record_errors(name, **fields):
            if warm_up:
                action()
            seconds = []
            with _measure_usage() as usage:
                for _ in range(run_count):
                    start = time.perf_counter()
                    result = action()
                    seconds.append(time.perf_counter() - start)
            usage["cpu_seconds"] = round(scale * usage["cpu_seconds"] / run_count, 2)
            self.record_result(
                name, scale * statistics.median(seconds), note(result), **usage, **fields
            )

    @contextmanager
    def record_errors(self, name, **fields):
        """Record an exception in the ``with`` body as the result of case ``name``, and continue."""
        try:
            yield
        except Exception as error:
            traceback.print_exc(limit=-3, chain=False)
            self.failed_names.append(name)
            self.record_result(name, math.nan, f"failed with {type(error).__name__}", **fields)

    def record_result(self, name, seconds, note="", **fields):
        results = load_results() | {name: {"seconds": seconds, "note": note, **fields}}
        RESULTS_PATH.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = RESULTS_PATH.with_suffix(f".{os.getpid()}")
        temporary_path.write_text(json.dumps(results, indent=1))
        temporary_path.replace(RESULTS_PATH)
        details = " ".join(f"{k}={v}" for k, v in fields.items() if not isinstance(v, str | None))
        print(f"{name:<62}{seconds:8.2f} s  {details}  {note}", flush=True)


@contextmanager
def _measure_usage():
    """Measure the peak RSS in MB of this process and the largest worker, and total CPU seconds."""
    _release_memory()
    usage, stop_event, driver = (
        {"driver_mb": 0, "worker_mb": 0},
        threading.Event(),
        psutil.Process(),
    )

    def poll_memory():
        while not stop_event.is_set():
            with suppress(psutil.Error):
                workers = [p for p in driver.children(recursive=True) if "python" in p.name()]
                for _ in range(_POLLS_PER_SCAN):
                    for key, processes in (("driver_mb", [driver]), ("worker_mb", workers)):
                        usage[key] = max(
                            [usage[key], *(p.memory_info().rss >> 20 for p in processes)]
                        )
                    stop_event.wait(_POLL_SECONDS)

    start_seconds, poller = _get_cpu_seconds(driver), threading.Thread(target=poll_memory)
    poller.start()
    try:
        yield usage
    finally:
        stop_event.set()
        poller.join()
    usage["cpu_seconds"] = _get_cpu_seconds(driver) - start_seconds


def _release_memory():
    """Return freed memory to the OS, so that earlier cases do not inflate the next peak RSS."""
    gc.collect()
    pa.default_memory_pool().release_unused()
    with suppress(AttributeError, OSError, TypeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)


def _get_cpu_seconds(root):
    """Return the CPU time of process ``root`` and its descendants, running or terminated."""
    total_seconds = 0.0
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.Error):
            times = process.cpu_times()
            total_seconds += times.user + times.system + times.children_user + times.children_system
    return total_seconds

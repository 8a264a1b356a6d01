"""Each selector's total task time over its critical path, from Spark's event log.

The session is a `local-cluster` of two cores whose default parallelism is `PLANNED_CORE_COUNT`, so
a fit creates the tasks that it would create on a cluster of that size.
"""

import heapq
import json
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from urllib.parse import urlparse

from benchmarks.features import MAIN_SELECTORS
from benchmarks.harness import PLANNED_CORE_COUNT
from benchmarks.targets import fit_selector
from benchmarks.workloads import create_linear_table
from sparkfs import AutoSelector, MRMRSelector

PROJECTED_CORE_COUNTS = 16, 64, 256
ROW_COUNT, COLUMN_COUNT = 2_000_000, 300
SELECTORS = MAIN_SELECTORS | {"MRMR": partial(MRMRSelector, numFeatures=20), "Auto": AutoSelector}


@dataclass(frozen=True)
class Schedule:
    """The stages of a fit, which are assumed to run one after another. Times are in seconds."""

    task_times_by_stage: list[list[float]]
    driver_time: float
    """The time during which no task ran."""

    @staticmethod
    def from_events(events, start_time, end_time):
        """Read the tasks that ran between two Unix times."""
        intervals_by_stage = defaultdict(list)
        for event in events:
            if event["Event"] == "SparkListenerTaskEnd":
                interval = [
                    event["Task Info"][f"{key} Time"] / 1000 for key in ("Launch", "Finish")
                ]
                if start_time <= interval[0] <= end_time:
                    intervals_by_stage[event["Stage ID"]].append(interval)
        driver_time, busy_until = 0.0, start_time
        for launch_time, finish_time in sorted(chain(*intervals_by_stage.values())):
            driver_time += max(launch_time - busy_until, 0.0)
            busy_until = max(busy_until, finish_time)
        return Schedule(
            [[end - start for start, end in sorted(s)] for s in intervals_by_stage.values()],
            driver_time + max(end_time - busy_until, 0.0),
        )

    @property
    def total_task_time(self):
        return sum(map(sum, self.task_times_by_stage))

    @property
    def critical_path_time(self):
        return self.driver_time + sum(map(max, self.task_times_by_stage))

    def project_time(self, core_count):
        """Return the fit's time if each task started on the first free one of ``core_count``."""
        total_time = self.driver_time
        for task_times in self.task_times_by_stage:
            finish_times = [0.0] * core_count
            for task_time in task_times:
                heapq.heapreplace(finish_times, finish_times[0] + task_time)
            total_time += max(finish_times)
        return total_time


def read_events(spark):
    """Return the events so far. Spark flushes its log at the end of each job."""
    spark.sparkContext._jsc.sc().listenerBus().waitUntilEmpty()
    (path,) = Path(urlparse(spark.conf.get("spark.eventLog.dir")).path).glob("app-*")
    with path.open() as file:
        return [json.loads(line) for line in file if line.endswith("\n")]


def run_suite(bench):
    for name, create_selector in SELECTORS.items():
        if not bench.is_selected(case := f"scale-out: {name}"):
            continue
        path = create_linear_table(ROW_COUNT, COLUMN_COUNT, file_count=PLANNED_CORE_COUNT)
        with bench.record_errors(case, section="scale-out"):
            fit_selector(bench, create_selector(), create_linear_table(2000, 20))  # A warm-up.
            start_time = time.time()
            fit_selector(bench, create_selector(), path)
            end_time = time.time()
            schedule = Schedule.from_events(read_events(bench.spark), start_time, end_time)
            bench.record_result(
                case,
                end_time - start_time,
                section="scale-out",
                task_seconds=round(schedule.total_task_time, 1),
                driver_seconds=round(schedule.driver_time, 1),
                critical_seconds=round(schedule.critical_path_time, 1),
                projected_seconds=[
                    round(schedule.project_time(n), 1) for n in PROJECTED_CORE_COUNTS
                ],
                stages=[
                    (len(times), round(max(times), 1)) for times in schedule.task_times_by_stage
                ],
            )

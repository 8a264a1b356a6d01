"""Injects one fault into each Python stage of a fit, after some of its tasks have finished.

An iterative method runs the same stage dozens of times, and Spark takes seconds to recover from
each fault. So a stage whose call stack has occurred before gets no fault.
"""

import hashlib
import math
import os
import signal
import sys
import traceback
from collections import Counter
from pathlib import Path

from pyspark import TaskContext, cloudpickle

TASK_COUNT = 4
FAILING_PARTITION = 2
"""On two cores it starts only after another task of its stage has finished."""

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # Workers cannot import the tests.


def remove_shuffle_files(directory, _):
    for record in directory.glob("*.dirs"):
        for local_directory in record.read_text().split(","):
            for file in Path(local_directory).glob("*/shuffle_*") if local_directory else ():
                file.unlink(missing_ok=True)


def kill_executor(_, driver_jvm):
    import psutil

    (executor,) = [
        process for process in psutil.Process().parents() if process.ppid() == driver_jvm
    ]
    os.kill(executor.pid, signal.SIGKILL)


class FaultInjector:
    """Wraps ``mapInArrow``. Its tasks report through files in ``directory``."""

    def __init__(self, spark, directory, fault):
        self.directory, self.fault, self.callers = directory, fault, set()
        # A new executor takes ten seconds to start, so only every fourth stage loses one.
        self.stride = 4 if fault is kill_executor else 1
        self.driver_jvm = spark.sparkContext._gateway.proc.pid
        self.map_in_arrow = type(spark.range(1)).mapInArrow

    def wrap(self, frame, function, schema):
        caller = tuple((call.f_code, line) for call, line in traceback.walk_stack(None))
        if caller in self.callers:
            return self.map_in_arrow(frame, function, schema)
        self.callers.add(caller)
        if len(self.callers) % self.stride != 1 % self.stride:
            return self.map_in_arrow(frame, function, schema)
        stage = self.stage_count
        directory, fault, driver_jvm = self.directory, self.fault, self.driver_jvm

        def run_task(batches):
            (directory / f"{os.getpid()}.dirs").write_text(os.environ["SPARK_LOCAL_DIRS"])
            partition, digest = TaskContext.get().partitionId(), hashlib.md5()
            for batch in function(batches):
                digest.update(batch.serialize())
                yield batch
            (directory / f"{stage}-{partition}.{digest.hexdigest()}.output").touch()
            # All output has been sent by now, so a retry could count it twice.
            marker = directory / f"{stage}.injected"
            if partition == FAILING_PARTITION and not marker.exists():
                marker.touch()
                fault(directory, driver_jvm)
                raise OSError("The task fails, so that it must read its input again.")

        return self.map_in_arrow(frame, run_task, schema)

    @property
    def stage_count(self):
        return math.ceil(len(self.callers) / self.stride)

    @property
    def failed_stage_count(self):
        return len(list(self.directory.glob("*.injected")))

    @property
    def nondeterministic_tasks(self):
        outputs = Counter(file.name.split(".")[0] for file in self.directory.glob("*.output"))
        return [task for task, count in outputs.items() if count > 1]

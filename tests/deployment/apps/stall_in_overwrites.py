"""Starts to overwrite a selector and a job's output in each DIRECTORY argument.

Each write blocks after the old version has left its path. The process then waits to be killed.
"""

import sys
import threading
from pathlib import Path

from pyspark.sql import SparkSession

from sparkfs import CorrelationFilter
from sparkfs._spark.filesystem import FileSystem, HadoopFileSystem, get_hadoop_file_system
from sparkfs.job import commands, config

spark = SparkSession.builder.getOrCreate()
stalled = threading.Event()


def block_before_final_move(system, source, target):
    if "_sparkfs_replacing" not in target:
        stalled.set()
        threading.Event().wait()
    move(system, source, target)


def run_until_blocked(function, *arguments):
    stalled.clear()
    threading.Thread(target=function, args=arguments, daemon=True).start()
    assert stalled.wait(timeout=200)


move, HadoopFileSystem.move = HadoopFileSystem.move, block_before_final_move
# One file at a time, so that each write stalls exactly once.
HadoopFileSystem.process_files = FileSystem.process_files
for directory in sys.argv[1:]:
    run_until_blocked(
        CorrelationFilter(threshold=0.2).write().overwrite().save, f"{directory}/selector"
    )
    job = get_hadoop_file_system(spark, directory).read_text(f"{directory}/job.toml")
    run_until_blocked(commands.run_fit, spark, config.parse_job(job, "job"))
Path("stalled").touch()
threading.Event().wait(300)

"""Reduces the startup time of a one-job process, which dominates the run on a small table."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

lazy import numpy as np

from sparkfs.job.config import Input
lazy from sparkfs.job import commands
lazy from sparkfs.quality.sketch import hash_strings

_SHORT_RUN_OPTIONS = (
    # The C2 compiler would use a quarter of the CPU time, which a short run does not amortize.
    "-XX:TieredStopAtLevel=1",
    # Without C2 the default is 48 MB, and a job on a wide table fills most of it.
    "-XX:ReservedCodeCacheSize=128m",
    # Avoids repeated full garbage collections during class loading.
    "-XX:MetaspaceSize=256m",
    "-Dspark.ui.enabled=false",
)
_MAX_SHORT_RUN_BYTES = 128 << 20
"""The size of Parquet or ORC input whose read time is about equal to the C2 compilation time."""

_TEXT_COST_FACTOR = 4
"""The read time per byte of any other format, relative to Parquet or ORC."""


def is_short_run(
    spec: Input, settings: Mapping[str, Any], stages: Sequence[Mapping[str, Any]] = ()
) -> bool:
    """Return whether the master is local, `spec` is a small local input and no stage fits MLlib."""
    if not str(settings.get("spark.master", "local")).startswith("local"):
        return False
    if spec.path is None or not os.path.exists(spec.path) or any(map(_has_estimator, stages)):
        return False
    path, weighted_bytes = Path(spec.path), 0
    for file in filter(Path.is_file, path.rglob("*") if path.is_dir() else [path]):
        is_columnar = file.suffix in (".parquet", ".pq", ".orc", ".crc")
        weighted_bytes += file.stat().st_size * (1 if is_columnar else _TEXT_COST_FACTOR)
        if weighted_bytes > _MAX_SHORT_RUN_BYTES:
            return False
    return True


def _has_estimator(stage: Any) -> bool:
    return isinstance(stage, dict) and (
        "estimator" in stage or _has_estimator(stage.get("selector"))
    )


def prepare_for_short_run() -> None:
    """Prepend JVM options to SPARK_SUBMIT_OPTS, so that the user's options override them."""
    options = [*_SHORT_RUN_OPTIONS, os.environ.get("SPARK_SUBMIT_OPTS", "")]
    os.environ["SPARK_SUBMIT_OPTS"] = " ".join(options)


def preload_apply() -> object:
    """Resolve the lazy import of the commands, and with it pandas and pyspark.ml."""
    return commands


def preload_fit() -> None:
    """Preload the commands and numba, which initializes in the first call of a kernel."""
    preload_apply()
    hash_strings(np.zeros(1, np.int64), np.zeros(0, np.uint8))

"""Times `transform` against `asBuiltin` stages, and the job against a minimal Spark process."""

import os
import subprocess
import sys
import tempfile
from functools import partial

import numpy as np
import pandas as pd
from pyspark.ml.feature import VectorAssembler

from benchmarks.workloads import (
    CACHE_DIRECTORY,
    ROOT,
    cache_as_parquet,
    create_linear_table,
    list_candidates,
)
from sparkfs import CorrelationFilter

ROW_COUNT = 500_000
TABLES = {
    "1 string of 950 levels": ("onehot", 1, 950, 0),
    "5 strings of 950 levels, 10 numbers": ("onehot", 5, 950, 10),
    "5 strings of 950 levels, 10 numbers, dummy": ("dummy", 5, 950, 10),
    "10 strings of 8 levels, 10 numbers": ("onehot", 10, 8, 10),
    "30 numbers": ("onehot", 0, 0, 30),
}
"""For each title, the encoding and the arguments of `create_mixed_table`."""

BASELINE_SCRIPT = """
import sys
from pyspark.sql import SparkSession, functions as F

format, source, target = sys.argv[1:]
with SparkSession.builder.getOrCreate() as spark:
    frame = spark.read.load(source, format, header=True, inferSchema=True)
    frame.select([F.mean(name) for name in frame.columns]).write.save(target, format)
"""


@cache_as_parquet
def create_mixed_table(part_index, row_count, string_count, level_count, number_count):
    """Create independent string and numeric columns, in a random order."""
    rng, names = (
        np.random.default_rng([4, part_index]),
        np.array([f"level {k}" for k in range(level_count)]),
    )
    columns = [rng.choice(names.astype(object), row_count) for _ in range(string_count)]
    columns += list(rng.normal(size=(number_count, row_count)))
    order = np.random.default_rng(0).permutation(len(columns))
    return pd.DataFrame({f"x{j}": columns[index] for j, index in enumerate(order)})


def run_transform(stage, frame):
    stage.transform(frame).select("features").write.format("noop").mode("overwrite").save()


def time_transforms(bench):
    for title, (encoding, *shape) in TABLES.items():
        case = f"transform, {title}"
        if not any(
            bench.is_selected(f"{case}: {x}") for x in ("sparkfs", "asBuiltin", "VectorAssembler")
        ):
            continue
        frame = bench.read_table(create_mixed_table(ROW_COUNT, *shape))
        params = {"inputCols": list_candidates(frame), "outputCol": "features"}
        selector = CorrelationFilter(categoricalEncoding=encoding, threshold=1, **params)
        model = selector.fit(frame.limit(20_000))
        stages = {"sparkfs": model, "asBuiltin": model.asBuiltin()}
        if not shape[0]:
            stages["VectorAssembler"] = VectorAssembler(**params)
        # Warm up all stages first, because they share generated code.
        for stage in stages.values():
            run_transform(stage, frame)
        for name, stage in stages.items():
            bench.time_case(f"{case}: {name}", partial(run_transform, stage, frame), warm_up=False)


def convert_to_csv(path):
    file = CACHE_DIRECTORY / f"{os.path.basename(path)}.csv"
    if not file.exists():
        pd.read_parquet(path).to_csv(partial_file := file.with_suffix(".partial"), index=False)
        partial_file.rename(file)
    return str(file)


def run_python(*args):
    """Run Python with ``args``, followed by a temporary output directory."""
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, *args, f"{directory}/out"]
        subprocess.run(command, check=True, capture_output=True, cwd=ROOT)


def time_jobs(bench):
    """Time the job. Its first run also compiles the numba kernels, which later runs load."""
    first_run_name = "the job, 200k x 30, Parquet: first run"
    for format, name in {"parquet": "Parquet", "csv": "CSV"}.items():
        job_name, baseline_name = (
            f"the job, 200k x 30, {name}: {x}" for x in ("sparkfs", "bare Spark")
        )
        if not any(
            map(
                bench.is_selected,
                (job_name, baseline_name, first_run_name if format == "parquet" else job_name),
            )
        ):
            continue
        path = (
            create_linear_table(200_000, 30)
            if format == "parquet"
            else convert_to_csv(create_linear_table(200_000, 30))
        )
        flags = ["--input", path, "--label", "label", "--exclude", "y", "twenty", "--output"]
        job = partial(run_python, "-m", "sparkfs", "fit", *flags)
        if format == "parquet":
            bench.time_case(first_run_name, job, run_count=1, warm_up=False)
        bench.time_case(job_name, job, run_count=1, warm_up=not bench.is_selected(first_run_name))
        bench.time_case(
            baseline_name,
            partial(run_python, "-c", BASELINE_SCRIPT, format, path),
            run_count=1,
            warm_up=False,
        )


def run_suite(bench):
    time_jobs(bench)
    time_transforms(bench)

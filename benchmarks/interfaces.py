"""The interfaces through which users call a selector.

Each function takes a `Bench`, a selector and the path of a table. It runs the untimed setup, and
returns the callable to time.
"""

import io
import json
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path

from pyspark.ml import Pipeline
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.param import Params

from benchmarks.targets import fit_selector
from benchmarks.workloads import list_candidates
from sparkfs.job.cli import main


def prepare_column_fit(bench, selector, path):
    return partial(fit_selector, bench, selector, path)


def prepare_vector_fit(bench, selector, path):
    """Prepare a fit on the table's Vector column ``features``."""
    return lambda: selector.fit(bench.read_table(path))


def prepare_assembled_fit(bench, selector, path, slot_sql):
    """Prepare a fit on a stored copy of the table whose candidates are assembled into a Vector.

    ``slot_sql`` is the SQL template of a slot, in which ``{0}`` is the column name.
    """
    copy_path = Path(f"{path}-{'dense' if slot_sql == '{0}' else 'sparse'}")
    if not (copy_path / "_SUCCESS").exists():
        frame = bench.read_table(path)
        names = list_candidates(frame)
        frame = frame.selectExpr(*(f"{slot_sql.format(x)} AS {x}" for x in names), "y", "label")
        frame = VectorAssembler(inputCols=names, outputCol="features").transform(frame)
        frame.drop(*names).write.mode("overwrite").parquet(str(copy_path))
    return prepare_vector_fit(bench, selector, str(copy_path))


def prepare_pipeline_fit(bench, selector, path):
    def fit_pipeline():
        frame = bench.read_table(path)
        assembler = VectorAssembler(inputCols=list_candidates(frame), outputCol="features")
        return Pipeline(stages=[assembler, selector]).fit(frame)

    return fit_pipeline


def prepare_job(bench, selector, path):
    """Prepare `sparkfs fit` in the active session. It also saves the Model and the report."""

    def run_job():
        with tempfile.TemporaryDirectory() as directory:
            file, output = Path(directory, "job.toml"), io.StringIO()
            tables = {
                "input": {"path": path, "include": ["x*"]},
                "output": {"path": f"{directory}/selection"},
                "stages": [selector],
            }
            file.write_text(
                "\n".join(f"{key} = {_format_toml(value)}" for key, value in tables.items())
            )
            with redirect_stdout(output), redirect_stderr(output):
                status = main(["fit", str(file)])
        if status:
            raise RuntimeError(output.getvalue())

    return run_job


INTERFACES = {
    "columns": prepare_column_fit,
    "dense Vector": partial(prepare_assembled_fit, slot_sql="{0}"),
    "sparse Vector": partial(prepare_assembled_fit, slot_sql="if({0} > 2, {0}, 0)"),
    "Pipeline": prepare_pipeline_fit,
    "job": prepare_job,
}
"""In the sparse Vector, about nine values in ten are 0."""


def _format_toml(value):
    if isinstance(value, Params):
        params = {p.name: value.getOrDefault(p) for p in value.params if value.isSet(p)}
        return _format_toml({"type": type(value).__name__, **params})
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key} = {_format_toml(item)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_format_toml, value))}]"
    return json.dumps(value)

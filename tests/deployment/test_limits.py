"""The memory that docs/deployment.md states, on Spark's default heap and maxResultSize.

Python is capped too: at 2 GB on the driver (3 GB for 10,000 columns), and by
spark.executor.pyspark.memory in the tasks.
"""

import json
import sys

import numpy as np
import pandas as pd
import pytest

from tests.deployment.processes import APPS, CLUSTER, run_command
from tests.servers import format_conf_flags

pytestmark = [pytest.mark.deployment, pytest.mark.outside_ci, pytest.mark.timeout(3600)]

BASE_BYTES = 600e6
"""The memory of the interpreter, its libraries and the buffers of bounded size."""


@pytest.fixture
def fit(spark_home, tmp_path):
    def fit(*arguments):
        settings = {
            "spark.master": CLUSTER,
            "spark.executor.pyspark.memory": "3g",
            "spark.ui.enabled": "false",
            "spark.log.level": "WARN",
        }
        submit = [
            spark_home / "bin/spark-submit",
            *format_conf_flags(settings),
            APPS / "measure_memory.py",
        ]
        env = {"SPARK_HOME": spark_home, "PYSPARK_PYTHON": sys.executable}
        run_command(tmp_path, *submit, *map(str, arguments), **env)
        result = json.loads((tmp_path / "result.json").read_text())
        print(
            arguments,
            {process: f"{result[process] / 1e6:.0f} MB" for process in ("driver", "task")},
        )
        return result

    return fit


def test_memory_is_bounded_for_2000_partitions(fit):
    result = fit("CorrelationFilter", 100_000, 500, 2000)
    assert result["selected"] == [f"x{i}" for i in range(499)]
    assert max(result["driver"], result["task"]) < BASE_BYTES


@pytest.mark.parametrize("missing_fraction", [0, 0.05])
def test_memory_is_bounded_for_5000_columns(fit, tmp_path, missing_fraction):
    width, rng = 5000, np.random.default_rng(0)
    values = rng.normal(size=(4000, width))
    values[:, -1] = values[:, 0]
    values[rng.random(values.shape) < missing_fraction] = np.nan
    table = pd.DataFrame(values).add_prefix("x")
    table.to_parquet(tmp_path / "table.parquet", row_group_size=1000, use_dictionary=False)
    result = fit("CorrelationFilter", len(table), width, 1)
    assert result["selected"] == list(table.columns[:-1])
    assert result["driver"] < BASE_BYTES + 18 * width**2
    assert 4 * width**2 < result["task"] < BASE_BYTES + (28 if missing_fraction else 4) * width**2


def test_memory_is_bounded_at_the_maximum_column_count(fit):
    width = 10_000
    result = fit("CorrelationFilter", 1000, width, 2)
    assert result["selected"] == [f"x{i}" for i in range(width - 1)]
    assert result["driver"] < BASE_BYTES + 18 * width**2


@pytest.mark.parametrize(
    ("name", "row_count", "selected"),
    [
        ("CorrelationFilter", 10_000_000, [f"x{i}" for i in range(99)]),
        ("SequentialFeatureSelector", 2_000_000, ["x1", "x2"]),
        ("BorutaSelector", 5_000_000, ["x1", "x2"]),
    ],
    ids=["correlation", "sequential", "boruta"],
)
def test_memory_is_independent_of_the_row_count(fit, name, row_count, selected):
    """As doubles, the smallest of these tables takes 1.6 GB."""
    result = fit(name, row_count, 100, 16)
    assert result["selected"] == selected
    assert max(result["driver"], result["task"]) < BASE_BYTES


def test_memory_is_bounded_for_auto_selector_on_ten_million_rows(fit):
    """A task of three folds holds 150,000 rows, at the bytes per row of docs/deployment.md."""
    width = 100
    result = fit("AutoSelector", 10_000_000, width, 16)
    assert result["selected"] == ["x1", "x2"]
    assert result["driver"] < BASE_BYTES
    assert result["task"] < BASE_BYTES + 150_000 * (3 * (width + 42) + 150)


def test_memory_is_bounded_for_a_deep_forest_of_100_classes(fit):
    result = fit("DeepForest", 60_000, 3, 2)
    assert result["selected"] == ["x1"]
    assert max(result["driver"], result["task"]) < BASE_BYTES


def test_memory_is_bounded_for_a_glm_on_ten_million_rows(fit):
    """Only noise remains at step 3, so the race eliminates nothing and all rows are fitted."""
    result = fit("Poisson", 10_000_000, 20, 16)
    assert {"x1", "x2"} < set(result["selected"])
    assert max(result["driver"], result["task"]) < BASE_BYTES

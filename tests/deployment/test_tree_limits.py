"""Trees grow on the executors, in bounded memory, with Spark's default driver."""

import json
import sys

import pytest
from pyspark.ml.classification import GBTClassifier
from pyspark.ml.evaluation import BinaryClassificationEvaluator

from sparkfs import SequentialFeatureSelector
from tests.deployment.processes import APPS, CLUSTER, run_command
from tests.deployment.test_limits import BASE_BYTES
from tests.servers import JVM_OPTIONS, format_conf_flags

pytestmark = [pytest.mark.deployment, pytest.mark.timeout(3600)]

FIT_BYTES = 200e6
"""The memory that a fit on a million rows of a few columns adds to a task."""


@pytest.mark.parametrize(
    "row_count", [20_000, pytest.param(10_000_000, marks=pytest.mark.outside_ci)]
)
def test_boosting_runs_on_the_executors(spark_home, tmp_path, row_count):
    settings = {"spark.master": CLUSTER, "spark.ui.enabled": "false", "spark.log.level": "WARN"}
    settings["spark.executor.extraJavaOptions"] = JVM_OPTIONS if row_count < 1e6 else ""
    submit = [spark_home / "bin/spark-submit", *format_conf_flags(settings)]
    env = {"SPARK_HOME": spark_home, "PYSPARK_PYTHON": sys.executable}
    log = run_command(tmp_path, *submit, APPS / "select_for_boosting.py", str(row_count), **env)
    result = json.loads((tmp_path / "result.json").read_text())
    print(result)

    assert result["selected"] == ["x1", "x2"]
    assert log.count("a sample of at most 1,000,000 rows") == (row_count > 1_500_000)
    assert any(task["grew"] for task in result["tasks"])
    assert not result["driver"]["grew"]
    assert result["driver"]["peak"] < BASE_BYTES
    assert max(task["peak"] for task in result["tasks"]) < BASE_BYTES + FIT_BYTES


def test_trees_too_large_for_an_executor_are_rejected(data):
    selector = SequentialFeatureSelector(
        inputCols=["a"],
        estimator=GBTClassifier(maxIter=10**9),
        evaluator=BinaryClassificationEvaluator(),
    )
    with pytest.raises(ValueError, match=r"One fit of the trees would need.*lower maxRowsPerFit"):
        selector.fit(data)

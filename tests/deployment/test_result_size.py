"""Results above spark.driver.maxResultSize, on separate executors."""

import json
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import PredefinedSplit, cross_val_score

from tests.deployment.processes import APPS, CLUSTER, run_command
from tests.servers import JVM_OPTIONS, format_conf_flags

pytestmark = [pytest.mark.deployment, pytest.mark.timeout(3600)]


@pytest.mark.parametrize(
    ("slot_count", "max_result_size"),
    [(250, "6m"), pytest.param(3800, "1g", marks=pytest.mark.outside_ci)],
)
def test_results_may_exceed_the_limit(spark_home, tmp_path, slot_count, max_result_size):
    """Two tasks return 5 MB of moments each, or the executors merge 1.2 GB of them."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(1000, slot_count))
    label = values[:, 1] + values[:, -1] + rng.normal(size=len(values))
    folds = np.arange(len(values)) % 10
    table = pd.DataFrame({"features": list(values), "label": label, "fold": folds})
    table.to_parquet(tmp_path / "table.parquet", use_dictionary=False)
    settings = {
        "spark.master": CLUSTER,
        "spark.driver.maxResultSize": max_result_size,
        "spark.driver.extraJavaOptions": JVM_OPTIONS,
        "spark.executor.extraJavaOptions": JVM_OPTIONS,
        "spark.sparkfs.maxDriverBytes": "0",
        "spark.sql.parquet.columnarReaderBatchSize": "128",
        "spark.ui.enabled": "false",
        "spark.log.level": "WARN",
    }
    submit = [spark_home / "bin/spark-submit", *format_conf_flags(settings)]
    env = {"SPARK_HOME": spark_home, "PYSPARK_PYTHON": sys.executable}
    run_command(tmp_path, *submit, APPS / "collect_large_results.py", **env)
    result = json.loads((tmp_path / "result.json").read_text())

    assert result["selected"] == [1, slot_count - 1]
    expected_scores = -cross_val_score(
        LinearRegression(),
        values[:, [1, -1]],
        label,
        cv=PredefinedSplit(folds),
        scoring="neg_root_mean_squared_error",
    )
    assert result["score"] == pytest.approx(expected_scores.mean(), rel=1e-9)
    assert result["cached"] == 0

"""Clients of a Spark Connect server: an ordinary one, and one that imitates serverless compute."""

import sys

import pandas as pd
import pytest
from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.regression import RandomForestRegressor

from sparkfs import SequentialFeatureSelector
from tests.deployment.processes import APPS, run_command
from tests.servers import run_connect_server

pytestmark = pytest.mark.deployment


@pytest.fixture(scope="module")
def client(settings, tmp_path_factory):
    directory = tmp_path_factory.mktemp("connect")
    with run_connect_server(directory, settings) as url:
        yield lambda app, path: run_command(
            directory, sys.executable, APPS / app, path, SPARK_REMOTE=url
        )


@pytest.fixture(scope="module")
def builtin_model_path(client, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("sample") / "stock")
    client("fit_a_random_sample.py", path)
    return path


def test_rand_in_sql_text_is_read_once(spark, builtin_model_path):
    row = spark.sql("SELECT 1L AS a, 2L AS b, 3D AS c")
    assert PipelineModel.load(builtin_model_path).transform(row).head().v.tolist() == [1, 3]


def test_a_jvm_loads_builtin_stages_once_a_classic_session_has_saved_them(
    spark, builtin_model_path, tmp_path
):
    load = spark._jvm.org.apache.spark.ml.PipelineModel.load
    with pytest.raises((PySparkException, Py4JJavaError), match="pyspark.ml.pipeline"):
        load(builtin_model_path)
    model = PipelineModel.load(builtin_model_path)
    model.save(str(tmp_path / "again"))
    assert len(load(str(tmp_path / "again")).stages()) == len(model.stages)


def test_serverless_fits_spill_to_files_and_remove_them(client, pipeline, data, tmp_path):
    mllib_selector = SequentialFeatureSelector(
        inputCols=["a", "noise1"],
        estimator=RandomForestRegressor(numTrees=2, maxDepth=2, seed=0),
        evaluator=RegressionEvaluator(),
        engine="spark",
        numFeatures=1,
        numFolds=2,
    )
    first, boruta, logistic = pipeline.getStages()[:3]
    selectors = [first, boruta, logistic.copy().setNumFeatures(1), mllib_selector]
    data.write.parquet(str(tmp_path / "data"))
    Pipeline(stages=selectors).save(str(tmp_path / "pipeline"))
    client("fit_as_on_serverless.py", tmp_path)

    assert list((tmp_path / "volume").iterdir()) == []
    for index, selector in enumerate(selectors):
        expected = selector.fit(data)
        actual = type(expected).load(str(tmp_path / f"model{index}"))
        pd.testing.assert_frame_equal(actual.report(), expected.report(), rtol=1e-7)

"""Scoring in a streaming query, in a JVM without sparkfs, and through MLflow."""

import pytest
from pyspark.ml import PipelineModel
from pyspark.sql import DataFrame

from tests.pipelines import collect_predictions, describe_stage
from tests.tables import collect_vectors

pytestmark = pytest.mark.deployment


def test_a_stream_scores_as_a_batch_does(spark, fitted, data, tmp_path):
    data.drop("label").write.parquet(str(tmp_path / "in"))
    stream = spark.readStream.schema(data.drop("label").schema).parquet(str(tmp_path / "in"))
    sink = fitted.transform(stream).writeStream.format("memory").queryName("scored")
    query = sink.trigger(availableNow=True).start()
    query.awaitTermination()
    assert collect_predictions(spark.table("scored")) == collect_predictions(fitted.transform(data))
    plan = query._jsq.explainInternal(False)
    assert "Project" in plan
    assert not [word for word in ("Python", "Arrow", "Pandas") if word in plan]


def test_the_jvm_loads_builtin_stages_and_builds_the_same_vectors(spark, fitted, data, tmp_path):
    fitted.stages[2].asBuiltin().save(str(tmp_path / "stock"))
    builtin_model = spark._jvm.org.apache.spark.ml.PipelineModel.load(str(tmp_path / "stock"))
    actual = DataFrame(builtin_model.transform(data._jdf), spark)
    sparkfs_output = PipelineModel(fitted.stages[:3]).transform(data)
    assert collect_vectors(actual).tolist() == collect_vectors(sparkfs_output).tolist()


def test_mlflow_saves_loads_and_scores_a_pipeline(fitted, data, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DFS_TMP", str(tmp_path / "scratch"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "runs").as_uri())
    import mlflow.pyfunc
    import mlflow.spark

    path = str(tmp_path / "model")
    mlflow.spark.save_model(fitted, path, pip_requirements=["sparkfs"])
    expected = collect_predictions(fitted.transform(data))

    loaded = mlflow.spark.load_model(path)
    assert describe_stage(loaded.stages[:3]) == describe_stage(fitted.stages[:3])
    assert collect_predictions(loaded.transform(data)) == expected

    rows = data.drop("label").orderBy("id").toPandas()
    assert mlflow.pyfunc.load_model(path).predict(rows) == [row.prediction for row in expected]

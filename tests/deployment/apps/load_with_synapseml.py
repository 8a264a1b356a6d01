"""Saves and loads stages with SynapseML's Python wheel, whose import patches pyspark.

Its jars are absent, so the Java reader of LightGBMClassifier is replaced.
"""

import json
import sys
from pathlib import Path
from unittest import mock

import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.evaluation import BinaryClassificationEvaluator
from pyspark.sql import SparkSession
lazy from synapse.ml.lightgbm import LightGBMClassifier

import sparkfs
from sparkfs._estimators.lightgbm import is_lightgbm
from sparkfs.job.cli import main

directory = Path.cwd()
spark = SparkSession.builder.getOrCreate()
data = spark.range(200).selectExpr(
    "sin(id) AS a", "cos(7 * id) AS b", "double(sin(id) > 0.3) label"
)
sequential = sparkfs.SequentialFeatureSelector(
    inputCols=["a", "b"],
    estimator=LogisticRegression(regParam=0.1),
    evaluator=BinaryClassificationEvaluator(),
    numFeatures=1,
)
quality = sparkfs.QualityFilter(inputCols=["a"], outputCol="features")
model = Pipeline(stages=[sequential, quality, LogisticRegression(maxIter=2)]).fit(data)
expected = model.transform(data).collect()
model.save(f"{directory}/model")

# The first stage's estimator gets the class name under which SynapseML saves its classifier.
(file,) = directory.glob("model/stages/0_*/estimator/metadata/part-*")
saved_class = "com.microsoft.azure.synapse.ml.lightgbm.LightGBMClassifier"
file.write_text(json.dumps(json.loads(file.read_text()) | {"class": saved_class}))
file.with_name(f".{file.name}.crc").unlink(missing_ok=True)

# Loading that stage imports SynapseML, before the next one is loaded.
assert "synapse.ml.lightgbm" not in sys.modules
assert sparkfs.loadPipeline(directory / "model").transform(data).collect() == expected
assert "synapse.ml.lightgbm" in sys.modules
with pytest.raises(ImportError, match="Refusing to load class 'sparkfs"):
    PipelineModel.load(f"{directory}/model")

lightgbm = LightGBMClassifier(java_obj=mock.Mock())
assert is_lightgbm(lightgbm)
assert lightgbm.hasParam("referenceDataset")
assert lightgbm.hasParam("modelString")
with mock.patch.object(LightGBMClassifier, "read") as read:
    read().session().load.return_value = lightgbm
    assert sparkfs.loadPipeline(directory / "model").stages[0].getEstimator() is lightgbm

sequential.setEstimator(Pipeline(stages=[quality, LogisticRegression()])).save(directory / "nested")
stages = sparkfs.SequentialFeatureSelector.load(directory / "nested").getEstimator().getStages()
assert [type(stage) for stage in stages] == [sparkfs.QualityFilter, LogisticRegression]

data.write.parquet(f"{directory}/data")
PipelineModel(model.stages[:1]).save(f"{directory}/selector")
flags = [f"--input={directory}/data", f"--output={directory}/applied"]
assert main(["apply", f"--model={directory}/selector", *flags]) == 0
assert spark.read.parquet(f"{directory}/applied").columns == ["a", "label"]
spark.stop()

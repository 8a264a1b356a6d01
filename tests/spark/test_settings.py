"""Fits with non-default Spark settings, and after Spark's temporary directory is deleted."""

import json
import os
import shutil

import pytest
from pyspark import SparkFiles
from pyspark.ml.classification import DecisionTreeClassifier

import sparkfs
from sparkfs.job.cli import main
from tests.job.conftest import create_churn_table, load_selection
from tests.sequential.test_selector import create_classification_selector
from tests.tables import assemble_vector, collect_vectors, create_signal_table, to_spark

VALIDATE_SCHEMA = "spark.sql.execution.arrow.pyspark.validateSchema.enabled"
PRESERVE_CHAR = "spark.sql.preserveCharVarcharTypeInfo"


@pytest.fixture
def enable_setting(spark):
    names = []

    def enable(name):
        names.append(name)
        spark.conf.set(name, "true")

    yield enable
    for name in names:
        spark.conf.unset(name)


@pytest.mark.classic
def test_a_fit_recreates_the_user_files_directory(spark):
    shutil.rmtree(directory := SparkFiles.getRootDirectory())
    data = spark.range(20).selectExpr("id AS a", "-id AS b")
    assert sparkfs.CorrelationFilter(inputCols=["a", "b"]).fit(data).droppedCols == ["b"]
    assert os.stat(directory).st_mode & 0o777 == 0o700


@pytest.mark.slow
def test_mllib_fits_with_arrow_schema_validation(spark, enable_setting):
    enable_setting(VALIDATE_SCHEMA)
    data = to_spark(spark, create_signal_table()).selectExpr(
        "*", "if(b > 0, 'high', 'low') AS level"
    )
    selector = create_classification_selector(
        ["level", "a"], engine="spark", numFeatures=1, numFolds=2
    )
    assert selector.fit(data).selectedCols == ["a"]
    boruta = sparkfs.BorutaSelector(
        inputCols=["a"], estimator=DecisionTreeClassifier(maxDepth=1), engine="spark", alpha=0.3
    )
    assert boruta.fit(data).selectedCols == ["a"]

    data = assemble_vector(data, ["noise1", "a"])
    assert selector.setInputCols(None).setEngine("auto").fit(data).selectedCols == ["a"]
    with pytest.raises(ValueError, match=f"{VALIDATE_SCHEMA} is true.*Set it to false"):
        selector.setEngine("spark").fit(data)


@pytest.mark.slow
def test_char_and_varchar_are_strings(spark, enable_setting, tmp_path):
    enable_setting(PRESERVE_CHAR)
    data = to_spark(spark, create_churn_table()).selectExpr(
        "cast(customer_id AS varchar(4)) AS id",
        "cast(plan AS char(6)) AS plan",
        "cast(churn AS varchar(3)) AS churn",
        "noise",
    )
    assert data.dtypes[1] == ("plan", "char(6)")
    model = sparkfs.BorutaSelector(
        inputCols=["plan", "noise"], labelCol="churn", groupCol="id", outputCol="features"
    ).fit(data)
    assert model.selectedCols == ["plan"]
    encoded = collect_vectors(model.setCategoricalEncoding("onehot").transform(data))
    assert encoded.sum(axis=0).tolist() == [*create_churn_table().plan.value_counts(), 0, 0]

    data = data.selectExpr("*", "collate(lower(churn), 'UTF8_LCASE') AS leak", "parse_json('1') v")
    data.createTempView(view := "bounded_strings")
    try:
        flags = ["--label=churn", "--exclude=id", "--exclude=v", "--holdout=0.2"]
        assert main(["fit", f"--table={view}", f"--output={tmp_path}/out", *flags]) == 0
    finally:
        spark.catalog.dropTempView(view)
    assert "noise" in load_selection(tmp_path / "out")["dropped"]
    types = json.loads((tmp_path / "out/model/columns.json").read_text())["types"]
    assert types == dict.fromkeys(["plan", "churn", "leak"], "string") | {"noise": "double"}

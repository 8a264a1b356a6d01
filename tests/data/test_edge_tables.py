"""QualityFilter and StabilitySelector on tables and in combinations that are easily overlooked."""

import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.feature import VectorAssembler

from sparkfs import BorutaSelector, CorrelationFilter, QualityFilter, StabilitySelector, writeReport

pytestmark = pytest.mark.slow


def test_stability_drops_an_id_of_digits_but_refuses_amounts_as_text(spark):
    data = spark.range(400).selectExpr("string(id + 5000) loan", "sin(id) x", "string(cos(id)) sum")
    selector = StabilitySelector(selector=QualityFilter(), numSamples=2)
    assert selector.setInputCols(["loan", "x"]).fit(data).droppedCols == ["loan"]
    with pytest.raises(ValueError, match="'sum' looks numeric"):
        selector.setInputCols(["sum", "x"]).fit(data)


def test_quality_filter_imputes_a_nominal_slot_with_its_mode(spark):
    data = spark.range(100).selectExpr("sin(id) x", "array(null, 0D, 1, 2, 2)[int(id % 5)] plan")
    data = data.withMetadata("plan", {"ml_attr": {"type": "nominal", "num_vals": 3}})
    assembler = VectorAssembler(inputCols=["x", "plan"], outputCol="features", handleInvalid="keep")
    data = assembler.transform(data)
    filled = QualityFilter(handleInvalid="impute").fit(data).transform(data).where("plan IS NULL")
    assert {row.features[1] for row in filled.collect()} == {2.0}


def test_a_dominant_time_value_causes_no_false_drift(spark):
    data = spark.range(0, 6000, 1, 1).selectExpr(
        "greatest(id - 4200, 0) div 5 AS day",
        "randn(1) AS steady",
        "concat('shop ', int(rand(2) * 120)) AS shop",
        "randn(3) + int(id > 5000) AS moving",
    )
    model = QualityFilter(inputCols=data.columns[1:], timeCol="day").fit(data)
    assert model.droppedCols == ["moving"]


def test_nested_subsampling_with_the_same_seed(spark):
    data = spark.range(42_000).selectExpr("sin(id) x", "1 AS one")
    inner = StabilitySelector(selector=QualityFilter(), numSamples=2)
    model = StabilitySelector(inputCols=data.columns, selector=inner, numSamples=2).fit(data)
    assert model.report()["frequency"].tolist() == [1.0, 0.0]


def test_text_that_is_not_utf8_is_selected_saved_and_reported(spark, tmp_path):
    # pandas 3 keeps its strings in Arrow, which refuses what is not UTF-8.
    string_sql = "array(string(X'ff'), string(X'fe61'), 'a')[int(id % 3)]"
    dominant_sql = "if(id < 3, 'b', string(X'ff')) AS mostly"
    data = spark.range(600).selectExpr(
        f"{string_sql} AS text", dominant_sql, f"{string_sql} AS label", "sin(id) x"
    )
    columns = {"inputCols": ["text", "mostly", "x"], "allowMissingColumns": True}
    stages = [
        QualityFilter(maxDominant=0.9, labelCol="label", **columns),
        CorrelationFilter(keep="label", **columns),
        BorutaSelector(outputCol="features", categoricalEncoding="onehot", **columns),
    ]
    Pipeline(stages=stages).fit(data).save(str(tmp_path / "model"))
    model = PipelineModel.load(str(tmp_path / "model"))
    assert [stage.droppedCols for stage in model.stages] == [["mostly"], [], ["x"]]
    assert model.transform(data).select("features").distinct().count() == 3
    writeReport(model, str(tmp_path / "report.html"), data, data)
    assert "Near-constant" in (tmp_path / "report.html").read_text(encoding="utf-8")

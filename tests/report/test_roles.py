import pytest

from sparkfs import CorrelationFilter, QualityFilter, StabilitySelector
from sparkfs.report import writer

pytestmark = pytest.mark.slow


@pytest.fixture
def data(spark):
    return spark.range(300).selectExpr(
        "sin(id) x", "int(id % 2) flag", "int(sin(id) > 0) y", "id % 40 + 1 AS size"
    )


def test_one_column_may_be_both_weight_and_group(spark, data):
    model = StabilitySelector(
        inputCols=["x", "flag"],
        selector=CorrelationFilter(labelCol="y"),
        numSamples=2,
        weightCol="size",
        groupCol="size",
    ).fit(data)
    assert writer.compute_report_data(spark, [model], data, data).scores.selected_score > 0.99


def test_booleans_in_the_test_rows_score_as_the_numbers_of_the_fit(spark, data):
    stages = [QualityFilter(inputCols=["x", "flag"], labelCol="y").fit(data)]
    test = data.selectExpr("x", "flag = 1 AS flag", "y = 1 AS y")
    report_data = writer.compute_report_data(spark, stages, data, test)
    assert report_data.scores.selected_score > 0.99
    assert (
        report_data.label_summaries["Test"].value_counts.to_dict()
        == report_data.label_summaries["Training"].value_counts.to_dict()
    )

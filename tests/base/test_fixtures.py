"""The current release loads the saved stages of every format version."""

import json

import numpy as np
import pytest
from pyspark.ml import PipelineModel

import sparkfs
from sparkfs._base.persistence import FORMAT_VERSION
from sparkfs.report import page, pipeline_summary
from tests.fixtures.make import FIXTURE_DIRECTORY, SCORING_ROWS, snapshot_stage
from tests.tables import collect_vectors

DIRECTORIES = [
    *(f"format{version}" for version in range(1, FORMAT_VERSION + 1)),
    *("format1-spark3.5", "format2-spark3.5"),
]
EXPECTED = {
    name: json.loads((FIXTURE_DIRECTORY / name / "expected.json").read_text())
    for name in DIRECTORIES
}


@pytest.mark.parametrize(
    ("directory", "name"),
    [
        pytest.param(directory, name, marks=[pytest.mark.slow] * ("spark" in directory))
        for directory in EXPECTED
        for name in EXPECTED[directory]
    ],
)
def test_a_saved_stage_loads_and_reproduces_its_recorded_output(spark, directory, name):
    stage = getattr(sparkfs, name.partition("-")[0]).load(FIXTURE_DIRECTORY / directory / name)
    assert snapshot_stage(spark, stage) == EXPECTED[directory][name]


@pytest.mark.parametrize(
    ("directory", "name", "expected_codes"),
    [
        ("format1", "CorrelationFilterModel-narrow", {"notRedundant", "redundant"}),
        ("format1", "SequentialFeatureSelectorModel", {"added", "notAdded"}),
        ("format2", "QualityFilterModel", {"passedChecks"}),
        ("format2", "BorutaSelectorModel-wide", {"confirmed", "rejected"}),
        ("format3", "StabilitySelectorModel", {"stable", "unstable"}),
    ],
)
def test_a_model_saved_without_reason_codes_gets_them_and_renders(
    spark, directory, name, expected_codes
):
    model = getattr(sparkfs, name.partition("-")[0]).load(FIXTURE_DIRECTORY / directory / name)
    report = model.report()
    assert list(report.columns[:4]) == ["feature", "selected", "reason", "reasonCode"]
    assert set(report.reasonCode) == expected_codes
    html = page.render_page(page.ReportData([model], pipeline_summary.merge_reports([model])))
    assert "<img" in html
    assert ("In the reasons, areaUnderROC" in html) == ("added" in expected_codes)


def test_a_model_of_format_1_can_be_saved_again(spark, tmp_path):
    cls, name = sparkfs.CorrelationFilterModel, "CorrelationFilterModel-narrow"
    cls.load(FIXTURE_DIRECTORY / "format1" / name).save(tmp_path / name)
    assert snapshot_stage(spark, cls.load(tmp_path / name)) == EXPECTED["format1"][name]


def test_a_pipeline_that_spark_35_saved_gives_the_same_predictions(spark):
    directory = FIXTURE_DIRECTORY / "format2-spark3.5"
    expected = json.loads((directory / "pipeline_expected.json").read_text())
    model = PipelineModel.load(str(directory / "PipelineModel"))
    scored = model.transform(spark.createDataFrame(*SCORING_ROWS))
    assert collect_vectors(scored).tolist() == expected["vectors"]
    probabilities = [row.probability.toArray() for row in scored.collect()]
    np.testing.assert_allclose(probabilities, expected["probabilities"], rtol=1e-12)

"""Fits on separate executors, which may lack a package."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

import sparkfs
from sparkfs._spark.context import open_fit_context
from tests.deployment.processes import CLUSTER, create_environment
from tests.pipelines import MIXED_COLUMNS, MIXED_SIGNAL, get_selections

pytestmark = [pytest.mark.deployment, pytest.mark.usefixtures("on_executors")]


def assert_reports_equal(stages, expected):
    for stage, expected_stage in zip(stages, expected, strict=True):
        pd.testing.assert_frame_equal(stage.report(), expected_stage.report(), rtol=1e-7)


def list_stage_inputs(fitted, data):
    """Return the input frame of each of the three selectors in the Pipeline."""
    return list(itertools.accumulate(fitted.stages[:2], lambda d, m: m.transform(d), initial=data))


def test_fits_in_parallel_threads_equal_those_on_the_driver(spark, pipeline, fitted, data):
    assert get_selections(fitted)[-1] == MIXED_SIGNAL
    fits = list(zip(pipeline.getStages()[:3], list_stage_inputs(fitted, data), strict=True))
    invalid_frame = data.withColumn("a", F.lit(float("inf")))
    with ThreadPoolExecutor(5) as pool:
        futures = [pool.submit(selector.fit, frame) for selector, frame in [*fits, fits[0]]]
        failing = pool.submit(fits[0][0].fit, invalid_frame)
    assert "infinity" in str(failing.exception())
    assert_reports_equal(
        [future.result() for future in futures], [*fitted.stages[:3], fitted.stages[0]]
    )
    assert not spark.sparkContext._jsc.getPersistentRDDs()


def test_a_builders_master_does_not_make_a_running_cluster_local(spark, pipeline, fitted, data):
    SparkSession.builder.master("local[*]").getOrCreate()
    try:
        assert spark.conf.get("spark.master") == "local[*]"
        # These executors share the driver's disk, so a fit alone would not detect a wrong is_local.
        with open_fit_context(spark, "test") as context:
            assert (context.is_local, context.shared_directory) == (False, None)
        assert_reports_equal([pipeline.getStages()[0].fit(data)], fitted.stages[:1])
    finally:
        SparkSession.builder.master(CLUSTER).getOrCreate()


@pytest.mark.parametrize("stage", range(3))
def test_a_random_input_is_read_once(spark, pipeline, stage):
    read_count = spark.sparkContext.accumulator(0)

    def draw_value():
        read_count.add(1)
        return random.SystemRandom().gauss(0, 1)

    sample = spark.range(1000, numPartitions=2).sample(0.5)
    frame = sample.withColumn("a", F.udf(draw_value, "double").asNondeterministic()())
    frame = frame.selectExpr("a", "-a AS copy", "rand() AS b", "double(a > 0) AS label")
    selector = pipeline.getStages()[stage].copy().setInputCols(["a", "copy", "b"])
    assert "a" in selector.fit(frame).selectedCols
    assert read_count.value == sample.count()


@pytest.mark.parametrize("package", ["sparkfs", "pyarrow", "numba"])
def test_a_missing_worker_package_is_named_in_the_error(
    spark, data, tmp_path, monkeypatch, package
):
    monkeypatch.setattr(
        spark.sparkContext, "pythonExec", str(create_environment(tmp_path, package))
    )
    with pytest.raises(
        ModuleNotFoundError, match=f"cannot import '{package}'.*--archives"
    ) as error:
        sparkfs.BorutaSelector(inputCols=MIXED_COLUMNS).fit(data)
    assert "\n" not in str(error.value)

"""Tests of the job's startup optimizations, which must not change its results."""

import json
import os
import sys

import pytest
from pyspark.ml import PipelineModel

from sparkfs._spark.context import MAX_DRIVER_BYTES_KEY
from sparkfs.job import startup
from sparkfs.job.config import Input
from tests.job.conftest import build_job, create_churn_table, load_selection
from tests.job.test_processes import run_process
from tests.tables import count_jobs

WRAPPER = {"type": "SequentialFeatureSelector", "estimator": "LinearSVC"}


def test_only_a_small_local_input_without_mllib_is_a_short_run(tmp_path):
    def is_short(path, settings=None, *stages):
        return startup.is_short_run(Input(str(path)), settings or {}, stages)

    (tmp_path / "day=1").mkdir()
    for name in ("day=1/a.parquet", "b.parquet", "c.csv"):
        (tmp_path / name).touch()
        os.truncate(tmp_path / name, 100 << 20)
    small = tmp_path / "day=1"
    assert is_short(small, {"spark.master": "local[4]"}, {"type": "BorutaSelector"})
    assert is_short(tmp_path / "b.parquet")
    assert not is_short(tmp_path / "c.csv")
    (tmp_path / "c.csv").unlink()
    assert not is_short(tmp_path)
    assert not is_short(small, {"spark.master": "yarn"})
    assert not is_short(small, {}, WRAPPER)
    assert not is_short(small, {}, {"type": "StabilitySelector", "selector": WRAPPER})
    assert not is_short("hdfs:///b.parquet")
    assert not startup.is_short_run(Input(table="customers"), {})


def test_a_matplotlib_import_error_only_omits_the_plots(tmp_path):
    """`!sparkfs fit` inherits a notebook's MPLBACKEND, which its environment may lack."""
    script = """if True:
        from types import SimpleNamespace
        from sparkfs.report import page

        print(page.render_plot(SimpleNamespace(plot=lambda: __import__("sparkfs.boruta.plot"))))
    """
    process = run_process(tmp_path, sys.executable, "-c", script, MPLBACKEND="absent")
    assert process.returncode == 0, process.stderr
    assert process.stdout.startswith("Key backend")


@pytest.mark.slow
def test_the_model_is_saved_as_spark_would_save_it(sparkfs, spark, tmp_path):
    def read_saved_metadata(directory):
        (part,) = directory.glob("metadata/part-*")
        stages = sorted(stage.name for stage in directory.glob("stages/*"))
        return json.loads(part.read_text()) | {"timestamp": None, "stages": stages}

    sparkfs(sparkfs.write_job(build_job()))
    model = PipelineModel.load(str(tmp_path / "out/model"))
    model.save(str(tmp_path / "by_spark"))
    assert read_saved_metadata(tmp_path / "out/model") == read_saved_metadata(tmp_path / "by_spark")
    assert count_jobs(spark, lambda: model.stages[0].save(tmp_path / "stage")) == 0


@pytest.mark.slow
def test_only_a_small_table_is_collected_without_a_worker(sparkfs, spark, tmp_path, monkeypatch):
    create_churn_table().to_parquet(tmp_path / "churn.parquet")
    table = create_churn_table().assign(churn=0)
    table.to_parquet(tmp_path / "short.parquet")
    table.assign(plan=table.plan * 100).to_parquet(tmp_path / "long.parquet")
    spark.conf.set(MAX_DRIVER_BYTES_KEY, 100_000)
    try:
        large_job = build_job("long.parquet", "large")
        with monkeypatch.context() as patch:
            patch.setattr(spark.sparkContext, "pythonExec", "/absent/python")
            sparkfs("fit --input @churn.parquet --label churn --output @default")
            sparkfs(sparkfs.write_job(build_job("short.parquet", "small")))
            assert "No such file" in sparkfs.get_error(sparkfs.write_job(large_job))
        sparkfs(sparkfs.write_job(large_job))
    finally:
        spark.conf.unset(MAX_DRIVER_BYTES_KEY)
    assert load_selection(tmp_path / "small") == load_selection(tmp_path / "large")


@pytest.mark.slow
def test_user_options_override_the_short_run_jvm_options(tmp_path):
    create_churn_table().to_parquet(tmp_path / "churn.parquet")
    (tmp_path / "job.toml").write_text(build_job("churn.parquet"))
    java_options = (
        "spark.driver.extraJavaOptions=-XX:TieredStopAtLevel=2 -XX:+PrintCommandLineFlags"
    )
    process = run_process(
        tmp_path,
        sys.executable,
        "-m",
        "sparkfs",
        "fit",
        "job.toml",
        "--conf",
        java_options,
        SPARK_SUBMIT_OPTS="",
    )
    assert process.returncode == 0, process.stderr
    assert {"-XX:TieredStopAtLevel=2", f"-XX:MetaspaceSize={256 << 20}"} < {*process.stdout.split()}
    assert load_selection(tmp_path / "out")["dropped"] == ["months"]
    assert "<img" in (tmp_path / "out/report.html").read_text(encoding="utf-8")

"""Tests of how the job reuses, starts and stops a Spark session."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyspark
import pytest
from pyspark.sql import SparkSession

from sparkfs.job import cli, config, stages
from tests.job.conftest import build_job, create_churn_table, load_selection

ROOT = Path(__file__).parents[2]


def run_process(directory, *command, **env):
    return subprocess.run(
        command, cwd=directory, env=os.environ | env, capture_output=True, text=True, timeout=280
    )


@pytest.mark.parametrize("name", ["auto", "local", "hdfs", "s3", "boosted", "glm", "--help"])
def test_examples_are_valid_jobs(spark, name, capsys):
    if name == "--help":
        with pytest.raises(SystemExit):
            cli.main(["fit", "--help"])
        text = "[input]" + capsys.readouterr().out.partition("[input]")[2]
    else:
        text = (ROOT / "conf" / f"{name}.toml").read_text(encoding="utf-8")
    job = config.parse_job(text, name)
    schema = spark.createDataFrame(
        create_churn_table(2).assign(churn=0, start_date="", log_years=0.0)
    ).schema
    for selector in stages.assign_candidates(stages.create_selectors(job), job.input, schema):
        assert selector.getInputCols()[:4] == ["tenure", "months", "plan", "noise"]


def test_missing_java_gives_a_one_line_error(tmp_path):
    (tmp_path / "job.toml").write_text(build_job())
    process = run_process(
        tmp_path, sys.executable, "-m", "sparkfs", "fit", "job.toml", PATH="", JAVA_HOME=""
    )
    assert process.returncode == 1
    message = "Spark needs Java 17 or later: install it, or set JAVA_HOME."
    assert process.stderr == f"sparkfs: error: {message}\n"


def test_the_callers_context_is_not_stopped_by_a_thread_without_a_session(sparkfs, spark):
    def run_job():
        assert SparkSession.getActiveSession() is None
        return sparkfs.get_error(sparkfs.write_job(build_job("absent.csv")))

    with ThreadPoolExecutor(1) as pool:
        assert "absent.csv" in pool.submit(run_job).result()
    assert spark.range(3).count() == 3


def test_the_callers_classic_session_is_used_in_connect_mode(sparkfs, monkeypatch):
    monkeypatch.setenv("SPARK_CONNECT_MODE", "1")
    assert "absent.csv" in sparkfs.get_error(sparkfs.write_job(build_job("absent.csv")))


def test_spark_connect_is_rejected(sparkfs, monkeypatch):
    monkeypatch.setenv("SPARK_CONNECT_MODE_ENABLED", "1")
    assert "cannot run on Spark Connect" in sparkfs.get_error(sparkfs.write_job(build_job()))


@pytest.mark.slow
def test_a_table_is_found_in_a_hive_metastore(tmp_path):
    create_churn_table().to_parquet(tmp_path / "churn")
    create = """
from pyspark.sql import SparkSession
spark = SparkSession.builder.enableHiveSupport().getOrCreate()
spark.read.parquet("churn").write.saveAsTable("customers", format="hive", fileFormat="parquet")
"""
    assert run_process(tmp_path, sys.executable, "-c", create).returncode == 0
    job = build_job().replace('path = "churn.csv"', 'table = "customers"')
    (tmp_path / "job.toml").write_text(job)
    process = run_process(tmp_path, sys.executable, "-m", "sparkfs", "fit", "job.toml")
    assert process.returncode == 0, process.stderr
    assert load_selection(tmp_path / "out")["dropped"] == ["months"]


@pytest.mark.slow
def test_a_failure_inside_spark_shows_no_stack_trace(tmp_path):
    (tmp_path / "data.parquet").write_text("This is not Parquet.")
    (tmp_path / "job.toml").write_text(build_job("data.parquet"))
    process = run_process(tmp_path, sys.executable, "-m", "sparkfs", "fit", "job.toml")
    assert process.returncode == 1
    assert "not a Parquet file" in process.stderr.splitlines()[-1]
    assert "\tat " not in process.stderr + process.stdout


@pytest.mark.slow
@pytest.mark.parametrize("uses_files", [True, False], ids=["--files", "Hadoop URI"])
def test_spark_submit_starts_one_context_with_the_job_files_settings(tmp_path, uses_files):
    create_churn_table().to_csv(tmp_path / "churn.csv", index=False)
    file, events = tmp_path / "else where/job.toml", tmp_path / "events"
    file.parent.mkdir()
    events.mkdir()
    file.write_text(build_job(stage="[spark]\nmaster = 'nowhere'\nexecutor.memory = '1234m'"))
    home = Path(pyspark.__file__).parent
    log_settings = {
        "enabled": "true",
        "dir": events,
        "compress": "false",
        "rolling.enabled": "false",
    }
    options = [
        "--master=local[1]",
        *(f"--conf=spark.eventLog.{k}={v}" for k, v in log_settings.items()),
    ]
    options += ["--files", file.as_uri()] if uses_files else []
    job = [ROOT / "conf/submit.py", "fit", "job.toml" if uses_files else f"file://{file}"]
    process = run_process(tmp_path, home / "bin/spark-submit", *options, *job, SPARK_HOME=str(home))
    assert process.returncode == 0, process.stdout + process.stderr
    assert load_selection(tmp_path / "out")["dropped"] == ["months"]
    (log,) = events.glob("local-*")
    assert '"spark.executor.memory":"1234m"' in log.read_text()


@pytest.mark.slow
def test_demo_drops_the_noise_columns(tmp_path):
    process = run_process(tmp_path, sys.executable, ROOT / "examples/demo.py")
    assert process.returncode == 0, process.stderr
    kept, dropped = process.stdout.split("Dropped ")
    assert "worst " in kept
    assert all(f"noise {number}: " in dropped for number in range(1, 6))

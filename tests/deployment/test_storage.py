"""Saving, loading and overwriting on a local disk, HDFS and S3, including failed writes."""

import json
import os
import sys

import pytest
from pyspark.ml import Pipeline
from pyspark.ml.evaluation import BinaryClassificationEvaluator
from pyspark.ml.regression import LinearRegression
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel

import sparkfs
from sparkfs._spark import paths, write_lock
from sparkfs._spark.filesystem import get_hadoop_file_system
from sparkfs.job.cli import main
from sparkfs.job.output import ApplyOutput
from tests.deployment.conftest import BUCKET
from tests.deployment.processes import APPS, ROOT
from tests.job.conftest import create_churn_table
from tests.pipelines import collect_predictions, describe_stage
from tests.servers import HOST, format_conf_flags, run_process

pytestmark = [pytest.mark.deployment, pytest.mark.usefixtures("spark")]


@pytest.fixture(scope="module")
def tuned(pipeline, data):
    grid = [{pipeline.getStages()[0].threshold: 0.8}]
    evaluator = BinaryClassificationEvaluator()
    return CrossValidator(
        estimator=pipeline, estimatorParamMaps=grid, evaluator=evaluator, numFolds=2
    ).fit(data)


def test_each_stage_overwrites_the_last(store, pipeline, fitted):
    path = f"{store}/a stage"
    for stage in (*pipeline.getStages()[:3], *fitted.stages[:3]):
        stage.write().overwrite().save(path)
        assert describe_stage(type(stage).load(path)) == describe_stage(stage)
    with pytest.raises(FileExistsError):
        stage.save(path)
    with pytest.raises(TypeError, match=r"holds a sparkfs\.SequentialFeatureSelectorModel"):
        sparkfs.BorutaSelectorModel.load(path)


def test_pipeline_and_pipeline_model_in_a_cross_validator_model(store, pipeline, tuned, data):
    """CrossValidatorModel saves its Pipeline and its best PipelineModel with separate writers."""
    path = f"{store}/tuned"
    Pipeline(stages=pipeline.getStages()[:1]).save(path)
    tuned.write().overwrite().save(path)
    loaded = CrossValidatorModel.load(path)
    assert describe_stage(loaded.getEstimator().getStages()[:3]) == describe_stage(
        pipeline.getStages()[:3]
    )
    assert describe_stage(loaded.bestModel.stages[:3]) == describe_stage(tuned.bestModel.stages[:3])
    assert collect_predictions(loaded.transform(data)) == collect_predictions(tuned.transform(data))


@pytest.mark.parametrize("example", ["hdfs", "s3"])
def test_the_example_jobs(spark, hdfs, tmp_path, example):
    root = hdfs if example == "hdfs" else f"s3a://{BUCKET}"
    spark.createDataFrame(create_churn_table()).write.parquet(f"{root}/data/churn")
    text = (ROOT / "conf" / f"{example}.toml").read_text()
    (tmp_path / "job.toml").write_text(text.replace("hdfs://namenode:8020", hdfs))
    assert main(["fit", str(tmp_path / "job.toml")]) == 0
    assert read_selected_columns(spark, f"{root}/models/churn") == ["tenure", "plan"]
    assert apply_and_list_columns(spark, f"{root}/models/churn", f"{root}/data/churn")[:4] == [
        *("customer_id", "tenure", "plan", "churn")
    ]


def read_selected_columns(spark, out):
    return json.loads(get_hadoop_file_system(spark, out).read_text(f"{out}/selection.json"))[
        "selected"
    ]


def apply_and_list_columns(spark, out, source):
    target = f"{out}-applied"
    assert main(["apply", f"--model={out}/model", f"--input={source}", f"--output={target}"]) == 0
    return spark.read.parquet(target).columns


def write_filter_job(spark, directory, threshold):
    """Write job.toml and, if absent, its data. Return the arguments that run the job."""
    spark.createDataFrame(create_churn_table()).write.parquet(f"{directory}/data", mode="ignore")
    text = f"""
        input = {{ path = "{directory}/data", include = ["tenure", "months"] }}
        output = {{ path = "{directory}/out", overwrite = true }}
        stages = [{{ type = "CorrelationFilter", threshold = {threshold} }}]
    """
    get_hadoop_file_system(spark, directory).write_text(f"{directory}/job.toml", text)
    return ["fit", f"{directory}/job.toml"]


def list_names(spark, directory):
    return set(get_hadoop_file_system(spark, directory).list_names(directory))


def test_a_failed_write_preserves_the_previous_version(spark, store, monkeypatch, capsys):
    def raise_disk_full(*args):
        raise OSError("No space left on device")

    path = f"{store}/selector"
    sparkfs.SequentialFeatureSelector(numFolds=2).save(path)
    monkeypatch.setattr(LinearRegression, "write", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        sparkfs.SequentialFeatureSelector(estimator=LinearRegression()).write().overwrite().save(
            path
        )
    assert sparkfs.SequentialFeatureSelector.load(path).getNumFolds() == 2

    assert main(write_filter_job(spark, store, threshold=0.9)) == 0
    monkeypatch.setattr("sparkfs.report.page.render_page", raise_disk_full)
    assert main(write_filter_job(spark, store, threshold=1)) == 1
    assert "No space" in capsys.readouterr().err
    assert read_selected_columns(spark, f"{store}/out") == ["tenure"]


def test_an_overwrite_is_recoverable_after_the_process_is_killed(
    spark, stores, settings, spark_home, tmp_path_factory, monkeypatch
):
    for store in stores.values():
        sparkfs.CorrelationFilter(threshold=0.1).save(f"{store}/selector")
        assert main(write_filter_job(spark, store, threshold=0.9)) == 0
        write_filter_job(spark, store, threshold=1)

    directory = tmp_path_factory.mktemp("killed")
    submit = [spark_home / "bin/spark-submit", *format_conf_flags(settings)]
    command = [*submit, APPS / "stall_in_overwrites.py", *stores.values()]
    env = os.environ | {"SPARK_HOME": str(spark_home), "PYSPARK_DRIVER_PYTHON": sys.executable}
    with run_process(
        command, directory / "overwrites.log", (directory / "stalled").exists, env=env
    ):
        pass

    monkeypatch.setattr(write_lock, "LEASE_SECONDS", 1)
    for store in stores.values():
        for name in ("selector/metadata", "out/selection.json"):
            assert not list_names(spark, f"{store}/{name}")
        assert sparkfs.CorrelationFilter.load(f"{store}/selector").getThreshold() == 0.2
        assert "months" in apply_and_list_columns(spark, f"{store}/out", f"{store}/data")

        sparkfs.CorrelationFilter(threshold=0.3).write().overwrite().save(f"{store}/selector")
        assert sparkfs.CorrelationFilter.load(f"{store}/selector").getThreshold() == 0.3
        assert main(write_filter_job(spark, store, threshold=0.9)) == 0
        assert read_selected_columns(spark, f"{store}/out") == ["tenure"]
        assert list_names(spark, store) == {"data", "job.toml", "selector", "out", "out-applied"}
        for name in ("selector", "out"):
            assert "_sparkfs_replacing" not in list_names(spark, f"{store}/{name}")


def test_overlap_is_detected_through_a_host_alias(spark, stores, capsys):
    root = stores["hdfs"]
    alias = root.replace(HOST, "localhost")
    assert main(write_filter_job(spark, root, threshold=0.9)) == 0
    apply_and_list_columns(spark, f"{root}/out", f"{root}/data")
    files_before = sorted(get_hadoop_file_system(spark, root).list_files(root))
    for source, target, role in [
        ("out-applied", "out-applied", "input"),
        ("out-app*", "out-applied", "input"),
        ("data", "data/inside", "input"),
        ("data", "out/model/inside", "model"),
    ]:
        paths = [f"--model={root}/out", f"--input={root}/{source}", f"--output={alias}/{target}"]
        assert main(["apply", *paths, "--overwrite"]) == 1
        assert f"overlaps the {role}" in capsys.readouterr().err
    assert sorted(get_hadoop_file_system(spark, root).list_files(root)) == files_before


def test_equal_paths_on_different_file_systems_do_not_overlap(spark, stores):
    get_hadoop_file_system(spark, stores["hdfs"]).write_text(f"{stores['hdfs']}/data/part-0", "")
    output = ApplyOutput.from_path(spark, f"{stores['s3']}/data")
    output.check_disjoint(spark, "input", [f"{stores['hdfs']}/data"])
    assert not get_hadoop_file_system(spark, stores["s3"]).exists(f"{stores['s3']}/data")


def test_a_private_directory_on_hdfs_keeps_its_mode_and_owner(spark, stores):
    command = write_filter_job(spark, stores["hdfs"], threshold=0.9)
    system, out = paths.get_hadoop_objects(spark, f"{stores['hdfs']}/out")
    system.mkdirs(out, spark._jvm.org.apache.hadoop.fs.permission.FsPermission("700"))
    system.setOwner(out, "ada", "analysts")
    assert main(command) == 0
    file_system, report = get_hadoop_file_system(spark, stores["hdfs"]), f"{out}/report.html"
    file_system.set_mode(report, 0o600)
    assert main(command) == 0
    assert file_system.get_mode(report) == 0o600
    status = system.getFileStatus(out)
    actual = status.getPermission().toString(), status.getOwner(), status.getGroup()
    assert actual == ("rwx------", "ada", "analysts")

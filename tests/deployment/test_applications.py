"""Separate applications that import sparkfs from a wheel, a zip or git, or use Connect."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.classification import DecisionTreeClassifier

import sparkfs
from tests import datasets
from tests.deployment.processes import (
    APPS,
    CLUSTER,
    ROOT,
    create_environment,
    get_site_packages,
    run_command,
)
from tests.job.conftest import create_churn_table
from tests.pipelines import collect_predictions, create_pipeline, describe_stage, get_selections
from tests.servers import format_conf_flags, run_connect_server

pytestmark = pytest.mark.deployment

ON_EXECUTORS = {"spark.master": CLUSTER, "spark.sparkfs.maxDriverBytes": 0}
# File modes apply to root only after it drops this capability.
ENFORCE_FILE_MODES = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []


def install_package(directory, requirement):
    python = create_environment(directory)
    run_command(directory, python, "-m", "pip", "install", "--no-deps", requirement)
    return python


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in ("sparkfs", "conf"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    run_command(source, sys.executable, "-m", "pip", "wheel", "--no-deps", ".")
    return next(source.glob("sparkfs-*.whl"))


@pytest.fixture(scope="module")
def wheel_python(wheel, tmp_path_factory):
    return install_package(tmp_path_factory.mktemp("wheel"), wheel)


@pytest.fixture
def submit(settings, spark_home, tmp_path):
    def submit(python, *arguments, conf=None, home=spark_home, prefix=(), **env):
        command = [
            home / "bin/spark-submit",
            *format_conf_flags(settings | (conf or {})),
            *arguments,
        ]
        return run_command(
            tmp_path, *prefix, *command, SPARK_HOME=home, PYSPARK_PYTHON=python, **env
        )

    return submit


def check_round_trip(directory, pipeline, model, data, run_application):
    """Save ``pipeline`` and ``model``, run another application on them, and check its output."""
    spark = data.sparkSession
    data.write.parquet(f"{directory}/data")
    pipeline.save(f"{directory}/pipeline")
    model.save(f"{directory}/model")
    log = run_application(APPS / "score_and_refit.py", directory)

    assert collect_predictions(spark.read.parquet(f"{directory}/scored")) == collect_predictions(
        model.transform(data)
    )
    resaved = Pipeline.load(f"{directory}/pipeline again")
    assert describe_stage(resaved.getStages()[:3]) == describe_stage(pipeline.getStages()[:3])
    refitted = PipelineModel.load(f"{directory}/model again")
    assert get_selections(refitted) == get_selections(model)
    refitted_scores = spark.read.parquet(f"{directory}/scored again")
    assert collect_predictions(refitted.transform(data)) == collect_predictions(refitted_scores)
    selector = sparkfs.SequentialFeatureSelectorModel.load(f"{directory}/selector")
    assert describe_stage(selector) == describe_stage(refitted.stages[2])
    return log


def test_madelon_on_executors_from_a_read_only_wheel(spark, wheel_python, submit, tmp_path):
    # Consolidate, or pandas warns of fragmentation.
    table = datasets.load_csv("madelon").copy()
    columns = list(table.columns.drop("Class"))
    table.assign(label=(table.Class > 0) * 1.0, id=table.index).to_parquet(tmp_path / "madelon")
    data = spark.read.parquet(str(tmp_path / "madelon"))
    pipeline = create_pipeline(columns, 6, DecisionTreeClassifier(seed=0))
    model = pipeline.fit(data)
    assert set(get_selections(model)[-1]) <= set(datasets.MADELON_CONFIRMED)

    package, home = get_site_packages(wheel_python.parents[1]) / "sparkfs", tmp_path / "home"
    home.mkdir()
    run_command(tmp_path, "chmod", "-R", "a-w", package, home)
    options = {
        "conf": ON_EXECUTORS,
        "prefix": ENFORCE_FILE_MODES,
        "HOME": home,
        "XDG_CACHE_HOME": home,
    }
    options["NUMBA_CACHE_DIR"] = ""
    try:
        log = check_round_trip(
            tmp_path.as_uri(), pipeline, model, data, lambda *a: submit(wheel_python, *a, **options)
        )
    finally:
        run_command(tmp_path, "chmod", "-R", "u+w", package, home)
    assert str(package) in log
    assert not [*package.rglob("*.nbi"), *home.iterdir()]


def test_a_connect_client_on_s3(stores, pipeline, fitted, data, settings, tmp_path):
    def run_client(*arguments):
        with run_connect_server(tmp_path, settings) as url:
            return run_command(tmp_path, sys.executable, *arguments, SPARK_REMOTE=url)

    assert "pyspark.sql.connect" in check_round_trip(
        stores["s3"], pipeline, fitted, data, run_client
    )


def test_pip_rejects_an_old_pyarrow(wheel, tmp_path):
    python = create_environment(tmp_path, excluded_package="pyarrow")
    (metadata := get_site_packages(tmp_path) / "pyarrow-14.0.2.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: pyarrow\nVersion: 14.0.2\n")
    options = ["--dry-run", "--no-index", "--isolated"]
    with pytest.raises(AssertionError, match="No matching distribution found for pyarrow>="):
        run_command(
            tmp_path, python, "-m", "pip", "install", *options, wheel, PIP_CONFIG_FILE=os.devnull
        )


@pytest.mark.timeout(300)  # Out of memory, Spark hangs.
def test_10000_dense_slots_fit_on_the_default_heap(submit):
    submit(sys.executable, APPS / "fit_wide_vectors.py")


def test_loading_with_synapsemls_wheel(submit):
    submit(sys.executable, APPS / "load_with_synapseml.py")


@pytest.fixture
def job(tmp_path):
    """The arguments of a job in ``tmp_path``."""
    create_churn_table().to_csv(tmp_path / "churn.csv", index=False)
    return ["fit", "--input=churn.csv", "--label=churn", "--exclude=customer_id", "--output=out"]


def read_selected_columns(directory):
    return json.loads((directory / "out/selection.json").read_text())["selected"]


def test_the_job_on_executors_from_a_zip(wheel_python, submit, job, tmp_path):
    archive = shutil.make_archive(tmp_path / "sparkfs", "zip", ROOT, "sparkfs")
    script = wheel_python.parents[1] / "share/sparkfs/submit.py"
    submit(
        create_environment(tmp_path / "env"), "--py-files", archive, script, *job, conf=ON_EXECUTORS
    )
    assert read_selected_columns(tmp_path) == ["tenure", "plan"]


def test_the_job_rejects_spark_submit_in_connect_mode(submit, job):
    script, message = ROOT / "conf/submit.py", "sparkfs: error: .*--conf spark.api.mode=classic"
    with pytest.raises(AssertionError, match=message):
        submit(sys.executable, script, *job, conf={"spark.api.mode": "connect"})


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_installed_command(request, job, tmp_path, origin):
    if origin == "git":
        python = install_package(tmp_path / "env", f"git+{ROOT.as_uri()}")
    else:
        python = request.getfixturevalue("wheel_python")
    # Either switch would start Spark Connect, which the job cannot use.
    env = {"PYSPARK_PYTHON": python, "SPARK_CONNECT_MODE": int(origin == "git")}
    flags = ["--conf=spark.api.mode=connect"] if origin == "wheel" else []
    run_command(tmp_path, Path(python).with_name("sparkfs"), *job, *flags, **env)
    assert read_selected_columns(tmp_path) == ["tenure", "plan"]

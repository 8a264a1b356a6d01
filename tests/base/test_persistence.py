"""Loading corrupt, foreign and newer stages, special characters in paths, and safe overwrites."""

import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from pyspark.ml import Estimator, Pipeline
from pyspark.ml.regression import LinearRegression
from pyspark.ml.util import DefaultParamsReadable, DefaultParamsWritable
from pyspark.sql import SparkSession

from sparkfs import (
    CorrelationFilter,
    CorrelationFilterModel,
    SequentialFeatureSelector,
    SequentialFeatureSelectorModel,
)
from sparkfs._spark import paths
from sparkfs._spark.compat import is_connect
from tests.fixtures.make import FIXTURE_DIRECTORY
from tests.sequential.test_selector import create_regression_selector

pytestmark = [pytest.mark.connect, pytest.mark.usefixtures("spark")]


class Boosting(Estimator, DefaultParamsReadable, DefaultParamsWritable):
    """An estimator from another package, written in Python."""

    def _fit(self, dataset):
        return LinearRegression().fit(dataset)


def rewrite_metadata(directory, change):
    """Apply ``change`` to the metadata text, and delete the checksum files."""
    (part,) = (directory / "metadata").glob("part-*")
    part.write_text(change(part.read_text()))
    for checksum in (directory / "metadata").glob(".*.crc"):
        checksum.unlink()


def create_field_updater(**fields):
    return lambda text: json.dumps(json.loads(text) | fields)


def read_tree(directory):
    return {file: file.is_file() and file.read_bytes() for file in directory.rglob("*")}


def overwrite_stage(path, threshold):
    CorrelationFilter(threshold=threshold).write().overwrite().save(path)


def copy_fixture(cls, path):
    """Copy a format 1 fixture that has an estimator and an evaluator to ``path``."""
    return shutil.copytree(FIXTURE_DIRECTORY / "format1" / cls.__name__, path)


@pytest.fixture
def saved_path(tmp_path):
    CorrelationFilter(threshold=0.5).save(tmp_path / "stage")
    return tmp_path / "stage"


def test_the_metadata_is_strict_json_under_the_public_name(saved_path):
    (part,) = (saved_path / "metadata").glob("part-*")
    metadata = json.loads(part.read_text(), parse_constant=pytest.fail)
    assert (metadata["class"], metadata["formatVersion"]) == ("sparkfs.CorrelationFilter", 3)
    assert metadata["paramMap"] == {"threshold": 0.5}


def test_each_kind_of_invalid_directory_has_a_distinct_error(saved_path):
    with pytest.raises(FileNotFoundError, match="no saved stage"):
        CorrelationFilter.load(saved_path.parent / "absent")
    with pytest.raises(TypeError, match="holds a sparkfs.CorrelationFilter, not a"):
        CorrelationFilterModel.load(saved_path)
    rewrite_metadata(saved_path, create_field_updater(formatVersion=99))
    with pytest.raises(ValueError, match="format version 99.*upgrade"):
        CorrelationFilter.load(saved_path)
    rewrite_metadata(saved_path, lambda text: text[:50])
    with pytest.raises(ValueError, match="truncated"):
        CorrelationFilter.load(saved_path)
    shutil.rmtree(saved_path / "metadata")
    with pytest.raises(ValueError, match="truncated"):
        CorrelationFilter.load(saved_path)


@pytest.mark.parametrize("nested", ["estimator", "estimator/stages/*"])
def test_a_nested_class_must_be_a_stage(tmp_path, nested):
    create_regression_selector(estimator=Pipeline(stages=[LinearRegression()])).save(
        tmp_path / "stage"
    )
    assert SequentialFeatureSelector.load(tmp_path / "stage").getEstimator().getStages()
    (directory,) = (tmp_path / "stage").glob(nested)
    rewrite_metadata(directory, create_field_updater(**{"class": "collections.Counter"}))
    with pytest.raises(TypeError, match="collections.Counter, which is no Estimator"):
        SequentialFeatureSelector.load(tmp_path / "stage")


def test_metadata_that_fails_its_checksum_is_truncated(tmp_path):
    path, stage = tmp_path / "stage", SequentialFeatureSelector(estimator=LinearRegression())
    stage.save(path)
    for directory in (path / "estimator", path):
        (part,) = directory.glob("metadata/part-*")
        assert part.with_name(f".{part.name}.crc").exists()
        part.write_bytes(part.read_bytes()[:50])
        with pytest.raises(ValueError, match=f"{directory} is truncated"):
            SequentialFeatureSelector.load(path)


def create_selector(number):
    """Create a selector with ``number`` as both numFolds and its estimator's maxIter."""
    return SequentialFeatureSelector(numFolds=number, estimator=LinearRegression(maxIter=number))


def load_number(path):
    loaded = SequentialFeatureSelector.load(path)
    assert loaded.getEstimator().getMaxIter() == loaded.getNumFolds()
    return loaded.getNumFolds()


@pytest.mark.slow
def test_two_writers_and_a_reader_at_once(spark, tmp_path):
    def save_selector(number):
        if is_connect(spark):
            spark._set_default_and_active_session(spark)
        try:
            create_selector(number).write().session(spark).overwrite().save(tmp_path)
        except TimeoutError:
            return None
        return number

    create_selector(2).save(tmp_path)
    with ThreadPoolExecutor() as pool:
        writers, numbers = [pool.submit(save_selector, number) for number in (3, 4)], []
        while not all(writer.done() for writer in writers):
            numbers.append(load_number(tmp_path))
    assert 2 not in numbers[numbers.count(2) :]
    assert load_number(tmp_path) in [writer.result() for writer in writers]
    assert len([*tmp_path.rglob("part-*")]) == 2


@pytest.mark.parametrize("top_level", ["metadata", "estimator"])
def test_a_stage_loads_after_an_interrupted_format_2_overwrite(tmp_path, top_level):
    """The new version has been moved in completely, or only its estimator has."""
    old, new = (tmp_path / "_sparkfs_replacing" / (digit * 32) for digit in "ab")
    for version, number in ((old, 2), (new, 3)):
        shutil.copytree(FIXTURE_DIRECTORY / "format2/SequentialFeatureSelector", version)
        rewrite_metadata(version, create_field_updater(paramMap={"numFolds": number}))
    old.with_suffix(".whole").touch()
    for name in {"estimator", "evaluator", top_level}:
        (new / name).rename(tmp_path / name)
    expected = 3 if top_level == "metadata" else 2
    assert SequentialFeatureSelector.load(tmp_path).getNumFolds() == expected
    overwrite_stage(tmp_path, 0.2)
    assert CorrelationFilter.load(tmp_path).getThreshold() == 0.2
    assert len([*tmp_path.rglob("part-*")]) == 1


def test_a_stage_loads_after_an_interrupted_format_1_overwrite(tmp_path):
    backup = copy_fixture(SequentialFeatureSelector, tmp_path / ".stage.overwriting/spare")
    shutil.copytree(backup / "estimator", tmp_path / "stage/selector")  # Of the replaced version.
    assert SequentialFeatureSelector.load(tmp_path / "stage").getEstimator()
    with pytest.raises(FileExistsError):
        CorrelationFilter().save(tmp_path / "stage")
    overwrite_stage(tmp_path / "stage", 0.2)
    assert CorrelationFilter.load(tmp_path / "stage").getThreshold() == 0.2
    assert len([*tmp_path.rglob("part-*")]) == 1


def test_an_incomplete_format_1_backup_does_not_block_a_save(tmp_path):
    backup = copy_fixture(SequentialFeatureSelector, tmp_path / ".stage.overwriting/spare")
    shutil.rmtree(backup / "metadata")
    CorrelationFilter(threshold=0.2).save(tmp_path / "stage")
    assert CorrelationFilter.load(tmp_path / "stage").getThreshold() == 0.2


def test_an_overwrite_follows_a_symlink_and_preserves_the_mode_and_other_files(saved_path):
    latest = saved_path.with_name("latest")
    latest.symlink_to(saved_path)
    saved_path.chmod(0o700)
    (saved_path / "notes.txt").write_text("mine")
    overwrite_stage(latest, 0.2)
    assert CorrelationFilter.load(saved_path).getThreshold() == 0.2
    assert latest.is_symlink()
    assert saved_path.stat().st_mode & 0o777 == 0o700
    assert (saved_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("", "A file."),
        ("part-0.csv", "a,b"),
        ("metadata/part-0.csv", "a,b"),
        ("metadata/_customers.csv", "a,b"),
        ("estimator/metadata/part-00000", '{"class": "org.apache.spark.ml.LogisticRegression"}'),
        ("v1/metadata/part-0.txt", '{"class": "sparkfs.BorutaSelector", "sparkfsVersion": "1"}'),
        ("metadata/part-0.txt", '{"class": "pyspark.ml.pipeline.PipelineModel"}'),
    ],
)
def test_only_a_sparkfs_stage_is_overwritten(tmp_path, file, text):
    (tmp_path / "mine" / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / "mine" / file).write_text(text)
    before = read_tree(tmp_path)
    with pytest.raises(FileExistsError, match="other than a sparkfs stage"):
        overwrite_stage(tmp_path / "mine", 0.2)
    assert read_tree(tmp_path) == before


def test_a_user_file_inside_a_stage_is_not_deleted(tmp_path):
    create_selector(2).save(tmp_path)
    for name in ("metadata/_customers.csv", "estimator/v1/data/part-00000", "evaluator/notes.txt"):
        (file := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
        before = read_tree(tmp_path)
        with pytest.raises(FileExistsError, match=f"other than a sparkfs stage .{name}"):
            overwrite_stage(tmp_path, 0.2)
        assert read_tree(tmp_path) == before
        file.unlink()


@pytest.mark.classic
def test_saved_files_respect_the_umask(tmp_path):
    previous_umask = os.umask(0o077)
    try:
        create_selector(2).save(tmp_path / "stage")
    finally:
        os.umask(previous_umask)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == {0o600, 0o700}


def test_a_relative_path_is_saved_and_loaded(tmp_path):
    """On Connect it is relative to the server's directory, which is a sibling of ``tmp_path``."""
    connect = is_connect(SparkSession.active())
    path = f"../{tmp_path.name}/stage" if connect else os.path.relpath(tmp_path / "stage")
    for number in (2, 3):
        create_selector(number).write().overwrite().save(path)
    assert load_number(path) == load_number(tmp_path / "stage") == 3


@pytest.mark.parametrize("name", ["run[1]", "run{1,2}", "run*", "run?", "run\\1", "r[u]n1/below"])
def test_a_glob_pattern_is_rejected_before_any_write(tmp_path, name):
    copy_fixture(CorrelationFilter, tmp_path / "run1")
    before = read_tree(tmp_path)
    for action in (
        CorrelationFilter.load,
        CorrelationFilter().save,
        lambda p: overwrite_stage(p, 0.2),
    ):
        with pytest.raises(ValueError, match="part of a pattern"):
            action(tmp_path / name)
    assert read_tree(tmp_path) == before


def test_other_special_characters_are_literal(spark, tmp_path):
    path = tmp_path / "10:30, 5%20 #é"
    for threshold in (0.1, 0.2):
        overwrite_stage(path, threshold)
    assert CorrelationFilter.load(path).getThreshold() == 0.2
    create_regression_selector().write().overwrite().save(path)
    assert isinstance(SequentialFeatureSelector.load(path).getEstimator(), LinearRegression)
    assert [*tmp_path.iterdir()] == [path]
    with pytest.raises(ValueError, match=r"Use \./run:1"):
        overwrite_stage("run:1", 0.2)


def test_a_windows_path_is_normalized(saved_path, monkeypatch):
    assert paths.split_root("file:/C:/models/churn") == ("file:/C:", "/models/churn")
    assert paths.get_sibling_path("C:/models/churn", "x") == "C:/models/.churn.x"
    path = str(saved_path).replace("/", "\\")
    with monkeypatch.context() as patch:
        patch.setattr(paths, "os", SimpleNamespace(sep="\\"))
        overwrite_stage(path, 0.2)
        assert CorrelationFilter.load(path).getThreshold() == 0.2
    assert CorrelationFilter.load(saved_path).getThreshold() == 0.2


def test_a_model_loads_without_an_estimator_from_a_newer_spark(tmp_path):
    newer = create_field_updater(paramMap={"pruneTree": True})
    for cls in (SequentialFeatureSelector, SequentialFeatureSelectorModel):
        rewrite_metadata(copy_fixture(cls, tmp_path / cls.__name__) / "estimator", newer)
    error_pattern = "estimator at .* cannot be loaded here .*pruneTree.* version of Spark"
    with pytest.raises(ValueError, match=error_pattern):
        SequentialFeatureSelector.load(tmp_path / "SequentialFeatureSelector")

    path = tmp_path / "SequentialFeatureSelectorModel"
    model = SequentialFeatureSelectorModel.load(path).copy()
    with pytest.raises(ValueError, match=error_pattern):
        model.getEstimator()
    assert "(not loaded)" in repr(model.extractParamMap()[model.estimator])
    assert "(not loaded)" in model.explainParams()

    (line,) = (part.read_text() for part in path.glob("estimator/metadata/part-*"))
    shutil.rmtree(path)
    with pytest.raises(ValueError, match="changed or deleted"):
        model.getEstimator()
    model.save(tmp_path / "again")
    (part,) = tmp_path.glob("again/estimator/metadata/part-*")
    assert part.read_text().strip() == line


def test_an_estimator_loads_once_its_package_is_importable(spark, tmp_path, monkeypatch):
    path = copy_fixture(SequentialFeatureSelectorModel, tmp_path / "model")
    shutil.rmtree(path / "estimator")
    Pipeline(stages=[Boosting()]).save(str(path / "estimator"))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, __name__, None)
        model = SequentialFeatureSelectorModel.load(path)
        model.write().overwrite().save(path)
        with pytest.raises(ValueError, match="Install its package"):
            model.getEstimator()
        data = spark.createDataFrame([[1.0] * len(model.getInputCols())], model.getInputCols())
        assert model.setOutputCol(None).transform(data).columns == model.selectedCols
    assert isinstance(model.getEstimator().getStages()[0], Boosting)


def test_an_estimator_with_data_files_is_not_saved_without_them(tmp_path):
    path = copy_fixture(SequentialFeatureSelectorModel, tmp_path / "model")
    rewrite_metadata(path / "estimator", create_field_updater(**{"class": "absent.Boosting"}))
    (path / "estimator/data").mkdir()
    (path / "estimator/data/part-0.parquet").write_text("PAR1")
    model = SequentialFeatureSelectorModel.load(path)
    with pytest.raises(ValueError, match="No module named 'absent'"):
        model.save(tmp_path / "again")
    assert not (tmp_path / "again").exists()


def test_a_python_estimator_is_overwritten(tmp_path):
    for _ in range(2):
        stage = SequentialFeatureSelector(estimator=Boosting())
        stage.write().overwrite().save(tmp_path)
    assert SequentialFeatureSelector.load(tmp_path).getEstimator().uid == stage.getEstimator().uid


def test_string_columns_have_object_dtype_before_and_after_saving(spark, tmp_path, monkeypatch):
    monkeypatch.setattr("sparkfs._base.metadata._MAX_UNCOMPRESSED_VALUES", 2)
    data = spark.range(50).selectExpr("id AS a", "2 * id AS b", "sin(id) AS c")
    model = CorrelationFilter(inputCols=data.columns).fit(data)
    model.save(tmp_path / "model")
    for fitted_model in (model, CorrelationFilterModel.load(tmp_path / "model")):
        assert fitted_model.report()["partner"].tolist() == [None, "a", None]
    (part,) = (tmp_path / "model/metadata").glob("part-*")
    assert '"name":"partner","dtype":"object","values":{"$strings":["a"]' in part.read_text()

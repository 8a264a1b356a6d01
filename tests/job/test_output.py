"""Writing the job's output never loses existing files."""

import os
import shutil

import pandas as pd
import pytest

from sparkfs import CorrelationFilter
from sparkfs._spark import paths
from sparkfs._spark.filesystem import HadoopFileSystem, get_hadoop_file_system
from sparkfs.job.output import ApplyOutput, FitOutput, read_model
from tests.job.conftest import build_job, load_selection


def snapshot_files(directory):
    return {file: file.is_file() and file.read_bytes() for file in directory.rglob("*")}


def write_output(spark, directory, text, overwrite=True, names=None, output_class=ApplyOutput):
    def write_files(staging_directory):
        for name in names or [f"model/{text}"]:
            output.file_system.write_text(f"{staging_directory}/{name}", text)

    output = output_class.from_path(spark, str(directory))
    output.write_output(write_files, overwrite)


@pytest.mark.slow
def test_overwrite_is_explicit_and_preserves_the_output_on_failure(sparkfs, monkeypatch):
    output_directory = sparkfs.directory / "out"
    output_directory.mkdir()
    sparkfs(sparkfs.write_job(build_job()))
    before = snapshot_files(output_directory)
    refit_command = sparkfs.write_job(build_job(stage="threshold = 1"))
    assert "Pass --overwrite" in sparkfs.get_error(refit_command)

    def raise_disk_full(*args):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("sparkfs.report.page.render_page", raise_disk_full)
        assert "No space left" in sparkfs.get_error(refit_command, "--overwrite")
    assert snapshot_files(output_directory) == before

    sparkfs(refit_command, "--overwrite")
    assert load_selection(output_directory)["dropped"] == []
    assert {path.name for path in sparkfs.directory.iterdir()} == {"churn.csv", "job.toml", "out"}

    for target in ("@out", "@out/model", "@out/model/scored"):
        line = f"apply --model @out/model --input @churn.csv --overwrite --output {target}"
        assert "overlaps the model" in sparkfs.get_error(line)


@pytest.mark.parametrize("foreign_file", ["notes.txt", ".git/config", "model/_mine"])
def test_a_directory_with_unlisted_files_is_never_replaced(spark, tmp_path, foreign_file):
    write_output(spark, tmp_path / "out", "old")
    file = tmp_path / "out" / foreign_file
    file.parent.mkdir(exist_ok=True)
    file.write_text("mine")
    before = snapshot_files(tmp_path)
    with pytest.raises(ValueError, match="which sparkfs did not write"):
        write_output(spark, tmp_path / "out", "new")
    assert snapshot_files(tmp_path) == before


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("churn.csv", "churn.csv", "overlaps the input"),
        ("churn.csv", "", "overlaps the input"),
        ("my data", "my data/out", "overlaps the input"),
        ("my data/a.csv", "link", "overlaps the input"),
        ("my*/*.csv", "my data", "contains 'a.csv'"),
        ("my data", "churn.csv", "is a file"),
        ("my data", "churn.csv/out", "Cannot write the output"),
        ("my data", "run[1]", "part of a pattern"),
        ("my data", "{a,b}/out", "part of a pattern"),
    ],
)
def test_an_invalid_output_path_modifies_no_file(
    sparkfs, forbid_data_scan, source, target, message
):
    (sparkfs.directory / "my data").mkdir()
    (sparkfs.directory / "my data/a.csv").write_text("a_id,x,churn\n1,2,3\n")
    (sparkfs.directory / "link").symlink_to(sparkfs.directory / "my data")
    line = sparkfs.write_job(build_job(source, target))
    before = snapshot_files(sparkfs.directory)
    assert message in sparkfs.get_error(line, "--overwrite")
    assert snapshot_files(sparkfs.directory) == before


def test_an_output_that_matches_the_input_glob_is_rejected(sparkfs, spark):
    names, rows = ["a.csv", "selection.json"], "a_id,x,churn\n1,2,3\n"
    write_output(spark, sparkfs.directory / "my out", rows, names=names, output_class=FitOutput)
    line = sparkfs.write_job(build_job("my*/*.csv", "my out"))
    assert "overlaps the input" in sparkfs.get_error(line, "--overwrite")


@pytest.mark.slow
def test_an_interrupted_overwrite_can_be_read_and_retried(sparkfs, monkeypatch):
    line, move = sparkfs.write_job(build_job(stage="threshold = 1")), HadoopFileSystem.move
    sparkfs(line)
    line = sparkfs.write_job(build_job())

    def fail_at_one_file(system, source, target):
        if target.endswith("/out/model/columns.json"):
            raise OSError("Stopped")
        move(system, source, target)

    with monkeypatch.context() as patch:
        patch.setattr(HadoopFileSystem, "move", fail_at_one_file)
        assert "Stopped" in sparkfs.get_error(line, "--overwrite")
    sparkfs("apply --model @out/model --input @churn.csv --output @narrow")
    assert "months" not in pd.read_parquet(sparkfs.directory / "narrow")
    assert not (sparkfs.directory / "out/selection.json").exists()
    with pytest.raises(FileExistsError, match="interrupted write"):
        CorrelationFilter().write().overwrite().save(sparkfs.directory / "out")
    assert "Pass --overwrite" in sparkfs.get_error(line)
    sparkfs(line, "--overwrite")
    assert load_selection(sparkfs.directory / "out")["dropped"] == ["months"]


def test_neither_command_replaces_the_output_of_the_other(sparkfs, spark, monkeypatch):
    sparkfs(sparkfs.write_job(build_job()))
    shutil.copytree(sparkfs.directory / "out", sparkfs.directory / "other")
    write_output(spark, sparkfs.directory / "narrow", "rows")
    fit = sparkfs.write_job(build_job(output="narrow"))
    apply = "apply --model @out --input @churn.csv --output @other"
    before = snapshot_files(sparkfs.directory)
    monkeypatch.delattr("sparkfs._spark.commit_protocol.VersionedDirectory.write")
    assert "written by `sparkfs fit`" in sparkfs.get_error(apply, "--overwrite")
    assert "written by `sparkfs apply`" in sparkfs.get_error(fit, "--overwrite")
    assert snapshot_files(sparkfs.directory) == before
    assert "part of a pattern" in sparkfs.get_error(apply.replace("@out", "@ou[t]"))


def test_a_symlink_is_followed_and_its_target_keeps_inode_and_mode(spark, tmp_path):
    link, directory = tmp_path / "link", tmp_path / "10:30 %20"
    link.symlink_to(directory)
    write_output(spark, link, "old")
    directory.chmod(0o2700)
    before = directory.stat()
    output = ApplyOutput.from_path(spark, str(link))
    output.check_writable(spark)

    def write_file(staging_directory):
        output.file_system.write_text(f"{staging_directory}/new", "new")
        assert set(tmp_path.iterdir()) == {
            link,
            directory,
        }  # No row is staged outside the directory.

    output.write_output(write_file, overwrite=True)
    assert link.is_symlink()
    assert (directory.stat().st_ino, directory.stat().st_mode) == (before.st_ino, before.st_mode)
    assert {file.name for file in directory.glob("[!.]*")} == {"new", "_sparkfs_files.json"}
    with pytest.raises(ValueError, match="overlaps the input"):
        output.check_disjoint(spark, "input", [f"file:{directory}"])


def test_the_umask_and_the_modes_of_replaced_files_are_preserved(spark, tmp_path):
    def write_rows(staging_directory):
        spark.range(4).selectExpr("id", "id % 2 AS odd").write.partitionBy("odd").parquet(
            staging_directory
        )
        version_modes.append(paths.to_local_path(staging_directory).parent.stat().st_mode & 0o777)

    def get_modes(pattern):
        return {path.stat().st_mode & 0o777 for path in tmp_path.rglob(pattern)}

    output = ApplyOutput.from_path(spark, str(tmp_path / "out"))
    previous_umask, version_modes = os.umask(0o077), []
    try:
        output.write_output(write_rows, overwrite=False)
        assert get_modes("*") == {0o600, 0o700}
        (tmp_path / "out/_SUCCESS").chmod(0o640)
        os.umask(0o022)
        output.write_output(write_rows, overwrite=True)
        assert (get_modes("part-*"), get_modes("_SUCCESS")) == ({0o600}, {0o640})
        assert version_modes[-1] == 0o700
        output.file_system.write_text(f"{tmp_path}/out/_SUCCESS", "As writeReport does.")
        assert get_modes("_SUCCESS") == {0o640}
    finally:
        os.umask(previous_umask)


def test_a_partially_committed_output_is_rejected_as_input(sparkfs, spark, monkeypatch):
    def fail_at_marker(system, source, target):
        if target.endswith("/rows/_SUCCESS"):
            raise OSError("Stopped")
        move(system, source, target)

    move = HadoopFileSystem.move
    monkeypatch.setattr(HadoopFileSystem, "move", fail_at_marker)
    with pytest.raises(OSError, match="Stopped"):
        write_output(
            spark, sparkfs.directory / "rows", "x,churn\n1,2\n", names=["part-0.csv", "_SUCCESS"]
        )
    assert "is incomplete" in sparkfs.get_error(sparkfs.write_job(build_job("rows")))


def test_a_model_without_its_columns_file_is_rejected(spark, tmp_path):
    names = ["model/stages/0", "model/columns.json", "selection.json"]
    write_output(spark, tmp_path, "{}", names=names, output_class=FitOutput)
    (tmp_path / "model/columns.json").unlink()
    for path in (tmp_path, tmp_path / "model"):
        with pytest.raises(ValueError, match="columns.json is missing"):
            read_model(spark, str(path), str)


def test_a_failed_first_write_leaves_nothing(spark, tmp_path):
    ApplyOutput.from_path(spark, str(tmp_path / "out")).check_writable(spark)
    with pytest.raises(UnicodeEncodeError):
        write_output(spark, tmp_path / "out", "\ud800", names=["half"])
    assert not snapshot_files(tmp_path)


def test_a_cleanup_error_does_not_mask_the_write_error(spark, tmp_path, monkeypatch):
    def refuse_connection(*args):
        raise OSError("Connection refused")

    monkeypatch.setattr(HadoopFileSystem, "delete", refuse_connection)
    with pytest.raises(UnicodeEncodeError):
        write_output(spark, tmp_path / "out", "\ud800", names=["half"])


@pytest.mark.parametrize("work_directory", [".out.replacing", "out/_sparkfs_replacing"])
def test_an_interrupted_overwrite_by_an_earlier_release_is_recovered(
    spark, tmp_path, work_directory
):
    def write_fit(directory, text, overwrite=True):
        names = [f"model/stages/{text}", "selection.json"]
        write_output(spark, directory, text, overwrite, names, FitOutput)

    output_directory, old = tmp_path / "out", tmp_path / work_directory / ("0a" * 16)
    write_fit(output_directory, "half moved")
    (output_directory / "model/stages/half moved").unlink()
    write_fit(old, "old")
    old.with_suffix(".whole").touch()
    for path in (output_directory, output_directory / "model"):
        assert read_model(spark, str(path), str) == f"{old.as_uri()}/model"
    with pytest.raises(ValueError, match="Pass --overwrite"):
        write_fit(output_directory, "new", overwrite=False)
    write_fit(output_directory, "new")
    assert [*tmp_path.iterdir()] == [output_directory]
    assert [file.name for file in output_directory.rglob("stages/[!.]*")] == ["new"]


def test_long_text_is_read_back_unchanged(spark, tmp_path):
    text, file_system = "première\r\n" * 10_000, get_hadoop_file_system(spark, str(tmp_path))
    file_system.write_text(f"{tmp_path}/file", text)
    assert file_system.read_text(f"{tmp_path}/file") == text

"""The job's output directories, and the checks that prevent data loss on overwrite.

Each directory has a manifest of its files, and is replaced only if it contains no other file.
"""

import json
import posixpath
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Self, override
from urllib.parse import unquote

from py4j.protocol import Py4JJavaError
from pyspark.sql import SparkSession

from sparkfs._spark import paths
from sparkfs._spark.commit_protocol import WORK_DIRECTORY, Manifest, VersionedDirectory
from sparkfs._spark.filesystem import HadoopFileSystem, get_hadoop_file_system
from sparkfs.job.messages import format_error

# Readers of Parquet and CSV directories skip names that start with an underscore.
_MANIFEST_FILE = "_sparkfs_files.json"
# The manifest marks a complete version for sparkfs, and the other three for other programs.
_MOVE_ORDER = {_MANIFEST_FILE: 1, "report.html": 2, "selection.json": 3, "_SUCCESS": 3}


class JobOutput(VersionedDirectory[HadoopFileSystem]):
    @classmethod
    def from_path(cls, spark: SparkSession, path: str) -> Self:
        uri = paths.resolve_symlinks(paths.qualify_path(spark, paths.validate_path(spark, path)))
        return cls(get_hadoop_file_system(spark, uri), paths.validate_path(spark, uri))

    def check_disjoint(self, spark: SparkSession, role: str, uris: Iterable[str]) -> None:
        """Raise if the output is, contains or is inside one of the qualified ``uris``."""
        # Spark lists a frame's files percent-encoded, and Hadoop's qualified paths are unencoded.
        source_uris = sorted({variant for uri in uris for variant in (uri, unquote(uri))})
        aliases = {_find_alias(self.path, paths.resolve_symlinks(uri)): uri for uri in source_uris}
        for alias, uri in aliases.items():
            if alias and (alias == self.path or self._is_same_directory(spark, alias)):
                raise ValueError(
                    f"The output {self.path} overlaps the {role} ({unquote(uri)}). "
                    "Choose another path."
                )

    def check_writable(self, spark: SparkSession) -> None:
        """Raise OSError if a probe file cannot be created in the output directory."""
        self._is_same_directory(spark, self.path)

    def write_output(self, write_files: Callable[[str], None], overwrite: bool) -> None:
        """Commit the files that ``write_files`` writes to a directory, and their manifest."""

        def write_version(directory: str, check_lock: Callable[[], None]) -> None:
            self._restrict_access(posixpath.dirname(directory))
            write_files(directory)
            manifest_json = json.dumps(sorted(self.file_system.list_files(directory)), indent=0)
            self.file_system.write_text(f"{directory}/{_MANIFEST_FILE}", manifest_json)

        self.write(write_version, overwrite)

    @override
    def get_version_id(self, directory: str) -> str | None:
        """Return the model's file names, which are unique, or None if a file is missing.

        Version 0.2.0 could move the manifest before the files that it lists.
        """
        files = sorted(file for file in self.read_manifest(directory) if file.startswith("model/"))
        is_complete = all(self.file_system.exists(f"{directory}/{file}") for file in files)
        return " ".join(files) if files and is_complete else None

    @override
    def read_manifest(self, directory: str) -> list[str]:
        if self.file_system.is_file(file := f"{directory}/{_MANIFEST_FILE}"):
            # The file can be truncated, or a writer can delete it after that check.
            with suppress(json.JSONDecodeError, FileNotFoundError):
                return [_MANIFEST_FILE, *json.loads(self.file_system.read_text(file))]
        return []

    @override
    def list_replaceable_files(self, manifest: Manifest, overwrite: bool) -> list[str]:
        files = []
        for file in self.file_system.list_files(self.path):
            if not file:
                raise self._create_conflict_error("is a file, which sparkfs did not write")
            if not file.startswith(f"{WORK_DIRECTORY}/"):
                if file not in manifest:
                    raise self._create_conflict_error(
                        f"contains {file!r}, which sparkfs did not write"
                    )
                files.append(file)
        kind = (FitOutput if "selection.json" in manifest else ApplyOutput).kind
        if manifest.entries and kind != self.kind:
            raise self._create_conflict_error(f"was written by `{kind}`, not by `{self.kind}`")
        if manifest.entries and not overwrite:
            raise ValueError(
                f"The output {self.path} already exists. Pass --overwrite to replace it."
            )
        return files

    @override
    def get_move_order(self, file: str) -> int:
        return _MOVE_ORDER.get(file, 0)

    def _restrict_access(self, version_directory: str) -> None:
        """Restrict the staging directory to the old part files' readers. Spark writes 0644."""
        file_system = self.file_system
        old_parts = (f"{self.path}/{file}" for file in self.read_manifest(self.path))
        old_part = next((p for p in old_parts if "/part-" in p and file_system.is_file(p)), None)
        if old_part and not (mode := file_system.get_mode(old_part)) & 0o004:
            file_system.create_marker(f"{version_directory}/_private")
            mask = 0o770 if mode & 0o040 else 0o700
            file_system.set_mode(version_directory, file_system.get_mode(version_directory) & mask)

    def _is_same_directory(self, spark: SparkSession, alias: str) -> bool:
        """Test whether a file that is created in the output appears in ``alias``."""
        try:
            with self.create_probe() as probe_name:
                return get_hadoop_file_system(spark, alias).exists(f"{alias}/{probe_name}")
        except (OSError, Py4JJavaError) as error:
            raise OSError(f"Cannot write the output {self.path}: {format_error(error)}") from error

    def _create_conflict_error(self, cause: str) -> ValueError:
        return ValueError(
            f"The output {self.path} already exists and {cause}. It will not be replaced, even "
            "with --overwrite. Choose another path, or move the existing files."
        )


class FitOutput(JobOutput):
    kind = "sparkfs fit"


class ApplyOutput(JobOutput):
    kind = "sparkfs apply"
    has_snapshots = False


def check_complete_input(spark: SparkSession, path: str) -> None:
    """Raise if ``path`` is the output of an `apply` whose commit is incomplete."""
    directory = ApplyOutput(file_system := get_hadoop_file_system(spark, path), path)
    if file_system.is_file(path) or file_system.exists(f"{path}/_SUCCESS"):
        return
    if directory.has_pending_record():
        raise ValueError(
            f"The input {path} is incomplete: the `sparkfs apply` that writes it is running or was "
            "killed. Wait for it, or run it again with --overwrite."
        )


def read_model[T](spark: SparkSession, path: str, load_model: Callable[[str], T]) -> T:
    """Call ``load_model`` on one version of ``DIR/model``, given that path or ``DIR``.

    Any other directory with a saved PipelineModel is loaded directly.
    """
    output = FitOutput.from_path(spark, path)
    file_system = output.file_system

    def load_existing_model(directory: str) -> T:
        if not file_system.exists(f"{directory}/stages"):
            raise ValueError(
                f"There is no PipelineModel at {path}. `sparkfs fit` writes one to DIR/model."
            )
        parent, base_name = posixpath.split(directory)
        is_listed = f"{base_name}/columns.json" in output.read_manifest(parent)
        if is_listed and not file_system.exists(f"{directory}/columns.json"):
            raise create_model_error(directory, "columns.json is missing")
        return load_model(directory)

    parent = FitOutput(file_system, posixpath.dirname(output.path))
    is_subdirectory = paths.split_root(output.path)[1].endswith("/model")
    if is_subdirectory and not output.has_version() and parent.has_version():
        output = parent
    elif file_system.exists(f"{output.path}/stages"):
        return load_existing_model(output.path)
    return output.read(lambda version: load_existing_model(f"{version}/model"))


def create_model_error(path: str, cause: str) -> ValueError:
    return ValueError(
        f"Cannot load the model from {path}: {cause.rstrip('.')}. Copy the entire model "
        "directory again, or run `sparkfs fit` again."
    )


def _find_alias(directory: str, source_uri: str) -> str | None:
    """Return the URI of ``directory`` on the storage of ``source_uri``, if they may overlap.

    Two URIs of one directory can differ in scheme, host and letter case, so those are ignored.
    """
    root, source_path = paths.split_root(source_uri)
    source_parts = source_path.rstrip("/").split("/")
    parts = paths.split_root(directory)[1].rstrip("/").split("/")
    if any(a.casefold() != b.casefold() for a, b in zip(source_parts, parts, strict=False)):
        return None
    return root + "/".join(source_parts[: len(parts)] + parts[len(source_parts) :])

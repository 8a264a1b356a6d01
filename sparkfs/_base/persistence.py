"""One writer and one reader for every Estimator and Model. docs/format.md gives the format."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self, override

from pyspark.ml import Model
from pyspark.ml.util import MLReadable, MLReader, MLWritable, MLWriter
from pyspark.sql import SparkSession

from sparkfs._base import metadata
from sparkfs._base.nested import SavedStage, StageLoadError, save_nested_stage
from sparkfs._base.params import Configurable, NestedParam
from sparkfs._log import logger
from sparkfs._spark import paths
from sparkfs._spark.commit_protocol import Manifest, VersionedDirectory
from sparkfs._spark.compat import get_default_values
from sparkfs._spark.filesystem import FileSystem, get_file_system
from sparkfs._version import __version__

FORMAT_VERSION = 3
_STAGE_DIRECTORIES = ("metadata", "estimator", "evaluator", "selector")
# Spark's writers add these to a directory of part files. The last two are from Databricks.
_COMMITTER_FILES = ("_SUCCESS", "_temporary/*", "_started_*", "_committed_*")


class Persistent(Configurable, MLReadable, MLWritable):
    """Saves and loads a stage's Params, its nested stages, and the result of `_get_state`."""

    def write(self) -> MLWriter:
        return _StageWriter(self)

    @classmethod
    def read(cls) -> MLReader[Self]:
        return _StageReader(cls)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        return cls.read().load(os.fspath(path))

    @classmethod
    def _get_class_name(cls) -> str:
        """Return the saved class name. It is the public name, so that modules can be moved."""
        module = "sparkfs" if cls.__module__.startswith("sparkfs.") else cls.__module__
        return f"{module}.{cls.__name__}"

    def _get_state(self) -> dict[str, Any]:
        """Return the state to save in addition to the Params."""
        return {}

    def _set_state(self, state: dict[str, Any]) -> None:
        """Restore the result of `_get_state`."""


class _StageWriter(MLWriter):
    def __init__(self, stage: Persistent) -> None:
        super().__init__()
        self._stage = stage

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save through the commit protocol. Spark's overwrite would delete ``path`` first."""
        directory = _StageDirectory.from_path(self.sparkSession, path)
        self._format_metadata()  # A stage that cannot be saved fails here, before any write.
        directory.check_replaceable(self.shouldOverwrite)
        directory.write(self._write_stage, self.shouldOverwrite)

    def saveImpl(self, path: str) -> None:
        self._write_stage(path, lambda: None)

    def _write_stage(self, path: str, check_lock: Callable[[], None]) -> None:
        spark, nested_files = self.sparkSession, []
        file_system = get_file_system(spark, path)
        for name, stage in self._get_nested_stages().items():
            check_lock()
            if isinstance(stage, Persistent):  # It needs no commit of its own.
                stage.write().session(spark).saveImpl(f"{path}/{name}")
            else:
                save_nested_stage(spark, stage, f"{path}/{name}")
            nested_files += [f"{name}/{file}" for file in file_system.list_files(f"{path}/{name}")]
        check_lock()
        # The metadata comes last, so it marks a complete directory.
        file_system.write_line(f"{path}/metadata", self._format_metadata(sorted(nested_files)))

    def _get_nested_stages(self) -> dict[str, Any]:
        """Return the nested stages by Param name. Load a `SavedStage` only if it has data files."""
        stage = self._stage
        return {
            p.name: v if isinstance(v, SavedStage) and v.is_metadata_only else stage.getOrDefault(p)
            for p, v in stage._paramMap.items()
            if isinstance(p, NestedParam)
        }

    def _format_metadata(self, nested_files: Sequence[str] = ()) -> str:
        stage, nested_stages = self._stage, self._get_nested_stages()
        for name, value in nested_stages.items():
            if not isinstance(value, MLWritable | SavedStage):
                raise TypeError(
                    f"The {name}, a {type(value).__name__}, is not MLWritable. Implement "
                    f"MLWritable, or call stage.clear(stage.{name}) to save without it."
                )
        params = {p.name: v for p, v in stage._paramMap.items() if p.name not in nested_stages}
        document = {
            "class": stage._get_class_name(),
            "formatVersion": FORMAT_VERSION,
            "sparkfsVersion": __version__,
            "sparkVersion": self.sparkSession.version,
            "timestamp": round(time.time() * 1000),
            "uid": stage.uid,
            "paramMap": params,
            "defaultParamMap": get_default_values(stage),
            "nested": sorted(nested_stages),
            "nestedFiles": list(nested_files),
            "state": stage._get_state(),
        }
        return metadata.format_metadata(document)


class _StageReader[S: Persistent](MLReader[S]):
    def __init__(self, cls: type[S]) -> None:
        super().__init__()
        self._cls = cls

    def load(self, path: str) -> S:
        return _StageDirectory.from_path(self.sparkSession, path).read(self._load_version)

    def _load_version(self, directory: str) -> S:
        spark = self.sparkSession
        if not metadata.find_file(spark, directory):
            if get_file_system(spark, directory).exists(directory):
                raise metadata.create_corruption_error(directory, "it has no single metadata file")
            raise FileNotFoundError(f"There is no saved stage at {directory}. Check the path.")
        document = self._read_metadata(directory)
        stage = self._cls()._resetUid(document["uid"])
        stage._setDefault(**document["defaultParamMap"])
        stage.setParams(**document["paramMap"])
        for name in document["nested"]:
            param = stage.getParam(name)
            assert isinstance(param, NestedParam)
            saved_stage = SavedStage.from_path(spark, f"{directory}/{name}", param.base_class)
            try:
                stage.set(param, saved_stage.read(spark))
            except StageLoadError as error:
                if not isinstance(stage, Model):
                    raise
                logger.warning("%s The Model transforms without it.", error)
                stage.set(param, saved_stage)
        stage._set_state(document["state"])
        return stage

    def _read_metadata(self, path: str) -> dict[str, Any]:
        document = metadata.read_metadata(self.sparkSession, path)
        expected = self._cls._get_class_name()
        if document is None:
            raise metadata.create_corruption_error(path)
        if document["class"] != expected:
            raise TypeError(
                f"{path} holds a {document['class']}, not a {expected}. "
                f"Load it with {document['class'].rpartition('.')[2]}.load."
            )
        if document["formatVersion"] > FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {document['formatVersion']}, from a newer sparkfs "
                f"({document['sparkfsVersion']}). sparkfs {__version__} reads up to version "
                f"{FORMAT_VERSION}: upgrade sparkfs."
            )
        return document


@dataclass(frozen=True)
class _StageDirectory(VersionedDirectory[FileSystem]):
    """A saved stage, whose metadata is the manifest. The directory may contain other files."""

    spark: SparkSession

    kind = "save"

    @classmethod
    def from_path(cls, spark: SparkSession, path: str | os.PathLike[str]) -> Self:
        path = paths.validate_path(spark, os.fspath(path))
        return cls(get_file_system(spark, path), path, spark)

    @override
    def get_version_id(self, directory: str) -> str | None:
        return metadata.find_file(self.spark, directory)

    @override
    def read_manifest(self, directory: str) -> list[str]:
        document = metadata.read_metadata(self.spark, directory)
        if not document or "sparkfsVersion" not in document:
            return []
        # Formats 1 and 2 list no files, so Spark's naming patterns identify them. The manifest of
        # a backup from their overwrite also covers the remaining files of the replaced version.
        nested_names = document["nested"] if directory == self.path else _STAGE_DIRECTORIES[1:]
        patterns = [
            f"{name}/*/{file}" for name in nested_names for file in ("part-*", *_COMMITTER_FILES)
        ]
        metadata_files = [f"metadata/{file}" for file in _COMMITTER_FILES]
        metadata_files += filter(None, [metadata.find_file(self.spark, directory)])
        return metadata_files + document.get("nestedFiles", patterns)

    @override
    def list_replaceable_files(self, manifest: Manifest, overwrite: bool) -> list[str]:
        file_system, path = self.file_system, self.path
        if manifest.entries:
            files = [
                f"{name}/{file}"
                for name in _STAGE_DIRECTORIES
                for file in file_system.list_files(f"{path}/{name}")
            ]
            foreign_file = next((file for file in files if file not in manifest), None)
        else:
            files, all_files = [], file_system.list_files(path)
            foreign_file = next((f for f in all_files if not f.startswith((".", "_"))), None)
        if not overwrite and (manifest.entries or foreign_file is not None):
            raise FileExistsError(f"{path} already exists. Use write().overwrite().save(path).")
        if foreign_file is not None:
            raise FileExistsError(
                f"{path} holds something other than a sparkfs stage ({foreign_file or 'a file'}), "
                "so it is not overwritten. Save to another path, or delete it first."
            )
        return files

    @override
    def get_move_order(self, file: str) -> int:
        return int(file.startswith("metadata/"))

"""Saves and loads the estimator or evaluator in a Param, through its own writer and reader."""

import json
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from pyspark.ml import Estimator, Pipeline, Transformer
from pyspark.ml.evaluation import Evaluator
from pyspark.sql import SparkSession

from sparkfs._base import metadata
from sparkfs._base.loading import check_saved_class, import_saved_class, load_stage
from sparkfs._spark.filesystem import get_file_system

_IS_METADATA_SQL = "_metadata.file_path RLIKE '/metadata/[^/]+$'"
_ROOT_METADATA_KEY = "metadata"


class StageLoadError(ValueError):
    """A nested stage is intact, but requires a package or Spark version that is not installed."""


@dataclass(frozen=True, repr=False)
class SavedStage:
    """A saved nested stage, which is the Param's placeholder value until it can be loaded.

    Its metadata is in memory, so it can be saved again without being loaded.
    """

    path: str
    base_class: type
    metadata_lines: dict[str, str]
    """The metadata of the stage and its nested stages, by directory relative to ``path``."""

    is_metadata_only: bool
    """False if there are other files, as when a Pipeline holds a fitted Model."""

    @classmethod
    def from_path(cls, spark: SparkSession, path: str, base_class: type) -> SavedStage:
        if not metadata.find_file(spark, path):
            raise metadata.create_corruption_error(path, "it has no metadata")
        frame = metadata.read_lines(spark, path)
        directories = {posixpath.dirname(file) for file in frame.inputFiles()}
        rows = frame.where(_IS_METADATA_SQL).select("_metadata.file_path", "value").collect()
        lines = {unquote(posixpath.dirname(file)): line for file, line in rows}
        expected_count = sum(directory.endswith("/metadata") for directory in directories)
        is_valid = all(metadata.parse_metadata(line) for _, line in rows)
        if len(lines) < expected_count or not is_valid:
            raise metadata.create_corruption_error(path)
        root = min(lines, key=len).removesuffix(_ROOT_METADATA_KEY)
        relative_lines = {directory.removeprefix(root): line for directory, line in lines.items()}
        is_metadata_only = expected_count == len(directories)
        return cls(path, base_class, relative_lines, is_metadata_only)

    def read(self, spark: SparkSession) -> Any:
        """Load the stage. Check each class first: Spark's readers instantiate any saved class."""
        for line in self.metadata_lines.values():
            self._import_class(line, (Estimator, Evaluator, Transformer))
        cls = self._import_class(self.metadata_lines[_ROOT_METADATA_KEY], (self.base_class,))
        with self._wrap_errors():
            if cls is Pipeline:
                return load_stage(spark, self.path)
            return cls.read().session(spark).load(self.path)

    def load(self) -> Any:
        """Retry `read`: the missing package may have been installed since the first attempt."""
        spark = SparkSession.active()
        has_metadata = metadata.find_file(spark, self.path)
        if not has_metadata or self.from_path(spark, self.path, self.base_class) != self:
            raise ValueError(
                f"{self.path} could not be loaded with its Model, and has since been changed or "
                "deleted. Save the Model, and load it from there."
            )
        return self.read(spark)

    def __repr__(self) -> str:
        return f"{json.loads(self.metadata_lines[_ROOT_METADATA_KEY])['class']} (not loaded)"

    def _import_class(self, line: str, base_classes: tuple[type, ...]) -> Any:
        class_name = json.loads(line)["class"]
        with self._wrap_errors():
            cls = import_saved_class(class_name)
        check_saved_class(self.path, class_name, cls, base_classes)
        return cls

    @contextmanager
    def _wrap_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            stage_metadata = json.loads(self.metadata_lines[_ROOT_METADATA_KEY])
            param_name = posixpath.basename(self.path)
            cause = " ".join(str(error).split("\n\tat ")[0].split("JVM stacktrace")[0].split())
            raise StageLoadError(
                f"The {param_name} at {self.path}, a {stage_metadata['class']}, cannot be loaded "
                "here "
                f"({cause}). Install its package, or use the version of Spark that saved it "
                f"({stage_metadata.get('sparkVersion')})."
            ) from error


def save_nested_stage(spark: SparkSession, stage: Any, path: str) -> None:
    if isinstance(stage, SavedStage):
        for directory, line in stage.metadata_lines.items():
            get_file_system(spark, path).write_line(f"{path}/{directory}", line)
        return
    stage.write().session(spark).save(path)

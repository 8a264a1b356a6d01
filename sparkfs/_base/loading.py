"""Loads a saved stage of any class, without pyspark's loader for the stages of a Pipeline.

Importing SynapseML replaces that loader by one that accepts only its own and pyspark's classes.
"""

import importlib
import os
from typing import Any

from pyspark.ml import Estimator, Pipeline, PipelineModel, Transformer
from pyspark.ml.pipeline import PipelineSharedReadWrite
from pyspark.ml.util import DefaultParamsReader, MLReadable
from pyspark.sql import SparkSession

_PYTHON_PACKAGES = {"org.apache.spark": "pyspark", "com.microsoft.azure.synapse.ml": "synapse.ml"}
"""A stage that wraps a Java object is saved under its Java class."""


def loadPipeline(path: str | os.PathLike[str]) -> Any:
    """Load a Pipeline or a PipelineModel, also after SynapseML has been imported.

    Like ``PipelineModel.load`` without SynapseML, it imports the modules that the saved metadata
    names. Load only from a path that you trust.

    Parameters
    ----------
    path : str or os.PathLike
        The directory that ``save`` wrote.

    Returns
    -------
    Pipeline or PipelineModel
        Whichever was saved.
    """
    return load_stage(SparkSession.active(), os.fspath(path))


def load_stage(spark: SparkSession, path: str) -> Any:
    stage_metadata = DefaultParamsReader.loadMetadata(path, spark)
    cls = import_saved_class(stage_metadata["class"])
    check_saved_class(path, stage_metadata["class"], cls, (Estimator, Transformer))
    if cls not in (Pipeline, PipelineModel):
        return cls.read().session(spark).load(path)
    stage_paths = list_stage_paths(path, stage_metadata["paramMap"]["stageUids"])
    stages = [load_stage(spark, stage_path) for stage_path in stage_paths]
    return cls(stages=stages)._resetUid(stage_metadata["uid"])


def list_stage_paths(path: str, uids: list[str]) -> list[str]:
    """List the directories of the stages `uids` of the Pipeline that is saved at `path`."""
    return [
        PipelineSharedReadWrite.getStagePath(uid, index, len(uids), f"{path}/stages")
        for index, uid in enumerate(uids)
    ]


def import_saved_class(qualified_name: str) -> Any:
    """Import the Python object for the ``class`` in a stage's metadata."""
    for java_package, python_package in _PYTHON_PACKAGES.items():
        qualified_name = qualified_name.replace(java_package, python_package)
    module_name, _, class_name = qualified_name.rpartition(".")
    return getattr(importlib.import_module(module_name), class_name)


def check_saved_class(path: str, class_name: str, cls: Any, base_classes: tuple[type, ...]) -> None:
    """Raise unless ``cls``, saved as ``class_name``, is a readable subclass of ``base_classes``."""
    is_subclass = isinstance(cls, type) and issubclass(cls, base_classes)
    if not (is_subclass and issubclass(cls, MLReadable)):
        expected = " or ".join(base.__name__ for base in base_classes)
        raise TypeError(
            f"Cannot load {path}: it names the class {class_name}, which is no {expected}."
        )

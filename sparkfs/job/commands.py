"""The `fit`, `apply` and `drift` commands. Each validates its arguments before it reads rows."""

import json
import math
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import pandas as pd
from py4j.protocol import Py4JJavaError
from pyspark.ml import PipelineModel
from pyspark.sql import SparkSession
from pyspark.sql import types as T

from sparkfs._base import metadata
from sparkfs._base.loading import list_stage_paths, load_stage
from sparkfs._base.model import SelectorModel
from sparkfs._data.schema import STRING_TYPES
from sparkfs._data.struct_fields import NestedSchema
from sparkfs._log import format_names, logger
from sparkfs._spark import paths
from sparkfs._spark.filesystem import get_hadoop_file_system
from sparkfs.job import fitting, output, stages
from sparkfs.job.config import Input, Job
from sparkfs.job.messages import format_error
from sparkfs.job.readers.base import FittedColumns, InputReader
from sparkfs.job.readers.factory import get_path_format, open_reader
from sparkfs.quality.drift import DriftModel, DriftReference
from sparkfs.report import page, pipeline_summary

_COLUMNS_FILE = "columns.json"
_NON_NUMERIC_TYPES = ("string", "boolean")
_TIMESTAMP_FORMAT = "yyyy-MM-dd'T'HH:mm:ss.SSSSSS"


def run_fit(spark: SparkSession, job: Job) -> page.ReportData:
    """Fit the selectors of `job` and return the data of its report.

    The stages are fitted in order on the training rows of `job.input`, which are cached.
    The directory `job.output` receives model/, selection.json and report.html in one commit.
    """
    stages.create_selectors(job)  # Validates the Params before the input is opened.
    target = output.FitOutput.from_path(spark, job.output)
    reader = _open_input(spark, job.input, target, job.overwrite)
    job = stages.resolve_column_names(job, NestedSchema(reader.get_preview("void").schema).names)
    selectors = stages.create_selectors(job)
    reader.get_preview("void").where(job.input.where or "true")  # Validates the filter.
    stages.assign_candidates(selectors, job.input, reader.get_preview("bigint").schema)

    result = fitting.fit_selectors(job, selectors, reader)

    data = reader.read_frame()
    models = result.report_data.models
    # `apply` treats a candidate that a model passes through, such as an id, as any other column.
    passthrough_names = {name for m in models for name in stages.list_passthrough_columns(m)}
    candidates = set(result.candidate_names) - passthrough_names
    selection = _build_selection_summary(result.report_data)
    used_names = {*candidates, *filter(None, [job.input.label])}
    dropped_names = set(selection["dropped"]) - passthrough_names
    kept_names = [name for name in data.columns if name not in dropped_names]
    string_types = {c.name: "string" for c in data.schema if isinstance(c.dataType, STRING_TYPES)}
    dtypes = dict(data.dtypes) | string_types
    used_types = {n: t for n, t in dtypes.items() if n in used_names and not t.startswith("array")}
    fitted_columns = FittedColumns(
        selected_names=[name for name in selection["selected"] if name in candidates],
        types={n: t if t in _NON_NUMERIC_TYPES else "double" for n, t in used_types.items()},
        output_types=reader.get_output_types(kept_names, used_names),
        options=reader.get_inherited_options(),
        json_schema=reader.get_json_schema(kept_names),
    )

    def write_output(directory: str) -> None:
        _save_pipeline(spark, models, f"{directory}/model")
        write_text = target.file_system.write_text
        write_text(f"{directory}/model/{_COLUMNS_FILE}", _format_json(fitted_columns.to_json()))
        write_text(f"{directory}/selection.json", _format_json(selection))
        write_text(f"{directory}/report.html", page.render_page(result.report_data))

    target.write_output(write_output, job.overwrite)
    logger.info("Wrote model, selection.json and report.html to %s", job.output)
    return result.report_data


def run_apply(
    spark: SparkSession,
    model_path: str,
    spec: Input,
    output_path: str,
    format: str | None,
    overwrite: bool,
) -> None:
    """Write `spec` to `output_path`, without the columns that the model at `model_path` drops.

    `format` defaults to the extension of `output_path`, or else Parquet. With `overwrite`, the
    output of an earlier `apply` is replaced.
    """
    target = output.ApplyOutput.from_path(spark, output_path)
    target.check_disjoint(spark, "model", [paths.qualify_path(spark, model_path)])
    pipeline, fitted_columns = output.read_model(spark, model_path, partial(_load_model, spark))
    reader = _open_input(spark, spec, target, overwrite, fitted_columns)
    _check_selected_columns(reader, fitted_columns, spec)

    format = format or get_path_format(output_path) or "parquet"
    if format == "csv":
        _check_csv_output(pipeline, reader.get_preview("void").schema, output_path)
    output_frame = reader.transform(pipeline, fitted_columns, is_text=format == "csv")
    options: dict[str, Any] = {}
    if format in ("csv", "json"):
        # By default Spark truncates times to milliseconds, omits nulls from JSON and trims CSV.
        options = {
            "timestampFormat": f"{_TIMESTAMP_FORMAT}XXXXX",
            "timestampNTZFormat": _TIMESTAMP_FORMAT,
        }
        options["ignoreNullFields"] = False
    if format == "csv":
        sep = "\t" if output_path.lower().endswith(".tsv") else reader.separator
        options |= {"header": True, "sep": sep, "escape": '"'}
        options |= {"ignoreLeadingWhiteSpace": False, "ignoreTrailingWhiteSpace": False}
        # A null in a single column would be an empty line, which Spark does not write.
        options["quoteAll"] = len(output_frame.columns) == 1
    target.write_output(
        partial(output_frame.write.options(**options).save, format=format), overwrite
    )
    logger.info("Wrote %d columns to %s as %s", len(output_frame.columns), output_path, format)


def run_drift(spark: SparkSession, model_path: str, spec: Input) -> pd.DataFrame:
    """Return ``computeDrift`` of `spec` for the features that the model at `model_path` selects."""
    pipeline, fitted_columns = output.read_model(spark, model_path, partial(_load_model, spark))
    references = _find_drift_references(pipeline.stages, model_path)
    if spec.path:
        output.check_complete_input(spark, spec.path)
    reader = open_reader(spark, spec, fitted_columns)
    _check_selected_columns(reader, fitted_columns, spec)
    frame, tables = reader.read_features(fitted_columns), []
    for index, stage in enumerate(pipeline.stages[: max(references) + 1]):
        if index in references:
            tables.append(references[index].compute_drift(frame))
        if index < max(references) and not _is_projection(stage):
            frame = stage.transform(frame)
    return pd.concat(tables, ignore_index=True)


def _is_projection(stage: Any) -> bool:
    """Return whether `stage` only drops columns, so that a later stage does not depend on it."""
    is_column_input = isinstance(stage, SelectorModel) and stage.getInputCols() is not None
    return is_column_input and stage.getOutputCol() is None


def _find_drift_references(models: Sequence[Any], path: str) -> dict[int, DriftReference]:
    """By stage index, return the bins of the selected features that no later stage has bins of."""
    indices = [index for index, model in enumerate(models) if isinstance(model, DriftModel)]
    if not indices:
        raise ValueError(
            f"The model at {path} has no bins, which only QualityFilter and AutoSelector save. "
            "Add a QualityFilter as the first stage, and run `sparkfs fit` again."
        )
    decisions = pipeline_summary.merge_reports([m for m in models if isinstance(m, SelectorModel)])
    names, references = set(decisions.index[decisions["selected"]]), dict[int, DriftReference]()
    for index in reversed(indices):
        if not references or names.intersection(models[index].selectedCols):
            references[index] = models[index]._drift_reference.select_features(names)
            names.difference_update(models[index].selectedCols)
    if names:
        logger.warning("No stage has bins of %s, so they are skipped", format_names(sorted(names)))
    return references


def _check_selected_columns(
    reader: InputReader, fitted_columns: FittedColumns, spec: Input
) -> None:
    columns = NestedSchema(reader.get_preview("void").schema).names
    if missing_names := [name for name in fitted_columns.selected_names if name not in columns]:
        raise ValueError(
            f"The model keeps {format_names(missing_names)}, which {spec.name} does not have. "
            f"Its columns are {format_names(columns)}."
        )


def _load_model(spark: SparkSession, path: str) -> tuple[PipelineModel, FittedColumns]:
    """Load the model at `path`. Raise a ValueError that names any corrupt file."""
    try:
        pipeline = load_stage(spark, path)
    except Exception as error:
        uids = _read_stage_metadata(spark, path).get("paramMap", {}).get("stageUids", [])
        for stage_path in list_stage_paths(path, uids):
            _read_stage_metadata(spark, stage_path)
        raise output.create_model_error(path, format_error(error)) from error
    file_system, file = get_hadoop_file_system(spark, path), f"{path}/{_COLUMNS_FILE}"
    if not file_system.exists(file):
        return pipeline, FittedColumns()
    try:
        return pipeline, FittedColumns.from_json(json.loads(file_system.read_text(file)))
    except (ValueError, TypeError, KeyError, OSError, Py4JJavaError) as error:
        cause = f"it is corrupt or unreadable ({format_error(error)})"
        raise output.create_model_error(file, cause) from error


def _read_stage_metadata(spark: SparkSession, path: str) -> dict[str, Any]:
    if (document := metadata.read_metadata(spark, path)) is None:
        raise output.create_model_error(f"{path}/metadata", "it is missing or corrupt")
    return document


def _check_csv_output(pipeline: PipelineModel, schema: T.StructType, path: str) -> None:
    """Raise if the output would have a nested column, which CSV cannot represent."""
    nested_types = (T.ArrayType, T.MapType, T.StructType, T.UserDefinedType)
    models = [stage for stage in pipeline.stages if isinstance(stage, SelectorModel)]
    nested_schema = NestedSchema(schema)
    dropped_names = {name for model in models for name in model.droppedCols}
    kept_indices = {
        index
        for index, field in zip(nested_schema.column_indices, nested_schema.fields, strict=True)
        if field.name not in dropped_names and not isinstance(field.dataType, T.StructType)
    }
    kept_fields = (schema[index] for index in sorted(kept_indices))
    nested_columns = {
        f.name: f.dataType.typeName() for f in kept_fields if isinstance(f.dataType, nested_types)
    }
    for model in models:
        if (output_column := model.getOutputCol()) and output_column not in dropped_names:
            nested_columns[output_column] = "a Vector, the model's outputCol"
    if nested_columns:
        column_list = ", ".join(
            f"{name!r} ({type_name})" for name, type_name in nested_columns.items()
        )
        raise ValueError(
            f"Cannot write {path} as CSV, which has no nested types: {column_list}. "
            "Set --output-format to parquet, orc or json."
        )


def _open_input(
    spark: SparkSession,
    spec: Input,
    target: output.JobOutput,
    overwrite: bool,
    fitted_columns: FittedColumns | None = None,
) -> InputReader:
    """Open the input `spec`. Raise if `target` overlaps it, or is not replaceable or writable."""
    if spec.path:
        target.check_disjoint(spark, "input", [paths.qualify_path(spark, spec.path)])
        output.check_complete_input(spark, spec.path)
    target.check_replaceable(overwrite)
    reader = open_reader(spark, spec, fitted_columns)
    target.check_disjoint(spark, "input", reader.list_files())
    target.check_writable(spark)
    return reader


def _save_pipeline(spark: SparkSession, models: Sequence[Any], path: str) -> None:
    """Save `models` in PipelineModel's format, without a Spark job or a Python worker."""
    uids = [model.uid for model in models]
    for model, directory in zip(models, list_stage_paths(path, uids), strict=True):
        model.write().session(spark).saveImpl(directory)
    document = {
        "class": "pyspark.ml.pipeline.PipelineModel",
        "timestamp": round(time.time() * 1000),
        "sparkVersion": spark.version,
        "uid": PipelineModel(list(models)).uid,
        "paramMap": {"stageUids": uids, "language": "Python"},
        "defaultParamMap": {},
    }
    get_hadoop_file_system(spark, path).write_line(
        f"{path}/metadata", metadata.format_metadata(document)
    )


def _build_selection_summary(report_data: page.ReportData) -> dict[str, Any]:
    models, scores = report_data.models, report_data.scores
    decisions = pipeline_summary.merge_reports(models)

    def split_names(rows: pd.DataFrame, names: Any) -> dict[str, list[str]]:
        is_selected = rows["selected"]
        return {"selected": list(names[is_selected]), "dropped": list(names[~is_selected])}

    reports = [(pipeline_summary.get_selector_name(model), model.report()) for model in models]
    selection = {
        **split_names(decisions, decisions.index),
        "ranked": list(pipeline_summary.get_selected_features(report_data.decisions).index),
        "reasons": decisions["reason"].to_dict(),
        "stages": [
            {"selector": name, **split_names(rows, rows["feature"])} for name, rows in reports
        ],
    }
    if not isinstance(scores, str):
        selection["holdout"] = {
            "metric": scores.metric,
            "candidates": scores.candidate_score,
            "survivors": scores.selected_score,
            "margin": scores.margin if math.isfinite(scores.margin) else None,
        }
    return selection


def _format_json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"

"""Creates selectors from [[stages]] tables, and assigns their candidate columns."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pyspark.ml.linalg import VectorUDT
from pyspark.ml.param import Params
from pyspark.sql.types import BooleanType, DoubleType, StructField, StructType

from sparkfs._base.candidates import infer_candidates, match_columns, match_fields
from sparkfs._base.groups import GroupEntries, apply_exclusions, remove_candidates
from sparkfs._data.input_spec import check_role
from sparkfs._data.schema import STRING_TYPES, Schema, can_be_candidate, create_name_resolver
from sparkfs._data.struct_fields import NestedSchema
from sparkfs._data.value_counts import LabelSummary
from sparkfs._estimators.spec import (
    MAX_INFERRED_CLASSES,
    get_param_value,
    is_classifier,
    walk_stages,
)
from sparkfs.auto.selector import AutoSelector
from sparkfs.job.config import Input, Job
from sparkfs.job.messages import format_error
from sparkfs.job.stage_factory import SPLIT_PARAMS, create_stage

_XGBOOST_ROLES = ("base_margin_col", "qid_col")
_ROLE_PARAMS = ("labelCol", "weightCol", "offsetCol", "censorCol", *_XGBOOST_ROLES, *SPLIT_PARAMS)
_COLUMN_PARAM_PATTERN = re.compile("(Col|_col)s?$")


def create_selectors(job: Job) -> list[Any]:
    """Create the selectors of `job` and validate their Params. See also `assign_candidates`."""
    selectors = []
    default_stages = [{"type": "QualityFilter"}] * (job.input.max_psi is not None)
    default_stages += [{"type": "AutoSelector"}]
    for stage_number, stage_config in enumerate(job.stages or default_stages, 1):
        try:
            selectors.append(create_stage("selector", stage_config, job.input))
        except Exception as error:
            raise ValueError(f"Stage {stage_number}: {format_error(error)}") from error
    _check_time_options(job.input, selectors)
    if job.top:
        _check_top(job.top, selectors, job.input)
        if not job.stages:
            selectors[-1].setNumFeatures(job.top)
    return selectors


def resolve_column_names(job: Job, columns: list[str]) -> Job:
    """Resolve the column names in `job` against `columns`, case-insensitively as Spark does."""
    resolve_name = create_name_resolver(columns)

    def resolve_value(value: Any, is_column: bool) -> Any:
        if isinstance(value, dict):
            return {
                k: resolve_value(v, bool(_COLUMN_PARAM_PATTERN.search(k))) for k, v in value.items()
            }
        if isinstance(value, list):
            return [resolve_value(item, is_column) for item in value]
        return resolve_name(value) if is_column and isinstance(value, str) else value

    keys = ("label", "group", "time", "include", "exclude", "id", "keep")
    spec = replace(job.input, **{key: resolve_value(getattr(job.input, key), True) for key in keys})
    return replace(job, input=spec, stages=resolve_value(job.stages, False))


def assign_candidates(selectors: list[Any], spec: Input, schema: StructType) -> list[Any]:
    """Return copies of `selectors` with inputCols and keepCols set, validated against `schema`."""
    candidates = _find_candidates(selectors, spec, schema)
    # The job converts a string time column to a double before the first stage.
    time_names = list_time_columns(selectors, spec, schema.names)
    string_time_names = [
        f.name for f in schema if f.name in time_names and isinstance(f.dataType, STRING_TYPES)
    ]
    schema = _set_double_types(schema, string_time_names)
    for role, name in {"label": spec.label, "time": spec.time}.items():
        if name:
            check_role(role, schema[name])
    new_selectors: list[Any] = []
    for stage_number, original_selector in enumerate(selectors, 1):
        selector = _expand_patterns(original_selector.copy(), spec, schema)
        if selector.getInputCols() is None and not selector.isSet("featuresCol"):
            if not candidates:
                raise ValueError(
                    f"{spec.name} has no candidate columns. A candidate is a number, "
                    "boolean or string; for the slots of a Vector, set a stage's featuresCol."
                )
            excluded_names = match_fields([*spec.id, *spec.exclude], "exclude", schema)
            remove_candidates(selector, excluded_names - set(candidates), schema)
            selector.setInputCols(candidates)
        selector = apply_exclusions(selector, schema)  # The job reads only the columns in use.

        # This stage must not drop the keepCols of a later one.
        keep_names = selector.getKeepCols() or []
        entries = [*_list_required_entries(selectors[stage_number:]), *spec.keep]
        input_names = selector.getInputCols() or []
        required_names = match_columns(entries, "keepCols", input_names, is_strict=False)
        if extra_names := [name for name in required_names if name not in keep_names]:
            selector.setKeepCols(keep_names + extra_names)

        fields = _set_double_types(schema, [find_class_label(selector, schema)]).fields
        fields += [
            StructField(p.getOutputCol(), VectorUDT()) for p in new_selectors if p.getOutputCol()
        ]
        try:
            selector.validate(StructType(fields))
        except (TypeError, ValueError) as error:
            raise ValueError(f"Stage {stage_number}: {error}") from error
        new_selectors.append(selector)
    for name in (name for name in spec.keep if name not in _list_required_features(new_selectors)):
        raise ValueError(
            f"keep names {name!r}, which is not in any stage's inputCols. Add it to a stage, "
            "or remove it from keep: the model never drops such a column."
        )
    return new_selectors


def create_top_selector(job: Job, selectors: list[Any], label: LabelSummary) -> Any:
    """Create the elimination that `job.top` appends to `job.stages`: a GBT, or a forest."""
    class_count = len(label.value_counts) if label.is_categorical else 0
    if class_count > MAX_INFERRED_CLASSES:
        raise ValueError(
            f"The label {label.name!r} has more than {MAX_INFERRED_CLASSES} classes, the limit for "
            "top. Merge the rare classes."
        )
    if class_count > 2:
        estimator_config = {"type": "RandomForestClassifier", "numTrees": 50, "maxDepth": 8}
        # With "sqrt", the slots of a string column would dominate each feature subset.
        estimator_config["featureSubsetStrategy"] = "onethird"
        evaluator_config = {"type": "MulticlassClassificationEvaluator", "metricName": "logLoss"}
    else:
        estimator_type = "GBTClassifier" if class_count else "GBTRegressor"
        estimator_config = {"type": estimator_type, "maxIter": 50, "maxDepth": 4}
        evaluator_type = "BinaryClassificationEvaluator" if class_count else "RegressionEvaluator"
        evaluator_config = {"type": evaluator_type}
    input_names = [name for selector in selectors for name in selector.getInputCols()]
    missing_values = [
        v for values in _iter_param_values(selectors, "missingValues") for v in values
    ]
    stage_config = {
        "type": "SequentialFeatureSelector",
        "direction": "recursive",
        "numFeatures": job.top,
        "estimator": estimator_config | {"minInstancesPerNode": 10},
        "evaluator": evaluator_config,
        "handleInvalid": "impute",
        "inputCols": list(dict.fromkeys(input_names)),
        "keepCols": _list_required_features(selectors) or None,
        "featureGroups": _find_last_groups(selectors) or None,
        "missingValues": list(dict.fromkeys(missing_values)) or None,
        "weightCol": next(_iter_param_values(selectors, "weightCol"), None),
    }
    params = {key: value for key, value in stage_config.items() if value is not None}
    return create_stage("selector", params, _inherit_split_columns(selectors, job.input))


def find_class_label(selector: Params, schema: StructType) -> str | None:
    """Return the label column that an estimator in `selector` needs as class indices, if any."""
    for stage in walk_stages(selector):
        if isinstance(stage, AutoSelector):  # It indexes the label for its own estimator.
            break
        label_column = get_param_value(stage, "labelCol")
        if stage.hasParam("predictionCol") and label_column in schema.names:
            is_non_numeric = isinstance(schema[label_column].dataType, (*STRING_TYPES, BooleanType))
            if is_non_numeric or is_classifier(stage):
                return label_column
    return None


def list_passthrough_columns(model: Any) -> list[str]:
    """List the candidates, such as ids, that `model` neither selects nor drops in transform."""
    if model.getInputCols() is None:
        return []
    decided_names = {*model.selectedCols, *model.droppedCols}
    return [name for name in model.report()["feature"] if name not in decided_names]


def list_candidates(selectors: list[Any], schema: StructType) -> list[str]:
    param_columns = {name for selector in selectors for name in selector.getInputCols() or []}
    return [name for name in NestedSchema(schema).names if name in param_columns]


def get_explicit_candidates(selectors: list[Any], spec: Input) -> set[str]:
    """Return the candidates that are specified by name, not by a pattern or by default."""
    input_names = (name for selector in selectors for name in _list_entries(selector))
    return {*(spec.include or []), *spec.keep, *_list_required_features(selectors), *input_names}


def list_time_columns(selectors: list[Any], spec: Input, columns: list[str]) -> list[str]:
    param_columns = {spec.time, *_iter_param_values(selectors, "timeCol")}
    return [name for name in columns if name in param_columns]


def list_used_columns(
    selectors: list[Any], spec: Input, candidate_names: list[str], schema: StructType
) -> list[str]:
    """List the columns that hold candidates, have a role or are the value of a column Param."""
    param_columns = {*candidate_names, spec.label, spec.group, spec.time}
    for stage in _list_stages(selectors):
        for param, value in stage.extractParamMap().items():
            if _COLUMN_PARAM_PATTERN.search(param.name) and value:
                param_columns.update([value] if isinstance(value, str) else value)
    lowercase_names = {name.lower() for name in param_columns if name}
    paths = (
        path for path in NestedSchema(schema).paths if ".".join(path).lower() in lowercase_names
    )
    return list(dict.fromkeys(path[0] for path in paths))


def _expand_patterns(selector: Any, spec: Input, schema: StructType) -> Any:
    """Expand the patterns of `selector`. They skip `spec.id`, and `spec.exclude` unless kept."""
    if isinstance(selector, AutoSelector) and selector.getInputCols() is None:
        return selector  # Its featureGroups do not restrict its candidates.
    entries = [*_list_entries(selector), *(selector.getKeepCols() or []), *spec.keep]
    with suppress(ValueError):  # `validate` reports a pattern that matches nothing.
        selector = selector._expand_patterns(schema)
    if selector.getInputCols() is None:
        return selector
    skipped_names = match_fields([*spec.id, *spec.exclude], "exclude", schema)
    skipped_names -= set(map(create_name_resolver(NestedSchema(schema).names), entries))
    if keep_names := selector.getKeepCols():
        selector.setKeepCols([name for name in keep_names if name not in skipped_names])
    return selector.setInputCols([n for n in selector.getInputCols() if n not in skipped_names])


def _list_entries(selector: Any) -> list[str]:
    """List the names and patterns in the inputCols and featureGroups of `selector`."""
    members = (entry for entries in _find_last_groups([selector]).values() for entry in entries)
    return [*(selector.getInputCols() or []), *members]


def _find_last_groups(selectors: list[Any]) -> GroupEntries:
    return [{}, *_iter_param_values(selectors, "featureGroups")][-1]


def _list_required_entries(selectors: list[Any]) -> Iterator[str]:
    """Iterate over the keepCols of `selectors`, with each group replaced by its entries."""
    for selector in selectors:
        groups = _find_last_groups([selector])
        for name in _list_required_features([selector]):
            yield from groups.get(name, [name])


def _check_time_options(spec: Input, selectors: list[Any]) -> None:
    options = {
        "holdoutFrom": spec.holdout_from,
        "timeFormat": spec.time_format,
        "maxPsi": spec.max_psi,
    }
    if not (spec.time or any(_iter_param_values(selectors, "timeCol"))):
        for key in (key for key, value in options.items() if value is not None):
            raise ValueError(f"{key} needs a time column. Pass --time, or set time under [input].")
    if spec.max_psi is not None and not any(s.hasParam("maxPsi") for s in _list_stages(selectors)):
        raise ValueError("maxPsi is set, but no stage measures drift. Add a QualityFilter stage.")


def _check_top(top_k: int, selectors: list[Any], spec: Input) -> None:
    if any(s.isSet("outputCol") or s.isSet("featuresCol") for s in selectors):
        raise ValueError(
            "top cannot follow a stage that has outputCol or featuresCol. End the stages with a "
            'SequentialFeatureSelector that has direction = "recursive" and numFeatures instead.'
        )
    if (keep_count := len({*_list_required_features(selectors), *spec.keep})) > top_k:
        raise ValueError(f"top is {top_k}, but keepCols names {keep_count} columns. Increase top.")


def _list_required_features(selectors: list[Any]) -> list[str]:
    name_lists = _iter_param_values(selectors, "keepCols")
    return list(dict.fromkeys(name for names in name_lists for name in names))


def _iter_param_values(selectors: list[Any], param_name: str) -> Iterator[Any]:
    """Iterate over the non-empty values of `param_name` in `selectors` and their nested stages."""
    return filter(None, (get_param_value(stage, param_name) for stage in _list_stages(selectors)))


def _list_stages(selectors: list[Any]) -> list[Params]:
    """List the selectors and all stages nested in them."""
    return [stage for selector in selectors for stage in walk_stages(selector)]


def _inherit_split_columns(selectors: list[Any], spec: Input) -> Input:
    group_column = next(_iter_param_values(selectors, "groupCol"), None)
    time_column = next(_iter_param_values(selectors, "timeCol"), None)
    return replace(spec, group=spec.group or group_column, time=spec.time or time_column)


def _set_double_types(schema: StructType, names: list[Any]) -> StructType:
    return StructType([StructField(f.name, DoubleType()) if f.name in names else f for f in schema])


def _find_candidates(selectors: list[Any], spec: Input, schema: StructType) -> list[str]:
    """List the default candidates. Only AutoSelector's include struct fields and arrays unasked."""
    indexed_schema, nested_schema = Schema(schema), NestedSchema(schema)
    roles = {"label": spec.label, "group": spec.group, "time": spec.time}
    reserved_names = {indexed_schema.get_field(n, role).name for role, n in roles.items() if n}
    reserved_names |= {nested_schema.get_field(name, "id").name for name in spec.id}
    reserved_names |= {n for role in _ROLE_PARAMS for n in _iter_param_values(selectors, role)}
    usable_names = candidates = set(infer_candidates(schema, ()))
    if not any(isinstance(selector, AutoSelector) for selector in selectors):
        field_entries = [entry for entry in spec.include or [] if "." in entry]
        candidates = usable_names & match_fields(field_entries, "include", schema)
        candidates |= {field.name for field in schema if can_be_candidate(field)}
    if spec.include is not None:
        # An explicitly named column of an unsupported type fails later, in `validate`.
        candidates = {*candidates, *spec.include} & match_fields(spec.include, "include", schema)
        candidates -= {f.name for f in nested_schema.fields if isinstance(f.dataType, StructType)}
        candidates |= usable_names & nested_schema.add_descendants(spec.include)
    candidates -= match_fields(spec.exclude, "exclude", schema)
    candidates |= {nested_schema.get_field(name, "keep").name for name in spec.keep}
    candidates -= nested_schema.add_descendants(reserved_names)
    return [name for name in nested_schema.names if name in candidates]

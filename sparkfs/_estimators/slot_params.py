"""Finds, validates and remaps an estimator's positional Params, which refer to slots by index.

The user's indices refer to the Vector of all candidates. `resolve_slot_params` runs once for a
fit, and `select_slots` for each subset.
"""

import json
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from pyspark.ml import Estimator, feature
from pyspark.ml.classification import MultilayerPerceptronClassifier
from pyspark.ml.linalg import DenseMatrix, Matrix, Vector, Vectors
from pyspark.ml.param import Param, Params

from sparkfs._data.input_spec import InputSpec
from sparkfs._data.slots import Slots
from sparkfs._encoding.assembler import Assembler
from sparkfs._estimators.spec import EstimatorSpec, get_param_value, walk_stages
from sparkfs._log import format_names
from sparkfs._models.slot_params import (
    SLOT_PARAMS,
    format_monotone_constraints,
    parse_monotone_constraints,
    remap_slot_params,
)

UNSUPPORTED_PARAMS = (
    *("xgb_model", "modelString", "initialWeights"),
    *("featureIndex", "indices", "names"),
)
"""Params that have no meaning for another set of slots."""

_OWNER_CLASSES: dict[str, type] = {
    "layers": MultilayerPerceptronClassifier,
    "initialWeights": MultilayerPerceptronClassifier,
    "size": feature.VectorSizeHint,
    "indices": feature.VectorSlicer,
    "names": feature.VectorSlicer,
}
"""In another class, a Param with such a common name need not refer to slots."""

_SLOT_PRESERVING_TYPES = (
    *(feature.StandardScaler, feature.MinMaxScaler, feature.MaxAbsScaler, feature.RobustScaler),
    *(feature.VectorIndexer, feature.Normalizer, feature.Binarizer, feature.ElementwiseProduct),
)


class SlotLayout(NamedTuple):
    """The Vector of all candidates, including any constant slots that the fit excludes."""

    slot_count: int
    index_by_name: dict[str, int]
    """The index of each slot that the assembler outputs, in output order."""


def compute_slot_layout(input_spec: InputSpec, assembler: Assembler) -> SlotLayout:
    widths = [input_spec.columns[0].width] if input_spec.is_vector_input else assembler.widths
    indices, slot_count = list[int](), 0
    for column, width in zip(input_spec.columns, widths, strict=True):
        slots = column.attributes if isinstance(column.attributes, Slots) else Slots(width, {}, {})
        indices += (slot_count + slots.indices).tolist()
        slot_count += slots.width
    slot_names = (slot["name"] for slot in assembler.attributes)
    return SlotLayout(slot_count, dict(zip(slot_names, indices, strict=True)))


def find_slot_params(spec: EstimatorSpec) -> set[str]:
    """Return the names of the positional Params that any stage or tuning grid sets.

    Raise ValueError for one that cannot be remapped, regardless of the data.
    """
    param_names = set[str]()

    def collect_names(stage: Params, params: dict[str, Any]) -> dict[str, Any]:
        param_names.update(params)
        return params

    _transform_slot_params(spec, collect_names)
    return param_names


def resolve_slot_params(
    spec: EstimatorSpec, input_spec: InputSpec, assembler: Assembler
) -> EstimatorSpec:
    """Validate the positional Params, and make them refer to the slots that ``assembler`` outputs.

    Slot names are converted to indices, in the form that `remap_slot_params` takes.
    """
    get_layout = cache(lambda: compute_slot_layout(input_spec, assembler))

    def resolve_params(stage: Params, params: dict[str, Any]) -> dict[str, Any]:
        layout = get_layout()
        slot_names = params.get("feature_names") or get_param_value(stage, "feature_names") or ()
        index_by_name = {
            name: index for index, name in enumerate(slot_names)
        } or layout.index_by_name
        resolved_params = {}
        for param_name, value in params.items():
            try:
                resolved_params[param_name] = _resolve_value(
                    param_name, value, layout.slot_count, index_by_name
                )
            except (TypeError, ValueError) as error:
                raise ValueError(
                    f"{type(stage).__name__}'s {param_name} is invalid: {error}. It must refer to "
                    "the "
                    f"Vector of all candidates, which has {layout.slot_count:,} slots: "
                    f"{format_names([*layout.index_by_name])}."
                ) from None
        return remap_slot_params(resolved_params, [*layout.index_by_name.values()])

    return replace(spec, estimator=_transform_slot_params(spec, resolve_params))


def select_slots(spec: EstimatorSpec, slot_indices: Sequence[int]) -> EstimatorSpec:
    """Remap ``spec``, a result of `resolve_slot_params`, to a Vector of ``slot_indices``."""
    estimator = _transform_slot_params(
        spec, lambda _, params: remap_slot_params(params, slot_indices)
    )
    return replace(spec, estimator=estimator)


def _resolve_value(
    param_name: str, value: Any, slot_count: int, index_by_name: Mapping[str, int]
) -> Any:
    def get_index(slot: str | int) -> int:
        index = index_by_name.get(slot, -1) if isinstance(slot, str) else operator.index(slot)
        if not 0 <= index < slot_count:
            raise ValueError(f"there is no slot {slot!r}")
        return index

    def check_length(length: int) -> None:
        if length != slot_count:
            raise ValueError(f"it describes {length:,} slot{'s' * (length != 1)}")

    match param_name:
        case "monotone_constraints":
            if isinstance(value, Mapping):
                directions = {get_index(slot): direction for slot, direction in value.items()}
                value = [directions.get(index, 0) for index in range(slot_count)]
            elif isinstance(value, str):
                value = parse_monotone_constraints(value)
            check_length(len(value))
            if not set(value) <= {-1, 0, 1}:
                raise ValueError("each constraint must be -1, 0 or 1")
            return format_monotone_constraints([*map(int, value)])
        case "interaction_constraints":
            groups = json.loads(value) if isinstance(value, str) else value
            return json.dumps([[*map(get_index, group)] for group in groups])
        case "categoricalSlotIndexes":
            return [*map(get_index, value)]
        case "layers":
            check_length(value[0])
        case "size":
            check_length(value)
        case _:
            check_length(np.shape(value)[-1])
    return value


def _transform_slot_params(
    spec: EstimatorSpec, transform: Callable[[Params, dict[str, Any]], dict[str, Any]]
) -> Estimator:
    """Copy the estimator, with ``transform`` applied to each stage's and each grid's values."""
    traced_stages, overrides = list(_trace_inputs(spec)), dict[Param, Any]()

    def transform_map(param_map: Mapping[Param, Any]) -> dict[Param, Any]:
        updates = {}
        for stage, transformer_name in traced_stages:
            values = {p.name: value for p, value in param_map.items() if p.parent == stage.uid}
            if params := _extract_slot_params(stage, values, transformer_name):
                for name, value in transform(stage, params).items():
                    updates[stage.getParam(name)] = _restore_value_type(values[name], value)
        return updates

    for stage, _ in traced_stages:
        overrides |= transform_map(stage.extractParamMap())
    for stage in walk_stages(spec.estimator):
        if grid := get_param_value(stage, "estimatorParamMaps"):
            overrides[stage.getParam("estimatorParamMaps")] = [m | transform_map(m) for m in grid]
    return spec.estimator.copy(overrides)


def _trace_inputs(spec: EstimatorSpec) -> Iterator[tuple[Params, str | None]]:
    """Yield each stage that may read the candidates' Vector, or a Vector computed from it.

    The second item names the stage before it that changes the slots, if there is one. PCA's output
    has the same slots for every subset, so the stages that read it are omitted.
    """
    transformer_by_column: dict[str, str | None] = {spec.features_column: None}
    for stage in walk_stages(spec.estimator):
        features_column = get_param_value(stage, "featuresCol")
        input_columns = [features_column, get_param_value(stage, "inputCol")]
        input_columns += get_param_value(stage, "inputCols") or ()
        transformer_names = [
            transformer_by_column[c] for c in input_columns if c in transformer_by_column
        ]
        if not transformer_names and not features_column:
            continue
        transformer_name = transformer_names[0] if transformer_names else "an earlier stage"
        if transformer_name != "PCA":
            yield stage, transformer_name
            # OneVsRest sets its classifier's featuresCol.
            if classifier := get_param_value(stage, "classifier"):
                yield classifier, transformer_name
        if output_column := get_param_value(stage, "outputCol"):
            is_preserving = isinstance(stage, _SLOT_PRESERVING_TYPES)
            transformer_by_column[output_column] = (
                transformer_name if is_preserving else type(stage).__name__
            )


def _extract_slot_params(
    stage: Params, values: Mapping[str, Any], transformer_name: str | None
) -> dict[str, Any]:
    """Return the positional Params among a stage's ``values``, with arrays as lists."""
    class_name, params = type(stage).__name__, {}
    extra_params = values.get("arbitrary_params_dict") or {}
    if invalid_names := [name for name in SLOT_PARAMS if name in extra_params]:
        raise ValueError(
            f"{class_name}'s arbitrary_params_dict holds {invalid_names[0]}, which must be "
            f"remapped for each subset. Set the Param {invalid_names[0]} instead."
        )
    for name, value in values.items():
        array = value.toArray() if isinstance(value, Matrix | Vector) else value
        python_value = array.tolist() if isinstance(array, np.ndarray) else array
        if not _is_positional(stage, name, python_value):
            continue
        if name in UNSUPPORTED_PARAMS:
            if transformer_name:  # It does not refer to the candidates' slots.
                continue
            raise ValueError(
                f"{class_name}'s {name} applies to one fixed set of slots, but each subset of the "
                f"candidates has different slots. Unset {name} for the selection."
            )
        if transformer_name:
            raise ValueError(
                f"{class_name}'s {name} refers to slots by index, but {transformer_name} "
                "changes the slots before it, so it cannot be remapped for each subset. "
                f"Unset {name}, or apply {transformer_name} before the selector."
            )
        params[name] = python_value
    return params


def _is_positional(stage: Params, param_name: str, value: Any) -> bool:
    if param_name not in (*SLOT_PARAMS, *UNSUPPORTED_PARAMS):
        return False
    if param_name == "interaction_constraints":  # An empty list forbids every interaction.
        return value not in (None, "")
    if param_name == "feature_types" and isinstance(value, str):  # One type for all slots.
        return False
    return bool(value) and isinstance(stage, _OWNER_CLASSES.get(param_name, Params))


def _restore_value_type(original: Any, value: Any) -> Any:
    """Convert a list back to the Matrix or Vector that MLlib expects."""
    if isinstance(original, Matrix):
        return DenseMatrix(len(value), len(value[0]), np.ravel(value, order="F"))
    return Vectors.dense(value) if isinstance(original, Vector) else value

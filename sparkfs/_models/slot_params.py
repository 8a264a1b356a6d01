"""Remaps the Params that refer to slots by index, for a Vector with a subset of the slots."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_BOOSTER_FILL_VALUES: dict[str, Any] = {
    # xgboost
    "monotone_constraints": 0,
    "feature_weights": 1.0,
    "feature_types": "q",
    "feature_names": "constant",
    # SynapseML's LightGBM
    "monotoneConstraints": 0,
    "maxBinByFeature": 2,
    "slotNames": "constant",
}
_MLLIB_FILL_VALUES = {
    "lowerBoundsOnCoefficients": -1.0,
    "upperBoundsOnCoefficients": 1.0,
    "scalingVec": 1.0,
}
_PER_SLOT_PARAMS = _BOOSTER_FILL_VALUES | _MLLIB_FILL_VALUES
"""Params with one entry for each slot, and the entry for the empty subset's constant slot."""

BOOSTER_SLOT_PARAMS = (*_BOOSTER_FILL_VALUES, "interaction_constraints", "categoricalSlotIndexes")
SLOT_PARAMS = (*BOOSTER_SLOT_PARAMS, *_MLLIB_FILL_VALUES, "layers", "size")
"""MultilayerPerceptronClassifier's ``layers`` and VectorSizeHint's ``size`` hold the slot count."""


def remap_slot_params(params: Mapping[str, Any], slot_indices: Sequence[int]) -> dict[str, Any]:
    """Return ``params`` for a Vector that holds the slots at ``slot_indices``, in that order.

    Args:
        params: Values by name, for names in `SLOT_PARAMS`. xgboost's constraints are strings in
            its format; the other values are lists or numbers. The result has the same format, so
            it can be remapped again.
        slot_indices: Indices in the original Vector. If empty, the result is for a Vector of one
            constant slot.
    """
    return {name: _remap_value(name, value, slot_indices) for name, value in params.items()}


def parse_monotone_constraints(text: str) -> list[int]:
    """Parse xgboost's format ``"(1,0,-1)"``."""
    return [int(entry) for entry in text.strip("()[] ").split(",") if entry.strip()]


def format_monotone_constraints(directions: Sequence[int]) -> str:
    return f"({','.join(map(str, directions))})"


def _remap_value(name: str, value: Any, slot_indices: Sequence[int]) -> Any:
    def select_entries(entries: Any) -> Any:
        if np.ndim(entries[0]):  # Bounds have a row for each class.
            return [select_entries(row) for row in entries]
        return [entries[index] for index in slot_indices] or [_PER_SLOT_PARAMS[name]]

    def remap_indices(indices: Sequence[int]) -> list[int]:
        return np.flatnonzero(np.isin(slot_indices, indices)).tolist()

    match name:
        case "monotone_constraints":
            return format_monotone_constraints(select_entries(parse_monotone_constraints(value)))
        case "interaction_constraints":
            # A slot in no group interacts with no other, which is equivalent to a one-slot group.
            groups = [group for group in map(remap_indices, json.loads(value)) if group]
            return json.dumps(groups or [[0]])
        case "categoricalSlotIndexes":
            return remap_indices(value)
        case "layers":
            return [max(len(slot_indices), 1), *value[1:]]
        case "size":
            return max(len(slot_indices), 1)
    return select_entries(value)

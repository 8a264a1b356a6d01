"""Slot name restrictions and fit state of SynapseML's LightGBM estimators.

SynapseML is optional, so its estimators are recognized by their Params. See its LightGBMBase.scala.
"""

import re
from collections.abc import Sequence

from pyspark.ml import Estimator
from pyspark.ml.param import Params

from sparkfs._data.schema import Attribute
from sparkfs._encoding.encoder import reserve_unique_name

_RESERVED_CHARACTER_REGEX = re.compile(r'[",:\[\]{}\r\n]')
_FIT_STATE_PARAMS = ("referenceDataset", "modelString")
"""A fit sets these on the estimator's Java object, and the next fit reuses them: the bins of its
slots, and with ``numBatches`` its trees."""


def is_lightgbm(stage: Params) -> bool:
    return isinstance(stage, Estimator) and stage.hasParam("slotNames")


def clear_fit_state(stage: Params) -> None:
    """Clear `_FIT_STATE_PARAMS` on a LightGBM estimator. Other stages are not changed."""
    if is_lightgbm(stage):
        for name in filter(stage.hasParam, _FIT_STATE_PARAMS):
            stage.clear(stage.getParam(name))


def sanitize_slot_names(slots: Sequence[Attribute]) -> list[Attribute]:
    """Rename the slots that LightGBM rejects. ``categoricalSlotNames`` may refer to the others."""
    new_slots, used_names = [], set[str]()
    for slot in slots:
        name = _RESERVED_CHARACTER_REGEX.sub("_", slot["name"])
        # LightGBM replaces spaces itself, and then rejects duplicates.
        native_name = name.replace(" ", "_")
        unique_name = reserve_unique_name(native_name, used_names)
        new_slots.append(slot | {"name": name if unique_name == native_name else unique_name})
    return new_slots

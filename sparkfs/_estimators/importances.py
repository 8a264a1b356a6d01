"""Reads per-slot feature importances from fitted MLlib, xgboost and LightGBM models."""

from typing import Any

import numpy as np

from sparkfs._core.arrays import Floats

IMPORTANCE_ATTRIBUTES = ("featureImportances", "get_feature_importances", "getFeatureImportances")


def get_slot_importances(model: Any, width: int) -> Floats | None:
    """Return the total split gain of each of ``width`` slots, or None if ``model`` has none."""
    if hasattr(model, "featureImportances"):  # MLlib's trees.
        return model.featureImportances.toArray()
    if hasattr(model, "get_feature_importances"):  # xgboost.spark, which omits unused slots.
        gains = model.get_feature_importances("total_gain")
        slot_names = model.get_booster().feature_names or [f"f{i}" for i in range(width)]
        return np.array([gains.get(name, 0.0) for name in slot_names])
    if hasattr(model, "getFeatureImportances"):  # SynapseML's LightGBM.
        return np.array(model.getFeatureImportances("gain"), dtype=float)
    return None

"""Validate and configure a user's estimator: MLlib's trees, xgboost.spark or SynapseML.

The last two are optional dependencies, so they are identified by class name.
"""

import re
import sys
from typing import Any, get_args

import numpy as np
from pyspark.ml import Estimator
from pyspark.ml.classification import Classifier
from pyspark.ml.regression import Regressor

from sparkfs._core.arrays import Floats
from sparkfs._estimators.importances import IMPORTANCE_ATTRIBUTES, get_slot_importances
from sparkfs._estimators.lightgbm import clear_fit_state
from sparkfs._models.slot_params import BOOSTER_SLOT_PARAMS

_BOOSTER_PATTERN = re.compile("(SparkXGB|LightGBM)(Classifier|Regressor|Ranker)")

_EXTRA_COLUMN_PARAMS = (
    *("validationIndicatorCol", "features_cols", "base_margin_col", "qid_col"),
    *("initScoreCol", "groupCol"),
)
_PER_SLOT_PARAMS = (*BOOSTER_SLOT_PARAMS, "categoricalSlotNames", "modelString")
_NATIVE_PER_SLOT_PATTERN = re.compile(
    r"\b(monotone_constraints?|monotonic_cst|mc|interaction_constraints"
    r"|feature_(weights|types|names|contrib?|penalty)|f[cp]|cegb_penalty_feature_(lazy|coupled)"
    r"|max_bin_by_feature|cat(egorical)?_(features?|column)|forced_?(splits|bins)\w*|fs)\s*="
)
"""Matches the native per-slot parameters of xgboost and LightGBM, as ``name=value``."""


def check_estimator(estimator: Estimator, is_weighted: bool) -> None:
    class_name = type(estimator).__name__
    is_supervised = estimator.hasParam("featuresCol") and estimator.hasParam("labelCol")
    if not is_supervised or _lacks_importances(estimator):
        raise _create_estimator_error(estimator)
    if is_weighted and not estimator.hasParam("weightCol"):
        raise ValueError(
            f"weightCol is set, but {class_name} has no weightCol Param. "
            "Unset weightCol, or use an estimator that supports weights."
        )
    for param_names, cause in (
        (_EXTRA_COLUMN_PARAMS, "a round passes it only one Vector, the label and the weight"),
        (_PER_SLOT_PARAMS, "a round adds shadows and shuffles the slots"),
    ):
        for param_name in param_names:
            if (value := _get_param_value(estimator, param_name)) is not None and len(value):
                raise ValueError(
                    f"{class_name} has {param_name}={value!r}, but {cause}. Unset {param_name}."
                )
    for param_name in ("arbitrary_params_dict", "passThroughArgs"):
        value = _get_param_value(estimator, param_name) or ""
        arguments = " ".join(f"{key}=" for key in value) if isinstance(value, dict) else value
        if match := _NATIVE_PER_SLOT_PATTERN.search(arguments):
            raise ValueError(
                f"{class_name} has {match[1]} in {param_name}, but a round adds shadows and "
                "shuffles the "
                f"slots. Remove {match[1]}."
            )


def get_sentinel(estimator: Estimator | None) -> float:
    """Return the value of xgboost's ``missing`` Param, or NaN for any other estimator."""
    if estimator is None or not _get_booster_name(estimator).startswith("SparkXGB"):
        return np.nan
    return float(estimator.getOrDefault("missing"))


def infer_label_type(estimator: Estimator | None) -> str | None:
    """Return the labelType of a classifier or regressor, or None for any other estimator."""
    booster_name = _get_booster_name(estimator)
    if isinstance(estimator, Classifier) or booster_name.endswith("Classifier"):
        return "categorical"
    return "continuous" if isinstance(estimator, Regressor) or booster_name else None


def configure_estimator(
    estimator: Estimator, class_count: int, is_weighted: bool, seed: int
) -> Estimator:
    """Return a copy of ``estimator`` for one round. ``class_count`` is 0 for a rank label."""
    params: dict[str, Any] = {"featuresCol": "features", "labelCol": "label"}
    params |= {"seed": seed, "random_state": seed}
    if is_weighted:
        params["weightCol"] = "weight"
    booster_name = _get_booster_name(estimator)
    if booster_name.startswith("SparkXGB"):
        # It receives bin codes and level indices, so RowPreprocessor applies ``missing`` first.
        params |= {"missing": np.nan, "enable_sparse_data_optim": False}
    objectives = {"SparkXGBRegressor": "reg:squarederror", "LightGBMRegressor": "regression"}
    if class_count > 2 and _get_param_value(estimator, "objective") == "binary":
        objectives["LightGBMClassifier"] = "multiclass"
    if objective := objectives.get(booster_name):
        params["objective"] = objective
    param_map = {estimator.getParam(k): v for k, v in params.items() if estimator.hasParam(k)}
    estimator_copy = estimator.copy(param_map)
    # They do not affect training, and may not match class_count.
    if estimator_copy.hasParam("thresholds"):
        estimator_copy.clear(estimator_copy.getParam("thresholds"))
    clear_fit_state(estimator_copy)
    return estimator_copy


def get_normalized_importances(estimator: Estimator, model: Any, width: int) -> Floats:
    """Return each slot's fraction of the total gain."""
    if (gains := get_slot_importances(model, width)) is None:
        raise _create_estimator_error(estimator)
    return gains / (gains.sum() or 1.0)


def _get_booster_name(estimator: Estimator | None) -> str:
    """Return the xgboost or LightGBM class name of ``estimator``, or an empty string."""
    class_names = (estimator_class.__name__ for estimator_class in type(estimator).__mro__)
    return next(filter(_BOOSTER_PATTERN.fullmatch, class_names), "")


def _lacks_importances(estimator: Estimator) -> bool:
    """Return whether the model class is known, before any fit, to have no importances."""
    estimator_class = type(estimator)
    if booster_name := _get_booster_name(estimator):
        return booster_name.endswith("Ranker")
    if estimator_class.__module__.startswith("pyspark."):
        return not estimator.hasParam("impurity")
    module = sys.modules.get(estimator_class.__module__)
    declared_types = [
        estimator_class._fit.__annotations__.get("return"),
        *(arg for base in getattr(estimator_class, "__orig_bases__", ()) for arg in get_args(base)),
        getattr(module, f"{estimator_class.__name__}Model", None),
    ]
    model_classes = [t for t in declared_types if isinstance(t, type) and hasattr(t, "transform")]
    return bool(model_classes) and not any(map(_may_have_importances, model_classes))


def _may_have_importances(model_class: type) -> bool:
    """Return whether the class is abstract, defines importances or sets them in ``__init__``."""
    init_code = getattr(model_class.__init__, "__code__", None)  # type: ignore[misc]
    attribute_names = {*dir(model_class), *(init_code.co_names if init_code else ())}
    is_abstract = bool(getattr(model_class, "__abstractmethods__", ()))
    return is_abstract or not attribute_names.isdisjoint(IMPORTANCE_ATTRIBUTES)


def _get_param_value(estimator: Estimator, param_name: str) -> Any:
    is_defined = estimator.hasParam(param_name) and estimator.isDefined(param_name)
    return estimator.getOrDefault(param_name) if is_defined else None


def _create_estimator_error(estimator: Estimator) -> TypeError:
    return TypeError(
        f"estimator is a {type(estimator).__name__}, whose model has no featureImportances for a "
        "label. Use a tree classifier or regressor from MLlib, xgboost.spark or SynapseML, or "
        "unset estimator."
    )

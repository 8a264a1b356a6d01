"""Translates the Params of an MLlib or xgboost.spark tree estimator into a `TreeLearner`.

A value that MLlib would reject is unsupported, so that the user gets MLlib's own error.
"""

import re
from typing import Any

from pyspark.ml import Estimator
from pyspark.ml.classification import DecisionTreeClassifier, GBTClassifier, RandomForestClassifier
from pyspark.ml.regression import DecisionTreeRegressor, GBTRegressor, RandomForestRegressor

from sparkfs._estimators.param_support import (
    COLUMN_PARAMS,
    UnsupportedEstimatorError,
    allow_any_value,
    check_params,
    get_param_values,
)
from sparkfs._models.tree.base import TreeLearner
from sparkfs._models.tree.boosting import GradientBoosting
from sparkfs._models.tree.ensemble import RandomForest
from sparkfs._models.tree.xgboost import XGBoostLearner

_MLLIB_ENGINES: dict[type, str] = {
    DecisionTreeClassifier: "decisionTree",
    DecisionTreeRegressor: "decisionTree",
    RandomForestClassifier: "randomForest",
    RandomForestRegressor: "randomForest",
    GBTClassifier: "gbt",
    GBTRegressor: "gbt",
}
_XGBOOST_CLASS_PATTERN = re.compile(r"xgboost\.spark\.estimator\.SparkXGB(Classifier|Regressor)")
"""xgboost is optional, so its classes are matched by name."""

_FEATURE_SUBSET_PATTERN = re.compile(
    r"auto|all|sqrt|log2|onethird|[1-9]\d*|0?\.0*[1-9]\d*|1\.0*", re.I
)

MLLIB_TREE_VALIDATORS = allow_any_value(
    *(*COLUMN_PARAMS, "leafCol", "varianceCol"),
    *("maxMemoryInMB", "cacheNodeIds", "checkpointInterval", "intermediateStorageLevel"),
    *("seed", "bootstrap", "pruneTree", "validationTol"),
) | {
    "maxDepth": lambda value, _: 0 <= value <= 30,
    "maxBins": lambda value, _: value >= 2,
    "minInstancesPerNode": lambda value, _: value >= 1,
    "minWeightFractionPerNode": lambda value, _: 0 <= value < 0.5,
    "minInfoGain": lambda value, _: value >= 0,
    "numTrees": lambda value, _: value >= 1,
    "maxIter": lambda value, _: value >= 1,
    "stepSize": lambda value, _: 0 < value <= 1,
    "subsamplingRate": lambda value, _: 0 < value <= 1,
    "featureSubsetStrategy": lambda value, _: bool(_FEATURE_SUBSET_PATTERN.fullmatch(value)),
    "thresholds": lambda value, _: min(value, default=-1) >= 0 and value.count(0) <= 1,
    "impurity": lambda value, stage: value.lower() in _list_impurities(stage),
    "lossType": lambda value, stage: value.lower() in stage.supportedLossTypes,
}

_FORWARDED_PARAMS = (
    *("base_score", "colsample_bylevel", "colsample_bynode", "colsample_bytree", "gamma"),
    *("grow_policy", "learning_rate", "max_bin", "max_delta_step", "max_depth", "max_leaves"),
    *("min_child_weight", "multi_strategy", "num_parallel_tree", "random_state", "reg_alpha"),
    *("reg_lambda", "sampling_method", "scale_pos_weight", "subsample", "verbosity"),
)
_SLOT_PARAMS = ("monotone_constraints", "interaction_constraints", "feature_weights")
_TRAIN_ARGUMENTS = ("obj", "custom_metric", "maximize", "num_boost_round", "verbose_eval")
"""xgboost.spark passes these keys of arbitrary_params_dict to ``xgboost.train``, not to the
booster. It overwrites the last two; custom_metric and maximize affect only early stopping."""

XGBOOST_VALIDATORS = allow_any_value(
    *(*COLUMN_PARAMS, "base_margin_col", "pred_contrib_col"),
    *("num_workers", "force_repartition", "repartition_random_shuffle", "coll_cfg"),
    *("launch_tracker_on_driver", "verbose", "validate_parameters", "importance_type"),
    *("eval_metric", "n_estimators", "missing", "feature_names", "arbitrary_params_dict"),
    *_FORWARDED_PARAMS,
    *_SLOT_PARAMS,
) | {
    "objective": lambda value, stage: (
        isinstance(value, str) and not stage.hasParam("probabilityCol")
    ),
    "booster": lambda value, _: value in ("gbtree", "dart"),
    "tree_method": lambda value, _: value in ("auto", "hist", "approx"),
    "enable_sparse_data_optim": lambda value, stage: stage.getOrDefault("missing") == 0,
}


def find_tree_engine(estimator: Estimator) -> str | None:
    """Return the name of the estimator's fast engine, or None. A subclass has none."""
    estimator_type = type(estimator)
    if _XGBOOST_CLASS_PATTERN.fullmatch(f"{estimator_type.__module__}.{estimator_type.__name__}"):
        return "xgboost"
    return _MLLIB_ENGINES.get(estimator_type)


def create_tree_learner(estimator: Estimator, class_count: int) -> TreeLearner:
    """Return a learner that fits arrays as ``estimator`` fits a DataFrame.

    ``class_count`` is 0 for a regressor. Raise `UnsupportedEstimatorError` if the estimator's
    class, one of its Params, or ``class_count`` is unsupported.
    """
    if (engine := find_tree_engine(estimator)) is None:
        raise UnsupportedEstimatorError(f"no fast learner exists for {type(estimator).__name__}")
    if engine == "xgboost":
        check_params(estimator, XGBOOST_VALIDATORS)
        return _create_xgboost_learner(get_param_values(estimator), class_count)
    check_params(estimator, MLLIB_TREE_VALIDATORS)
    return _create_mllib_learner(engine, get_param_values(estimator), class_count)


def _create_mllib_learner(
    engine: str, param_values: dict[str, Any], class_count: int
) -> TreeLearner:
    if engine == "gbt" and class_count > 2:
        raise UnsupportedEstimatorError(
            f"GBTClassifier takes two classes, but the label has {class_count}"
        )
    if "thresholds" in param_values and len(param_values["thresholds"]) != class_count:
        raise UnsupportedEstimatorError(
            f"the length of thresholds differs from the class count, {class_count}"
        )
    strategy = param_values.get("featureSubsetStrategy", "auto").lower()
    if strategy == "auto":
        is_forest = param_values.get("numTrees", 1) > 1
        strategy = ("sqrt" if class_count else "onethird") if is_forest else "all"
    learner_args = {
        "class_count": class_count,
        "tree_count": param_values.get("numTrees", param_values.get("maxIter", 1)),
        "max_depth": param_values["maxDepth"],
        "max_bins": param_values["maxBins"],
        "min_rows": param_values["minInstancesPerNode"],
        "min_weight_fraction": param_values["minWeightFractionPerNode"],
        "min_gain": param_values["minInfoGain"],
        "subsampling_rate": param_values.get("subsamplingRate", 1.0),
        "feature_subset": strategy,
        "seed": param_values["seed"],
    }
    if engine == "gbt":
        loss = param_values["lossType"].lower()
        return GradientBoosting(**learner_args, loss=loss, step_size=param_values["stepSize"])
    learner_args |= {
        "impurity": param_values["impurity"].lower(),
        "is_pruned": param_values.get("pruneTree", True),
    }
    if engine == "decisionTree":
        return RandomForest(**learner_args, is_bootstrapped=False, has_normalized_leaves=False)
    return RandomForest(**learner_args, is_bootstrapped=param_values["bootstrap"])


def _list_impurities(stage: Any) -> list[str]:
    return ["variance"] if stage.hasParam("lossType") else stage.supportedImpurities


def _create_xgboost_learner(param_values: dict[str, Any], class_count: int) -> TreeLearner:
    param_names = (*_FORWARDED_PARAMS, "objective", "booster", "tree_method")
    booster_params = {
        name: param_values[name] for name in param_names if param_values.get(name) is not None
    }
    extra_params = param_values["arbitrary_params_dict"]
    booster_params |= {
        name: value for name, value in extra_params.items() if name not in _TRAIN_ARGUMENTS
    }
    if class_count > 2:
        if param_values.get("base_margin_col"):
            raise UnsupportedEstimatorError(
                f"base_margin_col holds one margin per row, but {class_count} classes need one each"
            )
        booster_params |= {"objective": "multi:softprob", "num_class": class_count}
    elif class_count:
        booster_params["objective"] = "binary:logistic"
    slot_params = {name: param_values[name] for name in _SLOT_PARAMS if param_values[name]}
    tree_count, missing_value = param_values["n_estimators"], float(param_values["missing"])
    return XGBoostLearner(
        booster_params, class_count, tree_count, missing_value, extra_params.get("obj"), slot_params
    )

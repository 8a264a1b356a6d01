"""Creates a selector, estimator or evaluator from its TOML table, and validates its Params."""

import importlib
import inspect
import re
from collections.abc import Mapping
from typing import Any

from pyspark import ml
from pyspark.ml.param import Params

import sparkfs
import sparkfs.evaluation
from sparkfs._spark.compat import set_validated_params
from sparkfs.job.config import Input
from sparkfs.job.messages import format_choices

SELECTOR_NAMES = (
    "AutoSelector",
    "QualityFilter",
    "CorrelationFilter",
    "MRMRSelector",
    "BorutaSelector",
    "SequentialFeatureSelector",
    "StabilitySelector",
)
_EXPLICIT_SPLIT_PARAMS = ("foldCol", "validationIndicatorCol")
"""A stage that sets one of these has explicit folds, and inherits neither groupCol nor timeCol."""

SPLIT_PARAMS = ("groupCol", "timeCol", *_EXPLICIT_SPLIT_PARAMS)
_NESTED_CLASSES = {
    "estimator": (ml.Estimator, ml.Transformer),
    "evaluator": (ml.evaluation.Evaluator,),
}


def create_stage(param_name: str, value: Any, spec: Input) -> Any:
    """Create the stage for `param_name` from a class name, a table or a list (a Pipeline)."""
    if isinstance(value, list) and param_name == "estimator":
        return ml.Pipeline(stages=[create_stage(param_name, item, spec) for item in value])
    table = {"type": value} if isinstance(value, str) else value
    type_name = _get_type_name(table)
    if param_name == "selector":
        if type_name not in SELECTOR_NAMES:
            raise ValueError(
                f"{type_name!r} is not a selector. {format_choices(type_name, SELECTOR_NAMES)}"
            )
        return _configure_stage(getattr(sparkfs, type_name)(), table, spec)
    module_name, _, class_name = type_name.rpartition(".")
    module_name = module_name or "xgboost.spark" * class_name.startswith("SparkXGB")
    default_modules = [
        ml.classification,
        ml.regression,
        ml.feature,
        ml.evaluation,
        sparkfs.evaluation,
    ]
    classes = {
        member_name: member
        for module in ([importlib.import_module(module_name)] if module_name else default_modules)
        for member_name, member in inspect.getmembers(module, inspect.isclass)
        if issubclass(member, _NESTED_CLASSES[param_name]) and member_name[0] != "_"
    }
    if class_name not in classes:
        raise ValueError(
            f"{type_name!r} is not a Spark {param_name}. {format_choices(class_name, classes)}"
        )
    return _configure_stage(classes[class_name](), table, spec)


def _get_type_name(table: Mapping[str, Any]) -> str:
    if not isinstance(table, dict) or not isinstance(table.get("type"), str):
        raise ValueError('a table needs the name of its class, as in type = "CorrelationFilter".')
    return table["type"]


def _configure_stage(stage: Params, table: Mapping[str, Any], spec: Input) -> Any:
    param_names = [param.name for param in stage.params]
    params = {_resolve_param_name(k, param_names): v for k, v in table.items() if k != "type"}
    defaults = {"labelCol": spec.label, "maxPsi": spec.max_psi}
    if params.keys().isdisjoint(_EXPLICIT_SPLIT_PARAMS):
        defaults |= {"groupCol": spec.group, "timeCol": spec.time}
    params = {name: value for name, value in defaults.items() if stage.hasParam(name)} | params
    # TOML has no null, so an empty string unsets an inherited Param.
    params = {k: v for k, v in params.items() if k not in defaults or v not in (None, "")}

    for key in params:
        if key not in param_names:
            raise ValueError(
                f"{table['type']} has no Param {key!r}. {format_choices(key, param_names)}"
            )
    nested_keys = ("selector", *_NESTED_CLASSES)
    nested_stages = {k: create_stage(k, v, spec) for k, v in params.items() if k in nested_keys}
    set_validated_params(stage, params | nested_stages)
    return stage


def _resolve_param_name(key: str, param_names: list[str]) -> str:
    """Return the Param name for `key`. For example, label_col is XGBoost's alias of labelCol."""
    camel_case = re.sub("_([a-z])", lambda match: match[1].upper(), key)
    is_alias = key not in param_names and key.endswith("_col") and camel_case in param_names
    return camel_case if is_alias else key

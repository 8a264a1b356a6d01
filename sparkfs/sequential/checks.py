"""Validate and prepare the columns that the estimator reads."""

from dataclasses import replace

from pyspark.ml.regression import GeneralizedLinearRegression
from pyspark.sql.types import BooleanType, NumericType

from sparkfs._data.input_spec import InputSpec
from sparkfs._data.schema import Schema
from sparkfs._estimators.evaluators import MeanDeviance
from sparkfs._estimators.spec import EstimatorSpec, walk_stages


def check_label_type(spec: EstimatorSpec, schema: Schema) -> None:
    if spec.label_column is None:
        return
    label_field = schema.get_field(spec.label_column, "labelCol")
    if not isinstance(label_field.dataType, NumericType) and not spec.is_label_indexed:
        raise TypeError(
            f"labelCol={label_field.name!r} has type {label_field.dataType.simpleString()}, but "
            "Spark's estimators require a numeric label. Cast it, or index it with StringIndexer."
        )


def check_holdout(spec: EstimatorSpec, schema: Schema, holdout_column: str) -> None:
    field = schema.get_field(holdout_column, "validationIndicatorCol")
    if not isinstance(field.dataType, BooleanType):
        raise TypeError(
            f"validationIndicatorCol={field.name!r} has type {field.dataType.simpleString()}, "
            "but must be boolean: true for validation rows, false for training rows. Cast it."
        )
    if spec.list_input_columns([field.name]):
        raise ValueError(
            f"The estimator reads {field.name!r} too, but it is fitted only on the rows where "
            "validationIndicatorCol is false. Set its Param to another column, or unset it."
        )


def prepare_input_spec(input_spec: InputSpec, spec: EstimatorSpec) -> InputSpec:
    """Return ``input_spec`` as the scorers read it, with the estimator's columns passed through."""
    _check_rescaling(spec, input_spec)
    if input_spec.is_vector_input:
        # The estimator treats a nominal slot as numeric, so the fast scorers must too.
        candidates = [replace(candidate, kind="number") for candidate in input_spec.candidates]
        input_spec = replace(input_spec, candidates=candidates)
    passthrough_columns = spec.list_input_columns(input_spec.dataset.columns)
    return replace(input_spec, passthrough_columns=passthrough_columns)


def _check_rescaling(spec: EstimatorSpec, input_spec: InputSpec) -> None:
    """Reject a rescaled label or offset, which would change a GLM's fit or a deviance."""
    stages = (*walk_stages(spec.estimator), spec.evaluator)
    if not any(isinstance(s, GeneralizedLinearRegression | MeanDeviance) for s in stages):
        return
    for role in ("label", "offset"):
        if (column := input_spec.roles.get(role)) in input_spec.column_rescalings:
            raise ValueError(
                f"The {role} {column!r} is too large, too small or too narrow in range for float64 "
                "arithmetic, and shifting or scaling it would change a generalized linear model. "
                "Convert it to other units, or cast it to double."
            )

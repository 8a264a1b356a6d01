"""Translates an evaluator into a `Metric`, and computes a DataFrame's mean deviance in SQL."""

from pyspark.ml.evaluation import (
    BinaryClassificationEvaluator,
    Evaluator,
    MulticlassClassificationEvaluator,
    RegressionEvaluator,
)
from pyspark.sql import DataFrame

from sparkfs._data.input_spec import check_role
from sparkfs._data.schema import Schema, alias_columns_for_sql
from sparkfs._data.statistics import TableStatistics
from sparkfs._estimators.param_support import (
    COLUMN_PARAMS,
    UnsupportedEstimatorError,
    allow_any_value,
    check_params,
    get_param_values,
)
from sparkfs._validation import metrics
from sparkfs._validation.deviance import MIN_MEAN, VARIANCE_POWERS, check_label

_MIN_BINS = 1000
"""An exact area under the curve replaces a ``numBins`` of at least this, Spark's default."""

_EVALUATOR_VALIDATORS = allow_any_value(
    *COLUMN_PARAMS,
    *("metricName", "throughOrigin", "eps", "beta", "metricLabel", "family", "variancePower"),
) | {"numBins": lambda bin_count, _: bin_count == 0 or bin_count >= _MIN_BINS}


class MeanDeviance(Evaluator):
    """The base of `DevianceEvaluator`, which the scorers' layer cannot import."""

    def isLargerBetter(self) -> bool:
        return False


def get_variance_power(family: str, power: float) -> float | None:
    """Return the ``power`` of `metrics.Deviance` for the Params family and variancePower."""
    if family.lower() == "tweedie" and 0 < power < 1:
        raise ValueError(f"Invalid variancePower={power:g} for 'tweedie'. Give 0, or at least 1.")
    return VARIANCE_POWERS.get(family.lower(), power)


def create_metric(
    evaluator: Evaluator, statistics: TableStatistics | None = None
) -> metrics.Metric:
    """Return the `Metric` that equals ``evaluator``, or raise `UnsupportedEstimatorError`.

    Without ``statistics``, the label's center and class count are placeholders, so the result is
    valid only for checking support.
    """
    params, evaluator_type = get_param_values(evaluator), type(evaluator)
    builtin_types = (
        BinaryClassificationEvaluator,
        MulticlassClassificationEvaluator,
        RegressionEvaluator,
    )
    if evaluator_type not in builtin_types and MeanDeviance not in evaluator_type.__bases__:
        raise UnsupportedEstimatorError(f"no fast scorer exists for {evaluator_type.__name__}")
    check_params(evaluator, _EVALUATOR_VALIDATORS)
    metric_name = params["metricName"]
    label_range = statistics.role_ranges.get("label") if statistics else None
    if evaluator_type is BinaryClassificationEvaluator:
        return metrics.AreaUnderCurve(metric_name)
    if evaluator_type is RegressionEvaluator:
        center = float(label_range.offset[0]) if label_range else 0.0
        return metrics.RegressionMetric(metric_name, params["throughOrigin"], center)
    if isinstance(evaluator, MeanDeviance):
        return metrics.Deviance(
            metric_name, get_variance_power(params["family"], params["variancePower"])
        )
    if metric_name == "logLoss":
        return metrics.LogLoss(metric_name, params["eps"])
    max_label = int(label_range.high[0]) if label_range else 1
    class_count = max(max_label, int(params["metricLabel"])) + 1
    return metrics.ClassMetric(metric_name, class_count, int(params["metricLabel"]), params["beta"])


def compute_mean_deviance(
    dataset: DataFrame,
    power: float | None,
    label_column: str,
    prediction_column: str,
    weight_column: str | None,
) -> float:
    """Compute the weighted mean deviance in one aggregation, which needs no Python worker."""
    frame, column_sql = alias_columns_for_sql(dataset)
    schema, sql_by_alias = Schema(dataset.schema), {"y": "1D", "mean": "1D", "w": "1D"}
    roles = {
        "y": ("label", label_column),
        "mean": ("prediction", prediction_column),
        "w": ("weight", weight_column),
    }
    for alias, (role, name) in roles.items():
        if name is not None:
            check_role(f"evaluator's {role}", schema.get_field(name, f"{role}Col"))
            sql_by_alias[alias] = f"double({column_sql[schema.get_index(name, f'{role}Col')]})"
    input_frame = frame.selectExpr(*(f"{sql} AS {alias}" for alias, sql in sql_by_alias.items()))
    invalid_count_sql = "count_if(isnull(y + mean + w) OR isnan(y + mean + w) OR w < 0)"
    mean_sql = f"try_divide(sum(w * ({_build_deviance_sql(power)})), sum(w))"
    aggregates = invalid_count_sql, "min(y)", "max(y)", mean_sql
    aggregate_frame = input_frame.where("NOT w <=> 0").selectExpr(*aggregates)
    invalid_count, low, high, deviance = aggregate_frame.collect()[0]
    if invalid_count:
        raise ValueError(
            f"{invalid_count:,} rows have a missing label, prediction or weight, or a negative "
            "weight. Filter those rows out before evaluating."
        )
    if low is None:
        raise ValueError("dataset has no rows of nonzero weight. Check its filters and weightCol.")
    check_label(label_column, low, high, power)
    return deviance


def _build_deviance_sql(power: float | None) -> str:
    """Return SQL for the unit deviance of the columns ``y`` and ``mean``."""
    if power == 0:
        return "pow(y - mean, 2)"
    mean_sql = f"greatest(mean, {MIN_MEAN}D)"
    if power is None:
        mean_sql = f"least({mean_sql}, 1 - {MIN_MEAN}D)"
        negative_term = _build_entropy_sql("(1 - y)", f"(1 - {mean_sql})")
        return f"2 * ({_build_entropy_sql('y', mean_sql)} + {negative_term})"
    if power == 1:
        return f"2 * ({_build_entropy_sql('y', mean_sql)} - y + {mean_sql})"
    if power == 2:
        return f"2 * (y / {mean_sql} - ln(y / {mean_sql}) - 1)"
    a, b = f"({1 - power!r}D)", f"({2 - power!r}D)"
    return f"2 * (pow(y, {b}) / ({a} * {b}) + pow({mean_sql}, {a}) * ({mean_sql} / {b} - y / {a}))"


def _build_entropy_sql(label_sql: str, mean_sql: str) -> str:
    return f"if({label_sql} > 0, {label_sql} * ln({label_sql} / {mean_sql}), 0D)"

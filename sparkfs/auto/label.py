"""Validates a raw label, and converts it to one that Spark's estimators accept."""

from collections import Counter

from pyspark.sql import DataFrame

from sparkfs._data import checks
from sparkfs._data.label_indexing import index_label
from sparkfs._data.label_info import LabelInfo
from sparkfs._data.schema import Schema
from sparkfs._data.statistics import MAX_LEVELS
from sparkfs._data.table import Table
from sparkfs._data.value_counts import LabelSummary
from sparkfs._estimators.evaluators import get_variance_power
from sparkfs._estimators.spec import MAX_INFERRED_CLASSES, EstimatorSpec
from sparkfs._log import format_names, logger
from sparkfs._validation import deviance
from sparkfs.evaluation import DevianceEvaluator


def count_classes(label: LabelInfo) -> int:
    """Return the label's class count, or 0 if it is continuous. Raise if it suits no model."""
    name, class_count = label.column.name, len(label.value_counts or ())
    if label.is_string and not label.is_categorical and class_count != 2:
        raise TypeError(
            f"labelCol={name!r} holds strings, which a regressor cannot predict. Cast it to a "
            "number, or use a classifier."
        )
    if not label.is_categorical:
        return 0
    if not 0 < class_count <= min(MAX_INFERRED_CLASSES, max(label.row_count // 2, 2)):
        count_text = f"{class_count:,}" if 0 < class_count <= MAX_LEVELS else f"over {MAX_LEVELS:,}"
        raise ValueError(
            f"labelCol={name!r} has {count_text} classes in {label.row_count:,} rows, but at most "
            f"{MAX_INFERRED_CLASSES} classes are supported, with at least 2 rows on average. Check "
            "labelCol. For a quantity, use a numeric column and a regressor; otherwise merge the "
            "rare classes."
        )
    return class_count


def summarize_label(data: DataFrame, label_column: str, label_type: str) -> LabelSummary:
    """Summarize the label in SQL, and apply the checks that otherwise need an open Table."""
    summary = LabelSummary.from_frame(data, label_column, label_type)
    checks.check_row_count(summary.row_count)
    checks.check_label_varies(summary.name, summary.value_counts.index.tolist())
    field = Schema(data.schema).get_field(label_column, "labelCol")
    value_counts = Counter(summary.value_counts.to_dict())
    count_classes(LabelInfo(field, value_counts, summary.row_count, summary.high, label_type))
    return summary


def prepare_label(table: Table, spec: EstimatorSpec) -> Table:
    """Return ``table`` with a label that ``spec`` accepts: numbers, or class indices from 0."""
    label, evaluator = table.label, spec.evaluator
    name, classes = label.column.name, sorted(label.value_counts or ())
    is_valid = not spec.is_classification or classes == list(range(len(classes)))
    if not (spec.is_label_indexed or (label.is_numeric and is_valid)):
        if (
            label.is_numeric
            and evaluator.hasParam("metricLabel")
            and evaluator.isSet("metricLabel")
        ):
            raise ValueError(
                f"labelCol={name!r} has the classes {format_names(classes)}, so the evaluator's "
                "metricLabel could be a class or its index. Number the classes from 0."
            )
        logger.info("The classes of %r, indexed from 0: %s", name, format_names(classes))
        table = index_label(table, classes)
    if isinstance(evaluator, DevianceEvaluator):
        power = get_variance_power(evaluator.getFamily(), evaluator.getVariancePower())
        label_range = table.statistics.role_ranges["label"]
        deviance.check_label(name, label_range.low[0], label_range.high[0], power)
    return table

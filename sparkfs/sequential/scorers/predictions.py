"""Scores predictions, overall or by group, and builds shuffled variants of held-out rows.

All variants are concatenated in one frame, so that each fold needs one Spark job.
"""

from contextlib import suppress
from itertools import cycle, pairwise, zip_longest

import numpy as np
from pyspark.ml.evaluation import BinaryClassificationEvaluator
from pyspark.ml.functions import array_to_vector, vector_to_array
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from sparkfs._core.arrays import Bools, Floats, Ints
from sparkfs._data.schema import get_column_kind
from sparkfs._data.statistics import TableStatistics
from sparkfs._estimators.evaluators import create_metric
from sparkfs._estimators.param_support import UnsupportedEstimatorError
from sparkfs._estimators.spec import EstimatorSpec, get_param_value
from sparkfs._spark.caching import cache_frame
from sparkfs._spark.partitions import to_arrow
from sparkfs._validation.metrics import ClassMetric, Metric

MAX_COLLECTED_ROWS = 1 << 21
"""At four doubles per row, this many predictions occupy 64 MB on the driver."""


class PredictionEvaluator:
    """Scores up to `MAX_COLLECTED_ROWS` predictions on the driver, in one job, if a `Metric` equals
    the evaluator. Otherwise it calls the evaluator, which runs several jobs per group."""

    def __init__(self, estimator_spec: EstimatorSpec, statistics: TableStatistics) -> None:
        self._evaluator = estimator_spec.evaluator
        self._metric: Metric | None = None
        with suppress(UnsupportedEstimatorError):
            metric = create_metric(estimator_spec.evaluator, statistics)
            # `TableStatistics` lacks the classes that a Pipeline's StringIndexer outputs.
            if not (estimator_spec.is_label_indexed and isinstance(metric, ClassMetric)):
                self._metric = metric

    def score(self, predictions: DataFrame, row_count: int | None = None) -> float:
        """Score with the evaluator, or compute an exact AUC in one job if `can_collect` allows."""
        evaluator = self._evaluator.copy()  # Spark's stages are not thread-safe.
        if type(evaluator) is BinaryClassificationEvaluator and not evaluator.isSet("numBins"):
            if row_count is not None and self.can_collect(row_count):
                return self.score_groups(predictions, row_count, "0", 1)[0]
            evaluator.setNumBins(0)  # The default bins depend on the partitioning.
        score = evaluator.evaluate(predictions)
        return score if np.isfinite(score) else np.nan

    def can_collect(self, row_count: int) -> bool:
        """Return whether `score_groups` scores ``row_count`` rows on the driver, in one job."""
        return self._metric is not None and row_count <= MAX_COLLECTED_ROWS

    def score_groups(
        self, predictions: DataFrame, row_count: int, group_sql: str, group_count: int
    ) -> Floats:
        """Return the score of each group. ``group_sql`` gives a row's index below the count."""
        if self._metric is None or not self.can_collect(row_count):
            return self._score_filters(
                predictions, [f"{group_sql} = {i}" for i in range(group_count)]
            )
        output, label, weights, group_rows = self._collect(
            predictions, self._metric, group_sql, group_count
        )
        return np.concatenate(
            [self._metric.compute_score(output, label, weights, rows) for rows in group_rows]
        )

    def score_jackknife(
        self, predictions: DataFrame, row_count: int, group_sql: str, group_count: int
    ) -> Floats:
        """Return the score of all rows, then the score without each group."""
        if self._metric is None or not self.can_collect(row_count):
            conditions = [f"{group_sql} != {index}" for index in range(group_count)]
            return self._score_filters(predictions, ["true", *conditions])
        output, label, weights, group_rows = self._collect(
            predictions, self._metric, group_sql, group_count
        )
        jackknife_scores = self._metric.compute_jackknife_scores(output, label, weights, group_rows)
        return np.r_[self._metric.compute_score(output, label, weights), jackknife_scores]

    def _score_filters(self, predictions: DataFrame, conditions: list[str]) -> Floats:
        with cache_frame(predictions) as frame:
            return np.array([self.score(frame.where(condition)) for condition in conditions])

    def _collect(
        self, predictions: DataFrame, metric: Metric, group_sql: str, group_count: int
    ) -> tuple[Floats, Floats, Floats, list[Ints]]:
        """Return the output (1 x rows), the label, the weights and each group's row indices."""
        label = F.col(get_param_value(self._evaluator, "labelCol"))
        weight_column = get_param_value(self._evaluator, "weightCol")
        output = self._get_output_column(predictions, metric.input_kind, label)
        columns = (
            F.expr(group_sql),
            output,
            label,
            F.col(weight_column) if weight_column else F.lit(1),
        )
        aliased_columns = (column.cast("double").alias(f"c{i}") for i, column in enumerate(columns))
        group_ids, outputs, labels, weights = map(
            np.array, to_arrow(predictions.select(*aliased_columns))
        )
        if metric.input_kind == "ranking":
            # The metric rounds to single precision, which changes no rank.
            outputs, labels = np.unique(outputs, return_inverse=True)[1], 1.0 * (labels > 0.5)
        group_rows = [np.flatnonzero(group_ids == index) for index in range(group_count)]
        return outputs[None], labels, weights, group_rows

    def _get_output_column(self, predictions: DataFrame, input_kind: str, label: Column) -> Column:
        """Return the column of ``predictions`` that a `Metric` with ``input_kind`` reads."""
        if input_kind == "prediction":
            return F.col(get_param_value(self._evaluator, "predictionCol"))
        if input_kind == "probability":
            probabilities = F.col(get_param_value(self._evaluator, "probabilityCol"))
            return vector_to_array(probabilities)[label.cast("int")]
        raw_prediction = F.col(get_param_value(self._evaluator, "rawPredictionCol"))
        is_vector = get_column_kind(predictions.select(raw_prediction).schema[0]) == "vector"
        return vector_to_array(raw_prediction)[1] if is_vector else raw_prediction


VARIANT_COLUMN = "sparkfs_variant"

_ORIGINAL_COLUMN, _SHUFFLED_COLUMN = "sparkfs_original", "sparkfs_shuffled"
_MAX_VARIANT_VALUES = 1 << 28
_MIN_VARIANT_ROWS = 2000
_PARTITION_COUNT = 4  # Constant, so that the shuffle does not depend on the core count.
_SAMPLING_MODULUS = 1_000_003


def build_shuffled_variants(
    held_out_frame: DataFrame,
    features_column: str,
    random_column: str,
    slot_masks: Bools,
) -> tuple[DataFrame, int]:
    """Return all variants in one frame, and its approximate row count. A large input is sampled.

    ``random_column`` holds a random long per row. ``slot_masks`` is candidates x slots.
    `VARIANT_COLUMN` is 0 for unshuffled rows, and i + 1 where candidate i's slots are shuffled.
    """
    variant_count, width = 1 + len(slot_masks), slot_masks.shape[1]
    row_count = held_out_frame.count()
    # The factor 0.9 keeps a sample that exceeds its expected size within `MAX_COLLECTED_ROWS`.
    max_rows = max(
        min(0.9 * MAX_COLLECTED_ROWS, _MAX_VARIANT_VALUES / width) // variant_count,
        _MIN_VARIANT_ROWS,
    )
    if row_count > max_rows:
        threshold = int(_SAMPLING_MODULUS * max_rows / row_count)
        held_out_frame = held_out_frame.where(
            f"pmod({random_column}, {_SAMPLING_MODULUS}) < {threshold}"
        )
    row_count = int(min(row_count, max_rows))

    # Each row takes the values of the next in a random cyclic order of its partition.
    partition_count = _PARTITION_COUNT if row_count >= _MIN_VARIANT_ROWS else 1
    window_sql = (
        f"OVER (PARTITION BY pmod({random_column}, {partition_count}) ORDER BY {random_column})"
    )
    frame = held_out_frame.withColumn(
        _ORIGINAL_COLUMN, vector_to_array(held_out_frame[features_column])
    ).drop(features_column)
    shuffled_sql = (
        f"coalesce(lead({_ORIGINAL_COLUMN}) {window_sql}, first({_ORIGINAL_COLUMN}) {window_sql}) "
        f"AS {_SHUFFLED_COLUMN}"
    )
    # Spark would coalesce these few rows into one partition, although `explode` multiplies them.
    frame = frame.repartition(
        partition_count, F.expr(f"pmod({random_column}, {partition_count})")
    ).selectExpr("*", shuffled_sql)
    variant_frame = frame.selectExpr(
        "*", f"explode(sequence(0, {variant_count - 1})) AS {VARIANT_COLUMN}"
    )

    # A variant alternates between runs of original and of shuffled slots. Surplus runs are empty.
    run_bounds = (np.flatnonzero(np.diff(mask, prepend=False, append=False)) for mask in slot_masks)
    bound_sqls = [
        f"array({','.join(map(str, bounds))})[{VARIANT_COLUMN}]"
        for bounds in zip_longest((), *run_bounds, fillvalue=width)
    ]
    runs = zip(cycle([_ORIGINAL_COLUMN, _SHUFFLED_COLUMN]), pairwise([0, *bound_sqls, width]))
    run_sqls = (f"slice({column}, {start} + 1, {end} - {start})" for column, (start, end) in runs)
    vector = array_to_vector(F.expr(f"concat({','.join(run_sqls)})"))
    vector = vector.alias(features_column, metadata=held_out_frame.schema[features_column].metadata)
    return variant_frame.select("*", vector).drop(
        _ORIGINAL_COLUMN, _SHUFFLED_COLUMN
    ), row_count * variant_count

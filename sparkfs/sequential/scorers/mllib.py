"""Scores subsets with concurrent MLlib fits on one cached and assembled frame."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import nullcontext
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.ml import Model, Predictor
from pyspark.ml.feature import VectorSlicer
from pyspark.ml.functions import array_to_vector
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkfs._core.arrays import Floats, Ints
from sparkfs._data.schema import build_class_metadata, build_vector_metadata, is_nominal
from sparkfs._data.table import Table
from sparkfs._encoding.assembler import Assembler
from sparkfs._encoding.encoder import Encoding
from sparkfs._estimators.importances import get_slot_importances
from sparkfs._estimators.lightgbm import sanitize_slot_names
from sparkfs._estimators.slot_params import select_slots
from sparkfs._estimators.spec import MAX_INFERRED_CLASSES, EstimatorSpec, get_param_value
from sparkfs._spark.caching import cache_frame
from sparkfs._spark.compat import inherit_job_properties
from sparkfs._spark.context import MLLIB_PARTITION_BYTES
from sparkfs._spark.errors import translate_spark_errors
from sparkfs._validation.fit_scorer import Fit, FitScorer
from sparkfs._validation.folds import Folds
from sparkfs._validation.scorer import Moves, Subset
from sparkfs.sequential.scorers.base import ScorerFactory
from sparkfs.sequential.scorers.mean_bounds import clip_predictions
from sparkfs.sequential.scorers.predictions import (
    VARIANT_COLUMN,
    PredictionEvaluator,
    build_shuffled_variants,
)

_MAX_PARALLELISM = 16
_VECTOR_COLUMN = "sparkfs_candidates"
_CELL_COLUMN = "sparkfs_cell"
_RANDOM_COLUMN = "sparkfs_random"


class MLlibScorer(FitScorer):
    def __init__(self, factory: ScorerFactory, on_fit: Callable[[], object]) -> None:
        table, estimator_spec, folds = factory.table, factory.estimator_spec, factory.folds
        parallelism = factory.config.parallelism
        if estimator_spec.has_lightgbm:
            # LightGBM's tasks synchronize without a barrier stage, so two fits that each hold
            # some of the cores can deadlock.
            estimator_spec, parallelism = estimator_spec.prepare_lightgbm(), 1
        assembler = factory.assembler
        if table.input_spec.columns != table.input_spec.candidates:
            # The candidates are the slots of one Vector, which is assembled as a whole.
            vector_encoding = Encoding.from_slots(
                table.input_spec.columns[0].name, assembler.encodings
            )
            assembler = Assembler([vector_encoding], "index", assembler.handle_invalid)
        self._context, self._folds, self.fold_count = table.context, folds, folds.fold_count
        self._estimator_spec = estimator_spec
        self._on_fit = on_fit
        self._stop_event = threading.Event()
        self._row_count = table.row_count
        self._candidate_by_slot = np.repeat(factory.groups.ids, factory.assembler.widths)
        self._mean_bounds = factory.mean_bounds
        self._evaluator = PredictionEvaluator(estimator_spec, table.statistics)
        self._model_cache = dict[Subset, list[Model]]()
        # Small inputs use few partitions: concurrent fits are faster than one fit in many tasks.
        # Estimators sample by partition, so `partition_count` must not depend on the core count.
        partition_count = table.row_cache.nbytes // MLLIB_PARTITION_BYTES + 1
        max_concurrency = 2 * table.context.core_count // partition_count
        self.parallelism = parallelism or int(np.clip(max_concurrency, 2, _MAX_PARALLELISM))

        frame = _assemble_frame(table, assembler, folds, partition_count, estimator_spec)
        self._frame = self._context.resources.persist(frame)
        with translate_spark_errors():
            self._frame.count()

    def score_fits(self, fits: Sequence[Fit], has_jackknife: bool) -> Floats:
        def score_folds(subset: Subset, fit_indices: Ints) -> None:
            # An estimator reads its input several times, and would rerun the slicer each time.
            with (cache_frame if thread_count == 1 else nullcontext)(
                self._select_features(subset)
            ) as frame:
                for index in fit_indices:
                    if self._stop_event.is_set():
                        return
                    model = self._fit(subset, frame, fits[index].fold_id)
                    held_out_frame = self._select_held_out(frame, fits[index].fold_id)
                    scores[index] = self._score_model(model, held_out_frame, has_jackknife)

        indices_by_subset = defaultdict(list)
        for index, fit in enumerate(fits):
            # An unsupervised estimator cannot be fitted on zero slots, so that subset scores NaN.
            if self._estimator_spec.label_column is not None or self._get_slot_indices(fit.subset):
                indices_by_subset[fit.subset].append(index)
        scores = np.full((len(fits), 1 + has_jackknife * self._folds.jackknife_group_count), np.nan)
        # A subset's folds share a thread and a cache, unless threads would be left idle.
        thread_count = -(-self.parallelism // max(len(indices_by_subset), 1))
        self._run_tasks(
            [
                partial(score_folds, subset, chunk)
                for subset, indices in indices_by_subset.items()
                for chunk in np.array_split(indices, min(thread_count, len(indices)))
            ]
        )
        return scores

    def score_jackknife(self, subset: Subset) -> Floats:
        """Reuse the models of a recursive step."""
        return self._evaluate_folds(subset, partial(self._score_model, has_jackknife=True))[:, 1:]

    def score_shuffled(self, subset: Subset) -> Floats:
        if not len(slot_ranks := self._rank_slots(subset)):
            return np.tile(self.score([Moves(subset)]), (1 + len(subset), 1))
        slot_masks = slot_ranks == np.arange(len(subset))[:, None]

        def score_fold(model: Model, held_out_frame: DataFrame) -> Floats:
            variant_frame, row_count = build_shuffled_variants(
                held_out_frame, self._estimator_spec.features_column, _RANDOM_COLUMN, slot_masks
            )
            predictions = self._predict(model, variant_frame)
            scores = self._evaluator.score_groups(
                predictions, row_count, VARIANT_COLUMN, 1 + len(subset)
            )
            # `variant_frame` may be a row sample, so add its score differences to `base_score`.
            base_score = self._evaluator.score(self._predict(model, held_out_frame))
            return base_score + np.r_[0, scores[1:] - scores[0]]

        return self._evaluate_folds(subset, score_fold).T

    def compute_model_importances(self, subset: Subset) -> tuple[Floats, Floats] | None:
        """Return the fold scores and candidate importances, or None if the model has none."""
        slot_ranks = self._rank_slots(subset)
        fold_importances = [
            get_slot_importances(model, len(slot_ranks)) for model in self._get_models(subset)
        ]
        if not len(slot_ranks) or any(importances is None for importances in fold_importances):
            return None
        scores = self._evaluate_folds(subset, self._score_model)
        importances = np.bincount(slot_ranks, np.array(fold_importances).mean(axis=0), len(subset))
        return scores.ravel(), importances.astype(float)

    def _get_slot_indices(self, subset: Subset) -> list[int]:
        return np.flatnonzero(np.isin(self._candidate_by_slot, list(subset))).tolist()

    def _rank_slots(self, subset: Subset) -> Ints:
        """For each slot of the Vector of ``subset``, return its candidate's index in sort order."""
        candidate_ids = self._candidate_by_slot[self._get_slot_indices(subset)]
        return np.searchsorted(sorted(subset), candidate_ids)

    def _score_model(self, model: Model, frame: DataFrame, has_jackknife: bool = False) -> Floats:
        """Return a row of `score_fits` for the held-out rows in ``frame``."""
        predictions, group_count = self._predict(model, frame), self._folds.jackknife_group_count
        if not has_jackknife:
            return np.array([self._evaluator.score(predictions, self._row_count)])
        return self._evaluator.score_jackknife(
            predictions, self._row_count, f"{_CELL_COLUMN} % {group_count}", group_count
        )

    def _evaluate_folds(
        self, subset: Subset, score_fold: Callable[[Model, DataFrame], Floats]
    ) -> Floats:
        frame, indexed_models = self._select_features(subset), enumerate(self._get_models(subset))
        tasks = [
            partial(score_fold, model, self._select_held_out(frame, fold_index))
            for fold_index, model in indexed_models
        ]
        return np.array(self._run_tasks(tasks))

    def _get_models(self, subset: Subset) -> list[Model]:
        """Return a model for each fold. Only the latest subset's models are cached."""
        if subset not in self._model_cache:
            frame, fold_indices = self._select_features(subset), range(self._folds.fold_count)
            self._model_cache = {
                subset: self._run_tasks(
                    [partial(self._fit, subset, frame, i) for i in fold_indices]
                )
            }
        return self._model_cache[subset]

    def _run_tasks[T](self, tasks: Sequence[Callable[[], T]]) -> list[T]:
        """Run ``tasks`` concurrently. On the first exception, cancel the others and re-raise it."""
        self._stop_event.clear()
        with ThreadPoolExecutor(self.parallelism) as pool:
            futures = [
                pool.submit(inherit_job_properties(self._context.spark, task)) for task in tasks
            ]
            try:
                for completed_future in wait(futures, return_when=FIRST_EXCEPTION).done:
                    completed_future.result()
            except BaseException:
                self._stop_event.set()
                running_futures = [future for future in futures if not future.cancel()]
                # A fit runs many jobs and may be between two of them, so cancel until all stop.
                while wait(running_futures, timeout=0.2).not_done:
                    self._context.progress.cancel_jobs()
                raise
        return [future.result() for future in futures]

    def _fit(self, subset: Subset, frame: DataFrame, fold_index: int) -> Model:
        parts_sql = ",".join(map(str, np.flatnonzero(self._folds.training_mask[fold_index])))
        training_frame = frame.where(
            f"{_CELL_COLUMN} div {self._folds.jackknife_group_count} IN ({parts_sql})"
        )
        slot_indices = self._get_slot_indices(subset)
        # Spark's stages are not thread-safe, so each task fits its own copy.
        estimator = select_slots(self._estimator_spec, slot_indices).estimator
        try:
            model = estimator.fit(training_frame)
        except Exception:
            if slot_indices or self._stop_event.is_set() or isinstance(estimator, Predictor):
                raise
            # A Pipeline stage may drop or reject the empty subset's constant slot. Trained on a
            # random 0 or 1, the model predicts one value for the held-out rows, which all have 0.
            model = estimator.fit(
                self._add_placeholder(training_frame, f"double(pmod({_RANDOM_COLUMN}, 2))")
            )
        self._on_fit()
        return model

    def _predict(self, model: Model, frame: DataFrame) -> DataFrame:
        predictions = model.transform(frame)
        if self._mean_bounds is None:
            return predictions
        prediction_column = get_param_value(self._estimator_spec.evaluator, "predictionCol")
        return clip_predictions(predictions, prediction_column, self._mean_bounds)

    def _select_held_out(self, frame: DataFrame, fold_index: int) -> DataFrame:
        return frame.where(
            f"{_CELL_COLUMN} div {self._folds.jackknife_group_count} = "
            f"{self._folds.validation_part_ids[fold_index]}"
        )

    def _add_placeholder(self, frame: DataFrame, value_sql: str) -> DataFrame:
        """Add or replace the features column with a Vector of one slot."""
        metadata = build_vector_metadata([{"type": "numeric", "name": "constant"}])
        vector = array_to_vector(F.expr(f"array({value_sql})"))
        features_column = self._estimator_spec.features_column
        return frame.drop(features_column).select(
            "*", vector.alias(features_column, metadata=metadata)
        )

    def _select_features(self, subset: Subset) -> DataFrame:
        features_column = self._estimator_spec.features_column
        slot_indices = self._get_slot_indices(subset)
        if not slot_indices:
            # MLlib rejects an empty Vector. On a constant, a predictor fits its intercept or prior.
            return self._add_placeholder(self._frame.drop(_VECTOR_COLUMN), "0D")
        if len(slot_indices) == len(self._candidate_by_slot):
            return self._frame.withColumnRenamed(_VECTOR_COLUMN, features_column)
        slicer = VectorSlicer(
            inputCol=_VECTOR_COLUMN, outputCol=features_column, indices=slot_indices
        )
        return slicer.transform(self._frame).drop(_VECTOR_COLUMN)


def _assemble_frame(
    table: Table,
    assembler: Assembler,
    folds: Folds,
    partition_count: int,
    estimator_spec: EstimatorSpec,
) -> DataFrame:
    """Return the passthrough columns, assembled Vector and cell index, sorted by row key."""
    _ = table.statistics  # Invalid data is rejected before any fit.
    role_layout = table.layout.drop_candidates()
    levels = table.levels
    role_columns = table.row_cache.role_columns

    @F.pandas_udf("long")  # type: ignore[call-overload, misc]
    def compute_cell_index(*columns: pd.Series) -> pd.Series:
        rows = pa.record_batch([pa.array(column) for column in columns], role_columns)
        return pd.Series(folds.assign_cells(role_layout.unpack_rows(rows, levels)))

    frame = table.row_cache.frame.withColumn(
        _CELL_COLUMN, compute_cell_index(*(f"`{name}`" for name in role_columns))
    )
    frame = assembler.add_vector(frame, table.layout.build_unpack_sql(), _VECTOR_COLUMN)
    if estimator_spec.has_lightgbm:
        frame = frame.withMetadata(
            _VECTOR_COLUMN, build_vector_metadata(sanitize_slot_names(assembler.attributes))
        )
    passthrough_aliases = dict(
        zip(table.input_spec.passthrough_columns, table.input_spec.passthrough_aliases, strict=True)
    )
    label_column = estimator_spec.label_column
    has_class_label = estimator_spec.is_classification and not estimator_spec.is_label_indexed
    if (
        has_class_label
        and label_column in passthrough_aliases
        and not is_nominal(table.input_spec.get_field(label_column))
    ):
        # Without this metadata, a classifier runs a job to count the classes in every fit.
        class_count = table.label.class_count
        if class_count <= MAX_INFERRED_CLASSES:
            frame = frame.withMetadata(
                passthrough_aliases[label_column], build_class_metadata(class_count)
            )
    return (
        frame.select(
            "key", "duplicate_index", *passthrough_aliases.values(), _VECTOR_COLUMN, _CELL_COLUMN
        )
        .repartition(partition_count, "key", "duplicate_index")
        .sortWithinPartitions("key", "duplicate_index")
        .withColumn(_RANDOM_COLUMN, F.xxhash64("key", "duplicate_index"))
        .drop("key", "duplicate_index")
        .toDF(*passthrough_aliases, _VECTOR_COLUMN, _CELL_COLUMN, _RANDOM_COLUMN)
    )

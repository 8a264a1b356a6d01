"""Scores an estimator on the test rows, with all candidates and with the selected features.

A fast scorer is used only if it reproduces MLlib's fit, which is true of a converged linear model.
Any other estimator is fitted on the training frame itself, because its bins and random samples
depend on the partitions and the row order.
"""

import itertools
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from pyspark.ml.feature import VectorSlicer
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from sparkfs._core.arrays import Bools
from sparkfs._data.input_spec import InputSpec
from sparkfs._data.label_indexing import build_class_index
from sparkfs._data.packing import compute_slot_offsets
from sparkfs._data.schema import build_class_metadata, is_nominal
from sparkfs._data.table import Table
from sparkfs._data.value_counts import LabelSummary, build_is_missing_sql
from sparkfs._encoding.assembler import Assembler
from sparkfs._encoding.encoder import Encoding, learn_encodings, unscale_medians
from sparkfs._estimators.param_support import SPARK_ENGINE, UnsupportedEstimatorError
from sparkfs._estimators.slot_params import resolve_slot_params, select_slots
from sparkfs._estimators.spec import EstimatorSpec, get_param_value
from sparkfs._spark.caching import cache_frame
from sparkfs._spark.sql import alias_columns
from sparkfs._validation.scorer import Moves
from sparkfs.report.holdout_scores import JACKKNIFE_GROUP_COUNT, HeldOutScores, SubsetScores
from sparkfs.report.scored_model import ScoredModel
from sparkfs.report.split import HoldoutSplit
from sparkfs.sequential.config import SearchConfig
from sparkfs.sequential.scorers.base import ScorerFactory
from sparkfs.sequential.scorers.factory import (
    FACTORY_BY_ENGINE,
    MLlibFactory,
    create_fast_factory,
    find_engine,
)
from sparkfs.sequential.scorers.linear import LinearFactory, has_early_stop
from sparkfs.sequential.scorers.predictions import PredictionEvaluator
from sparkfs.sequential.search import StoppingCriterion

_COARSE_GROUP_COUNT = 10
"""The number of jackknife groups if each one needs a call of the evaluator."""

_MIN_ROWS_PER_SLOT = 20
"""With fewer in a class, the classes may be separable, so that a fit without a penalty diverges."""

_VECTOR_COLUMN, _GROUP_COLUMN, _PERIOD_COLUMN = "sparkfs_all", "sparkfs_group", "sparkfs_period"


def prepare_input_spec(
    input_spec: InputSpec, spec: EstimatorSpec, labels: list[LabelSummary], omitted_names: list[str]
) -> InputSpec:
    """Return ``input_spec`` with the estimator's roles, and with a label that it accepts.

    The scalar columns ``omitted_names`` are removed from the candidates.
    """
    roles = {**input_spec.roles, "weight": None, "offset": spec.offset_column} | spec.weight_columns
    # The estimator treats a nominal slot of a Vector as numeric, so the fast scorers must too.
    scalar_columns = {id(column) for column in input_spec.columns}
    candidates = [
        c if id(c) in scalar_columns else replace(c, kind="number")
        for c in input_spec.candidates
        if c.name not in omitted_names
    ]
    columns = [column for column in input_spec.columns if column.name not in omitted_names]
    dataset = input_spec.dataset
    if not spec.is_label_indexed:
        dataset = _index_label(input_spec, spec, labels)
    set_roles = {role: name for role, name in roles.items() if name}
    return replace(
        input_spec, dataset=dataset, columns=columns, candidates=candidates, roles=set_roles
    )


def _index_label(
    input_spec: InputSpec, spec: EstimatorSpec, labels: list[LabelSummary]
) -> DataFrame:
    """Replace classes such as No/Yes or -1/1 with their indices in sort order, as a fit does."""
    dataset, frame = input_spec.dataset, alias_columns(input_spec.dataset)
    field = frame.schema[input_spec.schema.get_index(input_spec.roles["label"], "labelCol")]
    column = F.col(field.name)
    if not input_spec.layout.has_string_label:
        column = column.cast("double")
    if input_spec.layout.has_string_label or (spec.is_classification and not is_nominal(field)):
        classes = sorted({value for label in labels for value in label.value_counts.index.tolist()})
        if len(classes) > 2 and not spec.is_classification:
            raise TypeError(
                f"labelCol={labels[0].name!r} holds strings, which a regressor cannot predict. "
                "Cast it to a number, or use a classifier."
            )
        values = classes if input_spec.layout.has_string_label else list(map(float, classes))
        column = build_class_index(column, values)
        column = column.alias(field.name, metadata=build_class_metadata(len(classes)))
    else:
        column = column.alias(field.name, metadata=field.metadata)
    return frame.withColumn(field.name, column).toDF(*dataset.columns)


@dataclass(frozen=True)
class EstimatorHoldout:
    split: HoldoutSplit
    input_spec: InputSpec
    """The result of `prepare_input_spec`. Unlike that of the table, it is never rescaled."""

    model: ScoredModel
    spec: EstimatorSpec

    def compute_scores(self) -> HeldOutScores:
        split, spec, train_row_count = self.split, self.spec, self._training_table.row_count
        masks = [split.is_candidate, split.is_selected]
        masks = masks[:1] if np.array_equal(split.is_candidate, split.is_selected) else masks
        unit_count = split.count_test_units()
        if factory := self._create_exact_factory():
            subset_scores = self._score_fast(factory, masks)
        else:
            subset_scores = self._score_real_fits(masks)
        row_counts = train_row_count, split.table.row_count - train_row_count
        scores = HeldOutScores.from_subsets(
            spec.metric_name, subset_scores[0], subset_scores[-1], unit_count, row_counts
        )
        engine = factory.engine if factory else SPARK_ENGINE
        stages = (None if self.model.estimator is None else spec.estimator), spec.evaluator
        return replace(scores, sign=spec.sign, engine=engine, stages=stages)

    @cached_property
    def _training_table(self) -> Table:
        table = self.split.table
        return table.filter_rows(lambda batch: batch.roles["fold"] == 0, table.context)

    @cached_property
    def _assembler(self) -> Assembler:
        """Has an encoding for each slot of the table, learned from the training rows."""
        scheme, handle_invalid = self.model.get_encoding_params(self.spec)
        table, needs_medians = self._training_table, handle_invalid == "impute"
        encodings = learn_encodings(table, table.input_spec.candidates, False, needs_medians)
        return Assembler(unscale_medians(encodings, table.input_spec), scheme, handle_invalid)

    def _create_exact_factory(self) -> ScorerFactory | None:
        """Return a fast factory, or None if its scores could differ from those of a real fit."""
        table, spec = self.split.table, self.spec
        if self.model.estimator is not None and not self._is_reproducible():
            return None
        # The batches must have the codes of the training rows' levels, as the assembler does.
        table = replace(table)
        table.row_cache = self.split.table.row_cache
        table.levels = self._training_table.levels
        candidate_count = len(table.input_spec.candidates)
        criterion = StoppingCriterion(candidate_count, min_gain=-math.inf)
        config = SearchConfig(
            candidate_count, frozenset(), criterion, direction="recursive", is_configurable=False
        )
        fallback = MLlibFactory(
            SPARK_ENGINE, table, spec, self.split.folds, self._assembler, config
        )
        with suppress(UnsupportedEstimatorError):
            factory = create_fast_factory(fallback)
            factory.check_memory(0)
            return factory
        return None

    def _is_reproducible(self) -> bool:
        """Return whether MLlib reaches a linear model's optimum, and that determines the score."""
        spec, table, training_table = self.spec, self.split.table, self._training_table
        try:
            is_linear = issubclass(FACTORY_BY_ENGINE[find_engine(spec)], LinearFactory)
        except UnsupportedEstimatorError:
            return False
        if not is_linear or has_early_stop(spec.estimator) or self.model.is_mllib_forced:
            return False
        if spec.metric_name == "r2" and spec.weight_columns["score_weight"]:
            return False  # Spark treats these weights as counts, and `RegressionMetric` does not.
        class_sizes = (training_table.label.value_counts or {}).values()
        may_separate = (
            (spec.has_classifier or len(class_sizes) == 2)
            and not get_param_value(spec.estimator, "regParam")
            and min(class_sizes, default=0) < _MIN_ROWS_PER_SLOT * sum(self._assembler.widths)
        )
        # The prediction for a level or a class that no training row has depends on the solver.
        has_unseen = _list_categories(table, spec) != _list_categories(training_table, spec)
        return not (may_separate or has_unseen or table.input_spec.column_rescalings)

    def _score_fast(self, factory: ScorerFactory, masks: list[Bools]) -> list[SubsetScores]:
        steps = [Moves(frozenset(np.flatnonzero(mask).tolist())) for mask in masks]
        scorer, period_count = factory.create_scorer(), self.split.period_count
        scores = scorer.score(steps)[:, 0]
        jackknife_scores = [scorer.score_jackknife(step.base)[0] for step in steps]
        period_scores = np.empty((len(steps), 0))
        if period_count and factory.is_fit_scorer:  # Its scores by group are pseudo-values.
            scorer = replace(factory, folds=self.split.create_period_folds()).create_scorer()
            period_scores = scorer.score(steps)
        elif period_count:
            scorer = replace(factory, folds=self.split.create_period_groups()).create_scorer()
            period_scores = scorer.score(steps, is_per_group=True)[:, :period_count]
        return list(map(SubsetScores, scores, jackknife_scores, period_scores, strict=True))

    def _score_real_fits(self, masks: list[Bools]) -> list[SubsetScores]:
        input_spec, split = self.input_spec, self.split
        assembler = replace(self._assembler, encodings=self._merge_vector_encodings())
        column_spec = replace(input_spec, candidates=input_spec.columns)
        spec = resolve_slot_params(self.spec, column_spec, assembler)
        spec = spec.prepare_lightgbm() if spec.has_lightgbm else spec
        evaluator = PredictionEvaluator(spec, split.table.statistics)
        row_count = split.table.row_count - self._training_table.row_count
        can_collect = evaluator.can_collect(row_count)
        group_count = JACKKNIFE_GROUP_COUNT if can_collect else _COARSE_GROUP_COUNT
        features_column = self.model.features_column or spec.features_column
        train, test = (self._assemble_rows(assembler, fold) for fold in (0, 1))

        def score_subset(mask: Bools) -> SubsetScores:
            slot_indices = self._assembler.get_slot_indices(np.flatnonzero(mask).tolist())
            slicer = VectorSlicer(
                inputCol=_VECTOR_COLUMN, outputCol=features_column, indices=slot_indices
            )
            with cache_frame(slicer.transform(train).drop(_VECTOR_COLUMN)) as rows:
                model = select_slots(spec, slot_indices).estimator.fit(rows)
            with cache_frame(model.transform(slicer.transform(test).drop(_VECTOR_COLUMN))) as rows:
                group_sql = f"pmod({_GROUP_COLUMN}, {group_count})"
                return SubsetScores(
                    evaluator.score(rows, row_count),
                    evaluator.score_jackknife(rows, row_count, group_sql, group_count)[1:],
                    evaluator.score_groups(rows, row_count, _PERIOD_COLUMN, split.period_count)
                    if split.period_count
                    else np.empty(0),
                )

        return list(map(score_subset, masks))

    def _merge_vector_encodings(self) -> list[Encoding]:
        """Return an encoding for each column: that of a scalar, or those of a Vector's slots."""
        columns, encodings = self.input_spec.columns, self._assembler.encodings
        bounds = itertools.pairwise(compute_slot_offsets(columns).tolist())
        return [
            Encoding.from_slots(c.name, encodings[start:end])
            if c.kind == "vector"
            else encodings[start]
            for c, (start, end) in zip(columns, bounds, strict=True)
        ]

    def _assemble_rows(self, assembler: Assembler, fold: int) -> DataFrame:
        """Return the labeled rows of ``fold``, with the estimator's columns and the Vector."""
        input_spec, frame = self.input_spec, alias_columns(self.input_spec.dataset)

        def get_alias(name: str) -> str:
            return frame.columns[input_spec.schema.get_index(name, "The report")]

        aliases = {role: get_alias(name) for role, name in input_spec.roles.items()}
        is_unlabeled_sql = build_is_missing_sql(frame.schema[aliases["label"]])
        rows = frame.where(f"{aliases['fold']} = {fold} AND NOT {is_unlabeled_sql}")
        candidate_aliases = [get_alias(column.name) for column in input_spec.columns]
        rows = assembler.add_vector(rows, candidate_aliases, _VECTOR_COLUMN)
        names = self.spec.list_input_columns(input_spec.dataset.columns)
        columns = {name: F.col(get_alias(name)) for name in names}
        columns[_VECTOR_COLUMN] = F.col(_VECTOR_COLUMN)
        if fold == 1:
            unit_key = F.xxhash64(_VECTOR_COLUMN, aliases["label"])
            if "group" in aliases:
                unit_key = F.xxhash64(aliases["group"])
            elif self.split.table.duplicate_model is None:  # Equal rows are independent.
                window = Window.partitionBy(unit_key).orderBy(F.xxhash64(*aliases.values()))
                unit_key = F.xxhash64(unit_key, F.row_number().over(window))
            period = F.col(aliases["period"]) if "period" in aliases else F.lit(-1)
            columns |= {_GROUP_COLUMN: unit_key, _PERIOD_COLUMN: period}
        return rows.select(*columns.values()).toDF(*columns)


def _list_categories(table: Table, spec: EstimatorSpec) -> list[set[object]]:
    """List the set of levels of each categorical slot, with None if missing, and the classes."""
    missing_counts = table.statistics.missing_counts
    level_sets: list[set[object]] = [
        {*table.levels[slot].values, *[None] * bool(missing_counts[slot])}
        for slot in table.layout.categorical_slots
    ]
    return [*level_sets, set(table.label.classes.tolist() if spec.is_classification else ())]

"""The scorer factories of tree models: supported data, row and memory limits, and encoding."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sparkfs._core.arrays import Bools
from sparkfs._core.collection import DriverCollection
from sparkfs._data.batch import Batch
from sparkfs._estimators.param_support import UnsupportedEstimatorError
from sparkfs._estimators.spec import MAX_INFERRED_CLASSES, get_param_value
from sparkfs._estimators.tree_learners import (
    MLLIB_TREE_VALIDATORS,
    XGBOOST_VALIDATORS,
    create_tree_learner,
)
from sparkfs._log import logger
from sparkfs._models.slot_params import parse_monotone_constraints
from sparkfs._models.tree.base import ColumnSpec, TreeLearner
from sparkfs._models.tree.binning import MAX_EDGES
from sparkfs._models.tree.encoder import FeatureEncoder, FloatEncoder, FoldBinEncoder
from sparkfs._models.tree.sampling import StratifiedSampler
from sparkfs._models.tree.scorer import ScoringConfig, TreeScorer, encode_columns, estimate_work
from sparkfs._spark.memory import check_task_memory
from sparkfs._spark.partitions import cache_for_workers
from sparkfs._validation.folds import count_rows_by_cell
from sparkfs._validation.scorer import Scorer
from sparkfs.sequential.scorers.base import ScorerFactory, get_declared_level_count

DEFAULT_MAX_ROWS = 1_000_000
"""The default of ``maxRowsPerFit``. On the nonlinear benchmark table, boosted trees of depth 5 and
8 gained 0.009 and 0.006 of AUC from 60,000 rows to 250,000, and 0.001 from there to a million.
Three million rows moved them by -0.003 and 0.002."""

_MIN_DEFAULT_ROWS, _MAX_TABLE_BYTES = 50_000, 256 << 20
"""For a wide table it falls toward `_MIN_DEFAULT_ROWS`, to stay within `_MAX_TABLE_BYTES`."""

_MAX_SUPPORTED_ROWS = 1 << 25
"""With more rows, each term of a histogram's fixed-point sums would have fewer than 10 bits."""

_MIN_BINNED_ROWS = 10_000
"""MLlib computes bin edges from this many training rows, or from maxBins squared if larger."""

_JOB_OVERHEAD_WORK = 1e9
"""In the units of `estimate_work`: a job with a shuffle takes about a second on a cluster."""

_ROLE_BYTES = 12
"""The size of a stored row's class, key and jackknife group."""

_ROW_COPY_COUNT, _WORKING_ROW_BYTES, _PREDICTION_COPY_COUNT = 3, 50, 5
"""A task holds copies of its stored rows, each row's indices and targets, and raw predictions."""


@dataclass(eq=False)
class TreeFactory(ScorerFactory):
    is_fit_scorer, has_projection = True, False
    memory_hint = "lower maxRowsPerFit, or the depth or number of the estimator's trees"

    _max_rows: int = 0
    """The maximum number of training rows of a fit, and also of its held-out rows.

    `check_data` sets it. Its default depends on the width, and `restrict_table` keeps it.
    """

    _max_concurrent_fits: int | None = None
    """`check_memory` sets it if memory does not allow a fit on every core of a local master."""

    def check_data(self) -> None:
        if self.estimator_spec.is_classification and not self.estimator_spec.has_classifier:
            raise UnsupportedEstimatorError(
                "the estimator is a regressor, but the evaluator requires a classifier"
            )
        if min(self.config.max_rows_per_fit or 0, self.table.row_count) > _MAX_SUPPORTED_ROWS:
            raise UnsupportedEstimatorError(
                f"maxRowsPerFit exceeds the fast scorer's limit of {_MAX_SUPPORTED_ROWS:,} rows"
            )
        # This creates `_learner`, which raises if the label's classes are unsupported.
        default_max_rows = int(
            np.clip(_MAX_TABLE_BYTES // self._row_bytes, _MIN_DEFAULT_ROWS, DEFAULT_MAX_ROWS)
        )
        self._max_rows = self.config.max_rows_per_fit or default_max_rows
        super().check_data()

    def check_memory(self, relevance_bytes: int) -> float:
        """Check one task's memory too, and limit a local master's concurrent fits accordingly."""
        free_bytes = super().check_memory(relevance_bytes)
        context, task_bytes = self.table.context, self._estimate_task_bytes()
        check_task_memory(context, task_bytes, self._get_memory_hint())
        # `DriverCollection` runs up to two threads for each core.
        if context.is_colocated and free_bytes < 2 * context.core_count * task_bytes:
            self._max_concurrent_fits = 1 + int(free_bytes // task_bytes)
            logger.info("Memory limits the concurrent fits to %d", self._max_concurrent_fits)
        return free_bytes

    def estimate_driver_bytes(self) -> int:
        """Return one task's peak memory if tasks run on the driver's machine, else 0."""
        return self._estimate_task_bytes() if self.table.context.is_colocated else 0

    @property
    def scored_row_count(self) -> int:
        return min(self.table.row_count, 2 * self._max_rows)

    def count_free_fits(self, row_count: int) -> int:
        context = self.table.context
        work = estimate_work(self._learner, row_count, self.config.max_subset_size)
        return context.core_count * (1 if context.is_local else 1 + int(_JOB_OVERHEAD_WORK // work))

    def create_scorer(self) -> Scorer:
        table, folds = self.table, self.folds
        batches, row_count = table.batches, table.row_count
        if sampler := self._create_sampler():
            batches, row_count = batches.map(sampler.sample_rows), sampler.row_count
        encoder = self._create_encoder()
        encoded_columns = encode_columns(batches, encoder, folds, self._learner.class_count)
        cached_columns = cache_for_workers(
            table.context, encoded_columns, row_count * self._row_bytes
        )
        ranking_column = get_param_value(self.estimator_spec.evaluator, "rawPredictionCol")
        config = ScoringConfig(
            self._learner,
            self.metric,
            self.estimator_params.get("thresholds"),
            is_probability_ranked=ranking_column == self.estimator_params.get("probabilityCol"),
        )
        slot_ids = self.groups.slot_ids
        max_tasks = self._max_concurrent_fits or table.context.max_tasks
        return TreeScorer(cached_columns, row_count, encoder, slot_ids, folds, config, max_tasks)

    @cached_property
    def _learner(self) -> TreeLearner:
        return create_tree_learner(self.estimator_spec.estimator, self._count_classes())

    def _count_classes(self) -> int:
        if not self.estimator_spec.has_classifier:
            return 0
        return self.table.label.class_count

    @cached_property
    def _column_specs(self) -> list[ColumnSpec]:
        """For each slot of a `Batch`, its encoding in the assembled Vector."""
        code_slots, columns, slot_offset = self.assembler.get_code_slots(), list[ColumnSpec](), 0
        is_binary = self.table.statistics.slot_ranges.is_binary
        for index, encoding in enumerate(self.assembler.encodings):
            level_counts = (
                [encoding.code_count]
                if encoding.levels is not None
                else [
                    get_declared_level_count(attribute)
                    for attribute in encoding.candidate.attributes
                ]
            )
            for level_count in level_counts:
                slot_index = len(columns)
                properties = (
                    float(self._fill_values[slot_index]),
                    slot_offset,
                    bool(is_binary[slot_index]),
                )
                columns.append(ColumnSpec(level_count, code_slots.get(index), *properties))
                slot_offset += columns[-1].slot_count
        return columns

    @property
    def _row_bytes(self) -> int:
        return _ROLE_BYTES + (1 if self._learner.max_bins else 4) * self.table.layout.width

    def _estimate_task_bytes(self) -> int:
        """Estimate the peak memory of a task that fits the search's largest subset."""
        table, part_count = self.table, self.folds.part_count
        training_part_count = int(self.folds.training_mask.sum(axis=1).max())
        row_count = min(table.row_count, self._max_rows * part_count // training_part_count)
        widths = np.sort(np.bincount(self.groups.slot_ids))[::-1]
        columns = sorted(self._column_specs, key=lambda column: -column.level_count)
        fit_bytes = self._learner.estimate_bytes(
            row_count * training_part_count // part_count,
            columns[: widths[: self.config.max_subset_size].sum()],
        )
        row_bytes = _ROW_COPY_COUNT * self._row_bytes + _WORKING_ROW_BYTES
        prediction_bytes = _PREDICTION_COPY_COUNT * 8 * max(self._learner.class_count, 1)
        return fit_bytes + row_count * row_bytes + row_count // part_count * prediction_bytes

    def _create_sampler(self) -> StratifiedSampler | None:
        if self.table.row_count <= self._max_rows:
            return None
        class_count = self._learner.class_count
        classes = np.arange(class_count, dtype=float) if class_count else None
        row_counts = count_rows_by_cell(self.table.role_batches, self.folds, classes).sum(axis=1)
        if sampler := StratifiedSampler.from_counts(self.folds, row_counts, self._max_rows):
            hint = ". Increase maxRowsPerFit to use more rows" * self.config.is_configurable
            self._log_once(
                logger.info,
                f"Each fit trains on a sample of at most {self._max_rows:,} rows, and is scored on "
                f"at most as many{hint}",
            )
        return sampler

    def _create_encoder(self) -> FeatureEncoder:
        table, folds, columns = self.table, self.folds, self._column_specs
        if (max_bins := self._learner.max_bins) is None:
            return FloatEncoder(columns)

        def get_training_mask(batch: Batch) -> Bools:
            return folds.training_mask[:, folds.assign_parts(batch)]

        # Bin on `table.sample`, unless it omits rows of a table that MLlib would bin in full.
        max_binned_rows = folds.part_count * max(max_bins**2, _MIN_BINNED_ROWS)
        if len(table.sample) < table.row_count <= max_binned_rows:
            task_bytes = 8 * table.row_count * len(columns) // table.batches.partition_count
            return FoldBinEncoder.fit(
                columns, max_bins, table.batches, get_training_mask, task_bytes
            )
        sample = DriverCollection.from_values([table.sample])
        return FoldBinEncoder.fit(columns, max_bins, sample, get_training_mask)


class MLlibTreeFactory(TreeFactory):
    """MLlib's decision tree, random forest and gradient-boosted trees."""

    param_validators = MLLIB_TREE_VALIDATORS

    def check_data(self) -> None:
        super().check_data()
        table, max_bins = self.table, self.estimator_params["maxBins"]
        if self.folds.fold_count * min(max_bins, table.row_count) > MAX_EDGES:
            raise UnsupportedEstimatorError(f"maxBins times numFolds exceeds {MAX_EDGES:,}")
        self._check_no_nan()
        low, high = table.statistics.slot_ranges.low, table.statistics.slot_ranges.high
        for slot_index, (column, slot_name) in enumerate(
            zip(self._column_specs, table.input_spec.slot_names, strict=True)
        ):
            if column.slot_id_by_code is None and column.level_count > max_bins:
                raise UnsupportedEstimatorError(
                    f"{slot_name!r} has {column.level_count} levels, more than maxBins={max_bins}"
                )
            is_nominal = column.level_count and slot_index not in table.levels
            if is_nominal and (low[slot_index] < 0 or high[slot_index] >= column.level_count):
                raise UnsupportedEstimatorError(
                    f"{slot_name!r} holds a level that its metadata does not declare"
                )

    def _count_classes(self) -> int:
        observed_count = super()._count_classes()
        declared_count = self.declared_class_count
        if observed_count > (declared_count or MAX_INFERRED_CLASSES):
            raise UnsupportedEstimatorError(
                f"the label's metadata does not declare its {observed_count} classes"
            )
        return observed_count and (declared_count or observed_count)


class XGBoostFactory(TreeFactory):
    """xgboost.spark's classifier and regressor. Each task calls xgboost itself."""

    param_validators = XGBOOST_VALIDATORS

    def check_data(self) -> None:
        super().check_data()
        directions = parse_monotone_constraints(self.estimator_params["monotone_constraints"] or "")
        indicator_indices = self.assembler.get_slot_indices(self.assembler.get_code_slots())
        if directions and any(directions[index] for index in indicator_indices):
            # The fast scorer stores an indicator's 0 as missing, which no constraint applies to.
            raise UnsupportedEstimatorError("monotone_constraints constrains an indicator slot")

    def _count_classes(self) -> int:
        class_count = super()._count_classes()
        if class_count and class_count != len(self.table.label.classes):
            raise UnsupportedEstimatorError(
                f"xgboost requires the label to contain every class from 0 to {class_count - 1}"
            )
        return class_count

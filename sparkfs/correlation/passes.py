"""The data passes that compute the associations between slots."""

from dataclasses import dataclass, replace

import numpy as np

from sparkfs._core.arrays import Floats, Ints
from sparkfs._core.collection import PartitionedCollection
from sparkfs._data.batch import Batch
from sparkfs._data.input_spec import InputSpec
from sparkfs._data.schema import Candidate, get_column_kind
from sparkfs._data.statistics import Levels, TableStatistics
from sparkfs._data.table import Table
from sparkfs._log import format_bytes
from sparkfs.correlation.cramers_v import ContingencyAggregator, compute_level_limits
from sparkfs.correlation.pearson import AssociationMatrix, PearsonAggregator
from sparkfs.correlation.spearman import MAX_EXACT_RANK_ROWS, RankGrid, compute_exact_ranks

_MAX_TABLE_BYTES = 2 << 30
_MAX_PLOT_SLOTS, _PLOT_SAMPLE_SIZE = 1_000, 10_000
"""Ratios that only the plot needs are estimated from a sample, to within about 0.02."""


@dataclass(frozen=True)
class AssociationResult:
    statistics: TableStatistics
    matrix: AssociationMatrix
    ratios: AssociationMatrix
    """Correlation ratios from categorical to numeric slots, sampled unless ``needs_ratios``."""

    deviations: Floats
    """Standard deviations. With Spearman's method they are NaN unless ``needs_deviations``."""

    level_counts: dict[int, int]
    """The level count of each categorical slot, after its rare levels are pooled."""


@dataclass(frozen=True)
class AssociationCalculator:
    is_spearman: bool
    min_overlap: float
    needs_ratios: bool
    needs_deviations: bool
    needs_exact_duplicates: bool
    """Whether a perfect rank correlation must evaluate to exactly 1."""

    is_standard_v: bool = False
    """Whether Cramér's V is scaled by a pair's smaller level count, instead of the larger."""

    def compute_associations(self, table: Table) -> AssociationResult:
        """Return the slots x slots associations. Each measure takes its own passes."""
        width, progress = table.layout.width, table.context.progress
        matrix, ratios = AssociationMatrix(width), AssociationMatrix(0)
        label_levels = _get_label_levels(table)
        numeric_slots = np.setdiff1d(
            np.arange(width), [*label_levels, *table.layout.categorical_slots]
        )

        aggregator = PearsonAggregator(numeric_slots, self.min_overlap)
        deviations = np.full(width, np.nan)
        if len(numeric_slots) and (self.needs_deviations or not self.is_spearman):
            progress.report_status(f"correlating {len(numeric_slots):,} columns")
            results = table.aggregate(
                aggregator.compute_states, aggregator.nbytes, aggregator.finalize, numbers_only=True
            )
            deviations = (
                aggregator.fill_matrix(matrix, results) / table.input_spec.slot_rescaling.factor
            )
        level_counts: dict[int, int] = {}
        if label_levels or table.layout.categorical_slots:
            ratios, level_counts = self._cross_tabulate_categories(
                table, label_levels, numeric_slots, matrix
            )
        if len(numeric_slots) and self.is_spearman:
            progress.report_status(f"ranking and correlating {len(numeric_slots):,} columns")
            ranks = _compute_ranks(table, self.needs_exact_duplicates)
            results = ranks.aggregate(
                aggregator.compute_states, aggregator.nbytes, aggregator.finalize
            )
            aggregator.fill_matrix(matrix, results)
        return AssociationResult(table.statistics, matrix, ratios, deviations, level_counts)

    def _cross_tabulate_categories(
        self,
        table: Table,
        label_levels: dict[int, Levels],
        numeric_slots: Ints,
        matrix: AssociationMatrix,
    ) -> tuple[AssociationMatrix, dict[int, int]]:
        """Write Cramér's V into ``matrix``. Return the ratios, and the level counts by slot."""
        slots, progress = table.layout.categorical_slots, table.context.progress
        levels = label_levels | {slot: table.levels[slot] for slot in slots}
        max_levels, min_rows = compute_level_limits(len(levels), table.row_count)
        for slot in slots:
            # Two equivalent columns must pool the same rows, regardless of their level names.
            if (
                not levels[slot].is_complete
                or np.sum(levels[slot].row_counts >= min_rows) > max_levels
            ):
                levels[slot] = table.order_levels_by_occurrence(slot, min_rows)
        has_ratios = self.needs_ratios or len(matrix.values) <= _MAX_PLOT_SLOTS
        ratio_slots = numeric_slots if has_ratios else numeric_slots[:0]
        ratio_fraction = 1.0 if self.needs_ratios else _PLOT_SAMPLE_SIZE / table.row_count
        aggregator = ContingencyAggregator(
            levels,
            table.statistics,
            ratio_slots,
            self.min_overlap,
            ratio_fraction,
            self.is_standard_v,
        )
        if aggregator.nbytes > _MAX_TABLE_BYTES:
            raise ValueError(
                f"The contingency tables of {len(levels):,} categorical candidates would need "
                f"{format_bytes(aggregator.nbytes)} of memory in each task, but the limit is "
                f"{format_bytes(_MAX_TABLE_BYTES)}. Fit on subsets of the candidates."
            )
        progress.report_status(f"cross-tabulating {len(levels):,} categorical columns")
        batches = table.encode_batches(dict(levels.items()))
        tiles = batches.aggregate(aggregator.compute_states, aggregator.nbytes, aggregator.finalize)
        level_counts = dict(zip(levels, aggregator.level_counts.tolist(), strict=True))
        return aggregator.fill_matrix(matrix, tiles), level_counts


def append_label_slot(input_spec: InputSpec) -> InputSpec:
    """Return a copy with the label as the last candidate, so that the same passes measure it."""
    column = input_spec.get_field(input_spec.roles["label"])
    label = Candidate(column.name, get_column_kind(column) or "number")
    columns, candidates = [*input_spec.columns, label], [*input_spec.candidates, label]
    return replace(input_spec, columns=columns, candidates=candidates)


def _get_label_levels(table: Table) -> dict[int, Levels]:
    """Return the levels of the label (the last slot) if it is numeric with over two classes."""
    slot = table.layout.width - 1
    is_label = table.input_spec.candidates[-1].name == table.input_spec.roles.get("label")
    if not is_label or slot in table.layout.categorical_slots:
        return {}
    values = table.label.classes.tolist()
    if len(values) <= 2 or not table.label.is_categorical:
        return {}
    # Each class is given the count of all rows, so that none is pooled as rare.
    return {slot: Levels(values, np.full(len(values), table.statistics.row_count))}


def _compute_ranks(table: Table, is_quantile_grid: bool) -> PartitionedCollection[Batch]:
    if table.row_count <= MAX_EXACT_RANK_ROWS:
        return compute_exact_ranks(table.batches, table.statistics.row_count, table.layout.width)
    grid = RankGrid(table.column_samples, is_quantile_grid)
    ranks = table.aggregate(grid.compute_states, grid.nbytes, grid.finalize)[0]
    return table.batches.map(lambda batch: grid.rank_batch(batch, ranks))

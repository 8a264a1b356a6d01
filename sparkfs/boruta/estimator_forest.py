"""A Boruta round that fits a user's estimator instead of the built-in trees.

Without groups, a round is one fit on the rows, labels and weights of a `RowSample`. With groups, it
is one fit per between-group and within-group task.
"""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from sparkfs._core.arrays import Floats, Ints, rank_within_groups
from sparkfs._models.tree.base import ColumnSpec, FeatureMatrix, Targets, TreeLearner
from sparkfs._models.tree.binning import Codes, compute_mllib_edges
from sparkfs.boruta.binary_tasks import BinaryTask
from sparkfs.boruta.forest import Bag, BorutaForest
from sparkfs.boruta.row_samples import RowSample
from sparkfs.boruta.shadows import ShiftedColumns

_MAX_FIT_BYTES = 256 << 20
_BINNING_SAMPLE_SIZE = 10_000  # As in MLlib.


@dataclass(frozen=True, kw_only=True)
class EstimatorForest(BorutaForest):
    learner: TreeLearner
    binary_learner: TreeLearner
    """``learner`` configured for two classes, if it is a classifier."""

    def _compute_bag_importances(
        self,
        row_sample: RowSample,
        columns: ShiftedColumns,
        active_indices: Ints,
        round_index: int,
        bag_slice: slice,
        rng: Generator,
    ) -> dict[int, Floats]:
        if self.level != "rows":
            return super()._compute_bag_importances(
                row_sample, columns, active_indices, round_index, bag_slice, rng
            )
        if bag_slice.start:  # The Spark task that has the first bag runs the only fit.
            return {}
        # Interleave the classes, so that truncating to max_rows keeps all rows of a rare class.
        class_indices = (row_sample.label * (self.class_count > 0)).astype(np.uint64)
        _, index_in_class = rank_within_groups(class_indices, rng.permutation(len(row_sample)))
        max_rows = self._compute_max_rows(len(columns.source_indices))
        row_indices = np.argsort(index_in_class, kind="stable")[:max_rows]
        weights = None if row_sample.weights is None else row_sample.weights[row_indices]
        label = row_sample.label[row_indices]
        return {0: _fit_importances(self.learner, columns, row_indices, label, weights, rng)}

    def _create_bags(self, main_tasks: list[BinaryTask], tail_tasks: list[BinaryTask]) -> list[Bag]:
        return [Bag(task, 1, 1 / len(main_tasks)) for task in main_tasks]

    def _fit_bag(
        self, columns: ShiftedColumns, bag: Bag, explored_count: int, rng: Generator
    ) -> Floats:
        task = bag.task
        draw_counts = (task.draw_rates + rng.random(len(task.draw_rates))).astype(np.int64)
        bag_indices = np.flatnonzero(draw_counts)[
            : self._compute_max_rows(len(columns.source_indices))
        ]
        label = task.label[bag_indices].astype(np.int64)
        if not len(label) or label.min() == label.max():
            return np.zeros(len(columns.source_indices))
        if self.class_count:  # Binarize the mean labels of groups at their median.
            label = (label > min(np.median(label), label.max() - 1)).astype(np.int64)
        row_indices = task.row_indices[bag_indices]
        weights = draw_counts[bag_indices].astype(np.float64)
        return _fit_importances(self.binary_learner, columns, row_indices, label, weights, rng)

    def _estimate_fit_bytes(self, row_count: int) -> int:
        row_count = min(row_count, self._compute_max_rows(self.width))
        matrix_bytes = row_count * self.width * (2 if self.learner.max_bins else 5)
        return matrix_bytes + self.learner.estimate_bytes(row_count, [ColumnSpec()] * self.width)

    def _compute_max_rows(self, column_count: int) -> int:
        value_bytes = 1 if self.learner.max_bins else 4
        return min(self.max_rows, _MAX_FIT_BYTES // (value_bytes * column_count))


def _fit_importances(
    learner: TreeLearner,
    columns: ShiftedColumns,
    row_indices: Ints,
    label: Ints,
    weights: Floats | None,
    rng: Generator,
) -> Floats:
    """Return each column's importance. Columns are shuffled, because ties favor the first."""
    keys = rng.integers(2**64, size=len(row_indices), dtype=np.uint64)
    targets = Targets(label.astype(np.float64), keys, weights)
    class_order = targets.sort_by_class(np.arange(len(row_indices)), learner.class_count)
    column_order = rng.permutation(len(columns.source_indices))
    matrix = _build_matrix(columns.take(column_order), row_indices[class_order], learner.max_bins)
    model = learner.fit(matrix, np.arange(len(column_order)), targets.take(class_order))
    return model.compute_importances()[np.argsort(column_order)]


def _build_matrix(
    columns: ShiftedColumns, row_indices: Ints, max_bins: int | None
) -> FeatureMatrix:
    """Build the learner's matrix from bin codes: trees depend only on the order of values."""
    code_map = np.empty((len(columns.source_indices), 256), dtype=np.uint8)
    bin_maps: dict[int, Codes] = {}
    for index, source_index in enumerate(columns.source_indices.tolist()):
        if source_index not in bin_maps:
            is_categorical = columns.is_categorical[index]
            bin_maps[source_index] = _map_codes_to_bins(
                columns.codes[source_index], is_categorical, max_bins
            )
        code_map[index] = bin_maps[source_index]
    dtype = np.uint8 if max_bins else np.float32
    values = columns.gather_rows(row_indices, code_map).T.astype(dtype, order="C")
    bin_counts = code_map.max(axis=1).astype(np.int64) + 1
    level_counts = np.where(columns.is_categorical & bool(max_bins), bin_counts, 0)
    return FeatureMatrix(values, [ColumnSpec(n) for n in level_counts.tolist()], bin_counts)


def _map_codes_to_bins(codes: Codes, is_categorical: bool, max_bins: int | None) -> Codes:
    """Return the bin of each code. Levels are sorted by frequency; the rarest are merged."""
    all_codes = np.arange(256)
    if max_bins is None:
        return all_codes.astype(np.uint8)
    if is_categorical:
        return np.minimum(all_codes, min(int(codes.max()), max_bins - 1)).astype(np.uint8)
    sample = codes[:_BINNING_SAMPLE_SIZE].astype(np.float64)
    edges = compute_mllib_edges(sample, None, min(max_bins, 256))
    return np.searchsorted(edges, all_codes).astype(np.uint8)

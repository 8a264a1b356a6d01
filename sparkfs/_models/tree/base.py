"""The interfaces and input types shared by MLlib's tree models and xgboost."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from sparkfs._core.arrays import Floats, Ints, Keys


@dataclass(frozen=True)
class ColumnSpec:
    """The encoding of a numeric or categorical column in an estimator's input."""

    level_count: int = 0
    """The number of level codes; 0 for a numeric column."""

    slot_id_by_code: Ints | None = None
    """For a one-hot column, the slot of each level code, or -1 for a dropped level."""

    fill_value: float = np.nan
    """The value imputed for a missing value."""

    first_slot_id: int = 0
    """The column's first index in the Vector of all candidates, to which per-slot Params refer."""

    is_binary: bool = False
    """Whether the column is known to have at most two distinct values."""

    @property
    def slot_count(self) -> int:
        return 1 if self.slot_id_by_code is None else int(self.slot_id_by_code.max()) + 1


class FeatureMatrix(NamedTuple):
    values: NDArray[Any]
    """Columns x rows: bin indices for MLlib's trees, and float32 values for xgboost."""

    columns: Sequence[ColumnSpec]
    bin_counts: Ints
    """The bin count of each column; 0 if `values` is not binned."""


class Targets(NamedTuple):
    label: Floats
    keys: Keys
    """The row keys, whose hashes select each tree's row sample."""

    weights: Floats | None = None
    base_margin: Floats | None = None

    def take(self, row_indices: Ints) -> Targets:
        return Targets._make(None if array is None else array[row_indices] for array in self)

    def sort_by_class(self, row_indices: Ints, class_count: int) -> Ints:
        """Return ``row_indices`` stably sorted by label, or unchanged if ``class_count`` is 0."""
        if not class_count:
            return row_indices
        return row_indices[self.label[row_indices].astype(np.uint16).argsort(kind="stable")]


class TreeModel(Protocol):
    def predict(self, values: NDArray[Any], base_margin: Floats | None = None) -> Floats:
        """Return outputs x rows for ``values``, laid out as the training `FeatureMatrix.values`.

        A regressor or a boosted binary classifier has one output: the prediction or the margin.
        Any other classifier has its raw prediction for each class.
        """

    def select_trees(self, column_indices: Collection[int]) -> TreeModel | None:
        """Return a model with all trees that split on ``column_indices``, or None if none does."""

    def compute_importances(self) -> Floats:
        """Return the gain importance of each training column."""


class TreeLearner(Protocol):
    """An immutable set of hyperparameters that fits a `TreeModel` on one core."""

    @property
    def class_count(self) -> int:
        """The number of classes, or 0 for a regressor."""

    @property
    def max_bins(self) -> int | None:
        """The maximum bin count of a column, or None if the learner takes unbinned values."""

    @property
    def tree_count(self) -> int: ...

    def fit(self, matrix: FeatureMatrix, column_indices: Ints, targets: Targets) -> TreeModel:
        """Fit a model on a subset of the columns.

        Args:
            matrix: Columns x rows, with the rows in `Targets.sort_by_class` order.
            column_indices: The indices in ``matrix`` to split on. If empty, the feature is a
                constant.
            targets: Arrays with one entry per row of ``matrix``.
        """

    def estimate_bytes(self, row_count: int, columns: Sequence[ColumnSpec]) -> int:
        """Estimate the peak memory of `fit` and its model, for trees of the maximum size."""

    def compute_probabilities(self, raw_predictions: Floats) -> Floats:
        """Convert the output of `TreeModel.predict` to probabilities, classes x rows."""

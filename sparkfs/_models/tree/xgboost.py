"""Single-threaded xgboost training that matches xgboost.spark. xgboost is imported lazily."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import xgboost
lazy from scipy.sparse import csr_matrix

from sparkfs._core.arrays import Floats, Ints, compute_offsets
from sparkfs._core.cancellation import check_cancelled
from sparkfs._models.slot_params import remap_slot_params
from sparkfs._models.tree.base import ColumnSpec, FeatureMatrix, Targets

_NODE_BYTES, _BIN_BYTES, _VALUE_BYTES, _OUTPUT_BYTES = 64, 24, 12, 24
"""xgboost's memory for a node, a histogram bin, an input value, and a row's margin and gradient.

On 5,000 rows of 1,000 columns, the estimate is 453 MB, and a fit used 455 MB.
"""

_CLASSIFIER_ROWS_PER_LEAF, _REGRESSOR_ROWS_PER_LEAF = 16, 2
"""At max_depth=30 and xgboost's default penalties, a leaf had 18 and 2.8 rows on average."""

_MAX_CACHED_HISTOGRAMS = 1 << 16  # xgboost's default for max_cached_hist_node.


@dataclass(frozen=True)
class XGBoostLearner:
    """A `TreeLearner` that calls ``xgboost.train`` on unbinned float32 columns.

    ``tree_count`` is the number of boosting rounds, and ``class_count`` is 0 for a regressor.
    Values equal to ``missing_value`` are treated as NaN.
    """

    params: Mapping[str, Any]
    """The ``params`` argument of ``xgboost.train``, including the objective."""

    class_count: int = 0
    tree_count: int = 100
    missing_value: float = np.nan
    custom_objective: Callable[..., Any] | None = None
    """The ``obj`` argument of ``xgboost.train``."""

    slot_params: Mapping[str, Any] = field(default_factory=dict)
    """Constraints and ``feature_weights``, with slot indices as in `ColumnSpec.first_slot_id`."""

    max_bins = None

    def fit(self, matrix: FeatureMatrix, column_indices: Ints, targets: Targets) -> XGBoostModel:
        layout = _InputLayout(
            column_indices, [matrix.columns[j] for j in column_indices], self.missing_value
        )
        data_args = {"weight": targets.weights, "base_margin": targets.base_margin, "nthread": 1}
        x, params = layout.build_matrix(matrix.values), {**self.params, "nthread": 1}
        if self.slot_params:
            slot_ids = [
                spec.first_slot_id + offset
                for spec in layout.columns
                for offset in range(spec.slot_count)
            ]
            params |= remap_slot_params(self.slot_params, slot_ids)
            data_args["feature_weights"] = params.pop("feature_weights", None)
        if params.get("tree_method", "hist") in ("hist", "auto"):
            dtrain = xgboost.QuantileDMatrix(
                x, targets.label, max_bin=params.get("max_bin"), **data_args
            )
        else:
            dtrain = xgboost.DMatrix(x, targets.label, **data_args)  # type: ignore[assignment]
        callbacks = [_create_cancellation_callback()]
        booster = xgboost.train(
            params, dtrain, self.tree_count, obj=self.custom_objective, callbacks=callbacks
        )
        return XGBoostModel(booster, layout, self.class_count > 0)

    def estimate_bytes(self, row_count: int, columns: Sequence[ColumnSpec]) -> int:
        params, output_count = self.params, self.class_count if self.class_count > 2 else 1
        max_depth = int(params.get("max_depth", 6)) or 30
        rows_per_leaf = _CLASSIFIER_ROWS_PER_LEAF if self.class_count else _REGRESSOR_ROWS_PER_LEAF
        max_leaves = int(params.get("max_leaves", 0)) or row_count
        leaf_count = min(1 << max_depth, max_leaves, row_count // rows_per_leaf + 1)
        # min_child_weight limits the trees of all classes to about one leaf per row in total.
        node_count = 2 * min(output_count * leaf_count, row_count) * self.tree_count
        numeric_bin_count = min(int(params.get("max_bin", 256)), row_count)
        bin_count = sum(
            2 * spec.slot_count
            if spec.is_binary or spec.slot_id_by_code is not None
            else numeric_bin_count
            for spec in columns
        )
        return (
            _NODE_BYTES * node_count * int(params.get("num_parallel_tree", 1))
            + _BIN_BYTES * bin_count * min(leaf_count, _MAX_CACHED_HISTOGRAMS)
            + row_count * (_VALUE_BYTES * len(columns) + _OUTPUT_BYTES * output_count)
        )

    def compute_probabilities(self, raw_predictions: Floats) -> Floats:
        margins = raw_predictions
        if len(margins) == 1:
            margins = np.vstack([0 * margins, margins])
        return np.exp(margins - np.logaddexp.reduce(margins))


@cache
def _create_cancellation_callback() -> Any:
    """Create the callback from a local class, so that its base class imports xgboost lazily."""

    class CancellationCallback(xgboost.callback.TrainingCallback):
        def before_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
            check_cancelled()
            return False

    return CancellationCallback()


@dataclass(frozen=True)
class _InputLayout:
    column_indices: Ints
    columns: Sequence[ColumnSpec]
    missing_value: float

    @cached_property
    def slot_starts(self) -> Ints:
        return compute_offsets([column.slot_count for column in self.columns])

    def build_matrix(self, values: NDArray[np.float32]) -> Any:
        """Return rows x slots: with one-hot columns, a CSR matrix with one entry per column.

        An indicator's zeros are then missing, which splits the rows in the same way.
        """
        if not self.slot_starts[-1]:
            return np.zeros((values.shape[1], 1), dtype=np.float32)
        nonempty_ids = np.flatnonzero(np.diff(self.slot_starts))
        x = values[self.column_indices[nonempty_ids]].T.copy()
        slot_maps = [
            (index, self.columns[j].slot_id_by_code)
            for index, j in enumerate(nonempty_ids.tolist())
        ]
        offsets_by_column = {
            index: slot_ids[x[:, index].astype(int)]
            for index, slot_ids in slot_maps
            if slot_ids is not None
        }
        if not np.isnan(self.missing_value):
            x[x == np.float32(self.missing_value)] = np.nan
        if not offsets_by_column:
            return x

        slot_ids = np.tile(self.slot_starts[nonempty_ids].astype(np.int32), (len(x), 1))
        for index, slot_offsets in offsets_by_column.items():
            x[:, index] = np.where(slot_offsets < 0, np.nan, 1.0)
            slot_ids[:, index] += slot_offsets.clip(min=0)
        row_starts = np.arange(len(x) + 1) * x.shape[1]
        return csr_matrix((x.ravel(), slot_ids.ravel(), row_starts), (len(x), self.slot_starts[-1]))


@dataclass(frozen=True)
class XGBoostModel:
    booster: Any
    layout: _InputLayout
    is_classifier: bool

    def predict(self, values: NDArray[Any], base_margin: Floats | None = None) -> Floats:
        predict_type = "margin" if self.is_classifier else "value"
        x = self.layout.build_matrix(values)
        raw_predictions = self.booster.inplace_predict(
            x, predict_type=predict_type, base_margin=base_margin
        )
        return raw_predictions.reshape(values.shape[1], -1).T.astype(np.float64)

    def select_trees(self, column_indices: Collection[int]) -> XGBoostModel | None:
        split_column_ids = self.layout.column_indices[self._gains > 0]
        return self if np.isin(split_column_ids, list(column_indices)).any() else None

    def compute_importances(self) -> Floats:
        """Return each column's fraction of the total gain."""
        return self._gains / (self._gains.sum() or 1.0)

    @cached_property
    def _gains(self) -> Floats:
        gain_by_slot = self.booster.get_score(importance_type="total_gain")
        slot_ids = [int(slot_name.removeprefix("f")) for slot_name in gain_by_slot]
        column_indices = np.searchsorted(self.layout.slot_starts, slot_ids, side="right") - 1
        return np.bincount(
            column_indices, list(gain_by_slot.values()), len(self.layout.column_indices)
        ).astype(float)

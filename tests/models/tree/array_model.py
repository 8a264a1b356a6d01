"""Fits a `TreeLearner` on plain arrays, without Spark or folds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sparkfs._core.arrays import Floats, hash_keys
from sparkfs._core.collection import DriverCollection
from sparkfs._data.batch import Batch
from sparkfs._models.tree.base import ColumnSpec, Targets, TreeLearner, TreeModel
from sparkfs._models.tree.encoder import FeatureEncoder, FloatEncoder, FoldBinEncoder


@dataclass(frozen=True)
class ArrayModel:
    """A model that takes plain rows x columns of numbers and level codes."""

    model: TreeModel
    encoder: FeatureEncoder

    @staticmethod
    def fit(
        learner: TreeLearner,
        columns: Sequence[ColumnSpec],
        values: Floats,
        label: Floats,
        weights: Floats | None = None,
    ) -> ArrayModel:
        """Fit ``learner``. MLlib trees impute 0 if `ColumnSpec.fill_value` is NaN."""
        all_rows = np.arange(len(label))
        targets = Targets(label, hash_keys(all_rows.astype(np.uint64), 0), weights)
        encoder: FeatureEncoder = FloatEncoder(columns)
        if learner.max_bins is not None:
            roles = {} if weights is None else {"fit_weight": weights}
            sample = DriverCollection.from_values([Batch(values, targets.keys, roles)])
            encoder = FoldBinEncoder.fit(
                columns, learner.max_bins, sample, lambda _: all_rows[None] >= 0
            )
        rows = targets.sort_by_class(all_rows, learner.class_count)
        matrix = encoder.build_matrix(dict(enumerate(encoder.encode(values))), rows, 0)
        return ArrayModel(learner.fit(matrix, np.arange(len(columns)), targets.take(rows)), encoder)

    def predict(self, values: Floats) -> Floats:
        """Return outputs x rows, as `TreeModel.predict` does."""
        arrays = dict(enumerate(self.encoder.encode(values)))
        return self.model.predict(
            self.encoder.build_matrix(arrays, np.arange(len(values)), 0).values
        )

    def compute_importances(self) -> Floats:
        return self.model.compute_importances()

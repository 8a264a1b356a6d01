"""Batches of linear models that each differ by one move from a base of k columns."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from sparkfs._core.arrays import Floats, Ints
from sparkfs._models.linear.matrix import DesignMatrix


@dataclass(frozen=True)
class ModelBatch:
    """m models, each with k + w columns: ``base_ids``, followed by its row of ``added_ids``."""

    base_ids: Ints
    """The base's design columns in ascending order, so the intercept is last."""

    added_ids: Ints
    """m x w design column indices."""

    removed_indices: Ints
    """m x r indices in ``base_ids``, whose coefficients are constrained to 0."""

    @staticmethod
    def from_base(base_ids: Ints) -> ModelBatch:
        empty = np.empty((1, 0), dtype=np.int64)
        return ModelBatch(base_ids, empty, empty)

    @staticmethod
    def from_moves(base_ids: Ints, column_ids: Ints) -> ModelBatch:
        """Create a model per row of ``column_ids`` (m x w), all in or all outside ``base_ids``."""
        if column_ids[0, 0] in base_ids:
            return ModelBatch(base_ids, column_ids[:, :0], np.searchsorted(base_ids, column_ids))
        return ModelBatch(base_ids, column_ids, column_ids[:, :0])

    def __len__(self) -> int:
        return len(self.added_ids)

    @property
    def column_ids(self) -> Ints:
        """The design columns of each model, m x (k + w)."""
        return np.hstack(
            [np.broadcast_to(self.base_ids, (len(self), len(self.base_ids))), self.added_ids]
        )

    def take(self, indices: Ints | slice) -> ModelBatch:
        return ModelBatch(self.base_ids, self.added_ids[indices], self.removed_indices[indices])

    def gather(self, values: Floats) -> Floats:
        """Select each model's columns from the last axis of ``values``, with models on axis 0."""
        return np.moveaxis(values[..., self.column_ids], -2, 0)


@dataclass(frozen=True)
class BatchFit:
    """The coefficients of a `ModelBatch` on one fold."""

    fold_id: int
    models: ModelBatch
    coefficients: Floats
    """Models x margins x columns. A multinomial model has a margin for each class; others, one."""

    def take(self, indices: Ints | slice) -> BatchFit:
        return BatchFit(self.fold_id, self.models.take(indices), self.coefficients[indices])

    def split(self, batch_size: int) -> Iterator[BatchFit]:
        return (self.take(slice(i, i + batch_size)) for i in range(0, len(self.models), batch_size))

    def expand_coefficients(self, model_index: int, width: int) -> Floats:
        """Return the coefficients of ``model_index`` as margins x ``width`` design columns."""
        coefficients = np.zeros((self.coefficients.shape[1], width))
        coefficients[:, np.r_[self.models.base_ids, self.models.added_ids[model_index]]] = (
            self.coefficients[model_index]
        )
        return coefficients

    def split_intercepts(self) -> tuple[BatchFit, Floats]:
        """Return the fit with zero intercepts, and the intercepts as models x margins x 1."""
        slopes, index = self.coefficients.copy(), len(self.models.base_ids) - 1
        slopes[:, :, index] = 0.0
        return replace(self, coefficients=slopes), self.coefficients[:, :, index, None]

    def compute_margins(self, x: DesignMatrix) -> Floats:
        """Return the margins as models x margins x rows."""
        model_count, margin_count, width = self.coefficients.shape
        flat_coefficients = self.coefficients.reshape(-1, width)
        return x.multiply(
            self.models.base_ids, self._added_ids_by_margin, flat_coefficients
        ).reshape(model_count, margin_count, -1)

    def project(self, residuals: Floats, x: DesignMatrix) -> Floats:
        """Apply the transpose of `compute_margins` to ``residuals``."""
        flat_residuals = residuals.reshape(-1, residuals.shape[2])
        sums = x.project(self.models.base_ids, self._added_ids_by_margin, flat_residuals)
        return sums.reshape(self.coefficients.shape)

    @property
    def _added_ids_by_margin(self) -> Ints:
        return self.models.added_ids.repeat(self.coefficients.shape[1], axis=0)

"""Encodes a label as small integers: its class index, or its quantile bin."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from sparkfs._core.arrays import Floats, Ints, add_extreme_edges, find_sorted_indices

_TAIL_QUANTILES = 2.0 ** -np.arange(8, 12)
_QUANTILES = np.r_[_TAIL_QUANTILES, np.arange(1, 246) / 246, 1 - _TAIL_QUANTILES]
"""Evenly spaced, and finer in the tails. With the minimum and maximum they give 256 codes."""


@dataclass(frozen=True)
class ClassTarget:
    values: Floats
    """The label value of each class, ascending. All other values map to one overflow class."""
    row_counts: Ints
    """The row count of each class. The overflow class comes last, if it has any rows."""

    @classmethod
    def from_counts(cls, value_counts: Mapping[float, int], row_count: int) -> ClassTarget:
        values = sorted(value_counts)
        unlisted_count = row_count - sum(value_counts.values())
        class_sizes = [value_counts[value] for value in values] + [unlisted_count] * (
            unlisted_count > 0
        )
        return cls(np.array(values, dtype=np.float64), np.array(class_sizes))

    def __len__(self) -> int:
        return len(self.row_counts)

    def encode_label(self, label: Floats) -> Ints:
        indices = find_sorted_indices(self.values, label)
        return np.where(self.values[indices] == label, indices, len(self) - 1)


@dataclass(frozen=True)
class RankTarget:
    """Encodes a continuous label by rank, so that no outlier dominates the other rows."""

    edges: Floats

    @classmethod
    def from_sample(cls, sample: Floats, low: float, high: float) -> RankTarget:
        quantiles = np.sort(sample)[(_QUANTILES * len(sample)).astype(int)]
        # `low` and `high` get their own codes, even if `sample` is constant.
        return cls(add_extreme_edges(quantiles, low, high))

    def encode_label(self, label: Floats) -> Ints:
        return np.searchsorted(self.edges, label)


Target = ClassTarget | RankTarget

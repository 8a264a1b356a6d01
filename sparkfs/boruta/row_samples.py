"""Divide the encoded rows into samples of bounded size. A Boruta round reads one sample.

Each class has an equal quota of a sample's rows. A larger class is divided into partitions that are
assigned round-robin, and a smaller one is complete in every sample. The assignment depends only on
row keys, not on Spark's partitioning.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sparkfs._core.arrays import (
    Bools,
    Floats,
    Ints,
    Keys,
    compute_stratum_quota,
    hash_to_buckets,
    rank_within_groups,
)
from sparkfs._models.tree.binning import Codes

_MAX_BUFFERED_ROWS = 200_000


@dataclass(frozen=True)
class RowSample:
    codes: Codes
    """Bin codes, of shape (columns, rows)."""
    label: Ints
    """Class indices, or the codes of a continuous label."""
    keys: Keys
    weights: Floats | None = None
    group_keys: Keys | None = None
    times: Floats | None = None
    uniform_mask: Bools | None = None
    """With ``times`` and unequal class sampling rates, the mask of a sample at the lowest rate."""

    def __len__(self) -> int:
        return len(self.keys)

    def take(self, indices: Ints) -> RowSample:
        return RowSample(**{name: x.take(indices, axis=-1) for name, x in self._arrays.items()})

    @staticmethod
    def concatenate(subsets: Sequence[RowSample]) -> RowSample:
        """Concatenate ``subsets`` and sort by key: a random order, independent of the input's."""
        arrays = [subset._arrays for subset in subsets]
        row_sample = RowSample(**{name: np.hstack([x[name] for x in arrays]) for name in arrays[0]})
        return row_sample.take(np.argsort(row_sample.keys))

    def compute_group_indices(self, order: Ints) -> tuple[Ints, Ints]:
        assert self.group_keys is not None
        return rank_within_groups(self.group_keys, order)

    @staticmethod
    def sample_groups(subsets: Iterable[RowSample], max_rows: int) -> RowSample:
        """Sample up to ``max_rows`` rows per group, independently of the order of ``subsets``."""

        def take_lowest_keys(buffer: list[RowSample]) -> RowSample:
            row_sample = RowSample.concatenate(buffer)
            _, index_in_group = row_sample.compute_group_indices(np.arange(len(row_sample)))
            return row_sample.take(np.flatnonzero(index_in_group < max_rows))

        buffer, buffered_count = [], 0
        for subset in subsets:
            buffer.append(subset)
            buffered_count += len(subset)
            if buffered_count > max(len(buffer[0]), _MAX_BUFFERED_ROWS):
                buffer, buffered_count = [take_lowest_keys(buffer)], 0
        return take_lowest_keys(buffer)

    @property
    def _arrays(self) -> dict[str, Any]:
        return {name: array for name, array in vars(self).items() if array is not None}


@dataclass(frozen=True)
class RowSamplePlan:
    partition_counts: Ints
    """The number of partitions of each class."""
    sample_count: int

    @classmethod
    def from_counts(cls, class_counts: Ints, sample_size: int, max_rounds: int) -> RowSamplePlan:
        """Plan up to ``max_rounds`` samples of about ``sample_size`` rows from ``class_counts``."""
        quota = max(int(compute_stratum_quota(class_counts, sample_size)), 1)
        partition_counts = np.maximum(class_counts // quota, 1)
        return cls(partition_counts, min(int(partition_counts.max()), max_rounds))

    def split(self, sample: RowSample) -> Iterator[tuple[int, RowSample]]:
        """Yield each sample index with the subset of ``sample`` that belongs to that sample."""
        class_indices = sample.label if len(self.partition_counts) > 1 else 0
        partition_counts = self.partition_counts[class_indices]
        partition_ids = hash_to_buckets(sample.keys, -1, partition_counts)
        if sample.times is not None and self.partition_counts.min() < self.partition_counts.max():
            draws = hash_to_buckets(sample.keys, -2, int(self.partition_counts.max()))
            sample = replace(sample, uniform_mask=draws < partition_counts)
        for sample_index in range(self.sample_count):
            indices = np.flatnonzero(partition_ids == sample_index % partition_counts)
            if len(indices):
                yield sample_index, sample if len(indices) == len(sample) else sample.take(indices)

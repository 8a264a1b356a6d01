"""Classifies identical rows as duplicates of one observation or as random collisions.

Oversampling and one-to-many joins create duplicates, whose noise a model can overfit. But in a
table of a few binary columns, nearly every row collides with independent observations.

First, if every row of a class occurs a multiple of k times, the class was replicated k times. The
remaining identical rows are tested in strata: by class, and by log2 bucket of multiplicity (2 to 3,
4 to 7, and so on). A stratum's rows are independent observations if their values are so frequent
that each row is expected to collide, or if they also occur with other labels, which duplication
cannot cause.
"""

from dataclasses import dataclass

import numpy as np

from sparkfs._core.arrays import Bools, Floats, Ints, Keys, find_sorted_indices, hash_keys
from sparkfs._data.batch import Batch
from sparkfs._data.statistics import MAX_AUTO_CLASSES

_UNLIMITED_ROW_COUNT = np.iinfo(np.int64).max
_BUCKET_COUNT = 64
_CARDINALITY_SAMPLE_SIZE = 1000  # Enough to order the columns by their number of distinct values.

_MIN_ROWS_FOR_DIVISOR = 30
_MAX_DIVISOR = 50
"""Fewer distinct rows, or a larger common divisor, indicate a designed experiment."""

_MAX_LOOKUP_ROWS = 100
_MIN_LOOKUP_MULTIPLICITY = 10
"""At most this many distinct rows, with at least this median multiplicity, are a lookup table."""

_MIN_STRATUM_ROWS = 5
"""A stratum with fewer distinct rows also counts as collisions if its whole class does."""

_MAX_LOW_CARDINALITY = 32
"""In a column of higher cardinality, a value of only one distinct row has frequency 0."""

_MIN_EXPECTED_COLLISIONS = 0.05
"""A row's label conflicts count if they predict this many collisions with the same label."""

_MIN_CONFLICT_RATIO = 1 / 3
"""Identical rows are collisions above this ratio of label conflicts to those of a random label.

A predictable label reduces conflicts: census and churn tables have ratios of 0.3 to 1. Oversampling
repeats most rows of a class, so the repeated fraction is the threshold if it is lower.
"""

_MIN_DUPLICATE_RATE = 0.01
"""Below this mean number of duplicates per row, they add less than 1% to any variance."""


@dataclass(frozen=True)
class DuplicateModel:
    """Maps rows to observations by their content hash, duplicate index and duplicate count."""

    classes: Floats
    """The sorted label values, or only the first if there are more than `MAX_AUTO_CLASSES`."""

    rows_per_observation: Ints
    """Shape (classes, buckets): the number of identical rows that form one observation."""

    @staticmethod
    def from_sample(sample: Batch, row_count: int) -> DuplicateModel | None:
        """Fit on a random `sample` of `row_count` rows. Return None if it has no duplicates."""
        # Unlike in LabelInfo.is_categorical, a label of few non-integer values also gives strata.
        classes = np.unique(_get_label(sample))
        classes = classes if len(classes) <= MAX_AUTO_CLASSES else classes[:1]
        # Each distinct row has a count in the sample, and a count in the whole table.
        _, first_indices, sample_counts = np.unique(
            sample.roles["content_hash"], return_index=True, return_counts=True
        )
        distinct_rows = sample.select_rows(first_indices)
        table_counts = distinct_rows.roles["duplicate_count"]
        class_indices, bucket_ids = _assign_strata(distinct_rows, classes)
        divisors = np.array(
            [_find_common_divisor(table_counts[class_indices == k]) for k in range(len(classes))]
        )
        table_counts = table_counts // divisors[class_indices]
        sample_counts = sample_counts / divisors[class_indices]

        rows_per_observation = np.repeat(divisors[:, None], _BUCKET_COUNT, axis=1)
        has_many_rows = len(distinct_rows) > _MAX_LOOKUP_ROWS
        if has_many_rows or np.median(table_counts) < _MIN_LOOKUP_MULTIPLICITY:
            estimator = _CollisionEstimator(
                distinct_rows, sample_counts, table_counts, sample_fraction=len(sample) / row_count
            )
            for k in range(len(classes)):
                duplicate_bucket_ids = estimator.find_duplicate_buckets(
                    class_indices == k, bucket_ids
                )
                rows_per_observation[k, duplicate_bucket_ids] = _UNLIMITED_ROW_COUNT
        has_duplicates = (rows_per_observation > 1).any()
        return DuplicateModel(classes, rows_per_observation) if has_duplicates else None

    def remap_classes(self, old_codes: list[int]) -> DuplicateModel:
        """Return the model for a label whose code k was ``old_codes[k]``."""
        indices = find_sorted_indices(self.classes, old_codes)
        return DuplicateModel(
            np.arange(len(indices), dtype=float), self.rows_per_observation[indices]
        )

    def compute_observation_keys(self, batch: Batch) -> Keys:
        """Return a key per row, equal for the duplicates of one observation."""
        observation_sizes = self.rows_per_observation[_assign_strata(batch, self.classes)]
        return hash_keys(
            batch.roles["content_hash"], batch.roles["duplicate_index"] // observation_sizes
        )

    def to_weighted_rows(self, batch: Batch) -> Batch:
        """Return one row per observation, with the total weight of its duplicates."""
        row_counts = self.rows_per_observation[_assign_strata(batch, self.classes)]
        is_first = batch.roles["duplicate_index"] % row_counts == 0
        rows = batch.select_rows(is_first)
        duplicate_counts = np.minimum(
            row_counts[is_first], rows.roles["duplicate_count"] - rows.roles["duplicate_index"]
        )
        rows.roles["weight"] = duplicate_counts * rows.roles.get("weight", 1.0)
        return rows


class _CollisionEstimator:
    """Estimates, for each distinct row of a sample, whether its repeats are random collisions."""

    def __init__(
        self,
        distinct_rows: Batch,
        sample_counts: Floats,
        table_counts: Ints,
        sample_fraction: float,
    ) -> None:
        self._sample_counts, self._table_counts = sample_counts, table_counts
        label_frequency = _compute_value_frequencies(_get_label(distinct_rows), sample_counts)
        conflict_counts = _count_label_conflicts(distinct_rows, sample_counts)
        with np.errstate(divide="ignore", invalid="ignore"):
            odds = label_frequency / (1 - label_frequency)
            self._has_conflict = (
                conflict_counts / sample_fraction * odds >= _MIN_EXPECTED_COLLISIONS
            )
            self._expected_conflicts = -np.expm1(-sample_fraction * (table_counts - 1) / odds)
        # A colliding row must also match the label, unless the columns determine the label anyway.
        match_probability = label_frequency if conflict_counts.any() else 1.0
        eligible_counts = sample_counts.sum() / sample_fraction * match_probability
        is_all_zero = ~np.nan_to_num(distinct_rows.values).any(axis=1)
        has_collision = _is_collision_expected(
            distinct_rows.values, sample_counts, np.where(table_counts > 1, eligible_counts, 0.0)
        )
        self._is_common = is_all_zero | has_collision

    def find_duplicate_buckets(self, class_mask: Bools, bucket_ids: Ints) -> list[int]:
        """Return the buckets in which the rows of `class_mask` are duplicates."""
        weights = self._sample_counts[class_mask]
        if np.average(self._table_counts[class_mask] - 1, weights=weights) < _MIN_DUPLICATE_RATE:
            return []
        is_repeated = class_mask & (self._table_counts > 1)
        min_ratio = min(is_repeated.sum() / class_mask.sum(), _MIN_CONFLICT_RATIO)

        def is_collision(mask: Bools) -> bool:
            has_conflicts = (
                self._has_conflict[mask].sum() > min_ratio * self._expected_conflicts[mask].sum()
            )
            return bool(has_conflicts or self._is_common[mask].mean() >= 0.5)

        stratum_masks = {
            bucket_id: is_repeated & (bucket_ids == bucket_id)
            for bucket_id in np.unique(bucket_ids[is_repeated]).tolist()
        }
        return [
            bucket_id
            for bucket_id, mask in stratum_masks.items()
            if not (
                is_collision(mask) or (mask.sum() < _MIN_STRATUM_ROWS and is_collision(is_repeated))
            )
        ]


def _get_label(batch: Batch) -> Floats:
    return batch.label if "label" in batch.roles else np.zeros(len(batch))


def _assign_strata(batch: Batch, classes: Floats) -> tuple[Ints, Ints]:
    class_indices = find_sorted_indices(classes, _get_label(batch))
    return class_indices, np.log2(batch.roles["duplicate_count"]).astype(np.int64)


def _find_common_divisor(table_counts: Ints) -> int:
    divisor = int(np.gcd.reduce(table_counts))
    return divisor if len(table_counts) >= _MIN_ROWS_FOR_DIVISOR and divisor <= _MAX_DIVISOR else 1


def _compute_value_frequencies(column: Floats, sample_counts: Floats) -> Floats:
    """Return, per distinct row, the probability that another row has its value in `column`."""
    values, codes, row_counts = np.unique(column, return_inverse=True, return_counts=True)
    frequencies = np.bincount(codes, sample_counts) / sample_counts.sum()
    can_collide = (row_counts > 1) | (len(values) <= _MAX_LOW_CARDINALITY)
    return np.where(can_collide, frequencies, 0.0)[codes]


def _is_collision_expected(values: Floats, sample_counts: Floats, eligible_counts: Floats) -> Bools:
    """Return, per row, whether one of `eligible_counts` rows is expected to match all columns.

    Columns count as independent. One is skipped if columns of higher cardinality determine it.
    """
    sorted_sample = np.sort(values[:_CARDINALITY_SAMPLE_SIZE], axis=0)
    cardinalities = (np.diff(sorted_sample, axis=0) > 0).sum(axis=0)
    group_ids, match_counts = np.zeros(len(values), dtype=np.int64), eligible_counts
    for j in np.argsort(-cardinalities, kind="stable"):
        if match_counts.max() < 1:
            break
        codes = np.unique(values[:, j], return_inverse=True)[1]
        refined_ids = np.unique(group_ids * len(values) + codes, return_inverse=True)[1]
        # Only groups that still hold several rows can show that a column is determined.
        if refined_ids.max() > group_ids.max() or group_ids.max() > len(values) / 2:
            match_counts = match_counts * _compute_value_frequencies(values[:, j], sample_counts)
        group_ids = refined_ids
    return match_counts >= 1


def _count_label_conflicts(distinct_rows: Batch, sample_counts: Floats) -> Floats:
    """Count, per distinct row, the sampled rows that differ from it only in the label."""
    bits = np.nan_to_num(distinct_rows.values + 0.0, nan=np.inf).view(np.uint64)
    multipliers = hash_keys(np.arange(bits.shape[1], dtype=np.uint64), 0) | np.uint64(1)
    feature_hashes = (bits ^ (bits >> np.uint64(32))) @ multipliers
    label_codes = np.unique(_get_label(distinct_rows), return_inverse=True)[1]
    feature_ids = np.unique(feature_hashes, return_inverse=True)[1]
    row_ids = np.unique(hash_keys(feature_hashes, label_codes), return_inverse=True)[1]
    match_counts = np.bincount(feature_ids, sample_counts)[feature_ids]
    return (match_counts - np.bincount(row_ids, sample_counts)[row_ids]).astype(float)

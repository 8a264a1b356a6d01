"""Scores the reference GBT on held-out rows, with all candidates and with the selected features.

The table is cached as in a fit. The driver collects a bounded stratified sample, at one byte per
value, which includes all rows of a rare class.
"""

from dataclasses import dataclass, replace

import numpy as np

from sparkfs._core.arrays import (
    Bools,
    Floats,
    Ints,
    argsort_descending,
    compute_stratum_quota,
    hash_keys,
)
from sparkfs._data.batch import Batch
from sparkfs._data.label import infer_target
from sparkfs._data.label_codes import ClassTarget
from sparkfs._data.table import Table
from sparkfs._validation.metrics import AreaUnderCurve, Metric, RegressionMetric
from sparkfs.report.holdout_scores import HeldOutScores, HoldoutScoringError, SubsetScores
from sparkfs.report.reference_gbt import ReferenceGBT
from sparkfs.report.split import HoldoutSplit

MAX_CLASSES = 10
"""Each class requires a separate model, so only the most frequent classes are scored."""

_ROW_COUNT_RANGE = (2_000, 100_000)
_MAX_CELLS = np.array([10_000_000, 40_000_000])
"""The limits on rows x slots: for training, summed over all classes, and for the test."""

_SAMPLE_SALT = 1 << 20


def score_holdout(split: HoldoutSplit, is_categorical: bool) -> HeldOutScores:
    """Fit and score `ReferenceGBT` on all candidates, and on the selected features.

    The metric is the mean one-vs-rest AUC if ``is_categorical``, and otherwise R².
    """
    table = split.table
    strata = _Strata.from_table(table, is_categorical)
    level_counts = {slot: table.levels[slot].row_counts for slot in table.layout.categorical_slots}
    slot_ranges = table.statistics.slot_ranges
    reference_gbt = ReferenceGBT.from_samples(table.column_samples, slot_ranges, level_counts)
    sample = _sample_rows(split, strata, reference_gbt)
    train, test = (sample.select_rows(sample.roles["fold"] == fold) for fold in (0, 1))
    if len(np.unique(test.label)) < 2:
        raise HoldoutScoringError("The label is nearly constant in the test rows.")

    metric: Metric = RegressionMetric("r2", center=float(test.label.mean()))
    label_pairs = [(train.label, test.label)]
    if is_categorical:
        metric = AreaUnderCurve("areaUnderROC")
        train_strata, test_strata = strata.assign_rows(train), strata.assign_rows(test)
        label_pairs = [
            (1.0 * (train_strata == k), 1.0 * (test_strata == k)) for k in strata.scored_indices
        ]
    weights = test.roles["expansion"] * test.roles.get("weight", 1.0)
    group_count = split.folds.jackknife_group_count
    jackknife_rows = [np.flatnonzero(test.roles["jackknife"] == i) for i in range(group_count)]
    period_rows = [np.flatnonzero(test.roles["period"] == i) for i in range(split.period_count)]

    def score_label(slot_indices: Ints, train_label: Floats, test_label: Floats) -> Floats:
        output = reference_gbt.predict(train, train_label, test, slot_indices, is_categorical)
        args = output[None], test_label, weights
        return np.concatenate(
            [
                metric.compute_score(*args),
                metric.compute_jackknife_scores(*args, jackknife_rows),
                *(metric.compute_score(*args, row_indices) for row_indices in period_rows),
            ]
        )

    def score_subset(mask: Bools) -> SubsetScores:
        scores = np.mean([score_label(np.flatnonzero(mask), *pair) for pair in label_pairs], axis=0)
        return SubsetScores(scores[0], *np.split(scores[1:], [group_count]))

    candidate_scores = selected_scores = score_subset(split.is_candidate)
    if not np.array_equal(split.is_selected, split.is_candidate):
        selected_scores = score_subset(split.is_selected)
    unit_count, row_counts = split.count_test_units(), (len(train), len(test))
    scores = HeldOutScores.from_subsets(
        metric.name, candidate_scores, selected_scores, unit_count, row_counts
    )
    is_multiclass = is_categorical and not strata.is_binary
    return replace(scores, class_count=len(strata.scored_indices) * is_multiclass)


@dataclass(frozen=True)
class _Strata:
    """Each class that is scored is a stratum, and all other rows are the last one."""

    class_target: ClassTarget | None
    stratum_by_class: Ints
    row_counts: Ints
    """Shape (2, strata): the training and test row counts."""

    @staticmethod
    def from_table(table: Table, is_categorical: bool) -> _Strata:
        target = infer_target(table, "categorical") if is_categorical else None
        class_target = target if isinstance(target, ClassTarget) else None
        class_count = len(class_target) if class_target else 1

        def count_rows(batch: Batch) -> Ints:
            class_indices = class_target.encode_label(batch.label) if class_target else 0
            flat_indices = class_count * batch.roles["fold"].astype(int) + class_indices
            return np.bincount(flat_indices, minlength=2 * class_count)

        row_counts = table.role_batches.sum(count_rows).reshape(2, class_count)
        class_order = argsort_descending(1.0 * row_counts[0])
        top_class_indices = [c for c in class_order if row_counts[:, c].all()][:MAX_CLASSES]
        if class_target and len(top_class_indices) < 2:
            message = "The training and test rows do not have two classes in common."
            raise HoldoutScoringError(message)
        stratum_by_class = np.full(class_count, len(top_class_indices))
        stratum_by_class[top_class_indices] = np.arange(len(top_class_indices))
        stratum_counts = [np.bincount(stratum_by_class, counts) for counts in row_counts]
        return _Strata(class_target, stratum_by_class, np.array(stratum_counts).astype(np.int64))

    def assign_rows(self, batch: Batch) -> Ints:
        class_indices = (
            self.class_target.encode_label(batch.label)
            if self.class_target
            else np.zeros(len(batch), int)
        )
        return self.stratum_by_class[class_indices]

    @property
    def is_binary(self) -> bool:
        return len(self.stratum_by_class) == 2

    @property
    def scored_indices(self) -> list[int]:
        """The strata to score. Two classes have the same AUC, so only the second is scored."""
        if self.is_binary:
            return [1]
        return np.flatnonzero(self.row_counts.all(axis=0))[:MAX_CLASSES].tolist()


def compute_sampling_rates(row_counts: Ints, sample_size: float) -> Floats:
    """Return per-stratum rates that draw ``sample_size`` rows, with an equal quota per stratum."""
    quota = compute_stratum_quota(row_counts, sample_size)
    return np.minimum(quota / np.maximum(row_counts, 1), 1.0)


def _sample_rows(split: HoldoutSplit, strata: _Strata, reference_gbt: ReferenceGBT) -> Batch:
    """Return a binned sample in key order. The role ``expansion`` is the inverse sampling rate."""
    table, folds = split.table, split.folds
    width, get_unit_keys = table.layout.width, table.create_unit_key_function()
    sample_sizes = np.clip(_MAX_CELLS / width / [len(strata.scored_indices), 1], *_ROW_COUNT_RANGE)
    stratum_rates = np.array(
        [*map(compute_sampling_rates, strata.row_counts, sample_sizes, strict=True)]
    )

    def sample_batch(batch: Batch) -> Batch:
        row_rates = stratum_rates[batch.roles["fold"].astype(int), strata.assign_rows(batch)]
        roles = batch.roles | {"expansion": 1 / row_rates, "unit": get_unit_keys(batch)}
        roles["jackknife"] = folds.assign_jackknife_groups(batch)
        is_sampled = hash_keys(batch.keys, _SAMPLE_SALT) / 2.0**64 <= row_rates
        return reference_gbt.encode(replace(batch, roles=roles).select_rows(is_sampled))

    sample = Batch.concatenate([batch for _, batch in table.batches.map(sample_batch).collect()])
    return sample.select_rows(np.argsort(sample.keys))

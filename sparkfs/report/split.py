"""The table of the training and test rows, and the groups in which the test rows are scored."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sparkfs._core.arrays import Bools, hash_keys
from sparkfs._data.table import Table
from sparkfs._validation.folds import (
    MAX_STRATIFIED_UNITS,
    Folds,
    collect_units_by_class,
)
from sparkfs.report.holdout_scores import JACKKNIFE_GROUP_COUNT

_JACKKNIFE_SALT = 1 << 22


@dataclass(frozen=True)
class HoldoutSplit:
    table: Table
    """The role ``fold`` is 1 for test rows, else 0. The role ``period`` is an index, or -1."""

    is_candidate: Bools
    """Shape (slots,). False for a column whose encoded slots a later stage evaluated."""

    is_selected: Bools
    period_count: int

    @cached_property
    def folds(self) -> Folds:
        """One fold, with the independent units in random jackknife groups."""
        get_unit_keys = self.table.create_unit_key_function()
        folds = Folds.from_validation_column("fold").randomize_jackknife_groups(
            lambda batch: hash_keys(get_unit_keys(batch), _JACKKNIFE_SALT)
        )
        return replace(folds, jackknife_group_count=JACKKNIFE_GROUP_COUNT)

    def create_period_folds(self) -> Folds:
        """Create a fold per period. Part 0 has the training rows, and part 1 the missing times."""
        part_ids = np.arange(self.period_count + 2)
        return Folds(
            lambda batch: (batch.roles["fold"] * (batch.roles["period"] + 2)).astype(np.int64),
            np.tile(part_ids == 0, (self.period_count, 1)),
            part_ids[2:],
        )

    def create_period_groups(self) -> Folds:
        """Create one fold with a jackknife group per period, and a last one for missing times."""
        return replace(
            self.folds,
            jackknife_group_count=self.period_count + 1,
            compute_jackknife_keys=lambda batch: batch.roles["period"].astype(np.int64),
        )

    def count_test_units(self) -> int:
        """Count the independent units of the test rows, for a binary label in the rarer class."""
        table, classes = self.table, self.table.label.classes
        batches = table.role_batches.map(lambda batch: batch.select_rows(batch.roles["fold"] == 1))
        units_by_class = collect_units_by_class(
            batches, table.create_unit_key_function(), classes if len(classes) == 2 else None
        )
        unit_keys = (units.keys for units in units_by_class.values())
        return min((MAX_STRATIFIED_UNITS if k is None else len(k) for k in unit_keys), default=0)

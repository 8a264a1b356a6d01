"""The units of a selection. Each is a group of slots, which need not be adjacent."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from sparkfs._core.arrays import Ints


@dataclass(frozen=True)
class FeatureGroups:
    """A partition of a table's candidates. Groups are numbered in the order of their first members.

    A candidate that ``featureGroups`` does not list is a group of its own, with its own name. So
    without that Param, group i is candidate i.
    """

    names: list[str]
    ids: Ints
    """The group of each candidate."""

    slot_ids: Ints
    """The group of each slot of a `Batch`."""

    required_names: Collection[str]
    """The groups that ``keepCols`` names."""

    def __len__(self) -> int:
        return len(self.names)

    def list_members(self, group_ids: Iterable[int]) -> list[int]:
        """Return the ascending indices of the candidates in ``group_ids``."""
        return np.flatnonzero(np.isin(self.ids, list(group_ids))).tolist()

    def find_required_ids(self, required_indices: list[int]) -> list[int]:
        """Return the groups in `required_names`, and those of ``required_indices``."""
        named_ids = [i for i, name in enumerate(self.names) if name in self.required_names]
        return sorted({*named_ids, *self.ids[required_indices].tolist()})

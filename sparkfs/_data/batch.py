"""A few thousand rows of a table, as arrays."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparkfs._core.arrays import Bools, Floats, Ints, Keys

MAX_BATCH_BYTES = 32 << 20


@dataclass(frozen=True)
class Batch:
    values: Floats
    """Shape (rows, slots), possibly read-only. NaN is missing; a category is its level code."""

    keys: Keys
    """A unique key per row. Empty if `Table.is_single_pass`."""

    roles: dict[str, NDArray[Any]] = field(default_factory=dict)
    """Columns that are not candidates: ``label``, ``weight``, ``group`` and so on."""

    def __len__(self) -> int:
        return len(self.values)

    @staticmethod
    def concatenate(batches: list[Batch]) -> Batch:
        if len(batches) == 1:
            return batches[0]
        roles = {
            role: np.concatenate([b.roles[role] for b in batches]) for role in batches[0].roles
        }
        values, keys = [b.values for b in batches], [b.keys for b in batches]
        return Batch(np.concatenate(values), np.concatenate(keys), roles)

    def select_rows(self, selection: Bools | Ints | slice) -> Batch:
        roles = {role: column[selection] for role, column in self.roles.items()}
        return Batch(self.values[selection], self.keys[selection], roles)

    @property
    def label(self) -> Floats:
        return np.asarray(self.roles["label"], dtype=np.float64)

    @property
    def weights(self) -> Floats | None:
        return self.roles.get("weight")

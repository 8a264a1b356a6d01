"""The slots of a Vector column. There may be a million, so their objects are created lazily."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql.types import StructField

from sparkfs._core.arrays import Ints
from sparkfs._data.schema import Attribute, Candidate, build_vector_metadata

MAX_LISTED_SLOTS = 20_000
"""The maximum width at which metadata lists every slot. Spark copies a Vector's metadata, as JSON,
whenever Python requests a schema, which takes seconds for the slot names of hashed text."""


class LazyList[T](Sequence[T]):
    def __init__(self, length: int, get_item: Callable[[int], T]) -> None:
        self._indices, self._get_item = range(length), get_item

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> T:  # type: ignore[override]
        return self._get_item(self._indices[index])


@dataclass(frozen=True, eq=False)
class Slots(Sequence[Attribute]):
    """The attributes of some or all slots of a Vector, each with a unique name."""

    width: int
    """The size of the whole Vector."""

    prefixes: dict[int, str]
    """By start index, the prefix of each run of numeric slots: ``prefix_0``, ``prefix_1``..."""

    explicit_attributes: dict[int, Attribute]
    """By slot index, the attributes that differ from the defaults of `prefixes`."""

    selected_indices: Ints | None = None
    """The ascending indices of these slots, or None for the whole Vector."""

    @staticmethod
    def from_field(vector: StructField, width: int) -> Slots:
        attributes = _read_attributes(vector, width)
        offset, prefixes, explicit_attributes = 0, {0: vector.name}, {}
        for index, slot in sorted(attributes.items()):
            # VectorAssembler numbers the slots of each input Vector from 0.
            if len(attributes) == width and slot["name"].endswith("_0"):
                offset, prefixes[index] = index, slot["name"].removesuffix("_0")
            if slot != _create_default_attribute(prefixes[offset], index - offset):
                explicit_attributes[index] = slot
        return Slots(width, prefixes, explicit_attributes)

    @property
    def indices(self) -> Ints:
        return np.arange(self.width) if self.selected_indices is None else self.selected_indices

    @property
    def all_slots(self) -> Slots:
        return replace(self, selected_indices=None)

    def take(self, indices: Ints) -> Slots:
        """Return the slots at `indices` of the whole Vector."""
        return replace(self, selected_indices=indices)

    def __len__(self) -> int:
        return self.width if self.selected_indices is None else len(self.selected_indices)

    def __getitem__(self, local_index: Any) -> Attribute:  # type: ignore[override]
        indices = self.selected_indices
        index = range(self.width)[local_index] if indices is None else int(indices[local_index])
        if index in self.explicit_attributes:
            return self.explicit_attributes[index]
        offset = max(offset for offset in self.prefixes if offset <= index)
        return _create_default_attribute(self.prefixes[offset], index - offset)

    def get_names(self) -> pa.StringArray:
        offsets, indices = np.array([*self.prefixes]), self.indices
        run_indices = np.searchsorted(offsets, indices, side="right") - 1
        prefixes = pa.array(self.prefixes.values(), pa.string()).take(run_indices)
        suffixes = pa.array(indices - offsets[run_indices]).cast(pa.string())
        is_explicit = np.isin(indices, [*self.explicit_attributes])
        names = [self.explicit_attributes[i]["name"] for i in indices[is_explicit].tolist()]
        default_names = pc.binary_join_element_wise(prefixes, suffixes, "_")
        return pc.replace_with_mask(default_names, is_explicit, pa.array(names, pa.string()))

    def get_nominal_indices(self) -> list[int]:
        """Return the positions in `indices` of the nominal slots."""
        indices = [i for i, slot in self.explicit_attributes.items() if slot["type"] == "nominal"]
        return np.flatnonzero(np.isin(self.indices, indices)).tolist()

    def build_metadata(self, extra_indices: Ints | None = None) -> dict[str, Any]:
        """Build the metadata. Above `MAX_LISTED_SLOTS`, list only explicit and `extra_indices`."""
        if len(self) <= MAX_LISTED_SLOTS:
            return build_vector_metadata(self)
        is_listed = np.isin(self.indices, [*self.explicit_attributes])
        if extra_indices is not None and len(extra_indices) <= MAX_LISTED_SLOTS:
            is_listed |= np.isin(self.indices, extra_indices)
        return build_vector_metadata(self, np.flatnonzero(is_listed).tolist())


def get_slots(vector: Candidate) -> Slots:
    assert isinstance(vector.attributes, Slots)
    return vector.attributes


def list_slot_names(vector: Candidate) -> list[str]:
    """Name the slots of a Vector in ``inputCols``, like ``v[0]``."""
    return [f"{vector.name}[{index}]" for index in get_slots(vector).indices]


def create_slot_candidates(vector: Candidate) -> Sequence[Candidate]:
    def create_candidate(index: int) -> Candidate:
        slot = vector.attributes[index]
        return Candidate(slot["name"], "indexed" if slot["type"] == "nominal" else "number", [slot])

    candidates = LazyList(vector.width, create_candidate)
    return list(candidates) if vector.width <= MAX_LISTED_SLOTS else candidates


def _create_default_attribute(prefix: str, suffix: int) -> Attribute:
    return {"type": "numeric", "name": f"{prefix}_{suffix}"}


def _read_attributes(vector: StructField, width: int) -> dict[int, Attribute]:
    """Read the attribute of each slot that the metadata lists, and make the names unique."""
    slots_by_index = {
        attribute["idx"]: {key: value for key, value in attribute.items() if key != "idx"}
        | {"type": kind}
        for kind, attributes in vector.metadata.get("ml_attr", {}).get("attrs", {}).items()
        for attribute in attributes
    }
    name_counts = Counter(slot.get("name") for slot in slots_by_index.values())
    for index, slot in slots_by_index.items():
        if "name" not in slot or name_counts[slot["name"]] > 1:
            slot["name"] = f"{slot.get('name', vector.name)}_{index}"
    # A slot that has moved keeps its name, which may equal the default name of an unlisted slot.
    for name in filter(None, name_counts if len(slots_by_index) < width else ()):
        prefix, _, suffix = name.rpartition("_")
        if prefix == vector.name and suffix.isdecimal() and int(suffix) < width:
            slots_by_index.setdefault(int(suffix), {"type": "numeric", "name": f"{name}_unnamed"})
    return slots_by_index

"""A selector's result, the Selection that a Model stores, and its serialization."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from sparkfs._base.reasons import Reason, add_reason_codes
from sparkfs._core.arrays import Bools, Ints
from sparkfs._data.input_spec import InputSpec
from sparkfs._data.packing import compute_slot_offsets
from sparkfs._data.schema import Candidate
from sparkfs._data.slots import Slots, get_slots
from sparkfs._data.statistics import TableStatistics
from sparkfs._data.struct_fields import NestedSchema
from sparkfs._encoding.encoder import Encoding

_EMPTY_REASON = Reason("empty", "Empty: it is missing in every row.")
_CONSTANT_REASON = Reason("constant", "Constant: every row has the same value.")


@dataclass(frozen=True)
class SelectionResult:
    """The result of a selector, with an entry per candidate in ``is_selected`` and ``reasons``."""

    is_selected: Bools
    reasons: list[Reason]
    statistics: dict[str, Any] = field(default_factory=dict)
    """Additional columns of ``report()``."""

    details: dict[str, Any] = field(default_factory=dict)
    """Saved with the Model: JSON values, arrays of floats and pandas frames."""

    constant_mask: Bools | None = None
    """The constant slots, from a selector that reads all slots of a wide Vector."""

    def to_frame(self, required_indices: list[int]) -> pd.DataFrame:
        """Return the report without the ``feature`` column."""
        reasons = list(self.reasons)
        for index in required_indices:
            reasons[index] = Reason("keepCols", "Kept because it is in keepCols.")
        columns = {
            "selected": self.is_selected,
            "reason": pd.Series([reason.text for reason in reasons], dtype=object),
            "reasonCode": pd.Series([reason.code for reason in reasons], dtype=object),
        }
        return pd.DataFrame(columns | self.statistics)

    def expand_groups(self, group_ids: Ints) -> SelectionResult:
        """Convert a result with an entry per feature group to one with an entry per candidate."""
        reasons = [self.reasons[group_id] for group_id in group_ids.tolist()]
        statistics = {key: np.asarray(values)[group_ids] for key, values in self.statistics.items()}
        return SelectionResult(self.is_selected[group_ids], reasons, statistics, self.details)

    def override_constant_reasons(
        self, statistics: TableStatistics, input_spec: InputSpec
    ) -> SelectionResult:
        """Replace the reason of each dropped candidate that is constant or empty."""
        is_constant = statistics.slot_ranges.is_constant & (statistics.missing_counts == 0)
        for slot in input_spec.layout.categorical_slots:
            is_constant[slot] &= len(statistics.value_counts[slot].row_counts or ()) == 1
        reasons = np.array(self.reasons, dtype=object)
        offsets = compute_slot_offsets(input_spec.candidates)
        is_empty = statistics.slot_ranges.value_count == 0
        for slot_mask, reason in ((is_constant, _CONSTANT_REASON), (is_empty, _EMPTY_REASON)):
            candidate_mask = np.logical_and.reduceat(slot_mask, offsets[:-1])[: len(reasons)]
            reasons[candidate_mask & ~self.is_selected] = reason
        return replace(self, reasons=reasons.tolist())


@dataclass(frozen=True)
class Selection:
    decisions: pd.DataFrame
    """The report. For ``featuresCol``, it is indexed by slot, and `slots` has the names."""

    indices: Ints
    encodings: list[Encoding]
    """The encoding of each selected column. The slice of ``featuresCol`` is one column."""

    is_vector_input: bool
    """Whether the candidates are the slots of ``featuresCol``."""

    @property
    def slots(self) -> Slots:
        """The selected slots of ``featuresCol``."""
        return get_slots(self.encodings[0].candidate)

    @property
    def candidate_count(self) -> int:
        """The number of candidates, including constant slots that were not evaluated."""
        return self.slots.width if self.is_vector_input else len(self.decisions)

    @cached_property
    def report(self) -> pd.DataFrame:
        if not self.is_vector_input:
            return self.decisions
        report = self.decisions.copy(deep=False)
        names = self.slots.take(report.index.to_numpy()).get_names()
        report.insert(0, "feature", names.to_numpy(zero_copy_only=False))
        return cast_strings_to_object(report)

    def get_names(self, is_selected: bool) -> list[str]:
        """Return the selected candidates' names if ``is_selected``, else the dropped ones'."""
        if not self.is_vector_input:
            return self.decisions["feature"][self.decisions["selected"] == is_selected].tolist()
        indices = self.indices
        if not is_selected:
            indices = np.delete(np.arange(self.candidate_count), indices)
        return self.slots.take(indices).get_names().to_pylist()

    def record_storage(self, schema: NestedSchema) -> Selection:
        """Return a copy whose encodings have their path and type in ``schema``, for asBuiltin."""
        encodings = []
        for encoding in self.encodings:
            index = schema.get_index(encoding.candidate.name, "The fit")
            path, type_name = [*schema.paths[index]], schema.fields[index].dataType.simpleString()
            encodings.append(replace(encoding, stored_path=path, stored_type=type_name))
        return replace(self, encodings=encodings)

    def to_state(self) -> dict[str, Any]:
        return {
            "report": self.decisions,
            "indices": self.indices,
            "encodings": [_serialize_encoding(encoding) for encoding in self.encodings],
            "inVector": self.is_vector_input,
        }

    @staticmethod
    def from_state(state: dict[str, Any]) -> Selection:
        report, indices = state["report"], np.array(state["indices"], dtype=np.int64)
        encodings = [_deserialize_encoding(encoding_state) for encoding_state in state["encodings"]]
        if "reasonCode" not in report:
            add_reason_codes(report)
        if state["inVector"] and "feature" in report:
            # Format 1 names every slot in the report, and has an encoding for each selected one.
            attributes = [{"type": "numeric", "name": name} for name in report.pop("feature")]
            for index, encoding in zip(indices, encodings, strict=True):
                attributes[index] = encoding.candidate.attributes[0]
            slots = Slots(len(attributes), {0: ""}, dict(enumerate(attributes)), indices)
            medians = Encoding.from_slots("", encodings).medians
            encodings = [Encoding(Candidate("", "vector", slots), medians=medians)]
        return Selection(report, indices, encodings, state["inVector"])


def cast_strings_to_object(value: Any) -> Any:
    """Cast a frame's string columns to object, with None for missing. Return other values as is.

    pandas 3 infers a string dtype. A Model's report and saved form must not depend on that.
    """
    if not isinstance(value, pd.DataFrame):
        return value
    frame = value.copy(deep=False)
    for name, column in value.items():
        if isinstance(column.dtype, pd.StringDtype):
            strings = column.to_numpy(object, na_value=None)
            frame[name] = pd.Series(strings, column.index, dtype=object)
    return frame


def _serialize_encoding(encoding: Encoding) -> dict[str, Any]:
    candidate = encoding.candidate
    attributes: Any = candidate.attributes
    if isinstance(slots := candidate.attributes, Slots):
        attributes = {
            "width": slots.width,
            "stems": [*slots.prefixes.items()],
            "described": [*slots.explicit_attributes.items()],
            "chosen": slots.selected_indices,
        }
    return {
        "candidate": {"name": candidate.name, "kind": candidate.kind, "attributes": attributes},
        "levels": encoding.levels,
        "medians": encoding.medians,
        "partly_missing": encoding.is_partly_missing,
        "aliased_codes": encoding.aliased_codes,
        "collation": encoding.collation,
        "path": encoding.stored_path,
        "type": encoding.stored_type,
    }


def _deserialize_encoding(state: dict[str, Any]) -> Encoding:
    attributes = state["candidate"]["attributes"]
    if isinstance(attributes, dict):
        indices = (
            None if attributes["chosen"] is None else np.array(attributes["chosen"], dtype=np.int64)
        )
        attributes = Slots(
            attributes["width"], dict(attributes["stems"]), dict(attributes["described"]), indices
        )
    candidate = Candidate(state["candidate"]["name"], state["candidate"]["kind"], attributes)
    optional_keys = "partly_missing", "aliased_codes", "collation", "path", "type"
    optional_fields = map(state.get, optional_keys)
    return Encoding(candidate, state["levels"], state["medians"], *optional_fields)

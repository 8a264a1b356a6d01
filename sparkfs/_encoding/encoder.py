"""Encodes a candidate as Vector slots: its levels or medians, and the SQL that applies them.

Also finds constant or duplicate dummy slots, for which a GLM has no p-values. A set of rows is
identified by its checksum: the sum of the rows' random keys, modulo 2^64. So one pass compares the
rows of all pairs of levels, in memory proportional to the level count.
"""

import itertools
import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sparkfs._core.arrays import Bools, Floats, Ints, Keys
from sparkfs._data.batch import Batch
from sparkfs._data.checks import format_infinity_error, format_missing_error
from sparkfs._data.collation import build_key_sql, get_collation
from sparkfs._data.input_spec import InputSpec
from sparkfs._data.packing import NAN_SQL, compute_slot_offsets, extract_nonzero_entries
from sparkfs._data.schema import Attribute, Candidate, to_binary_literal
from sparkfs._data.slots import MAX_LISTED_SLOTS, Slots
from sparkfs._data.table import Table
from sparkfs._encoding.slicer import format_array_literal

_EXTRA_LEVELS = ("__unseen", "__missing")
_MAX_UNROLLED_COLUMNS = 4
"""From 8 columns a loop is faster, and at 30 four times as fast. The JVM does not compile a
method as long as their unrolled checks, and Spark takes minutes to generate thousands."""

_LEVELS_PER_BUCKET = 8
"""A bucket this small is fast to search. More buckets lengthen the SQL, which is slow to parse."""

_SPARSE_SAMPLE_SIZE = 2048


@dataclass(frozen=True)
class Encoding:
    candidate: Candidate
    levels: list[Any] | None = None
    """The levels of a categorical column. Two more codes follow them: unseen, then missing."""

    medians: list[float] | Floats | None = None
    """The fill value of each slot of a non-categorical column, if the fit computed them."""

    is_partly_missing: bool | None = None
    """Whether some training rows, but not all, were missing. Format 1 did not record it."""

    aliased_codes: list[int] | None = None
    """The codes whose dummy slot would be constant or duplicate, if the fit checked for them."""

    collation: str | None = None
    """The collation of a string column in the fit, or None for UTF8_BINARY."""

    stored_path: list[str] | None = None
    """The name of the column in the fit, followed by those of the struct fields that lead here."""

    stored_type: str | None = None
    """The ``simpleString`` of the type in the fit. Formats 1 and 2 record neither."""

    @staticmethod
    def from_slots(name: str, slots: Sequence[Encoding]) -> Encoding:
        """Combine the encodings of `slots` into the encoding of one Vector."""
        vector = Candidate(name, "vector", [slot.candidate.attributes[0] for slot in slots])
        medians = [slot.medians[0] for slot in slots if slot.medians is not None]
        return Encoding(vector, medians=medians or None)

    @property
    def is_vector(self) -> bool:
        return self.candidate.kind == "vector"

    @property
    def sliced_slots(self) -> Slots | None:
        """The slots sliced from the input Vector, or None if it is not sliced."""
        slots = self.candidate.attributes
        return slots if isinstance(slots, Slots) and slots.selected_indices is not None else None

    @property
    def code_count(self) -> int:
        return len(self.levels or ()) + len(_EXTRA_LEVELS)

    def get_code_slots(self, scheme: str) -> Ints:
        """Return the indicator slot of each code, or -1 for a code that sets no slot."""
        has_slot = np.ones(self.code_count, dtype=bool)
        if scheme == "dummy":
            # The most frequent level is the reference, and unseen values map to it.
            has_slot[[0, -2]] = False
            has_slot[-1] = self.is_partly_missing is not False
            has_slot[self.aliased_codes or []] = False
        return np.where(has_slot, np.cumsum(has_slot) - 1, -1)

    def create_labels(self, scheme: str, used_names: set[str]) -> list[str]:
        """Create a label per code with a slot. Slot names are reserved in `used_names`."""
        prefix = f"{self.candidate.name}_"
        all_labels = (*map(self._format_level, self.levels or ()), *_EXTRA_LEVELS)
        slot_labels = itertools.compress(all_labels, self.get_code_slots(scheme) >= 0)
        return [
            reserve_unique_name(prefix + label, used_names).removeprefix(prefix)
            for label in slot_labels
        ]

    def has_indicators(self, scheme: str) -> bool:
        return self.levels is not None and scheme != "index"

    def build_attributes(self, scheme: str, labels: Sequence[str]) -> list[Attribute]:
        name = self.candidate.name
        if self.levels is None:
            return [{"name": name, **attribute} for attribute in self.candidate.attributes]
        if self.has_indicators(scheme):
            return [{"type": "binary", "name": f"{name}_{label}"} for label in labels]
        return [{"type": "nominal", "name": name, "vals": list(labels)}]

    def get_width(self, scheme: str) -> int:
        if self.has_indicators(scheme):
            return int(self.get_code_slots(scheme).max()) + 1
        return self.candidate.width

    def build_value_sql(self, sql: str, scheme: str) -> str:
        """Build the SQL for a double: the number, the level's code, or its only indicator."""
        if self.levels is None:
            return f"double({sql})"
        is_indicator = self.has_indicators(scheme) and self.get_width(scheme) == 1
        return f"double({self.build_slot_sql(sql, scheme)}{' = 0' * is_indicator})"

    def build_checked_sql(self, sql: str, scheme: str, handle_invalid: str) -> str:
        """Build the SQL of `build_value_sql` with `handle_invalid` applied."""
        value_sql = self.build_value_sql(sql, scheme)
        if self.levels is not None:
            return value_sql
        fill_sql = (
            None if handle_invalid == "error" else self.build_fill_sql(handle_invalid == "impute")
        )
        name_sql = to_binary_literal(repr(self.candidate.name))
        return _build_finite_check_sql(value_sql, name_sql, fill_sql)

    def build_slot_sql(self, sql: str, scheme: str) -> str:
        """Build the SQL for the value's slot index, which is the slot count if it has no slot."""
        slots, levels = self.get_code_slots(scheme), self.levels or []
        *level_slots, unseen_slot, missing_slot = np.where(
            slots < 0, slots.max() + 1, slots
        ).tolist()
        if self.candidate.kind == "text":
            slot_sql = _build_lookup_sql(
                sql, dict(zip(levels, level_slots, strict=True)), self.collation
            )
            return f"if(isnull({sql}), {missing_slot}, coalesce({slot_sql}, {unseen_slot}))"
        value_sql = f"double({sql})"
        # array_position counts from 1, and gives 0 for no match.
        levels_sql = format_array_literal(levels, "double")
        index_sql = f"int(array_position({levels_sql}, {value_sql}))" if levels else 0
        slot_sql = f"{format_array_literal([unseen_slot, *level_slots], 'int')}[{index_sql}]"
        return f"if(isnull({value_sql}) OR isnan({value_sql}), {missing_slot}, {slot_sql})"

    def get_fill_values(self, is_imputed: bool) -> list[float]:
        """Return the replacement for a missing value in each slot."""
        if self.levels is not None:
            return [self.code_count - 1.0]
        if not is_imputed:
            return [math.nan] * self.candidate.width
        if self.medians is None:
            raise ValueError(
                "handleInvalid='impute', but this Model has no medians, because its fit built no "
                "output Vector. Fit again with outputCol or handleInvalid='impute' set."
            )
        return np.asarray(self.medians).tolist()

    def build_fill_sql(self, is_imputed: bool) -> str:
        return ",".join(
            NAN_SQL if math.isnan(x) else f"{x!r}D" for x in self.get_fill_values(is_imputed)
        )

    def _format_level(self, level: Any) -> str:
        if isinstance(level, str):
            return level.encode(errors="surrogateescape").decode(errors="backslashreplace")
        names = self.candidate.attributes[0].get("vals", [])
        return names[int(level)] if level in range(len(names)) else f"{level:g}"


def reserve_unique_name(base_name: str, used_names: set[str]) -> str:
    """Add to `used_names` and return the first unused of `base_name`, ``base_name_2``..."""
    suffixed_names = (f"{base_name}_{number}" for number in itertools.count(2))
    name = next(n for n in itertools.chain([base_name], suffixed_names) if n not in used_names)
    used_names.add(name)
    return name


def build_array_sql(
    columns: Sequence[tuple[Encoding, str]], scheme: str, handle_invalid: str
) -> str:
    """Build an array of `Encoding.build_checked_sql` for each (encoding, column SQL) pair."""
    if len(columns) <= _MAX_UNROLLED_COLUMNS:
        value_sqls = (e.build_checked_sql(sql, scheme, handle_invalid) for e, sql in columns)
        return f"array({','.join(value_sqls)})"
    values_sql = ",".join(encoding.build_value_sql(sql, scheme) for encoding, sql in columns)
    names_sql = ",".join(
        to_binary_literal(repr(encoding.candidate.name)) for encoding, _ in columns
    )
    fills_sql = ",".join(e.build_fill_sql(handle_invalid == "impute") for e, _ in columns)
    fill_sql = None if handle_invalid == "error" else f"array({fills_sql})[i]"
    check_sql = _build_finite_check_sql("x", f"array({names_sql})[i]", fill_sql)
    return f"transform(array({values_sql}), (x, i) -> {check_sql})"


def learn_encodings(
    table: Table, candidates: Sequence[Candidate], is_vector_input: bool, needs_medians: bool
) -> list[Encoding]:
    """Learn an Encoding for each of `candidates`, which fill the slots of `table` in order.

    A categorical candidate gets its levels, unless `is_vector_input`: slots of ``featuresCol`` are
    already encoded. With `needs_medians`, every other candidate gets a fill value per slot.
    """
    encodings, slot = [], 0
    for candidate in candidates:
        if candidate.is_categorical and not is_vector_input:
            levels, statistics = table.levels[slot].values, table.statistics
            is_partly_missing = 0 < statistics.slot_ranges.value_count[slot] < statistics.row_count
            collation = None
            if candidate.kind == "text":
                collation = get_collation(table.input_spec.get_field(candidate.name).dataType)
            encodings.append(
                Encoding(
                    candidate,
                    levels,
                    is_partly_missing=bool(is_partly_missing),
                    collation=collation,
                )
            )
        elif needs_medians:
            nominal_mask = [attribute["type"] == "nominal" for attribute in candidate.attributes]
            fill_values = [
                _compute_fill_value(table, slot + i, is_nominal)
                for i, is_nominal in enumerate(nominal_mask)
            ]
            encodings.append(Encoding(candidate, medians=fill_values))
        else:
            encodings.append(Encoding(candidate))
        slot += candidate.width
    return encodings


def compute_slot_medians(table: Table, input_spec: InputSpec) -> Floats:
    """Compute the fill value of each slot of ``featuresCol``, in the input's original units."""
    if len(input_spec.candidates) > MAX_LISTED_SLOTS:
        return _compute_sparse_medians(table)
    encodings = learn_encodings(
        table, input_spec.candidates, is_vector_input=True, needs_medians=True
    )
    encodings = unscale_medians(encodings, input_spec)
    return np.concatenate([e.get_fill_values(is_imputed=True) for e in encodings])


def _compute_sparse_medians(table: Table) -> Floats:
    """Compute medians from a sample without densifying it. A mostly zero slot has median 0."""
    sample = table.row_cache.sample_rows(_SPARSE_SAMPLE_SIZE / table.row_count)
    vectors = sample["vector0"].drop_null()
    column, nominal_slots = table.input_spec.columns[0], set(table.layout.categorical_slots)
    _, slots, values = extract_nonzero_entries(vectors, column)
    entry_counts, medians = np.bincount(slots, minlength=column.width), np.zeros(column.width)
    sorted_values, entry_ends = values[np.argsort(slots)], np.cumsum(entry_counts)
    for slot in np.flatnonzero((entry_counts > 0) & (2 * entry_counts >= len(vectors))).tolist():
        nonzero_values = sorted_values[entry_ends[slot] - entry_counts[slot] : entry_ends[slot]]
        slot_values = np.r_[nonzero_values, np.zeros(len(vectors) - entry_counts[slot])]
        medians[slot] = _compute_median_or_mode(
            slot_values[~np.isnan(slot_values)], slot in nominal_slots
        )
    return medians


def unscale_medians(encodings: list[Encoding], input_spec: InputSpec) -> list[Encoding]:
    """Undo the rescaling of `input_spec` in the medians."""
    if not input_spec.column_rescalings:
        return encodings
    (offset, factor), new_encodings = input_spec.slot_rescaling, []
    for encoding, start in zip(
        encodings, compute_slot_offsets(input_spec.candidates), strict=False
    ):
        slot_slice = slice(start, start + encoding.candidate.width)
        if encoding.medians is not None:
            medians = encoding.medians / factor[slot_slice] + offset[slot_slice]
            encoding = replace(encoding, medians=medians.tolist())
        new_encodings.append(encoding)
    return new_encodings


def _compute_fill_value(table: Table, slot: int, is_nominal: bool) -> float:
    """Return the median, or the mode of a nominal slot. An empty column gets 0."""
    if slot in table.levels:
        return next(iter(table.levels[slot].values), 0.0)
    return _compute_median_or_mode(table.column_samples[slot], is_nominal)


def _compute_median_or_mode(values: Floats, is_nominal: bool) -> float:
    if is_nominal and len(values):
        codes, counts = np.unique(values, return_counts=True)
        return float(codes[counts.argmax()])
    return float(np.median(values)) if len(values) else 0.0


def _build_lookup_sql(sql: str, level_slots: Mapping[str, int], collation: str | None) -> str:
    """Build the SQL for a string's slot, or null, comparing by `collation` or else by bytes.

    Spark searches a map linearly. So this is a hash table: a constant array of small maps.
    An ICU collation has no key to hash, so its levels are searched, the most frequent first.
    """
    if collation and level_slots:
        if (key_sql := build_key_sql(sql, collation)) is None:
            sql_type = f"string COLLATE {collation}"
            literals = ",".join(map(to_binary_literal, level_slots))
            levels_sql = f"cast(array({literals}) AS array<{sql_type}>)"
            index_sql = f"int(array_position({levels_sql}, cast({sql} AS {sql_type})))"
            return f"get({format_array_literal([*level_slots.values()], 'int')}, {index_sql} - 1)"
        sql = key_sql
    buckets: list[list[str]] = [[] for _ in range(len(level_slots) // _LEVELS_PER_BUCKET + 1)]
    for level, slot in level_slots.items():
        key = level.encode(errors="surrogateescape")
        buckets[zlib.crc32(key) % len(buckets)].append(f"{key.hex().upper()}:{slot}")
    maps_sql = ",".join(f"str_to_map('{','.join(bucket)}')" for bucket in buckets)
    table_sql, binary_sql = f"cast(array({maps_sql}) AS array<map<string, int>>)", f"binary({sql})"
    bucket = f"int(crc32({binary_sql}) % {len(buckets)})" if len(buckets) > 1 else 0
    return f"{table_sql}[{bucket}][hex({binary_sql})]"


def _build_finite_check_sql(value_sql: str, name_sql: str, fill_sql: str | None) -> str:
    """Build SQL that raises on infinity, and on a missing value if `fill_sql` is None."""

    def build_error_sql(message: str) -> str:
        return (
            f"raise_error(format_string(string({to_binary_literal(message)}), string({name_sql})))"
        )

    infinity_sql = build_error_sql(format_infinity_error("%s"))
    # In Spark's ordering NaN is greater than infinity.
    return (
        f"CASE WHEN abs({value_sql}) < double('inf') THEN {value_sql} "
        f"WHEN abs({value_sql}) = double('inf') THEN {infinity_sql} "
        f"ELSE {fill_sql or build_error_sql(format_missing_error('%s'))} END"
    )


def mark_aliased_codes(
    table: Table, encodings: Sequence[Encoding], is_selected: Bools, skips_rows: bool
) -> list[Encoding]:
    """Set `Encoding.aliased_codes` where `is_selected`. `encodings` has one per candidate.

    With `skips_rows`, rows with a missing selected number are ignored. It costs one pass.
    """
    new_encodings = list(encodings)
    indices = [i for i in np.flatnonzero(is_selected).tolist() if encodings[i].levels is not None]
    if not indices:
        return new_encodings
    offsets = compute_slot_offsets(table.input_spec.candidates)
    is_required = is_selected & np.array([skips_rows and e.levels is None for e in encodings])
    required_slots = np.flatnonzero(np.repeat(is_required, np.diff(offsets)))
    categorical_slots = offsets[indices]
    code_offsets = np.cumsum([0, *(new_encodings[i].code_count for i in indices)])

    def compute_checksums(batch: Batch) -> Keys:
        is_complete = ~np.isnan(batch.values[:, required_slots]).any(axis=1)
        codes = batch.values[:, categorical_slots][is_complete] + code_offsets[:-1]
        codes = np.where(np.isnan(codes), code_offsets[1:] - 1, codes).astype(np.int64)
        sums = np.zeros(code_offsets[-1], dtype=np.uint64)
        np.add.at(sums, codes.ravel(), np.repeat(batch.keys[is_complete], len(categorical_slots)))
        return sums

    checksums = table.batches.sum(compute_checksums, 8 * int(code_offsets[-1]))
    spanned_checksums = {0}
    for index, sums in zip(indices, np.split(checksums, code_offsets[1:-1]), strict=True):
        new_encodings[index] = replace(
            new_encodings[index],
            aliased_codes=_find_aliased_codes(sums.tolist(), spanned_checksums),
        )
    return new_encodings


def _find_aliased_codes(checksums: list[int], spanned_checksums: set[int]) -> list[int]:
    """Return the codes of one column that need no slot, and update `spanned_checksums`.

    `spanned_checksums` has the row sets whose indicator the intercept and earlier columns span.
    """
    unseen_code = len(checksums) - 2  # It is merged into code 0.
    if unseen_code:
        checksums[0], checksums[unseen_code] = (checksums[0] + checksums[unseen_code]) % 2**64, 0
    new_codes = [
        code for code, checksum in enumerate(checksums) if checksum not in spanned_checksums
    ]
    total_checksum = sum(checksums)
    spanned_checksums.update(
        checksums, ((total_checksum - checksum) % 2**64 for checksum in checksums)
    )
    # The first new code is the reference: the indicators of all codes add up to the intercept.
    return sorted(set(range(len(checksums))) - set(new_codes[1:]))

"""Detect identifiers. Approximate distinct counts select columns; exact counts confirm them."""

import re

import numpy as np

from sparkfs._core.arrays import Bools
from sparkfs._data.checks import MIN_NUMERIC_FRACTION, NUMBER_PATTERN
from sparkfs._data.table import Table
from sparkfs.quality.identifier_tests import (
    MIN_EXPECTED_COLLISIONS,
    LabelAssociation,
    estimate_collisions,
    find_label_association,
)
from sparkfs.quality.passes import ColumnReader
from sparkfs.quality.profile import ColumnProfile

_WORD_PATTERN = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
ID_WORDS = {"id", "key", "uuid", "guid"}
_QUANTITY_WORDS = {"age", "amount", "day", "price", "rank", "score", "year"}
"""A table may have one row per age. Only the column name distinguishes that from a row number."""


def find_ids(table: Table, profile: ColumnProfile, is_categorical: Bools) -> Bools:
    """Return the mask of identifiers. A column with estimated counts needs an exact recount."""
    candidates, is_id = table.input_spec.candidates, np.zeros(len(is_categorical), dtype=bool)
    is_eligible = profile.is_nearly_unique & (is_categorical | profile.is_integer)
    for slot in np.flatnonzero(is_eligible).tolist():
        words = split_words(candidates[slot].name)
        if _is_id_name(words):
            is_id[slot] = True
        elif candidates[slot].kind == "text":
            strings = list(table.count_sampled_values(slot))
            is_id[slot] = not _is_amount_like(strings, profile.row_count)
        elif is_categorical[slot]:
            is_id[slot] = True
        elif _QUANTITY_WORDS.isdisjoint(words):
            is_id[slot] = profile.expected_collision_count[slot] >= MIN_EXPECTED_COLLISIONS
    return is_id


def find_label_associations(table: Table, slots: list[int]) -> dict[int, LabelAssociation]:
    """Return the significant label associations of ``slots`` in the table's row sample."""
    if not slots or "label" not in table.input_spec.roles:
        return {}
    reader = ColumnReader.from_layout(table.layout, table.label.value_counts)
    sample = reader.read_columns(table.sampled_rows)
    label, is_categorical = sample.roles["label"], table.label.is_categorical
    associations = {
        i: find_label_association(sample.get_column(i), label, is_categorical) for i in slots
    }
    return {slot: result for slot, result in associations.items() if result is not None}


def split_words(name: str) -> list[str]:
    """Return ["issue", "date"] for issue_date, issueDate or "Issue Date"."""
    return [word.lower() for word in _WORD_PATTERN.findall(name)]


def _is_id_name(words: list[str]) -> bool:
    """Match ``loan_id``, ``LoanID`` and ``id_client``, but not ``paid`` or ``amount_per_id``."""
    if not words or {"per", "by"} & set(words):
        return False
    return words[-1] in ID_WORDS or (words[0] == "id" and len(words) == 2)


def _is_amount_like(strings: list[str], row_count: int) -> bool:
    """Detect quantities read as strings: a schema error, which dropping them as ids would hide."""
    numerals = [string for string in map(str.strip, strings) if NUMBER_PATTERN.fullmatch(string)]
    if len(numerals) < MIN_NUMERIC_FRACTION * len(strings):
        return False
    if not all(string.isdecimal() for string in numerals):
        return True
    is_padded = any(re.match(r"0\d", string) for string in numerals)
    numbers = np.unique([float(string) for string in numerals])
    return not is_padded and estimate_collisions(numbers, row_count) < MIN_EXPECTED_COLLISIONS

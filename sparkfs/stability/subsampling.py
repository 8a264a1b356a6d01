"""Draw complementary, stratified halves of a table without splitting groups or duplicates."""

from collections.abc import Iterator

import numpy as np

from sparkfs._core.arrays import Floats, Keys, hash_keys
from sparkfs._data.table import RowPredicate, Table
from sparkfs._validation.folds import Folds, UnitKeyFunction, UnitKeySet, collect_units_by_class


def draw_subsamples(
    table: Table, sample_count: int, seed: int, depth: int = 0
) -> Iterator[RowPredicate]:
    """Yield ``sample_count`` row filters, of which filters 2k and 2k + 1 are complements.

    All are derived from one pass over the keys and labels. Draws at different nesting ``depth`` are
    independent even with the same ``seed``, so a subsample can be split again.
    """
    get_unit_keys = table.create_unit_key_function()
    units = collect_units_by_class(table.role_batches, get_unit_keys, _find_classes(table))
    _check_units(table, units)
    for index in range(sample_count):
        pair_index, part_index = divmod(index, 2)
        pair_index += depth << 32
        yield _create_row_filter(get_unit_keys, units, seed % 2**63, pair_index, part_index)


def _create_row_filter(
    get_unit_keys: UnitKeyFunction,
    units: dict[int, UnitKeySet],
    seed: int,
    pair_index: int,
    part_index: int,
) -> RowPredicate:
    def rehash_keys(keys: Keys) -> Keys:
        return hash_keys(hash_keys(keys, seed), pair_index)

    shuffled_units = {
        k: key_set if key_set.keys is None else UnitKeySet.from_keys(rehash_keys(key_set.keys))
        for k, key_set in units.items()
    }
    folds = Folds.create_random(2, lambda batch: rehash_keys(get_unit_keys(batch)), shuffled_units)
    assign_parts = folds.assign_parts
    return lambda batch: assign_parts(batch) == part_index


def _find_classes(table: Table) -> Floats | None:
    """Return the sorted `Batch` values of a categorical label, or None for any other label."""
    if "label" not in table.input_spec.roles or table.label.value_counts is None:
        return None
    return table.label.classes if table.label.is_categorical else None


def _check_units(table: Table, units: dict[int, UnitKeySet]) -> None:
    """Raise ValueError unless each subsample can have two rows and, if applicable, two classes."""
    class_keys = [key_set.keys for key_set in units.values() if key_set.keys is not None]
    roles = table.input_spec.roles
    unit_name = f"groups in {roles['group']!r}" if "group" in roles else "distinct rows"
    if len(class_keys) == len(units):
        unit_count = len(np.unique(np.concatenate(class_keys)))
        if unit_count < (min_count := 2 if "group" in roles else 4):
            raise ValueError(
                f"Subsampling requires an input with at least {min_count} {unit_name}, but it has "
                f"{unit_count}. Fit on more data, or fit the inner selector directly."
            )
    if len(units) > 1 and len(units) - sum(len(keys) == 1 for keys in class_keys) < 2:
        raise ValueError(
            f"A class of the label {roles['label']!r} occurs in only one of the {unit_name}, so "
            "a subsample would have a single class. Fit on more rows of that class."
        )

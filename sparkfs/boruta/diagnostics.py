"""Detect label leaks and entity columns.

A leak determines the label by its values, or by being missing or at a default. The rows are sorted
by the column, and the difference between successive labels, relative to random pairs, estimates the
fraction of the label's variation that the column leaves unexplained (von Neumann 1941). This needs
no binning, and is not biased toward identifiers.

An entity column is constant within repeated entities, such as customers. It identifies the entity,
and so predicts its label even if it is noise. Detection searches for a key column: one with many
repeated values, whose equal rows also match in other columns. Those must not be smooth functions of
the key column, as age squared is of age.
"""

import numpy as np

from sparkfs._core.arrays import Bools, Floats, Ints, rank_within_groups
from sparkfs._data.batch import Batch
from sparkfs._data.label_codes import ClassTarget, Target

MIN_EXPLAINED_FRACTION = 0.9
"""A column that explains at least this fraction of the label's variation is a likely leak."""

_MIN_CLASS_COVERAGE, _MAX_P_VALUE = 0.2, 1e-9
"""The minimum fraction of its class that a class indicator covers, and its maximum p-value."""


def find_leaks(sample: Batch, target: Target, candidate_mask: Bools) -> Bools:
    """Return the mask of the slots in ``candidate_mask`` that are likely leaks."""
    indices = np.argsort(sample.keys)  # A random order, which breaks the ties in a column.
    if "group" in sample.roles:  # Take one row per group, because its rows are correlated.
        indices = indices[rank_within_groups(sample.roles["group"], indices)[1][indices] == 0]
    label, leak_mask = target.encode_label(sample.label[indices]), np.zeros_like(candidate_mask)
    for slot in np.flatnonzero(candidate_mask):
        leak_mask[slot] = is_leak(
            sample.values[indices, slot], label, isinstance(target, ClassTarget)
        )
    return leak_mask


def is_leak(column: Floats, label: Ints, is_categorical: bool) -> bool:
    if label.min() == label.max():
        return False
    if compute_explained_fraction(column, label, is_categorical) >= MIN_EXPLAINED_FRACTION:
        return True
    if not is_categorical or (is_missing := np.isnan(column)).all():
        return False
    # The most frequent value, such as 0 or "none", often encodes a missing value.
    values, value_counts = np.unique(column[~is_missing], return_counts=True)
    is_mode = column == values[value_counts.argmax()]
    masks = is_missing, ~is_missing, is_mode, ~(is_missing | is_mode)
    return any(_is_class_indicator(mask, label) for mask in masks)


def compute_explained_fraction(column: Floats, label: Ints, is_categorical: bool) -> float:
    label = label[np.argsort(column, kind="stable")]
    if not is_categorical:
        return 1 - _compute_von_neumann_ratio(label)
    differences, class_priors = np.diff(label), np.bincount(label) / len(label)
    # Even a perfect predictor has one label change per class boundary.
    change_count = np.count_nonzero(differences) - (np.count_nonzero(class_priors) - 1)
    return float(1 - change_count / (len(differences) * (1 - class_priors @ class_priors)))


def _is_class_indicator(mask: Bools, label: Ints) -> bool:
    """Return whether ``mask`` selects one class, with sufficient coverage and significance."""
    masked_labels = label[mask]
    if not len(masked_labels) or masked_labels.min() != masked_labels.max():
        return False
    class_size = np.count_nonzero(label == masked_labels[0])
    return bool(
        len(masked_labels) >= _MIN_CLASS_COVERAGE * class_size
        and (class_size / len(label)) ** len(masked_labels) < _MAX_P_VALUE
    )


_MIN_ENTITY_COUNT = 30
_MAX_ENTITY_COUNT = 2000
_MAX_KEY_COLUMNS = 20

_MIN_MATCH_RATE = 0.95
"""A column is constant within entities if two rows of an entity match in it at this rate."""

_MIN_VON_NEUMANN_RATIO = 0.5
"""Below this ratio a column is a function of the key column: 0 is monotone, 1 is independent."""


def find_entity_columns(
    values: Floats, is_categorical: Bools, candidate_indices: Ints, times: Floats | None = None
) -> Bools:
    """Return the mask of the columns that are constant within repeated entities.

    ``values`` has shape (rows, columns) and no duplicate rows. The first ``_MAX_KEY_COLUMNS`` of
    ``candidate_indices`` are tried as key columns. A column that is constant at each of ``times``
    is excluded, because time shadows test it.
    """
    entity_mask = np.zeros(values.shape[1], dtype=bool)
    for key_index in candidate_indices[:_MAX_KEY_COLUMNS]:
        index_pairs = (
            None if entity_mask[key_index] else _find_equal_value_pairs(values[:, key_index])
        )
        if index_pairs is None:
            continue
        first_rows, second_rows = (
            np.nan_to_num(values[indices], nan=np.inf) for indices in index_pairs
        )
        within_match_rate = np.mean(first_rows == second_rows, axis=0)
        between_match_rate = np.mean(first_rows[1:] == first_rows[:-1], axis=0)
        # A nearly constant column matches in any pair of rows, so compare with that baseline.
        is_constant = 1 - within_match_rate < (1 - _MIN_MATCH_RATE) * (1 - between_match_rate)
        ranks = {j: np.unique_inverse(first_rows[:, j])[1] for j in np.flatnonzero(is_constant)}
        independent_indices = [
            j for j in ranks if _compute_von_neumann_ratio(ranks[j]) > _MIN_VON_NEUMANN_RATIO
        ]
        # Two categorical columns may only be a code and its name.
        if independent_indices and not is_categorical[[key_index, *independent_indices]].all():
            entity_mask |= is_constant
    if times is not None and entity_mask.any() and (index_pairs := _find_equal_value_pairs(times)):
        first_rows, second_rows = (
            np.nan_to_num(values[indices], nan=np.inf) for indices in index_pairs
        )
        entity_mask &= np.mean(first_rows == second_rows, axis=0) < _MIN_MATCH_RATE
    return entity_mask


def _find_equal_value_pairs(column: Floats) -> tuple[Ints, Ints] | None:
    """Return two row indices per repeated value, sorted by value, or None if too few repeat."""
    sorted_values = np.sort(column)
    is_duplicate = sorted_values[1:] == sorted_values[:-1]
    run_starts = np.flatnonzero(is_duplicate & ~np.r_[False, is_duplicate[:-1]])
    if len(run_starts) < _MIN_ENTITY_COUNT:
        return None
    run_starts = run_starts[:: len(run_starts) // _MAX_ENTITY_COUNT + 1]
    order = np.argsort(column, kind="stable")
    return order[run_starts], order[run_starts + 1]


def _compute_von_neumann_ratio(ranks: Ints) -> float:
    """Return the mean squared difference of successive ``ranks``, relative to random pairs."""
    return float(np.mean(np.diff(ranks) ** 2) / (2 * ranks.var()))

"""Create a table's folds, and reject those on which a score is undefined."""

from dataclasses import replace

import numpy as np
from pyspark.ml.evaluation import BinaryClassificationEvaluator

from sparkfs._core.arrays import Floats, Ints, hash_keys
from sparkfs._data.statistics import MAX_LEVELS
from sparkfs._data.table import Table
from sparkfs._estimators.spec import EstimatorSpec
from sparkfs._log import format_names, logger
from sparkfs._validation.folds import (
    MAX_STRATIFIED_UNITS,
    Folds,
    UnitKeyFunction,
    collect_units_by_class,
    count_class_events,
    count_jackknife_groups,
    count_regression_events,
    count_rows_by_cell,
)


def create_folds(
    table: Table,
    estimator_spec: EstimatorSpec,
    fold_count: int,
    use_jackknife: bool,
    is_configurable: bool = True,
) -> Folds:
    """Create ``fold_count`` folds from the split columns, or randomly (stratified for classifiers).

    ``use_jackknife`` also divides each fold into jackknife groups for paired tests.
    ``is_configurable`` means that ``fold_count`` is the Param numFolds, which errors then name.
    """
    hint = ", or lower numFolds" * is_configurable
    # An area under a curve needs both classes in every fold.
    needs_all_classes = isinstance(estimator_spec.evaluator, BinaryClassificationEvaluator)
    classes, roles = find_classes(table, estimator_spec), table.input_spec.roles
    fold_count = 1 if "validation" in roles else fold_count
    effective_size = _count_minority_rows(table, classes)
    get_unit_keys = _create_unit_key_function(table)
    jackknife_group_count = count_jackknife_groups(fold_count) if use_jackknife else 1
    if "validation" in roles:
        folds = _create_holdout_folds(table).randomize_jackknife_groups(get_unit_keys)
    elif "fold" in roles:
        folds = _create_predefined_folds(table, fold_count).randomize_jackknife_groups(
            get_unit_keys
        )
    elif "time" in roles:
        folds = _create_time_folds(table, fold_count, jackknife_group_count, hint)
        if "group" in roles:  # A group's rows are dependent, so they share a jackknife group.
            folds = folds.randomize_jackknife_groups(get_unit_keys)
    elif "group" in roles or table.duplicate_model or effective_size <= MAX_STRATIFIED_UNITS:
        units_by_class = collect_units_by_class(table.role_batches, get_unit_keys, classes)
        unit_counts = [
            MAX_STRATIFIED_UNITS if u.keys is None else len(u.keys) for u in units_by_class.values()
        ]
        folds = Folds.create_random(fold_count, get_unit_keys, units_by_class)
        effective_size = min(unit_counts)
    else:
        return replace(
            Folds.create_random(fold_count, get_unit_keys, {}),
            jackknife_group_count=jackknife_group_count,
            effective_size=effective_size,
        )

    folds = replace(
        folds, jackknife_group_count=jackknife_group_count, effective_size=effective_size
    )
    row_counts = count_rows_by_cell(table.role_batches, folds, classes)
    _check_folds(table, folds, row_counts.sum(axis=1), classes, needs_all_classes, hint)
    if jackknife_group_count == 1 or _can_jackknife(
        row_counts[folds.validation_part_ids], needs_all_classes
    ):
        return folds
    # A fold has only one timestamp or group, so assign rows to jackknife groups at random.
    duplicate_model = table.duplicate_model
    folds = folds.randomize_jackknife_groups(
        duplicate_model.compute_observation_keys if duplicate_model else lambda batch: batch.keys
    )
    row_counts = count_rows_by_cell(table.role_batches, folds, classes)[folds.validation_part_ids]
    return (
        folds
        if _can_jackknife(row_counts, needs_all_classes)
        else replace(folds, jackknife_group_count=1)
    )


def count_events(table: Table, estimator_spec: EstimatorSpec, folds: Folds) -> float:
    """Return the effective row count of the minority class, or of a continuous label's variance."""
    classes = find_classes(table, estimator_spec)
    label_range = table.statistics.role_ranges.get("label")
    if classes is None and label_range is not None:
        return count_regression_events(
            table.role_batches, folds, label_range.low[0], label_range.high[0]
        )
    if table.input_spec.roles.keys() <= {"label"}:  # Folds are balanced, and rows are unweighted.
        return _count_minority_rows(table, classes)
    return count_class_events(table.role_batches, folds, classes)


def find_classes(table: Table, estimator_spec: EstimatorSpec) -> Floats | None:
    """Return the label's sorted values as stored in a `Batch`, or None if not a classifier."""
    if not estimator_spec.is_classification:
        return None
    label_column, class_counts = table.input_spec.roles["label"], table.label.value_counts
    if class_counts is None:
        raise ValueError(
            f"labelCol={label_column!r} has more than {MAX_LEVELS:,} distinct values, the limit "
            "for a classifier. Use a regressor, or merge classes."
        )
    if (
        isinstance(estimator_spec.evaluator, BinaryClassificationEvaluator)
        and len(class_counts) > 2
    ):
        raise ValueError(
            f"labelCol={label_column!r} has {len(class_counts)} classes, but "
            "BinaryClassificationEvaluator "
            "requires 2. Use MulticlassClassificationEvaluator, or merge classes."
        )
    classes = table.label.classes
    is_index_encoded = classes[0] >= 0 and classes[-1] < MAX_LEVELS and not (classes % 1).any()
    if not (is_index_encoded or estimator_spec.is_label_indexed):
        raise ValueError(
            f"labelCol={label_column!r} has the values {format_names(classes.tolist())}, but "
            "Spark's "
            "classifiers require class indices (0, 1, 2, ...). Index it with StringIndexer."
        )
    return classes


def _create_unit_key_function(table: Table) -> UnitKeyFunction:
    """Create a function that gives the same key to the rows of a group, or to duplicate rows."""
    get_unit_keys, salt = table.create_unit_key_function(), table.seed % 2**63
    if "group" not in table.input_spec.roles and table.duplicate_model:
        logger.info("The input has duplicate rows. Identical rows are assigned to the same fold")
    return lambda batch: hash_keys(get_unit_keys(batch), salt)


def _can_jackknife(row_counts: Ints, needs_all_classes: bool) -> bool:
    """Check that no fold's score needs a single group. ``row_counts``: folds x groups x classes."""
    has_rows = row_counts > 0 if needs_all_classes else row_counts.any(axis=2)
    return bool((has_rows.sum(axis=1) > 1).all())


def _count_minority_rows(table: Table, classes: Floats | None) -> int:
    if classes is None:
        return table.row_count
    return min((table.label.value_counts or {}).values())


def _create_predefined_folds(table: Table, fold_count: int) -> Folds:
    fold_column, value_range = table.input_spec.roles["fold"], table.statistics.role_ranges["fold"]
    low, high = value_range.low[0], value_range.high[0]
    non_integer_count = table.role_batches.sum(
        lambda batch: np.count_nonzero(batch.roles["fold"] % 1)
    )
    if non_integer_count or low < 0 or high >= fold_count:
        invalid_value = "non-integers" if non_integer_count else f"{low if low < 0 else high:g}"
        raise ValueError(
            f"foldCol={fold_column!r} holds {invalid_value}, but numFolds={fold_count} requires "
            "integers "
            f"from 0 to {fold_count - 1}. Renumber the folds, or set numFolds to match."
        )
    return Folds.from_fold_column(fold_count)


def _create_holdout_folds(table: Table) -> Folds:
    value_range = table.statistics.role_ranges["validation"]
    if value_range.is_constant[0]:
        raise ValueError(
            f"validationIndicatorCol={table.input_spec.roles['validation']!r} is "
            f"{bool(value_range.low[0])} in every row. "
            "Set it to true for validation rows and to false for training rows."
        )
    return Folds.from_validation_column()


def _create_time_folds(
    table: Table, fold_count: int, jackknife_group_count: int, hint: str
) -> Folds:
    times = table.sample.roles["time"]
    if (distinct_count := len(np.unique(times))) <= fold_count:
        raise ValueError(
            f"timeCol={table.input_spec.roles['time']!r} has {distinct_count} distinct times, but "
            f"{fold_count} folds require at least {fold_count + 1}. "
            f"Use a higher-resolution timeCol{hint}."
        )
    return Folds.from_times(fold_count, times, jackknife_group_count)


def _check_folds(
    table: Table,
    folds: Folds,
    row_counts: Ints,
    classes: Floats | None,
    needs_all_classes: bool,
    hint: str,
) -> None:
    """Reject folds that are empty or lack a required class. ``row_counts`` is parts x classes."""
    roles = table.input_spec.roles
    role_clause = next(
        (f" by {r}Col={roles[r]!r}" for r in ("fold", "time", "group") if r in roles), ""
    )
    prefix = f"Split{role_clause} into {folds.fold_count} folds"
    if "validation" in roles:
        prefix, hint = f"Split by validationIndicatorCol={roles['validation']!r}", ", or change it"
    elif not role_clause and table.duplicate_model:
        prefix += " and with duplicate rows in the same fold"
    if not row_counts.any(axis=1).all():
        raise ValueError(f"{prefix}, a fold has no rows. Fit on more data{hint}.")
    if classes is None:
        return
    has_one_training_class = ((folds.training_mask @ row_counts > 0).sum(axis=1) < 2).any()
    if has_one_training_class or (
        needs_all_classes and not row_counts[folds.validation_part_ids].all()
    ):
        raise ValueError(
            f"{prefix}, a fold is {'trained' if has_one_training_class else 'scored'} on only one "
            f"class of labelCol={roles['label']!r}. "
            f"Of its classes, the rarest has {row_counts.sum(axis=0).min():,} rows. "
            f"Fit on more rows of that class{hint}."
        )

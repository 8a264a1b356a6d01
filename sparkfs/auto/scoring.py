"""Creates the folds and scorers of SequentialFeatureSelector for the screened candidates."""

import math
from dataclasses import dataclass, replace

import numpy as np
from pyspark.ml.evaluation import BinaryClassificationEvaluator

from sparkfs._data.masking import mask_identifiers
from sparkfs._data.table import Table
from sparkfs._encoding.assembler import Assembler
from sparkfs._encoding.encoder import learn_encodings
from sparkfs._estimators.slot_params import resolve_slot_params, select_slots
from sparkfs._estimators.spec import EstimatorSpec
from sparkfs._validation.folds import Folds, count_rows_by_cell
from sparkfs.auto.screening import Screening
from sparkfs.sequential.config import SearchConfig
from sparkfs.sequential.folds import create_folds
from sparkfs.sequential.scorers.base import ScorerFactory
from sparkfs.sequential.scorers.factory import create_scorer_factory
from sparkfs.sequential.search import StoppingCriterion

HOLDOUT_ROLE = "holdout"
_FOLD_COUNT = 3


@dataclass(frozen=True)
class Split:
    """A table, and the folds on which its subsets are scored."""

    table: Table
    folds: Folds
    is_holdout: bool = False


def create_splits(table: Table, spec: EstimatorSpec) -> tuple[Split, Split | None]:
    """Return the cross-validation of the training rows, and the holdout if ``table`` has one."""
    holdout = None
    if HOLDOUT_ROLE in table.input_spec.roles:
        holdout = Split(table, Folds.from_validation_column(HOLDOUT_ROLE), is_holdout=True)
        _check_holdout(holdout, spec)
        table = table.filter_rows(lambda batch: batch.roles[HOLDOUT_ROLE] == 0, table.context)
    return _create_cross_validation(table, spec), holdout


def merge_duplicate_rows(split: Split, screening: Screening, spec: EstimatorSpec) -> Split:
    """Return ``split`` with the rows that differ only in an id in the same fold."""
    table = mask_identifiers(split.table, screening.list_names("identifier"))
    return split if table is split.table else _create_cross_validation(table, spec)


def _create_cross_validation(table: Table, spec: EstimatorSpec) -> Split:
    folds = create_folds(table, spec, _FOLD_COUNT, use_jackknife=True, is_configurable=False)
    return Split(table, folds)


def create_factory(
    split: Split, screening: Screening, spec: EstimatorSpec, encoding_params: tuple[str, str]
) -> ScorerFactory:
    """Create the factory that scores subsets of the remaining candidates of ``screening``.

    ``encoding_params`` are the categoricalEncoding and handleInvalid of the estimator's input.
    """
    table, input_spec, indices = split.table, split.table.input_spec, screening.remaining_indices
    needs_medians = encoding_params[1] == "impute"
    encodings = learn_encodings(
        table, input_spec.candidates, input_spec.is_vector_input, needs_medians
    )
    assembler = Assembler(encodings, *encoding_params)
    # The estimator's positional Params refer to the slots of all candidates.
    spec = resolve_slot_params(spec.apply_seed(table.seed), input_spec, assembler)
    if len(indices) < len(encodings):
        spec = select_slots(spec, assembler.get_slot_indices(indices))
        assembler = replace(assembler, encodings=[encodings[i] for i in indices])
        table = table.select_subset(indices)
    groups = table.input_spec.feature_groups
    config = SearchConfig(
        len(groups),
        frozenset(groups.find_required_ids(screening.get_remaining_required())),
        # The criterion only estimates the cost. No candidate is eliminated on a holdout.
        StoppingCriterion(len(groups) if split.is_holdout else None, min_gain=-math.inf),
        direction="recursive",
        is_configurable=False,
    )
    return create_scorer_factory(table, spec, split.folds, assembler, config, 0)


def _check_holdout(holdout: Split, spec: EstimatorSpec) -> None:
    if not isinstance(spec.evaluator, BinaryClassificationEvaluator):
        return
    label = holdout.table.label
    row_counts = count_rows_by_cell(holdout.table.role_batches, holdout.folds, label.classes)
    if np.count_nonzero(row_counts[1]) < 2:
        raise ValueError(
            f"The held-out rows have only one class of labelCol={label.column.name!r}, so "
            f"{spec.metric_name} is undefined on them. Increase holdoutFraction, or unset it."
        )

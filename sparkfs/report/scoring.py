"""Scores a selection on the test rows: with the user's estimator, or else the reference GBT."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from sparkfs._data.input_spec import InputSpec
from sparkfs._data.table import run_on_table
from sparkfs._log import warn
from sparkfs._spark.context import FitContext
from sparkfs._spark.errors import SPARK_ERRORS
from sparkfs.report import holdout
from sparkfs.report.estimator_scores import EstimatorHoldout, prepare_input_spec
from sparkfs.report.holdout_scores import HeldOutScores, HoldoutScoringError
from sparkfs.report.page import ReportData
from sparkfs.report.pipeline_summary import list_unusable_candidates
from sparkfs.report.replay import CandidateFrame
from sparkfs.report.scored_model import ScoredModel
from sparkfs.report.split import HoldoutSplit

MAX_SCORED_SLOTS = 20_000


def compute_holdout_scores(
    context: FitContext,
    splits: Mapping[str, CandidateFrame],
    data: ReportData,
    model: ScoredModel | None,
) -> HeldOutScores | str:
    """Return the scores, or a message that explains their absence.

    A selector's estimator may fail on candidates that an earlier stage dropped. The reference GBT
    then replaces it, with a warning. The error of an explicit estimator is raised.
    """
    decisions, labels, train = data.decisions, data.label_summaries, splits["Training"]
    is_candidate = np.isin(train.feature_names, decisions.index)
    is_selected = np.isin(train.feature_names, decisions.index[decisions["selected"]])
    if not is_selected.any():
        return "Nothing was selected."
    if len(is_selected) > MAX_SCORED_SLOTS:
        return f"At most {MAX_SCORED_SLOTS:,} candidates are scored, not {len(is_selected):,}."
    for split_name, label in labels.items():
        if len(label.value_counts) < 2:
            return f"The label has fewer than two values in the {split_name.lower()} rows."
    input_spec, label = train.to_input_spec(splits["Test"], data.timeline), labels["Training"]
    period_count = len(data.timeline.periods) if data.timeline else 0

    def score_split(
        spec: InputSpec,
        score: Callable[[HoldoutSplit], HeldOutScores],
        omitted_names: Sequence[str] = (),
    ) -> HeldOutScores:
        is_kept = ~np.isin(train.feature_names, omitted_names)
        masks = is_candidate[is_kept], is_selected[is_kept]
        return run_on_table(
            context, spec, lambda table: score(HoldoutSplit(table, *masks, period_count))
        )

    def score_estimator(model: ScoredModel) -> HeldOutScores:
        spec = model.create_spec(train.roles["label"], len(label.value_counts))
        context.progress.report_status(f"computing {spec.metric_name} on the test rows")
        # The levels of an id or a date would overfit, and so exaggerate the selection's gain.
        string_names = {column.name for column in input_spec.columns if column.kind == "text"}
        names = [name for name in list_unusable_candidates(decisions) if name in string_names]
        rows = prepare_input_spec(input_spec, spec, list(labels.values()), names)
        scores = score_split(
            rows, lambda s: EstimatorHoldout(s, rows, model, spec).compute_scores(), names
        )
        return replace(scores, omitted_names=names)

    reason = ""
    try:
        if model is not None:
            try:
                return score_estimator(model)
            except (*SPARK_ERRORS, TypeError, ValueError) as error:
                if model.is_explicit:
                    raise
                cause = str(getattr(error, "java_exception", error)).partition("\n")[0]
                reason = (
                    "The report scores its reference GBT, because the selector's estimator failed "
                    f"on all candidates or on the test rows: {cause}"
                )
                warn(reason)
        context.progress.report_status("scoring the reference GBT on the test rows")
        scores = score_split(input_spec, lambda s: holdout.score_holdout(s, label.is_categorical))
    except HoldoutScoringError as error:
        return str(error)
    return replace(scores, fallback_reason=reason)

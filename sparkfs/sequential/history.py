"""Build a search's history table, report columns and progress messages."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sparkfs._base.reasons import Reason
from sparkfs._log import format_count, format_names
from sparkfs.sequential.cost_search import CostSearch
from sparkfs.sequential.importances import IMPORTANCE_COLUMNS, compute_importances
from sparkfs.sequential.rfe import RecursiveElimination
from sparkfs.sequential.search import Step, SubsetSearch
from sparkfs.sequential.stepwise import StepwiseSearch

_ACTION_NAMES = {True: "add", False: "remove"}


class _FeatureReportRow(NamedTuple):
    reason: Reason
    step: float
    """The index of the step that added or removed the candidate, or NaN."""

    score: float
    row_count: float | None = None
    """The number of held-out rows on which ``score`` was computed, or None for all rows."""


def describe_step(step: Step, candidate_names: list[str], metric_name: str) -> str:
    moved_names = format_names(
        [candidate_names[candidate] for candidate in step.moved_indices], max_count=3
    )
    verb = "added" if step.is_addition else "removed"
    size_text = format_count(len(step.subset), "candidate")
    return f"{verb} {moved_names}, {metric_name} {step.score:.6g} with {size_text}"


def format_resume_hint(
    search: SubsetSearch, candidate_names: list[str], is_additive: bool, is_vector_input: bool
) -> str | None:
    """Format how to resume an interrupted search. Return None if there is no step to resume."""
    resume_step = search.resume_step
    if resume_step is None or resume_step is search.steps[0]:
        return None
    subset_names = [candidate_names[candidate] for candidate in sorted(resume_step.subset)]
    if is_additive:
        hint = f"set keepCols={subset_names}"
    else:
        hint = (
            f"fit on just the slots {subset_names}"
            if is_vector_input
            else f"set inputCols={subset_names}"
        )
    step_index = search.steps.index(resume_step)
    return f"The search was interrupted after step {step_index}. To resume, {hint}."


def build_details(
    search: SubsetSearch,
    selected_index: int,
    candidate_names: list[str],
    cost_search: CostSearch | None,
) -> dict[str, Any]:
    """Return a Model's ``history`` and ``selectedStep``, and with costs what it plots."""
    steps = search.steps + (cost_search.steps if cost_search else [])
    rows = [
        {
            "step": step_index,
            "action": _ACTION_NAMES[step.is_addition] if step.moved_indices else "start",
            "feature": ", ".join(
                candidate_names[candidate]
                for candidate in step.moved_indices or sorted(step.subset if step_index else ())
            ),
            "size": len(step.subset),
            "score": step.score,
            "foldScores": step.fold_scores.tolist(),
        }
        for step_index, step in enumerate(steps)
    ]
    history = pd.DataFrame(rows).astype({"action": object, "feature": object})
    details: dict[str, Any] = {"selectedStep": selected_index}
    if cost_search:
        compute_total = cost_search.costs.compute_total
        history["cost"] = [compute_total(step.subset) for step in steps]
        additions = pd.DataFrame(
            [
                (candidate_names[candidate], compute_total(step.subset), step.score)
                for candidate, step in cost_search.additions.items()
            ],
            columns=["feature", "cost", "score"],
        )
        details = {
            "selectedStep": len(steps) - 1,
            "additions": additions,
            "isLargerBetter": search.sign > 0,
        }
    if not isinstance(search, RecursiveElimination):
        history = history.drop(index=0, columns="size").reset_index(drop=True)
    return {"history": history} | details


def build_report(
    search: StepwiseSearch | RecursiveElimination,
    selected_index: int,
    candidate_names: list[str],
    metric_name: str,
    row_count: int,
    cost_search: CostSearch | None,
) -> pd.DataFrame:
    """Build one row per candidate, with its ``reason`` and the columns that ``report()`` adds."""
    order = search.rank_candidates(selected_index)
    if cost_search:
        order.sort(key=lambda candidate: candidate not in cost_search.steps[-1].subset)
    ranks = np.argsort(order) + 1
    step_indices = {
        c: i
        for i, step in enumerate(search.steps[: selected_index + 1])
        for c in step.moved_indices
    }
    if isinstance(search, RecursiveElimination):
        report_rows = [
            _explain_removal(search, step_indices[c], c, candidate_names, metric_name)
            if c in step_indices
            else _explain_selection(search, selected_index, ranks[c])
            for c in range(search.candidate_count)
        ]
    else:
        report_rows = [
            _explain_moved_feature(search, selected_index, step_indices[c], c, metric_name)
            if c in step_indices
            else _explain_unmoved_feature(search, selected_index, c, metric_name)
            for c in range(search.candidate_count)
        ]
    if cost_search:
        for candidate in {c for step in cost_search.steps for c in step.moved_indices}:
            report_rows[candidate] = _explain_cost_move(cost_search, candidate, metric_name)
    report = pd.DataFrame(report_rows).astype({"step": float, "row_count": float})
    report.insert(1, "rank", ranks)
    row_counts = report.pop("row_count").fillna(row_count)
    report["rowsScored"] = row_counts.where(report["score"].notna())
    report[IMPORTANCE_COLUMNS] = compute_importances(search, selected_index)
    if cost_search:
        report["cost"] = cost_search.costs.values
        scores = {candidate: step.score for candidate, step in cost_search.additions.items()}
        report["scoreIfAdded"] = pd.Series(scores, dtype=float)
    return report


def _explain_cost_move(search: CostSearch, candidate: int, metric_name: str) -> _FeatureReportRow:
    """Explain the last step of ``search`` that added or removed ``candidate``."""
    index = max(i for i, step in enumerate(search.steps) if candidate in step.moved_indices)
    step, last_step, costs = search.steps[index], search.steps[-1], search.costs
    step_index, cost = len(search.search.steps) + index, costs.values[candidate]
    if step.is_addition:
        change = _format_score_change(search.steps[index - 1], step)
        text = (
            f"Added at step {step_index} for a cost of {cost:g}, changing {metric_name} {change}."
        )
        return _FeatureReportRow(Reason("added", text), step_index, step.score)
    restored_step = search.additions[candidate]
    effect = (
        f"Adding it would change {metric_name} {_format_score_change(last_step, restored_step)}"
    )
    if costs.is_affordable(restored_step.subset):
        text = f"Removed at step {step_index} as unnecessary, with a cost of {cost:g}. {effect}."
        return _FeatureReportRow(Reason("removed", text), step_index, step.score)
    text = (
        f"Removed at step {step_index} to meet the budget of {costs.budget:g}. {effect}, for a "
        f"total cost of {costs.compute_total(restored_step.subset):g}."
    )
    return _FeatureReportRow(Reason("overBudget", text), step_index, step.score)


def _explain_moved_feature(
    search: StepwiseSearch, selected_index: int, step_index: int, candidate: int, metric_name: str
) -> _FeatureReportRow:
    previous_step, current_step = search.steps[step_index - 1], search.steps[step_index]
    text = (
        f"{'Added' if current_step.is_addition else 'Removed'} at step {step_index}, "
        f"changing {metric_name} {_format_score_change(previous_step, current_step)}."
        f"{_describe_gain_test(search, selected_index, candidate)}"
    )
    reason = Reason("added" if current_step.is_addition else "removed", text)
    return _FeatureReportRow(reason, step_index, current_step.score)


def _explain_unmoved_feature(
    search: StepwiseSearch, selected_index: int, candidate: int, metric_name: str
) -> _FeatureReportRow:
    trials = [
        trial
        for trial in search.trials.get(candidate, [])
        if trial.step_index <= selected_index + 1
    ]
    is_selected = candidate in search.steps[selected_index].subset
    verb, action = ("Kept", "removing") if is_selected else ("Not selected", "adding")
    if not trials:
        reason = Reason("notEvaluated", f"{verb}: the search ended before it was evaluated.")
        return _FeatureReportRow(reason, np.nan, np.nan)
    step_index, score, has_alternatives, elimination = trials[-1]
    prefix = f"{verb}: {action} it at step {step_index} gave {metric_name} {score:.6g}"
    if elimination:
        outcome = (
            f" on {elimination.row_count:,} held-out rows, significantly worse than the best "
            f"move ({elimination.best_score:.6g})"
        )
    elif has_alternatives and step_index <= selected_index:
        outcome = ", and other moves ranked higher"
    else:
        outcome = f", versus {search.steps[step_index - 1].score:.6g} before, an insufficient gain"
    text = f"{prefix}{outcome}.{_describe_gain_test(search, selected_index, candidate)}"
    reason = Reason("notRemoved" if is_selected else "notAdded", text)
    return _FeatureReportRow(reason, np.nan, score, elimination.row_count if elimination else None)


def _explain_removal(
    search: RecursiveElimination,
    step_index: int,
    candidate: int,
    candidate_names: list[str],
    metric_name: str,
) -> _FeatureReportRow:
    previous_step, current_step = search.steps[step_index - 1], search.steps[step_index]
    quantifier = (
        f"one of the {len(current_step.moved_indices):,}"
        if len(current_step.moved_indices) > 1
        else "the"
    )
    text = (
        f"Removed at step {step_index}, as {quantifier} least important of the "
        f"{len(previous_step.subset):,} remaining, "
        f"changing {metric_name} {_format_score_change(previous_step, current_step)}."
    )
    surrogate_index = search.importances[previous_step.subset].surrogate_indices.get(candidate)
    if surrogate_index is not None and surrogate_index in current_step.subset:
        text += f" It is highly correlated with {candidate_names[surrogate_index]!r}."
    return _FeatureReportRow(Reason("removed", text), step_index, current_step.score)


def _explain_selection(
    search: RecursiveElimination, selected_index: int, rank: int
) -> _FeatureReportRow:
    text = f"Kept: rank {rank:,} of {search.candidate_count:,}."
    return _FeatureReportRow(Reason("topRanked", text), np.nan, search.steps[selected_index].score)


def _format_score_change(previous_step: Step, current_step: Step) -> str:
    return (
        "" if np.isnan(previous_step.score) else f"from {previous_step.score:.6g} "
    ) + f"to {current_step.score:.6g}"


def _describe_gain_test(search: StepwiseSearch, selected_index: int, candidate: int) -> str:
    """Describe the `GainTest` that decided ``candidate``, if any, with a leading space."""
    subset = search.steps[selected_index].subset
    if candidate in subset:
        # A backward search stops before it reaches the more important candidates.
        accepted_tests = [test for test in search.gain_tests if test.is_accepted]
        tests = [test for test in accepted_tests if candidate in test.added_indices][
            -1:
        ] or accepted_tests[-1:]
    else:
        tests = [test for test in search.gain_tests if test.smaller_step.subset == subset][:1]
    if not tests:
        return ""
    (test,) = tests
    if candidate not in test.added_indices:
        subject = (
            "The weakest selected candidate"
            if candidate in subset
            else "The best unselected candidate"
        )
    elif other_count := len(test.added_indices) - 1:
        subject = f"Together with {other_count} more, it"
    else:
        subject = "It"
    gain, min_gain = test.comparison.gain, test.comparison.required_gain
    if test.is_relevant:
        return f" {subject} gained {gain:.3g}, and passed Boruta's test."
    return f" {subject} gained {gain:.3g}; the significance threshold is {min_gain:.3g}."

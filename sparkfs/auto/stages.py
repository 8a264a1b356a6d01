"""Runs AutoSelector's stages on one table, and merges their decisions into one result."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from sparkfs._base.selection import SelectionResult
from sparkfs._data.feature_groups import FeatureGroups
from sparkfs._data.table import Table
from sparkfs._estimators.spec import EstimatorSpec
from sparkfs._log import format_count
from sparkfs._validation.paired_test import PairedTest
from sparkfs._validation.scorer import Moves, Subset
from sparkfs.auto.scoring import create_factory, create_splits, merge_duplicate_rows
from sparkfs.auto.screening import Screening, screen_candidates
from sparkfs.auto.search import ToleranceSearch
from sparkfs.boruta.selector import BorutaSelector
from sparkfs.sequential import history
from sparkfs.sequential.cost_search import Costs, CostSearch
from sparkfs.sequential.importances import IMPORTANCE_COLUMNS
from sparkfs.sequential.scorers.base import ScorerFactory
from sparkfs.sequential.scorers.default_model import DefaultModelFactory
from sparkfs.sequential.scorers.ranking import create_ranker

_BORUTA_ROUND_COUNT = 30
"""Further rounds decide only borderline candidates, which the elimination evaluates anyway."""

_BORUTA_FLAGS = ("likelyLeak", "repeatsByEntity")


@dataclass(frozen=True)
class StageConfig:
    estimator_spec: EstimatorSpec
    encoding_params: tuple[str, str]
    """The categoricalEncoding and handleInvalid of the estimator's input."""

    max_loss_fraction: float
    max_size: int | None
    has_inferred_columns: bool
    costs: Costs | None


def run_stages(table: Table, required_indices: list[int], config: StageConfig) -> SelectionResult:
    """Screen the candidates, test their relevance and eliminate them, without held-out rows."""
    spec = config.estimator_spec
    # Folds come first, so that a label or a time that cannot be split fails before any costly step.
    training, holdout = create_splits(table, spec)
    all_groups = table.input_spec.feature_groups
    group_costs = np.ones(len(all_groups)) if config.costs is None else config.costs.values
    screening = screen_candidates(
        training.table, required_indices, config.has_inferred_columns, group_costs[all_groups.ids]
    )
    if not screening.remaining_indices:
        return _create_empty_result(screening, spec.metric_name)

    training = merge_duplicate_rows(training, screening, spec)
    factory = create_factory(training, screening, spec, config.encoding_params)
    label_type = "categorical" if spec.is_classification else "continuous"
    boruta = BorutaSelector(labelType=label_type, maxIter=_BORUTA_ROUND_COUNT, seed=table.seed)
    relevance = boruta._select_features(factory.table, screening.get_remaining_required())
    table.context.progress.report_status(
        f"ranking {format_count(len(factory.groups), 'candidate')}"
    )
    search = _create_search(
        factory, frozenset(factory.groups.ids[relevance.is_selected].tolist()), config
    )
    selected_index = search.run_to_tolerance()
    cost_search = None
    if config.costs is not None:
        group_ids = list(dict.fromkeys(all_groups.ids[screening.remaining_indices].tolist()))
        costs = replace(config.costs, values=config.costs.values[group_ids])
        cost_search = search.run_cost_search(selected_index, costs)

    steps = search.steps[0], cost_search.steps[-1] if cost_search else search.steps[selected_index]
    scores = np.array([step.score for step in steps])
    if holdout is not None:
        if isinstance(factory, DefaultModelFactory):
            spec = factory.estimator_spec  # It has the capacity that the training rows chose.
        scorer = create_factory(holdout, screening, spec, config.encoding_params).create_scorer()
        scores = scorer.score([Moves(step.subset) for step in steps])[:, 0]
    report, details = _merge_decisions(
        screening, factory.groups, relevance, search, selected_index, cost_search, spec.metric_name
    )
    if config.costs is not None:
        report["cost"] = config.costs.values[all_groups.ids]
    members = factory.groups.list_members(steps[1].subset)
    is_selected = report.index.isin([screening.remaining_indices[i] for i in members])
    details |= screening.details | {"metric": spec.metric_name, "scores": scores}
    return SelectionResult(is_selected, report.pop("reason").tolist(), dict(report), details)


def _create_search(
    factory: ScorerFactory, relevant_indices: Subset, config: StageConfig
) -> ToleranceSearch:
    spec, table = factory.estimator_spec, factory.table
    names = factory.groups.names
    if isinstance(factory, DefaultModelFactory):
        scorer = factory.create_tuned_scorer(relevant_indices or frozenset(range(len(names))))
    else:
        scorer = factory.create_scorer()
    return ToleranceSearch(
        scorer,
        len(names),
        factory.config.required_indices,
        spec.sign,
        PairedTest(factory.folds, spec.has_smooth_score, spec.has_loss_metric),
        factory.config.drop_fraction,
        create_ranker(factory, scorer),
        relevant_indices,
        config.max_loss_fraction,
        config.max_size,
        tolerance=factory.tolerance,
        on_step=lambda step: table.context.progress.report_status(
            history.describe_step(step, names, spec.metric_name)
        ),
    )


def _merge_decisions(
    screening: Screening,
    groups: FeatureGroups,
    relevance: SelectionResult,
    search: ToleranceSearch,
    selected_index: int,
    cost_search: CostSearch | None,
    metric_name: str,
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Return the report and details. ``relevance`` is by remaining candidate, searches by group."""
    report, indices = _create_report(screening, len(groups)), screening.remaining_indices
    names = groups.names
    search_report = history.build_report(search, selected_index, names, metric_name, 0, cost_search)
    search_report = search_report.take(groups.ids).reset_index(drop=True)
    is_rejected = ~relevance.is_selected & (not search.has_rejected_path)
    report.loc[indices, "stage"] = np.where(is_rejected, "boruta", "elimination")
    reasons = search_report["reason"].mask(is_rejected, pd.Series(relevance.reasons))
    report.loc[indices, "reason"] = reasons.to_numpy()
    for name in ("rank", *IMPORTANCE_COLUMNS):
        report.loc[indices, name] = search_report[name].to_numpy()
    for flag in _BORUTA_FLAGS:
        report.loc[indices, flag] = relevance.statistics[flag]
    details = history.build_details(search, selected_index, names, cost_search)
    if cost_search:
        report.loc[indices, "scoreIfAdded"] = search_report["scoreIfAdded"].to_numpy()
    else:
        details["history"] = details["history"].drop(columns=["action", "feature"])
    return report, details


def _create_empty_result(screening: Screening, metric_name: str) -> SelectionResult:
    """Return the result for candidates that were all screened out."""
    report = _create_report(screening, 0)
    details = screening.details | {
        "history": pd.DataFrame({"step": [0], "size": 0, "score": np.nan, "foldScores": [[]]}),
        "selectedStep": 0,
        "metric": metric_name,
        "scores": np.full(2, np.nan),
    }
    is_selected = np.zeros(len(report), dtype=bool)
    return SelectionResult(is_selected, report.pop("reason").tolist(), dict(report), details)


def _create_report(screening: Screening, group_count: int) -> pd.DataFrame:
    """Create a row for each candidate. Those that were screened out rank last, in input order."""
    candidate_count = len(screening.table.input_spec.candidates)
    rows = [screening.decisions.get(index, (None, None)) for index in range(candidate_count)]
    report = pd.DataFrame(rows, columns=["stage", "reason"], dtype=object)
    report["rank"] = group_count + report["stage"].notna().cumsum()
    report[IMPORTANCE_COLUMNS] = np.nan
    return report.assign(**dict.fromkeys(_BORUTA_FLAGS, False))

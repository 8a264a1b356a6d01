"""Build a search from its `SearchConfig` and `ScorerFactory`."""

from collections.abc import Callable
from functools import partial

import numpy as np

from sparkfs._estimators.param_support import SPARK_ENGINE
from sparkfs._estimators.spec import EstimatorSpec
from sparkfs._log import logger, warn
from sparkfs._spark.errors import SPARK_ERRORS
from sparkfs._validation.paired_test import PairedTest
from sparkfs._validation.scorer import Moves, Scorer, Subset
from sparkfs.sequential.config import SearchConfig
from sparkfs.sequential.cost_search import CostSearch
from sparkfs.sequential.race_factory import create_race, create_skipper
from sparkfs.sequential.rfe import RecursiveElimination
from sparkfs.sequential.scorers.base import ScorerFactory
from sparkfs.sequential.scorers.ranking import create_ranker
from sparkfs.sequential.search import Step, StoppingCriterion, SubsetSearch
from sparkfs.sequential.stepwise import StepwiseSearch


def prepare_search(
    factory: ScorerFactory,
    on_step: Callable[[Step], None],
    find_relevant_indices: Callable[[], Subset],
) -> tuple[StepwiseSearch | RecursiveElimination, Callable[[], int]]:
    """Return the search for ``factory.config``, and a function that runs it.

    That function returns the selected index in ``steps``. ``on_step`` receives each accepted step.
    ``find_relevant_indices`` runs Boruta's test, and is called at most once.
    """
    config, estimator_spec = factory.config, factory.estimator_spec
    scorer, race = create_race(factory)
    paired_test = PairedTest(
        factory.folds, estimator_spec.has_smooth_score, estimator_spec.has_loss_metric
    )
    common_args = (
        scorer,
        config.candidate_count,
        config.required_indices,
        estimator_spec.sign,
        paired_test,
    )
    search: StepwiseSearch | RecursiveElimination
    if config.direction == "recursive":
        ranker = create_ranker(factory, scorer)
        search = RecursiveElimination(*common_args, config.drop_fraction, ranker)
        run_search = partial(search.run, config.criterion)
    else:
        search = StepwiseSearch(
            *common_args,
            race,
            create_skipper(config, race),
            can_skip_empty_subset=factory.engine == SPARK_ENGINE,
        )
        if config.direction == "ranked":
            run_search = partial(search.run_ranked, config.is_descending, config.criterion)
        else:
            run_search = partial(
                search.run_stepwise, config.is_additive, config.is_floating, config.criterion
            )
    search.tolerance, search.find_relevant_indices = factory.tolerance, find_relevant_indices
    search.score_baseline = partial(_score_baseline, scorer, config.required_indices)
    search.on_step, search.on_tie = on_step, partial(_warn_tie, estimator_spec)
    return search, run_search


def run_cost_search(
    search: SubsetSearch, selected_index: int, config: SearchConfig
) -> CostSearch | None:
    """Refine the result of the finished ``search``. Return None if ``config`` has no costs."""
    if config.costs is None:
        return None
    if (min_gain := config.criterion.min_gain) is not None:
        # For removals, minImprovement is the negated gain that justifies keeping a candidate.
        min_gain = max(min_gain if config.is_additive else -min_gain, 0.0)
    criterion = StoppingCriterion(config.criterion.subset_size, min_gain)
    all_indices = frozenset(range(config.candidate_count))
    cost_search = CostSearch(search, selected_index, config.costs, criterion, all_indices, min_gain)
    cost_search.run()
    return cost_search


def _score_baseline(scorer: Scorer, required_indices: Subset) -> float:
    """Score ``required_indices``. Return NaN if the fit fails, as PCA does on too few slots."""
    try:
        return float(scorer.score([Moves(required_indices)]).mean())
    except SPARK_ERRORS as error:
        logger.debug("The default stopping criterion has no baseline score: %s", error)
        return np.nan


def _warn_tie(estimator_spec: EstimatorSpec) -> None:
    warn(
        f"All candidates tie on {estimator_spec.metric_name}, so they are ordered as in the input. "
        "For an imbalanced label, use a metric of probabilities, such as areaUnderPR or logLoss."
    )

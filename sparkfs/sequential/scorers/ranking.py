"""Chooses the `Ranker` of a recursive elimination."""

from dataclasses import replace
from typing import cast

import numpy as np
from pyspark.ml import Pipeline
from pyspark.ml.evaluation import Evaluator
from pyspark.ml.feature import (
    MaxAbsScaler,
    MinMaxScaler,
    RobustScaler,
    StandardScaler,
    StringIndexer,
    StringIndexerModel,
)
from pyspark.ml.tuning import CrossValidator, TrainValidationSplit

from sparkfs._core.arrays import compute_offsets
from sparkfs._data.batch import Batch
from sparkfs._estimators.param_support import UnsupportedEstimatorError
from sparkfs._estimators.slot_params import find_slot_params
from sparkfs._estimators.spec import LINEAR_MODELS, walk_stages
from sparkfs._models.linear.families import Binomial, Family, GlmFamily, Multinomial
from sparkfs._models.linear.glm import GlmScorer, estimate_step_bytes
from sparkfs._models.linear.links import LINKS
from sparkfs._models.linear.penalty import Objective
from sparkfs._models.linear.scorer import PILOT_SAMPLE_SIZE, LinearProblem, LinearScorer
from sparkfs._spark.memory import get_memory_limit
from sparkfs._validation.folds import get_class_indices
from sparkfs._validation.metrics import LogLoss, Metric, RegressionMetric
from sparkfs._validation.scorer import Scorer, ShufflingScorer
from sparkfs.sequential.folds import find_classes
from sparkfs.sequential.rankers import CORRELATION_SAMPLE_SIZE, Ranker, RefitRanker, ShuffleRanker
from sparkfs.sequential.scorers.base import ScorerFactory
from sparkfs.sequential.scorers.factory import create_fast_factory
from sparkfs.sequential.scorers.linear import LinearFactory
from sparkfs.sequential.scorers.mllib import MLlibScorer

_LINEAR_STAGE_TYPES = (
    *LINEAR_MODELS,
    *(Pipeline, CrossValidator, TrainValidationSplit, Evaluator, StringIndexer, StringIndexerModel),
    *(StandardScaler, MinMaxScaler, MaxAbsScaler, RobustScaler),
)
"""An estimator with only these stage types is linear in the candidates."""


def create_ranker(factory: ScorerFactory, scorer: Scorer) -> Ranker:
    """Return a `RefitRanker` for a linear model whose refits fit in memory, or a `ShuffleRanker`.

    ``scorer`` is the search's scorer, from ``factory.create_scorer``.
    """
    sign = factory.estimator_spec.sign
    if isinstance(scorer, LinearScorer):
        return RefitRanker(scorer, sign, scorer)
    if refit_ranker := _create_proxy_ranker(factory, scorer):
        return refit_ranker
    slot_ids = factory.groups.slot_ids
    slot_starts = compute_offsets(np.bincount(slot_ids))
    sample = factory.sample_values(CORRELATION_SAMPLE_SIZE)[:, np.argsort(slot_ids, kind="stable")]
    if isinstance(scorer, MLlibScorer):
        return ShuffleRanker(scorer, sign, sample, slot_starts, scorer.compute_model_importances)
    return ShuffleRanker(cast(ShufflingScorer, scorer), sign, sample, slot_starts)


def _create_proxy_ranker(factory: ScorerFactory, scorer: Scorer) -> RefitRanker | None:
    """Return a ranker with a fast scorer, or None if the model is nonlinear or exceeds the memory.

    An `MLlibScorer` would need one fit per candidate, so the ranker uses the estimator's fast
    scorer if it has one, or else unregularized least squares or logistic regression.
    """
    estimator_spec = factory.estimator_spec
    if not all(isinstance(s, _LINEAR_STAGE_TYPES) for s in walk_stages(estimator_spec.estimator)):
        return None
    try:
        linear_factory = cast(LinearFactory, create_fast_factory(factory))
    except UnsupportedEstimatorError:
        # An unconstrained model would keep candidates that the coefficient bounds exclude.
        return (
            None
            if find_slot_params(estimator_spec)
            else _create_unpenalized_ranker(factory, scorer)
        )
    if linear_factory.estimate_driver_bytes() > get_memory_limit():
        return None
    return RefitRanker(linear_factory.create_scorer(), estimator_spec.sign, scorer)


def _create_unpenalized_ranker(factory: ScorerFactory, scorer: Scorer) -> RefitRanker | None:
    table, design, folds = factory.table, factory.design, factory.folds
    batches, classes = table.batches, find_classes(table, factory.estimator_spec)
    family: Family = GlmFamily(0.0, LINKS["identity"])
    metric: Metric = RegressionMetric("mse")
    if classes is not None:

        def index_label(batch: Batch) -> Batch:
            return replace(
                batch, roles=batch.roles | {"label": 1.0 * get_class_indices(batch, classes)}
            )

        family = Binomial() if len(classes) == 2 else Multinomial(len(classes))
        batches, metric = batches.map(index_label), LogLoss("logLoss")
    subset = frozenset(range(design.candidate_count))
    step_bytes = estimate_step_bytes(design, family.margin_count, folds.fold_count, subset)
    if step_bytes > get_memory_limit():
        return None
    center = float(table.statistics.role_ranges["label"].offset[0]) if classes is None else 0.0
    data_args = batches, table.row_count, center, lambda: factory.sample_values(PILOT_SAMPLE_SIZE)
    problem = LinearProblem(design, folds, family, Objective("l-bfgs"), metric, *data_args)
    return RefitRanker(GlmScorer(problem), sign=-1, search_scorer=scorer, has_search_metric=False)

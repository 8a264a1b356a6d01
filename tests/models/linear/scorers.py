"""Linear scorers on a batch in memory."""

from dataclasses import replace

import numpy as np

from sparkfs._core.collection import DriverCollection
from sparkfs._data.batch import Batch
from sparkfs._models.linear.design import DesignLayout
from sparkfs._models.linear.families import GlmFamily
from sparkfs._models.linear.glm import GlmScorer
from sparkfs._models.linear.least_squares import LeastSquaresScorer, MomentAggregator
from sparkfs._models.linear.links import LINKS
from sparkfs._models.linear.penalty import Objective
from sparkfs._models.linear.scorer import PILOT_SAMPLE_SIZE, LinearProblem
from sparkfs._validation.folds import Folds

FOLDS = replace(Folds.from_fold_column(3), jackknife_group_count=4).randomize_jackknife_groups(
    lambda batch: 2 * batch.keys
)
GAUSSIAN = GlmFamily(0.0, LINKS["identity"])


def create_batch(x, label, **roles):
    rows = np.arange(len(x))
    return Batch(x, rows.astype(np.uint64), {"label": label, "fold": rows % 3, **roles})


def create_design(widths, levels=None):
    """Create a layout. ``levels`` maps each one-hot slot to its level count."""
    level_masks = {slot: np.ones(count, dtype=bool) for slot, count in (levels or {}).items()}
    candidate_ids = np.repeat(np.arange(len(widths)), widths)
    return DesignLayout(candidate_ids, np.full(sum(widths), np.nan), level_masks)


def create_scorer(
    batch, design, family, metric, objective=None, folds=FOLDS, moments=None, **options
):
    """Create a scorer. The Gaussian family uses moments, unless ``moments`` is False."""
    batch_indices = np.array_split(np.arange(len(batch)), 2 + len(batch) // 20_000)
    batches = DriverCollection.from_values([batch.select_rows(rows) for rows in batch_indices])
    objective = objective or Objective("normal" if family == GAUSSIAN else "l-bfgs")
    data = batches, len(batch), batch.label[0], lambda: batch.values[:PILOT_SAMPLE_SIZE]
    problem = LinearProblem(design, folds, family, objective, metric, *data)
    if family != GAUSSIAN or moments is False:
        return GlmScorer(problem, **options)
    roles = [role if role in batch.roles else None for role in ("fit_weight", "score_weight")]
    aggregator = MomentAggregator(design, folds, roles)
    covariances = aggregator.compute_covariances(batches.aggregate(aggregator.compute_states))
    return LeastSquaresScorer(problem, covariances, metric.name not in ("rmse", "mse", "r2"))

"""The scorer factory of the built-in boosted trees, which AutoSelector uses by default."""

from functools import cached_property
from typing import cast

import numpy as np

from sparkfs._core.arrays import Floats, argsort_descending
from sparkfs._estimators.defaults import CAPACITIES, DefaultRegressor
from sparkfs._estimators.evaluators import create_metric
from sparkfs._estimators.param_support import UnsupportedEstimatorError
from sparkfs._estimators.spec import EstimatorSpec
from sparkfs._log import logger
from sparkfs._models.tree.base import TreeLearner
from sparkfs._models.tree.binning import compute_tail_edges
from sparkfs._models.tree.encoder import FeatureEncoder, FoldBinEncoder, compute_level_edges
from sparkfs._models.tree.newton_boosting import NewtonBoosting
from sparkfs._models.tree.scorer import TreeScorer
from sparkfs._validation.metrics import Deviance
from sparkfs._validation.scorer import Moves, Scorer, Subset
from sparkfs.sequential.scorers.tree import TreeFactory

_MAX_ROWS = 100_000
"""The maximum training rows of a fit, and held-out rows. It bounds a search's time on any table."""

_MAX_MARGIN_COUNT = 4_000_000
"""The maximum rows x classes of a fit, which holds about six such arrays."""


class DefaultModelFactory(TreeFactory):
    """A missing number gets the lowest bin of its column, alone. All folds share the bins."""

    @classmethod
    def check_support(cls, estimator_spec: EstimatorSpec) -> None:
        if isinstance(create_metric(estimator_spec.evaluator), Deviance):
            raise UnsupportedEstimatorError("a deviance needs predictions in the label's range")

    def check_data(self) -> None:
        super().check_data()
        output_count = self._count_classes() or 1
        self._max_rows = min(self._max_rows, _MAX_ROWS, _MAX_MARGIN_COUNT // output_count)

    def create_tuned_scorer(self, subset: Subset) -> Scorer:
        """Set the estimator's capacity to the one that scores best on ``subset``."""
        scorer = cast(TreeScorer, self.create_scorer())
        scorers = [scorer.replace_learner(self._create_learner(*c)) for c in CAPACITIES]
        scores = np.array([scorer.score([Moves(subset)]).mean() for scorer in scorers])
        best_index = argsort_descending(self.estimator_spec.sign * scores)[0]
        self._estimator.capacity = CAPACITIES[best_index]
        logger.info("The default model has %d trees of depth %d", *CAPACITIES[best_index])
        return scorers[best_index]

    @property
    def _estimator(self) -> DefaultRegressor:
        return cast(DefaultRegressor, self.estimator_spec.estimator)

    @cached_property
    def _learner(self) -> TreeLearner:
        return self._create_learner(*self._estimator.capacity)

    def _create_learner(self, tree_count: int, max_depth: int) -> TreeLearner:
        return NewtonBoosting(self._count_classes(), tree_count, max_depth, seed=self.table.seed)

    @cached_property
    def _fill_values(self) -> Floats:
        fill_values = [x for e in self.assembler.encodings for x in e.get_fill_values(False)]
        below_minimum = np.nextafter(self.table.statistics.slot_ranges.low, -np.inf)
        return np.where(np.isnan(fill_values), np.nan_to_num(below_minimum), fill_values)

    def _create_encoder(self) -> FeatureEncoder:
        ranges, edges = self.table.statistics.slot_ranges, []
        for index, column in enumerate(self._column_specs):
            if column.level_count:
                edges.append(compute_level_edges(column.level_count))
                continue
            sample = self.table.column_samples[index]
            value_edges = compute_tail_edges(sample, ranges.low[index], ranges.high[index])
            edges.append(np.r_[column.fill_value, value_edges])
        return FoldBinEncoder(self._column_specs, [[e] * self.folds.fold_count for e in edges])

"""A search on scores whose last digits depend on the solver's initial coefficients."""

import numpy as np

from sparkfs._models.linear.penalty import Objective
from sparkfs._validation.metrics import RegressionMetric
from sparkfs._validation.paired_test import PairedTest
from sparkfs.sequential.scorers.linear import _LASSO_TOLERANCE
from sparkfs.sequential.search import StoppingCriterion
from sparkfs.sequential.stepwise import StepwiseSearch
from tests.models.linear.scorers import FOLDS, GAUSSIAN, create_batch, create_design, create_scorer


def test_lasso_solver_error_selects_no_constant_column():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        x = np.c_[rng.normal(size=(600, 3)), np.ones(600)]
        x[:, 1] += x[:, 0]
        batch = create_batch(x, x[:, 0] + x[:, 1] + rng.normal(size=600))
        lasso = Objective("normal", 0.02, 1.0)
        lasso_scorer = create_scorer(
            batch, create_design([1] * 4), GAUSSIAN, RegressionMetric("rmse"), lasso
        )
        test = PairedTest(FOLDS, is_smooth=True)
        search = StepwiseSearch(lasso_scorer, 4, frozenset(), -1, test, tolerance=_LASSO_TOLERANCE)
        assert search.steps[search.run_stepwise(False, False, StoppingCriterion())].subset - {
            2
        } == {0, 1}

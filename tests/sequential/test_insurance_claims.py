"""GLMs on real insurance claims (de Jong and Heller 2008)."""

import numpy as np
import pytest
from pyspark.ml.regression import GeneralizedLinearRegression

from sparkfs import DevianceEvaluator, SequentialFeatureSelector
from tests import datasets
from tests.tables import to_spark

NOISE = [f"noise{i}" for i in range(5)]
CANDIDATES = ["veh_value", "veh_body", "veh_age", "gender", "area", "agecat", *NOISE]


@pytest.fixture(scope="module")
def claims(spark):
    table = datasets.load_csv("claims")
    table[NOISE] = np.random.default_rng(0).normal(size=(len(table), len(NOISE)))
    return to_spark(spark, table.assign(log_exposure=np.log(table.exposure))).localCheckpoint()


def fit_selector(claims, label, family, **glm_params):
    estimator = GeneralizedLinearRegression(labelCol=label, **family, **glm_params)
    evaluator = DevianceEvaluator(labelCol=label, **family)
    selector = SequentialFeatureSelector(estimator=estimator, evaluator=evaluator)
    return selector.setInputCols(CANDIDATES).fit(claims)


@pytest.mark.slow
def test_the_number_of_claims_depends_on_age_and_not_on_noise(claims):
    model = fit_selector(claims, "numclaims", {"family": "poisson"}, offsetCol="log_exposure")
    assert model.engineUsed == "glm"
    assert "agecat" in model.selectedCols
    assert not set(NOISE) & set(model.selectedCols)


@pytest.mark.slow
@pytest.mark.parametrize("glm_params", [{"linkPower": 0, "offsetCol": "log_exposure"}, {}])
def test_a_tweedie_model_of_claim_cost_selects_age_first(claims, glm_params):
    model = fit_selector(
        claims, "claimcst0", {"family": "tweedie", "variancePower": 1.5}, **glm_params
    )
    assert model.engineUsed == "glm"
    assert np.isfinite(model.history.score).all()
    assert model.history.feature[0] == "agecat"

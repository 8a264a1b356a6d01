"""Sequential searches that combine two options of the selector."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.ml.regression import GeneralizedLinearRegression
from sklearn import linear_model

from sparkfs import DevianceEvaluator, SequentialFeatureSelector
from sparkfs.sequential import race_factory, racing
from sparkfs.sequential.scorers import linear
from tests.tables import to_spark

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("engine", ["auto", "spark"])
def test_the_offset_may_also_be_a_candidate(spark, engine):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"noise": rng.normal(size=600), "exposure": rng.normal(size=600)})
    table["label"] = rng.poisson(np.exp(0.4 * table.exposure)).astype(float)
    model = SequentialFeatureSelector(
        inputCols=["noise", "exposure"],
        estimator=GeneralizedLinearRegression(family="poisson", offsetCol="exposure"),
        evaluator=DevianceEvaluator(family="poisson"),
        numFeatures=1,
        numFolds=1,
        engine=engine,
    ).fit(to_spark(spark, table))
    x = sm.add_constant(table.exposure)
    reference = sm.GLM(table.label, x, sm.families.Poisson(), offset=table.exposure).fit()
    assert model.selectedCols == ["exposure"]
    assert model.history.score[0] == pytest.approx(reference.deviance / 600, rel=1e-5)


def test_refit_losses_on_a_table_of_flags_match_scikit_learn(spark):
    rng, row_count, slopes = np.random.default_rng(0), 60_000, np.array([2.0, 1.0, 0.5])
    x = 1.0 * (rng.random((row_count, 3)) < [0.1, 0.2, 0.3])
    label = 1.0 * (x @ slopes - 1 + rng.logistic(size=row_count) > 0)
    model = SequentialFeatureSelector(
        inputCols=list("abc"),
        estimator=LogisticRegression(),
        evaluator=MulticlassClassificationEvaluator(metricName="logLoss"),
        direction="recursive",
        numFeatures=3,
    ).fit(to_spark(spark, pd.DataFrame(x, columns=list("abc")).assign(label=label)))

    def compute_log_loss(values):
        margins = (
            linear_model.LogisticRegression(alpha=0).fit(values, label).decision_function(values)
        )
        return np.logaddexp(0, (1 - 2 * label) * margins).mean()

    expected = [compute_log_loss(np.delete(x, j, axis=1)) - compute_log_loss(x) for j in range(3)]
    np.testing.assert_allclose(model.report().importance, expected, rtol=0.2)


def test_solver_error_in_a_raced_glm_selects_no_constant_column(spark, monkeypatch):
    for module in (race_factory, linear):
        monkeypatch.setattr(module, "MAX_EXACT_ROWS", 1500)
    monkeypatch.setattr(racing, "FIRST_SAMPLE_SIZE", 600)
    for module in (racing, race_factory):
        monkeypatch.setattr(module, "MIN_EVENTS", 30)
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(5000, 3)), columns=["a", "b", "noise"])
    table = table.assign(b=table.a / 2 + table.b, one=1.0, two=2.0)
    frame = to_spark(spark, table.assign(label=1.0 * rng.poisson(np.exp((table.a + table.b) / 3))))
    selector = SequentialFeatureSelector(
        inputCols=list(table),
        estimator=GeneralizedLinearRegression(family="poisson"),
        evaluator=DevianceEvaluator(family="poisson"),
        direction="backward",
    )
    for seed in range(6):
        assert set(selector.setSeed(seed).fit(frame).selectedCols) - {"noise"} == {"a", "b"}

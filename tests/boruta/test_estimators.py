"""Boruta on the estimators of other libraries."""

import logging

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import Estimator, Model
from pyspark.ml.classification import GBTClassifier
from pyspark.ml.param import Param, Params
from pyspark.ml.param.shared import HasFeaturesCol, HasLabelCol, HasSeed
from sklearn.tree import DecisionTreeClassifier

from sparkfs import BorutaSelector
from tests.boruta.test_selector import create_mixed_table, fit_boruta
from tests.tables import CANDIDATES, create_signal_table

FEW_ROUNDS = {"alpha": 0.3, "correction": "none"}


class LightGBMClassifier(Estimator, HasFeaturesCol, HasLabelCol, HasSeed):
    """A fake of SynapseML's estimator, with its names and defaults. Its jars are not installed."""

    passThroughArgs = Param(Params._dummy(), "passThroughArgs", "")
    objective = Param(Params._dummy(), "objective", "")
    categoricalSlotIndexes = Param(Params._dummy(), "categoricalSlotIndexes", "")
    slotNames = Param(Params._dummy(), "slotNames", "")
    referenceDataset = Param(Params._dummy(), "referenceDataset", "")
    modelString = Param(Params._dummy(), "modelString", "")

    def __init__(self, **params):
        super().__init__()
        self._setDefault(objective="binary", categoricalSlotIndexes=[])._set(**params)

    def _fit(self, dataset):
        assert not self.isSet("referenceDataset")
        x, y = zip(
            *dataset.select(self.getFeaturesCol(), self.getLabelCol()).collect(), strict=True
        )
        assert self.getOrDefault("objective") == ("binary" if max(y) == 1 else "multiclass")
        tree = DecisionTreeClassifier(max_depth=3, random_state=self.getSeed())
        return _LightGBMModel(tree.fit([vector.toArray() for vector in x], y))


class _LightGBMModel:
    def __init__(self, tree):
        self._tree = tree

    def getFeatureImportances(self, importance_type="split"):
        splits = np.bincount(self._tree.tree_.feature.clip(0), minlength=self._tree.n_features_in_)
        return list(
            {"gain": 500 * self._tree.feature_importances_, "split": splits}[importance_type]
        )


class OpaqueEstimatorModel(Model):
    def _transform(self, dataset):
        return dataset


class OpaqueEstimator(Estimator, HasFeaturesCol, HasLabelCol):
    def _fit(self, dataset):
        raise AssertionError("Validation must reject this estimator before any fit.")


@pytest.fixture
def xgb():
    return pytest.importorskip("xgboost.spark")


def create_multiclass_table():
    table = create_signal_table()
    return table[["a", "b", "noise1"]].assign(label=np.digitize(table.y, [-2, 2]))


@pytest.mark.slow
def test_synapseml_lightgbm_uses_gain_importance(spark):
    used_estimator = LightGBMClassifier(referenceDataset=b"bins")
    model = fit_boruta(spark, create_multiclass_table(), estimator=used_estimator, **FEW_ROUNDS)
    assert used_estimator.isSet("referenceDataset")
    assert model.confirmedCols == ["a", "b"]
    assert model.history.groupby("round").importance.sum().between(0.9, 1 + 1e-9).all()


@pytest.mark.parametrize(
    "engine", ["auto", pytest.param("spark", marks=[pytest.mark.slow, pytest.mark.classic])]
)
def test_xgboost(spark, xgb, caplog, engine):
    table = (
        create_multiclass_table().rename(columns={"label": "y"}).assign(w=1.0 + np.arange(400) % 2)
    )
    booster = xgb.SparkXGBClassifier(n_estimators=3, max_depth=2, label_col="y", weight_col="w")
    params = {"inputCols": ["a", "b", "noise1"], "engine": engine, **FEW_ROUNDS}
    with caplog.at_level(logging.INFO, "sparkfs"):
        model = fit_boruta(spark, table, "y", estimator=booster, **params)
    assert model.confirmedCols == ["a", "b"]
    assert ("one Spark fit a round" in caplog.text) == (engine == "spark")


@pytest.mark.parametrize("missing", [99, pytest.param(-999, marks=pytest.mark.slow)])
def test_xgboost_applies_missing_to_values(spark, xgb, on_both_paths, missing):
    rng = np.random.default_rng(0)
    label, signal = rng.random(400) < 0.5, rng.normal(size=400)
    table = pd.DataFrame(
        {
            "sentinel_or_null": np.where(label, missing, np.nan),
            "sentinel_or_number": np.where(label ^ (signal > 1), missing, signal),
            "label": label,
        }
    )
    for value, expected in ((missing, ["sentinel_or_number"]), (np.nan, ["sentinel_or_null"])):
        booster = xgb.SparkXGBClassifier(n_estimators=2, max_depth=1, missing=float(value))
        assert fit_boruta(spark, table, estimator=booster, **FEW_ROUNDS).confirmedCols == expected


@pytest.mark.slow
def test_regressor_objective_is_replaced_for_rank_labels(spark, xgb):
    booster = xgb.SparkXGBRegressor(n_estimators=10, max_depth=2, objective="reg:gamma")
    table = create_signal_table().assign(label=lambda table: np.exp(table.y))
    assert {"a", "b"} <= set(
        fit_boruta(spark, table, inputCols=CANDIDATES, estimator=booster).selectedCols
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*selected none")
def test_tree_learners_give_the_same_history_on_executors(spark, request):
    table = create_mixed_table().assign(g=np.arange(2000) // 2)
    params = {"estimator": GBTClassifier(maxIter=3), "maxRowsPerTree": 500, "maxIter": 12}
    cases = [(table, params | {"groupCol": "g"}), (table.drop(columns="g"), params)]
    expected = [fit_boruta(spark, rows, **params).history for rows, params in cases]
    request.getfixturevalue("on_executors")
    for (rows, params), history in zip(cases, expected, strict=True):
        actual = fit_boruta(spark, rows.sort_values("label"), partitions=3, **params).history
        pd.testing.assert_frame_equal(actual, history, check_exact=True)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (lambda xgb: OpaqueEstimator(), "no featureImportances"),
        (lambda xgb: LightGBMClassifier(categoricalSlotIndexes=[0]), "Unset categoricalSlotInd"),
        (lambda xgb: xgb.SparkXGBRanker(qid_col="id"), "no featureImportances"),
        (lambda xgb: xgb.SparkXGBRegressor(base_margin_col="y"), "Unset base_margin_col"),
        (lambda xgb: xgb.SparkXGBRegressor(monotone_constraints="(1)"), "shuffles the slots"),
        (lambda xgb: xgb.SparkXGBRegressor(interaction_constraints=[[0]]), "shuffles the slots"),
        (lambda xgb: xgb.SparkXGBRegressor(feature_weights=np.ones(1)), "shuffles the slots"),
        (lambda xgb: xgb.SparkXGBRegressor(feature_types=["c"]), "shuffles the slots"),
        (
            lambda xgb: (estimator := xgb.SparkXGBRegressor()).copy(
                {estimator.arbitrary_params_dict: {"monotone_constraints": "(1)"}}
            ),
            "Remove monotone_constraints",
        ),
        (lambda xgb: LightGBMClassifier(modelString="tree"), "Unset modelString"),
        (lambda xgb: LightGBMClassifier(passThroughArgs="max_bin=9 mc=1"), "Remove mc"),
    ],
)
def test_validate_rejects_unsupported_estimators(spark, xgb, estimator, message):
    selector = BorutaSelector(inputCols=["a"], estimator=estimator(xgb))
    with pytest.raises((TypeError, ValueError), match=message):
        selector.validate(spark.createDataFrame([], "a double, label double").schema)

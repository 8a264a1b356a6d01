"""Params that refer to slots by index apply to the same candidates in every subset."""

import numpy as np
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.classification import LogisticRegression, MultilayerPerceptronClassifier, OneVsRest
from pyspark.ml.evaluation import MulticlassClassificationEvaluator, RegressionEvaluator
from pyspark.ml.feature import (
    PCA,
    ElementwiseProduct,
    PolynomialExpansion,
    SQLTransformer,
    StandardScaler,
    VectorSizeHint,
    VectorSlicer,
)
from pyspark.ml.linalg import Matrices, Vectors
from pyspark.ml.regression import IsotonicRegression
from pyspark.ml.tuning import TrainValidationSplit

from sparkfs._estimators.slot_params import select_slots
from sparkfs._estimators.spec import EstimatorSpec
from sparkfs._models.slot_params import remap_slot_params
from tests.sequential.test_selector import (
    create_classification_selector,
    create_normal_table,
    create_regression_selector,
)
from tests.tables import to_spark

xgboost = pytest.importorskip("xgboost")
Regressor = pytest.importorskip("xgboost.spark").SparkXGBRegressor

COLUMNS = ["a", "b", "c"]
# With a bin for each value, no result depends on the order in which xgboost sketches the rows.
SMALL = {"n_estimators": 4, "max_depth": 3, "max_bin": 4096}


def create_table(row_count=400):
    """``b`` is the strongest signal, and its effect is negative."""
    table = create_normal_table(row_count, [*COLUMNS, "error"])
    table["y"] = table.eval("a - 3 * b + a * c + error / 2")
    table["kind"] = np.where(table.index % 3 == 0, "rare", "common")
    return table.assign(label=1.0 * (table.y + 2 * table.error > 0), held=table.index % 2 == 0)


@pytest.fixture(scope="module")
def frame(spark):
    return to_spark(spark, create_table(), 1).localCheckpoint()


def create_selector(params, columns=COLUMNS, **selector_params):
    estimator = Regressor(label_col="y", **SMALL, **params)
    selector = create_regression_selector(
        columns, estimator=estimator, validationIndicatorCol="held"
    )
    return selector.setParams(**{"numFeatures": 1} | selector_params)


def compute_reference_rmse(columns, **params):
    table = create_table()
    training, held_out = table[~table.held], table[table.held]
    model = xgboost.XGBRegressor(**SMALL, **params, n_jobs=1).fit(training[columns], training.y)
    return np.sqrt(np.mean((model.predict(held_out[columns]) - held_out.y) ** 2))


@pytest.mark.parametrize(
    "params",
    [
        {"monotone_constraints": "(0, 1, 0)"},
        pytest.param({"monotone_constraints": (0, 1, 0)}, marks=pytest.mark.slow),
        {"monotone_constraints": {"b": 1}},
        {"monotone_constraints": {"q": 1}, "feature_names": ["p", "q", "r"]},
    ],
)
def test_a_monotone_constraint_is_remapped_to_its_candidate(frame, params):
    model = create_selector(params).fit(frame)
    assert (model.selectedCols, model.engineUsed) == (["a"], "xgboost")
    expected = [compute_reference_rmse([c], monotone_constraints=(int(c == "b"),)) for c in COLUMNS]
    np.testing.assert_allclose(model.report().score, expected, 1e-5)


def test_slot_indices_include_the_indicator_slots_of_a_string(frame, on_both_paths):
    params = {"monotone_constraints": (0, 0, 0, 0, 0, 1)}
    assert create_selector(params, ["kind", "a", "b"]).fit(frame).selectedCols == ["a"]


@pytest.mark.parametrize("groups", ["[[0, 1]]", [["b", "a"]], []])
def test_interaction_constraints_are_remapped_to_their_candidates(frame, groups):
    selector = create_selector({"interaction_constraints": groups}, keepCols=["a"], numFeatures=2)
    expected = [
        compute_reference_rmse(["a", "b"], interaction_constraints="[[0, 1]]" if groups else "[]"),
        compute_reference_rmse(["a", "c"], interaction_constraints="[[0], [1]]"),
    ]
    assert expected[1] != pytest.approx(compute_reference_rmse(["a", "c"]), 1e-4)
    np.testing.assert_allclose(selector.fit(frame).report().score[1:], expected, 1e-5)


def test_feature_weights_are_remapped_to_their_candidates(frame):
    params = {"feature_weights": np.array([1.0, 0.0, 1.0]), "colsample_bytree": 0.5}
    selector = create_selector(params, keepCols=["b"], numFeatures=2)
    expected = [compute_reference_rmse(["a"]), compute_reference_rmse(["c"])]
    np.testing.assert_allclose(selector.fit(frame).report().score[[0, 2]], expected, 1e-5)


@pytest.mark.slow
@pytest.mark.classic
def test_xgboost_spark_gets_every_param_remapped(frame):
    params = {
        "monotone_constraints": {"q": 1},
        "interaction_constraints": [["p", "r"]],
        "feature_names": ["p", "q", "r"],
        "feature_types": ["q", "q", "q"],
        "feature_weights": [1.0, 2.0, 3.0],
    }
    model = create_selector(params, numFeatures=1, minImprovement=0.0).fit(frame)
    assert (model.selectedCols, model.engineUsed) == (["a"], "spark")
    expected = [compute_reference_rmse([c], monotone_constraints=(int(c == "b"),)) for c in COLUMNS]
    np.testing.assert_allclose(model.report().score, expected, 1e-5)


@pytest.mark.slow
def test_slot_indices_are_remapped_in_the_projected_tables_of_a_race(spark, monkeypatch):
    monkeypatch.setattr("sparkfs.sequential.race_factory.MAX_EXACT_ROWS", 0)
    monkeypatch.setattr("sparkfs.sequential.race_factory.compute_sample_sizes", lambda *_: [2000])
    noise_columns = [f"noise{index}" for index in range(4)]
    table = create_table(6000).join(create_normal_table(6000, noise_columns, seed=1))
    params = {"monotone_constraints": (0, 0, 0, 0, -1, 1)}
    selector = create_selector(params, [*noise_columns, "b", "a"])
    data = to_spark(spark, table, 1)
    raced, exact = selector.fit(data), selector.setRacing(False).fit(data)
    assert raced.report().rowsScored.min() < len(table)
    assert raced.selectedCols == ["b"]
    assert raced.history.score[0] == exact.history.score[0]


@pytest.mark.slow
def test_slot_indices_include_the_constant_slots_of_a_wide_vector(spark):
    table, slot_count = create_table(), 5000
    rows = [
        (Vectors.sparse(slot_count, [10, 20], [row.a, row.b]), row.y, row.held)
        for row in table.itertuples()
    ]
    directions = tuple(int(index == 20) for index in range(slot_count))
    selector = create_selector({"monotone_constraints": directions}, None)
    model = selector.fit(spark.createDataFrame(rows, ["features", "y", "held"]))
    assert model.selectedFeatures == [10]


def create_bounded_logistic(**params):
    """The coefficient of ``b`` cannot be negative."""
    bounds = Matrices.dense(1, 3, [-10.0, 0.0, -10.0])
    return LogisticRegression(lowerBoundsOnCoefficients=bounds, **params)


def create_bounded_pipeline():
    scaler = StandardScaler(inputCol="features", outputCol="scaled")
    return Pipeline(stages=[scaler, create_bounded_logistic(featuresCol="scaled")])


def create_bounded_tuner():
    logistic = LogisticRegression()
    bounds = create_bounded_logistic().getLowerBoundsOnCoefficients()
    return TrainValidationSplit(
        estimator=logistic,
        estimatorParamMaps=[{logistic.lowerBoundsOnCoefficients: bounds}],
        evaluator=MulticlassClassificationEvaluator(metricName="logLoss"),
    )


@pytest.mark.parametrize(
    "create_estimator",
    [
        pytest.param(create_bounded_logistic, marks=pytest.mark.slow),
        pytest.param(create_bounded_pipeline, marks=pytest.mark.slow),
        pytest.param(create_bounded_tuner, marks=pytest.mark.slow),
    ],
)
def test_coefficient_bounds_are_remapped_to_their_candidates(frame, create_estimator):
    evaluator = MulticlassClassificationEvaluator(metricName="logLoss")
    selector = create_classification_selector(
        COLUMNS, estimator=create_estimator(), evaluator=evaluator
    )
    selector.setParams(numFeatures=1, minImprovement=0.0, validationIndicatorCol="held")
    model, table = selector.fit(frame), create_table()
    assert model.selectedCols == ["a"]
    prior, labels = table.label[~table.held].mean(), table.label[table.held]
    expected = -np.log(np.where(labels == 1, prior, 1 - prior)).mean()
    assert model.report().score[1] == pytest.approx(expected, 1e-4)


@pytest.mark.slow
def test_a_perceptron_gets_the_input_size_of_each_subset(frame):
    estimator = MultilayerPerceptronClassifier(layers=[3, 2], maxIter=5)
    selector = create_classification_selector(
        COLUMNS, estimator=estimator, validationIndicatorCol="held"
    )
    assert selector.setNumFeatures(1).fit(frame).selectedCols == ["b"]


@pytest.mark.usefixtures("spark")
def test_each_stage_of_a_pipeline_is_remapped_unless_it_follows_pca():
    bounds = Matrices.dense(2, 3, [1.0, 2.0, 3.0, 4.0, 5.0, 6.0])
    stages = [
        VectorSizeHint(inputCol="features", size=3),
        ElementwiseProduct(scalingVec=Vectors.dense(1, 2, 3), inputCol="features", outputCol="x"),
        OneVsRest(classifier=LogisticRegression(upperBoundsOnCoefficients=bounds), featuresCol="x"),
        PCA(k=3, inputCol="x", outputCol="components"),
        LogisticRegression(upperBoundsOnCoefficients=bounds, featuresCol="components"),
    ]
    estimator_spec = EstimatorSpec(Pipeline(stages=stages), RegressionEvaluator())
    hint, product, one_vs_rest, _, last = select_slots(estimator_spec, [0, 2]).estimator.getStages()
    assert (hint.getSize(), product.getScalingVec().toArray().tolist()) == (2, [1, 3])
    remapped = one_vs_rest.getClassifier().getUpperBoundsOnCoefficients()
    assert remapped.toArray().tolist() == [[1, 5], [2, 6]]
    assert last.getUpperBoundsOnCoefficients() == bounds
    assert stages[0].getSize() == 3


@pytest.mark.usefixtures("spark")
def test_the_grid_of_a_tuner_is_remapped():
    tuner = select_slots(
        EstimatorSpec(create_bounded_tuner(), RegressionEvaluator()), [1]
    ).estimator
    (param_map,) = tuner.getEstimatorParamMaps()
    assert param_map == {
        tuner.getEstimator().lowerBoundsOnCoefficients: Matrices.dense(1, 1, [0.0])
    }


def test_lightgbm_params_are_remapped_and_can_be_remapped_again():
    params = {"slotNames": [*"abcd"], "categoricalSlotIndexes": [0, 3]}
    remapped_params = remap_slot_params(params, [1, 2, 3])
    assert remapped_params == {"slotNames": [*"bcd"], "categoricalSlotIndexes": [2]}
    assert remap_slot_params(remapped_params, [0, 2]) == remap_slot_params(params, [1, 3])
    assert remap_slot_params(params, []) == {
        "slotNames": ["constant"],
        "categoricalSlotIndexes": [],
    }


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"monotone_constraints": "(1)"}, "describes 1 slot.*has 3 slots: 'a', 'b'"),
        ({"feature_weights": [1.0] * 4}, "feature_weights is invalid: it describes 4 slots"),
        ({"monotone_constraints": {"d": 1}}, "there is no slot 'd'"),
        ({"interaction_constraints": "[[0, 3]]"}, "there is no slot 3"),
    ],
)
def test_slot_indices_outside_the_candidates_are_rejected(frame, params, message):
    with pytest.raises(ValueError, match=message):
        create_selector(params).fit(frame)


def test_validate_rejects_params_that_cannot_be_remapped(frame):
    bounded = create_bounded_logistic(featuresCol="x")
    columns = {"inputCol": "features", "outputCol": "x"}
    misplaced = Regressor()
    misplaced.set(misplaced.arbitrary_params_dict, {"monotone_constraints": "(1,0,0)"})
    cases = {
        "PolynomialExpansion changes the slots": [PolynomialExpansion(**columns), bounded],
        "an earlier stage changes the slots": [SQLTransformer(), bounded],
        "indices applies to one fixed set": [VectorSlicer(indices=[1], **columns), bounded],
        "featureIndex applies to one fixed set": [IsotonicRegression(featureIndex=1)],
        "xgb_model applies to one fixed set": [Regressor(xgb_model=xgboost.Booster())],
        "arbitrary_params_dict holds monotone_constraints": [misplaced],
    }
    for message, stages in cases.items():
        with pytest.raises(ValueError, match=message):
            create_classification_selector(COLUMNS, estimator=Pipeline(stages=stages)).validate(
                frame.schema
            )

"""The report's scores equal those of real MLlib fits on the training rows."""

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.classification import LinearSVC, LogisticRegression, RandomForestClassifier
from pyspark.ml.evaluation import (
    BinaryClassificationEvaluator,
    MulticlassClassificationEvaluator,
    RegressionEvaluator,
)
from pyspark.ml.feature import StandardScaler, VectorAssembler
from pyspark.ml.regression import GeneralizedLinearRegression, LinearRegression
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import roc_auc_score

from sparkfs import (
    AutoSelector,
    CorrelationFilter,
    DevianceEvaluator,
    QualityFilter,
    SequentialFeatureSelector,
    StabilitySelector,
    writeReport,
)
from sparkfs.report.scored_model import ScoredModel, flatten_stages
from sparkfs.report.writer import compute_report_data
from tests.report.test_page import ParsedPage

CANDIDATES = ["a", "plan", "b", "near_a"]
EXACT_AUC = {"numBins": 0}


@pytest.fixture(scope="module")
def splits(spark):
    """Return the rows of 2023 and those of January to March 2024. b has missing values."""
    rng, row_count = np.random.default_rng(0), 1368
    a, b, noise, offset = rng.normal(size=(4, row_count))
    plan = rng.choice(["basic", "plus", "max"], row_count, p=[0.5, 0.3, 0.2])
    margin = a / 2 + b / 3 + (plan == "plus") + noise / 2
    rows = pd.DataFrame({"a": a, "plan": plan, "b": b, "near_a": a + noise / 4}).assign(
        label=1.0 * (margin > rng.logistic(size=row_count) / 2),
        claims=1.0 * rng.poisson(np.exp(margin / 2 + offset / 2)),
        offset=offset / 2,
        weight=rng.uniform(0.2, 3, row_count),
        day=pd.date_range("2023-01-01", "2024-03-31").repeat(3).date,
    )
    rows.loc[::7, "b"] = np.nan
    rows["answer"] = np.where(rows["label"], "yes", "no")
    return spark.createDataFrame(rows[:1095]), spark.createDataFrame(rows[1095:])


@pytest.fixture(scope="module")
def filter_model(splits):
    params = {"inputCols": CANDIDATES, "labelCol": "label", "keepCols": ["a"], "threshold": 0.9}
    model = CorrelationFilter(**params).fit(splits[0])
    assert model.droppedCols == ["near_a"]
    return model


def predict_test_rows(splits, names, estimator):
    """Fit on the Vector of ``names`` that a selector's Model outputs."""
    encoder = QualityFilter(inputCols=names, outputCol="features", handleInvalid="impute")
    return Pipeline(stages=[encoder, estimator]).fit(splits[0]).transform(splits[1])


def compute_scores(spark, model, splits, roles=None, **arguments):
    stages = list(flatten_stages(model))
    scored_model = ScoredModel.from_stages(stages, **arguments)
    return compute_report_data(spark, stages, *splits, scored_model, roles).scores


def create_glm():
    columns = {"labelCol": "claims", "weightCol": "weight"}
    glm = GeneralizedLinearRegression(family="poisson", offsetCol="offset", **columns)
    return glm, DevianceEvaluator(family="poisson", **columns)


CASES = {
    "logistic": lambda: (LogisticRegression(), BinaryClassificationEvaluator(**EXACT_AUC)),
    "glm": create_glm,
    "forest": lambda: (
        RandomForestClassifier(numTrees=3, maxDepth=3),
        MulticlassClassificationEvaluator(metricName="logLoss"),
    ),
    "svm": lambda: (LinearSVC(maxIter=3), BinaryClassificationEvaluator(**EXACT_AUC)),
    "early stop": lambda: (LogisticRegression(maxIter=1), BinaryClassificationEvaluator(numBins=9)),
    "ridge": lambda: (
        LinearRegression(labelCol="claims", regParam=0.5),
        RegressionEvaluator(labelCol="claims", metricName="mae"),
    ),
}


@pytest.mark.parametrize(
    ("case", "engine"),
    [
        ("logistic", "logistic"),
        ("glm", "glm"),
        pytest.param("forest", "spark", marks=pytest.mark.connect),
        pytest.param("svm", "spark", marks=pytest.mark.slow),
        pytest.param("early stop", "spark", marks=pytest.mark.slow),
        pytest.param("ridge", "leastSquares", marks=pytest.mark.slow),
    ],
)
def test_scores_equal_those_of_real_fits(spark, splits, filter_model, case, engine):
    estimator, evaluator = CASES[case]()
    if case == "early stop":  # A binned area depends on the partitions.
        splits = splits[0], splits[1].coalesce(1)
    scores = compute_scores(spark, filter_model, splits, estimator=estimator, evaluator=evaluator)
    expected = [
        evaluator.evaluate(predict_test_rows(splits, names, estimator))
        for names in (CANDIDATES, filter_model.selectedCols)
    ]
    assert scores.engine == engine
    assert [scores.candidate_score, scores.selected_score] == pytest.approx(expected, rel=2e-5)
    assert 0 < scores.margin < 0.2 * scores.selected_score


@pytest.mark.slow
@pytest.mark.usefixtures("on_both_paths")
def test_fast_and_real_fits_give_the_same_periods_and_similar_intervals(spark, splits):
    params = {"estimator": LogisticRegression(), "evaluator": BinaryClassificationEvaluator()}
    model = SequentialFeatureSelector(
        inputCols=CANDIDATES, numFeatures=2, timeCol="day", handleInvalid="impute", **params
    ).fit(splits[0])
    fast = compute_scores(spark, model, splits)
    real = compute_scores(spark, model.copy({model.engine: "spark"}), splits)
    rows = predict_test_rows(splits, model.selectedCols, LogisticRegression()).toPandas()
    expected = [
        roc_auc_score(month["label"], [vector[1] for vector in month["probability"]])
        for _, month in rows.groupby(pd.to_datetime(rows["day"]).dt.month)
    ]
    assert (fast.engine, real.engine) == ("logistic", "spark")
    for scores in (fast, real):
        assert [selected for _, selected in scores.period_scores] == pytest.approx(expected, 1e-3)
    assert fast.margin == pytest.approx(real.margin, rel=0.35)


@pytest.mark.slow
def test_a_nested_auto_selector_provides_its_estimator_weights_and_string_label(spark, splits):
    nested = AutoSelector(labelCol="answer", estimator=LogisticRegression(regParam=0.1))
    model = StabilitySelector(
        inputCols=CANDIDATES, selector=nested, numSamples=2, weightCol="weight"
    ).fit(splits[0])
    estimator = LogisticRegression(regParam=0.1, weightCol="weight")
    expected = BinaryClassificationEvaluator(weightCol="weight", **EXACT_AUC).evaluate(
        predict_test_rows(splits, model.selectedCols, estimator)
    )
    assert compute_scores(spark, model, splits).selected_score == pytest.approx(expected, 2e-5)


@pytest.mark.slow
def test_a_cross_validator_model_is_both_a_model_and_an_estimator(splits, tmp_path):
    regression = LinearRegression(labelCol="claims")
    stages = [
        VectorAssembler(inputCols=["a", "near_a", "offset"], outputCol="all"),
        CorrelationFilter(featuresCol="all", outputCol="kept", labelCol="claims", threshold=0.9),
        StandardScaler(inputCol="kept", outputCol="features"),
        regression,
    ]
    evaluator = RegressionEvaluator(labelCol="claims")
    tuned_model = CrossValidator(
        estimator=Pipeline(stages=stages),
        evaluator=evaluator,
        estimatorParamMaps=ParamGridBuilder().addGrid(regression.regParam, [50, 0.2]).build(),
        numFolds=2,
    ).fit(splits[0].localCheckpoint())
    writeReport(tuned_model, tmp_path, *splits, estimator=tuned_model)
    texts = ParsedPage((tmp_path / "report.html").read_text(encoding="utf-8")).texts
    assert {"LinearRegression in a Pipeline on", "Held-out rmse", "2 of 3"} <= set(texts)
    expected = evaluator.evaluate(tuned_model.transform(splits[1]))
    assert texts[texts.index("Difference") - 1] == f"{expected:.3f}"


@pytest.mark.slow
def test_an_evaluator_alone_scores_boosted_trees(spark, splits, filter_model):
    evaluator = MulticlassClassificationEvaluator(metricName="accuracy")
    scores = compute_scores(spark, filter_model, splits, {"time": "day"}, evaluator=evaluator)
    expected = evaluator.evaluate(predict_test_rows(splits, CANDIDATES, LogisticRegression()))
    assert (scores.metric, len(scores.period_scores)) == ("accuracy", 3)
    assert scores.candidate_score == pytest.approx(expected, abs=0.08)
    pooled_scores = np.average(scores.period_scores, axis=0, weights=[31, 29, 31])
    assert pooled_scores == pytest.approx([scores.candidate_score, scores.selected_score])


@pytest.mark.slow
def test_only_a_default_estimator_that_fails_is_replaced_by_the_reference(spark, splits):
    """The dropped string has more levels than the forest has bins."""
    splits = [rows.selectExpr("*", "concat('k', int(weight * 99)) AS code") for rows in splits]
    forest = RandomForestClassifier(numTrees=2, maxDepth=2)
    params = {"estimator": forest, "evaluator": BinaryClassificationEvaluator(), "numFeatures": 1}
    stages = [
        QualityFilter(inputCols=["a", "code"], keepCols=["a"], maxDominant=0),
        SequentialFeatureSelector(inputCols=["a"], categoricalEncoding="index", **params),
    ]
    model = Pipeline(stages=stages).fit(splits[0])
    with pytest.warns(UserWarning, match="reference GBT.*maxBins"):
        assert compute_scores(spark, model, splits).engine == "referenceGBT"
    with pytest.raises(Exception, match="maxBins"):
        compute_scores(spark, model, splits, estimator=forest)


@pytest.mark.slow
def test_separable_classes_are_fitted_by_spark(spark):
    rows = load_breast_cancer(as_frame=True).frame.rename(columns={"target": "label"})
    splits = [spark.createDataFrame(part).coalesce(1) for part in (rows[:400], rows[400:])]
    model = CorrelationFilter(inputCols=list(rows)[:-1]).fit(splits[0])
    evaluator = MulticlassClassificationEvaluator(metricName="logLoss")
    expected = evaluator.evaluate(predict_test_rows(splits, list(rows)[:-1], LogisticRegression()))
    arguments = {"estimator": LogisticRegression(), "evaluator": evaluator}
    assert compute_scores(spark, model, splits, **arguments).candidate_score == pytest.approx(
        expected
    )


def test_a_rejected_string_id_is_not_encoded_for_the_estimator(splits, tmp_path):
    splits = [rows.selectExpr("concat('k', xxhash64(a)) AS id", "*") for rows in splits]
    model = QualityFilter(inputCols=["id", "a", "plan"]).fit(splits[0])
    writeReport(model, tmp_path, *splits, estimator=LogisticRegression())
    texts = ParsedPage((tmp_path / "report.html").read_text(encoding="utf-8")).texts
    predictions = predict_test_rows(splits, ["a", "plan"], LogisticRegression())
    expected = BinaryClassificationEvaluator(**EXACT_AUC).evaluate(predictions)
    assert texts[texts.index("All 2 usable candidates") + 1] == f"{expected:.4f}"


def test_invalid_estimator_arguments_raise(splits, filter_model, tmp_path):
    for rows, arguments, message in [
        (splits, {"estimator": filter_model}, "estimator must be a pyspark.ml Estimator"),
        (splits, {"evaluator": "rmse"}, "evaluator must be a pyspark.ml Evaluator"),
        (splits[:1], {"estimator": LogisticRegression()}, "test=None"),
        (splits, {"estimator": LogisticRegression(weightCol="absent")}, "'absent'"),
        (splits, {"estimator": LogisticRegression(labelCol="absent")}, "labelCol names 'absent'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            writeReport(filter_model, tmp_path, *rows, **arguments)

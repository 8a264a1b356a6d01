import numpy as np
import pandas as pd
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.feature import HashingTF, StringIndexer, Tokenizer, VectorAssembler
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import TargetEncoder

from sparkfs import (
    AutoSelector,
    BorutaSelector,
    CorrelationFilter,
    QualityFilter,
    StabilitySelector,
    writeReport,
)
from sparkfs._data.value_counts import (
    LabelSummary,
    compute_missing_fractions,
    count_distinct_rows,
    select_aliased_columns,
)
from sparkfs.report import formatting, holdout
from sparkfs.report.scored_model import flatten_stages
from sparkfs.report.writer import compute_report_data
from tests.report.test_page import ParsedPage

CANDIDATES = ["gappy", "a.b", "plan", "twin"]


def create_table(kind="yes/no", row_count=3000):
    """Create rows in which gappy is a.b with 40% missing, and twin duplicates the signal plan."""
    rng = np.random.default_rng(0)
    x, plan = rng.normal(size=row_count), rng.choice(["basic", "plus", None], row_count)
    y = 2 * x + 2 * (plan == "plus") + rng.normal(size=row_count)
    labels = {
        "amount": y,
        "yes/no": np.where(y > 1, "yes", "no"),
        "classes": np.digitize(y, [0, 2]),
    }
    gappy = np.where(rng.uniform(size=row_count) < 0.4, np.nan, x)
    return pd.DataFrame({"gappy": gappy, "a.b": x, "plan": plan, "twin": plan, "y": labels[kind]})


def fit_selector(spark, rows):
    train, test = spark.createDataFrame(rows[:2000]), spark.createDataFrame(rows[2000:])
    return CorrelationFilter(inputCols=CANDIDATES, labelCol="y").fit(train), train, test


def compute_sklearn_score(rows, columns):
    x, y = pd.get_dummies(rows[columns]), rows.y
    if y.dtype == float:
        model = HistGradientBoostingRegressor(max_depth=2).fit(x[:2000], y[:2000])
        return r2_score(y[2000:], model.predict(x[2000:]))
    model = HistGradientBoostingClassifier(max_depth=2).fit(x[:2000], y[:2000])
    probabilities = model.predict_proba(x[2000:])
    return np.mean(
        [roc_auc_score(y[2000:] == c, probabilities[:, k]) for k, c in enumerate(model.classes_)]
    )


@pytest.mark.parametrize(
    "kind", ["yes/no", *(pytest.param(k, marks=pytest.mark.slow) for k in ("amount", "classes"))]
)
def test_held_out_scores_agree_with_scikit_learn_and_show_a_loss(spark, kind):
    rows = create_table(kind)
    model, train, test = fit_selector(spark, rows)
    assert model.selectedCols == ["gappy", "plan"]
    actual = compute_report_data(spark, [model], train, test)
    assert actual.scores.candidate_score == pytest.approx(
        compute_sklearn_score(rows, CANDIDATES), abs=0.015
    )
    assert actual.scores.selected_score == pytest.approx(
        compute_sklearn_score(rows, ["gappy", "plan"]), abs=0.015
    )
    assert actual.scores.difference < -actual.scores.margin < 0
    np.testing.assert_allclose(actual.decisions.missing, rows[:2000][CANDIDATES].isna().mean())
    assert (
        actual.label_summaries["Test"].value_counts.to_dict()
        == rows.y[2000:].value_counts().to_dict()
    )


@pytest.mark.slow
def test_sampling_keeps_a_rare_class_and_is_independent_of_partitioning(spark, monkeypatch):
    monkeypatch.setattr(holdout, "_ROW_COUNT_RANGE", (300, 300))
    rows = create_table("amount", 8000)
    rows["y"] = rows.y > rows.y.quantile(0.985)
    model, train, test = fit_selector(spark, rows)
    actual = compute_report_data(spark, [model], train, test).scores
    assert max(actual.train_row_count, actual.test_row_count) < 360
    assert actual.candidate_score == pytest.approx(
        compute_sklearn_score(rows, CANDIDATES), abs=0.03
    )
    spark.conf.set("spark.sparkfs.maxDriverBytes", "0")
    try:
        assert (
            compute_report_data(spark, [model], train.repartition(3), test.repartition(5)).scores
            == actual
        )
    finally:
        spark.conf.unset("spark.sparkfs.maxDriverBytes")


def compute_scores_without(spark, rows, dropped):
    """Return the scores when x is selected and ``dropped`` is not. Hold out a third of the rows."""
    is_test = rows.index % 3 == 0
    train, test = spark.createDataFrame(rows[~is_test]), spark.createDataFrame(rows[is_test])
    selector = QualityFilter(inputCols=["x", dropped], labelCol="y", keepCols=["x"], maxDominant=0)
    model = selector.fit(train)
    assert model.droppedCols == [dropped]
    return compute_report_data(spark, [model], train, test).scores


@pytest.mark.usefixtures("on_both_paths")
def test_dropping_a_rare_binary_feature_lowers_the_score(spark):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"x": rng.normal(size=30_000), "flag": np.arange(30_000) < 50})
    rows["y"] = rows.x + 40 * rows.flag + rng.normal(size=30_000)
    scores = compute_scores_without(spark, rows, "flag")
    assert (scores.candidate_score, scores.selected_score) == pytest.approx((0.79, 0.22), abs=0.02)
    assert scores.difference < -scores.margin


@pytest.mark.usefixtures("on_both_paths")
def test_dropping_a_string_of_900_levels_lowers_the_score(spark):
    rng = np.random.default_rng(0)
    levels = rng.integers(900, size=12_000)
    rows = pd.DataFrame({"x": rng.normal(size=12_000), "town": [f"town {k}" for k in levels]})
    rows["y"] = rows.x + rng.normal(size=900)[levels] + rng.normal(size=12_000)
    scores = compute_scores_without(spark, rows, "town")
    train, test = rows[rows.index % 3 > 0], rows[::3]
    encoder = make_column_transformer((TargetEncoder(cv=KFold()), ["town"]), ("passthrough", ["x"]))
    expected = make_pipeline(encoder, LinearRegression()).fit(train, train.y).score(test, test.y)
    assert scores.candidate_score == pytest.approx(expected, abs=0.03)
    assert scores.selected_score == pytest.approx(1 / 3, abs=0.04)
    assert scores.difference < -scores.margin


@pytest.mark.slow
@pytest.mark.parametrize(("split_by", "expected_gain"), [("time", 0.3), ("group", 0.0)])
def test_a_group_name_is_predictive_only_if_groups_span_the_split(spark, split_by, expected_gain):
    """After a split by time, the test rows' shops occur in training, so names are predictive."""
    rng, times = np.random.default_rng(0), np.arange(9000)
    shops = rng.integers(600, size=9000)
    rows = pd.DataFrame({"x": rng.normal(size=9000), "name": [f"shop {k}" for k in shops]})
    rows = rows.assign(shop=shops, y=rows.x + rng.normal(size=600)[shops] + rng.normal(size=9000))
    is_test = times >= 6000 if split_by == "time" else shops >= 400
    train, test = spark.createDataFrame(rows[~is_test]), spark.createDataFrame(rows[is_test])
    nested = QualityFilter(labelCol="y", keepCols=["x"], maxDominant=0)
    selector = StabilitySelector(inputCols=["x", "name"], selector=nested, numSamples=2)
    scores = compute_report_data(
        spark, [selector.setGroupCol("shop").fit(train)], train, test
    ).scores
    assert -scores.difference == pytest.approx(expected_gain, abs=0.05)


@pytest.mark.parametrize("is_vector", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_tripled_and_a_null_test_column_are_flagged_first(spark, tmp_path, caplog, is_vector):
    sqls = [
        "randn(1) tripled",
        "randn(2) nulled",
        "randn(3) stable",
        "date'2024-01-01' + int(id % 90) t",
    ]
    rows = spark.range(0, 900, 1, 1).selectExpr("id", *sqls).selectExpr("*", "stable > randn(4) y")
    train, test = rows.where("id < 600"), rows.where("id >= 600")
    test = test.withColumns({"tripled": 3 * test.tripled, "nulled": F.lit(None).cast("double")})
    names = ["tripled", "nulled", "stable"]
    stages = [QualityFilter(inputCols=["id", *names], labelCol="y", timeCol="t", maxPsi=9)]
    if is_vector:
        assembler = VectorAssembler(inputCols=names, outputCol="features", handleInvalid="keep")
        stages = [assembler, stages[0].setInputCols(None)]
    with caplog.at_level("INFO", "sparkfs"):
        writeReport(Pipeline(stages=stages).fit(train), tmp_path, train, test)
    assert "Report: comparing the test rows" in caplog.text
    assert "computeDrift" not in caplog.text
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    texts = ParsedPage(html).texts
    assert texts.index("nulled, tripled") < texts.index("Held-out AUC")
    assert "every check" not in html
    assert "dropped candidate" not in html  # An id always differs.
    assert texts.count("Shifted in the test rows.") == 2
    assert texts[texts.index("nulled") + 3 :][:2] == ["0%", "100%"]
    assert texts[texts.index("Test period 2") + 1 :][:3] == ["2024-02-01", "2024-02-29", "87"]


def test_small_strata_have_rate_1_and_the_others_have_equal_quotas():
    rates = holdout.compute_sampling_rates(np.array([1000, 20, 0, 400]), 220)
    np.testing.assert_allclose(rates, [0.1, 1, 1, 0.25])
    assert (holdout.compute_sampling_rates(np.array([50, 20]), 220) == 1).all()


@pytest.mark.slow
def test_a_pipeline_report_resolves_vector_slots_and_the_original_label(spark, tmp_path):
    _, train, test = fit_selector(spark, create_table())
    stages = [
        CorrelationFilter(inputCols=CANDIDATES[1:], outputCol="features"),
        StringIndexer(inputCol="y", outputCol="label"),
        Pipeline(stages=[BorutaSelector(), LogisticRegression(maxIter=1)]),
    ]
    Pipeline(stages=stages).fit(train).save(str(tmp_path / "model"))
    actual = compute_report_data(
        spark, list(flatten_stages(PipelineModel.load(str(tmp_path / "model")))), train, test
    )
    assert actual.decisions.selected[["a.b", "plan_plus", "twin"]].tolist() == [True, True, False]
    assert "plan" not in actual.decisions.index
    assert set(actual.label_summaries["Training"].value_counts.index) == {"yes", "no"}
    assert actual.scores.selected_score == pytest.approx(
        compute_sklearn_score(create_table(), CANDIDATES), abs=0.015
    )


@pytest.mark.slow
@pytest.mark.parametrize("selector", [QualityFilter(labelCol="y"), BorutaSelector(labelCol="y")])
def test_hashed_text_makes_a_small_page(spark, tmp_path, selector):
    words = np.random.default_rng(0).integers(0, 300, (900, 20))
    rows = [(" ".join(map(str, row)), bool(np.isin(row, range(8)).any())) for row in words]
    train, test = (spark.createDataFrame(part, ["text", "y"]) for part in (rows[:600], rows[600:]))
    hashing = [
        Tokenizer(inputCol="text", outputCol="words"),
        HashingTF(inputCol="words", outputCol="features"),
    ]
    writeReport(Pipeline(stages=[*hashing, selector]).fit(train), tmp_path, train, test)
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert len(html) < 600_000
    assert "constant" in html.lower()
    texts = ParsedPage(html).texts
    assert float(texts[texts.index("Difference") - 1]) > 0.95


def test_output_paths_are_resolved_and_invalid_arguments_raise(spark, tmp_path):
    model, train, test = fit_selector(spark, create_table())
    assert writeReport(model, tmp_path / "new directory") == f"{tmp_path}/new directory/report.html"
    (tmp_path / "a.html").write_text("An earlier page.")
    writeReport(model, f"file://{tmp_path}/a.html")
    for file in ("a.html", "new directory/report.html"):
        assert "2 of 4" in ParsedPage((tmp_path / file).read_text(encoding="utf-8")).texts

    for arguments, message in [
        ((CorrelationFilter(), tmp_path), "Pass what fit returns"),
        ((model, tmp_path, create_table()), "must be a Spark DataFrame"),
        ((model, tmp_path, None, test), "test needs train"),
        ((model, tmp_path, train.drop("y"), test), "Set labelCol"),
        ((model, tmp_path, train, test.drop("y")), "'y', which is not in the data"),
        ((model, tmp_path, train, test.drop("twin")), "'twin', which is not in the data"),
        ((model, tmp_path, train, test.withColumn("y", test.gappy)), "string in train"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            writeReport(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize("condition", ["y = 'no'", "false"])
def test_test_rows_that_cannot_be_scored_are_explained(spark, condition):
    model, train, test = fit_selector(spark, create_table())
    assert (
        "fewer than two values"
        in compute_report_data(spark, [model], train, test.where(condition)).scores
    )


@pytest.mark.slow
def test_value_counts_are_exact_for_frequent_values_and_estimated_for_the_rest(spark):
    values = spark.range(30_000).selectExpr("if(id % 3 = 0, 0, id) AS y")
    actual = count_distinct_rows(values, max_count=2000)
    assert (len(actual), actual["count"][0]) == (2000, 10_000)
    assert actual["count"].sum() == pytest.approx(30_000, rel=0.05)
    assert count_distinct_rows(values.repartition(7), max_count=2000).equals(actual)
    np.testing.assert_allclose(
        LabelSummary.from_frame(values, "y").compute_quantiles([0.3, 2 / 3]), [0, 15_000], rtol=0.02
    )


@pytest.mark.slow
def test_missing_fractions_are_computed_per_vector_slot(spark):
    vectors = [
        Vectors.dense(np.nan, 1, 1),
        Vectors.sparse(3, {2: np.nan}),
        None,
        Vectors.sparse(3, {}),
    ]
    data = spark.createDataFrame(zip([np.nan, None, 1.0, 2.0], vectors, strict=True), ["x", "v"])
    fractions = compute_missing_fractions(select_aliased_columns(data, ["x", "v"], ""), [1, 3])
    assert fractions.tolist() == [0.5, 0.5, 0.25, 0.5]


@pytest.mark.connect
def test_the_page_of_an_auto_selector_opens_with_its_leak(spark, tmp_path):
    rows = create_table(row_count=900)
    rows = rows.assign(row_id=rows.index, refund=(rows.y == "yes") * (1 + rows.index % 7))
    train, test = spark.createDataFrame(rows[:600]), spark.createDataFrame(rows[600:])
    with pytest.warns(UserWarning, match="refund"):
        model = AutoSelector(labelCol="y").fit(train)
    writeReport(model, tmp_path, train, test)
    parsed = ParsedPage((tmp_path / "report.html").read_text(encoding="utf-8"))
    expected = [
        *("Likely leak: ", "refund", "Held-out AUC", "Best first, as AutoSelector ranks them."),
        *("By stage 1, AutoSelector, quality checks: 1 column", "row_id"),
        *("By stage 1, AutoSelector, duplicate check: 1 column", "twin"),
        formatting.STAGE_DESCRIPTIONS["AutoSelector"],
    ]
    assert sorted(expected, key=parsed.texts.index) == expected
    assert any(text.startswith("Its cross-validated areaUnderROC is 1 ") for text in parsed.texts)
    assert len(parsed.links) == 1

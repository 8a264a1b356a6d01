"""The Vector that a Model builds from mixed columns, and its equivalent in built-in stages."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.evaluation import BinaryClassificationEvaluator, RegressionEvaluator
from pyspark.ml.feature import StringIndexer
from pyspark.ml.regression import GBTRegressor, GeneralizedLinearRegression
from pyspark.mllib.linalg import Vectors as OldVectors
from pyspark.sql import Row
from pyspark.sql import functions as F

from sparkfs import CorrelationFilter, CorrelationFilterModel, QualityFilter
from tests import datasets
from tests.fixtures.make import FIXTURE_DIRECTORY, SCORING_ROWS
from tests.sequential.test_selector import create_regression_selector
from tests.tables import (
    assemble_vector,
    collect_vectors,
    create_signal_table,
    get_slot_names,
    to_spark,
)

SCHEMA = "id int, price decimal(6, 2), member boolean, `the pet` string"
SPECIAL_LEVEL = "o'dog\\ ${x} __THIS__"
COLUMNS = ["price", "member", "the pet"]


@pytest.fixture(scope="module")
def model(spark):
    pets = ["cat", "cat", "cat", SPECIAL_LEVEL, SPECIAL_LEVEL, None]
    rows = [(i, Decimal(f"{i * i % 5}.50"), i % 2 == 0, pet) for i, pet in enumerate(pets)]
    selector = CorrelationFilter(inputCols=COLUMNS, outputCol="features", threshold=1)
    return selector.fit(spark.createDataFrame(rows, SCHEMA))


@pytest.fixture(scope="module")
def new_rows(spark):
    rows = [
        (0, Decimal(7), True, SPECIAL_LEVEL),
        (1, Decimal(8), False, "yak"),
        (2, None, True, None),
    ]
    return spark.createDataFrame(rows, SCHEMA)


def test_unseen_and_missing_levels_have_slots_of_their_own(model, new_rows):
    out = model.transform(new_rows, {model.handleInvalid: "impute"})
    levels = ["cat", SPECIAL_LEVEL, "__unseen", "__missing"]
    assert get_slot_names(out) == ["price", "member", *(f"the pet_{level}" for level in levels)]
    assert collect_vectors(out).tolist() == [
        [7, 1, 0, 1, 0, 0],
        [8, 0, 0, 0, 1, 0],
        [1.5, 1, 0, 0, 0, 1],
    ]


def test_index_encoding_is_nominal(model, new_rows):
    out = model.copy().setCategoricalEncoding("index").setHandleInvalid("keep").transform(new_rows)
    assert collect_vectors(out)[:, 2].tolist() == [1, 2, 3]
    (nominal,) = out.schema["features"].metadata["ml_attr"]["attrs"]["nominal"]
    assert nominal["vals"][:2] == ["cat", SPECIAL_LEVEL]


def test_dummy_coding_counts_unseen_values_as_the_reference(model, new_rows, tmp_path):
    model.save(tmp_path / "model")
    loaded = CorrelationFilterModel.load(tmp_path / "model")
    out = loaded.setCategoricalEncoding("dummy").setHandleInvalid("impute").transform(new_rows)
    assert get_slot_names(out)[2:] == [f"the pet_{SPECIAL_LEVEL}", "the pet___missing"]
    assert collect_vectors(out)[:, 2:].tolist() == [[1, 0], [0, 0], [0, 1]]


def test_a_glm_after_dummy_coding_has_the_p_values_of_statsmodels(spark):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"id": range(200), "x": rng.normal(size=200), "one": "same"})
    table["plan"] = rng.choice(["a", "b", "c"], 200, p=[0.2, 0.6, 0.2])
    table["flag"] = rng.choice(["yes", None], 200)
    table["label"] = table.x + (table.plan == "c") + rng.normal(size=200)
    frame = to_spark(spark, table).withColumn("empty", F.lit(None).cast("string"))
    names = ["one", "x", "empty", "plan", "flag"]
    selector = CorrelationFilter(inputCols=names, outputCol="features", categoricalEncoding="dummy")
    model = selector.fit(frame)
    out = model.transform(frame)

    expected = {"x": table.x, "flag___missing": table.flag.isna()}
    expected |= {f"plan_{level}": table.plan == level for level in "ac"}
    assert sorted(get_slot_names(out)) == sorted(expected)
    design = pd.DataFrame(expected)[get_slot_names(out)].assign(intercept=1).astype(float)
    p_values = GeneralizedLinearRegression().fit(out).summary.pValues
    np.testing.assert_allclose(p_values, sm.OLS(table.label, design).fit().pvalues, atol=1e-9)
    builtin = model.asBuiltin().transform(frame)
    np.testing.assert_array_equal(collect_vectors(builtin), collect_vectors(out))
    assert get_slot_names(builtin) == get_slot_names(out)
    with pytest.raises(ValueError, match="no slot to a column of one level .'one'"):
        selector.setInputCols(["one"]).fit(frame)


@pytest.mark.usefixtures("on_both_paths")
def test_dummy_coding_omits_constant_and_duplicate_slots(spark, tmp_path):
    rng, rows = np.random.default_rng(0), np.arange(300)
    is_skipped, is_offline = rows < 120, rows % 5 == 0
    table = pd.DataFrame({"id": rows, "x": np.where(is_skipped, np.nan, rng.normal(size=300))})
    columns = {
        "null_if_skipped": (is_skipped & (rows < 20), None),
        "reference_if_skipped": (is_skipped, "z"),
        "null_first": (is_offline, None),
        "null_second": (is_offline, None),
        "level_if_null": (is_offline, "offline"),
    }
    for name, (condition, value) in columns.items():
        table[name] = np.where(condition, value, rng.choice(["a", "b"], 300))
    table["label"] = table.x.fillna(0) + rng.normal(size=300)
    frame, names = to_spark(spark, table), ["x", *columns]
    selector = QualityFilter(inputCols=names, outputCol="features", categoricalEncoding="dummy")
    model = selector.setHandleInvalid("skip").fit(frame)
    model.save(tmp_path / "model")
    out = type(model).load(tmp_path / "model").transform(frame)

    design, retained = sm.add_constant(collect_vectors(out), prepend=False), table[~is_skipped]
    one_hot = pd.get_dummies(retained[names], dummy_na=True, dtype=float)
    joint_rank = np.linalg.matrix_rank(np.column_stack([design, one_hot]))
    assert design.shape[1] == np.linalg.matrix_rank(design) == joint_rank
    p_values = GeneralizedLinearRegression().fit(out).summary.pValues
    np.testing.assert_allclose(p_values, sm.OLS(retained.label, design).fit().pvalues, atol=1e-9)
    np.testing.assert_array_equal(
        collect_vectors(model.asBuiltin().transform(frame)), design[:, :-1]
    )


@pytest.mark.slow
def test_dummy_coding_counts_pooled_levels_as_the_reference(spark):
    frame = spark.range(2300).selectExpr("id", "concat('v', if(id < 2000, id div 2, id)) AS town")
    selector = CorrelationFilter(inputCols=["town"], outputCol="features")
    x = collect_vectors(selector.setCategoricalEncoding("dummy").fit(frame).transform(frame))
    assert x.sum(axis=0).tolist() == [2] * 999
    assert not x[2000:].any()


def test_a_model_of_format_1_keeps_a_slot_for_missing_under_dummy_coding(spark):
    model = CorrelationFilterModel.load(FIXTURE_DIRECTORY / "format1" / "CorrelationFilterModel")
    rows = spark.createDataFrame(*SCORING_ROWS)
    one_hot = [name for name in get_slot_names(model.transform(rows)) if name.startswith("plan")]
    with pytest.warns(UserWarning, match="'plan' keeps a slot"):
        dummy = get_slot_names(model.setCategoricalEncoding("dummy").transform(rows))
    assert [name for name in dummy if name.startswith("plan")] == [*one_hot[1:-2], one_hot[-1]]


def test_the_loop_for_wide_tables_builds_the_same_vectors(model, new_rows, monkeypatch):
    imputing_model = model.copy().setHandleInvalid("impute").setCategoricalEncoding("index")
    monkeypatch.setattr("sparkfs._encoding.encoder._MAX_UNROLLED_COLUMNS", 100)
    expected = collect_vectors(imputing_model.transform(new_rows))
    monkeypatch.setattr("sparkfs._encoding.encoder._MAX_UNROLLED_COLUMNS", 0)
    np.testing.assert_array_equal(collect_vectors(imputing_model.transform(new_rows)), expected)
    with pytest.raises(Exception, match="missing values.* in 'price'"):
        model.transform(new_rows).collect()


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["onehot", "index", "dummy"])
@pytest.mark.parametrize("invalid", ["impute", "keep", "skip"])
def test_builtin_stages_build_the_same_vectors(model, new_rows, encoding, invalid):
    variant = model.copy().setCategoricalEncoding(encoding).setHandleInvalid(invalid)
    builtin, expected = variant.asBuiltin().transform(new_rows), variant.transform(new_rows)
    np.testing.assert_array_equal(collect_vectors(builtin), collect_vectors(expected))
    assert builtin.schema["features"].metadata == expected.schema["features"].metadata
    assert builtin.columns == [*new_rows.columns, "features"]


def test_slot_names_are_unique_in_the_model_and_builtin_stages(spark):
    plans = ["pro", "pro", "pro", "__missing", "__missing", "basic"]
    rows = [(i, plan, i % 3) for i, plan in enumerate(plans)]
    frame = spark.createDataFrame(rows, ["id", "plan", "plan_pro"])
    model = CorrelationFilter(inputCols=["plan", "plan_pro"], outputCol="features").fit(frame)
    levels = ["pro_2", "__missing", "basic", "__unseen", "__missing_2"]
    for stage in (model, model.asBuiltin()):
        assert get_slot_names(stage.transform(frame)) == [
            *(f"plan_{x}" for x in levels),
            "plan_pro",
        ]


def test_builtin_stages_accept_dotted_names_and_an_empty_level(spark):
    rows = [(0, "", 1.0), (1, "", 3.0), (2, "x", 1.0), (3, "x", 3.0)]
    frame = spark.createDataFrame(rows, ["id", "a.b", "c`d"])
    model = CorrelationFilter(inputCols=["a.b", "c`d"], outputCol="out.put").fit(frame)
    assert model.asBuiltin().transform(frame).collect() == model.transform(frame).collect()


def test_a_column_of_only_nulls_scores_as_missing(spark, model):
    row = spark.sql("SELECT 0 id, 7.0 price, true member, NULL `the pet`")
    for stage in (model, model.asBuiltin()):
        assert collect_vectors(stage.transform(row)).tolist() == [[7, 1, 0, 0, 0, 1]]


def test_old_vectors_and_struct_fields_are_named_as_the_cause(spark):
    frame = spark.createDataFrame([(OldVectors.dense([1, 2]), Row(field=1.0))], ["features", "s"])
    for selector in (CorrelationFilter(), create_regression_selector(["features"], "s")):
        with pytest.raises(TypeError, match="pyspark.mllib.*convertVectorColumnsToML"):
            selector.validate(frame.withColumn("s", F.lit(1.0)).schema)
    with pytest.raises(ValueError, match="a field of a struct.*withColumn.$"):
        CorrelationFilter(inputCols=["s.field"], weightCol="s.field").fit(frame)


@pytest.mark.slow
def test_the_jvm_loads_builtin_stages_without_python(spark, model, new_rows, tmp_path):
    model.asBuiltin().save(str(tmp_path / "stock"))
    jvm_model = spark._jvm.org.apache.spark.ml.PipelineModel.load(str(tmp_path / "stock"))
    assert (
        jvm_model.transform(new_rows.limit(2)._jdf)
        .select("features", spark._sc._gateway.new_array(spark._jvm.String, 0))
        .count()
        == 2
    )
    with pytest.raises(Exception, match="missing values.* in 'price'"):
        PipelineModel._from_java(jvm_model).transform(new_rows).collect()


def test_builtin_stages_for_vector_inputs(spark):
    frame = assemble_vector(to_spark(spark, create_signal_table()), ["a", "copy", "b"], "given")
    sliced = CorrelationFilter(featuresCol="given", outputCol="features").fit(frame)
    joined = create_regression_selector(
        ["given", "noise1"], outputCol="features", numFeatures=2
    ).fit(frame)
    for model in (sliced, joined):
        np.testing.assert_array_equal(
            collect_vectors(model.asBuiltin().transform(frame)),
            collect_vectors(model.transform(frame)),
        )


def test_missing_values_in_a_sliced_vector_are_imputed_or_skipped(spark):
    table = create_signal_table()
    table.loc[2, "b"] = np.nan
    frame = assemble_vector(to_spark(spark, table), ["a", "copy", "b"])
    model = CorrelationFilter(handleInvalid="impute").fit(frame)
    assert collect_vectors(model.transform(frame))[2, 1] == table.b.median()
    assert model.setHandleInvalid("skip").transform(frame).count() == 399


def test_an_indexed_column_keeps_its_level_names(spark):
    frame = spark.createDataFrame([("x",), ("y",), ("y",)], ["raw"])
    frame = StringIndexer(inputCol="raw", outputCol="kind").fit(frame).transform(frame)
    out = CorrelationFilter(inputCols=["kind"], outputCol="features").fit(frame).transform(frame)
    assert get_slot_names(out)[:2] == ["kind_y", "kind_x"]


def test_text_that_is_not_utf8_is_still_a_level(spark):
    frame = spark.range(6).selectExpr("id", "string(if(id < 4, X'e9', X'e8')) AS town")
    model = CorrelationFilter(inputCols=["town"], outputCol="features", categoricalEncoding="index")
    assert collect_vectors(model.fit(frame).transform(frame))[:, 0].tolist() == [0, 0, 0, 0, 1, 1]


def test_scoring_errors_name_the_column(model, new_rows):
    with pytest.raises(TypeError, match="'price' was a number in the fit, but has type string"):
        model.transform(new_rows.withColumn("price", F.lit("7")))
    with pytest.raises(Exception, match="infinity in 'price'"):
        model.transform(new_rows.withColumn("price", F.lit(float("inf")))).collect()


def test_imputing_needs_medians_from_the_fit(spark):
    frame = to_spark(spark, create_signal_table())
    model = CorrelationFilter(inputCols=["a"]).fit(frame).setOutputCol("features")
    with pytest.raises(ValueError, match="no medians.*Fit again"):
        model.setHandleInvalid("impute").transform(frame)


def test_short_numeric_codes_are_categories_with_a_warning(spark):
    frame = spark.range(40).selectExpr("string(id % 3) AS grade")
    with pytest.warns(UserWarning, match="'grade' looks numeric"):
        assert CorrelationFilter(inputCols=["grade"]).fit(frame).selectedCols == ["grade"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wa_churn", "ames"])
def test_raw_columns_reach_a_learner_with_no_other_stage(spark, tmp_path, name):
    table = datasets.load_rdataset(f"modeldata/{name}")
    if name == "wa_churn":
        table["label"] = 1.0 * (table.pop("churn") == "Yes")
        learner = LogisticRegression(maxIter=10)
        encoding = "onehot"
        evaluator = BinaryClassificationEvaluator()
    else:
        table["label"] = table.pop("Sale_Price")
        learner = GBTRegressor(maxIter=3)
        encoding = "index"
        evaluator = RegressionEvaluator(metricName="r2")
    selector = CorrelationFilter(
        inputCols=list(table.columns[:-1]),
        outputCol="features",
        handleInvalid="impute",
        categoricalEncoding=encoding,
    )
    Pipeline(stages=[selector, learner]).fit(to_spark(spark, table)).save(str(tmp_path / "m"))
    table["contract" if name == "wa_churn" else "Street"] = "never seen"
    scored = PipelineModel.load(str(tmp_path / "m")).transform(to_spark(spark, table))
    assert evaluator.evaluate(scored) > 0.75

"""Strings are equal as Spark compares them, and CHAR and VARCHAR are strings."""

import numpy as np
import pytest
from pyspark.ml.classification import DecisionTreeClassifier
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.sql import functions as F

import sparkfs
from sparkfs._data.collation import normalize_strings
from sparkfs._data.value_counts import LabelSummary
from sparkfs.auto.holdout import Holdout
from tests.sequential.test_selector import create_classification_selector
from tests.tables import collect_vectors, create_signal_table, to_spark
from tests.test_contract import NAMES, SelectorFactory

SLOW_ICU = pytest.param("UNICODE_CI_AI", marks=pytest.mark.slow)


def build_spelling_sql(text_sql, collation):
    """Build the SQL for ``text_sql`` in one of three spellings, by the row's id."""
    spellings = f"array(lower({text_sql}), upper({text_sql}), initcap({text_sql}))"
    return f"collate({spellings}[int(id % 3)], '{collation}')"


def create_groups(spark, collation):
    """Create 100 groups of 12 rows. ``leak`` identifies the group, which has one label."""
    group = "id div 12"
    signal = f"pmod(xxhash64({group}, 1), 1000) / 1000"
    return spark.range(1200).selectExpr(
        "id",
        f"{build_spelling_sql(f"concat('shop', {group})", collation)} AS shop",
        f"double(pmod(xxhash64({group}, 2), 1000)) AS leak",
        f"double({signal} > 0.5) AS label",
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "collation", ["UTF8_LCASE", "UTF8_LCASE_RTRIM", "UTF8_BINARY_RTRIM", "de_CI_AI_RTRIM"]
)
def test_normalized_bytes_are_equal_where_spark_finds_the_strings_equal(spark, collation):
    # Every character with a case, alone and at the end of a word, and with trailing whitespace.
    letters = [c for c in map(chr, range(0x20000)) if c.lower() != c.upper()]
    strings = [*letters, *(f"a{c}" for c in letters), "i\u0307", "a ", "A  ", "a\t", " a", "", None]
    frame = spark.createDataFrame([(text,) for text in strings], "text string")
    frame = frame.selectExpr(*(f"collate(text, '{collation}') AS {name}" for name in "ab"))
    counts = normalize_strings(frame, ["b"]).selectExpr(
        "count_if(NOT a <=> b)", "count(DISTINCT a)", "count(DISTINCT binary(b))"
    )
    changed_count, expected_count, spelling_count = counts.first()
    assert changed_count == 0
    assert spelling_count == expected_count < len(strings) - 1


@pytest.mark.slow
@pytest.mark.parametrize("group_sql", ["shop", "struct(shop)", "collate(shop, 'UNICODE_CI')"])
def test_a_group_is_not_split_by_spelling(spark, group_sql):
    data = create_groups(spark, "UTF8_LCASE")
    selector = create_classification_selector(
        ["leak"],
        estimator=DecisionTreeClassifier(maxDepth=20, maxBins=128),
        evaluator=MulticlassClassificationEvaluator(metricName="accuracy"),
        groupCol="shop",
    )
    with pytest.warns(UserWarning, match="selected none"):
        selector.fit(data.withColumn("shop", F.expr(group_sql)))
    if group_sql == "shop":
        by_bytes = data.withColumn("shop", F.expr("string(shop)"))
        assert selector.fit(by_bytes).selectedCols == ["leak"]


@pytest.mark.slow
@pytest.mark.parametrize("collation", ["UTF8_LCASE", "UNICODE_CI"])
def test_the_holdout_does_not_split_a_group_or_class_by_spelling(spark, collation):
    label_sql = build_spelling_sql("if(label = 1, 'yes', 'no')", collation)
    data = create_groups(spark, collation).withColumn("label", F.expr(label_sql))
    label = LabelSummary.from_frame(data, "label")
    assert [name.lower() for name in label.value_counts.index] == ["no", "yes"]
    rows = Holdout(0.25, label, ["leak"], group_column="shop").mark_test_rows(data).toPandas()
    assert (rows.groupby(rows.c0 // 12).held_out.nunique() == 1).all()
    assert rows.held_out.mean() == pytest.approx(0.25, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_collated_category_and_label_give_the_report_of_one_spelling(spark, name):
    table = create_signal_table().assign(b=lambda t: np.where(t.b > 0, "high", "low"))
    plain = to_spark(spark, table)
    collated = plain.withColumn("b", F.expr(build_spelling_sql("b", "UTF8_LCASE")))
    params = {"inputCols": ["a", "b", "noise1"]}
    if name == "BorutaSelector":
        label_sql = "if(label = 1, 'yes', 'no')"
        plain = plain.withColumn("label", F.expr(label_sql))
        collated = collated.withColumn("label", F.expr(build_spelling_sql(label_sql, "UTF8_LCASE")))
    selector = SelectorFactory(name).create_supervised(**params)
    assert selector.fit(collated).report().equals(selector.fit(plain).report())


@pytest.mark.connect
@pytest.mark.parametrize("collation", ["UTF8_LCASE", SLOW_ICU])
def test_a_saved_model_encodes_any_spelling_as_the_fit_did(spark, collation, tmp_path):
    city_sql = build_spelling_sql("if(id % 4 = 0, 'zürich', 'bern')", collation)
    data = spark.range(24).selectExpr(f"{city_sql} AS city")
    selector = sparkfs.QualityFilter(
        inputCols=["city"], outputCol="features", categoricalEncoding="index"
    )
    selector.fit(data).save(tmp_path / "model")
    model = sparkfs.QualityFilterModel.load(tmp_path / "model")
    cities = ["bERN", "zÜRICH", "Zurich", "Basel", None]
    rows = spark.createDataFrame(list(enumerate(cities)), "id int, city string")
    expected = [0, 1, 1 if collation.endswith("_AI") else 2, 2, 3]
    assert collect_vectors(model.transform(rows)).ravel().tolist() == expected
    collated = rows.withColumn("city", F.collate("city", collation))
    assert collect_vectors(model.asBuiltin().transform(collated)).ravel().tolist() == expected


@pytest.mark.slow
def test_mllib_fits_read_a_category_with_an_icu_collation(spark):
    table = create_signal_table().assign(a=lambda t: np.where(t.a > 0, "high", "low"))
    data = to_spark(spark, table).withColumn("a", F.expr(build_spelling_sql("a", "UNICODE_CI")))
    selector = create_classification_selector(
        ["noise1", "a"], engine="spark", numFeatures=1, numFolds=2
    )
    assert selector.fit(data).selectedCols == ["a"]


@pytest.mark.parametrize("group_sql", ["parse_json('1')", "array(parse_json('1'))", "map(1, 2)"])
def test_a_group_that_spark_cannot_compare_is_refused(spark, group_sql):
    data = spark.range(9).selectExpr("id AS a", "id % 2 AS label", f"{group_sql} AS shop")
    with pytest.raises(TypeError, match="groupCol 'shop' has type .*variant_get"):
        sparkfs.BorutaSelector(inputCols=["a"], groupCol="shop").validate(data.schema)

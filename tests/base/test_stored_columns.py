"""Patterns, struct fields, arrays and Vectors in inputCols."""

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.feature import HashingTF
from pyspark.ml.functions import array_to_vector
from pyspark.sql import functions as F

from sparkfs import AutoSelector, CorrelationFilter, QualityFilter, writeReport
from tests.base.selector_factory import SELECTOR_NAMES, create_selector
from tests.tables import assemble_vector, collect_vectors, count_jobs, get_slot_names, to_spark

pytestmark = pytest.mark.connect

CANDIDATES = ["wx_a", "profile.b", "profile.home.flat", "embedding", "vector"]


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(300, 6)), columns=[*"abcdef"])
    label = table.a + table.b + table.c + 0.1 * rng.normal(size=len(table))
    return table.assign(label=label, id=table.index)


@pytest.fixture(scope="module")
def data(spark, table):
    """The signals are a column, a struct field and the second element of an array."""
    frame = to_spark(spark, table, 2).selectExpr(
        "id",
        "a AS wx_a",
        "map(1, 2) AS wx_tags",
        "named_struct('b', b, 'home', named_struct('flat', 1), 'day', date'2020-01-01') AS profile",
        "array(d, c, e) AS embedding",
        "label",
    )
    return frame.withColumn("vector", array_to_vector(F.expr("array(1D, 2D)"))).localCheckpoint()


@pytest.fixture(scope="module", params=SELECTOR_NAMES)
def model(request, data):
    entries = ["wx_*", "profile.*", "embedding", "vector"]
    return create_selector(request.param, inputCols=entries, outputCol="out").fit(data)


def test_every_selector_takes_stored_columns(model, data, table):
    assert model.getInputCols() == model.report().feature.tolist() == CANDIDATES
    assert model.plot().axes
    keeps_constants = type(model).__name__ == "CorrelationFilterModel"
    expected_names = CANDIDATES if keeps_constants else ["wx_a", "profile.b", "embedding"]
    assert model.selectedCols == expected_names
    assert [CANDIDATES[i] for i in model.selectedFeatures] == expected_names
    if keeps_constants:
        return
    out = model.transform(data.withColumn("wx_later", F.lit(1.0)))
    assert out.columns == [*data.columns[:-1], "wx_later", "out"]
    assert out.schema["profile"].dataType.names == ["b", "day"]
    assert get_slot_names(out, "out") == [
        "wx_a",
        "profile.b",
        *(f"embedding_{i}" for i in range(3)),
    ]
    np.testing.assert_array_equal(collect_vectors(out, "out"), table[[*"abdce"]])


@pytest.fixture(scope="module")
def quality_model(data):
    return QualityFilter(inputCols=CANDIDATES, outputCol="out", handleInvalid="keep").fit(data)


def test_a_loaded_model_needs_no_dropped_field_and_accepts_nulls(spark, quality_model, tmp_path):
    quality_model.save(tmp_path / "model")
    rows = spark.sql(
        "SELECT * FROM VALUES (0, 1D, named_struct('b', 2D), array(3, NULL, 5)), "
        "(1, 6D, NULL, NULL) AS t(id, wx_a, profile, embedding)"
    )
    out = type(quality_model).load(tmp_path / "model").transform(rows)
    assert out.drop("out").collect() == rows.collect()
    np.testing.assert_array_equal(
        collect_vectors(out, "out"), [[1, 2, 3, np.nan, 5], [6, *[np.nan] * 4]]
    )


@pytest.mark.classic
def test_transform_runs_no_job(spark, quality_model, data):
    assert count_jobs(spark, lambda: quality_model.transform(data)) == 0


def test_transform_reads_a_stream(spark, quality_model, data, table, tmp_path):
    data.write.parquet(path := str(tmp_path / "input"))
    stream = quality_model.transform(spark.readStream.schema(data.schema).parquet(path))
    writer = stream.writeStream.format("memory").queryName("stored_columns")
    writer.trigger(availableNow=True).start().awaitTermination()
    out = spark.table("stored_columns")
    np.testing.assert_array_equal(collect_vectors(out, "out"), table[[*"abdce"]])


def test_dropping_fields_keeps_nulls_metadata_and_any_name(spark):
    names = ["it's `x`", "a.b", "${env:HOME}"]
    inner = F.struct(
        (F.col("id") % 3).alias(names[0], metadata={"comment": "kept"}),
        F.lit(None).cast("int").alias(names[1]),
        (F.col("id") % 2).alias(names[2]),
    )
    outer = F.when(F.col("id") != 0, F.struct(F.when(F.col("id") != 1, inner).alias("t")))
    empty = F.expr("named_struct('u', named_struct('v', 1))")
    frame = spark.range(30).select("id", outer.alias("s"), empty.alias("empty"))
    model = QualityFilter(inputCols=["s.*", "EMPTY.u.v"]).fit(frame)
    assert model.droppedCols == ["s.t.a.b", "empty.u.v"]
    out = model.transform(frame)
    assert out.columns == ["id", "s"]
    inner_type = out.schema["s"].dataType["t"].dataType
    assert (inner_type.names, inner_type[0].metadata) == (names[::2], {"comment": "kept"})
    assert [row.s for row in out.orderBy("id").head(3)] == [None, (None,), ((2, 0),)]


def test_an_exact_name_wins_and_a_pattern_skips_roles(spark, table):
    frame = to_spark(spark, table).selectExpr(
        "a AS `x*`", "a AS x1", "b AS `s.b`", "struct(a AS b, c) AS s", "1 AS w", "label"
    )
    assert CorrelationFilter(inputCols=["x*"]).fit(frame).selectedCols == ["x*"]
    model = CorrelationFilter(inputCols=["s.c", "*", "s*"], weightCol="w", keepCols=["x[0-9]"])
    model = model.fit(frame)
    assert model.getInputCols() == ["s.c", "x*", "x1", "s.b"]
    assert (model.getKeepCols(), model.droppedCols) == (["x1"], ["x*"])


def test_keep_cols_patterns_match_slots(spark, table):
    frame = assemble_vector(to_spark(spark, table).withColumn("a2", F.col("a")), ["a", "a2", "b"])
    assert CorrelationFilter(keepCols=["a?"]).fit(frame).droppedCols == ["a"]


@pytest.mark.parametrize("name", SELECTOR_NAMES)
def test_bad_names_are_refused_before_any_job(name, data):
    frame = data.withColumn("words", F.array(F.lit("x"))).where("raise_error(string(id)) IS NULL")
    for params, error, message in [
        ({"inputCols": ["wx_a", "zz_*"]}, ValueError, r"'zz_\*', which matches no candidate"),
        ({"inputCols": ["wx_t*"]}, ValueError, "It skips 'wx_tags'"),
        ({"inputCols": ["lab*"]}, ValueError, "It skips 'label'"),
        ({"inputCols": ["zz_*"], "allowMissingColumns": True}, ValueError, "None of inputCols"),
        ({"inputCols": ["wx_*"], "keepCols": ["emb*"]}, ValueError, "keepCols has the pattern"),
        ({"inputCols": ["profile.bb"]}, ValueError, "Did you mean 'profile.b'"),
        ({"inputCols": ["profile"]}, TypeError, r"is a struct.*'profile\.\*'"),
        ({"inputCols": ["wx_tags"]}, TypeError, "'wx_tags' has type map"),
        ({"inputCols": ["words"]}, TypeError, "'words' has type array<string>"),
    ]:
        with pytest.raises(error, match=message):
            create_selector(name, **params).fit(frame)


def test_an_array_of_varying_length_is_refused_by_name(data, quality_model):
    frame = data.withColumn("embedding", F.expr("if(id = 9, array(double(NULL)), embedding)"))
    with pytest.raises(ValueError, match="'embedding' differ in size"):
        QualityFilter(inputCols=["embedding"]).fit(frame)
    with pytest.raises(Exception, match="'embedding'.*size was 3, but is now 1"):
        quality_model.transform(frame).collect()


@pytest.mark.usefixtures("on_both_paths")
def test_a_candidate_is_redundant_only_if_all_of_its_slots_are(spark, table):
    slots = {"a": ["a"], "u": ["b", "c"], "v": ["c", "a"], "w": ["b", "d"]}
    frame = to_spark(spark, table).selectExpr(
        "a", "array(b, c) AS u", "array(-c, -a) AS v", "array(b, d) AS w", "if(e > 0, 'p', 'n') s"
    )
    model = CorrelationFilter(inputCols=["*"]).fit(frame)
    report = model.report().set_index("feature")
    assert (model.droppedCols, report.partner["v"]) == (["v"], "u")
    assert report.reason["w"].startswith("1 of 2 slots passed. For 'w[1]': Kept")
    expected = [
        [table.corr().abs().loc[rows, columns].max(axis=None) for columns in slots.values()]
        for rows in slots.values()
    ]
    np.testing.assert_allclose(model.correlations.abs().iloc[:4, :4], expected)
    assert model.correlations.loc["a", "v"] == pytest.approx(-1)


def test_a_pipeline_chains_patterns_and_writes_a_report(data, tmp_path):
    entries = ["wx_*", "profile.b", "profile.home.*", "embedding"]
    stages = [
        QualityFilter(inputCols=entries, labelCol="label"),
        CorrelationFilter(inputCols=entries, allowMissingColumns=True, outputCol="out"),
    ]
    model = Pipeline(stages=stages).fit(data)
    assert model.stages[1].getInputCols() == ["wx_a", "profile.b", "embedding"]
    writeReport(model, tmp_path, data.where("id < 200"), data.where("id >= 200"))
    page = (tmp_path / "report.html").read_text()
    assert "profile.home.flat" in page
    assert "R²" in page


def test_builtin_stages_read_struct_fields_but_no_arrays(data, table, quality_model):
    model = QualityFilter(inputCols=["profile.*", "wx_a"], outputCol="out").fit(data)
    out = model.asBuiltin().transform(data)
    np.testing.assert_array_equal(collect_vectors(out, "out"), table[["b", "a"]])
    with pytest.raises(ValueError, match="cannot read the array 'embedding'"):
        quality_model.asBuiltin()


@pytest.mark.slow
def test_auto_selector_infers_fields_and_arrays(data):
    selector = AutoSelector(excludeCols=["id", "profile.home"], holdoutFraction=0.2)
    model = selector.fit(data)
    assert model.getInputCols() == model.selectedCols == ["wx_a", "profile.b", "embedding"]


@pytest.mark.slow
def test_a_wide_sparse_vector_is_one_candidate(spark):
    frame = spark.range(50).selectExpr("id % 3 AS x", "array(string(id % 5)) AS words")
    frame = HashingTF(inputCol="words", outputCol="text").transform(frame)
    assert QualityFilter(inputCols=["x", "text"]).fit(frame).selectedCols == ["x", "text"]

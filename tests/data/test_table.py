"""The data path: keys, samples and levels, on the driver and on executors."""

from collections import Counter
from datetime import date
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.linalg import Vectors

from sparkfs._data import duplicates, record_batches
from sparkfs._data.batch import Batch
from sparkfs._data.input_spec import InputSpec
from sparkfs._data.schema import Candidate, get_column_kind
from sparkfs._data.table import Table
from sparkfs._spark.context import assume_small_input, open_fit_context
from sparkfs._validation.folds import Folds
from tests.tables import to_spark


def create_table(context, frame, on_driver=True):
    context.max_driver_bytes = 2**30 * on_driver
    candidates = [Candidate(column.name, get_column_kind(column)) for column in frame.schema]
    table = Table(context, InputSpec(frame, candidates, candidates))
    assert table.row_count  # It is read now, under this limit.
    return table


def collect_rows(table):
    batch = Batch.concatenate([batch for _, batch in table.batches.collect()])
    return batch.select_rows(np.argsort(batch.keys))


def test_identical_rows_get_the_same_distinct_keys_on_both_paths(spark, fit_context):
    rows = pd.DataFrame(np.random.default_rng(0).integers(0, 2, (5000, 3)), columns=list("abc"))
    rows.loc[0] = 7
    local = collect_rows(create_table(fit_context, to_spark(spark, rows)))
    remote = collect_rows(
        create_table(fit_context, to_spark(spark, rows[::-1], 5), on_driver=False)
    )
    assert len(set(local.keys)) == 5000
    np.testing.assert_array_equal(local.keys, remote.keys)
    np.testing.assert_array_equal(local.values, remote.values)
    cells = pd.crosstab(
        local.values @ [1, 2, 4],
        Folds.create_random(3, lambda batch: batch.keys, {}).assign_parts(local),
    )
    assert (cells.head(8) > 150).all(axis=None)


def test_null_position_distinguishes_rows(spark, fit_context):
    rows = [(1.0, None, "x", None), (None, 1.0, "x", None), (1.0, None, None, "x")]
    frame = spark.createDataFrame(rows, "a double, b double, s string, t string")
    patterns = np.isnan(collect_rows(create_table(fit_context, frame, on_driver=False)).values)
    assert len(np.unique(patterns, axis=0)) == 3


@pytest.mark.parametrize("on_driver", [True, False])
def test_null_vector_position_distinguishes_rows(spark, fit_context, on_driver):
    v = Vectors.dense([1.0])
    frame = spark.createDataFrame([(None, v), (v, None)], ["a", "b"])
    table = create_table(fit_context, frame, on_driver)
    assert np.isnan(collect_rows(table).values).sum(axis=0).tolist() == [1, 1]
    assert not table.row_cache.has_duplicates


@pytest.mark.slow
def test_a_large_table_has_the_same_sample_and_levels_on_both_paths(spark, fit_context):
    frame = spark.range(0, 130_000, 1, 3).selectExpr(
        "id % 2 AS flag", "if(id % 10 = 0, 'common', concat('id', id % 100000)) AS name"
    )
    local, remote = (
        create_table(fit_context, frame),
        create_table(fit_context, frame, on_driver=False),
    )
    np.testing.assert_array_equal(local.sample.keys, remote.sample.keys)
    assert len(local.sample) == pytest.approx(100_000, rel=0.02)
    assert local.levels[1].values == remote.levels[1].values
    assert (local.levels[1].values[0], len(local.levels[1])) == ("common", 1000)


def test_vectors_of_unequal_size_raise_value_error(spark, fit_context):
    frame = spark.createDataFrame([(Vectors.dense([1, 2]),), (Vectors.sparse(3, {}),)], ["v"])
    vector = [Candidate("v", "vector", [{"type": "numeric"}] * 2)]
    with pytest.raises(ValueError, match=r"^The Vectors in 'v' differ in size: found 3 and 2"):
        _ = Table(fit_context, InputSpec(frame, vector, vector), is_single_pass=True).statistics


@pytest.fixture(params=["in files", "through Spark"])
def storage_context(request, fit_context):
    """A FitContext that caches batches in files, as on a local master, or in Spark."""
    if request.param == "through Spark":
        fit_context.shared_directory = None
    return fit_context


@pytest.mark.slow
def test_duplicates_are_indexed_across_batches_partitions_and_tasks(
    spark, storage_context, monkeypatch
):
    monkeypatch.setattr(duplicates, "_KEYS_PER_TASK", 20_000)
    values = "CASE WHEN id % 2 = 0 THEN 0 WHEN id % 3 = 0 THEN id % 999 ELSE id END AS x"
    frame = spark.range(0, 50_000, 1, 2).selectExpr(values)
    rows = collect_rows(create_table(storage_context, frame, on_driver=False))
    actual = pd.DataFrame({"x": rows.values[:, 0]} | rows.roles).sort_values(
        ["x", "duplicate_index"]
    )
    assert actual.x.tolist() == sorted(frame.toPandas().x)
    assert actual["duplicate_index"].tolist() == actual.groupby("x").cumcount().tolist()
    assert actual.duplicate_count.tolist() == actual.groupby("x").x.transform("size").tolist()


@pytest.mark.slow
def test_a_small_fraction_from_the_cached_sample_has_the_same_rows(spark, storage_context):
    frame = spark.range(0, 4000, 1, 3).selectExpr("id % 3000 AS x", "concat('n', id % 3000) name")
    local = create_table(storage_context, frame)
    remote = create_table(storage_context, frame, on_driver=False)
    local_rows, remote_rows = (
        record_batches.to_spark_batch(t.row_cache.sample_rows(0.05), ["strings", "duplicate_index"])
        for t in (local, remote)
    )
    assert local_rows.num_rows == pytest.approx(200, rel=0.25)
    assert local_rows.to_pydict() == remote_rows.to_pydict()


def test_row_cache_frame_preserves_passthrough_columns_of_any_type(spark, storage_context):
    rows = [
        (1.0, "é", Vectors.sparse(2, {1: 3}), [["k"]], date(1500, 1, 1), Decimal("1.10")),
        (1.0, "é", Vectors.sparse(2, {1: 3}), [["k"]], date(1500, 1, 1), Decimal("1.10")),
        (2.0, None, None, None, None, None),
        (3.0, "", Vectors.dense(4, 5), [[]], date(2020, 2, 29), Decimal(-7)),
    ]
    frame = spark.createDataFrame(rows, ["x", "s", "v", "m", "d", "n"])
    vector = Candidate("v", "vector", [{"type": "numeric"}] * 2)
    columns = [Candidate("x", "number"), Candidate("s", "text"), vector]
    table = Table(
        storage_context,
        InputSpec(frame, columns, columns, passthrough_columns=["v", "m", "d", "n"]),
    )
    expressions = [
        "numbers[0]",
        "string(strings[0])",
        *table.input_spec.passthrough_aliases,
        "vector2",
        "duplicate_index",
    ]
    actual = table.row_cache.frame.selectExpr(*expressions).collect()
    assert sorted((row[:6] for row in actual), key=lambda row: row[0]) == rows
    assert all(row[2] == row.vector2 for row in actual)
    assert sorted(row.duplicate_index for row in actual) == [0, 0, 0, 1]


@pytest.mark.classic
def test_the_files_of_a_local_master_last_as_long_as_the_fit(spark):
    with open_fit_context(spark, "test") as context:
        create_table(context, spark.range(10_000), on_driver=False)
        files = list(Path(context.shared_directory).glob("sparkfs_*/*"))
        assert sum(file.stat().st_size for file in files) > 80_000
    assert not list(Path(context.shared_directory).glob("sparkfs_*"))


def test_a_single_partition_is_repartitioned_over_idle_cores(spark, fit_context):
    fit_context.core_count = 6
    table = create_table(fit_context, spark.range(0, 60_000, 1, 1), on_driver=False)
    tasks = table.batches.transform(lambda pairs: [(0, sum(len(rows) for _, rows in pairs))])
    assert [rows for _, rows in tasks.collect()] == [10_000] * 6


@pytest.mark.classic
def test_a_small_input_is_read_without_a_worker_and_gives_the_same_rows(
    spark, fit_context, monkeypatch
):
    frame = spark.range(0, 90, 1, 3).selectExpr("id % 80 AS x", "concat('n', id % 4) AS name")
    expected = collect_rows(create_table(fit_context, frame))
    with assume_small_input(), open_fit_context(spark, "test") as small_context:
        with monkeypatch.context() as patch:
            patch.setattr(spark.sparkContext, "pythonExec", "/absent/python")
            table = create_table(small_context, frame)
            actual = collect_rows(table)
        np.testing.assert_array_equal(actual.keys, expected.keys)
        np.testing.assert_array_equal(actual.values, expected.values)
        assert table.row_cache.frame.where("duplicate_index = 1").count() == 10


def test_strings_are_preserved_for_any_bytes_and_collation(spark, fit_context):
    values = [b"", None, b"a", b"\xff\x00", "é".encode(), b"ab"]
    rows = [(a, b, None) for a in values for b in values]
    first = "collate(string(a), 'UTF8_LCASE')"
    frame = spark.createDataFrame(rows, "a binary, b binary, c string")
    table = create_table(fit_context, frame.selectExpr(f"{first} AS a", "string(b) AS b", "c"))
    actual = record_batches.to_spark_batch(table.sampled_rows, ["strings"])["strings"].to_pylist()
    # UTF8_LCASE equates an invalid byte to U+FFFD.
    assert spark.sql("SELECT collate(string(X'FF'), 'UTF8_LCASE') = '\ufffd'").first()[0]
    expected = [(a and a.decode(errors="replace").encode(), b, c) for a, b, c in rows]
    assert Counter(map(tuple, actual)) == Counter(expected)
    assert not table.row_cache.has_duplicates
    nulls = create_table(fit_context, frame.select("c"))
    assert (nulls.statistics.missing_counts.tolist(), len(nulls.levels[0])) == ([36], 0)
    assert np.isnan(nulls.sample.values).all()


def test_duplicate_indexing_preserves_partitions_separated_by_empty_ones(spark, fit_context):
    frame = spark.range(0, 8000, 1, 8).where("id div 1000 % 4 = 0").selectExpr("id % 900 AS x")
    batches = create_table(fit_context, frame, on_driver=False).batches
    tasks = batches.transform(lambda pairs: [(0, sum(len(rows) for _, rows in pairs))])
    assert [rows for _, rows in tasks.collect() if rows] == [1000, 1000]


@pytest.mark.parametrize("limit", [0, 2**30])
def test_passthrough_strings_are_not_collected(spark, fit_context, limit):
    fit_context.max_driver_bytes = limit
    frame = spark.range(100).selectExpr("id AS x", "repeat('word ', 2000 + id) AS text")
    columns = [Candidate("x", "number")]
    table = Table(fit_context, InputSpec(frame, columns, columns, passthrough_columns=["text"]))
    assert table.sampled_rows.num_rows == 100
    assert table.sampled_rows.nbytes < 10_000


def test_filtered_and_unfiltered_batches_have_one_schema(spark, fit_context):
    fit_context.max_driver_bytes = 0
    frame = spark.range(0, 20, 1, 2).selectExpr("id AS x", "'a' AS s", "nullif(id, 3) AS y")
    columns = [Candidate("x", "number"), Candidate("s", "text")]
    table = Table(fit_context, InputSpec(frame, columns, columns, {"label": "y"}))
    (_, first), (_, second) = table.packed_rows.collect()
    assert (first.num_rows, second.num_rows) == (9, 10)
    assert first.schema == second.schema

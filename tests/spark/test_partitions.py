"""ExecutorCollection, paged collection, and the settings that a fit overrides."""

from unittest import mock

import numpy as np
import pytest
from pyspark.errors import PySparkException
from pyspark.ml.linalg import Vectors

from sparkfs._spark import partitions
from sparkfs._spark.context import open_fit_context
from sparkfs._spark.partitions import ExecutorCollection


def test_multi_segment_values_round_trip_through_a_shuffle_and_a_cache(spark, fit_context):
    collection = ExecutorCollection.from_frame(fit_context, spark.range(0, 2, 1, 2), 2).flat_map(
        lambda _, rows: ((key, np.full(5000, key + rows["id"][0].as_py())) for key in range(3))
    )
    totals = collection.group_by_key(2).map(lambda values: int(sum(values).sum())).cache()
    assert dict(totals.collect()) == {0: 5000, 1: 15_000, 2: 25_000}
    assert totals.select([1]).collect() == [(1, 15_000)]


def test_a_dense_vector_is_sent_with_empty_indices_and_a_null_one_stays_null(spark, fit_context):
    vectors = [Vectors.dense(1, 2), Vectors.sparse(2, {1: 3}), None]
    frame = spark.createDataFrame([(v,) for v in vectors], ["v"])
    batches = ExecutorCollection.from_frame(fit_context, frame, 1).map(
        lambda rows: rows["v"].to_pylist()
    )
    assert [v for _, values in batches.collect() for v in values] == [
        {"type": 1, "size": None, "indices": [], "values": [1, 2]},
        {"type": 0, "size": 2, "indices": [1], "values": [3]},
        None,
    ]


def test_states_of_a_large_cluster_merge_as_a_tree(spark, fit_context):
    fit_context.core_count = 100
    collection = ExecutorCollection.from_frame(fit_context, spark.range(0, 90, 1, 5), 5)
    sums = collection.aggregate(
        lambda rows: ((i % 2, i) for i in rows["id"].to_pylist()), 14 << 20, str
    )
    assert sums == {0: str(sum(range(0, 90, 2))), 1: str(sum(range(1, 90, 2)))}


def test_segments_are_joined_across_arrow_batches(spark, fit_context):
    fit_context.resources.set_default("spark.sql.execution.arrow.maxRecordsPerBatch", 3)
    values = {key: np.arange(2500.0 * key) for key in range(4)}
    collection = ExecutorCollection.from_frame(fit_context, spark.range(1), 1).flat_map(
        lambda *_: values.items()
    )
    np.testing.assert_equal(dict(collection.cache().map(np.copy).collect()), values)


@pytest.mark.slow
@pytest.mark.connect
@pytest.mark.parametrize("uses_files", [False, True])
def test_a_large_result_is_collected_in_order(spark, monkeypatch, tmp_path, uses_files):
    monkeypatch.setattr(partitions, "_MAX_PAGE_BYTES", 1000)
    if uses_files:
        monkeypatch.setenv("SPARKML_TEMP_DFS_PATH", str(tmp_path))
    frame = spark.range(0, 40, 1, 4).where("id NOT BETWEEN 10 AND 19")
    frame = frame.selectExpr("id", "binary(repeat('x', id)) AS text", "array(1D, id) AS numbers")
    assert partitions.to_arrow(frame, nbytes=1 << 40).to_pylist() == frame.toArrow().to_pylist()
    assert partitions.to_arrow(frame.where("id < 0"), nbytes=1 << 40).num_rows == 0


def test_a_default_override_is_unset_when_the_last_fit_ends(spark):
    setting = "spark.sql.parquet.columnarReaderBatchSize"
    with open_fit_context(spark, "second") as second:
        with open_fit_context(spark, "first") as first:
            first.resources.set_default(setting, 100)
            second.resources.set_default(setting, 200)
        assert spark.conf.get(setting) == "100"
    assert spark.conf.get(setting, None) is None


def test_a_user_setting_takes_precedence_over_a_default_override(spark):
    preset_key = "spark.sql.shuffle.partitions"
    later_key = "spark.sql.parquet.columnarReaderBatchSize"
    with open_fit_context(spark, "test") as context:
        context.resources.set_default(preset_key, 100)
        context.resources.set_default(later_key, 100)
        spark.conf.set(later_key, "200")
        assert spark.conf.get(preset_key) == "4"
    assert (spark.conf.get(preset_key), spark.conf.get(later_key)) == ("4", "200")
    spark.conf.unset(later_key)


@pytest.mark.parametrize(("fit", "expected"), [(lambda: [][0], IndexError), (list, KeyError)])
def test_a_cleanup_error_does_not_mask_the_error_of_the_fit(spark, fit, expected):
    def run_fit():
        with open_fit_context(spark, "test") as context:
            context.resources.callback({}.pop, "cache")
            fit()

    with pytest.raises(expected):
        run_fit()


def test_a_job_that_cannot_be_rolled_back_runs_up_to_four_times():
    error = PySparkException("However, Spark cannot rollback the ResultStage 4")
    frame = mock.Mock(toArrow=mock.Mock(side_effect=[error, error, error, "rows"]))
    assert partitions.to_arrow(frame) == "rows"
    frame.toArrow.side_effect = [error] * 4 + ["rows"]
    with pytest.raises(PySparkException, match="cannot rollback"):
        partitions.to_arrow(frame)

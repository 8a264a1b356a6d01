"""A fit's temporary files, Arrow batch sizes, shuffle order, and dependency version checks."""

import numpy as np
import pyarrow as pa
import pytest
from pyspark.errors import PySparkException
from pyspark.ml.linalg import Vectors

from sparkfs import CorrelationFilter
from sparkfs._data import ingestion
from sparkfs._data.batch import MAX_BATCH_BYTES
from sparkfs._data.input_spec import InputSpec
from sparkfs._data.schema import Candidate
from sparkfs._spark.caching import cache_frame
from sparkfs._spark.errors import translate_spark_errors
from sparkfs._spark.partitions import ExecutorCollection


@pytest.fixture
def volume(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKML_TEMP_DFS_PATH", str(tmp_path))
    return tmp_path


def test_a_spilled_frame_keeps_its_names_metadata_partitions_and_order(spark, fit_context, volume):
    # Files of increasing size, which Spark's reader would sort by size and pack together.
    frame = spark.range(0, 900, 1, 5).where("id % 180 < 20 + id / 5")
    frame = frame.selectExpr("-id AS `a b`", "id AS position").withMetadata("a b", {"unit": "m"})
    spilled = fit_context.resources.persist(frame)
    assert list(volume.glob("*/*.parquet"))
    assert spilled.schema["a b"].metadata == {"unit": "m"}
    columns = ["`a b`", "position", "spark_partition_id()"]
    assert spilled.selectExpr(*columns).collect() == frame.selectExpr(*columns).collect()
    fit_context.resources.release(spilled)
    assert not list(volume.iterdir())


def test_a_spill_that_fails_leaves_no_file(spark, volume):
    failing_frame = spark.range(0, 2, 1, 2).where("id = 0 OR raise_error('unreadable') IS NULL")
    with pytest.raises(Exception, match="unreadable"), cache_frame(failing_frame):
        pass
    assert not list(volume.iterdir())


def test_a_glob_spill_directory_is_rejected_before_any_write(spark, volume, monkeypatch):
    monkeypatch.setenv("SPARKML_TEMP_DFS_PATH", str(volume / "run[1]"))
    with pytest.raises(ValueError, match="part of a pattern"), cache_frame(spark.range(1)):
        pass
    assert not list(volume.iterdir())


def test_shuffled_values_arrive_in_the_order_of_their_source(spark, fit_context):
    batches = ExecutorCollection.from_frame(fit_context, spark.range(0, 40, 1, 2), 2)
    values = batches.flat_map(lambda _, rows: ((0, i) for i in rows["id"].to_pylist()))
    assert values.group_by_key(1).map(list).collect() == [(0, list(range(40)))]


def test_arrow_batches_of_wide_vectors_are_capped(spark, fit_context):
    width = 10_000
    single_row = spark.createDataFrame([(Vectors.sparse(width, {0: 1.0}),)], ["v"])
    frame = spark.range(0, 1000, 1, 1).crossJoin(single_row.hint("broadcast"))
    vector = [Candidate("v", "vector", [{"type": "numeric"}] * width)]
    rows = ingestion.prepare_input(fit_context, InputSpec(frame, vector, vector), seed=None)
    sizes = np.array(ExecutorCollection.from_frame(fit_context, rows, 1).map(len).collect())[:, 1]
    assert sizes.sum() == 1000
    assert 8 * width * sizes.max() <= MAX_BATCH_BYTES


def test_an_old_pyarrow_raises_before_the_input_is_read(spark, monkeypatch):
    unreadable = spark.range(1).selectExpr("double(raise_error('read')) AS a", "id AS b")
    monkeypatch.setattr(pa, "__version__", "3.0.0")
    with pytest.raises(ImportError, match=r"PyArrow >= .* your version (is|was) 3.0.0"):
        CorrelationFilter(inputCols=["a", "b"], method="spearman").fit(unreadable)


def test_a_version_error_is_not_translated_to_a_missing_package():
    message = "PyArrow >= 18.0.0 must be installed; however, your version is 14.0.2."
    with pytest.raises(PySparkException, match="your version is 14"), translate_spark_errors():
        raise PySparkException(message)


def test_fits_do_not_repeat_pysparks_pandas_warning(spark, recwarn):
    data = spark.range(20).selectExpr("id AS a", "id % 3 AS b")
    for method in ("pearson", "spearman"):
        CorrelationFilter(inputCols=["a", "b"], method=method).fit(data)
    assert [str(warning.message) for warning in recwarn if "pandas" in str(warning.message)] == []

"""Indicator slots: their values against pandas, and their storage against VectorAssembler."""

import gc

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.functions import array_to_vector
from pyspark.ml.linalg import SparseVector, Vectors

from sparkfs._data.schema import Candidate
from sparkfs._encoding.assembler import Assembler
from sparkfs._encoding.encoder import Encoding
from tests.tables import collect_vectors, count_jobs, to_spark

TOWNS = ["", "a:1,b", "A", "a", "é", "'", *(f"town {k}" for k in range(200))]
LEVELS = {"town": TOWNS, "flag": ["no", "yes"], "size": ["s", "m", "l"], "grade": [2.0, 0.0, 1e-7]}
KINDS = dict.fromkeys("wxyz", "number") | {"grade": "indexed"}


@pytest.fixture(scope="module")
def table():
    rng, row_count = np.random.default_rng(0), len(TOWNS) + 2
    columns = {
        name: np.resize(rng.permutation(np.array([*levels, None, levels[1] * 2 or 9.0])), row_count)
        for name, levels in LEVELS.items()
    }
    columns |= {name: rng.choice([0, 1.5, np.nan], row_count) for name in "wxyz"}
    return pd.DataFrame(columns).astype({"grade": float}).assign(id=range(row_count))


def add_features(frame, names, scheme):
    def create_encoding(name):
        if name == "given":
            return Encoding(Candidate(name, "vector", [{"type": "numeric"}] * 2))
        candidate = Candidate(name, KINDS.get(name, "text"), [{"type": "numeric"}])
        return Encoding(candidate, LEVELS.get(name), is_partly_missing=name != "flag")

    return Assembler(list(map(create_encoding, names)), scheme, "keep").add_vector(
        frame, names, "features"
    )


def compute_expected_slots(table, name, scheme):
    if name not in LEVELS:
        return table[["y", "z"] if name == "given" else [name]]
    level_masks, missing = [table[name] == level for level in LEVELS[name]], table[name].isna()
    if scheme == "dummy":
        return np.transpose(level_masks[1:] + [missing] * (name != "flag"))
    return np.transpose([*level_masks, ~(np.any(level_masks, axis=0) | missing), missing])


@pytest.mark.parametrize("scheme", ["onehot", "dummy"])
@pytest.mark.parametrize(
    ("names", "forms"),
    [
        (["x", "town", "flag", "y", "grade"], 1),
        (["w", "x", "y", "size", "z"], 2),
        pytest.param(["town"], 1, marks=pytest.mark.slow),
        pytest.param(["size", "given", "x", "town"], 1, marks=pytest.mark.slow),
    ],
)
def test_rows_are_stored_as_by_vector_assembler(spark, table, scheme, names, forms):
    expected = np.hstack([compute_expected_slots(table, name, scheme) for name in names]).astype(
        float
    )
    frame = to_spark(spark, table).fillna(np.nan, ["y", "z"])
    frame = frame.selectExpr("*", "array(y, z) given").withColumn("given", array_to_vector("given"))
    output = add_features(frame, names, scheme)
    gc.collect()  # A Connect server evicts a Model that the client has garbage-collected.
    actual = [row.features for row in output.orderBy("id").select("features").collect()]

    dense = spark.createDataFrame([(Vectors.dense(row),) for row in expected], ["dense"])
    dense = dense.withMetadata("dense", {"ml_attr": {"num_attrs": expected.shape[1]}})
    builtin = VectorAssembler(inputCols=["dense"], outputCol="v", handleInvalid="keep")
    assert list(map(repr, actual)) == [repr(row.v) for row in builtin.transform(dense).collect()]
    np.testing.assert_array_equal([vector.toArray() for vector in actual], expected)
    assert len(set(map(type, actual))) == forms
    assert output.columns == [*frame.columns, "features"]


def test_columns_of_one_slot_each_stay_dense(spark):
    frame = spark.sql("SELECT 0 id, 0 x, 'no' flag, 0 y UNION ALL SELECT 1, 0, 'yes', 0")
    output = add_features(frame, ["x", "flag", "y"], "dummy")
    assert not any(isinstance(row.features, SparseVector) for row in output.collect())
    assert collect_vectors(output).tolist() == [[0, 0, 0], [0, 1, 0]]


@pytest.mark.classic
@pytest.mark.parametrize("scheme", ["onehot", "dummy"])
def test_a_stream_is_assembled_with_no_job(spark, scheme):
    stream = spark.readStream.format("rate").load().selectExpr("value x", "string(value) town")
    output = []
    assert (
        count_jobs(spark, lambda: output.append(add_features(stream, ["x", "town"], scheme))) == 0
    )
    assert output[0].isStreaming


@pytest.mark.classic
def test_the_table_of_levels_is_built_once_and_not_for_each_row(spark):
    output = add_features(spark.range(2).selectExpr("string(id) town"), ["town"], "index")
    plans = output._jdf.queryExecution()
    assert "str_to_map" in plans.analyzed().toString()
    assert "str_to_map" not in plans.optimizedPlan().toString()

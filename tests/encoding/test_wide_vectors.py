"""Wide Vectors, such as hashed text, most of whose slots are constant."""

import numpy as np
import pytest
import scipy.sparse
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.linalg import SparseVector, Vectors, VectorUDT
from pyspark.ml.regression import LinearRegression
from pyspark.sql import functions as F

from sparkfs import BorutaSelector, CorrelationFilter, QualityFilter, SequentialFeatureSelector
from sparkfs._data.slots import Slots
from sparkfs._encoding.slicer import add_slice
from tests.tables import assemble_vector, get_slot_names

WIDTH, ROW_COUNT = 2**18, 300
A, COPY, NOISE, B, SEVENS, UNLABELLED = 5, 70_000, 70_001, WIDTH - 1, 99, 1234
VARYING = [A, COPY, NOISE, B]


@pytest.fixture(scope="module")
def matrix():
    rng, x = np.random.default_rng(0), scipy.sparse.lil_array((ROW_COUNT + 1, WIDTH))
    counts = rng.poisson(0.8, size=(ROW_COUNT + 1, 3))
    x[:, VARYING], x[:, [SEVENS]], x[ROW_COUNT, UNLABELLED] = counts[:, [0, 0, 1, 2]], 7, 1
    return x.tocsr()


@pytest.fixture(scope="module")
def hashed_text(spark, matrix):
    """The last row has no label."""
    y = matrix[:, [A, B]] @ [3, 2] + np.random.default_rng(1).normal(size=ROW_COUNT + 1)
    rows = [
        (i, Vectors.sparse(WIDTH, matrix[[i]].indices, matrix[[i]].data), label)
        for i, label in enumerate([*y[:ROW_COUNT].tolist(), None])
    ]
    frame = spark.createDataFrame(rows, ["id", "tf", "label"])
    return frame.withMetadata("tf", {"ml_attr": {"num_attrs": WIDTH}})


def assert_sparse_equal(frame, name, expected):
    rows = [row[0] for row in frame.orderBy("id").select(name).collect()]
    assert all(isinstance(row, SparseVector) and row.size == expected.shape[1] for row in rows)
    assert [row.indices.tolist() for row in rows] == expected.tolil().rows.tolist()
    assert [row.values.tolist() for row in rows] == expected.tolil().data.tolist()


def save_and_load(model, path):
    model.save(path)
    assert sum(part.stat().st_size for part in path.glob("metadata/part-*")) < 60_000
    return type(model).load(path)


def create_selector(**params):
    return SequentialFeatureSelector(
        estimator=LinearRegression(), evaluator=RegressionEvaluator(), **params
    )


def test_a_selector_with_a_label_drops_the_slots_that_never_vary(hashed_text, matrix, tmp_path):
    selector = BorutaSelector(featuresCol="tf", outputCol="out", keepCols=["TF_8"])
    model = save_and_load(selector.fit(hashed_text), tmp_path / "model")
    assert model.selectedFeatures == [A, 8, COPY, B]
    report = model.report()
    assert report.index.tolist() == sorted([8, *VARYING])
    assert report.feature.tolist() == [f"tf_{slot}" for slot in report.index]
    assert (model.numSetAside, len(model.droppedCols)) == (WIDTH - 5, WIDTH - 4)
    assert get_slot_names(model.transform(hashed_text), "out") == model.selectedCols
    for stage in (model, model.asBuiltin()):
        assert_sparse_equal(stage.transform(hashed_text), "out", matrix[:, model.selectedFeatures])


def test_the_correlation_filter_keeps_constant_slots(hashed_text, matrix, tmp_path):
    model = save_and_load(CorrelationFilter(featuresCol="tf").fit(hashed_text), tmp_path / "model")
    assert model.droppedCols == [f"tf_{COPY}"]
    evaluated_slots = sorted([UNLABELLED, *VARYING])
    assert model.correlations.columns.tolist() == [f"tf_{slot}" for slot in evaluated_slots]
    np.testing.assert_allclose(
        model.correlations, np.corrcoef(matrix[:, evaluated_slots].toarray().T)
    )
    out = model.transform(hashed_text)
    assert_sparse_equal(out, "tf", matrix[:, np.delete(np.arange(WIDTH), COPY)])
    # The slots that vary keep their names for the next selector.
    names = Slots.from_field(out.schema["tf"], WIDTH - 1).get_names().to_pylist()
    assert [names[NOISE - 1], names[B - 1]] == [f"tf_{NOISE}", f"tf_{B}"]
    assert len(set(names)) == len(names)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["auto", "spark"])
def test_a_wide_input_column_is_sliced_to_its_varying_slots(hashed_text, matrix, tmp_path, engine):
    frame = hashed_text.withColumn("noise", F.sin("id"))
    selector = create_selector(inputCols=["noise", "tf"], outputCol="out", numFeatures=1)
    model = save_and_load(selector.setEngine(engine).fit(frame), tmp_path / "model")
    assert get_slot_names(model.transform(frame), "out") == [f"tf_{slot}" for slot in VARYING]
    for stage in (model, model.asBuiltin()):
        rows = stage.transform(frame).orderBy("id").collect()
        assert [row.out.toArray().tolist() for row in rows] == matrix[:, VARYING].toarray().tolist()


@pytest.mark.slow
def test_assembler_slot_names_are_kept_and_saved_compactly(hashed_text, tmp_path):
    frame = assemble_vector(hashed_text.withColumn("noise", F.sin("id")), ["noise", "tf"])
    model = save_and_load(create_selector(numFeatures=2).fit(frame), tmp_path / "model")
    assert (model.selectedCols, model.selectedFeatures) == (["tf_5", f"tf_{B}"], [A + 1, B + 1])
    assert model.droppedCols[:2] == ["noise", "tf_0"]
    assert model.plot().axes
    with pytest.raises(ValueError, match="'tf_0' in slot 0, but had it in slot 1"):
        model.transform(
            assemble_vector(hashed_text.withColumn("noise", F.sin("id")), ["tf", "noise"])
        )


@pytest.mark.slow
@pytest.mark.classic
def test_the_input_is_read_once(spark, hashed_text):
    reads = spark.sparkContext.accumulator(0)
    counted = F.udf(lambda vector: reads.add(1) or vector, VectorUDT())("tf")
    frame = hashed_text.select(
        "label", counted.alias("tf", metadata=hashed_text.schema["tf"].metadata)
    )
    assert create_selector(featuresCol="tf", numFeatures=2).fit(frame).selectedFeatures == [A, B]
    assert reads.value == ROW_COUNT + 1


@pytest.mark.slow
def test_a_constant_slot_is_imputed_with_its_value(spark, hashed_text):
    model = CorrelationFilter(featuresCol="tf", handleInvalid="impute").fit(hashed_text)
    incomplete_vector = Vectors.sparse(WIDTH, {A: np.nan, 6: np.nan, SEVENS: np.nan, B: 4})
    filled = (
        model.transform(spark.createDataFrame([(incomplete_vector,)], ["tf"])).head().tf.toArray()
    )
    assert {int(i): filled[i] for i in np.flatnonzero(filled)} == {A: 1, SEVENS: 7, B - 1: 4}


@pytest.mark.slow
def test_medians_of_an_unsliced_vector_match_numpy(spark, hashed_text, matrix):
    model = QualityFilter(featuresCol="tf", handleInvalid="impute").fit(hashed_text)
    assert model.report().index.tolist() == model.selectedFeatures == sorted([UNLABELLED, *VARYING])
    incomplete_vector = Vectors.sparse(WIDTH, dict.fromkeys(model.selectedFeatures, np.nan))
    filled = (
        model.transform(spark.createDataFrame([(incomplete_vector,)], ["tf"])).head().tf.toArray()
    )
    assert filled.tolist() == np.median(matrix[:, model.selectedFeatures].toarray(), 0).tolist()


def test_slicing_by_lookup_matches_numpy(spark, monkeypatch):
    monkeypatch.setattr("sparkfs._encoding.slicer._MAX_SLICER_INDICES", 0)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(6, 100)) * 10.0 ** rng.integers(-300, 300, size=(6, 100))
    x[rng.random(x.shape) < 0.5], x[0], x[2, [0, 31, 32]] = 0, 0, [np.nan, np.inf, -np.inf]
    inputs = [Vectors.sparse(100, np.flatnonzero(row), row[row != 0]) for row in x[:4]]
    inputs += [*map(Vectors.dense, x[4:]), None]
    indices = np.union1d([0, 31, 32, 63, 99], rng.choice(100, 40))
    frame = spark.createDataFrame(list(enumerate(inputs)), ["id", "v"])
    slots = Slots.from_field(frame.schema["v"], 100).take(indices)
    actual = [row.out for row in add_slice(frame, frame.v, slots, "out", {}).collect()]
    assert list(map(type, actual)) == list(map(type, inputs))
    np.testing.assert_array_equal([vector.toArray() for vector in actual[:-1]], x[:, indices])

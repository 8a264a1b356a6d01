"""missingValues, against the same data with nulls."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.linalg import SparseVector, Vectors
from pyspark.sql import functions as F

from sparkfs import CorrelationFilter, QualityFilter, StabilitySelector
from sparkfs.report.writer import compute_report_data
from tests.base.selector_factory import SELECTOR_NAMES, create_selector
from tests.tables import collect_vectors, to_spark

pytestmark = pytest.mark.connect

INPUT_NAMES = ["a", "s.b", "city", "pair"]
SENTINELS = [-999, "NA"]


def create_frame(spark, number_sql, string_sql):
    """Create a table whose candidates hold ``number_sql`` and ``string_sql`` in the same rows."""
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 4)), columns=[*"abcd"])
    return to_spark(spark, table.assign(id=table.index)).selectExpr(
        "id",
        f"if(id % 10 = 0, {number_sql}, a) AS a",
        f"named_struct('b', if(id % 10 = 0, {number_sql}, int(9 * b))) AS s",
        f"if(id % 10 = 0, {string_sql}, if(c > 0, 'Bern', 'Oslo')) AS city",
        f"array(d, if(id % 10 = 0, {number_sql}, c)) AS pair",
        "a + b + sign(c) AS label",
    )


@pytest.fixture(scope="module")
def data(spark):
    return create_frame(spark, "-999", "'NA'")


@pytest.fixture(scope="module")
def null_data(spark):
    return create_frame(spark, "NULL", "NULL")


@pytest.mark.parametrize("name", SELECTOR_NAMES)
def test_a_fit_equals_one_on_nulls(name, data, null_data):
    selector = create_selector(name, inputCols=INPUT_NAMES, outputCol="out", handleInvalid="impute")
    expected_model = selector.fit(null_data)
    model = selector.setMissingValues(SENTINELS).fit(data)
    pd.testing.assert_frame_equal(model.report(), expected_model.report())
    out = model.transform(data)
    np.testing.assert_array_equal(
        collect_vectors(out, "out"), collect_vectors(expected_model.transform(null_data), "out")
    )
    assert out.where("id = 0").head().a == -999


@pytest.fixture(scope="module")
def model(data):
    selector = QualityFilter(inputCols=INPUT_NAMES[:3], outputCol="out", handleInvalid="impute")
    return selector.setMissingValues(SENTINELS).fit(data)


def test_handle_invalid_applies_also_after_loading_and_in_builtin_stages(model, data, tmp_path):
    model.save(tmp_path / "model")
    loaded = type(model).load(tmp_path / "model")
    assert loaded.getMissingValues() == SENTINELS
    for handle_invalid, row_count, nan_count in [("keep", 200, 40), ("skip", 180, 0)]:
        for stage in (loaded.setHandleInvalid(handle_invalid), loaded.asBuiltin()):
            vectors = collect_vectors(stage.transform(data), "out")
            assert (len(vectors), np.isnan(vectors).sum()) == (row_count, nan_count)
            assert vectors[:, -1].sum() == nan_count / 2  # city___missing
    with pytest.raises(Exception, match="missing values.* in 'a'"):
        loaded.setHandleInvalid("error").transform(data).collect()


def test_values_match_in_the_precision_of_the_column(spark):
    text = "'); DROP TABLE t; --${env:HOME}\\"
    cases = {  # The SQL of a value, and whether it is missing.
        "float": ("float(-999.9)", True),
        "widened_float": ("double(float(-999.9))", False),
        "decimal": ("cast(-999.9 AS decimal(9, 3))", True),
        "rounded_decimal": ("cast(-1000 AS decimal(9, 0))", False),
        "truncated_int": ("-999", False),
        "long": (f"{2**63 - 1}L", True),
        "adjacent_long": (f"{2**63 - 2}L", False),
        "byte": ("-1Y", False),
        "underflow": ("float(0)", False),
        "infinity": ("double('-inf')", True),
        "boolean": ("true", False),
        "element": ("array(float(-999.9))", True),
        "digits": ("'1'", False),
        "number": ("7", False),
        "empty": ("''", True),
        "text": (f"string(X'{text.encode().hex()}')", True),
        "lowercase": ("'na'", False),
        "collated": ("collate('na', 'UTF8_LCASE')", True),
    }
    frame = spark.range(3).selectExpr(*(f"{sql} AS `{name}`" for name, (sql, _) in cases.items()))
    values = [
        Decimal("-999.9"),
        np.int64(2**63 - 1),
        1,
        1e-300,
        1e300,
        -np.inf,
        "",
        "7",
        "NA",
        text,
    ]
    with pytest.warns(UserWarning, match="selected none"):
        model = QualityFilter(inputCols=["*"], missingValues=values).fit(frame)
    fractions = dict(model.report()[["feature", "missing"]].to_numpy())
    assert fractions == {name: float(is_missing) for name, (_, is_missing) in cases.items()}


def test_roles_keep_their_values(spark):
    frame = spark.range(40).selectExpr("id % 4 AS x", "id % 2 AS label", "1 AS w")
    selector = QualityFilter(inputCols=["x"], labelCol="label", weightCol="w", missingValues=[1])
    report = selector.fit(frame).report()
    assert report.missing[0] == 0.25
    assert report.informationValue[0] > 1


def test_vector_slots_are_replaced_and_stay_sparse(spark):
    vectors = [
        Vectors.sparse(3, {0: -999, 2: 1}),
        Vectors.dense(1, 2, -999),
        Vectors.dense(3, 0, 2),
    ]
    frame = spark.createDataFrame([*enumerate(vectors), (3, None)], ["id", "features"])
    model = QualityFilter(missingValues=[-999], outputCol="out").fit(frame)
    assert model.report().missing.tolist() == [0.5, 0.25, 0.5]
    rows = model.transform(frame).orderBy("id").collect()
    assert [row.features for row in rows] == [*vectors, None]
    assert isinstance(rows[0].out, SparseVector)
    assert rows[3].out is None
    expected = [[np.nan, 0, 1], [1, 2, np.nan], [3, 0, 2]]
    np.testing.assert_array_equal([row.out.toArray() for row in rows[:3]], expected)
    with pytest.raises(ValueError, match="cannot replace missingValues inside the Vector"):
        model.asBuiltin()
    report = QualityFilter(missingValues=[0]).fit(frame).report()
    assert report.missing.tolist() == [0.25, 0.75, 0.25]


def test_stability_selector_uses_those_of_its_selector(data):
    selector = StabilitySelector(inputCols=["a", "s.b"], selector=CorrelationFilter(), numSamples=2)
    assert selector.fit(data).droppedCols == ["s.b"]
    selector.getSelector().setMissingValues([-999])
    model = selector.fit(data)
    assert (model.droppedCols, model.getMissingValues()) == ([], [-999])


def test_the_report_counts_them_as_missing(spark, data):
    model = CorrelationFilter(inputCols=INPUT_NAMES, missingValues=SENTINELS).fit(data)
    decisions = compute_report_data(spark, [model], data, None).decisions
    assert decisions["missing"].to_dict() == dict.fromkeys(INPUT_NAMES, 0.1)


@pytest.mark.classic
def test_values_of_another_type_leave_the_plan_unchanged(data):
    frame = data.select("label").withColumn("x", F.col("label") ** 2).localCheckpoint()
    model = QualityFilter(inputCols=["x"], outputCol="out").fit(frame)
    assert model.transform(frame).sameSemantics(model.transform(frame, {model.missingValues: [""]}))


@pytest.mark.parametrize("value", [-999, "NA", [None], [True], [10**400], [Decimal(1) / 3]])
def test_bad_values_fail_where_they_are_set(value):
    with pytest.raises((TypeError, ValueError), match="missingValues must be"):
        QualityFilter(missingValues=value)

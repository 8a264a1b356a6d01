import numpy as np
import pandas as pd
import pytest

from sparkfs._data.value_counts import LabelSummary
from sparkfs.auto.holdout import Holdout, TimeHoldout, find_split_points
from sparkfs.job.time_column import build_start_sql, convert_time_column


def create_table(row_count=600):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "row_id": range(row_count),
            "x": rng.normal(size=row_count),
            "shop": rng.integers(0, 40, row_count),
            "day": pd.Series(pd.date_range("2024-01-01", periods=row_count // 6).repeat(6)).dt.date,
            "y": np.where(np.arange(row_count) % 30 == 0, "yes", "no"),
        }
    )


def split_rows(spark, rows, candidates=("row_id", "x"), partition_count=2, **roles):
    data = spark.createDataFrame(rows).repartition(partition_count)
    marked = Holdout(
        0.25, LabelSummary.from_frame(data, "y"), list(candidates), **roles
    ).mark_test_rows(data)
    return marked.toDF(*rows, "is_test").toPandas().sort_values("row_id", ignore_index=True)


@pytest.mark.slow
def test_stratified_split_is_independent_of_partitioning(spark):
    actual = split_rows(spark, create_table())
    assert actual.groupby("y").is_test.sum().to_dict() == {"no": 145, "yes": 5}
    assert split_rows(spark, create_table()[::-1], partition_count=5).is_test.equals(actual.is_test)


def test_groups_are_not_split(spark):
    actual = split_rows(spark, create_table(), group_column="shop")
    assert (actual.groupby("shop").is_test.nunique() == 1).all()
    assert actual.is_test.mean() == pytest.approx(0.25, abs=0.02)


def test_the_latest_rows_are_held_out(spark):
    assert (
        split_rows(spark, create_table(), time_column="day").is_test.tolist()
        == [False] * 450 + [True] * 150
    )


def test_every_test_row_is_later_though_groups_span_the_period(spark):
    actual = split_rows(spark, create_table(), group_column="shop", time_column="day")
    assert actual.day[actual.is_test].min() > actual.day[~actual.is_test].max()
    assert actual.is_test.sum() == 150


@pytest.mark.slow
def test_rare_classes_of_a_large_table_are_split_exactly(spark, on_both_paths):
    data = spark.range(400_000).selectExpr("sin(id) AS x", "if(id < 400, id % 8 + 1, 0) AS y")
    marked = Holdout(0.2, LabelSummary.from_frame(data, "y"), ["x"]).mark_test_rows(data)
    test_row_counts = dict(marked.where("held_out").groupBy("c1").count().collect())
    assert test_row_counts == {0: 79_920} | dict.fromkeys(range(1, 9), 10)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.outside_ci) for seed in range(1, 20))]
)
def test_groups_are_stratified_by_their_rarest_class(spark, seed):
    """Of 100 groups, 8 have positive rows: either all of their rows, or one in five."""
    index = np.arange(1000)
    is_positive = (index % 100 < 4) | ((index % 100 < 8) & (index < 200))
    shops = np.random.default_rng(seed).integers(2**40, size=100)[index % 100]
    rows = pd.DataFrame({"row_id": index, "shop": shops, "y": is_positive})
    groups = split_rows(spark, rows, ["row_id"], group_column="shop").groupby("shop")
    assert (groups.is_test.nunique() == 1).all()
    assert groups.is_test.all().groupby(groups.y.any()).sum().to_dict() == {False: 23, True: 2}


@pytest.mark.slow
def test_split_points_equal_those_of_a_full_sort(spark):
    rng = np.random.default_rng(0)
    positions = {
        -(2**63): np.r_[rng.normal(size=30_000), -1e300, 1e300],
        2**63 - 1: rng.zipf(1.5, 5_000).astype(float),
        0: np.array([1.0, 2.0]),
    }
    parts = [pd.DataFrame({"stratum": key, "position": x}) for key, x in positions.items()]
    constant = pd.DataFrame({"stratum": 1, "position": [3.0, 3.0]})
    split_points = find_split_points(spark.createDataFrame(pd.concat([*parts, constant])), 0.2)
    assert split_points.pop(1) == np.inf
    for stratum, values in positions.items():
        candidates = np.unique(values)[1:]
        test_row_counts = len(values) - np.searchsorted(np.sort(values), candidates)
        assert (
            split_points[stratum]
            == candidates[np.abs(test_row_counts - 0.2 * len(values)).argmin()]
        )


def get_test_ids(spark, time_sql, start, time_format=None):
    """Return the held-out ids of 10 rows, whose `day` starts at 2024-01-01."""
    days = spark.range(10).selectExpr("*", "date_add(date'2024-01-01', int(id)) AS day")
    data = days.selectExpr("id", f"{time_sql} AS time", "id % 2 AS y")
    start_sql = build_start_sql(start, data.schema["time"], time_format)
    holdout = TimeHoldout(LabelSummary.from_frame(data, "y"), "time", start, start_sql)
    marked = holdout.mark_test_rows(convert_time_column(data, "time", time_format))
    return sorted(row.c0 for row in marked.where("held_out").collect())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("time_sql", "start", "time_format"),
    [
        ("day", "2024-01-08", None),
        ("timestamp(day)", "2024-01-07T00:00:01", None),
        ("cast(day AS timestamp_ntz)", "8 Jan 2024", None),
        ("id", "7", None),
        ("date_format(day, 'd MMM yyyy')", "2024-01-08", None),
        ("date_format(day, 'yy/MM/dd')", "24/01/08", "%y/%m/%d"),
        ("int(date_format(day, 'yyyyMMdd'))", "2024-01-08", "%Y%m%d"),
    ],
)
def test_the_rows_from_a_time_on_are_held_out(spark, time_sql, start, time_format):
    spark.conf.set("spark.sql.session.timeZone", "America/Los_Angeles")
    try:
        assert get_test_ids(spark, time_sql, start, time_format) == [7, 8, 9]
    finally:
        spark.conf.unset("spark.sql.session.timeZone")


@pytest.mark.parametrize(
    ("time_sql", "start", "message"),
    [
        ("day", "2024-01-01", "no row with a label has 'time' before that time"),
        ("day", "2024-01-11", "no row with a label has 'time' at or after that time"),
        ("day", "08/01/2024", "not an unambiguous date"),
        ("day", "') OR true --", "not an unambiguous date"),
        ("id", "2024-01-08", "contains numbers"),
        ("id", "nan", "contains numbers"),
    ],
)
def test_an_invalid_start_time_is_rejected(spark, time_sql, start, message):
    with pytest.raises(ValueError, match=message):
        get_test_ids(spark, time_sql, start)


@pytest.mark.slow
def test_duplicates_with_different_ids_are_not_split(spark):
    rows = create_table()
    rows = pd.concat([rows, *[rows[rows.y == "yes"]] * 9]).assign(row_id=range(780))
    actual = split_rows(spark, rows)
    assert (actual.groupby("x").is_test.nunique() == 1).all()
    assert actual.is_test[actual.y == "yes"].sum() == 50


@pytest.mark.slow
def test_rows_that_are_identical_by_chance_are_split(spark):
    flags = np.random.default_rng(0).integers(0, 2, (2000, 3))
    rows = pd.DataFrame(flags, columns=["a", "b", "y"]).assign(row_id=range(2000))
    actual = split_rows(spark, rows, ["a", "b"])
    assert actual.groupby(["a", "b", "y"]).is_test.mean().between(0.15, 0.35).all()
    assert split_rows(spark, rows[::-1], ["a", "b"], partition_count=5).is_test.equals(
        actual.is_test
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("day", "message"),
    [(1.0, "would have no rows"), (np.nan, "'day' is missing"), (-np.inf, "invalid in 600 rows")],
)
def test_a_constant_or_non_finite_time_is_rejected(spark, day, message):
    with pytest.raises(ValueError, match=message):
        split_rows(spark, create_table().assign(day=day), time_column="day")

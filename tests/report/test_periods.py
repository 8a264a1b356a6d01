import pytest

from sparkfs.report.periods import Timeline


@pytest.mark.parametrize(
    ("time_sql", "is_unix_time", "test_range", "second_period", "period_count"),
    [
        (
            "date'2024-01-01' + int(id)",
            False,
            ("2024-01-01", "2024-04-29", 120),
            ("2024-02-01", "2024-02-29", 29),
            4,
        ),
        (
            "1704067200 + 60 * id",
            True,
            ("2024-01-01 00:00:00", "2024-01-01 01:59:00", 120),
            ("2024-01-01 00:10:00", "2024-01-01 00:19:00", 10),
            12,
        ),
        (
            "if(id < 100, 202312, 202401)",
            False,
            ("202312", "202401", 120),
            ("202401",) * 2 + (20,),
            2,
        ),
        ("if(id < 60, id, double('nan'))", False, ("0", "59", 60), ("10", "19", 10), 6),
    ],
)
def test_periods_follow_the_calendar_or_else_the_values(
    spark, time_sql, is_unix_time, test_range, second_period, period_count
):
    rows = spark.range(121).selectExpr(f"{time_sql} AS `t.0`", "nullif(id, 120) AS y")
    timeline = Timeline.from_frames({"Test": rows}, {"time": "t.0", "label": "y"}, is_unix_time)
    assert timeline.ranges == {"Test": test_range}
    assert (timeline.periods[1], len(timeline.periods)) == (second_period, period_count)

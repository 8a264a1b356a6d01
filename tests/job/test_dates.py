import numpy as np
import pandas as pd
import pytest

from sparkfs._data import dates
from sparkfs.job.time_column import convert_time_column
from tests.job.conftest import load_selection

DAYS = pd.Series(pd.date_range("2022-11-20", periods=120, freq="5D"))
SECONDS = DAYS.dt.as_unit("s").astype("int64")
DAY_FORMATS = ["%Y-%m-%d", "%m/%d/%y", "%Y/%-m/%-d", "%-d %b %Y", "%b %-d, %Y", "%Y%m%d"]
MONTH_FORMATS = ["%b-%Y", "%b-%y", "%B %Y", "%Y-%m", "%m/%Y", "%Y%m", "%Y-%b"]


@pytest.mark.parametrize("date_format", DAY_FORMATS + MONTH_FORMATS)
def test_date_strings_are_detected_and_parsed(date_format):
    strings = DAYS.dt.strftime(date_format).tolist()
    assert dates.is_date_sample([*strings, None, "NA", "unknown"])
    expected = DAYS if date_format in DAY_FORMATS else DAYS.dt.to_period("M").dt.start_time
    assert list(map(dates.parse_time, strings)) == expected.tolist()


@pytest.mark.parametrize(
    "values",
    [
        DAYS.dt.strftime("%d.%m.%Y %H:%M"),
        DAYS.dt.strftime("%y/%m/%d"),
        DAYS.dt.strftime("%d%b%Y"),
        DAYS.dt.strftime("%Y-%m-%dT%H:%M:%S.%f+02:00"),
        DAYS.dt.strftime("%a %b %d %H:%M:%S %Y"),
        DAYS.dt.to_period("Q").astype(str),
        DAYS.dt.strftime("%Y%m%d").astype(int),
        DAYS.dt.strftime("%Y%m%d").astype(float).where(DAYS.dt.day > 3),
        DAYS.dt.strftime("%Y%m").astype(int),
    ],
)
def test_timestamps_quarters_and_numeric_dates_are_detected(values):
    assert dates.is_date_sample(values.tolist())


@pytest.mark.parametrize(
    "values",
    [
        ["36 months", "60 months"],
        ["10-19", "20-29", "30-39", "40-49"],
        ["1.2.3", "2.0.1"],
        ["10.0.12.11", "10.1.11.12"],
        ["10:30", "12:00"],
        ["May", "June", "July", "August"],
        ["Dec 2023", "Jan 2024"],
        range(1950, 2020),
        range(40_000, 48_000, 37),
        SECONDS,
        range(190_000, 210_000, 37),
        [200_001] * 95 + [5, 6, 7, 8],
        [0.5, 12.0, 2000.0],
        [None, None],
    ],
)
def test_values_that_resemble_dates_are_not_detected(values):
    assert not dates.is_date_sample(pd.Series(values).tolist())


def convert_times(spark, values, time_format=None, sql_type="string"):
    frame = spark.createDataFrame([(value,) for value in values], f"`a.b` {sql_type}")
    return [row[0] for row in convert_time_column(frame, "a.b", time_format).collect()]


def test_day_first_order_is_inferred(spark):
    assert convert_times(spark, [*DAYS.dt.strftime("%d/%m/%Y"), None]) == [*SECONDS, None]


@pytest.mark.parametrize(
    ("date_format", "expected"),
    [
        ("%y/%m/%d", ["dmy", "ymd"]),
        ("%d.%m.%y", ["dmy", "ymd"]),
        ("%d-%b-%y", ["dmy", "ymd"]),
        ("%H:%M %y-%m-%d", ["dmy", "ymd"]),
        ("%m/%d/%y", ["mdy"]),
        ("%d/%m/%Y %H:%M", ["dmy"]),
        ("%d/%m/99", ["dmy"]),
        ("99/%m/%d", ["ymd"]),
    ],
)
def test_every_valid_field_order_is_found(date_format, expected):
    assert dates.find_field_orders(DAYS.dt.strftime(date_format)) == expected


@pytest.mark.parametrize(
    ("strings", "time_format", "message"),
    [
        (["23/03/05", "24/11/30"], None, "ambiguous dates: '23/03/05' may be 2005-03-23 or 2023-"),
        (["03/02/2024", "04/02/2024"], None, "may be 2024-03-02 or 2024-02-03. .* --time-format"),
        (["13/02/2024", "02/13/2024"], None, "more than one order"),
        (["2024-02-03", "soon"], None, "'soon', which is not a date"),
        (["23/03/05", "23/13/05"], "%y/%m/%d", "'23/13/05', which is not a date in the format"),
    ],
)
def test_a_time_column_needs_exactly_one_interpretation(spark, strings, time_format, message):
    with pytest.raises(ValueError, match=message):
        convert_times(spark, strings, time_format)


@pytest.mark.slow
def test_a_time_format_applies_to_text_and_to_numbers(spark):
    assert convert_times(spark, DAYS.dt.strftime("%y/%m/%d"), "%y/%m/%d") == SECONDS.tolist()
    for date_format in ("%d%m%y", "%Y%m%d"):
        numbers = DAYS.dt.strftime(date_format).astype(float).tolist()
        assert convert_times(spark, numbers, date_format, "double") == SECONDS.tolist()


def test_a_utc_offset_is_parsed():
    strings = ["2024-02-03T10:00:00+02:00", "3 Feb 2024 09:00 -0100", "2024-02-03 09:30Z"]
    assert list(map(dates.parse_time, strings)) == list(map(pd.Timestamp, strings))


def create_loan_table(row_count=3000):
    """Create loans whose default rate increases with both the issue date and the id."""
    rng = np.random.default_rng(0)
    age = np.sort(rng.uniform(size=row_count))
    issued = pd.Series(pd.Timestamp("2009-01-01") + pd.to_timedelta(2000 * age, unit="D"))
    grade, income = rng.choice(list("ABC"), row_count), rng.lognormal(11, 0.5, row_count).round()
    log_odds = 3 * age + 1.5 * (grade == "C") - 2 * np.log(income / 6e4) - 2.5
    return pd.DataFrame(
        {
            "loan_id": 10**8 + np.cumsum(rng.integers(1, 200_000, row_count)),
            "issue_d": issued.dt.strftime("%b-%Y"),
            "booked": issued.dt.strftime("%Y%m%d").astype(int),
            "grade": grade,
            "income": income.astype(int),
            "rate": (5 + 8 * age + rng.normal(size=row_count)).round(2),
            "bad": np.where(log_odds + rng.logistic(size=row_count) > 0, "yes", "no"),
        }
    )


@pytest.mark.slow
@pytest.mark.parametrize("file", ["loans.csv", "loans.parquet"])
def test_a_loans_id_and_issue_date_are_not_selected(sparkfs, file):
    getattr(create_loan_table(), f"to_{file.split('.')[1]}")(sparkfs.directory / file, index=False)
    captured = sparkfs(f"fit --input @{file} --label bad --output @out")
    assert "Dates are not candidates: issue_d, booked" in captured.err
    actual = load_selection(sparkfs.directory / "out")
    assert {"grade", "income"} <= set(actual["selected"]) <= {"grade", "income", "rate"}
    assert "loan_id" in actual["dropped"]


@pytest.mark.slow
def test_an_explicitly_included_date_is_a_candidate(sparkfs):
    create_loan_table().to_csv(sparkfs.directory / "loans.csv", index=False)
    sparkfs("fit --input @loans.csv --label bad --include grade booked --output @out")
    assert load_selection(sparkfs.directory / "out")["selected"] == ["booked", "grade"]

"""`apply` changes no value, and all outputs of one model have the same schema.

The inputs are written and the outputs read without Spark, as an independent reference.
"""

import csv
import json
import random
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from urllib.parse import quote

import pyarrow as pa
import pytest
from pyarrow import orc, parquet

from tests.job.conftest import FORMAT_1, build_job, load_selection

FORMATS = ["csv", "json", "parquet", "orc"]
START = datetime(2001, 1, 1, tzinfo=UTC)


def create_decimal_generator(precision, scale):
    return lambda rng: Decimal(rng.randrange(10 ** (precision - 1), 10**precision)).scaleb(-scale)


# For each column: its type, a random value, and a plain value from which no type can be inferred.
COLUMNS = {
    "real": (pa.float64(), lambda rng: rng.gauss(0, 1) * 10.0 ** rng.randint(-30, 30), 3),
    "count": (pa.int64(), lambda rng: rng.randint(-99, 99), None),
    "long": (pa.int64(), lambda rng: rng.randrange(2**53, 2**59), 1),
    "money": (pa.decimal128(18, 2), create_decimal_generator(18, 2), 5),
    "mixed": (
        pa.decimal128(17, 1),
        lambda rng: Decimal(rng.choice(["9007199254740993", "0.5"])),
        1,
    ),
    "fine": (pa.decimal128(19, 18), create_decimal_generator(19, 18), 2),
    "flag": (pa.bool_(), lambda rng: rng.random() < 0.5, None),
    "churn": (pa.int64(), lambda rng: rng.randint(0, 1), 1),
    "zip_id": (pa.string(), lambda rng: f"{rng.randrange(2000):05}", "12345"),
    "note_id": (pa.string(), lambda rng: "".join(rng.choices('a ,;"\\#é\t\r\n', k=6)), None),
    "at_id": (
        pa.timestamp("us", "UTC"),
        lambda rng: START + timedelta(microseconds=rng.randrange(10**15)),
        None,
    ),
    "day_id": (pa.date32(), lambda rng: date(2000, 1, 1) + timedelta(rng.randrange(9999)), None),
}


def write_rows(rows, path):
    if path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(rows[0]), quoting=csv.QUOTE_ALL)
            writer.writeheader()
            writer.writerows(rows)
    elif path.suffix == ".json":

        def format_literal(value):
            return str(value) if isinstance(value, Decimal) else json.dumps(value, default=str)

        lines = (", ".join(f'"{key}": {format_literal(row[key])}' for key in row) for row in rows)
        path.write_text("".join(f"{{{line}}}\n" for line in lines))
    else:
        schema = pa.schema({name: column[0] for name, column in COLUMNS.items()})
        library = parquet if path.suffix == ".parquet" else orc
        library.write_table(pa.Table.from_pylist(rows, schema), path)


def read_output(directory):
    """Return the rows in `directory`, and the schema if the format has one."""
    (path,) = directory.glob("part-*")
    if directory.suffix in (".parquet", ".orc"):
        table = (parquet if directory.suffix == ".parquet" else orc).read_table(path)
        return table.to_pylist(), table.schema
    with path.open(newline="", encoding="utf-8") as file:
        if directory.suffix == ".csv":
            return list(csv.DictReader(file)), None
        return [json.loads(line, parse_float=Decimal) for line in file], None


def normalize_value(name, value):
    """Convert `value` of the column `name` to a form that is independent of the file format."""
    arrow_type = COLUMNS[name][0]
    if value in (None, ""):
        return None
    if pa.types.is_timestamp(arrow_type):
        timestamp = datetime.fromisoformat(str(value).replace("Z", "+00:00"))
        return timestamp.replace(tzinfo=timestamp.tzinfo or UTC)
    if arrow_type == pa.float64():
        return float(value)
    if pa.types.is_decimal(arrow_type) or arrow_type == pa.int64():
        return Decimal(str(value))
    return str(value).lower() if arrow_type == pa.bool_() else str(value)


def normalize_rows(rows):
    return [{name: normalize_value(name, value) for name, value in row.items()} for row in rows]


def assert_round_trips(sparkfs, seed, source, targets):
    rng = random.Random(seed)
    random_rows = [
        {name: None if rng.random() < 0.1 else draw(rng) for name, (_, draw, _) in COLUMNS.items()}
        for _ in range(60)
    ]
    plain_rows = [{name: value for name, (_, _, value) in COLUMNS.items()}]
    for index, rows in enumerate([random_rows, plain_rows]):
        write_rows(rows, sparkfs.directory / f"{index}.{source}")
    sparkfs(sparkfs.write_job(build_job(f"0.{source}", stage="threshold = 1")))

    for target in targets:
        # Only a format with types has a schema to compare in the second batch.
        batches = [random_rows, plain_rows] if target in ("parquet", "orc") else [random_rows]
        schemas = []
        for index, rows in enumerate(batches):
            sparkfs(f"apply --model @out --input @{index}.{source} --output @out{index}.{target}")
            actual, schema = read_output(sparkfs.directory / f"out{index}.{target}")
            assert normalize_rows(actual) == normalize_rows(rows)
            schemas.append(schema)
        assert schemas[0] == schemas[-1]
        if schema:
            assert [schema.field(name).type for name in ("real", "count")] == ["double", "int64"]


@pytest.mark.slow
def test_round_trip_from_csv_to_parquet(sparkfs):
    assert_round_trips(sparkfs, 0, "csv", ["parquet"])


@pytest.mark.slow
def test_microseconds_and_long_json_numbers_are_kept(sparkfs):
    row = {"tenure": Decimal("1234567890123456.78"), "plan": "a", "noise": 1}
    timestamp = START + timedelta(microseconds=123456)
    write_rows([row], sparkfs.directory / "a.json")
    parquet.write_table(
        pa.Table.from_pylist([row | {"at": timestamp}]), sparkfs.directory / "a.parquet"
    )
    sparkfs("apply --input @a.json --output @out.json --model", str(FORMAT_1))
    sparkfs("apply --input @a.parquet --output @out.csv --model", str(FORMAT_1))
    assert read_output(sparkfs.directory / "out.json")[0] == [row]
    assert (
        normalize_value("at_id", read_output(sparkfs.directory / "out.csv")[0][0]["at"])
        == timestamp
    )


@pytest.mark.parametrize("source", ["csv", pytest.param("json", marks=pytest.mark.slow)])
def test_partition_columns_are_preserved(sparkfs, source):
    rows = [{"tenure": 0.5, "plan": "a", "noise": 1.5, "value": value} for value in ("007", "12")]
    for row in rows:
        directory = sparkfs.directory / "in/plan=a" / f"value={row['value']}"
        directory.mkdir(parents=True)
        write_rows([{k: v for k, v in row.items() if k != "value"}], directory / f"part.{source}")
    sparkfs("apply --input @in --output @out --model", str(FORMAT_1))
    assert parquet.read_table(sparkfs.directory / "out").sort_by("value").to_pylist() == rows


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "source"), list(enumerate(FORMATS, start=1)))
def test_round_trips_between_all_formats(sparkfs, seed, source):
    assert_round_trips(sparkfs, seed, source, FORMATS)


EXTREME_TIMES = [
    datetime(9999, 12, 31, 23, 59, 59, 999999, UTC),
    datetime(1, 1, 1, tzinfo=UTC),
    datetime(1582, 10, 10, tzinfo=UTC),
]
PARTITIONS = [
    {"zip": "007", "version": "1.10", "year": 2024, "region": "1"},
    {"zip": "7", "version": "1.1", "year": 2025, "region": "a b/%20"},
    {"zip": None, "version": "2.5", "year": None, "region": "01"},
]


def draw_record(rng, row_index, file_index, source):
    """Generate a record with one column unique to its file. In JSON, some fields are optional."""
    record = {"row_id": row_index, "x": rng.random(), "churn": row_index % 2}
    record[f"file{file_index}_id"] = rng.randrange(2**60)
    if source != "json":
        # pyarrow's ORC library is limited to the range of nanosecond timestamps.
        extreme_times = EXTREME_TIMES if source == "parquet" else [START.replace(year=2261)]
        return record | {
            "time": rng.choice(extreme_times),
            "nested": {f"key{file_index}": row_index},
        }
    optional = {
        "time": rng.choice(EXTREME_TIMES).isoformat(),
        "small_id": rng.random() * 10.0 ** rng.randint(-30, -3),
        "attrs": {},
        "nested": {f"key{rng.randrange(3)}": row_index, "empty": {"list": [{}]}},
        "items": [{rng.choice("ab"): '{"text": 1}'} for _ in range(rng.randrange(3))],
    }
    return record | {key: value for key, value in optional.items() if rng.random() < 0.7}


def remove_nulls(value):
    if isinstance(value, dict):
        return {key: remove_nulls(item) for key, item in value.items() if item is not None}
    return list(map(remove_nulls, value)) if isinstance(value, list) else value


def assert_output_equals(spark, directory, expected_rows):
    """Compare the rows, as pyarrow and as Spark read them, and return pyarrow's schema."""
    table = parquet.read_table(directory)
    for actual in (table, spark.read.parquet(str(directory)).toArrow()):
        rows = actual.sort_by("row_id").to_pylist(maps_as_pydicts="strict")
        assert remove_nulls(rows) == remove_nulls(expected_rows)
    return table.schema


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "source"), list(enumerate(["parquet", "orc", "json"])))
def test_round_trip_of_partitions_whose_schemas_differ(sparkfs, spark, seed, source):
    rng, expected_rows = random.Random(seed), []
    for file_index, partition in enumerate(PARTITIONS):
        rows = [draw_record(rng, 10 * file_index + i, file_index, source) for i in range(10)]
        expected_rows += [row | partition for row in rows]
        names = (
            f"{name}={quote(str(value or '__HIVE_DEFAULT_PARTITION__'), safe=' ')}"
            for name, value in partition.items()
        )
        file = sparkfs.directory.joinpath("in", *names, f"part.{source}")
        file.parent.mkdir(parents=True)
        if source == "json":
            write_rows(rows, file)
        else:
            (parquet if source == "parquet" else orc).write_table(pa.Table.from_pylist(rows), file)
    job = build_job("in", stage='inputCols = ["x", "zip", "year", "file2_id"]\nthreshold = 1')
    sparkfs(sparkfs.write_job(job + 'keepCols = ["zip", "year"]'))
    assert load_selection(sparkfs.directory / "out")["selected"] == ["x", "zip", "year", "file2_id"]

    sparkfs("apply --model @out --input @in --output @all")
    schema = assert_output_equals(spark, sparkfs.directory / "all", expected_rows)
    if source == "parquet":
        assert schema.field("time").type == pa.timestamp("us", "UTC")
    if source == "json":
        # This batch lacks a selected field, and every optional one.
        directory = sparkfs.directory / "batch/zip=8/version=3/year=2026/region=4"
        directory.mkdir(parents=True)
        write_rows([row := {"row_id": 0, "x": 1, "nested": None}], directory / "part.json")
        captured = sparkfs("apply --model @out --input @batch --output @one")
        assert "has 'file2_id', which is written as null" in captured.err
        row |= {"zip": "8", "version": "3", "year": 2026, "region": "4"}
        assert assert_output_equals(spark, sparkfs.directory / "one", [row]) == schema


@pytest.mark.slow
@pytest.mark.parametrize("source", ["csv", "json"])
def test_a_value_that_the_fits_type_would_change_is_rejected(sparkfs, source):
    def write_input(*rows):
        names = ["a_id", "x", "n", "churn"]
        write_rows(
            [dict(zip(names, row, strict=True)) for row in rows], sparkfs.directory / f"a.{source}"
        )
        return f"apply --model @out --input @a.{source} --output @narrow.parquet"

    write_input((1, 0.5, 1, 0), (2, 0.7, 5, 1), (3, 0.1, 4, 1))
    sparkfs(sparkfs.write_job(build_job(f"a.{source}", stage="threshold = 1")))
    error = sparkfs.get_error(write_input((1, 9007199254740993, 2.5, 0), (2, 0.5, 1, 1)))
    assert "'x' contains '9007199254740993'" in error
    assert "'n' contains '2.5'" in error
    assert not (sparkfs.directory / "narrow.parquet").exists()

    # These are other literals for values that the types represent exactly.
    sparkfs(write_input((1, Decimal("0.10000000000000001"), 12.0, 0)))
    (row,), schema = read_output(sparkfs.directory / "narrow.parquet")
    assert (row["x"], row["n"], schema.field("n").type) == (0.1, 12, "int64")


@pytest.mark.slow
def test_nested_json_keeps_its_numbers_and_types(sparkfs):
    def format_record(x, price, weight):
        order = f'{{"lines": [null, {{"price": {price}, "weight": {weight}}}]}}'
        return f'{{"a_id": 1, "churn": 0, "an.`order`": {order}, "x": {x}}}\n'

    batches = [
        format_record(0.5, "1234567890123456.78", 0.25) + format_record(2, 1, 1),
        format_record(1, 2, 3),
    ]
    for index, text in enumerate(batches):
        (sparkfs.directory / f"{index}.json").write_text(text)
    sparkfs(sparkfs.write_job(build_job("0.json")))
    schemas = []
    for index, text in enumerate(batches):
        sparkfs(f"apply --model @out --input @{index}.json --output @out{index}.parquet")
        rows, schema = read_output(sparkfs.directory / f"out{index}.parquet")
        assert rows == [json.loads(line, parse_float=Decimal) for line in text.splitlines()]
        schemas.append(schema)
    assert schemas[0] == schemas[1]


@pytest.mark.slow
def test_single_column_csv_output_preserves_null_rows(sparkfs):
    (sparkfs.directory / "a.csv").write_text("x,y\n" + "".join(f"{i},{i}\n" for i in range(50)))
    job = 'input.path = "a.csv"\noutput.path = "out"\nstages = [{type = "CorrelationFilter"}]'
    sparkfs(sparkfs.write_job(job))
    (sparkfs.directory / "a.csv").write_text("x,y\n1,1\n,2\n3,\n")
    sparkfs("apply --model @out --input @a.csv --output @narrow.csv")
    rows, _ = read_output(sparkfs.directory / "narrow.csv")
    assert rows == [{"x": "1"}, {"x": ""}, {"x": "3"}]

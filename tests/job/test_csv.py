"""CSV dialects: each gives the expected table, or an error that names the required option."""

import csv
import gzip
import io
import random
import re

import pandas as pd
import pytest

from sparkfs._data.checks import find_numeric_strings
from sparkfs.job import startup
from sparkfs.job.config import Input
from sparkfs.job.readers.csv_records import Dialect
from sparkfs.job.readers.factory import open_reader
from sparkfs.job.session import open_session
from tests import datasets

HEADER = ["count", "net amount", "note"]
ROWS = [
    [i, None if i == 3 else 1000.5 * i, ["a, b", 'say "hi"', "Zürich", "NA", "x;y"][i % 5]]
    for i in range(30)
]


def format_csv(rows=ROWS, header=HEADER, missing="", format_number=str, **dialect):
    buffer = io.StringIO()
    writer = csv.writer(buffer, **{"lineterminator": "\n", **dialect})
    writer.writerow(header)
    writer.writerows([n, missing if x is None else format_number(x), note] for n, x, note in rows)
    return buffer.getvalue()


def format_german(value):
    return f"{value:,}".translate(str.maketrans(",.", ".,"))


@pytest.fixture
def read_csv(spark, tmp_path):
    def read_file(content, name="data.csv", label=None, **options):
        path = tmp_path / name
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        reader = open_reader(spark, Input(str(path), options=options))
        frame = reader.read_frame()
        reader.check_types(frame.columns, [label] if label else [])
        return frame

    with open_session({}, verbose=False, is_table=False, preload=startup.preload_apply):
        yield read_file


def assert_rows_equal(frame, rows=ROWS):
    assert frame.dtypes == list(zip(HEADER, ["bigint", "double", "string"], strict=True))
    assert [list(row) for row in frame.collect()] == rows


INFERRED_DIALECTS = {
    "excel": "\ufeff" + format_csv(delimiter=";", lineterminator="\r\n", quoting=csv.QUOTE_ALL),
    "tabs, old Mac": format_csv(delimiter="\t", missing="N/A", lineterminator="\r"),
    "spaces, trailing separator": (
        format_csv(missing="?").replace(",", ", ").replace("a,  b", "a, b").replace("\n", ",\n")
    ),
    "empty rows": "\n \n,,\n"
    + format_csv(missing=" ").replace("\n7,", "\n\n  \n,,\n7,")
    + ",,\n\n",
    "mixed line ends": format_csv().replace("\n", "\r\n", 3).replace("\n11,", "\r11,"),
}


@pytest.mark.parametrize("dialect", INFERRED_DIALECTS)
def test_common_dialects_are_inferred(read_csv, dialect):
    assert_rows_equal(read_csv(INFERRED_DIALECTS[dialect]))


AMBIGUOUS_DIALECTS = {
    "title": (
        "Sales, 2024\n\n" + format_csv(delimiter=";"),
        "'Sales, 2024'.*skipRows=2",
        {"skipRows": 2},
    ),
    "padded title": (
        "Sales,,\nby day,,\n,,\n" + format_csv(),
        "'Sales'.*skipRows=3",
        {"skipRows": "3"},
    ),
    "decimal comma": (
        format_csv(delimiter=";", format_number=format_german),
        r"'net amount' looks numeric.*decimal",
        {"decimal": ",", "thousands": "."},
    ),
    "marker": (format_csv(missing="unknown"), "missing='unknown'", {"missing": "unknown"}),
    "latin": (format_csv().encode("cp1252"), "encoding", {"encoding": "windows-1252"}),
    "utf-16": (format_csv(delimiter="\t").encode("utf-16"), "encoding", {"encoding": "UTF-16"}),
}


@pytest.mark.parametrize("dialect", AMBIGUOUS_DIALECTS)
def test_an_ambiguous_dialect_error_names_the_required_option(read_csv, dialect):
    content, message, options = AMBIGUOUS_DIALECTS[dialect]
    with pytest.raises(ValueError, match=message):
        read_csv(content)
    assert_rows_equal(read_csv(content, **options))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (format_csv() + "31,2.5\n", r"1 row\(s\) without the 3 field.*'31,2.5'"),
        (format_csv() + "31,2.5,a,b\n", "'31,2.5,a,b'"),
        ('a,b\n1,x\n2,"y\n3,z\n4,z\n', "never closed"),
        ("a,b,A\n1,2,3\n", "repeats 'A', 'a'"),
        ('"a" "b"\n"1" 5 "x y"\n"2" 6 "z"\n', "write.table leaves the header one field short"),
        ("a,b\n1,5,6\n2,7,8\n", "write.table leaves the header one field short"),
        ("\n\n", "is empty"),
    ],
    ids=["short row", "long row", "open quote", "repeated name", "R", "R with commas", "empty"],
)
def test_malformed_csv_is_rejected(read_csv, content, message):
    with pytest.raises(ValueError, match=message):
        read_csv(content)


def test_one_error_names_every_ambiguous_column(read_csv):
    rows = "".join(f"${i}.50,{i or 'none yet'},{i} kg,{['a', 'NA'][i % 2]}\n" for i in range(40))
    with pytest.raises(ValueError, match="looks numeric") as error:
        read_csv("price,age,weight,y\n" + rows, label="y")
    price, age, weight, label = str(error.value).splitlines()
    assert re.search("'price' looks numeric.*plain number", price)
    assert re.search("'age' looks numeric.*missing='none yet'", age)
    assert re.search("'weight' looks numeric.*no unit", weight)
    assert re.search("missing='NA'.*textCols='y'", label)
    assert read_csv(format_csv(), label="note", missing="NA").where("note IS NULL").count() == 6
    # The selectors use the same pattern.
    assert "looks numeric" in find_numeric_strings("price", {"(1.5)": 1, "¥2": 1}).message


def test_a_last_row_of_totals_is_rejected(read_csv, caplog):
    content = "id,x,y\n1,2,0\n2,3,1\nTotal,5,1\n"
    with pytest.raises(ValueError, match=r"data\.csv \(data row 3\).*'Total,5,1'.*textCols='id'"):
        read_csv(content + ",,\n")
    assert read_csv(content, textCols="ID").count() == 3
    assert read_csv(content + "Total,1,0\n").count() == 4
    assert "'id' seems to mark a row of totals" in caplog.text


def test_total_is_a_category_if_another_file_has_it_before_its_last_row(spark, tmp_path):
    (tmp_path / "a.csv").write_text("id,x\nNorth,1\nTotal,2\n")
    (tmp_path / "b.csv").write_text("id,x\nTotal,3\nSouth,4\n")
    assert open_reader(spark, Input(str(tmp_path), format="csv")).read_frame().count() == 4


def test_long_cells_are_parsed(read_csv):
    codes, prose = ",".join(["123"] * 3000), "word " * 28_000 + "end"
    rows = [[0, 0.5, codes], [1, 1.5, prose], *ROWS[2:]]
    assert_rows_equal(read_csv(format_csv(rows)), rows)


def test_skipped_lines_are_counted_and_not_matched(read_csv):
    frame = read_csv("#note\n1|'a|b'\n1|x\n1|x\n", header=False, skipRows=3, comment="#", quote="'")
    assert [row.asDict() for row in frame.collect()] == [{"_c0": 1, "_c1": "x"}]


def test_a_thousands_separator_after_the_decimal_point_makes_no_number(read_csv):
    with pytest.raises(ValueError, match=r"1\.234,567"):
        read_csv(
            "n;y\n" + "".join(f"1,00{i % 10}.{i};0\n" for i in range(60)) + "1.234,567;1\n",
            thousands=",",
        )


def test_backslash_escapes_and_space_thousands_separators_are_parsed(read_csv):
    content = 'n,note\n1\xa0234.5,"say \\"hi\\""\n'
    frame = read_csv(content, escape="\\", thousands=" ", multiLine="false")
    assert frame.collect() == [(1234.5, 'say "hi"')]


@pytest.mark.parametrize("name", ["latin1", "latin-1", "utf-8-sig", "UTF-16LE", "macroman", "sjis"])
def test_encoding_aliases_map_to_java_charsets(spark, name):
    charset = Dialect.from_options({"encoding": name}).encoding
    assert spark._jvm.java.lang.String("§".encode(name), charset).lstrip("\ufeff") == "§"


def test_column_types_and_names_are_inferred(read_csv):
    frame = read_csv(
        ",seat,a.b`c,${x},flag,day,none,big\n"
        "0,1D,007,1e3,TRUE,2024-01-31,,12345678901234567891\n"
        "1,2F,8,-.5,false,2024-02-01 10:00:00,NA,12345678901234567892\n"
    )
    assert dict(frame.dtypes) == {
        "_c0": "bigint",
        "seat": "string",
        "a.b`c": "decimal(38,0)",
        "${x}": "double",
        "flag": "boolean",
        "day": "timestamp",
        "none": "double",
        "big": "decimal(38,0)",
    }
    row = frame.collect()[1]
    assert (*row[:5], row[5].hour) == (1, "2F", 8, -0.5, False, 10)
    assert row[6:] == (None, 12345678901234567892)


def test_files_of_a_directory_need_the_same_header(read_csv, tmp_path):
    directory = tmp_path / "parts"
    directory.mkdir()
    (directory / "1.csv").write_text(
        "\ufeff" + format_csv(ROWS[:10], quoting=csv.QUOTE_ALL), "utf-8"
    )
    (directory / "2.csv.gz").write_bytes(gzip.compress(format_csv(ROWS[10:]).encode()))
    assert_rows_equal(read_csv(None, "parts").sort("count"))
    (directory / "3.csv").write_text("net amount,count,note\n1,2,a\n")
    with pytest.raises(ValueError, match=r"3\.csv lacks the header"):
        read_csv(None, "parts")


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_csv_module_output_round_trips(read_csv, seed):
    rng = random.Random(seed)
    rows = [
        [i, rng.uniform(-1e9, 1e9), "x" + "".join(rng.choices("ab ,;\t|\"'\\\r\né", k=8)) + "x"]
        for i in range(40)
    ]
    content = format_csv(rows, delimiter=";\t"[seed], lineterminator="\r\n")
    # Some records end with LF alone. Only a record starts with a digit.
    assert_rows_equal(read_csv(re.sub(r"\r(?=\n\d*[147]\D)", "", content)), rows)


@pytest.mark.slow
@pytest.mark.parametrize("name", datasets._FILES)
def test_numeric_columns_of_public_files_match_pandas(spark, name):
    expected = datasets.load_csv(name)
    actual = open_reader(spark, Input(str(datasets.get_path(name)))).read_frame().toPandas()
    assert actual.shape == expected.shape
    pd.testing.assert_frame_equal(
        actual.select_dtypes("number"), expected.select_dtypes("number"), check_dtype=False
    )

"""Input and models that `fit` and `apply` must read completely, or reject with a remedy."""

import re
import shutil
from decimal import Decimal

import pyarrow as pa
import pytest
from pyarrow import parquet

from sparkfs.job.config import Input
from sparkfs.job.readers.base import FittedColumns
from sparkfs.job.readers.factory import open_reader
from tests.job.conftest import FORMAT_1, build_job, create_churn_table, load_selection

RECORD = '{"tenure": 1, "plan": "a", "noise": 2, %s}\n'


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ('{"a": 0}\n{"a": 1}{"a": 2}\n', {}, r"a\.json has text after.*\"a\": 2.*one record per"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ('{"a": 1},{"a": 2}\n', {}, "after the first JSON value of a line"),
                ('{"a": 1}\n{"a": 2}\n', {"multiLine": True}, "multiLine=false"),
                ('[\n{"a": 1}\n]\n', {}, "Malformed JSON.*multiLine=true"),
                ('{"o.k": 1, "o": {"k": 2.5}}\n', {}, "'o.k' is ambiguous"),
                ('{"o": [{"a": 1}]}\n{"o": [{"A": 2}]}\n', {}, "omit the field '[aA]'"),
                ('{"a": 1, "": 2}\n', {}, "omit the field ''"),
            ]
        ),
    ],
)
def test_json_that_spark_would_truncate_is_rejected(spark, tmp_path, content, options, message):
    (tmp_path / "a.json").write_text(content)
    with pytest.raises(ValueError, match=message):
        open_reader(spark, Input(str(tmp_path / "a.json"), options=options))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "options"),
    [
        ('\ufeff[{"a": 1, "e": {}},\r\n {"a": NaN}]\r\n'.encode(), {"multiLine": True}),
        (
            '[{"a": 1, "e": {}}, {"a": 2}]'.encode("utf-16"),
            {"multiLine": True, "encoding": "UTF-16"},
        ),
        (
            b"{a: 1, 'e': {}} // x\n\n[{a: 2}]",
            {"allowComments": True, "allowUnquotedFieldNames": True},
        ),
    ],
    ids=["array", "utf-16", "lenient syntax"],
)
def test_json_checks_follow_the_reader_options(spark, tmp_path, content, options):
    (tmp_path / "a.json").write_bytes(content)
    frame = open_reader(spark, Input(str(tmp_path / "a.json"), options=options)).read_frame()
    assert [row.e for row in frame.collect()] == [{}, None]


@pytest.mark.slow
def test_small_json_fractions_are_unchanged_or_rejected(sparkfs):
    command = ("apply --input @a.json --output @out --model", str(FORMAT_1))
    (sparkfs.directory / "a.json").write_text(RECORD % '"x": 0.0012345678901234567891, "y": 1e-400')
    error = sparkfs.get_error(*command)
    assert "'x' contains '0.0012345678901234567891'" in error
    assert "'y' contains '1e-400'" in error
    (sparkfs.directory / "a.json").write_text(RECORD % '"x": 0.009000000000000002')
    sparkfs(*command)
    (row,) = parquet.read_table(sparkfs.directory / "out").to_pylist()
    assert Decimal(str(row["x"])) == Decimal("0.009000000000000002")


@pytest.mark.slow
def test_files_with_conflicting_types_are_rejected(spark, tmp_path):
    for index, value in enumerate([1, "a"]):
        parquet.write_table(pa.table({"x": [value]}), tmp_path / f"{index}.parquet")
    with pytest.raises(ValueError, match=r"(?s)different types.*Rewrite.*BIGINT"):
        open_reader(spark, Input(str(tmp_path)))


@pytest.mark.slow
def test_a_partition_directory_does_not_replace_a_stored_value(spark, tmp_path):
    (directory := tmp_path / "zip=7").mkdir()
    parquet.write_table(pa.table({"zip": ["7", "007"], "x": [1, 2]}), directory / "part.parquet")
    with pytest.raises(ValueError, match=r"'zip' of .*part\.parquet contains '007'.*recursiveFile"):
        open_reader(spark, Input(str(tmp_path)))
    reader = open_reader(spark, Input(str(tmp_path), options={"recursiveFileLookup": "true"}))
    assert reader.read_frame().collect() == [("7", 1), ("007", 2)]


@pytest.mark.slow
def test_a_padded_partition_value_is_a_number_for_the_time_and_the_model(sparkfs):
    table = pa.Table.from_pandas(create_churn_table()[["tenure", "churn"]])
    for path in ("in/week=01/size=1", "in/week=02/size=2", "batch/size=03"):
        (sparkfs.directory / path).mkdir(parents=True)
        parquet.write_table(table, sparkfs.directory / path / "part.parquet")
    job = build_job("in", source='time = "week"\nholdoutFrom = 2', stage='outputCol = "vector"')
    captured = sparkfs(sparkfs.write_job(job.replace('"*_id"', "") + '\nkeepCols = ["size"]'))
    assert "Held out 400 rows" in captured.err
    sparkfs("apply --model @out --input @batch --output @narrow")
    row = parquet.read_table(sparkfs.directory / "narrow").to_pylist()[0]
    assert (row["size"], row["vector"]["values"]) == ("03", [row["tenure"], 3])

    error = sparkfs.get_error("apply --model @out --input @batch --output @narrow.csv")
    assert re.search(r"narrow\.csv as CSV.*'vector'.*outputCol.*--output-format", error)


@pytest.mark.slow
def test_fit_ignores_the_case_of_names_and_apply_inherits_its_options(sparkfs):
    table = create_churn_table().astype({"tenure": str}).rename(columns=str.upper)
    table.loc[0, "TENURE"], table.loc[1:2, "PLAN"] = "Missing", "Total"
    table.to_csv(sparkfs.directory / "churn.csv", index=False)
    source = 'id = "customer_id"\noptions = {missing = "Missing"}'
    job = build_job(source=source, stage='keepCols = ["tenure"]').replace("*_id", "months")
    sparkfs(sparkfs.write_job(job))
    assert load_selection(sparkfs.directory / "out")["selected"] == ["TENURE", "PLAN", "NOISE"]

    # The separator was inferred, so it is not inherited. Total was a category in the fit.
    (sparkfs.directory / "new.csv").write_text("TENURE;PLAN;NOISE\nMissing;a;1\n2;Total;1\n")
    command = "apply --model @out --input @new.csv --output @narrow"
    assert "contains 'Missing'" in sparkfs.get_error(command, "--option", "nullValue=")
    sparkfs(command)
    assert parquet.read_table(sparkfs.directory / "narrow")["TENURE"].to_pylist() == [None, 2]


@pytest.mark.slow
def test_json_options_are_inherited_without_credentials(spark, tmp_path):
    path = str(tmp_path / "a.json")
    create_churn_table(20).to_json(path, orient="records", indent=1)
    options = {"multiLine": True, "fs.s3a.secret.key": "not-a-real-secret"}
    inherited = open_reader(spark, Input(path, options=options)).get_inherited_options()
    assert inherited == {"json": {"multiline": True}}
    assert (
        open_reader(spark, Input(path), FittedColumns(options=inherited)).read_frame().count() == 20
    )


@pytest.mark.parametrize(
    ("pattern", "content"),
    [
        ("metadata/part-*", '{"class": "pyspark.ml.pipe'),
        pytest.param("stages/*/metadata/part-*", '{"class": "spark', marks=pytest.mark.slow),
        pytest.param("stages/*/metadata/part-*", "", marks=pytest.mark.slow),
        pytest.param("columns.json", '{"selected": [', marks=pytest.mark.slow),
    ],
)
def test_the_error_names_a_corrupt_model_file(sparkfs, pattern, content):
    (file,) = shutil.copytree(FORMAT_1 / "model", sparkfs.directory / "model").glob(pattern)
    file.write_text(content)
    error = sparkfs.get_error("apply --model @model --input @churn.csv --output @narrow")
    assert f"{file if file.suffix == '.json' else file.parent}: it is " in error
    assert "run `sparkfs fit` again" in error

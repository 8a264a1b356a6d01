import csv
import sys
from pathlib import Path

import pandas as pd
import pytest
from pyspark.ml import PipelineModel

from sparkfs.correlation import selector
from tests import datasets
from tests.job.conftest import FORMAT_1, build_job, create_churn_table, load_selection

CONF = Path(__file__).parents[2] / "conf"


def test_fit_without_a_job_file_writes_all_outputs(sparkfs, spark):
    # A date is not a candidate, even if it leaks the label.
    exit_dates = create_churn_table().churn.map({"Yes": "3 Feb 2024", "No": "04/02/2024"})
    table = create_churn_table().assign(left=exit_dates, months=12 * create_churn_table().tenure)
    table.to_csv(sparkfs.directory / "churn.csv", index=False)
    captured = sparkfs("fit --input @churn.csv --label churn --holdout 0.25 --output @out")
    directory = sparkfs.directory / "out"
    actual = load_selection(directory)
    assert actual["selected"] == actual["ranked"] == ["tenure", "plan"]
    assert actual["dropped"] == ["customer_id", "months", "noise"]
    assert actual["holdout"]["metric"] == "areaUnderROC"
    assert 0.8 < actual["holdout"]["survivors"] < 0.97
    assert f"{actual['holdout']['survivors']:.4f} with the selected features" in captured.out
    assert "Held out 101 rows" in captured.err
    assert "tenure" in actual["reasons"]["months"]
    assert "Candidates (5): customer_id, tenure, months, plan, noise" in captured.err
    assert f"plan: {actual['reasons']['plan']}" in captured.out
    html = (directory / "report.html").read_text(encoding="utf-8")
    assert html.count("<img") == 1
    assert "fitted on 299 training rows and scored on 101 test rows" in html

    scored = PipelineModel.load(str(directory / "model")).transform(
        spark.createDataFrame(create_churn_table())
    )
    assert scored.columns == ["customer_id", "tenure", "plan", "churn"]


@pytest.mark.slow
def test_the_local_example_chains_its_stages(sparkfs):
    sparkfs(sparkfs.write_job((CONF / "local.toml").read_text(encoding="utf-8")))
    actual = load_selection(sparkfs.directory / "selection")
    assert actual["selected"] == ["tenure", "plan"]
    assert [len(stage["dropped"]) for stage in actual["stages"]] == [0, 1, 1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("format", ["orc", "table"])
def test_fit_reads_orc_and_tables(sparkfs, spark, format):
    data = spark.createDataFrame(create_churn_table()[["customer_id", "months", "tenure", "churn"]])
    job = build_job("data", source="where = \"churn = 'Yes'\"")
    if format == "table":
        data.createOrReplaceTempView("churn_view")
        job = job.replace('path = "data"', 'table = "churn_view"')
    else:
        data.write.save(str(sparkfs.directory / "data"), format)
    captured = sparkfs(sparkfs.write_job(job.replace('Filter"', 'Filter"\nthreshold = 0.8')))
    assert load_selection(sparkfs.directory / "out")["dropped"] == ["tenure"]
    assert f"Read {(create_churn_table().churn == 'Yes').sum()} rows" in captured.err


def test_a_malformed_json_record_is_rejected(sparkfs):
    (sparkfs.directory / "a.json").write_text('{"x": 1, "churn": 0}\n{"x": 2, \n')
    assert "Malformed" in sparkfs.get_error(sparkfs.write_job(build_job("a.json")))


@pytest.mark.slow
def test_only_used_columns_are_type_checked(sparkfs):
    table = (
        create_churn_table()
        .astype({"noise": str})
        .assign(zip=[f"{10_000 + i % 50}" for i in range(400)])
    )
    table.loc[5, "noise"] = "broken"
    table.to_csv(sparkfs.directory / "churn.csv", index=False)
    assert "'noise' looks numeric, but contains 'broken'" in sparkfs.get_error(
        sparkfs.write_job(build_job())
    )
    job = build_job(source="options = {textCols = ['zip']}").replace('"*_id"', '"*_id", "noise"')
    sparkfs(sparkfs.write_job(job))
    assert load_selection(sparkfs.directory / "out")["selected"] == ["tenure", "plan", "zip"]


@pytest.mark.slow
def test_apply_loads_a_model_of_an_earlier_release(sparkfs):
    (sparkfs.directory / "new.csv").write_text(
        "customer_id;tenure;months;plan;noise;version;note\n"
        '007;2;junk;NA;007;1.10;" a;""b""\nc"\n'
        "12345678901234567890123;NA;2;;1;1.1;\n"
    )
    sparkfs("apply --input @new.csv --output @narrow.csv --model", str(FORMAT_1 / "model"))
    with next((sparkfs.directory / "narrow.csv").glob("part-*")).open(newline="") as file:
        assert list(csv.reader(file, delimiter=";")) == [
            ["customer_id", "tenure", "plan", "noise", "version", "note"],
            ["007", "2", "NA", "007", "1.10", ' a;"b"\nc'],
            ["12345678901234567890123", "NA", "", "1", "1.1", ""],
        ]

    sparkfs("apply --input @new.csv --output @narrow --model", str(FORMAT_1))
    projected = pd.read_parquet(sparkfs.directory / "narrow")
    assert projected.iloc[0].tolist() == ["007", 2.0, "NA", "007", "1.10", ' a;"b"\nc']

    (sparkfs.directory / "new.csv").write_text("tenure,plan\n1,a\n")
    error = sparkfs.get_error("apply --input @new.csv --output @other --model", str(FORMAT_1))
    assert "keeps 'noise'" in error


@pytest.mark.slow
def test_apply_reads_a_batch_with_the_types_of_the_fit(sparkfs, spark):
    create_churn_table().replace("basic", "1").to_csv(sparkfs.directory / "churn.csv", index=False)
    sparkfs(sparkfs.write_job(build_job(stage="outputCol = 'x'\ncategoricalEncoding = 'index'")))
    batch = sparkfs.directory / "new.csv"
    line = "apply --model @out --input @new.csv --output @narrow"
    batch.write_text("tenure,plan,noise\n2,1,0.5\n")
    sparkfs(line)
    row = spark.read.parquet(str(sparkfs.directory / "narrow")).first()
    typed_batch = spark.createDataFrame(
        [(2.0, "1", 0.5)], "tenure double, plan string, noise double"
    )
    assert (
        row
        == PipelineModel.load(str(sparkfs.directory / "out/model")).transform(typed_batch).first()
    )

    batch.write_text("tenure,plan,noise\n2,1,high\n")
    assert "'noise' looks numeric, but contains 'high'" in sparkfs.get_error(line, "--overwrite")
    batch.write_text("tenure,plan,noise\nNA,1,0.5\n")
    assert "'tenure'" in sparkfs.get_error(line, "--overwrite")
    assert spark.read.parquet(str(sparkfs.directory / "narrow")).first() == row


@pytest.mark.slow
def test_column_names_are_escaped_and_matplotlib_is_optional(sparkfs, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    for module in ("_base.plotting", "correlation.plot"):
        monkeypatch.delitem(sys.modules, f"sparkfs.{module}", raising=False)
    # A lazy import stays resolved, so replace it with an unresolved one.
    exec("lazy from sparkfs.correlation.plot import plot_correlations", vars(selector))
    names = ["a_id", "<script>", "$x$", "${env:HOME}", "a.`b' c", "churn"]
    create_churn_table().set_axis(names, axis=1).to_csv(
        sparkfs.directory / "churn.csv", index=False
    )
    sparkfs(sparkfs.write_job(build_job()))
    html = (sparkfs.directory / "out/report.html").read_text(encoding="utf-8")
    assert "<script>" not in html
    assert "&lt;script&gt;" in html
    assert "No plot. Plots need matplotlib" in html

    sparkfs("apply --model @out --input @churn.csv --output @narrow.json")
    projected = pd.read_json(next((sparkfs.directory / "narrow.json").glob("part-*")), lines=True)
    assert list(projected) == [name for name in names if name != "$x$"]


def test_secrets_are_absent_from_logs_and_outputs(sparkfs, spark):
    key, secret = "spark.hadoop.fs.s3a.secret.key", "not-a-real-secret"
    settings = f'[spark]\n"{key}" = "{secret}"'
    try:
        captured = sparkfs(sparkfs.write_job(build_job(stage=settings)))
        error = sparkfs.get_error(
            sparkfs.write_job(build_job(f"{secret}/a.csv", "other", stage=settings))
        )
    finally:
        spark.conf.unset(key)
    files = [file for file in (sparkfs.directory / "out").rglob("*") if file.is_file()]
    contents = "".join(file.read_text(encoding="latin-1") for file in files)
    assert secret not in captured.out + captured.err + contents + error
    assert "***/a.csv" in error


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "label", "expected"),
    [
        ("adult", "income", "capital-gain"),
        ("claims", "clm", "exposure"),
        ("colon", "Y", None),
        ("crime", "ViolentCrimesPerPop", "racePctWhite"),
        ("hitters", "Salary", "Years"),
        ("houses", "SalePrice", "OverallQual"),
        ("madelon", "Class", "V49"),
        ("ozone", "V4", "V8"),
        ("spambase", "spam", "word_freq_free"),
        ("telco", "Churn", "Contract"),
        ("titanic", "Survived", "Sex"),
        ("wine", "quality", "alcohol"),
    ],
)
def test_every_public_file_runs_without_options(sparkfs, name, label, expected):
    path, table = str(datasets.get_path(name)), datasets.load_csv(name)
    sparkfs(f"fit --label {label} --output @out --input", path)
    actual = load_selection(sparkfs.directory / "out")
    assert sorted(actual["selected"] + actual["dropped"]) == sorted(table.columns.drop(label))
    assert not {"Id", "PassengerId", "Name", "customerID", "communityname"} & set(
        actual["selected"]
    )
    assert expected in actual["selected"] if expected else actual["selected"]

    sparkfs("apply --model @out/model --output @narrow --input", path)
    projected = pd.read_parquet(sparkfs.directory / "narrow")
    id_names = [name for name, text in actual["reasons"].items() if text.startswith("Identifier")]
    assert len(projected) == len(table)
    assert set(projected) == {*actual["selected"], *id_names, label}

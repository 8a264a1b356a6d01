"""End-to-end tests of struct fields, arrays, patterns and missingValues in the job."""

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import PipelineModel

from tests.job.conftest import load_selection


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    age, noise, wind, first, second = rng.normal(size=(5, 600)).round(3)
    return pd.DataFrame(
        {
            "profile": [{"age": a, "noise": n} for a, n in zip(age, noise, strict=True)],
            "embedding": np.c_[first, second].tolist(),
            "tags": [[1] * (1 + index % 3) for index in range(600)],
            "wx_wind": np.where(rng.uniform(size=600) < 0.5, -999, wind),
            "wx_rain": np.full(600, -999.0),
            "y": (age + first + rng.normal(size=600) / 2).round(3),
        }
    )


@pytest.mark.slow
def test_the_short_form_selects_fields_and_arrays(sparkfs, table):
    table.to_json(sparkfs.directory / "in.json", orient="records", lines=True)
    log = sparkfs("fit --input @in.json --label y --holdout 0.2 --output @out").err
    assert load_selection(sparkfs.directory / "out")["selected"] == ["embedding", "profile.age"]
    assert "no fixed length are not candidates: tags" in log

    sparkfs("apply --model @out/model --input @in.json --output @narrow.parquet")
    actual = pd.read_parquet(sparkfs.directory / "narrow.parquet")
    assert sorted(actual) == ["embedding", "profile", "tags", "y"]
    assert actual.profile.tolist() == [{"age": row["age"]} for row in table.profile]


@pytest.mark.parametrize(
    ("source", "stage", "selected", "dropped"),
    [
        ("", "", ["wx_wind"], ["wx_rain"]),
        ('include = ["profile.*"]\nexclude = ["*.noise"]', "", ["profile.age"], []),
        (
            "",
            'inputCols = ["wx_*", "profile.age"]\nmissingValues = [-999]\nmaxMissing = 0.3',
            ["profile.age"],
            ["wx_wind", "wx_rain"],
        ),
    ],
)
def test_a_named_stage_reads_nested_columns_on_request(
    sparkfs, table, source, stage, selected, dropped
):
    directory = sparkfs.directory
    table.to_parquet(directory / "in.parquet")
    (directory / "job.toml").write_text(
        f'[input]\npath = "{directory}/in.parquet"\nlabel = "y"\n{source}\n'
        f'[output]\npath = "{directory}/out"\n[[stages]]\ntype = "QualityFilter"\n{stage}'
    )
    sparkfs("fit @job.toml")
    selection = load_selection(directory / "out")
    assert (selection["selected"], selection["dropped"]) == (selected, dropped)


@pytest.mark.slow
def test_a_job_file_sets_groups_costs_and_a_budget(sparkfs, table):
    directory = sparkfs.directory
    table.to_parquet(directory / "in.parquet")
    (directory / "job.toml").write_text(
        f"""
        [input]
        path = "{directory}/in.parquet"
        label = "y"
        [output]
        path = "{directory}/out"
        [[stages]]
        type = "AutoSelector"
        featureGroups = {{ crm = ["profile.*"], weather = ["wx_*"] }}
        featureCosts = {{ crm = 2, embedding = 5 }}
        budget = 4
        """
    )
    sparkfs("fit @job.toml")
    assert load_selection(directory / "out")["selected"] == ["profile.age", "profile.noise"]


@pytest.mark.slow
def test_top_keeps_groups_whole_and_uses_missing_values(sparkfs, table):
    directory = sparkfs.directory
    table.head(300).assign(wx_id=range(300)).to_parquet(directory / "in.parquet")
    (directory / "job.toml").write_text(
        f"""
        [input]
        path = "{directory}/in.parquet"
        label = "y"
        [output]
        path = "{directory}/out"
        top = 1
        [[stages]]
        type = "AutoSelector"
        estimator = "LinearRegression"
        featureGroups = {{ crm = ["profile.*"], weather = ["wx_wind", "wx_id"] }}
        keepCols = ["crm"]
        missingValues = [-999]
        """
    )
    sparkfs("fit @job.toml")
    assert load_selection(directory / "out")["selected"] == ["profile.age", "profile.noise"]
    _, top_model = PipelineModel.load(f"{directory}/out/model").stages
    assert top_model.getMissingValues() == [-999]

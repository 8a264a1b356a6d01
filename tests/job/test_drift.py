"""The `drift` command."""

import json

import pytest

from tests.job.conftest import FORMAT_1, build_job, create_churn_table


@pytest.mark.slow
def test_drift_reads_input_as_the_fit_did_and_sets_the_exit_status(sparkfs):
    table, directory = create_churn_table(), sparkfs.directory
    table = table.assign(tenure=(100 * table.tenure).round().astype(int))
    table = table.assign(months=table.tenure * 2 + 1)
    csv_options = {"index": False, "sep": ";", "decimal": ","}
    table.to_csv(directory / "churn.csv", **csv_options)
    stages = '[[stages]]\ntype = "QualityFilter"\n[[stages]]'
    job = build_job(source='options = { decimal = "," }').replace("[[stages]]", stages)
    sparkfs(sparkfs.write_job(job))

    lines = sparkfs("drift --model @out/model --input @churn.csv").out.splitlines()
    assert lines[0].split() == ["feature", "psi", "missing", "missingAtFit", "unseen", "outOfRange"]
    assert [line.split()[:2] for line in lines[1:4]] == [
        [name, "0.0000"] for name in ("tenure", "plan", "noise")
    ]
    assert lines[4] == "0 of 3 features have a PSI above 0.25."

    # It has no label and no dropped column, and fractions where the fit had integers.
    new_table = table[["tenure", "plan", "noise"]].assign(tenure=table.tenure / 12, plan=None)
    new_table.to_csv(directory / "new.csv", **csv_options)
    new_table.to_json(directory / "new.json", orient="records", lines=True)
    for name in ("new.csv", "new.json"):
        exit_code, captured = sparkfs.run(f"drift --model @out --input @{name} --json")
        document = json.loads(captured.out)
        assert (exit_code, document["drifted"]) == (3, ["tenure", "plan"])
        assert [row["missing"] for row in document["features"]] == pytest.approx([0, 1, 0])
    sparkfs("drift --model @out --input @new.csv --max-psi 100")


def test_drift_needs_bins_and_a_valid_limit(sparkfs, forbid_data_scan):
    line = f"drift --model {FORMAT_1}/model --input @churn.csv"
    assert "Add a QualityFilter as the first stage" in sparkfs.get_error(line)
    assert "must be 0 or more" in sparkfs.get_error(f"{line} --max-psi nan")

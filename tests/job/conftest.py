import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from sparkfs.job.cli import main

FORMAT_1 = Path(__file__).parent / "format1"
"""The output of release 0.1.0 for `build_job`. It selects tenure, plan and noise."""


def create_churn_table(row_count=400):
    """Create a table whose label depends on tenure and plan. `months` correlates with tenure."""
    rng = np.random.default_rng(0)
    tenure, plan = rng.normal(size=row_count), rng.choice(["basic", "plus"], row_count)
    log_odds = 2.5 * tenure + 3 * (plan == "plus") - 1.5 + rng.logistic(size=row_count)
    return pd.DataFrame(
        {
            "customer_id": [f"{i:04}" for i in range(row_count)],
            "tenure": tenure.round(3),
            "months": (12 * tenure + 3 * rng.normal(size=row_count)).round(2),
            "plan": plan,
            "noise": rng.normal(size=row_count).round(3),
            "churn": np.where(log_odds > 0, "Yes", "No"),
        }
    )


def load_selection(directory):
    return json.loads((directory / "selection.json").read_text(encoding="utf-8"))


def build_job(path="churn.csv", output="out", source="", stage=""):
    """Build the TOML of a minimal job. `source` extends [input], and `stage` the only stage."""
    return f"""
        [input]
        path = "{path}"
        label = "churn"
        exclude = ["*_id"]
        {source}
        [output]
        path = "{output}"
        [[stages]]
        type = "CorrelationFilter"
        {stage}
    """


@dataclass
class Command:
    """Runs `sparkfs` in this process. An @ in an argument expands to `directory`."""

    directory: object
    capsys: object

    def run(self, line, *extra_args):
        args = [arg.replace("@", f"{self.directory}/") for arg in line.split()]
        return main([*args, *extra_args]), self.capsys.readouterr()

    def __call__(self, line, *extra_args):
        exit_code, captured = self.run(line, *extra_args)
        assert exit_code == 0, captured.err
        return captured

    def get_error(self, line, *extra_args):
        exit_code, captured = self.run(line, *extra_args)
        assert exit_code == 1
        assert "\tat " not in captured.err
        assert "Traceback" not in captured.err
        return captured.err.partition("sparkfs: error: ")[2]

    def write_job(self, text):
        """Write a job file with paths relative to `directory`, and return its command line."""
        text = text.replace('path = "', f'path = "{self.directory}/')
        (self.directory / "job.toml").write_text(text, encoding="utf-8")
        return "fit @job.toml"


@pytest.fixture
def sparkfs(spark, tmp_path, capsys):
    create_churn_table().to_csv(tmp_path / "churn.csv", index=False)
    return Command(tmp_path, capsys)


@pytest.fixture
def forbid_data_scan(monkeypatch):
    def fail(*args):
        pytest.fail("The input was scanned before the configuration error was raised.")

    monkeypatch.setattr("sparkfs.job.readers.csv_cells.CellParser.classify_cells", fail)

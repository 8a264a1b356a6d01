"""Runs AutoSelector on local Spark, prints the selection with its reasons, and writes a report.

    python examples/demo.py [DIRECTORY]

The data is the Breast Cancer Wisconsin (Diagnostic) table of Wolberg, Street and Mangasarian, as
scikit-learn ships it: 30 measurements of 569 tumors. An id, a constant and five columns of noise
are added, none of which should be selected.
"""

import os
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from pyspark.sql import SparkSession
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

from sparkfs import AutoSelector, writeReport


def run_demo(spark: SparkSession, output_directory: Path) -> None:
    tables = train_test_split(create_raw_table(), test_size=0.25, random_state=0)
    train, test = map(spark.createDataFrame, tables)

    print("model = AutoSelector().fit(train)", flush=True)
    model = AutoSelector().fit(train)

    report = model.report().sort_values("rank")
    for heading, is_selected in (("Kept", True), ("Dropped", False)):
        rows = report[report["selected"] == is_selected]
        print(f"{heading} {len(rows)} of {len(report)} candidates:")
        for row in rows.itertuples():
            print(f"  {row.feature}: {row.reason}")
    scores = model.scores
    print(
        f"\nCross-validated {scores['metric']}: {scores['candidates']:.4f} with all usable "
        f"candidates, {scores['selected']:.4f} with the selected features."
    )
    report_path = writeReport(model, output_directory.resolve(), train, test)
    print(f"The report, with the held-out scores, is {report_path}")


def create_raw_table() -> pd.DataFrame:
    table = load_breast_cancer(as_frame=True).frame
    table["label"] = table.pop("target").map({0: "malignant", 1: "benign"})
    rng = np.random.default_rng(0)
    table["sample_id"], table["hospital"] = rng.permutation(len(table)), "Madison"
    table[[f"noise {number}" for number in range(1, 6)]] = rng.normal(size=(len(table), 5))
    return table


if __name__ == "__main__":
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)  # Local workers use this environment.
    warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")
    with SparkSession.builder.config("spark.ui.showConsoleProgress", False).getOrCreate() as spark:
        spark.sparkContext.setLogLevel("ERROR")
        run_demo(spark, Path(sys.argv[1] if len(sys.argv) > 1 else "build/demo"))

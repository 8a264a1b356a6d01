"""Recursive elimination against GBT importances: ``python -m benchmarks.recursive [SPLITS]``.

On real tables, both select the top 5, 10 and 20 columns on two thirds of the rows. A GBT on those
columns is then scored on the other third, by the area under the ROC curve or by r2.
"""

import os
import sys

import numpy as np
import pandas as pd
from pyspark.ml.classification import GBTClassifier
from pyspark.ml.evaluation import BinaryClassificationEvaluator, RegressionEvaluator
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.regression import GBTRegressor
from pyspark.sql import SparkSession

from sparkfs import SequentialFeatureSelector
from tests import datasets
from tests.servers import ENVIRONMENT

SUBSET_SIZES = (5, 10, 20)
TABLES = {
    "ISLR/Caravan": ("Purchase", []),
    "modeldata/attrition": ("Attrition", []),
    "modeldata/ad_data": ("Class", []),
    "modeldata/ames": ("Sale_Price", []),
    "modeldata/meats": ("fat", ["water", "protein"]),
    "modeldata/chem_proc_yield": ("yield", []),
    "modeldata/hotel_rates": ("avg_price_per_room", ["arrival_date"]),
}
"""For each table name, the label and the columns to exclude."""


def load_numeric_table(name, label, excluded_columns):
    """Load table ``name`` with strings as codes, missing values as medians, and columns renamed."""
    table = datasets.load_rdataset(name).drop(columns=excluded_columns)
    for column in table.select_dtypes(exclude="number"):
        table[column] = pd.factorize(table[column], sort=True)[0]
    table = table.fillna(table.median()).astype(float)
    x = pd.DataFrame(table.drop(columns=label).to_numpy()).add_prefix("x")
    return x.assign(label=table[label].to_numpy())


def compute_test_scores(spark, table, seed):
    """Return the test scores, keyed by method and subset size."""
    columns, is_binary = list(table.columns[:-1]), table.label.nunique() == 2
    frame = spark.createDataFrame(
        table.assign(test=np.random.default_rng(seed).permutation(len(table)) % 3 == 0)
    )
    train = frame.where("NOT test").coalesce(1)
    gbt = GBTClassifier(seed=0) if is_binary else GBTRegressor(seed=0)
    evaluator = (
        BinaryClassificationEvaluator() if is_binary else RegressionEvaluator(metricName="r2")
    )

    def fit_selector(data, candidates, **params):
        common_params = {"estimator": gbt, "evaluator": evaluator, "direction": "recursive"}
        return SequentialFeatureSelector(inputCols=candidates, **common_params, **params).fit(data)

    def score_columns(selected_columns):
        params_for_scoring = {
            "numFeatures": len(selected_columns),
            "validationIndicatorCol": "test",
        }
        return fit_selector(
            frame, [c for c in columns if c in selected_columns], **params_for_scoring
        ).history.score[0]

    full_model = gbt.fit(VectorAssembler(inputCols=columns, outputCol="features").transform(train))
    ranked_columns = [
        columns[i] for i in np.argsort(-full_model.featureImportances.toArray(), kind="stable")
    ]
    scores = {}
    for size in SUBSET_SIZES:
        scores["own ranking", size] = score_columns(ranked_columns[:size])
        scores["recursive", size] = score_columns(
            fit_selector(train, columns, numFeatures=size).selectedCols
        )
    return scores


def main(split_count=3):
    os.environ.update(ENVIRONMENT)
    settings = {"spark.ui.showConsoleProgress": "false", "spark.driver.memory": "2g"}
    settings["spark.sql.execution.arrow.pyspark.enabled"] = "true"
    means = {}
    with SparkSession.builder.master("local[2]").config(map=settings).getOrCreate() as spark:
        spark.sparkContext.setLogLevel("ERROR")
        for name, roles in TABLES.items():
            table = load_numeric_table(name, *roles)
            runs = [compute_test_scores(spark, table, seed) for seed in range(split_count)]
            means[name] = pd.concat(map(pd.Series, runs), axis=1).mean(axis=1).sort_index()
            print(name, means[name].round(4).tolist(), flush=True)
    means = pd.DataFrame(means)
    print(means.assign(mean=means.mean(axis=1)).T.round(4).to_string())


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

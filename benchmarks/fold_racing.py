"""Racing over folds against the exact search: ``python -m benchmarks.fold_racing [SEED]``.

A forward search for a GBT selects 8 columns of each real table, and 4 of each generated one. For
each table, this prints whether both searches selected the same subset, the raced subset's score
deficit in paired standard errors over the folds, and the ratio of their fit counts.
"""

import sys
import warnings
from unittest import mock

import numpy as np
import pandas as pd
from pyspark.ml.classification import GBTClassifier
from pyspark.ml.evaluation import BinaryClassificationEvaluator, RegressionEvaluator
from pyspark.ml.regression import GBTRegressor
from scipy.stats import sem

from benchmarks import racing_tables
from benchmarks.harness import open_session
from benchmarks.shortlists import tables
from sparkfs import SequentialFeatureSelector
from sparkfs._models.tree.scorer import TreeScorer

GENERATED_ROW_COUNT, MAX_COLUMN_COUNT = 20_000, 40
PARAM_BY_ROLE = {"group": "groupCol", "fit_weight": "weightCol"}


def load_real_table(name, rng):
    """Return numeric columns, a label and Params. Classes are merged into two, as a GBT needs."""
    spec, table = tables.TABLES[name], tables.load_table(name).copy()
    for column in table.select_dtypes(exclude="number"):
        table[column] = pd.factorize(table[column], sort=True)[0]
    roles = {"label": table.pop(spec.label).to_numpy(float)}
    if spec.task != "regression":
        roles["label"] %= 2
    if spec.group_column:
        roles["group"] = table.pop(spec.group_column).to_numpy()
    values = table.fillna(table.median()).to_numpy(float)
    return values[:, rng.permutation(values.shape[1])[:MAX_COLUMN_COUNT]], roles, {"numFeatures": 8}


def create_generated_table(name, rng):
    case = racing_tables.TABLES[name](rng, GENERATED_ROW_COUNT)
    roles = {role: values for role, values in case.roles.items() if role in PARAM_BY_ROLE}
    params = {"numFeatures": 4, "direction": "forward" if case.is_forward else "backward"}
    return case.x, roles | {"label": case.label}, params


def compare_searches(spark, values, roles, params):
    """Return whether the subsets are equal, the score deficit and the ratio of the fit counts."""
    table = pd.DataFrame(values).add_prefix("x")
    frame = spark.createDataFrame(table.assign(**{k: v.astype(float) for k, v in roles.items()}))
    params = params | {PARAM_BY_ROLE[role]: role for role in roles.keys() & PARAM_BY_ROLE}
    if len(np.unique(roles["label"])) == 2:
        estimator, evaluator = GBTClassifier(seed=0), BinaryClassificationEvaluator()
    else:
        estimator, evaluator = GBTRegressor(seed=0), RegressionEvaluator(metricName="r2")
    if "weightCol" in params:
        for stage in (estimator, evaluator):
            stage.setWeightCol(params["weightCol"])
        del params["weightCol"]
    selector = SequentialFeatureSelector(
        inputCols=list(table), estimator=estimator, evaluator=evaluator, **params
    )
    fit_counts, models = [], []
    for racing in (False, True):
        with mock.patch.object(
            TreeScorer, "score_fits", autospec=True, side_effect=TreeScorer.score_fits
        ) as score_fits:
            models.append(selector.setRacing(racing).fit(frame))
        fit_counts.append(sum(len(call.args[1]) for call in score_fits.call_args_list))
    is_same_subset = models[0].selectedCols == models[1].selectedCols
    differences = np.subtract(*(model.history.foldScores.iloc[-1] for model in models))
    deficit = 0.0 if is_same_subset else differences.mean() / sem(differences)
    return is_same_subset, deficit, fit_counts[0] / fit_counts[1]


def main(seed=0):
    warnings.simplefilter("ignore")
    loaders = dict.fromkeys(tables.TABLES, load_real_table)
    loaders |= dict.fromkeys(racing_tables.TABLES, create_generated_table)
    match_count = 0
    with open_session("local") as spark:
        spark.conf.set("spark.sql.execution.arrow.pyspark.enabled", "true")
        for index, (name, load_table) in enumerate(loaders.items()):
            values, roles, params = load_table(name, np.random.default_rng([seed, index]))
            is_same_subset, deficit, speedup = compare_searches(spark, values, roles, params)
            match_count += is_same_subset
            summary = "the same" if is_same_subset else f"{deficit:.2f} errors worse"
            print(f"{name:26}{summary:20}{speedup:.2f} times fewer fits", flush=True)
    print(f"The same subset on {match_count} of {len(loaders)}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

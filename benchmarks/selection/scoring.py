"""Evaluates a selection: its real and noise column counts, and the test scores of two models."""

import inspect
from functools import partial

import numpy as np
import pandas as pd
import sklearn
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.preprocessing import scale

from benchmarks.result_cache import load_or_compute
from benchmarks.selection.cases import CACHE_DIRECTORY


def evaluate_selection(case, selected):
    """Return the counts and test scores of the column indices ``selected``."""
    selected = sorted(map(int, selected))
    real_count = sum(column < case.real_count for column in selected)
    result = {"copies": len(selected) - real_count, "real": real_count}
    for name, compute in {
        "score": _compute_forest_score,
        "linear_score": _compute_linear_score,
    }.items():
        key = (case.digest, selected, inspect.getsource(compute), sklearn.__version__)
        result[name] = load_or_compute(
            CACHE_DIRECTORY / "scores", key, partial(compute, case, selected)
        )
    return result


def _compute_linear_score(case, selected):
    """Return the metric of `_compute_forest_score` for a linear model on one-hot strings.

    Without the ridge penalty, the baseline on all columns would overfit and inflate the gain of
    every selection.
    """
    x = pd.get_dummies(case.features.iloc[:, selected]) if selected else np.zeros((len(case.y), 1))
    x, y, train, test = scale(np.asarray(x, dtype=float)), case.y, case.train, ~case.train
    if case.task == "regression":
        return r2_score(
            y[test], RidgeCV(np.logspace(-2, 3, 11)).fit(x[train], y[train]).predict(x[test])
        )
    model = LogisticRegression(max_iter=1000).fit(x[train], y[train])
    return roc_auc_score(y[test, None] == model.classes_, model.predict_proba(x[test]))


def _compute_forest_score(case, selected):
    """Return a forest's r2, or its area under the ROC curve averaged over the classes."""
    x = case.x[:, selected] if selected else np.zeros((len(case.y), 1))
    y, train, test = case.y, case.train, ~case.train
    # max_features follows Breiman's defaults. Leaves of 3 rows give smoother probabilities.
    settings = {"n_estimators": 100, "min_samples_leaf": 3, "random_state": 0}
    if case.task == "regression":
        forest = RandomForestRegressor(max_features=1 / 3, **settings).fit(x[train], y[train])
        return r2_score(y[test], forest.predict(x[test]))
    forest = RandomForestClassifier(max_features="sqrt", **settings).fit(x[train], y[train])
    return roc_auc_score(y[test, None] == forest.classes_, forest.predict_proba(x[test]))

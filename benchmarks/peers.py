"""Times one in-memory peer on a loaded array and all cores: ``python peers.py NAME PARQUET``.

It runs in a separate virtual environment, because some peers are under the GPL. It prints JSON.
"""

import json
import sys
import time
from functools import partial

import numpy as np
import pandas as pd


def prepare_sklearn(name, x, table):
    from sklearn import linear_model as models
    from sklearn.feature_selection import SequentialFeatureSelector

    # A fold trains on two thirds of the rows, and scikit-learn's C is per row.
    elastic_net_params = {"C": 1 / (0.01 * len(x) * 2 / 3), "l1_ratio": 0.5, "solver": "saga"}
    model, label, scoring = {
        "linear": (models.LinearRegression(), "y", "neg_root_mean_squared_error"),
        "lasso": (models.Lasso(0.01), "y", "neg_root_mean_squared_error"),
        "logistic": (models.LogisticRegression(C=np.inf), "label", "roc_auc"),
        "elastic net": (models.LogisticRegression(**elastic_net_params), "label", "roc_auc"),
        "multinomial": (models.LogisticRegression(C=np.inf), "five", "neg_log_loss"),
        "Poisson": (
            models.PoissonRegressor(alpha=0, solver="newton-cholesky"),
            "count",
            "neg_mean_poisson_deviance",
        ),
    }[name]
    if name in ("lasso", "elastic net"):
        x = x / x.std(axis=0)  # As Spark does before it applies a penalty.
    # BLAS uses all cores, so a process pool is slower, except with the single-threaded saga.
    options = {"cv": 3, "scoring": scoring, "n_jobs": -1 if name == "elastic net" else None}
    selector = SequentialFeatureSelector(model, n_features_to_select=8, **options)
    return lambda: selector.fit(x, table[label].to_numpy()).get_support()


def prepare_boruta_py(x, table):
    from boruta import BorutaPy
    from sklearn.ensemble import RandomForestClassifier

    selector = BorutaPy(
        RandomForestClassifier(max_depth=5, n_jobs=-1), n_estimators="auto", random_state=0
    )
    return lambda: selector.fit(x, table.label.to_numpy()).support_


def prepare_bankai(x, table):
    """Prepare a fit with the settings from bankai-boruta's README."""
    from bankai_boruta import BankaiBoruta
    from bankai_random_forest import BankaiRandomForestClassifier

    forest = BankaiRandomForestClassifier(
        extra_trees=True,
        extra_trees_backend="exact",
        importance_type="gain",
        max_depth=6,
        n_jobs=-1,
    )
    selector = BankaiBoruta(forest, n_estimators="auto", random_state=0)
    return lambda: selector.fit(x, table.label.to_numpy(int)).support_


def prepare_fru(x, table):
    from boruta_fru import Boruta

    frame, label = table.filter(regex="^x"), table.label.astype(str).astype("category")

    def fit_selector():
        selector = Boruta(seed=0)
        selector.fit(frame, label)
        return np.asarray(selector.final_decision()) == "Confirmed"

    return fit_selector


PEERS = {
    **{
        f"scikit-learn {name}": partial(prepare_sklearn, name)
        for name in ("linear", "lasso", "logistic", "elastic net", "multinomial", "Poisson")
    },
    "BorutaPy": prepare_boruta_py,
    "bankai-boruta": prepare_bankai,
    "boruta-fru": prepare_fru,
}

if __name__ == "__main__":
    data = pd.read_parquet(sys.argv[2])
    fit = PEERS[sys.argv[1]](np.ascontiguousarray(data.filter(regex="^x")), data)
    times = []
    # Take the minimum of up to three runs, to exclude the startup of a fast peer's pool.
    while len(times) < 3 and sum(times) < 20:
        start = time.perf_counter()
        support = fit()
        times.append(time.perf_counter() - start)
    print(json.dumps({"seconds": min(times), "selected": np.flatnonzero(support).tolist()}))

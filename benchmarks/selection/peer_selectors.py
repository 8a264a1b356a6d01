"""The peers. Some are under the GPL, so they run in a separate virtual environment.

As a script, it reads one JSON request per line and prints the selected column indices as JSON.
"""

import numpy as np
import pandas as pd

from benchmarks.peer_process import serve_requests


def run_boruta_py(x, y, is_regression, string_indices):
    from boruta import BorutaPy
    from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

    forest = (RandomForestRegressor if is_regression else RandomForestClassifier)(max_depth=5)
    return np.flatnonzero(BorutaPy(forest, n_estimators="auto", random_state=0).fit(x, y).support_)


def run_bankai(x, y, is_regression, string_indices):
    from bankai_boruta import BankaiBoruta
    from bankai_random_forest import BankaiRandomForestClassifier

    if is_regression:  # It rejects a continuous label.
        y = pd.qcut(y, 4, labels=False, duplicates="drop")
    forest = BankaiRandomForestClassifier(
        extra_trees=True, extra_trees_backend="exact", importance_type="gain", max_depth=6, n_jobs=1
    )
    selector = BankaiBoruta(forest, n_estimators="auto", random_state=0)
    return np.flatnonzero(selector.fit(x, y).support_)


def run_rfecv(x, y, is_regression, string_indices):
    from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
    from sklearn.feature_selection import RFECV

    if is_regression:
        forest, scoring = RandomForestRegressor(50, max_features=1 / 3, random_state=0), "r2"
    else:
        forest, scoring = RandomForestClassifier(50, random_state=0), "roc_auc_ovr"
    return np.flatnonzero(RFECV(forest, step=0.1, cv=3, scoring=scoring).fit(x, y).support_)


def run_mrmr(x, y, is_regression, string_indices):
    from mrmr import mrmr_classif, mrmr_regression

    frame = pd.DataFrame(x).astype(dict.fromkeys(string_indices, str)).add_prefix("x")
    selected_names = (mrmr_regression if is_regression else mrmr_classif)(
        frame,
        pd.Series(y),
        K=-(-x.shape[1] // 4),
        cat_features=list(frame.columns[string_indices]),
        n_jobs=1,
        show_progress=False,
    )
    return frame.columns.get_indexer(selected_names)


PEERS = {
    "BorutaPy": (run_boruta_py, ["boruta", "scikit-learn"]),
    "bankai-boruta": (run_bankai, ["bankai-boruta", "bankai-random-forest"]),
    "RFECV": (run_rfecv, ["scikit-learn"]),
    "mrmr-selection": (run_mrmr, ["mrmr-selection", "category-encoders"]),
}
"""For each name, the function to run and the packages whose versions determine its result."""


def handle_request(name, x, y, *arguments):
    return PEERS[name][0](np.array(x), np.array(y), *arguments).tolist()


if __name__ == "__main__":
    serve_requests(handle_request)

"""The peers that run in separate virtual environments. As a script, it serves their requests.

Each function returns at least ``max(sizes)`` column names if it can, in descending order of rank.
"""

import numpy as np
import pandas as pd

from benchmarks.peer_process import serve_requests
from benchmarks.shortlists.tables import load_split, sample_rows

# CatBoost's defaults, 1,000 iterations with 254 borders, would take hours on these tables. These
# match the iterations and bins of the LightGBM peers.
CATBOOST_PARAMS = {"iterations": 100, "learning_rate": 0.15, "depth": 4, "border_count": 62}
CATBOOST_STEP_COUNT = 6
CATBOOST_VALIDATION_FRACTION = 0.25
CATBOOST_LOSSES = {"regression": "RMSE", "binary": "Logloss", "multiclass": "MultiClass"}


def rank_by_mrmr(split, sizes):
    """Use mrmr-selection's defaults. It is greedy, so a prefix is its result for a smaller K."""
    from mrmr import mrmr_classif, mrmr_regression

    x, y, string_columns = _prepare_training_rows(split)
    select = mrmr_regression if split.spec.task == "regression" else mrmr_classif
    return select(x, y, max(sizes), cat_features=string_columns, n_jobs=1, show_progress=False)


def rank_by_catboost(split, sizes):
    """Use the elimination order of `select_features`, with its default algorithm.

    It measures the loss on a validation part of the training rows.
    """
    from catboost import CatBoost, Pool

    x, y, string_columns = _prepare_training_rows(split)
    validation_count = CATBOOST_VALIDATION_FRACTION * len(x)
    is_validation = sample_rows(split.train, split.spec, validation_count, seed=split.index)
    train, validation = (
        Pool(x[mask], y[mask], cat_features=string_columns)
        for mask in (~is_validation, is_validation)
    )
    params = CATBOOST_PARAMS | {
        "loss_function": CATBOOST_LOSSES[split.spec.task],
        "random_seed": split.index,
        "thread_count": 1,
        "allow_writing_files": False,
    }
    summary = CatBoost(params).select_features(
        train,
        eval_set=validation,
        features_for_select=list(range(x.shape[1])),
        num_features_to_select=min(sizes),
        steps=CATBOOST_STEP_COUNT,
        train_final_model=False,
        logging_level="Silent",
    )
    return list(x.columns[summary["selected_features"] + summary["eliminated_features"][::-1]])


def _prepare_training_rows(split):
    """Return the candidates, a numeric label and the string columns. Fill missing strings."""
    x, y = split.train[split.candidates], split.train[split.spec.label]
    if split.spec.task != "regression":
        y = pd.Series(np.unique(y, return_inverse=True)[1])
    string_columns = list(x.select_dtypes(exclude="number"))
    x = x.fillna(dict.fromkeys(string_columns, "missing"))
    return x.astype(dict.fromkeys(string_columns, object)), y, string_columns


def handle_request(function_name, table, split_index, sizes):
    functions = {function.__name__: function for function in (rank_by_mrmr, rank_by_catboost)}
    return functions[function_name](load_split(table, split_index), sizes)


if __name__ == "__main__":
    serve_requests(handle_request)

"""The peers that rank columns with LightGBM. Each sees only the training rows.

A function that takes ``sizes`` returns a dict from each size to that many column names.
"""

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.feature_selection import RFE, RFECV
from sklearn.model_selection import GroupKFold, KFold, StratifiedKFold

from benchmarks.shortlists.scoring import TASK_PARAMS, compute_metric, encode_split, train_model

MAX_SHAP_ROW_COUNT = 2000
"""SHAP values cost more per row than training does, and their mean needs few rows."""

FOLD_COUNT = 3
"""RFECV's folds. scikit-learn's default of 5 would double its time."""


class LightGBMAdapter(BaseEstimator):
    """Gives RFE a LightGBM model with native categoricals and importance by gain.

    RFE passes array slices without column names, so a model cannot tell which columns are
    categorical. Here each element of ``x`` is instead a flat index into ``rows.x``.
    """

    def __init__(self, table, split_index):
        self.table, self.split_index = table, split_index

    def fit(self, x, y):
        self.model_ = _train_peer_model(self._get_rows(x))
        self.feature_importances_ = self.model_.feature_importance("gain")
        return self

    def score(self, x, y):
        rows = self._get_rows(x)
        return compute_metric(rows, self.model_.predict(rows.x, num_threads=1))

    def _get_rows(self, x):
        _, rows, _ = encode_split(self.table, self.split_index)
        column_count = rows.x.shape[1]
        return rows.select(x[0] % column_count, x[:, 0] // column_count)


def select_by_gain(split, sizes):
    candidates, rows, _ = encode_split(split.table, split.index)
    ranking = np.argsort(-_train_peer_model(rows).feature_importance("gain"), kind="stable")
    return {size: list(candidates[ranking[:size]]) for size in sizes}


def select_by_shap(split, sizes):
    """Refit and drop the fifth with the lowest mean |SHAP|, or fewer to stop at each size."""
    candidates, rows, _ = encode_split(split.table, split.index)
    sample = np.random.default_rng(split.index).permutation(len(rows.y))[:MAX_SHAP_ROW_COUNT]
    remaining, selections = np.arange(len(candidates)), {}
    for size in sorted(sizes, reverse=True):
        while len(remaining) > size:
            subset = rows.select(remaining)
            model = _train_peer_model(subset)
            contributions = model.predict(subset.x[sample], pred_contrib=True, num_threads=1)
            # Each class has one contribution per column, then its expected value.
            importances = np.abs(contributions).reshape(-1, len(remaining) + 1).mean(axis=0)[:-1]
            next_size = max(size, len(remaining) - max(1, round(len(remaining) / 5)))
            remaining = np.sort(remaining[np.argsort(-importances, kind="stable")[:next_size]])
        selections[size] = list(candidates[remaining])
    return selections


def select_by_rfe(split, sizes):
    """Run RFE from each size to the next, in steps of a tenth of the columns that it starts with.

    RFE's step is constant, so a single run would drop from 153 of 1,503 columns to 5 at once. For
    the same reason, a wide table first stops at 160 and 80 columns.
    """
    candidates, rows, _ = encode_split(split.table, split.index)
    x, selections = _create_flat_indices(rows), {}
    for size in sorted({*sizes, 80, 160}, reverse=True):
        if size < len(candidates):
            estimator = LightGBMAdapter(split.table, split.index)
            support = RFE(estimator, n_features_to_select=size, step=0.1).fit(x, rows.y).support_
            x, candidates = x[:, support], candidates[support]
            selections[size] = list(candidates)
    return {size: selections[size] for size in sizes}


def select_by_rfecv(split):
    candidates, rows, _ = encode_split(split.table, split.index)
    if split.spec.group_column:
        splitter, groups = GroupKFold, split.train[split.spec.group_column]
    else:
        splitter, groups = KFold if rows.task == "regression" else StratifiedKFold, None
    folds = splitter(FOLD_COUNT, shuffle=True, random_state=split.index)
    estimator = LightGBMAdapter(split.table, split.index)
    fold_indices = list(folds.split(rows.x, rows.y, groups))
    selector = RFECV(estimator, step=0.1, cv=fold_indices, scoring=LightGBMAdapter.score)
    return list(candidates[selector.fit(_create_flat_indices(rows), rows.y).support_])


def _create_flat_indices(rows):
    return np.arange(rows.x.size).reshape(rows.x.shape)


def _train_peer_model(rows):
    """Train the scoring model with half the iterations at twice the learning rate, to save time.

    Except for multiclass, that gives LightGBM's defaults: 100 iterations at 0.1.
    """
    params = TASK_PARAMS[rows.task]
    return train_model(
        rows,
        num_iterations=params["num_iterations"] // 2,
        learning_rate=2 * params["learning_rate"],
    )

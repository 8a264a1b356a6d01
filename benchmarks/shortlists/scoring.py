"""The test score of a list of columns, under LightGBM with fixed parameters."""

from dataclasses import dataclass
from functools import lru_cache

import lightgbm
import numpy as np
import pandas as pd
from sklearn.metrics import accuracy_score, r2_score, roc_auc_score

from benchmarks.result_cache import load_or_compute
from benchmarks.shortlists.tables import CACHE_DIRECTORY, compute_table_digest, load_split

METRIC_NAMES = {"regression": "R²", "binary": "AUC", "multiclass": "accuracy"}
"""One-vs-rest AUC is about 0.999 on both multiclass tables, so it hardly separates selections."""

# Without row or column subsampling, a score depends on the columns and not on a random draw. Small
# trees and the L2 penalty limit overfitting on all columns, which would favor every selection.
COMMON_PARAMS = {
    "num_leaves": 15,
    "min_data_in_leaf": 20,
    "lambda_l2": 1.0,
    "max_bin": 63,
    "deterministic": True,
    "force_col_wise": True,
    "num_threads": 1,
    "seed": 0,
    "verbosity": -1,
}
TASK_PARAMS = {
    "regression": {"objective": "regression", "num_iterations": 200, "learning_rate": 0.05},
    "binary": {"objective": "binary", "num_iterations": 200, "learning_rate": 0.05},
    # An iteration grows one tree per class, and there are up to 32 classes.
    "multiclass": {"objective": "multiclass", "num_iterations": 60, "learning_rate": 0.15},
}


@dataclass(frozen=True, eq=False)
class EncodedRows:
    """Rows as LightGBM takes them: strings are level indices, and missing values are NaN."""

    x: np.ndarray
    y: np.ndarray
    is_categorical: np.ndarray
    task: str
    class_count: int
    """The number of model outputs: 1 unless ``task`` is "multiclass"."""

    def select(self, column_indices, row_indices=slice(None)):
        return EncodedRows(
            self.x[row_indices][:, column_indices],
            self.y[row_indices],
            self.is_categorical[column_indices],
            self.task,
            self.class_count,
        )


def compute_test_score(table, split_index, columns):
    """Return the test score of a model trained on ``columns``, a constant model if it is empty.

    The score is cached on disk, and does not depend on the order of ``columns``.
    """
    columns = sorted(set(map(str, columns)))

    def train_and_score():
        candidates, train, test = encode_split(table, split_index)
        if unknown_columns := [name for name in columns if name not in candidates]:
            raise ValueError(f"columns={unknown_columns} are not candidates of table={table!r}.")
        if not columns:
            return compute_metric(test, _predict_constant(train, len(test.y)))
        indices = candidates.get_indexer(columns)
        model = train_model(train.select(indices))
        return compute_metric(test, model.predict(test.x[:, indices], num_threads=1))

    model_key = COMMON_PARAMS, TASK_PARAMS, METRIC_NAMES, lightgbm.__version__
    key = compute_table_digest(table), split_index, columns, model_key
    return load_or_compute(CACHE_DIRECTORY / "scores", key, train_and_score)


@lru_cache(maxsize=3)
def encode_split(table, split_index):
    """Return the candidates' names as an Index, the training rows and the test rows."""
    split = load_split(table, split_index)
    task, label, candidates = split.spec.task, split.spec.label, split.candidates
    levels = {
        name: pd.Index(split.train[name].dropna().unique()).sort_values()
        for name in split.train.select_dtypes(exclude="number")
    }
    if task != "regression":
        levels[label] = pd.Index(split.train[label].unique()).sort_values()

    def encode_column(column):
        if column.name not in levels:
            return column.to_numpy(float)
        codes = levels[column.name].get_indexer(column)
        return np.where(codes < 0, np.nan, codes)  # A level absent from training rows is missing.

    train, test = (
        EncodedRows(
            np.column_stack([encode_column(rows[name]) for name in candidates]),
            encode_column(rows[label]),
            np.array([name in levels for name in candidates]),
            task,
            len(levels[label]) if task == "multiclass" else 1,
        )
        for rows in (split.train, split.test)
    )
    return pd.Index(candidates), train, test


def train_model(rows, **overrides):
    params = COMMON_PARAMS | TASK_PARAMS[rows.task] | {"num_class": rows.class_count} | overrides
    categorical_indices = np.flatnonzero(rows.is_categorical).tolist()
    dataset = lightgbm.Dataset(rows.x, rows.y, categorical_feature=categorical_indices)
    return lightgbm.train(params, dataset)


def compute_metric(rows, predictions):
    if rows.task == "multiclass":
        return float(accuracy_score(rows.y, predictions.argmax(axis=1)))
    return float((roc_auc_score if rows.task == "binary" else r2_score)(rows.y, predictions))


def _predict_constant(train, row_count):
    if train.task == "multiclass":
        return np.tile(np.bincount(train.y.astype(int)), (row_count, 1))
    return np.full(row_count, train.y.mean())

"""A budget against every affordable set: ``python -m benchmarks.budget [HALF]``.

Each table's columns are split at random into 10 groups with random costs. The search and the
exhaustive reference use the same folds and the same least squares scorer, which shares no code with
the fast scorers. Spark runs only the default stop's Boruta, once a table. HALF is ``development``
or ``held-out``; without it, the table in the docs is rewritten.
"""

import itertools
import sys
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype
from pyspark.sql import SparkSession
from scipy.stats import sem

from benchmarks.formatting import print_tables, write_tables
from benchmarks.result_cache import load_or_compute
from benchmarks.workloads import ROOT
from sparkfs import BorutaSelector
from sparkfs._validation.folds import Folds
from sparkfs._validation.paired_test import PairedTest
from sparkfs.sequential.config import SearchConfig
from sparkfs.sequential.cost_search import Costs
from sparkfs.sequential.search import StoppingCriterion
from sparkfs.sequential.search_factory import run_cost_search
from sparkfs.sequential.stepwise import StepwiseSearch
from tests.datasets import load_rdataset

GROUP_COUNT, FOLD_COUNT, JACKKNIFE_GROUP_COUNT = 10, 3, 8
BUDGET_FRACTIONS = (0.15, 0.3, 0.5)
MAX_LEVEL_COUNT = 30
RIDGE = 1e-3
FOLDS = replace(Folds.from_fold_column(FOLD_COUNT), jackknife_group_count=JACKKNIFE_GROUP_COUNT)
PAIRED_TEST = PairedTest(FOLDS, is_smooth=True)
TABLES = {
    "development": {
        "ISLR/Hitters": "Salary",
        "ISLR/College": "Grad.Rate",
        "MASS/Boston": "medv",
        "ISLR/OJ": "Purchase",
        "modeldata/wa_churn": "churn",
        "AER/CPS1985": "wage",
    },
    "held-out": {
        "modeldata/ames": "Sale_Price",
        "modeldata/attrition": "Attrition",
        "modeldata/credit_data": "Status",
        "modeldata/mlc_churn": "churn",
        "modeldata/cells": "class",
        "modeldata/lending_club": "int_rate",
        "AER/HousePrices": "price",
        "AER/HMDA": "deny",
        "AER/NMES1988": "visits",
        "AER/CollegeDistance": "education",
    },
}
"""The label of each table. The held-out tables were chosen before any result."""

SEARCHES = {
    "forward, `minImprovement=0`": ("forward", 0.0),
    "backward, `minImprovement=0`": ("backward", 0.0),
    "forward, default stop": ("forward", None),
    "backward, default stop": ("backward", None),
}


class LeastSquaresScorer:
    """Scores the mean squared error of subsets of groups, and records which were scored."""

    def __init__(self, x, y, group_ids, rng):
        self.group_ids, self.scored_subsets = group_ids, set()
        rows = np.c_[np.ones(len(y)), x, y][rng.permutation(len(y))]
        cells = np.array_split(rows, FOLD_COUNT * JACKKNIFE_GROUP_COUNT)
        grams = np.array([cell.T @ cell / len(cell) for cell in cells])
        self.grams = grams.reshape(FOLD_COUNT, JACKKNIFE_GROUP_COUNT, *grams.shape[1:])
        fold_grams = self.grams.mean(axis=1)
        self.training_grams = (fold_grams.sum(axis=0) - fold_grams) / (FOLD_COUNT - 1)
        self.get_errors = cache(self._compute_errors)

    def score(self, steps, is_per_group=False):
        subsets = [subset for moves in steps for subset in moves.subsets]
        self.scored_subsets.update(subsets)
        return np.array([self.get_errors(subset).mean(axis=1) for subset in subsets])

    def score_jackknife(self, subset):
        errors = self.get_errors(subset)
        return (errors.sum(axis=1, keepdims=True) - errors) / (JACKKNIFE_GROUP_COUNT - 1)

    def _compute_errors(self, subset):
        """Return the mean squared error of each jackknife group of each fold."""
        slots = np.flatnonzero([True, *np.isin(self.group_ids, list(subset))])
        grams = self.training_grams[:, slots]
        coefficients = np.zeros((FOLD_COUNT, self.grams.shape[-1]))
        coefficients[:, -1] = -1
        coefficients[:, slots] = np.linalg.solve(
            grams[..., slots] + RIDGE * np.eye(len(slots)), grams[..., -1:]
        )[..., 0]
        products = (self.grams @ coefficients[:, None, :, None])[..., 0]
        return (products * coefficients[:, None]).sum(axis=-1)


def load_table(table_name, label):
    """Return the usable columns with missing values filled, and the label as numbers."""
    table = load_rdataset(table_name).dropna(subset=label)
    y = table.pop(label)
    y = y.to_numpy(float) if is_numeric_dtype(y) else pd.factorize(y, sort=True)[0]
    columns = [
        column.astype(float).fillna(column.median())
        if is_numeric_dtype(column)
        else column.fillna("missing").astype(str)
        for _, column in table.items()
        if 1 < column.nunique() <= (len(y) if is_numeric_dtype(column) else MAX_LEVEL_COUNT)
    ]
    assert len(columns) >= GROUP_COUNT, table_name
    return pd.concat(columns, axis=1, ignore_index=True).add_prefix("x"), y


def find_relevant_columns(features, y):
    """Return the indices of the columns that BorutaSelector selects."""
    spark = SparkSession.builder.master("local[1]").config("spark.ui.enabled", False).getOrCreate()
    data = spark.createDataFrame(features.assign(label=y))
    selector = BorutaSelector(inputCols=list(features), labelType="continuous")
    return selector.fit(data).selectedFeatures


def create_scorer(features, y, group_ids, rng):
    blocks = [pd.get_dummies(features[[name]], drop_first=True) for name in features]
    x = pd.concat(blocks, axis=1).to_numpy(float)
    slot_group_ids = np.repeat(group_ids, [block.shape[1] for block in blocks])
    return LeastSquaresScorer((x - x.mean(axis=0)) / x.std(axis=0), y, slot_group_ids, rng)


def select_groups(scorer, relevant_groups, config):
    search = StepwiseSearch(scorer, GROUP_COUNT, frozenset(), -1, PAIRED_TEST)
    search.find_relevant_indices = lambda: relevant_groups
    selected_index = search.run_stepwise(config.is_additive, False, config.criterion)
    return run_cost_search(search, selected_index, config).steps[-1].subset


def compare_searches(table_name, label, seed):
    """Yield a record for each budget and search."""
    rng = np.random.default_rng([seed, *table_name.encode()])
    features, y = load_table(table_name, label)
    relevant_indices = load_or_compute(
        ROOT / ".cache" / "budget", (table_name, label), lambda: find_relevant_columns(features, y)
    )
    group_ids = rng.permutation(features.shape[1]) % GROUP_COUNT
    relevant_groups = frozenset(group_ids[relevant_indices].tolist())
    scorer = create_scorer(features, y, group_ids, rng)
    values = np.exp(rng.uniform(0, np.log(20), GROUP_COUNT)).round()
    masks = itertools.product((False, True), repeat=GROUP_COUNT)
    subsets = [frozenset(np.flatnonzero(mask).tolist()) for mask in masks]
    for fraction in BUDGET_FRACTIONS:
        costs = Costs(values, fraction * values.sum())
        best_subset = min(
            filter(costs.is_affordable, subsets), key=lambda s: scorer.get_errors(s).mean()
        )
        for title, (direction, min_gain) in SEARCHES.items():
            scorer.scored_subsets.clear()
            criterion = StoppingCriterion(min_gain=min_gain)
            config = SearchConfig(GROUP_COUNT, frozenset(), criterion, direction, costs=costs)
            subset = select_groups(scorer, relevant_groups, config)
            assert costs.is_affordable(subset)
            differences = (scorer.get_errors(subset) - scorer.get_errors(best_subset)).ravel()
            yield {
                "fraction": fraction,
                "search": title,
                "is_same": subset == best_subset,
                "is_within": differences.mean() <= sem(differences),
                "r2_loss": differences.mean() / scorer.get_errors(frozenset()).mean(),
                "cost": costs.compute_total(subset) / costs.budget,
                "subset_count": len(scorer.scored_subsets),
            }


def summarize_records(records):
    yield [
        "Search",
        *(f"Budget {fraction:.0%}" for fraction in BUDGET_FRACTIONS),
        *("Same set", "Mean r2 lost", "Budget spent", "Subsets scored"),
    ]
    for title, rows in records.groupby("search", sort=False):
        counts = rows.groupby("fraction")["is_within"].agg(["sum", "size"])
        yield [
            title,
            *(f"{within_count} of {count}" for within_count, count in counts.to_numpy()),
            f"{rows['is_same'].mean():.0%}",
            f"{rows['r2_loss'].mean():.4f}",
            f"{rows['cost'].mean():.0%}",
            f"{rows['subset_count'].mean():.0f}",
        ]


def main(half=None, seed_count=3):
    records = pd.DataFrame(
        record
        for table_name, label in TABLES[half or "held-out"].items()
        for seed in range(seed_count)
        for record in compare_searches(table_name, label, seed)
    )
    tables = {"budget": summarize_records(records)}
    if half is None:
        write_tables(ROOT / "docs" / "selection-quality.md", tables)
    else:
        print_tables(tables)


if __name__ == "__main__":
    main(*sys.argv[1:])

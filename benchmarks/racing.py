"""Racing on samples against the exact search: ``python -m benchmarks.racing [SEED [ROWS]]``.

For each table, prints whether both selected the same subset, the score deficit of the raced subset
in paired standard errors, and the race's work (subsets times rows) as a fraction of the exact
search's. The reference models here need no Spark, and share no code with the fast scorers.
"""

import sys
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from benchmarks.racing_tables import COLUMN_COUNT, TABLES
from sparkfs._core.arrays import hash_keys
from sparkfs._core.collection import DriverCollection
from sparkfs._data.batch import Batch
from sparkfs._validation.folds import Folds, count_class_events, count_regression_events
from sparkfs._validation.metrics import AreaUnderCurve
from sparkfs._validation.paired_test import PairedTest
from sparkfs.sequential.racing import Race, RacingSample, compute_sample_sizes
from sparkfs.sequential.search import StoppingCriterion
from sparkfs.sequential.stepwise import StepwiseSearch

ROW_COUNT = 800_000
RIDGE = 1e-6


def to_column_major(rows):
    return replace(rows, values=np.asfortranarray(rows.values))


class ReferenceScorer:
    """Fits each subset on each fold, and counts its work in subsets times rows."""

    def __init__(self, case, rows, folds):
        self.case, self.rows, self.folds, self.cost = case, rows, folds, 0
        part_ids = folds.assign_parts(rows)
        self.splits = [
            (
                to_column_major(rows.select_rows(is_training[part_ids])),
                to_column_major(rows.select_rows(part_ids == validation_part)),
            )
            for is_training, validation_part in zip(
                folds.training_mask, folds.validation_part_ids, strict=True
            )
        ]
        self.get_scores = cache(self._compute_scores)

    def score(self, steps, is_per_group=False):
        subsets = [subset for moves in steps for subset in moves.subsets]
        self.cost += len(subsets) * len(self.rows)
        return np.array([self.get_scores(subset, is_per_group) for subset in subsets])

    def _compute_scores(self, subset, is_per_group):
        scores, metric = [], self.case.metric
        for train, validation in self.splits:
            output = self._predict(sorted(subset), train, validation)
            if metric.input_kind == "probability":
                output = np.where(validation.label == 1, output, 1 - output)
            groups = [None]
            if is_per_group:
                group_indices = self.folds.assign_jackknife_groups(validation)
                groups = [
                    np.flatnonzero(group_indices == group)
                    for group in range(self.folds.jackknife_group_count)
                ]
            weights = validation.roles.get("score_weight")
            scores += [
                metric.compute_score(output[None], validation.label, weights, indices)[0]
                for indices in groups
            ]
        return scores

    def _predict(self, indices, train, validation):
        if self.case.model_type == "boosted" and indices:
            import lightgbm

            params = {"objective": "binary", "max_depth": 5, "max_bin": 32, "verbose": -1}
            data = lightgbm.Dataset(train.values[:, indices], train.label)
            return lightgbm.train(params, data, 20).predict(validation.values[:, indices])
        link, mean, variance = {
            "linear": (lambda m: m, lambda z: z, np.ones_like),
            "poisson": (np.log, np.exp, lambda m: m),
        }.get(self.case.model_type, (special.logit, special.expit, lambda m: m * (1 - m)))
        x, w = self._build_design(indices, train), train.roles.get("fit_weight", 1.0)
        beta = np.zeros(x.shape[0])
        beta[0] = link(train.label.mean())
        for _ in range(1 if self.case.model_type == "linear" else 25):  # Newton's method.
            means = mean(x.T @ beta)
            hessian = (x * (w * variance(means))) @ x.T + RIDGE * np.eye(len(beta))
            newton_step = np.linalg.solve(hessian, x @ (w * (train.label - means)))
            beta += newton_step / max(
                1.0, 0.0 if self.case.model_type == "linear" else np.abs(newton_step).max()
            )
            if np.abs(newton_step).max() < 1e-3:
                break
        return mean(self._build_design(indices, validation).T @ beta)

    def _build_design(self, indices, rows):
        """Return the design matrix of shape (slots, rows), with the intercept first."""
        level_counts, n = self.case.level_counts, len(rows)
        numbers = np.vstack(
            [np.ones(n), *(rows.values[:, c] for c in indices if c not in level_counts)]
        )
        indicators = [
            sparse.coo_array(
                (np.ones(n), (rows.values[:, c].astype(int), np.arange(n))), (level_counts[c], n)
            )
            for c in indices
            if c in level_counts
        ]
        if not indicators:
            return numbers
        return sparse.csr_array(sparse.vstack([sparse.coo_array(numbers), *indicators]))


class Comparison(NamedTuple):
    sample_sizes: list[int]
    is_same_subset: bool
    score_deficit: float
    """The score deficit of the raced subset on all rows, in paired standard errors."""

    cost_ratio: float


def compare_searches(title, seed, row_count):
    rng = np.random.default_rng([seed, list(TABLES).index(title)])
    case = TABLES[title](rng, row_count)
    keys = rng.integers(2**64, size=row_count, dtype=np.uint64)
    rows = Batch(case.x, keys, {"label": case.label, **case.roles})
    if "time" in case.roles:
        folds = Folds.from_times(3, case.roles["time"])
    else:
        folds = Folds.create_random(
            3, lambda batch: hash_keys(batch.roles.get("group", batch.keys), 0), {}
        )
    batches = DriverCollection.from_values([rows])
    sign = 1 if isinstance(case.metric, AreaUnderCurve) else -1
    if case.model_type in ("logistic", "boosted"):
        event_counts = count_class_events(batches, folds, np.array([0.0, 1.0]))
    else:
        event_counts = count_regression_events(batches, folds, case.label.min(), case.label.max())
    sizes, folds = compute_sample_sizes(row_count, event_counts), folds.use_row_jackknife()
    full_scorer = ReferenceScorer(case, rows, folds)
    samples = [
        RacingSample(
            n, ReferenceScorer(case, rows.select_rows(slice(n)), folds), np.full(COLUMN_COUNT, True)
        )
        for n in sizes
    ]

    def run_search(race):
        test, full_scorer.cost = PairedTest(folds, is_smooth=True), 0
        search = StepwiseSearch(full_scorer, COLUMN_COUNT, frozenset(), sign, test, race)
        selected_step = search.run_stepwise(
            case.is_forward, False, StoppingCriterion(case.subset_size)
        )
        return search.steps[selected_step].subset, full_scorer.cost + sum(
            s.scorer.cost for s in samples
        )

    widths = np.array([case.level_counts.get(c, 1) for c in range(COLUMN_COUNT)])
    exact_subset, exact_cost = run_search(None)
    raced_subset, raced_cost = run_search(
        Race(samples, row_count, widths, sign) if samples else None
    )
    if raced_subset == exact_subset:
        return Comparison(sizes, True, 0.0, raced_cost / exact_cost)
    differences = np.subtract(
        full_scorer.get_scores(exact_subset, True), full_scorer.get_scores(raced_subset, True)
    )
    t = differences.mean() / differences.std(ddof=1) * np.sqrt(len(differences))
    return Comparison(sizes, False, sign * t, raced_cost / exact_cost)


def main(seed=0, row_count=ROW_COUNT):
    comparisons = []
    for title in TABLES:
        comparisons.append(comparison := compare_searches(title, seed, row_count))
        summary = (
            "the same"
            if comparison.is_same_subset
            else f"{comparison.score_deficit:.2f} errors worse"
        )
        print(
            f"{title:26}{summary:20}work {comparison.cost_ratio:.2f}  {comparison.sample_sizes}",
            flush=True,
        )
    match_count = sum(comparison.is_same_subset for comparison in comparisons)
    print(f"The same subset on {match_count} of {len(comparisons)}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

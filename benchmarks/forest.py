"""Disable each constant of Boruta's forest in turn: ``python -m benchmarks.forest [REGEX]``.

Prints the true and false positives with and without it. Each variant runs in a subprocess, with a
separate numba cache if the constant is compiled into a kernel.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter

import numpy as np

from benchmarks import forest_tables
from sparkfs._models.tree import binning
from sparkfs.boruta import constants

SEED_COUNT = 3
ROUND_COUNT = 5
"""Too few for a decision, so a column is selected if its median exceeds the shadow threshold's."""

KERNEL_CONSTANTS = {
    "NULL_STATISTIC",
    "EXPLORATION_RATE",
    "MIN_LOG_RATIO",
    "LOW_SPLIT_RATE",
    "BAG_FRACTION",
}
# The values that disable each constant, and a pattern for the tables that it affects.
VARIANTS = {
    "another seed": ({"seed": 100}, ""),
    "NULL_STATISTIC": ({"NULL_STATISTIC": 0.0}, ""),
    "EXPLORATION_RATE": ({"EXPLORATION_RATE": 0.0}, "interactions"),
    "EXPLORED_FRACTION": ({"EXPLORED_FRACTION": 0.0}, "interactions"),
    "LOW_SPLIT_RATE": ({"LOW_SPLIT_RATE": 0.0}, "rare tails"),
    "MISSING_SPLIT_RATE": ({"MISSING_SPLIT_RATE": 0.0}, "rare tails"),
    "MISSING_HIGH_RATE": ({"MISSING_HIGH_RATE": 0.0}, "masked"),
    "TWO_SIDED_RATE": ({"TWO_SIDED_RATE": 0.0}, "nonmonotonic|Friedman"),
    "VALUE_EDGE_COUNT": ({"VALUE_EDGE_COUNT": 0}, "rare tails"),
    "DEPTH_RANGE": ({"DEPTH_RANGE": (3, 3)}, ""),
    "MIN_SHADOWS": ({"MIN_SHADOWS": 0, "MAX_SHADOWS": 0}, ""),
    "MAX_SHADOWS": ({"MAX_SHADOWS": 150}, "noise|Friedman"),
    "CELLS_PER_ROUND": ({"CELLS_PER_ROUND": 10_000_000}, ""),
    "MAX_BAGS": ({"MAX_BAGS": 1}, ""),
    "BAG_FRACTION": ({"BAG_FRACTION": 0.99}, "levels"),
    "MAX_CLASS_GROUPS": ({"MAX_CLASS_GROUPS": 2}, "classes"),
    "MAX_MAJORITY_RATIO": ({"MAX_MAJORITY_RATIO": 10**6}, "rare class"),
    "LABEL_QUANTILE_RANGE": ({"LABEL_QUANTILE_RANGE": 0.0}, "tiny|skewed"),
    "TAIL_WEIGHT": ({"TAIL_WEIGHT": 0.0}, "tiny|skewed"),
    "MIN_ROWS_PER_MEAN": ({"MIN_ROWS_PER_MEAN": 10**9}, "groups"),
    "CONTROL_COUNT": ({"CONTROL_COUNT": 0}, "groups"),
    "permutation importance": ({"permutation": True}, "trends|nonmonotonic|rare tails"),
    "permutation importance on a large table": ({"permutation": True}, "large"),
    "permutation, LEAF_PRIOR_COUNT": (
        {"permutation": True, "LEAF_PRIOR_COUNT": 1e-9},
        "trends|nonmonotonic|rare tails",
    ),
    "permutation, MIN_PERMUTATION_TREES": (
        {"permutation": True, "MIN_PERMUTATION_TREES": 4},
        "large",
    ),
    "permutation, MIN_LOG_RATIO": ({"permutation": True, "MIN_LOG_RATIO": 1e9}, "large"),
    "permutation, PERMUTATION_EXPLORED_FRACTION": (
        {"permutation": True, "PERMUTATION_EXPLORED_FRACTION": 1 / 16},
        "large",
    ),
}


def count_selections(overrides, pattern):
    """Return the true and false positive counts by kind of table."""
    seed, is_permutation = overrides.pop("seed", 0), overrides.pop("permutation", False)
    for name, value in overrides.items():
        module = constants if hasattr(constants, name) else binning
        getattr(module, name)  # Raises for a name that is no constant.
        setattr(module, name, value)
    from tests.boruta.test_forest import compute_selected_mask

    cases = [
        (kind, generate, s)
        for kind, generate in forest_tables.GENERATORS.items()
        for s in range(SEED_COUNT)
    ]
    cases += [
        ("real", lambda rng, t=t: forest_tables.load_real_table(rng, *t), s)
        for s, t in enumerate(forest_tables.REAL_TABLES)
    ]
    tp_counts, fp_counts = Counter(), Counter()
    for kind, generate, table_seed in cases:
        if re.search(pattern, kind):
            x, y, categorical_indices, relevant_count, *groups = generate(
                np.random.default_rng(table_seed)
            )
            options = {"groups": groups[0].astype(np.uint64)} if groups else {}
            options |= {"categorical": categorical_indices, "is_permutation": is_permutation}
            is_selected = compute_selected_mask(
                x, y, rounds=ROUND_COUNT, seed=seed + table_seed, **options
            )
            tp_counts[kind] += int(is_selected[:relevant_count].sum())
            fp_counts[kind] += int(is_selected[relevant_count:].sum())
    return tp_counts, fp_counts


def run_subprocess(overrides, pattern):
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", __spec__.name, "--measure", json.dumps(overrides), pattern]
        cache_env = {"NUMBA_CACHE_DIR": directory} if KERNEL_CONSTANTS & set(overrides) else {}
        return json.loads(subprocess.check_output(command, env=os.environ | cache_env))


if __name__ == "__main__" and sys.argv[1:2] == ["--measure"]:
    values = {k: tuple(v) if isinstance(v, list) else v for k, v in json.loads(sys.argv[2]).items()}
    print(json.dumps(count_selections(values, sys.argv[3])))
elif __name__ == "__main__":
    baseline = run_subprocess({}, "")
    for name in filter(re.compile("".join(sys.argv[1:])).search, VARIANTS):
        ablation = run_subprocess(*VARIANTS[name])
        (true_positives, false_positives), (ablated_true, ablated_false) = (
            [sum(counts[kind] for kind in ablation[0]) for counts in run]
            for run in (baseline, ablation)
        )
        baseline_text = f"{true_positives} true and {false_positives} false positives"
        print(f"{name}: {baseline_text}; without it {ablated_true} and {ablated_false}", flush=True)

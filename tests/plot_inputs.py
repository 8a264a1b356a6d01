"""Reports and histories for the plot tests, built without Spark."""

import itertools

import numpy as np
import pandas as pd


def create_names(width, first=()):
    return [*first, *(f"feature_{i}" for i in range(len(first), width))]


def create_correlation_inputs(names):
    """Column i belongs to family i mod (width / 3), and all but a family's first are dropped."""
    rng, group_count = np.random.default_rng(0), max(1, len(names) // 3)
    groups = np.arange(len(names)) % group_count
    values = rng.normal(size=(200, group_count))[:, groups]
    matrix = pd.DataFrame(values + 0.2 * rng.normal(size=values.shape), columns=names).corr()
    rows = [
        (name, True, None, np.nan)
        if i == group
        else (name, False, names[group], matrix.iloc[i, group])
        for i, (name, group) in enumerate(zip(names, groups, strict=True))
    ]
    return matrix, pd.DataFrame(rows, columns=["feature", "selected", "partner", "correlation"])


def create_search_history(names, actions=("add",)):
    scores = 0.9 - 0.3 / np.arange(1, len(names) + 1)
    return pd.DataFrame(
        {
            "step": range(1, len(names) + 1),
            "action": list(itertools.islice(itertools.cycle(actions), len(names))),
            "feature": names,
            "score": scores,
            "foldScores": [[score - 0.01, score - 0.01, score + 0.02] for score in scores],
        }
    )


def create_boruta_inputs(names, rounds=50):
    """The first column is confirmed, the second is tentative and the rest are rejected."""
    rng = np.random.default_rng(0)
    means = np.r_[3.0, 1.0, np.full(len(names), 0.5)][: len(names)]
    history = pd.DataFrame(
        (round_number, name, mean + 0.1 * rng.normal(), 1.0 + 0.01 * (round_number % 5))
        for round_number in range(1, rounds + 1)
        for name, mean in zip(names, means, strict=True)
    ).set_axis(["round", "feature", "importance", "shadowThreshold"], axis=1)
    history["hit"] = history.importance > history.shadowThreshold
    report = pd.DataFrame(
        {
            "feature": names,
            "decision": ["confirmed", "tentative", *["rejected"] * len(names)][: len(names)],
            "hits": history.groupby("feature").hit.sum()[names].to_numpy(),
            "rounds": rounds,
        }
    )
    return report, history, (rounds, 18, 32)

"""Seeded tables on which a sample may rank candidates incorrectly. Each has ten candidates."""

from dataclasses import dataclass, field

import numpy as np

from sparkfs._validation.metrics import AreaUnderCurve, Deviance, LogLoss, Metric, RegressionMetric

COLUMN_COUNT = 10
RMSE, AUC = RegressionMetric("rmse"), AreaUnderCurve("areaUnderROC")
DECAYING_EFFECTS = np.array([1, 0.5, 0.2, 0.1, 0.05, 0.02, 0, 0, 0, 0])


@dataclass
class Case:
    x: np.ndarray
    label: np.ndarray
    model_type: str
    """``"linear"``, ``"logistic"``, ``"poisson"`` or ``"boosted"``."""

    metric: Metric
    roles: dict = field(default_factory=dict)
    level_counts: dict = field(default_factory=dict)
    """The level count of each categorical candidate, by index."""

    is_forward: bool = True
    subset_size: int = 4


def draw_normals(rng, row_count, correlation=0.0):
    normals = rng.normal(size=(row_count, COLUMN_COUNT))
    return np.sqrt(1 - correlation) * normals + np.sqrt(correlation) * rng.normal(
        size=(row_count, 1)
    )


def add_noise(rng, signal):
    return signal + rng.normal(size=len(signal))


def draw_binary_label(rng, log_odds):
    return 1.0 * (log_odds + rng.logistic(size=len(log_odds)) > 0)


def create_near_ties_case(rng, row_count):
    x = draw_normals(rng, row_count, 0.3)
    return Case(x, add_noise(rng, x @ rng.uniform(0.19, 0.21, COLUMN_COUNT)), "linear", RMSE)


def create_near_duplicates_case(rng, row_count):
    x = draw_normals(rng, row_count)
    signal = x[:, :5] @ DECAYING_EFFECTS[:5]
    x[:, 5:] = x[:, :5]
    return Case(x + 0.05 * draw_normals(rng, row_count), add_noise(rng, signal), "linear", RMSE)


def create_weak_effects_case(rng, row_count):
    x = draw_normals(rng, row_count)
    return Case(x, add_noise(rng, x @ DECAYING_EFFECTS * 0.03), "linear", RMSE)


def create_single_signal_case(rng, row_count):
    x = draw_normals(rng, row_count)
    return Case(x, add_noise(rng, x[:, 0]), "linear", RMSE)


def create_backward_case(rng, row_count):
    x = draw_normals(rng, row_count, 0.5)
    return Case(x, add_noise(rng, x @ DECAYING_EFFECTS), "linear", RMSE, is_forward=False)


def create_heavy_tails_case(rng, row_count):
    x = draw_normals(rng, row_count)
    return Case(x, np.exp(0.5 * add_noise(rng, x @ DECAYING_EFFECTS)), "linear", RMSE)


def create_rare_flags_case(rng, row_count):
    x = draw_normals(rng, row_count)
    x[:, 6:] = rng.random((row_count, 4)) < [1e-2, 1e-3, 3e-4, 1e-4]
    return Case(
        x, add_noise(rng, x @ np.r_[0.2 * DECAYING_EFFECTS[:6], 0.3, 2, 3, 5]), "linear", RMSE
    )


def create_many_levels_case(rng, row_count, is_forward=True):
    """On a sample, the estimation error of 1,000 levels exceeds their effect."""
    x = draw_normals(rng, row_count)
    x[:, 8:] = rng.integers(1000, size=(row_count, 2))
    signal = 0.3 * x @ DECAYING_EFFECTS + 0.11 * rng.normal(size=1000)[x[:, 8].astype(int)]
    level_counts = {8: 1000, 9: 1000}
    return Case(
        x,
        add_noise(rng, signal),
        "linear",
        RMSE,
        level_counts=level_counts,
        is_forward=is_forward,
        subset_size=3,
    )


def create_many_levels_backward_case(rng, row_count):
    return create_many_levels_case(rng, row_count, is_forward=False)


def create_skewed_weights_case(rng, row_count):
    x, w = draw_normals(rng, row_count), rng.lognormal(sigma=1.5, size=row_count)
    label = add_noise(rng, 0.3 * x @ DECAYING_EFFECTS + 0.2 * x[:, 9] * (w > 20))
    return Case(x, label, "linear", RMSE, {"fit_weight": w, "score_weight": w})


def create_drift_case(rng, row_count):
    x, time = draw_normals(rng, row_count), rng.random(row_count)
    signal = x @ DECAYING_EFFECTS + x[:, 9] * (0.8 - time) + 0.3 * x[:, 8] * time
    return Case(x, add_noise(rng, signal), "linear", RMSE, {"time": time})


def create_seasons_case(rng, row_count):
    """One candidate is constant within a month, so it does not affect a per-month AUC."""
    x, month = draw_normals(rng, row_count), rng.integers(32, size=row_count)
    x[:, 9] = np.sin(month)
    return Case(
        x,
        draw_binary_label(rng, x @ DECAYING_EFFECTS + 0.6 * x[:, 9]),
        "logistic",
        AUC,
        {"time": month},
    )


def create_large_groups_case(rng, row_count):
    x, group_ids = draw_normals(rng, row_count), rng.integers(40, size=row_count)
    group_values = rng.normal(size=(40, 4))[group_ids]
    x[:, 7:] = group_values[:, :3]
    label = draw_binary_label(rng, x @ DECAYING_EFFECTS + group_values @ [0.6, 0.2, 0, 0.3])
    return Case(x, label, "logistic", AUC, {"group": group_ids.astype(np.uint64)})


def create_small_groups_case(rng, row_count):
    group_ids = rng.integers(row_count // 5, size=row_count)
    x = 0.8 * draw_normals(rng, row_count // 5)[group_ids] + 0.6 * draw_normals(rng, row_count)
    label = add_noise(rng, 0.3 * x @ DECAYING_EFFECTS + rng.normal(size=row_count // 5)[group_ids])
    return Case(x, label, "linear", RMSE, {"group": group_ids.astype(np.uint64)})


def create_rare_class_case(rng, row_count, metric=AUC):
    x = draw_normals(rng, row_count, 0.2)
    return Case(x, draw_binary_label(rng, x @ DECAYING_EFFECTS - 6.3), "logistic", metric)


def create_rare_class_by_precision_case(rng, row_count):
    return create_rare_class_case(rng, row_count, AreaUnderCurve("areaUnderPR"))


def create_log_loss_case(rng, row_count):
    x = draw_normals(rng, row_count, 0.7)
    return Case(
        x,
        draw_binary_label(rng, x @ rng.normal(0, 0.3, COLUMN_COUNT)),
        "logistic",
        LogLoss("logLoss"),
    )


def create_counts_case(rng, row_count):
    x = draw_normals(rng, row_count, 0.2)
    label = rng.poisson(np.exp(0.4 * x @ DECAYING_EFFECTS - 4)).astype(float)
    return Case(x, label, "poisson", Deviance("deviance", 1.0))


def create_interactions_case(rng, row_count):
    x = draw_normals(rng, row_count)
    log_odds = 0.5 * x[:, 0] + 0.3 * x[:, 1] + 0.4 * x[:, 1] * x[:, 2] + 0.25 * x[:, 3]
    return Case(
        x, draw_binary_label(rng, log_odds + 0.15 * x[:, 4] ** 2), "boosted", AUC, subset_size=3
    )


def create_local_effect_case(rng, row_count):
    """A strong effect in 1% of the rows competes with weak linear effects in all rows."""
    x = draw_normals(rng, row_count)
    log_odds = x[:, 0] + 2 * (x[:, 0] > 1.3) * (x[:, 1] < -1.3) + x[:, 2:5] @ [0.12, 0.11, 0.1]
    return Case(x, draw_binary_label(rng, log_odds - 1), "boosted", AUC, subset_size=3)


TABLES = {
    "near_ties": create_near_ties_case,
    "near_copies": create_near_duplicates_case,
    "faint_effects": create_weak_effects_case,
    "more_places_than_signals": create_single_signal_case,
    "backward": create_backward_case,
    "heavy_tails": create_heavy_tails_case,
    "rare_flags": create_rare_flags_case,
    "many_levels": create_many_levels_case,
    "many_levels_backward": create_many_levels_backward_case,
    "uneven_weights": create_skewed_weights_case,
    "drift": create_drift_case,
    "seasons": create_seasons_case,
    "stores": create_large_groups_case,
    "customers": create_small_groups_case,
    "rare_class": create_rare_class_case,
    "rare_class_by_precision": create_rare_class_by_precision_case,
    "log_loss": create_log_loss_case,
    "counts": create_counts_case,
    "interactions": create_interactions_case,
    "pockets": create_local_effect_case,
}
"""The case factories by row title. The index of each entry is part of its seed."""

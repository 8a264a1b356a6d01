"""Boruta on generated time series: ``python -m benchmarks.time_shadows [REGEX]``.

Prints how many of 12 noise columns are confirmed and selected per run, and the fraction of the
signals selected. It runs the built-in forest on plain arrays, without Spark.
"""

import argparse
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.signal import lfilter

from sparkfs._core.arrays import hash_keys
from sparkfs._data.label_codes import RankTarget
from sparkfs._models.tree.binning import BinMapper
from sparkfs.boruta.binomial_test import CONFIRMED_CODE, TENTATIVE_CODE, BorutaTest
from sparkfs.boruta.forest import BorutaForest, combine_level_importances
from sparkfs.boruta.row_samples import RowSample, RowSamplePlan

NOISE_COUNT = 12


class TimeSeries(NamedTuple):
    signals: Any
    noise: Any
    label: Any
    times: Any
    group_ids: Any = None
    sample_size: int = 200_000


def generate_ar_series(rng, shape, phi=1.0):
    """Generate AR(1) series along the first axis, standardized per column of the last."""
    values = lfilter([1], [1, -phi], rng.normal(size=shape), axis=0)
    values = values.reshape(-1, shape[-1])
    return (values - values.mean(axis=0)) / values.std(axis=0)


def generate_drift(rng, row_count=5000, phi=1.0, effect=1.0):
    """The label is an unobserved series plus a signal that is independent from row to row."""
    series = generate_ar_series(rng, (row_count, NOISE_COUNT + 1), phi)
    signal = rng.normal(size=row_count)
    return TimeSeries(signal, series[:, 1:], series[:, 0] + effect * signal, np.arange(row_count))


def generate_classes(rng, quantiles, row_count=5000, phi=1.0, sample_size=200_000):
    series = generate_drift(rng, row_count, phi, effect=0.5)
    label = np.digitize(series.label, np.quantile(series.label, quantiles))
    return series._replace(label=label, sample_size=sample_size)


def generate_slow_signal(rng, phi, drift=0.0):
    series = generate_ar_series(rng, (5000, NOISE_COUNT + 2), phi)
    label = series[:, 0] + drift * series[:, 1] + rng.normal(size=5000)
    return TimeSeries(series[:, 0], series[:, 2:], label, np.arange(5000))


def generate_season(rng, period, drift=0.0):
    """The signals are a sine wave and the position in its cycle."""
    series, times = generate_drift(rng, effect=0.0), np.arange(5000)
    wave = np.sqrt(2) * np.sin(2 * np.pi * (times / period + rng.random()))
    label = wave + drift * series.label + rng.normal(size=5000)
    return series._replace(signals=np.c_[wave, times % period], label=label)


def generate_ties(rng, period_count, phi=1.0, row_noise=0.0):
    """The noise columns and the label's drift have one value in each period. Sizes vary."""
    sizes = rng.lognormal(0, 0.5, period_count)
    times = rng.choice(period_count, 5000, p=sizes / sizes.sum())
    series = generate_ar_series(rng, (period_count, NOISE_COUNT + 1), phi)[times]
    noise = series[:, 1:] + row_noise * rng.normal(size=(5000, NOISE_COUNT))
    signal = rng.normal(size=5000)
    return TimeSeries(signal, noise, series[:, 0] + 0.3 * signal, times)


def generate_panel(rng, group_count, is_shared=False, is_staggered=False):
    """Random walks of each group, or shared by all. One signal varies by row, one by group."""
    period_count = 6000 // group_count
    times, group_ids = np.divmod(np.arange(period_count * group_count), group_count)
    if is_staggered:
        times = times + rng.integers(3 * period_count, size=group_count)[group_ids]
    if is_shared:
        series = generate_ar_series(rng, (times.max() + 1, NOISE_COUNT + 1))[times]
    else:
        series = generate_ar_series(rng, (period_count, group_count, NOISE_COUNT + 1))
    signals = np.c_[rng.normal(size=len(times)), rng.normal(size=group_count)[group_ids]]
    signals = signals[:, : 1 + (group_count >= 100)]
    label = series[:, 0] + signals @ [0.3, 1.0][: signals.shape[1]]
    return TimeSeries(signals, series[:, 1:], label, times, group_ids)


def generate_weak_signals(rng, phi=0.0):
    """Generate weak signals and a label without drift."""
    x = generate_ar_series(rng, (2000, NOISE_COUNT + 8), phi)
    label = x[:, :8] @ np.linspace(0.05, 0.15, 8) + rng.normal(size=2000)
    return TimeSeries(x[:, :8], x[:, 8:], label, np.arange(2000))


GENERATORS: dict[str, Callable[..., TimeSeries]] = {
    "random walks": generate_drift,
    "phi 0.99": partial(generate_drift, phi=0.99),
    "faint signal beside walks": partial(generate_drift, effect=0.1),
    "200 rows": partial(generate_drift, row_count=200),
    "50,000 rows": partial(generate_drift, row_count=50_000),
    "binary label": partial(generate_classes, quantiles=[0.7]),
    "four classes": partial(generate_classes, quantiles=[0.2, 0.5, 0.9], phi=0.99),
    "rare class in blocks": partial(
        generate_classes, quantiles=[0.97], row_count=40_000, phi=0.99, sample_size=3000
    ),
    "signal is a walk": partial(generate_slow_signal, phi=1.0),
    "signal has phi 0.99, label drifts": partial(generate_slow_signal, phi=0.99, drift=1.0),
    "signal is a walk, label drifts": partial(generate_slow_signal, phi=1.0, drift=0.5),
    "season of 24 rows, label drifts": partial(generate_season, period=24, drift=1.0),
    "season of 365 rows": partial(generate_season, period=365),
    "two seasons": partial(generate_season, period=2500),
    "ties, 24 times": partial(generate_ties, period_count=24),
    "ties, 24 independent times": partial(generate_ties, period_count=24, phi=0.0),
    "ties, 200 times, row noise": partial(generate_ties, period_count=200, row_noise=1.5),
    "panel, 5 groups": partial(generate_panel, group_count=5),
    "panel, 100 groups": partial(generate_panel, group_count=100),
    "panel, 1,500 groups": partial(generate_panel, group_count=1500),
    "panel, shared walks": partial(generate_panel, group_count=100, is_shared=True),
    "panel, shared and staggered": partial(
        generate_panel, group_count=300, is_shared=True, is_staggered=True
    ),
    "independent rows": generate_weak_signals,
    "faint signals with phi 0.9": partial(generate_weak_signals, phi=0.9),
}


def confirm_columns(
    series: TimeSeries, use_time: bool, **forest_params: Any
) -> tuple[int, int, float]:
    """Return the confirmed and selected noise column counts, and the recall of the signals."""
    x, y = np.c_[series.noise, series.signals], series.label
    is_categorical = np.zeros(x.shape[1], dtype=bool)
    codes = BinMapper.fit(x.T, x.min(axis=0), x.max(axis=0), is_categorical).encode(x)
    class_count = 0 if y.dtype == float else y.max() + 1
    rows = RowSample(
        codes,
        y if class_count else RankTarget.from_sample(y, y.min(), y.max()).encode_label(y),
        hash_keys(np.arange(len(y), dtype=np.uint64), 0),
        group_keys=None if series.group_ids is None else series.group_ids.astype(np.uint64),
        times=series.times.astype(float) if use_time else None,
    )
    row_counts = np.bincount(y) if class_count else np.array([len(y)])
    plan = RowSamplePlan.from_counts(row_counts, series.sample_size, 100)
    row_samples = [RowSample.concatenate([row_sample]) for _, row_sample in plan.split(rows)]
    forest = BorutaForest(is_categorical, class_count, 150_000, row_count=len(y), **forest_params)
    levels = ["rows"] if series.group_ids is None else ["between groups", "within groups"]
    forests = [replace(forest, level=level) for level in levels]
    timelines = [
        [forest.build_timelines(row_sample) for forest in forests] for row_sample in row_samples
    ]
    test = BorutaTest(x.shape[1])
    while not test.is_finished:
        active_indices, index = test.active_indices, test.round_count % len(row_samples)
        importances = [
            sum(
                forest.compute_importances(
                    row_samples[index], active_indices, test.round_count, slice(None), timeline
                ).values()
            )
            for forest, timeline in zip(forests, timelines[index], strict=True)
        ]
        test.record_round(
            active_indices, combine_level_importances(importances, len(active_indices))
        )
    is_confirmed = test.decisions == CONFIRMED_CODE
    is_selected = is_confirmed | (
        (test.decisions == TENTATIVE_CODE) & test.is_above_median_threshold()
    )
    return (
        is_confirmed[:NOISE_COUNT].sum(),
        is_selected[:NOISE_COUNT].sum(),
        is_selected[NOISE_COUNT:].mean(),
    )


def measure_rates(name: str, seeds: range, use_time: bool = True, **forest_params: Any) -> Any:
    """Return the mean of `confirm_columns` over one generated table per seed."""
    tables = (GENERATORS[name](np.random.default_rng(seed)) for seed in seeds)
    results = [
        confirm_columns(series, use_time, seed=seed, **forest_params)
        for seed, series in zip(seeds, tables, strict=True)
    ]
    return np.mean(results, axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--seeds", type=int, nargs=2, default=[100, 110], metavar=("START", "STOP"))
    parser.add_argument("--trees", type=int, help="numTrees")
    parser.add_argument("--permutation", action="store_true", help="importance='permutation'")
    parser.add_argument("--no-time", action="store_true", help="leave timeCol unset")
    args = parser.parse_args()
    params = {"tree_count": args.trees, "is_permutation": args.permutation}
    for name in filter(re.compile(args.pattern).search, GENERATORS):
        rates = measure_rates(name, range(*args.seeds), not args.no_time, **params)
        template = "{:<36}noise confirmed {:5.2f}, noise selected {:5.2f}, signals selected {:.0%}"
        print(template.format(name, *rates), flush=True)


if __name__ == "__main__":
    main()

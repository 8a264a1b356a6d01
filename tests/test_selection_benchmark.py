"""The quality benchmark's tables and arithmetic, on which its published figures rest."""

import numpy as np
import pandas as pd
import pytest

from benchmarks.forest_tables import REAL_TABLES
from benchmarks.selection import scoring
from benchmarks.selection.cases import HALVES, create_cases, generate_friedman_cases
from benchmarks.selection.scoring import evaluate_selection


def test_no_table_is_in_both_halves_or_was_tuned_on():
    development, held_out = ({case.table for case in create_cases(half)} for half in HALVES)
    assert len(development) == len(held_out) == 10
    assert held_out.isdisjoint(
        development | {f"{package}/{name}" for package, name, _ in REAL_TABLES}
    )


def test_copies_are_shuffles_and_splits_hold_out_different_rows():
    all_cases = create_cases("development")
    for first, second in zip(all_cases[::2], all_cases[1::2], strict=True):
        real, copies = np.hsplit(first.x, 2)
        np.testing.assert_array_equal(np.sort(real, axis=0), np.sort(copies, axis=0))
        assert (real != copies).any(axis=0).all()
        assert (first.train | second.train).all()
        assert first.train.mean() == pytest.approx(2 / 3, abs=0.01)


def test_a_selection_is_counted_scored_and_cached(tmp_path, monkeypatch):
    monkeypatch.setattr(scoring, "CACHE_DIRECTORY", tmp_path)
    case = next(generate_friedman_cases())
    signals, noise = evaluate_selection(case, [4, 3, 2, 1, 0, 5]), evaluate_selection(case, [])
    assert (signals["real"], signals["copies"]) == (5, 1)
    assert noise["score"] <= 0 < 0.6 < signals["score"]
    assert evaluate_selection(case, range(6)) == signals
    assert len(list(tmp_path.glob("*/*"))) == 4


def test_differences_are_paired_and_a_table_counts_once():
    page = pytest.importorskip("benchmarks.selection.page", reason="needs the benchmark extra")
    scores = {"a": {page.ALL: [0.9, 0.5], "m": [1.0, 0.6]}, "b": {page.ALL: [0.2, 0.8], "m": [0.5]}}
    results = pd.DataFrame(
        {"table": table, "split": split, "method": method, "copies": 0, "real": 1, "score": score}
        for table, methods in scores.items()
        for method, by_split in methods.items()
        for split, score in enumerate(by_split)
    )
    assert list(page.build_summary_table(results))[-1][-1] == "+0.200 ± 0.100"

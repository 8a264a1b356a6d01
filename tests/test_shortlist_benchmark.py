"""The shortlist benchmark's splits, rolling aggregates and paired differences."""

import numpy as np
import pandas as pd
import pytest

from benchmarks.shortlists import flights, tables


def test_halves_partition_the_tables():
    development, held_out = (tables.list_tables(half) for half in tables.HALVES)
    assert len(development) == len(held_out) == 6
    assert {*development, *held_out} == set(tables.TABLES)


def test_splits_keep_groups_whole_and_differ_by_seed():
    first, second = (tables.load_split("rand_hie", index) for index in range(2))
    assert set(first.train.zper).isdisjoint(first.test.zper)
    assert set(first.test.zper) != set(second.test.zper)
    assert len(first.test) == pytest.approx(3000, abs=10)
    assert {"zper", "mdvis"}.isdisjoint(first.candidates)


def test_a_window_excludes_the_cutoff_other_keys_and_missing_values():
    events = pd.Series([39, 40, 50, 99, 100, flights._KEY_STRIDE + 50])
    values = pd.Series([100, 1, np.nan, 3, 100, 100])
    cutoffs = pd.Series([100, 39, np.nan])
    ((_, counts, means),) = flights._aggregate_windows(events, values, cutoffs, ["1h"])
    np.testing.assert_array_equal(counts, [2, 0, 0])
    np.testing.assert_array_equal(means, [2, np.nan, np.nan])


@pytest.mark.slow
def test_no_flight_is_observed_before_its_own_cutoff():
    table = flights._load_flights()
    assert (table.departure_time >= table.cutoff_time).all()
    assert (table.arrival_time >= table.cutoff_time).all()


def test_differences_are_paired_and_sizes_are_averaged_before_the_error():
    page = pytest.importorskip("benchmarks.shortlists.page", reason="needs the benchmark extra")
    differences = {("a", 0): 0.1, ("a", 1): 0.1, ("b", 0): 0.3, ("b", 1): 0.3}
    results = pd.DataFrame(
        {"table": table, "split": split, "method": method, "size": size, "score": split + score}
        for (table, split), difference in differences.items()
        for method, score in {"auto_top": difference, "gain": 0}.items()
        for size in page.COMPARED_SIZES
    ).set_index(["table", "split"])
    _, row = page.build_peer_table(results)
    assert row == ("LightGBM gain", *["+0.2000 ± 0.0577 (0.1000)"] * 4)

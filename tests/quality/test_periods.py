import numpy as np
import pytest

from sparkfs.quality.binning import merge_small_periods


@pytest.mark.parametrize(
    ("row_counts", "expected"),
    [
        ([20, 20, 20, 20, 20], [0, 1, 2, 3, 4]),
        ([600, 1, 1, 198, 200], [0, 1, 1, 1, 2]),
        ([200, 20, 600, 1, 179], [0, 0, 1, 2, 2]),
        ([1, 1, 1, 1, 996], [0, 0, 0, 0, 1]),
        ([999, 1], [0, 1]),
    ],
)
def test_small_periods_merge_with_their_smaller_neighbor(row_counts, expected):
    assert merge_small_periods(np.array(row_counts)).tolist() == expected

import functools
import operator

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sparkfs._encoding.constant_slots import ConstantColumns


@given(st.integers(0, 10_000))
def test_constants_are_those_of_the_dense_matrix_however_it_is_split(seed):
    rng, values = np.random.default_rng(seed), [0, 0, 0, 1, -2.5, np.nan, np.inf]
    x = np.where(rng.random((8, 30)) < 0.1, rng.choice(values, (8, 30)), rng.choice(values, 30))
    parts = np.split(x, np.sort(rng.integers(9, size=3)))
    states = [
        ConstantColumns.from_entries(len(part), 30, part.nonzero()[1], part[part != 0])
        for part in parts
    ]
    expected = np.where((x == x[0]).all(axis=0) & np.isfinite(x[0]), x[0], np.nan)
    np.testing.assert_array_equal(functools.reduce(operator.add, states).values, expected)

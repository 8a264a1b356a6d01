import numpy as np
import pytest
from scipy.sparse import csc_array

from sparkfs._core.sparse import CscMatrix


@pytest.mark.parametrize("row_mask", [[1, 1, 1], [1, 0, 1], [0, 1, 0], [0, 0, 0]])
def test_bounds_of_filtered_rows_equal_those_of_the_dense_matrix(row_mask):
    dense = np.array([[0, 2, -1, np.nan, 0], [0, 0, -3, 4, 7], [0, 5, -2, np.nan, 0]])
    row_mask = np.array(row_mask, dtype=bool)
    matrix = CscMatrix.from_scipy(csc_array(dense)).filter_rows(row_mask)
    expected = [bound.reduce(dense[row_mask], initial=np.nan) for bound in (np.fmin, np.fmax)]
    np.testing.assert_array_equal(matrix.compute_bounds(row_mask.sum()), expected)

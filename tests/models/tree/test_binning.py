import numpy as np
import pytest

from sparkfs._models.tree.binning import MISSING_CODE, BinMapper

COLUMNS = {
    "normal": lambda z: z,
    "heavy tails": lambda z: np.sinh(20 * z),
    "tiny": lambda z: 1e-320 * z,
    "huge": lambda z: 3e307 * z,
    "far from zero": lambda z: 1e15 + z,
    "flag": lambda z: 1.0 * (z > 0),
    "constant": lambda z: 0 * z,
}


@pytest.mark.parametrize("edge_count", [1, 252, 1500])
@pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
def test_codes_match_searchsorted(column, edge_count):
    x = column(np.random.default_rng(edge_count).normal(size=3000))
    unique_edges = np.unique(x[:edge_count])
    x = np.r_[x, np.nextafter(unique_edges, np.inf), np.nextafter(unique_edges, -np.inf)]
    codes = BinMapper.from_edges([unique_edges]).encode(np.r_[np.nan, x][:, None])[0]
    assert codes.tolist() == [MISSING_CODE, *(1 + np.searchsorted(unique_edges, x))]

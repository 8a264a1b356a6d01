"""The table that the tests of AutoSelector share."""

import numpy as np
import pandas as pd


def create_table(row_count=600, seed=0):
    """Create a table in which ``y`` and ``label`` depend on a and b equally, and not on noise."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=["a", "noise", "b"])
    table["y"] = table.a + table.b + 0.5 * rng.normal(size=row_count)
    return table.assign(label=1.0 * (table.y > 0), id=np.arange(row_count))


CANDIDATES = ["a", "noise", "b"]
SIGNAL = ["a", "b"]

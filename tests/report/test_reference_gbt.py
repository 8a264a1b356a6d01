"""The report's reference model, on arrays."""

import numpy as np
import pytest
from sklearn.metrics import r2_score, roc_auc_score

from sparkfs._core.arrays import hash_keys
from sparkfs._data.batch import Batch
from sparkfs._data.statistics import ColumnRange
from sparkfs.report.reference_gbt import ReferenceGBT


def compute_score(values, label, level_counts, sample_rows=slice(None)):
    """Fit on the even rows, and score the odd rows. The bin edges come from ``sample_rows``."""
    keys, is_binary = hash_keys(np.arange(len(label), dtype=np.uint64), 0), label.dtype == bool
    model = ReferenceGBT.from_samples(
        list(np.sort(values[sample_rows].T)), ColumnRange.from_matrix(values), level_counts
    )
    rows = model.encode(Batch(values, keys, {"unit": keys}))
    train, test = rows.select_rows(slice(0, None, 2)), rows.select_rows(slice(1, None, 2))
    slots = np.arange(values.shape[1])
    predictions = model.predict(train, 1.0 * label[::2], test, slots, is_binary)
    return (roc_auc_score if is_binary else r2_score)(label[1::2], predictions)


@pytest.mark.parametrize("code", [-999, 999])
def test_a_rare_extreme_value_is_learned_although_the_sample_lacks_it(code):
    rng, is_code = np.random.default_rng(0), np.arange(10_000) < 40
    values = np.where(is_code, code, rng.normal(size=10_000))[:, None]
    label = 40 * is_code + rng.normal(size=10_000)
    assert compute_score(values, label, {}, ~is_code) == pytest.approx(6.4 / 7.4, abs=0.02)


@pytest.mark.parametrize("is_binary", [False, True])
def test_high_cardinality_noise_preserves_the_score(is_binary):
    rng = np.random.default_rng(0)
    values = np.column_stack(
        [rng.normal(size=4000), *rng.integers([[200], [1000]], size=(2, 4000))]
    )
    label = values[:, 0] + rng.normal(size=4000)
    label = label > 0 if is_binary else label
    level_counts = {slot: np.bincount(values[:, slot].astype(int)) for slot in (1, 2)}
    expected = compute_score(values[:, :1], label, {})
    assert compute_score(values, label, level_counts) == pytest.approx(expected, abs=0.03)

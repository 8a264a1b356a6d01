"""Ctrl-C stops each kind of long computation on the driver's threads."""

import queue
import signal
import threading
from concurrent.futures import CancelledError

import numpy as np
import pytest

from sparkfs._core.collection import DriverCollection, sum_by_key
from sparkfs._models.tree.base import ColumnSpec
from sparkfs._models.tree.boosting import GradientBoosting
from sparkfs._models.tree.ensemble import RandomForest
from sparkfs._models.tree.xgboost import XGBoostLearner
from sparkfs.boruta import grower
from tests.models.tree.array_model import ArrayModel

TREE_COUNT = 50_000
"""Without cancellation, each computation takes several seconds."""

VALUES = np.random.default_rng(0).normal(size=(2000, 4))


def fit_trees(learner):
    ArrayModel.fit(learner, [ColumnSpec()] * 3, VALUES[:, 1:], VALUES[:, 0])


def grow_boruta_trees():
    rng = np.random.default_rng(0)
    codes = rng.integers(1, 255, (2000, 32), dtype=np.uint8)
    thresholds = np.full(TREE_COUNT, 128, dtype=np.uint8)
    grower.grow_trees(
        codes, codes[:, 0].copy(), thresholds, 4, grower.ExplorationConfig(32, 2), rng
    )


COMPUTATIONS = {
    "gbt": lambda: fit_trees(GradientBoosting(tree_count=TREE_COUNT)),
    "forest": lambda: fit_trees(RandomForest(tree_count=TREE_COUNT)),
    "xgboost": lambda: fit_trees(XGBoostLearner({"max_depth": 2}, tree_count=TREE_COUNT)),
    "boruta": grow_boruta_trees,
    "states": lambda: sum_by_key((0, np.sort(VALUES, axis=0)) for _ in range(TREE_COUNT)),
}


@pytest.fixture
def send_interrupt():
    """A function that sends SIGINT. The handler is set because background processes ignore it."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.parametrize("name", COMPUTATIONS)
def test_an_interrupt_cancels_running_and_pending_work(name, send_interrupt):
    outcomes, barrier = queue.Queue(), threading.Barrier(2, send_interrupt, timeout=60)

    def compute(index):
        if index < 2:
            barrier.wait()
        try:
            COMPUTATIONS[name]()
        except CancelledError:
            outcomes.put((index, "cancelled"))
        else:
            outcomes.put((index, "completed"))

    with pytest.raises(KeyboardInterrupt):
        DriverCollection.from_values(range(6), core_count=2).map(compute).collect()
    # The pool does not join a thread if the interrupt arrives while it starts that thread.
    assert {outcomes.get(timeout=60) for _ in range(2)} == {(0, "cancelled"), (1, "cancelled")}
    assert outcomes.empty()
    assert DriverCollection.from_values([1, 2, 3], core_count=2).sum(abs) == 6

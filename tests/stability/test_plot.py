import pandas as pd
from matplotlib.colors import to_hex

from sparkfs._base.plotting import BLUE, RED
from sparkfs.stability.plot import plot_stability


def test_frequencies_are_drawn_in_rank_order_with_dropped_columns_in_red():
    report = pd.DataFrame(
        {"feature": ["a", "b"], "selected": [False, True], "frequency": [0.5, 1], "rank": [2, 1]}
    )
    history = pd.DataFrame({"sample": [1, 2, 2], "feature": ["b", "a", "b"]})
    axes = plot_stability(report, history, sample_count=2, min_frequency=0.6).axes[0]
    labels = [(tick.get_text(), tick.get_color()) for tick in axes.get_yticklabels()]
    assert labels == [("b", "black"), ("a", RED)]
    bars = [(bar.get_width(), to_hex(bar.get_facecolor()).upper()) for bar in axes.patches]
    assert bars == [(1, BLUE), (0.5, RED)]

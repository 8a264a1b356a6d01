import pandas as pd
from matplotlib.colors import to_hex

from sparkfs._base.plotting import BLUE, RED
from sparkfs.quality.plot import plot_quality


def test_dropped_columns_come_first_and_are_labeled_by_reason_code():
    report = pd.DataFrame(
        {
            "feature": ["age", "price", "key"],
            "selected": [True, False, False],
            "reason": "Any text.",
            "reasonCode": ["passedChecks", "drift", "identifier"],
            "missing": [0.1, 0.2, 0.3],
            "dominant": 0.5,
        }
    )
    axes = plot_quality(report, {}).axes[0]
    labels = [tick.get_text() for tick in axes.get_yticklabels()]
    assert labels == ["price (drift)", "key (identifier)", "age"]
    bars = [(bar.get_width(), to_hex(bar.get_facecolor()).upper()) for bar in axes.patches]
    assert bars == [(0.2, RED), (0.3, RED), (0.1, BLUE)]

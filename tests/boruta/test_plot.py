import numpy as np
from scipy import stats

from sparkfs.boruta.plot import plot_boruta
from tests.plot_inputs import create_boruta_inputs, create_names


def test_boruta_shows_quartiles_by_decision_and_the_binomial_zones():
    report, history, bounds = create_boruta_inputs(create_names(5))
    boxes, hits = plot_boruta(report, history, bounds).axes
    bars = dict(zip((t.get_text() for t in boxes.get_yticklabels()), boxes.patches, strict=True))
    top_bar = bars["feature_0"]
    quartiles = history.importance[history.feature == "feature_0"].quantile([0.25, 0.75])
    np.testing.assert_allclose([top_bar.get_x(), top_bar.get_x() + top_bar.get_width()], quartiles)
    assert len({bar.get_facecolor() for bar in bars.values()}) == 4

    np.testing.assert_allclose(hits.lines[0].get_ydata(), stats.binom.pmf(range(51), 50, 0.5))
    starts = [region.get_window_extent().x0 for region in hits.patches]
    edges = [hits.transData.inverted().transform((x, 0))[0] for x in starts]
    np.testing.assert_allclose(edges, [-0.5, 18.5, 31.5])
    assert [points.get_offsets()[0, 0] for points in hits.collections] == list(report.hits[:3])


def test_boruta_with_too_few_rounds_to_decide():
    report, history, _ = create_boruta_inputs(create_names(3), rounds=3)
    assert "too few" in plot_boruta(report, history, (3, -1, 4)).axes[1].get_title()


def test_wide_boruta_plot_pools_the_remaining_features():
    boxes = plot_boruta(*create_boruta_inputs(create_names(500))).axes[0]
    labels = [tick.get_text() for tick in boxes.get_yticklabels()]
    named_count = sum(label.startswith("feature_") for label in labels)
    assert f"{500 - named_count} more, rejected" in labels

import itertools

import numpy as np
from matplotlib.colors import to_hex

from sparkfs.correlation.plot import plot_correlations
from tests.plot_inputs import create_correlation_inputs, create_names


def test_heat_map_orders_by_cluster_and_marks_dropped_columns():
    matrix, report = create_correlation_inputs(create_names(12))
    axes = plot_correlations(matrix, report).axes[0]
    ticks = axes.get_yticklabels()
    labels = [tick.get_text() for tick in ticks]

    clusters = [int(name.split("_")[1]) % 4 for name in labels]
    assert len(list(itertools.groupby(clusters))) == 4
    np.testing.assert_array_equal(axes.images[0].get_array(), matrix.loc[labels, labels])
    dropped = set(report.feature[~report.selected])
    assert {labels[row] for row in axes.lines[0].get_ydata()} == dropped
    assert {tick.get_text() for tick in ticks if to_hex(tick.get_color()) != "#000000"} == dropped


def test_heat_map_masks_undefined_pairs():
    matrix, report = create_correlation_inputs(create_names(6))
    matrix.iloc[0, :] = matrix.iloc[:, 0] = np.nan
    figure = plot_correlations(matrix, report)
    assert figure.axes[0].images[0].get_array().mask.sum() == 11
    assert "undefined" in [text.get_text() for text in figure.legends[0].texts]


def test_a_wide_heat_map_is_truncated_to_the_redundant_columns(monkeypatch):
    monkeypatch.setattr("sparkfs.correlation.plot._MAX_HEAT_MAP_COLUMNS", 2)
    matrix, report = create_correlation_inputs(create_names(9))
    image = plot_correlations(matrix, report).axes[0].images[0].get_array()
    assert image.shape == (2, 2)
    assert image[0, 1] == report.correlation.max()


def test_ratios_fill_only_the_nan_cells_of_the_heat_map():
    matrix, report = create_correlation_inputs(create_names(2))
    matrix.iloc[0, 1] = matrix.iloc[1, 0] = np.nan
    image = plot_correlations(matrix, report, np.array([[0, 0.4], [0.4, 0]])).axes[0].images[0]
    assert image.get_array().tolist() == [[1, 0.4], [0.4, 1]]

import io

import numpy as np
import pandas as pd

from sparkfs.sequential.plot import plot_search_history
from tests.plot_inputs import (
    create_names,
    create_search_history,
)


def test_taken_and_explored_steps_are_plotted_with_their_fold_ranges():
    history = create_search_history(create_names(5), ["add", "add", "add", "remove", "add"])
    axes = plot_search_history(history, "rmse", 3).axes[0]
    steps = {line.get_label(): list(line.get_xdata()) for line in axes.lines}
    assert (steps["taken"], steps["explored"]) == ([1, 2, 3], [4, 5])
    assert steps["selected: step 3"] == [3, 3]
    np.testing.assert_allclose(axes.collections[1].get_segments()[0], [[1, 0.59], [1, 0.62]])
    assert axes.get_ylabel() == "rmse"


def test_recursive_elimination_is_plotted_against_the_subset_size():
    history = create_search_history(create_names(4), ["remove"]).assign(
        step=range(4), size=[9, 7, 5, 4]
    )
    axes = plot_search_history(history, "rmse", 2).axes[0]
    lines = {line.get_label(): list(line.get_xdata()) for line in axes.lines}
    assert (lines["taken"], lines["explored"]) == ([9, 7, 5], [4])
    assert lines["selected: 5 candidates"] == [5, 5]


def test_the_title_reports_an_empty_history():
    figure = plot_search_history(create_search_history([]), "rmse", 0)
    figure.savefig(io.BytesIO())
    assert figure.axes[0].get_title() == "No step was taken"


def test_the_legend_is_singular_for_one_selected_column():
    history = pd.DataFrame(
        {"step": [0, 1], "size": [2, 1], "score": [0.7, 0.6], "foldScores": [[0.7], [0.6]]}
    )
    legend = plot_search_history(history, "r2", 1).legends[0]
    assert "selected: 1 candidate" in [text.get_text() for text in legend.texts]

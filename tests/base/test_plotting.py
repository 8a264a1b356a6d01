import io
import re
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.backends.backend_agg import FigureCanvasAgg

from sparkfs._base.plotting import abbreviate_names
from sparkfs.boruta.plot import plot_boruta
from sparkfs.correlation.plot import plot_correlations
from sparkfs.sequential.plot import plot_search_history
from tests.plot_inputs import (
    create_boruta_inputs,
    create_correlation_inputs,
    create_names,
    create_search_history,
)

SPECIAL_NAMES = ["$x$", r"$\frac$", "<script>", "_hidden", "two\nlines", "long " * 40]


def create_figures(names):
    return [
        plot_correlations(*create_correlation_inputs(names)),
        plot_search_history(create_search_history(names), "areaUnderROC", 1),
        plot_boruta(*create_boruta_inputs(names)),
    ]


def test_axes_and_points_are_labeled():
    figures = create_figures(create_names(5))
    for axes in (figures[0].axes[0], *figures[1].axes, *figures[2].axes):
        assert axes.get_xlabel()
        assert axes.get_ylabel()
    names = {text.get_text() for text in figures[2].axes[1].texts}
    assert names == {"feature_0", "feature_1", "feature_2 +2"}


@pytest.mark.slow
@pytest.mark.parametrize("width", [1, 60, 500])
def test_tick_labels_do_not_overlap(width):
    for figure in create_figures(create_names(width)):
        FigureCanvasAgg(figure).draw()
        assert max(figure.get_size_inches()) < 12.5
        for axes in figure.axes:
            y_positions = sorted(tick.get_window_extent().y0 for tick in axes.get_yticklabels())
            assert (np.diff(y_positions) >= 8 * figure.dpi / 72).all()


def test_special_characters_in_names_are_escaped():
    import matplotlib

    for figure in create_figures(SPECIAL_NAMES):
        svg = io.StringIO()
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            figure.savefig(svg, format="svg")
        for name in ("$x$", r"$\frac$", "&lt;script&gt;", "_hidden", "two lines"):
            assert f"{name}</text>" in svg.getvalue()


def test_missing_matplotlib_names_the_extra():
    code = "import sys; sys.modules['matplotlib'] = None; import sparkfs.boruta.plot"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "extra `plot`" in error.splitlines()[-1]


def test_labels_keep_the_words_that_distinguish_long_names():
    names = [f"customer_transaction_amount_{n}d_rolling_window_mean" for n in (7, 30, 90)]
    for figure in create_figures(names):
        axes = figure.axes[0]
        labels = {tick.get_text() for tick in (*axes.get_xticklabels(), *axes.get_yticklabels())}
        assert all(any(f"{n}d" in label for label in labels) for n in (7, 30, 90))


@given(st.lists(st.text("aB1_ \né", max_size=14), unique=True))
def test_labels_are_distinct_and_short(names):
    labels = abbreviate_names(names, max_length=6)
    assert len(set(labels.values())) == len(names)
    assert all(len(re.sub(r" \(\d+\)$", "", label)) <= 6 for label in labels.values())
    assert all(labels[name] == name for name in names if re.fullmatch(r"\S{,6}", name))

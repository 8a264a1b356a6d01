"""A Model's HTML in a notebook."""

import io
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from sparkfs import SequentialFeatureSelectorModel
from sparkfs._base.notebook import render_model
from sparkfs._base.number_formats import format_number
from tests.fixtures.make import FIXTURE_DIRECTORY


def parse_tables(html):
    """Return each table as a frame of its cells' text."""
    return [
        pd.DataFrame(
            [[cell.text or "" for cell in row] for row in table.find("tbody")],
            columns=[cell.text for cell in table.iter("th")],
        )
        for table in ElementTree.parse(io.StringIO(html)).iter("table")
    ]


def test_a_wide_report_shows_the_selection_by_rank_and_collapses_the_rest():
    ranks = np.random.default_rng(0).permutation(2000) + 1
    report = pd.DataFrame({"feature": [f"<b>{rank}" for rank in ranks], "rank": ranks})
    report = report.assign(selected=ranks <= 3, reason="a & b", reasonCode="removed", score=np.nan)
    html = render_model("<title>", [], report)
    selected, dropped, collapsed = parse_tables(html)
    assert selected.to_numpy().tolist() == [[f"{n}", f"<b>{n}", "a & b"] for n in (1, 2, 3)]
    assert [*dropped["rank"], *collapsed["rank"]] == [str(n) for n in range(4, 504)]
    assert "The next 490 of 1,987 more" in html


def test_counts_are_integers_also_in_a_model_of_an_older_format(spark):
    path = FIXTURE_DIRECTORY / "format1" / "SequentialFeatureSelectorModel"
    model = SequentialFeatureSelectorModel.load(path)
    assert model.report().step.dtype == "Int64"
    selected, dropped = parse_tables(model._repr_html_())
    assert selected.step.tolist() == [str(n + 1) for n in range(len(model.selectedCols))]
    assert sorted(dropped.feature) == sorted(model.droppedCols)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (0.01201, "0.0120"),
        (0.99996, "0.99996"),
        (1.0, "1"),
        (12345.6, "12,346"),
        (np.inf, "inf"),
        (99.97, "100"),
    ],
)
def test_numbers_are_rounded(value, expected):
    assert format_number(value, 3) == expected


@pytest.mark.parametrize(
    ("value", "error", "expected"),
    [
        (0.21345, 0.01234, "0.21 ± 0.01"),
        (-0.0123, 0.002, "-0.012 ± 0.002"),
        (12345.6, 210.0, "12,346 ± 210"),
        (0.21345, np.nan, "0.213"),
    ],
)
def test_an_importance_has_the_precision_of_its_error(value, error, expected):
    report = pd.DataFrame({"selected": [True], "importance": value, "importanceError": error})
    (table,) = parse_tables(render_model("", [], report))
    assert table.to_numpy().tolist() == [[expected]]

import base64
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from pyspark.ml.param import Param, Params

import sparkfs
from sparkfs._data.value_counts import LabelSummary
from sparkfs.report import formatting, page, pipeline_summary
from sparkfs.report.holdout_scores import HeldOutScores

SCRIPT_TAG = '<script>alert("x")</script>'


class StageModel:
    """A stub with the Model attributes that the page uses."""

    numSetAside = 0
    _metric_name = "rmse"

    def __init__(self, rows, plot=Figure, **params):
        self._rows, self.plot, self._params = rows, plot, params

    def report(self):
        report = pd.DataFrame(self._rows)
        return report.assign(reasonCode=report.get("reasonCode", "unknown"))

    def isSet(self, param):
        return True

    def extractParamMap(self):
        return {Param(Params._dummy(), name, ""): value for name, value in self._params.items()}


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        if not data.isspace():
            self.texts.append(data)


def create_row(feature, selected, reason="Because.", **statistics):
    return {"feature": feature, "selected": selected, "reason": reason, **statistics}


def create_stages():
    first = [
        create_row("a", True, missing=0.25, vif=1.5),
        create_row("b", False, "A copy of a.", missing=0.0001, correlation=0.987654),
        create_row("c", True, missing=0.0),
        create_row("d", True, missing=0.0),
    ]
    second = [
        create_row("a", True, "Confirmed.", likelyLeak=True, hits=9, rank=2),
        create_row("c", False, "Noise.", likelyLeak=False, hits=0, rank=3),
        create_row("d", True, "Confirmed.", likelyLeak=False, hits=9, rank=1),
    ]
    return [StageModel(first, threshold=0.9), StageModel(second, estimator=StageModel([], depth=3))]


def render_html(models, **fields):
    return page.render_page(
        page.ReportData(models, pipeline_summary.merge_reports(models), **fields)
    )


def create_label(counts, is_categorical=True):
    values = pd.Index(list(counts), dtype=object if is_categorical else float)
    by_value = pd.Series(counts.values(), values)
    return LabelSummary("y", by_value, sum(counts.values()), 0, is_categorical, 0.0, 2.5, 9.0)


def create_scores(selected_score=0.79, margin=0.02):
    return HeldOutScores("areaUnderROC", 0.8, selected_score, margin, 800, 200)


def test_a_candidate_has_the_last_decision_and_the_statistics_of_all_stages():
    decisions = pipeline_summary.merge_reports(create_stages())
    assert list(decisions.index) == ["a", "b", "c", "d"]
    assert decisions.selected.tolist() == [True, False, False, True]
    assert decisions.reason.tolist() == ["Confirmed.", "A copy of a.", "Noise.", "Confirmed."]
    assert decisions.loc["a", ["missing", "vif", "hits"]].tolist() == [0.25, 1.5, 9]


def test_the_last_stage_that_ranks_decides_and_earlier_ones_break_its_ties():
    def get_ranking(*models):
        return "".join(
            pipeline_summary.get_selected_features(pipeline_summary.merge_reports(models)).index
        )

    def create_stage(**statistics):
        return StageModel({"feature": list("abc"), "selected": True, "reason": "", **statistics})

    assert get_ranking(create_stage()) == "abc"
    assert get_ranking(create_stage(rank=[3, 1, 2]), create_stage(vif=[1, 2, 3])) == "bca"
    assert (
        get_ranking(create_stage(importance=[0.1, 0.2, 0.3]), create_stage(frequency=[1, 0.6, 1]))
        == "cab"
    )


def test_a_leak_precedes_the_summary_the_label_and_the_reasons():
    labels = {"Training": create_label({"no": 600, "yes": 200}), "Test": create_label({"no": 200})}
    run_info = {"Input": "x.csv", "Filter": None}
    texts = ParsedPage(
        render_html(
            create_stages(), label_summaries=labels, scores=create_scores(), run_info=run_info
        )
    ).texts
    expected = [
        "Likely leak: ",
        "2 of 4",
        "0.8000",
        "0.7900",
        formatting.SHADOW_DESCRIPTION,
        "d",
        "25%",
    ]
    expected += ["1.5", "The label: y", "75%", "Association", "<0.1%", "0.988", "A copy of a."]
    expected += ["Noise.", "Settings: estimator = StageModel(depth = 3)", "x.csv"]
    assert sorted(expected, key=texts.index) == expected
    assert texts.count(formatting.SHADOW_DESCRIPTION) == 1
    assert not {"Filter", "nan", "None"} & set(texts)


@pytest.mark.parametrize(("code", "expected"), [("added", ["rmse"]), ("notEvaluated", [])])
def test_a_metric_is_explained_only_if_a_reason_code_reports_a_score(code, expected):
    html = render_html(
        [StageModel([create_row("a", True, "Its logLoss is low.", reasonCode=code)])]
    )
    assert [
        name for name in formatting.METRIC_DESCRIPTIONS if f"reasons, {name}" in html
    ] == expected
    assert "reasonCode" not in html


def test_dropped_columns_are_grouped_by_the_last_stage_and_its_own_substage():
    substages = {"a": "elimination", "b": "elimination", "c": "boruta", "d": "quality"}
    first = [create_row(name, name == "a", stage=stage) for name, stage in substages.items()]
    texts = ParsedPage(render_html([StageModel(first), StageModel([create_row("a", False)])])).texts
    assert [text for text in texts if text.startswith("By stage") or text in substages] == [
        *("By stage 1, Stage, quality checks: 1 column", "d"),
        *("By stage 1, Stage, relevance test: 1 column", "c"),
        *("By stage 1, Stage, recursive elimination: 1 column", "b"),
        *("By stage 2, Stage: 1 column", "a"),
    ]


def test_the_page_is_self_contained_and_has_no_collapsed_content():
    parsed = ParsedPage(render_html(create_stages()))
    assert not {"script", "link", "details"} & parsed.tags
    assert len(parsed.links) == 2
    for link in parsed.links:
        assert base64.b64decode(link.removeprefix("data:image/png;base64,")).startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("selected_score", "margin", "expected"),
    [
        (
            0.79,
            0.02,
            "not significant: with 95% confidence, the selection scores between 0.0300 worse",
        ),
        (0.75, 0.02, "scores worse, by 0.0300 to 0.0700"),
        (0.85, 0.02, "scores better, by 0.0300 to 0.0700"),
        (0.80, 0.0, "the same"),
        (0.50, float("inf"), "too few"),
    ],
)
def test_the_conclusion_matches_the_confidence_interval(selected_score, margin, expected):
    assert expected in formatting.format_conclusion(create_scores(selected_score, margin))


def test_a_lower_loss_is_better_and_has_four_significant_digits():
    scores = HeldOutScores("rmse", 1234.56, 1200.1, 10.2, 800, 200, sign=-1)
    assert "scores better, by 24 to 45 " in formatting.format_conclusion(scores)


def test_the_score_of_a_built_in_model_says_how_to_score_another():
    scores, hint = create_scores(0.8, 0.01), "To score yours, set estimator"
    assert hint in formatting.describe_method(scores)
    assert hint not in formatting.describe_method(replace(scores, stages=(Params(), None)))


def test_importances_of_the_last_stage_are_rounded_to_their_error_and_drawn():
    first = [create_row(name, True, importance=70.0) for name in "abc"]
    second = [
        create_row("a", True, importance=0.081234, importanceError=0.01),
        create_row("b", True, importance=0.0206, importanceError=0.0012),
        create_row("c", True, importance=np.nan, importanceError=np.nan),
    ]
    html = render_html([StageModel(first), StageModel(second)])
    texts = ParsedPage(html).texts
    assert texts[texts.index("a") : texts.index("c") + 2] == [
        *("a", "0.081", "0.010", "Because.", "2", "b", "0.021", "0.001", "Because.", "3"),
        *("c", "Because."),
    ]
    # The scale ends at a's upper bound, 0.091234. Its lower bound is at 1 + 98 * 0.781.
    assert html.count('class="error"') == 2
    assert 'class="error" d="M77.5 4v6m0-3H99.0' in html


def test_a_dropped_importance_is_drawn_on_the_scale_of_its_stage():
    rows = [create_row("a", True, importance=0.1), create_row("b", False, importance=0.001)]
    html = render_html([StageModel(rows)])
    assert re.findall(r'class="value" d="M1.0 2H([\d.]+)', html) == ["99.0", "2.0"]


def test_a_numeric_label_shows_its_quartiles_and_zeros():
    amounts = create_label({0.0: 40, 2.0: 30, 5.0: 20, 9.0: 10}, is_categorical=False)
    texts = ParsedPage(render_html(create_stages(), label_summaries={"Training": amounts})).texts
    index = texts.index("Training")
    assert texts[index + 1 : index + 9] == ["100", "2.5", "0", "0", "2", "5", "9", "40%"]


def test_rare_classes_are_pooled_in_one_row():
    texts = ParsedPage(
        render_html(
            create_stages(),
            label_summaries={"Training": create_label(dict(enumerate(range(1, 101))))},
        )
    ).texts
    assert texts[texts.index("81 other classes") + 1] == f"{sum(range(82)):,}"


def test_page_size_is_bounded_for_262144_slots():
    slot = np.arange(2**18)
    rows = {"feature": [f"words_{i}" for i in slot], "selected": slot < 9000}
    html = render_html([StageModel(rows | {"reason": np.where(slot < 9000, "Kept.", "Constant.")})])
    assert len(html) < 300_000
    assert "and 253,141 more</strong>. Constant." in html
    assert "words_1999<" in html


def test_user_text_is_escaped():
    rows = [create_row(SCRIPT_TAG, True, SCRIPT_TAG, likelyLeak=True, **{SCRIPT_TAG: SCRIPT_TAG})]
    labels = {"Training": replace(create_label({SCRIPT_TAG: 2, "\udcff": 1}), name=SCRIPT_TAG)}
    fields = {
        "label_summaries": labels,
        "run_info": {"Input": SCRIPT_TAG},
        "extra_warnings": [SCRIPT_TAG],
    }
    parsed = ParsedPage(
        render_html([StageModel(rows, keepCols=[SCRIPT_TAG])], **fields).encode().decode()
    )
    assert "script" not in parsed.tags
    assert "".join(parsed.texts).count(SCRIPT_TAG) == 12


def test_the_template_loads_from_a_zip_archive(tmp_path):
    root = Path(sparkfs.__file__).parents[1]
    archive = shutil.make_archive(tmp_path / "sparkfs", "zip", root, "sparkfs")
    script = f"""if True:
        import sys
        sys.path.insert(0, {archive!r})
        from sparkfs.report import page
        from tests.report.test_page import StageModel, render_html, create_row

        print(page.__file__, render_html([StageModel([create_row("a", True)])]))
    """
    output = subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True)
    assert output.startswith(archive)
    assert "<strong>1 of 1</strong>" in output


def test_a_plot_that_cannot_be_drawn_is_explained():
    def raise_import_error():
        raise ImportError("Plots need matplotlib.")

    parsed = ParsedPage(render_html([StageModel([create_row("a", True)], raise_import_error)]))
    assert "No plot. Plots need matplotlib." in parsed.texts
    assert "img" not in parsed.tags

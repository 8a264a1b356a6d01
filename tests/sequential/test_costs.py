"""featureCosts and budget, through the selectors."""

import itertools

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.regression import LinearRegression
from sklearn import linear_model, model_selection

from sparkfs import AutoSelector, SequentialFeatureSelector, StabilitySelector, writeReport
from sparkfs.job.config import parse_job
from sparkfs.job.stages import create_selectors
from tests.tables import assemble_vector, count_jobs, to_spark

COSTS = {"bureau": 10, "web": 4, "crm": 3, "proxy": 2, "noise": 0}
GROUPS = {"bureau": ["b1", "b2"], "web": ["w1", "w2"]}


@pytest.fixture(scope="module")
def table():
    """``proxy`` is a noisy copy of the signal in ``bureau``, which is the best and costliest."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        rng.normal(size=(3000, 6)), columns=["b1", "b2", "w1", "w2", "crm", "noise"]
    )
    label = 2 * (table.b1 + table.b2) + table.w1 + table.w2 + 0.8 * table.crm
    return table.assign(
        proxy=table.b1 + table.b2 + rng.normal(size=len(table)),
        label=label + rng.normal(size=len(table)),
        crm_copy=table.crm + 0.01 * rng.normal(size=len(table)),
        fold=table.index % 3,
    )


@pytest.fixture(scope="module")
def data(spark, table):
    frame = to_spark(spark, table)
    for name, columns in GROUPS.items():
        frame = assemble_vector(frame, columns, name)
    return frame


def create_selector(**params):
    defaults = {"inputCols": list(COSTS), "featureCosts": COSTS, "foldCol": "fold"}
    return SequentialFeatureSelector(
        estimator=LinearRegression(), evaluator=RegressionEvaluator(), **defaults | params
    )


def compute_rmse(table, names):
    columns = [column for name in names for column in GROUPS.get(name, [name])]
    return -model_selection.cross_val_score(
        linear_model.LinearRegression(),
        table[columns].assign(constant=1.0),
        table.label,
        cv=model_selection.PredefinedSplit(table.fold),
        scoring="neg_root_mean_squared_error",
    ).mean()


@pytest.fixture(scope="module")
def model(data):
    return create_selector(budget=9).fit(data)


@pytest.mark.connect
def test_the_selection_is_the_best_affordable_set(table, model):
    subsets = [s for n in (1, 2, 3) for s in itertools.combinations(list(COSTS)[:-1], n)]
    affordable_subsets = [s for s in subsets if sum(map(COSTS.get, s)) <= 9]
    expected = min(affordable_subsets, key=lambda subset: compute_rmse(table, subset))
    assert model.selectedCols == list(expected) == ["web", "crm", "proxy"]


def test_the_history_gives_the_cost_and_score_of_each_step(table, model):
    history, names = model.history, set()
    for row in history.itertuples():
        names = set(row.feature.split(", ")) if row.action == "start" else names ^ {row.feature}
        assert row.cost == sum(map(COSTS.get, names))
        assert row.score == pytest.approx(compute_rmse(table, names))
    assert (names, history["step"].iloc[-1]) == (set(model.selectedCols), model.selectedStep)
    assert history["cost"].max() > 9


def test_the_report_gives_the_score_with_one_more_candidate(table, model):
    report = model.report().set_index("feature")
    assert report["cost"].to_dict() == COSTS
    for name in model.droppedCols:
        expected = compute_rmse(table, [*model.selectedCols, name])
        assert report["scoreIfAdded"][name] == pytest.approx(expected)
    assert report["reasonCode"][["bureau", "proxy"]].tolist() == ["overBudget", "added"]
    assert set(report.index[report["rank"] <= 3]) == set(model.selectedCols)


def test_the_plot_and_the_page_show_score_against_cost(model, tmp_path):
    lines = {line.get_label(): line for line in model.plot().axes[0].lines}
    assert list(lines["step"].get_xdata()) == model.history["cost"].tolist()
    assert list(lines["selected + bureau"].get_xdata()) == [19]
    assert list(lines["budget: 9"].get_xdata()) == [9, 9]
    assert (np.diff(lines["best found"].get_ydata()) <= 0).all()
    writeReport(model, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "The selection costs 9 of a budget of 9." in page
    assert "score if added" in page


@pytest.mark.connect
def test_a_saved_model_keeps_its_costs(model, tmp_path):
    model.save(str(tmp_path / "model"))
    loaded_model = type(model).load(str(tmp_path / "model")).copy()
    assert (loaded_model.getFeatureCosts(), loaded_model.getBudget()) == (COSTS, 9)
    pd.testing.assert_frame_equal(loaded_model.history, model.history)
    pd.testing.assert_frame_equal(loaded_model.report(), model.report())
    assert len(loaded_model.plot().axes[0].lines) == len(model.plot().axes[0].lines)


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"direction": "backward", "floating": True}, ["web", "crm", "proxy"]),
        ({"direction": "ranked"}, ["web", "crm", "proxy"]),
        ({"direction": "recursive", "minImprovement": -0.01}, ["web", "crm", "proxy"]),
        ({"numFeatures": 2}, ["web", "proxy"]),
        ({"keepCols": ["crm"], "budget": 7}, ["crm", "proxy"]),
        ({"featureCosts": None, "budget": 2}, ["bureau", "web"]),
        ({"budget": 1000}, ["bureau", "web", "crm"]),
    ],
)
def test_the_budget_combines_with_other_params(data, params, expected):
    assert create_selector(**{"budget": 9} | params).fit(data).selectedCols == expected


def test_racing_does_not_eliminate_a_cheap_candidate(data, small_samples, caplog):
    selector = create_selector(budget=9).setEvaluator(RegressionEvaluator(metricName="mae"))
    with caplog.at_level("INFO", "sparkfs"):
        assert selector.fit(data).selectedCols == ["web", "crm", "proxy"]
    assert "Racing on samples" in caplog.text


@pytest.mark.parametrize(("costly", "cheap"), [("crm", "crm_copy"), ("crm_copy", "crm")])
def test_costs_alone_select_the_cheaper_of_two_equivalent_slots(data, costly, cheap):
    selector = create_selector(inputCols=None, featureCosts={costly: 5})
    model = selector.fit(assemble_vector(data, ["b1", "b2", "w1", "crm", "crm_copy"]))
    assert model.selectedCols == ["b1", "b2", "w1", cheap]


def test_auto_selector_respects_the_budget(data):
    """``bureau`` is a Vector, and ``web`` is a group with a constant column."""
    selector = AutoSelector(
        inputCols=["zero", "w1", "bureau", "crm", "proxy", "noise", "w2"],
        featureGroups={"web": ["w?", "zero"]},
        featureCosts=COSTS,
        budget=9,
        holdoutFraction=0.2,
    )
    model = selector.fit(data.selectExpr("*", "0 AS zero").drop("web"))
    assert model.selectedCols == ["w1", "crm", "proxy", "w2"]
    report = model.report().set_index("feature")
    assert report["cost"].tolist() == [4, 4, 10, 3, 2, 0, 4]
    assert report["reasonCode"]["bureau"] == "overBudget"
    assert report["scoreIfAdded"]["bureau"] < model.history["score"].iloc[-1]
    assert model.scores["selected"] == pytest.approx(model.history["score"].iloc[-1], rel=0.1)
    assert model.plot().axes[0].get_xlabel() == "total cost"


def test_auto_selector_selects_the_affordable_one_of_two_duplicates(data):
    selector = AutoSelector(inputCols=["b1", "b1_copy"], featureCosts={"b1": 5}, budget=2)
    assert selector.fit(data.selectExpr("*", "b1 AS b1_copy")).selectedCols == ["b1_copy"]


def test_feature_groups_cost_the_same_as_vectors(data, model):
    params = {"inputCols": ["b?", "w?", "crm", "proxy", "noise"], "featureGroups": GROUPS}
    selector, columns = create_selector(budget=9, **params), data.drop(*GROUPS)
    grouped_model = selector.fit(columns)
    assert (grouped_model.selectedGroups, grouped_model.droppedGroups) == (["web"], ["bureau"])
    pd.testing.assert_frame_equal(grouped_model.history, model.history)
    with pytest.raises(ValueError, match="less than the cost of keepCols, 10\\."):
        selector.setKeepCols(["b1", "b2"]).validate(columns.schema)
    with pytest.raises(ValueError, match="'w1', which is in the group 'web'"):
        selector.setFeatureCosts({"w1": 2}).validate(columns.schema)


def test_each_subsample_of_stability_selector_respects_the_budget(data):
    inner_selector = create_selector(inputCols=None, budget=6, minImprovement=0.01)
    selector = StabilitySelector(inputCols=list(COSTS), selector=inner_selector, numSamples=2)
    history = selector.fit(data).history
    assert history["feature"].map(COSTS).groupby(history["sample"]).sum().tolist() == [6, 6]


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (
            {"featureCosts": {"burea": 2}},
            "'burea', which is not a candidate.*Did you mean 'bureau'",
        ),
        ({"featureCosts": {"web": 2, "WEB": 3}}, "names 'web' twice"),
        ({"inputCols": ["w?"], "featureCosts": {"w1": 3, "w2": 2}, "budget": 1}, "'w2', costs 2"),
        ({"keepCols": ["web", "CRM"], "budget": 6}, "less than the cost of keepCols, 7"),
    ],
)
def test_invalid_costs_are_rejected_before_any_job(spark, data, params, message):
    params = {"inputCols": list(COSTS), "featureCosts": COSTS} | params
    stability_selector = StabilitySelector(
        inputCols=params["inputCols"], selector=create_selector(**params)
    )

    def fit_selectors():
        for selector in (create_selector(**params), AutoSelector(**params), stability_selector):
            with pytest.raises(ValueError, match=message):
                selector.fit(data)

    assert count_jobs(spark, fit_selectors) == 0


@pytest.mark.parametrize("cost", [-1, float("nan"), float("inf"), "2", True, {"age": 2}])
def test_an_invalid_cost_is_rejected_where_it_is_set(cost):
    with pytest.raises((TypeError, ValueError), match=r"featureCosts\['web'\] must be a finite"):
        AutoSelector(featureCosts={"web": cost})


def test_an_unknown_name_is_a_warning_if_columns_may_be_missing(data):
    selector = create_selector(
        inputCols=["crm", "absent"],
        featureCosts={"absent": 2, "typo": 3},
        allowMissingColumns=True,
        minImprovement=0,
    )
    with pytest.warns(UserWarning, match="featureCosts names 'typo', which"):
        assert selector.fit(data).selectedCols == ["crm"]


def test_costs_are_set_from_a_toml_table(spark):
    text = """
        input = { path = "data", label = "label" }
        output = { path = "result" }
        [[stages]]
        type = "AutoSelector"
        budget = 9
        [stages.featureCosts]
        web = 4
        "profile.age" = 0.5
    """
    (selector,) = create_selectors(parse_job(text, "job.toml"))
    assert (selector.getFeatureCosts(), selector.getBudget()) == ({"web": 4, "profile.age": 0.5}, 9)

"""MRMRSelector on real Spark, against numpy, pandas, scipy and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats.contingency import association
from sklearn.feature_selection import f_classif, f_regression

from sparkfs import CorrelationFilter, MRMRSelector, MRMRSelectorModel, StabilitySelector
from tests.tables import assemble_vector, count_jobs, to_spark

pytestmark = pytest.mark.connect

STATISTICS = ["rank", "relevance", "redundancy", "score"]


def list_candidates(table):
    return [name for name in table.columns if name not in ("label", "w")]


def fit_report(spark, table, partition_count=None, **params):
    selector = MRMRSelector(inputCols=list_candidates(table), **params)
    return selector.fit(to_spark(spark, table, partition_count)).report().set_index("feature")


def get_selection_order(report):
    return report[report.selected].sort_values("rank").index.tolist()


def compute_reference(table, relevance, feature_count, required=()):
    """Return the score of each selected column, in step order."""
    correlations = table[relevance.index].corr().abs()
    selected = {}
    while len(selected) < feature_count:
        redundancy = correlations[list(selected)].mean(axis=1).clip(len(table) ** -0.5).fillna(1)
        scores = (relevance / redundancy).drop(list(selected))
        name = required[len(selected)] if len(selected) < len(required) else scores.idxmax()
        selected[name] = scores[name]
    return pd.Series(selected)


def create_numeric_table(row_count=600, seed=0):
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(row_count, 4))
    x = factors @ rng.normal(size=(4, 12)) + rng.normal(size=(row_count, 12))
    label = factors @ [3, 2, 1, 1] + rng.normal(size=row_count)
    return pd.DataFrame(x).add_prefix("x").assign(label=label)


def create_mixed_table(row_count=1000):
    rng = np.random.default_rng(1)
    strong, weak, noise = rng.normal(size=(3, row_count))
    codes, rows = rng.integers(30, size=row_count), np.arange(row_count)
    label = 2 * strong + 0.6 * weak + 1.5 * np.sin(codes) + noise
    columns = {
        "constant": 1.0,
        "empty": np.nan,
        "key": [f"k{i}" for i in rows],
        "nearly_empty": np.where(rows < 8, label, np.nan),
        **{f"zip{j}": [f"z{i}" for i in rng.integers(150, size=row_count)] for j in range(6)},
        "strong": strong,
        "negated": 1 - 2 * strong,
        "city": [f"c{code}" for code in codes],
        "city_name": [f"n{29 - code}" for code in codes],
        "weak": weak,
        "label": label,
    }
    return pd.DataFrame(columns)


@pytest.mark.parametrize("class_count", [None, 2, 4])
def test_order_and_scores_match_the_reference(spark, class_count):
    table = create_numeric_table()
    x, row_count = table.drop(columns="label"), len(table)
    if class_count:
        table["label"] = pd.qcut(table.label, class_count, labels=False)
    if class_count == 4:
        relevance = (f_classif(x, table.label)[0] - 1).clip(0) * 3 / (row_count - 1)
    else:
        relevance = f_regression(x, table.label)[0] / (row_count - 2)
    expected = compute_reference(table, pd.Series(relevance, x.columns), 8)

    report = fit_report(spark, table, numFeatures=8)
    assert get_selection_order(report) == expected.index.tolist()
    np.testing.assert_allclose(report.score[expected.index], expected)
    np.testing.assert_allclose(report.relevance, relevance)
    np.testing.assert_allclose(report.score, report.relevance / report.redundancy.fillna(1))
    assert report.sort_values("rank").score[8:].is_monotonic_decreasing
    assert report.sort_values("rank").reasonCode.tolist() == ["highScore"] * 8 + ["lowScore"] * 4


def test_missing_values_and_keep_cols_match_the_reference(spark):
    table, rng = create_numeric_table(), np.random.default_rng(2)
    x = table.drop(columns="label").mask(rng.random((600, 12)) < np.linspace(0, 0.6, 12))
    r2 = x.corrwith(table.label) ** 2 * x.notna().mean()
    expected = compute_reference(x, r2 / (1 - r2), 6, required=["x11"])
    report = fit_report(spark, x.assign(label=table.label), numFeatures=6, keepCols=["x11"])
    assert get_selection_order(report) == expected.index.tolist()
    np.testing.assert_allclose(report.score[expected.index], expected)


def test_a_weight_counts_as_copies_of_the_row(spark):
    table = create_numeric_table().assign(w=lambda t: np.where(t.x0 > 0, 4, 1))
    table["level"] = np.where(table.label > 0, "high", "low")
    table.loc[table.x0 > 1, ["x1", "level"]] = None
    weighted = fit_report(spark, table, numFeatures=4, weightCol="w")
    expanded = fit_report(spark, table.loc[table.index.repeat(table.w)], numFeatures=4)
    np.testing.assert_allclose(weighted.relevance[:12], expanded.relevance[:12])
    # The bias correction of a categorical column counts rows.
    assert weighted.relevance["level"] == pytest.approx(expanded.relevance["level"], rel=0.01)


@pytest.mark.parametrize(
    "convert_label",
    [
        lambda y: y,
        lambda y: y > 0,
        lambda y: np.where(y > 0, "yes", "no"),
        lambda y: pd.qcut(y, 3, labels=list("abc")).astype(str),
    ],
    ids=["continuous", "boolean", "two strings", "three strings"],
)
def test_ids_duplicates_and_high_cardinality_noise_are_not_favored(spark, convert_label):
    table = create_mixed_table()
    report = fit_report(spark, table.assign(label=convert_label(table.label)), numFeatures=3)
    assert report.index[report.selected].tolist() == ["strong", "city", "weak"]
    assert report.relevance.filter(like="zip").max() < report.relevance["weak"] / 2


@pytest.fixture(scope="module")
def unlimited_model(spark):
    table = create_mixed_table()
    return MRMRSelector(inputCols=list_candidates(table)).fit(to_spark(spark, table))


def test_unusable_columns_are_dropped_even_below_num_features(unlimited_model):
    dropped_rows = unlimited_model.report().set_index("feature").query("not selected")
    assert dropped_rows.reasonCode.to_dict() == {
        "constant": "constant",
        "empty": "empty",
        "key": "undefinedRelevance",
        "negated": "duplicate",
        "city_name": "duplicate",
    }
    assert "'strong'" in dropped_rows.reason["negated"]
    assert dropped_rows.score.isna().all()


def test_save_load_and_plot(unlimited_model, tmp_path):
    unlimited_model.save(str(tmp_path / "model"))
    loaded = MRMRSelectorModel.load(str(tmp_path / "model"))
    pd.testing.assert_frame_equal(loaded.report(), unlimited_model.report())
    rows, panels = loaded.report().sort_values("rank"), loaded.plot().axes
    assert [label.get_text() for label in panels[0].get_yticklabels()] == rows.feature.tolist()
    for axes, name in zip(panels, STATISTICS[1:], strict=True):
        assert [bar.get_width() for bar in axes.patches] == rows[name].fillna(0).tolist()


def test_a_coarser_or_less_complete_column_is_redundant_but_no_duplicate(spark):
    rng = np.random.default_rng(3)
    codes, x = rng.integers(12, size=2000), rng.normal(size=2000)
    table = pd.DataFrame({"city": codes, "state": codes // 4}).map("c{}".format)
    table = table.assign(x=x, partial=np.where(x < 1, x, np.nan), label=codes // 4 + x)
    by_state = fit_report(spark, table, numFeatures=1, keepCols=["state"])
    expected = association(pd.crosstab(table.city, table.state))
    assert by_state.redundancy["city"] == pytest.approx(expected, abs=0.01)
    by_partial = fit_report(spark, table, keepCols=["partial", "state"])
    assert by_partial.selected.all()


def test_a_copy_of_the_label_ranks_first_with_a_finite_score(spark):
    report = fit_report(spark, create_numeric_table().assign(leak=lambda t: t.label), numFeatures=2)
    assert report["rank"]["leak"] == 1
    assert np.isfinite(report.score).all()


def test_vector_slots_rank_as_columns(spark):
    table = create_numeric_table()
    frame = assemble_vector(to_spark(spark, table), list_candidates(table))
    actual = MRMRSelector(numFeatures=5).fit(frame).report().set_index("feature")
    pd.testing.assert_frame_equal(actual, fit_report(spark, table, numFeatures=5))


@pytest.mark.slow
@pytest.mark.classic
@pytest.mark.usefixtures("on_executors")
def test_executors_give_the_same_report_in_the_jobs_of_correlation_filter(spark, unlimited_model):
    table = create_mixed_table()
    frame, names = to_spark(spark, table.sample(frac=1, random_state=0), 5), list_candidates(table)
    models, correlation_filter = [], CorrelationFilter(inputCols=names, keep="label")
    job_count = count_jobs(spark, lambda: models.append(MRMRSelector(inputCols=names).fit(frame)))
    assert job_count == count_jobs(spark, lambda: correlation_filter.fit(frame))
    pd.testing.assert_frame_equal(models[0].report(), unlimited_model.report())


def test_stability_selector_can_repeat_it(spark):
    table = create_mixed_table()
    selector = StabilitySelector(
        inputCols=list_candidates(table), selector=MRMRSelector(numFeatures=3), numSamples=2
    )
    assert selector.fit(to_spark(spark, table)).selectedCols == ["strong", "city", "weak"]


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"inputCols": ["x0", "x1"], "keepCols": ["x0", "x1"]}, "numFeatures=1 includes keepCols"),
        ({"inputCols": [f"x{j}" for j in range(10_001)]}, "MRMRSelector supports at most 10,000"),
    ],
)
def test_invalid_params_are_rejected_from_the_schema(spark, params, message):
    with pytest.raises(ValueError, match=message):
        MRMRSelector(numFeatures=1, **params).validate(spark.range(1).schema)


@pytest.mark.parametrize("required_names", [None, ["embedding"], ["embedding", "weak"]])
def test_num_features_counts_an_array_as_one_candidate(spark, required_names):
    data = spark.range(400).selectExpr(*(f"randn({100 * i}) AS x{i}" for i in range(5)))
    data = data.selectExpr(
        "array(x0, x1, x2) AS embedding", "x3 AS weak", "x4 AS noise", "x0 + x1 + x2 + x3 / 2 label"
    )
    selector = MRMRSelector(inputCols=data.columns[:-1], numFeatures=2, keepCols=required_names)
    model = selector.fit(data)
    assert model.selectedCols == ["embedding", "weak"]
    for row in model.report().itertuples():
        assert row.reasonCode == "keepCols" or f"rank {row.rank} of 3 " in row.reason

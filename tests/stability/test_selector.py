"""StabilitySelector: its subsamples, and its result against separate fits on them."""

import logging
import warnings

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.regression import LinearRegression
from pyspark.sql import functions as F

from sparkfs import (
    BorutaSelector,
    CorrelationFilter,
    QualityFilter,
    SequentialFeatureSelector,
    StabilitySelector,
)
from sparkfs._data.batch import Batch
from sparkfs._data.input_spec import InputSpec
from sparkfs._data.schema import Candidate
from sparkfs._data.table import Table
from sparkfs._log import deduplicate_warnings, logger, warn
from sparkfs.stability.subsampling import draw_subsamples
from tests.tables import CANDIDATES, create_signal_table, to_spark


def create_forward_selector(**params):
    estimator_params = {"estimator": LinearRegression(labelCol="y")}
    return SequentialFeatureSelector(
        **estimator_params, evaluator=RegressionEvaluator(labelCol="y"), **params
    )


def draw_halves(fit_context, table, sample_count, seed=0, **roles):
    """Return the rows of each half, identified by the column ``a``."""
    columns = [Candidate("a", "number")]
    full_table = Table(
        fit_context, InputSpec(to_spark(fit_context.spark, table, 3), columns, columns, roles)
    )
    parts = (
        full_table.filter_rows(half, fit_context).batches
        for half in draw_subsamples(full_table, sample_count, seed)
    )
    values = (Batch.concatenate([batch for _, batch in part.collect()]).values for part in parts)
    return [table.drop_duplicates("a").set_index("a").loc[np.sort(a[:, 0])] for a in values]


@pytest.mark.usefixtures("on_both_paths")
def test_halves_are_complementary_and_stratified(fit_context):
    table = create_signal_table().assign(label=lambda t: np.where(t.id < 6, "rare", "common"))
    halves = draw_halves(fit_context, table, 4, label="label")
    for first, second in (halves[:2], halves[2:]):
        assert sorted([*first.id, *second.id]) == list(range(400))
    assert [half.label.value_counts().tolist() for half in halves] == [[197, 3]] * 4
    assert 70 < len(set(halves[0].id) & set(halves[2].id)) < 130


def test_groups_and_duplicates_are_not_split(fit_context):
    table = create_signal_table().assign(shop=lambda t: t.id % 20)
    for half in draw_halves(fit_context, table, 3, label="label", group="shop"):
        assert half.shop.value_counts().tolist() == [20] * 10
    oversampled = pd.concat([table, *[table[table.id < 100]] * 2])
    for half in draw_halves(fit_context, oversampled, 3, label="y"):
        assert half.id.nunique() == 200
        assert set(half.id[half.id < 100].value_counts()) == {3}


def test_subsample_keeps_duplicate_weights_when_class_order_changes(fit_context):
    table = create_signal_table().assign(label=lambda t: np.where(t.id < 100, "copied", "plain"))
    table = pd.concat([table, table[table.id < 100]])
    columns = [Candidate("id", "number"), Candidate("a", "number")]
    input_spec = InputSpec(to_spark(fit_context.spark, table), columns, columns, {"label": "label"})
    full_table = Table(fit_context, input_spec)

    def undersample_plain(batch):
        return (batch.label == 1) | (batch.keys % 4 == 0)

    part = full_table.filter_rows(undersample_plain, fit_context)
    assert part.levels["label"].values == full_table.levels["label"].values[::-1]
    observed = part.duplicate_model.to_weighted_rows(part.sample)
    np.testing.assert_array_equal(observed.weights, 1 + (observed.values[:, 0] < 100))


def test_the_seed_draws_other_halves(fit_context):
    first, second = (
        draw_halves(fit_context, create_signal_table(), 1, seed)[0] for seed in (0, -1)
    )
    assert 70 < len(set(first.id) & set(second.id)) < 130


def test_each_half_matches_a_separate_fit_on_its_rows(spark):
    table = create_signal_table(60).assign(shop=lambda t: t.id // 30)
    table["copy"] = np.where(table.shop, table["copy"], table.noise1**2)
    data, nested = to_spark(spark, table), CorrelationFilter(inputCols=["gone"], threshold=0.8)
    model = StabilitySelector(inputCols=CANDIDATES, selector=nested, groupCol="shop", numSamples=4)
    model = model.fit(data)
    selections = [
        nested.copy().setInputCols(CANDIDATES).fit(data.where(f"shop = {shop}")).selectedCols
        for shop in (0, 1)
    ]
    assert selections[0] != selections[1]
    assert sorted(model.history.groupby("sample").feature.agg(list)) == sorted(selections * 2)
    expected = [
        np.mean([name in expected_columns for expected_columns in selections])
        for name in CANDIDATES
    ]
    assert model.report().frequency.tolist() == expected
    assert nested.getInputCols() == ["gone"]


def test_noise_selected_to_fill_num_features_is_unstable(spark):
    noise = pd.DataFrame(np.random.default_rng(1).normal(size=(400, 12))).add_prefix("n")
    data = to_spark(spark, create_signal_table().join(noise))
    selector = StabilitySelector(
        inputCols=[*noise, "b", "a"], selector=create_forward_selector(numFeatures=3)
    )
    report = selector.fit(data).report().set_index("feature")
    assert report.frequency[report.selected].to_dict() == {"a": 1, "b": 1}
    assert report.frequency.sum() == pytest.approx(3)
    assert report.sort_values("rank").frequency.is_monotonic_decreasing
    assert report.reason["a"] == "Selected in 20 of 20 subsamples (minimum 60%)."


@pytest.mark.classic
@pytest.mark.usefixtures("on_both_paths")
def test_the_input_is_read_once(spark):
    read_count = spark.sparkContext.accumulator(0)
    count_read = F.udf(lambda x: read_count.add(1) or x, "double")
    data = to_spark(spark, create_signal_table()).withColumn("a", count_read("a"))
    selector = StabilitySelector(inputCols=CANDIDATES, selector=CorrelationFilter(), numSamples=3)
    assert (selector.fit(data).droppedCols, read_count.value) == (["copy"], 400)


@pytest.mark.slow
@pytest.mark.usefixtures("on_both_paths")
@pytest.mark.parametrize("nested", ["mllib", "label", "quality"])
def test_any_selector_can_be_nested(spark, nested):
    selector, expected_columns = {
        "mllib": (create_forward_selector(engine="spark", numFeatures=1, numFolds=1), ["a"]),
        "label": (CorrelationFilter(keep="label", labelCol="y", method="spearman"), ["a"]),
        "quality": (QualityFilter(labelCol="label", timeCol="id", maxPsi=9), ["copy", "a"]),
    }[nested]
    stable = StabilitySelector(inputCols=["copy", "a"], selector=selector, numSamples=2)
    assert stable.fit(to_spark(spark, create_signal_table(700))).selectedCols == expected_columns


@pytest.mark.usefixtures("on_both_paths")
@pytest.mark.parametrize("param", ["validationIndicatorCol", "timeCol"])
def test_groups_combine_with_the_folds_of_the_selector(spark, param):
    """Each shop has early and late rows, and its own signal."""
    table = create_signal_table().assign(shop=lambda t: t.id % 2)
    table["y"] = np.where(table.shop, table.a, table.b) + 0.1 * table.noise2
    table["split"] = table.id if param == "timeCol" else table.id >= 300
    nested = create_forward_selector(numFeatures=1, **{param: "split"})
    selector = StabilitySelector(inputCols=["a", "b", "noise1"], selector=nested, groupCol="shop")
    model = selector.setNumSamples(2).setMinFrequency(0.5).fit(to_spark(spark, table))
    assert model.report().frequency.tolist() == [0.5, 0.5, 0]


def test_empty_selection_is_allowed_and_warns_once(spark):
    nested = BorutaSelector(maxIter=2, tentative="drop", numTrees=4, keepCols=["noise2"])
    selector = StabilitySelector(inputCols=["noise1", "noise2"], selector=nested, numSamples=4)
    data = to_spark(spark, create_signal_table())
    with pytest.warns(UserWarning, match="Nothing can be decided|selected none") as caught:
        model = selector.copy({nested.keepCols: None}).fit(data)
    assert model.selectedCols == []
    assert sum(warning.category is UserWarning for warning in caught) == 2
    assert model.plot().axes
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert selector.fit(data).report().reason[1] == "Kept because it is in keepCols."


def test_warnings_are_deduplicated_by_source_line(caplog):
    with caplog.at_level(logging.WARNING, "sparkfs"), pytest.warns(UserWarning, match="warned"):  # noqa: PT031
        with deduplicate_warnings():
            for number in range(3):
                warn(f"warned {number}")
                logger.warning("logged %d", number)
        warn("warned afterwards")
    assert caplog.messages == ["warned 0", "logged 0", "warned afterwards"]


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        (dict, ValueError, "selector is not set"),
        (lambda: {"selector": LinearRegression()}, TypeError, "an unfitted sparkfs selector"),
        (lambda: {"selector": BorutaSelector(labelCol="z")}, ValueError, "labelCol names 'z'"),
        (lambda: {"selector": SequentialFeatureSelector()}, ValueError, "estimator is not set"),
        (
            lambda: {"selector": create_forward_selector(groupCol="id"), "groupCol": "b"},
            ValueError,
            "just one",
        ),
        (
            lambda: {"selector": create_forward_selector(keepCols=["b"])},
            ValueError,
            "keepCols names 'b'",
        ),
    ],
)
def test_bad_params_fail_before_any_job(spark, params, error, message):
    unreadable = to_spark(spark, create_signal_table(9)).where("raise_error(string(id)) IS NULL")
    with pytest.raises(error, match=message):
        StabilitySelector(inputCols=["a"], **params()).fit(unreadable)


@pytest.mark.parametrize(
    ("modify_table", "group", "message"),
    [
        (lambda t: t.assign(label=t.id == 0), None, "occurs in only one of the distinct rows"),
        (lambda t: t.assign(id=7), "id", "at least 2 groups in 'id', but it has 1"),
    ],
)
def test_data_that_cannot_be_halved(spark, modify_table, group, message):
    selector = StabilitySelector(inputCols=["a"], selector=BorutaSelector(), groupCol=group)
    with pytest.raises(ValueError, match=message):
        selector.fit(to_spark(spark, modify_table(create_signal_table(40))))

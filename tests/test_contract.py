"""The contract of every selector, tested over all of them."""

import inspect
import logging
import re

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.evaluation import BinaryClassificationEvaluator
from pyspark.ml.linalg import SparseVector, Vectors
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel, ParamGridBuilder
from pyspark.sql import functions as F

import sparkfs
from sparkfs._spark.context import open_fit_context
from tests.tables import (
    assemble_vector,
    collect_vectors,
    count_jobs,
    create_signal_table,
    get_slot_names,
    to_spark,
)

pytestmark = pytest.mark.connect

NON_DEFAULT_PARAMS = {
    "QualityFilter": {
        "maxMissing": 0.5,
        "maxDominant": 0.9,
        "dropIds": False,
        "timeCol": "id",
        "maxPsi": 1.5,
        "labelCol": "label",
        "minInformationValue": 0.01,
    },
    "CorrelationFilter": {
        "threshold": 0.8,
        "method": "spearman",
        "crossType": True,
        "keep": "label",
        "compareWith": "all",
        "minOverlap": 0.2,
        "maxVif": 5,
        "labelCol": "y",
    },
    "SequentialFeatureSelector": {
        "direction": "backward",
        "descending": False,
        "floating": True,
        "numFeatures": 2,
        "minImprovement": -0.1,
        "numFolds": 2,
        "groupCol": "id",
        "parallelism": 3,
        "seed": 2**40,
        "featureGroups": {"signal": ["a", "b"]},
        "featureCosts": {"signal": 2, "noise1": 0.5},
        "budget": 2.5,
    },
    "BorutaSelector": {
        "labelCol": "y",
        "labelType": "continuous",
        "maxIter": 20,
        "alpha": 0.05,
        "correction": "fdr",
        "percentile": 95,
        "tentative": "keep",
        "fixedTrials": True,
        "groupCol": "id",
        "timeCol": "noise2",
        "importance": "permutation",
        "numTrees": 30,
        "maxDepth": 4,
        "maxRowsPerTree": 1000,
        "seed": -5,
        "featureGroups": {"signal": ["a", "b"]},
    },
    "MRMRSelector": {"labelCol": "y", "numFeatures": 3},
    "StabilitySelector": {"numSamples": 3, "minFrequency": 0.5, "groupCol": "id", "seed": 7},
    "AutoSelector": {
        "labelCol": "y",
        "excludeCols": ["noise2"],
        "maxScoreLoss": 0.01,
        "numFeatures": 2,
        "groupCol": "id",
        "timeCol": "row",
        "holdoutFraction": 0.25,
        "seed": 3,
        "featureGroups": {"signal": ["a", "b"]},
        "featureCosts": {"signal": 2, "noise1": 0.5},
        "budget": 2.5,
    },
}
NAMES = list(NON_DEFAULT_PARAMS)
DROPPED_COLUMNS = {"QualityFilter": "row", "CorrelationFilter": "copy"}
LABEL_PARAMS = {"QualityFilter": {"labelCol": "label"}, "CorrelationFilter": {"keep": "label"}}
NUMERIC_PARAMS = {
    "QualityFilter": "maxMissing",
    "CorrelationFilter": "threshold",
    "SequentialFeatureSelector": "numFolds",
    "BorutaSelector": "alpha",
    "MRMRSelector": "numFeatures",
    "StabilitySelector": "minFrequency",
    "AutoSelector": "maxScoreLoss",
}
FRAME_ATTRIBUTES = {
    "CorrelationFilter": "correlations",
    "SequentialFeatureSelector": "history",
    "BorutaSelector": "history",
    "StabilitySelector": "history",
    "AutoSelector": "history",
}


class SelectorFactory:
    """Creates a selector over three candidates, of which it keeps a and b."""

    def __init__(self, name):
        self.name, self.cls = name, getattr(sparkfs, name)
        self.dropped_column = DROPPED_COLUMNS.get(name, "noise1")
        self.columns = ["a", self.dropped_column, "b"]

    def __call__(self, **params):
        defaults = {"numFeatures": 2} if self.name == "MRMRSelector" else {}
        if self.name == "StabilitySelector":
            defaults = {"selector": sparkfs.BorutaSelector(maxIter=20, numTrees=8), "numSamples": 2}
        if self.name == "SequentialFeatureSelector":
            defaults = {
                "estimator": LogisticRegression(),
                "evaluator": BinaryClassificationEvaluator(),
            }
        return self.cls(**{"inputCols": self.columns} | defaults | params)

    def create_supervised(self, **params):
        """Create the selector with Params that make it read the label."""
        return self(**params, **LABEL_PARAMS.get(self.name, {}))


def create_table():
    return create_signal_table().assign(w=lambda t: 1.0 + t.id % 2, row=lambda t: t.id + 1)


@pytest.fixture(scope="module", params=NAMES)
def factory(request, spark):
    return SelectorFactory(request.param)


@pytest.fixture(scope="module")
def data(spark):
    return to_spark(spark, create_table())


@pytest.fixture(scope="module")
def model(factory, data):
    return factory(outputCol="out").fit(data)


def get_param_states(stage):
    """Return each Param's value and whether it is set, recursing into nested stages."""
    return {
        param.name: (
            stage.isSet(param),
            (value.uid, get_param_states(value)) if hasattr(value, "uid") else value,
        )
        for param, value in stage.extractParamMap().items()
    }


def test_follows_the_conventions_of_pyspark_ml(factory):
    selector = factory.cls()
    for param in selector.params:
        suffix = param.name[0].upper() + param.name[1:]
        value = getattr(selector, f"get{suffix}")()
        assert getattr(selector, f"set{suffix}")(value) is selector
        assert f"{param.name}: " in selector.explainParams()
        for cls in (factory.cls, getattr(sparkfs, f"{factory.name}Model")):
            assert re.search(f"^{param.name} : .*\n +{re.escape(param.doc)}", cls.__doc__, re.M)
    assert set(inspect.signature(factory.cls).parameters) == {p.name for p in selector.params}
    with pytest.raises(TypeError):
        factory.cls(["a"])


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        ({"inputCols": "a"}, TypeError, "inputCols must be a list"),
        ({"inputCols": ["a", "a"]}, ValueError, "duplicates: 'a'"),
        ({"handleInvalid": "drop"}, ValueError, "one of 'error', 'impute'"),
        ({"allowMissingColumns": "no"}, TypeError, "True or False"),
        ({"outputCols": "x"}, TypeError, "Did you mean 'outputCol'"),
    ],
)
def test_bad_params_fail_where_they_are_set(factory, params, error, message):
    with pytest.raises(error, match=message):
        factory.cls(**params)


@pytest.mark.parametrize("value", [-1, float("nan"), "0.5", True])
def test_bad_numbers_fail_in_setters_and_param_maps(factory, value):
    name = NUMERIC_PARAMS[factory.name]
    selector = factory()
    with pytest.raises((TypeError, ValueError), match=name):
        selector.setParams(**{name: value})
    with pytest.raises((TypeError, ValueError), match=name):
        selector.copy({selector.getParam(name): value})


def test_selects_reports_and_drops_only_what_it_rejected(factory, data, model):
    assert (model.selectedCols, model.droppedCols) == (["a", "b"], [factory.dropped_column])
    assert model.selectedFeatures == [0, 2]
    report = model.report()
    assert list(report.columns[:4]) == ["feature", "selected", "reason", "reasonCode"]
    assert report.feature.tolist() == factory.columns
    assert report.reason.str.endswith(".").all()
    assert "<table" in model._repr_html_()
    out = model.transform(data)
    assert out.columns == [name for name in data.columns if name != factory.dropped_column] + [
        "out"
    ]
    assert get_slot_names(out, "out") == ["a", "b"]
    np.testing.assert_array_equal(collect_vectors(out, "out"), create_signal_table()[["a", "b"]])


def test_plots(model):
    assert model.plot().axes


def test_scoring_needs_neither_the_label_nor_the_dropped_columns(model, data):
    assert len(model.transform(data.select("b", "a")).collect()) == 400
    with pytest.raises(ValueError, match="'b', which is not in the data"):
        model.transform(data.select("a"))


@pytest.mark.classic
def test_transform_is_a_projection(spark, factory, model, data):
    def get_plan(frame):
        return frame._jdf.queryExecution().executedPlan().canonicalized().toString()

    assert count_jobs(spark, lambda: model.transform(data)) == 0
    dropped = model.transform(data, {model.outputCol: None})
    assert get_plan(dropped) == get_plan(data.drop(factory.dropped_column))


def test_a_missing_number_at_scoring_time(model, data):
    incomplete = data.withColumn("b", F.expr("if(id = 3, null, b)"))
    with pytest.raises(Exception, match="missing values.* in 'b'"):
        model.transform(incomplete).collect()

    def transform_rows(handle_invalid):
        return collect_vectors(
            model.transform(incomplete, {model.handleInvalid: handle_invalid}), "out"
        )

    assert transform_rows("impute")[3, 1] == create_signal_table().b.median()
    assert np.isnan(transform_rows("keep")[3, 1])
    assert len(transform_rows("skip")) == 399


def test_a_missing_number_known_at_fit_is_refused_there(factory, data):
    incomplete = data.withColumn("b", F.expr("if(id = 3, double('NaN'), b)"))
    with pytest.raises(ValueError, match="missing values.*'b'.*handleInvalid"):
        factory(outputCol="out").fit(incomplete)


@pytest.mark.slow
def test_slices_a_vector_in_place_or_into_output_col(factory, data):
    frame = assemble_vector(data, factory.columns).select("features", "id", "label")
    model = factory(inputCols=None).fit(frame)
    assert (model.selectedCols, model.selectedFeatures) == (["a", "b"], [0, 2])
    out = model.transform(frame)
    assert (out.columns, get_slot_names(out)) == (frame.columns, ["a", "b"])
    np.testing.assert_array_equal(collect_vectors(out), create_signal_table()[["a", "b"]])

    session = data.sparkSession
    sparse = session.createDataFrame([(Vectors.sparse(3, {2: 5.0}),), (None,)], ["features"])
    first, second = model.setOutputCol("few").transform(sparse).collect()
    assert isinstance(first.few, SparseVector)
    assert (first.few.toArray().tolist(), first.features.size, second.few) == ([0, 5], 3, None)

    with pytest.raises(ValueError, match="size was 3, but is now 2"):
        model.transform(assemble_vector(data, ["a", "b"]))
    with pytest.raises(ValueError, match="'b' in slot 1.*slot 2 in the fit"):
        model.transform(assemble_vector(data, ["a", "b", "noise2"]))
    with pytest.raises(Exception, match="size was 3, but is now 4"):
        model.transform(
            session.createDataFrame([(Vectors.dense([1] * 4),)], ["features"])
        ).collect()


def test_keep_cols_and_missing_columns(factory, data):
    selector = factory(inputCols=["gone", *factory.columns], keepCols=[factory.dropped_column])
    with pytest.raises(ValueError, match="'gone'.*allowMissingColumns"):
        selector.fit(data)
    model = selector.setAllowMissingColumns(True).fit(data)
    assert factory.dropped_column in model.selectedCols
    assert [model.getInputCols()[i] for i in model.selectedFeatures] == model.selectedCols
    assert model.report().set_index("feature").reasonCode[factory.dropped_column] == "keepCols"


@pytest.mark.parametrize("names", [["a.b", "it's `x` é", "[$#;]\\"], ["x", "X", "${env:HOME}"]])
def test_any_legal_column_name(factory, data, names):
    frame = data.select(*factory.columns, "id", "label").toDF(*names, "id", "label")
    model = factory(inputCols=names, outputCol="out.put").fit(frame)
    out = model.transform(frame)
    assert out.columns == [names[0], names[2], "id", "label", "out.put"]
    assert get_slot_names(out, "out.put") == [names[0], names[2]]
    row = out.head()
    assert row[4].toArray().tolist() == [row[0], row[1]]


@pytest.mark.slow
@pytest.mark.usefixtures("on_executors")
def test_partitioning_and_row_order_change_nothing(spark, factory, model):
    shuffled = to_spark(spark, create_table().sample(frac=1, random_state=1))
    with_empty_partitions = shuffled.repartition(9, F.col("id") % 3)
    pd.testing.assert_frame_equal(factory().fit(with_empty_partitions).report(), model.report())


@pytest.mark.classic
def test_selecting_again_on_a_cached_table_runs_no_job(spark, factory, data, model):
    selector = factory(outputCol="out")
    with open_fit_context(spark, "test") as context:
        input_spec = selector._create_input_spec(
            data, [data.schema[name] for name in factory.columns]
        )
        cached_table, results = selector._open_table(context, input_spec), []
        selector._select_features(cached_table, [])
        assert (
            count_jobs(spark, lambda: results.append(selector._select_features(cached_table, [])))
            == 0
        )
    assert [reason.text for reason in results[0].reasons] == model.report().reason.tolist()


def test_a_weight_of_zero_equals_an_absent_row(factory, data):
    zero_weight_rows = data.withColumns({"a": F.col("noise2") * 50, "w": F.lit(0.0)})
    selector = factory(weightCol="w")
    pd.testing.assert_frame_equal(
        selector.fit(data.union(zero_weight_rows)).report(), selector.fit(data).report()
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.limit(0), "no rows"),
        (lambda d: d.limit(1), "one row"),
        (lambda d: d.withColumn("label", F.lit(1.0)), "only one value"),
        (lambda d: d.withColumn("b", F.expr("if(id = 9, double('-inf'), b)")), "infinity in 'b'"),
        (
            lambda d: d.withColumn(
                "b", F.expr("if(id < 99, 'n.k.', concat('1.', id + 100, ',5'))")
            ),
            "looks numeric",
        ),
        (lambda d: d.withColumn("w", F.expr("if(id = 9, -1, w)")), "cannot be negative"),
        (lambda d: d.withColumn("w", F.expr("if(id = 9, null, w)")), "'w' is missing"),
        (lambda d: d.withColumn("b", F.expr("if(id < 4, ' ', string(b))")), "looks numeric.*Cast"),
    ],
)
def test_invalid_data_raises_a_clear_error(factory, data, change, message):
    with pytest.raises(ValueError, match=message):
        factory.create_supervised(weightCol="w").fit(change(data))


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        ({"inputCols": ["a", "label"]}, ValueError, "label column 'label' is among"),
        ({"inputCols": ["a", "w"], "weightCol": "w"}, ValueError, "weight column 'w' is among"),
        ({"inputCols": ["a", "when"]}, TypeError, "'when' has type timestamp"),
        ({"inputCols": ["a", "tags"]}, TypeError, "'tags' has type map"),
        ({"inputCols": ["a", "noize1"]}, ValueError, "Did you mean 'noise1'"),
        ({"inputCols": None}, ValueError, "Name the candidates with inputCols"),
        ({"featuresCol": "a"}, ValueError, "Both inputCols and featuresCol"),
        ({"keepCols": ["id"]}, ValueError, "'id', which is not a candidate"),
        ({"outputCol": "ID"}, ValueError, "already exists"),
    ],
)
def test_the_schema_is_checked_before_any_job(factory, data, params, error, message):
    if factory.name == "AutoSelector" and params == {"inputCols": None}:
        pytest.skip("It infers its candidates.")
    frame = data.selectExpr("*", "current_timestamp() AS `when`", "map(1, 2) AS tags")
    unreadable = frame.where("raise_error(string(id)) IS NULL")
    with pytest.raises(error, match=message):
        factory.create_supervised(**params).fit(unreadable)


def test_an_empty_selection_warns_or_raises(factory, data):
    if factory.name == "CorrelationFilter":
        pytest.skip("It always keeps one of a redundant pair.")
    frame = data.withColumn("flat", F.lit(1.0))
    with pytest.warns(UserWarning, match="selected none"):
        model = factory(inputCols=["flat"]).fit(frame)
    assert model.transform(frame).columns == data.columns
    with pytest.raises(ValueError, match="no Vector to build"):
        factory(inputCols=["flat"], outputCol="out").fit(frame)


@pytest.mark.slow
@pytest.mark.classic
@pytest.mark.usefixtures("on_executors")
def test_a_fit_logs_and_restores_the_session_state(spark, factory, data, caplog):
    def get_session_state():
        context = spark.sparkContext
        cached = set(context._jsc.getPersistentRDDs())
        labels = context.getLocalProperty("spark.job.description"), context.getJobTags()
        return cached, labels, sorted(spark.sql("SET").collect())

    before = get_session_state()
    with caplog.at_level(logging.INFO, "sparkfs"):
        factory.create_supervised().fit(data)
    assert "kept 2 of 3" in caplog.text
    with pytest.raises(ValueError, match="infinity"):
        factory.create_supervised().fit(data.withColumn("a", F.lit(float("inf"))))
    assert get_session_state() == before


def test_estimator_and_model_round_trip_through_save_and_overwrite(factory, data, tmp_path):
    common = {
        "outputCol": "out",
        "categoricalEncoding": "index",
        "handleInvalid": "impute",
        "allowMissingColumns": True,
        "keepCols": ["a"],
        "weightCol": "w",
    }
    selector, path = factory(**common, **NON_DEFAULT_PARAMS[factory.name]), str(tmp_path / "saved")
    model = selector.fit(data)
    for stage in (selector, model):
        stage.write().overwrite().save(path)
        loaded = type(stage).load(path)
        assert (loaded.uid, get_param_states(loaded)) == (stage.uid, get_param_states(stage))
    pd.testing.assert_frame_equal(loaded.report(), model.report())
    if attribute := FRAME_ATTRIBUTES.get(factory.name):
        pd.testing.assert_frame_equal(getattr(loaded, attribute), getattr(model, attribute))
    assert loaded.transform(data).collect() == model.transform(data).collect()
    with pytest.raises(FileExistsError, match="overwrite"):
        model.save(path)


@pytest.mark.slow
@pytest.mark.classic
def test_a_cross_validator_tunes_saves_and_loads(data, tmp_path):
    selector = sparkfs.CorrelationFilter(inputCols=["noise1", "a", "b"], outputCol="features")
    tuner = CrossValidator(
        estimator=Pipeline(stages=[selector, LogisticRegression(maxIter=3)]),
        estimatorParamMaps=ParamGridBuilder().addGrid(selector.threshold, [0.0, 0.9]).build(),
        evaluator=BinaryClassificationEvaluator(),
        numFolds=2,
    )
    tuner.fit(data).save(str(tmp_path / "tuned"))
    best = CrossValidatorModel.load(str(tmp_path / "tuned")).bestModel.stages[0]
    assert (best.getThreshold(), best.droppedCols) == (0.9, [])

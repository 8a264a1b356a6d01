"""computeDrift and getBins on real Spark, against numpy and pandas."""

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F

from sparkfs import AutoSelector, AutoSelectorModel, QualityFilter, QualityFilterModel
from sparkfs.quality.columns import SparseColumns
from sparkfs.quality.drift import DriftReference
from sparkfs.quality.quantiles import QuantileSketch
from tests.fixtures.make import FIXTURE_DIRECTORY
from tests.tables import count_jobs, to_spark

NUMERIC_NAMES = ["normal", "skewed", "offset"]
SELECTED_NAMES = [*NUMERIC_NAMES, "flag", "plan", "city"]


def create_table(seed, row_count=6000):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "normal": rng.normal(size=row_count),
            "skewed": np.where(rng.random(row_count) < 0.1, np.nan, rng.lognormal(size=row_count)),
            "offset": 40.7 + rng.normal(size=row_count) / 100,
            "flag": rng.random(row_count) < 0.3,
            "plan": rng.choice(["basic", "plus", "pro"], row_count, p=[0.6, 0.3, 0.1]),
            "city": [f"city {i}" for i in (3000 * rng.random(row_count) ** 4).astype(int)],
            "constant": 1.0,
            "w": rng.uniform(0.5, 2, row_count),
        }
    )
    log_odds = table.normal + (table.plan == "plus") + rng.logistic(size=row_count)
    return table.assign(label=(log_odds > 1).astype(int))


def compute_psi(old_bins, new_bins, old_weights=1.0, new_weights=1.0):
    p, q = (
        pd.Series(weights, bins.index).groupby(bins, dropna=False).sum()
        for bins, weights in ((old_bins, old_weights), (new_bins, new_weights))
    )
    p, q = p / p.sum(), q / q.sum()
    return ((p - q) * np.log(p / q)).sum(skipna=False)


def compute_decile_psi(old, new, old_weights=1.0, new_weights=1.0):
    weights = pd.Series(old_weights, old.index)
    deciles = np.nanquantile(old, np.arange(1, 10) / 10, method="inverted_cdf", weights=weights)
    old_bins, new_bins = (pd.cut(x, [-np.inf, *deciles, np.inf], labels=False) for x in (old, new))
    return compute_psi(old_bins, new_bins, old_weights, new_weights)


def compute_drift(spark, model, table):
    return model.computeDrift(to_spark(spark, table)).set_index("feature")


@pytest.fixture(scope="module")
def old():
    return create_table(0)


@pytest.fixture(scope="module")
def new():
    return create_table(1)


@pytest.fixture(scope="module")
def model(spark, old):
    return QualityFilter(inputCols=[*SELECTED_NAMES, "constant"]).fit(to_spark(spark, old))


@pytest.fixture(scope="module")
def label_model(spark, old):
    rng = np.random.default_rng(2)
    table = old.assign(code=np.where(old.normal > 1, -9.0, rng.exponential(size=len(old))))
    selector = QualityFilter(inputCols=[*SELECTED_NAMES, "code"], labelCol="label")
    return selector.setMinInformationValue(0.02).fit(to_spark(spark, table)), table


def test_a_sample_of_the_same_distribution_has_no_drift(spark, model, old, new):
    drift = compute_drift(spark, model, new[SELECTED_NAMES])
    assert drift.index.tolist() == SELECTED_NAMES
    assert drift.columns.tolist() == ["psi", "missing", "missingAtFit", "unseen", "outOfRange"]
    assert drift.psi.max() < 0.02
    assert drift.unseen.city == pytest.approx((~new.city.isin(old.city)).mean())
    assert compute_drift(spark, model, old).psi.max() < 1e-9


@pytest.mark.connect
def test_a_loaded_model_matches_an_independent_psi(spark, model, old, new, tmp_path):
    new = new.assign(normal=new.normal * 2, offset=new.offset + 0.005, flag=~new.flag)
    new.loc[:999, ["skewed", "plan"]] = np.nan, "pro"
    model.save(str(tmp_path / "model"))
    loaded_model = QualityFilterModel.load(str(tmp_path / "model"))
    drift = compute_drift(spark, loaded_model, new)
    for name in NUMERIC_NAMES:
        assert drift.psi[name] == pytest.approx(compute_decile_psi(old[name], new[name]), rel=0.01)
        is_outside = (new[name] < old[name].min()) | (new[name] > old[name].max())
        assert drift.outOfRange[name] == pytest.approx(is_outside.mean())
    for name in ("flag", "plan"):
        assert drift.psi[name] == pytest.approx(compute_psi(old[name], new[name]))
    assert drift.missing.skewed == pytest.approx(new.skewed.isna().mean())
    assert drift.missingAtFit.skewed == pytest.approx(old.skewed.isna().mean())
    pd.testing.assert_frame_equal(loaded_model.getBins(), model.getBins())


def test_a_shift_among_infrequent_levels_is_drift(spark):
    codes = np.random.default_rng(0).integers(300, size=(2, 3000))
    old, new = (pd.DataFrame({"code": [f"c{i}" for i in row]}) for row in codes)
    model = QualityFilter(inputCols=["code"]).fit(to_spark(spark, old))
    assert compute_drift(spark, model, new).psi.code < 0.02
    drift = compute_drift(spark, model, new.assign(code="c7"))
    assert (drift.psi.code > 1, drift.unseen.code) == (True, 0)


def test_rescaled_null_and_respelled_columns_drift(spark, model, new):
    frame = to_spark(spark, new).selectExpr(
        *("3 * normal AS normal", "NULL AS skewed", "offset", "int(flag) / 100 AS flag"),
        *("replace(plan, 'pro', 'Pro') AS plan", "upper(city) AS city"),
    )
    drift = model.computeDrift(frame).set_index("feature")
    assert count_jobs(spark, lambda: model.computeDrift(frame)) == 1
    assert drift.index[drift.psi < 0.25].tolist() == ["offset"]
    assert drift.missing.skewed == 1
    assert drift.unseen[["plan", "city"]].tolist() == pytest.approx([(new.plan == "pro").mean(), 1])


def test_more_levels_than_the_sketch_holds(spark, monkeypatch):
    monkeypatch.setattr("sparkfs.quality.sketch._CAPACITY_RANGE", (512, 512))
    old, new = (create_table(seed)[["city"]] for seed in (3, 4))
    reference = DriftReference.from_frame(to_spark(spark, old), ["city"])
    assert reference.bins.sketch_levels[0] > 0
    fresh, renamed_top, renamed_tail = (
        reference.compute_drift(to_spark(spark, table)).iloc[0]
        for table in (
            new,
            new.replace("city 0", "City 0"),
            new.replace(r"(\d{4})", r"\1 ", regex=True),
        )
    )
    assert fresh.psi < 0.02
    assert fresh.unseen == pytest.approx((~new.city.isin(old.city)).mean(), abs=0.03)
    assert renamed_top.psi > 0.25
    assert renamed_tail.unseen > fresh.unseen + 0.05


def test_weights_apply_if_the_data_has_them(spark, old, new):
    old, new = (t.assign(w=t.w * np.where(t.normal > 0, 3, 1)) for t in (old, new))
    model = QualityFilter(inputCols=["normal"], weightCol="w").fit(to_spark(spark, old, 3))
    assert compute_drift(spark, model, new).psi.normal < 0.02
    expected = compute_decile_psi(old.normal, new.normal, old.w)
    actual = compute_drift(spark, model, new[["normal"]]).psi.normal
    assert actual == pytest.approx(expected, rel=0.02)
    with pytest.raises(ValueError, match="weightCol='w' has a negative"):
        compute_drift(spark, model, new.assign(w=-1.0))


@pytest.mark.slow
def test_stored_forms_are_read_as_in_the_fit(spark):
    def create_frame(seed, shift=0, sentinel_fraction=0.1):
        return spark.range(0, 3000, 1, 2).selectExpr(
            f"array(randn({seed}1), randn({seed}2) + {shift}) AS `a b`",
            f"struct(if(rand({seed}3) < {sentinel_fraction}, -999, randn({seed}4)) AS age) AS p",
            f"{10**18 + 1}L + int(100 * rand({seed}5)) + 50 * {shift} AS long",
            f"1e100 * (randn({seed}6) + {shift}) AS huge",
            f"if(rand({seed}7) < 0.5 + 0.4 * {shift}, 'Yes', 'No') AS answer",
        )

    names = ["a b", "p.age", "long", "huge", "answer"]
    frame = create_frame(1).withColumn("answer", F.expr("collate(answer, 'UTF8_LCASE')"))
    model = QualityFilter(inputCols=names, missingValues=[-999]).fit(frame)
    assert model.computeDrift(create_frame(2)).psi.max() < 0.03
    drift = model.computeDrift(create_frame(2, 1, 1.0))
    assert (drift.feature.tolist(), drift.missing.tolist()) == (names, [0, 1, 0, 0, 0])
    assert drift.psi.min() > 0.25
    bins = model.getBins()
    assert bins.feature.unique().tolist() == ["a b[0]", "a b[1]", *names[1:]]
    assert bins.bin[bins.feature == "long"].iloc[0].startswith("(-inf, 10000000000000000")


def test_the_selected_slots_of_a_sparse_vector(spark):
    def create_frame(values):
        vectors = [Vectors.sparse(50, {i: x for i, x in row if x}) for row in values]
        return spark.createDataFrame([(v,) for v in vectors], ["features"])

    rng = np.random.default_rng(0)
    old, new = (rng.normal(size=(1000, 2)) * (rng.random((1000, 2)) < 0.7) for _ in range(2))
    old[:, 1], new[:, 1] = 1 + np.abs(old[:, 1]), (1 + np.abs(new[:, 1])) * (new[:, 0] > 0)
    model = QualityFilter().fit(create_frame(zip((7, 30), x, strict=True) for x in old))
    frame = create_frame(zip((7, 30, 40), (*x, 1), strict=True) for x in new)
    drift = model.computeDrift(frame)
    assert drift.feature.tolist() == ["features_7", "features_30"]
    assert drift.psi[0] < 0.05
    expected = ((new[:, 1] < 1) | (new[:, 1] > old[:, 1].max())).mean()
    assert drift.outOfRange[1] == pytest.approx(expected)


@pytest.mark.slow
def test_auto_selector_compares_its_selected_columns(spark, old, new):
    table = old[["normal", "offset", "plan", "label"]][:1500]
    model = AutoSelector().fit(to_spark(spark, table))
    drift = compute_drift(spark, model, new[["normal", "plan"]].assign(normal=new.normal + 1))
    assert drift.index.tolist() == ["normal", "plan"]
    expected = [compute_decile_psi(table.normal, new.normal + 1), compute_psi(table.plan, new.plan)]
    assert drift.psi.tolist() == pytest.approx(expected, rel=0.02)


def test_errors_name_the_cause(spark, model, new):
    frame = to_spark(spark, new[:10])
    with pytest.raises(ValueError, match="computeDrift names 'plan', which is not in the data"):
        model.computeDrift(frame.drop("plan"))
    with pytest.raises(TypeError, match="'normal' was a number in the fit"):
        model.computeDrift(frame.withColumn("normal", F.expr("string(normal)")))
    with pytest.raises(ValueError, match="no rows to compare"):
        model.computeDrift(frame.where("false"))
    for function in (model.computeDrift, QualityFilter().fit, AutoSelector().fit):
        with pytest.raises(TypeError, match="dataset must be a Spark DataFrame"):
            function(new)
        with pytest.raises(ValueError, match="dataset is a streaming DataFrame"):
            function(spark.readStream.format("rate").load())
    for model_class in (QualityFilterModel, AutoSelectorModel):
        old_model = model_class.load(str(FIXTURE_DIRECTORY / "format3" / model_class.__name__))
        with pytest.raises(ValueError, match=r"has no bins.*Fit the selector again"):
            old_model.computeDrift(frame)


def test_a_released_model_keeps_its_bins(spark):
    model = QualityFilterModel.load(str(FIXTURE_DIRECTORY / "format3-bins" / "QualityFilterModel"))
    training_rows = spark.range(600).selectExpr(
        "id % 200 / 10 AS amount", "'plan ' || id % 3 AS plan"
    )
    assert model.computeDrift(training_rows).psi.tolist() == pytest.approx([0, 0], abs=1e-9)
    drift = model.computeDrift(
        training_rows.selectExpr("amount + 10 AS amount", "'Plan 0' AS plan")
    )
    assert (drift.outOfRange[0], drift.unseen[1]) == pytest.approx((0.5, 1))
    bins = model.getBins().set_index("bin")
    assert bins.loc["(13.9, 15.9]", ["count", "eventRate"]].tolist() == pytest.approx([60, 27 / 60])


def test_the_hash_of_a_level_is_that_of_saved_models(model):
    hash_by_level = {level: key for key, level in model._details["bins"]["levels"]}
    assert hash_by_level["basic"] == 2727165022410455


def select_rows(column, label):
    if label == "(missing)":
        return column.isna()
    if label[0] not in "([":
        return column == (label if column.name == "plan" else float(label))
    low, high = map(float, label[1:-1].split(", "))
    inclusive = {"(]": "right", "[]": "both", "()": "neither", "[)": "left"}[label[0] + label[-1]]
    return column.between(low, high, inclusive)


def test_the_bins_add_up_to_the_information_value(label_model):
    model, table = label_model
    bins, report = model.getBins(), model.report().set_index("feature")
    sums = bins.groupby("feature", sort=False)[["count", "informationValue"]].sum()
    assert sums["count"].to_dict() == dict.fromkeys(report.index, len(table))
    assert sums.informationValue.tolist() == pytest.approx(report.informationValue.tolist())
    assert "-9" in bins.bin[bins.feature == "code"].tolist()
    for row in bins[bins.feature != "city"].to_dict("records"):
        labels = table.label[select_rows(table[row["feature"]], row["bin"])]
        assert (row["count"], row["eventRate"]) == pytest.approx((len(labels), labels.mean()))
        p, q = ((labels == value).sum() / (table.label == value).sum() for value in (0, 1))
        assert row["woe"] == pytest.approx(np.log(p / q))
        assert row["informationValue"] == pytest.approx((p - q) * np.log(p / q))


def test_without_a_label_the_bins_are_those_of_the_selected_columns(model, old):
    bins = model.getBins()
    assert bins.columns.tolist() == ["feature", "bin", "count"]
    assert bins.groupby("feature")["count"].sum().to_dict() == dict.fromkeys(SELECTED_NAMES, 6000)
    for feature, label, count in bins[bins.feature != "city"].to_numpy():
        assert select_rows(old[feature], label).sum() == count
    city_counts = bins[bins.feature == "city"].set_index("bin")["count"].drop("(other)")
    assert city_counts.to_dict() == old.city.value_counts().loc[lambda n: n >= 30].to_dict()


@pytest.mark.parametrize("seed", range(3))
def test_the_quantile_sketch_is_exact_at_its_maximums_in_any_order(seed):
    rng = np.random.default_rng(seed)
    values = np.where(rng.random(40_000) < 0.2, -999, rng.normal(seed * 1e3, size=40_000))
    summaries = []
    for chunks in ([values], np.array_split(rng.permutation(values), 7)):
        empty = QuantileSketch.create_empty(np.ones(1, bool))
        sketches = (empty.add_rows(SparseColumns.from_dense(x[:, None], {})) for x in chunks)
        sketch = sum(sketches, empty)
        order = sketch.maximums.argsort()
        summaries.append([sketch.maximums[order], sketch.weights[order].cumsum()])
    np.testing.assert_array_equal(*summaries)
    maximums, ranks = summaries[0]
    assert sketch.shifts[0] > 0
    np.testing.assert_array_equal(ranks, np.searchsorted(np.sort(values), maximums, "right"))
    assert np.diff(ranks).max() < 0.005 * len(values)

"""QualityFilter on real Spark, against pandas."""

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.feature import StringIndexer
from pyspark.ml.linalg import Vectors

from sparkfs import QualityFilter
from tests import datasets
from tests.tables import assemble_vector, count_jobs, to_spark

ROLES = ("label", "w", "t")


def fit_report(spark, table, partition_count=None, **params):
    columns = [name for name in table.columns if name not in ROLES]
    model = QualityFilter(inputCols=columns, **params).fit(to_spark(spark, table, partition_count))
    return model.report().set_index("feature")


def get_causes(report):
    return report.reason[~report.selected].str.split(":").str[0].to_dict()


def compute_divergence(bins, first, second, weights):
    p, q = (weights[rows].groupby(bins[rows]).sum() for rows in (first, second))
    p, q = p / p.sum(), q / q.sum()
    return ((p - q) * np.log(p / q)).sum(skipna=False)


def assign_bins(column, weights):
    if column.nunique() <= 5:
        return column.astype(str).fillna("missing")
    quantiles = np.arange(1, 10) / 10 - 1e-9
    deciles = np.nanquantile(column, quantiles, method="inverted_cdf", weights=weights)
    return pd.cut(column, [-np.inf, *deciles, np.inf], labels=False).fillna(-1)


@pytest.fixture(scope="module")
def loans():
    rng, row_count = np.random.default_rng(0), 5000
    is_late = np.arange(row_count) >= 4000
    table = pd.DataFrame(
        {
            "t": np.arange(row_count),
            "w": rng.integers(1, 4, row_count) / 2,
            "steady": rng.normal(size=row_count),
            "shifted": rng.normal(size=row_count) + is_late,
            "fading": np.where(
                rng.random(row_count) < 0.1 + 0.4 * is_late, np.nan, rng.normal(size=row_count)
            ),
            "flag": 1.0 * (rng.random(row_count) < 0.95 - 0.4 * is_late),
            "channel": np.where(rng.random(row_count) < 0.1 + 0.5 * is_late, "web", "branch"),
            "grade": rng.choice(["a", "b", "c", None], row_count),
        }
    )
    odds = table.steady + (table.grade == "a") + rng.logistic(size=row_count)
    return table.assign(label=np.where(odds > 1, "bad", "good"))


def test_the_defaults_drop_only_empty_constant_and_id_columns(spark):
    rng, rows = np.random.default_rng(0), np.arange(300)
    uninformative = {
        "empty": np.nan,
        "zero": 0.0,
        "currency": "EUR",
        "one_level": "1",
        "row": rows,
        "with_outlier": np.r_[rows[1:], 10**12],
        "with_a_null": np.r_[rows[1:], np.nan],
        "by_partition": (rows % 5 << 33) + rows // 5,
        "snowflake": 2**60 + rows,
        "loanID": rng.integers(10**8, 10**9, 290)[rows % 290],
        "email": [f"{i % 295}@example.com" for i in rows],
        "padded": [f"{i * 9973:08}" for i in rows],
        "digits": rows.astype(str),
    }
    informative = {
        "one_or_null": np.where(rows % 2, 1.0, np.nan),
        "nearly_constant": 1.0 * (rows == 7),
        "paid": rng.integers(10**4, 10**7, 300),
        "amount_per_id": rng.integers(10**4, 10**7, 300),
        "fraction": rows + 0.5,
        "repeats_once": np.maximum(rows, 1),
        "yearly": 1720 + rows,
        "age_in_months": rows,
        "epoch": 1_700_000_000 + 3600 * rows,
        "store_id": rows % 30,
        "complaint": np.where(rows % 3, None, [f"no. {i}" for i in rows]),
    }
    table = pd.DataFrame(uninformative | informative)
    report = fit_report(spark, table)
    constant = dict.fromkeys(["zero", "currency", "one_level"], "Constant")
    assert (
        get_causes(report)
        == dict.fromkeys(uninformative, "Identifier") | {"empty": "Empty"} | constant
    )
    assert report.distinct.to_dict() == table.nunique().to_dict()
    np.testing.assert_allclose(report.missing, table.isna().mean())
    dominant_fractions = [
        table[name].value_counts(dropna=False, normalize=True).max() for name in table
    ]
    np.testing.assert_allclose(report.dominant, dominant_fractions)
    assert set(get_causes(fit_report(spark, table[["row", "email", "zero"]], dropIds=False))) == {
        "zero"
    }


def test_numeric_strings_raise_instead_of_being_dropped_as_ids(spark):
    table = pd.DataFrame({"total": (np.arange(100) ** 4 + 7).astype(str)})
    with pytest.raises(ValueError, match="'total' looks numeric"):
        fit_report(spark, table)


def test_limits_are_inclusive_and_weighted(spark):
    table = pd.DataFrame(
        {
            "w": [0.1, 0.2, 0.3, 0.4],
            "gaps": [None, None, 1, 2],
            "same": [5, 6, 7, 7],
            "ok": range(4),
        }
    )
    report = fit_report(spark, table, weightCol="w", maxMissing=0.3, maxDominant=0.7)
    assert report.reason[~report.selected].to_dict() == {
        "gaps": "High missing fraction: 30.0% (limit 30%).",
        "same": "Near-constant: 70.0% of the rows have one value (limit 70%).",
    }
    assert report.reasonCode.tolist() == ["highMissingFraction", "nearConstant", "passedChecks"]


@pytest.mark.classic
def test_no_estimate_drops_a_column(spark):
    # The sample of values holds some of the repeated ones, and misses others.
    columns = [
        "id AS row",
        "sin(id) AS x",
        *(f"greatest(id, 1) + {k} AS once{k}" for k in range(4)),
    ]
    columns += [f"if(id < {n}, {n}, sin(id)) AS same{n}" for n in range(19998, 20002)]
    data, models = spark.range(0, 40_000, 1, 3).selectExpr(*columns), []
    selector = QualityFilter(inputCols=data.columns, maxDominant=0.5)
    report = selector.fit(data).report().set_index("feature")
    assert get_causes(report) == {"row": "Identifier"} | dict.fromkeys(
        ["same20000", "same20001"], "Near-constant"
    )
    assert report.estimated["x"]
    assert not report.estimated["row"]
    assert set(report.distinct[~report.estimated].filter(like="once")) == {39_999}
    default_selector = QualityFilter(inputCols=["x", "same20000"])
    assert count_jobs(spark, lambda: models.append(default_selector.fit(data))) == 1
    assert models[0].report().dominant[1] == pytest.approx(0.5, abs=0.01)


@pytest.mark.usefixtures("on_both_paths")
def test_drift_and_information_value_match_pandas(spark, loans):
    report = fit_report(spark, loans, 3, timeCol="t", labelCol="label", weightCol="w")
    period, bad = loans.t // 1000, loans.label == "bad"
    for name in report.index:
        bins = assign_bins(loans[name], loans.w * (period == 0))
        psi = max(compute_divergence(bins, period == 0, period == k, loans.w) for k in range(1, 5))
        assert report.psi[name] == pytest.approx(psi), name
        information = compute_divergence(assign_bins(loans[name], loans.w), bad, ~bad, loans.w)
        assert report.informationValue[name] == pytest.approx(information), name
    assert get_causes(report) == dict.fromkeys(["shifted", "fading", "flag", "channel"], "Drift")


@pytest.mark.slow
def test_a_large_id_is_counted_on_the_executors(spark):
    data = spark.range(0, 2_200_000, 1, 3).selectExpr("id AS row", "greatest(id, 1) AS once")
    report = QualityFilter(inputCols=data.columns).fit(data).report()
    assert (report.selected.tolist(), report.distinct[0]) == ([False, True], 2_200_000)


def test_a_weak_column_is_dropped_only_for_a_binary_label(spark, loans):
    report = fit_report(spark, loans, labelCol="label", minInformationValue=0.05)
    assert report.index[report.selected].tolist() == ["steady", "grade"]
    amounts = loans.assign(label=loans.steady)
    assert "informationValue" not in fit_report(spark, amounts, labelCol="label")
    with pytest.raises(ValueError, match="over 1,000 values, but information value needs two"):
        fit_report(spark, amounts, labelCol="label", minInformationValue=0.05)


@pytest.mark.usefixtures("on_both_paths")
def test_frequency_weights_equal_expanded_rows(spark):
    events = np.array([300, 200, 100, 60, 40, 40, 60, 100, 200, 300])
    table = pd.DataFrame({"band": np.tile(range(10), 2), "w": np.r_[2000 - events, events]})
    table["text"], table["label"] = "band " + table.band.astype(str), np.repeat([0, 1], 10)
    table["t"] = table.label
    params = {"labelCol": "label", "timeCol": "t", "maxPsi": 1}
    weighted = fit_report(spark, table, weightCol="w", **params)[["informationValue", "psi"]]
    assert weighted.informationValue.tolist() == pytest.approx([0.577] * 2, abs=0.001)
    assert weighted.psi.tolist() == pytest.approx([0.577] * 2, abs=0.001)
    expanded = fit_report(spark, table.loc[table.index.repeat(table.w)], **params)
    pd.testing.assert_frame_equal(weighted, expanded[weighted.columns])


@pytest.mark.slow
def test_periods_follow_counts_as_weights(spark):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"t": np.repeat(range(20), 25), "x": np.tile(range(25), 20)})
    table["w"] = 1 + rng.poisson(table.t * (1 + table.x * table.t / 100))
    expanded = fit_report(spark, table.loc[table.index.repeat(table.w)], timeCol="t", maxPsi=9)
    weighted = fit_report(spark, table, timeCol="t", maxPsi=9, weightCol="w")
    assert weighted.psi["x"] == pytest.approx(expanded.psi["x"])


@pytest.mark.usefixtures("on_both_paths")
def test_special_codes_have_the_information_value_of_the_same_text(spark):
    rows, events = np.array([9400, 300, 300]), np.array([940, 57, 3])
    codes = np.repeat(np.tile([0, -9, -8], 2), np.r_[events, rows - events])
    table = pd.DataFrame({"code": codes, "label": np.arange(len(codes)) < events.sum()})
    report = fit_report(
        spark, table.assign(text="code " + table.code.astype(str)), labelCol="label"
    )
    expected = compute_divergence(
        table.code, table.label, ~table.label, pd.Series(1.0, table.index)
    )
    assert expected == pytest.approx(0.096, abs=0.002)
    assert report.informationValue.tolist() == pytest.approx([expected] * 2)


@pytest.mark.usefixtures("on_both_paths")
@pytest.mark.parametrize("event_weight", [1, pytest.param(30, marks=pytest.mark.slow)])
def test_high_cardinality_noise_is_uninformative_and_renamed_levels_drift(spark, event_weight):
    rng, times = np.random.default_rng(0), np.arange(10_000)
    table = pd.DataFrame({"t": times, "signal": rng.normal(size=10_000)})
    table["label"] = rng.random(10_000) < 0.027 * np.exp(0.5 * table.signal)
    table["w"] = np.where(table.label, event_weight, 1)
    table["noise"] = [f"level {k}" for k in rng.integers(200, size=10_000)]
    table["steady"] = [f"code {k}" for k in rng.integers(300, size=10_000)]
    table["renamed"] = table.steady + np.where(times >= 8000, " v2", "")
    report = fit_report(spark, table, labelCol="label", timeCol="t", weightCol="w")
    assert report.informationValue["noise"] < 0.01
    assert report.informationValue["signal"] == pytest.approx(0.5**2, abs=0.1)
    assert get_causes(report) == {"renamed": "Drift"}


@pytest.mark.usefixtures("on_both_paths")
@pytest.mark.parametrize(
    "kind", ["binary", *(pytest.param(k, marks=pytest.mark.slow) for k in ("classes", "number"))]
)
def test_an_id_associated_with_the_label_warns(spark, kind):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"search_position": rng.permutation(3000) + 1, "row": range(3000)})
    score = rng.logistic(size=3000) - table.search_position / 1000
    classes = np.array(["low", "medium", "high"])[np.digitize(score, [-2, 0])]
    table["label"] = {"binary": score > 0, "classes": classes, "number": score}[kind]
    table["x"] = rng.normal(size=3000)
    with pytest.warns(
        UserWarning, match=r"label 'label': 'search_position' \(.*keepCols"
    ) as records:
        report = fit_report(spark, table, labelCol="label")
    assert not any("'row'" in str(warning.message) for warning in records)
    assert get_causes(report) == dict.fromkeys(["search_position", "row"], "Identifier")
    assert report.reason.str.contains("associated with the label.*keepCols").tolist() == [1, 0, 0]
    report_with_id = fit_report(spark, table, labelCol="label", keepCols=["search_position"])
    assert get_causes(report_with_id) == {"row": "Identifier"}


def test_sampling_error_is_not_reported_as_drift(spark):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(600, 40))).add_prefix("x")
    table["many"] = rng.choice([f"level {k}" for k in range(60)], 600)
    table["t"] = pd.to_datetime("2020-01-01") + pd.to_timedelta(np.arange(600) // 20, "D")
    table["new"] = np.where(np.arange(600) < 400, np.nan, table.x0)
    table["fell"] = np.where(np.arange(600) < 400, 5, 3)
    assert set(get_causes(fit_report(spark, table, timeCol="t"))) == {"new", "fell"}
    with pytest.warns(UserWarning, match="only 20 rows"):
        fit_report(spark, table[:60], timeCol="t")
    with pytest.raises(ValueError, match="no periods"):
        fit_report(spark, table[:20], timeCol="t")


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        ({"minInformationValue": 0.02}, ValueError, "Name it with labelCol"),
        ({"maxPsi": 0.1}, ValueError, "Name it with timeCol"),
        ({"timeCol": "text"}, TypeError, "numbers, dates or times"),
        ({"timeCol": "id"}, ValueError, "among the candidates"),
    ],
)
def test_bad_params_fail_before_any_job(spark, params, error, message):
    unreadable = spark.range(9).selectExpr("id", "'a' text").where("raise_error(text) IS NULL")
    with pytest.raises(error, match=message):
        QualityFilter(inputCols=["id"], **params).fit(unreadable)


def test_sparse_dense_and_null_vectors_match_columns(spark):
    rng = np.random.default_rng(0)
    x = rng.choice([0, 0, 0, 0, -1.5, 2, np.nan], (400, 6)) * (rng.random((400, 6)) < 0.9)
    x[:, 0], x[:, 1], x[200:, 2], x[::100] = 0, np.arange(400), 0, np.nan
    table = pd.DataFrame(x).add_prefix("features_").assign(t=range(400), label=x[:, 3] > 0)
    vectors = [
        Vectors.sparse(6, {j: v[j] for j in np.flatnonzero(v)}) if i % 3 else Vectors.dense(v)
        for i, v in enumerate(x)
    ]
    rows = [(v if i % 100 else None, i, bool(table.label[i])) for i, v in enumerate(vectors)]
    params = {"timeCol": "t", "labelCol": "label"}
    model = QualityFilter(**params).fit(spark.createDataFrame(rows, ["features", "t", "label"]))
    pd.testing.assert_frame_equal(
        model.report().set_index("feature"), fit_report(spark, table, **params)
    )
    assert model.selectedFeatures == [0, 3, 4, 5]


@pytest.mark.slow
def test_a_sparse_vector_of_a_million_slots(spark):
    width, rng = 1_000_000, np.random.default_rng(0)
    nonzero_slots = [np.unique(rng.integers(1, width, 100)) for _ in range(300)]
    vectors = [
        Vectors.sparse(width, [0, *slots], [7.0] * (len(slots) + 1)) for slots in nonzero_slots
    ]
    model = QualityFilter().fit(spark.createDataFrame([(v,) for v in vectors], ["features"]))
    varying, rows = np.unique(np.concatenate(nonzero_slots), return_counts=True)
    assert model.selectedFeatures == varying.tolist()
    assert model.numSetAside == width - len(varying)
    np.testing.assert_allclose(model.report().dominant, 1 - rows / 300)
    assert model.plot().axes


def test_an_indexed_id_is_found_also_in_a_vector(spark):
    data = spark.range(30).selectExpr("concat('n', id) name", "concat('k', id % 3) kind")
    indexer = StringIndexer(inputCols=data.columns, outputCols=["who", "what"])
    frame = assemble_vector(indexer.fit(data).transform(data), ["who", "what"])
    assert QualityFilter().fit(frame).droppedCols == ["who"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ids"),
    [
        ("crime", ["communityname"]),
        ("houses", ["Id"]),
        ("telco", ["customerID"]),
        ("titanic", ["PassengerId", "Name"]),
        *[(name, []) for name in ("adult", "claims", "colon", "hitters", "madelon")],
        *[(name, []) for name in ("ozone", "spambase", "wine")],
    ],
)
def test_only_ids_are_dropped_from_real_tables(spark, name, ids):
    table = datasets.load_csv(name)
    assert get_causes(fit_report(spark, table)) == dict.fromkeys(ids, "Identifier")

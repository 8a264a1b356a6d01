"""CorrelationFilter on numbers, against numpy, pandas, scipy and feature-engine."""

import itertools
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F
from scipy import stats

from sparkfs import CorrelationFilter, CorrelationFilterModel
from tests import datasets
from tests.tables import assemble_vector, count_jobs, to_spark

KEEP_RULES = ["first", "last", "label", "variance", "complete", "meanCorrelation"]


def fit(spark, table, partition_count=None, **params):
    columns = [name for name in table.columns if name not in ("label", "w")]
    return CorrelationFilter(inputCols=columns, **params).fit(
        to_spark(spark, table, partition_count)
    )


def create_chain():
    a, c = np.tile([1.0, -1, 1, -1], 5), np.tile([1.0, 1, -1, -1], 5)
    return pd.DataFrame({"a": a, "b": a + c, "c": c, "label": a})


def create_table(row_count, column_count, seed=0, missing=0.0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 3)) @ rng.normal(size=(3, column_count))
    x += 0.4 * rng.normal(size=x.shape)
    x[rng.random(x.shape) < missing * rng.random(column_count)] = np.nan
    return pd.DataFrame(x).add_prefix("x")


def assert_valid_pruning(model, reference, threshold, required=()):
    strength = reference.abs()
    selected = model.selectedCols
    for a, b in itertools.combinations(selected, 2):
        assert {a, b} <= set(required) or not strength.loc[a, b] > threshold
    for row in model.report().query("not selected").itertuples():
        assert row.partner in selected
        assert strength.loc[row.feature, row.partner] > threshold
        assert row.correlation == pytest.approx(reference.loc[row.feature, row.partner], abs=1e-9)


def test_pearson_matches_numpy_in_one_job(spark):
    table = create_table(3000, 12)
    frame, models = to_spark(spark, table), []
    assert (
        count_jobs(
            spark, lambda: models.append(CorrelationFilter(inputCols=list(table)).fit(frame))
        )
        == 1
    )
    np.testing.assert_allclose(models[0].correlations, np.corrcoef(table.T), atol=1e-12)


def test_wide_tables_are_tiled_and_merged_on_executors(spark, monkeypatch):
    monkeypatch.setattr("sparkfs.correlation.pearson._TILE_WIDTH", 4)
    monkeypatch.setattr("sparkfs._core.collection._DIRECT_MERGE_BYTES", 0)
    table = create_table(500, 14, missing=0.3)
    np.testing.assert_allclose(fit(spark, table, 5).correlations, table.corr(), atol=1e-12)


@pytest.mark.parametrize("keep", KEEP_RULES)
def test_chain_keeps_both_ends_or_the_middle(spark, keep):
    table = create_chain()
    for order in ("abc", "bac", "cab"):
        model = fit(spark, table[[*order, "label"]], threshold=0.6, keep=keep)
        assert set(model.selectedCols) in ({"a", "c"}, {"b"})
        assert_valid_pruning(model, table.corr(), 0.6)


def test_keep_last_with_compare_all_matches_upper_triangle_pruning(spark):
    classic = {"keep": "last", "compareWith": "all", "threshold": 0.6}
    assert fit(spark, create_chain(), **classic).selectedCols == ["c"]
    table = create_table(300, 20, seed=3)
    is_selected = ~np.triu(table.corr().abs() > 0.6, 1).any(axis=1)
    assert fit(spark, table, **classic).selectedCols == list(table.columns[is_selected])


@pytest.mark.parametrize("seed", range(6))
def test_pruning_is_valid_and_independent_of_partitioning(spark, seed):
    table = create_table(200, 10, seed, missing=0.3).assign(label=np.arange(200) % 3)
    params = {"keep": KEEP_RULES[seed], "threshold": 0.5 + 0.07 * seed, "keepCols": ["x4", "x7"]}
    model = fit(spark, table, **params)
    assert {"x4", "x7"} <= set(model.selectedCols)
    assert_valid_pruning(model, table.corr(), params["threshold"], required=params["keepCols"])
    shuffled_model = fit(spark, table.sample(frac=1, random_state=seed), 7, **params)
    pd.testing.assert_frame_equal(shuffled_model.report(), model.report())


def test_each_keep_rule_selects_the_expected_column(spark):
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    table = pd.DataFrame({name: x + 0.1 * rng.normal(size=300) for name in "abcde"})
    table["label"] = table.b
    table["c"] *= 10
    table.loc[:5, ["a", "b", "c", "e"]] = np.nan
    expected_by_rule = {"first": "a", "label": "b", "variance": "c", "complete": "d", "last": "e"}
    expected_by_rule["meanCorrelation"] = table[list("abcde")].corr().abs().mean().idxmin()
    for keep, expected in expected_by_rule.items():
        assert fit(spark, table, keep=keep).selectedCols == [expected]


def test_a_duplicate_is_dropped_and_a_weaker_correlate_is_kept(spark):
    rng = np.random.default_rng(0)
    x = rng.normal(size=200)
    table = pd.DataFrame({"a": x, "b": x, "c": 0.5 * x + 0.87 * rng.normal(size=200)})
    assert fit(spark, table, threshold=0.8).droppedCols == ["b"]


def test_threshold_one_drops_exact_duplicates_only(spark):
    x = np.random.default_rng(0).normal(size=(2, 500))
    table = pd.DataFrame({"x": x[0], "scaled": 7 - x[0] / 3, "near": x[0] + 1e-4 * x[1]})
    assert fit(spark, table, 3, threshold=1).droppedCols == ["scaled"]


def test_a_correlation_equal_to_the_threshold_is_not_redundant(spark):
    assert fit(spark, create_chain(), threshold=0.5**0.5).droppedCols == []
    assert fit(spark, create_chain()[["a", "c"]] * 0.1, threshold=0).droppedCols == []


def test_equal_variances_tie_in_any_row_order(spark):
    x = np.random.default_rng(0).normal(size=300)
    table = pd.DataFrame({"x": x, "shifted": x + 5})
    for seed in range(3):
        shuffled = table.sample(frac=1, random_state=seed)
        assert fit(spark, shuffled, seed + 1, keep="variance").selectedCols == ["x"]


def test_null_and_nan_are_missing_in_columns_and_vectors(spark):
    x = np.arange(100.0)
    frame = to_spark(spark, pd.DataFrame({"x": np.where(x % 10, x, np.nan), "y": 2 * x}))
    columns = CorrelationFilter(inputCols=["x", "y"])
    for selector, data in [
        (columns, frame),
        (columns, frame.fillna(float("nan"))),
        (CorrelationFilter(), assemble_vector(frame, ["x", "y"])),
    ]:
        model = selector.fit(data)
        assert model.correlations.loc["x", "y"] == pytest.approx(1, abs=1e-12)
        assert len(model.transform(data).collect()) == 100


@pytest.mark.parametrize(
    ("offset", "scale"), [(1e9, 1), (1e15, 1e3), (0, 1e-12), (0, 1e-200), (0, 1e200)]
)
def test_any_offset_and_scale(spark, offset, scale):
    table = create_table(600, 4, missing=0.2) * scale + offset
    reference = ((table - offset) / scale).corr()
    np.testing.assert_allclose(fit(spark, table, 4).correlations, reference, atol=1e-11)


@pytest.mark.parametrize("method", ["pearson", "spearman"])
def test_precision_beyond_a_double_is_preserved(spark, method):
    small = (create_table(200, 3) * 20).round().astype(int)
    rows = [
        (2**62 + a, Decimal(f"{10**25 + b}.125"), c) for a, b, c in small.itertuples(index=False)
    ]
    frame = spark.createDataFrame(rows, "x0 long, x1 decimal(38, 3), x2 int")
    model = CorrelationFilter(inputCols=frame.columns, method=method).fit(frame)
    np.testing.assert_allclose(model.correlations, small.corr(method), atol=1e-12)


def test_constant_and_empty_columns_are_kept_and_named(spark):
    frame = spark.range(50).selectExpr("id", "0.1D a", "0.1D b", "double(null) empty")
    model = CorrelationFilter(inputCols=frame.columns, threshold=0).fit(frame)
    assert model.droppedCols == []
    assert model.report().reasonCode.tolist() == ["notRedundant", "constant", "constant", "empty"]


def test_a_pair_needs_enough_overlap(spark):
    x = np.arange(100.0)
    table = pd.DataFrame(
        {
            "x": x,
            "third": np.where(x < 33, x, np.nan),
            "few": np.where(x > 96, x, np.nan),
            "same_few": np.where(x > 96, x, np.nan),
        }
    )
    assert fit(spark, table).droppedCols == []
    assert fit(spark, table, minOverlap=0).droppedCols == ["third"]


@pytest.mark.parametrize("method", ["pearson", "spearman"])
def test_integer_weights_equal_repeated_rows(spark, method):
    table = create_table(150, 4, missing=0.2).assign(w=np.arange(150) % 4)
    repeated = table.loc[table.index.repeat(table.w)].drop(columns="w")
    reference = (repeated.rank() if method == "spearman" else repeated).corr()
    model = fit(spark, table, 3, weightCol="w", method=method)
    np.testing.assert_allclose(model.correlations, reference, atol=1e-12)


def test_spearman_matches_scipy_with_ties(spark):
    table = create_table(2000, 6).round(1)
    table["mirror"] = 1 - (table.x0 > 1)
    table["tied"] = 1 - table.mirror
    model = fit(spark, table, 5, method="spearman")
    np.testing.assert_allclose(model.correlations, stats.spearmanr(table)[0], atol=1e-12)
    assert model.correlations.loc["mirror", "tied"] == pytest.approx(-1)


@pytest.mark.usefixtures("on_executors")
def test_spearman_on_executors_ranks_each_column_among_its_values(spark):
    table = create_table(1500, 7, missing=0.3).round(1)
    table = pd.concat([table, table.head(50)])
    model = fit(spark, table, 4, method="spearman")
    np.testing.assert_allclose(model.correlations, table.rank().corr(), atol=1e-12)


def test_spearman_on_a_grid_is_close_and_the_same_on_both_paths(spark, request):
    frame = spark.range(0, 150_000, 1, 3).selectExpr("randn(1) x", "randn(2) z", "rand(3) u")
    frame = frame.selectExpr(
        "x",
        "x * x + z / 10 AS bent",
        "if(u < 0.5, 1e6, 0) + x AS clusters",
        "if(u < 0.002, exp(3 * x + z), null) AS thin",
        "if(u < 0.9, 0, exp(x)) AS inflated",
    )
    selector = CorrelationFilter(inputCols=frame.columns, method="spearman")
    on_driver = selector.fit(frame).correlations
    np.testing.assert_allclose(on_driver, frame.toPandas().rank().corr(), atol=5e-4)
    request.getfixturevalue("on_executors")
    np.testing.assert_allclose(selector.fit(frame).correlations, on_driver, atol=1e-12)


def test_sparse_and_dense_vectors_mix(spark):
    x = create_table(60, 5).where(lambda t: t > 0, 0.0)
    rows = [
        (
            Vectors.dense(row)
            if i % 3
            else Vectors.sparse(5, {j: v for j, v in enumerate(row) if v}),
        )
        for i, row in enumerate(x.to_numpy())
    ]
    frame = spark.createDataFrame([*rows, (None,)], ["features"])
    np.testing.assert_allclose(CorrelationFilter().fit(frame).correlations, x.corr(), atol=1e-12)


def test_one_candidate_is_kept(spark):
    assert fit(spark, create_chain()[["a"]]).selectedCols == ["a"]


def test_too_many_candidates_raise_with_the_required_memory(spark):
    rows = [(Vectors.sparse(262_144, dict.fromkeys(range(20_000), x)),) for x in (1.0, 2.0)]
    frame = spark.createDataFrame(rows, ["features"])
    with pytest.raises(ValueError, match=r"20,000 of the 262,144 .* would need [\d,.]+ GB"):
        CorrelationFilter().fit(frame)
    with pytest.raises(ValueError, match="50,000 it would need"):
        CorrelationFilter(inputCols=[f"x{i}" for i in range(50_000)]).fit(frame.select(F.lit(1)))


def test_a_wide_matrix_is_not_saved(spark, tmp_path, monkeypatch):
    monkeypatch.setattr("sparkfs.correlation.selector.MAX_SAVED_CORRELATIONS", 2)
    model = fit(spark, create_chain(), threshold=0.6)
    model.save(str(tmp_path / "model"))
    loaded = CorrelationFilterModel.load(str(tmp_path / "model"))
    assert loaded.droppedCols == ["b"]
    with pytest.raises(ValueError, match="was not saved"):
        loaded.correlations  # noqa: B018


@pytest.mark.parametrize(
    "name", ["wooldridge/discrim", "modeldata/ames", "openintro/bdims", "ISLR/NCI60"]
)
def test_public_data_matches_pandas_and_feature_engine(spark, name):
    from feature_engine.selection import DropCorrelatedFeatures

    table = datasets.load_rdataset(name).select_dtypes("number").iloc[:, :600]
    table = table[sorted(table)]  # feature-engine visits the columns in alphabetical order.
    model = fit(spark, table, threshold=0.8, minOverlap=0)
    np.testing.assert_allclose(model.correlations, table.corr(), atol=1e-9)
    reference = DropCorrelatedFeatures(threshold=0.8).fit(table)
    assert set(model.droppedCols) == set(reference.features_to_drop_)
    ranked = fit(spark, table.iloc[:, :150], method="spearman").correlations
    np.testing.assert_allclose(ranked, table.iloc[:, :150].rank().corr(), atol=1e-9)

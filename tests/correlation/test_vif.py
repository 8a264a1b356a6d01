"""maxVif, against statsmodels and against a loop that inverts at every drop."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from statsmodels.stats.outliers_influence import variance_inflation_factor

from sparkfs import CorrelationFilter
from sparkfs.correlation.pruning import prune_by_vif
from tests import datasets
from tests.tables import count_jobs, to_spark


def create_factor_data(row_count, column_count, seed=0, noise=0.3):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, column_count // 3 + 1)) @ rng.normal(
        size=(column_count // 3 + 1, column_count)
    )
    return x + noise * x.std() * rng.random(column_count) * rng.normal(size=x.shape)


def prune_by_inverting(matrix, required_count, max_vif):
    active, vif = list(range(len(matrix))), np.zeros(len(matrix))
    while True:
        vif[active] = np.linalg.inv(matrix[np.ix_(active, active)]).diagonal()
        optional = active[required_count:]
        if not optional or vif[optional].max() <= max_vif:
            return ~np.isin(range(len(matrix)), active), vif
        active.remove(
            [j for j in optional if np.isclose(vif[j], vif[optional].max(), rtol=1e-8)][-1]
        )


def compute_reference_vifs(table):
    x = np.column_stack([(table - table.mean()) / table.std(), np.ones(len(table))])
    return pd.Series([variance_inflation_factor(x, j) for j in range(table.shape[1])], list(table))


@given(st.integers(2, 40), st.integers(0, 2), st.sampled_from([1.5, 5, 100]), st.integers(0, 99))
def test_rank_one_updates_match_repeated_inversion(column_count, required_count, max_vif, seed):
    matrix = np.corrcoef(create_factor_data(200, column_count, seed).T)
    dropped, vif = prune_by_vif(matrix, required_count, max_vif)
    expected = prune_by_inverting(matrix, required_count, max_vif)
    np.testing.assert_array_equal(dropped, expected[0])
    np.testing.assert_allclose(vif, expected[1], rtol=1e-6)


def test_more_columns_than_one_submatrix():
    matrix = np.corrcoef(create_factor_data(1000, 150).T)
    np.testing.assert_allclose(
        prune_by_vif(matrix, 0, 5), prune_by_inverting(matrix, 0, 5), rtol=1e-6
    )


def test_the_last_optional_term_of_an_exact_sum_is_dropped():
    a, b, other = np.random.default_rng(0).normal(size=(3, 100))
    matrix = np.corrcoef([a + b, a, b, other])
    dropped, vif = prune_by_vif(matrix, 0, 10)
    assert (dropped.tolist(), vif[2]) == ([False, False, True, False], np.inf)
    dropped, vif = prune_by_vif(matrix, 3, 10)
    assert not dropped.any()
    assert vif.tolist() == [np.inf] * 3 + [
        pytest.approx(compute_reference_vifs(pd.DataFrame([a, b, other]).T)[2])
    ]


def test_more_columns_than_rows():
    x = create_factor_data(30, 300)
    dropped, vif = prune_by_vif(np.corrcoef(x.T), 0, 5)
    assert 5 < np.sum(~dropped) < 30
    np.testing.assert_allclose(vif[~dropped], compute_reference_vifs(pd.DataFrame(x[:, ~dropped])))
    assert vif[~dropped].max() <= 5


@pytest.mark.parametrize("seed", range(5))
def test_an_indefinite_matrix_drops_no_independent_column(seed):
    rng = np.random.default_rng(seed)
    parts, independent = rng.normal(size=(500, 30)), rng.normal(size=(500, 10))
    x = np.hstack([parts, parts.reshape(500, 10, 3).sum(axis=2), independent])
    matrix = pd.DataFrame(x).mask(rng.random(x.shape) < 0.15).corr().to_numpy()
    assert np.linalg.eigvalsh(matrix)[0] < -0.01
    dropped, vif = prune_by_vif(matrix, 0, 5)
    assert (dropped[:40].sum(), dropped[40:].sum()) == (10, 0)
    assert np.linalg.matrix_rank(x[:, ~dropped]) == 40
    np.testing.assert_allclose(
        vif[~dropped], np.linalg.inv(matrix[~dropped][:, ~dropped]).diagonal()
    )


def test_unknown_correlations_are_imputed():
    matrix = np.array([[1, np.nan, 0.8], [np.nan, 1, 0.8], [0.8, 0.8, 1]])
    dropped, vif = prune_by_vif(matrix, 0, 5)
    assert not dropped.any()
    np.testing.assert_allclose(vif, np.linalg.inv(np.nan_to_num(matrix, nan=0.64)).diagonal())


def test_drops_on_a_real_table_match_statsmodels(spark):
    table = datasets.load_rdataset("ISLR/Hitters").drop(columns="Salary").assign(flat=1.0)
    remaining, expected = table.select_dtypes("number").drop(columns=["flat", "CHits"]), {}
    selector = CorrelationFilter(inputCols=list(table), threshold=0.99, maxVif=5, keepCols=["Hits"])
    report = selector.fit(to_spark(spark, table)).report().set_index("feature")
    while (optional := (vif := compute_reference_vifs(remaining)).drop("Hits")).max() > 5:
        expected[optional.idxmax()] = optional.max()
        remaining = remaining.drop(columns=optional.idxmax())
    assert set(report.index[~report.selected]) == {"CHits", *expected}
    assert report.vif.dropna().to_dict() == pytest.approx(expected | vif.to_dict())
    assert report.partner["CHits"] == "CAtBat"
    assert f"variance inflation {expected['CRBI']:.2f}, limit 5" in report.reason["CRBI"]


@pytest.mark.classic
def test_it_takes_no_further_pass_and_follows_keep(spark):
    data = spark.range(200).selectExpr("sin(id) a", "sin(id * id) b", "sin(id) + sin(id * id) sum")
    selector, models = CorrelationFilter(inputCols=data.columns, maxVif=10), []
    assert count_jobs(spark, lambda: models.append(selector.fit(data))) == 1
    assert models[0].droppedCols == ["sum"]
    assert "explain all of its variance" in models[0].report().reason[2]
    assert selector.setKeep("last").fit(data).droppedCols == ["a"]


def test_an_empty_matrix_returns_empty_arrays():
    assert [len(array) for array in prune_by_vif(np.zeros((0, 0)), 0, 5)] == [0, 0]

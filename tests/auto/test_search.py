"""The size that AutoSelector selects, and the order in which it ranks."""

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.regression import LinearRegression

from sparkfs import AutoSelector
from tests.tables import to_spark


def create_linear_table(spark, coefficients, row_count):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, len(coefficients)))
    table = pd.DataFrame(x).add_prefix("x")
    return to_spark(spark, table.assign(label=x @ coefficients + rng.normal(size=row_count)))


def test_num_features_selects_a_prefix_of_the_default_ranking(spark):
    data = create_linear_table(spark, [*np.linspace(1, 2, 20), 0, 0], 3000)
    selector = AutoSelector(estimator=LinearRegression())
    ranking = selector.fit(data).report().sort_values("rank").feature.tolist()
    for size in (5, 15, 18):
        model = selector.setNumFeatures(size).fit(data)
        assert set(model.selectedCols) == set(ranking[:size])
        assert model.history.set_index("size").score[size] == model.scores["selected"]


def test_weak_signals_that_boruta_rejects_are_selected_if_they_add_up(spark):
    """Each of the 60 weak columns has t = 2.7 alone, and together they explain 11%."""
    data = create_linear_table(spark, [0.5, *[0.05] * 60], 3000)
    model = AutoSelector(estimator=LinearRegression()).fit(data)
    assert len(model.selectedCols) > 40
    assert model.scores["selected"] <= model.scores["candidates"] + 0.001


@pytest.mark.slow
def test_the_default_model_does_not_overfit_a_weak_signal_away(spark):
    """Three columns of t = 6 among 20 explain a tenth of the variance."""
    data = create_linear_table(spark, [*[0.19] * 3, *[0] * 17], 1000)
    assert AutoSelector().fit(data).selectedCols == ["x0", "x1", "x2"]

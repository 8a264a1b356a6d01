"""Placeholders for the built-in boosted trees, which only `DefaultModelFactory` can fit."""

from pyspark.ml.param.shared import (
    HasLabelCol,
    HasProbabilityCol,
    HasRawPredictionCol,
    HasWeightCol,
)

CAPACITIES = ((20, 2), (50, 3), (100, 4), (160, 5))
"""The tree count and depth of each model that is tried. A weak signal needs a small model."""


class DefaultRegressor(HasLabelCol, HasWeightCol):
    """The column Params of the built-in boosted trees."""

    capacity = CAPACITIES[-1]


class DefaultClassifier(DefaultRegressor, HasRawPredictionCol, HasProbabilityCol):
    """Its rawPredictionCol marks it as a classifier."""

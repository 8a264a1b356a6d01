"""DevianceEvaluator: the metric that a generalized linear model minimizes."""

from pyspark.sql import DataFrame

from sparkfs._base.params import Choice, ColumnName, Number
from sparkfs._base.persistence import Persistent
from sparkfs._estimators.evaluators import MeanDeviance, compute_mean_deviance, get_variance_power


class DevianceEvaluator(MeanDeviance, Persistent):
    """The weighted mean deviance of a model's predictions. Smaller is better.

    Use it for counts, amounts and rates, where a few large values dominate a squared error. A
    prediction outside the range of `family`, such as a count of 0, is clipped to 1e-16 inside it.

    >>> data = spark.createDataFrame([(0.0, 0.5), (2.0, 2.0)], ["label", "prediction"])
    >>> round(DevianceEvaluator(family="poisson").evaluate(data), 6)
    0.5
    """

    family = Choice(
        "As in GeneralizedLinearRegression.", "gaussian", "binomial", "poisson", "gamma", "tweedie"
    )
    variancePower = Number("For 'tweedie': 0, or at least 1.", 0.0, min_value=0)
    labelCol = ColumnName("The observed values.", "label")
    predictionCol = ColumnName("The predicted means.", "prediction")
    weightCol = ColumnName("Row weights.")
    metricName = Choice("The metric.", "deviance")

    getFamily, setFamily = family.create_getter(), family.create_setter()
    getVariancePower = variancePower.create_getter()
    setVariancePower = variancePower.create_setter()
    getLabelCol, setLabelCol = labelCol.create_getter(), labelCol.create_setter()
    getPredictionCol = predictionCol.create_getter()
    setPredictionCol = predictionCol.create_setter()
    getWeightCol, setWeightCol = weightCol.create_getter(), weightCol.create_setter()
    getMetricName = metricName.create_getter()

    def _evaluate(self, dataset: DataFrame) -> float:
        variance_power = get_variance_power(self.getFamily(), self.getVariancePower())
        columns = self.getLabelCol(), self.getPredictionCol(), self.getWeightCol()
        return compute_mean_deviance(dataset, variance_power, *columns)

"""The page's text and number formats, for stages, statistics and holdout scores."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from sparkfs._base.number_formats import count_decimals
from sparkfs._estimators.param_support import SPARK_ENGINE
from sparkfs._estimators.spec import find_predictor
from sparkfs._log import format_count
from sparkfs.report.holdout_scores import CONFIDENCE_LEVEL, HeldOutScores

SHADOW_DESCRIPTION = (
    "A shadow is a shuffled copy of a column, so it is independent of the label. Each round fits "
    "a forest of decision trees on the columns and their shadows. A column scores a hit if its "
    "importance exceeds the shadow threshold, a percentile of the shadows' importances."
)

STAGE_DESCRIPTIONS = {
    "AutoSelector": (
        "Drops unusable and duplicate columns, tests the relevance of the others with Boruta, and "
        "ranks them by recursive elimination. It keeps the smallest set whose cross-validated "
        "score is within maxScoreLoss of the best, or at most numFeatures columns if that is set."
    ),
    "QualityFilter": (
        "Drops columns that fail a data quality check, such as constants, empty columns and "
        "identifiers."
    ),
    "CorrelationFilter": (
        "Keeps one column of each redundant pair. Association ranges from 0 (unrelated) to 1 "
        "(one determines the other), and is negative if one column decreases as the other "
        "increases. It is the correlation for two numeric columns, Cramér's V for two "
        "categorical ones, and the correlation ratio for one of each."
    ),
    "MRMRSelector": (
        "Selects columns one at a time, by their relevance to the label divided by their mean "
        "association with the columns already selected. That quotient is the score."
    ),
    "BorutaSelector": (
        "Keeps each column that exceeds the shadow threshold in significantly more than half of "
        "the rounds. That selects all columns that are relevant to the label, including "
        "redundant ones."
    ),
    "SequentialFeatureSelector": (
        "Adds or removes columns step by step, and cross-validates a model after each step: the "
        "rows are split into folds, and each fold is scored by a model fitted on other folds."
    ),
    "StabilitySelector": (
        "Repeats a selection on random subsamples of half of the rows, and keeps the columns "
        "whose selection frequency is at least minFrequency."
    ),
}

SUBSTAGE_DESCRIPTIONS = {
    "quality": (
        "quality checks",
        "No model can use these columns. The Model's transform passes identifiers, dates and "
        "strings of numbers through, and drops the others.",
    ),
    "correlation": ("duplicate check", "Each is an exact duplicate of another candidate."),
    "boruta": ("relevance test", f"These columns failed Boruta's test. {SHADOW_DESCRIPTION}"),
    "elimination": (
        "recursive elimination",
        "Each step fits a model on the remaining columns, and removes the least important ones.",
    ),
}
"""The title and description of each ``stage`` in AutoSelector's report, in execution order."""

METRIC_DESCRIPTIONS = {
    "areaUnderROC": "is the AUC: 0.5 for a random ranking, and 1 for a perfect one.",
    "areaUnderPR": "is the area under the precision-recall curve. 1 is perfect.",
    "r2": "is the fraction of the label's variance that a model explains. 1 is perfect.",
    "rmse": "is the root mean squared error, in the label's units. Lower is better.",
    "logLoss": "is the cross-entropy of the predicted probabilities. Lower is better.",
    "deviance": "is the loss that a generalized linear model minimises. Lower is better.",
}
"""Descriptions of the metrics whose names do not explain them."""

_ENGINE_DESCRIPTIONS = {
    "referenceGBT": "gradient-boosted trees with the same untuned settings",
    "defaultModel": "gradient-boosted trees with the same untuned settings and row limit",
    SPARK_ENGINE: "Spark's own",
}

_ESTIMATOR_HINT = (
    " Another model may lose more or less. To score yours, set estimator in writeReport or in the "
    "selector."
)

METRIC_REASON_CODES = ("added", "removed", "notAdded", "notRemoved", "overBudget")
"""The codes of the reasons that report a value of the stage's metric."""

MAX_PSI = 0.25
"""The page warns of a candidate whose test rows have a larger population stability index."""

TRAINING_CHECKS_REASON = "Kept: no quality problem in the training rows."
"""Replaces the reason ``passedChecks``, which says nothing about the test rows."""

FLAG_WARNINGS = {
    "likelyLeak": (
        "Likely leak: ",
        "A column that almost determines the label may be unavailable at prediction time.",
    ),
    "repeatsByEntity": (
        "Constant within inferred repeated entities, such as customers: ",
        "They may be kept only because they identify the entity. "
        "Set groupCol, or the job's --group.",
    ),
}


def format_percentage(value: float) -> str:
    """Format a percentage. A ``value`` strictly between 0 and 1 never rounds to 0% or 100%."""
    text = f"{value:.1%}".replace(".0%", "%")
    return {"0%": "<0.1%", "100%": ">99.9%"}.get(text, text) if 0 < value < 1 else text


def format_score(value: float, scores: HeldOutScores, sign: str = "-") -> str:
    """Format a score or a difference with the decimals of four significant digits of ``scores``."""
    scale = max(abs(scores.candidate_score), abs(scores.selected_score))
    decimal_count = 4 if 0.01 <= scale <= 1 else count_decimals(scale, 4)
    return "undefined" if math.isnan(value) else f"{value:{sign}z,.{decimal_count}f}"


class StatisticFormat(NamedTuple):
    """The display format of a column of ``report()``."""

    title: str
    description: str
    formatter: Callable[[Any], str] | None = None
    """None selects `format_statistic`."""


STATISTIC_FORMATS = {
    "importance": StatisticFormat(
        "importance",
        "From a recursive elimination, the cross-validated score that is lost when the column is "
        "shuffled or left out. From BorutaSelector, the median feature importance over the rounds.",
    ),
    "importanceError": StatisticFormat(
        "±\N{NO-BREAK SPACE}error",
        "The importance's standard error over the folds. Each error bar spans ± 1 error.",
    ),
    "missing": StatisticFormat(
        "missing", "The fraction of the training rows without a value.", format_percentage
    ),
    "testPsi": StatisticFormat(
        "test PSI",
        "The population stability index of the test rows against the training rows. Below 0.1 is "
        f"usually read as stable, and above {MAX_PSI} as a large shift.",
        "{:.2f}".format,
    ),
    "distinct": StatisticFormat(
        "distinct values", "The number of distinct values. ≈ marks an estimate."
    ),
    "dominant": StatisticFormat(
        "most frequent value",
        "The fraction of rows with the most frequent value. Missing counts as a value.",
        format_percentage,
    ),
    "likelySentinel": StatisticFormat(
        "likely sentinel",
        "A repeated value far outside the rest of the column, which may mean missing.",
    ),
    "relevance": StatisticFormat(
        "relevance", "The label's variance that the column alone explains, over the remainder."
    ),
    "redundancy": StatisticFormat(
        "redundancy", "The mean absolute association with the columns selected before it."
    ),
    "psi": StatisticFormat(
        "drift",
        "The population stability index within the training rows: the largest shift of the "
        "column's distribution from the first period.",
        "{:.2f}".format,
    ),
    "informationValue": StatisticFormat(
        "information value",
        "How well the column alone separates the two classes. Below 0.02 is usually read as "
        "uninformative, and above 0.3 as strong.",
        "{:.2f}".format,
    ),
    "correlation": StatisticFormat(
        "association", "With the column that made it redundant.", "{:.3f}".format
    ),
    "vif": StatisticFormat(
        "variance inflation",
        "1 if the other numeric columns explain none of its variance, and 10 if they explain 90%.",
        "{:,.1f}".format,
    ),
    "step": StatisticFormat("step", "The step that added or removed the column."),
    "score": StatisticFormat(
        "score", "The model's score after that step, or when it was last evaluated."
    ),
    "rowsScored": StatisticFormat(
        "rows scored", "The number of rows on which that score was computed."
    ),
    "cost": StatisticFormat("cost", "Its cost, or that of its whole group."),
    "scoreIfAdded": StatisticFormat(
        "score if added", "The cross-validated score of the selection with it added."
    ),
    "frequency": StatisticFormat(
        "selected in", "The fraction of the subsamples that selected the column.", format_percentage
    ),
    "rank": StatisticFormat(
        "rank", "The column's rank in the last stage that ranked it. 1 is best."
    ),
}

NON_STATISTIC_COLUMNS = {
    *("selected", "reason", "reasonCode", "stage", "substage", "overallRank"),
    *("partner", "decision", "hits", "rounds", "estimated", *FLAG_WARNINGS),
}
"""Columns that the page displays separately, or that are part of the reason."""


def get_model_name(scores: HeldOutScores) -> str:
    estimator, evaluator = scores.stages
    if estimator is None:
        return "the reference GBT" if evaluator is None else "AutoSelector's default model"
    name, predictor_name = type(estimator).__name__, type(find_predictor(estimator)).__name__
    return name if name == predictor_name else f"{predictor_name} in a {name}"


def get_metric_title(scores: HeldOutScores) -> str:
    if scores.stages[1] is not None:
        return scores.metric
    return "R²" if scores.metric == "r2" else "Mean AUC" if scores.class_count else "AUC"


def format_conclusion(scores: HeldOutScores) -> str:
    """Describe the confidence interval of the score difference."""
    gain, margin = scores.sign * scores.difference, scores.margin
    confidence = f"{CONFIDENCE_LEVEL:.0%} confidence"
    if math.isinf(margin):
        return "There are too few test rows to estimate a confidence interval."
    if gain == margin == 0:
        return "The two models score the same on these rows."
    low, high = (format_score(abs(bound), scores) for bound in (gain - margin, gain + margin))
    if gain > margin:
        return f"The selection scores better, by {low} to {high} with {confidence}."
    if gain < -margin:
        return f"The selection scores worse, by {high} to {low} with {confidence}."
    return (
        f"The difference is not significant: with {confidence}, the selection scores between "
        f"{low} worse and {high} better."
    )


def describe_method(scores: HeldOutScores) -> str:
    direction = f"is better if it is {'higher' if scores.sign > 0 else 'lower'}."
    metric = f"{scores.metric} {METRIC_DESCRIPTIONS.get(scores.metric, direction)}"
    metric += f" It is averaged over {scores.class_count} classes." * bool(scores.class_count)
    method = _ENGINE_DESCRIPTIONS.get(scores.engine, "a fast solver's equivalent of Spark's")
    return (
        f"The metric {metric} Both models are {method}, fitted on "
        f"{format_count(scores.train_row_count, 'training row')} and scored on "
        f"{format_count(scores.test_row_count, 'test row')}. The interval accounts for the "
        "sampling error of the test rows, but not for that of the training rows."
    ) + _ESTIMATOR_HINT * (scores.stages[0] is None)

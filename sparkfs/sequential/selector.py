"""SequentialFeatureSelector: adds or removes candidates by the cross-validated score of a model."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd
from pyspark.ml import Estimator
from pyspark.ml.evaluation import Evaluator
from pyspark.sql.types import StructType
lazy from matplotlib.figure import Figure

from sparkfs._base.estimator import SelectionResult, Selector
from sparkfs._base.groups import GroupedSelectorModel, HasFeatureGroups
from sparkfs._base.params import (
    Choice,
    ColumnName,
    Flag,
    HasSeed,
    Integer,
    NestedParam,
    Number,
)
from sparkfs._data.input_spec import InputSpec
from sparkfs._data.schema import Schema
from sparkfs._data.table import Table
from sparkfs._encoding.assembler import Assembler
from sparkfs._encoding.encoder import learn_encodings
from sparkfs._estimators.param_support import SPARK_ENGINE
from sparkfs._estimators.slot_params import find_slot_params, resolve_slot_params
from sparkfs._estimators.spec import EstimatorSpec, get_param_value
from sparkfs._log import warn
from sparkfs._spark.context import FitContext
from sparkfs.boruta.rounds import estimate_relevance_bytes, find_relevant_candidates
from sparkfs.sequential import history
from sparkfs.sequential.checks import check_holdout, check_label_type, prepare_input_spec
from sparkfs.sequential.config import SearchConfig
from sparkfs.sequential.cost_params import CostParams, check_costs, resolve_costs
from sparkfs.sequential.folds import create_folds
from sparkfs.sequential.scorers.factory import create_scorer_factory
from sparkfs.sequential.search import Step, StoppingCriterion
from sparkfs.sequential.search_factory import prepare_search, run_cost_search
lazy from sparkfs.sequential.plot import plot_search

_SPLIT_PARAMS = {
    "fold": "foldCol",
    "group": "groupCol",
    "time": "timeCol",
    "validation": "validationIndicatorCol",
}
"""The Params that define the folds, keyed by column role."""

_METRIC_DEGREES = {"r2": 0, "rmse": 1, "mae": 1, "mse": 2, "var": 2}
"""Multiplying the label by a factor multiplies the metric by this power of it."""


class _SequentialParams(CostParams, HasSeed, HasFeatureGroups):
    estimator = NestedParam[Estimator](
        "The estimator fitted on each subset. It may be a Pipeline or a tuner.", Estimator
    )
    evaluator = NestedParam[Evaluator](
        "The metric. Its labelCol must be the estimator's.", Evaluator
    )
    direction = Choice(
        "The search strategy: add one candidate per step, remove one per step, try each once in "
        "the order of their individual scores, or remove dropFraction of them per step.",
        *("forward", "backward", "ranked", "recursive"),
    )
    descending = Flag("For 'ranked': try the best candidate first. If False, the worst.", True)
    floating = Flag("Backtrack after each step while that finds a best subset of its size.", False)
    numFeatures = Integer("Stop at this many candidates, keepCols included.")
    minImprovement = Number(
        "A step's score gain must be strictly greater than this, which may be negative. If this "
        "and numFeatures are unset, a gain must be significant, or be non-negligible and come from "
        "a candidate that passes Boruta's test."
    )
    dropFraction = Number(
        "For 'recursive': the fraction of the candidates that each step removes.",
        0.2,
        0,
        1,
        is_exclusive=True,
    )
    numFolds = Integer("Cross-validation folds. 1 scores on the training rows.", 3, max_value=100)
    foldCol = ColumnName("A column that gives each row's fold, from 0 to numFolds - 1.")
    groupCol = ColumnName(
        "Rows with the same value are not independent. Without timeCol, they stay in one fold."
    )
    timeCol = ColumnName("A time column. A fold's training rows precede its validation rows.")
    validationIndicatorCol = ColumnName(
        "A boolean column for one fixed holdout: true for validation rows, false for training rows."
    )
    engine = Choice("'spark' forces real MLlib fits.", "auto", "spark")
    racing = Flag("Skip moves that are significantly worse on a fold or a row sample.", True)
    maxRowsPerFit = Integer(
        "The maximum number of rows that a fast tree scorer trains on, and scores on. If unset, "
        "1,000,000, or fewer if the candidate values of that many rows would exceed 256 MB."
    )
    parallelism = Integer(
        "Concurrent MLlib fits. If unset, derived from the core count and data size.", max_value=256
    )

    getEstimator = estimator.create_getter()
    getEvaluator = evaluator.create_getter()
    getDirection = direction.create_getter()
    getDescending = descending.create_getter()
    getFloating = floating.create_getter()
    getNumFeatures = numFeatures.create_getter()
    getMinImprovement = minImprovement.create_getter()
    getDropFraction = dropFraction.create_getter()
    getNumFolds = numFolds.create_getter()
    getFoldCol = foldCol.create_getter()
    getGroupCol = groupCol.create_getter()
    getTimeCol = timeCol.create_getter()
    getValidationIndicatorCol = validationIndicatorCol.create_getter()
    getEngine = engine.create_getter()
    getRacing = racing.create_getter()
    getMaxRowsPerFit = maxRowsPerFit.create_getter()
    getParallelism = parallelism.create_getter()


class SequentialFeatureSelectorModel(GroupedSelectorModel, _SequentialParams):
    """The model fitted by `SequentialFeatureSelector`.

    ``report()`` adds ``rank``, ``step``, ``score``, ``rowsScored``, ``importance`` and
    ``importanceError``, and with costs ``cost`` and ``scoreIfAdded``.
    """

    @property
    def history(self) -> pd.DataFrame:
        """A row for each step: ``step``, ``action``, ``feature``, ``score``, ``foldScores``.

        Steps after `selectedStep` were explored but not accepted. A recursive search
        begins with a row for all the candidates, and adds the ``size`` after each step.
        With ``featureCosts`` or ``budget``, ``cost`` is the total after each step.
        """
        return self._get_detail("history").copy()

    @property
    def selectedStep(self) -> int:
        """The index of the step that produced the selected subset, or 0 for the initial subset."""
        return self._get_detail("selectedStep")

    @property
    def engineUsed(self) -> str:
        """A fast scorer, such as ``"leastSquares"``, or ``"spark"`` for real MLlib fits."""
        return self._get_detail("engineUsed")

    def plot(self) -> Figure:
        """Plot the score at each step, with its range over the folds, or else against cost."""
        return plot_search(self.history, self._details, self.getBudget())


class SequentialFeatureSelector(Selector[SequentialFeatureSelectorModel], _SequentialParams):
    """Adds or removes one candidate at a time, by the cross-validated score of any estimator.

    The input is read once and cached. Spark's linear models and trees have fast scorers, which
    share each pass among all candidates. Any other estimator is fitted numFolds times for each
    candidate at each step. ``direction="recursive"`` fits only numFolds times per step, and
    removes ``dropFraction`` of the candidates in each.

    >>> from pyspark.ml.evaluation import RegressionEvaluator
    >>> from pyspark.ml.regression import LinearRegression
    >>> data = spark.range(300).selectExpr("sin(id) a", "cos(id) b", "sin(7 * id) noise")
    >>> data = data.selectExpr("*", "3 * a + b + randn(1) / 10 AS label")
    >>> selector = SequentialFeatureSelector(
    ...     inputCols=["a", "b", "noise"],
    ...     estimator=LinearRegression(),
    ...     evaluator=RegressionEvaluator(),
    ... )
    >>> selector.fit(data).selectedCols
    ['a', 'b']
    """

    _model_class = SequentialFeatureSelectorModel
    _evaluates_slot_groups = True
    _max_unscanned_slots = 4096

    setEstimator = _SequentialParams.estimator.create_setter()
    setEvaluator = _SequentialParams.evaluator.create_setter()
    setDirection = _SequentialParams.direction.create_setter()
    setDescending = _SequentialParams.descending.create_setter()
    setFloating = _SequentialParams.floating.create_setter()
    setNumFeatures = _SequentialParams.numFeatures.create_setter()
    setMinImprovement = _SequentialParams.minImprovement.create_setter()
    setDropFraction = _SequentialParams.dropFraction.create_setter()
    setNumFolds = _SequentialParams.numFolds.create_setter()
    setFoldCol = _SequentialParams.foldCol.create_setter()
    setGroupCol = _SequentialParams.groupCol.create_setter()
    setTimeCol = _SequentialParams.timeCol.create_setter()
    setValidationIndicatorCol = _SequentialParams.validationIndicatorCol.create_setter()
    setEngine = _SequentialParams.engine.create_setter()
    setRacing = _SequentialParams.racing.create_setter()
    setMaxRowsPerFit = _SequentialParams.maxRowsPerFit.create_setter()
    setParallelism = _SequentialParams.parallelism.create_setter()
    setFeatureGroups = HasFeatureGroups.featureGroups.create_setter()
    setFeatureCosts = CostParams.featureCosts.create_setter()
    setBudget = CostParams.budget.create_setter()
    setSeed = HasSeed.seed.create_setter()

    def _open_table(self, context: FitContext, input_spec: InputSpec) -> Table:
        input_spec = prepare_input_spec(input_spec, self._get_estimator_spec())
        input_spec = replace(input_spec, handle_invalid=self.getHandleInvalid())
        return Table(context, input_spec, self.getSeed())

    def _select_features(self, table: Table, required_indices: list[int]) -> SelectionResult:
        estimator_spec = self._get_estimator_spec()
        groups = table.input_spec.feature_groups
        candidate_names, required_indices = groups.names, groups.find_required_ids(required_indices)
        config = self._create_search_config(
            len(candidate_names), required_indices, self._rescale_min_improvement(table.input_spec)
        )
        config = replace(config, costs=resolve_costs(self, table.input_spec, required_indices))
        folds = create_folds(table, estimator_spec, self.getNumFolds(), config.has_paired_tests)
        assembler = self._create_assembler(table)
        resolved_spec = resolve_slot_params(
            estimator_spec.apply_seed(table.seed), table.input_spec, assembler
        )
        relevance_bytes = estimate_relevance_bytes(table) if config.has_paired_tests else 0
        factory = create_scorer_factory(
            table, resolved_spec, folds, assembler, config, relevance_bytes
        )

        def report_step(step: Step) -> None:
            table.context.progress.report_status(
                history.describe_step(step, candidate_names, estimator_spec.metric_name)
            )

        def find_relevant_indices() -> frozenset[int]:
            if estimator_spec.label_column is None:
                return frozenset()
            return find_relevant_candidates(table, estimator_spec.is_classification)

        search, run_search = prepare_search(factory, report_step, find_relevant_indices)
        try:
            selected_index = run_search()
        except BaseException:
            if hint := history.format_resume_hint(
                search, candidate_names, config.is_additive, self._is_vector_input
            ):
                if self.getFeatureGroups() and not config.is_additive:
                    hint += " List each group's columns in it, and remove the other featureGroups."
                with suppress(UserWarning):  # A warning raised as an error must not mask this one.
                    warn(hint)
            raise
        if np.isnan(search.steps[selected_index].score):
            raise ValueError(
                f"The metric {estimator_spec.metric_name} was NaN for every subset. Check that "
                "each fold has enough rows and a nonconstant label, and that no feature is NaN."
            )

        cost_search = run_cost_search(search, selected_index, config)
        subset = (cost_search.steps[-1] if cost_search else search.steps[selected_index]).subset
        metric_name = estimator_spec.metric_name
        report = history.build_report(
            search, selected_index, candidate_names, metric_name, table.row_count, cost_search
        )
        details = history.build_details(search, selected_index, candidate_names, cost_search)
        return SelectionResult(
            is_selected=np.isin(np.arange(len(candidate_names)), list(subset)),
            reasons=report.pop("reason").tolist(),
            statistics=dict(report),
            details=details | {"engineUsed": factory.engine, "metric": metric_name},
        ).expand_groups(groups.ids)

    def _create_assembler(self, table: Table) -> Assembler:
        handle_invalid, candidates = self.getHandleInvalid(), table.input_spec.candidates
        encodings = learn_encodings(
            table, candidates, self._is_vector_input, needs_medians=handle_invalid == "impute"
        )
        return Assembler(encodings, self.getCategoricalEncoding(), handle_invalid)

    def _rescale_min_improvement(self, input_spec: InputSpec) -> float | None:
        """Convert ``minImprovement`` to the units of scores computed on a rescaled label."""
        min_gain, label_column = self.getMinImprovement(), input_spec.roles.get("label", "")
        if not min_gain or label_column not in input_spec.column_rescalings:
            return min_gain
        if (degree := _METRIC_DEGREES.get(self._get_estimator_spec().metric_name)) is None:
            raise ValueError(
                f"labelCol={label_column!r} must be rescaled for numerical stability, but "
                f"minImprovement={min_gain:g} cannot be rescaled for this evaluator's metric. "
                "Convert the label to other units, or unset minImprovement."
            )
        return math.prod(
            [min_gain, *[float(input_spec.column_rescalings[label_column].factor[0])] * degree]
        )

    def _create_search_config(
        self, candidate_count: int, required_indices: list[int], min_gain: float | None
    ) -> SearchConfig:
        subset_size = self.getNumFeatures()
        if (
            subset_size is not None
            and subset_size > candidate_count
            and self.getAllowMissingColumns()
        ):
            subset_size = (
                candidate_count  # An earlier stage left fewer than numFeatures candidates.
            )
        if subset_size is not None and not len(required_indices) <= subset_size <= candidate_count:
            raise ValueError(
                f"numFeatures={subset_size} is out of range for {candidate_count} candidates, of "
                "which "
                f"{len(required_indices)} are in keepCols. Set it to an integer "
                f"from {max(len(required_indices), 1)} to {candidate_count}."
            )
        return SearchConfig(
            candidate_count=candidate_count,
            required_indices=frozenset(required_indices),
            criterion=StoppingCriterion(subset_size, min_gain),
            direction=self.getDirection(),
            is_descending=self.getDescending(),
            is_floating=self.getFloating(),
            has_racing=self.getRacing(),
            drop_fraction=self.getDropFraction(),
            is_mllib_forced=self.getEngine() == SPARK_ENGINE,
            max_rows_per_fit=self.getMaxRowsPerFit(),
            parallelism=self.getParallelism(),
        )

    def _get_estimator_spec(self) -> EstimatorSpec:
        examples = {"estimator": "LinearRegression()", "evaluator": "RegressionEvaluator()"}
        for param_name, example in examples.items():
            if not self.isSet(param_name):
                raise ValueError(
                    f"{param_name} is not set. Set it, for example {param_name}={example}."
                )
        estimator_spec = EstimatorSpec(self.getEstimator(), self.getEvaluator())
        return estimator_spec.apply_weight_column(self.getWeightCol()).rank_by_probability()

    def _check_params(self) -> None:
        split_params = [name for name in _SPLIT_PARAMS.values() if self.isSet(name)]
        if len(split_params) > 1 and split_params != ["groupCol", "timeCol"]:
            raise ValueError(
                f"{' and '.join(split_params)} each define the folds. Set only one of them, "
                "or groupCol with timeCol."
            )
        if self.getNumFolds() == 1 and split_params in (["foldCol"], ["groupCol"]):
            raise ValueError(
                f"{split_params[0]} requires numFolds > 1, but numFolds=1. Unset one of them."
            )
        if self.getFloating() and self.getDirection() not in ("forward", "backward"):
            raise ValueError(
                "floating=True requires direction 'forward' or 'backward', "
                f"not {self.getDirection()!r}. Unset floating."
            )

    def _get_roles(self) -> dict[str, str | None]:
        estimator_spec = self._get_estimator_spec()
        split_columns = {role: get_param_value(self, name) for role, name in _SPLIT_PARAMS.items()}
        target_columns = {
            "label": estimator_spec.label_column,
            "offset": estimator_spec.offset_column,
        }
        return super()._get_roles() | target_columns | estimator_spec.weight_columns | split_columns

    def _list_role_columns(self, schema: StructType) -> list[str]:
        estimator_names = self._get_estimator_spec().list_input_columns(schema.names)
        return [*super()._list_role_columns(schema), *estimator_names]

    def validate(self, schema: StructType) -> None:
        estimator_spec = self._get_estimator_spec()
        if (holdout_column := self.getValidationIndicatorCol()) is not None:
            check_holdout(estimator_spec, Schema(schema), holdout_column)
        super().validate(schema)
        check_costs(self._expand_patterns(schema), schema)
        check_label_type(estimator_spec, Schema(schema))
        find_slot_params(estimator_spec)  # Raises if a per-slot Param cannot be remapped.

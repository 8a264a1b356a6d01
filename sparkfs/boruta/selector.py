"""BorutaSelector: select every candidate that is more important than shuffled copies."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from pyspark.ml import Estimator
from pyspark.ml.classification import GBTClassifier
from pyspark.sql.types import StructType
lazy from matplotlib.figure import Figure

from sparkfs._base.estimator import MAX_SLOTS, SelectionResult, Selector
from sparkfs._base.groups import GroupedSelectorModel, HasFeatureGroups
from sparkfs._base.params import (
    Choice,
    ColumnName,
    Flag,
    HasSeed,
    Integer,
    NestedParam,
    Number,
    SelectorParams,
    TypedParam,
)
from sparkfs._base.reasons import Reason
from sparkfs._data.input_spec import InputSpec
from sparkfs._data.label import check_label_type, infer_target
from sparkfs._data.label_codes import ClassTarget
from sparkfs._data.schema import Schema
from sparkfs._data.table import Table
from sparkfs._estimators.param_support import SPARK_ENGINE, UnsupportedEstimatorError
from sparkfs._estimators.tree_learners import create_tree_learner
from sparkfs._log import format_bytes, format_names, logger, warn
from sparkfs._models.tree.base import TreeLearner
from sparkfs._spark.context import FitContext
from sparkfs._spark.memory import check_task_memory
from sparkfs.boruta.binomial_test import CONFIRMED_CODE, REJECTED_CODE, TENTATIVE_CODE, BorutaTest
from sparkfs.boruta.constants import PERMUTATION_TAIL_FACTOR
from sparkfs.boruta.diagnostics import find_leaks
from sparkfs.boruta.estimator_forest import EstimatorForest
from sparkfs.boruta.estimators import (
    check_estimator,
    configure_estimator,
    get_sentinel,
    infer_label_type,
)
from sparkfs.boruta.history import (
    DECISION_NAMES,
    build_history,
    compute_ranks,
    detect_entity_columns,
    format_reason,
)
from sparkfs.boruta.mllib_rounds import MLlibRoundRunner
from sparkfs.boruta.observations import RowPreprocessor
from sparkfs.boruta.rounds import (
    DRIVER_BYTES_PER_SLOT,
    MAX_ROWS_PER_TREE,
    ForestRoundRunner,
    create_default_forest,
    run_rounds,
)
lazy from sparkfs.boruta.plot import plot_boruta


class _BorutaParams(SelectorParams, HasSeed, HasFeatureGroups):
    labelCol = ColumnName("The label: numbers, strings or booleans.", "label")
    labelType = Choice("The type of labelCol.", "auto", "categorical", "continuous")
    maxIter = Integer("The maximum number of rounds.", BorutaTest.max_rounds)
    alpha = Number(
        "Each test's significance level.", 0.01, min_value=0, max_value=0.5, is_exclusive=True
    )
    correction = Choice(
        "The multiplicity correction of alpha.", "holm", "bonferroni", "fdr", "none"
    )
    percentile = Number(
        "A hit is an importance above zero and above this percentile of the shadow importances.",
        100.0,
        min_value=0,
        max_value=100,
    )
    tentative = Choice(
        "The policy for tentative candidates. 'resolve' selects one if its median importance "
        "exceeds the median shadow threshold.",
        *("resolve", "keep", "drop"),
    )
    fixedTrials = Flag("Run all maxIter rounds with every candidate, and test once.", False)
    groupCol = ColumnName("The group id. Candidates are tested between and within groups.")
    timeCol = ColumnName(
        "The time of each row. Autocorrelated columns must also exceed time-shifted shadows."
    )
    importance = Choice("The built-in forest's importance measure.", "gain", "permutation")
    estimator = NestedParam[Estimator](
        "MLlib, xgboost.spark or SynapseML trees that replace the built-in forest.", Estimator
    )
    engine = Choice("'spark' fits the estimator in Spark in every round.", "auto", "spark")
    numTrees = Integer("The tree count per round. If unset, 4 on large data to 256 on small.")
    maxDepth = Integer("The maximum tree depth. If unset, 4 to 7 by row count.", max_value=15)
    maxRowsPerTree = Integer(
        "The maximum rows per tree.", MAX_ROWS_PER_TREE, min_value=100, max_value=10_000_000
    )

    getLabelCol = labelCol.create_getter()
    getLabelType = labelType.create_getter()
    getMaxIter = maxIter.create_getter()
    getAlpha = alpha.create_getter()
    getCorrection = correction.create_getter()
    getPercentile = percentile.create_getter()
    getTentative = tentative.create_getter()
    getFixedTrials = fixedTrials.create_getter()
    getGroupCol = groupCol.create_getter()
    getTimeCol = timeCol.create_getter()
    getImportance = importance.create_getter()
    getEstimator = estimator.create_getter()
    getEngine = engine.create_getter()
    getNumTrees = numTrees.create_getter()
    getMaxDepth = maxDepth.create_getter()
    getMaxRowsPerTree = maxRowsPerTree.create_getter()


class BorutaSelectorModel(GroupedSelectorModel, _BorutaParams):
    """Fitted by `BorutaSelector`.

    ``report()`` adds ``rank`` (1 is best), ``decision``, ``hits``, ``rounds``, ``importance``
    (the median), ``likelyLeak`` and ``repeatsByEntity``.
    """

    @property
    def confirmedCols(self) -> list[str]:
        """Candidates with a hit in significantly more than half of the rounds."""
        return self._filter_by_decision("confirmed")

    @property
    def tentativeCols(self) -> list[str]:
        """Candidates that were neither confirmed nor rejected, whether selected or not."""
        return self._filter_by_decision("tentative")

    @property
    def rejectedCols(self) -> list[str]:
        """Candidates with a hit in significantly fewer than half of the rounds."""
        return self._filter_by_decision("rejected")

    @property
    def history(self) -> pd.DataFrame:
        """One row for each round and each candidate that was not yet rejected.

        Its columns are ``round``, ``feature``, ``importance``, ``shadowThreshold`` and ``hit``.
        """
        return self._get_detail("history").copy()

    def plot(self) -> Figure:
        """Plot each candidate's importances against the shadows', and its hits against the null."""
        return plot_boruta(
            self._get_group_report(), self.history, tuple(self._get_detail("bounds"))
        )

    def _filter_by_decision(self, decision: str) -> list[str]:
        report = self._selection.report
        return report["feature"][report["decision"] == decision].tolist()


class BorutaSelector(Selector[BorutaSelectorModel], _BorutaParams):
    """Selects all candidates that are relevant to the label, redundant or not.

    Each round grows a forest on the candidates and on shuffled copies of them, the shadows. A
    candidate whose importance exceeds every shadow's scores a hit, and binomial tests on its hit
    count confirm or reject it (Kursa and Rudnicki 2010, Journal of Statistical Software 36(11)).

    Use it to remove noise columns from a wide table. It detects nonlinear effects and interactions,
    and strings and missing values need no preprocessing. The input is read once, and after it is
    encoded the cost of a round is independent of the row count.

    >>> rows = [(i % 7 * 1.0, i % 5 * 1.0, i % 7 > 3) for i in range(350)]
    >>> data = spark.createDataFrame(rows, ["signal", "noise", "label"])
    >>> model = BorutaSelector(inputCols=["signal", "noise"]).fit(data)
    >>> model.confirmedCols, model.rejectedCols
    (['signal'], ['noise'])
    """

    _model_class = BorutaSelectorModel

    setLabelCol = _BorutaParams.labelCol.create_setter()
    setLabelType = _BorutaParams.labelType.create_setter()
    setMaxIter = _BorutaParams.maxIter.create_setter()
    setAlpha = _BorutaParams.alpha.create_setter()
    setCorrection = _BorutaParams.correction.create_setter()
    setPercentile = _BorutaParams.percentile.create_setter()
    setTentative = _BorutaParams.tentative.create_setter()
    setFixedTrials = _BorutaParams.fixedTrials.create_setter()
    setGroupCol = _BorutaParams.groupCol.create_setter()
    setTimeCol = _BorutaParams.timeCol.create_setter()
    setImportance = _BorutaParams.importance.create_setter()
    setEstimator = _BorutaParams.estimator.create_setter()
    setEngine = _BorutaParams.engine.create_setter()
    setNumTrees = _BorutaParams.numTrees.create_setter()
    setMaxDepth = _BorutaParams.maxDepth.create_setter()
    setMaxRowsPerTree = _BorutaParams.maxRowsPerTree.create_setter()
    setFeatureGroups = HasFeatureGroups.featureGroups.create_setter()
    setSeed = _BorutaParams.seed.create_setter()

    def _open_table(self, context: FitContext, input_spec: InputSpec) -> Table:
        return Table(context, input_spec, self.getSeed())

    def _select_features(self, table: Table, required_indices: list[int]) -> SelectionResult:
        feature_names = [candidate.name for candidate in table.input_spec.candidates]
        groups = table.input_spec.feature_groups
        preprocessor = RowPreprocessor.fit(table, infer_target(table, self._resolve_label_type()))
        preprocessor = preprocessor.replace_sentinel(table, get_sentinel(self.getEstimator()))
        test = BorutaTest(
            len(groups),
            max_rounds=self.getMaxIter(),
            alpha=self.getAlpha(),
            correction=self.getCorrection(),
            percentile=self.getPercentile(),
            has_fixed_trials=self.getFixedTrials(),
            required_indices=groups.find_required_ids(required_indices),
        )
        runner, progress = self._create_runner(table, preprocessor), table.context.progress
        tail_factor = PERMUTATION_TAIL_FACTOR if self.getImportance() == "permutation" else 1.0
        run_rounds(progress, runner, test, groups.slot_ids, tail_factor)
        if test.round_count < test.min_rounds and np.all(test.decisions == TENTATIVE_CODE):
            warn(
                f"Nothing can be decided in maxIter={test.round_count} rounds, so every candidate "
                f"is tentative. At alpha={test.alpha:g}, raise it to {test.min_rounds} or more."
            )

        is_selected = {
            "resolve": test.resolve_tentative(),
            "keep": test.decisions != REJECTED_CODE,
            "drop": test.decisions == CONFIRMED_CODE,
        }[self.getTentative()]
        is_selected[list(test.required_indices)] = True
        sample = preprocessor.transform(table.sample)
        leak_mask = find_leaks(
            sample, preprocessor.target, test.decisions[groups.ids] != REJECTED_CODE
        )
        if leak_mask.any():
            logger.warning(
                "Likely leak: each of %s almost determines the label. Check that it is available "
                "at prediction time.",
                format_names([feature_names[i] for i in np.flatnonzero(leak_mask)]),
            )

        entity_mask = detect_entity_columns(table.input_spec, sample, test)
        if (entity_mask & is_selected[groups.ids]).any():
            entity_names = format_names([feature_names[i] for i in np.flatnonzero(entity_mask)])
            warn(
                "Detected repeated entities, such as customers. These columns are constant within "
                f"each entity: {entity_names}. Such a column is selected even if it is noise, "
                "because it identifies the entity. To generalize to new entities, set groupCol to "
                "the entity id column."
            )

        round_counts = np.isfinite(test.importances).sum(axis=0)
        reasons = []
        for slot, i in enumerate(groups.ids):
            outcome = test.decisions[i], test.hit_counts[i], round_counts[i], is_selected[i]
            reason_text = format_reason(*outcome, self.getTentative())
            if leak_mask[slot]:
                reason_text += " Likely leak: it almost determines the label."
            if entity_mask[slot]:
                reason_text += " It is constant within inferred repeated entities."
            reasons.append(Reason(DECISION_NAMES[test.decisions[i]], reason_text))
        statistics = {
            "rank": compute_ranks(test, is_selected)[groups.ids],
            "decision": [DECISION_NAMES[decision] for decision in test.decisions[groups.ids]],
            "hits": test.hit_counts[groups.ids],
            "rounds": round_counts[groups.ids],
            "importance": test.compute_median_importances()[groups.ids],
            "likelyLeak": leak_mask,
            "repeatsByEntity": entity_mask,
        }
        test_summary = [test.round_count, *test.compute_hit_bounds()]
        details = {"history": build_history(test, groups.names), "bounds": test_summary}
        return SelectionResult(is_selected[groups.ids], reasons, statistics, details)

    def _create_runner(
        self, table: Table, preprocessor: RowPreprocessor
    ) -> ForestRoundRunner | MLlibRoundRunner:
        seed, target = self.getSeed() % 2**64, preprocessor.target
        class_count = len(target) if isinstance(target, ClassTarget) else 0
        forest = replace(
            create_default_forest(table, class_count),
            max_rows=self.getMaxRowsPerTree(),
            tree_count=self.getNumTrees(),
            max_depth=self.getMaxDepth(),
            is_permutation=self.getImportance() == "permutation",
            seed=seed,
        )
        if (estimator := self.getEstimator()) is not None:
            if isinstance(estimator, GBTClassifier) and class_count > 2:
                raise ValueError(
                    f"GBTClassifier supports 2 classes, but labelCol has {class_count}. Set "
                    "estimator to a RandomForestClassifier or SparkXGBClassifier, or unset it."
                )
            try:
                learner = self._create_learner(class_count)
                binary_learner = self._create_learner(min(class_count, 2))
            except UnsupportedEstimatorError as error:
                self._check_spark_fits(error)
                status = f"expect one Spark fit a round, because {error}"
                table.context.progress.report_status(status)
                return MLlibRoundRunner(table, preprocessor, estimator, seed)
            common_args = forest.is_categorical, class_count, forest.max_rows
            forest = EstimatorForest(
                *common_args, seed=seed, learner=learner, binary_learner=binary_learner
            )
            if table.row_count > forest.max_rows:
                logger.info("Each fit samples at most maxRowsPerTree=%d rows", forest.max_rows)
        hint = "lower maxRowsPerTree, the tree depth or the tree count"
        check_task_memory(table.context, forest.estimate_bytes(table.row_count), hint)
        return ForestRoundRunner(table, preprocessor, forest, self.getMaxIter())

    def _create_learner(self, class_count: int) -> TreeLearner:
        """Create the estimator's Spark-free equivalent, or raise `UnsupportedEstimatorError`."""
        if self.getEngine() == SPARK_ENGINE:
            raise UnsupportedEstimatorError("engine is 'spark'")
        seed = self.getSeed() % 2**31
        estimator = configure_estimator(self.getEstimator(), class_count, False, seed)
        return create_tree_learner(estimator, class_count)

    def validate(self, schema: StructType) -> None:
        super().validate(schema)
        label_column = self._resolve_column_param("labelCol") or self.getLabelCol()
        check_label_type(
            Schema(schema).get_field(label_column, "labelCol"), self._resolve_label_type()
        )

    def _check_params(self) -> None:
        if (estimator := self.getEstimator()) is None:
            if self.getEngine() == SPARK_ENGINE:
                raise ValueError("engine='spark', but no estimator is set. Set estimator.")
            return
        check_estimator(estimator, is_weighted=self.getWeightCol() is not None)
        unused_params: list[TypedParam[Any]] = [self.importance, self.numTrees, self.maxDepth]
        try:
            self._create_learner(2 * (infer_label_type(estimator) == "categorical"))
        except UnsupportedEstimatorError as error:
            self._check_spark_fits(error)
            unused_params.append(self.maxRowsPerTree)
        for param in unused_params:
            if self.isSet(param) and self.getOrDefault(param) != param.default:
                raise ValueError(
                    f"{param.name}={self.getOrDefault(param)!r}, but only the built-in trees use "
                    f"it. Unset {param.name}, and configure the estimator instead."
                )

    def _check_spark_fits(self, error: UnsupportedEstimatorError) -> None:
        if (time_column := self.getTimeCol()) is not None:
            raise ValueError(
                f"timeCol={time_column!r} requires the built-in forest or fast fits, but each "
                f"round would be a Spark fit, because {error}. Change or unset estimator and "
                "engine, or unset timeCol."
            ) from None

    def _get_roles(self) -> dict[str, str | None]:
        return {
            "label": self._resolve_column_param("labelCol") or self.getLabelCol(),
            "weight": self._resolve_column_param("weightCol"),
            "group": self.getGroupCol(),
            "time": self.getTimeCol(),
        }

    def _resolve_column_param(self, param_name: str) -> str | None:
        """Return the column Param ``param_name``, on which selector and estimator must agree."""
        stages = [
            s for s in (self, self.getEstimator()) if s is not None and s.hasParam(param_name)
        ]
        columns = list(
            dict.fromkeys(s.getOrDefault(param_name) for s in stages if s.isSet(param_name))
        )
        if len(columns) > 1:
            raise ValueError(
                f"{param_name} is {columns[0]!r}, but the estimator's is {columns[1]!r}. Set just "
                "one."
            )
        return columns[0] if columns else None

    def _resolve_label_type(self) -> str:
        """Return the label type that the estimator requires, if any, or else ``labelType``."""
        estimator, label_type = self.getEstimator(), self.getLabelType()
        if (required_type := infer_label_type(estimator)) is None:
            return label_type
        if label_type not in ("auto", required_type):
            raise ValueError(
                f"labelType is {label_type!r}, but a {type(estimator).__name__} needs a "
                f"{required_type} label. Unset labelType, or change the estimator."
            )
        return required_type

    def _check_width(self, slot_count: int) -> None:
        if slot_count > MAX_SLOTS:
            raise ValueError(
                f"BorutaSelector supports at most {MAX_SLOTS:,} candidates. For {slot_count:,} it "
                f"would need {format_bytes(DRIVER_BYTES_PER_SLOT * slot_count)} of driver memory. "
                "Reduce the candidate count first, with QualityFilter's maxDominant or with "
                "UnivariateFeatureSelector."
            )

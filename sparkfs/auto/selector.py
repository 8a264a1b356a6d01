"""AutoSelector and its Model."""

import html
import itertools
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import pandas as pd
from pyspark.ml import Estimator
from pyspark.ml.evaluation import Evaluator
from pyspark.sql import DataFrame
from pyspark.sql.types import StructType
lazy from matplotlib.figure import Figure

from sparkfs._base.candidates import find_columns, find_roles, infer_candidates, match_fields
from sparkfs._base.estimator import Selector
from sparkfs._base.groups import (
    GroupedSelectorModel,
    HasFeatureGroups,
    apply_exclusions,
    assign_groups,
    remove_candidates,
)
from sparkfs._base.number_formats import format_number
from sparkfs._base.params import (
    ColumnName,
    ColumnNames,
    HasSeed,
    Integer,
    NestedParam,
    Number,
)
from sparkfs._base.selection import SelectionResult
from sparkfs._data.array_lengths import find_ragged_arrays
from sparkfs._data.checks import check_batch_frame
from sparkfs._data.input_spec import InputSpec
from sparkfs._data.schema import Schema, get_candidate_kind, get_column_kind
from sparkfs._data.struct_fields import NestedSchema
from sparkfs._data.table import Table
from sparkfs._data.value_counts import select_aliased_columns
from sparkfs._encoding.slicer import create_temp_name
from sparkfs._estimators.spec import EstimatorSpec
from sparkfs._log import format_names, logger
from sparkfs._spark.caching import cache_frame
from sparkfs._spark.context import FitContext
from sparkfs.auto.estimators import check_estimator_spec, create_estimator_spec, get_label_type
from sparkfs.auto.holdout import Holdout
from sparkfs.auto.label import count_classes, prepare_label, summarize_label
from sparkfs.auto.scoring import HOLDOUT_ROLE
from sparkfs.auto.screening import PASSTHROUGH_CODES
from sparkfs.auto.stages import StageConfig, run_stages
from sparkfs.correlation.selector import MAX_CANDIDATES
from sparkfs.quality.drift import DriftModel, add_drift_state
from sparkfs.sequential.checks import prepare_input_spec
from sparkfs.sequential.cost_params import CostParams, check_costs, resolve_costs
lazy from sparkfs.sequential.plot import plot_search


class _AutoParams(CostParams, HasSeed, HasFeatureGroups):
    labelCol = ColumnName("The label: numbers, strings or booleans.", "label")
    excludeCols = ColumnNames("Names or patterns of columns that are not candidates.")
    estimator = NestedParam[Estimator](
        "The model to select for. If unset, built-in boosted trees.", Estimator
    )
    evaluator = NestedParam[Evaluator](
        "The metric. If unset, areaUnderROC for two classes, logLoss for more, deviance for a "
        "non-Gaussian GLM, and else rmse.",
        Evaluator,
    )
    maxScoreLoss = Number(
        "The score that may be lost for a smaller set, as a fraction of the gain over a constant.",
        0.005,
        min_value=0,
        max_value=1,
    )
    numFeatures = Integer("Select the best this many instead, or fewer if the rest are noise.")
    groupCol = ColumnName("Rows with the same value are not independent.")
    timeCol = ColumnName("A time column. Validation rows are later than all training rows.")
    holdoutFraction = Number(
        "The fraction of the rows that no step sees, and on which the Model's scores are measured.",
        min_value=0,
        max_value=1,
        is_exclusive=True,
    )

    getLabelCol = labelCol.create_getter()
    getExcludeCols = excludeCols.create_getter()
    getEstimator = estimator.create_getter()
    getEvaluator = evaluator.create_getter()
    getMaxScoreLoss = maxScoreLoss.create_getter()
    getNumFeatures = numFeatures.create_getter()
    getGroupCol = groupCol.create_getter()
    getTimeCol = timeCol.create_getter()
    getHoldoutFraction = holdoutFraction.create_getter()


class AutoSelectorModel(GroupedSelectorModel, DriftModel, _AutoParams):
    """Fitted by `AutoSelector`.

    ``report()`` adds ``stage``, ``rank`` (1 is best), ``importance``, ``importanceError``,
    ``likelyLeak`` and ``repeatsByEntity``.
    """

    @property
    def droppedCols(self) -> list[str]:
        """Names of the candidates that ``transform`` drops. It keeps ids and dates."""
        if self._selection.is_vector_input:
            return super().droppedCols
        report = self._selection.report
        is_kept = report["selected"] | report["reasonCode"].isin(PASSTHROUGH_CODES)
        return report["feature"][~is_kept].tolist()

    @property
    def history(self) -> pd.DataFrame:
        """A row for each ``size`` of the elimination, with its cross-validated ``score``."""
        return self._get_detail("history").copy()

    @property
    def scores(self) -> dict[str, Any]:
        """The ``metric``, and its value on all usable ``candidates`` and on the ``selected`` ones.

        They are measured on the holdout if ``holdoutFraction`` is set, and else cross-validated.
        """
        candidate_score, selected_score = self._get_detail("scores").tolist()
        return {
            "metric": self._metric_name,
            "candidates": candidate_score,
            "selected": selected_score,
        }

    def plot(self) -> Figure:
        """Plot the score at each size, with its range over the folds, or else against cost."""
        return plot_search(self.history, self._details, self.getBudget())

    def _repr_html_(self) -> str:
        report = self._selection.report
        message = html.escape(_format_leak_warning(report["feature"], report["likelyLeak"]))
        return f"<p><strong>{message}</strong></p>" * bool(message) + super()._repr_html_()

    def _describe_scores(self) -> str:
        candidate_score, selected_score = map(format_number, self._details["scores"])
        method = "on the holdout" if self.getHoldoutFraction() else "cross-validated"
        return (
            f"{self._metric_name}, {method}: {selected_score} with the selection, and "
            f"{candidate_score} with all usable candidates."
        )


class AutoSelector(Selector[AutoSelectorModel], _AutoParams):
    """Selects the smallest set of a raw table's columns that scores as well as all of them.

    On one read of the input, it drops empty, constant, identifier and duplicate columns, marks the
    relevant ones with Boruta, ranks them by recursive elimination, and checks the result against
    all candidates. Without ``inputCols``, the candidates are the Vector ``featuresCol`` if the data
    has it, and else all usable columns and struct fields that have no other role.

    >>> data = spark.range(500).selectExpr("id", "randn(1) age", "randn(2) noise", "'EUR' currency")
    >>> data = data.selectExpr("*", "if(age > randn(3), 'yes', 'no') AS label")
    >>> model = AutoSelector().fit(data)
    >>> model.selectedCols, model.transform(data).columns
    (['age'], ['id', 'age', 'label'])
    """

    _model_class = AutoSelectorModel
    _has_inferred_columns = False
    _holdout_column: str | None = None

    setLabelCol = _AutoParams.labelCol.create_setter()
    setExcludeCols = _AutoParams.excludeCols.create_setter()
    setEstimator = _AutoParams.estimator.create_setter()
    setEvaluator = _AutoParams.evaluator.create_setter()
    setMaxScoreLoss = _AutoParams.maxScoreLoss.create_setter()
    setNumFeatures = _AutoParams.numFeatures.create_setter()
    setGroupCol = _AutoParams.groupCol.create_setter()
    setTimeCol = _AutoParams.timeCol.create_setter()
    setHoldoutFraction = _AutoParams.holdoutFraction.create_setter()
    setFeatureGroups = HasFeatureGroups.featureGroups.create_setter()
    setFeatureCosts = CostParams.featureCosts.create_setter()
    setBudget = CostParams.budget.create_setter()
    setSeed = HasSeed.seed.create_setter()

    def validate(self, schema: StructType) -> None:
        Selector.validate(selector := self._resolve_candidates(schema), schema)
        check_costs(selector._expand_patterns(schema), schema)

    def _fit(self, dataset: DataFrame) -> AutoSelectorModel:
        check_batch_frame(dataset, "dataset")
        selector = self._resolve_candidates(dataset.schema)
        if selector._has_inferred_columns:
            selector.validate(dataset.schema)
            selector = self._exclude_unusable_columns(dataset, selector.getInputCols())
        model = Selector._fit(selector, dataset)
        return model.setParams(
            excludeCols=self.getExcludeCols(), featureGroups=self.getFeatureGroups()
        )

    def _exclude_unusable_columns(self, dataset: DataFrame, names: list[str]) -> AutoSelector:
        """Resolve the candidates without the ragged arrays in ``names``, and log what is unused."""
        schema, ragged_names = dataset.schema, find_ragged_arrays(dataset, names)
        excluded_names = self._list_non_candidates(schema)
        names_by_cause = {"an array with no fixed length": ragged_names} if ragged_names else {}
        for field in NestedSchema(schema).fields:
            is_usable = isinstance(field.dataType, StructType) or get_candidate_kind(field)
            if not is_usable and field.name not in excluded_names:
                cause = f"of type {field.dataType.simpleString()}"
                names_by_cause.setdefault(cause, []).append(field.name)
        for cause, unusable_names in names_by_cause.items():
            logger.info("Cannot use %s, %s", format_names(unusable_names), cause)
        selector = self.copy().setExcludeCols([*{*(self.getExcludeCols() or ()), *ragged_names}])
        return selector._resolve_candidates(schema)

    def _fit_columns(self, dataset: DataFrame) -> AutoSelectorModel:
        """With a holdout, cache the columns that the fit reads, and mark the held-out rows."""
        if self.getHoldoutFraction() is None:
            return super()._fit_columns(dataset)
        schema = dataset.schema
        candidate_names = [field.name for field in find_columns(self, schema).values()]
        names = list(dict.fromkeys([*candidate_names, *self._list_role_columns(schema)]))
        rows = select_aliased_columns(dataset, names, "The fit")
        roles = find_roles(Schema(schema), self._get_roles())
        if "weight" in roles:  # A weight of 0 equals an absent row, also for the split.
            rows = rows.where(f"NOT double(c{names.index(roles['weight'])}) <=> 0")
        with cache_frame(rows.toDF(*names)) as data:
            label = summarize_label(data, roles["label"], self._label_type)
            split_columns = self.getGroupCol(), self.getTimeCol()
            holdout = Holdout(self.getHoldoutFraction(), label, candidate_names, *split_columns)
            logger.info("Holding out %g of the rows: %s", holdout.fraction, holdout)
            self._holdout_column = create_temp_name()
            marked_data = holdout.mark_test_rows(data).toDF(*names, self._holdout_column)
            return super()._fit_columns(marked_data)

    def _open_table(self, context: FitContext, input_spec: InputSpec) -> Table:
        # An enclosing selector calls this without `_fit`, which applies these two Params.
        if self.getExcludeCols() or (self.getHoldoutFraction() and not self._holdout_column):
            raise ValueError(
                "Inside another selector, AutoSelector does not support holdoutFraction, and "
                "excludeCols needs the outer selector's inputCols. Unset the Param."
            )
        input_spec = prepare_input_spec(input_spec, self._create_estimator_spec())
        return Table(context, input_spec, self.getSeed(), has_numeric_string_check=False)

    def _select_candidates(self, table: Table, required_indices: list[int]) -> SelectionResult:
        return add_drift_state(super()._select_candidates(table, required_indices), table)

    def _select_features(self, table: Table, required_indices: list[int]) -> SelectionResult:
        class_count = count_classes(replace(table.label, declared_type=self._label_type))
        spec = self._create_estimator_spec(class_count)
        if self._label_type == "auto":
            logger.info(
                "Treating the label %r as %s, with the metric %s; set evaluator to override",
                *(spec.label_column, "categorical" if class_count else "continuous"),
                spec.metric_name,
            )
        encoding_params = "index", "keep"
        if self.isSet(self.estimator):
            keeps_nan = spec.takes_missing_values and self.getHandleInvalid() != "impute"
            encoding_params = self.getCategoricalEncoding(), "keep" if keeps_nan else "impute"
        groups = table.input_spec.feature_groups
        config = StageConfig(
            spec,
            encoding_params,
            self.getMaxScoreLoss(),
            self.getNumFeatures(),
            self._has_inferred_columns,
            resolve_costs(self, table.input_spec, groups.find_required_ids(required_indices)),
        )
        result = run_stages(prepare_label(table, spec), required_indices, config)
        names = table.input_spec.candidate_names
        if message := _format_leak_warning(names, result.statistics["likelyLeak"]):
            warnings.warn(message, stacklevel=1)  # Boruta has logged it.
        return result

    def _resolve_candidates(self, schema: StructType) -> AutoSelector:
        """Return a copy without ``excludeCols``. Its candidates are ``inputCols`` or a Vector."""
        selector, input_names = self.copy().setExcludeCols(None), self.getInputCols()
        if input_names is None and self._uses_features_column(Schema(schema)):
            if self.getExcludeCols():
                raise ValueError(
                    f"excludeCols is set, but the candidates are the slots of featuresCol="
                    f"{self.getFeaturesCol()!r}. Assemble the Vector without those columns."
                )
            return selector
        if input_names is not None:
            selector = self.copy().setInputCols(self._expand_patterns(schema).getInputCols())
            return apply_exclusions(selector, schema)
        remove_candidates(selector, self._match_excluded(schema), schema)
        if not (names := infer_candidates(schema, self._list_non_candidates(schema))):
            raise ValueError(
                f"The data has no candidate among its columns, {format_names(schema.names)}. A "
                "candidate is a number, boolean or string that has no other role. Derive such "
                "columns, or name a Vector with featuresCol."
            )
        selector._has_inferred_columns = True
        return selector.setInputCols([*dict.fromkeys(names)])  # `validate` rejects ambiguous names.

    def _uses_features_column(self, schema: Schema) -> bool:
        name = self.getFeaturesCol()
        if self.isSet(self.featuresCol):
            return True
        is_present = name in schema and not (self.getExcludeCols() or self.getFeatureGroups())
        return is_present and get_column_kind(schema.get_field(name, "featuresCol")) == "vector"

    def _match_excluded(self, schema: StructType) -> set[str]:
        is_strict = not self.getAllowMissingColumns()
        return match_fields(self.getExcludeCols() or [], "excludeCols", schema, is_strict)

    def _list_non_candidates(self, schema: StructType) -> set[str]:
        return {*self._list_role_columns(schema), *self._match_excluded(schema)}

    def _list_role_columns(self, schema: StructType) -> list[str]:
        """List the columns that have a role here, or that a Param of the estimator names."""
        role_names = find_roles(indexed_schema := Schema(schema), self._get_roles()).values()
        estimator_names = self._create_estimator_spec().list_input_columns(schema.names)
        return [
            *role_names,
            *(indexed_schema.get_field(n, "estimator").name for n in estimator_names),
        ]

    def _create_estimator_spec(self, class_count: int = 0) -> EstimatorSpec:
        """Complete the estimator and evaluator. Their columns do not depend on ``class_count``."""
        stages = self.getEstimator(), self.getEvaluator()
        class_count = class_count or 2 * (self._label_type == "categorical")
        spec = create_estimator_spec(*stages, self.getLabelCol(), class_count)
        return spec.apply_weight_column(self.getWeightCol()).rank_by_probability()

    @property
    def _label_type(self) -> str:
        return get_label_type(self.getEstimator(), self.getEvaluator())

    def _get_roles(self) -> dict[str, str | None]:
        spec = self._create_estimator_spec()
        return spec.weight_columns | {
            "label": spec.label_column,
            "weight": spec.weight_columns["fit_weight"],
            "offset": spec.offset_column,
            "group": self.getGroupCol(),
            "time": self.getTimeCol(),
            HOLDOUT_ROLE: self._holdout_column,
        }

    def _check_params(self) -> None:
        check_estimator_spec(spec := self._create_estimator_spec())
        label_column = str(spec.label_column)
        if self.isSet(self.labelCol) and self.getLabelCol().lower() != label_column.lower():
            raise ValueError(
                f"labelCol is {self.getLabelCol()!r}, but that of the estimator or evaluator is "
                f"{label_column!r}. Set just one."
            )
        required_names = self.getKeepCols() or []
        group_by_column = assign_groups(self._get_group_entries(), required_names)
        required_count = len({group_by_column.get(name, name) for name in required_names})
        if required_count > (self.getNumFeatures() or required_count):
            raise ValueError(
                f"numFeatures={self.getNumFeatures()}, but keepCols names {required_count} "
                "columns. Increase numFeatures."
            )

    def _check_width(self, slot_count: int) -> None:
        if slot_count > MAX_CANDIDATES:
            raise ValueError(
                f"AutoSelector supports at most {MAX_CANDIDATES:,} candidates, but got "
                f"{slot_count:,}. First apply QualityFilter or UnivariateFeatureSelector."
            )


def _format_leak_warning(candidate_names: Iterable[str], is_leak: Iterable[bool]) -> str:
    """Return a warning that names the likely leaks, or "" if there are none."""
    names = list(itertools.compress(candidate_names, is_leak))
    return bool(names) * (
        f"Likely leak: each of {format_names(names)} almost determines the label, and so displaces "
        "other columns. If it is unknown at prediction time, list it in excludeCols and fit again."
    )

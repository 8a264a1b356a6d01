"""The base Estimator, with the steps of a fit that are common to all selectors."""

import itertools
from abc import abstractmethod
from dataclasses import replace
from typing import ClassVar, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.ml import Estimator
from pyspark.sql import DataFrame
from pyspark.sql.types import StructField, StructType

from sparkfs._base.candidates import (
    check_output_column,
    check_roles_disjoint,
    create_candidate,
    expand_patterns,
    expand_required_names,
    find_columns,
    find_roles,
    get_candidate_names,
    get_column_width,
    has_wildcard,
    infer_candidates,
)
from sparkfs._base.groups import (
    GroupEntries,
    assign_groups,
    build_grouped_report,
    check_group_names,
    check_members,
    find_required,
    list_members,
)
from sparkfs._base.model import SelectorModel
from sparkfs._base.params import SelectorParams
from sparkfs._base.persistence import Persistent
from sparkfs._base.selection import Selection, SelectionResult, cast_strings_to_object
from sparkfs._base.slot_results import merge_slot_results
from sparkfs._data.checks import check_batch_frame, check_no_missing
from sparkfs._data.input_spec import InputSpec
from sparkfs._data.packing import compute_slot_offsets
from sparkfs._data.rescaling import RescalingRequest
from sparkfs._data.schema import Schema, create_name_resolver, get_declared_width
from sparkfs._data.slots import create_slot_candidates, get_slots
from sparkfs._data.struct_fields import NestedSchema
from sparkfs._data.table import Table
from sparkfs._encoding.assembler import Assembler
from sparkfs._encoding.constant_slots import (
    MAX_UNSCANNED_SLOTS,
    ConstantScan,
    drop_constant_slots,
    slice_input_vector,
)
from sparkfs._encoding.encoder import (
    Encoding,
    compute_slot_medians,
    learn_encodings,
    mark_aliased_codes,
    unscale_medians,
)
from sparkfs._encoding.stored_columns import flatten_candidates
from sparkfs._estimators.spec import get_param_value
from sparkfs._log import format_names, logger, warn
from sparkfs._progress import show_progress
from sparkfs._spark.context import FitContext, open_fit_context

MAX_SLOTS = 20_000


class Selector[M: SelectorModel](Estimator[M], SelectorParams, Persistent):
    """The base class of the selectors.

    A subclass sets `_model_class` and implements `_select_features`. `_fit` validates the Params,
    expands patterns, and flattens the stored candidates. `_fit_columns` then drops the constant
    slots of a wide Vector, calls `_select_features`, and builds the Model.
    """

    _model_class: ClassVar[type[SelectorModel]]
    _evaluates_slot_groups: ClassVar[bool] = False
    """Whether `_select_features` takes Vectors. If not, it gets a column for each slot."""

    _skips_constant_slots: ClassVar[bool] = True
    """Whether the constant slots of a wide ``featuresCol`` are dropped before the selection."""

    _max_unscanned_slots: ClassVar[int] = MAX_UNSCANNED_SLOTS
    """A Vector with more slots than this is wide."""

    _keeps_constants: ClassVar[bool] = False
    """Whether the constant slots that were not evaluated are selected."""

    setInputCols = SelectorParams.inputCols.create_setter()
    setAllowMissingColumns = SelectorParams.allowMissingColumns.create_setter()
    setKeepCols = SelectorParams.keepCols.create_setter()
    setMissingValues = SelectorParams.missingValues.create_setter()
    setWeightCol = SelectorParams.weightCol.create_setter()

    @abstractmethod
    def _select_features(self, table: Table, required_indices: list[int]) -> SelectionResult:
        """Evaluate the candidates of ``table``, and return a result with one entry for each.

        ``required_indices`` are the indices of the candidates in ``keepCols``. A selector with
        ``featureGroups`` evaluates `InputSpec.feature_groups`, and gives each member its result.
        """

    def _select_candidates(self, table: Table, required_indices: list[int]) -> SelectionResult:
        """Call `_select_features` on a table whose candidates may have any number of slots."""
        spec = table.input_spec
        if self._evaluates_slot_groups or spec.is_vector_input or not spec.layout.vector_indices:
            return self._select_features(table, required_indices)
        slot_table, offsets = table.split_vectors(), compute_slot_offsets(spec.candidates)
        required_slots = [s for i in required_indices for s in range(offsets[i], offsets[i + 1])]
        result = self._select_features(slot_table, required_slots)
        slot_names, is_grouped = (
            slot_table.input_spec.candidate_names,
            self.hasParam("featureGroups"),
        )
        return merge_slot_results(result, spec.candidates, slot_names, is_grouped)

    def _open_table(self, context: FitContext, input_spec: InputSpec) -> Table:
        """Create the lazy, reusable Table for `_select_features`. No rows are read yet."""
        return Table(context, input_spec)

    def _check_width(self, slot_count: int) -> None:
        """Raise if ``slot_count`` exceeds the selector's limit."""
        if slot_count > MAX_SLOTS:
            raise ValueError(
                f"{type(self).__name__} supports at most {MAX_SLOTS:,} slots, but the candidates "
                f"have {slot_count:,}. First apply QualityFilter or UnivariateFeatureSelector."
            )

    def _check_params(self) -> None:
        """Raise if the combination of Params is invalid."""

    def _get_roles(self) -> dict[str, str | None]:
        """Return the column name of each role that the fit reads."""
        return {"weight": self.getWeightCol()}

    def _get_group_entries(self) -> GroupEntries:
        return get_param_value(self, "featureGroups") or {}

    def _list_usable_columns(self, schema: StructType) -> list[str]:
        """List the columns and struct fields that a pattern can match."""
        return infer_candidates(schema, self._list_role_columns(schema), includes_vectors=True)

    def _list_role_columns(self, schema: StructType) -> list[str]:
        """List the columns that a pattern skips: the roles, and a label that is not read."""
        names = [*self._get_roles().values(), get_param_value(self, "labelCol")]
        return list(map(create_name_resolver(schema.names), filter(None, names)))

    def _expand_patterns(self, schema: StructType) -> Self:
        """Return a copy with names for the patterns in inputCols and keepCols, or else ``self``.

        If inputCols is unset, the copy has the members of featureGroups in it.
        """
        entries, required_entries = self.getInputCols(), self.getKeepCols()
        groups = self._get_group_entries()
        if entries is None and groups:
            names = list_members(self, groups, schema, self._list_usable_columns(schema))
            return self.copy().setParams(inputCols=names)._expand_patterns(schema)
        if entries is None or not any(map(has_wildcard, entries + (required_entries or []))):
            return self
        nested_schema, is_strict = NestedSchema(schema), not self.getAllowMissingColumns()
        usable = self._list_usable_columns(schema)
        names = expand_patterns(entries, "inputCols", nested_schema.names, usable, is_strict)
        names = names or entries  # If nothing matches, `find_columns` raises with the patterns.
        present_names = pa.array([*(n for n in names if n in nested_schema), *groups], pa.string())
        required_names = required_entries and expand_required_names(required_entries, present_names)
        if (names, required_names) == (entries, required_entries):
            return self
        return self.copy().setParams(inputCols=names, keepCols=required_names)

    def validate(self, schema: StructType) -> None:
        """Raise if the Params are invalid for ``schema``. Runs no Spark job."""
        self._check_params()
        if (selector := self._expand_patterns(schema)) is not self:
            selector.validate(schema)
            return
        if not self.getAllowMissingColumns():
            self._check_width(len(self.getInputCols() or ()))
        roles = find_roles(Schema(schema), self._get_roles())
        columns = list(find_columns(self, schema).values())
        names = pa.array([column.name for column in columns])
        check_roles_disjoint(names, roles)
        check_output_column(self, schema)
        self._check_min_width([get_declared_width(column) or 1 for column in columns])
        if not self._is_vector_input:
            groups, column_names = self._get_group_entries(), names.to_pylist()
            check_members(self, groups, schema, column_names)
            check_group_names(groups, column_names)
            find_required(self, names, assign_groups(groups, column_names).values())

    def _fit(self, dataset: DataFrame) -> M:
        check_batch_frame(dataset, "dataset")
        self.validate(schema := dataset.schema)
        selector = self._expand_patterns(schema)
        names = [field.name for field in find_columns(selector, schema).values()]
        missing_values = self.getMissingValues() or ()
        with show_progress(type(self).__name__):
            model = selector._fit_columns(flatten_candidates(dataset, names, missing_values))
        model._fitted_selection = model._selection.record_storage(NestedSchema(schema))
        return model

    def _fit_columns(self, dataset: DataFrame) -> M:
        """Fit on the result of `flatten_candidates`. ``inputCols`` has no pattern."""
        selector_name, fields = type(self).__name__, find_columns(self, dataset.schema)
        groups = self._get_group_entries()
        with open_fit_context(dataset.sparkSession, selector_name) as context:
            spec = self._create_input_spec(dataset, list(fields.values()))
            group_by_column = assign_groups(groups, spec.candidate_names)
            required_indices, required_groups = find_required(
                self, get_candidate_names(spec), group_by_column.values()
            )
            spec = replace(spec, group_by_column=group_by_column, required_groups=required_groups)
            spec, scans = self._drop_constant_slots(context, spec, required_indices)
            scan = scans.get(spec.columns[0].name) if self._is_vector_input else None
            if scan is not None:
                required_indices = np.searchsorted(
                    scan.evaluated_slots.indices, required_indices
                ).tolist()
            try:
                table = self._open_table(context, spec)
                result = self._select_candidates(table, required_indices)
            except RescalingRequest as error:
                spec = error.rescale_input(spec)
                rescaled_names = format_names([*spec.column_rescalings])
                context.progress.report_status(f"restarting, with {rescaled_names} rescaled")
                table = self._open_table(context, spec)
                result = self._select_candidates(table, required_indices)
            self._check_result(result, table)
            if self._skips_constant_slots and not self._keeps_constants:
                result = result.override_constant_reasons(table.statistics, table.input_spec)
            if groups:
                report = build_grouped_report(result, spec.feature_groups, required_indices)
                result = replace(result, details=result.details | {"groups": list(groups)})
            else:
                report = result.to_frame(required_indices)
            if self._is_vector_input:
                selection = self._build_slot_selection(result, report, table, spec, scan)
            else:
                selection = self._build_column_selection(result, report, table, spec, list(fields))

        logger.info(
            "%s: kept %d of %d", selector_name, len(selection.indices), selection.candidate_count
        )
        model = self._model_class()._resetUid(self.uid)
        decisions = cast_strings_to_object(selection.decisions)
        model._fitted_selection = replace(selection, decisions=decisions)
        model._details = {k: cast_strings_to_object(value) for k, value in result.details.items()}
        return self.copy()._copyValues(model)  # type: ignore[return-value]

    def _drop_constant_slots(
        self, context: FitContext, spec: InputSpec, required_indices: list[int]
    ) -> tuple[InputSpec, dict[str, ConstantScan]]:
        wide_indices = [i for i, c in enumerate(spec.columns) if self._is_scanned(c.width)]
        if not wide_indices:
            return spec, {}
        # The passthrough columns and the row filter do not depend on the slots.
        one_slot_spec = slice_input_vector(spec, wide_indices[0], np.arange(1))
        table_spec = self._open_table(context, one_slot_spec).input_spec
        passthrough, handle_invalid = table_spec.passthrough_columns, table_spec.handle_invalid
        spec = replace(spec, passthrough_columns=passthrough, handle_invalid=handle_invalid)
        reduced_spec, scans = drop_constant_slots(context, spec, wide_indices, required_indices)
        try:
            self._check_width(reduced_spec.layout.width)
        except ValueError as error:
            prefix = f"{reduced_spec.layout.width:,} of the {spec.layout.width:,}"
            raise ValueError(f"{prefix} slots vary. {error}") from None
        return reduced_spec, scans

    def _build_column_selection(
        self,
        result: SelectionResult,
        report: pd.DataFrame,
        table: Table,
        input_spec: InputSpec,
        input_indices: list[int],
    ) -> Selection:
        """Build the Selection for ``inputCols``, where the candidates are at ``input_indices``."""
        encodings = learn_encodings(table, input_spec.candidates, False, self._needs_medians)
        scheme, handle_invalid = self.getCategoricalEncoding(), self.getHandleInvalid()
        is_selected = result.is_selected
        if scheme == "dummy":
            encodings = mark_aliased_codes(table, encodings, is_selected, handle_invalid == "skip")
        encodings = list(itertools.compress(unscale_medians(encodings, input_spec), is_selected))
        if self.getOutputCol() is not None:
            Assembler(encodings, scheme, handle_invalid).check_not_empty()
        report.insert(0, "feature", list(input_spec.candidate_names))
        return Selection(
            report, np.array(input_indices)[is_selected], encodings, is_vector_input=False
        )

    def _build_slot_selection(
        self,
        result: SelectionResult,
        report: pd.DataFrame,
        table: Table,
        input_spec: InputSpec,
        scan: ConstantScan | None,
    ) -> Selection:
        vector = input_spec.columns[0]
        slots = get_slots(vector)
        is_selected = np.full(slots.width, self._keeps_constants)
        is_selected[slots.indices] = result.is_selected
        selected_indices, medians = np.flatnonzero(is_selected), None
        if self._needs_medians:
            medians = np.zeros(slots.width) if scan is None else scan.values.copy()
            medians[slots.indices] = compute_slot_medians(table, input_spec)
            medians = medians[selected_indices]
        if scan is not None:
            report.index = pd.Index(slots.indices)
        elif result.constant_mask is not None and slots.width > self._max_unscanned_slots:
            report = report[~result.constant_mask | result.is_selected]
        encoding = Encoding(
            replace(vector, attributes=slots.take(selected_indices)), medians=medians
        )
        return Selection(report, selected_indices, [encoding], is_vector_input=True)

    def _is_scanned(self, width: int) -> bool:
        can_scan = self._skips_constant_slots or not self._is_vector_input
        return can_scan and width > self._max_unscanned_slots

    def _check_min_width(self, widths: list[int]) -> None:
        """Check a lower bound on the slot count: a scanned Vector may be reduced to one slot."""
        self._check_width(sum(1 if self._is_scanned(width) else width for width in widths))

    @property
    def _is_vector_input(self) -> bool:
        return self.getInputCols() is None

    @property
    def _needs_medians(self) -> bool:
        """True for any Model that builds a Vector, so handleInvalid can become "impute" later."""
        builds_vector = not self._is_vector_input and self.getOutputCol() is not None
        return builds_vector or self.getHandleInvalid() == "impute"

    def _create_input_spec(self, dataset: DataFrame, fields: list[StructField]) -> InputSpec:
        widths = [get_column_width(dataset, column) for column in fields]
        self._check_min_width(widths)
        columns = list(map(create_candidate, fields, widths, strict=True))
        candidates = create_slot_candidates(columns[0]) if self._is_vector_input else columns
        roles = find_roles(Schema(dataset.schema), self._get_roles())
        input_spec = InputSpec(dataset, columns, candidates, roles)
        check_roles_disjoint(get_candidate_names(input_spec), roles)
        return input_spec

    def _check_result(self, result: SelectionResult, table: Table) -> None:
        if not table.has_numeric_string_check:
            for column_index in table.layout.string_indices:
                if result.is_selected[column_index]:
                    table.check_not_numeric(int(table.layout.slot_offsets[column_index]))
        builds_vector = self.getOutputCol() is not None
        if not result.is_selected.any():
            message = f"{type(self).__name__} selected none of the candidates"
            hint = "Check the label, relax the thresholds, or list candidates in keepCols."
            if builds_vector or self._is_vector_input:
                raise ValueError(f"{message}, so there is no Vector to build. {hint}")
            warn(f"{message}, so the Model drops them all. {hint}")
        if builds_vector and not self._is_vector_input and self.getHandleInvalid() == "error":
            features = itertools.compress(table.input_spec.candidates, result.is_selected)
            check_no_missing(table.statistics, table.input_spec, {c.name for c in features})

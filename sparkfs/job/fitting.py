"""The steps of `sparkfs fit`, from the open input to the fitted Models and the report's data."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import AtomicType, NumericType, StructType

from sparkfs._base.groups import remove_candidates
from sparkfs._data import dates
from sparkfs._data.array_lengths import find_ragged_arrays
from sparkfs._data.collation import normalize_strings
from sparkfs._data.label_indexing import build_class_index
from sparkfs._data.schema import STRING_TYPES
from sparkfs._data.struct_fields import NestedSchema
from sparkfs._data.value_counts import LabelSummary, build_is_missing_sql, select_aliased_columns
from sparkfs._encoding.stored_columns import flatten_candidates
from sparkfs._estimators.spec import MAX_INFERRED_CLASSES, find_role_column, infer_label_type
from sparkfs._log import format_names, logger
from sparkfs._spark.caching import cache_frame
from sparkfs._spark.context import assume_small_input, open_fit_context
from sparkfs._spark.sql import alias_columns, list_aliases
from sparkfs.auto.holdout import Holdout, TimeHoldout
from sparkfs.job import stages, time_column
from sparkfs.job.config import Job
from sparkfs.job.messages import redact_secrets
from sparkfs.job.readers.base import InputReader
from sparkfs.quality.identifiers import ID_WORDS, split_words
from sparkfs.quality.selector import QualityFilter
from sparkfs.report import page, writer
from sparkfs.report.scored_model import ScoredModel

_DATE_WORDS = {"date", "datetime", "timestamp"}
_DATE_SUFFIXES = {"at", "dt", "ts"}
_KEY_COLUMN_COUNT = 2  # The number of key columns that a fit adds to each row.


@dataclass(frozen=True)
class FitResult:
    candidate_names: list[str]
    report_data: page.ReportData


def fit_selectors(job: Job, selectors: list[Any], reader: InputReader) -> FitResult:
    """Fit `selectors` on one cached read of the input, and compute the report's data."""
    spec, input_frame = job.input, reader.read_frame().where(job.input.where or "true")
    if spec.time_format is None:  # Partition values such as week=01 are numeric times, not dates.
        time_names = stages.list_time_columns(selectors, spec, input_frame.columns)
        input_frame = reader.partitioning.cast_to_double(input_frame, time_names)
    initial_candidates = stages.list_candidates(
        stages.assign_candidates(selectors, spec, input_frame.schema), input_frame.schema
    )
    reader.check_types(initial_candidates, [spec.label] if spec.label else [])
    used_names = stages.list_used_columns(selectors, spec, initial_candidates, input_frame.schema)
    start_sql = _build_start_sql(job, selectors, input_frame.schema)

    with ExitStack() as stack:
        data = select_aliased_columns(input_frame, used_names, "The job").toDF(*used_names)
        data = stack.enter_context(cache_frame(data))
        row_count, size_bytes, max_number = _measure_table(data)
        if not row_count:
            raise ValueError(f"{spec.name} has no rows{' that match where' * bool(spec.where)}.")
        logger.info("Read %s rows from %s", f"{row_count:,}", spec.name)
        with open_fit_context(data.sparkSession, "The job") as context:
            is_small = size_bytes <= context.max_driver_bytes
        if is_small:
            stack.enter_context(assume_small_input())

        explicit_names = stages.get_explicit_candidates(selectors, spec)
        implicit_names = [name for name in initial_candidates if name not in explicit_names]
        if ragged_names := find_ragged_arrays(data, implicit_names):
            _log_names("Arrays with no fixed length are not candidates", ragged_names)
        flat_data = _extract_fields(data, initial_candidates)
        samples = dates.sample_columns(flat_data, implicit_names, max_number)
        date_names = [name for name, values in samples.items() if dates.is_date_sample(values)]
        if date_names:
            _log_names("Dates are not candidates", date_names)
        spec = replace(spec, exclude=[*spec.exclude, *date_names, *ragged_names])
        for name in stages.list_time_columns(selectors, spec, data.columns):
            data = time_column.convert_time_column(data, name, spec.time_format)
        selectors = stages.assign_candidates(selectors, spec, input_frame.schema)
        candidates = stages.list_candidates(selectors, input_frame.schema)
        _log_names(f"Candidates ({len(candidates):,})", candidates)

        run_info: dict[str, Any] = {
            "Input": redact_secrets(spec.name),
            "Filter": spec.where,
            "Rows": f"{row_count:,}",
        }
        train, test, top_selector = data, None, None
        has_top_stage = job.top and job.stages
        if spec.label and (has_top_stage or spec.has_holdout):
            label = LabelSummary.from_frame(data, spec.label, infer_label_type(selectors))
            if has_top_stage:
                top_selector = stages.create_top_selector(job, selectors, label)
            if spec.has_holdout:
                logger.info("Choosing the rows to hold out")
                holdout = _create_holdout(job, selectors, label, data, start_sql)
                marked_data = holdout.mark_test_rows(_extract_fields(data, candidates))
                marked_data = marked_data.select(*list_aliases(len(data.columns)), "held_out")
                marked_data = stack.enter_context(cache_frame(marked_data))
                train, test = (
                    marked_data.where(condition).drop("held_out").toDF(*data.columns)
                    for condition in ("NOT held_out", "held_out")
                )
                run_info["Held out"] = f"{test.count():,} rows: {holdout}"
                logger.info("Held out %s", run_info["Held out"])

        models = _fit_stages([*selectors, *filter(None, [top_selector])], train, top_selector)
        with ThreadPoolExecutor(1) as pool:
            # Render the plots while Spark computes the report's data.
            plots_future = pool.submit(lambda: list(map(page.render_plot, models)))
            report_data = _compute_report_data(
                job, models, top_selector, (train, test), input_frame.schema
            )

    known_names = {*used_names, *date_names, *spec.id}
    unused_names = [name for name in input_frame.columns if name not in known_names]
    run_info |= {"Label": spec.label, "Group": spec.group, "Time": spec.time, "Id": spec.id}
    run_info |= {"Excluded dates": date_names, "Not candidates": unused_names}
    messages = _build_warnings(job, report_data, samples)
    for message in messages:
        logger.warning("%s", message)
    if shifted_names := report_data.shifted_rows.query("selected").index.tolist():
        logger.warning("Kept, but shifted in the held-out rows: %s", format_names(shifted_names))
    run_info |= report_data.run_info
    report_data = replace(
        report_data, run_info=run_info, extra_warnings=messages, plots=plots_future.result()
    )
    return FitResult(candidates, report_data)


def _compute_report_data(
    job: Job,
    models: list[Any],
    top_selector: Any,
    splits: tuple[DataFrame, DataFrame | None],
    schema: StructType,
) -> page.ReportData:
    """Score the user's estimator, not that of `top_selector`. `schema` is that of the input."""
    train, test = splits
    spec, time_name = job.input, _find_time_column(job, models, train.columns)
    roles = {role: name for role, name in {"label": spec.label, "time": time_name}.items() if name}
    is_unix_time = time_name is not None and time_column.is_parsed(
        schema[time_name], spec.time_format
    )
    scored_model = ScoredModel.from_stages(
        [m for m in models if m.uid != getattr(top_selector, "uid", None)]
    )
    scored_model = scored_model and scored_model.apply_seed()
    return writer.compute_report_data(
        train.sparkSession, models, train, test, scored_model, roles, is_unix_time, use_cache=False
    )


def _log_names(heading: str, names: list[str]) -> None:
    logger.info("%s: %s", heading, format_names(names, formatter=str))


def _extract_fields(data: DataFrame, names: list[str]) -> DataFrame:
    """Append each struct field among `names` as a column."""
    column_names = set(data.columns)
    return flatten_candidates(data, [name for name in names if name not in column_names], ())


def _measure_table(data: DataFrame) -> tuple[int, float, float]:
    """Return the row count, the size in bytes as arrays, and the maximum numeric value or NaN.

    The last two are infinite if a column has a non-atomic type, such as a Vector or a struct.
    """
    frame = alias_columns(data)
    fields = frame.schema
    length_sqls = [
        f"octet_length({f.name})" for f in fields if isinstance(f.dataType, STRING_TYPES)
    ]
    length_sum_sql = f"aggregate(array({','.join(length_sqls)}), 0L, (sum, n) -> sum + nvl(n, 0))"
    number_sqls = [f"double({f.name})" for f in fields if isinstance(f.dataType, NumericType)]
    max_sql = (
        f"max(greatest({', '.join(['0D', '0D', *number_sqls])}))"  # greatest needs 2 arguments.
    )
    aggregates = frame.selectExpr(
        "count(*)", f"sum({length_sum_sql})" if length_sqls else "0", max_sql
    )
    row_count, string_bytes, max_number = aggregates.collect()[0]
    if not all(isinstance(field.dataType, AtomicType) for field in fields):
        return row_count, math.inf, math.inf
    size_bytes = 8 * row_count * (len(fields) + _KEY_COLUMN_COUNT) + (string_bytes or 0)
    return row_count, size_bytes, max_number


def _find_time_column(job: Job, selectors: list[Any], columns: list[str]) -> str | None:
    return job.input.time or find_role_column(selectors, "timeCol", columns)


def _build_start_sql(job: Job, selectors: list[Any], schema: StructType) -> str | None:
    """Validate holdoutFrom against the type of the time column, before the rows are cached."""
    spec, time_name = job.input, _find_time_column(job, selectors, schema.names)
    if spec.holdout_from is None or time_name is None:
        return None
    return time_column.build_start_sql(spec.holdout_from, schema[time_name], spec.time_format)


def _create_holdout(
    job: Job, selectors: list[Any], label: LabelSummary, data: DataFrame, start_sql: str | None
) -> Holdout | TimeHoldout:
    """Create the holdout. Its group and time default to the stages' groupCol and timeCol."""
    spec, columns = job.input, data.columns
    time_name = _find_time_column(job, selectors, columns)
    if time_name and spec.holdout_from and start_sql:
        return TimeHoldout(label, time_name, spec.holdout_from, start_sql)
    vector_names = [s.getFeaturesCol() for s in selectors if s.getInputCols() is None]
    candidates = stages.list_candidates(selectors, data.schema) + [
        v for v in vector_names if v in columns
    ]
    group_name = spec.group or find_role_column(selectors, "groupCol", columns)
    return Holdout(spec.holdout or 0.0, label, candidates, group_name, time_name)


def _fit_stages(selectors: list[Any], data: DataFrame, top_selector: Any) -> list[Any]:
    models: list[Any] = []
    passthrough_names = set[str]()
    for selector in selectors:
        if (input_names := selector.getInputCols()) and models:
            input_names = [name for name in input_names if name not in passthrough_names]
            remaining_names = set(input_names).intersection(NestedSchema(data.schema).names)
            if selector is top_selector and len(remaining_names) <= top_selector.getNumFeatures():
                continue
            if not remaining_names:
                logger.warning("%s is skipped: no candidates remain", type(selector).__name__)
                continue
            remove_candidates(selector.setAllowMissingColumns(True), passthrough_names, data.schema)
        label_name = stages.find_class_label(selector, data.schema)
        model = selector.fit(_index_classes(data, label_name, selector) if label_name else data)
        passthrough_names.update(unusable_names := stages.list_passthrough_columns(model))
        if isinstance(selector, QualityFilter) and input_names and model.droppedCols:
            unusable_names = model.droppedCols
            logger.info("QualityFilter dropped %s", format_names(unusable_names))
        if unusable_names:  # AutoSelector logs the names itself.
            logger.info(
                "To keep an unusable column, name it in --keep (keep under [input]), which sets "
                "keepCols"
            )
        models.append(model)
        data = model.transform(data)
    return models


def _index_classes(data: DataFrame, label_name: str, selector: Any) -> DataFrame:
    """Encode `label_name`, such as No/Yes or -1/1, as the indices that MLlib requires.

    A StringIndexer in the estimator is equivalent, but would disable the fast scorers.
    """
    names = list(dict.fromkeys([label_name, *data.columns]))
    aliased_data = select_aliased_columns(data, names, "labelCol")
    field = aliased_data.schema[0]
    label_values = aliased_data.where(f"NOT {build_is_missing_sql(field)}").select(field.name)
    label_values = normalize_strings(label_values, [field.name])
    classes = sorted(value for (value,) in label_values.distinct().take(MAX_INFERRED_CLASSES + 1))
    if len(classes) > MAX_INFERRED_CLASSES:
        raise ValueError(
            f"The label {label_name!r} has more than {MAX_INFERRED_CLASSES} values, too many for a "
            "classifier. Use a regressor, such as LinearRegression."
        )
    if len(classes) > 2 and infer_label_type([selector]) == "continuous":
        raise ValueError(
            f"The label {label_name!r} contains {format_names(classes)}, which a regressor cannot "
            "predict. Use a classifier, such as LogisticRegression."
        )
    logger.info("The classes of %r, indexed from 0: %s", label_name, format_names(classes))
    class_index = build_class_index(F.col(field.name), classes)
    return aliased_data.withColumn(field.name, class_index).toDF(*names)


def _is_likely_date(name: str, sample: Sequence[object]) -> bool:
    """Return whether `name` or the range of `sample` suggests a date. Only warnings use it."""
    words = split_words(name)
    date_words = _DATE_WORDS.intersection(words) or _DATE_SUFFIXES.intersection(words[1:][-1:])
    return bool(date_words) or dates.is_in_unix_time_range(sample)


def _build_warnings(
    job: Job, report_data: page.ReportData, samples: Mapping[str, Sequence[object]]
) -> list[str]:
    """Build warnings for selected id-like or date-like columns, and for fewer than `job.top`."""
    selected_names, messages = report_data.decisions.index[report_data.decisions["selected"]], []
    names_by_kind = {
        "an id": [name for name in selected_names if ID_WORDS.intersection(split_words(name)[-1:])],
        "a date": [name for name in selected_names if _is_likely_date(name, samples.get(name, ()))],
    }
    remedies = {"an id": "--id or --group", "a date": "--exclude or --time"}
    for kind, names in names_by_kind.items():
        if names:
            messages.append(
                f"Kept, but may be {kind}: {format_names(names)}. If new rows will have other "
                f"values, a model cannot generalize from it. Pass it to {remedies[kind]}."
            )
    if job.top and (selected_count := len(selected_names)) < job.top:
        messages.append(
            f"The top {job.top:,} were requested, but only {selected_count:,} passed the stages."
        )
    return messages

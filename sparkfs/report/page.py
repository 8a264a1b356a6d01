"""report.html: a self-contained page for a model reviewer, with no scripts or external links.

This module computes the content, and the template page.html.jinja formats and escapes it.
"""

import base64
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

import pandas as pd
lazy import jinja2

from sparkfs._base.number_formats import format_number
from sparkfs._data.value_counts import LabelSummary
from sparkfs._log import format_count, format_names
from sparkfs.report import feature_table, formatting, pipeline_summary
from sparkfs.report.holdout_scores import HeldOutScores
from sparkfs.report.periods import Timeline

MAX_ROWS = 2_000
"""The maximum row count of a feature table. `report()` has all rows."""

NO_TEST_ROWS_MESSAGE = "It requires a test set: --holdout in the job, or test in writeReport."

_MAX_CLASSES = 20
_MAX_SHIFTED_ROWS = 15
_MAX_LISTED_NAMES = 20
_CSS_PIXELS_PER_INCH = 96


class PlotImage(NamedTuple):
    base64_png: str
    width: int
    """In CSS pixels."""


@dataclass(frozen=True)
class ReportData:
    """The content of the page."""

    models: Sequence[Any]
    decisions: pd.DataFrame
    """From `pipeline_summary.merge_reports`."""

    label_summaries: Mapping[str, LabelSummary] = field(default_factory=dict)
    """Keyed by "Training" and "Test"."""

    scores: HeldOutScores | str = NO_TEST_ROWS_MESSAGE
    """The scores, or a message that explains their absence."""

    run_info: Mapping[str, Any] = field(default_factory=dict)
    """The inputs and versions of the run. Empty values are omitted."""

    extra_warnings: Sequence[str] = ()
    """Warnings in addition to those of the models."""

    plots: Sequence[PlotImage | str] = ()
    """The result of `render_plot` for each model. If empty, `render_page` computes it."""

    timeline: Timeline | None = None
    shifts: pd.DataFrame | None = None
    """The columns of ``computeDrift`` for the test rows, indexed by candidate."""

    @property
    def shifted_rows(self) -> pd.DataFrame:
        """The `shifts` above the limit, with ``selected``: those first, then by descending PSI."""
        shifts = pd.DataFrame({"psi": []}) if self.shifts is None else self.shifts
        rows = shifts[shifts["psi"] > formatting.MAX_PSI]
        rows = rows.assign(selected=self.decisions["selected"].reindex(rows.index).astype(bool))
        return rows.sort_values(["selected", "psi"], ascending=False, kind="stable")


def render_page(data: ReportData) -> str:
    """Render page.html.jinja with `data` and return the HTML, with all text escaped."""
    models, decisions = data.models, data.decisions.copy()
    if data.shifts is not None:
        decisions["testPsi"] = data.shifts["psi"]
        is_unchecked = decisions["reasonCode"] == "passedChecks"
        decisions.loc[is_unchecked, "reason"] = formatting.TRAINING_CHECKS_REASON
    columns = decisions.columns[decisions.notna().any()]
    html = _load_template().render(
        data=data,
        selected_rows=pipeline_summary.get_selected_features(decisions),
        constant_slot_count=max(model.numSetAside for model in models),
        ranking_stage=pipeline_summary.find_ranking_stage(models),
        metrics=_find_reported_metrics(data),
        flag_warnings=_iterate_flag_warnings(decisions),
        labels={split: label for split, label in data.label_summaries.items() if label.row_count},
        dropped_by_stage=_group_dropped_rows(models, decisions),
        plots=data.plots or [render_plot(model) for model in models],
        statistics=[
            statistic_format
            for name, statistic_format in formatting.STATISTIC_FORMATS.items()
            if name in columns
        ],
        run_info=[(name, _format_value(value)) for name, value in data.run_info.items() if value],
    )
    # Spark allows text that is not valid UTF-8.
    return html.encode(errors="backslashreplace").decode()


def render_plot(model: Any) -> PlotImage | str:
    """Return the image of `model.plot()`, or the error message if it cannot be drawn."""
    png = io.BytesIO()
    try:
        figure = model.plot()
        with warnings.catch_warnings():
            # The tables show every name, also in scripts that the plot's font lacks.
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure.savefig(png, format="png", dpi=150)
    except (ImportError, NotImplementedError, ValueError) as error:
        return str(error)
    width = round(figure.get_figwidth() * _CSS_PIXELS_PER_INCH)
    return PlotImage(base64.b64encode(png.getvalue()).decode(), width)


@cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.tests["missing"] = pd.isna
    environment.filters |= {
        "capitalize_first": lambda text: text[:1].upper() + text[1:],
        "format_integer": "{:,.0f}".format,
        "format_number": format_number,
        "format_percentage": formatting.format_percentage,
        "format_count": format_count,
        "format_value": _format_value,
        "format_params": _format_params,
        "format_score": formatting.format_score,
        "get_selector_name": pipeline_summary.get_selector_name,
    }
    environment.globals |= {
        "MAX_ROWS": MAX_ROWS,
        "MAX_SHIFTED_ROWS": _MAX_SHIFTED_ROWS,
        "formatting": formatting,
        "feature_table": feature_table,
        "count_classes": _count_classes,
        "collapse_frequent_reasons": _collapse_frequent_reasons,
    }
    # importlib.resources also reads from a zip archive, as shipped by --py-files.
    source = resources.read_text("sparkfs.report", "page.html.jinja", encoding="utf-8")
    return environment.from_string(source)


def _find_reported_metrics(data: ReportData) -> set[str]:
    """Return the metrics of the stages whose reasons on the page report a score."""
    decisions = data.decisions
    stage_numbers = decisions["stage"][decisions["reasonCode"].isin(formatting.METRIC_REASON_CODES)]
    return {data.models[number - 1]._metric_name for number in stage_numbers.unique()}


def _group_dropped_rows(
    models: Sequence[Any], decisions: pd.DataFrame
) -> Iterator[tuple[Any, pd.DataFrame]]:
    """Group the dropped candidates by (stage, substage), each with that stage's statistics."""
    substages = ["", *formatting.SUBSTAGE_DESCRIPTIONS]
    rows = decisions[~decisions["selected"]].astype({"substage": pd.CategoricalDtype(substages)})
    for key, group in rows.groupby(["stage", "substage"], observed=True):
        names = {"missing", "testPsi", "overallRank", *models[key[0] - 1].report()}
        yield key, group[[name for name in group if name in names]]


def _iterate_flag_warnings(decisions: pd.DataFrame) -> Iterator[tuple[str, list[str], str]]:
    """Yield (heading, flagged names, description) for each flag that a selected candidate has."""
    for flag, (heading, description) in formatting.FLAG_WARNINGS.items():
        if flag in decisions:
            flagged_rows = decisions[decisions[flag].eq(True)]
            if flagged_rows["selected"].any():
                yield heading, flagged_rows.index.tolist(), description


def _count_classes(labels: Mapping[str, LabelSummary]) -> pd.DataFrame:
    """Return row counts, classes x splits. Classes beyond `_MAX_CLASSES` are pooled in one row."""
    class_counts = pd.DataFrame(
        {split: label.value_counts for split, label in labels.items()}
    ).fillna(0)
    if len(class_counts) > _MAX_CLASSES:
        class_counts = class_counts.sort_values(list(labels), ascending=False)
        rare_counts = class_counts.iloc[_MAX_CLASSES - 1 :]
        remainder_row = rare_counts.sum().to_frame(f"{len(rare_counts):,} other classes").T
        class_counts = pd.concat([class_counts.iloc[: _MAX_CLASSES - 1], remainder_row])
    return class_counts


def _collapse_frequent_reasons(rows: pd.DataFrame) -> tuple[dict[str, str], pd.DataFrame]:
    """Summarize the dropped candidates whose reason occurs in over `MAX_ROWS` rows.

    Return an abbreviated list of names for each such reason, and the remaining rows.
    """
    names_by_reason = {}
    if not rows["selected"].any():
        reason_counts = rows["reason"].value_counts()
        for reason in reason_counts.index[reason_counts > MAX_ROWS]:
            names = rows.index[rows["reason"] == reason]
            names_by_reason[reason] = format_names(names, max_count=3, formatter=str)
            rows = rows.drop(index=names)
    return names_by_reason, rows


def _format_params(stage: Any, skip_defaults: bool = False) -> str:
    params = stage.extractParamMap().items()
    entries = sorted((p.name, value) for p, value in params if not skip_defaults or stage.isSet(p))
    return "; ".join(f"{name} = {_format_value(v)}" for name, v in entries if name != "inputCols")


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return format_names(value, _MAX_LISTED_NAMES, _format_value)
    if hasattr(value, "extractParamMap"):
        return f"{type(value).__name__}({_format_params(value, skip_defaults=True)})"
    return str(value)

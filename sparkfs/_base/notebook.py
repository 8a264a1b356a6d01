"""A Model's HTML in a notebook: the selected candidates by rank, and then the dropped ones.

It sets no color, so it follows the notebook's theme.
"""

from html import escape

import pandas as pd

from sparkfs._base.number_formats import format_importances, format_statistic
from sparkfs._log import format_names

_MAX_VISIBLE_ROWS = {"Selected": 30, "Dropped": 10}
_MAX_ROWS = 500
"""The maximum row count of each of the two sections, including its collapsed rows."""

_HIDDEN_COLUMNS = ["selected", "reasonCode", "decision", "partner", "importanceError"]
"""The section, the reason or the importance's cell has their information."""

_UNWRAPPED_NAME_LENGTH, _UNWRAPPED_TEXT_LENGTH = 45, 24


def render_model(title: str, notes: list[str], report: pd.DataFrame) -> str:
    """Render ``title``, a paragraph for each of ``notes``, and the rows of ``report``."""
    parts = [f"<p><strong>{escape(title)}</strong></p>", *(f"<p>{escape(n)}</p>" for n in notes)]
    # The earliest saved searches have a step, but no rank.
    report = report.sort_values([n for n in ("rank", "step") if n in report], kind="stable")
    for heading, is_selected in (("Selected", True), ("Dropped", False)):
        if len(rows := report[report["selected"] == is_selected]):
            parts.append(_render_section(heading, rows))
    # These classes keep MathJax from reading the text between two dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _render_section(heading: str, rows: pd.DataFrame) -> str:
    visible_count, caption = _MAX_VISIBLE_ROWS[heading], f"{heading} ({len(rows):,})"
    if len(rows) <= visible_count:
        return f"<p><strong>{caption}</strong></p>{_render_table(rows)}"
    code_counts = [f"{n:,} {code}" for code, n in rows["reasonCode"].value_counts().items()]
    summary = f"{len(rows) - visible_count:,} more"
    if len(rows) > _MAX_ROWS:
        summary = f"The next {_MAX_ROWS - visible_count:,} of {summary}; report() has them all"
    return (
        f"<p><strong>{caption}</strong>: {escape(format_names(code_counts, formatter=str))}</p>"
        f"{_render_table(rows[:visible_count])}"
        f'<details style="margin-bottom:1em">'
        f'<summary style="display:list-item;cursor:pointer">{summary}</summary>'
        f"{_render_table(rows[visible_count:_MAX_ROWS])}</details>"
    )


def _render_table(rows: pd.DataFrame) -> str:
    """Render the columns that have a nonempty cell, with ``rank`` first and ``reason`` last."""
    names = sorted(
        rows.columns.drop(_HIDDEN_COLUMNS, errors="ignore"),
        key=lambda name: (name != "rank", name == "reason"),
    )
    header, columns = [], []
    for name in names:
        if any(texts := _format_column(rows, name)):
            style = "white-space:nowrap;text-align:right"
            if rows[name].dtype == object:
                max_width = _UNWRAPPED_NAME_LENGTH if name == "feature" else _UNWRAPPED_TEXT_LENGTH
                width = min(max(map(len, texts)), max_width)
                style = f"text-align:left;overflow-wrap:anywhere;min-width:{width}ch"
            has_errors = name == "importance" and any("±" in text for text in texts)
            header.append(f'<th style="{style}">{escape(name)}{" ± s.e." * has_errors}</th>')
            columns.append([f'<td style="{style}">{escape(text)}</td>' for text in texts])
    body = "".join(f"<tr>{''.join(cells)}</tr>" for cells in zip(*columns, strict=True))
    return (
        '<div style="overflow-x:auto"><table style="margin-left:0;table-layout:auto">'
        f"<thead><tr>{''.join(header)}</tr></thead><tbody>{body}</tbody></table></div>"
    )


def _format_column(rows: pd.DataFrame, name: str) -> list[str]:
    if name == "importance":
        return [" ± ".join(filter(None, p)) for p in zip(*format_importances(rows), strict=True)]
    values = rows[name].tolist()
    return ["" if pd.isna(x) or x is False else format_statistic(name, x) for x in values]

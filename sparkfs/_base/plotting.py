"""Common plotting code: a headless Figure, the color palette, and axis labels.

Figures are created without pyplot, so they modify no global state.
"""

import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from sparkfs._core.arrays import Bools, Floats

try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
except ImportError as error:
    raise ImportError(
        "Plots need matplotlib. Install it, or install sparkfs with its extra `plot`.",
        name="matplotlib",
    ) from error

# Okabe and Ito's palette, which is distinguishable with any common color vision deficiency.
BLUE, GREEN, YELLOW, RED, GRAY = "#0072B2", "#009E73", "#E69F00", "#D55E00", "#777777"

MAX_TICK_LABELS = 60
"""The maximum number of tick labels on an axis."""

_ELLIPSIS = "\u2026"
_WORD_PATTERN = re.compile(r"(?:[A-Z]+[a-z]*|\d+[a-z]*|[^\W\d_A-Z]+|[\W_])[\W_]*")
"""A word of a name in snake case or camel case, with the separators that follow it."""


class _NotebookFigure(Figure):
    def _repr_png_(self) -> bytes:
        """Render a PNG. A notebook displays a plain Figure as text until pyplot is initialized."""
        png = io.BytesIO()
        self.savefig(png, format="png")
        return png.getvalue()


def create_figure(width: float, height: float) -> Figure:
    """Create a Figure with sizes in inches. Up to 9 by 12, its text is legible in print."""
    return _NotebookFigure(figsize=(width, height), layout="constrained")


def draw_selection_bars(axes: Axes, values: Floats, is_selected: Bools) -> None:
    """Draw a horizontal bar for each row. The legend lists the first row's outcome first."""
    for is_kept in dict.fromkeys(is_selected):
        color, label = (BLUE, "kept") if is_kept else (RED, "dropped")
        indices = np.flatnonzero(is_selected == is_kept)
        axes.barh(indices, values[indices], 0.7, color=color, label=label)


def set_row_labels(axes: Axes, labels: Sequence[str], is_selected: Bools) -> None:
    """Label the rows of `draw_selection_bars` from top to bottom, with dropped rows in red."""
    axes.set_yticks(range(len(labels)), labels, fontsize=8)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.set_ylabel("column")
    for tick_label, is_kept in zip(axes.get_yticklabels(), is_selected, strict=True):
        tick_label.set_color("black" if is_kept else RED)


def abbreviate_names(names: Iterable[str], max_length: int = 28) -> dict[str, str]:
    """Map each name to a distinct label of about ``max_length``, with mathtext escaped.

    A long name first loses the words that the most names have. Labels that still collide, such as
    those of names that differ only in whitespace, are numbered.
    """
    words_by_name = {name: _WORD_PATTERN.findall(" ".join(name.split())) for name in names}
    name_counts = Counter(word for words in words_by_name.values() for word in set(words))
    labels: dict[str, str] = {}
    used_labels = set[str]()
    # The shortest come first, so that a name that fits is its own label.
    for name in sorted(words_by_name, key=len):
        label = stem = _elide_words(words_by_name[name], name_counts, max_length)
        numbers = itertools.count(2)
        while label in used_labels:
            label = f"{stem} ({next(numbers)})"
        used_labels.add(label)
        labels[name] = label.replace("$", r"\$")
    return labels


def _elide_words(words: list[str], name_counts: Counter[str], max_length: int) -> str:
    """Elide the most common words, from the middle out, and then the middle of the last one."""
    label, remaining_words, middle = "".join(words), list(words), (len(words) - 1) / 2
    order = sorted(range(len(words)), key=lambda i: (-name_counts[words[i]], abs(i - middle)))
    for index in order[:-1]:
        if len(label) <= max_length:
            break
        remaining_words[index] = _ELLIPSIS
        label = re.sub(f"{_ELLIPSIS}+", _ELLIPSIS, "".join(remaining_words))
    if len(label) <= max_length:
        return label
    half_length = max_length // 2
    return f"{label[:half_length]}{_ELLIPSIS}{label[1 - half_length :]}"

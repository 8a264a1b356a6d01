"""Writes a reference page for each name in ``sparkfs.__all__``.

autodoc's member list would mix the few methods that users call with getters, setters and pyspark's
internal methods, and would show no Param's default.
"""

import inspect
import textwrap
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

from sphinx.util import logging

import sparkfs
from sparkfs._base.params import Configurable, TypedParam

logger = logging.getLogger(__name__)

_GUIDES = {"evaluation": "estimators", "_base": "deployment"}
"""The page of docs/ for each subpackage or module whose page has a different name."""

_FROM_PYSPARK = {
    "fit": ("dataset, params=None", "Selects among the candidates, and returns the Model."),
    "transform": ("dataset, params=None", "Applies the selection to a DataFrame or a stream."),
    "evaluate": ("dataset, params=None", "Returns the metric of a DataFrame's predictions."),
    "isLargerBetter": ("", "Whether a larger metric is the better one."),
    "explainParams": ("", "Returns a text with each Param's doc and value."),
    "save": ("path", "Saves to a new directory, at any Hadoop URI."),
    "write": ("", "Returns the writer. ``write().overwrite().save(path)`` replaces a directory."),
    "load": ("path", "Called on the class, loads what ``save`` wrote."),
}
"""The methods of pyspark's interface that users call: their arguments, and what they do here."""

_MAIN_METHODS = ("fit", "transform", "evaluate")
_INTERNAL_METHODS = {"getOrDefault", "list_params", "read"}


def format_links(guide: str) -> str:
    """Return Markdown links to the reference pages of the names that ``guide`` documents."""
    names = [name for name in sparkfs.__all__ if _get_guide(name) == guide]
    links = ", ".join(f"{{doc}}`/reference/{name}`" for name in names)
    return f"\n## Reference\n\n{links}\n" if names else ""


def write_pages(directory: Path) -> None:
    (directory / "reference").mkdir(exist_ok=True)
    for name in sparkfs.__all__:
        text = "\n\n".join(_render_page(name)) + "\n"
        (directory / f"reference/{name}.rst").write_text(text, "utf-8")


def check_coverage(documented: Container[str]) -> None:
    for name in sparkfs.__all__:
        if f"sparkfs.{name}" not in documented:
            logger.warning("sparkfs.%s has no reference page", name)


def _get_guide(name: str) -> str:
    module = getattr(sparkfs, name).__module__.split(".")[1]
    return _GUIDES.get(module, module)


def _render_page(name: str) -> Iterator[str]:
    member = getattr(sparkfs, name)
    yield f"{name}\n{'=' * len(name)}"
    yield ".. py:currentmodule:: sparkfs"
    yield f"Import it from ``sparkfs``. Its page in the manual is :doc:`/docs/{_get_guide(name)}`."
    if inspect.isclass(member) and issubclass(member, Configurable):
        yield from _render_stage(member)
    else:
        _check_docstring(member, name)
        yield f".. auto{'class' if inspect.isclass(member) else 'function'}:: {name}"


def _render_stage(stage: type[Configurable]) -> Iterator[str]:
    name, is_model = stage.__name__, hasattr(stage, "transform")
    if not stage.__doc__:
        logger.warning("sparkfs.%s has no docstring", name)
    # A stage appends its Params to its docstring, for help().
    summary = (stage.__doc__ or "").partition("\nParameters\n")[0]
    yield _format_directive(f"class:: {name}{'' if is_model else '(**params)'}", summary)

    intro = "A Model has its selector's Params." if is_model else "Each is a keyword argument."
    params = ["Params\n------", intro, *(_format_param(stage, p) for p in _list_params(stage))]
    members = ["Methods and properties\n----------------------", *_render_members(stage)]
    yield from members + params if is_model else params + members


def _list_params(stage: type[Configurable]) -> list[TypedParam[Any]]:
    """List the stage's own Params, and then the inherited ones."""
    return [p for base in stage.__mro__ for p in vars(base).values() if isinstance(p, TypedParam)]


def _format_param(stage: type[Configurable], param: TypedParam[Any]) -> str:
    default = "Unset by default." if param.default is None else f"Default: ``{param.default!r}``."
    calls = [f"``{call}``" for call in _list_accessors(param) if hasattr(stage, call)]
    text = f"{param.doc}\n\n.. rst-class:: default\n\n{default} Methods: {', '.join(calls)}"
    return _format_directive(f"attribute:: {stage.__name__}.{param.name}", text)


def _list_accessors(param: TypedParam[Any]) -> list[str]:
    return [verb + param.name[0].upper() + param.name[1:] for verb in ("get", "set")]


def _render_members(stage: type[Configurable]) -> Iterator[str]:
    """Yield the main method, then the members that sparkfs defines, then pyspark's."""
    hidden = _INTERNAL_METHODS.union(_FROM_PYSPARK, *map(_list_accessors, stage.list_params()))
    own_members = [
        name
        for base in stage.__mro__
        if base.__module__.startswith("sparkfs.")
        for name, member in vars(base).items()
        if not (name.startswith("_") or name in hidden or isinstance(member, TypedParam))
    ]
    for name in dict.fromkeys([*_MAIN_METHODS, *own_members, *_FROM_PYSPARK]):
        path = f"{stage.__name__}.{name}"
        if name in own_members:
            _check_docstring(member := getattr(stage, name), path)
            yield f".. auto{'property' if isinstance(member, property) else 'method'}:: {path}"
        elif hasattr(stage, name):
            arguments, text = _FROM_PYSPARK[name]
            yield _format_directive(f"method:: {path}({arguments})", text)


def _check_docstring(member: Any, path: str) -> None:
    if not inspect.getdoc(member):
        logger.warning("sparkfs.%s has no docstring", path)


def _format_directive(directive: str, text: str) -> str:
    return f".. py:{directive}\n\n{textwrap.indent(text, '   ')}"

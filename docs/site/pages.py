"""Copies the manual to Sphinx's source directory, with a page for each linked file or directory.

The page for ``conf/s3.toml`` is ``conf/s3.toml.md``, and a link resolves to a page by its name
without the suffix. So the links that work on GitHub work on the site unchanged.
"""

import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt
from sphinx.util import logging

from docs.site import reference

logger = logging.getLogger(__name__)

NAVIGATION = {
    "Selectors": [
        "docs/auto",
        "docs/quality",
        "docs/correlation",
        "docs/mrmr",
        "docs/boruta",
        "docs/sequential",
        "docs/stability",
    ],
    "Use": [
        "docs/pipelines",
        "docs/estimators",
        "docs/report",
        "docs/job",
        "docs/deployment",
        "docs/migrating",
    ],
    "Notebooks": ["notebooks/*"],
    "Measurements": ["docs/benchmarks", "docs/selection-quality", "docs/shortlists"],
    "Reference": ["docs/methods", "reference/*"],
    "Development": ["docs/architecture", "docs/development", "docs/format", "CHANGELOG"],
}
"""The sidebar. The build fails if a page of docs/ is missing here."""

_LANGUAGES = {".py": "python", ".toml": "toml", ".json": "json"}
_ORPHAN_HEADER = "---\norphan: true\nnosearch: true\n---\n"


def write_pages(root: Path, directory: Path) -> None:
    manual = [root / "README.md", root / "CHANGELOG.md", *sorted(root.glob("docs/*.md"))]
    notebooks = sorted(root.glob("notebooks/*.ipynb"))
    texts = {page: page.read_text("utf-8") for page in manual}
    texts |= {
        notebook: _convert_notebook(notebook, directory / "notebooks") for notebook in notebooks
    }

    for page in list(texts):
        for kind, target in _iterate_link_targets(root, page, texts[page]):
            if kind == "image":
                shutil.copyfile(target, _prepare_path(directory, target.relative_to(root)))
            elif target not in texts:
                texts |= _create_source_pages(root, target, texts)

    for page in manual:
        texts[page] += reference.format_links(page.stem)
    texts[root / "README.md"] += _format_sidebar()
    for path, text in texts.items():
        name = path.relative_to(root).as_posix().removesuffix(".md")
        _prepare_path(directory, f"{name}.md").write_text(text, "utf-8")


def _iterate_link_targets(root: Path, page: Path, text: str) -> Iterator[tuple[str, Path]]:
    """Yield (token type, path) for each link and image of ``page``. Sphinx checks the anchors.

    Sphinx also resolves a page name without ".md", or a class name, which GitHub does not.
    """
    for block in MarkdownIt("commonmark").enable("table").parse(text):
        for token in block.children or ():
            address = str(token.attrs.get("href") or token.attrs.get("src") or "")
            url = urlsplit(address)
            if url.scheme or not url.path:
                continue
            target = Path(os.path.normpath(page.parent / unquote(url.path)))
            if target.exists() and root in target.parents:
                yield token.type, target
            else:
                logger.warning("%s links to %s, which does not exist", page, address)


def _create_source_pages(root: Path, path: Path, existing: dict[Path, str]) -> dict[Path, str]:
    """Return the page of a file, or a directory's listing and a page for each file in it."""
    title = f"{_ORPHAN_HEADER}# `{path.relative_to(root).as_posix()}`\n\n"
    if path.is_file():
        language = _LANGUAGES.get(path.suffix, "text")
        return {path: title + _format_code_block(path.read_text("utf-8"), language)}
    pages, entries = {}, []
    for child in sorted(path.iterdir()):
        if child.name.startswith((".", "__")):
            continue
        if child.is_dir():
            entries.append(f"- `{child.name}/`\n")
            continue
        entries.append(f"- [`{child.name}`]({path.name}/{child.name})\n")
        if child not in existing:
            pages |= _create_source_pages(root, child, existing)
    return pages | {path: title + "".join(entries)}


def _convert_notebook(path: Path, page_directory: Path) -> str:
    """Convert the text and code cells to Markdown. Notebooks are stored without outputs."""
    cells = []
    for cell in json.loads(path.read_text("utf-8"))["cells"]:
        text = "".join(cell["source"])
        cells.append(_format_code_block(text, "python") if cell["cell_type"] == "code" else text)
    download = f"{{download}}`the notebook <{os.path.relpath(path, page_directory)}>`"
    cells.insert(1, f"This page has no outputs. To see them, download and run {download}.")
    return "\n\n".join(cells)


def _format_sidebar() -> str:
    options = [":hidden:", ":glob:"]
    toctrees = ([*options, f":caption: {title}", *names] for title, names in NAVIGATION.items())
    return "".join("\n" + _format_code_block("\n".join(lines), "{toctree}") for lines in toctrees)


def _format_code_block(text: str, language: str) -> str:
    return f"`````{language}\n{text.rstrip()}\n`````\n"


def _prepare_path(directory: Path, name: Path | str) -> Path:
    (directory / name).parent.mkdir(parents=True, exist_ok=True)
    return directory / name

"""`make docs` on a copy of the manual: what the site holds, and which faults fail the build."""

import html
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import sparkfs

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def make_docs(directory, additions):
    """Build a copy of the docs with `additions` appended by file, reusing this environment."""
    ignored = shutil.ignore_patterns(".*", "build", "dist", "__pycache__")
    shutil.copytree(ROOT, directory, ignore=ignored, dirs_exist_ok=True)
    (directory / ".venv").symlink_to(sys.prefix)
    for name, text in additions.items():
        with (directory / name).open("a") as file:
            file.write(f"\n{text}\n")
    command = ["make", "--assume-old=.venv/.docs", "docs"]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clone")
    result = make_docs(directory, {})
    assert result.returncode == 0, result.stderr
    return directory / "build/site"


def read_entries(site, name):
    """The text of each entry on a reference page, by the name of its member."""
    page = (site / f"reference/{name}.html").read_text()
    entries = re.findall(rf'id="sparkfs\.{name}\.(\w+)">(.*?)</dd>', page, re.DOTALL)
    return {member: html.unescape(re.sub(r"<.*?>", "", text)) for member, text in entries}


@pytest.mark.parametrize("name", [name for name in sparkfs.__all__ if name[0].isupper()])
def test_reference_gives_every_param_with_its_doc_and_default(site, name):
    stage, entries = getattr(sparkfs, name)(), read_entries(site, name)
    for param in stage.params:
        default = f"Default: {stage.getOrDefault(param)!r}" if stage.hasDefault(param) else "Unset"
        assert param.doc.replace("`", "") in entries[param.name]
        assert default in entries[param.name]


def test_reference_gives_the_methods_that_users_call(site):
    selector = read_entries(site, "BorutaSelector")
    model = read_entries(site, "BorutaSelectorModel")
    assert {"fit", "validate", "setParams", "save", "load"} <= selector.keys()
    assert {"transform", "selectedCols", "confirmedCols", "report", "asBuiltin"} <= model.keys()
    assert not {"fitMultiple", "hasParam", "getOrDefault", "getAlpha"} & selector.keys()


def test_built_pages_link_only_to_what_is_there_and_load_nothing_remote(site):
    pages = {page: page.read_text() for page in site.rglob("*.html")}
    assert {site / "index.html", site / "conf/s3.toml.html"} <= pages.keys()
    for page, text in pages.items():
        for tag, url in re.findall(r'<(\w+) [^>]*?(?:href|src)="([^"]*)"', text):
            if tag == "a" and url.startswith("http"):
                continue
            file, _, anchor = url.partition("#")
            target = (page.parent / file.partition("?")[0]).resolve() if file else page
            assert target.is_file(), (page, url)
            assert not anchor or f'id="{anchor}"' in pages[target], (page, url)


def test_each_fault_is_reported_and_fails_the_build(tmp_path):
    links = [
        "no-such-page.md",
        "../conf/no-such-file.toml",
        "boruta.md#no-such-anchor",
        "#no-such-heading",
        "correlation",  # Sphinx would find this page, and GitHub would not.
    ]
    additions = {
        "docs/estimators.md": " ".join(f"[text]({link})" for link in links),
        "docs/unlisted.md": "# In no sidebar",
        "docs/site/reference.py": "_render_page = lambda name, f=_render_page: list(f(name))"
        "[: 1 if name == 'writeReport' else None]",
        "sparkfs/quality/selector.py": "QualityFilter.undocumented = lambda self: None",
    }
    result = make_docs(tmp_path, additions)
    assert result.returncode != 0
    warnings = [line for line in result.stderr.splitlines() if "WARNING" in line]
    for fault in [
        *(link.split("#")[-1] for link in links),
        "unlisted.md",
        "writeReport has no reference page",
        "QualityFilter.undocumented has no docstring",
    ]:
        assert any(fault in warning for warning in warnings), fault

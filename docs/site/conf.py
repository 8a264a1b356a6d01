"""Sphinx's settings for `make docs`.

The pages are GitHub Markdown, with no Sphinx markup. Each build first copies them to its source
directory, and adds the generated pages.
"""

from pathlib import Path

from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment

import sparkfs
from docs.site import pages, reference

project, release = "sparkfs", sparkfs.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"

myst_heading_anchors = 6  # Named as on GitHub.
smartquotes_action = "D"  # Dashes only: readers copy the quoted values in the Params' docs.
default_role = "py:obj"
nitpicky = True
# Other libraries' types could be linked only by fetching their inventories.
nitpick_ignore_regex = [("py:class", ".*")]

add_module_names = False
autodoc_typehints_format = "fully-qualified"  # pandas and Spark each have a DataFrame.
python_maximum_signature_line_length = 100
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_static_path = ["static"]
html_css_files = ["site.css"]
html_copy_source = html_show_copyright = html_show_sphinx = False


def write_sources(app: Sphinx) -> None:
    directory = Path(app.srcdir)
    pages.write_pages(Path(app.confdir).parents[1], directory)
    reference.write_pages(directory)


def check_reference(app: Sphinx, env: BuildEnvironment) -> None:
    reference.check_coverage(env.domains.python_domain.objects)


def write_index(app: Sphinx, error: Exception | None) -> None:
    """Copy README.html, the target of links, to index.html, which web servers default to."""
    if error is None:
        (app.outdir / "index.html").write_bytes((app.outdir / "README.html").read_bytes())


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", write_sources)
    app.connect("env-check-consistency", check_reference)
    app.connect("build-finished", write_index)

"""Formats the tables of the quality benchmarks, and writes them into Markdown pages."""

import re

from benchmarks.report import format_markdown


def format_mean_and_error(differences, decimal_count=3):
    return f"{differences.mean():+.{decimal_count}f} ± {differences.sem():.{decimal_count}f}"


def print_tables(tables):
    for name, rows in tables.items():
        print(f"{name}\n{format_markdown(rows)}")


def write_tables(path, tables):
    """Print each of ``tables``, and replace the table after ``<!-- name -->`` in ``path`` by it."""
    tables = {name: list(rows) for name, rows in tables.items()}
    print_tables(tables)
    text = path.read_text()
    for name, rows in tables.items():
        marker = f"<!-- {name} -->\n\n"
        if marker not in text:
            raise ValueError(f"{path} has no marker {marker.strip()}.")
        text = re.sub(rf"{marker}(\|.*\n)*", marker + format_markdown(rows), text)
    path.write_text(text)

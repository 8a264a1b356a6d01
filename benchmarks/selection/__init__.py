"""Measures selection quality on real tables. See docs/selection-quality.md."""

"""Measures the quality of shortlists on larger real tables. See docs/shortlists.md."""

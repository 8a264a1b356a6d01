"""Readers of the job's input formats.

`factory.open_reader` returns an `InputReader` for a table, Parquet or ORC, or its subclass for CSV
or JSON, which also infers the column types and checks that no conversion changes a value.
"""

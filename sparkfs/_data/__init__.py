"""Converts a DataFrame to batches of arrays: schema, ingestion, row cache and table statistics.

The entry points are `input_spec.InputSpec`, which names the columns that a fit reads, and
`table.Table`, which runs passes over them.
"""

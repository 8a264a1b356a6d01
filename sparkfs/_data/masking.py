"""Erases columns of a cached table, so that rows that differ only in them become duplicates."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from sparkfs._core.arrays import hash_keys
from sparkfs._data import record_batches
from sparkfs._data.ingestion import FLAG_COLUMNS
from sparkfs._data.packing import Layout
from sparkfs._data.statistics import Levels
from sparkfs._data.table import Table


def mask_identifiers(table: Table, names: Collection[str]) -> Table:
    """Return `table` with the columns `names` missing, if that reveals duplicates in its sample.

    An oversampled row often has a new id, and so a key of its own. Folds would then separate it
    from its original. The result has new keys and its own cache, and does not reread the input.
    """
    layout, levels, seed = table.layout, table.levels, table.seed % 2**63
    is_masked = np.array([column.name in names for column in layout.columns])
    if not is_masked.any():
        return table

    def mask_rows(rows: pa.RecordBatch) -> pa.RecordBatch:
        columns = record_batches.get_columns(record_batches.drop_columns(rows, ["duplicate_count"]))
        if layout.number_indices:
            numbers = record_batches.unpack_numbers(rows)
            numbers = np.where(is_masked[layout.number_indices], np.nan, numbers)
            columns["numbers"] = record_batches.pack_numbers(numbers)
        if layout.string_indices:
            indices, strings = record_batches.unpack_strings(rows)
            indices = np.where(is_masked[layout.string_indices], -1, indices)
            columns["strings"] = record_batches.pack_strings(indices, strings)
        columns["key"] = _hash_rows(pa.RecordBatch.from_pydict(columns), layout, levels, seed)
        flags = dict.fromkeys(FLAG_COLUMNS, np.zeros(rows.num_rows, dtype=bool))
        return pa.RecordBatch.from_pydict(columns | flags)

    sampled_keys = mask_rows(table.sampled_rows)["key"]
    if len(sampled_keys.unique()) == len(table.sampled_rows["key"].unique()):
        return table
    masked_table = replace(table, _statistics=None)
    masked_table.row_cache = table.row_cache.reingest_rows(mask_rows)
    return masked_table


def _hash_rows(
    rows: pa.RecordBatch, layout: Layout, levels: Mapping[int | str, Levels], seed: int
) -> pa.Int64Array:
    batch = layout.unpack_rows(rows, levels)
    keys = np.full(len(batch), seed, dtype=np.uint64)
    for column in (*batch.values.T, *(batch.roles[role] for role in layout.roles)):
        keys = hash_keys(keys, column.view(np.int64))
    return pa.array((keys >> np.uint64(1)).astype(np.int64))

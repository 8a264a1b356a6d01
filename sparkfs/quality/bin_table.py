"""The rows of ``getBins``. A fit saves them as numbers, since there may be millions to label."""

from collections.abc import Mapping, Sequence
from decimal import Decimal

import numpy as np
import pandas as pd

from sparkfs._core.arrays import TIE_TOLERANCE, Bools, Floats, Ints
from sparkfs._core.sparse import reduce_columns
from sparkfs.quality.binning import HistogramBins
from sparkfs.quality.divergence import BinTerms, compute_fractions
from sparkfs.quality.reference import ReferenceBins

_LABEL_FORMATS = ("({}, {}]", "[{}, {}]", "({}, {})", "[{}, {})", "{1}", "(other)", "(missing)")
_CLOSED_LOW, _OPEN_HIGH, _SINGLE_VALUE, _OTHER, _MISSING = 1, 2, 4, 5, 6
"""Indices into `_LABEL_FORMATS`. That of an interval is a sum of the first two."""

_COUNT_TOLERANCE = 1e-7  # A count is the product of a fraction and the total.


def summarize_label_bins(
    bins: HistogramBins, class_weights: Floats, terms: BinTerms
) -> pd.DataFrame:
    """Return a row for each merged bin. ``class_weights`` is 2 classes x the bins of ``bins``."""
    rows = _describe_bins(bins, class_weights.sum(axis=0), terms.merged_ids)
    ids = rows.index.to_numpy()
    rows["eventRate"] = np.bincount(terms.merged_ids, class_weights[1])[ids] / rows["count"]
    weights = np.array([np.bincount(terms.merged_ids, x)[ids] for x in class_weights])
    class_totals = class_weights[:, : bins.bin_offsets[1]].sum(axis=1)
    observation_counts = weights * (terms.group_sizes / class_totals)[:, None]
    rows["woe"] = np.log(np.divide(*compute_fractions(observation_counts, terms.group_sizes)))
    return rows.assign(informationValue=terms.values[ids]).reset_index(drop=True)


def summarize_reference_bins(
    reference: ReferenceBins, is_string: Bools, level_names: Mapping[float, str]
) -> pd.DataFrame:
    """Return a row for each bin. A level of an ``is_string`` slot is pooled if it has no name."""
    bins = reference.histogram_bins
    is_unnamed = is_string[reference.edge_slots] & ~np.isin(bins.edges, [*level_names])
    fractions = reference.fractions * ~np.logical_or(reference.is_pooled, is_unnamed)
    edges, ends = bins.edges.copy(), bins.edge_offsets[1:]
    edges[ends[~reference.is_discrete] - 1] = np.inf
    missing = reference.missing_fractions
    others = 1 - missing - reduce_columns(np.add, fractions, bins.edge_offsets, 0.0)
    last_bins = np.column_stack([others * (others > TIE_TOLERANCE), missing]).ravel()
    weights = np.insert(fractions, np.repeat(ends, 2), last_bins) * reference.total_weight
    bins = HistogramBins(bins.edge_offsets, edges, bins.is_categorical)
    return _describe_bins(bins, weights, np.arange(len(weights))).reset_index(drop=True)


def _describe_bins(bins: HistogramBins, weights: Floats, merged_ids: Ints) -> pd.DataFrame:
    """Return the ``slot``, label and ``count`` of each merged bin, indexed by its first bin."""
    bin_ids = np.flatnonzero(weights)
    owner_ids = merged_ids[bin_ids]
    is_first = owner_ids == bin_ids
    first_ids, last_ids = bin_ids[is_first], np.zeros_like(merged_ids)
    np.maximum.at(last_ids, owner_ids, bin_ids)
    last_ids = last_ids[first_ids]
    run_counts = np.bincount(owner_ids, np.diff(owner_ids, prepend=-1) != 0)[first_ids]
    slots = np.searchsorted(bins.bin_offsets, first_ids, side="right") - 1

    # A column's last two bins have no edge. The second also precedes the next column's first.
    ends = np.repeat(bins.edge_offsets[1:], 2)
    edges = np.insert(bins.edges, ends, np.tile([np.inf, -np.inf], len(ends) // 2))
    # A value with its own bin has two adjacent doubles as edges.
    is_below_value = np.nextafter(edges, np.inf) == np.roll(edges, -1)
    is_below_value &= np.isfinite(edges)
    values = np.where(is_below_value, np.roll(edges, -1), edges)
    formats = _CLOSED_LOW * is_below_value[first_ids - 1]
    formats += _OPEN_HIGH * (is_below_value[last_ids] | (edges[last_ids] == np.inf))
    is_single = values[first_ids - 1] == values[last_ids]
    is_level = bins.is_categorical[slots]
    formats[is_single | is_level] = _SINGLE_VALUE
    is_pool = (first_ids < last_ids) | (edges[last_ids] == np.inf)
    formats[(run_counts > 1) | (is_level & is_pool)] = _OTHER
    formats[first_ids == bins.bin_offsets[slots + 1] - 1] = _MISSING
    columns = {
        "slot": slots,
        "format": formats,
        "low": values[first_ids - 1],
        "high": np.where(is_level, edges[last_ids], values[last_ids]),
        "count": np.bincount(merged_ids, weights)[first_ids],
    }
    order = np.lexsort((np.maximum(formats, _SINGLE_VALUE), slots))
    return pd.DataFrame(columns, index=first_ids).take(order)


def format_bins(
    rows: pd.DataFrame,
    features: Sequence[str],
    level_names: Mapping[float, str],
    offsets: Mapping[str, str],
) -> pd.DataFrame:
    """Label summarized ``rows``, each of which has an entry in ``features``.

    ``level_names`` has the strings by hash, and ``offsets`` what was subtracted from a feature.
    """

    def format_value(value: float, feature: str) -> str:
        if value in level_names:
            return level_names[value]
        if feature in offsets and np.isfinite(value):
            return f"{(Decimal(offsets[feature]) + Decimal(repr(value))).normalize():f}"
        return repr(value + 0.0).removesuffix(".0")

    entries = zip(features, rows["format"], rows["low"], rows["high"], strict=True)
    labels = [
        _LABEL_FORMATS[index].format(format_value(low, feature), format_value(high, feature))
        for feature, index, low, high in entries
    ]
    table = rows.drop(columns=["slot", "format", "low", "high"]).reset_index(drop=True)
    counts = table["count"].round()
    if np.allclose(table["count"], counts, rtol=_COUNT_TOLERANCE, atol=0) and counts.max() < 2**53:
        table["count"] = counts.astype(np.int64)
    table.insert(0, "bin", pd.Series(labels, dtype=object))
    table.insert(0, "feature", pd.Series(features, dtype=object))
    return table

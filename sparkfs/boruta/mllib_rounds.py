"""Boruta's rounds on a Spark estimator: one Spark fit per round, on all rows and their shadows.

A round assigns the rows to random partitions, and permutes each shadow within its partition.
Together that shuffles every shadow across the entire table, at the cost of one Spark shuffle.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from pyspark.ml import Estimator
from pyspark.ml.functions import array_to_vector
from pyspark.sql import DataFrame

from sparkfs._core.arrays import Bools, Floats, Ints, resolve_weights
from sparkfs._data.batch import Batch
from sparkfs._data.label_codes import ClassTarget
from sparkfs._data.schema import Attribute, build_class_metadata, build_vector_metadata
from sparkfs._data.table import Table
from sparkfs._spark.caching import cache_frame
from sparkfs._spark.compat import unwrap_vectors
from sparkfs._spark.context import MLLIB_PARTITION_BYTES
from sparkfs._spark.errors import translate_spark_errors
from sparkfs.boruta.estimators import configure_estimator, get_normalized_importances
from sparkfs.boruta.forest import append_shadows, compute_round_width
from sparkfs.boruta.observations import RowPreprocessor

_ROWS_PER_PARTITION = 5000
_TARGET_PARTITION_COUNT = 16
_ROUND_SCHEMA = "features array<double>, label double, weight double"


@dataclass(frozen=True)
class _Imputer:
    """Adapts values to MLlib's trees, which accept no NaN and at most ``maxBins`` levels."""

    fill_values: Floats
    """The replacement for NaN: below a numeric column's minimum, or a categorical's last level."""
    max_codes: Floats
    """The code into which the rarest levels are merged."""

    def __call__(self, values: Floats, slot_indices: Ints) -> Floats:
        x = np.minimum(values[:, slot_indices], self.max_codes[slot_indices])
        return np.where(np.isnan(x), self.fill_values[slot_indices], x)


class MLlibRoundRunner:
    def __init__(
        self, table: Table, preprocessor: RowPreprocessor, estimator: Estimator, seed: int
    ) -> None:
        self._table, self._estimator, self._seed = table, estimator, seed
        self._cached_frame = table.context.resources.persist(table.row_cache.frame)
        # A sample of one row per group has no duplicates.
        is_grouped = "group" in table.input_spec.roles
        self._preprocessor = (
            replace(preprocessor, duplicate_model=None) if is_grouped else preprocessor
        )
        self._width = compute_round_width(table.layout.width)
        min_values = np.nan_to_num(table.statistics.slot_ranges.low)
        fill_values = min_values - np.maximum(np.abs(min_values) * 1e-3, 1)
        max_codes = np.full(len(min_values), np.inf)
        self._attributes: list[Attribute] = [{"type": "numeric"}] * len(min_values)
        max_bins = estimator.getOrDefault("maxBins") if estimator.hasParam("maxBins") else np.inf
        for slot in table.layout.categorical_slots:
            level_count = int(min(len(table.levels[slot]) + 2, max_bins, table.row_count))
            fill_values[slot], max_codes[slot] = level_count - 1, level_count - 2
            self._attributes[slot] = {"type": "nominal", "num_vals": level_count}
        self._imputer = _Imputer(fill_values, max_codes)

    def run(self, active_indices: Ints, round_range: range) -> Iterator[Floats]:
        """Yield each round's importances: those of ``active_indices``, then of the shadows."""
        roles = self._table.input_spec.roles
        is_weighted = "weight" in roles or self._preprocessor.duplicate_model is not None
        class_count = self._preprocessor.class_count
        for round_index in round_range:
            rng = np.random.default_rng([self._seed, round_index])
            # Trees break ties in favor of the first slot, so shuffle the slots too.
            order = rng.permutation(self._width)
            source_indices = append_shadows(active_indices, self._width, rng)[order]
            seed = int(rng.integers(2**31))
            is_shadow = order >= len(active_indices)
            with cache_frame(self._build_frame(source_indices, is_shadow, seed)) as frame:
                with translate_spark_errors():
                    frame.count()
                estimator = configure_estimator(self._estimator, class_count, is_weighted, seed)
                model = estimator.fit(frame)
            yield get_normalized_importances(self._estimator, model, self._width)[np.argsort(order)]

    def _build_frame(self, source_indices: Ints, is_shadow: Bools, seed: int) -> DataFrame:
        table, preprocessor, imputer = self._table, self._preprocessor, self._imputer
        layout, levels, target = table.layout, table.levels, preprocessor.target

        def add_shadows(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            # All input is read before any output is written, or the worker's socket can deadlock.
            chunks = [
                preprocessor.transform(layout.unpack_rows(b, levels)) for b in batches if len(b)
            ]
            if not sum(map(len, chunks)):
                return
            rows = Batch.concatenate(chunks)
            rows = rows.select_rows(np.argsort(rows.keys))
            x = imputer(rows.values, source_indices)
            rng = np.random.default_rng([seed, int(rows.keys[0])])
            x[:, is_shadow] = rng.permuted(x[:, is_shadow], axis=0)
            offsets = np.arange(0, x.size + 1, x.shape[1], dtype=np.int32)
            features = pa.ListArray.from_arrays(offsets, x.ravel())
            label = target.encode_label(rows.label).astype(np.float64)
            weight = resolve_weights(rows.weights, len(x))
            yield pa.record_batch({"features": features, "label": label, "weight": weight})

        rows = self._cached_frame.selectExpr(
            "*", f"xxhash64(key, duplicate_index, {seed}) AS random_key"
        )
        row_count = table.row_count
        if "group" in table.input_spec.roles:
            row_count = table.row_cache.group_count
            row_number_sql = (
                "row_number() OVER (PARTITION BY `group` ORDER BY random_key) AS row_rank"
            )
            rows = rows.selectExpr("*", row_number_sql).where("row_rank = 1")
        # Random draws depend on the partitioning, so it must not depend on the core count.
        partition_count = max(
            8 * row_count * self._width // MLLIB_PARTITION_BYTES + 1,
            min(row_count // _ROWS_PER_PARTITION, _TARGET_PARTITION_COUNT),
        )
        rows = unwrap_vectors(rows).repartition(partition_count, "random_key")
        shadow_frame = rows.mapInArrow(add_shadows, _ROUND_SCHEMA)

        metadata = build_vector_metadata([self._attributes[slot] for slot in source_indices])
        features = array_to_vector(shadow_frame["features"]).alias("features", metadata=metadata)
        metadata = build_class_metadata(len(target)) if isinstance(target, ClassTarget) else {}
        label = shadow_frame["label"].alias("label", metadata=metadata)
        return shadow_frame.select(features, label, "weight")

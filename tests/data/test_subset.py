import numpy as np
import pytest
from pyspark.ml.linalg import Vectors

from sparkfs import CorrelationFilter
from sparkfs._data.batch import Batch
from sparkfs._data.table import Table


def collect_rows_by_key(table):
    batch = Batch.concatenate([batch for _, batch in table.batches.collect()])
    return dict(zip(batch.keys.tolist(), batch.values, strict=True))


@pytest.mark.usefixtures("on_both_paths")
@pytest.mark.parametrize("columns", [["a", "text", "b"], ["features"]])
def test_a_subset_holds_the_same_values_under_the_same_keys(spark, fit_context, columns):
    def create_vector(i):
        return [None, Vectors.dense(i, 1, -i), Vectors.sparse(3, {i % 2 + 1: i})][(i + 1) % 3]

    rows = [(i % 90, "xyz"[i % 3], i % 90 / 2, create_vector(i % 90)) for i in range(120)]
    frame = spark.createDataFrame(rows, ["a", "text", "b", "features"]).coalesce(1)
    selector = CorrelationFilter(inputCols=columns if len(columns) > 1 else None)
    table = Table(
        fit_context, selector._create_input_spec(frame, [frame.schema[name] for name in columns])
    )
    all_rows = collect_rows_by_key(table)
    half = collect_rows_by_key(table.select_subset([1, 2], 0.5))
    assert 40 < len(half) < 80
    np.testing.assert_array_equal(list(half.values()), [all_rows[key][1:] for key in half])
    assert collect_rows_by_key(table.select_subset(fraction=0.2)).keys() < half.keys()

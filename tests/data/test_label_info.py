"""The rule for a categorical label, and its classes."""

from collections import Counter

import pytest
from pyspark.sql.types import DoubleType, StringType, StructField

from sparkfs._data.label_info import LabelInfo
from sparkfs._data.schema import NOMINAL_METADATA

NUMBER = StructField("y", DoubleType())
STRING = StructField("y", StringType())
NOMINAL = StructField("y", DoubleType(), metadata=NOMINAL_METADATA)


@pytest.mark.parametrize(
    ("column", "values", "row_count", "declared_type", "expected"),
    [
        (NUMBER, [0.5, 1.5], 2, "auto", True),
        (NUMBER, [0.5, 1, 2], 1000, "auto", False),
        (NUMBER, range(3), 15, "auto", True),
        (NUMBER, range(3), 14, "auto", False),
        (NUMBER, range(20), 1000, "auto", True),
        (NUMBER, range(21), 1000, "auto", False),
        (NUMBER, None, 5000, "auto", False),
        (NUMBER, None, 5000, "categorical", True),
        (NUMBER, range(2), 1000, "continuous", False),
        (NOMINAL, range(50), 50, "auto", True),
        (STRING, None, 5000, "auto", True),
    ],
)
def test_is_categorical(column, values, row_count, declared_type, expected):
    counts = None if values is None else Counter(values)
    assert LabelInfo(column, counts, row_count, 0.0, declared_type).is_categorical == expected


def test_class_count_includes_an_index_with_no_rows():
    label = LabelInfo(NUMBER, Counter({3.0: 9, 0.0: 1}), 10, 3.0)
    assert label.classes.tolist() == [0, 3]
    assert label.class_count == 4


def test_classes_of_a_string_label_are_its_codes():
    assert LabelInfo(STRING, Counter("aabc"), 4, 0.0).classes.tolist() == [0, 1, 2]

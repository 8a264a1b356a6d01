"""Reads and temporarily overrides session settings. Overrides are visible to other threads.

Databricks serverless raises an error for most settings, even when they are read with a default.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from sparkfs._spark.compat import is_connect

_overrides_lock = threading.Lock()
_overrides: dict[tuple[int, str], tuple[str, set[object]]] = {}
"""By session and setting: the value that was set, and a token for each fit that holds it."""


def read_setting(spark: SparkSession, setting: str) -> str | None:
    """Return the value of ``setting``, or None if it is unset or the platform denies access."""
    with suppress(PySparkException):
        return spark.conf.get(setting, None)
    return None


def read_context_setting(spark: SparkSession, setting: str) -> str | None:
    """Read a setting that is fixed when the SparkContext starts.

    ``getOrCreate`` copies a builder's options into a running session's conf, with no effect.
    """
    if is_connect(spark):
        return read_setting(spark, setting)
    return spark.sparkContext.getConf().get(setting)


def is_enabled(value: str | None) -> bool:
    """Parse the value of a boolean setting as Spark does. None is false."""
    return (value or "").strip().lower() == "true"


@contextmanager
def override_default(spark: SparkSession, setting: str, value: str) -> Iterator[None]:
    """Set ``setting`` if the user has not. The override is reference-counted across fits."""
    conf, key, token = spark.conf, (id(spark), setting), object()
    with _overrides_lock:
        with suppress(PySparkException):
            is_modifiable = key not in _overrides and conf.isModifiable(setting)
            if is_modifiable and conf.get(setting, None) is None:
                conf.set(setting, value)
                _overrides[key] = value, set()
        applied_value, tokens = _overrides.get(key, (None, set()))
        tokens.add(token)
    try:
        yield
    finally:
        with _overrides_lock:
            tokens.remove(token)
            if applied_value is not None and not tokens:
                del _overrides[key]
                if conf.get(setting, None) == applied_value:
                    conf.unset(setting)

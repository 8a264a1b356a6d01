"""Translates task failures into actionable errors on the driver."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException

from sparkfs._log import logger

SPARK_ERRORS = (PySparkException, Py4JJavaError)
"""A classic session raises Py4JJavaError for a Java error that pyspark has no class for."""

_MISSING_MODULE_PATTERN = (
    r"No module named '(\w+)|(\w+) >= \S+ must be installed; however, it was not found"
)


class BadRowError(ValueError):
    """Invalid input data that a task detected. The driver re-raises it as a ValueError."""


@contextmanager
def translate_spark_errors() -> Iterator[None]:
    """Re-raise a bad row, a missing package or a full disk as a built-in exception."""
    try:
        yield
    except SPARK_ERRORS as error:
        message = str(error)
        if bad_row_match := re.search(rf"\.{BadRowError.__name__}: (.*)", message):
            raise ValueError(bad_row_match[1]) from None
        if match := re.search(_MISSING_MODULE_PATTERN, message):
            package = (match[1] or match[2]).lower()
            raise ModuleNotFoundError(
                f"Spark's Python workers cannot import {package!r}. Install it in their "
                "interpreter (PYSPARK_PYTHON), or distribute a packed environment with --archives. "
                "sparkfs itself can also be distributed as a zip archive with --py-files.",
                name=package,
            ) from None
        if "No space left on device" in message:
            raise OSError(
                "The disk for Spark's temporary files is full. A fit caches its candidates there, "
                "at 10 to 40 bytes per value. Set spark.local.dir, or SPARKML_TEMP_DFS_PATH if it "
                "is in use, to a directory on a larger disk."
            ) from error
        raise


class CleanupStack(ExitStack):
    """An ExitStack that raises a callback's error only if the ``with`` body succeeded.

    If Spark or the storage has failed, cleanup fails too, and its error would mask the cause.
    """

    def __exit__(self, *exc_info: Any) -> None:
        try:
            super().__exit__(*exc_info)
        except Exception as error:
            if exc_info[0] is None:
                raise
            logger.debug("Could not clean up after a failure: %s", error)

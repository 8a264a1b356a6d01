"""The job's Spark session: the caller's if Spark is running, otherwise a new one.

A process starts at most one SparkContext, because YARN's cluster mode allows only one.
"""

import logging
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pyspark import SparkConf
from pyspark.sql import SparkSession
from pyspark.sql.utils import is_remote

from sparkfs._log import logger
from sparkfs._spark import compat
from sparkfs._spark.settings import override_default

_CATALOG_KEY = "spark.sql.catalogImplementation"
_CLASSIC_SESSION_CLASS = "org.apache.spark.sql.classic.SparkSession"
_CLASSIC_API_SETTINGS = {"spark.api.mode": "classic"}
"""Overrides SPARK_CONNECT_MODE too. In Connect mode, the JVM cannot load the classic session."""


@contextmanager
def open_session(
    settings: Mapping[str, Any], verbose: bool, is_table: bool, preload: Callable[[], object]
) -> Iterator[SparkSession]:
    """Yield a session with `settings`. If a JVM must start, call `preload` concurrently."""
    with ExitStack() as stack:
        if _is_running(settings):
            spark = _get_or_create_session(settings)
        else:
            spark = stack.enter_context(_start_session(settings, verbose, is_table, preload))
        # Spark reads CSV in only a few encodings without this.
        stack.enter_context(override_default(spark, "spark.sql.legacy.javaCharsets", "true"))
        yield spark


def read_job_file(path: str, settings: Mapping[str, Any]) -> str:
    """Read `path` from the driver's disk, --files or a Hadoop URI, without starting Spark."""
    if Path(path).is_file():
        return Path(path).read_text(encoding="utf-8")
    is_running, apache_package = _is_running(settings), _get_apache_package(settings)
    spark = _get_or_create_session(settings) if is_running else None
    conf = spark.sparkContext.getConf() if spark else SparkConf().setAll(list(settings.items()))
    hadoop_conf = compat.get_hadoop_conf(spark or conf)

    file_lists = (conf.get(key) or "" for key in ("spark.files", "spark.yarn.dist.files"))
    for uri in ",".join(file_lists).split(","):
        file_uri, _, alias = uri.partition("#")
        if Path(path).name == (alias or unquote(Path(file_uri).name)):
            path = unquote(file_uri)
            break
    hadoop_path = apache_package.hadoop.fs.Path(path)
    # Bypass Hadoop's cache, or the session would reuse an instance without the [spark] settings.
    file_system = apache_package.hadoop.fs.FileSystem.newInstance(hadoop_path.toUri(), hadoop_conf)
    with closing(file_system):
        if not file_system.isFile(hadoop_path):
            raise ValueError(f"There is no job file {path}.")
        with closing(file_system.open(hadoop_path)) as stream:
            return apache_package.commons.io.IOUtils.toString(stream, "UTF-8")


def _is_running(settings: Mapping[str, Any]) -> bool:
    """Return whether a SparkContext is active, even if this thread has no active session."""
    if is_remote() or "SPARK_REMOTE" in os.environ or "spark.remote" in settings:
        raise ValueError(
            "The job needs a classic Spark session, and cannot run on Spark Connect. "
            "Run it with spark-submit, or use the selectors from Python."
        )
    return compat.is_spark_context_active()


def _start_session(
    settings: Mapping[str, Any], verbose: bool, is_table: bool, preload: Callable[[], object]
) -> SparkSession:
    settings = dict(settings)
    if _is_submitted():
        if settings.pop("spark.master", None):
            logger.warning("spark.master is ignored: spark-submit chooses the master")
    else:
        # Workers would run the python3 on PATH, which may not have this package.
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
        settings.setdefault("spark.app.name", "sparkfs")
        settings.setdefault("spark.ui.showConsoleProgress", False)

    if not verbose:
        settings.setdefault("spark.python.sql.dataFrameDebugging.enabled", False)
        # Spark logs a stack trace for each error that it also raises.
        settings.setdefault("spark.log.level", "OFF")
        for name in ("SQLQueryContextLogger", "DataFrameQueryContextLogger"):
            logging.getLogger(name).disabled = True

    with ThreadPoolExecutor(1) as pool:
        jvm_future = pool.submit(_get_apache_package, settings)
        preload()
    utils = jvm_future.result().spark.util.Utils
    # As in Spark's shells: use the Hive catalog (or Glue) unless the cluster configures another.
    has_hive = is_table and utils.classIsLoadable("org.apache.hadoop.hive.conf.HiveConf")
    if has_hive and not SparkConf().contains(_CATALOG_KEY):
        settings.setdefault(_CATALOG_KEY, "hive")
    return _get_or_create_session(settings)


def _get_or_create_session(settings: Mapping[str, Any]) -> SparkSession:
    return SparkSession.builder.config(map={**settings, **_CLASSIC_API_SETTINGS}).getOrCreate()


def _get_apache_package(settings: Mapping[str, Any]) -> Any:
    """Return Java's ``org.apache`` package. Start the JVM with `settings` if necessary."""
    has_java = os.environ.get("JAVA_HOME") or shutil.which("java")
    if not (has_java or compat.get_apache_package() or _is_submitted()):
        raise ValueError("Spark needs Java 17 or later: install it, or set JAVA_HOME.")
    compat.start_jvm({**settings, **_CLASSIC_API_SETTINGS})
    if not compat.get_apache_package().spark.util.Utils.classIsLoadable(_CLASSIC_SESSION_CLASS):
        raise ValueError(
            "The job needs a classic Spark session, but spark.api.mode or SPARK_CONNECT_MODE "
            "started the JVM for Spark Connect. Run spark-submit --conf spark.api.mode=classic."
        )
    return compat.get_apache_package()


def _is_submitted() -> bool:
    """Return whether spark-submit started the JVM, in which case it sets the gateway's port."""
    return "PYSPARK_GATEWAY_PORT" in os.environ

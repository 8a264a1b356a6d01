"""Uses of Spark's private API, and workarounds for its behavior, each with its reason.

The names that pyspark intends for subclasses (``_fit``, ``_paramMap``...) are used in `_base`.
"""

import functools
import gc
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from pyspark import SparkConf, SparkContext, inheritable_thread_target
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.utils import require_minimum_pandas_version, require_minimum_pyarrow_version

# Workers import this module, but not pyspark.ml. Connect's writer needs extra packages.
lazy from pyspark.ml.connect.readwrite import RemoteMLWriter
lazy from pyspark.ml.linalg import VectorUDT
lazy from pyspark.ml.util import MLWriter


def is_connect(spark: SparkSession) -> bool:
    """Detect Spark Connect by module name: importing its session class needs extra packages."""
    return type(spark).__module__.startswith("pyspark.sql.connect")


def check_pandas_and_arrow() -> None:
    """Check the versions of pandas and pyarrow. Spark does so only after reading the input."""
    ignore_pandas_warning()
    require_minimum_pandas_version()
    require_minimum_pyarrow_version()


def ignore_pandas_warning() -> None:
    """Suppress pyspark's warning about pandas 3, which it issues in every Arrow call.

    The filter stays installed: ``catch_warnings`` is not safe for fits in parallel threads.
    """
    warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas", FutureWarning)


def unwrap_vectors(frame: DataFrame) -> DataFrame:
    """Convert Vectors to structs, in which a dense Vector has empty ``indices`` instead of null.

    After each row Spark measures its Arrow batch, and scans backward to the last non-null list.
    With null ``indices``, that time is quadratic in the batch's row count.
    """
    structs = {f.name: F.unwrap_udt(f.name) for f in frame.schema if f.dataType == VectorUDT()}
    empty_array = F.array().cast("array<int>")
    columns = {
        name: struct.withField("indices", F.coalesce(struct["indices"], empty_array))
        for name, struct in structs.items()
    }
    return frame.withColumns(columns) if columns else frame


def freeze_worker_objects() -> None:
    """Exclude a worker's long-lived objects from the full garbage collection after each task.

    That collection traverses all imported modules. Without this call, a logistic search on the
    executors takes 1.5 times as long (7.5 s versus 5.2 s, on 100,000 rows and two cores).
    """
    _freeze_objects(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _freeze_objects(module_count: int) -> None:
    """Exclude all existing objects from garbage collection, once per ``module_count``."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()


def inherit_job_properties[T](spark: SparkSession, function: Callable[[], T]) -> Callable[[], T]:
    """Wrap ``function`` so that its jobs inherit this thread's tags and local properties."""
    if is_connect(spark):
        return inheritable_thread_target(spark)(function)
    # pyspark's wrapper shares one set of properties, in which parallel queries overwrite their ids.
    java_context = spark.sparkContext._jsc.sc()
    properties = java_context.getLocalProperties().clone()

    def run_with_properties() -> T:
        java_context.setLocalProperties(properties.clone())
        return function()

    return run_with_properties


def delete_directory(spark: SparkSession, path: str) -> None:
    """Delete ``path`` as pyspark's tuners do. On Connect, no other call removes a directory."""
    if is_connect(spark):
        # The call goes to this thread's active session, and a new thread has none.
        spark._set_default_and_active_session(spark)  # type: ignore[attr-defined]
        RemoteMLWriter.handleOverwrite(path, True)
    else:
        MLWriter().session(spark)._handleOverwrite(path)


def get_default_values(stage: Any) -> dict[str, Any]:
    """Return the default of each Param. pyspark has no getter for a set Param's default."""
    return {param.name: value for param, value in stage._defaultParamMap.items()}


def set_validated_params(stage: Any, values: Mapping[str, Any]) -> None:
    """Set ``values``, and transfer them to the JVM, which validates their ranges."""
    stage._set(**values)
    if hasattr(stage, "_transfer_params_to_java"):
        stage._transfer_params_to_java()


def is_spark_context_active() -> bool:
    """Test for a context in any thread. ``getActiveSession`` is thread-local."""
    return SparkContext._active_spark_context is not None


def get_apache_package() -> Any:
    """Return the Java package ``org.apache``, for Hadoop's API, or None before the JVM starts."""
    return SparkContext._jvm and SparkContext._jvm.org.apache


def start_jvm(settings: Mapping[str, Any]) -> None:
    """Start the JVM without a SparkContext, of which YARN's cluster mode allows only one."""
    conf = SparkConf(loadDefaults=False).setAll(list(settings.items()))
    SparkContext._ensure_initialized(conf=conf)


def get_hadoop_conf(source: SparkSession | SparkConf) -> Any:
    """Return the Hadoop configuration that Spark's readers and writers use."""
    if isinstance(source, SparkConf):
        hadoop_util = get_apache_package().spark.deploy.SparkHadoopUtil.get()
        return hadoop_util.newConfiguration(source._jconf)
    return source._jsparkSession.sessionState().newHadoopConf()

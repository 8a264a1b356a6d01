import os
import zlib
from pathlib import Path

import pytest
from hypothesis import settings
from threadpoolctl import threadpool_limits

from sparkfs._spark.context import open_fit_context
from sparkfs.sequential import race_factory, racing
from tests.servers import ENVIRONMENT, JVM_OPTIONS, open_spark_session

os.environ.update(ENVIRONMENT)
# The applications that tests start get the same JVM options, and share the compiled kernels.
os.environ["SPARK_SUBMIT_OPTS"] = JVM_OPTIONS
os.environ["NUMBA_CACHE_DIR"] = str(Path(__file__).parents[1] / ".cache/numba")
# Two test processes and their JVMs share the cores, so idle BLAS threads must not spin on them.
threadpool_limits(1)
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--connect", action="store_true", help="run through a Spark Connect server")
    parser.addoption("--ansi", choices=["true", "false"], help="set spark.sql.ansi.enabled")
    parser.addoption("--one-case", action="store_true", help="run one case of each test function")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """With --one-case, keep one of each function's selected cases, chosen by a hash of its name."""
    if not config.getoption("one_case"):
        return
    cases_by_function = {}
    for item in items:
        cases_by_function.setdefault(item.nodeid.partition("[")[0], []).append(item)
    chosen_items = {
        cases[zlib.crc32(name.encode()) % len(cases)] for name, cases in cases_by_function.items()
    }
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen_items])
    items[:] = [item for item in items if item in chosen_items]


def pytest_runtest_setup(item):
    if item.config.getoption("connect") and item.get_closest_marker("classic"):
        pytest.skip("Spark Connect has no SparkContext.")


@pytest.fixture(scope="session")
def spark_settings(pytestconfig, tmp_path_factory):
    ansi = pytestconfig.getoption("ansi")
    return {
        "spark.master": "local[2]",
        "spark.driver.memory": "2g",
        "spark.driver.extraJavaOptions": JVM_OPTIONS,
        "spark.sql.shuffle.partitions": "4",
        "spark.sql.execution.arrow.pyspark.enabled": "true",
        "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
        "spark.ui.enabled": "false",
        # Spark formats and retains each query's plan even with no UI.
        "spark.sql.ui.explainMode": "simple",
        "spark.sql.ui.retainedExecutions": "10",
        "spark.ui.showConsoleProgress": "false",
    } | ({"spark.sql.ansi.enabled": ansi} if ansi else {})


@pytest.fixture(scope="session")
def spark(pytestconfig, spark_settings, tmp_path_factory):
    directory, connect = tmp_path_factory.mktemp("spark"), pytestconfig.getoption("connect")
    with open_spark_session(spark_settings, directory, connect) as session:
        yield session


@pytest.fixture
def on_executors(spark):
    """Keeps every table off the driver, however small."""
    spark.conf.set("spark.sparkfs.maxDriverBytes", "0")
    yield
    spark.conf.unset("spark.sparkfs.maxDriverBytes")


@pytest.fixture(params=["driver", pytest.param("executors", marks=pytest.mark.slow)])
def on_both_paths(request):
    if request.param == "executors":
        request.getfixturevalue("on_executors")


@pytest.fixture
def small_samples(monkeypatch):
    """Makes a search race on a table of a few thousand rows."""
    monkeypatch.setattr(race_factory, "MAX_EXACT_ROWS", 2000)
    monkeypatch.setattr(racing, "FIRST_SAMPLE_SIZE", 1000)
    for module in (racing, race_factory):
        monkeypatch.setattr(module, "MIN_EVENTS", 100)


@pytest.fixture
def fit_context(spark):
    with open_fit_context(spark, "test") as context:
        yield context

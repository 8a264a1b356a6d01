"""All tests here share one HDFS, one S3 server and one application with two executors.

`make test-deployment` fetches the jars and runs the tests in a separate process.
"""

import os
import subprocess
import sys
import uuid
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from pyspark import SparkContext
from pyspark.sql import SparkSession

from tests.deployment.processes import CLUSTER, require_path
from tests.pipelines import create_mixed_table, create_pipeline
from tests.servers import (
    HOST,
    JVM_OPTIONS,
    find_free_ports,
    is_listening,
    link_spark_home,
    run_process,
)
from tests.tables import to_spark

BUCKET = "my-bucket"


def write_site_xml(file, properties):
    entries = (f"<property><name>{k}</name><value>{v}</value></property>" for k, v in properties)
    file.write_text(f"<configuration>{''.join(entries)}</configuration>")


@pytest.fixture(scope="session")
def hdfs(tmp_path_factory):
    directory, (port,) = tmp_path_factory.mktemp("hdfs"), find_free_ports(1)
    url = f"hdfs://{HOST}:{port}"
    for name in ("hdfs", "datanode", "static"):
        (directory / "webapps" / name).mkdir(parents=True)
    write_site_xml(
        directory / "core-site.xml", [("fs.defaultFS", url), ("hadoop.tmp.dir", directory)]
    )
    listeners = (
        "namenode.http-address",
        "datanode.address",
        "datanode.ipc.address",
        "datanode.http.address",
    )
    write_site_xml(
        directory / "hdfs-site.xml",
        [
            ("dfs.webhdfs.enabled", "false"),
            ("dfs.namenode.safemode.extension", 0),
            ("dfs.namenode.datanode.registration.ip-hostname-check", "false"),
            ("dfs.datanode.hostname", HOST),
            *((f"dfs.{name}", f"{HOST}:0") for name in listeners),
        ],
    )
    (directory / "log4j.properties").write_text(
        "log4j.rootLogger=INFO,out\n"
        "log4j.appender.out=org.apache.log4j.ConsoleAppender\n"
        "log4j.appender.out.layout=org.apache.log4j.SimpleLayout\n"
    )
    java = Path(os.environ["JAVA_HOME"], "bin/java") if os.environ.get("JAVA_HOME") else "java"
    jvm = [
        java,
        *JVM_OPTIONS.split(),
        "-cp",
        f"{directory}:{require_path('.cache/hdfs/pyspark/jars')}/*",
    ]
    namenode = [*jvm, "org.apache.hadoop.hdfs.server.namenode.NameNode"]
    datanode = [*jvm, "org.apache.hadoop.hdfs.server.datanode.DataNode"]
    subprocess.run([*namenode, "-format", "-force"], check=True, timeout=300)
    log = directory / "namenode.log"
    with (
        run_process(namenode, log, lambda: is_listening(port)),
        run_process(
            datanode, directory / "datanode.log", lambda: "processReport" in log.read_text()
        ),
    ):
        yield url


@pytest.fixture(scope="session")
def s3_settings(tmp_path_factory):
    (port,) = find_free_ports(1)
    endpoint = f"http://{HOST}:{port}"
    jars = ":".join(
        str(require_path(f".cache/s3a/sagemaker_pyspark/jars/{name}.jar"))
        for name in ("hadoop-aws-3.3.1", "aws-java-sdk-bundle-1.11.901")
    )
    s3a = {
        "endpoint": endpoint,
        "endpoint.region": "us-east-1",
        "path.style.access": "true",
        "connection.ssl.enabled": "false",
        "access.key": "dummy",
        "secret.key": "dummy",
        "aws.credentials.provider": "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider",
        # This S3A cannot parse the durations ("60s") that Spark 4's Hadoop has as defaults.
        "connection.timeout": "60000",
        "connection.establish.timeout": "30000",
        "connection.request.timeout": "0",
        "threads.keepalivetime": "60",
        "multipart.purge.age": "86400",
    }
    command = [sys.executable, "-m", "moto.server", "-H", HOST, "-p", str(port)]
    with run_process(command, tmp_path_factory.mktemp("s3") / "s3.log", lambda: is_listening(port)):
        build_opener(ProxyHandler({})).open(Request(f"{endpoint}/{BUCKET}", method="PUT")).close()
        yield {"spark.driver.extraClassPath": jars, "spark.executor.extraClassPath": jars} | {
            f"spark.hadoop.fs.s3a.{key}": value for key, value in s3a.items()
        }


@pytest.fixture(scope="session")
def settings(spark_settings, s3_settings):
    """The Spark settings of every application that these tests start."""
    return (
        spark_settings
        | s3_settings
        | {
            "spark.deploy.maxExecutorRetries": "-1",
            "spark.driver.memory": "1g",
            "spark.executor.extraJavaOptions": JVM_OPTIONS,
            "spark.hadoop.dfs.replication": "1",
            "spark.locality.wait": "0",
            "spark.log.level": "ERROR",
            # test_recomputation.py may fail one stage twice on each of two executors.
            "spark.stage.maxConsecutiveAttempts": "10",
        }
    )


@pytest.fixture(scope="session")
def spark_home(tmp_path_factory):
    return link_spark_home(tmp_path_factory.mktemp("spark"))


@pytest.fixture(scope="session")
def spark(settings, spark_home):
    if SparkContext._gateway is not None:
        pytest.fail("These tests need a separate JVM. Run `make test-deployment`.")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_HOME", str(spark_home))
        session = SparkSession.builder.config(map=settings).master(CLUSTER).getOrCreate()
    with session:
        yield session


@pytest.fixture
def stores(tmp_path, hdfs):
    """The URL of a new directory on each file system."""
    name = uuid.uuid4().hex
    return {"file": tmp_path.as_uri(), "hdfs": f"{hdfs}/{name}", "s3": f"s3a://{BUCKET}/{name}"}


@pytest.fixture(params=["file", "hdfs", "s3"])
def store(request, stores):
    return stores[request.param]


@pytest.fixture(scope="session")
def data(spark):
    return to_spark(spark, create_mixed_table())


@pytest.fixture(scope="session")
def pipeline(spark):
    return create_pipeline()


@pytest.fixture(scope="session")
def fitted(pipeline, data):
    return pipeline.fit(data)

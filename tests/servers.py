"""Real servers on loopback. One that fails to start fails the test, with the tail of its log."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pyspark
import pytest
from pyspark.sql import SparkSession

HOST = "127.0.0.1"
# Short runs do not amortize the optimizing compiler or the bytecode verifier. Without that
# compiler the code cache defaults to 48 MB, which Spark's generated classes fill.
JVM_OPTIONS = (
    "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=256m -XX:MetaspaceSize=256m "
    "-XX:+UseParallelGC -XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote"
)
ENVIRONMENT = {
    "SPARK_LOCAL_IP": HOST,
    "PYSPARK_PYTHON": sys.executable,
    "AWS_EC2_METADATA_DISABLED": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}


def find_free_ports(count):
    sockets = [socket.create_server((HOST, 0)) for _ in range(count)]
    ports = [server.getsockname()[1] for server in sockets]
    for server in sockets:
        server.close()
    return ports


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


@contextmanager
def run_process(command, log, is_ready, **options):
    """Start `command` and wait until `is_ready`. On exit, send SIGKILL to its process group."""
    with log.open("w") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, cwd=log.parent, start_new_session=True, **options
        )
    try:
        deadline = time.monotonic() + 300
        while not is_ready():
            if process.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"{log.stem} failed to start:\n{log.read_text()[-4000:]}")
            time.sleep(0.2)
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def format_conf_flags(settings):
    return [f"--conf={key}={value}" for key, value in settings.items()]


@contextmanager
def run_connect_server(directory, settings):
    """Yield the URL of a Spark Connect server."""
    (port,) = find_free_ports(1)
    home = Path(pyspark.__file__).parent
    binding = {"spark.connect.grpc.binding.address": HOST, "spark.connect.grpc.binding.port": port}
    command = [
        home / "bin/spark-submit",
        "--class=org.apache.spark.sql.connect.service.SparkConnectServer",
        *format_conf_flags(settings | binding),
    ]
    env = os.environ | {"SPARK_HOME": str(home)}
    with run_process(command, directory / "connect.log", lambda: is_listening(port), env=env):
        yield f"sc://{HOST}:{port}"


@contextmanager
def open_spark_session(settings, directory, connect=False):
    if connect:
        with (
            run_connect_server(directory, settings) as url,
            SparkSession.builder.remote(url).getOrCreate() as spark,
        ):
            yield spark
    else:
        with SparkSession.builder.config(map=settings).getOrCreate() as spark:
            spark.sparkContext.setLogLevel("ERROR")
            yield spark


def link_spark_home(directory):
    """Create a SPARK_HOME of symlinks, so that executors do not write in the installed package."""
    for name in ("bin", "jars", "python"):
        (directory / name).symlink_to(Path(pyspark.__file__).parent / name)
    return directory

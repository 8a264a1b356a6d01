"""File operations at any Hadoop URI, from a classic session or through Spark Connect."""

import os
import posixpath
import stat
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, override
from urllib.parse import unquote

from py4j.protocol import Py4JJavaError
from pyspark.errors import AnalysisException
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from sparkfs._spark import compat, paths


def get_file_system(spark: SparkSession, path: str) -> FileSystem:
    return (
        ConnectFileSystem(spark)
        if compat.is_connect(spark)
        else get_hadoop_file_system(spark, path)
    )


def get_hadoop_file_system(spark: SparkSession, path: str) -> HadoopFileSystem:
    """Return the file system of ``path``. Requires a classic session."""
    java_fs, _ = paths.get_hadoop_objects(spark, path)
    is_local = java_fs.getUri().getScheme() == "file"
    return (LocalFileSystem if is_local else HadoopFileSystem)(java_fs)


class FileSystem(ABC):
    """The operations that every session supports. A missing directory is treated as empty."""

    @abstractmethod
    def list_names(self, directory: str) -> list[str]:
        """List the direct children of ``directory``."""

    @abstractmethod
    def list_files(self, directory: str) -> Iterator[str]:
        """List the files below ``directory``, hidden ones included, by relative path.

        If ``directory`` is a file, its relative path is the empty string.
        """

    @abstractmethod
    def exists(self, path: str) -> bool: ...

    @abstractmethod
    def create_marker(self, path: str) -> None:
        """Create an entry with no content."""

    @abstractmethod
    def write_line(self, directory: str, line: str) -> None:
        """Write a new directory with one part file, which appears atomically under a new name."""

    @abstractmethod
    def read_line(self, directory: str) -> str: ...

    @abstractmethod
    def delete(self, path: str) -> None:
        """Delete a file, or a directory recursively."""

    @abstractmethod
    def delete_if_empty(self, directory: str) -> None: ...

    def process_files(self, operation: Callable[[str], None], names: Iterable[str]) -> None:
        for name in names:
            operation(name)


class HadoopFileSystem(FileSystem):
    """A Hadoop FileSystem in the driver's JVM. It can also move and copy files."""

    def __init__(self, java_fs: Any) -> None:
        self._java_fs = java_fs
        self._create_path = compat.get_apache_package().hadoop.fs.Path

    @override
    def list_names(self, directory: str) -> list[str]:
        return [status.getPath().getName() for status in self._list_statuses(directory)]

    @override
    def list_files(self, directory: str) -> Iterator[str]:
        if self.is_file(directory):
            yield ""
            return
        for status in self._list_statuses(directory):
            name = status.getPath().getName()
            if status.isDirectory():
                yield from (f"{name}/{file}" for file in self.list_files(f"{directory}/{name}"))
            else:
                yield name

    @override
    def exists(self, path: str) -> bool:
        return self._java_fs.exists(self._create_path(path))

    def is_file(self, path: str) -> bool:
        return self._java_fs.isFile(self._create_path(path))

    def read_text(self, path: str) -> str:
        hadoop_path = self._create_path(path)
        with _translate_not_found(path), closing(self._java_fs.open(hadoop_path)) as stream:
            return bytes(stream.readAllBytes()).decode()

    def write_text(self, path: str, text: str) -> None:
        """Write ``text`` to ``path``. An existing file keeps its mode."""
        old_mode = self.get_mode(path) if self.is_file(path) else None
        self._create_parent(path)
        with closing(self._java_fs.create(self._create_path(path), True)) as stream:
            if self.is_file(path):  # An object store creates the file when the stream is closed.
                self.set_mode(path, self.get_default_mode(path) if old_mode is None else old_mode)
            stream.write(text.encode())

    @override
    def create_marker(self, path: str) -> None:
        self._create_parent(path)
        self._java_fs.create(self._create_path(path), True).close()

    @override
    def write_line(self, directory: str, line: str) -> None:
        """Write without a Spark job, since the first job in a JVM takes a second."""
        self.write_text(temp_path := f"{directory}/_part", line + "\n")
        self.move(temp_path, f"{directory}/part-00000-{uuid.uuid4()}.txt")
        self.write_text(f"{directory}/_SUCCESS", "")

    @override
    def read_line(self, directory: str) -> str:
        return self.read_text(f"{directory}/{max(self.list_names(directory))}")

    def move(self, source: str, target: str) -> None:
        """Move one file to a path that does not exist. On S3, this is a copy and a delete."""
        self._create_parent(target)
        if not self._java_fs.rename(self._create_path(source), self._create_path(target)):
            raise OSError(f"Cannot move {source} to {target}. Check their permissions.")

    def copy_directory(self, source: str, target: str) -> None:
        java_fs, copy_path = self._java_fs, compat.get_apache_package().hadoop.fs.FileUtil.copy
        source_path, target_path = self._create_path(source), self._create_path(target)
        if not copy_path(java_fs, source_path, java_fs, target_path, False, java_fs.getConf()):
            raise OSError(f"Cannot copy {source} to {target}. Check their permissions.")

    @override
    def delete(self, path: str) -> None:
        if not self._java_fs.delete(self._create_path(path), True) and self.exists(path):
            raise OSError(f"Cannot delete {path}. Check its permissions.")

    @override
    def delete_if_empty(self, directory: str) -> None:
        if not self.list_names(directory):
            with suppress(Py4JJavaError):  # Another process has just created a file there.
                self._java_fs.delete(self._create_path(directory), False)

    @override
    def process_files(self, operation: Callable[[str], None], names: Iterable[str]) -> None:
        """Apply ``operation`` in parallel, because object store requests have a high latency."""
        with ThreadPoolExecutor() as pool:
            list(pool.map(operation, names))

    def get_mode(self, path: str) -> int:
        return self._java_fs.getFileStatus(self._create_path(path)).getPermission().toShort()

    def get_default_mode(self, new_file: str) -> int:
        """Return the default file mode. Hadoop has already applied its umask to ``new_file``."""
        return self.get_mode(new_file)

    def set_mode(self, path: str, mode: int) -> None:
        if mode != self.get_mode(path):
            permission_class = compat.get_apache_package().hadoop.fs.permission.FsPermission
            self._java_fs.setPermission(self._create_path(path), permission_class(f"{mode:03o}"))

    def _create_parent(self, path: str) -> None:
        self._java_fs.mkdirs(self._create_path(path).getParent())

    def _list_statuses(self, directory: str) -> Any:
        with suppress(FileNotFoundError), _translate_not_found(directory):
            return self._java_fs.listStatus(self._create_path(directory))
        return []


@contextmanager
def _translate_not_found(path: str) -> Iterator[None]:
    try:
        yield
    except Py4JJavaError as error:
        if error.java_exception.getClass().getName() != "java.io.FileNotFoundException":
            raise
        message = f"Cannot open {path}: {error.java_exception.getMessage()}"
        raise FileNotFoundError(message) from None


class LocalFileSystem(HadoopFileSystem):
    """The driver's disk, where Hadoop ignores the umask of the process and sets 0644 or 0755."""

    @override
    def get_mode(self, path: str) -> int:
        return stat.S_IMODE(self._to_local_path(path).stat().st_mode)

    @override
    def get_default_mode(self, new_file: str) -> int:
        """Return the mode of a probe file. ``os.umask`` would change the umask of all threads."""
        probe = self._to_local_path(new_file).with_name(f".{uuid.uuid4().hex}")
        probe.touch()
        mode = stat.S_IMODE(probe.stat().st_mode)
        probe.unlink()
        return mode

    @override
    def set_mode(self, path: str, mode: int) -> None:
        file = self._to_local_path(path)
        for target in (file, file.with_name(f".{file.name}.crc")):
            # Some mounts have no modes, and some configurations write no checksum file.
            with suppress(FileNotFoundError, PermissionError):
                os.chmod(target, mode)

    @override
    def _create_parent(self, path: str) -> None:
        self._to_local_path(path).parent.mkdir(parents=True, exist_ok=True)

    def _to_local_path(self, path: str) -> Path:
        return paths.to_local_path(self._java_fs.makeQualified(self._create_path(path)).toString())


class ConnectFileSystem(FileSystem):
    """Spark Connect has no file system API, so this uses Spark's readers and writers."""

    def __init__(self, spark: SparkSession) -> None:
        self._spark = spark

    @override
    def list_names(self, directory: str) -> list[str]:
        return sorted({file.partition("/")[0] for file in self.list_files(directory)})

    @override
    def list_files(self, directory: str) -> Iterator[str]:
        if uris := self._list_uris(directory):
            prefix = self._get_absolute_path(directory)
            for uri in uris:
                yield unquote(paths.split_root(uri)[1]).removeprefix(prefix).lstrip("/")

    @override
    def exists(self, path: str) -> bool:
        return self._list_uris(path) is not None

    @override
    def create_marker(self, path: str) -> None:
        self.write_line(path, "")

    @override
    def write_line(self, directory: str, line: str) -> None:
        frame = self._spark.range(1, numPartitions=1).select(F.lit(line))
        frame.write.mode("append").text(directory)

    @override
    def read_line(self, directory: str) -> str:
        return self._spark.read.text(directory).collect()[0][0]

    @override
    def delete(self, path: str) -> None:
        compat.delete_directory(self._spark, path)

    @override
    def delete_if_empty(self, directory: str) -> None:
        """Do nothing: a recursive delete could remove a file that has just been created."""

    def _list_uris(self, path: str) -> list[str] | None:
        reader = self._spark.read.options(recursiveFileLookup=True, ignoredPathSegmentRegex="")
        try:
            return reader.text(path).inputFiles()
        except AnalysisException as error:
            if error.getCondition() != "PATH_NOT_FOUND":
                raise
            return None

    def _get_absolute_path(self, path: str) -> str:
        """Resolve ``path`` against the server's working directory, taken from an error message."""
        if not paths.split_root(path)[1].startswith("/"):
            try:
                self._spark.read.text(f"{path}/{uuid.uuid4().hex}").inputFiles()
            except AnalysisException as error:
                path = posixpath.dirname((error.getMessageParameters() or {})["path"])
        return posixpath.normpath("/" + paths.split_root(path)[1].lstrip("/"))

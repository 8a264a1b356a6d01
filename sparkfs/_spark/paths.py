"""Parses, checks and resolves paths at any Hadoop URI."""

import os
import posixpath
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote
from urllib.request import url2pathname

from pyspark.sql import SparkSession

from sparkfs._spark import compat

# The scheme, the authority and a Windows drive letter.
_ROOT_PATTERN = re.compile(r"^(?:[a-zA-Z][\w+.-]*:(?://[^/]*)?(?:/[a-zA-Z]:(?=/))?)?")


def split_root(path: str) -> tuple[str, str]:
    """Split ``path``, as in ``("hdfs://host:8020", "/a/b")``. ? and # are literal."""
    path_part = _ROOT_PATTERN.sub("", path)
    return path.removesuffix(path_part), path_part


def validate_path(spark: SparkSession, path: str) -> str:
    """Return ``path`` with forward slashes. Raise if Spark would parse it as a glob or scheme."""
    path = path.replace(os.sep, "/")
    if re.match(r"[^/]*:(?!/)", path):
        raise ValueError(f"Spark parses the prefix of {path} as a URI scheme. Use ./{path}.")
    uri = path if compat.is_connect(spark) else qualify_path(spark, path)
    if match := re.search(r"[\[{*?\\]", split_root(uri)[1]):
        raise ValueError(
            f"The path {uri} contains '{match[0]}'. Spark parses it as part of a pattern. "
            "Choose another name, or rename the directory."
        )
    return path


def qualify_path(spark: SparkSession, path: str) -> str:
    """Return the absolute URI, with no percent-encoding. Requires a classic session."""
    java_fs, hadoop_path = get_hadoop_objects(spark, path)
    return java_fs.makeQualified(hadoop_path).toString()


def get_hadoop_objects(spark: SparkSession, path: str) -> tuple[Any, Any]:
    """Return Hadoop's FileSystem and Path. Requires a classic session."""
    hadoop_path = compat.get_apache_package().hadoop.fs.Path(path)
    return hadoop_path.getFileSystem(compat.get_hadoop_conf(spark)), hadoop_path


def to_local_path(uri: str) -> Path:
    """Convert a qualified ``file:`` URI."""
    return Path(url2pathname(quote(re.sub("^file:(//[^/]*)?", "", uri), safe="/:")))


def resolve_symlinks(uri: str) -> str:
    """Follow the symbolic links in a qualified URI. Only a local disk has them."""
    return unquote(to_local_path(uri).resolve().as_uri()) if uri.startswith("file:") else uri


def get_sibling_path(path: str, suffix: str) -> str:
    """Return ``.NAME.suffix`` in the parent directory. For a root, that is a child."""
    root, path_part = split_root(path)
    parent, name = posixpath.split(path_part.rstrip("/") or "/")
    return root + posixpath.join(parent, f".{name}.{suffix}")

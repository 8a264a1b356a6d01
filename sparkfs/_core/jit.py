"""Compiles functions with numba, which is imported on the first call of a kernel.

The machine code is cached on disk, in one directory per version of the package's sources, because
numba validates a cached function against its own file only. The machine code also contains the
kernels that it calls and the constants that it reads, which other files define.
"""

import hashlib
import re
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any, Self

import numpy as np
lazy import numba
lazy from numba.core import caching, config
lazy from numba.misc.appdirs import user_cache_dir

from sparkfs._core.cancellation import check_cancelled

_PYSPARK_IMPORT_PATTERN = re.compile(rb"\n(?:from|import) pyspark")
"""A module that matches defines no kernel, and nothing that a kernel reads."""


def _read_sources(directory: Traversable) -> Iterator[bytes]:
    for entry in sorted(directory.iterdir(), key=lambda entry: entry.name):
        if entry.name.endswith(".py"):
            if not _PYSPARK_IMPORT_PATTERN.search(source := entry.read_bytes()):
                yield source
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _read_sources(entry)


_SOURCE_DIGEST = hashlib.sha256(b"\0".join(_read_sources(files("sparkfs")))).hexdigest()
"""Computed on import, so that an upgrade during a run does not change it."""


@dataclass(frozen=True)
class _CacheLocator:
    """Implements numba's locator interface."""

    directory: Path
    _py_file: str

    @classmethod
    def from_function(cls, function: Callable[..., Any], source_path: str) -> Self | None:
        """Use the first writable root. Spark's path for a zip varies, so it is not in the key."""
        cache_directory = config.CACHE_DIR  # type: ignore[attr-defined]
        roots = cache_directory, Path(source_path).with_name("__pycache__"), user_cache_dir("numba")
        for root in filter(None, roots):
            directory = Path(root, f"sparkfs-{_SOURCE_DIGEST[:16]}", function.__module__)
            with suppress(OSError):
                (locator := cls(directory, source_path)).ensure_cache_path()
                return locator
        return None

    def ensure_cache_path(self) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self.directory).close()

    def get_cache_path(self) -> str:
        return str(self.directory)

    def get_source_stamp(self) -> str:
        return _SOURCE_DIGEST

    def get_disambiguator(self) -> str:
        """Return no suffix: kernels are module-level functions, so their names are distinct."""
        return ""


def enable_caching(dispatcher: Any) -> None:
    """Cache ``dispatcher`` on disk. If no directory is writable, each process compiles it.

    This replaces ``cache=True``, whose process-wide locator setting would affect user functions.
    """

    class CacheImpl(caching.CompileResultCacheImpl):
        _locator_classes: Any = (_CacheLocator,)

    class FunctionCache(caching.FunctionCache):
        _impl_class: Any = CacheImpl

    with suppress(RuntimeError):
        dispatcher._cache = FunctionCache(dispatcher.py_func)


class Kernel:
    """A function that numba compiles on its first call. It releases the GIL."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self._function = function
        self._options = {"nogil": True, "error_model": "numpy", **options}
        self._dispatcher: Any = None
        self._lock = threading.Lock()

    def __call__(self, *args: Any) -> Any:
        check_cancelled()
        return self._compiled_function(*args)

    @property
    def _numba_type_(self) -> Any:
        """The numba type of this object when another kernel calls it."""
        return self._compiled_function._numba_type_

    @property
    def _compiled_function(self) -> Any:
        with self._lock:
            self._dispatcher = self._dispatcher or self._create_dispatcher()
        return self._dispatcher

    def _create_dispatcher(self) -> Any:
        if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
            return self._run_interpreted
        dispatcher = numba.njit(**self._options)(self._function)
        enable_caching(dispatcher)
        return dispatcher

    def _run_interpreted(self, *args: Any) -> Any:
        """Run under ``NUMBA_DISABLE_JIT=1``, without warnings for overflow or division by zero."""
        with np.errstate(all="ignore"):
            return self._function(*args)


def kernel(function: Callable[..., Any]) -> Kernel:
    """Compile ``function`` lazily with strict IEEE arithmetic, for equal results on any CPU."""
    return Kernel(function)


def fastmath_kernel(function: Callable[..., Any]) -> Kernel:
    """Compile with reordered and fused sums, as in BLAS, which allows vectorization."""
    return Kernel(function, fastmath={"reassoc", "contract"})

"""Replaces the files of a directory with a new version. docs/format.md states the invariants.

The writer holds a lock in the work directory, ``PATH/_sparkfs_replacing``, and there it:

1. Stages the new version in ``N-ID/staged``, and a copy for readers in ``N-ID/snapshot``.
2. Writes the record ``N-ID.commit``: the new files, and the old files that they replace. N is
   higher than that of any other record.
3. Deletes the old files from ``PATH`` and moves the new ones in. The files that mark a complete
   version are deleted first and moved last.
4. Deletes the records, lowest first, and then the staged versions.

A reader uses ``PATH`` if that is complete, and otherwise the snapshot of the highest record. No
writer changes ``PATH`` without the highest record, so the version that is read never decreases.

Spark Connect cannot move files. There, step 3 writes the version a second time.
"""

import functools
import itertools
import json
import operator
import posixpath
import re
import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, ClassVar

from sparkfs._log import logger
from sparkfs._spark import paths
from sparkfs._spark.errors import CleanupStack
from sparkfs._spark.filesystem import FileSystem, HadoopFileSystem
from sparkfs._spark.write_lock import WriteLock, acquire_lock, create_lock_entry

# Readers of Parquet and CSV directories skip names that start with an underscore.
WORK_DIRECTORY = "_sparkfs_replacing"
_RECORD_SUFFIX = ".commit"
_LEGACY_SUFFIX = ".whole"
_VERSION_NAME_PATTERN = re.compile(r"(\d+-)?[0-9a-f]{32}(\.commit|\.whole)?")
_MAX_READ_ATTEMPTS = 3

type VersionWriter = Callable[[str, Callable[[], None]], None]
"""Writes a version to a directory. It calls its second argument, the lock check, between writes."""


class Manifest:
    """The relative paths of the files that sparkfs wrote. An entry with a ``*`` is a pattern."""

    def __init__(self, entries: Iterable[str]) -> None:
        self.entries = set(entries)
        self._patterns = [entry for entry in self.entries if "*" in entry]

    def __contains__(self, file: str) -> bool:
        # Hadoop hides its checksum files on a local disk, but not in a copy on another storage.
        file = re.sub(r"(^|/)\.([^/]+)\.crc$", r"\1\2", file)
        return file in self.entries or any(fnmatchcase(file, entry) for entry in self._patterns)


@dataclass(frozen=True)
class VersionedDirectory[F: FileSystem](ABC):
    """A directory with versioned contents. A subclass defines the layout of one version."""

    file_system: F
    path: str

    kind: ClassVar[str]
    """The operation that writes this layout. A version never replaces one of another kind."""

    has_snapshots: ClassVar[bool] = True
    """False for large data. Then the next writer finishes an interrupted move."""

    @abstractmethod
    def get_version_id(self, directory: str) -> str | None:
        """Return a value that no other version has, or None if this version is incomplete."""

    @abstractmethod
    def read_manifest(self, directory: str) -> list[str]:
        """Return the `Manifest` entries of the version in ``directory``, if it has any."""

    @abstractmethod
    def list_replaceable_files(self, manifest: Manifest, overwrite: bool) -> list[str]:
        """List the files that a new version replaces. Raise if one is not in ``manifest``."""

    @abstractmethod
    def get_move_order(self, file: str) -> int:
        """Return the sort key of ``file``: ascending for moves, and descending for deletions."""

    def has_version(self) -> bool:
        return self._find_version()[1] is not None

    def has_pending_record(self) -> bool:
        """Test whether a commit has begun and not finished."""
        return bool(self._list_records())

    def read[T](self, read_version: Callable[[str], T]) -> T:
        """Call ``read_version`` on the directory of the current version.

        The call is retried if a concurrent writer replaced the version.
        """
        for _ in range(_MAX_READ_ATTEMPTS):
            path_and_id = self._find_version()
            try:
                result = read_version(path_and_id[0])
            except Exception:
                if self._find_version() == path_and_id:
                    raise
                continue
            if self._find_version() == path_and_id:
                if path_and_id[0] != self.path:
                    logger.warning(
                        "A write to %s is unfinished; read %s", self.path, path_and_id[0]
                    )
                return result
        raise TimeoutError(
            f"{self.path} was overwritten during each of {_MAX_READ_ATTEMPTS} attempts to read it. "
            "Read it again when the writer has finished."
        )

    def write(self, write_version: VersionWriter, overwrite: bool) -> None:
        """Stage a version with ``write_version`` and commit it. See the module docstring.

        ``overwrite`` is passed to `list_replaceable_files`, which raises to reject the write.
        """
        file_system, root = self.file_system, self._work_directory
        with self._lock_directory() as lock:
            versions = self._list_records()
            if versions and not self.has_snapshots:
                self._list_old_files(overwrite)
                with _defer_interrupts():
                    self._publish_version(lock, versions[-1], write_version)
            sequence_number = _get_sequence_number(versions[-1]) + 1 if versions else 1
            version = f"{root}/{sequence_number}-{lock.writer_id}"
            with CleanupStack() as rollback:
                rollback.callback(file_system.delete, version)
                record_json = self._stage_version(version, write_version, overwrite)
                rollback.pop_all()
            with _defer_interrupts():
                lock.check_held()
                file_system.write_line(version + _RECORD_SUFFIX, record_json)
                self._publish_version(lock, version, write_version)
                self._delete_versions(lock)

    def check_replaceable(self, overwrite: bool) -> None:
        """Raise now if `write` would fail its overwrite check after staging."""
        try:
            self._list_old_files(overwrite)
        except Exception:
            # Another writer's incomplete move can be the cause, so repeat the check under the lock.
            with ExitStack() as stack:
                if self.file_system.exists(self._work_directory):
                    stack.enter_context(self._lock_directory())
                self._list_old_files(overwrite)

    @contextmanager
    def create_probe(self) -> Iterator[str]:
        """Create a temporary file in the directory, and yield its relative path."""
        root = self._work_directory
        with self._create_work_directory(), create_lock_entry(self.file_system, root) as lock:
            yield lock.get_entry_path().removeprefix(f"{self.path}/")

    @property
    def _work_directory(self) -> str:
        return f"{self.path}/{WORK_DIRECTORY}"

    @contextmanager
    def _create_work_directory(self) -> Iterator[None]:
        """On exit, remove the directories that the first lock entry created, if they are empty."""
        with CleanupStack() as cleanup:
            if not self.file_system.exists(self.path):
                cleanup.callback(self.file_system.delete_if_empty, self.path)
            cleanup.callback(self.file_system.delete_if_empty, self._work_directory)
            yield

    @contextmanager
    def _lock_directory(self) -> Iterator[WriteLock]:
        root = self._work_directory
        with self._create_work_directory(), acquire_lock(self.file_system, root) as lock:
            yield lock

    def _list_old_files(self, overwrite: bool) -> list[str]:
        """List the files that a write would delete. Raise if they must not be overwritten."""
        entries = self.read_manifest(self.path)
        is_other_kind = not entries and not all(
            map(self.read_manifest, self._list_legacy_versions(only_complete=True))
        )
        for version in self._list_legacy_versions():
            entries += self.read_manifest(version)
        for version in self._list_records()[-1:]:
            record = self._read_record(version)
            entries += [*record["newFiles"], *record["oldFiles"]]
            is_other_kind = record["kind"] != self.kind
        if is_other_kind:
            raise FileExistsError(
                f"{self.path} contains an interrupted write, not by `{self.kind}`, so it is not "
                "overwritten. Choose another path, or delete it first."
            )
        return self.list_replaceable_files(Manifest(entries), overwrite)

    def _stage_version(self, version: str, write_version: VersionWriter, overwrite: bool) -> str:
        """Write the new version in the work directory, and return the text of its record."""
        file_system = self.file_system
        can_move = isinstance(file_system, HadoopFileSystem)
        staging_path = f"{version}/{'staged' if can_move else 'snapshot'}"
        write_version(staging_path, lambda: None)
        new_files = list(file_system.list_files(staging_path))
        # The directory may have changed during a long write.
        old_files = self._list_old_files(overwrite)
        if isinstance(file_system, HadoopFileSystem):
            if self.has_snapshots:
                file_system.copy_directory(staging_path, f"{version}/snapshot")
            self._inherit_modes(file_system, version, new_files, old_files)
        else:
            # The second write gives its part files new names, and may leave temporary files.
            patterns = ("part-*", "_temporary/*", f"*{WORK_DIRECTORY}/*")
            parents = _list_parents(new_files)
            new_files += [f"{parent}/{pattern}" for parent in parents for pattern in patterns]
        return json.dumps({"kind": self.kind, "newFiles": new_files, "oldFiles": old_files})

    def _inherit_modes(
        self,
        file_system: HadoopFileSystem,
        version: str,
        new_files: list[str],
        old_files: list[str],
    ) -> None:
        """Copy the old modes. A new file gets no permission that all removed files lacked."""
        modes: dict[str, int] = {}
        file_system.process_files(
            lambda file: modes.update({file: file_system.get_mode(f"{self.path}/{file}")}),
            old_files,
        )
        removed_modes = [modes[file] for file in modes.keys() - new_files] or [0o777]
        default_mode = file_system.get_default_mode(f"{version}/staged/{new_files[0]}")
        default_mode &= functools.reduce(operator.or_, removed_modes)

        def set_modes(file: str) -> None:
            for subdirectory in ("staged", "snapshot") if self.has_snapshots else ("staged",):
                file_system.set_mode(
                    f"{version}/{subdirectory}/{file}", modes.get(file, default_mode)
                )

        file_system.process_files(set_modes, new_files)

    def _publish_version(self, lock: WriteLock, version: str, write_version: VersionWriter) -> None:
        """Replace the old files of ``version`` with its new files, or resume doing so."""
        file_system = self.file_system
        record = self._read_record(version)
        new_files, old_files = record["newFiles"], record["oldFiles"]
        staged_files = set(file_system.list_files(f"{version}/staged"))
        moved_files = (
            set(new_files) - staged_files if isinstance(file_system, HadoopFileSystem) else ()
        )

        def delete_file(file: str) -> None:
            lock.check_held()
            file_system.delete(f"{self.path}/{file}")

        # After an interrupted move on S3, a staged file can exist at its target too.
        obsolete_files = staged_files.union(old_files).difference(moved_files)
        for files in reversed(self._group_by_move_order(obsolete_files)):
            file_system.process_files(delete_file, files)
        if isinstance(file_system, HadoopFileSystem):

            def move_file(file: str) -> None:
                lock.check_held()
                file_system.move(f"{version}/staged/{file}", f"{self.path}/{file}")

            for files in self._group_by_move_order(staged_files):
                file_system.process_files(move_file, files)
        else:
            # Spark's writers fail if the directory exists, even if it is empty.
            for name in {file.partition("/")[0] for file in [*old_files, *new_files]}:
                if not file_system.list_names(f"{self.path}/{name}"):
                    delete_file(name)
            write_version(self.path, lock.check_held)
        for directory in sorted(_list_parents(old_files) - _list_parents(new_files), reverse=True):
            lock.check_held()
            file_system.delete_if_empty(f"{self.path}/{directory}")

    def _group_by_move_order(self, files: Collection[str]) -> list[list[str]]:
        sorted_files = sorted(sorted(files), key=self.get_move_order)
        return [list(group) for _, group in itertools.groupby(sorted_files, self.get_move_order)]

    def _delete_versions(self, lock: WriteLock) -> None:
        file_system, root = self.file_system, self._work_directory
        record_paths = [version + _RECORD_SUFFIX for version in self._list_records()]
        entry_paths = [
            f"{root}/{n}"
            for n in file_system.list_names(root)
            if _VERSION_NAME_PATTERN.fullmatch(n)
        ]
        legacy_paths = [
            paths.get_sibling_path(self.path, name) for name in ("replacing", "overwriting")
        ]
        for path in dict.fromkeys(
            [*record_paths, *entry_paths, *filter(file_system.exists, legacy_paths)]
        ):
            lock.check_held()
            file_system.delete(path)

    def _list_records(self) -> list[str]:
        """List the versions that have a record, lowest sequence number first."""
        file_system, root = self.file_system, self._work_directory
        record_paths = [
            f"{root}/{n}" for n in file_system.list_names(root) if n.endswith(_RECORD_SUFFIX)
        ]
        versions = [
            record_path.removesuffix(_RECORD_SUFFIX)
            for record_path in record_paths
            if any(name.startswith("part-") for name in file_system.list_names(record_path))
        ]
        return sorted(versions, key=_get_sequence_number)

    def _read_record(self, version: str) -> dict[str, Any]:
        return json.loads(self.file_system.read_line(version + _RECORD_SUFFIX))

    def _find_version(self) -> tuple[str, str | None]:
        """Return the directory and the id of the current version, or ``(path, None)``."""
        for directory in self._iterate_readable_directories():
            if version_id := self.get_version_id(directory):
                return directory, version_id
        return self.path, None

    def _iterate_readable_directories(self) -> Iterator[str]:
        yield self.path
        if versions := self._list_records():
            yield f"{versions[-1]}/snapshot"
        else:
            yield from self._list_legacy_versions(only_complete=True)
        yield self.path  # A writer may have finished since the first attempt.

    def _list_legacy_versions(self, only_complete: bool = False) -> list[str]:
        """List the versions left by an interrupted overwrite of sparkfs 0.1.0 or 0.2.0.

        Those marked a complete version with the entry ``ID.whole``, or saved it as ``spare``.
        """
        backup_path = f"{paths.get_sibling_path(self.path, 'overwriting')}/spare"
        versions = [backup_path] if self.get_version_id(backup_path) else []
        for root in (self._work_directory, paths.get_sibling_path(self.path, "replacing")):
            names = sorted(self.file_system.list_names(root))
            versions += [
                f"{root}/{name}"
                for name in names
                if re.fullmatch("[0-9a-f]{32}", name)
                and (not only_complete or name + _LEGACY_SUFFIX in names)
            ]
        return versions


def _get_sequence_number(version: str) -> int:
    return int(posixpath.basename(version).partition("-")[0])


def _list_parents(files: Iterable[str]) -> set[str]:
    return {file[: match.start()] for file in files for match in re.finditer("/", file)}


@contextmanager
def _defer_interrupts() -> Iterator[None]:
    """Defer SIGINT and SIGTERM until the context exits. Only the main thread receives signals."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    pending_signals: list[int] = []
    old_handlers = {
        signum: signal.signal(signum, lambda signum, _: pending_signals.append(signum))
        for signum in (signal.SIGINT, signal.SIGTERM)
        if is_main_thread and signal.getsignal(signum) is not None
    }
    try:
        yield
    finally:
        for signum, handler in old_handlers.items():
            signal.signal(signum, handler)
        for signal_number in pending_signals[:1]:
            signal.raise_signal(signal_number)

"""A lock on a directory, for file systems with no atomic create.

A writer creates an entry with a unique name, and then lists the directory. It holds the lock if
there is no other writer's entry. Of two writers, the one that lists later sees the other's entry,
so at most one holds the lock. The holder renews its lease by creating a new entry at intervals.
"""

import itertools
import random
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from sparkfs._log import logger
from sparkfs._spark.errors import SPARK_ERRORS, CleanupStack
from sparkfs._spark.filesystem import FileSystem

LEASE_SECONDS = 15.0
"""The timeout for acquiring the lock. An entry that is not renewed within it is deleted."""

_RENEWALS_PER_LEASE = 5
_MAX_RETRY_SECONDS = 0.5
_LOCK_SUFFIX = ".lock"


@dataclass(frozen=True)
class WriteLock:
    file_system: FileSystem
    directory: str
    writer_id: str

    def get_entry_path(self, renewal_count: int = 0) -> str:
        return f"{self.directory}/{self.writer_id}.{renewal_count}{_LOCK_SUFFIX}"

    def check_held(self) -> None:
        """Raise if the lock was lost. Call before each change. Entry 0 is never recreated."""
        if not self.file_system.exists(self.get_entry_path()):
            raise TimeoutError(
                f"Another writer acquired the lock in {self.directory}, because this process did "
                f"not renew it for {LEASE_SECONDS:g} s. Retry when that writer has finished."
            )


@contextmanager
def create_lock_entry(file_system: FileSystem, directory: str) -> Iterator[WriteLock]:
    """Create a writer's first entry. If this process is killed, the entry expires."""
    lock = WriteLock(file_system, directory, uuid.uuid4().hex)
    with CleanupStack() as cleanup:
        cleanup.callback(file_system.delete, lock.get_entry_path())
        file_system.create_marker(lock.get_entry_path())
        yield lock


@contextmanager
def acquire_lock(file_system: FileSystem, directory: str) -> Iterator[WriteLock]:
    """Acquire the lock. Raise TimeoutError if another writer holds it for `LEASE_SECONDS`."""
    deadline, initial_entries = 0.0, None
    while True:
        with create_lock_entry(file_system, directory) as lock:
            other_entries = _list_other_entries(lock)
            if not other_entries:
                with _renew_in_background(lock), _translate_lost_lock(lock):
                    yield lock
                return
        if initial_entries is None:
            logger.info("Waiting for another writer's lock in %s", directory)
            deadline, initial_entries = time.monotonic() + LEASE_SECONDS, other_entries
        elif time.monotonic() >= deadline:
            expired_entries = [
                names
                for writer_id, names in other_entries.items()
                if names == initial_entries.get(writer_id)
            ]
            if not expired_entries:
                raise TimeoutError(
                    f"Another writer has held the lock in {directory} for {LEASE_SECONDS:g} s. "
                    "Retry when it has finished, or choose another path."
                )
            for name in itertools.chain(*expired_entries):
                file_system.delete(f"{directory}/{name}")
            initial_entries = None
        # Random backoff prevents two writers from colliding again.
        time.sleep(random.SystemRandom().uniform(0, _MAX_RETRY_SECONDS))


def _list_other_entries(lock: WriteLock) -> dict[str, list[str]]:
    """Map the id of each other writer to the names of its entries."""
    entries: dict[str, list[str]] = {}
    for name in sorted(lock.file_system.list_names(lock.directory)):
        if name.endswith(_LOCK_SUFFIX) and not name.startswith(lock.writer_id):
            entries.setdefault(name.partition(".")[0], []).append(name)
    return entries


@contextmanager
def _translate_lost_lock(lock: WriteLock) -> Iterator[None]:
    """Raise TimeoutError for any error after a lost lock: the new holder deletes staged files."""
    try:
        yield
    except Exception:
        with suppress(*SPARK_ERRORS):
            lock.check_held()
        raise


@contextmanager
def _renew_in_background(lock: WriteLock) -> Iterator[None]:
    release_event = threading.Event()
    file_system, renewal_count = lock.file_system, 0

    def renew_until_released() -> None:
        nonlocal renewal_count
        while not release_event.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
            try:
                file_system.create_marker(lock.get_entry_path(renewal_count + 1))
                renewal_count += 1
                if renewal_count > 1:
                    file_system.delete(lock.get_entry_path(renewal_count - 1))
            except Exception as error:
                logger.debug("Could not renew the lock in %s: %s", lock.directory, error)

    def stop_renewals() -> None:
        release_event.set()
        thread.join()
        if renewal_count:
            file_system.delete(lock.get_entry_path(renewal_count))

    thread = threading.Thread(target=renew_until_released, daemon=True)
    thread.start()
    with CleanupStack() as cleanup:
        cleanup.callback(stop_renewals)
        yield

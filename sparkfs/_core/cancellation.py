"""Cooperative cancellation of the driver's worker threads, which KeyboardInterrupt does not reach.

Long computations call `check_cancelled`: for each batch, kernel call and round of xgboost.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextvars import ContextVar

_cancel_event = ContextVar[threading.Event | None]("cancelled", default=None)


def check_cancelled() -> None:
    """Raise CancelledError in a thread of `map_in_threads` whose caller has stopped waiting."""
    if (event := _cancel_event.get()) is not None and event.is_set():
        raise CancelledError


def iterate_until_cancelled[T](values: Iterable[T]) -> Iterator[T]:
    for value in values:
        check_cancelled()
        yield value


def map_in_threads[T, U](
    function: Callable[[T], U], values: Iterable[T], thread_count: int
) -> list[U]:
    """Map ``function`` over ``values``. On an exception, cancel and join the running calls."""
    event = threading.Event()
    with ThreadPoolExecutor(thread_count, initializer=lambda: _cancel_event.set(event)) as pool:
        try:
            return list(pool.map(function, values))
        finally:
            event.set()

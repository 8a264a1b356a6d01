"""The line that shows a fit's elapsed time, counters and status in a notebook or a terminal."""

import builtins
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

lazy from tqdm import tqdm

DELAY_SECONDS = 3.0
"""A shorter fit shows nothing."""

_REFRESH_SECONDS = 1.0

_current_line = ContextVar["ProgressLine | None"]("progress_line", default=None)


@dataclass
class ProgressLine:
    """The fit's threads set the fields, and another thread draws them."""

    fit_name: str
    status: str = "starting"
    log_level: int = logging.INFO
    counters: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The count and the maximum count of each unit, such as "rounds"."""

    _start_time: float = field(default_factory=time.monotonic)

    def iterate_texts(self, stop_event: threading.Event) -> Iterator[str]:
        """Yield the current text every `_REFRESH_SECONDS`, until ``stop_event`` is set."""
        while not stop_event.is_set():
            elapsed_time = tqdm.format_interval(time.monotonic() - self._start_time)
            counters = self.counters.copy().items()
            counts = [f"{count:,}/{max_count:,} {unit}" for unit, (count, max_count) in counters]
            yield f"{self.fit_name} [{', '.join([elapsed_time, *counts])}] {self.status}"
            stop_event.wait(_REFRESH_SECONDS)


@contextmanager
def show_progress(fit_name: str) -> Iterator[ProgressLine]:
    """Yield the line of the enclosing fit, or else a new one that is erased on exit."""
    if (enclosing_line := _current_line.get()) is not None:
        yield enclosing_line
        return
    line, stop_event, draw_texts = ProgressLine(fit_name), threading.Event(), _choose_renderer()

    def draw_after_delay() -> None:
        if draw_texts and not stop_event.wait(DELAY_SECONDS):
            draw_texts(line.iterate_texts(stop_event))

    thread = threading.Thread(target=draw_after_delay, name="sparkfs-progress", daemon=True)
    thread.start()
    token = _current_line.set(line)
    try:
        yield line
    finally:
        _current_line.reset(token)
        stop_event.set()
        thread.join()


def _choose_renderer() -> Callable[[Iterable[str]], None] | None:
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        return _draw_in_notebook
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    return _draw_on_stderr if is_terminal or hasattr(builtins, "__IPYTHON__") else None


def _draw_in_notebook(texts: Iterable[str]) -> None:
    """Update one output. An exported notebook would have a line for each write to a stream."""
    handle = sys.modules["IPython"].display.DisplayHandle()
    empty_output = {"text/plain": "", "text/html": ""}
    handle.display(empty_output, raw=True)
    for text in texts:
        handle.update({"text/plain": text}, raw=True)
    handle.update(empty_output, raw=True)


def _draw_on_stderr(texts: Iterable[str]) -> None:
    with tqdm(bar_format="{desc}", leave=False) as bar:
        for text in texts:
            bar.set_description_str(text)

"""Output for the user: the ``sparkfs`` logger, warnings, and names in messages."""

import difflib
import logging
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

logger = logging.getLogger("sparkfs")
logger.addHandler(logging.NullHandler())
_warned_locations = ContextVar[set[tuple[str, int]] | None]("warned", default=None)


def warn(message: str) -> None:
    """Log ``message``, and issue it as a Python warning."""
    caller = sys._getframe(1)
    if _is_first_warning(caller.f_code.co_filename, caller.f_lineno):
        logger.warning("%s", message, extra={"is_deduplicated": True})
        warnings.warn(message, stacklevel=2)


@contextmanager
def deduplicate_warnings() -> Iterator[None]:
    """Emit only the first warning from each source line, within this context and thread."""
    locations = _warned_locations.get()
    token = _warned_locations.set(set() if locations is None else locations)
    try:
        yield
    finally:
        _warned_locations.reset(token)


def _is_first_warning(file: str, line_number: int) -> bool:
    if (locations := _warned_locations.get()) is None:
        return True
    is_first = (file, line_number) not in locations
    locations.add((file, line_number))
    return is_first


def _filter_record(record: logging.LogRecord) -> bool:
    is_exempt = record.levelno != logging.WARNING or hasattr(record, "is_deduplicated")
    return is_exempt or _is_first_warning(record.pathname, record.lineno)


logger.addFilter(_filter_record)


def create_repetition_filter() -> Callable[[logging.LogRecord], bool]:
    """Create a filter that passes the first record of each ``topic``, or else of each message."""
    logged_keys = set[str]()

    def is_new_record(record: logging.LogRecord) -> bool:
        key = getattr(record, "topic", None) or record.getMessage()
        is_new = key not in logged_keys
        logged_keys.add(key)
        return is_new

    return is_new_record


def format_names(
    names: Sequence[Any], max_count: int = 8, formatter: Callable[[Any], str] = repr
) -> str:
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(map(formatter, names[:max_count])) + suffix


def format_lines(lines: Sequence[str], max_count: int = 8) -> str:
    suffix = [f"... and {len(lines) - max_count:,} more."] * (len(lines) > max_count)
    return "\n".join([*lines[:max_count], *suffix])


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Suggest close matches for ``name``, with a leading space. Return "" if there are none."""
    name_by_key = {known_name.lower(): known_name for known_name in known_names}
    matches = [name_by_key[key] for key in difflib.get_close_matches(name.lower(), name_by_key)]
    return f" Did you mean {' or '.join(map(repr, matches))}?" if matches else ""


def format_bytes(nbytes: float) -> str:
    return f"{nbytes / 1e9:,.1f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:,.0f} MB"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

"""Formatting of the job's messages: suggestions, Spark errors and redaction of secrets."""

import re
from collections.abc import Iterable, Mapping

from py4j.protocol import Py4JJavaError

from sparkfs._log import format_names, format_suggestion

# Matches more than Spark's own spark.redaction.regex, which omits Azure's account keys.
_SECRET_KEY_PATTERN = re.compile(
    r"secret|passw|token|(access|account|api|encryption)\W?key|\.sas\.", re.I
)
_URI_SECRET_PATTERN = re.compile(r"(?<=://)[^\s/:@]+:(?!\d+/)[^\s@]+(?=@)|(?<=[?&]sig=)[^\s&'\"]+")


def format_choices(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the `valid_names` closest to `name`, or lists up to 20."""
    valid_names = list(dict.fromkeys(valid_names))
    suggestion = format_suggestion(name, valid_names).strip()
    return suggestion or f"Choose from {format_names(valid_names, 20)}."


def truncate_text(text: str, max_length: int = 100) -> str:
    return text if len(text) <= max_length else f"{text[:max_length]}..."


def find_secrets(*settings: Mapping[str, object]) -> list[str]:
    pairs = (pair for mapping in settings for pair in mapping.items())
    # A short value is a flag (TOKENIZERS_PARALLELISM=false). Redacting it would corrupt messages.
    return [
        str(value)
        for key, value in pairs
        if _SECRET_KEY_PATTERN.search(key) and len(str(value)) > 5
    ]


def redact_secrets(text: str, secrets: Iterable[str] = ()) -> str:
    for secret in secrets:
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
    return _URI_SECRET_PATTERN.sub("***", text)


def format_error(error: BaseException) -> str:
    """Return the messages of `error` and its root cause, without a stack trace or query plan."""
    cause = error.java_exception if isinstance(error, Py4JJavaError) else None
    messages = [str(error)] if cause is None else []
    while cause is not None:
        messages.append(cause.getMessage() or cause.getClass().getName())
        cause = cause.getCause()
    # This wrapper only repeats its cause, with task numbers and a stack trace.
    messages = [text for text in messages if not text.startswith("Job aborted")] or messages
    top_message, root_message = (
        re.split(r"\n\s+at |\n+JVM stacktrace|;\n|\n+== SQL|\nParser Configuration", text)[0]
        for text in (messages[0], messages[-1])
    )
    if root_message in top_message:
        return top_message
    return f"{top_message} Caused by: {truncate_text(root_message, 500)}"

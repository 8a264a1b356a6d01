"""The job's configuration, and the validation that needs no Spark session."""

import math
import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from typing import Any

from sparkfs.job.messages import format_choices

type _Types = type | tuple[type, ...]

_NAME_TYPES = (str, list)
_NUMBER_TYPES = (int, float)
_TIME_TYPES = (str, int, float, date, datetime)
_INPUT_TYPES: dict[str, _Types] = {
    **dict.fromkeys(["path", "table", "format", "where", "label", "group", "time"], str),
    **dict.fromkeys(["include", "exclude"], list),
    **dict.fromkeys(["id", "keep"], _NAME_TYPES),
    "options": dict,
    "holdout": float,
    "holdoutFrom": _TIME_TYPES,
    "timeFormat": str,
    "maxPsi": _NUMBER_TYPES,
}
_FIELD_BY_KEY = {"holdoutFrom": "holdout_from", "timeFormat": "time_format", "maxPsi": "max_psi"}
_OUTPUT_TYPES = {"path": str, "overwrite": bool, "top": int}
_SECTION_BY_KEY = dict.fromkeys(_OUTPUT_TYPES, "[output]") | dict.fromkeys(_INPUT_TYPES, "[input]")
_TYPE_NAMES: dict[_Types, str] = {
    str: "a string",
    list: "a list",
    dict: "a table",
    bool: "true or false",
    int: "an integer",
    float: "a fraction, such as 0.2",
    _NAME_TYPES: "a column name or a list of them",
    _NUMBER_TYPES: "a number",
    _TIME_TYPES: "a date, a time or a number",
}


@dataclass(frozen=True)
class Input:
    path: str | None = None
    table: str | None = None
    format: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    where: str | None = None
    label: str | None = None
    group: str | None = None
    time: str | None = None
    time_format: str | None = None
    holdout: float | None = None
    holdout_from: str | None = None
    max_psi: float | None = None
    include: list[str] | None = None
    """None includes every column. ``*`` differs from None if a column has that name."""

    exclude: list[str] = field(default_factory=list)
    id: list[str] = field(default_factory=list)
    keep: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if (self.path is None) == (self.table is None) or not self.name:
            raise ValueError("The input needs a path or a table, and not both.")
        for name in [*(self.include or []), *self.exclude, *self.id, *self.keep]:
            if not isinstance(name, str):
                raise ValueError(
                    f"include, exclude, id and keep must contain strings, not {name!r}."
                )
        if self.holdout is not None and not 0 < self.holdout < 1:
            raise ValueError(
                f"holdout is {self.holdout:g}, but must be a fraction between 0 and 1, such as 0.2."
            )
        if self.holdout and self.holdout_from is not None:
            raise ValueError("holdout and holdoutFrom each define the test rows. Set one of them.")
        if self.has_holdout and not self.label:
            raise ValueError("holdout needs a label column for scoring. Set label under [input].")
        role_columns = [name for name in (self.label, self.group, self.time) if name]
        if len(set(role_columns)) < len(role_columns):
            raise ValueError(
                f"The label, group and time must be different columns, not {role_columns}."
            )
        if self.label in self.id:
            raise ValueError(f"{self.label!r} is both the label and an id. Remove it from id.")
        for name in (name for name in self.keep if name in (*role_columns, *self.id)):
            raise ValueError(
                f"keep names {name!r}, which is the label, group, time or an id, and thus not a "
                "candidate. Remove it from keep: the model never drops such a column."
            )
        if self.max_psi is not None and not 0 <= self.max_psi < math.inf:
            raise ValueError(f"maxPsi is {self.max_psi:g}, but must be 0 or more, such as 0.25.")
        if self.time_format is not None:
            _check_time_format(self.time_format)

    @property
    def has_holdout(self) -> bool:
        return self.holdout is not None or self.holdout_from is not None

    @property
    def name(self) -> str:
        return self.path or self.table or ""


@dataclass(frozen=True)
class Job:
    input: Input
    stages: list[dict[str, Any]]
    """The [[stages]] tables. If there are none, AutoSelector runs with `top` as its numFeatures."""

    output: str
    overwrite: bool = False
    spark: dict[str, Any] = field(default_factory=dict)
    top: int | None = None

    def __post_init__(self) -> None:
        if self.top is not None and self.top < 1:
            raise ValueError(f"top is {self.top}, but must be at least 1.")
        if self.top and not self.input.label:
            raise ValueError("top needs a label column for ranking. Set label under [input].")


def parse_job(text: str, file_name: str) -> Job:
    """Parse the TOML document `text`. `file_name` is its name in error messages."""
    try:
        document = tomllib.loads(text.removeprefix("\ufeff"))
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{file_name} is not valid TOML: {error}.") from None

    section_types = {"input": dict, "output": dict, "stages": list, "spark": dict}
    _check_table(document, file_name, section_types, required_keys=("input", "output"))
    _check_table(document["input"], "[input]", _INPUT_TYPES)
    output = document["output"]
    _check_table(output, "[output]", _OUTPUT_TYPES, required_keys=("path",))
    spec = _create_input(document["input"])
    stages = document.get("stages", [])
    if document.get("stages") == [] or not all(isinstance(stage, dict) for stage in stages):
        raise ValueError(f"{file_name} needs a [[stages]] table for each selector.")
    settings = _flatten_settings(document.get("spark", {}))
    overwrite = output.get("overwrite", False)
    return Job(spec, stages, output["path"], overwrite, settings, output.get("top"))


def _create_input(table: Mapping[str, Any]) -> Input:
    values = {_FIELD_BY_KEY.get(key, key): value for key, value in table.items()}
    values |= {key: [values[key]] for key in ("id", "keep") if isinstance(values.get(key), str)}
    if "holdout_from" in values:
        values["holdout_from"] = str(values["holdout_from"])
    return Input(**values)


def _check_time_format(time_format: str) -> None:
    """Raise unless strptime recovers the year from a time that is written in `time_format`."""
    example = datetime(2024, 2, 3, tzinfo=UTC)
    with suppress(ValueError, re.PatternError):
        if datetime.strptime(example.strftime(time_format), time_format).year == example.year:
            return
    raise ValueError(
        f"timeFormat is {time_format!r}, but must have strptime's codes and include the year, "
        "such as '%y/%m/%d' or '%d.%m.%Y %H:%M'."
    )


def _check_table(
    table: Mapping[str, Any],
    table_name: str,
    types: Mapping[str, _Types],
    required_keys: tuple[str, ...] = (),
) -> None:
    for key, value in table.items():
        if key not in types:
            section = _SECTION_BY_KEY.get(key)
            hint = f"It belongs under {section}." if section else format_choices(key, types)
            raise ValueError(f"{table_name} has an unknown key {key!r}. {hint}")
        expected = types[key]
        if type(value) not in (expected if isinstance(expected, tuple) else (expected,)):
            hint = " Write [[stages]], with double brackets." if key == "stages" else ""
            raise ValueError(f"In {table_name}, {key} must be {_TYPE_NAMES[expected]}.{hint}")
    for key in required_keys:
        if key not in table:
            raise ValueError(f"{table_name} is missing the required key {key!r}.")


def _flatten_settings(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return Spark settings by full key. TOML parses an unquoted a.b = 1 as a nested table."""
    settings: dict[str, Any] = {}
    for key, value in table.items():
        full_key = prefix + key
        if isinstance(value, dict):
            settings |= _flatten_settings(value, f"{full_key}.")
        else:
            settings[full_key if full_key.startswith("spark.") else f"spark.{full_key}"] = value
    return settings

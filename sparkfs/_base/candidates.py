"""Resolves a selector's candidates from its Params and a schema, and validates them."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import StructField, StructType

from sparkfs._base.params import SelectorParams
from sparkfs._data.input_spec import InputSpec, check_role
from sparkfs._data.schema import (
    Candidate,
    Schema,
    alias_columns_for_sql,
    create_name_resolver,
    get_candidate_kind,
    get_column_kind,
    get_declared_width,
    reject_mllib_vector,
)
from sparkfs._data.slots import MAX_LISTED_SLOTS, Slots, get_slots
from sparkfs._data.struct_fields import NestedSchema
from sparkfs._encoding.slicer import get_vector_size
from sparkfs._log import format_names, format_suggestion

_ALLOW_MISSING_HINT = " If an earlier stage drops it, set allowMissingColumns=True."


def find_roles(schema: Schema, roles: Mapping[str, str | None]) -> dict[str, str]:
    """Map each role that is set (label, weight...) to its column's name in ``schema``."""
    role_columns = {}
    for role, name in roles.items():
        if name is not None:
            column = schema.get_field(name, f"{role.split('_')[-1]}Col")
            check_role(role, column)
            role_columns[role] = column.name
    return role_columns


def match_columns(
    entries: Iterable[str], param_name: str, names: Sequence[str], is_strict: bool = True
) -> list[str]:
    """Return the ``names`` that ``entries`` match: by name, or else as a pattern such as ``wx_*``.

    With ``is_strict``, raise if an entry matches nothing.
    """
    resolve_name, known_names, matches = create_name_resolver(names), set(names), set[str]()
    for entry in entries:
        if resolve_name(entry) in known_names:
            matches.add(resolve_name(entry))
        elif entry_matches := [name for name in names if fnmatchcase(name, entry)]:
            matches.update(entry_matches)
        elif is_strict:
            hint = format_suggestion(entry, names) or f" Columns: {format_names(names)}."
            raise ValueError(f"{param_name} names {entry!r}, which matches no column.{hint}")
    return [name for name in names if name in matches]


def match_fields(
    entries: Iterable[str], param_name: str, schema: StructType, is_strict: bool = True
) -> set[str]:
    """Apply `match_columns` to columns and struct fields. A struct includes all of its fields."""
    nested_schema = NestedSchema(schema)
    names = match_columns(entries, param_name, nested_schema.names, is_strict)
    return nested_schema.add_descendants(names)


def infer_candidates(
    schema: StructType, excluded_names: Collection[str], includes_vectors: bool = False
) -> list[str]:
    """List the columns and struct fields with a candidate's type, except ``excluded_names``.

    Excluding a struct excludes its fields. A Vector is left out unless ``includes_vectors``,
    because it is usually assembled from the other columns.
    """
    nested_schema = NestedSchema(schema)
    excluded_names = nested_schema.add_descendants(excluded_names)
    return [
        field.name
        for field in nested_schema.fields
        if get_candidate_kind(field) is not None
        and (includes_vectors or get_column_kind(field) != "vector")
        and field.name not in excluded_names
    ]


def expand_patterns(
    entries: Sequence[str],
    param_name: str,
    names: Sequence[str],
    usable_names: Sequence[str],
    is_strict: bool = True,
) -> list[str]:
    """Replace each pattern in ``entries`` by its matches in ``usable_names``, each listed once.

    An entry that is one of ``names``, in any case, is not a pattern. With ``is_strict``, raise if a
    pattern matches nothing.
    """
    resolve_name, keys = create_name_resolver(names), {name.lower() for name in names}
    patterns = {entry for entry in entries if has_wildcard(entry) and entry.lower() not in keys}
    listed_names = {resolve_name(entry) for entry in entries if entry not in patterns}
    expanded_names = []
    for entry in entries:
        if entry not in patterns:
            expanded_names.append(entry)
            continue
        matches = match_columns([entry], param_name, usable_names, is_strict=False)
        if is_strict and not matches:
            raise _create_pattern_error(entry, param_name, names)
        expanded_names += [name for name in matches if name not in listed_names]
    return list(dict.fromkeys(expanded_names))


def has_wildcard(entry: str) -> bool:
    return not {"*", "?", "["}.isdisjoint(entry)


def _create_pattern_error(pattern: str, param_name: str, names: Sequence[str]) -> ValueError:
    message = f"{param_name} has the pattern {pattern!r}, which matches no candidate."
    if skipped_names := match_columns([pattern], param_name, names, is_strict=False):
        return ValueError(
            f"{message} It skips {format_names(skipped_names)}: each has a role, such as the "
            "label, or a type that cannot be a candidate."
        )
    hint = _ALLOW_MISSING_HINT if param_name == "inputCols" else ""
    return ValueError(f"{message} Patterns are case-sensitive. Names: {format_names(names)}.{hint}")


def find_columns(params: SelectorParams, schema: StructType) -> dict[int, StructField]:
    """Return the candidates by index in ``inputCols``, whose patterns must be expanded."""
    if (names := params.getInputCols()) is None:
        hint = " Name the candidates with inputCols, or a Vector of them with featuresCol."
        vector_field = Schema(schema).get_field(params.getFeaturesCol(), "featuresCol", hint)
        reject_mllib_vector(vector_field)
        if get_column_kind(vector_field) != "vector":
            raise TypeError(
                f"featuresCol {vector_field.name!r} has type "
                f"{vector_field.dataType.simpleString()}, but must "
                "be a Vector. List it in inputCols, or convert an array with array_to_vector."
            )
        return {0: vector_field}
    if params.isSet(params.featuresCol):
        raise ValueError("Both inputCols and featuresCol are set. Set one of them.")

    nested_schema = NestedSchema(schema)
    fields = {
        index: nested_schema.get_field(name, "inputCols", _ALLOW_MISSING_HINT)
        for index, name in enumerate(names)
        if name in nested_schema or not params.getAllowMissingColumns()
    }
    if not fields:
        absent_message = f"None of inputCols ({format_names(names)}) is in the data"
        cause = absent_message if names else "inputCols is empty"
        raise ValueError(f"{cause}. List at least one candidate column in inputCols.")
    name_counts = Counter(column.name for column in fields.values())
    for column in fields.values():
        reject_mllib_vector(column)
        if name_counts[column.name] > 1:
            raise ValueError(f"inputCols names {column.name!r} twice. List each column once.")
        if isinstance(column.dataType, StructType):
            raise TypeError(
                f"The candidate {column.name!r} is a struct. List its fields in inputCols, or all "
                f"of them as {f'{column.name}.*'!r}."
            )
        if get_candidate_kind(column) is None:
            raise TypeError(
                f"The candidate {column.name!r} has type {column.dataType.simpleString()}. A "
                "candidate is a number, boolean, string, numeric array or Vector: derive such a "
                "column from it, or remove it from inputCols."
            )
    return fields


def get_column_width(dataset: DataFrame, column: StructField) -> int:
    """Return the slot count of ``column``. For a Vector without metadata, read one row."""
    if get_column_kind(column) != "vector":
        return 1
    if width := get_declared_width(column):
        return width
    frame, sqls = alias_columns_for_sql(dataset)
    size = get_vector_size(F.expr(sqls[dataset.columns.index(column.name)]))
    first_row = frame.select(size.alias("size")).where("size > 0").head()
    if first_row is None:
        raise ValueError(
            f"The data has no rows with a non-empty Vector or array in {column.name!r}. "
            "Check the stages and filters before this one."
        )
    return first_row[0]


def create_candidate(column: StructField, width: int) -> Candidate:
    kind = get_column_kind(column)
    assert kind is not None
    if kind == "vector":
        return Candidate(column.name, kind, Slots.from_field(column, width))
    if kind == "indexed":
        return Candidate(column.name, kind, [column.metadata["ml_attr"]])
    return Candidate(column.name, kind)


def get_candidate_names(input_spec: InputSpec) -> pa.StringArray:
    if input_spec.is_vector_input:
        return get_slots(input_spec.columns[0]).get_names()
    return pa.array(input_spec.candidate_names)


def check_roles_disjoint(names: pa.StringArray, roles: Mapping[str, str]) -> None:
    """Raise if a role column other than the offset is a candidate.

    An offset that is also a candidate gets a coefficient, which estimates the exposure's exponent.
    """
    for role, name in roles.items():
        if role != "offset" and pc.index(names, name).as_py() >= 0:
            raise ValueError(
                f"The {role.split('_')[-1]} column {name!r} is among the candidates. "
                "Remove it from inputCols, or from the featuresCol Vector."
            )


def expand_required_names(required_names: list[str], names: pa.StringArray) -> list[str]:
    """Expand the patterns of ``keepCols`` among the candidates ``names``."""
    if not any(map(has_wildcard, required_names)):
        return required_names
    candidate_names = names.to_pylist()
    return expand_patterns(required_names, "keepCols", candidate_names, candidate_names)


def find_required_indices(params: SelectorParams, names: pa.StringArray) -> list[int]:
    """Return the indices of ``keepCols`` in ``names``, preferring a case-sensitive match."""
    required_names = expand_required_names(params.getKeepCols() or [], names)
    input_names = params.getInputCols()
    if not required_names:
        return []
    lowercase_indices = pc.index_in(pc.utf8_lower(required_names), pc.utf8_lower(names))
    indices = pc.coalesce(pc.index_in(required_names, names), lowercase_indices).to_pylist()
    for name, index in zip(required_names, indices, strict=True):
        is_input = input_names is None or name in input_names
        if index is None and is_input and params.getAllowMissingColumns():
            raise ValueError(
                f"keepCols names {name!r}, which is not in the data. If an earlier stage drops it, "
                "add it to that stage's keepCols too. Otherwise remove it from keepCols."
            )
        if index is None:
            hint = format_suggestion(name, names[:MAX_LISTED_SLOTS].to_pylist())
            raise ValueError(
                f"keepCols names {name!r}, which is not a candidate.{hint} "
                "Add it to the candidates, or remove it: other columns are never dropped."
            )
    return sorted(set(indices))


def check_output_column(params: SelectorParams, schema: StructType) -> None:
    name = params.getOutputCol()
    is_in_place = params.getInputCols() is None and name == params.getFeaturesCol()
    if name is not None and name in Schema(schema) and not is_in_place:
        raise ValueError(f"outputCol {name!r} already exists in the data. Choose another name.")

"""Names the fields of structs by dotted paths, such as ``profile.age``, and reads or drops them."""

from collections.abc import Collection, Iterator, Sequence
from functools import reduce

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql.types import StructField, StructType

from sparkfs._data.schema import Schema


class NestedSchema(Schema):
    """A Schema whose `fields` are the columns, each followed by its struct fields at any depth.

    A column whose name has a dot hides the struct field with that path.
    """

    def __init__(self, schema: StructType) -> None:
        column_names = set(schema.names)
        entries = [
            (column_index, path, field)
            for column_index, column in enumerate(schema)
            for path, field in _walk_fields(column)
            if len(path) == 1 or ".".join(path) not in column_names
        ]
        self.column_indices = [column_index for column_index, _, _ in entries]
        self.paths = [path for _, path, _ in entries]
        self.names = [".".join(path) for path in self.paths]
        fields = [
            StructField(name, field.dataType, field.nullable, field.metadata)
            for name, (_, _, field) in zip(self.names, entries, strict=True)
        ]
        super().__init__(StructType(fields))

    def is_nested(self, name: str) -> bool:
        return False  # Every struct field is in `fields`.

    def is_column(self, index: int) -> bool:
        """Return whether the field at `index` is a top-level column."""
        return len(self.paths[index]) == 1

    def add_descendants(self, names: Collection[str]) -> set[str]:
        """Return the exact `names` that exist, and the fields of the structs among them."""
        name_set = set(names)
        paths = {p for name, p in zip(self.names, self.paths, strict=True) if name in name_set}
        return {
            name
            for name, path in zip(self.names, self.paths, strict=True)
            if any(path[:length] in paths for length in range(1, len(path) + 1))
        }

    def extract_field(self, index: int, column_sqls: Sequence[str]) -> Column:
        """Read the field at `index`. It is null where a struct that contains it is null."""
        column = F.expr(column_sqls[self.column_indices[index]])
        return reduce(lambda struct, name: struct.getField(name), self.paths[index][1:], column)

    def group_paths(self, names: Collection[str]) -> dict[int, list[tuple[str, ...]]]:
        """Return the paths of the exact `names`, relative to their columns, by column index."""
        name_set, paths_by_column = set(names), dict[int, list[tuple[str, ...]]]()
        for name, column_index, path in zip(
            self.names, self.column_indices, self.paths, strict=True
        ):
            if name in name_set:
                paths_by_column.setdefault(column_index, []).append(path[1:])
        return paths_by_column


def drop_fields(
    column: Column, field: StructField, paths: Sequence[tuple[str, ...]]
) -> Column | None:
    """Return `column` without the fields at the relative `paths`, or None if nothing is left.

    ``Column.dropFields`` nests one expression per field, which is too deep for a wide struct.
    """
    if not paths:
        return column
    if () in paths:
        return None
    assert isinstance(field.dataType, StructType)
    paths_by_child: dict[str, list[tuple[str, ...]]] = {}
    for path in paths:
        paths_by_child.setdefault(path[0], []).append(path[1:])
    children = []
    for child in field.dataType:
        value = drop_fields(column.getField(child.name), child, paths_by_child.get(child.name, ()))
        if value is not None:
            children.append(value.alias(child.name, metadata=child.metadata))
    if not children:
        return None
    return (
        F.when(column.isNotNull(), F.struct(*children)) if field.nullable else F.struct(*children)
    )


def _walk_fields(field: StructField) -> Iterator[tuple[tuple[str, ...], StructField]]:
    yield (field.name,), field
    if isinstance(field.dataType, StructType):
        for child in field.dataType:
            yield from (((field.name, *path), leaf) for path, leaf in _walk_fields(child))

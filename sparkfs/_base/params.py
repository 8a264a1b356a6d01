"""Typed Params with defaults and validation, and the Params common to all selectors."""

import inspect
import math
import numbers
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any, Self

import numpy as np
from pyspark.ml.param import Param, Params

from sparkfs._base.nested import SavedStage
from sparkfs._data.missing_values import MissingValue
from sparkfs._log import format_names, format_suggestion


class TypedParam[T](Param):
    """A Param named after the class attribute that holds it. A default of None means unset."""

    def __init__(self, doc: str, default: T | None = None) -> None:
        super().__init__(Params._dummy(), "", doc, self.convert_value)
        self.default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def convert_value(self, value: Any) -> T:
        raise NotImplementedError

    def create_error(self, error_class: type[Exception], expected: str, value: Any) -> Exception:
        return error_class(f"{self.name} must be {expected}, but got {value!r}.")

    def create_getter(self) -> Callable[[Params], T]:
        def get_value(stage: Params) -> T:
            return stage.getOrDefault(self.name) if stage.isDefined(self.name) else None  # type: ignore[return-value]

        get_value.__doc__ = f"Gets {self.name}, or None if it is unset: {self.doc}"
        return get_value

    def create_setter[C: Configurable](self) -> Callable[[C, T | None], C]:
        def set_value(stage: C, value: T | None) -> C:
            return stage.setParams(**{self.name: value})

        set_value.__doc__ = f"Sets {self.name}: {self.doc}"
        return set_value


class Flag(TypedParam[bool]):
    def convert_value(self, value: Any) -> bool:
        if not isinstance(value, bool | np.bool_):
            raise self.create_error(TypeError, "True or False", value)
        return bool(value)


class Choice(TypedParam[str]):
    """One of the given strings; the first is the default."""

    def __init__(self, doc: str, *choices: str) -> None:
        super().__init__(f"{doc} One of {format_names(choices)}.", choices[0])
        self.choices = choices

    def convert_value(self, value: Any) -> str:
        if not isinstance(value, str) or value not in self.choices:
            raise self.create_error(ValueError, f"one of {format_names(self.choices)}", value)
        return str(value)


class Number(TypedParam[float]):
    """A finite number from ``min_value`` to ``max_value``, inclusive unless ``is_exclusive``."""

    def __init__(
        self,
        doc: str,
        default: float | None = None,
        min_value: float = -math.inf,
        max_value: float = math.inf,
        is_exclusive: bool = False,
    ) -> None:
        super().__init__(doc, default)
        self.min_value, self.max_value, self.is_exclusive = min_value, max_value, is_exclusive

    def convert_value(self, value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise self.create_error(TypeError, "a number", value)
        number = float(value)
        if not math.isfinite(number):
            raise self.create_error(ValueError, "a finite number", value)
        low, high = self.min_value, self.max_value
        if not low <= number <= high or (self.is_exclusive and number in (low, high)):
            expected = f"{'strictly ' * self.is_exclusive}between {low:g} and {high:g}"
            raise self.create_error(ValueError, expected, value)
        return number


class Integer(TypedParam[int]):
    def __init__(
        self, doc: str, default: int | None = None, min_value: int = 1, max_value: int = 2**31 - 1
    ) -> None:
        super().__init__(doc, default)
        self.min_value, self.max_value = min_value, max_value

    def convert_value(self, value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or value % 1 != 0:
            raise self.create_error(TypeError, "an integer", value)
        integer: int = math.floor(value)  # type: ignore[assignment]
        if integer < self.min_value:
            raise self.create_error(ValueError, f"at least {self.min_value:,}", value)
        if integer > self.max_value:
            raise self.create_error(ValueError, f"at most {self.max_value:,}", value)
        return int(integer)


class ColumnName(TypedParam[str]):
    def convert_value(self, value: Any) -> str:
        if not isinstance(value, str):
            raise self.create_error(TypeError, "a column name", value)
        if not value:
            raise self.create_error(ValueError, "a column name, or None to unset it", value)
        return str(value)


class ColumnNames(TypedParam[list[str]]):
    def convert_value(self, value: Any) -> list[str]:
        # A set is rejected: the order breaks ties, and a set's order differs between processes.
        is_ordered = isinstance(value, Iterable) and not isinstance(value, str | set | frozenset)
        names = list(value) if is_ordered else [None]
        if not all(isinstance(name, str) for name in names):
            raise self.create_error(TypeError, "a list of column names", value)
        if duplicates := [name for name, count in Counter(names).items() if count > 1]:
            duplicate_names = format_names(duplicates)
            raise ValueError(f"{self.name} has duplicates: {duplicate_names}. List each once.")
        return [str(name) for name in names]


class ValueList(TypedParam[list[MissingValue]]):
    """Numbers and strings. An integer keeps all of its digits."""

    def convert_value(self, value: Any) -> list[MissingValue]:
        if not isinstance(value, Iterable) or isinstance(value, str | bytes | dict):
            raise self.create_error(TypeError, "a list of numbers and strings", value)
        return [self._convert_item(item) for item in value]

    def _convert_item(self, item: Any) -> MissingValue:
        if isinstance(item, str):
            return str(item)
        if isinstance(item, bool) or not isinstance(item, numbers.Real | Decimal):
            raise self.create_error(TypeError, "a list of numbers and strings", [item])
        if isinstance(item, numbers.Integral):
            if abs(int(item)) > sys.float_info.max:
                raise self.create_error(ValueError, "within the range of a double", item)
            return int(item)
        if isinstance(item, Decimal) and item.is_finite() and Decimal(str(float(item))) != item:
            if item != int(item):
                raise self.create_error(ValueError, "integers, or have at most 15 digits", item)
            return int(item)
        return float(item)


class NestedParam[T](TypedParam[T]):
    """An Estimator or Evaluator that is copied with its stage and saved in a subdirectory."""

    def __init__(self, doc: str, base_class: type) -> None:
        super().__init__(doc)
        self.base_class = base_class

    def convert_value(self, value: Any) -> T:
        if not isinstance(value, (self.base_class, SavedStage)):
            raise self.create_error(TypeError, f"a pyspark.ml {self.base_class.__name__}", value)
        return value  # type: ignore[return-value]


class Configurable(Params):
    """Accepts each `TypedParam` as a keyword argument, and sets its default."""

    def __init__(self, **params: Any) -> None:
        super().__init__()
        self._setDefault(**{p.name: p.default for p in self.list_params() if p.default is not None})
        self.setParams(**params)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # Generate the docstring and signature for help() and autocompletion.
        if cls.__doc__ and cls.list_params():
            entries = (f"{p.name} : default {p.default!r}\n    {p.doc}" for p in cls.list_params())
            sections = [inspect.cleandoc(cls.__doc__), "", "Parameters", "----------", *entries]
            cls.__doc__ = "\n".join(sections)
        kind = inspect.Parameter.KEYWORD_ONLY
        parameters = [inspect.Parameter(p.name, kind, default=p.default) for p in cls.list_params()]
        cls.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]

    @classmethod
    def list_params(cls) -> list[TypedParam[Any]]:
        members = {name: value for base in cls.__mro__[::-1] for name, value in vars(base).items()}
        return [value for value in members.values() if isinstance(value, TypedParam)]

    def setParams(self, **params: Any) -> Self:
        """Set Params by name. A value of None unsets the Param."""
        for name, value in params.items():
            if not self.hasParam(name):
                hint = format_suggestion(name, [param.name for param in self.params])
                raise TypeError(f"{type(self).__name__} has no Param {name!r}.{hint}")
            if value is None:
                self.clear(self.getParam(name))
            else:
                self._paramMap[self.getParam(name)] = self.getParam(name).typeConverter(value)
        return self

    def getOrDefault(self, param: Any) -> Any:
        """Return the value of ``param``, or its default. Raise if neither is set."""
        value = super().getOrDefault(param)
        if isinstance(value, SavedStage):
            value = self._paramMap[self._resolveParam(param)] = value.load()
        return value

    def copy(self, extra: dict[Param, Any] | None = None) -> Self:
        """Return a copy with ``extra`` applied, also to a nested estimator or evaluator."""
        clone = super().copy(extra)
        clone._paramMap = {p: v for p, v in clone._paramMap.items() if v is not None}
        for param, value in list(clone._paramMap.items()):
            if isinstance(param, NestedParam) and not isinstance(value, SavedStage):
                clone._paramMap[param] = value.copy(extra)
        return clone


class SelectorParams(Configurable):
    inputCols = ColumnNames(
        "The candidates: names or patterns of columns and struct fields. Each is a number, a "
        "boolean, a string, a numeric array or a Vector."
    )
    featuresCol = ColumnName("A Vector of candidate slots, used if inputCols is unset.", "features")
    outputCol = ColumnName(
        "A new Vector column of the selected candidates. If unset, the Model only drops the "
        "rejected inputCols, or slices featuresCol in place."
    )
    categoricalEncoding = Choice(
        "How a string or indexed column is encoded in the output.", "onehot", "index", "dummy"
    )
    handleInvalid = Choice(
        "How to handle a missing numeric value in the output Vector: raise, impute the training "
        "median, keep NaN, or skip the row.",
        *("error", "impute", "keep", "skip"),
    )
    allowMissingColumns = Flag("Ignore candidates that an earlier stage has dropped.", False)
    keepCols = ColumnNames(
        "Names or patterns of candidates that are always selected. Others are evaluated given them."
    )
    missingValues = ValueList("Numbers and strings that mean missing in a candidate, such as -999.")
    weightCol = ColumnName("Row weights. A weight of 0 equals an absent row.")

    getInputCols = inputCols.create_getter()
    getFeaturesCol = featuresCol.create_getter()
    getOutputCol = outputCol.create_getter()
    getCategoricalEncoding = categoricalEncoding.create_getter()
    getHandleInvalid = handleInvalid.create_getter()
    getAllowMissingColumns = allowMissingColumns.create_getter()
    getKeepCols = keepCols.create_getter()
    getMissingValues = missingValues.create_getter()
    getWeightCol = weightCol.create_getter()

    # These four affect only the output, so a Model can set them too.
    setFeaturesCol = featuresCol.create_setter()
    setOutputCol = outputCol.create_setter()
    setCategoricalEncoding = categoricalEncoding.create_setter()
    setHandleInvalid = handleInvalid.create_setter()


class HasSeed(Configurable):
    """A seed with a constant default. pyspark's is a hash that differs between processes."""

    seed = Integer("Random seed.", 0, min_value=-(2**63), max_value=2**63 - 1)
    getSeed = seed.create_getter()

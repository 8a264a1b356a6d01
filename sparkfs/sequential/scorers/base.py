"""`ScorerFactory` holds the inputs of one search, and creates the scorers for them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from sparkfs._core.arrays import Floats, Ints, hash_keys, reduce_by_id
from sparkfs._data.feature_groups import FeatureGroups
from sparkfs._data.packing import compute_slot_offsets
from sparkfs._data.schema import Attribute
from sparkfs._data.table import Table
from sparkfs._encoding.assembler import Assembler
from sparkfs._encoding.encoder import Encoding
from sparkfs._estimators.evaluators import create_metric
from sparkfs._estimators.param_support import (
    OUTPUT_PARAMS,
    ParamValidators,
    UnsupportedEstimatorError,
    check_params,
    get_param_values,
)
from sparkfs._estimators.slot_params import select_slots
from sparkfs._estimators.spec import EstimatorSpec
from sparkfs._models.linear.design import DesignLayout
from sparkfs._spark.memory import check_driver_memory
from sparkfs._validation.deviance import check_label
from sparkfs._validation.folds import Folds
from sparkfs._validation.metrics import Deviance, MeanBounds, Metric
from sparkfs._validation.scorer import Scorer
from sparkfs.sequential.config import SearchConfig

# Distinct from the folds' salts, so that `sample_values` draws from all folds.
_SAMPLE_SALT = 1 << 41


@dataclass(eq=False)
class ScorerFactory(ABC):
    """A subclass declares the Params and metrics that its engine supports, and creates its scorer.

    `restrict_table` returns a factory for fewer rows or candidates, which shares all other fields.
    The candidates of its scorers, and so of a search, are the table's `groups`.
    """

    metric_types: ClassVar[tuple[type[Metric], ...]] = (Metric,)
    param_validators: ClassVar[ParamValidators]
    ranking_params: ClassVar[tuple[str, ...]] = ("rawPredictionCol", "probabilityCol")
    """The estimator's output Params whose column is valid as the evaluator's rawPredictionCol."""

    is_fit_scorer: ClassVar[bool] = False
    """Whether `create_scorer` returns a `FitScorer`."""

    has_projection: ClassVar[bool] = True
    """Whether a scorer for fewer candidates is so much faster that a race should build one."""

    memory_hint: ClassVar[str] = "lower numFolds"
    """The remedy in the error that is raised if `estimate_driver_bytes` exceeds the limit."""

    engine: str
    table: Table
    estimator_spec: EstimatorSpec
    """Its positional Params refer to the slots of `assembler`."""

    folds: Folds
    assembler: Assembler
    """Holds one `Encoding` per candidate of `table`."""

    config: SearchConfig
    mean_bounds: MeanBounds | None = None
    """The bounds of a GLM's held-out predictions. Row samples reuse those of the full table."""

    _logged_messages: set[str] = field(default_factory=set)

    @classmethod
    def check_support(cls, estimator_spec: EstimatorSpec) -> None:
        """Raise `UnsupportedEstimatorError` if the engine does not support a metric or a Param."""
        estimator, evaluator = estimator_spec.estimator, estimator_spec.evaluator
        if not isinstance(create_metric(evaluator), cls.metric_types):
            raise UnsupportedEstimatorError(
                f"no fast scorer for {type(estimator).__name__} implements metricName="
                f"{estimator_spec.metric_name}"
            )
        check_params(estimator, cls.param_validators)
        estimator_params, evaluator_params = map(get_param_values, (estimator, evaluator))
        for param_name in evaluator_params.keys() & OUTPUT_PARAMS:
            equivalent_params = (
                cls.ranking_params if param_name == "rawPredictionCol" else (param_name,)
            )
            if evaluator_params[param_name] not in map(estimator_params.get, equivalent_params):
                raise UnsupportedEstimatorError(
                    f"the estimator's and evaluator's {param_name} differ"
                )

    def check_data(self) -> None:
        """Raise `UnsupportedEstimatorError` for data that needs MLlib, or ValueError if invalid."""
        if isinstance(self.metric, Deviance):
            self._check_label_range(self.metric.power)

    def check_memory(self, relevance_bytes: int) -> float:
        """Return the driver's remaining bytes, or raise ValueError if the search exceeds its limit.

        ``relevance_bytes`` is the memory of the default stopping criterion's Boruta run.
        """
        return check_driver_memory(
            {
                "use direction='recursive'": self.config.estimate_bytes(self.folds.fold_count),
                "set numFeatures or minImprovement, which need no Boruta run": relevance_bytes,
                self._get_memory_hint(): self.estimate_driver_bytes(),
            }
        )

    def estimate_driver_bytes(self) -> int:
        """Estimate the scorer's peak memory on the driver, for the search's largest subset."""
        return 0

    @abstractmethod
    def create_scorer(self) -> Scorer: ...

    def restrict_table(self, indices: Sequence[int] | None, fraction: float) -> Self:
        """Return a factory for ``indices`` (None for all), on about ``fraction`` of the rows."""
        if indices is None:
            factory = copy(self)  # Unlike `replace`, it keeps `design` and the other cached values.
        else:
            indices = self.groups.list_members(indices)
            encodings = [self.assembler.encodings[c] for c in indices]
            factory = replace(
                self,
                estimator_spec=select_slots(
                    self.estimator_spec, self.assembler.get_slot_indices(indices)
                ),
                assembler=replace(self.assembler, encodings=encodings),
            )
        if indices is not None or fraction < 1:
            factory.table = self.table.select_subset(indices, fraction)
        return factory

    @property
    def groups(self) -> FeatureGroups:
        return self.table.input_spec.feature_groups

    @property
    def can_race(self) -> bool:
        """Whether its scorers scan the rows in each step, so that a row sample lowers the cost."""
        return True

    @property
    def can_race_folds(self) -> bool:
        """Whether a fit costs much more than the jackknife scores of its held-out rows."""
        return self.is_fit_scorer

    def count_free_fits(self, row_count: int) -> int:
        """Return `CachedFitScorer.free_fit_count` for a table of ``row_count`` rows."""
        return 0

    @property
    def tolerance(self) -> float:
        """The relative error of a score due to the solver's initial point and convergence test."""
        return 0.0

    @property
    def scored_row_count(self) -> int:
        """The approximate number of the table's rows that a subset is fitted and scored on."""
        return self.table.row_count

    @cached_property
    def estimator_params(self) -> dict[str, Any]:
        return get_param_values(self.estimator_spec.estimator)

    @property
    def metric(self) -> Metric:
        return create_metric(self.estimator_spec.evaluator, self.table.statistics)

    def sample_values(self, row_count: int) -> Floats:
        """Return up to ``row_count`` rows x slots, at random: the first rows may be duplicates."""
        sample = self.table.sample
        return sample.values[hash_keys(sample.keys, _SAMPLE_SALT).argsort()[:row_count]]

    @cached_property
    def design(self) -> DesignLayout:
        """The layout of the assembled Vector as a linear model's design matrix."""
        offsets = compute_slot_offsets([e.candidate for e in self.assembler.encodings]).tolist()
        indicator_masks = {
            offsets[i]: slot_by_code >= 0
            for i, slot_by_code in self.assembler.get_code_slots().items()
        }
        return DesignLayout(self.groups.slot_ids, self._fill_values, indicator_masks)

    @cached_property
    def _fill_values(self) -> Floats:
        """For each slot of a `Batch`, the value that replaces a missing one, or NaN."""
        encodings = self.assembler.encodings
        should_impute = self.assembler.handle_invalid == "impute"
        return np.array([value for e in encodings for value in e.get_fill_values(should_impute)])

    @property
    def declared_class_count(self) -> int:
        """The class count in the label's metadata, or 0 if it declares none."""
        input_spec = self.table.input_spec
        return get_declared_level_count(
            input_spec.get_field(input_spec.roles["label"]).metadata.get("ml_attr", {})
        )

    @property
    def effect_counts(self) -> Ints:
        """The number of effects that a model can fit for each candidate: one per slot or level."""
        counts = [_count_effects(encoding) for encoding in self.assembler.encodings]
        return reduce_by_id(np.add, counts, self.groups.ids)

    def _get_memory_hint(self) -> str:
        return self.memory_hint if self.config.is_configurable else "provide more memory"

    def _check_no_nan(self) -> None:
        if self.table.statistics.missing_counts[np.isnan(self._fill_values)].any():
            raise UnsupportedEstimatorError("handleInvalid='keep' passes NaN to the estimator")

    def _check_label_range(self, variance_power: float | None) -> None:
        label_range = self.table.statistics.role_ranges["label"]
        label_column = str(self.estimator_spec.label_column)
        check_label(label_column, label_range.low[0], label_range.high[0], variance_power)

    def _log_once(self, log: Callable[[str], None], message: str) -> None:
        if message not in self._logged_messages:
            self._logged_messages.add(message)
            log(message)


def get_declared_level_count(attribute: Attribute) -> int:
    """Return the level count that ``attribute`` declares, or 0 if it is numeric."""
    level_count_by_type = {"binary": 2, "nominal": _count_listed_levels(attribute)}
    return level_count_by_type.get(attribute.get("type", ""), 0)


def _count_listed_levels(attribute: Attribute) -> int:
    return attribute.get("num_vals") or len(attribute.get("vals", ()))


def _count_effects(encoding: Encoding) -> int:
    if encoding.levels is not None:
        return len(encoding.levels)
    # A tree treats a nominal slot of a Vector as categorical.
    return sum(_count_listed_levels(attribute) or 1 for attribute in encoding.candidate.attributes)

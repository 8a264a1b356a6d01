"""The configuration of a search, with estimates of its subset count and memory."""

from dataclasses import dataclass, replace

from sparkfs._validation.scorer import Subset
from sparkfs.sequential.cost_search import MAX_ALTERNATIVES, Costs
from sparkfs.sequential.rfe import compute_next_size
from sparkfs.sequential.search import StoppingCriterion
from sparkfs.sequential.stepwise import LOOKAHEAD_COUNT

_BYTES_PER_SCORE = 330
"""The overhead of the score array, the cache key and the `Trial` stored for each subset."""

_BYTES_PER_ELEMENT = 50  # In a frozenset, whose hash table has a load factor of 1/4 to 2/3.


@dataclass(frozen=True)
class SearchConfig:
    candidate_count: int
    required_indices: Subset
    criterion: StoppingCriterion
    direction: str = "forward"
    is_descending: bool = True
    is_floating: bool = False
    has_racing: bool = True
    drop_fraction: float = 0.2
    is_mllib_forced: bool = False
    max_rows_per_fit: int | None = None
    parallelism: int | None = None
    costs: Costs | None = None
    is_configurable: bool = True
    """Whether the user can set these values as Params, so that a message may recommend them."""

    @property
    def is_additive(self) -> bool:
        return self.direction in ("forward", "ranked")

    @property
    def can_race(self) -> bool:
        """Whether racing applies. Only forward and backward steps compare many subsets."""
        return self.has_racing and self.direction in ("forward", "backward")

    @property
    def has_paired_tests(self) -> bool:
        if self.costs is not None:
            return self.criterion.min_gain is None
        return self.criterion.is_automatic and self.direction != "ranked"

    @property
    def max_subset_size(self) -> int:
        """The largest subset size. For additions without a ``subset_size``, a lower bound."""
        if not self.is_additive:
            return self.candidate_count
        return self.criterion.subset_size or min(
            len(self.required_indices) + LOOKAHEAD_COUNT, self.candidate_count
        )

    @property
    def subset_sizes(self) -> list[int]:
        """The size at the start and after each step, if the search does not stop early."""
        required_count, target_size = len(self.required_indices), self.criterion.subset_size
        if self.is_additive:
            return list(range(required_count, (target_size or self.candidate_count) + 1))
        min_size = target_size or required_count
        sizes = [self.candidate_count]
        fraction = self.drop_fraction if self.direction == "recursive" else 0.0
        while sizes[-1] > min_size:
            sizes.append(compute_next_size(sizes[-1], required_count, min_size, fraction))
        return sizes

    @property
    def max_subset_count(self) -> int:
        """The number of subsets fitted. Floating raises it, and an early stop lowers it."""
        if self.costs is not None:  # Single candidates, additions to the result, and exchanges.
            exchange_count = min(self.candidate_count, MAX_ALTERNATIVES) ** 2
            cost_count = 2 * self.candidate_count + exchange_count
            return replace(self, costs=None).max_subset_count + cost_count
        sizes, required_count = self.subset_sizes, len(self.required_indices)
        # Paired tests fit each step's subset once more.
        refit_count = len(sizes) * self.has_paired_tests
        if self.direction == "ranked":
            return 2 * (self.candidate_count - required_count)
        if self.direction == "recursive":
            return len(sizes) + refit_count
        if self.is_additive:
            return 1 + refit_count + sum(self.candidate_count - n for n in sizes[:-1])
        return 1 + refit_count + sum(n - required_count for n in sizes[:-1])

    def estimate_bytes(self, fold_count: int) -> int:
        """Estimate the memory of the search's state at its last step, excluding the scorers."""
        if self.direction == "recursive":  # Each subset stores a loss and a rank per candidate.
            return 3 * _BYTES_PER_ELEMENT * sum(self.subset_sizes)
        if self.is_additive and self.criterion.subset_size is None:
            bounded_config = replace(self, criterion=StoppingCriterion(self.max_subset_size))
            return bounded_config.estimate_bytes(fold_count)
        score_bytes = _BYTES_PER_SCORE + 8 * fold_count + self.candidate_count // 8
        # One subset is stored for each completed step, and for each move of the current step.
        element_count = sum(self.subset_sizes) + self.candidate_count * self.max_subset_size
        return self.max_subset_count * score_bytes + _BYTES_PER_ELEMENT * element_count

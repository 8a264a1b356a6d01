"""Column projection: a scorer that reads only the requested candidates."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import cast

from sparkfs._core.arrays import Floats
from sparkfs._validation.fit_scorer import Fit, FitScorer
from sparkfs._validation.scorer import Moves, Scorer, Subset

_MAX_PROJECTIONS = 3
"""Each build rereads the rows, so after this many builds the scorer includes all candidates."""


class ProjectedScorer(FitScorer):
    """Builds the underlying scorer on first use, and rebuilds it if it lacks a candidate.

    `score_fits` requires an underlying `FitScorer`.
    """

    _scorer: Scorer

    def __init__(
        self,
        create_scorer: Callable[[list[int] | None], Scorer],
        candidate_count: int,
        fold_count: int,
        prefetch_indices: Collection[int] = (),
    ) -> None:
        """Store ``create_scorer``, which takes ascending candidate indices, or None for all.

        The indices include the contents of ``prefetch_indices`` at the time of the call.
        """
        self._create_scorer = create_scorer
        self._candidate_count, self.fold_count = candidate_count, fold_count
        self._prefetch_indices = prefetch_indices
        self._build_count, self._index_map = 0, dict[int, int]()

    def score(self, steps: Sequence[Moves], is_per_group: bool = False) -> Floats:
        scorer = self._get_scorer({c for base, indices in steps for c in (*base, *indices)})
        projected_steps = [
            Moves(frozenset(self._map_indices(base)), self._map_indices(indices))
            for base, indices in steps
        ]
        return scorer.score(projected_steps, is_per_group)

    def score_fits(self, fits: Sequence[Fit], has_jackknife: bool) -> Floats:
        scorer = cast(FitScorer, self._get_scorer({c for fit in fits for c in fit.subset}))
        projected_fits = [Fit(frozenset(self._map_indices(s)), fold_id) for s, fold_id in fits]
        return scorer.score_fits(projected_fits, has_jackknife)

    def score_jackknife(self, subset: Subset) -> Floats:
        return self._get_scorer(set(subset)).score_jackknife(frozenset(self._map_indices(subset)))

    def _map_indices(self, indices: Iterable[int]) -> list[int]:
        return [self._index_map[candidate] for candidate in indices]

    def _get_scorer(self, requested_indices: set[int]) -> Scorer:
        if not self._build_count or not requested_indices <= self._index_map.keys():
            indices = sorted(requested_indices.union(self._index_map, self._prefetch_indices))
            is_narrow = 0 < len(indices) <= self._candidate_count / 2
            projection = indices if is_narrow and self._build_count < _MAX_PROJECTIONS else None
            self._scorer = self._create_scorer(projection)
            included_indices = projection or range(self._candidate_count)
            self._index_map = {c: i for i, c in enumerate(included_indices)}
            self._build_count += 1
        return self._scorer

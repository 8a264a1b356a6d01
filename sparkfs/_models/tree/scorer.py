"""Scores subsets with tree models. Each (subset, fold) is one fit, on one core.

The rows are stored once, by column. All fits of a call share a job, and each task receives only
the columns of its own fits.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from sparkfs._core.arrays import Bools, Floats, Ints, compute_midpoints
from sparkfs._core.collection import Pairs, PartitionedCollection
from sparkfs._data.batch import Batch
from sparkfs._models.tree.base import Targets, TreeLearner, TreeModel
from sparkfs._models.tree.encoder import EncodedArray, FeatureEncoder
from sparkfs._validation.fit_scorer import Fit, FitScorer
from sparkfs._validation.folds import Folds
from sparkfs._validation.metrics import Metric
from sparkfs._validation.scorer import Subset

ROLE_NAMES = ("label", "keys", "cell", "fit_weight", "score_weight", "offset")
"""The role columns, stored with the feature columns under the keys -1, -2 and so on."""

_WORK_PER_TASK = 5e9
"""In rows x columns x trees: about five seconds, which amortizes a Spark task's overhead."""

_MAX_CACHED_FOLDS = 3
"""A cached fold takes about 25 bytes per row."""

_OVERHEAD_COLUMN_COUNT = 8
"""A tree's fixed cost, as the number of columns whose histograms take the same time."""


@dataclass(frozen=True)
class ScoringConfig:
    """The settings that convert a learner's raw predictions to a score."""

    learner: TreeLearner
    metric: Metric
    thresholds: Sequence[float] | None = None
    is_probability_ranked: bool = False

    def compute_metric_input(self, raw_predictions: Floats, label: Floats) -> Floats:
        """Convert ``raw_predictions`` to the metric's ``input_kind``, as 1 x rows."""
        input_kind = self.metric.input_kind
        # A single margin ranks the rows as its probability does.
        is_raw_ranking = not self.is_probability_ranked or len(raw_predictions) == 1
        if not self.learner.class_count or (input_kind == "ranking" and is_raw_ranking):
            return raw_predictions[-1:] if len(raw_predictions) <= 2 else raw_predictions[1:2]
        probabilities = self.learner.compute_probabilities(raw_predictions)
        if input_kind == "ranking":
            return probabilities[1:2]
        if input_kind == "probability":
            return np.take_along_axis(probabilities, label.astype(np.intp)[None], axis=0)
        if self.thresholds is not None:
            with np.errstate(divide="ignore", invalid="ignore"):
                probabilities = np.nan_to_num(
                    probabilities / np.array(self.thresholds)[:, None], nan=-1.0
                )
        return probabilities.argmax(axis=0)[None].astype(float)


@dataclass(frozen=True)
class _FoldModel:
    """A fitted model, with its fold's held-out rows in the order of their keys."""

    model: TreeModel
    config: ScoringConfig
    values: EncodedArray
    targets: Targets
    """The held-out targets, with the evaluator's weights."""

    group_rows: list[Ints]
    """The row indices of each jackknife group."""

    candidate_ids: list[int]
    candidate_by_column: Ints
    """The candidate of each column of `values`. The model reads only those of `candidate_ids`."""

    @cached_property
    def raw_predictions(self) -> Floats:
        return self.model.predict(self.values, self.targets.base_margin)

    def compute_score(self, raw_predictions: Floats) -> float:
        label, weights = self.targets.label, self.targets.weights
        output = self.config.compute_metric_input(raw_predictions, label)
        return float(self.config.metric.compute_score(output, label, weights)[0])

    def compute_scores(self, has_jackknife: bool) -> Floats:
        """Return a row of `FitScorer.score_fits`."""
        label, weights = self.targets.label, self.targets.weights
        output, metric = (
            self.config.compute_metric_input(self.raw_predictions, label),
            self.config.metric,
        )
        scores = metric.compute_score(output, label, weights)
        if not has_jackknife:
            return scores
        return np.r_[
            scores, metric.compute_jackknife_scores(output, label, weights, self.group_rows)
        ]

    def compute_shuffled_scores(self) -> Floats:
        """Return the base score, then each candidate's permuted score, reusing unaffected trees."""
        scores = np.full(1 + len(self.candidate_ids), self.compute_score(self.raw_predictions))
        for index, candidate_id in enumerate(self.candidate_ids, start=1):
            column_indices = np.flatnonzero(self.candidate_by_column == candidate_id)
            if (model := self.model.select_trees(column_indices.tolist())) is None:
                continue
            original_values, margin = self.values[column_indices], self.targets.base_margin
            baseline = (
                self.raw_predictions if model is self.model else model.predict(self.values, margin)
            )
            # The rows are in random key order, so a rotation by one row is a random permutation.
            self.values[column_indices] = np.roll(original_values, 1, axis=1)
            scores[index] = self.compute_score(
                self.raw_predictions + (model.predict(self.values, margin) - baseline)
            )
            self.values[column_indices] = original_values
        return scores


class _FitSpec(NamedTuple):
    fold_id: int
    fit_index: int
    """The fit's index in the array of scores."""

    candidate_ids: list[int]


class _FoldRows(NamedTuple):
    training_indices: Ints
    training_targets: Targets
    validation_indices: Ints
    validation_targets: Targets
    group_rows: list[Ints]


@dataclass(frozen=True)
class _Worker:
    """The state that is serialized to each task, excluding its rows."""

    config: ScoringConfig
    encoder: FeatureEncoder
    candidate_by_column: Ints
    training_mask: Bools
    validation_part_ids: Ints
    jackknife_group_count: int
    rows_by_fold: dict[int, _FoldRows] = field(default_factory=dict)
    """The first `_MAX_CACHED_FOLDS` folds, which a race fits in many small calls."""

    def get_columns(self, fits: Sequence[_FitSpec]) -> list[int]:
        candidate_ids = list(set().union(*(fit.candidate_ids for fit in fits)))
        return np.flatnonzero(np.isin(self.candidate_by_column, candidate_ids)).tolist()

    def run(
        self, fits: Sequence[_FitSpec], arrays: dict[int, EncodedArray]
    ) -> Iterator[_FoldModel | None]:
        """Yield a model per fit (sorted by fold); None if training or validation has no rows."""
        for fold_id, grouped_fits in groupby(fits, lambda fit: fit.fold_id):
            fold_fits = list(grouped_fits)
            rows = self.rows_by_fold.get(fold_id) or self._split_rows(arrays, fold_id)
            if fold_id < _MAX_CACHED_FOLDS:
                self.rows_by_fold[fold_id] = rows
            if not len(rows.training_indices) or not len(rows.validation_indices):
                yield from [None] * len(fold_fits)
                continue
            fold_arrays = {j: arrays[j] for j in self.get_columns(fold_fits)}
            matrix = self.encoder.build_matrix(fold_arrays, rows.training_indices, fold_id)
            values = self.encoder.build_matrix(fold_arrays, rows.validation_indices, fold_id).values
            candidate_by_column = self.candidate_by_column[list(fold_arrays)]
            for fit in fold_fits:
                column_indices = np.flatnonzero(np.isin(candidate_by_column, fit.candidate_ids))
                yield _FoldModel(
                    self.config.learner.fit(matrix, column_indices, rows.training_targets),
                    self.config,
                    values,
                    rows.validation_targets,
                    rows.group_rows,
                    fit.candidate_ids,
                    candidate_by_column,
                )

    def _split_rows(self, arrays: dict[int, EncodedArray], fold_id: int) -> _FoldRows:
        label, keys, cell_ids, *weights, margin = (
            arrays.get(~index) for index in range(len(ROLE_NAMES))
        )
        assert label is not None and keys is not None and cell_ids is not None  # noqa: PT018
        fit_targets, score_targets = (
            Targets(label.astype(float), keys, w, margin) for w in weights
        )
        order = keys.argsort()
        part_ids = cell_ids[order] // self.jackknife_group_count
        training_indices = fit_targets.sort_by_class(
            order[self.training_mask[fold_id][part_ids]], self.config.learner.class_count
        )
        validation_indices = order[part_ids == self.validation_part_ids[fold_id]]
        group_ids = cell_ids[validation_indices] % self.jackknife_group_count
        return _FoldRows(
            training_indices,
            fit_targets.take(training_indices),
            validation_indices,
            score_targets.take(validation_indices),
            [np.flatnonzero(group_ids == i) for i in range(self.jackknife_group_count)],
        )


def encode_columns(
    batches: PartitionedCollection[Batch], encoder: FeatureEncoder, folds: Folds, class_count: int
) -> PartitionedCollection[EncodedArray]:
    """Encode each partition as one array per column and per present role in `ROLE_NAMES`."""

    def encode_batch(batch: Batch) -> Pairs[EncodedArray]:
        roles = dict(batch.roles)
        roles["keys"], roles["cell"] = batch.keys, folds.assign_cells(batch).astype(np.uint16)
        if class_count:
            roles["label"] = batch.label.astype(np.uint16)
        # A view of a role would keep all of the batch's memory alive.
        yield from (
            (~index, roles[name].copy()) for index, name in enumerate(ROLE_NAMES) if name in roles
        )
        yield from enumerate(encoder.encode(batch.values))

    def encode_partition(pairs: Pairs[Batch]) -> Pairs[EncodedArray]:
        return _concatenate_by_key(
            chunk for _, batch in pairs for chunk in encode_batch(batch)
        ).items()

    return batches.transform(encode_partition)


class TreeScorer(FitScorer):
    """A `ShufflingScorer` that fits one model per subset and fold, in one job per call.

    Args:
        arrays: The cached result of `encode_columns`.
        row_count: The row count of ``arrays``, used to estimate the cost of a fit.
        encoder: The encoder that produced ``arrays``.
        candidate_by_column: The candidate of each stored column.
        folds: The training and validation parts of each fold.
        config: The learner and the metric.
        max_tasks: The maximum number of tasks that run the fits of one call.
    """

    def __init__(
        self,
        arrays: PartitionedCollection[EncodedArray],
        row_count: int,
        encoder: FeatureEncoder,
        candidate_by_column: Ints,
        folds: Folds,
        config: ScoringConfig,
        max_tasks: int,
    ) -> None:
        self._arrays = arrays
        self._row_count = row_count
        self.fold_count = folds.fold_count
        self._max_tasks = max_tasks
        self._worker = _Worker(
            config,
            encoder,
            candidate_by_column,
            folds.training_mask,
            folds.validation_part_ids,
            folds.jackknife_group_count,
        )

    def replace_learner(self, learner: TreeLearner) -> TreeScorer:
        """Return a scorer that shares the rows. ``learner`` must accept the same encoding."""
        scorer, config = copy(self), replace(self._worker.config, learner=learner)
        scorer._worker = replace(self._worker, config=config)
        return scorer

    def score_fits(self, fits: Sequence[Fit], has_jackknife: bool) -> Floats:
        evaluate_model = partial(_FoldModel.compute_scores, has_jackknife=has_jackknife)
        score_count = 1 + has_jackknife * self._worker.jackknife_group_count
        return self._evaluate_fits(fits, evaluate_model, score_count)

    def score_shuffled(self, subset: Subset) -> Floats:
        fits = self.list_fits([subset])
        return self._evaluate_fits(fits, _FoldModel.compute_shuffled_scores, 1 + len(subset)).T

    def _evaluate_fits(
        self, fits: Sequence[Fit], evaluate_model: Callable[[_FoldModel], Floats], score_count: int
    ) -> Floats:
        """Return fits x ``score_count`` scores, computed in one job."""
        worker = self._worker
        tasks = self._schedule_fits(
            sorted(_FitSpec(fit.fold_id, i, sorted(fit.subset)) for i, fit in enumerate(fits))
        )
        task_keys = [[*range(-len(ROLE_NAMES), 0), *worker.get_columns(task)] for task in tasks]

        def route_columns(pairs: Pairs[EncodedArray]) -> Pairs[dict[int, EncodedArray]]:
            if arrays := _concatenate_by_key(pairs):
                for task_id, keys in enumerate(task_keys):
                    yield task_id, {key: arrays[key] for key in keys if key in arrays}

        def run_task(task_id: int, chunks: Iterator[dict[int, EncodedArray]]) -> Pairs[Any]:
            arrays = _concatenate_by_key(pair for chunk in chunks for pair in chunk.items())
            for fit, fold_model in zip(
                tasks[task_id], worker.run(tasks[task_id], arrays), strict=True
            ):
                if fold_model is not None:
                    yield fit.fit_index, evaluate_model(fold_model)

        chunks = (
            self._arrays.select(set().union(*task_keys))
            .transform(route_columns)
            .group_by_key(len(tasks))
        )
        scores = np.full((len(fits), score_count), np.nan)
        for fit_index, fit_scores in chunks.flat_map(run_task).collect():
            scores[fit_index] = fit_scores
        return scores

    def _schedule_fits(self, fits: list[_FitSpec]) -> list[list[_FitSpec]]:
        """Split ``fits`` into tasks of similar cost: one per core, or more by `_WORK_PER_TASK`."""
        core_count, widths = self._arrays.core_count, np.bincount(self._worker.candidate_by_column)
        if len(fits) < 2 * core_count and len(fits) <= self._max_tasks:
            return [[fit] for fit in fits]
        learner = self._worker.config.learner
        costs = np.array(
            [estimate_work(learner, self._row_count, widths[f.candidate_ids].sum()) for f in fits]
        )
        task_count = min(
            core_count * max(costs.sum() // (core_count * _WORK_PER_TASK), 1), self._max_tasks
        )
        task_indices = (compute_midpoints(costs) * task_count // costs.sum()).astype(int)
        return [
            [fits[i] for i in np.flatnonzero(task_indices == task_index)]
            for task_index in np.unique(task_indices)
        ]


def estimate_work(learner: TreeLearner, row_count: int, column_count: int | np.integer) -> float:
    """Estimate the time of a fit, in rows x columns x trees. One takes about a nanosecond."""
    return float(row_count * learner.tree_count * (_OVERHEAD_COLUMN_COUNT + column_count))


def _concatenate_by_key(pairs: Pairs[EncodedArray]) -> dict[int, EncodedArray]:
    chunks_by_key: dict[int, list[EncodedArray]] = {}
    for key, chunk in pairs:
        chunks_by_key.setdefault(key, []).append(chunk)
    # Each list is freed once it is concatenated, so the rows are never in memory twice.
    items = ((key, chunks_by_key.pop(key)) for key in list(chunks_by_key))
    return {key: chunks[0] if len(chunks) == 1 else np.concatenate(chunks) for key, chunks in items}

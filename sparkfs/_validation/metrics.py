"""The metrics of Spark's evaluators, for many models at once, as states that merge with ``+``.

A metric reads one number for each model and row, which `Metric.input_kind` specifies:

- ``"ranking"``: any number that orders the rows as the raw prediction for class 1 does.
- ``"probability"``: the predicted probability of the row's own class.
- ``"prediction"``: the predicted class or value.
"""

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from sparkfs._core.arrays import Floats, Ints, resolve_weights
from sparkfs._core.jit import kernel
from sparkfs._core.log_buckets import count_log_bins, to_log_bins
from sparkfs._validation.deviance import MIN_MEAN, compute_unit_deviances

_CPU_CACHE_VALUE_COUNT = 1 << 17


@dataclass(frozen=True)
class Metric(ABC):
    """The metricName ``name``. Sum `compute_state` over batches, and pass the sum to `finalize`."""

    name: str
    input_kind: ClassVar[Literal["ranking", "probability", "prediction"]] = "prediction"

    @property
    def bytes_per_model(self) -> int:
        return 64

    @abstractmethod
    def compute_state(self, output: Floats, label: Floats, weights: Floats | None) -> Any:
        """Return a mergeable state. ``output`` is models x rows; the others are indexed by row."""

    def finalize(self, state: Any) -> Floats:
        """Return the metric of each model, or NaN where it has no finite value."""
        with np.errstate(divide="ignore", invalid="ignore"):
            scores = self._finalize(state)
        return np.where(np.isfinite(scores), scores, np.nan)

    def compute_score(
        self, output: Floats, label: Floats, weights: Floats | None, row_indices: Ints | None = None
    ) -> Floats:
        """Return the metric of each model on ``row_indices``, or on all rows if that is None."""
        if row_indices is not None:
            output, label = output[:, row_indices], label[row_indices]
            weights = None if weights is None else weights[row_indices]
        if not len(label):
            return np.full(len(output), np.nan)
        return self.finalize(self.compute_state(output, label, weights))

    def compute_jackknife_scores(
        self, output: Floats, label: Floats, weights: Floats | None, group_rows: Sequence[Ints]
    ) -> Floats:
        """Return one model's metric without each group. ``group_rows`` has their row indices."""
        states = {
            group_id: self.compute_state(
                output[:, rows], label[rows], None if weights is None else weights[rows]
            )
            for group_id, rows in enumerate(group_rows)
            if len(rows)
        }
        scores = np.full(len(group_rows), np.nan)
        for omitted_id in range(len(scores)):
            if other_states := [state for i, state in states.items() if i != omitted_id]:
                scores[omitted_id] = self.finalize(functools.reduce(operator.add, other_states))[0]
        return scores

    def _finalize(self, state: Any) -> Floats:
        return state[:, 0] / state[:, 1]


@dataclass(frozen=True)
class AreaUnderCurve(Metric):
    """areaUnderROC or areaUnderPR, by the trapezoid rule."""

    input_kind: ClassVar = "ranking"
    is_exact: bool = True
    """If false, the area comes from a histogram of about 8,000 bins, with an error of about 1e-6.

    The bins are narrowest around 0, so a ranking should be centered there.
    """

    precision: int = 7
    """The histogram's resolution, as in `to_log_bins`."""

    @property
    def bytes_per_model(self) -> int:
        return 16 * count_log_bins(self.precision)

    def reduce_precision(self) -> AreaUnderCurve:
        """Return a copy for many small sets of rows, with an error of about 2e-5."""
        return replace(self, precision=5)

    def compute_state(self, output: Floats, label: Floats, weights: Floats | None) -> _CurveState:
        # Single precision, because BLAS may round two equal rows differently.
        chunk = output.astype(np.float32), label, resolve_weights(weights, len(label))
        return _CurveState(None if self.is_exact else self.precision, [chunk]).compact()

    def compute_jackknife_scores(
        self, output: Floats, label: Floats, weights: Floats | None, group_rows: Sequence[Ints]
    ) -> Floats:
        """Sort the rows once, and omit a group by zeroing its weights. The areas are exact."""
        keys, scores = _compute_sorted_keys(output[0].astype(np.float32)), []
        for rows in group_rows:
            other_weights = resolve_weights(weights, len(label)).copy()
            other_weights[rows] = 0.0
            scores.append(_integrate_curve(keys, label, other_weights, self.name == "areaUnderROC"))
        return np.where(np.isfinite(scores), scores, np.nan)

    def _finalize(self, state: _CurveState) -> Floats:
        is_roc = self.name == "areaUnderROC"
        if self.is_exact:
            rankings, label, weights = state.concatenate_rows()
            return np.array(
                [
                    _integrate_curve(_compute_sorted_keys(ranking), label, weights, is_roc)
                    for ranking in rankings
                ]
            )
        # Each non-empty histogram cell is one weighted row, ranked by its bin.
        histograms = state.compute_histograms()
        cell_indices = np.flatnonzero(histograms.any(axis=0))
        label, bin_indices = np.divmod(
            cell_indices.astype(np.float32), count_log_bins(self.precision)
        )
        keys, label = _compute_sorted_keys(bin_indices), label.astype(float)
        return np.array(
            [
                _integrate_curve(keys, label, histogram.take(cell_indices), is_roc)
                for histogram in histograms
            ]
        )


@dataclass(frozen=True)
class _CurveState:
    """The state of `AreaUnderCurve`: raw rows, until their histogram would be smaller."""

    precision: int | None
    """None keeps all the rows."""

    chunks: list[tuple[np.ndarray, Floats, Floats]]
    """Each has the rankings (models x rows), the label and the weights."""

    histograms: Any = 0.0

    def __add__(self, other: _CurveState) -> _CurveState:
        chunks, histograms = self.chunks + other.chunks, self.histograms
        if np.ndim(other.histograms):
            histograms = histograms + other.histograms
        return _CurveState(self.precision, chunks, histograms).compact()

    def compact(self) -> _CurveState:
        row_count = sum(len(label) for _, label, _ in self.chunks)
        if self.precision is None or row_count < 4 * count_log_bins(self.precision):
            return self
        return _CurveState(self.precision, [], self.compute_histograms())

    def concatenate_rows(self) -> list[np.ndarray]:
        return [np.concatenate(chunks, axis=-1) for chunks in zip(*self.chunks, strict=True)]

    def compute_histograms(self) -> Floats:
        """Return models x cells: the bins of class 0, followed by those of class 1."""
        if not self.chunks or self.precision is None:
            return self.histograms
        rankings, label, weights = self.concatenate_rows()
        bin_count = count_log_bins(self.precision)
        class_offsets = bin_count * label.astype(np.intp)
        row_weights = None if (weights == 1).all() else weights
        chunk_size = _CPU_CACHE_VALUE_COUNT // len(label) + 1
        chunks = (
            rankings[start : start + chunk_size] for start in range(0, len(rankings), chunk_size)
        )
        bin_indices = (
            row for chunk in chunks for row in to_log_bins(chunk, self.precision) + class_offsets
        )
        return self.histograms + _sum_bin_weights(bin_indices, row_weights, 2 * bin_count)


@dataclass(frozen=True)
class LogLoss(Metric):
    input_kind: ClassVar = "probability"
    eps: float = 1e-15

    def compute_state(self, output: Floats, label: Floats, weights: Floats | None) -> Floats:
        return _compute_mean_state(-np.log(output.clip(self.eps, 1 - self.eps)), weights)


@dataclass(frozen=True)
class ClassMetric(Metric):
    """A metric of MulticlassClassificationEvaluator that counts correct predictions."""

    class_count: int = 2
    class_index: int = 0
    """The class that the ``...ByLabel`` metrics evaluate."""

    beta: float = 1.0

    @property
    def bytes_per_model(self) -> int:
        return 24 * self.class_count

    def compute_state(self, output: Floats, label: Floats, weights: Floats | None) -> Floats:
        """Return models x 3 x classes: weighted false positives, true positives and support."""
        class_count, predictions = self.class_count, output.astype(np.intp)
        cell_indices = predictions + class_count * (predictions == label)
        weight_sums = _sum_bin_weights(cell_indices, weights, 3 * class_count).reshape(
            -1, 3, class_count
        )
        weight_sums[:, 2] = np.bincount(label.astype(np.intp), weights, class_count)
        return weight_sums

    def _finalize(self, state: Floats) -> Floats:
        fp, tp, support = state.swapaxes(0, 1)
        total_weight = support.sum(axis=1, keepdims=True)
        base_name = self.name.lower().removeprefix("weighted").removesuffix("bylabel")
        beta = 1.0 if base_name == "f1" else self.beta
        f_measure = (1 + beta**2) * tp / (beta**2 * support + tp + fp)
        class_scores = {
            "hammingloss": 1 - tp / support,
            "precision": np.nan_to_num(tp / (tp + fp)),
            "falsepositiverate": fp / (total_weight - support),
            "f1": f_measure,
            "fmeasure": f_measure,
            # Recall is the true positive rate, and averages to accuracy.
        }.get(base_name, tp / support)
        if self.name.endswith("ByLabel"):
            return np.where(support > 0, class_scores, np.nan)[:, self.class_index]
        return np.where(support > 0, class_scores * support / total_weight, 0.0).sum(axis=1)


@dataclass(frozen=True)
class RegressionMetric(Metric):
    """rmse, mse, r2, mae or var."""

    is_through_origin: bool = False
    center: float = 0.0
    """A value in the label's range, subtracted to avoid cancellation in its variance."""

    def compute_state(self, output: Floats, label: Floats, weights: Floats | None) -> Floats:
        """Return models x 5: the weighted sums of ``losses``, 1, ``y``, ``y**2`` and ``errors``."""
        w, y = resolve_weights(weights, len(label)), label - self.center
        errors = output - (self.center if self.name == "var" else label)
        losses = np.abs(errors) if self.name == "mae" else errors**2
        label_sums = np.broadcast_to([w.sum(), w @ y, w @ y**2], (len(output), 3))
        return np.column_stack([losses @ w, label_sums, errors @ w])

    def _finalize(self, state: Floats) -> Floats:
        mean_loss, _, mean_y, mean_square, mean_error = (state / state[:, 1:2]).T
        if self.name == "var":
            return mean_loss - 2 * mean_error * mean_y + mean_y**2
        return self.convert_mean_loss(mean_loss, mean_y + self.center, mean_square - mean_y**2)

    def convert_mean_loss(self, loss: Floats, mean: Floats, variance: Floats) -> Floats:
        """Return the metric from the mean ``loss`` and the label's ``mean`` and ``variance``."""
        if self.name == "r2":
            baseline_loss = variance + mean**2 * self.is_through_origin
            return 1 - loss / np.where(baseline_loss > 0, baseline_loss, np.nan)
        return np.sqrt(loss) if self.name == "rmse" else loss


@dataclass(frozen=True)
class Deviance(Metric):
    power: float | None = 0.0
    """A variance power, as in `deviance.VARIANCE_POWERS`."""

    def compute_state(self, output: Floats, label: Floats, weights: Floats | None) -> Floats:
        return _compute_mean_state(compute_unit_deviances(label, output, self.power), weights)


class MeanBounds(NamedTuple):
    """The range to which a GLM's held-out means are clipped."""

    lower: float
    upper: float
    fallback: float
    """Replaces a mean that is NaN or at most `MIN_MEAN`: a margin outside the link's domain."""


@dataclass(frozen=True)
class BoundedMetric(Metric):
    """A metric of predictions, after they are clipped."""

    metric: Metric
    bounds: MeanBounds

    def compute_state(self, output: Floats, label: Floats, weights: Floats | None) -> Any:
        lower, upper, fallback = self.bounds
        clipped_output = np.where(output > MIN_MEAN, output.clip(lower, upper), fallback)
        return self.metric.compute_state(clipped_output, label, weights)

    def _finalize(self, state: Any) -> Floats:
        return self.metric.finalize(state)


def _compute_mean_state(losses: Floats, weights: Floats | None) -> Floats:
    w = resolve_weights(weights, losses.shape[1])
    return np.column_stack([losses @ w, np.full(len(losses), w.sum())])


def _sum_bin_weights(bin_indices: Iterable[Ints], weights: Floats | None, bin_count: int) -> Floats:
    """Return models x ``bin_count``: the weight in each bin. ``bin_indices`` is models x rows."""
    return np.array([np.bincount(row, weights, bin_count) for row in bin_indices], dtype=float)


def _compute_sorted_keys(ranking: np.ndarray) -> Ints:
    """Return sorted keys of a value's bits and then its row index, which is faster than argsort."""
    bits = (np.float32(0) - ranking).view(np.int32).astype(np.int64)
    return np.sort((bits ^ (bits >> 31 & 0x7FFFFFFF)) << 32 | np.arange(len(bits)))


@kernel
def _integrate_curve(keys: Ints, label: Floats, weights: Floats, is_roc: bool) -> float:
    """Return the area under a curve with one point after each run of equal rankings."""
    area = tp = fp = last_tp = last_fp = np.float64(0)
    last_precision = -1.0
    for i in range(len(keys)):
        row_index = keys[i] & 0xFFFFFFFF
        tp += weights[row_index] * label[row_index]
        fp += weights[row_index] * (1 - label[row_index])
        if tp + fp == 0 or (i + 1 < len(keys) and keys[i + 1] >> 32 == keys[i] >> 32):
            continue
        if is_roc:
            area += (fp - last_fp) * (tp + last_tp)
        else:
            precision = tp / (tp + fp)
            start_precision = precision if last_precision < 0 else last_precision
            area, last_precision = area + (tp - last_tp) * (precision + start_precision), precision
        last_tp, last_fp = tp, fp
    return area / (2 * tp * (fp if is_roc else 1.0))

"""writeReport: computes the statistics of a fitted selection, and writes one HTML page."""

import os
import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pyspark.ml import Estimator, Transformer
from pyspark.ml.evaluation import Evaluator
from pyspark.sql import DataFrame, SparkSession

from sparkfs._base.model import SelectorModel
from sparkfs._data.checks import check_batch_frame
from sparkfs._data.value_counts import LabelSummary, compute_missing_fractions
from sparkfs._estimators.spec import infer_label_type
from sparkfs._spark import paths
from sparkfs._spark.compat import is_connect
from sparkfs._spark.context import open_fit_context
from sparkfs._spark.filesystem import ConnectFileSystem, get_hadoop_file_system
from sparkfs._version import __version__
from sparkfs.report import page, pipeline_summary
from sparkfs.report.periods import Timeline
from sparkfs.report.replay import CandidateFrame, find_expanded_columns, replay_splits
from sparkfs.report.scored_model import ScoredModel, TunedModel, flatten_stages
from sparkfs.report.scoring import compute_holdout_scores
from sparkfs.report.shift import compare_splits


def writeReport(
    model: Transformer,
    path: str | os.PathLike[str],
    train: DataFrame | None = None,
    test: DataFrame | None = None,
    *,
    estimator: Estimator | TunedModel | None = None,
    evaluator: Evaluator | None = None,
) -> str:
    """Write an HTML page with the selected features, the reasons, and the holdout scores.

    Parameters
    ----------
    model
        A selector's Model, or a PipelineModel with at least one. Of a CrossValidatorModel or a
        TrainValidationSplitModel, ``bestModel`` is reported.
    path
        A file name that ends in ``.html``, or else a directory for ``report.html``. It may be any
        Hadoop URI. An existing page is replaced.
    train
        The training rows. They add the label distribution and the missing-value fractions.
    test
        Held-out rows. They add the scores of ``estimator`` on all candidates and on the selected
        features, and a comparison of each candidate with the training rows.
    estimator
        The model to score. A fitted tuner stands for its estimator with the best Params, and its
        evaluator. The default is the last selector's, or else a reference GBT.
    evaluator
        The metric. The default is the last selector's, or else one that suits the estimator.

    Returns
    -------
    str
        The path of the page.
    """
    stages = list(flatten_stages(model))
    _check_arguments(stages, train, test)
    scored_model = ScoredModel.from_stages(stages, estimator, evaluator)
    if test is None and scored_model and scored_model.is_explicit:
        raise ValueError("estimator and evaluator need rows to score, but test=None. Pass test.")
    spark = SparkSession.active() if train is None else train.sparkSession
    file = os.fspath(path)
    if not file.lower().endswith((".html", ".htm")):
        file = f"{(file or '.').rstrip('/')}/report.html"
    file = paths.validate_path(spark, file)
    data = compute_report_data(spark, stages, train, test, scored_model)
    _write_html(spark, file, page.render_page(data))
    return file


def compute_report_data(
    spark: SparkSession,
    stages: Sequence[Any],
    train: DataFrame | None,
    test: DataFrame | None,
    scored_model: ScoredModel | None = None,
    roles: Mapping[str, str] | None = None,
    is_unix_time: bool = False,
    use_cache: bool = True,
) -> page.ReportData:
    """Compute the content of the page. Without ``scored_model``, the reference GBT is scored.

    ``roles`` overrides the stages' label or time column. ``is_unix_time`` means that a numeric time
    is in seconds since 1970. With ``use_cache``, each of ``train`` and ``test`` is read only once.
    """
    models = [stage for stage in stages if isinstance(stage, SelectorModel)]
    decisions = pipeline_summary.merge_reports(models, find_expanded_columns(stages))
    versions = {"sparkfs": __version__, "Spark": spark.version, "Python": platform.python_version()}
    if train is None:
        return page.ReportData(models, decisions, run_info=versions)

    frames = {"Training": train} | ({} if test is None else {"Test": test})
    scored_model = None if test is None else scored_model
    splits = replay_splits(stages, frames, roles or {}, scored_model)
    roles = splits["Training"].roles
    if test is not None:
        if "label" not in roles:
            raise ValueError(
                "Scoring test requires a label column, but no stage's labelCol is a column of "
                "train. Set labelCol on the selector, or pass test=None."
            )
        splits["Training"].check_same_types(splits["Test"])

    with open_fit_context(spark, "Report") as context:
        if use_cache:
            splits = {split_name: split.cache(context) for split_name, split in splits.items()}
        frames = {split_name: split.named_frame for split_name, split in splits.items()}
        labels, timeline = {}, None
        if "label" in roles:
            label_type = scored_model.label_type if scored_model else infer_label_type(stages)
            for split_name, frame in frames.items():
                labels[split_name] = LabelSummary.from_frame(frame, roles["label"], label_type)
        if "time" in roles:
            timeline = Timeline.from_frames(frames, roles, is_unix_time)
        decisions["missing"] = _compute_missing_fractions(decisions, splits["Training"])
        data = page.ReportData(models, decisions, labels, run_info=versions, timeline=timeline)
        if test is None:
            return data
        scores = compute_holdout_scores(context, splits, data, scored_model)
        context.progress.report_status("comparing the test rows with the training rows")
        with context.progress.demote_statuses():
            shifts = compare_splits(splits, decisions, labels["Test"])
        return replace(data, scores=scores, shifts=shifts)


def _check_arguments(stages: list[Any], train: DataFrame | None, test: DataFrame | None) -> None:
    if not any(isinstance(stage, SelectorModel) for stage in stages):
        actual = ", ".join(type(stage).__name__ for stage in stages) or "an empty PipelineModel"
        raise TypeError(
            "writeReport needs a selector's Model, or a PipelineModel with one, but got "
            f"{actual}. Pass what fit returns."
        )
    for name, frame in {"train": train, "test": test}.items():
        if frame is not None:
            check_batch_frame(frame, name)
    if train is None and test is not None:
        raise ValueError("test needs train to fit the scored model, but train=None. Pass both.")


def _compute_missing_fractions(decisions: pd.DataFrame, split: CandidateFrame) -> pd.Series:
    """Return each candidate's missing fraction, reusing those that a QualityFilter computed."""
    known_fractions = decisions.get("missing", pd.Series(np.nan, decisions.index)).astype(float)
    if known_fractions.notna().all() or not split.widths:
        return known_fractions
    fractions = compute_missing_fractions(split.frame, list(split.widths.values()))
    return known_fractions.fillna(pd.Series(fractions, split.feature_names).groupby(level=0).max())


def _write_html(spark: SparkSession, file: str, html: str) -> None:
    """Write ``html`` to ``file``. On Connect, only Spark's writers can access a remote URI."""
    root, local_path = paths.split_root(file)
    if not is_connect(spark):
        get_hadoop_file_system(spark, file).write_text(file, html)
    elif "://" in root and not root.startswith("file:"):
        file_system = ConnectFileSystem(spark)
        for name in file_system.list_files(file):
            if not name or re.fullmatch(r"part-[\w-]+\.txt", name):  # An earlier report.
                file_system.delete(f"{file}/{name}")
        file_system.write_line(file, html)
    else:
        local_file = Path(local_path if root.startswith("file:") else file)
        local_file.parent.mkdir(parents=True, exist_ok=True)
        local_file.write_text(html, encoding="utf-8")

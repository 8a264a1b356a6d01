"""The command-line interface. A user error prints one message and sets the exit code to 1."""

import argparse
import json
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from py4j.protocol import Py4JError
from pyspark.errors import PySparkException
from tqdm.contrib.logging import logging_redirect_tqdm

from sparkfs._log import create_repetition_filter, format_lines, format_names, logger
from sparkfs._spark.compat import ignore_pandas_warning
from sparkfs._spark.settings import override_default
from sparkfs._version import __version__
from sparkfs.job import config, startup
from sparkfs.job.messages import find_secrets, format_error, redact_secrets
from sparkfs.job.session import open_session, read_job_file
lazy from sparkfs.job import commands
lazy from sparkfs.report import formatting, pipeline_summary

_EXAMPLES = """\
examples:
  sparkfs fit --input churn.csv --label churn --output selection
  sparkfs fit --input loans.csv --label bad --time issued --holdout 0.2 --top 20 --output best
  sparkfs fit --input loans.csv --label bad --time issued --holdout-from 2024-07-01 --output late
  sparkfs fit job.toml --overwrite
  sparkfs apply --model selection/model --input new.csv --output narrow.parquet
  sparkfs drift --model selection/model --input new.csv
  spark-submit --master yarn --files job.toml {submit} fit job.toml

`sparkfs fit --help` shows a job file. Paths may be any Hadoop URI (hdfs://, s3a://).
"""
_JOB_FILE_HELP = """\
Without a job file, the candidates are all other columns but dates, and AutoSelector selects the
smallest set that scores about as well as all of them. It never selects an id, and `apply` passes
ids and dates through. With --max-psi, a QualityFilter first drops drifting columns and ids.

A job file chains any selectors, and the keys of a stage are its Params. Without [[stages]], it runs
AutoSelector. The other options are keys in camel case, such as holdoutFrom for --holdout-from:

  [input]
  path = "churn.csv"
  label = "churn"
  id = "customer_id"
  exclude = ["*_date"]
  holdout = 0.2

  [output]
  path = "selection"

  [[stages]]
  type = "CorrelationFilter"
  threshold = 0.95

  [[stages]]
  type = "SequentialFeatureSelector"
  estimator = { type = "LogisticRegression", regParam = 0.01 }
  evaluator = { type = "BinaryClassificationEvaluator" }
"""
_INPUT_FLAGS = (
    *("where", "label", "id", "exclude", "keep", "group"),
    *("time", "time_format", "max_psi", "holdout", "holdout_from"),
)
_JOB_FLAGS = ("input", "table", "format", "option", "output", "top", "include", *_INPUT_FLAGS)
_MAX_PRINTED_FEATURES = 30
_DRIFT_EXIT_CODE = 3
_USER_ERRORS = (ValueError, TypeError, OSError, ImportError, PySparkException, Py4JError)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` (by default `sys.argv[1:]`) and return its exit code."""
    args = _create_parser().parse_args(argv)
    args.is_program = argv is None  # Otherwise the caller may reuse the JVM.
    secrets = find_secrets(os.environ, dict(args.conf), dict(args.option))
    with _log_to_stderr(secrets):
        try:
            return args.run(args, secrets) or 0
        except _USER_ERRORS as error:
            stack_trace = traceback.format_exc() if args.verbose else ""
            message = f"{stack_trace}sparkfs: error: {format_error(error)}"
            print(redact_secrets(message, secrets), file=sys.stderr)
            return 1


def _handle_fit(args: argparse.Namespace, secrets: list[str]) -> None:
    job = _create_job(args)
    job = replace(job, overwrite=job.overwrite or args.overwrite)
    secrets += find_secrets(job.spark, job.input.options)
    settings = job.spark | dict(args.conf)
    if args.is_program and startup.is_short_run(job.input, settings, job.stages):
        startup.prepare_for_short_run()
    with open_session(settings, args.verbose, bool(job.input.table), startup.preload_fit) as spark:
        report_data = commands.run_fit(spark, job)
    selected_features = pipeline_summary.get_selected_features(report_data.decisions)
    scores = report_data.scores
    print(f"Kept {len(selected_features)} of {len(report_data.decisions)} candidates:")
    lines = [f"  {name}: {reason}" for name, reason in selected_features["reason"].items()]
    print(format_lines(lines, _MAX_PRINTED_FEATURES), end="\n" * bool(lines))
    if not isinstance(scores, str):
        candidate_score, selected_score = (
            formatting.format_score(score, scores)
            for score in (scores.candidate_score, scores.selected_score)
        )
        print(
            f"Held-out {scores.metric} of {formatting.get_model_name(scores)}: {candidate_score} "
            f"with all candidates, {selected_score} with the selected features. "
            f"{formatting.format_conclusion(scores)}"
        )
    elif job.input.has_holdout:
        print(f"No held-out score. {scores}")


def _handle_apply(args: argparse.Namespace, secrets: list[str]) -> None:
    spec = _create_input(args)
    with (
        _open_model_session(args, spec) as spark,
        # Spark's default is INT96, which pyarrow reads as nanoseconds that overflow after 2262.
        override_default(spark, "spark.sql.parquet.outputTimestampType", "TIMESTAMP_MICROS"),
    ):
        commands.run_apply(spark, args.model, spec, args.output, args.output_format, args.overwrite)


def _handle_drift(args: argparse.Namespace, secrets: list[str]) -> int:
    spec = replace(_create_input(args), max_psi=args.max_psi)  # Validates the limit.
    with _open_model_session(args, spec) as spark:
        table = commands.run_drift(spark, args.model, spec)
    drifted_names = table["feature"][table["psi"] > args.max_psi].tolist()
    if args.json:
        features = table.to_dict("records")
        document = {"maxPsi": args.max_psi, "drifted": drifted_names, "features": features}
        print(json.dumps(document, indent=2, ensure_ascii=False))
    else:
        print(table.to_string(index=False, float_format="{:.4f}".format))
        summary = f"{len(drifted_names)} of {len(table)} features have a PSI above {args.max_psi:g}"
        print(f"{summary}: {format_names(drifted_names)}." if drifted_names else f"{summary}.")
    return _DRIFT_EXIT_CODE if drifted_names else 0


def _open_model_session(
    args: argparse.Namespace, spec: config.Input
) -> AbstractContextManager[Any]:
    """Open the session of a command that reads `spec` with a saved model."""
    settings = dict(args.conf)
    if args.is_program and startup.is_short_run(spec, settings):
        startup.prepare_for_short_run()
    return open_session(settings, args.verbose, bool(spec.table), startup.preload_apply)


def _create_input(args: argparse.Namespace) -> config.Input:
    """Create the Input of `args`. The values of a repeated --option key become a list."""
    values_by_key = {key: [value for k, value in args.option if k == key] for key, _ in args.option}
    options = {
        key: values[0] if len(values) == 1 else values for key, values in values_by_key.items()
    }
    return config.Input(args.input, args.table, args.format, options)


def _create_job(args: argparse.Namespace) -> config.Job:
    if args.job:
        for flag in (flag for flag in _JOB_FLAGS if getattr(args, flag) not in (None, [])):
            option = f"--{flag.replace('_', '-')}"
            raise ValueError(f"{option} cannot be combined with a job file. Set it in {args.job}.")
        return config.parse_job(read_job_file(args.job, dict(args.conf)), args.job)
    if not ((args.input or args.table) and args.label and args.output):
        raise ValueError("Specify a job file, or --input, --label and --output. See --help.")
    flag_values = {flag: getattr(args, flag) for flag in _INPUT_FLAGS}
    spec = replace(_create_input(args), include=args.include or None, **flag_values)
    return config.Job(spec, [], args.output, top=args.top)


def _create_parser() -> argparse.ArgumentParser:
    parser_kwargs: Any = {"formatter_class": argparse.RawDescriptionHelpFormatter}
    pair_kwargs: Any = {"action": "append", "type": _parse_key_value, "metavar": "KEY=VALUE"}
    pair_kwargs["default"] = []
    parser = argparse.ArgumentParser(
        prog="sparkfs",
        description="Feature selection on Apache Spark, from a raw file to a report.",
        epilog=_EXAMPLES.format(submit=Path(sys.prefix, "share", "sparkfs", "submit.py")),
        **parser_kwargs,
    )
    parser.add_argument("--version", action="version", version=f"sparkfs {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="{fit,apply,drift}")

    def add_command(name: str, handler: Any, summary: str, epilog: str | None = None) -> Any:
        subparser = subparsers.add_parser(
            name, help=summary, description=summary, epilog=epilog, **parser_kwargs
        )
        subparser.set_defaults(run=handler)
        add_flag = subparser.add_argument
        add_flag(
            "--input", metavar="PATH", help="a CSV, Parquet, ORC or JSON file, directory or pattern"
        )
        add_flag("--table", metavar="NAME", help="a table, instead of --input")
        add_flag("--format", help="the input's format, if its extension does not identify it")
        add_flag(
            "--option",
            **pair_kwargs,
            help="a reader option, such as decimal=, or skipRows=2 for CSV",
        )
        add_flag("--conf", **pair_kwargs, help="a Spark setting, such as spark.driver.memory=4g")
        if handler is not _handle_drift:
            add_flag("--overwrite", action="store_true", help="replace this command's old output")
        add_flag("--verbose", action="store_true", help="show Spark's log, and stack traces")
        return add_flag

    add_flag = add_command(
        "fit", _handle_fit, "select columns; write a model and a report", _JOB_FILE_HELP
    )
    add_flag("job", nargs="?", metavar="JOB.toml", help="a job file, instead of the input options")
    add_flag("--label", metavar="COL", help="the column to predict")
    list_kwargs = {"action": "extend", "nargs": "+", "default": [], "metavar": "COL"}
    add_flag("--include", **list_kwargs, help="the candidates (default: all columns except dates)")
    add_flag("--exclude", **list_kwargs, help="columns or patterns (*_id) that are not candidates")
    add_flag("--id", **list_kwargs, help="key columns: not candidates, but kept by apply")
    add_flag(
        "--keep", **list_kwargs, help="candidates that are always selected (every stage's keepCols)"
    )
    add_flag("--group", metavar="COL", help="the key of entities with several rows")
    add_flag("--time", metavar="COL", help="the time column: validate and test on later rows")
    add_flag("--time-format", metavar="FORMAT", help="the format of --time, such as %%y/%%m/%%d")
    add_flag(
        "--max-psi", type=float, metavar="X", help="drop columns whose PSI over --time is above X"
    )
    add_flag("--top", type=int, metavar="K", help="select the best K (AutoSelector's numFeatures)")
    add_flag("--holdout", type=float, metavar="FRACTION", help="the test set size, such as 0.2")
    add_flag(
        "--holdout-from", metavar="TIME", help="hold out the rows whose --time is TIME or later"
    )
    add_flag("--where", metavar="SQL", help="fit on the rows that match this predicate")
    add_flag(
        "--output", metavar="DIR", help="the directory for model, selection.json and report.html"
    )

    add_flag = add_command(
        "apply", _handle_apply, "write a table without the columns that a model drops"
    )
    add_flag("--model", required=True, metavar="DIR/model", help="a model written by fit")
    add_flag("--output", required=True, metavar="PATH", help="the output directory")
    formats = ["parquet", "orc", "json", "csv"]
    add_flag("--output-format", choices=formats, help="default: PATH's extension, or parquet")

    add_flag = add_command(
        "drift", _handle_drift, "compare a table's selected columns with the rows of the fit"
    )
    add_flag("--model", required=True, metavar="DIR/model", help="a model written by fit")
    limit_help = "exit with status 3 if a PSI is above X (default: %(default)s)"
    add_flag("--max-psi", type=float, default=0.25, metavar="X", help=limit_help)
    add_flag("--json", action="store_true", help="print JSON instead of a table")
    return parser


def _parse_key_value(text: str) -> tuple[str, str]:
    key, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError("expected KEY=VALUE")
    return key, value


@contextmanager
def _log_to_stderr(secrets: list[str]) -> Iterator[None]:
    class RedactingFormatter(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            return redact_secrets(super().format(record), secrets)

    handler = logging.StreamHandler()
    handler.setFormatter(RedactingFormatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    repetition_filter = create_repetition_filter()
    logger.addFilter(repetition_filter)
    previous_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with logging_redirect_tqdm([logger]), warnings.catch_warnings():
            # Selectors also log their warnings, which would otherwise appear twice.
            warnings.filterwarnings("ignore", category=UserWarning, module="sparkfs")
            ignore_pandas_warning()
            yield
    finally:
        logger.removeHandler(handler)
        logger.removeFilter(repetition_filter)
        logger.setLevel(previous_level)

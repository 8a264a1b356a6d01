"""Run the benchmarks: ``python -m benchmarks [SUITE ...] [--only REGEX]``."""

import argparse
import subprocess
import sys
import time
import warnings

from benchmarks import intake, quality_filter, scale_out, scoring, surface, targets, trees
from benchmarks.harness import Benchmark, open_session

SUITES = {
    "targets": ("local", targets.run_suite),
    "intake": ("local", intake.run_suite),
    "trees": ("local", trees.run_suite),
    "stages": ("local", quality_filter.run_suite),
    "scoring": ("cold", scoring.run_suite),
    "surface": ("local", surface.run_suite),
    "Connect": ("Connect", surface.time_remote_interfaces),
    "2 executors": ("2 executors", surface.time_remote_interfaces),
    "1 executor": ("1 executor", surface.time_executor_scaling),
    "scale-out": ("event log", scale_out.run_suite),
    "cold": ("cold", surface.time_first_fits),
}


def run_suite(suite, pattern):
    """Run the cases of ``suite`` that match the regex ``pattern``. Return whether all succeeded."""
    warnings.simplefilter("ignore")
    start, (environment, run_cases) = time.perf_counter(), SUITES[suite]
    with open_session(environment) as spark:
        run_cases(bench := Benchmark(spark, pattern, environment))
    failure_lines = "".join(f"\n  failed: {name}" for name in bench.failed_names)
    print(f"The suite {suite!r} took {time.perf_counter() - start:.0f} s.{failure_lines}")
    return not bench.failed_names


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("suites", nargs="*", help=f"any of {list(SUITES)} (default: all)")
parser.add_argument("--only", default="", help="run the cases whose name matches this regex")
args = parser.parse_args()
if unknown := set(args.suites) - SUITES.keys():
    parser.error(f"unknown suite {unknown.pop()!r}")

if len(args.suites) == 1:
    sys.exit(not run_suite(args.suites[0], args.only))
command = [sys.executable, "-m", "benchmarks", "--only", args.only]
sys.exit(max(subprocess.call([*command, suite]) != 0 for suite in args.suites or SUITES))

"""Runs the quality benchmark, and writes its tables into docs/selection-quality.md."""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pandas as pd

from benchmarks.peer_process import SINGLE_THREAD_ENV
from benchmarks.report import format_markdown
from benchmarks.selection import page
from benchmarks.selection.cases import HALVES
from benchmarks.selection.runner import run_half
from tests.servers import ENVIRONMENT


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.selection", description=__doc__)
    parser.add_argument(
        "--development",
        action="store_true",
        help="run only the development half, and print its results without writing the page",
    )
    os.environ.update(ENVIRONMENT | SINGLE_THREAD_ENV)
    if parser.parse_args().development:
        print(format_markdown(page.build_summary_table(run_half("development"))))
        return
    # A fit on a small table uses one core, so each half runs in a separate process and session.
    with ProcessPoolExecutor(len(HALVES), get_context("spawn")) as pool:
        page.write_page(pd.concat(pool.map(run_half, HALVES)))


if __name__ == "__main__":
    main()

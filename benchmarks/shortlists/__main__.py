"""Runs each method on each split that has no saved result, and scores the selections."""

import argparse
from itertools import product

from benchmarks.shortlists.methods import METHODS, get_result_path, run_method, score_result
from benchmarks.shortlists.tables import HALVES, SPLIT_COUNT, list_tables, load_split


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.shortlists", description=__doc__)
    parser.add_argument("--half", choices=HALVES, help="default: both")
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
    parser.add_argument("--tables", nargs="+", choices=list_tables())
    parser.add_argument("--refresh", action="store_true", help="replace saved results too")
    arguments = parser.parse_args()
    tables = arguments.tables or list_tables(arguments.half)
    if other_tables := sorted(set(tables) - set(list_tables(arguments.half))):
        parser.error(f"--tables {' '.join(other_tables)}: not in --half {arguments.half}")

    # Every method is compared with all columns.
    names = dict.fromkeys(["all", *arguments.methods])
    for table, split_index, name in product(tables, range(SPLIT_COUNT), names):
        if arguments.refresh or not get_result_path(name, table, split_index).exists():
            run_method(name, load_split(table, split_index))
            records = score_result(name, table, split_index)
            scores = ", ".join(f"{row['score']:.4f} ({row['column_count']})" for row in records)
            seconds = records[0]["seconds"]
            print(f"{table}, split {split_index}, {name}: {scores} in {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    main()

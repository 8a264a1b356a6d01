"""The table of methods, and their results: one JSON file per method, table and split."""

import json
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.peer_process import PEERS_VENV, send_request
from benchmarks.result_cache import write_atomically
from benchmarks.shortlists import lightgbm_peers, sparkfs_methods
from benchmarks.shortlists.scoring import compute_test_score
from benchmarks.shortlists.tables import CACHE_DIRECTORY
from benchmarks.workloads import ROOT

CATBOOST_VENV = ROOT / ".venv-catboost"
SIZES = (5, 10, 20, 40)
DEFAULT_SIZE = "default"
"""The key of the selection of a method that chooses its own size."""


class Method(NamedTuple):
    title: str
    select: Callable
    """``select(split, sizes)`` returns a dict from each size to column names."""

    chooses_size: bool = False
    """If true, the call is ``select(split)`` instead, and it returns column names."""


def select_randomly(split, sizes):
    ranking = np.random.default_rng(split.index).permutation(split.candidates).tolist()
    return {size: ranking[:size] for size in sizes}


def select_externally(venv, function_name, split, sizes):
    arguments = function_name, split.table, split.index, sizes
    ranking = send_request(venv, "benchmarks.shortlists.external_peers", *arguments)
    return {size: ranking[:size] for size in sizes}


METHODS = {
    "all": Method("All columns", lambda split: split.candidates, chooses_size=True),
    "auto": Method("AutoSelector", sparkfs_methods.select_automatically, chooses_size=True),
    "auto_top": Method("AutoSelector, numFeatures", sparkfs_methods.select_shortlists),
    "sparkfs_mrmr": Method("MRMRSelector", sparkfs_methods.select_by_mrmr),
    "gain": Method("LightGBM gain", lightgbm_peers.select_by_gain),
    "shap": Method("Elimination by SHAP", lightgbm_peers.select_by_shap),
    "rfe": Method("RFE", lightgbm_peers.select_by_rfe),
    "mrmr": Method("mrmr-selection", partial(select_externally, PEERS_VENV, "rank_by_mrmr")),
    "catboost": Method("CatBoost", partial(select_externally, CATBOOST_VENV, "rank_by_catboost")),
    "random": Method("Random", select_randomly),
    "rfecv": Method("RFECV", lightgbm_peers.select_by_rfecv, chooses_size=True),
}


def get_result_path(name, table, split_index):
    return CACHE_DIRECTORY / "results" / name / f"{table}-{split_index}.json"


def run_method(name, split):
    """Run method ``name``, and save its selections and seconds.

    The seconds of a method's first run include the startup of Spark or of a peer's process.
    """
    method, start = METHODS[name], time.perf_counter()
    if method.chooses_size:
        selections = {DEFAULT_SIZE: method.select(split)}
    else:
        selections = method.select(split, [size for size in SIZES if size < len(split.candidates)])
    result = {"seconds": time.perf_counter() - start, "selections": selections}
    with write_atomically(get_result_path(name, split.table, split.index)) as temporary_path:
        temporary_path.write_text(json.dumps(result))


def score_result(name, table, split_index):
    """Return one record per saved selection, with its test score. Return [] if none is saved."""
    if not (path := get_result_path(name, table, split_index)).exists():
        return []
    result = json.loads(path.read_text())
    case = {"method": name, "table": table, "split": split_index, "seconds": result["seconds"]}
    return [
        case
        | {
            "size": size if size == DEFAULT_SIZE else int(size),
            "column_count": len(columns),
            "score": compute_test_score(table, split_index, columns),
        }
        for size, columns in result["selections"].items()
    ]

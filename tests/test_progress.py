"""The progress line of a fit."""

import builtins
import re
import sys
import threading
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from sparkfs import AutoSelector, _progress
from sparkfs._spark.context import Progress
from tests.auto.tables import CANDIDATES, create_table
from tests.tables import to_spark


def test_auto_selector_draws_one_line_through_all_stages(spark, monkeypatch):
    report_status, texts, condition = Progress.report_status, [], threading.Condition()

    def record_texts(new_texts):
        for text in new_texts:
            with condition:
                texts.append(text)
                condition.notify()

    def report_and_wait(progress, status):
        report_status(progress, status)
        with condition:
            assert condition.wait_for(lambda: texts and texts[-1].endswith(status), timeout=60)

    monkeypatch.setattr(_progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(_progress, "_REFRESH_SECONDS", 0.05)
    monkeypatch.setattr(_progress, "_choose_renderer", lambda: record_texts)
    monkeypatch.setattr(Progress, "report_status", report_and_wait)
    AutoSelector(inputCols=CANDIDATES, holdoutFraction=0.2).fit(to_spark(spark, create_table()))
    assert all(text.startswith("AutoSelector [") for text in texts)
    assert any("rounds 1 to" in text for text in texts)
    step_texts = [text for text in texts if "removed" in text]
    assert step_texts
    assert not any("rounds" in text for text in step_texts)


def test_a_stream_gets_one_line_that_is_erased_and_nothing_from_a_short_fit(capsys, monkeypatch):
    monkeypatch.setattr(builtins, "__IPYTHON__", True, raising=False)
    monkeypatch.setattr(_progress, "DELAY_SECONDS", 3600)
    with _progress.show_progress("Fit"):
        pass
    assert capsys.readouterr() == ("", "")
    _progress._choose_renderer()(["first {n}", "second"])
    assert re.fullmatch(r"\r+first \{n\}\rsecond +\r +\r", capsys.readouterr().err)


@pytest.mark.slow
def test_a_notebook_gets_one_output_that_is_updated_and_erased(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=":")
    source = """
import threading
from sparkfs import _progress
_progress.DELAY_SECONDS, is_drawn = 0, threading.Event()
_progress.ProgressLine.iterate_texts = lambda *_: (is_drawn.set() or text for text in "ab")
with _progress.show_progress("Fit"):
    is_drawn.wait(60)
"""
    client = NotebookClient(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)]))
    messages, process_message = [], client.process_message
    client.process_message = lambda m, *args: messages.append(m) or process_message(m, *args)
    (output,) = client.execute().cells[0].outputs
    updates = [m["content"]["data"] for m in messages if m["msg_type"] == "update_display_data"]
    assert [data["text/plain"] for data in updates] == ["a", "b", ""]
    assert not any(output.data.values())

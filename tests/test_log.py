"""The filters and list formats of the job's log."""

import logging

from sparkfs._log import create_repetition_filter, format_lines


def test_the_repetition_filter_passes_each_message_and_each_topic_once():
    fields = [{"msg": text} for text in "aba"] + [{"msg": text, "topic": "t"} for text in "cd"]
    records = filter(create_repetition_filter(), map(logging.makeLogRecord, fields))
    assert [record.getMessage() for record in records] == ["a", "b", "c"]


def test_a_long_list_of_lines_is_shortened():
    assert format_lines(list("abc"), 3) == "a\nb\nc"
    assert format_lines(list("abcde"), 3) == "a\nb\nc\n... and 2 more."

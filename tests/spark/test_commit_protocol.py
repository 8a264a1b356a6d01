"""The invariants in docs/format.md, checked after every atomic change to an in-memory file system.

A kill runs no cleanup, so the state after a change is also the state after a kill at that step.
"""

import json
import random
import signal
import threading
import uuid
from contextlib import suppress
from types import SimpleNamespace

import pytest

from sparkfs._base import metadata, persistence
from sparkfs._spark import write_lock
from sparkfs.job.output import ApplyOutput, FitOutput
from tests.spark.memory_file_system import MemoryConnectFileSystem, MemoryHadoopFileSystem

PATH = "/out"


class Stage:
    """Each layout writes and reads a version whose files all contain its number."""

    file_system_class = MemoryHadoopFileSystem
    user_file = f"{PATH}/notes.txt"

    def open_directory(self, system):
        return persistence._StageDirectory(system, PATH, spark=system)

    def write_files(self, system, directory, number, check_lock):
        # Only odd versions have an evaluator, so that a stale one is detected.
        nested = ["estimator", "evaluator"][: 1 + number % 2]
        for name in nested:
            check_lock()
            system.write_line(f"{directory}/{name}/metadata", str(number))
        files = [f"{n}/{file}" for n in nested for file in system.list_files(f"{directory}/{n}")]
        document = {"sparkfsVersion": number, "nested": nested, "nestedFiles": files}
        check_lock()
        system.write_line(f"{directory}/metadata", json.dumps(document))

    def read_files(self, system, directory):
        if not (document := read_metadata(system, directory)):
            return None
        for name in document["nested"]:
            assert system.read_line(f"{directory}/{name}/metadata") == str(
                document["sparkfsVersion"]
            )
        return document["sparkfsVersion"]

    def write(self, system, number):
        directory = self.open_directory(system)
        directory.write(lambda path, check: self.write_files(system, path, number, check), True)

    def read(self, system):
        return self.open_directory(system).read(lambda path: self.read_files(system, path))


class ConnectStage(Stage):
    file_system_class = MemoryConnectFileSystem


class Fit(Stage):
    user_file = "/out.txt"

    def open_directory(self, system):
        return FitOutput(system, PATH)

    def write(self, system, number):
        directory = self.open_directory(system)
        directory.write_output(lambda path: self.write_files(system, path, number), overwrite=True)

    def write_files(self, system, directory, number):
        for name in (f"model/part-{uuid.uuid4()}", "model/columns.json", "selection.json"):
            system.write_text(f"{directory}/{name}", str(number))

    def read_files(self, system, directory):
        if not (files := system.list_files(f"{directory}/model")):
            return None
        first, second = (system.read_text(f"{directory}/model/{file}") for file in files)
        assert first == second == system.files.get(f"{PATH}/selection.json", first)
        return int(first)


class Apply(Fit):
    def open_directory(self, system):
        return ApplyOutput(system, PATH)

    def write_files(self, system, directory, number):
        for name in ("_SUCCESS", f"part-{uuid.uuid4()}", f"year={number}/part-{uuid.uuid4()}"):
            system.write_text(f"{directory}/{name}", str(number))

    def read(self, system):
        """Read as other programs do: the output is complete if it has `_SUCCESS`."""
        if (number := system.files.get(f"{PATH}/_SUCCESS")) is None:
            return None
        rows = [system.files[f"{PATH}/{f}"] for f in system.list_files(PATH) if f[0] != "_"]
        assert rows == [number, number]
        return int(number)


def read_metadata(system, directory):
    file = metadata.find_file(system, directory)
    return file and json.loads(system.read_text(f"{directory}/{file}"))


@pytest.fixture(params=[Stage, ConnectStage, Fit, Apply])
def layout(request, monkeypatch):
    """Patch `metadata` to accept an in-memory file system as the session."""
    monkeypatch.setattr(metadata, "get_file_system", lambda system, path: system)
    monkeypatch.setattr(metadata, "read_metadata", read_metadata)
    return request.param()


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """A fake clock in which each sleep advances by one lease and calls ``on_sleep``."""

    def sleep(seconds):
        clock.now += write_lock.LEASE_SECONDS
        clock.on_sleep()

    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now, sleep=sleep, on_sleep=lambda: None)
    monkeypatch.setattr(write_lock, "time", clock)
    return clock


def create_first_version(layout):
    files = {}
    layout.write(layout.file_system_class(files), 0)
    return files | {layout.user_file: "mine"}


def record_states(layout, files, number):
    """Write version ``number``, and return the file system after each change."""
    files, states = dict(files), []
    layout.write(layout.file_system_class(files, lambda: states.append(dict(files))), number)
    return states


def check_kills(layout, files, number, last_number, choose_states):
    """Kill the write of version ``number`` at every step, and write the next from each state."""
    states = record_states(layout, files, number)
    latest = layout.read(layout.file_system_class(files))
    for state in states:
        version = layout.read(layout.file_system_class(state))
        if version is None:
            assert latest is None or isinstance(layout, Apply)
        else:
            assert latest is None or version >= latest
            latest = version
        assert state.get(layout.user_file) == files.get(layout.user_file)
    assert version == number
    assert all(text == str(number) or text[0] in "{[m" for text in states[-1].values())
    assert not any("_sparkfs_replacing" in file for file in states[-1])
    if number < last_number:
        for state in choose_states(states):
            check_kills(layout, state, number + 1, last_number, choose_states)


def test_invariants_hold_after_a_kill_at_every_step_of_two_writes(layout):
    check_kills(layout, {}, 0, 1, list)


def test_invariants_hold_after_sampled_kills_in_three_overwrites(layout):
    generator = random.Random(0)
    check_kills(layout, create_first_version(layout), 1, 3, lambda s: generator.sample(s, 5))


@pytest.mark.slow
def test_invariants_hold_after_a_kill_at_every_step_of_three_overwrites(layout):
    check_kills(layout, create_first_version(layout), 1, 3, list)


def test_a_failed_write_finishes_the_move_of_a_killed_apply():
    def raise_disk_full(directory):
        raise OSError("No space left on device")

    layout, versions = Apply(), []
    for state in record_states(layout, create_first_version(layout), 1):
        system = MemoryHadoopFileSystem(state)
        with pytest.raises(OSError, match="No space"):
            layout.open_directory(system).write_output(raise_disk_full, overwrite=True)
        versions.append(layout.read(system))
    assert versions == sorted(versions)
    assert set(versions) == {0, 1}


def write_with_event(layout, files, step, event):
    """Write version 1, and call ``event`` after the change with index ``step``."""
    steps = iter(range(1000))
    layout.write(layout.file_system_class(files, lambda: next(steps) == step and event()), 1)


def test_a_second_writer_times_out_at_every_step(layout, clock):
    def run_second_writer():
        def renew_first_lease():
            files[lock.replace(".0.", f".{clock.now}.")] = ""

        (lock,), before = [file for file in files if file.endswith(".lock")], dict(files)
        clock.on_sleep = renew_first_lease
        with pytest.raises(TimeoutError, match="Another writer has held the lock"):
            layout.write(layout.file_system_class(files), 2)
        assert all(files.pop(file) == "" for file in files.keys() - before)
        assert files == before

    first = create_first_version(layout)
    # The last change releases the lock.
    for step in range(len(record_states(layout, first, 1)) - 1):
        files = dict(first)
        write_with_event(layout, files, step, run_second_writer)
        assert layout.read(layout.file_system_class(files)) == 1


def test_a_writer_that_lost_its_lease_does_not_corrupt_the_next_version(layout):
    def run_second_writer():
        layout.write(layout.file_system_class(files), 2)

    first = create_first_version(layout)
    for step in range(len(record_states(layout, first, 1))):
        files = dict(first)
        with suppress(TimeoutError):
            write_with_event(layout, files, step, run_second_writer)
        assert layout.read(layout.file_system_class(files)) == 2
        layout.write(layout.file_system_class(files), 3)
        assert layout.read(layout.file_system_class(files)) == 3


@pytest.mark.parametrize("layout", [Stage, ConnectStage, Fit], indirect=True)
def test_a_reader_gets_one_version_wherever_a_writer_advances_during_the_read(layout):
    def advance_writer():
        nonlocal index
        index = min(index + generator.choice([0, 0, 0, 1, 2, 10]), len(states) - 1)
        system.files = states[index]

    generator, versions = random.Random(0), set()
    states = record_states(layout, create_first_version(layout), 1)
    for start in [*range(len(states))] * 10:
        index, system = start, layout.file_system_class(states[start], on_read=advance_writer)
        version = layout.read(system)
        assert version >= layout.read(layout.file_system_class(states[start]))
        versions.add(version)
    assert versions == {0, 1}


def test_ctrl_c_at_every_step_finishes_or_rolls_back(layout):
    first, versions = create_first_version(layout), []
    for step in range(len(record_states(layout, first, 1))):
        files = dict(first)
        with pytest.raises(KeyboardInterrupt):
            write_with_event(layout, files, step, lambda: signal.raise_signal(signal.SIGINT))
        assert not any("_sparkfs_replacing" in file for file in files)
        versions.append(layout.read(layout.file_system_class(files)))
        assert versions[-1] == 1 or files == first
    assert set(versions) == {0, 1}


def test_an_interrupted_write_is_not_replaced_by_one_of_another_kind(layout):
    other = Apply() if type(layout) is Fit else Fit()
    rejection_count = 0
    for state in record_states(layout, {}, 0):
        if any(".commit/part-" in file for file in state):
            with pytest.raises(FileExistsError, match="interrupted write"):
                other.write(MemoryHadoopFileSystem(state), 1)
            rejection_count += 1
    assert rejection_count


def test_the_holder_renews_its_lease_in_the_background(monkeypatch):
    monkeypatch.setattr(write_lock, "LEASE_SECONDS", 0.005)
    files, renewed = {}, threading.Event()
    system = MemoryHadoopFileSystem(files)
    system.on_change = lambda: any(".3.lock" in file for file in [*files]) and renewed.set()
    with write_lock.acquire_lock(system, PATH):
        assert renewed.wait(timeout=60)
    assert not files

"""Errors arrive at their own step, whole, and leave the position alone."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import traceback

import pytest
from support import Function, eventually, flat, is_running, numbers, on_each_executor

import feedline as fl


class Fussy(Exception):
    def __init__(self, path, *, code):
        super().__init__(f"{path} failed with {code}")
        self.code, self.lock = code, threading.Lock()


def failing(error, at=701):
    def read_record(index):
        if index == at:
            raise error()
        return index

    return read_record


@on_each_executor
@pytest.mark.parametrize(
    "error",
    [
        lambda: KeyError("label"),
        lambda: FileNotFoundError(2, "No such file", "a.jpg"),
        lambda: Fussy("a.jpg", code=7),
    ],
)
def test_an_error_keeps_its_step_type_message_and_traceback(how, error):
    seen = []
    with fl.Loader(Function(1000, failing(error)), 2, **how) as loader:
        for _ in range(2):
            with pytest.raises(type(error()), match="while reading sample 701") as caught:
                for batch in loader:
                    seen += batch.tolist()
            assert seen == list(range(700))
            assert loader.state_dict()["position"] == 700
    assert str(caught.value) == str(error())
    assert getattr(caught.value, "code", 7) == 7
    assert "in read_record" in "".join(traceback.format_exception(caught.value))


@on_each_executor
def test_a_passing_fault_can_be_retried_on_the_same_iterator(how, tmp_path):
    path = tmp_path / "late"
    with fl.Loader(Function(9, lambda i: int(path.read_text()) if i == 4 else i), 2, **how) as data:
        batches = iter(data)
        first = flat([next(batches), next(batches)])
        with pytest.raises(FileNotFoundError):
            next(batches)
        path.write_text("4")
        assert first + flat(batches) == list(range(9))


def stop(*arguments):
    raise StopIteration


@pytest.mark.parametrize(
    "make",
    [
        lambda: fl.Loader(Function(4, stop), 2),
        lambda: fl.Loader(Function(4, stop), 2, workers=1),
        lambda: fl.Loader(Function(4, stop), 2, executor="thread"),
        lambda: fl.Loader(numbers(4).map(stop), 2),
        lambda: fl.Loader(numbers(4).map(stop, batched=True), 2),
        lambda: fl.Loader(numbers(4).random_map(stop), 2),
        lambda: fl.Loader(numbers(4).filter(stop), 2),
        lambda: fl.Loader(numbers(4), 2, collate=stop),
        lambda: fl.Loader(numbers(4), 2, batch_map=stop),
        lambda: fl.Loader(numbers(4), 2, order=stop),
        lambda: fl.Loader(numbers(4), 2, worker_init=stop),
        lambda: fl.Loader(type("Data", (Function,), {"set_epoch": stop})(4, int), 2),
    ],
)
def test_stop_iteration_in_user_code_is_an_error(make):
    with pytest.raises(RuntimeError, match="StopIteration was raised"), make() as loader:
        list(loader)


def test_a_map_error_names_the_function_and_the_sample():
    data = numbers(10).map(failing(ZeroDivisionError, at=3)).permute(0)
    with pytest.raises(ZeroDivisionError, match=r"map\(read_record\) on sample 3"):
        list(fl.Loader(data, 4, shuffle=True))


def test_an_index_error_in_user_code_does_not_end_iteration_over_a_dataset():
    with pytest.raises(IndexError, match="sample 2"):
        list(fl.source(Function(4, failing(IndexError, at=2))))


@on_each_executor
def test_a_collation_error_on_the_native_path_arrives_at_its_own_step(how):
    rows = fl.Ragged.from_list([[1] * (2 + (i == 701)) for i in range(1000)])
    with fl.Loader(fl.arrays(tokens=rows), 2, **how) as loader:
        with pytest.raises(ValueError, match=r"(?s)'tokens'.*step 350, of ids \[700, 701\]"):
            list(loader)
        assert loader.state_dict()["step"] == 350


def test_a_batch_that_cannot_leave_its_process_fails_at_its_own_step():
    data = Function(400, lambda i: threading.Lock() if i == 301 else None)
    with fl.Loader(data, 1, workers=1) as loader:
        with pytest.raises(TypeError, match="sending a batch"):
            list(loader)
        assert loader.state_dict()["step"] == 301


class Unloadable(Function):
    def __setstate__(self, state):
        raise LookupError("no licence")


def test_a_dataset_that_fails_to_load_in_a_worker_says_so():
    with pytest.raises(LookupError, match="(?s)no licence.*loading the dataset"):
        fl.Loader(Unloadable(4, int), 2, executor="process").peek()


def start(tmp_path, script):
    (tmp_path / "program.py").write_text(textwrap.dedent(script))
    return subprocess.Popen(
        [sys.executable, "-u", tmp_path / "program.py"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    )


HANGING = """
    import os, signal, time
    import feedline as fl

    # As in a terminal. A test run started in the background inherits an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def sample(index):
        if index == 3:
            print(os.getpid())
            time.sleep(600)
        return index

    loader = fl.Loader(fl.source(range(9)).map(sample), 1, workers=2, prefetch=0)
    try:
        list(loader)
    finally:
        print(loader.state_dict()["position"])
"""


def test_workers_end_when_the_parent_is_killed_and_leave_nothing(tmp_path):
    before = set(os.listdir("/dev/shm"))
    with start(tmp_path, HANGING) as parent:
        worker = int(parent.stdout.readline())
        assert set(os.listdir("/dev/shm")) <= before
        parent.kill()
        eventually(lambda: not is_running(worker))


def test_ctrl_c_gives_one_traceback_and_a_right_state(tmp_path):
    with start(tmp_path, HANGING) as parent:
        worker = int(parent.stdout.readline())
        os.killpg(parent.pid, signal.SIGINT)
        output, errors = parent.communicate(timeout=30)
    assert (output, errors.count("KeyboardInterrupt")) == ("3\n", 1)
    assert not is_running(worker)


@on_each_executor
def test_the_error_that_led_to_an_error_stays_in_its_traceback(how):
    def sample(index):
        try:
            return {}["missing.jpg"]
        except KeyError:
            raise ValueError("bad sample")

    with fl.Loader(Function(2, sample), 2, **how) as loader, pytest.raises(ValueError) as caught:
        list(loader)
    assert "KeyError: 'missing.jpg'" in "".join(traceback.format_exception(caught.value))

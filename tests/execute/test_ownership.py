"""No wait is endless, no worker outlives its program, and a batch has one owner."""

import contextlib
import itertools
import os
import re
import signal
import subprocess
import sys
import textwrap
import threading
import time

import numpy as np
import pytest
from clocks import script_hangs
from support import eventually, flat, is_running, numbers, on_each_executor, run_script

import feedline as fl


@pytest.mark.parametrize(
    ("hang", "stage"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGSTOP), "map"),
        (lambda: re.match("(a*)*b", "a" * 99), "filter"),
    ],
    ids=["stopped", "holding the GIL"],
)
def test_a_timeout_holds_while_large_records_are_sent_to_a_stuck_worker(
    hang, stage, tmp_path, monkeypatch
):
    script_hangs(monkeypatch, lambda marker: (tmp_path / "hangs").exists() and marker.sample == 20)

    def work(record):
        if record[0] == 20 and not (tmp_path / "mended").exists():
            (tmp_path / "hangs").touch()
            hang()
        return record if stage == "map" else True

    records = fl.stream(lambda: (np.full(100_000, n) for n in range(60)))
    data, seen = getattr(records, stage)(work).map(lambda record: record[0]), []
    with fl.Loader(data, 2, executor="process", workers=1, timeout=0.1) as loader:
        with pytest.raises(TimeoutError, match="timeout=0.1 s"):
            for batch in loader:
                seen += batch.tolist()
        (tmp_path / "hangs").unlink()
        (tmp_path / "mended").touch()
        assert len(seen) <= 20 and seen + flat(loader) == list(range(60))


def test_a_timeout_holds_for_a_worker_stopped_halfway_through_a_message(tmp_path, monkeypatch):
    script_hangs(monkeypatch, lambda marker: (tmp_path / "hangs").exists())

    def sabotage(worker):
        from feedline.execute.process.wire import Channel

        def half(channel, message):
            channel._socket.send((1000).to_bytes(8, "little") + b"half")
            (tmp_path / "hangs").touch()
            os.kill(os.getpid(), signal.SIGSTOP)

        if not (tmp_path / "stopped").exists():
            (tmp_path / "stopped").touch()
            Channel.send = half

    with fl.Loader(range(50), 4, workers=1, worker_init=sabotage, timeout=0.1) as loader:
        with pytest.raises(TimeoutError):
            loader.peek()
        (tmp_path / "hangs").unlink()
        assert flat(loader) == list(range(50))


def test_workers_end_when_their_parent_is_killed_whatever_they_are_doing(tmp_path):
    program = """
        import os, re, time, feedline as fl

        def report():
            os.write(1, b"%d\\n" % os.getpid())

        def hold_the_gil():
            report()
            re.match("(a*)*b", "a" * 99)

        class HangsWhileLoading:
            def __call__(self, index):
                return index

            def __reduce__(self):
                return hold_the_gil, ()

        def start(function):
            loader = fl.Loader(fl.source(range(2)).map(function), 1, workers=1, prefetch=1)
            loader.peek()
            return loader

        loaders = [
            start(lambda i: i and hold_the_gil() or 0),
            start(lambda i: i and (report() or time.sleep(999)) or 0),
            start(lambda i: i and report() or 0),
        ]
        if os.fork() == 0:  # This child keeps the workers' sockets open.
            os.read(0, 1)
            os._exit(0)
        start(HangsWhileLoading())
    """
    command, workers = [sys.executable, "-c", textwrap.dedent(program)], []
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        try:
            workers += (int(parent.stdout.readline()) for _ in range(4))
            assert len(set(workers)) == 4 and all(map(is_running, workers))
            parent.kill()
            eventually(lambda: not any(map(is_running, workers)))
        finally:
            parent.kill()
            for worker in filter(is_running, workers):
                os.kill(worker, signal.SIGKILL)


def test_workers_outlive_the_thread_that_started_them():
    with fl.Loader(numbers(40).map(lambda _: os.getpid()), 4, workers=1) as loader:
        pids = []
        thread = threading.Thread(target=lambda: pids.extend(flat(loader)))
        thread.start()
        thread.join()
        time.sleep(1.1)  # A worker checks on its parent twice a second.
        assert flat(loader) == pids and len(set(pids)) == 1 and loader.stats().restarts == 0


def test_after_a_fork_each_side_has_its_own_batches(tmp_path):
    program = """
        import os, numpy as np, feedline as fl

        def is_batch(batch, step):
            return (batch == np.arange(4 * step, 4 * step + 4)[:, None]).all()

        def fork(check):
            read, write = os.pipe()
            if (child := os.fork()) == 0:
                os.read(read, 1)
                os._exit(0 if check() else 1)
            return lambda: os.write(write, b"x") and os.waitpid(child, 0)[1]

        data = fl.arrays(np.arange(400)).map(lambda n: np.full(9000, n))
        with fl.Loader(data, 4, executor="process", workers=2) as loader:
            children = []
            for step, batch in enumerate(loader):
                assert is_batch(batch, step)
                if step in (0, 1, 30, 31, 70):
                    view = batch[:, 5:]
                    children.append(fork(lambda: is_batch(view, step)))
                    batch[:] = -1
                    del view
            kept = next(loader.steps(1))
            children.append(fork(lambda: is_batch(next(loader.steps(1)), 1)))
            kept_until_closed = next(loader.steps(1))
        children.append(fork(lambda: kept.fill(-1) or kept_until_closed.fill(-1) or True))
        print([finish() for finish in children], is_batch(kept, 0), is_batch(kept_until_closed, 1))
    """
    assert run_script(tmp_path, program).stdout == f"{[0] * 7} True True\n"


@on_each_executor
@pytest.mark.parametrize("kind", ["dataset", "stream", "steps"])
def test_threads_that_share_an_iterator_get_each_batch_once(kind, how):
    def slow(n):
        time.sleep(0.001 * (n % 50 == 0))
        return n

    data = fl.stream(lambda: range(3000)) if kind == "stream" else numbers(3000)
    shares, interval = [[], [], []], sys.getswitchinterval()

    def consume(share):
        for batch in batches:
            share.append(batch.tolist())
            time.sleep(0)

    with fl.Loader(data.map(slow), 3, **how) as loader, contextlib.ExitStack() as stack:
        stack.callback(sys.setswitchinterval, interval)
        sys.setswitchinterval(1e-5)
        batches = loader.steps(2000) if kind == "steps" else iter(loader)
        threads = [threading.Thread(target=consume, args=(share,)) for share in shares]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        epochs = 2 if kind == "steps" else 1
        assert (loader.epoch, loader.stats().batches) == (epochs, 1000 * epochs)
    expected = np.arange(3000).reshape(-1, 3).tolist() * epochs
    assert sorted(itertools.chain(*shares)) == sorted(expected)


def test_loaders_left_in_any_state_exit_quietly(tmp_path):
    program = """
        import itertools, os, numpy as np, torch, feedline as fl

        rows = fl.arrays(np.ones((64, 9000)))
        stream = fl.stream(itertools.count).filter(bool).map(np.array)
        left = []
        for data in rows, rows.map(abs), stream:
            for how in {}, {"timeout": 99}, {"executor": "thread", "workers": 2}:
                unstarted, loader = fl.Loader(data, 2, **how), fl.Loader(data, 2, **how)
                left += unstarted, loader, (batches := iter(loader)), next(batches)
        finished = fl.Loader(rows, 2, framework="torch")
        list(finished)
        batches = iter(fl.Loader(stream, 2, executor="process", workers=1))
        left += next(batches), batches, left
        os.left = left  # These are finalised after the package's modules have been cleared.
    """
    assert run_script(tmp_path, program).stderr == ""


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_a_daemon_thread_that_still_iterates_exits_quietly(tmp_path, executor):
    program = f"""
        import threading, time, numpy as np, feedline as fl

        def consume(started):
            data = fl.arrays(np.ones((64, 9000))).map(lambda row: time.sleep(0.01) or row)
            for _ in fl.Loader(data, 2, executor="{executor}", workers=1).steps():
                started.set()

        threading.Thread(target=consume, args=(started := threading.Event(),), daemon=True).start()
        started.wait()
    """
    assert run_script(tmp_path, program).stderr == ""

"""Runs go on, or stop with a clear cause, when workers die, code hangs or room is tight."""

import ctypes
import itertools
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import textwrap
import threading
import time
import warnings
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from clocks import script_hangs
from support import Function, assert_same, flat, is_running, on_each_executor, run_script

import feedline as fl


def once(path):
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


@pytest.mark.parametrize(
    ("end", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by signal 9"),
        (lambda: ctypes.string_at(0), "Segmentation fault"),
        (lambda: os._exit(3), "exited with code 3"),
    ],
)
def test_a_worker_lost_halfway_through_a_batch_changes_nothing(tmp_path, end, message):
    def sample(index):
        if index == 50 and once(tmp_path / "died"):
            end()
        return np.full(10_000, index + np.random.rand())

    # With more prefetch, a worker could reach that sample in the next epoch first.
    with fl.Loader(Function(100, sample), 4, workers=2, prefetch=20) as loader:
        with pytest.warns(UserWarning, match=f"{message}.* at sample 50") as warned:
            batches = list(loader)
        assert loader.stats().restarts == len(warned) == 1
    assert_same(batches, list(fl.Loader(Function(100, sample), 4, workers=0)))


def test_a_file_cut_short_under_a_worker_is_reported_as_changed_and_not_as_a_crash(tmp_path):
    np.save(path := tmp_path / "a.npy", np.ones((8, 4096)))

    def sabotage(worker):
        from feedline.common.mapped_files import Version

        # The file is cut after its rows are checked, and before they are copied.
        Version.is_still_there = lambda version: os.truncate(version.path, 0)

    with pytest.raises(RuntimeError, match=r"a\.npy has changed") as caught:
        fl.Loader(fl.read(path), 8, workers=1, worker_init=sabotage).peek()
    assert "was loading the dataset" in caught.value.__notes__[0]


def test_a_worker_killed_halfway_through_a_message(tmp_path):
    def sabotage(worker):
        from feedline.execute.process.wire import Channel

        def half(channel, message):
            channel._socket.send((1000).to_bytes(8, "little") + b"half")
            os.kill(os.getpid(), signal.SIGKILL)

        if once(tmp_path / "died"):
            Channel.send = half

    with (
        fl.Loader(range(50), 4, workers=1, worker_init=sabotage) as loader,
        pytest.warns(UserWarning, match="killed"),
    ):
        assert flat(loader) == list(range(50))


@pytest.mark.filterwarnings("ignore:Worker process")
@pytest.mark.parametrize("filtered", [False, True])
def test_a_sample_that_keeps_killing_workers_is_named_at_its_own_step(filtered):
    def poison(index):
        return ctypes.string_at(0) if index == 704 else index

    data = fl.stream(lambda: range(1, 1000)).filter(poison) if filtered else Function(1000, poison)
    seen = []
    with fl.Loader(data, 2, workers=2) as loader:
        with pytest.raises(RuntimeError, match=r"(?s)3 times at sample 70[34].*in poison"):
            for batch in loader:
                seen += batch.tolist()
        assert loader.state_dict()["position"] == len(seen) == (688 if filtered else 704)


@pytest.fixture
def release():
    """Ends the threads that a test left hanging."""
    yield (event := threading.Event())
    event.set()


def hang_at(monkeypatch, sample, folder):
    """Time passes only at that sample, from when the file "hangs" is made until "mended" is."""

    def is_hanging():
        return (folder / "hangs").exists() and not (folder / "mended").exists()

    script_hangs(monkeypatch, lambda marker: marker.sample == sample and is_hanging())


@on_each_executor
def test_a_hang_times_out_at_its_own_step_with_the_sample_and_the_stack(how, tmp_path, monkeypatch):
    hang_at(monkeypatch, 301, tmp_path)

    def waits_for_the_disk(index):
        while index == 301 and not (tmp_path / "mended").exists():
            (tmp_path / "hangs").touch()
            time.sleep(0.02)
        return index

    seen = []
    with fl.Loader(Function(400, waits_for_the_disk), 2, timeout=0.1, **how) as loader:
        with pytest.raises(TimeoutError, match=r"(?s)timeout=0.1.*sample 301.*waits_for_the_disk"):
            for batch in loader:
                seen += batch.tolist()
        (tmp_path / "mended").touch()
        assert len(seen) == 300 and seen + flat(loader) == list(range(400))


def test_a_hang_that_holds_the_gil_has_a_stack_too(tmp_path, monkeypatch):
    hang_at(monkeypatch, 0, tmp_path)

    def backtracks(index):
        (tmp_path / "hangs").touch()
        return re.match("(a*)*b", "a" * 99)

    with pytest.raises(TimeoutError, match=r"(?s)sample 0.*backtracks"):
        fl.Loader(Function(4, backtracks), 2, workers=1, timeout=0.1).peek()


@on_each_executor
def test_slow_progress_is_no_hang(how, monkeypatch):
    looked_at = set()

    def seconds(marker):  # Each sample takes most of the timeout, and all together far more.
        is_new = marker.sample >= 0 and marker.sample not in looked_at
        looked_at.add(marker.sample)
        return 0.015 * is_new

    script_hangs(monkeypatch, seconds)
    with fl.Loader(Function(12, lambda i: time.sleep(0.02) or i), 1, timeout=0.02, **how) as loader:
        assert flat(loader) == list(range(12))


@pytest.mark.parametrize("workers", [0, "auto"])
def test_a_stream_that_hangs_times_out(workers, release, monkeypatch):
    hangs = threading.Event()
    script_hangs(monkeypatch, lambda marker: hangs.is_set() and marker.sample < 0)

    def listens():
        yield from range(9)
        hangs.set()
        release.wait()

    with fl.Loader(fl.stream(listens), 2, timeout=0.1, workers=workers) as loader:
        with pytest.raises(TimeoutError, match=r"(?s)the stream.*listens"):
            list(loader)
        release.set()


@on_each_executor
def test_without_a_timeout_a_long_stall_warns_once(how, monkeypatch, tmp_path):
    monkeypatch.setattr("feedline.execute.watch.STALL_SECONDS", 0.1)
    warned, looks = [], itertools.count()

    def seconds(marker):
        if warned and next(looks) == 3:
            (tmp_path / "mended").touch()
        return marker.sample == 3 and (tmp_path / "hangs").exists()

    def dawdles(index):
        while index == 3 and not (tmp_path / "mended").exists():
            (tmp_path / "hangs").touch()
            time.sleep(0.01)
        return index

    script_hangs(monkeypatch, seconds)
    with fl.Loader(Function(6, dawdles), 2, **how) as loader, warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: warned.append(str(message))
        assert flat(loader) == list(range(6))
    assert len(warned) == 1 and re.search(r"(?s)timeout=.*sample 3.*dawdles", warned[0])


@pytest.mark.parametrize("ending", ["break", "raise KeyError", "sys.exit(0)"])
def test_leaving_without_close_is_prompt_and_quiet(tmp_path, ending):
    program = f"""
        import os, sys, time, feedline as fl

        def sample(index):
            time.sleep(1000 * (index > 0))
            return os.getpid()

        loaders = [fl.Loader(fl.source(range(9)).map(sample), 1, executor=kind, workers=2)
                   for kind in ("thread", "process")]
        for _, batch in zip(*loaders):
            print(batch[0], loaders[1].state_dict()["position"])
            {ending}
    """
    done = run_script(tmp_path, program, check=False)
    worker, position = map(int, done.stdout.split())
    assert position == 1 and not is_running(worker)
    assert done.stderr.count("Traceback") == ("raise" in ending) and (
        "raise" in ending or not done.stderr
    )


def test_large_batches_need_no_room_in_dev_shm(tmp_path):
    program = """
        import os, numpy as np, feedline as fl

        data = fl.source(range(40)).map(lambda i: np.full(10**7, i, np.uint8))
        kept = list(fl.Loader(data, 4, workers=2))
        assert [batch[:, -1].tolist() for batch in kept] == np.arange(40).reshape(10, 4).tolist()
        assert "/dev/shm" not in open("/proc/self/maps").read()
    """
    (tmp_path / "program.py").write_text(textwrap.dedent(program))
    shrink = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", shrink, "sh"]
    is_allowed = subprocess.run([*private, "true"], capture_output=True).returncode == 0
    subprocess.run([*private * is_allowed, sys.executable, tmp_path / "program.py"], check=True)


def test_5000_kept_batches_under_a_limit_of_256_descriptors(tmp_path):
    program = """
        import resource, numpy as np, feedline as fl

        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        kept = list(fl.Loader(fl.source(range(5000)).map(lambda i: np.full(5000, i)), 1, workers=2))
        assert len(kept) == 5000 and all((batch == i).all() for i, batch in enumerate(kept))
    """
    run_script(tmp_path, program)


def memory_of(pid, *keys):
    status = Path(f"/proc/{pid}/status").read_text()
    return sum(int(re.search(rf"{key}:\s+(\d+)", status)[1]) for key in keys) / 1024


def test_sizes_that_vary_a_thousandfold_keep_memory_bounded():
    def sample(index):
        return np.full(int(8000 * 1000 ** np.random.rand()), index % 256, np.uint8), os.getpid()

    peaks = []
    with fl.Loader(Function(1500, sample), 1, workers=1) as loader:
        for index, (values, pids) in enumerate(loader):
            assert values[0, 0] == values[0, -1] == index % 256
            peaks.append(memory_of(pids[0], "RssAnon", "RssShmem"))
    assert max(peaks) < 400 and max(peaks) < 1.5 * max(peaks[:500])


@pytest.mark.heavy
def test_a_parent_that_has_used_openmp_and_opencv_threads(tmp_path):
    program = """
        import cv2, numpy as np, torch, feedline as fl

        def heavy(index):
            blurred = cv2.GaussianBlur(np.ones((700, 700), np.float32), (31, 31), 0)
            return round(float(blurred[9, 9] + (torch.ones(300, 300) @ torch.ones(300, 300))[0, 0]))

        torch.set_num_threads(4), cv2.setNumThreads(4), heavy(0)
        loader = fl.Loader(fl.source(range(4)).map(heavy), 2, workers=1)
        assert [batch.tolist() for batch in loader] == [[301, 301]] * 2
    """
    run_script(tmp_path, program)


class Handles:
    def __init__(self, folder):
        self.table, self.archive = (
            h5py.File(folder / "a.h5")["x"],
            zipfile.ZipFile(folder / "a.zip"),
        )

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        return self.table[index], int(self.archive.read(str(index)))


def test_hdf5_and_zip_handles_give_the_right_data(tmp_path):
    with (
        h5py.File(tmp_path / "a.h5", "w") as file,
        zipfile.ZipFile(tmp_path / "a.zip", "w") as archive,
    ):
        file.create_dataset("x", data=np.arange(300), chunks=(7,), compression="gzip")
        for index in range(300):
            archive.writestr(str(index), str(index))

    def check(data):
        with fl.Loader(data, 8, shuffle=True, workers=2, with_info=True) as loader:
            assert all(a.tolist() == b.tolist() == info.ids.tolist() for (a, b), info in loader)
            return loader.stats().executor

    assert check(fl.source(factory=lambda: Handles(tmp_path))) == "process"
    with pytest.warns(UserWarning, match="Handles.table.*factory"):
        assert check(Handles(tmp_path)) == "inline"


def test_two_million_paths_do_not_creep():
    paths = [f"/data/class{i % 1000}/{i}.jpg" for i in range(2_000_000)]
    data = Function(len(paths), lambda i: (int(paths[i].rpartition("/")[2][:-4]), os.getpid()))
    with fl.Loader(data, 4096, shuffle=True, workers=1, with_info=True) as loader:
        sizes = []
        for (numbers, pids), info in loader.steps(200):
            assert (numbers == info.ids).all()
            sizes.append(memory_of(pids[0], "RssAnon"))
    assert sizes[-1] < sizes[10] + 10


def two_loaders():
    data = fl.source(range(60)).map(lambda i: i + np.random.rand())
    with fl.Loader(data, 4, workers=2, seed=1) as one, fl.Loader(data, 4, workers=2) as other:
        pairs = list(zip(one, other))
    assert_same(pairs, list(zip(*(fl.Loader(data, 4, workers=0, seed=seed) for seed in (1, 0)))))


def test_two_loaders_at_once_in_a_daemon_process():
    daemon = multiprocessing.get_context("spawn").Process(target=two_loaders, daemon=True)
    daemon.start()
    daemon.join()
    assert daemon.exitcode == 0


def test_classes_of_a_notebook(tmp_path):
    program = """
        from IPython.core.interactiveshell import InteractiveShell

        shell = InteractiveShell.instance()
        for cell in [
            "import feedline as fl; SCALE = 2",
            "class Data(list):\\n    def __getitem__(self, i): return i * SCALE",
            "loader = fl.Loader(Data('abcd'), 4, workers=2)",
            "assert loader.peek().tolist() == [0, 2, 4, 6]",
            "SCALE = 3; assert loader.peek().tolist() == [0, 3, 6, 9]",
        ]:
            shell.run_cell(cell).raise_error()
    """
    run_script(tmp_path, program, env={"IPYTHONDIR": str(tmp_path)})

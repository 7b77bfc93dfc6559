"""A delivered batch is the user's, and nothing piles up."""

import itertools
import os
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
from clocks import script_waits
from support import Function, assert_same, descriptors, on_each_executor, run_script

import feedline as fl
from feedline.execute.buffers import slab_at

WIDE = np.arange(400, dtype=np.float32)[:, None] + np.zeros(4096, np.float32)


def kilobytes(pid, key):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key))


def shared_bytes():
    """What the loaders of this process hold in shared memory."""
    links = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
    ours = [link for link in links if "memfd:feedline" in os.path.realpath(link)]
    return sum(os.stat(link).st_blocks * 512 for link in ours)


@on_each_executor
@pytest.mark.parametrize("data", [WIDE, Function(400, lambda i: np.full(4096, i, np.float32))])
def test_batches_kept_whole_or_through_a_view_never_change(how, data):
    holds = [lambda b: b, lambda b: b[::-1][::-1, 5:9], lambda b: np.asarray(memoryview(b))]
    with fl.Loader(data, 4, shuffle=True, with_info=True, **how) as loader:
        kept = [
            (holds[step % 3](batch), info.ids)
            for step, (batch, info) in enumerate(loader.steps(1000))
            if step % 5 == 0
        ]
    for view, ids in kept:
        assert (view == ids[:, None]).all()
        view[:] = -1
    assert WIDE.min() == 0


@on_each_executor
def test_keeping_more_batches_than_the_pool_holds_costs_no_descriptors(how):
    data = Function(3000, lambda i: np.full(8192, i, np.float32))
    with fl.Loader(data, 1, **how) as loader:
        loader.peek()
        before = descriptors()
        kept = list(loader)
        assert descriptors() == before
        assert shared_bytes() < 2000 * 32768
    assert [(batch.min(), batch.max()) for batch in kept] == [(i, i) for i in range(3000)]


@on_each_executor
def test_memory_and_descriptors_stay_level_over_ten_times_the_epochs(how):
    def after(epochs):
        for _ in range(epochs):
            for step, _ in enumerate(loader):
                if step == 70 and loader.epoch % 3 == 0:
                    break
        return descriptors(), kilobytes("self", "RssAnon") * 1024 + shared_bytes()

    with fl.Loader(WIDE, 4, shuffle=True, **how) as loader:
        (files, memory), (files_later, memory_later) = after(30), after(300)
    assert files_later == files
    assert memory_later - memory < 32 * 2**20  # 300 epochs deliver 1,800 MB


def test_a_quick_worker_takes_no_more_memory_for_large_batches_than_a_slow_one():
    size = 17 * 2**20

    def sample(index):
        time.sleep(0.05 * fl.worker_info().id)
        return np.full(size, index, np.uint8)

    with fl.Loader(Function(24, sample), 1, workers=2) as loader:
        assert [batch[0, -1] for batch in loader] == list(range(24))
        assert shared_bytes() < 6.5 * size


def test_buffers_that_were_used_inline_are_freed_once_workers_take_over(monkeypatch):
    script_waits(monkeypatch)

    def sample(index):
        return np.full(2**16, index % 256, np.uint8)

    with fl.Loader(Function(10**4, sample), 1) as loader:
        steps = loader.steps()
        slab = weakref.ref(slab_at(next(steps).ctypes.data)[1])
        next(True for _ in steps if loader.stats().workers)
        assert any(slab() is None for _ in itertools.islice(steps, 300))  # past that task's end


def test_workers_share_one_copy_of_arrays_and_their_slices():
    whole = np.ones((25_000, 1000), np.float32)
    parts = whole, whole[:20_000], whole[::-2]

    def sample(index):
        return sum(float(part.sum(dtype=np.float64)) for part in parts), os.getpid()

    with fl.Loader(Function(4, sample), 1, workers=2) as loader:
        sums, pids = zip(*loader)
        assert np.unique(sums).tolist() == [57_500_000]
        assert whole.nbytes <= shared_bytes() < 1.05 * whole.nbytes
        assert max(kilobytes(pid, "RssAnon") for pid in np.unique(pids)) * 1024 < whole.nbytes


def test_a_cache_is_shared_and_sparse_views_are_copied_without_their_gaps():
    column = np.arange(4_000_000).reshape(2000, 2000)[:, 7]
    cached = fl.source(Function(2000, lambda i: np.full(1000 + i % 2, i))).cache()
    data = fl.zip(column, cached).map(lambda pair: (pair[0], pair[1][-1]))
    with fl.Loader(data, 2000, workers=2) as loader:
        assert_same(loader.peek(), (column.copy(), np.arange(2000)))
        assert 16e6 < shared_bytes() < 17e6


@pytest.fixture
def saved(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(2_000_000).reshape(2000, 1000))
    return tmp_path / "x.npy"


def test_workers_map_a_memmap_from_its_file(saved):
    view = np.load(saved, mmap_mode="r")[1500:100:-3, 5:]
    with fl.Loader(view, 1, executor="process", workers=2, prefetch=0) as loader:
        assert_same(loader.peek(), np.array(view[:1]))
        assert shared_bytes() < 100_000
        assert np.array_equal(np.concatenate(list(loader)), view)


@pytest.mark.parametrize("change", ["replaced", "deleted", "written privately"])
def test_a_memmap_that_differs_from_its_path_is_copied_instead(saved, change):
    array = np.load(saved, mmap_mode="c" if change == "written privately" else "r")
    if change == "written privately":
        array[0] = -1
    else:
        saved.unlink()
    if change == "replaced":
        np.save(saved, np.zeros((2000, 1000), np.int64))
    with fl.Loader(array, 2, executor="process", workers=1) as loader:
        assert_same(loader.peek(), np.array(array[:2]))


def test_ten_billion_rows_start_and_resume_in_little_memory(tmp_path):
    script = """
        import numpy as np
        import feedline as fl
        data = np.broadcast_to(np.arange(8), (10**10, 8))
        loader = fl.Loader(data, 32, shuffle=True)
        next(iter(loader))
        loader.load_state_dict(loader.state_dict() | {"position": 10**10 - 40})
        assert [len(batch) for batch in loader] == [32, 8]
        print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
    """
    assert int(run_script(tmp_path, script).stdout) < 100_000

"""Workers change where batches are made, and nothing else."""

import gc
import os
import random
import threading
import time
import warnings

import numpy as np
import pytest
from clocks import script_waits, skip_time
from support import (
    Function,
    assert_same,
    descriptors,
    eventually,
    flat,
    is_running,
    numbers,
    on_each_executor,
    run_script,
)

import feedline as fl
from feedline.execute.protocol import Finished, Outcome
from feedline.execute.queue import OrderedQueue
from feedline.execute.tasks import Each


@pytest.fixture
def workers_pay(monkeypatch):
    script_waits(monkeypatch)


def places(batch, rng):
    return batch, os.getpid(), threading.get_ident()


def until_workers_take_over(loader):
    """The batches up to and some way past the first that another process made."""
    batches, from_workers = [], 0
    for batch, pid, _ in loader.steps():
        batches.append(batch)
        from_workers += pid != os.getpid()
        if from_workers == 20:
            break
    return batches


def test_batches_are_bit_identical_for_any_workers_and_prefetch():
    def sample(index):
        # BLAS splits so long a dot product over threads, and then rounds differently.
        long = np.random.random(50_000)
        return {"id": index, "drawn": [random.random(), long @ long], "rows": long[: index + 1]}

    def run(**how):
        collate = fl.Collate(pad_value=0)
        with fl.Loader(Function(30, sample), 4, shuffle=True, collate=collate, **how) as loader:
            return list(loader.steps(20))

    inline = run(workers=0)
    assert len({draw for batch in inline for draw in batch["drawn"].flat}) == 2 * 76
    for how in ({}, {"prefetch": 0}, {"workers": 1, "prefetch": 50}, {"workers": 3, "prefetch": 1}):
        assert_same(run(**how), inline)


@on_each_executor
def test_the_callers_generators_are_left_as_they_were(how):
    def own_draws(batches):
        random.seed(1)
        np.random.seed(1)
        return [(random.gauss(), np.random.normal()) for _ in batches]

    on_threads = how.get("executor") == "thread"
    data = numbers(9).map(int if on_threads else lambda x: random.gauss() + np.random.normal())
    with fl.Loader(data, 1, **how) as loader:
        assert own_draws(loader) == own_draws(range(9))


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.PCG64])
def test_any_one_draw_between_batches_is_kept(bits):
    # Every second normal number is a spare one, which moves nothing else in its generator.
    draws = [random.random, random.gauss, np.random.random, np.random.normal, int]

    def own_draws(batches):
        random.seed(1)
        np.random.set_bit_generator(bits(1))
        return [draws[step // 4]() for step, _ in enumerate(batches)], np.random.random()

    before = np.random.get_bit_generator()
    data = numbers(20).map(lambda x: random.gauss() + np.random.normal())
    try:
        assert own_draws(fl.Loader(data, 1, workers=0, prefetch=0)) == own_draws(range(20))
    finally:
        np.random.set_bit_generator(before)


@on_each_executor
def test_worker_init_runs_once_in_each_worker_and_worker_info_says_where(how):
    def init(worker_id):
        fl.worker_info().dataset.started.append(worker_id)

    def sample(index):
        info = fl.worker_info()
        inits = info.dataset.started.count(info.id)
        return inits, info.id, (info.executor, info.num_workers, info.rank, info.world_size)

    data = Function(60, sample)
    data.started = []
    with fl.Loader(data, 1, shard=(1, 3), worker_init=init, collate=list, **how) as loader:
        inits, ids, rest = map(set, zip(*(batch[0] for batch in loader.steps(50))))
    workers = how["workers"] or 1
    assert inits == {1} and ids <= set(range(workers))
    assert rest == {(how.get("executor", "inline"), workers, 1, 3)}
    assert fl.worker_info() is None


@pytest.mark.parametrize("prefetch", [0, 1, 7])
@pytest.mark.parametrize("executor", ["inline", "thread"])
def test_prefetch_bounds_what_is_made_ahead(executor, prefetch):
    made = []
    with fl.Loader(Function(300, made.append), 1, executor=executor, prefetch=prefetch) as loader:
        for delivered, _ in enumerate(loader, 1):
            if executor == "thread" and delivered == 1:
                eventually(lambda: len(made) == 1 + prefetch)
            assert len(made) <= delivered + prefetch


def test_workers_live_across_epochs_limit_their_threads_and_end_with_the_loader():
    def sample(index):
        import threadpoolctl

        return os.getpid(), max(lib["num_threads"] for lib in threadpoolctl.threadpool_info())

    gc.collect()
    before = descriptors()
    for end in (fl.Loader.close, id):
        loader = fl.Loader(Function(8, sample), 1, workers=2)
        pids, threads = map(set, zip(*((int(p[0]), int(t[0])) for p, t in loader.steps(40))))
        assert len(pids) == 2 and threads == {1} and all(map(is_running, pids))
        end(loader)
        del loader
        assert not any(map(is_running, pids)) and descriptors() == before


def test_auto_starts_inline_then_moves_slow_user_code_to_processes(workers_pay):
    data = numbers(500).random_map(lambda x, rng: x + rng.random() + np.random.random())
    with fl.Loader(data, 2, shuffle=True, batch_map=places) as loader:
        assert loader.peek()[1] == os.getpid()
        batches = until_workers_take_over(loader)
    assert_same(batches, list(fl.Loader(data, 2, shuffle=True, workers=0).steps(len(batches))))


def test_auto_never_puts_user_code_on_threads(workers_pay):
    with fl.Loader(np.ones((50, 9)), 8, batch_map=places) as loader:
        for _, pid, thread in loader.steps():
            if pid != os.getpid():
                break
            assert thread == threading.get_ident()


def test_auto_gives_the_same_batches_while_it_tries_threads_on_arrays(workers_pay):
    x = np.random.default_rng(0).random((2000, 500))
    with fl.Loader(x, 16, shuffle=True, with_info=True) as loader:
        for batch, info in loader.steps(2000):
            assert np.array_equal(batch, x[info.ids])
        assert loader.stats().executor == "thread"


def test_auto_stays_inline_if_a_fresh_process_would_give_other_data(monkeypatch, workers_pay):
    monkeypatch.setattr(np, "setting", 5, raising=False)
    with (
        fl.Loader(Function(500, read_setting), 2) as loader,
        pytest.raises(UserWarning, match="set that up in worker_init"),
    ):
        for batch in loader.steps():
            assert batch.tolist() == [5, 5]


def read_setting(index):
    return getattr(np, "setting", 0)


def test_auto_still_uses_workers_for_code_with_randomness_of_its_own(workers_pay):
    data = numbers(500).map(lambda x: np.random.default_rng().random())
    with fl.Loader(data, 2, batch_map=places) as loader:
        assert len(until_workers_take_over(loader)) > 20


class Locked(Function):
    def __init__(self):
        super().__init__(200, int)
        self.handles = {"main": threading.Lock()}


@pytest.mark.parametrize("workers", ["auto", 2])
def test_unpicklable_data_stays_inline_with_one_warning(workers, workers_pay):
    with pytest.warns(UserWarning, match=r"Locked.handles\['main'\] \(a lock\)") as caught:
        assert flat(fl.Loader(Locked(), 2, workers=workers)) == list(range(200))
    assert len(caught) == 1


def test_under_process_the_error_names_the_attribute():
    with pytest.raises(TypeError, match=r"Locked.handles\['main'\].*factory="):
        fl.Loader(fl.source(Locked()).map(int), 2, executor="process").peek()
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"<lambda> -> lock \(a lock\)"):
        fl.Loader(numbers(2).map(lambda x: lock and x), 2, executor="process").peek()


def test_a_script_needs_no_guard_and_gets_its_own_classes_back(tmp_path):
    script = """
        import dataclasses, os, sys
        import feedline as fl
        print("started")

        @dataclasses.dataclass
        class Sample:
            x: int
            def scaled(self):
                return self.x * scale

        class Data:
            def __len__(self): return 4
            def __getitem__(self, index): return Sample(index + (os.getpid() == parent))

        parent, scale = os.getpid(), 1
        batches = list(fl.Loader(Data(), 4, executor="process", workers=2))
        scale = 10
        assert type(batches[0]) is Sample
        print(batches[0].scaled(), {"torch", "tqdm", "jax"} & set(sys.modules))
    """
    done = run_script(tmp_path, script)
    assert (done.stdout, done.stderr) == ("started\n[ 0 10 20 30] set()\n", "")


def test_a_forked_child_neither_uses_nor_stops_the_parents_workers(tmp_path):
    script = """
        import os, sys
        import feedline as fl
        loader = fl.Loader(range(40), 4, workers=2)
        batches = iter(loader)
        next(batches)
        child = os.fork()
        assert [x for batch in batches for x in batch] == list(range(4, 40))
        if child == 0:
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0
        assert [x for batch in loader for x in batch] == list(range(40))
    """
    run_script(tmp_path, script)


def test_rows_that_turn_costly_mid_run_arrive_whole_and_in_order(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", time.perf_counter)

    def sample(index):
        if 2000 <= index < 2030:
            skip_time(0.03)
        return index

    for how in ({"workers": 0}, {"workers": 2}):
        with fl.Loader(Function(2100, sample), 1, **how) as loader:
            assert flat(loader) == list(range(2100))


class Lines:
    def __init__(self, path):
        self.path, self.file = path, None

    def __len__(self):
        return 500

    def __getitem__(self, index):
        if self.file is None:
            self.file = self.path.open(encoding="utf-8")
        self.file.seek(6 * index)
        return self.file.readline()


def test_a_handle_opened_on_first_use_is_opened_again_in_workers_and_an_open_one_refused(
    tmp_path, workers_pay
):
    lines = [f"é{index:03}\n" for index in range(500)]
    (tmp_path / "text").write_text("".join(lines), encoding="utf-8")
    data = Lines(tmp_path / "text")
    with fl.Loader(fl.concat(data), 1, batch_map=places) as loader:
        batches = until_workers_take_over(loader)
    assert batches == [[lines[step % 500]] for step in range(len(batches))]
    with data.file, pytest.raises(TypeError, match=r"Lines.file \(a TextIOWrapper\)"):
        fl.Loader(data, 2, executor="process").peek()


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_a_loader_in_a_cycle_with_its_owner_runs_and_is_collected(executor):
    class Owner:
        def __init__(self):
            self.loader = fl.Loader(range(4), 4, collate=self.collate, executor=executor)

        def collate(self, samples):
            return os.getpid()

    gc.collect()  # Earlier tests' loaders would otherwise end their threads during this one.
    threads = threading.active_count()
    (pid,) = Owner().loader

    def threads_have_ended():
        gc.collect()
        return threading.active_count() == threads

    eventually(threads_have_ended)
    assert pid == os.getpid() or not is_running(pid)


def test_a_dropped_cycle_closes_the_workers_handles_before_they_can_warn(request):
    gc.disable()
    request.addfinalizer(gc.enable)
    loader = fl.Loader(numbers(9).map(int), 2, workers=1)
    len(loader)
    gc.collect(0)  # The youngest generation, where the handles will be, is finalised first.
    loader.peek()
    cycle = [loader]
    cycle.append(cycle)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        del loader, cycle
        gc.collect()
    assert not warned


def test_a_scripts_cached_functions_properties_and_wrappers_reach_workers(tmp_path):
    script = """
        import functools
        import feedline as fl

        @functools.lru_cache(8)
        def triangle(n):
            return n and n + triangle(n - 1)

        class Data:
            @functools.cached_property
            def offset(self): return 100
            def __len__(self): return 4
            def __getitem__(self, index): return self.offset + triangle(index)

        class Wrapper:
            def __init__(self, data): self.data = data
            def __getattr__(self, name): return getattr(self.data, name)
            def __len__(self): return len(self.data)
            def __getitem__(self, index): return self.data[index]

        print(fl.Loader(Wrapper(Data()), 4, executor="process", workers=1).peek())
    """
    assert run_script(tmp_path, script).stdout == "[100 101 103 106]\n"


def test_all_workers_share_the_rest_of_a_task_that_has_become_costly():
    class Pool:
        workers = 3

        def submit(self, task):
            submitted.append(task.items)
            return Finished(Outcome(task.items[:1], load=5.0))

    submitted, queue = [], OrderedQueue(Pool())
    queue.submit(Each(None, list(range(10))))
    assert queue.take()[1].results == [0]
    assert submitted[1:] == [[1, 2, 3], [4, 5, 6], [7, 8, 9]]

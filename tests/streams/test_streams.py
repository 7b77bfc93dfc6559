"""What a stream delivers."""

import contextlib
import dataclasses
import gc
import itertools
import os
import random
import sqlite3
import threading
import time
import traceback

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, eventually, flat, lists, numbers, on_each_executor, run_script

import feedline as fl

LAST = st.sampled_from(["keep", "drop", "fill", "wrap"])


def counting(n, **options):
    return fl.stream(lambda: range(n), **options)


@given(
    st.integers(1, 30) | st.integers(100, 400),
    st.integers(1, 6),
    st.integers(1, 4),
    LAST,
    st.booleans(),
    st.data(),
)
def test_a_finite_stream_is_batched_like_the_same_indexable_data(
    n, size, world, last, filtered, data
):
    if last == "drop":
        n += size * world
    shard = data.draw(st.integers(0, world - 1)), world
    stream = counting(3 * n).filter(lambda x: x < n) if filtered else counting(n)

    def run(dataset):
        with fl.Loader(dataset, size, last=last, shard=shard, with_info=True) as loader:
            return [
                [
                    (batch.tolist(), info.valid.tolist(), info.epoch, info.step)
                    for batch, info in loader
                ]
                for _ in range(4)
            ]

    assert run(stream) == run(numbers(n))


@given(st.integers(1, 20), st.integers(1, 6), st.integers(1, 4), LAST, st.data())
def test_epoch_size_counts_steps_like_indexable_data_of_that_length(n, size, world, last, data):
    if last == "drop":
        n += size * world
    options = {
        "last": last,
        "shard": (data.draw(st.integers(0, world - 1)), world),
        "with_info": True,
    }

    def run(dataset):
        with fl.Loader(dataset, size, **options) as loader:
            return [
                (len(loader), info.valid.tolist(), info.epoch, info.is_new_epoch, info.epoch_detail)
                for _, info in loader.steps(12)
            ]

    assert run(fl.stream(itertools.count, epoch_size=n)) == run(numbers(n))


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        ("keep", [[[0, 1], [2]], [[3, 4], [0]], [[1, 2], [3]]]),
        ("drop", [[[0, 1]], [[2, 3]], [[4, 0]]]),
        ("wrap", [[[0, 1], [2, 3]], [[4, 0]], [[1, 2], [3, 4]]]),
    ],
)
def test_with_epoch_size_the_stream_goes_on_across_epochs_and_restarts(last, expected):
    loader = fl.Loader(counting(5, epoch_size=3), 2, last=last)
    assert [lists(loader) for _ in range(3)] == expected


@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 3), st.booleans())
def test_counted_epochs_are_consecutive_pieces_of_the_cycled_stream(n, size, world, parts):
    data = fl.stream(lambda *_: range(n), world if parts else None, size)
    for rank in range(world):
        with fl.Loader(data, 2, shard=(rank, world), valid="ok") as loader:
            for epoch in range(3):
                mine = range(rank, size, world)
                start = epoch * len(mine)
                rows = (
                    range(start, start + len(mine)) if parts else [epoch * size + p for p in mine]
                )
                assert [x for batch, ok in loader for x in batch[ok]] == [row % n for row in rows]


@on_each_executor
def test_set_epoch_changes_the_size_and_loses_nothing_that_was_prefetched(how):
    source = itertools.count()  # It cannot be read again.
    with fl.Loader(fl.stream(lambda: source, epoch_size=4).map(int), 2, **how) as loader:
        assert flat(loader) == [0, 1, 2, 3]
        assert next(iter(loader)).tolist() == [4, 5]
        loader.set_epoch(7, size=3)
        assert (len(loader), loader.peek().tolist()) == (2, [6, 7])
        loader.refresh()
        assert [flat(loader), flat(loader), loader.epoch] == [[6, 7, 8], [9, 10, 11], 9]


def test_an_abandoned_pass_starts_the_stream_again():
    loader = fl.Loader(counting(1000), 2)
    assert [lists(itertools.islice(loader, 2)) for _ in range(2)] == [[[0, 1], [2, 3]]] * 2
    assert loader.epoch == 1 and loader
    with pytest.raises(TypeError, match="epoch_size"):
        len(loader)


@given(st.integers(1, 120), st.integers(1, 50), st.integers(1, 9))
def test_the_window_permutes_each_run_of_records_whatever_the_batch_size(n, window, batch_size):
    order = flat(fl.Loader(counting(n, window=window), batch_size, shuffle=True))
    for start in range(0, n, window):
        assert sorted(order[start : start + window]) == list(range(start, min(start + window, n)))
    assert order == flat(fl.Loader(counting(n, window=window), n, shuffle=True, workers=0))


def test_shuffling_differs_by_seed_epoch_and_window():
    loaders = [fl.Loader(counting(40, window=20), 20, shuffle=True, seed=seed) for seed in (0, 1)]
    orders = [tuple(batch % 20) for loader in loaders for batch in loader.steps(4)]
    assert len(set(orders)) == 8


def test_parts_are_read_in_order_or_shuffled():
    stream = fl.stream(lambda part: [part] * len(part), parts=["a", "", "ccc", "bb"], window=1)
    assert list(stream) == ["a", "ccc", "ccc", "ccc", "bb", "bb"]
    loader = fl.Loader(stream, 6, shuffle=True)
    epochs = [tuple(batch) for batch in loader.steps(12)]
    assert len(set(epochs)) > 2 and {tuple(sorted(e)) for e in epochs} == {tuple(sorted(stream))}


@pytest.mark.parametrize("last", ["keep", "fill"])
def test_each_rank_reads_only_its_own_parts_and_ranks_stay_level(last):
    def run(rank):
        opened = []

        def read(part):
            opened.append(part)
            return range(100 * part, 100 * part + 3 + part)

        data = fl.stream(read, parts=5, epoch_size=13).random_map(lambda x, r: (x, r.random()))
        loader = fl.Loader(data, 2, shard=(rank, 3), last=last, valid="ok")
        steps = list(loader.steps(2 * len(loader)))
        assert opened[: len(own := range(rank, 5, 3))] == list(own) and len(steps) == 6
        return [np.concatenate([step[field][step[2]] for step in steps]) for field in (0, 1)]

    (first, draws), (second, more), (third, most) = map(run, range(3))
    assert first.tolist() == [0, 1, 2, 300, 301, 302, 303, 304, 305, 100]
    assert second.tolist() == [100, 101, 102, 103, 400, 401, 402, 403]
    assert third.tolist() == [200, 201, 202, 203, 204, 0, 1, 2]
    assert len({*draws, *more, *most}) == 26


def everything():
    return (
        fl.stream(lambda part: range(100 * part, 100 * part + 60), parts=3, window=16)
        .random_map(lambda x, rng: {"id": x, "n": int(rng.integers(4))})
        .flat_map(lambda row: [row["id"]] * row["n"])
        .map(lambda ids: ids + 1, batched=True)
        .filter(lambda x: x % 7)
        .random_map(lambda x, rng: (x, rng.random()))
    )


def test_the_order_and_draws_are_the_same_for_any_workers_and_batch_size():
    def run(batch_size, **how):
        with fl.Loader(everything(), batch_size, shuffle=True, **how) as loader:
            return [row for _ in range(2) for batch in loader for row in zip(*batch)]

    inline = run(5, workers=0)
    assert len(inline) == len({draw for _, draw in inline}) > 300
    for how in ({}, {"executor": "thread", "workers": 3}, {"workers": 2}, {"prefetch": 0}):
        assert run(5, **how) == inline
    assert run(64) == inline


def test_maps_before_and_after_a_filter_run_in_the_workers_and_reading_does_not():
    stream = fl.stream(lambda: [os.getpid()] * 50).map(lambda pid: (pid, os.getpid()))
    stream = stream.filter(bool).map(lambda pids: (*pids, os.getpid()))
    with fl.Loader(stream, 5, workers=2) as loader:
        read, before, after = map(set, zip(*(row for batch in loader for row in zip(*batch))))
    assert read == {os.getpid()} and not read & (before | after) and len(before | after) == 2


def test_auto_moves_a_streams_slow_maps_to_processes_and_loses_nothing():
    def slow(sample):
        time.sleep(0.001)
        sample["id"] *= 2  # in place, which must not happen twice
        return {**sample, "pid": os.getpid()}

    source = ({"id": index} for index in itertools.count())
    data = fl.stream(lambda: source).map(slow).filter(lambda sample: sample["id"] % 3)
    ids, from_workers = [], 0
    with fl.Loader(data, 4) as loader:
        for batch in loader.steps(10_000):
            ids += batch["id"].tolist()
            from_workers += batch["pid"][0] != os.getpid()
            if from_workers == 30:
                break
    assert from_workers == 30
    assert ids == [x for x in range(0, 4 * len(ids), 2) if x % 3][: len(ids)]


def test_records_of_a_scripts_own_classes_reach_workers_and_come_back(tmp_path):
    script = """
        import dataclasses
        import feedline as fl

        @dataclasses.dataclass
        class Record:
            x: int
            def scaled(self):
                return self.x * scale

        def read():
            yield from map(Record, range(4))

        scale = 1
        batches = list(fl.Loader(fl.stream(read).filter(bool), 2, workers=2))
        scale = 10
        print([type(batch) is Record and batch.scaled().tolist() for batch in batches])
    """
    assert run_script(tmp_path, script).stdout == "[[0, 10], [20, 30]]\n"


@pytest.mark.parametrize(("prefetch", "most"), [(2, 4 * 8), ("auto", 4 * 2000)])
def test_reading_runs_ahead_within_a_bound_on_one_thread(prefetch, most):
    made = []

    def read():
        with contextlib.closing(sqlite3.connect(":memory:")) as database:
            while True:
                made.append(database.execute("select 1").fetchone())
                yield len(made)

    with fl.Loader(fl.stream(read), 4, prefetch=prefetch) as loader:
        batches = iter(loader)
        next(batches)
        eventually(lambda: len(made) >= 4 * 4)
        for delivered in range(2, 3000):
            next(batches)
            assert len(made) <= 4 * delivered + most


def test_closing_or_dropping_the_loader_ends_the_generator_and_its_thread():
    ended = []

    def read():
        try:
            yield from itertools.count()
        finally:
            ended.append(True)

    gc.collect()  # Earlier tests' loaders would otherwise end their threads during this one.
    before = threading.active_count()
    for count, end in enumerate((fl.Loader.close, id), 1):
        loader = fl.Loader(fl.stream(read), 2)
        next(iter(loader))
        end(loader)
        del loader
        assert len(ended) == count and threading.active_count() == before


def test_the_next_pass_is_not_opened_until_it_is_asked_for():
    values = [1, 2, 3]
    with fl.Loader(fl.stream(lambda: list(values)), 2, executor="thread") as loader:
        assert flat(loader) == [1, 2, 3]
        time.sleep(0.05)
        values.append(4)
        assert flat(loader) == [1, 2, 3, 4]


@pytest.mark.parametrize("how", [{}, {"workers": 0}])
def test_a_generator_has_global_generators_of_its_own(how):
    def read():
        for _ in range(500):
            yield random.random() + np.random.random()

    def run(seed):
        np.random.seed(1)
        loader = fl.Loader(fl.stream(read), 5, seed=seed, **how)
        return zip(*((batch.tolist(), np.random.random()) for batch in loader.steps(200)))

    (batches, callers), (again, _), (other, _) = run(0), run(0), run(1)
    assert batches == again != other and len(np.unique(batches)) == 1000
    assert list(callers) == np.random.RandomState(1).random(200).tolist()


def test_a_generator_that_seeds_itself_gives_what_it_would_alone():
    def read():
        np.random.seed(3)
        return (np.random.random() for _ in range(3000))

    assert flat(fl.Loader(fl.stream(read), 7)) == list(read())


@on_each_executor
def test_ready_batches_pass_whole_even_from_a_reused_buffer(how):
    def read():
        buffer = np.zeros(3)
        for step in range(20):
            buffer[:] = step
            yield {"x": buffer, "name": str(step)}

    with fl.Loader(fl.stream(read), None, valid="ok", **how) as loader:
        expected = [
            {"x": np.full(3, float(s)), "name": str(s), "ok": np.ones(3, bool)} for s in range(20)
        ]
        assert_same(list(loader), expected)


def test_without_a_batch_size_collate_takes_lists_of_samples():
    groups = [[[1], [2, 3]], [[4]]]
    for data in (fl.stream(lambda: groups), groups):
        loader = fl.Loader(data, None, collate=fl.Collate(pad_value=0))
        assert lists(loader) == [[[1, 0], [2, 3]], [[4]]]


class Reiterable:
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.left = [self.epoch] * 3
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop()


def test_a_reiterable_object_is_a_stream_and_is_told_the_epoch():
    assert flat(fl.Loader(Reiterable(), 2).steps(4)) == [0, 0, 0, 1, 1, 1]


def test_a_one_shot_iterator_gives_one_epoch_and_then_an_error():
    loader = fl.Loader((x for x in range(5)), 2)
    assert flat(loader) == [0, 1, 2, 3, 4]
    with pytest.raises(RuntimeError, match="can be read only once"):
        list(loader)
    with pytest.raises(ValueError, match="gave no rows.*already spent"):
        list(fl.Loader(iter([]), 2))


def test_streams_iterate_cut_join_and_cache():
    endless = fl.stream(itertools.count).map(lambda x: 2 * x).filter(lambda x: x % 3)
    first = endless.select(slice(4))
    assert list(first) == flat(fl.Loader(first, 3)) == [2, 4, 8, 10]
    assert first.cache()[-1] == 10 and len(first.cache()) == 4
    assert flat(fl.Loader(fl.concat(first, numbers(2), counting(1)), 3)) == [2, 4, 8, 10, 0, 1, 0]
    assert list(fl.zip(first, counting(4))) == [(2, 0), (4, 1), (8, 2), (10, 3)]
    with pytest.raises(ValueError, match="shorter"):
        list(fl.Loader(fl.zip(first, counting(3)), 2))


def test_random_maps_inside_joined_streams_change_each_epoch():
    noisy = counting(3).random_map(lambda x, rng: rng.random())
    assert len(set(flat(fl.Loader(fl.concat(noisy, noisy), 6).steps(2)))) == 12
    with pytest.raises(ValueError, match="Call cache before"):
        fl.concat(noisy, noisy).cache()


@dataclasses.dataclass
class Breaks:
    at: int

    def __call__(self, x):
        if x == self.at:
            raise KeyError("label")
        return x + 1


@on_each_executor
@pytest.mark.parametrize("at", [500, 503])
@pytest.mark.parametrize("where", ["generator", "map", "filter"])
def test_an_error_keeps_its_step_type_and_traceback(how, where, at):
    data = {
        "generator": fl.stream(lambda: (Breaks(at)(x) - 1 for x in range(999))).map(int),
        "map": counting(999).map(Breaks(at)).map(lambda x: x - 1),
        "filter": counting(999).filter(Breaks(at)),
    }[where]
    seen = []
    with fl.Loader(data, 5, **how) as loader:
        for _ in range(2):
            with pytest.raises(KeyError, match=f"(after|sample) {at}") as caught:
                for batch in loader:
                    seen += batch.tolist()
            assert seen == list(range(500)) and loader.state_dict()["position"] == 500
    assert "in __call__" in "".join(traceback.format_exception(caught.value))


def test_an_interrupted_generator_does_not_pass_for_a_finished_one():
    interrupts = [KeyboardInterrupt()]

    def read():
        for x in range(9):
            if x == 5 and interrupts:
                raise interrupts.pop()
            yield x

    seen, loader = [], fl.Loader(fl.stream(read), 1, prefetch=0)
    with pytest.raises(KeyboardInterrupt):
        for batch in loader:
            seen += batch.tolist()
    assert seen + flat(loader) == list(range(9))


def stop(*arguments):
    raise StopIteration


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: fl.stream(iter([1])), TypeError, r"fl.stream\(read\) rather than"),
        (lambda: fl.stream(list, parts="a.txt"), TypeError, "count or a list"),
        (lambda: fl.stream(list, parts=[]), ValueError, "parts is empty"),
        (lambda: fl.stream(list, window=0), ValueError, "window must be at least 1"),
        (lambda: fl.stream(list, epoch_size=0), ValueError, "epoch_size must be at least 1"),
        (lambda: counting(3).select([0]), TypeError, "leading slice"),
        (lambda: fl.Loader({1, 2}, 1), TypeError, "no fixed order"),
        (lambda: fl.Loader(lambda: [1], 1), TypeError, "use fl.stream"),
        (lambda: fl.Loader(counting(3), 1, order=fl.Weighted([1])), ValueError, "indexable"),
        (lambda: fl.Loader(numbers(3), 1).set_epoch(0, size=2), ValueError, "applies to streams"),
        (lambda: fl.Loader(counting(3, epoch_size=2), 3, last="drop"), ValueError, "no batch"),
        (lambda: list(fl.Loader(counting(2), 3, last="drop")), ValueError, "no batch"),
        (lambda: list(fl.Loader(fl.stream(lambda: 5), 1)), TypeError, "not iterable"),
        (lambda: list(fl.Loader(fl.stream(stop), 1)), RuntimeError, "StopIteration"),
        (lambda: list(fl.Loader(counting(3).filter(stop), 1)), RuntimeError, "StopIteration"),
        (lambda: list(fl.Loader(counting(3).map(stop), 1)), RuntimeError, "StopIteration"),
        (lambda: list(fl.Loader(counting(1, epoch_size=5).filter(bool), 1)), ValueError, "no rows"),
    ],
)
def test_bad_streams_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_an_endless_stream_holds_level_memory(tmp_path):
    script = """
        import itertools
        import numpy as np
        import feedline as fl

        def after(steps):
            for _ in loader.steps(steps):
                pass
            return open("/proc/self/status").read().split("VmHWM:")[1].split()[0]

        rows = fl.stream(lambda: (np.full(256, i) for i in itertools.count()))
        loader = fl.Loader(rows.filter(len), 16, shuffle=True, executor="thread")
        print(after(2000), after(20_000))
    """
    early, late = map(int, run_script(tmp_path, script).stdout.split())
    assert late - early < 40_000  # kB; the later steps deliver 640 MB


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_generator_may_reuse_its_dict_or_buffer(shuffle):
    def read():
        record = {"x": np.zeros(1)}
        for index in range(200):
            record["x"][0] = index
            yield record if shuffle else dict(record)

    loader = fl.Loader(fl.stream(read), 8, shuffle=shuffle)
    assert sorted(x for batch in loader for x in batch["x"].flat) == list(range(200))


def test_a_map_that_changes_an_object_is_not_applied_twice():
    class Graph:
        def __init__(self, index):
            self.index, self.nodes = index, np.full(1, index)

    def change(graph):
        graph.index += 1
        graph.nodes += 1
        return graph.index + graph.nodes[0]

    data = fl.stream(lambda: map(Graph, itertools.count()), epoch_size=400).map(change)
    loader = fl.Loader(data, 4, workers=0)
    seen = [x for _ in range(5) for x in flat(itertools.islice(loader, 6))]
    assert seen == list(range(2, 242, 2))


def test_a_spent_iterator_is_noticed_inside_a_joined_stream_but_a_rewound_file_is_fine(tmp_path):
    loader = fl.Loader(fl.concat((x for x in range(2)), numbers(2)), 4)
    assert flat(loader) == [0, 1, 0, 1]
    with pytest.raises(RuntimeError, match="can be read only once"):
        list(loader)
    (tmp_path / "lines").write_text("a\nb\n")
    with (tmp_path / "lines").open() as file:
        lines = fl.stream(lambda: (file.seek(0), file)[1])
        assert list(fl.Loader(lines, 2).steps(2)) == [["a\n", "b\n"]] * 2


@pytest.mark.parametrize("filtered", [False, True])
def test_a_record_that_cannot_be_pickled_sends_auto_inline(filtered):
    records = fl.stream(lambda: ((x, x == 700 and threading.Lock()) for x in range(999)))
    data = (records.filter(len) if filtered else records).map(lambda record: record[0])
    with pytest.warns(UserWarning, match="cannot be sent"):
        assert flat(fl.Loader(data, 4, workers=2)) == list(range(999))
    with fl.Loader(data, 4, executor="process", workers=1) as loader:
        with pytest.raises(TypeError, match="cannot be sent" if filtered else r"records \[700,"):
            list(loader)
        assert filtered or loader.state_dict()["position"] == 700


def test_a_handle_tied_to_the_callers_thread_names_the_fix():
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        data = fl.stream(lambda: database.execute("select 1"))
        with pytest.raises(sqlite3.ProgrammingError, match="unless workers=0"):
            list(fl.Loader(data, 1))
        assert_same(list(fl.Loader(data, 1, workers=0)), [(np.array([1]),)])


def test_a_rank_whose_parts_give_no_rows_is_told_which():
    data = fl.stream(iter, [range(100), range(100, 200)], 16).filter(lambda x: x >= 100)
    assert len(list(fl.Loader(data, 2, shard=(1, 2)))) == 4
    with pytest.raises(ValueError, match=r"lane 0.*range\(0, 100\)"):
        list(fl.Loader(data, 2, shard=(0, 2)))

"""Data larger than its window: the order, the work and the memory."""

import collections
import os
import threading
import traceback

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from files import numbers_in, parquet, write
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import eventually, run_script

import feedline as fl
from feedline.formats.core.window import Window

BLOCK, BLOCKS = 50, 64
ROWS = BLOCK * BLOCKS


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "a.parquet", parquet({"id": range(ROWS)}, BLOCK))


@pytest.fixture
def decoded(monkeypatch):
    """The row groups that pyarrow is asked for."""
    asked, original = [], pq.ParquetFile.read_row_groups

    def counting(self, groups, *arguments, **options):
        asked.extend(groups)
        return original(self, groups, *arguments, **options)

    monkeypatch.setattr(pq.ParquetFile, "read_row_groups", counting)
    return asked


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=30)
@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=60).filter(any),
    st.integers(1, 80),
    st.integers(-3, 3).filter(bool),
)
def test_any_blocks_give_a_permutation(tmp_path, sizes, window, step):
    with pq.ParquetWriter(tmp_path / "a.parquet", pa.schema({"id": pa.int64()})) as writer:
        for start, size in zip(np.cumsum([0, *sizes]), sizes):
            writer.write_table(pa.table({"id": np.arange(start, start + size)}))
    data, ids = fl.read(tmp_path, window=window), list(range(sum(sizes)))
    assert sorted(numbers_in(fl.Loader(data, 7, shuffle=True), "id")) == ids
    cut = data.select(slice(None, None, step))
    assert sorted(numbers_in(fl.Loader(cut, 7, shuffle=True), "id")) == sorted(ids[::step])


def test_the_shuffle_mixes_a_window_and_changes_every_epoch(path):
    loader = fl.Loader(fl.read(path, window=8 * BLOCK), 64, shuffle=True)
    epochs = np.array([numbers_in(loader, "id") for _ in range(60)])
    assert all(len(set(batch // BLOCK)) >= 8 for batch in epochs[0].reshape(-1, 64))
    assert (np.abs(np.diff(epochs[:, ::8])) == 1).mean() < 0.06
    places = np.argsort(epochs).mean(axis=0)
    assert np.abs(places / ROWS - 0.5).max() < 0.2


@pytest.mark.parametrize("how", [{"workers": 0}, {"executor": "thread", "workers": 3}], ids=str)
@pytest.mark.parametrize(
    "change",
    [
        lambda data: data,
        lambda data: data.map(dict),
        lambda data: data.filter(lambda row: row["id"] % 3),
        lambda data: data.flat_map(lambda row: [row, row]),
        lambda data: data.random_split([0.7, 0.3])[0],
        lambda data: data.select(slice(100, None, 2)),
        lambda data: fl.concat(data, fl.arrays(id=np.arange(500))),
    ],
)
def test_each_block_is_decoded_about_once(path, decoded, how, change):
    data = change(fl.read(path, window=8 * BLOCK))
    decoded.clear()
    # It reads into one more epoch as far as time allows, which counts for little over four.
    with fl.Loader(data, 16, shuffle=True, prefetch=8, **how) as loader:
        epochs = [sorted(numbers_in(loader, "id")) for _ in range(4)]
    assert len(decoded) <= 1.2 * 4 * BLOCKS
    assert epochs == [sorted(row["id"] for row in data)] * 4


def test_worker_processes_share_what_they_decode(path, tmp_path):
    class CountsDecoding:
        """Blocks are read ahead before any call, so it starts counting as a worker loads it."""

        def __getstate__(self):
            return True

        def __setstate__(self, _):
            original = pq.ParquetFile.read_row_groups

            def counting(self, groups, *arguments, **options):
                with open(tmp_path / "log", "a") as log:
                    log.write("x" * len(groups))
                return original(self, groups, *arguments, **options)

            pq.ParquetFile.read_row_groups = counting

        def __call__(self, worker):
            pass

    data = fl.read(path, window=8 * BLOCK)
    options = {"workers": 3, "prefetch": 6, "worker_init": CountsDecoding()}
    with fl.Loader(data, 16, shuffle=True, **options) as loader:
        assert numbers_in(loader, "id") == numbers_in(fl.Loader(data, 16, shuffle=True), "id")
    assert BLOCKS <= os.path.getsize(tmp_path / "log") <= 1.3 * BLOCKS


def test_no_worker_frees_a_block_that_another_still_reads(path):
    options = {"shuffle": True, "workers": 2, "executor": "process", "with_info": True}
    with fl.Loader(fl.read(path, window=4 * BLOCK), 10, **options) as loader:
        for batch, info in loader.steps(ROWS):
            assert batch["id"].tolist() == info.ids.tolist()


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_each_rank_decodes_its_share_and_steps_stay_the_same(path, decoded, ranks):
    whole = fl.Loader(fl.read(path, window=8 * BLOCK), 32, shuffle=True)
    expected, steps = [sorted(batch["id"]) for batch in whole], collections.defaultdict(list)
    whole.close()
    for rank in range(ranks):
        decoded.clear()
        data = fl.read(path, window=8 * BLOCK)
        loader = fl.Loader(data, 32 // ranks, shuffle=True, shard=(rank, ranks), workers=0)
        for step, batch in enumerate(loader):
            steps[step] += batch["id"].tolist()
        assert len(decoded) <= 1.25 * BLOCKS / ranks
    assert list(map(sorted, steps.values())) == expected


def test_resuming_decodes_only_a_window(path, decoded):
    loader = fl.Loader(fl.read(path, window=8 * BLOCK), 16, shuffle=True, workers=0)
    list(loader.steps(150))
    resumed = fl.Loader(fl.read(path, window=8 * BLOCK), 16, shuffle=True, workers=0)
    resumed.load_state_dict(loader.state_dict())
    decoded.clear()
    assert len(resumed.peek()["id"]) == 16 and len(decoded) == 8
    with pytest.raises(ValueError, match="8 at a time.*4 at a time"):
        fl.Loader(fl.read(path, window=4 * BLOCK), 16, shuffle=True).load_state_dict(
            loader.state_dict()
        )


def test_a_split_has_the_same_members_whatever_the_window(path):
    small, large = (fl.read(path, window=w).random_split([0.9, 0.1])[1] for w in (BLOCK, None))
    assert [row["id"] for row in small] == sorted(row["id"] for row in large)


def test_a_fixed_permutation_keeps_to_blocks(path, decoded):
    data = fl.read(path, window=8 * BLOCK).permute(1)
    assert sorted(numbers_in(fl.Loader(data, 16, shuffle=True, workers=0), "id")) == list(
        range(ROWS)
    )
    assert len(decoded) <= 2 * BLOCKS


def test_scattered_reads_warn_and_are_right(path):
    data, ids = fl.read(path, window=2 * BLOCK), np.arange(ROWS)[::-37]
    with pytest.warns(UserWarning, match="decoding a whole block"):
        assert numbers_in(fl.Loader(data.select(ids), 50), "id") == ids.tolist()
    with pytest.warns(UserWarning, match="decoding a whole block"):
        assert numbers_in(fl.Loader(data, 50, order=lambda *_: ids), "id") == ids.tolist()


@pytest.mark.parametrize("workers", [0, 2])
def test_memory_is_level_at_ten_times_the_data(tmp_path, workers):
    table = pa.table(
        {"x": pa.FixedSizeListArray.from_arrays(np.arange(2**22, dtype=np.float64), 512)}
    )
    pq.write_table(table, tmp_path / "0.parquet", 128, use_dictionary=False)
    for copy in range(1, 10):
        os.link(tmp_path / "0.parquet", tmp_path / f"{copy}.parquet")
    program = """
        import contextlib, glob, os, sys, feedline as fl

        def megabytes(rows):
            kept = 0
            for path in glob.glob("/proc/self/fd/*"):
                with contextlib.suppress(FileNotFoundError):  # Other threads close files.
                    kept += os.stat(path).st_blocks / 2 * ("memfd" in os.readlink(path))
            status = open("/proc/self/status").read()
            return (kept + int(status.split("RssAnon:")[1].split()[0])) / 1024

        for path in ("0.parquet", "*.parquet"):
            data, workers = fl.read(path, window=1024), int(sys.argv[1])
            with fl.Loader(data, 256, shuffle=True, collate=megabytes, workers=workers) as loader:
                print(max(loader))
    """
    small, large = map(float, run_script(tmp_path, program, workers).stdout.split())
    assert large < small + 60  # Arrow's allocator wanders by half that. The data grows by 290 MB.


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda data: data,
        lambda data: fl.concat(data.select(slice(1600)), data.select(slice(1600, None))),
        lambda data: fl.mix({"a": data}),
    ],
)
def test_blocks_are_decoded_before_their_steps_across_an_epochs_end_too(
    path, monkeypatch, change, shuffle
):
    steps_waited, original = set(), pq.ParquetFile.read_row_groups

    def noting(self, *arguments, **options):
        if "_decode_ahead" not in [frame.name for frame in traceback.extract_stack()]:
            steps_waited.add(step)
        return original(self, *arguments, **options)

    def announcing(window, numbers):
        read_ahead(window, numbers)
        windows.add(window)

    windows, read_ahead = set(), Window.read_ahead
    monkeypatch.setattr(Window, "read_ahead", announcing)
    monkeypatch.setattr(pq.ParquetFile, "read_row_groups", noting)
    data, step, threads = change(fl.read(path, window=16 * BLOCK)), 0, set(threading.enumerate())
    with fl.Loader(data, 64, shuffle=shuffle, executor="thread", workers=1, prefetch=1) as loader:
        for step, _ in enumerate(loader.steps(70), 1):  # noqa: B007
            for window in windows:  # The step lasts until its announced blocks are decoded.
                with window._lock:  # The worker may be announcing more.
                    pending = list(window._ahead._pending)
                for _, future in pending:
                    future.result()
    assert len(steps_waited - {0, 1, 2}) <= 2
    eventually(lambda: set(threading.enumerate()) <= threads)


@pytest.mark.parametrize("ranks", [2, 4])
def test_in_a_mix_with_runs_each_rank_decodes_its_share(path, decoded, ranks):
    def mixed(run_length):
        sources = {"a": fl.read(path, window=8 * BLOCK), "b": fl.arrays(id=-1 - np.arange(ROWS))}
        return fl.mix(sources, run_length=run_length)

    expected = numbers_in(fl.Loader(mixed(4), 32, shuffle=True, workers=0), "id")
    assert sorted(expected) == list(range(-ROWS, ROWS))
    for rank in range(ranks):
        decoded.clear()
        loader = fl.Loader(mixed(4), 32 // ranks, shuffle=True, shard=(rank, ranks), workers=0)
        assert numbers_in(loader, "id") == expected[rank::ranks]
        assert len(decoded) <= 1.25 * BLOCKS / ranks
    with pytest.warns(UserWarning, match=f"run_length={ranks}"):
        fl.Loader(mixed(1), 8, shuffle=True, shard=(0, ranks))
    with pytest.raises(ValueError, match="epoch_size=10 must be a multiple of run_length=4"):
        fl.mix({"a": range(9)}, epoch_size=10, run_length=4)


@pytest.mark.parametrize("other_block", [20, 70, 200])
def test_an_aligned_zip_decodes_each_files_blocks_about_once(path, tmp_path, decoded, other_block):
    other = write(tmp_path / "b.parquet", parquet({"id": range(ROWS)}, other_block))
    files = [fl.read(each, window=8 * BLOCK) for each in (path, other)]
    pairs = list(fl.Loader(fl.zip(*files, align=True), 16, shuffle=True, workers=0))
    assert all(a["id"].tolist() == b["id"].tolist() for a, b in pairs)
    assert sorted(numbers_in((a for a, _ in pairs), "id")) == list(range(ROWS))
    assert len(decoded) <= 1.5 * (BLOCKS + ROWS / other_block)
    with pytest.warns(UserWarning, match="align=True"):
        fl.Loader(fl.zip(*files), 16, shuffle=True)

"""How many requests are made, and how many of them are in flight together."""

import itertools
import os
import threading

import pytest
from files import shards
from support import eventually
from web_store import MIB

import feedline as fl
from feedline.io.concurrency import concurrently
from feedline.io.file import read_many
from feedline.io.listing import Listing

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


@pytest.fixture
def uncached(monkeypatch):
    monkeypatch.setenv("FEEDLINE_REMOTE_CACHE_BYTES", "0")


def opened(store, name):
    return Listing(f"{store.url}/{name}", None).files()[0]


@pytest.mark.parametrize(
    ("path", "which"),
    [
        ("{0..7}/a.txt", lambda request: request.method == "HEAD"),
        ("", lambda request: request.name.endswith("/")),
        ("*/a.txt", lambda request: request.stop),
    ],
    ids=["sizes", "folders", "scans"],
)
def test_files_are_listed_and_scanned_together(store, path, which):
    for number in range(8):
        store.put(f"{number}/a.txt", b"%d\n" % number)
    store.gather(8, which)
    data = fl.read(f"{store.url}/{path}", "text")
    assert store.most_in_flight == 8 and [row["text"] for row in data] == list("01234567")


def test_a_long_read_is_split_into_requests_in_flight_together(store):
    data, file = store.put("a", 13 * MIB), opened(store, "a")
    store.gather(4)
    assert file.read(5, 20 * MIB) == data[5:] and store.most_in_flight == 4
    assert store.ranges() == [(n * MIB, min(n + 4, 13) * MIB) for n in (0, 4, 8, 12)]
    assert file.read(MIB + 3, 9) == data[MIB + 3 : MIB + 12] and len(store.requests) == 4


def test_neighbouring_ranges_share_a_request(store, uncached):
    data, file = store.put("a", 6 * MIB), opened(store, "a")
    (local,) = Listing(store.folder / "a", None).files()
    spans = [(5 * MIB, 7), (MIB - 2, 4), (10, 10), (15, 0), (12, 2 * MIB), (6 * MIB - 1, 9)]
    store.gather(2)
    found = read_many((each, *span) for span in spans for each in (file, local))
    assert found[::2] == found[1::2] == [data[start : start + length] for start, length in spans]
    assert store.ranges() == [(0, 3 * MIB), (5 * MIB, 6 * MIB)] and store.most_in_flight == 2


def test_a_page_that_another_thread_is_fetching_is_not_fetched_again(store):
    data, file = store.put("a", MIB), opened(store, "a")
    store.gather(2, seconds=0.3)
    assert list(concurrently(lambda n: file.read(n, 9), range(8))) == [
        data[n : n + 9] for n in range(8)
    ]
    assert len(store.requests) == 1


def test_a_process_has_a_bounded_number_of_requests_in_flight(store):
    data = [store.put(f"{number}", 10) for number in range(40)]
    files = Listing(f"{store.url}/{{0..39}}", None).files()
    store.gather(32, seconds=60, linger=0.3)
    assert list(concurrently(lambda file: file.read(0, 10), files, width=40)) == data
    assert store.most_in_flight == 32


def test_chunks_start_small_and_stop_when_closed(store, uncached):
    data, file = store.put("a", 30 * MIB + 5), opened(store, "a")
    threads, chunks = set(threading.enumerate()), file.chunks(7)
    assert next(chunks) == data[7:MIB] and store.ranges() == [(0, MIB)]
    store.gather(4)
    assert next(chunks) == data[MIB : 2 * MIB] and store.most_in_flight == 4
    chunks.close()
    eventually(lambda: not any("feedline" in t.name for t in set(threading.enumerate()) - threads))
    assert store.ranges() == [(a * MIB, b * MIB) for a, b in itertools.pairwise([1, 2, 3, 4, 5])]
    assert b"".join(file.chunks(25 * MIB - 1)) == data[25 * MIB - 1 :]


def test_a_scan_is_fetched_ahead_and_fetches_each_byte_once(store, uncached):
    data, file = store.put("a", 12 * MIB), opened(store, "a")
    store.gather(4, lambda request: request.start >= 2 * MIB)
    with file.scanning(ahead=4):
        assert b"".join(file.read(at, 70_000) for at in range(0, len(data), 70_000)) == data
    assert store.most_in_flight == 4 and sum(b - a for a, b in store.ranges()) == len(data)


def listings_of(folder, monkeypatch):
    seen, scandir = [], os.scandir

    def counting(path="."):
        seen.extend([path] * (str(path) == str(folder)))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", counting)
    return seen


def test_the_page_cache_is_seldom_listed(store, cache_folder, monkeypatch):
    monkeypatch.setenv("FEEDLINE_REMOTE_CACHE_BYTES", "6400")
    listed = listings_of(cache_folder / "remote", monkeypatch)
    for number in range(100):
        assert store.put(f"{number}", 100) == opened(store, number).read(0, 100)
    assert 2 <= len(listed) <= 7
    assert 5000 < sum(map(os.path.getsize, (cache_folder / "remote").iterdir())) <= 6400


def test_indexing_does_not_list_the_cache_folder(tmp_path, cache_folder, monkeypatch):
    shards(tmp_path, "a.txt", [2, 2, 2])
    listed = listings_of(cache_folder / "index-1", monkeypatch)
    assert len(fl.read(tmp_path)) == 6 and not listed

"""Stores that fail, stall, refuse or change, and what they call their files."""

import os
import pickle
import traceback
import types

import fsspec
import pytest
from files import flat_colour, parquet, rows, write
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_storage_options
from support import on_each_executor, run_script
from web_store import MIB

import feedline as fl

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


def texts(data):
    return [row["text"] for row in data]


@pytest.fixture
def register(monkeypatch):
    """Makes a file system the one for its protocol, until the test ends."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("feedline.io.remote._PAUSES", (0.01,) * 4)
    registry = fsspec.get_filesystem_class.__globals__["_registry"]
    return lambda system: monkeypatch.setitem(registry, system.protocol, system)


def test_a_slow_download_goes_on_and_a_stalled_one_is_an_error(store, monkeypatch):
    monkeypatch.setenv("FEEDLINE_REMOTE_CACHE_BYTES", "0")
    store.put("a.txt", b"line\n" * 16)
    data, again = fl.read(f"{store.url}/a.txt"), fl.read(f"{store.url}/a.txt")
    monkeypatch.setattr("feedline.io.remote.STALL_SECONDS", 1)
    store.pause = 0.02
    assert data[15]["text"] == "line"
    monkeypatch.setattr("feedline.io.remote.STALL_SECONDS", 0.05)
    store.pause = 3
    with pytest.raises(ConnectionError, match="a.txt in 5 attempts: .*Timeout"):
        again[0]


@on_each_executor
def test_an_outage_is_no_bad_sample(store, how):
    for number in range(4):
        store.put(f"{number}/a.png", flat_colour(number))
    data = fl.read(f"{store.url}/")
    assert data[0]["label"] == 0  # This one is now cached, and could serve as filler.
    store.status = 400
    loader = fl.Loader(data, 4, on_error=fl.Skip(9), valid=False, **how)
    with loader, pytest.raises(ConnectionError, match="HTTP status 400"):
        list(loader)


def test_a_changed_file_is_no_bad_record_for_a_filter(store, monkeypatch):
    monkeypatch.setenv("FEEDLINE_REMOTE_CACHE_BYTES", "0")
    store.put("a.txt", b"a\n")
    table = fl.read(f"{store.url}/a.txt")
    store.put("a.txt", b"b\n")
    stream = fl.stream(lambda: range(4)).filter(lambda n: n < 3 or table[0])
    with pytest.raises(RuntimeError, match="a.txt has changed"):
        list(fl.Loader(stream, 2, on_error=fl.Skip(9), workers=0))


@pytest.mark.parametrize("new", [b"c\nd\n", b"a\nb\nc\n", b""])
@pytest.mark.parametrize("is_web", [True, False])
def test_a_file_that_changes_while_it_is_read_is_an_error(store, monkeypatch, is_web, new):
    monkeypatch.setenv("FEEDLINE_REMOTE_CACHE_BYTES", "0")
    url = f"{store.url}/a.txt" if is_web else "memory://feedline/a.txt"
    put = store.put if is_web else lambda _, data: fsspec.filesystem("memory").pipe(url, data)
    put("a.txt", b"a\nb\n")
    whole = url.removesuffix("a.txt")  # In a listing, times may be written in another way.
    assert texts(fl.read(url)) == texts(fl.read(whole)) == ["a", "b"]
    data = fl.read(url)
    put("a.txt", new)
    with pytest.raises(RuntimeError, match="a.txt has changed since it was opened"):
        data[0]


def test_urls_that_differ_in_their_query_share_nothing(store, cache_folder):
    store.query_counts = True
    store.put("a.txtsecret=1", b"a\nbc\n")
    store.put("a.txtsecret=2", b"de\nf\n")
    data = fl.read([f"{store.url}/a.txt?secret={number}" for number in (1, 2)])
    assert texts(data) == ["a", "bc", "de", "f"]
    assert len(list((cache_folder / "index-1").iterdir())) == 2
    kept = [path.read_bytes() for path in cache_folder.rglob("*") if path.is_file()]
    assert "secret" not in repr([kept, data, fl.Loader(data, 2).state_dict()])


@pytest.mark.parametrize("status", [302, 403, 404, 500])
def test_no_signature_reaches_an_error(store, status):
    store.status = status
    url = f"{store.url}/a.txt?Credential=KEY%2F2026&Signature=" + "secret"
    with pytest.raises(OSError, match="a.txt") as caught:
        fl.read(url.replace("://", "://me:" + "secret" + "@"))
    assert caught.value.__context__ is None
    assert "secret" not in "".join(traceback.format_exception_only(caught.value))


def test_a_range_is_never_one_of_compressed_bytes(store):
    store.compresses = True
    store.put("a.txt", b"line\n" * 100)
    options = {"headers": {"accept-encoding": "gzip"}}
    assert texts(fl.read(f"{store.url}/a.txt", storage_options=options)) == ["line"] * 100


def test_names_in_a_web_listing_are_those_on_disk(store):
    for level, name in enumerate(["zebra", "élan", "sea lion", "100%25"]):
        store.put(f"images/{name}/a.png", flat_colour(level))
    for path in ("images/", "images/*/*.png", "images/sea l*/*.png"):
        here, there = fl.read(f"{store.folder}/{path}"), fl.read(f"{store.url}/{path}")
        assert there.classes == here.classes
        assert sorted(rows(there), key=str) == sorted(rows(here), key=str)
    for name in "z", "é":
        store.put(f"texts/{name}.txt", name.encode())
    # The order of the encoded names, which saved states depend on.
    assert [row["text"] for row in fl.read(f"{store.url}/texts/")] == ["é", "z"]
    for year in 2020, 2021:
        write(store.folder / f"table/year={year}/a.parquet", parquet({"x": [1]}))
    for path in ("table/", "table/year=*/*.parquet"):
        assert [row["year"] for row in fl.read(f"{store.url}/{path}")] == [2020, 2021]


def test_the_host_in_a_url_is_used(tmp_path, register):
    class Cluster(DirFileSystem):
        protocol, async_impl = "cluster", False

        def __init__(self, host="default"):
            super().__init__(str(tmp_path / host), LocalFileSystem())

        @classmethod
        def _strip_protocol(cls, path):
            return infer_storage_options(path)["path"]

        @staticmethod
        def _get_kwargs_from_urls(path):
            return {"host": infer_storage_options(path)["host"]}

    for host in "one", "two":
        os.utime(write(tmp_path / host / "data/a.txt", host), (1, 1))
    register(Cluster)
    assert texts(fl.read(["cluster://one/data/a.txt", "cluster://two/data"])) == ["one", "two"]


class Hub(fsspec.AbstractFileSystem):
    """Has the metadata, the commits and the buffered files of the hub's file system."""

    protocol, cachable = "hf", False
    commits: dict[str, bytes]
    fetched: list[int]
    refusal = None

    @property
    def _api(self):
        return types.SimpleNamespace(
            repo_info=lambda *_, **__: types.SimpleNamespace(sha=[*self.commits][-1])
        )

    def resolve_path(self, path):
        parts = {"repo_type": "dataset", "repo_id": "a/b", "path_in_repo": "c.txt"}
        return types.SimpleNamespace(revision="main", **parts)

    def _commit(self, path):
        return path.partition("@")[2].partition("/")[0] or [*self.commits][-1]

    def info(self, path, **options):
        if not path.endswith("c.txt"):
            raise FileNotFoundError(path)
        commit = self._commit(path)
        ids = {"blob_id": f"blob{commit}", "lfs": {"sha256": f"sha{commit}"}, "last_commit": None}
        return {"name": path, "size": len(self.commits[commit]), "type": "file", **ids}

    def _open(self, path, **options):
        class Buffered(fsspec.spec.AbstractBufferedFile):
            def _fetch_range(_, start, stop):
                self.fetched.append(len(data := self.commits[self._commit(path)][start:stop]))
                if self.refusal:
                    raise self.refusal
                return data

        return Buffered(self, path, **options)


@pytest.fixture
def hub(register, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    register(Hub)
    Hub.commits, Hub.fetched = {"1": (b"a" * 1023 + b"\n") * 3 * 1024}, []
    return "hf://datasets/a/b/c.txt"


def test_a_hub_file_is_fetched_once(hub):
    for _ in range(2):
        assert fl.read(hub)[-1]["text"] == "a" * 1023 and sum(Hub.fetched) == 3 * MIB


def test_a_new_commit_on_the_hub_never_mixes_in(hub, monkeypatch):
    monkeypatch.setenv("FEEDLINE_REMOTE_CACHE_BYTES", "0")
    data = pickle.loads(pickle.dumps(fl.read(hub)))
    Hub.commits["2"] = Hub.commits["1"].replace(b"a", b"b")
    assert data[-1]["text"] == "a" * 1023 and fl.read(hub)[-1]["text"] == "b" * 1023


def test_a_file_in_the_hubs_own_cache_is_read_from_there(hub, tmp_path, cache_folder):
    write(tmp_path / "hub/datasets--a--b/blobs/sha1", Hub.commits["1"])
    assert fl.read(hub)[-1]["text"] == "a" * 1023
    assert not Hub.fetched and not (cache_folder / "remote").exists()


def error_with(**attributes):
    return type("HttpError", (Exception,), attributes)("no")


@pytest.mark.parametrize(
    "refusal",
    [
        PermissionError("Access Denied"),
        OSError("Forbidden: b/bucket/o/c.txt"),
        error_with(code=401),
        error_with(response=types.SimpleNamespace(status_code=403)),
    ],
    ids=["s3fs", "gcsfs 403", "gcsfs 401", "hub"],
)
def test_a_refusal_is_not_tried_again(hub, monkeypatch, refusal):
    monkeypatch.setattr(Hub, "refusal", refusal)
    with pytest.raises(PermissionError, match="c.txt is refused.*storage_options"):
        fl.read(hub)
    assert len(Hub.fetched) == 1


def test_a_forked_process_and_its_parent_both_go_on_reading(store, tmp_path):
    store.put("a.txt", b"a\nb\n")
    program = """
        import os, sys, feedline as fl
        from feedline.io import remote
        remote.STALL_SECONDS, remote._PAUSES = 20, ()
        data = fl.read(sys.argv[1])
        if os.fork():
            os.wait()
        print(data[1]["text"], flush=True)
    """
    quiet = "ignore:This process:DeprecationWarning"  # Python 3.12 warns of a fork among threads.
    env = {"FEEDLINE_REMOTE_CACHE_BYTES": "0", "PYTHONWARNINGS": quiet}
    done = run_script(tmp_path, program, f"{store.url}/a.txt", env=env)
    assert (done.stdout, done.stderr) == ("b\nb\n", "")

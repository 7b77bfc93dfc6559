"""URLs, against servers started here on loopback."""

import functools
import http.server
import json
import os
import re
import shutil
import threading

import fsspec
import numpy as np
import pytest
from files import FORMATS, flat_colour, numbers_in, parquet, rows, shards, write

import feedline as fl
from feedline.cli.main import main

# aiohttp leaves its sockets to the collector.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, self.translate_path(self.path)
        if server.failures:
            server.failures -= 1
            return self.send_error(server.status)
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if not (wanted and server.has_ranges):
            return super().do_GET()
        with open(path, "rb") as file:
            data = file.read()[int(wanted[1]) : int(wanted[2]) + 1]
        server.sent += len(data)
        self.send_response(206)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)
        return None

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr("feedline.io.remote._PAUSES", (0.01,) * 4)
    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        vars(server).update(failures=0, status=503, has_ranges=True, sent=0)
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    empty = write(tmp_path_factory.mktemp("aws") / "empty", "")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
            patch.setenv(name, str(empty))
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "dummy")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        import s3fs
        from moto.server import ThreadedMotoServer

        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        options = {"endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}"}
        system = s3fs.S3FileSystem(**options)
        system.mkdir("bucket")
        yield system, options
        server.stop()


@pytest.mark.parametrize("name", FORMATS)
def test_http_gives_the_batches_of_local_files(server, tmp_path, name):
    column = shards(tmp_path / "data", name, [30, 20])
    expected = numbers_in(fl.Loader(fl.read(tmp_path / "data"), 8, shuffle=True), column)
    for server.has_ranges, url in (True, "data/{00..01}" + name), (False, "data"), (True, "data/*"):
        data = fl.read(f"{server.url}/{url}")
        assert numbers_in(fl.Loader(data, 8, shuffle=True), column) == expected


def large(tmp_path):
    values = np.random.default_rng(0).random(2**21)
    write(tmp_path / "a.parquet", parquet({"x": values}, 2**16, use_dictionary=False))
    return values


def test_reads_are_ranged_and_cached(server, tmp_path):
    values = large(tmp_path)
    assert fl.read(f"{server.url}/a.parquet")[2**20]["x"] == values[2**20]
    assert (sent := server.sent) < values.nbytes / 3
    if "Last-Modified" not in fsspec.filesystem("http").info(f"{server.url}/a.parquet"):
        pytest.skip("this fsspec hides the file's time, and the server gives no ETag to cache by")
    assert fl.read(f"{server.url}/a.parquet")[2**20]["x"] == values[2**20] and server.sent == sent


@pytest.mark.parametrize("has_ranges", [True, False])
def test_the_cache_is_bounded(server, tmp_path, cache_folder, monkeypatch, has_ranges):
    monkeypatch.setenv("FEEDLINE_REMOTE_CACHE_BYTES", str(3 * 2**20))
    values, server.has_ranges = large(tmp_path), has_ranges
    batches = fl.Loader(fl.read(f"{server.url}/a.parquet"), 2**16, workers=0)
    assert (np.concatenate([batch["x"] for batch in batches]) == values).all()
    assert 0 < sum(map(os.path.getsize, (cache_folder / "remote").iterdir())) <= 3 * 2**20


def test_retries_are_bounded_and_a_failure_is_not_final(server, tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_REMOTE_CACHE_BYTES", "0")
    shards(tmp_path, "a.parquet", [5])
    server.failures = 3
    data = fl.read(f"{server.url}/00a.parquet?signature=secret")
    server.failures = 100
    with pytest.raises(OSError, match="00a.parquet in 5 attempts: HTTP status 503") as caught:
        data[0]
    assert server.failures == 95 and "secret" not in str(caught.value)
    server.status = 403
    with pytest.raises(PermissionError, match="storage_options"):
        data[0]
    assert server.failures == 94
    server.failures = 0
    assert data[4]["id"] == 4
    with pytest.raises(FileNotFoundError, match="nothing.csv does not exist"):
        fl.read(f"{server.url}/nothing.csv")


def test_s3(s3, tmp_path):
    system, options = s3
    shards(tmp_path / "table", "a.parquet", [30, 20])
    write(tmp_path / "table/_SUCCESS", "")
    for level, name in enumerate(["b/1.png", "a/2.png", "a/._2.png"]):
        write(tmp_path / "images" / name, flat_colour(level))
    system.put(f"{tmp_path}/", "bucket/data/", recursive=True)
    for url in ("table", "table/", "table/*.parquet"):
        data = fl.read(f"s3://bucket/data/{url}", storage_options=options)
        assert rows(data) == rows(fl.read(tmp_path / "table"))
    with fl.Loader(data.map(dict), 8, workers=2) as loader:
        assert numbers_in(loader, "id") == list(range(50))
    images = fl.read("s3://bucket/data/images", storage_options=options)
    assert images.classes == ["a", "b"] and rows(images) == rows(fl.read(tmp_path / "images"))
    with pytest.raises(FileNotFoundError, match="s3://bucket/nothing"):
        fl.read("s3://bucket/nothing", storage_options=options)


def test_a_changed_object_is_fetched_again(s3):
    system, options = s3
    for text in ("ab\nc", "a\nbc"):
        system.pipe("bucket/a.txt", text.encode())
        data = fl.read("s3://bucket/a.txt", storage_options=options)
        assert [row["text"] for row in data] == text.split()


def test_an_object_that_changes_while_it_is_read_is_an_error(s3, monkeypatch):
    monkeypatch.setenv("FEEDLINE_REMOTE_CACHE_BYTES", "0")
    system, options = s3
    for new in b"c\nd\n", b"":
        system.pipe("bucket/b.txt", b"a\nb\n")
        data = fl.read("s3://bucket/b.txt", storage_options=options)
        system.pipe("bucket/b.txt", new)
        with pytest.raises(RuntimeError, match="s3://bucket/b.txt has changed"):
            data[0]


def test_an_index_stored_in_a_bucket_spares_the_scan(s3, cache_folder):
    system, options = s3
    system.pipe({"bucket/indexed/a.txt": b"a\n", "bucket/indexed/b.txt": b"b\nc\n"})
    assert main(["index", "s3://bucket/indexed", "--storage-options", json.dumps(options)]) == 0
    shutil.rmtree(cache_folder)
    assert len(fl.read("s3://bucket/indexed", "text", storage_options=options)) == 3
    (page,) = (cache_folder / "remote").iterdir()
    assert page.read_bytes() == system.cat("bucket/indexed/.feedline-index")
    system.pipe("bucket/indexed/b.txt", b"bcd\n")
    data = fl.read("s3://bucket/indexed", storage_options=options)
    assert [row["text"] for row in data] == ["a", "bcd"]

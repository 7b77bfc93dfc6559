"""A web server on loopback that behaves like an object store, and records what it is asked."""

import contextlib
import gzip
import http.server
import os
import threading
import time
import urllib.parse
import zlib
from pathlib import Path
from typing import NamedTuple

import pytest

MIB = 2**20


class Request(NamedTuple):
    method: str
    name: str
    start: int
    stop: int


class _Handler(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        store = self.server
        name, _, query = urllib.parse.unquote(self.path[1:]).partition("?")
        path = store.folder / (name + query if store.query_counts else name)
        first, _, last = (self.headers["Range"] or "=0--1").partition("=")[2].partition("-")
        request = Request(self.command, name, int(first), int(last) + 1)
        with store.holding(request):
            data = path.read_bytes() if path.is_file() else None
        if store.status:
            return self._reply(store.status, b"", {"Location": self.path})
        if path.is_dir():
            names = [each.name + "/" * each.is_dir() for each in path.iterdir()]
            links = "".join(f'<a href="{urllib.parse.quote(each)}">' for each in names)
            return self._reply(200, f'<a href="?C=N;O=D">{links}'.encode(), {})
        if data is None:
            return self._reply(404, b"", {})
        headers = {"ETag": f'"{path.stat().st_mtime_ns}-{zlib.crc32(data[:MIB])}"'}
        if "gzip" in self.headers.get("Accept-Encoding", "") and store.compresses:
            data, headers["Content-Encoding"] = gzip.compress(data), "gzip"
        if not request.stop:
            return self._reply(200, data, headers)
        part = data[request.start : request.stop]
        headers["Content-Range"] = f"bytes {first}-{request.start + len(part) - 1}/{len(data)}"
        return self._reply(206 if part else 416, part, headers)

    def _reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        step = 1 if self.server.pause else max(len(body), 1)
        for start in range(0, len(body) if self.command == "GET" else 0, step):
            time.sleep(self.server.pause)
            self.wfile.write(body[start : start + step])


class WebStore(http.server.ThreadingHTTPServer):
    request_queue_size = 128
    status, compresses, query_counts, pause = 0, False, False, 0

    def __init__(self, folder: Path):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self._changed = threading.Condition()
        self.gather(0)

    def handle_error(self, *arguments):
        pass  # Clients may hang up.

    def gather(self, count, which=lambda request: True, seconds=10, linger=0):
        """Forgets the requests so far, and holds these back until `count` are in flight.

        They then `linger` for some seconds, in which a client without a bound would send more.
        """
        self.requests, self.most_in_flight, self._linger = [], 0, linger
        self._count, self._which, self._seconds, self._in_flight = count, which, seconds, 0

    @contextlib.contextmanager
    def holding(self, request):
        with self._changed:
            self.requests.append(request)
            if self._which(request):
                self._in_flight += 1
                self.most_in_flight = max(self.most_in_flight, self._in_flight)
                self._changed.notify_all()
                self._changed.wait_for(lambda: self.most_in_flight >= self._count, self._seconds)
                self._changed.wait_for(lambda: False, self._linger)
                self._count, self._in_flight = 0, self._in_flight - 1
        yield

    def ranges(self, suffix=""):
        return sorted(r[2:] for r in self.requests if r.stop and r.name.endswith(suffix))

    def put(self, name, data):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.urandom(data) if isinstance(data, int) else data)
        return path.read_bytes()


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr("feedline.io.remote._PAUSES", (0.01,) * 4)
    (tmp_path / "www").mkdir()
    with WebStore(tmp_path / "www") as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()

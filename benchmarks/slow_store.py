"""An HTTP server on loopback that behaves like a bucket: slow to answer, and slow on each link."""

import contextlib
import email.utils
import functools
import http.server
import multiprocessing
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

LATENCY_SECONDS, BYTES_A_SECOND = 0.04, 60e6
_PIECE = 2**18


class _Handler(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def _send_head(self) -> range:
        time.sleep(LATENCY_SECONDS)
        if not os.path.isfile(path := self.translate_path(self.path)):
            self.send_error(404)
            return range(0)
        status = os.stat(path)
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        span = range(status.st_size)
        self.send_response(206 if wanted else 200)
        if wanted:
            span = span[int(wanted[1]) : int(wanted[2]) + 1 if wanted[2] else None]
            self.send_header("Content-Range", f"bytes {span[0]}-{span[-1]}/{status.st_size}")
        self.send_header("Content-Length", str(len(span)))
        self.send_header("Accept-Ranges", "bytes")
        self.send_header("Last-Modified", email.utils.formatdate(status.st_mtime, usegmt=True))
        self.end_headers()
        return span

    def do_HEAD(self) -> None:
        self._send_head()

    def do_GET(self) -> None:
        span, began = self._send_head(), time.monotonic()
        with contextlib.suppress(OSError), open(self.translate_path(self.path), "rb") as file:
            for start in span[::_PIECE]:
                count = min(_PIECE, span.stop - start)
                due = began + (start + count - span.start) / BYTES_A_SECOND
                time.sleep(max(0, due - time.monotonic()))
                self.connection.sendfile(file, start, count)

    def log_message(self, *arguments: object) -> None:
        pass


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *arguments: object) -> None:
        pass  # Clients hang up when they have read enough.


@contextlib.contextmanager
def serving(folder: Path) -> Iterator[str]:
    """Yields the folder's URL. The server has a process of its own."""
    with _Server(("127.0.0.1", 0), functools.partial(_Handler, directory=folder)) as server:
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever)
        process.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            process.kill()

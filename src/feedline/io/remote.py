"""Files behind fsspec: ranged reads, with bounded retries and a bounded local cache."""

import contextlib
import hashlib
import itertools
import os
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from feedline.common import checks, storage

T = TypeVar("T")

_PAGE = 2**20
_MOST_PAGES_AT_ONCE = 64
_PAUSES = (0.1, 0.4, 1.6, 4.0)
_TIMEOUT_SECONDS = 120
_DEFAULT_LIMIT = 10 * 2**30
_VALIDATORS = ("ETag", "etag", "Last-Modified", "LastModified", "mtime", "updated", "created")
_PACKAGES = {"http": "aiohttp", "https": "aiohttp", "s3": "s3fs", "gs": "gcsfs"}


def shown(path: str) -> str:
    """`path` for use in messages, without a URL's password or signature."""
    if "://" not in path:
        return path
    path = re.sub(r"://[^/]*@", "://", path, count=1)
    return path.partition("?")[0] if path.startswith("http") else path


class Remote:
    """Reads files over one fsspec protocol, such as s3 or https."""

    def __init__(self, protocol: str, options: Mapping[str, Any]) -> None:
        self.protocol, self._options = protocol, dict(options)
        self._cache = _Pages(storage.cache_folder() / "remote")
        package = _PACKAGES.get(protocol)
        checks.needs("fsspec", "reading URLs", f"fsspec {package or ''}".strip())
        if package:
            checks.needs(package, f"reading {protocol}://")

    @property
    def system(self) -> Any:
        """The fsspec file system. It is not stored here, as fsspec caches one for each process."""
        import fsspec

        return fsspec.filesystem(self.protocol, **self._options)

    def call(self, method: str, url: str, **arguments: Any) -> Any:
        system = self.system
        if system.async_impl:
            arguments["timeout"] = _TIMEOUT_SECONDS
        return _retrying(url, lambda: getattr(system, method)(url, **arguments))

    def version(self, info: Mapping[str, Any]) -> str:
        """A string that changes with the file. Without metadata it is random, so caches miss."""
        found = [str(info[key]) for key in _VALIDATORS if info.get(key)]
        return " ".join(found) or os.urandom(8).hex()

    def read(self, url: str, size: int, version: str, start: int, stop: int) -> bytes:
        key = hashlib.sha256(f"{url} {size} {version}".encode()).hexdigest()[:32]
        numbers = range(start // _PAGE, -(-stop // _PAGE))
        pages = {n: self._cache.get(f"{key}-{n}", min(_PAGE, size - n * _PAGE)) for n in numbers}
        runs = itertools.groupby(numbers, lambda n: (pages[n] is None, n // _MOST_PAGES_AT_ONCE))
        for run in [list(run) for (is_missing, _), run in runs if is_missing]:
            if pages[run[0]] is not None:
                continue
            first, last = run[0] * _PAGE, min((run[-1] + 1) * _PAGE, size)
            data = self._fetch(url, size, first, last)
            first = 0 if len(data) == size else first
            for offset in range(0, len(data), _PAGE):
                number, page = (first + offset) // _PAGE, data[offset : offset + _PAGE]
                self._cache.put(f"{key}-{number}", page)
                if number in pages:
                    pages[number] = page
        joined = b"".join(page or b"" for page in pages.values())
        return joined[start % _PAGE : start % _PAGE + stop - start]

    def _fetch(self, url: str, size: int, first: int, last: int) -> bytes:
        """The range, or the whole file from a server that ignores ranges."""
        system = self.system
        patience = {"timeout": _TIMEOUT_SECONDS} if system.async_impl else {}

        def attempt() -> bytes:
            data: bytes = system.cat_file(url, start=first, end=last, **patience)
            if len(data) not in (last - first, size):
                raise OSError(f"{len(data)} bytes came for {last - first}; has the file changed?")
            return data

        return _retrying(url, attempt)


def _retrying(url: str, attempt: Callable[[], T]) -> T:
    pauses = iter(_PAUSES)
    while True:
        try:
            return attempt()
        except Exception as error:
            # fsspec reports every failed HTTP request as a missing file.
            cause = error.__cause__ if url.startswith("http") and error.__cause__ else error
            status = getattr(cause, "status", None)
            if status in (404, 410) or isinstance(cause, FileNotFoundError):
                raise FileNotFoundError(f"{shown(url)} does not exist") from None
            reason = f"HTTP status {status}" if status else f"{type(cause).__name__}: {cause}"
            reason = reason.replace(url, shown(url))
            if status in (401, 403) or isinstance(cause, PermissionError):
                raise PermissionError(
                    f"{shown(url)} is refused ({reason}). Give credentials in storage_options"
                ) from None
            is_lasting = isinstance(cause, TypeError | ValueError) or "Credentials" in reason
            if is_lasting or (pause := next(pauses, None)) is None:
                tries = "" if is_lasting else f" in {len(_PAUSES) + 1} attempts"
                raise ConnectionError(f"could not read {shown(url)}{tries}: {reason}") from None
            time.sleep(pause)


class _Pages:
    """A least-recently-used cache of remote pages on disk, shared by all processes."""

    def __init__(self, folder: Path) -> None:
        limit = os.environ.get("FEEDLINE_REMOTE_CACHE_BYTES", str(_DEFAULT_LIMIT))
        if not limit.isdigit():
            raise ValueError(f"FEEDLINE_REMOTE_CACHE_BYTES must be a whole number, not {limit!r}")
        self._folder, self._limit = folder, int(limit)
        self._room = 0
        """The bytes that this process may add before it checks the folder's size again."""

    def get(self, name: str, size: int) -> bytes | None:
        try:
            data = (self._folder / name).read_bytes()
            os.utime(self._folder / name)
        except OSError:
            return None
        return data if len(data) == size else None

    def put(self, name: str, data: bytes) -> None:
        if len(data) > self._limit:
            return
        with contextlib.suppress(OSError):  # Without a cache, the data is only fetched again.
            if len(data) > self._room:
                self._room = max(len(data), self._limit // 32)
                self._trim(self._limit - self._room)
            self._room -= len(data)
            with storage.replacing(self._folder / name, durable=False) as file:
                file.write(data)

    def _trim(self, most: int) -> None:
        pages = []
        for path in self._folder.glob("*"):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                pages.append((status.st_mtime_ns, status.st_size, path))
        total = sum(size for _, size, _ in pages)
        for _, size, path in sorted(pages):
            if total <= most:
                return
            path.unlink(missing_ok=True)
            total -= size

"""Requests to a store behind fsspec: how many are in flight, and which are tried again."""

import os
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from feedline.common import checks
from feedline.common.errors import is_unskippable, unskippable
from feedline.io.disk_cache import DiskCache
from feedline.io.urls import is_http, shown, without_secrets

T = TypeVar("T")

STALL_SECONDS = 120
UNVERSIONED = "unversioned "
"""Starts the version of a file for which there is no ETag or time to compare."""
_MOST_IN_FLIGHT = 32
_CACHE_BYTES = 10 * 2**30
_PAUSES = (0.1, 0.4, 1.6, 4.0)
_VALIDATORS = (
    *("ETag", "etag", "blob_id"),
    *("Last-Modified", "LastModified", "mtime", "updated", "created"),
)
_PACKAGES = {
    "http": "aiohttp",
    "https": "aiohttp",
    "s3": "s3fs",
    "gs": "gcsfs",
    "hf": "huggingface_hub",
}
_in_flight = threading.BoundedSemaphore(_MOST_IN_FLIGHT)
_loops: set[Any] = set()
"""The event loops of the file systems in use."""


class Remote:
    """One store: an fsspec protocol, such as s3 or https, with its options."""

    def __init__(self, protocol: str, options: Mapping[str, Any]) -> None:
        self.protocol, self._options = protocol, dict(options)
        self.cache = DiskCache.of("remote", "FEEDLINE_REMOTE_CACHE_BYTES", _CACHE_BYTES)
        self.checksums: dict[str, bytes] = {}
        """By URL, what each page must be for the index that was stored beside the file to fit."""
        self.commits: dict[str, str] = {}
        """For the hub: the commit of each branch, and the URL at that commit of each file."""
        self._kept: tuple[int, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_kept": None}

    @property
    def system(self) -> Any:
        """The fsspec file system for this process and thread."""
        if self._kept and self._kept[0] == os.getpid():
            return self._kept[1]
        import fsspec

        system = fsspec.filesystem(self.protocol, **self._options)
        if system.async_impl:
            _loops.add(system.loop)
        # Others may not be safe to share, and fsspec keeps one of those for each thread.
        if system.async_impl or self.protocol == "hf":
            self._kept = os.getpid(), system
        return system

    def call(self, method: str, url: str, **arguments: Any) -> Any:
        system = self.system
        if system.async_impl and method in ("info", "ls"):  # The others make many requests.
            arguments["timeout"] = STALL_SECONDS
        return request(url, lambda: getattr(system, method)(url, **arguments))


class Remotes:
    """The stores that URLs name, each made once with the user's `storage_options`."""

    def __init__(self, options: Mapping[str, Any] | None) -> None:
        self._options, self._made = options or {}, dict[str, Remote]()

    def of(self, url: str) -> Remote:
        protocol, own = url.partition("://")[0], options_in(url)
        if (key := f"{protocol} {own}") not in self._made:
            self._made.setdefault(key, Remote(protocol, {**own, **self._options}))
        return self._made[key]


def options_in(url: str) -> dict[str, Any]:
    """The options of the file system that the URL itself gives, such as a host."""
    protocol = url.partition("://")[0]
    package = _PACKAGES.get(protocol)
    fsspec = checks.needs("fsspec", "reading URLs", f"fsspec {package or ''}".strip())
    if package:
        checks.needs(package, f"reading {protocol}://")
    # fsspec.url_to_fs does the same, but it also splits at "::", as in an IPv6 address.
    return dict(fsspec.get_filesystem_class(protocol)._get_kwargs_from_urls(url))


def validators(info: Mapping[str, Any]) -> list[str]:
    """The values in a file's metadata that change with it, the most reliable first."""
    found = [str(info[key]) for key in _VALIDATORS if info.get(key)]
    return [*found, info["lfs"]["sha256"]] if info.get("lfs") else found


def version_of(info: Mapping[str, Any]) -> str:
    """A string that changes with the file. Without metadata it is random, so caches miss."""
    return " ".join(validators(info)) or UNVERSIONED + os.urandom(8).hex()


def request(url: str, attempt: Callable[[], T], verb: str = "read") -> T:
    """`attempt()`, once the process has room for another request, with bounded retries."""
    import tenacity

    def when_there_is_room() -> T:
        with _in_flight:
            return attempt()

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: not _failure(url, verb, error, False)),
        stop=tenacity.stop_after_attempt(len(_PAUSES) + 1),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, (*_PAUSES, 0))),
        reraise=True,
    )
    try:
        return retrying(when_there_is_room)
    except Exception as error:
        failure = _failure(url, verb, error, True) or error
    raise failure  # Raised out here, since the library's own error may hold a signature.


def _failure(url: str, verb: str, error: BaseException, is_last: bool) -> BaseException | None:
    """The error to give the user, or None if the request should be tried again."""
    if not isinstance(error, Exception) or is_unskippable(error) or isinstance(error, MemoryError):
        return error
    # fsspec reports every failed HTTP request as a missing file.
    cause = error.__cause__ if is_http(url) and error.__cause__ else error
    status = _status(cause) or _status(cause.__cause__)
    if status in (404, 410) or isinstance(cause, FileNotFoundError):
        return FileNotFoundError(f"{shown(url)} does not exist")
    reason = without_secrets(f"{type(cause).__name__}: {cause}")
    reason = f"HTTP status {status}" if status and is_http(url) else reason
    if status in (401, 403) or isinstance(cause, PermissionError) or ": Forbidden" in reason:
        fix = "Give credentials in storage_options"
        return unskippable(PermissionError(f"{shown(url)} is refused ({reason}). {fix}"))
    is_lasting = (
        (400 <= status < 500 and status not in (408, 425, 429) and "Timeout" not in reason)
        or isinstance(cause, TypeError | ValueError | NotImplementedError)
        or any(word in reason for word in ("Credentials", "OfflineMode", "TooManyRedirects"))
    )
    if not (is_lasting or is_last):
        return None
    tries = "" if is_lasting else f" in {len(_PAUSES) + 1} attempts"
    return unskippable(ConnectionError(f"could not {verb} {shown(url)}{tries}: {reason}"))


def _status(error: BaseException | None) -> int:
    """The HTTP status in an error of aiohttp, the hub's client, botocore or gcsfs, or else 0."""
    response = getattr(error, "response", None)
    if isinstance(response, Mapping):
        return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
    for holder, name in (error, "status"), (response, "status_code"), (error, "code"):
        if isinstance(status := getattr(holder, name, None), int):
            return status
    return 0


def _after_fork() -> None:
    global _in_flight
    _in_flight = threading.BoundedSemaphore(_MOST_IN_FLIGHT)
    # The parent's loop shares its epoll object with this process. If a connection were closed here,
    # as it is at exit, the parent would no longer hear from it. A closed loop is left alone.
    while _loops:
        getattr(_loops.pop(), "__dict__", {}).update(_closed=True, _thread_id=None)
    # Older versions of fsspec would wait for ever on the parent's event loop.
    if (asyn := sys.modules.get("fsspec.asyn")) and not hasattr(asyn, "reset_after_fork"):
        asyn.reset_lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

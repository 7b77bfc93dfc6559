"""One request for a range of a remote file, checked against the version that was listed."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from feedline.common.errors import unskippable
from feedline.io import hub
from feedline.io import remote as remotes
from feedline.io.remote import UNVERSIONED, Remote, request, validators
from feedline.io.urls import is_http, shown

PAGE = 2**20
_SLOWEST_BYTES_A_SECOND = 2**14


def changed(path: str) -> RuntimeError:
    message = f"{shown(path)} has changed since it was opened. Call fl.read again"
    return unskippable(RuntimeError(message))


class Object(NamedTuple):
    """One version of a remote file."""

    remote: Remote
    url: str
    size: int
    version: str
    is_read_once: bool = False

    def changed(self) -> RuntimeError:
        if self.url not in self.remote.checksums:
            return changed(self.url)
        return unskippable(
            RuntimeError(
                f"{shown(self.url)} has changed since the index beside it was made. "
                "Run `feedline index` again"
            )
        )


def fetch(file: Object, start: int, stop: int, spare: Callable[[int, bytes], None]) -> list[bytes]:
    """The pages from byte `start` to byte `stop`.

    A server that ignores ranges sends the other pages too. They go to `spare`, with their numbers.
    """
    from fsspec.asyn import sync

    def attempt() -> list[bytes]:
        system = file.remote.system
        if is_http(file.url) and hasattr(system, "encode_url"):
            pages: list[bytes] = sync(system.loop, _over_http, system, file, start, stop, spare)
            return pages
        if hasattr(system, "_call_s3"):
            data = sync(system.loop, _from_s3, system, file, start, stop)
        else:
            data = _from_any(system, file, start, stop)
        data = data[start:stop] if len(data) == file.size else data
        if len(data) != stop - start:
            raise OSError(f"{len(data)} bytes came for {stop - start}")
        return [data[offset : offset + PAGE] for offset in range(0, len(data), PAGE)]

    try:
        return request(file.url, attempt)
    except FileNotFoundError as error:  # It was there when it was listed.
        raise unskippable(error)


async def _over_http(
    system: Any, file: Object, start: int, stop: int, spare: Callable[[int, bytes], None]
) -> list[bytes]:
    """fsspec's `cat_file` would hide the response's headers, and time the whole download."""
    import aiohttp

    stall = remotes.STALL_SECONDS
    options = {
        "timeout": aiohttp.ClientTimeout(total=None, sock_connect=stall, sock_read=stall),
        "read_bufsize": 2 * PAGE,
        **system.kwargs,
    }
    # With any other coding, the range would be one of the coded bytes.
    wanted = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    given = options.pop("headers", {})
    headers = {k: v for k, v in given.items() if k.title() not in wanted} | wanted
    session = await system.set_session()
    async with session.get(system.encode_url(file.url), headers=headers, **options) as response:
        if response.status == 416:
            raise file.changed()
        response.raise_for_status()
        sent, length = response.headers.get("Content-Range"), response.content_length
        _require_same(
            file, response.headers.get("ETag"), response.headers.get("Last-Modified"), sent
        )
        if sent and not sent.partition(" ")[2].startswith(f"{start}-"):
            raise ValueError(f"the server sent {sent} for {wanted['Range']}")
        is_whole = response.status == 200 and not sent and length != stop - start
        if is_whole and length not in (None, file.size):
            raise file.changed()
        pages = []
        for offset in range(0, file.size, PAGE) if is_whole else range(start, stop, PAGE):
            page = await response.content.readexactly(min(PAGE, file.size - offset))
            if start <= offset < stop:
                pages.append(page)
            else:
                spare(offset // PAGE, page)
        if await response.content.read(1):
            raise file.changed()
        return pages


async def _from_s3(system: Any, file: Object, start: int, stop: int) -> bytes:
    """s3fs's `cat_file` would hide the ETag. Its client has timeouts for stalls."""
    bucket, key, version = system.split_path(file.url)
    options = {**system.req_kw, **({"VersionId": version} if version else {})}
    try:
        response = await system._call_s3(
            "get_object", Bucket=bucket, Key=key, Range=f"bytes={start}-{stop - 1}", **options
        )
    except OSError as error:
        raise file.changed() if "InvalidRange" in str(error.__cause__) else error
    try:
        _require_same(file, response.get("ETag"), None, response.get("ContentRange"))
        data: bytes = await response["Body"].read()
        return data
    finally:
        response["Body"].close()


def _require_same(file: Object, tag: str | None, time: str | None, sent: str | None) -> None:
    """Compares a response's ETag, Last-Modified and Content-Range with what was listed."""
    total = (sent or "").rpartition("/")[2]
    if total.isdigit() and int(total) != file.size:
        raise file.changed()
    if file.version.startswith(UNVERSIONED) or file.version == time:
        return
    if tag:
        listed = file.version.removeprefix("W/").replace('"', "")
        is_same = f"{listed} ".startswith(tag.removeprefix("W/").replace('"', "") + " ")
    else:
        is_same = not (time and file.version.endswith("GMT")) or file.version.endswith(time or "")
    if not is_same:
        raise file.changed()


def _from_any(system: Any, file: Object, start: int, stop: int) -> bytes:
    from fsspec import AbstractFileSystem

    options: dict[str, Any] = {}
    if system.async_impl:  # Progress cannot be seen here, so the limit allows for a slow line.
        options["timeout"] = remotes.STALL_SECONDS + (stop - start) / _SLOWEST_BYTES_A_SECOND
    elif type(system).cat_file is AbstractFileSystem.cat_file:
        options["cache_type"] = "none"  # It opens a file object, which would read ahead.
    commits = file.remote.commits
    if file.url not in commits and (fixed := hub.at_commit(file.remote, file.url)):
        if not _is_same(file, system.info(fixed)):
            raise file.changed()
        commits[file.url] = fixed
    data: bytes = system.cat_file(commits.get(file.url, file.url), start=start, end=stop, **options)
    if file.url not in commits:  # Asked afterwards, so that no change can come in between.
        system.invalidate_cache(file.url)
        if not _is_same(file, info := system.info(file.url)):
            # Some systems write a time in one way in a listing, and in another way here.
            beside = system.ls(system._parent(file.url), detail=True)
            if not any(each["name"] == info["name"] and _is_same(file, each) for each in beside):
                raise file.changed()
    return data


def _is_same(file: Object, info: Mapping[str, Any]) -> bool:
    found = [] if file.version.startswith(UNVERSIONED) else validators(info)
    return info["size"] == file.size and (not found or f" {found[0]} " in f" {file.version} ")

"""Tells which format the listed files have, and which of them are the data."""

import collections
import re

from feedline.common import checks
from feedline.formats.content import Content
from feedline.formats.listing import Entry, Listing
from feedline.formats.remote import shown

_SUFFIXES = {
    "npy": "npy",
    "npz": "npz",
    "idx": "idx",
    "parquet": "parquet pq parq",
    "arrow": "arrow arrows feather ipc",
    "csv": "csv",
    "tsv": "tsv tab",
    "jsonl": "jsonl ndjson json",
    "text": "txt text",
    "tar": "tar tgz",
    "images": "jpg jpeg jpe jfif png webp gif bmp tif tiff ppm pgm pbm pnm jp2 avif",
}
FORMATS = tuple(_SUFFIXES)
_BY_SUFFIX = {suffix: format for format, each in _SUFFIXES.items() for suffix in each.split()}
_MAGIC = {
    "npy": rb"\x93NUMPY",
    "npz": rb"PK\x03\x04.{26}[^\0]{1,200}\.npy",
    "idx": rb"\0\0[\x08\x09\x0b-\x0e][\x01-\x05]",
    "parquet": rb"PAR1",
    "arrow": rb"ARROW1|\xff\xff\xff\xff",
    "tar": rb".{257}ustar",
    "images": rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|"
    rb"II\*\0|MM\0\*|BM....\0{4}|....ftypavif",
    "jsonl": rb'(?:\xef\xbb\xbf)?\{\s*"',
}
SPLIT = re.compile(r"(?i)(?<![a-z])(train|val|dev|test|t10k)(ing|id|idation)?(?![a-z])")
_PAPERWORK = re.compile(
    r"(readme|licen[sc]e|notice|changelog)(\..*)?|(dataset_infos?|dataset_dict|state)\.json"
    r"|_(success|metadata|common_metadata|started_.*|committed_.*)",
    re.IGNORECASE,
)


def choose(listing: Listing, format: str | None) -> tuple[str, list[Entry]]:
    entries = [e for e in listing.entries if e.is_named or not _is_paperwork(e.name)]
    kinds = [by_name(entry.name) for entry in entries]
    if format is None:
        if not any(kinds) or "images" in kinds or any(entry.is_named for entry in entries):
            kinds = [kind or _by_content(entry) for kind, entry in zip(kinds, entries)]
        format = _only_format(listing, entries, kinds)
    elif format not in kinds:
        kinds = [format] * len(entries)
    if format != "images":
        # Keep shards with an unsupported compression, so that they raise and are not skipped.
        kinds = [k or by_name(e.name.rpartition(".")[0], e.name) for k, e in zip(kinds, entries)]
    chosen = [entry for entry, kind in zip(entries, kinds) if kind == format or entry.is_named]
    if not chosen:
        raise FileNotFoundError(f"there are no data files in {listing.shown}")
    # Skip a .gz file whose unpacked copy is next to it.
    paths = {entry.path for entry in chosen if not entry.is_named}
    chosen = [e for e in chosen if not (e.path[-3:].lower() == ".gz" and e.path[:-3] in paths)]
    if format != "images":
        _warn_if_unrelated(listing, format, chosen)
    return format, chosen


def _warn_if_unrelated(listing: Listing, format: str, entries: list[Entry]) -> None:
    found = {"/".join([*e.folders, e.name]) for e in entries if e.folders is not None}
    splits = {match[1].lower(): name for name in sorted(found) if (match := SPLIT.search(name))}
    stems = {re.sub(r"\d+", "", name): name for name in sorted(found)}
    examples = splits if len(splits) > 1 or format != "npy" else stems
    if len(examples) > 1 and not any(re.search(r"\d\.npy", name) for name in examples.values()):
        checks.warn(
            f"{' and '.join(list(examples.values())[:2])} in {listing.shown} are joined "
            "as shards of one set. Choose files with a pattern, or end it in /* if that is meant"
        )


def is_image(data: bytes) -> bool:
    return bool(re.match(_MAGIC["images"], data, re.DOTALL))


def _is_paperwork(name: str) -> bool:
    return bool(_PAPERWORK.fullmatch(name)) and by_name(name) in (None, "text", "jsonl")


def by_name(name: str, compressed: str | None = None) -> str | None:
    if compressed is not None and not compressed.lower().endswith((".zst", ".xz", ".bz2", ".zip")):
        return None
    name = name.lower().removesuffix(".gz")
    if "idx" in name and re.search(r"idx\d-(u?byte|int|float|double|short)$", name):
        return "idx"
    _, dot, suffix = name.rpartition(".")
    return _BY_SUFFIX.get(suffix) if dot else None


def _by_content(entry: Entry) -> str | None:
    try:
        head = Content.of(entry.file()).read(0, 512)
    except (OSError, ValueError):
        if entry.is_named:
            raise
        return None
    return next((kind for kind, magic in _MAGIC.items() if re.match(magic, head, re.DOTALL)), None)


def _only_format(listing: Listing, entries: list[Entry], kinds: list[str | None]) -> str:
    counts = collections.Counter(filter(None, kinds))
    fix = f"Give format=, one of {', '.join(FORMATS)}"
    if not entries:
        raise FileNotFoundError(f"there are no data files in {listing.shown}")
    if unknown := [e for e, kind in zip(entries, kinds) if not kind and (e.is_named or not counts)]:
        raise ValueError(f"cannot tell the format of {shown(unknown[0].path)}. {fix}")
    format = counts.most_common(1)[0][0]
    # Text and JSON files count half, as captions and labels are often stored next to images.
    rivals = [count / 2 if kind in ("text", "jsonl") else count for kind, count in counts.items()]
    if not any(entry.is_named for entry in entries) and counts["images"] >= max(rivals):
        return "images"
    if len(counts) > 1:
        examples = {kind: entry.name for kind, entry in zip(kinds, entries) if kind}
        found = ", ".join(f"{counts[kind]} {kind} ({name})" for kind, name in examples.items())
        raise ValueError(
            f"{listing.shown} has files of several formats: {found}. "
            f"Choose one, as in format={format!r}"
        )
    return format

"""Tells which format the listed files have, and which of them are the data."""

import collections
import functools
import re

from feedline.common import checks
from feedline.formats.registry import all_formats
from feedline.io.compression import without_suffix
from feedline.io.content import Content
from feedline.io.listing import Entry, Listing
from feedline.io.remote import shown

SPLIT = re.compile(r"(?i)(?<![a-z])(train|val|dev|test|t10k)(ing|id|idation)?(?![a-z])")
_METADATA = re.compile(
    r"(readme|licen[sc]e|notice|changelog)(\..*)?|(dataset_infos?|dataset_dict|state)\.json"
    r"|_(success|metadata|common_metadata|started_.*|committed_.*)",
    re.IGNORECASE,
)


def choose(listing: Listing, format: str | None) -> tuple[str, list[Entry]]:
    for each in all_formats().values():
        if each.claim and format in (None, each.name) and (claimed := each.claim(listing)):
            return each.name, claimed
    entries = [e for e in listing.entries if e.is_named or not _is_metadata(e.name)]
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
    # Skip a compressed file whose unpacked copy is next to it.
    paths = {entry.path for entry in chosen if not entry.is_named}
    chosen = [
        e for e in chosen if (plain := without_suffix(e.path)) == e.path or plain not in paths
    ]
    if format != "images":
        warn_if_unrelated(listing, format, chosen)
    return format, chosen


def warn_if_unrelated(listing: Listing, format: str, entries: list[Entry]) -> None:
    found = {"/".join([*e.folders, e.name]) for e in entries if e.folders is not None}
    splits = {match[1].lower(): name for name in sorted(found) if (match := SPLIT.search(name))}
    stems = {re.sub(r"\d+", "", without_suffix(name)): name for name in sorted(found)}
    examples = splits if len(splits) > 1 or format != "npy" else stems
    if len(examples) > 1 and not any(re.search(r"\d\.npy", name) for name in examples.values()):
        checks.warn(
            f"{' and '.join(list(examples.values())[:2])} in {listing.shown} are joined "
            "as shards of one set. Choose files with a pattern, or end it in /* if that is meant"
        )


def _is_metadata(name: str) -> bool:
    return bool(_METADATA.fullmatch(name)) and by_name(name) in (None, "text", "jsonl")


def by_name(name: str, compressed: str | None = None) -> str | None:
    if compressed is not None and not compressed.lower().endswith((".zst", ".xz", ".bz2", ".zip")):
        return None
    name = without_suffix(name.lower())
    stem, dot, suffix = name.rpartition(".")
    return _by_ending(dot + suffix if stem else name)


@functools.lru_cache(maxsize=1024)
def _by_ending(ending: str) -> str | None:
    return next((each.name for each in all_formats().values() if each.fits_name(ending)), None)


def _by_content(entry: Entry) -> str | None:
    try:
        head = Content.of(entry.file()).read(0, 512)
    except (OSError, ValueError):
        if entry.is_named:
            raise
        return None
    matching = (f for f in all_formats().values() if f.magic and re.match(f.magic, head, re.DOTALL))
    found = max(matching, key=lambda each: len(each.magic or b""), default=None)
    return found and found.name


def _only_format(listing: Listing, entries: list[Entry], kinds: list[str | None]) -> str:
    counts = collections.Counter(filter(None, kinds))
    fix = f"Give format=, one of {', '.join(all_formats())}"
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

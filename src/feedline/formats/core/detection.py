"""Tells which format the listed files have, and which of them are the data."""

import collections
import functools
import os
import re

from feedline.common import checks
from feedline.formats.archives import zip_folders
from feedline.formats.core.registry import all_formats
from feedline.io.compression import without_suffix
from feedline.io.content import Content
from feedline.io.listing import Entry, Listing
from feedline.io.urls import shown

SPLIT = re.compile(r"(?i)(?<![a-z])(train|val|dev|test|t10k)(ing|id|idation)?(?![a-z])")
_METADATA = re.compile(
    r"(readme|licen[sc]e|notice|changelog)(\..*)?|(dataset_infos?|dataset_dict|state)\.json"
    r"|_(success|metadata|common_metadata|started_.*|committed_.*)",
    re.IGNORECASE,
)
_SIDECAR = re.compile(
    r"(?i)\.(crc|md5|sha\d*|sum|sig|asc|lock|metadata|index|tbi|gzi|bak|log|md|html|pdf|ya?ml|xml"
    r"|py|ipynb|sh|r|xlsx?|zip|names)$"
)
_UNREADABLE = {
    "images": re.compile(r"(?i)\.(hei[cf]|jxl|j2k|dcm|exr|hdr|tga|svg|psd|dng|cr[23]|nef|arw)$"),
    "audio": re.compile(r"(?i)\.(m4a|aac|wma|amr|ape|wv|ac3|mka|spx|gsm)$"),
    "video": re.compile(r"(?i)\.(rm|rmvb|mxf|dv|h264|hevc|y4m|gif)$"),
}


def choose(listing: Listing, format: str | None) -> tuple[str, list[Entry]]:
    for each in all_formats().values():
        if each.claim and format in (None, each.name) and (claimed := each.claim(listing)):
            return each.name, claimed
    listed = _without_metadata(listing.entries)
    entries = _without_metadata(_unzipped(listing, listed, format))
    kinds = [by_name(entry.name) for entry in entries]
    if format is None:
        if not any(kinds) and (found := _last_resorts(entries)):
            kinds = found
        elif not any(kinds) or "images" in kinds or any(entry.is_named for entry in entries):
            kinds = [kind or _by_content(entry) for kind, entry in zip(kinds, entries)]
        format = _only_format(listing, entries, kinds)
    elif all_formats()[format].is_last_resort:
        kinds = [by_name(entry.name, last_resorts=True) for entry in entries]
    if format not in kinds:
        kinds = [format] * len(entries)
    chosen = [entry for entry, kind in zip(entries, kinds) if kind == format or entry.is_named]
    if not chosen:
        raise FileNotFoundError(f"there are no data files in {listing.shown}")
    # Skip a compressed file whose unpacked copy is next to it.
    paths = {entry.path for entry in chosen if not entry.is_named}
    chosen = [
        e for e in chosen if (plain := without_suffix(e.path)) == e.path or plain not in paths
    ]
    left_out = [e for e, kind in zip(entries, kinds) if not (kind or e.is_named)]
    _warn_of_left_out(listing, format, chosen, left_out)
    if "classes" not in all_formats()[format].options:
        warn_if_unrelated(listing, format, chosen)
    elif all(entry.info and "file" in entry.info for entry in chosen):
        chosen = zip_folders.without_wrapper(chosen, listing)
    return format, chosen


def _last_resorts(entries: list[Entry]) -> list[str | None] | None:
    """The kinds by name, if some are recordings or films and no contents tell of other data."""
    kinds = [by_name(entry.name, last_resorts=True) for entry in entries]
    first = [entry for entry, kind in zip(entries, kinds) if kind][:1]
    unknown = [entry for entry, kind in zip(entries, kinds) if not kind]
    return kinds if first and not any(map(_by_content, first + unknown)) else None


def _without_metadata(entries: list[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.is_named or not _is_metadata(entry.name)]


def _unzipped(listing: Listing, entries: list[Entry], format: str | None) -> list[Entry]:
    """Puts the members of zip archives in their place.

    An archive among other data files is most often a copy of them. It is opened only if it is
    named like one more shard, as b.csv.zip is.
    """
    names = [entry.name.lower() for entry in entries]
    is_alone = len(entries) == 1 and entries[0].is_named and "." not in names[0]
    if format == "npz" or not (is_alone or any(name.endswith(".zip") for name in names)):
        return entries
    kinds, paths = set(map(by_name, names)) - {None}, {entry.path for entry in entries}
    found = []
    for entry, name in zip(entries, names):
        if is_alone:
            is_opened = entry.file().read(0, 4) == b"PK\3\4"
        else:
            is_shard = by_name(name[:-4]) in kinds - {"images"} and entry.path[:-4] not in paths
            is_wanted = entry.is_named or entry.within or is_shard or not kinds
            is_opened = name.endswith(".zip") and bool(is_wanted)
        inside = zip_folders.entries_in(entry, listing) if is_opened else [entry]
        is_npz = not (format or entry.within) and all(e.path.endswith(".npy") for e in inside)
        found += [entry] if is_npz and inside and not inside[0].folders else inside
    return found


def _warn_of_left_out(
    listing: Listing, format: str, chosen: list[Entry], unknown: list[Entry]
) -> None:
    """Warns of files of no known format that look like more of the data."""
    if not unknown:
        return
    if "classes" in all_formats()[format].options:
        folders = {os.path.dirname(entry.path) for entry in chosen}
        alike = [
            entry
            for entry in unknown
            if _UNREADABLE[format].search(entry.name) and os.path.dirname(entry.path) in folders
        ]
    else:
        paths, stems = {entry.path for entry in chosen}, {_stem(entry.name) for entry in chosen}
        alike = [
            entry
            for entry in unknown
            if not _SIDECAR.search(entry.name)
            and entry.path.rpartition(".")[0] not in paths
            and (by_name(entry.name.rpartition(".")[0]) == format or _stem(entry.name) in stems)
        ]
    if alike:
        checks.warn(
            f"{len(alike):,} of the files in {listing.shown}, such as {alike[0].name}, are left "
            f"out: they are not {format}, or have an unknown compression. Convert them, or choose "
            "the others with a pattern"
        )


def _stem(name: str) -> str:
    return re.sub(r"\d+", "0", name.partition(".")[0])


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


def by_name(name: str, last_resorts: bool = False) -> str | None:
    name = name.lower() if last_resorts else without_suffix(name.lower())
    stem, dot, suffix = name.rpartition(".")
    return _by_ending(dot + suffix if stem else name, last_resorts)


@functools.lru_cache(maxsize=1024)
def _by_ending(ending: str, last_resorts: bool) -> str | None:
    formats = (each for each in all_formats().values() if each.is_last_resort == last_resorts)
    return next((each.name for each in formats if each.fits_name(ending)), None)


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
        fix += ". Raw token files need dtype=" * unknown[0].name.endswith(".bin")
        raise ValueError(f"cannot tell the format of {shown(unknown[0].path)}. {fix}")
    for kind in [kind for kind in counts if all_formats()[kind].gives_way]:
        if len(counts) > 1 and not any(entry.is_named for entry in entries):
            del counts[kind]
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

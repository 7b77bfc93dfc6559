"""Turns a stream's saved position into one of a stream with another mix or appended files.

The producers keep all that follows from such a change in their own states.
"""

import copy
import posixpath
from collections.abc import Mapping
from typing import Any

from feedline.datasets.node import Node
from feedline.datasets.source import Source
from feedline.datasets.source_offsets import identity
from feedline.plan.state import fingerprint, other_change
from feedline.plan.stream_position import RecordPosition, RowPosition
from feedline.streams.budgeted import Budgeted
from feedline.streams.factory import Factory
from feedline.streams.filter import last_filter
from feedline.streams.interleaved import Interleaved
from feedline.streams.iterator import SamplePosition
from feedline.streams.mixed import Mix
from feedline.streams.node import PassOptions, StreamNode
from feedline.streams.packed import Packed


def offsets(node: StreamNode, options: PassOptions, at: RowPosition) -> dict[str, Any] | None:
    """What `continued` needs beside the position. None if this stream cannot change."""
    if not isinstance(mix := node.producer, Mix) or last_filter(node):
        return _identity(node) if _files_of(node) else None
    own = at.record.read.own
    # The producer's own state is from `skip` records before the position.
    since = mix.taken(options, own["given"] if own else 0, at.skip)
    sources = {
        name: {"place": place, **_identity(source), **({"skip": count} if count else {})}
        for place, (name, source, count) in enumerate(zip(mix.names, mix.inputs, since))
    }
    return {"maps": _maps(node), "sources": sources}


def continued(node: StreamNode, data: Mapping[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """`saved` is the state's position in the stream."""
    if "sources" not in data:
        count = _files_before(node, data, "the stream")
        require_own_state(saved, "files cannot be appended")
        return _on_files(node, saved, count) if saved["index"] or saved["skip"] else saved
    if not isinstance(mix := node.producer, Mix) or _maps(node) != data["maps"]:
        raise other_change("the stream is no longer a mix with the same maps after it")
    require_own_state(saved, "the mix cannot change")
    if not (index := saved["index"] + saved["skip"]):
        return saved
    own = saved["own"] or {"given": 0, "cycles": [0] * len(data["sources"]), "sources": []}
    before = own.get("left out", {}) | {
        name: _source_in(own, each) for name, each in data["sources"].items()
    }
    unused, sources = max(each["number"] for each in before.values()) + 1, []
    for name, source in zip(mix.names, mix.inputs):
        if (each := before.pop(name, None)) is None:
            each, unused = {"number": unused, "cycle": 0, "owed": 0, "at": _start()}, unused + 1
        elif each["is"] != _identity(source)["is"]:
            count = _files_before(source, each, repr(name))
            if each["at"]["index"] or each["at"]["skip"] or each["owed"]:
                each["at"] = _on_files(source, each["at"], count)
        sources.append(each)
    given = own["given"] + saved["skip"]
    keys = {"cycles": "cycle", "sources": "at", "numbers": "number", "owed": "owed"}
    own = {key: [each[name] for each in sources] for key, name in keys.items()}
    own |= {"given": given, "least": given + 1, "left out": before}
    return saved | {"index": index, "skip": 0, "records": index, "offset": index, "own": own}


def require_own_state(saved: Mapping[str, Any], what: str) -> None:
    if saved["own"] is None and saved["records"]:
        raise other_change(
            f"{what}, as the stream draws from the global random generators and so resumes by "
            "reading its pass again"
        )


def _source_in(own: Mapping[str, Any], source: Mapping[str, Any]) -> dict[str, Any]:
    place = source["place"]
    return {
        **{key: source[key] for key in ("is", "files", "names") if key in source},
        "number": own["numbers"][place] if "numbers" in own else place,
        "cycle": own["cycles"][place],
        "owed": source.get("skip", 0) + (own["owed"][place] if "owed" in own else 0),
        "at": own["sources"][place] if own["sources"] else _start(),
    }


def _start() -> dict[str, Any]:
    return SamplePosition(RecordPosition(0), 0).saved()


def _maps(node: StreamNode) -> str:
    return fingerprint(node.describe().removeprefix(node.producer.describe()))


def _identity(node: Node, text: str | None = None) -> dict[str, Any]:
    """`text` stands in for the node's description."""
    if isinstance(node, Source):
        return {"is": identity(node)}
    assert isinstance(node, StreamNode)
    files = _files_of(node)
    found = {"is": fingerprint(text or node.describe(), node.producer.window)}
    if not files:
        return found
    return {**found, "files": files.factory.file_count(), "names": _names(files.factory)}


def _names(factory: Factory) -> str:
    """Files of equal size would otherwise hide one that was put in among them."""
    return fingerprint(*(posixpath.basename(str(part)) for part in factory.parts or ()))


def _files_of(node: Node) -> Interleaved | None:
    """The streamed `read` that the node's rows come from, through maps, filters and packs."""
    while isinstance(node, StreamNode) and isinstance(node.producer, Packed | Budgeted):
        node = node.producer.inputs[0]
    found = node.producer if isinstance(node, StreamNode) else None
    return found if isinstance(found, Interleaved) and found.factory.opens_ahead else None


def _files_before(node: Node, saved: Mapping[str, Any], name: str) -> int:
    files, count = _files_of(node), saved.get("files", 0)
    if files and 0 < count <= files.factory.file_count():
        fewer = files.factory.first_files(count)
        text = node.describe().replace(files.factory.describe(), fewer.describe())
        if _identity(node, text)["is"] == saved["is"] and _names(fewer) == saved.get("names"):
            return int(count)
    raise other_change(f"{name} has changed otherwise than by files added after its last")


def _on_files(node: Node, at: Mapping[str, Any], count: int) -> dict[str, Any]:
    """A position from which the pass ends on the first `count` files."""
    assert isinstance(node, StreamNode)
    own = copy.deepcopy(at["own"])
    if isinstance(node.producer, Packed):
        own = own or {"documents": _start(), "tokens": 0, "rows": 0, "dtype": None}
        own["documents"] = _on_files(node.producer.inputs[0], own["documents"], count)
    elif isinstance(node.producer, Budgeted):
        own = own or {"samples": _start()}
        own["samples"] = _on_files(node.producer.inputs[0], own["samples"], count)
    else:
        own = {"parts": count, **(own or {})}
    return {**at, "own": own}

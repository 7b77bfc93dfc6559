"""The stored form of a loader's state. Older formats are migrated here, and nowhere else.

`torch.distributed.checkpoint` loads only the keys that a fresh loader's state has, and stores one
value for a key that several ranks have. So a loader has the same keys at every step, and what
differs by rank has a key of its own. The keys that all ranks share are those of format 1, so that
older checkpoints have them too.
"""

import copy
import json
from collections.abc import Mapping
from typing import Any

from feedline.common import checks
from feedline.plan.state import entry, reading

FORMAT = 3
_PLAIN_KEYS = ("epoch", "position", "step", "length", "seed", "order")
_LANE, _SKIPS = "lane ", "skipped "
_JSON_SCALARS = (type(None), bool, int, float, str)


def encode(nested: Any) -> str | tuple[Any]:
    """A nested value as one that no checkpointer takes apart: a string of JSON.

    What JSON would change or refuse, such as a tensor or a tuple in the state of a user's iterable,
    is left to the checkpointer's own serialiser: it is copied into a tuple of one.
    """
    if _is_json(nested):
        return json.dumps(nested, separators=(",", ":"))
    return (copy.deepcopy(nested),)


def decode(encoded: Any) -> Any:
    """A new copy of what `encode` was given."""
    if isinstance(encoded, str):
        return json.loads(encoded)
    (nested,) = encoded
    return copy.deepcopy(nested)


def _is_json(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_json(each) for key, each in value.items())
    return all(map(_is_json, value)) if type(value) is list else type(value) in _JSON_SCALARS


def pack(entries: Mapping[str, Any], rank: int) -> dict[str, Any]:
    """The state that holds these entries. docs/reference/stored-formats.md lists them."""
    shared = dict(entries)
    state = {"feedline": FORMAT, **{key: shared.pop(key) for key in _PLAIN_KEYS}}
    lanes = shared.pop("streams", {})
    state |= {f"{_LANE}{number}": encode(lane) for number, lane in lanes.items()}
    if "skipped" in shared:
        state["skipped"] = shared.pop("skipped")
        skips = encode([state["skipped"], shared.pop("skipped names")])
        # A checkpoint has every lane's key, whatever the number of ranks that loads it.
        is_divided = shared.get("lanes", 1) > 1
        owners = [f"in lane {number}" for number in lanes] if is_divided else [f"on rank {rank}"]
        state |= {_SKIPS + owner: skips for owner in owners}
    return state | {"structure": encode(shared)}


def unpack(state: Any) -> dict[str, Any]:
    """The entries of a state of any format, or of a list of every rank's."""
    if isinstance(state, list | tuple) and state:
        return _of_all_ranks(list(map(unpack, state)))
    if not isinstance(state, Mapping) or "feedline" not in state:
        raise ValueError(
            f"this is not a Feedline state: {checks.brief(state)}. "
            "Pass the dict that loader.state_dict() returned"
        )
    if type(number := state["feedline"]) is not int or not 1 <= number <= FORMAT:
        raise ValueError(
            f"the state has format {number!r}, and this Feedline reads formats up to "
            f"{FORMAT}. If a newer release saved it, upgrade"
        )
    if number < 3:
        return _migrated(state)
    entries = {key: entry(state, key) for key in _PLAIN_KEYS}
    with reading("structure"):
        entries.update(decode(entry(state, "structure")))
    for key, value in state.items():
        with reading(key):
            if key.startswith(_LANE):
                lane = dict(decode(value))
                entries.setdefault("streams", {})[int(key.removeprefix(_LANE))] = lane
            elif key.startswith(_SKIPS):
                count, names = decode(value)
                if "skipped" not in entries or count > entries["skipped"]:
                    entries |= {"skipped": count, "skipped names": names}
    return entries


def _of_all_ranks(ranks: list[dict[str, Any]]) -> dict[str, Any]:
    for number, each in enumerate(ranks):
        for key in (key for key in (*_PLAIN_KEYS, "lanes") if each.get(key) != ranks[0].get(key)):
            raise ValueError(
                f"state {number} of the list has {key} {each.get(key)!r}, but the first has "
                f"{ranks[0].get(key)!r}. Pass the states that all ranks saved at one step"
            )
    entries = max(ranks, key=lambda each: each.get("skipped", 0))
    if "streams" in entries:
        entries["streams"] = {n: lane for each in ranks for n, lane in each["streams"].items()}
    return entries


def _migrated(state: Mapping[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 hold their entries as they are. Format 2 has "changed" or skipped samples."""
    entries = copy.deepcopy(dict(state))
    if "skipped names" not in entries:
        entries.pop("skipped", None)  # A partial load leaves the fresh loader's count there.
    lacks_stream = "stream" not in entries and any(key.startswith(_LANE) for key in entries)
    if lacks_stream or (
        entries.pop("feedline") == 2 and not entries.keys() & {"changed", "skipped"}
    ):
        raise ValueError(
            "an earlier release saved this state, and some of its keys were not loaded. If it is "
            "in a checkpoint of torch.distributed.checkpoint, convert that with dcp_to_torch_save "
            "of torch.distributed.checkpoint.format_utils, and load the state from the result"
        )
    if "stream" in entries:
        with reading("stream"):
            lane, entries["lanes"] = entries.pop("shard", (0, 1))
            # Whether it drew is not known. A mix's outline has counts that differ by lane.
            own = {"drew": False} | ({"data": entries["data"]} if "data" in entries else {})
            entries["streams"] = {lane: entries.pop("stream") | own}
    if isinstance(entries.get("changed"), dict):
        with reading("changed"):
            _trust_files(entries["changed"].get("data", {}))
    return entries | {"draws by index": True}


def _trust_files(offsets: Mapping[str, Any]) -> None:
    """Drops the checksums of files' base names, which a release has compared already.

    They would now be refused where an appended file has the base name of an earlier one.
    """
    for extent in offsets.get("files", ()):
        del extent[2:]
    for source in offsets.get("sources", {}).values():
        _trust_files(source)

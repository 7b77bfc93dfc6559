"""Records what a loader gives and saves, and checks that today's code gives the same.

A case is a list of legs. A leg holds the checksum of each step and the states saved after some of
them. Each later leg loads the last state of the leg before it with `changed=True`.
"""

import functools
import json
import lzma
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from support import through_json

FIXTURES = Path(__file__).parent.parent / "fixtures/0.2"


@functools.cache
def recorded(name):
    return json.loads(lzma.decompress((FIXTURES / f"{name}.json.xz").read_bytes()))


def plain(value):
    if isinstance(value, Mapping):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if not hasattr(value, "dtype"):
        return value
    array = np.asarray(value)
    # The last bits of a float may depend on the processor.
    return (array.astype(float).round(3) if array.dtype.kind == "f" else array).tolist()


def checksum(value):
    return zlib.crc32(repr(plain(value)).encode())


def step_checksum(step):
    batch, info = step
    return checksum([batch, info.ids, info.valid, info.epoch, info.step])


def record_legs(make, legs, steps, stops):
    """`make(leg)` gives a leg's loader, which has `with_info=True`."""
    case = []
    for leg in range(legs):
        sums, states = [], {}
        with make(leg) as loader:
            if case:
                loader.load_state_dict(case[-1]["states"][stops[-1]], changed=True)
            for number, step in enumerate(loader.steps(steps), 1):
                sums.append(step_checksum(step))
                if number in stops:
                    states[number] = through_json(loader.state_dict())
        case.append({"steps": sums, "states": {stop: states[stop] for stop in stops}})
    return case


def _steps(loader, count, state=None, changed=False):
    with loader:
        if state:
            loader.load_state_dict(through_json(state), changed=changed)
        return list(map(step_checksum, loader.steps(count)))


def assert_replays(make, case, start=None):
    """Without the state `start`, the first leg is a new run."""
    last_state = start
    for number, leg in enumerate(case):
        expected = leg["steps"]
        given = _steps(make(number), len(expected), last_state, changed=True)
        assert given == expected, f"leg {number}, from its start"
        for stop, last_state in leg["states"].items():
            rest = expected[int(stop) :]
            assert _steps(make(number), len(rest), last_state) == rest, f"leg {number}, at {stop}"

"""What the real Chainer, Paddle, MXNet and LibTorch returned, as recorded in `vectors`."""

import json
from pathlib import Path

import numpy as np
import pytest


def cases(name, *kinds):
    recorded = json.loads((Path(__file__).parent / "vectors" / f"{name}.json").read_text())["cases"]
    chosen = [case for case in recorded if not kinds or case["kind"] in kinds]
    assert chosen
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case["id"])


def decode(value):
    if isinstance(value, list):
        return list(map(decode, value))
    if not isinstance(value, dict):
        return value
    if "tuple" in value:
        return tuple(decode(value["tuple"]))
    if "dict" in value:
        return {key: decode(item) for key, item in value["dict"].items()}
    if "float" in value:
        return float(value["float"])
    array = np.array(decode(value["data"]), value["dtype"]).reshape(value["shape"])
    return array[()] if value.get("scalar") else array

"""A record keeps the values that it had when it was yielded, whatever the iterable fills again."""

import array
import collections
import dataclasses
import types

import numpy as np
import pytest
import torch

import feedline as fl

COUNT = 70
Pair = collections.namedtuple("Pair", "values label")


@dataclasses.dataclass
class Fields:
    values: object


class Plain:
    def __init__(self, values):
        self.values = values


class Slotted:
    __slots__ = ("values",)

    def __init__(self, values):
        self.values = values


def same(buffer):
    return buffer


def zeros():
    return np.zeros(2, np.uint8)


def four_bytes():
    return bytearray(4)


# How to make a buffer, the record that shows it, and how to find it in the record.
KINDS = {
    "array": (zeros, same, same),
    "view": (zeros, lambda b: b[:1], same),
    "view of a view": (zeros, lambda b: b[None][0], same),
    "read-only view": (zeros, lambda b: np.broadcast_to(b, 2), same),
    "masked array": (zeros, np.ma.masked_array, same),
    "structured row": (zeros, lambda b: b.view([("a", "u1"), ("b", "u1")])[0], same),
    "tensor": (lambda: torch.zeros(2), same, same),
    "tensor on an array": (zeros, torch.from_numpy, same),
    "array on a tensor": (lambda: torch.zeros(2), torch.Tensor.numpy, same),
    "bytearray": (four_bytes, same, same),
    "array on a bytearray": (four_bytes, lambda b: np.frombuffer(b, np.uint8), same),
    "memoryview": (four_bytes, lambda b: memoryview(b)[:2], same),
    "array on a read-only memoryview": (
        four_bytes,
        lambda b: np.frombuffer(memoryview(b).toreadonly(), np.uint8),
        same,
    ),
    "array.array": (lambda: array.array("i", [0]), same, same),
    "list": (lambda: [0], same, same),
    "dict": (dict, same, same),
    "OrderedDict": (collections.OrderedDict, same, same),
    "deque": (lambda: collections.deque([0], 2), same, same),
    "nested": (zeros, lambda b: {"a": [(b, 1)]}, lambda r: r["a"][0][0]),
    "array of objects": (zeros, lambda b: np.array([b, None], object), lambda r: r[0]),
    "named tuple": (zeros, lambda b: Pair(b, 1), lambda r: r.values),
    "namespace": (zeros, lambda b: types.SimpleNamespace(values=b), lambda r: r.values),
    "dataclass": (zeros, Fields, lambda r: r.values),
    "bytearray in a dataclass": (four_bytes, Fields, lambda r: r.values),
    "object": (zeros, Plain, lambda r: r.values),
    "list in an object": (lambda: [0], Plain, lambda r: r.values),
    "object with slots": (zeros, Slotted, lambda r: r.values),
}


def refilling(kind, count):
    make, show, _ = KINDS[kind]
    buffers = [make() for _ in range(count)]
    for number in range(COUNT):
        buffers[number % count][0] = number
        yield show(buffers[number % count])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count", [1, 2, 9])
def test_a_loader_gives_each_record_as_it_was_yielded(kind, count):
    data = fl.stream(lambda: refilling(kind, count)).map(lambda r: int(KINDS[kind][2](r)[0]))
    batches = fl.Loader(data, 20, shuffle=True, workers=0)
    assert sorted(np.concatenate(list(batches))) == list(range(COUNT))


@pytest.mark.parametrize("how", [{"workers": 0}, {"executor": "thread", "workers": 2}])
@pytest.mark.parametrize(
    "follow",
    [
        same,
        lambda data: data.filter(lambda row: True),
        lambda data: fl.mix({"a": data}),
        lambda data: data.pack(2).map(lambda row: row["tokens"]),
        lambda data: data.cache(),
        list,
    ],
)
def test_buffers_may_be_reused_ahead_of_anything(follow, how):
    data = follow(fl.stream(lambda: refilling("array", 3)))
    assert np.concatenate(list(fl.Loader(data, 8, **how)))[:, 0].tolist() == list(range(COUNT))


def test_an_array_that_nothing_else_holds_is_not_copied():
    addresses = []

    def fresh():
        for _ in range(5):
            yield {"x": noted(np.zeros(2000))}

    def noted(values):
        addresses.append(values.ctypes.data)
        return values

    assert [row["x"].ctypes.data for row in list(fl.stream(fresh))] == addresses

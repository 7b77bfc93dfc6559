import copy
import os

import numpy as np
import pytest
import torch
from recorded import cases, decode
from support import Function, assert_same

from feedline.compat import chainer

ITERATORS = [
    pytest.param(chainer.SerialIterator, id="serial"),
    pytest.param(lambda *a, **k: chainer.MultithreadIterator(*a, n_threads=3, **k), id="threads"),
    pytest.param(
        lambda *a, **k: chainer.MultiprocessIterator(*a, n_processes=1, **k), id="process"
    ),
]
each_iterator = pytest.mark.parametrize("kind", ITERATORS)
FIELDS = "current_position", "epoch", "is_new_epoch", "epoch_detail", "previous_epoch_detail"


class Scripted:
    """An order sampler that gives these orders, and notes the positions it was called at."""

    def __init__(self, orders):
        self.orders, self.positions = list(orders), []

    def __call__(self, order, position):
        self.positions.append(position)
        return np.array(self.orders.pop(0), np.int64)


@cases("chainer_statemachine", "statemachine")
def test_statemachine(case):
    orders = case["orders"]
    sampler = orders and Scripted(orders[1:])
    state = chainer.IteratorState(**case["start"], order=orders and np.array(orders[0], np.int64))
    for expected in case["steps"]:
        arguments = state, case["batch_size"], case["repeat"], sampler, case["n"]
        # Chainer gives empty batches for ever when batch_size is below 1.
        if "error" in expected or case["batch_size"] < 1:
            with pytest.raises(ValueError):
                chainer.iterator_statemachine(*arguments)
            return
        before = orders and (state.order, state.order.copy())
        state, indices = chainer.iterator_statemachine(*arguments)
        assert (None if indices is None else indices.tolist()) == expected["indices"]
        assert state[:3] == tuple(expected[field] for field in FIELDS[:3])
        if orders:
            assert (
                np.array_equal(*before) and state.order.tolist() == orders[expected["order_index"]]
            )
            assert sampler.positions == expected["sampler_positions"]
            sampler.positions.clear()


def make(kind, case, orders):
    how = {"order_sampler": Scripted(orders)} if orders else {"shuffle": False}
    return kind(range(case["n"]), case["batch_size"], case["repeat"], **how)


def assert_stands(iterator, expected):
    assert {field: getattr(iterator, field) for field in FIELDS} == {f: expected[f] for f in FIELDS}


def assert_steps(iterator, steps):
    for expected in steps:
        assert next(iterator, None) == expected["indices"]
        assert_stands(iterator, expected)


@each_iterator
@cases("chainer_statemachine", "serial_iterator")
def test_iterators(case, kind):
    if case["n"] == 0:  # Chainer divides by zero.
        with pytest.raises(ValueError, match="empty"):
            make(kind, case, None)
        return
    with make(kind, case, case["orders"]) as iterator:
        assert_stands(iterator, case["initial"])
        assert_steps(iterator, case["steps"])


def save(iterator):
    saved = {}
    iterator.serialize(lambda key, value: saved.setdefault(key, np.array(value)) is None or value)
    return saved


def load(iterator, saved):
    def as_chainer_loads(key, value):
        if isinstance(value, np.ndarray):
            value[...] = saved[key]
            return value
        return type(value)(saved[key])

    iterator.serialize(as_chainer_loads)


@each_iterator
@cases("chainer_statemachine", "serialize")
def test_serialize(case, kind):
    orders = case["orders"]
    with make(kind, case, orders) as iterator:
        for _ in range(case["steps_before"]):
            next(iterator)
        saved = save(iterator)
    assert {key: value.tolist() for key, value in saved.items()} == case["state"]
    assert {key: value.dtype.name for key, value in saved.items()} == case["state_dtypes"]
    with make(kind, case, orders and [orders[0][::-1], *orders[case["orders_used"] :]]) as fresh:
        load(fresh, saved)
        assert_stands(fresh, case["restored"])
        assert_steps(fresh, case["steps_after"])


@each_iterator
@cases("chainer_statemachine", "reset")
def test_reset(case, kind):
    with make(kind, case, case["orders"]) as iterator:
        for _ in range(case["steps_before"]):
            iterator.next()
        iterator.reset()
        assert_stands(iterator, case["restored"])
        assert_steps(iterator, case["steps_after"])


@each_iterator
@cases("chainer_statemachine", "shuffle_sampler")
def test_the_stock_shuffle(case, kind):
    seed, arguments = case["random_state_seed"], (range(case["n"]), case["batch_size"])
    sampler = chainer.ShuffleOrderSampler(np.random.RandomState(seed))
    with kind(*arguments, order_sampler=sampler) as iterator:
        assert_steps(iterator, case["steps"])
    np.random.seed(seed)
    with kind(*arguments) as iterator:
        assert_steps(iterator, case["steps"])


@each_iterator
def test_a_snapshot_goes_on_with_the_same_shuffles_in_later_epochs(kind):
    with kind(range(10), 4) as unbroken, kind(range(10), 4) as resumed:
        for _ in range(9):
            next(unbroken)
            load(resumed, save(unbroken))
            assert [next(resumed) for _ in range(6)] == [next(unbroken) for _ in range(6)]
        without_generator = {k: v for k, v in save(unbroken).items() if k != "shuffle_generator"}
        load(resumed, without_generator)
        assert resumed.epoch_detail == unbroken.epoch_detail


@each_iterator
def test_positions_wrap_and_every_batch_is_full(kind):
    with kind(range(100), 32) as iterator:
        steps = [(len(next(iterator)), iterator.current_position) for _ in range(10)]
    assert steps == [(32, position) for position in (32, 64, 96, 28, 60, 92, 24, 56, 88, 20)]


@each_iterator
def test_an_error_in_the_dataset_leaves_the_position(kind):
    with kind(Function(6, lambda i: 1 // (i - 3)), 2, shuffle=False) as iterator:
        next(iterator)
        with pytest.raises(ZeroDivisionError):
            next(iterator)
        assert iterator.current_position == 2


def test_the_multiprocess_iterator_reads_in_processes():
    with chainer.MultiprocessIterator(Function(9, lambda i: os.getpid()), 2, n_processes=2) as it:
        assert len({pid for _ in range(9) for pid in next(it)} - {os.getpid()}) == 2


A = np.array
REFUSED = {
    # Chainer changes or drops data here, or pads in a way that looks accidental.
    *("pad_fraction_into_int", "pad_negative_into_uint8", "pad_nan_into_int"),
    *("pad_negative_into_bool", "ragged_pad_row_vector", "tuple_pad_list"),
    *("rank_mismatch_padded_square", "rank_mismatch_padded_0d"),
    *("tuple_pad_too_long", "dict_pad_extra_key", "tuple_later_longer", "dict_later_extra_key"),
}
# Chainer casts to the first example's dtype here.
PROMOTED = {"text is cut to the first example's width", "first example's dtype wins"}


def padded_by_hand(examples, padding):
    arrays = list(map(np.asarray, examples))
    batch = np.full((len(arrays), max(map(len, arrays))), padding, np.result_type(*arrays))
    for row, array in zip(batch, arrays):
        row[: len(array)] = array
    return batch


def by_field(examples, padding):
    """The plain reading of a batch that Chainer refuses for no good reason."""
    first = examples[0]
    if isinstance(first, tuple):
        return tuple(by_field(column, padding) for column in zip(*examples))
    if isinstance(first, dict):
        return {key: by_field([example[key] for example in examples], padding) for key in first}
    if any(isinstance(example, str) or example is None for example in examples):
        return list(examples)
    return A(list(examples)) if padding is None else padded_by_hand(examples, padding)


ACCEPTED = {
    *("scalar_str", "scalar_none", "list_ragged_padded", "mixed_array_then_scalar"),
    *("mixed_array_then_list", "tuple_with_text", "tuple_nested_dict", "dict_nested_dict"),
    "batch_is_array",
}


@cases("chainer_concat")
def test_concat_examples(case):
    batch, padding = decode(case["batch"]), decode(case["padding"])
    if case["id"] in REFUSED or ("error" in case and case["id"] not in ACCEPTED):
        with pytest.raises((TypeError, ValueError)):
            chainer.concat_examples(batch, padding=padding)
        return
    if case["id"] in ACCEPTED or case.get("quirk") in PROMOTED:
        expected = by_field(batch, padding)
    else:
        expected = decode(case["result"])
    assert_same(chainer.concat_examples(batch, case.get("device"), padding), expected)


def test_to_device():
    x = np.ones(2)
    assert chainer.to_device(None, x) is x and chainer.to_device("@numpy", x) is x
    assert_same(chainer.to_device(-1, torch.from_numpy(x)), x)
    assert chainer.concat_examples([(x, 1)], torch.device("meta"))[1].is_meta


@each_iterator
def test_attributes_may_be_changed_on_the_way_and_a_copy_is_independent(kind):
    with kind(range(20), 2, False, False) as iterator:
        next(iterator)
        iterator.batch_size = 6
        with copy.copy(iterator) as twin:
            assert list(twin) == list(iterator) == [list(range(i, i + 6)) for i in (2, 8, 14)]
        iterator.dataset = "abc"
        iterator.reset()
        assert list(iterator) == [["a", "b", "c"]]

"""The transfer stage's order and leases, on a device whose copies are slow and asynchronous."""

import gc
import sys
import threading

import numpy as np
import pytest
import torch
from deliver import slow_device
from support import Function, eventually, on_each_executor

import feedline as fl

WIDE = np.arange(96, dtype=np.float32)[:, None] + np.zeros(2**17, np.float32)


@pytest.fixture
def driver(monkeypatch):
    driver, cupy, cupyx = slow_device.modules()
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setitem(sys.modules, "cupyx", cupyx)
    yield driver
    del sys.modules["feedline.deliver.cupy"]
    gc.collect()
    for stream in driver.streams:
        stream.queue.shutdown()


def rows_of(batch):
    values = batch.get()
    assert (values == values[:, :1]).all()
    return values[:, 0].tolist()


@on_each_executor
@pytest.mark.parametrize("refuses", [False, True])
def test_no_buffer_is_reused_before_the_device_has_read_it(driver, how, refuses):
    driver.refuses_to_register = refuses
    data = Function(len(WIDE), WIDE.__getitem__)
    with fl.Loader(data, 2, shuffle=True, framework="cupy", with_info=True, **how) as loader:
        steps = list(loader.steps(100))  # Nothing waits for the device yet.
    assert [rows_of(batch) for batch, _ in steps] == [info.ids.tolist() for _, info in steps]


@on_each_executor
def test_the_device_reads_from_where_the_batch_was_collated(driver, how):
    with fl.Loader(WIDE, 8, framework="cupy", **how) as loader:
        for batch in loader.steps(120):
            batch.get()
        assert all(is_registered for _, is_registered, _ in driver.copies)
        assert threading.current_thread() not in {thread for *_, thread in driver.copies}
        assert 0 < driver.registrations < 60
    eventually(lambda: gc.collect() >= 0 and not driver.registered)


def test_the_next_two_batches_are_sent_during_the_step(driver):
    with fl.Loader(WIDE[:, :4], 1, framework="cupy", workers=0) as loader:
        for step, _ in enumerate(loader.steps(12), 1):
            assert loader.state_dict()["step"] == step
        eventually(lambda: len(driver.copies) >= 14)
        assert [first for first, *_ in driver.copies] == list(range(14))


@on_each_executor
def test_batches_sent_ahead_are_dropped_when_the_loader_moves(driver, how):
    with fl.Loader(WIDE, 2, framework="cupy", **how) as loader:
        list(loader.steps(7))
        state = loader.state_dict()
        list(loader.steps(9))
        loader.load_state_dict(state)
        assert rows_of(loader.peek()) == [14, 15]
        assert list(map(rows_of, loader.steps(2))) == [[14, 15], [16, 17]]
        loader.close()
        assert list(map(rows_of, loader.steps(1))) == [[18, 19]]


def test_the_current_device_is_looked_up_as_a_loop_begins(driver):
    loader = fl.Loader(WIDE[:8], 2, framework="cupy", device="cuda")
    assert {batch.device.id for batch in loader} == {0}
    sys.modules["cupy"].cuda.Device(1).use()
    assert {batch.device.id for batch in loader} == {1}


def test_to_device_leaves_the_array_free_to_be_refilled(driver):
    array = WIDE[:2].copy()
    moved = fl.to_device(array, 0, "cupy")
    array[:] = 9
    assert rows_of(moved) == [0, 1]


@pytest.mark.parametrize("device", [None, "meta"])
@pytest.mark.parametrize("collate", [None, torch.stack])
def test_one_batch_taken_in_inference_mode_spoils_no_later_one(device, collate):
    data = list(torch.ones(600, 2))
    batches = iter(fl.Loader(data, 2, framework="torch", device=device, collate=collate, workers=0))
    for _ in range(100):
        with torch.inference_mode():
            next(batches)
        assert not next(batches).is_inference()


def test_a_tensor_keeps_its_subclass():
    class Picture(torch.Tensor):
        pass

    collate = lambda rows: torch.tensor(rows).as_subclass(Picture)  # noqa: E731
    loader = fl.Loader([1, 2], 2, collate=collate, device=torch.device("meta"))
    assert [type(batch) for batch in loader] == [Picture]

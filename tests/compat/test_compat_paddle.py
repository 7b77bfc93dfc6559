import contextlib
import gc
import itertools
import os
import queue
import random
import threading
import time
import traceback

import numpy as np
import paddle
import pytest
from recorded import cases, decode
from support import assert_same, eventually

from feedline.compat import paddle as compat

pytestmark = pytest.mark.heavy


def reader_of(items, raises=False):
    def read():
        yield from items
        if raises:
            raise RuntimeError("the source failed")

    return read


def drop_last(case):
    return {} if case["drop_last"] is None else {"drop_last": case["drop_last"]}


@cases("paddle_reader", "batch")
def test_batch(case):
    arguments = reader_of(range(case["n"])), case["batch_size"]
    if "error" in case:
        with pytest.raises({"ValueError": ValueError, "TypeError": TypeError}[case["error"]]):
            compat.batch(*arguments, **drop_last(case))
        return
    batches = list(compat.batch(*arguments, **drop_last(case))())
    # Paddle drops the short batch unless drop_last is the very object False.
    sizes = [*case["sizes"], 1] if case["id"] == "batch_n10_b3_0" else case["sizes"]
    assert list(map(len, batches)) == sizes
    assert list(itertools.chain(*batches)) == list(range(sum(sizes)))


def one_pass(reader):
    if reader.iterable:
        return list(reader())
    steps = []
    reader.start()
    with pytest.raises(compat.EOFException):
        while True:
            steps.append(reader.read())
    reader.reset()
    return steps


@cases("paddle_reader", "pyreader")
def test_pyreader(case):
    samples = reader_of([(index,) for index in range(case["n"])])
    groups = compat.batch(samples, case["batch_size"], **drop_last(case))
    reader = compat.PyReader([compat.data("x", [-1], "int64")], 4, iterable=case["iterable"])
    places = [paddle.CPUPlace()] * case["places"]
    if case["mode"] == "sample":
        reader.decorate_sample_generator(
            samples, case["batch_size"], **drop_last(case), places=places
        )
    elif case["mode"] == "sample_list":
        reader.decorate_sample_list_generator(groups, places)
    else:
        reader.decorate_batch_generator(lambda: (list(np.array(g).T) for g in groups()), places)
    # Paddle's current IR refuses iterable=False, which its older one ran.
    for epoch in case.get("legacy_ir", case)["epochs"]:
        leftover = case["mode"] == "batch" and case["places"] == 2 and case["drop_last"]
        with pytest.warns(UserWarning, match="dropped") if leftover else contextlib.nullcontext():
            steps = one_pass(reader)
        expected = epoch if case["places"] > 1 else [[span] for span in epoch]
        assert [[feed["x"].tolist() for feed in step] for step in steps] == [
            [list(range(*span)) for span in step] for step in expected
        ]


def test_without_drop_last_a_short_group_of_places_is_kept():
    reader = compat.PyReader([compat.data("x", [-1], "int64")], return_list=True)
    reader.decorate_sample_generator(reader_of([(1,), (2,), (3,)]), 1, False, ["cpu", "cpu"])
    assert_same(list(reader), [[[np.array([1])], [np.array([2])]], [[np.array([3])]]])


# Paddle truncates, wraps, invents or drops values here.
LOSSY = "float_to_int64", "array_overflow_uint8", "none_field", "too_few_fields", "too_many_fields"


@cases("paddle_reader", "feed")
def test_feeds(case):
    given, name = decode(case["input"]), case["id"]
    reader = compat.PyReader([compat.data(**variable) for variable in case["feed"]], 2)
    if case["mode"] == "sample":
        reader.decorate_sample_generator(reader_of(given), len(given))
    elif case["mode"] == "sample_list":
        reader.decorate_sample_list_generator(reader_of([given]))
    else:
        reader.decorate_batch_generator(reader_of([given]))
    if "_bare_" in name:  # A bare sample is the one field, where Paddle drops values or fails.
        expected = [{"x": np.array(given, case["feed"][0]["dtype"]).reshape(2, -1)}]
    elif "error" in case or name.endswith(LOSSY):
        with pytest.raises((TypeError, ValueError)):
            list(reader)
        return
    else:
        # The current IR flattens lists in one mode only; the older one does not.
        recorded = case["legacy_ir"] if name == "feed_sample_list_python_list_free_dims" else case
        expected = [{key: decode(v) for key, v in batch.items()} for batch in recorded["batches"]]
    assert_same(list(reader), [expected])


@pytest.mark.parametrize("iterable", [True, False])
def test_a_real_executor_takes_the_feeds_of_real_variables(iterable):
    paddle.enable_static()
    try:
        program = paddle.static.Program()
        with paddle.static.program_guard(program, paddle.static.Program()):
            image = paddle.static.data("image", [None, 2, 2], "float32")
            label = paddle.static.data("label", [None, 1], "int64")
            total = image.sum() + label.sum().astype("float32")
        reader = compat.PyReader([image, label], capacity=2, iterable=iterable)
        samples = reader_of([(np.full(4, float(index)), index) for index in range(5)])
        reader.decorate_sample_list_generator(compat.batch(samples, 2), paddle.CPUPlace())
        executor = paddle.static.Executor(paddle.CPUPlace())
        totals = [executor.run(program, feed, [total])[0] for feed in one_pass(reader)]
    finally:
        paddle.disable_static()
    assert totals == [5, 25, 20]


def test_a_generators_error_reaches_the_consumer_and_leaving_early_ends_the_threads():
    gc.collect()  # Earlier tests' loaders would otherwise end their threads during this one.
    before = threading.active_count()
    reader = compat.PyReader([compat.data("x", [-1])], 2)
    reader.decorate_sample_generator(reader_of([(1,)] * 4, raises=True), 2)
    next(iter(reader))
    steps = []
    with pytest.raises(RuntimeError, match="the source failed") as caught:
        steps.extend(reader)
    assert len(steps) == 2 and "in read" in "".join(traceback.format_exception(caught.value))
    eventually(lambda: threading.active_count() == before)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: compat.PyReader(["x"]), "name, shape and dtype"),
        (lambda: iter(compat.PyReader(return_list=True)), "decorate_"),
        (lambda: compat.PyReader(return_list=True).start(), "iterable=False"),
        (lambda: iter(compat.PyReader(return_list=True, iterable=False)), r"start\(\)"),
        (lambda: compat.PyReader(return_list=True, iterable=False).read(), r"call start\(\)"),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        misuse()


def fail_on_negative(x):
    if x < 0:
        raise ValueError(x)
    return x


FUNCTIONS = {
    "double": lambda x: 2 * x,
    "square": lambda x: x * x,
    "add": lambda *xs: sum(xs),
    "pair": lambda *xs: xs,
    "fail_on_negative": fail_on_negative,
}
ERRORS = {error.__name__: error for error in (RuntimeError, ValueError, compat.ComposeNotAligned)}
# Paddle fails on None or array items, and reads one item more than firstn gives.
HARMLESS = {
    "compose_none_item": lambda inputs: list(zip(*inputs)),
    "buffered_array_items": lambda inputs: inputs[0],
    "firstn_reads_one_extra": lambda inputs: inputs[0],
}


@cases("paddle_reader", "decorator")
@pytest.mark.filterwarnings("ignore:compose ignores check_align")
def test_decorators(case):
    inputs, options = decode(case["inputs"]), dict(case["args"])
    readers = [reader_of(items, case.get("source_raises_at_end")) for items in inputs]
    function = [FUNCTIONS[options.pop("func")]] if "func" in options else []
    expected, error = decode(case.get("output", [])), case.get("error") or case.get("cause")
    if case["id"] in HARMLESS:
        expected, error = HARMLESS[case["id"]](inputs), None
    output = []
    with pytest.raises(ERRORS[error]) if error else contextlib.nullcontext():
        decorated = getattr(compat, case["op"])(*function, *readers, **options)
        output.extend(decorated())
        assert_same(list(decorated()), expected)
    assert_same(output, expected)


def test_cache_reads_once_when_it_is_made():
    runs = []
    cached = compat.cache(lambda: runs.append(1) or [1, 2])
    assert runs == [1] and list(cached()) == list(cached()) == [1, 2] and runs == [1]


def test_shuffle_permutes_each_buffer():
    random.seed(0)
    shuffled = compat.shuffle(reader_of(range(25)), 10)
    first, second = list(shuffled()), list(shuffled())
    assert first != second and [x // 10 for x in first] == [x // 10 for x in range(25)]
    assert sorted(first) == list(range(25))


def test_buffered_reads_ahead_and_hands_over_the_very_items():
    items, read = [np.ones(1) for _ in range(50)], []
    buffered = compat.buffered(lambda: (read.append(1) or item for item in items), 5)()
    assert next(buffered) is items[0]
    eventually(lambda: len(read) >= 6)
    assert len(read) <= 13
    buffered.close()


def test_xmap_readers_maps_in_parallel():
    running, together = set(), []

    def slow(x):
        running.add(x)
        time.sleep(0.02)
        together.append(len(running))
        running.remove(x)
        return x

    assert list(compat.xmap_readers(slow, reader_of(range(30)), 3, 4)()) == list(range(30))
    assert max(together) == 3


def test_multiprocess_reader_reads_each_reader_whole_in_its_own_process():
    def reader(name, count):
        return lambda: ((name, index, os.getpid(), np.random.random()) for index in range(count))

    items = list(compat.multiprocess_reader([reader("a", 500), reader("b", 7)], queue_size=60)())
    for name, count in (("a", 500), ("b", 7)):
        assert [item[1] for item in items if item[0] == name] == list(range(count))
    assert len({item[2] for item in items} - {os.getpid()}) == 2
    assert len({item[3] for item in items}) == 507
    seen = []
    with pytest.raises(RuntimeError, match="the source failed"):
        seen.extend(compat.multiprocess_reader([reader_of([None, 2], raises=True)])())
    assert seen == [None, 2]


def test_without_a_feed_list_a_step_is_a_list_of_tensors():
    reader = compat.PyReader(capacity=2)
    samples = reader_of([(np.ones(2, "f4"), 7)] * 2)
    reader.decorate_sample_list_generator(paddle.batch(samples, 2), paddle.CPUPlace())
    ((image, label),) = reader()
    assert isinstance(image, paddle.Tensor) and label.tolist() == [7, 7]


def test_buffered_holds_nothing_back_from_a_reader_that_waits_for_its_consumer():
    mail = queue.Queue()
    mail.put(0)
    for item in compat.buffered(lambda: (mail.get(timeout=10) for _ in range(200)), 50)():
        mail.put(item + 1)
    assert item == 199


def test_multiprocess_reader_loses_nothing_when_a_reader_imports_torch():
    def read():
        import torch

        yield from torch.arange(50).tolist()

    assert list(compat.multiprocess_reader([read])()) == list(range(50))


@pytest.mark.filterwarnings("error")
def test_a_py_reader_in_a_job_of_several_trainers_asks_for_no_shard(monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINER_ID", "1")
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "2")
    reader = compat.PyReader([compat.data("x", [-1], "int64")])
    reader.decorate_sample_generator(reader_of([0, 1, 2, 3]), 2)
    assert [feeds[0]["x"].tolist() for feeds in reader()] == [[0, 1], [2, 3]]

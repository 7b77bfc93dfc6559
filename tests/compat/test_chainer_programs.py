"""What programs written for Chainer ask of its iterators and converters."""

import copy
import pickle

import numpy as np
import pytest
from support import assert_same, run_script

from feedline.compat import chainer


def test_converters_can_stack_one_field():
    concat = chainer.convert._concat_arrays
    assert_same(concat([np.array([1]), np.array([2, 3])], -1), np.array([[1, -1], [2, 3]]))
    assert_same(concat([(1, 2), (3, 4)], None), np.array([[1, 2], [3, 4]]))
    assert_same(concat([0.5, 2.0], None), np.array([0.5, 2.0]))


@pytest.mark.parametrize("key", ["order", "_order"])
@pytest.mark.parametrize(
    ("epoch", "position", "previous"), [(0, 0, None), (0, 1, 0.0), (0, 4, 0.25), (2, 0, 1.75)]
)
def test_older_snapshots_load(key, epoch, position, previous):
    order = np.arange(8)[::-1]
    saved = {"current_position": position, "epoch": epoch, "is_new_epoch": False, key: order}
    iterator = chainer.SerialIterator(range(8), 2)
    iterator.serialize(lambda name, value: saved[name])
    assert iterator.previous_epoch_detail == previous
    assert iterator.next() == [7 - position, 6 - position]


@pytest.mark.parametrize(
    ("kind", "options"),
    [(chainer.MultithreadIterator, {}), (chainer.MultiprocessIterator, {"n_processes": 1})],
)
def test_a_running_iterator_pickles_and_goes_on(kind, options):
    with kind(list(range(5)), 2, **options) as iterator:
        iterator.next(), iterator.next()
        twins = pickle.loads(pickle.dumps(iterator)), copy.deepcopy(iterator)
        expected = [iterator.next() for _ in range(8)]
    for twin in twins:
        with twin:
            assert [twin.next() for _ in range(8)] == expected


def test_chainers_own_classes_are_honoured_where_it_is_imported(tmp_path):
    """Chainer does not import under NumPy 2, so a small package stands in for it."""
    (tmp_path / "chainer/dataset").mkdir(parents=True)
    (tmp_path / "chainer/dataset/iterator.py").write_text("class Iterator: pass")
    (tmp_path / "chainer/__init__.py").write_text(
        "from chainer.dataset.iterator import Iterator\n"
        "get_device = lambda device: device\n"
        "class Device:\n"
        "    def send(self, array): return f'sent {array}'"
    )
    program = """
        from feedline.compat import chainer as ours
        import chainer

        for kind in ours.SerialIterator, ours.MultithreadIterator, ours.MultiprocessIterator:
            assert isinstance(kind([1, 2], 2), chainer.Iterator)
        batch = ours.SerialIterator([{"x": 1}, {"x": 2}], 2, shuffle=False).next()
        print(ours.concat_examples(batch, chainer.Device()))
    """
    assert run_script(tmp_path, program).stdout == "{'x': 'sent [1 2]'}\n"

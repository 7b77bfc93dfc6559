"""What user code draws from generators other than `random_map`'s is repeatable, or refused."""

import itertools
import os
import random

import numpy as np
import pytest
import torch
from support import Function, flat, numbers, through_json

import feedline as fl
from feedline.compat.torch import DataLoader

THREADS = {"executor": "thread", "workers": 2}
PROCESSES = {"executor": "process", "workers": 2}
DRAWS = {
    "random": lambda _=None: random.gauss(0, 1),
    "numpy": lambda _=None: np.random.normal(),
    "torch": lambda _=None: torch.randn(()).item(),
}


def draw_from_each(_=None):
    return [draw() for draw in DRAWS.values()]


def seed_all():
    random.seed(1), np.random.seed(1), torch.manual_seed(1)


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.PCG64])
@pytest.mark.parametrize("stream", [False, True])
def test_the_loop_keeps_its_own_draws_even_between_a_pair_of_normals(stream, bits):
    usual, own = np.random.get_bit_generator(), bits()
    np.random.set_bit_generator(own)
    try:
        seed_all()
        expected = [draw_from_each() for _ in range(12)]
        data = fl.stream(lambda: map(draw_from_each, range(3))) if stream else numbers(3)
        loader = fl.Loader(data.map(draw_from_each), 1, workers=0)
        seed_all()
        assert [draw_from_each() for _ in range(4) for _ in loader] == expected
        assert np.random.get_bit_generator() is own
    finally:
        np.random.set_bit_generator(usual)


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize("step", ["map", "filter"])
def test_draws_on_threads_are_refused_before_the_first_batch(name, step):
    draw, rows = DRAWS[name], fl.stream(lambda: range(99))
    data = numbers(99).map(draw) if step == "map" else rows.filter(lambda _: draw() > 0)
    refusal = pytest.raises(ValueError, match="global random generators.*executor='process'")
    with fl.Loader(data, 4, executor="thread", workers=1) as loader, refusal:
        next(iter(loader))


def test_so_are_draws_that_begin_in_a_later_epoch():
    class Later(Function):
        def set_epoch(self, epoch):
            self.function = DRAWS["numpy"] if epoch else float

    with fl.Loader(Later(8, float), 4, **THREADS) as loader:
        assert flat(loader) == list(range(8))
        with pytest.raises(ValueError, match="global random generators"):
            [flat(loader) for _ in range(200)]


@pytest.mark.parametrize("row", [2777, 5555])
def test_and_a_single_draw_while_the_loop_draws_from_another_generator(row):
    data = numbers(9999).map(lambda n: random.random() if n == row else 0.0)
    seen = []
    refusal = pytest.raises(ValueError, match="global random generators")
    with fl.Loader(data, 4, **THREADS) as loader, refusal:
        for batch in loader:
            seen += (batch * DRAWS["torch"]()).tolist()
    assert not any(seen)


@pytest.mark.parametrize("how", [{}, THREADS])
def test_the_loops_own_draws_never_get_pure_data_refused(how):
    def make():
        return fl.Loader(fl.concat(fl.stream(lambda: range(900)).map(int)).map(int), 3, **how)

    seed_all()
    expected = [draw_from_each() for _ in range(300)]
    seed_all()
    with make() as loader, make() as resumed:
        seen = [(batch.tolist(), draw_from_each()) for batch in loader.steps(150)]
        resumed.load_state_dict(through_json(loader.state_dict()))
        seen += [(batch.tolist(), draw_from_each()) for batch in resumed]
    assert seen == list(zip(np.arange(900).reshape(-1, 3).tolist(), expected))


def test_nor_is_code_that_differs_from_run_to_run_for_another_reason():
    count = itertools.count()
    with fl.Loader(numbers(400).map(lambda _: next(count)), 4, **THREADS) as loader:
        assert len([draw_from_each() for _ in loader]) == 100


def test_a_draw_that_does_not_reach_the_samples_is_allowed_on_threads():
    with fl.Loader(numbers(99).map(lambda n: n + random.randrange(1)), 4, **THREADS) as loader:
        assert flat(loader) == list(range(99))


def interrupted(make, steps, before, after):
    """One epoch, whose rest is made by a new loader."""
    with fl.Loader(make(), 4, **before) as loader, fl.Loader(make(), 4, **after) as resumed:
        seen = flat(loader.steps(steps))
        resumed.load_state_dict(through_json(loader.state_dict()))
        return seen + flat(resumed)


def test_a_stream_that_draws_is_seeded_under_threads_too():
    def make():
        return fl.stream(lambda: map(DRAWS["numpy"], range(40)))

    assert interrupted(make, 3, THREADS, THREADS) == flat(fl.Loader(make(), 4, workers=0))


def shuffling_late():
    def records():
        yield from range(200)
        yield from random.sample(range(200, 400), 200)

    return fl.stream(records)


LATE = {
    "plain": shuffling_late,
    "packed": lambda: shuffling_late().map(lambda x: [x]).pack(1).map(lambda row: row["tokens"][0]),
}


@pytest.mark.parametrize("kind", LATE)
@pytest.mark.parametrize("steps", [10, 49, 50, 51, 75])
def test_a_late_draw_resumes_exactly_if_the_stream_was_not_read_ahead(kind, steps):
    inline = {"prefetch": 0, "workers": 0}
    whole = flat(fl.Loader(LATE[kind](), 4, **inline))
    assert interrupted(LATE[kind], steps, inline, {} if steps > 50 else inline) == whole


@pytest.mark.parametrize("kind", LATE)
def test_one_that_was_made_on_the_thread_refuses_the_resume(kind):
    with pytest.raises(RuntimeError, match="global random generators.*prefetch=0"):
        interrupted(LATE[kind], 75, {}, {})


def test_unless_any_records_will_do():
    with fl.Loader(shuffling_late(), 4) as loader, fl.Loader(shuffling_late(), 4) as resumed:
        list(loader.steps(75))
        resumed.load_state_dict(loader.state_dict(), changed=True)
        assert len(flat(resumed)) == 100


class Stateful:
    """It shuffles as a pass begins, and may also draw for each record."""

    def __init__(self, noise):
        self.noise, self.given, self.made = noise, 0, 0

    def __iter__(self):
        for n in np.random.permutation(40)[self.given :]:
            self.given, self.made = self.given + 1, self.made + 1
            yield n + (self.noise and random.random())
        self.given = 0

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


@pytest.mark.parametrize("steps", [1, 6])
def test_an_iterable_whose_own_state_lacks_its_draws_resumes_exactly(steps):
    assert interrupted(lambda: Stateful(True), steps, {}, {}) == flat(fl.Loader(Stateful(True), 4))


def test_one_that_draws_only_as_it_opens_reads_nothing_again():
    first, second = made = [Stateful(False), Stateful(False)]
    assert sorted(interrupted(iter(made).__next__, 6, {}, {})) == list(range(40))
    assert first.made >= 24 and second.made == 16


class Seeded:
    """A transform with Albumentations' hook."""

    def __init__(self, seed=None):
        self.set_random_seed(seed)

    def set_random_seed(self, seed):
        self.generator = np.random.default_rng(seed)

    def __call__(self, _):
        return self.generator.random()


class Stated:
    """A transform with MONAI's hook."""

    def set_random_state(self, seed=None, state=None):
        self.generator = state or np.random.RandomState(seed)
        return self

    def __call__(self, _):
        return self.generator.random()


def albumentations():
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations as A

    noise = A.Compose([A.HorizontalFlip(), A.GaussNoise(p=1)], seed=3)
    grey = np.full((8, 8, 3), 0.5, np.float32)
    return lambda _: float(noise(image=grey)["image"].sum(dtype="f8"))


def monai():
    from monai import transforms

    noise = transforms.Compose([transforms.RandGaussianNoise(prob=1)])
    return lambda _: float(noise(torch.zeros(1, 8, 8)).double().sum())


TRANSFORMS = [
    Seeded,
    lambda: Stated().set_random_state(),
    pytest.param(albumentations, marks=pytest.mark.heavy),
    pytest.param(monai, marks=pytest.mark.heavy),
]
HOLDERS = {
    "dataset": lambda transform: Function(24, transform),
    "factory": lambda transform: fl.source(factory=lambda: Function(24, transform)),
    "map": lambda transform: numbers(24).map(transform),
    "filtered": lambda transform: numbers(24).stream().map(transform).filter(bool),
    "iterable": lambda transform: fl.stream(lambda: map(transform, range(24))),
    "joined": lambda transform: fl.concat(fl.stream(lambda: range(24)).map(transform)),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_with_seed_hooks_never_repeat_and_resume(transform, holder):
    def make():
        return HOLDERS[holder](transform())

    loaders = [fl.Loader(make(), 4, seed=seed, workers=0) for seed in range(2)]
    epochs = [flat(loader) for loader in loaders for _ in range(2)]
    assert len(set(np.ravel(epochs))) == 4 * 24
    assert interrupted(make, 3, {"workers": 0}, {"workers": 0}) == epochs[0]


@pytest.mark.parametrize("transform", TRANSFORMS[1:])
def test_they_draw_the_same_in_workers(transform):
    def make():
        first, second, third = (transform() for _ in range(3))
        joined = fl.concat(fl.source(Function(24, first)).stream().map(lambda x: x + second(x)))
        return joined.map(lambda x: x + third(x))

    whole = flat(fl.Loader(make(), 4, workers=0))
    assert interrupted(make, 3, PROCESSES, {"workers": 0}) == whole


@pytest.mark.parametrize("is_iterable", [False, True])
@pytest.mark.parametrize("transform", [TRANSFORMS[0], *TRANSFORMS[2:]])
def test_they_never_repeat_in_the_stand_ins_workers_and_resume(transform, is_iterable):
    data = Iterated(transform()) if is_iterable else Function(24, transform())
    loader = DataLoader(data, 4, num_workers=2)
    first, batches = flat(loader), iter(loader)
    head = next(batches).tolist() + next(batches).tolist()
    state, rest = through_json(loader.state_dict()), flat(batches)
    assert len({*first, *head, *rest}) == 48
    loader.load_state_dict(state)
    assert flat(loader) == rest
    loader.close()


class Iterated(torch.utils.data.IterableDataset):
    """Each worker gives 12 samples, and keeps its own place."""

    def __init__(self, transform):
        self.transform, self.given = transform, 0

    def __iter__(self):
        while self.given < 12:
            self.given += 1
            yield self.transform(0)

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


def test_a_datasets_own_method_of_that_name_is_left_alone():
    class Shuffling(Function):
        def set_random_seed(self, seed):
            self.function = np.random.default_rng(seed).permutation(24).item

    assert flat(fl.Loader(Shuffling(24, int), 4, workers=0)) == list(range(24))


def test_they_are_refused_on_threads():
    refusal = pytest.raises(ValueError, match="Albumentations.*executor='process'")
    with fl.Loader(numbers(24).map(Seeded()), 4, **THREADS) as loader, refusal:
        flat(loader)


@pytest.mark.parametrize(("seeds", "are_alike"), [((7, 7), True), ((7, 8), False)])
def test_two_that_were_seeded_alike_stay_alike_and_get_their_generators_back(seeds, are_alike):
    image, mask = map(Seeded, seeds)
    loader = fl.Loader(numbers(24).map(lambda n: image(n) == mask(n)), 4, workers=0)
    assert flat(loader) + flat(loader) == [are_alike] * 48
    assert image(0) == Seeded(7)(0)


def test_a_transform_that_is_swapped_between_epochs_is_seeded_too():
    def second_epoch():
        data = Function(24, Seeded())
        loader = fl.Loader(data, 4, workers=0)
        flat(loader)
        data.function = Seeded()
        return flat(loader)

    assert second_epoch() == second_epoch()


@pytest.mark.heavy
def test_the_members_of_an_albumentations_pipeline_draw_independently():
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations as A

    flips, image = A.Compose([A.HorizontalFlip(), A.VerticalFlip()]), np.uint8([[0, 1], [2, 3]])
    corners = numbers(99).map(lambda _: flips(image=image)["image"][0, 0])
    assert set(flat(fl.Loader(corners, 9, workers=0))) == {0, 1, 2, 3}

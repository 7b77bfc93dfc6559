"""Under Lightning's Trainer, with a checkpoint at any step."""

import functools
import gc
import itertools
import json
import logging
import os
import pickle
import re
import runpy
import zipfile

import lightning
import numpy as np
import pytest
import torch
from support import ROOT, launch, lists, run_script
from torchdata.stateful_dataloader import StatefulDataLoader

import feedline as fl
from feedline.compat.torch import DataLoader
from feedline.integrations.lightning import LoaderState

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.filterwarnings("ignore:::lightning", "ignore:::torch", "ignore::FutureWarning"),
]
OPTIONS = {"shuffle": True, "framework": "torch", "workers": 0}
QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def indexable(rows=12):
    return fl.Loader(np.arange(float(rows)), 4, **OPTIONS)


def sized_stream():
    return fl.Loader(fl.stream(lambda: np.arange(17.0), epoch_size=12, window=6), 4, **OPTIONS)


def unsized_stream():
    return fl.Loader(fl.stream(lambda: np.arange(12.0), window=6), 4, **OPTIONS)


def cycled():
    return [indexable(), indexable(8)]


def stand_in():
    return DataLoader(np.arange(12.0), 4, shuffle=True, generator=torch.Generator().manual_seed(0))


class Recorder(lightning.LightningModule):
    """A model that notes the batches it is given."""

    def __init__(self, make, estimates):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []
        self.make, self.estimates = make, estimates

    def train_dataloader(self):
        return self.make()

    def training_step(self, batch):
        rows = torch.cat(batch) if isinstance(batch, list) else batch
        self.seen.append((self.current_epoch, rows.tolist()))
        return (self.weight - rows[0]) ** 2

    def validation_step(self, batch):
        self.validated = batch.tolist()

    def configure_optimizers(self):
        if self.estimates:
            assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.1)


class Saver(lightning.pytorch.callbacks.Checkpoint):
    """Saves wherever ModelCheckpoint can, and notes how many batches lie before each file."""

    def __init__(self, folder, most):
        self.folder, self.most, self.saved = folder, most, []

    def save(self, trainer, module, when):
        if len(self.saved) < self.most:
            path = self.folder / f"{when}-{len(module.seen)}"
            trainer.save_checkpoint(path)
            self.saved.append((path, len(module.seen)))

    def on_train_batch_end(self, trainer, module, *_):
        if not trainer.fit_loop._should_accumulate():
            self.save(trainer, module, "step")

    def on_validation_end(self, trainer, module):
        self.save(trainer, module, "validation")

    def on_train_epoch_end(self, trainer, module):
        self.save(trainer, module, "epoch")


@pytest.fixture
def fit(tmp_path, caplog):
    for package in "lightning.pytorch", "lightning.fabric":
        caplog.set_level(logging.ERROR, package)
    runs = itertools.count()

    def fit(make, checkpoint=None, *, callbacks=(), saves=99, estimates=False, **options):
        if options.pop("keeps_loader", False):
            make = functools.cache(make)
        model, saver = Recorder(make, estimates), Saver(tmp_path / str(next(runs)), saves)
        trainer = lightning.Trainer(
            accelerator="cpu",
            callbacks=[saver, *callbacks],
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            num_sanity_val_steps=0,
            **{"max_epochs": 3, **options},
        )
        validation = fl.Loader(np.arange(3), 2, **OPTIONS | {"shuffle": False})
        validates = "val_check_interval" in options
        trainer.fit(model, val_dataloaders=validation if validates else None, ckpt_path=checkpoint)
        model.saved, model.finished = saver.saved, trainer
        return model

    return fit


def assert_resumes_anywhere(fit, make, early=2, **options):
    """From every checkpoint of two epochs, and again from those that follow an epoch's end."""
    whole = fit(make, **options)
    saved = [(path, count) for path, count in whole.saved if whole.seen[count - 1][0] < early]
    assert len(saved) >= 6
    for path, count in saved:
        resumed = fit(make, path, saves=2 * (count in (2, 3)), **options)
        assert (resumed.seen, resumed.weight) == (whole.seen[count:], whole.weight), path.name
        for later, more in resumed.saved:
            again = fit(make, later, saves=0, **options)
            assert again.seen == whole.seen[count + more :], (path.name, later.name)
            assert again.weight == whole.weight
    return whole


def alone(loader):
    return [(epoch, batch.tolist()) for epoch in range(3) for batch in loader]


SETTINGS = {
    "plain": {},
    "estimated_stepping_batches": {"estimates": True},
    "max_steps": {"max_steps": 8, "max_epochs": -1},
    "accumulation": {"accumulate_grad_batches": 2},
    "validation within epochs": {"val_check_interval": 2},
    "validation after epochs": {"val_check_interval": 1.0},
    "max_steps and validation": {"max_steps": 8, "val_check_interval": 1.0},
    "reloading one loader": {"reload_dataloaders_every_n_epochs": 1, "keeps_loader": True},
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("make", [indexable, sized_stream, unsized_stream])
def test_lightning_gives_the_loaders_own_batches_and_resumes_anywhere(fit, make, setting):
    options = SETTINGS[setting]
    whole = assert_resumes_anywhere(fit, make, **options)
    assert whole.seen == alone(make())[: options.get("max_steps")]
    assert "val_check_interval" not in options or whole.validated == [2]


@pytest.mark.parametrize("make", [indexable, sized_stream, unsized_stream, cycled])
def test_limited_epochs_differ_and_resume(fit, make):
    whole = assert_resumes_anywhere(fit, make, limit_train_batches=2)
    assert len({tuple(rows) for _, rows in whole.seen}) == len(whole.seen) == 6


@pytest.mark.parametrize(("every", "estimates"), [(1, False), (1, True), (2, False)])
@pytest.mark.parametrize("make", [indexable, sized_stream, unsized_stream])
def test_loaders_that_are_made_anew_resume(fit, make, every, estimates):
    options = {"reload_dataloaders_every_n_epochs": every, "estimates": estimates}
    whole = assert_resumes_anywhere(fit, make, **options)
    assert make is sized_stream or whole.seen == alone(make())


SHARED = {
    "unsized stream": lambda: fl.stream(lambda: np.arange(12.0), window=6),
    "sized stream": lambda: fl.stream(lambda: np.arange(50.0), epoch_size=12, window=6),
    "mix": lambda: fl.mix({"a": fl.arrays(np.arange(50.0))}, epoch_size=12),
}


def maker_on_one_object(kind):
    data = SHARED[kind]()
    return lambda: DataLoader(data, 4) if kind == "mix" else fl.Loader(data, 4, **OPTIONS)


@pytest.mark.parametrize("kind", SHARED)
def test_loaders_that_are_made_anew_on_one_object_go_on_through_it(fit, kind):
    options = {"reload_dataloaders_every_n_epochs": 1}
    whole = assert_resumes_anywhere(fit, maker_on_one_object(kind), **options)
    assert whole.seen == alone(maker_on_one_object(kind)())


@pytest.mark.parametrize("kind", SHARED)
def test_a_trial_run_of_one_epoch_does_not_keep_the_real_one_from_starting(fit, kind):
    make = maker_on_one_object(kind)
    trial = fit(make, max_epochs=1).seen
    gc.collect()
    assert fit(make).seen[:3] == trial


@pytest.mark.parametrize("make", [indexable, sized_stream, unsized_stream])
def test_a_look_at_the_end_of_each_epoch_changes_no_batch(fit, make, monkeypatch):
    def look(model):
        next(iter(model.trainer.train_dataloader))

    monkeypatch.setattr(Recorder, "on_train_epoch_end", look)
    assert fit(make, saves=0).seen == alone(make())


@pytest.mark.parametrize("estimates", [False, True])
def test_loaders_that_are_made_anew_may_have_other_data_each_epoch(fit, monkeypatch, estimates):
    def growing(model):
        return indexable(12 + 4 * model.current_epoch)

    monkeypatch.setattr(Recorder, "train_dataloader", growing)
    options = {"reload_dataloaders_every_n_epochs": 1, "estimates": estimates}
    assert len(assert_resumes_anywhere(fit, None, **options).seen) == 3 + 4 + 5


def test_a_shorter_loader_that_is_cycled_never_replays_an_epoch(fit):
    whole, shorter = assert_resumes_anywhere(fit, cycled), indexable(8)
    passes = [[batch.tolist() for batch in shorter] for _ in range(6)]
    expected = [rows for n in (0, 2, 4) for rows in passes[n] + passes[n + 1][:1]]
    assert [rows[4:] for _, rows in whole.seen] == expected


@pytest.mark.parametrize("make", [indexable, sized_stream, unsized_stream])
@pytest.mark.parametrize("steps", [3, 4])
def test_a_run_that_max_steps_ended_goes_on_at_the_next_batch(fit, make, steps, tmp_path):
    first = fit(make, max_steps=steps)
    first.finished.save_checkpoint(tmp_path / "after fit")
    for path in first.saved[-1][0], tmp_path / "after fit":
        for limit in {"max_steps": 9}, {}:
            assert first.seen + fit(make, path, saves=0, **limit).seen == alone(make())


@pytest.mark.parametrize("make", [indexable, sized_stream])
@pytest.mark.parametrize("step", [3, 4, 5])
def test_a_step_that_failed_is_made_again(fit, make, step, tmp_path, monkeypatch):
    def fail(model, *_):
        if len(model.seen) == step:
            model.trainer.save_checkpoint(tmp_path / "failed")
            raise ZeroDivisionError

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Recorder, "on_train_batch_start", fail)
        fit(make)
    assert fit(make, tmp_path / "failed").seen == alone(make())[step:]


@pytest.mark.parametrize("make", [indexable, sized_stream, unsized_stream, stand_in])
@pytest.mark.parametrize("saved_by", ["LoaderState", "Lightning alone"])
def test_checkpoints_of_version_0_2_resume_at_the_next_batch(fit, make, saved_by, tmp_path):
    with zipfile.ZipFile(ROOT / "tests/fixtures/lightning-0.2.zip") as recorded:
        recorded.extractall(tmp_path / "recorded")
    folder = tmp_path / "recorded" / saved_by / make.__name__
    seen = [tuple(each) for each in json.loads((folder / "seen.json").read_text())]
    for name, count in ("step-3", 3), ("epoch-3", 3), ("step-4", 4), ("step-5", 5):
        for options in {}, {"estimates": True}, {"max_steps": 9}:
            assert fit(make, folder / name, saves=0, **options).seen == seen[count:], name


@pytest.mark.parametrize(
    "setting", ["plain", "max_steps", "estimated_stepping_batches", "validation after epochs"]
)
def test_the_stand_in_shuffles_each_epoch_and_resumes_anywhere(fit, setting):
    seen = assert_resumes_anywhere(fit, stand_in, **SETTINGS[setting]).seen
    first, second = ([row for at, rows in seen if at == n for row in rows] for n in range(2))
    assert first != second and sorted(first) == sorted(second) == list(range(12))


@pytest.mark.parametrize("limit", [2, 3])
def test_the_stand_in_gives_pytorchs_batches(fit, limit):
    def make(kind):
        rows = np.arange(12.0)
        return lambda: kind(rows, 4, sampler=torch.utils.data.DistributedSampler(rows, 1, 0))

    whole = assert_resumes_anywhere(fit, make(DataLoader), limit_train_batches=limit)
    assert whole.seen == fit(make(torch.utils.data.DataLoader), limit_train_batches=limit).seen


def test_the_callback_restores_torchdatas_loader_too(fit):
    def make():
        return StatefulDataLoader(np.arange(12.0), 4)

    whole = fit(make)
    for path, count in whole.saved[:5]:
        assert fit(make, path, saves=0, callbacks=[LoaderState()]).seen == whole.seen[count:]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (StatefulDataLoader, {}),
        (StatefulDataLoader, {"max_steps": 7}),
        (torch.utils.data.DataLoader, {"overfit_batches": 2}),
    ],
)
def test_a_trainer_without_our_loaders_saves_and_resumes_as_without_feedline(
    fit, monkeypatch, kind, options
):
    def make():
        return kind(np.arange(12.0), 4, shuffle=True)

    def outcome():
        torch.manual_seed(0)
        whole = fit(make, saves=5, **options)
        saved = [torch.load(path) for path, _ in whole.saved]
        resumed = [fit(make, path, saves=0, **options).seen for path, _ in whole.saved]
        added = [type(each).__name__ for each in whole.finished.callbacks[:-1]]
        return added, repr(saved), whole.seen, resumed

    added, *with_feedline = outcome()
    connector = "lightning.pytorch.trainer.connectors.callback_connector"
    monkeypatch.setattr(f"{connector}._load_external_callbacks", lambda _: [])
    assert added == ["FeedlineState"] and list(outcome()) == [[], *with_feedline]


@pytest.mark.parametrize("make", [indexable, unsized_stream, stand_in])
def test_callbacks_of_the_user_and_of_earlier_trainers_do_no_harm(fit, make, monkeypatch):
    earlier = fit(make, saves=0).finished.callbacks[:1]
    for callbacks in earlier, [*earlier, LoaderState(), LoaderState()]:
        whole = fit(make, callbacks=callbacks)
        for path, count in whole.saved[1:5]:
            assert fit(make, path, callbacks=callbacks, saves=0).seen == whole.seen[count:]
    monkeypatch.setattr(Recorder, "configure_callbacks", lambda _: LoaderState())
    assert fit(make, path, saves=0).seen == whole.seen[count:]


def test_a_hook_may_keep_a_state_of_its_own_under_our_key(fit, monkeypatch):
    def save(model, checkpoint):
        checkpoint["feedline"] = model.trainer.train_dataloader.state_dict()

    monkeypatch.setattr(Recorder, "on_save_checkpoint", save)
    assert_resumes_anywhere(fit, indexable)


@pytest.mark.parametrize("make", [indexable, unsized_stream])
def test_a_data_module_may_make_the_loader(make, tmp_path):
    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return make()

    def seen(steps, checkpoint=None):
        trainer = lightning.Trainer(max_steps=steps, **QUIET)
        trainer.fit(model := Recorder(None, True), datamodule=Data(), ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / str(steps))
        return model.seen

    # The second run has no step left to make, but saves again.
    runs = seen(4), seen(4, tmp_path / "4"), seen(9, tmp_path / "4")
    assert runs == (alone(make())[:4], [], alone(make())[4:])


@pytest.mark.parametrize("make", [indexable, sized_stream, unsized_stream, stand_in])
@pytest.mark.parametrize("count", [1, 2, 1.0])
def test_overfitting_gives_the_same_batches_in_every_epoch(fit, make, count):
    options = {"overfit_batches": count, "val_check_interval": 1}
    whole = fit(make, **options)
    first, *later = ([rows for at, rows in whole.seen if at == n] for n in range(3))
    assert later == [first, first] and len(first) == (count if type(count) is int else 3)
    assert make is stand_in or first == [rows for _, rows in alone(make())[: len(first)]]
    for path, done in whole.saved[:5]:
        assert fit(make, path, saves=0, **options).seen == whole.seen[done:], path.name


@pytest.mark.parametrize("make", [indexable, unsized_stream, stand_in])
def test_epochs_of_one_batch_are_not_taken_for_looks(fit, make):
    seen = assert_resumes_anywhere(fit, make, limit_train_batches=1, max_epochs=4, early=3).seen
    assert len({tuple(rows) for _, rows in seen}) == 4


def test_epochs_may_differ_in_length(fit):
    def make():
        def order(epoch, n, rng):
            return rng.permutation(n)[: [8, 20, 4][epoch % 3]]

        return fl.Loader(np.arange(20.0), 4, order=order, framework="torch", workers=0)

    whole = assert_resumes_anywhere(fit, make, val_check_interval=1.0)
    assert whole.seen == alone(make())
    validated = [count for path, count in whole.saved if path.name.startswith("validation")]
    assert validated == [2, 7, 8]


@pytest.mark.parametrize("size", [1, 3, 8])
def test_a_resume_with_another_batch_size_gives_each_row_once(fit, size):
    def sized(size):
        return lambda: fl.Loader(np.arange(24.0), size, **OPTIONS)

    first = fit(sized(2), max_steps=5)
    seen = first.seen + fit(sized(size), first.saved[4][0], saves=0).seen
    for epoch in range(3):
        assert sorted(row for at, rows in seen if at == epoch for row in rows) == list(range(24))


@pytest.mark.parametrize("size", [4, 12, 24])
def test_a_changed_mix_goes_on_when_the_callback_says_so(fit, size):
    def mixed(weights, size):
        sources = {"a": fl.arrays(np.arange(50.0)), "b": fl.arrays(np.arange(50.0, 100))}
        return lambda: fl.Loader(fl.mix(sources, weights, epoch_size=size), 2, **OPTIONS)

    old, new = mixed({"a": 3, "b": 1}, 12), mixed({"a": 1, "b": 3}, size)
    path = fit(old).saved[2][0]
    with pytest.raises(ValueError, match=r"LoaderState\(changed=True\)"):
        fit(new, path)
    before, by_hand = old(), new()
    list(before.steps(3))
    by_hand.load_state_dict(before.state_dict(), changed=True)
    resumed = fit(new, path, callbacks=[LoaderState(changed=True)])
    assert resumed.seen == alone(by_hand)
    for later, count in resumed.saved[:4]:
        assert fit(new, later, saves=0).seen == resumed.seen[count:]


def test_a_lightning_that_lacks_a_private_part_is_refused_only_with_our_loaders(fit, monkeypatch):
    resume = "feedline.integrations._lightning_resume"
    monkeypatch.setattr(f"{resume}._PRIVATE_PARTS", ["_of_another_version"])
    assert len(fit(lambda: torch.utils.data.DataLoader(np.arange(4.0))).seen) == 12
    with pytest.raises(RuntimeError, match=r"lightning \d\S+ lacks. They work with Lightning 2"):
        fit(indexable)


def test_a_search_for_the_learning_rate_uses_up_no_batch(tmp_path):
    model, loader = Recorder(None, False), indexable(40)
    model.lr = 0.1
    trainer = lightning.Trainer(max_epochs=3, default_root_dir=tmp_path, **QUIET)
    lightning.pytorch.tuner.Tuner(trainer).lr_find(model, loader, num_training=15)
    model.seen.clear()
    trainer.fit(model, loader)
    assert model.seen == alone(indexable(40))


def test_fabric_saves_and_loads_a_loader(tmp_path):
    fabric, loader, resumed = lightning.Fabric(accelerator="cpu"), indexable(), indexable()
    list(loader.steps(4))
    fabric.save(tmp_path / "saved", {"loader": loader})
    fabric.load(tmp_path / "saved", {"loader": resumed})
    assert alone(resumed) == alone(loader)


def test_a_hook_may_choose_the_epoch_itself(fit, monkeypatch):
    def same_order(model):
        model.trainer.train_dataloader.sampler.set_epoch(7)

    monkeypatch.setattr(Recorder, "on_train_epoch_start", same_order)
    (seventh := indexable()).set_epoch(7)
    assert [rows for _, rows in fit(indexable).seen] == [batch.tolist() for batch in seventh] * 3


@pytest.mark.parametrize("make", [indexable, sized_stream, unsized_stream])
def test_a_hook_may_set_the_epoch_that_lightning_has_set(fit, make, monkeypatch):
    def set_again(model):
        model.trainer.train_dataloader.sampler.set_epoch(model.current_epoch)

    monkeypatch.setattr(Recorder, "on_train_epoch_start", set_again)
    assert fit(make, saves=0).seen == alone(make())


def test_other_loaders_than_the_checkpoints_are_refused_unless_its_states_are_ignored(fit):
    path = fit(indexable).saved[0][0]
    with pytest.raises(ValueError, match="states of 1 training loaders, but there are 2"):
        fit(cycled, path)
    with pytest.raises(ValueError, match="12"):
        fit(lambda: indexable(16), path)
    path = fit(indexable).saved[3][0]
    resumed = fit(lambda: indexable(16), path, callbacks=[LoaderState(restore=False)])
    assert resumed.seen == alone(indexable(16))[4:]


def test_importing_the_module_does_not_import_lightning(tmp_path):
    source = "import sys, feedline.integrations.lightning; print(*sys.modules)"
    imported = set(run_script(tmp_path, source).stdout.split())
    assert not imported & {"lightning", "pytorch_lightning", "torch", "numpy"}


@pytest.mark.parametrize("hidden", ["lightning", "nothing"])
def test_the_standalone_package_is_served_whatever_is_imported_first(tmp_path, hidden):
    source = f"""
        import pickle, sys

        sys.modules[{hidden!r}] = None
        from feedline.integrations.lightning import LoaderState
        import pytorch_lightning as pl, torch

        class Model(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

            def training_step(self, batch):
                self.seen.append(int(batch))
                return self.weight * 0

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        def fit(loader, steps, checkpoint=None, callbacks=None):
            trainer = pl.Trainer(max_steps=steps, callbacks=callbacks, **{QUIET})
            trainer.callbacks = pickle.loads(pickle.dumps(trainer.callbacks))  # as for ddp_spawn
            trainer.fit(model := Model(), loader, ckpt_path=checkpoint)
            trainer.save_checkpoint(str(steps))
            return model.seen

        fit(torch.utils.data.DataLoader(range(5)), 2)
        fit(torch.utils.data.DataLoader(range(5)), 4, "2")
        print(*sorted(name for name in sys.modules if name.startswith("feedline")))

        import feedline as fl

        def loader():
            return fl.Loader(fl.stream(lambda: range(5)), 1, framework="torch")

        print(*fit(loader(), 2), *fit(loader(), 4, "2", [LoaderState()]), *fit(loader(), 7, "4"))
    """
    imported, seen = run_script(tmp_path, source).stdout.splitlines()
    modules = "", "._lightning_resume", "._rank_states", ".lightning"
    assert imported.split() == ["feedline", *(f"feedline.integrations{each}" for each in modules)]
    assert seen == "0 1 2 3 4 0 1"


@pytest.mark.parametrize("launcher", ["torchrun", "python"])
def test_two_ranks_share_each_epoch_and_resume_twice(launcher, tmp_path):
    launch(launcher, "lightning_ranks.py", tmp_path, env={"OMP_NUM_THREADS": "1"})
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert all("shard=" in rank.pop("refusal") for rank in ranks)
    assert list(ranks[0]) == ["indexable", "parts", "stand-in"]
    for kind in ranks[0]:
        assert_shared_and_resumed([rank[kind] for rank in ranks])


def assert_shared_and_resumed(ranks):
    """Each rank has the (batches, weight) of an unbroken run, then those of three short ones."""
    for (whole, weight), *parts in ranks:
        assert [len(seen) for seen, _ in parts] == [5, 2, 5]
        assert [batch for seen, _ in parts for batch in seen] == whole
        assert parts[-1][1] == weight == ranks[0][0][1] != 0
    batches = [pair for rank in ranks for pair in rank[0][0]]
    epochs = [[row for at, rows in batches if at == n for row in rows] for n in range(3)]
    assert all(sorted(rows) == list(range(16)) for rows in epochs)
    assert len(set(map(tuple, epochs))) == 3


@pytest.mark.parametrize("is_stream", [False, True])
def test_the_copy_that_a_spawned_rank_gets_stands_where_the_loader_does(is_stream):
    rows = fl.arrays(np.arange(12.0))
    loader = fl.Loader(rows.stream() if is_stream else rows, 4, **OPTIONS)
    list(loader.steps(4))
    copy = pickle.loads(pickle.dumps(loader))
    assert lists(copy.steps(5)) == lists(loader.steps(5))


def test_the_example_learns_and_resumes(tmp_path, monkeypatch, capsys, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # Lightning keeps its seed there.
    for epochs in "2", "6":
        monkeypatch.setattr("sys.argv", ["train", "--epochs", epochs, "--folder", str(tmp_path)])
        runpy.run_path(str(ROOT / "examples/train_lightning.py"), run_name="__main__")
    epochs, accuracies = zip(*re.findall(r"epoch (\d+): ([\d.]+)%", capsys.readouterr().out))
    assert epochs == tuple("012345") and float(accuracies[-1]) > 90

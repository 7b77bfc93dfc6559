"""The Hugging Face Trainer on Feedline's data, in one process."""

import collections
import gc
import json
import os
import re
import runpy
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from jobs import hugging_face_cases as cases
from jobs.hugging_face_cases import DATA, Model, arguments, flat, run_trainer
from support import ROOT, is_running, run_script

import feedline as fl
from feedline.integrations.transformers import FeedlineMixin, Trainer

pytestmark = pytest.mark.heavy

# An epoch is four steps, of 3, 3, 3 and 1 batches.
STEPS = {"max_steps": 10, "gradient_accumulation_steps": 3}
DONE = {2: 6, 4: 10, 5: 13, 8: 20, 9: 23}
on_each_kind = pytest.mark.parametrize("data", DATA.values(), ids=DATA)


@pytest.fixture(autouse=True, scope="module")
def _quick_and_isolated():
    """Each run begins with a full collection, and sets variables that later tests would inherit."""
    gc.freeze()
    with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"):
        yield
    gc.unfreeze()


def whole_run(folder, data, **options):
    return run_trainer(folder, data, save_steps=1, **STEPS, **options)


def resumed(folder, step, data, **options):
    checkpoint = str(folder / f"checkpoint-{step}")
    return run_trainer(folder / "again", data, checkpoint, save_strategy="no", **STEPS, **options)


def returning_a_plain_loader(base):
    class Plain(base):
        def get_train_dataloader(self):
            return fl.Loader(self.train_dataset, 2, shuffle=True, framework="torch")

    return Plain


@on_each_kind
@pytest.mark.parametrize("kind", [Trainer, returning_a_plain_loader(Trainer)])
def test_training_resumes_from_any_step(data, kind, tmp_path):
    seen, weight = whole_run(tmp_path, data(), kind=kind)
    assert len(seen) == 26 and seen[:10] != seen[10:20]
    assert sorted(x for batch in seen[:10] for x in batch) == list(range(20))
    for step, done in DONE.items():
        assert resumed(tmp_path, step, data(), kind=kind) == (seen[done:], weight)


@pytest.mark.parametrize("name", ["dataset", "epoch_size"])
@pytest.mark.parametrize("kind", [Trainer, returning_a_plain_loader(transformers.Trainer)])
def test_a_checkpoint_without_a_loader_state_resumes_by_count(name, kind, tmp_path):
    seen, weight = whole_run(tmp_path, DATA[name](), kind=kind)
    without_states(tmp_path)
    # At an epoch's end the stock trainer does nothing that would tell a stream to read on.
    for step in DONE if kind is Trainer or name == "dataset" else (2, 5, 9):
        assert resumed(tmp_path, step, DATA[name](), kind=kind) == (seen[DONE[step] :], weight)


def test_resuming_reads_no_skipped_row(tmp_path):
    log = tmp_path / "reads"

    def noted(sample):
        with log.open("a") as file:
            print(int(sample["x"]), file=file)
        return sample

    options = {"num_train_epochs": 1, "per_device_train_batch_size": 10}
    first, _ = run_trainer(tmp_path, cases.rows(100).map(noted), None, 7, **options)
    log.unlink()
    rest, _ = run_trainer(tmp_path, cases.rows(100).map(noted), True, **options)
    assert len(first) == 7 and len(rest) == 3
    reads = log.read_text().split()[:30]  # Any after these are for the next epoch.
    assert list(map(int, reads)) == [x for batch in rest for x in batch]


def test_resuming_opens_no_finished_part_of_a_stream(tmp_path):
    opened = []

    def read(part):
        opened.append(part)
        return cases.read_part(part)

    data = fl.stream(read, parts=40, epoch_size=20)
    options = {"num_train_epochs": 3, "train_sampling_strategy": "sequential"}
    run_trainer(tmp_path, data, None, 23, **options)
    opened.clear()
    assert run_trainer(tmp_path, data, True, **options)[0][0] == [46, 47]
    assert opened[0] == 9


def test_ignore_data_skip_starts_the_epoch_again(tmp_path):
    seen, _ = whole_run(tmp_path, cases.rows())
    assert resumed(tmp_path, 5, cases.rows(), ignore_data_skip=True)[0][:10] == seen[10:20]


def test_ignore_data_skip_does_not_read_through_a_streams_earlier_epochs(tmp_path):
    data = cases.stream(100, epoch_size=20)
    whole_run(tmp_path, data)
    seen, _ = resumed(tmp_path, 5, data, ignore_data_skip=True)
    assert sorted(x for batch in seen for x in batch)[:20] == list(range(20))


def sampling(new_sampler):
    class Other(transformers.Trainer):
        def _get_train_sampler(self, data=None):
            return new_sampler(data)

    return type("Sampling", (FeedlineMixin, Other), {})


@pytest.mark.parametrize(
    "new_sampler",
    [
        cases.Repeating,
        lambda data: torch.utils.data.DistributedSampler(data, 1, 0),
        lambda data: torch.utils.data.WeightedRandomSampler([1, 0] * 10, 20),
        lambda data: torch.randperm(20).tolist(),
    ],
    ids=["own generator", "set_epoch", "global generator", "list"],
)
def test_a_trainer_with_a_sampler_resumes_from_any_step(new_sampler, tmp_path):
    kind = sampling(new_sampler)
    seen, weight = whole_run(tmp_path, cases.rows(), kind=kind)
    for step, done in DONE.items():
        assert resumed(tmp_path, step, cases.rows(), kind=kind) == (seen[done:], weight)
    assert json.loads((tmp_path / "checkpoint-2/feedline_state_0.json").read_text())["step"] == 6


def test_a_sampler_and_a_batch_size_give_the_batches_that_they_give_without_feedline(tmp_path):
    mixed = cases.MixedGroupTrainer
    seen, _ = whole_run(tmp_path, cases.rows(), kind=mixed)
    assert seen == whole_run(tmp_path, cases.rows(), kind=cases.GroupTrainer)[0]
    assert [len(set(batch)) for batch in seen[:5]] == [2] * 5 and seen[:5] != seen[5:10]
    loader = mixed(Model(), arguments(tmp_path), train_dataset=cases.rows()).get_train_dataloader()
    assert isinstance(loader, fl.Loader)


@pytest.mark.parametrize("data", [cases.rows, DATA["epoch_size"]])
def test_a_subclass_that_passes_on_the_stock_sampler_keeps_feedlines_shuffle(data, tmp_path):
    class Passing(Trainer):
        def _get_train_sampler(self, data=None):
            return super()._get_train_sampler(data)

    assert whole_run(tmp_path, data(), kind=Passing) == whole_run(tmp_path, data())


@pytest.mark.parametrize("new_sampler", [cases.Repeating, lambda _: [0, 1]])
def test_a_sampler_is_refused_for_a_stream(new_sampler, tmp_path):
    with pytest.raises(ValueError, match="_get_train_sampler.* a stream cannot follow"):
        whole_run(tmp_path, cases.stream(), kind=sampling(new_sampler))


def test_a_sampler_for_evaluation_is_followed(tmp_path):
    class Backwards(Trainer):
        def _get_eval_sampler(self, data):
            return [3, 2, 1, 0]

    output = Backwards(Model(), arguments(tmp_path)).predict(cases.rows(4))
    assert output.predictions[:, 0].tolist() == [3, 2, 1, 0]


def without_record(folder):
    """As version 0.2 wrote them, the files hold only the loader's state."""
    for path in folder.glob("*/feedline_state_*"):
        state = json.loads(path.read_text())
        del state["trainer"]
        path.write_text(json.dumps(state))


def without_states(folder):
    for path in folder.glob("*/feedline_state_*"):
        path.unlink()


@pytest.mark.parametrize("age", [lambda _: None, without_record, without_states])
@pytest.mark.parametrize("name", ["dataset", "epoch_size"])
def test_a_resume_needs_the_same_rows_in_each_step(name, age, tmp_path):
    def rest(step, size, accumulation):
        options = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
        at = str(tmp_path / f"checkpoint-{step}")
        return run_trainer(tmp_path / "again", DATA[name](), at, max_steps=10, **options)[0]

    seen, _ = whole_run(tmp_path, DATA[name]())
    age(tmp_path)
    for step in 4, 5:
        for size, accumulation in (4, 3), (1, 3), (2, 1):
            with pytest.raises(ValueError, match="another batch size.*per_device_train_batch_size"):
                rest(step, size, accumulation)
        for size, accumulation in (2, 3), (6, 1), (1, 6):
            assert flat(rest(step, size, accumulation)) == flat(seen[DONE[step] :])


@pytest.mark.parametrize("wrap", [lambda rows: rows, fl.Dataset.stream], ids=["dataset", "stream"])
@pytest.mark.parametrize("size", [4, 20, 36])
def test_a_changed_mix_goes_on_when_train_is_told(wrap, size, tmp_path):
    def mix(weights, size):
        halves = {name: cases.rows(200).select(slice(n, None, 2)) for n, name in enumerate("ab")}
        return fl.mix({name: wrap(each) for name, each in halves.items()}, weights, epoch_size=size)

    def run(data, folder, checkpoint=None, **options):
        args = arguments(tmp_path / folder, save_steps=1, max_steps=24)
        Trainer(model := Model(), args, train_dataset=data).train(checkpoint, **options)
        return model.seen

    old, new = mix({"a": 3, "b": 1}, 20), mix({"a": 1, "b": 3}, size)
    run(old, "old")
    checkpoint = str(tmp_path / "old/checkpoint-13")
    with pytest.raises(ValueError, match="changed=True to trainer.train"):
        run(new, "new", checkpoint)
    before, by_hand = (fl.Loader(each, 2, shuffle=True, seed=42) for each in (old, new))
    list(before.steps(13))
    by_hand.load_state_dict(before.state_dict(), changed=True)
    expected = [batch["x"].tolist() for batch in by_hand.steps(11)]
    assert run(new, "new", checkpoint, changed=True) == expected
    assert run(new, "again", str(tmp_path / "new/checkpoint-19")) == expected[6:]


def as_rank(rank, ranks):
    return mock.patch.multiple(transformers.TrainingArguments, process_index=rank, world_size=ranks)


@pytest.mark.parametrize(
    ("sizes", "shares"),
    [({"tp": 2}, [0, 0, 1, 1]), ({"cp": 2}, [0, 0, 1, 1]), ({"sp": 2}, [0, 1, 2, 3])],
)
def test_only_ranks_that_work_on_one_batch_together_load_the_same_rows(sizes, shares, tmp_path):
    args = arguments(tmp_path, train_sampling_strategy="sequential")
    trainer = Trainer(Model(), args, train_dataset=cases.rows())
    with parallel(trainer, **sizes):
        for rank, share in enumerate(shares):
            with as_rank(rank, 4):
                assert trainer.get_train_dataloader().peek()["x"][0] == share


def parallel(trainer, tp=1, cp=1, sp=1):
    config = mock.Mock(tp_size=tp, cp_size=cp, sp_size=sp, sp_enabled=sp > 1, cp_enabled=False)
    config.sp_backend = "deepspeed"
    return mock.patch.object(type(trainer.accelerator), "parallelism_config", config)


class InTurns:
    """Acts as DeepSpeed's adapter does. The other rank's rows are this one's, plus 100."""

    def __init__(self, loader, model):
        self.batches, self.micro_batches = iter(loader), collections.deque()

    def __iter__(self):
        return self

    def __next__(self):
        if not self.micro_batches:
            batch = next(self.batches)
            self.micro_batches += [batch, batch | {"x": batch["x"] + 100}]
        return self.micro_batches.popleft()


def test_sequence_parallelism_resumes_between_the_turns_of_a_group(tmp_path):
    class Plain(Trainer):
        def _prepare_for_training(self, *more):
            plugin = types.SimpleNamespace(zero_stage=0)
            state = mock.patch.object(type(self.accelerator.state), "deepspeed_plugin", plugin)
            config = mock.Mock(sp_backend="deepspeed", sp_enabled=True)
            self.accelerator.deepspeed_ulysses_dl_adapter = InTurns
            self.accelerator.prepare = lambda *each: each
            with state, mock.patch.object(type(self.accelerator), "parallelism_config", config):
                return super()._prepare_for_training(*more)

    def run(checkpoint=None):
        with mock.patch.multiple(
            transformers.Trainer,
            get_sp_size=lambda _: 2,
            get_tp_size=lambda _: 1,
            get_cp_size=lambda _: 1,
        ):
            options = {"save_steps": 1, "num_train_epochs": 2}
            return run_trainer(tmp_path, cases.rows(6), checkpoint, kind=Plain, **options)[0]

    seen = run()
    assert sorted(flat(seen)) == sorted([*range(6), *range(100, 106)] * 2)
    for step in 1, 2, 5, 6, 9:
        assert run(str(tmp_path / f"checkpoint-{step}")) == seen[step:]


def test_split_batches_must_divide_among_the_ranks(tmp_path):
    args = arguments(tmp_path, accelerator_config={"split_batches": True})
    trainer = Trainer(Model(), args, train_dataset=cases.rows())
    with as_rank(0, 3), pytest.raises(ValueError, match="split_batches, the batch size 2 must"):
        trainer.get_train_dataloader()


@pytest.mark.parametrize("name", ["get_resumed_dataloader", "_prepare_for_training"])
def test_a_transformers_that_lacks_a_needed_part_is_refused(name, monkeypatch):
    monkeypatch.delattr(transformers.Trainer, name)
    with pytest.raises(ImportError, match=f"Trainer.{name}, .* works with transformers 5"):
        type("Mixed", (FeedlineMixin, transformers.Seq2SeqTrainer), {})


def test_a_stream_of_unknown_length_needs_max_steps(tmp_path):
    with pytest.raises(ValueError, match="max_steps"):
        run_trainer(tmp_path, cases.stream())


def test_evaluating_during_training_changes_no_batch(tmp_path):
    args = arguments(tmp_path, eval_strategy="steps", eval_steps=3, save_strategy="no", **STEPS)
    held_out = {"a": cases.rows(7), "b": cases.stream(4), "c": [cases.row(8)]}
    trainer = Trainer(model := Model(), args, train_dataset=cases.rows(), eval_dataset=held_out)
    trainer.train()
    assert model.seen == whole_run(tmp_path, cases.rows())[0]
    metrics = trainer.evaluate()
    assert [metrics[f"eval_{name}_loss"] for name in "abc"] == pytest.approx([3, 1.5, 8])


@on_each_kind
def test_loaders_of_a_subclass_may_be_built_again_for_each_evaluation_and_run(data, tmp_path):
    class Plain(returning_a_plain_loader(Trainer)):
        def get_eval_dataloader(self, eval_dataset=None):
            return fl.Loader(self.eval_dataset, 2, shuffle=True, framework="torch")

    options = {"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "no", "max_steps": 10}
    args = arguments(tmp_path, **options)
    trainer = Plain(model := Model(), args, train_dataset=data(), eval_dataset=cases.rows(4))
    for _ in range(3):
        trainer.train()
    assert model.seen == model.seen[:10] * 3 and sorted(flat(model.seen[:10])) == list(range(20))


def test_a_callback_may_end_an_epoch_of_a_sharded_stream_of_unknown_length(tmp_path):
    class EndEpoch(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = state.global_step == 2

    class Sharded(Trainer):
        def get_train_dataloader(self):
            return fl.Loader(self.train_dataset, 2, shuffle=True, shard=(0, 2), framework="torch")

    args = arguments(tmp_path, max_steps=5, save_strategy="no")
    trainer = Sharded(model := Model(), args, train_dataset=cases.stream(), callbacks=[EndEpoch])
    trainer.train()
    by_hand = trainer.get_train_dataloader()
    first = list(by_hand.steps(2))
    by_hand.set_epoch(1)
    assert model.seen == [batch["x"].tolist() for batch in (*first, *by_hand.steps(3))]


def test_a_search_for_the_batch_size_loses_no_row_and_resumes(tmp_path):
    class Small(Model):
        def forward(self, x, labels):
            if len(x) > 2:
                raise RuntimeError("CUDA out of memory.")
            return super().forward(x, labels)

    def seen(checkpoint=None):
        options = {"per_device_train_batch_size": 4, "auto_find_batch_size": True, "save_steps": 7}
        args = arguments(tmp_path, num_train_epochs=1, **options)
        Trainer(model := Small(), args, train_dataset=cases.rows()).train(checkpoint)
        return model.seen

    whole = seen()
    assert sorted(flat(whole)) == list(range(20))
    assert seen(str(tmp_path / "checkpoint-7")) == whole[7:]


@pytest.mark.parametrize("data", [cases.rows(7), cases.stream(7), cases.stream(7, epoch_size=7)])
def test_evaluation_counts_each_sample_once(data, tmp_path):
    expected = {"predictions": list(range(7)), "labels": [0, 1, 2, 0, 1, 2, 0], "loss": 3}
    assert cases.evaluated(tmp_path, data, eval_use_gather_object=True) == expected
    assert cases.evaluated_by_batch(tmp_path, data)[1:] == [[[3, 4, 5], False], [[6], True]]


def test_other_datasets_keep_the_stock_loaders(tmp_path):
    data = [cases.row(i) for i in range(20)]
    trainer = Trainer(Model(), arguments(tmp_path), train_dataset=data, eval_dataset=data)
    made = trainer.get_train_dataloader(), trainer.get_eval_dataloader()
    for loader in (*made, trainer.get_test_dataloader(data)):
        assert isinstance(loader, torch.utils.data.DataLoader)
    assert whole_run(tmp_path, data) == whole_run(tmp_path, data, kind=transformers.Trainer)


def test_no_worker_outlives_training_or_an_evaluation(tmp_path):
    def noted(sample):
        (tmp_path / f"{os.getpid()}.pid").touch()
        return sample

    data = cases.rows().map(noted)
    loaders = [
        fl.Loader(data, 3, workers=1, executor="process", framework="torch") for _ in range(3)
    ]

    class Plain(Trainer):
        def get_train_dataloader(self):
            return loaders[0]

        def get_eval_dataloader(self, eval_dataset=None):
            return loaders[round(self.state.epoch)]

    args = arguments(tmp_path, num_train_epochs=2, eval_strategy="epoch", save_strategy="no")
    Plain(Model(), args, train_dataset=data, eval_dataset=data).train()
    workers = {int(path.stem) for path in tmp_path.glob("*.pid")} - {os.getpid()}
    assert len(workers) == 3 and not any(map(is_running, workers))


def tokenizer():
    words = {word: n for n, word in enumerate(["pad", "mask", *"abcdefghijklmn"])}
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="pad"))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=model, pad_token="pad", mask_token="mask"
    )


def documents():
    return fl.arrays(np.arange(8)).map(lambda i: {"input_ids": np.arange(2, 4 + i, dtype="u2")})


def test_collators_treat_numpy_values_as_lists_here_and_in_a_worker(tmp_path):
    """Each batch has another collator, so that one worker serves them all."""
    words, masks = tokenizer(), transformers.DataCollatorForLanguageModeling
    kinds = [
        (transformers.default_data_collator, lambda ids: (ids[:2], {"label": np.int32(len(ids))})),
        (transformers.DataCollatorWithPadding(words), lambda ids: (ids, {"label": np.int64(1)})),
        (masks(words, mlm=False), lambda ids: (ids, {})),
        (transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True), lambda i: (i, {})),
        (transformers.DataCollatorForSeq2Seq(words), lambda ids: (ids, {"labels": ids[1:]})),
        (masks(words, mlm_probability=0.5), lambda ids: (ids, {})),
    ]
    samples, expected, collators = [], [], [collator for collator, _ in kinds]
    for kind, (collator, fields) in enumerate(kinds):
        made = (fields(np.arange(2, end, dtype=np.uint16)) for end in (9, 14))
        pair = [{"input_ids": ids, **more} for ids, more in made]
        expected.append(collator([{k: v.tolist() for k, v in each.items()} for each in pair]))
        samples += [{**each, "position_ids": kind, "unused": "text"} for each in pair]

    def collate(pair):
        kind, _ = (each.pop("position_ids") for each in pair)
        (tmp_path / f"{os.getpid()}.pid").touch()
        return collators[kind](pair)

    def batches(workers):
        options = {"dataloader_num_workers": workers, "train_sampling_strategy": "sequential"}
        data = fl.arrays(np.arange(12)).map(lambda i: samples[i])
        trainer = Trainer(cases.language_model(), arguments(tmp_path, **options), collate, data)
        with trainer.get_train_dataloader() as loader:
            return list(map(dict, loader))

    here, there = batches(0), batches(1)
    assert len(list(tmp_path.glob("*.pid"))) >= 2
    torch.testing.assert_close(here[:5], list(map(dict, expected[:5])), rtol=0, atol=0)
    torch.testing.assert_close(there, here, rtol=0, atol=0)  # The random masks too.
    assert here[5]["labels"].max() > 0 and -100 in here[5]["labels"][1]


def test_random_masks_and_dropout_resume_exactly(tmp_path):
    def weights(resume):
        model, args = cases.language_model(), arguments(tmp_path, save_steps=1, max_steps=7)
        model.model.layers[0].self_attn.attention_dropout = 0.5
        collator = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm_probability=0.9)
        Trainer(model, args, collator, documents()).train(resume and str(tmp_path / resume))
        return model.lm_head.weight.tolist()

    assert weights(None) == weights("checkpoint-4") == weights("checkpoint-5")


def test_the_mixin_generates_with_a_seq2seq_trainer(tmp_path):
    class Seq2SeqTrainer(FeedlineMixin, transformers.Seq2SeqTrainer):
        pass

    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    config = transformers.T5Config(vocab_size=16, decoder_start_token_id=0, **sizes)
    data = documents().map(lambda row: {**row, "labels": row["input_ids"][-1:]})
    options = {"predict_with_generate": True, "generation_max_length": 3, "max_steps": 2}
    trainer = Seq2SeqTrainer(
        transformers.T5ForConditionalGeneration(config),
        arguments(tmp_path, transformers.Seq2SeqTrainingArguments, **options),
        train_dataset=data,
        data_collator=transformers.DataCollatorForSeq2Seq(tokenizer()),
    )
    trainer.train()
    assert Path(tmp_path, "checkpoint-2/feedline_state_0.json").exists()
    output = trainer.predict(data)
    assert output.label_ids[:, 0].tolist() == list(range(3, 11)) and len(output.predictions) == 8


def test_importing_the_integrations_imports_no_trainer(tmp_path):
    source = """
        import sys
        import feedline.integrations.accelerate
        from feedline.integrations.transformers import FeedlineMixin
        print(sorted({"accelerate", "torch", "transformers"} & set(sys.modules)))
    """
    assert run_script(tmp_path, source).stdout == "[]\n"


def test_the_example_learns_and_goes_on(tmp_path, capsys):
    main = runpy.run_path(str(ROOT / "examples/train_transformers.py"))["main"]
    main(str(tmp_path), "1")
    written = (tmp_path / "checkpoint-9/trainer_state.json").stat().st_mtime_ns
    main(str(tmp_path), "3")
    assert (tmp_path / "checkpoint-9/trainer_state.json").stat().st_mtime_ns == written
    first, second = map(float, re.findall(r"held-out loss (\S+)", capsys.readouterr().out))
    assert second < first < 3 and second < 1

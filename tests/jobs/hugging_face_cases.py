"""Runs under the Hugging Face Trainer and Accelerate, for any number of ranks.

The tests call these in one process, and `hugging_face_ranks.py` calls them in two.
"""

import accelerate
import numpy as np
import torch
import transformers

import feedline as fl
from feedline.integrations.accelerate import prepare
from feedline.integrations.transformers import FeedlineMixin, Trainer

ROWS = 20


def row(i):
    return {"x": np.float32(i), "labels": np.int64(i % 3)}


def rows(n=ROWS):
    return fl.arrays(x=np.arange(n, dtype=np.float32), labels=np.arange(n) % 3)


def stream(n=ROWS, **options):
    return fl.stream(lambda: map(row, range(n)), window=4, **options)


def read_part(part):
    return map(row, range(5 * part, 5 * part + 5))


DATA = {
    "dataset": rows,
    "epoch_size": lambda: stream(27, epoch_size=ROWS),
    "parts": lambda: fl.stream(read_part, parts=4, epoch_size=ROWS, window=5),
    "unknown length": stream,
}


class Model(torch.nn.Module):
    """Its loss is the mean of x in evaluation, and it notes the rows that it trains on."""

    def __init__(self):
        super().__init__()
        self.w, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def forward(self, x, labels):
        if not self.training:
            return {"loss": x.mean(), "logits": x[:, None]}
        self.seen.append(x.int().tolist())
        kept = torch.nn.functional.dropout(x / ROWS, 0.2)
        return {"loss": (self.w * kept - labels).square().mean()}


def arguments(folder, kind=transformers.TrainingArguments, **options):
    usual = {
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 3,
        "learning_rate": 0.05,
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    return kind(str(folder), **usual | options)


class Repeating(torch.utils.data.Sampler):
    """Half of the rows, each twice running. Its generator goes on from epoch to epoch."""

    def __init__(self, data):
        self.size, self.generator = len(data), torch.Generator().manual_seed(5)

    def __len__(self):
        return self.size

    def __iter__(self):
        chosen = torch.randperm(self.size, generator=self.generator)[: self.size // 2]
        yield from chosen.repeat_interleave(2).tolist()


class GroupTrainer(transformers.Trainer):
    """Has its own sampler and batch size, as trainers that compare several answers do."""

    def get_train_dataloader(self):
        size = 2 * self._train_batch_size
        return self._get_dataloader(self.train_dataset, "", size, self._get_train_sampler, True)

    def _get_train_sampler(self, data=None):
        return Repeating(data)


class MixedGroupTrainer(FeedlineMixin, GroupTrainer):
    pass


class StopAt(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


def run_trainer(folder, data, resume=None, stop=None, kind=Trainer, **options):
    """The batches trained on, and the final weight."""
    model, args = Model(), arguments(folder, **options)
    trainer = kind(model, args, train_dataset=data, callbacks=[StopAt(stop)])
    trainer.train(resume_from_checkpoint=resume)
    trainer.accelerator.wait_for_everyone()
    return model.seen, model.w.item()


def run_accelerate(folder, data, resume=None, stop=None):
    """As `run_trainer`, for three epochs with two batches to a step."""
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    torch.manual_seed(0)
    plain = Model()
    model, optimizer = accelerator.prepare(plain, torch.optim.SGD(plain.parameters(), 0.05, 0.9))
    loader = fl.Loader(data, 2, shuffle=True, shard="auto", device=accelerator.device)
    loader = prepare(accelerator, loader)
    if resume:
        accelerator.load_state(folder)
    steps = 0
    for _ in range(loader.epoch, 3):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
            steps += accelerator.sync_gradients
            if steps == stop:
                accelerator.save_state(folder)
                accelerator.wait_for_everyone()
                return plain.seen, plain.w.item()
    return plain.seen, plain.w.item()


def flat(batches):
    return [row for batch in batches for row in batch]


def joined(*runs):
    return [batch for seen, _ in runs for batch in seen], runs[-1][1]


def evaluated(folder, data, **options):
    trainer = Trainer(Model(), arguments(folder, **options))
    output = trainer.predict(data)
    return {
        "predictions": output.predictions[:, 0].tolist(),
        "labels": output.label_ids.tolist(),
        "loss": trainer.evaluate(data)["eval_loss"],
    }


def evaluated_by_batch(folder, data):
    calls = []

    def metrics(prediction, compute_result):
        calls.append([prediction.predictions[:, 0].tolist(), compute_result])
        return {}

    args = arguments(folder, batch_eval_metrics=True)
    Trainer(Model(), args, compute_metrics=metrics).evaluate(data)
    return calls


def language_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config)


def language_model_losses(folder):
    """By the trainer, and by the model on all rows at once. Two ranks end with 2 rows and 1."""
    tokens, model = np.random.default_rng(0).integers(16, size=(9, 5)), language_model()
    data = fl.arrays(input_ids=tokens, labels=tokens)
    found = Trainer(model, arguments(folder)).evaluate(data)["eval_loss"]
    return found, model(torch.tensor(tokens), labels=torch.tensor(tokens)).loss.item()


def gathered(data, size=3, **options):
    """What `gather_for_metrics` gives over an epoch, for each kind of value."""
    accelerator, found = accelerate.Accelerator(cpu=True), {}
    loader = fl.Loader(data, size, shard="auto", device=accelerator.device, **options)
    gather = (loader := prepare(accelerator, loader)) and accelerator.gather_for_metrics
    for x in loader:
        loader.peek()
        nested, mixed = gather({"a": (x, x % 2 == 1)}), gather({"x": x, "list": x.tolist()})
        values = {
            "tensor": gather(x).tolist(),
            "nested": nested["a"][0].tolist(),
            "odd": nested["a"][1].tolist(),
            "mixed": mixed["list"],
            "text": gather([str(each) for each in x.tolist()]),
            "objects": [len(each) for each in gather([torch.ones(n) for n in x.tolist()], True)],
            "sums": gather(x.sum()).tolist(),
            "numbers": gather(x.sum().item()),
        }
        for name, value in values.items():
            found.setdefault(name, []).extend(value)
    return found


def skipped(data, count):
    """Each batch after the skipped ones as gathered, with whether `accumulate` steps there."""
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=100)
    loader = prepare(accelerator, fl.Loader(data, 2, shard="auto", device=accelerator.device))
    found = []
    for x in accelerator.skip_first_batches(loader, count):
        with accelerator.accumulate():
            found.append([accelerator.gather_for_metrics(x).tolist(), accelerator.sync_gradients])
    return found

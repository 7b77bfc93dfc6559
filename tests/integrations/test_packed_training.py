"""Real models on packed rows: by hand, and through the Hugging Face Trainer."""

import json
import os
import re
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from files import json_lines, write
from support import ROOT

import feedline as fl
from feedline.integrations.transformers import Trainer

SIZES = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
EOS = 39
pytestmark = pytest.mark.heavy


@pytest.fixture(autouse=True)
def _isolated():
    """A trainer sets variables that later tests would inherit."""
    with mock.patch.dict(os.environ):
        yield


def llama(attention="sdpa"):
    torch.manual_seed(0)
    options = {"num_attention_heads": 2, "initializer_range": 0.5, "attn_implementation": attention}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **options))


def chats():
    rng, found = np.random.default_rng(0), []
    for length in rng.integers(3, 12, 14):
        ids = rng.integers(1, EOS, length).tolist()
        found.append({"input_ids": ids, "labels": [-100] * (length // 2) + ids[length // 2 :]})
    return found


def pack(data):
    return data.pack(24, strategy="fit", eos=EOS)


def loss_one_by_one(model):
    total, count = 0, 0
    for chat in chats():
        inputs = {name: torch.tensor([[*ids, EOS]]) for name, ids in chat.items()}
        trained = int((inputs["labels"][0, 1:] != -100).sum())
        total, count = total + model(**inputs).loss * trained, count + trained
    return total / count


def gradient(model, loss):
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, model.parameters())])


def attend(q, k, v, **_):
    """Flash attention's result, for tensors of (batch, token, head, size)."""
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    attended = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    return attended.transpose(1, 2)


def attend_within(q, k, v, cu_seqlens_q, **_):
    parts = (each[None].split(cu_seqlens_q.diff().tolist(), 1) for each in (q, k, v))
    return torch.cat([attend(*each)[0] for each in zip(*parts)])


@pytest.mark.parametrize("flatten", [False, True])
def test_flash_attention_is_told_where_the_documents_are(flatten, monkeypatch):
    """Only the two kernels are replaced, as they need a GPU."""
    model, rows = llama(), pack(fl.source(chats()))
    alone = pytest.approx(loss_one_by_one(model).item(), rel=1e-5)
    kernels = (attend, attend_within, None, None, None), (dict, dict)
    flash = "transformers.modeling_flash_attention_utils.lazy_import_flash_attention"
    monkeypatch.setattr(flash, lambda *_: kernels)
    monkeypatch.setattr(
        "transformers.integrations.flash_attention.get_target_dtype", mock.Mock(return_value=None)
    )
    model.config._attn_implementation = "flash_attention_2"
    batch = fl.Loader(rows, 99, collate=fl.CausalLM(flatten), framework="torch").peek()
    assert model(**batch).loss.item() == alone
    bare = fl.Loader(rows, 99, collate=fl.CausalLM(bare=True), framework="torch").peek()
    assert model(**bare, use_cache=False).loss.item() != alone


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("flatten", [False, True])
def test_the_loss_on_a_packed_batch_is_that_of_its_documents(attention, flatten):
    model, rows = llama(attention), pack(fl.source(chats()).cache())
    batch = fl.Loader(rows, 99, collate=fl.CausalLM(flatten), framework="torch").peek()
    packed, alone = model(**batch).loss, loss_one_by_one(model)
    assert 1 < len(rows) < 14 and packed.item() == pytest.approx(alone.item(), rel=1e-5)
    torch.testing.assert_close(
        gradient(model, packed), gradient(model, alone), atol=1e-4, rtol=1e-3
    )
    # Either of these would let the documents see each other.
    for wrong in {"use_cache": True}, {"attention_mask": torch.ones_like(batch["labels"])}:
        assert model(**batch | wrong).loss.item() != pytest.approx(alone.item(), rel=1e-3)


def trainer_of(folder, model, data, kind=Trainer, collator=None, **options):
    sizes = {"per_device_train_batch_size": 99, "per_device_eval_batch_size": 99, "max_steps": 1}
    quiet = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    args = transformers.TrainingArguments(folder, **sizes, **quiet, **options)
    return kind(model, args, collator, train_dataset=data)


DATA = {
    "dataset": lambda: pack(fl.source(chats())),
    "mix": lambda: fl.mix({"a": pack(fl.source(chats())).permute(1)}, source_field="source"),
    "cache": lambda: pack(fl.stream(chats)).cache(),
    "stream": lambda: pack(fl.stream(chats)).filter(len),
}


@pytest.mark.parametrize(
    ("data", "collator"),
    [*((name, None) for name in DATA), ("dataset", fl.CausalLM()), ("stream", fl.CausalLM(True))],
)
def test_the_trainer_gets_that_loss_with_no_setting(tmp_path, data, collator):
    model = llama()
    alone = pytest.approx(loss_one_by_one(model).item(), rel=1e-5)
    trainer = trainer_of(tmp_path, model, DATA[data](), collator=collator, use_cache=True)
    assert trainer.evaluate(DATA[data]())["eval_loss"] == alone
    assert trainer.train().training_loss == alone


def test_the_cache_is_turned_off_for_a_loader_of_your_own(tmp_path):
    class Own(Trainer):
        def get_train_dataloader(self):
            return fl.Loader(self.train_dataset, 99, collate=fl.CausalLM(), framework="torch")

    alone = pytest.approx(loss_one_by_one(model := llama()).item(), rel=1e-5)
    trainer = trainer_of(tmp_path, model, DATA["dataset"](), Own, use_cache=True)
    assert trainer.train().training_loss == alone


def test_flash_attention_gets_flat_batches(tmp_path):
    trainer = trainer_of(tmp_path, model := llama(), DATA["dataset"]())
    model.config._attn_implementation = "flash_attention_2"
    batch = trainer.get_train_dataloader().peek()
    assert len(batch["input_ids"]) == 1 and len(batch["cu_seq_lens_q"]) == 15


def test_a_model_that_mixes_documents_is_refused(tmp_path):
    config = transformers.BloomConfig(vocab_size=40, hidden_size=32, n_layer=2, n_head=2)
    model = transformers.BloomForCausalLM(config)
    with pytest.raises(ValueError, match="BloomForCausalLM lets the documents"):
        trainer_of(tmp_path, model, DATA["dataset"]()).train()


def test_code_that_reads_the_rows_as_they_are_still_gets_them(tmp_path):
    class Model(torch.nn.Linear):
        def forward(self, tokens, segment_ids):
            return {"loss": self.weight.sum() * 0 + segment_ids.max()}

    class OwnLoss(Trainer):
        def compute_loss(self, model, inputs, **_):
            return model.lm_head.weight.sum() * 0 + inputs["segment_ids"].max()

    data = fl.arrays([[1], [2], [3]]).pack(4)
    assert trainer_of(tmp_path, Model(1, 1), data).train().training_loss == 3
    trainer = trainer_of(tmp_path, llama(), data, OwnLoss, remove_unused_columns=False)
    assert trainer.train().training_loss == 3


def test_the_chat_example_learns_replies_only(tmp_path):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            "HuggingFaceTB/SmolLM2-135M-Instruct"
        )
    except OSError:
        pytest.skip("needs the tokenizer of SmolLM2")
    tokenizer.save_pretrained(tmp_path / "model")
    sizes = {**SIZES, "vocab_size": len(tokenizer), "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "model")
    turns = [("user", "Say yes."), ("assistant", "Yes."), ("user", "And no?"), ("assistant", "No.")]
    chat = {"messages": [{"role": role, "content": text} for role, text in turns]}
    write(tmp_path / "chats.jsonl", json_lines([chat] * 20))
    options = [
        "--model",
        "model",
        "--length",
        "128",
        "--batch-size",
        "1",
        "--learning-rate",
        "0.05",
    ]
    command = [sys.executable, ROOT / "examples/fine_tune_chat.py", "chats.jsonl", "run", *options]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    trained = json.loads(re.search("trained on: (.*)", done.stdout)[1])
    assert trained == "Yes.<|im_end|>\nNo.<|im_end|>\n"
    before, after = map(float, re.findall(r"held-out loss ([\d.]+)", done.stdout))
    assert after < before - 2

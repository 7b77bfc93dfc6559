"""Trains a tiny language model on a mix of JSON Lines files with a "text" field.

python examples/language_model.py books.jsonl code.jsonl [--weights 3 1] [--tokenizer NAME]

It needs PyTorch and feedline[tables,tokens]. NAME is a model on the Hugging Face Hub, GPT-2 by
default, or a tokenizer.json.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import nn

import feedline as fl

LENGTH, WIDTH = 64, 48


class Model(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 1, 2 * WIDTH, 0, batch_first=True)
        self.head = nn.Linear(WIDTH, vocabulary)

    def forward(self, batch: dict[str, Any]) -> Any:
        """The loss. Neither attention nor a target crosses from one document to the next."""
        tokens, segments = batch["tokens"], batch["segment_ids"]
        visible = (segments[:, :, None] == segments[:, None, :]).tril()
        hidden = self.layer(self.tokens(tokens) + self.positions(batch["position_ids"]), ~visible)
        counts = (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] > 0)
        return nn.functional.cross_entropy(self.head(hidden[:, :-1][counts]), tokens[:, 1:][counts])


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a tiny language model on JSON Lines.")
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--weights", nargs="+", type=float)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--end", default="<|endoftext|>", help="the token that ends a document")
    parser.add_argument("--cache", type=Path, default=Path("build/tokens"))
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()

    corpora = {path.name: fl.read(path, columns=["text"]) for path in arguments.files}
    is_file = Path(arguments.tokenizer).is_file()
    load = Tokenizer.from_file if is_file else Tokenizer.from_pretrained
    tokenizer = load(arguments.tokenizer)
    # tokenizers 1.0 keeps the vocabulary's methods on the compiled form.
    vocabulary = (tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer).get_vocab()
    packed = {
        name: fl.tokenize(corpus, arguments.tokenizer)
        .cache(arguments.cache / f"{name}.cache")
        .pack(LENGTH, eos=vocabulary[arguments.end])
        for name, corpus in corpora.items()
    }
    weights = arguments.weights and dict(zip(packed, arguments.weights, strict=True))
    loader = fl.Loader(fl.mix(packed, weights), 16, shuffle=True, last="wrap", framework="torch")
    print(", ".join(f"{name}: {len(rows)} rows" for name, rows in packed.items()))

    torch.manual_seed(0)
    model = Model(len(vocabulary))
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    for step, batch in enumerate(loader.steps(arguments.steps)):
        optimizer.zero_grad()
        (loss := model(batch)).backward()
        optimizer.step()
        if step % 20 == 0 or step == arguments.steps - 1:
            print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()

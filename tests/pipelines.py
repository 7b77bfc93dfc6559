"""Builds random pipelines from every kind of node. Each sample is a list of numbers.

`rng` is a `random.Random`. The fixtures of releases 0.1 and 0.2 depend on what is drawn from it, so
a new node goes behind `self.release > 2`.
"""

import functools
import json
import math
import random
import zlib

import numpy as np
from support import Function

import feedline as fl


class Counter:
    """An iterator with a state of its own."""

    def __init__(self, values):
        self.values, self.at = values, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.at == len(self.values):
            raise StopIteration
        self.at += 1
        return self.values[self.at - 1]

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def documents(rng):
    first = rng.randrange(1000)
    return [[first + n] * (1 + n * 7 % 5) for n in range(rng.randint(20, 120))]


def tokens(row):
    return row["tokens"].tolist()


def joined(pair):
    return [*pair[0][:2], *pair[1][:2]]


def numbers_in(field, row):
    return [int(x) for x in row[field]]


def has_even_sum_or_length(rows):
    return np.array([sum(row) % 2 == 0 or len(row) % 2 == 0 for row in rows])


@functools.cache
def number_tokenizer():
    """Its id for a number is that number."""
    import tokenizers

    words = {str(n): n for n in range(1200)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return tokenizer


class Builder:
    """A subclass can put faults into every stream's leaf, in `line`, `records` and `at_leaf`."""

    def __init__(self, rng, release=math.inf, folder=None):
        """With a `folder`, some streams are read from files that it writes there."""
        self.rng, self.release, self.folder = rng, release, folder
        self.may_draw_globals, self.appended_files, self._reads = True, 0, 0
        self.draws_globals = False
        """Whether any of the code draws from the global generators, which threads do not manage."""

    def lazy(self, data, varying=True):
        kind = self.rng.choice(["map", "batched", *["random", "random", "global"] * varying])
        if kind == "map":
            return data.map(lambda row: [x + 1 for x in row])
        if kind == "batched":
            return data.map(lambda rows: [[2 * int(x) for x in row] for row in rows], batched=True)
        if kind == "random":
            return data.random_map(lambda row, rng: [*row[1:], int(rng.integers(999))])
        if not self.may_draw_globals:
            return data
        self.draws_globals = True
        return data.map(lambda row: [*row[1:], random.randrange(999)])

    def eager(self, data, **options):
        """What scans a dataset, and is lazy on a stream."""
        kind = self.rng.choice(["filter", "flat_map", "concat", "fit"])
        if kind == "filter" and self.release > 2 and self.rng.random() < 0.4:
            return data.filter(has_even_sum_or_length, batched=True, **options)
        if kind == "filter":
            return data.filter(lambda row: sum(row) % 7 or len(row) % 2, **options)
        if kind == "flat_map":
            return data.flat_map(lambda row: [list(row)] * (1 + sum(row) % 3), **options)
        length = self.rng.randint(6, 9)
        short = data.map(lambda row: row[:5])
        return short.pack(length, strategy=kind, eos=0, **options).map(tokens)

    def dataset(self, depth, varying=True):
        rng = self.rng
        if not depth:
            rows = documents(rng)
            if rng.random() < 0.5:
                return fl.arrays(rows)
            return fl.source(Function(len(rows), rows.__getitem__))
        kind = rng.choice(["lazy", "eager", "index", "concat", "zip", "cache", *["mix"] * varying])
        if kind == "eager":
            options = {"workers": rng.choice([0, 0, 0, "auto"])} if self.release > 1 else {}
            return self.eager(self.dataset(depth - 1, False), **options)
        if kind == "cache":
            return self.dataset(depth - 1, False).cache()
        data = self.dataset(depth - 1, varying)
        if kind == "lazy":
            return self.lazy(data, varying)
        if kind == "index":
            return data.permute(3).select(slice(None, None, rng.choice([1, -1, 2])))
        other = self.dataset(rng.randrange(depth), varying)
        if kind == "concat":
            return fl.concat(data, other)
        if kind == "mix":
            return fl.mix({"a": data, "b": other}, {"a": 2, "b": rng.randint(1, 3)})
        cut = slice(min(len(data), len(other)))
        return fl.zip(data.select(cut), other.select(cut)).map(joined)

    def stream(self, depth, epoch_size):
        rng = self.rng
        if not depth:
            return self.at_leaf(self._leaf(epoch_size))
        kind = rng.choice(["lazy", "lazy", "eager", "eager", "select", "concat", "zip", "mix"])
        data = self.stream(depth - 1, epoch_size)
        if kind == "lazy":
            return self.lazy(data)
        if kind == "eager":
            return self.eager(data)
        if kind == "select":
            return data.select(slice(rng.randint(15, 90)))
        if kind == "zip":
            pair = data, self.stream(rng.randrange(depth), epoch_size)
            return fl.zip(*(fl.concat(s, s, s).select(slice(5)) for s in pair)).map(joined)
        below = rng.randrange(depth)
        other = self.dataset(below) if rng.random() < 0.4 else self.stream(below, epoch_size)
        if kind == "concat":
            return fl.concat(data, other)
        return fl.mix({"a": data, "b": other}, {"a": 2, "b": rng.randint(1, 3)}, epoch_size)

    def _leaf(self, epoch_size):
        rng = self.rng
        rows, wrap = documents(rng), rng.choice([iter, iter, Counter])
        options = {"epoch_size": epoch_size, "window": rng.choice([1, 5, 40, None])}
        if self.release > 1 and epoch_size is None and rng.random() < 0.25:
            return self.dataset(rng.randrange(2)).stream()
        if self.folder and rng.random() < 0.45:
            return self._files(rows, options)
        wrap = functools.partial(self.records, wrap)
        if rng.random() < 0.5:
            return fl.stream(lambda: wrap(rows), **options)
        parts = rng.randint(1, 4)
        if self.release > 1:
            options["interleave"] = rng.randint(1, 3)
        return fl.stream(lambda part: wrap(rows[part::parts]), parts, **options)

    def _files(self, rows, options):
        self._reads += 1
        count = self.rng.randint(1, 4)
        paths = [self.folder / f"{self._reads}-{n}.jsonl" for n in range(count + 1)]
        for number, path in enumerate(paths):
            path.write_text("".join(map(self.line, rows[number :: count + 1])))
        data = fl.read(paths[: count + self.appended_files], stream=True, **options)
        if self.rng.random() < 0.3:
            return fl.tokenize(data, number_tokenizer()).map(
                functools.partial(numbers_in, "tokens")
            )
        return data.map(functools.partial(numbers_in, "values"))

    @staticmethod
    def line(row):
        return json.dumps({"values": row, "text": " ".join(map(str, row))}) + "\n"

    @staticmethod
    def records(wrap, rows):
        return wrap(rows)

    def at_leaf(self, stream):
        return stream

    def pipeline(self):
        """The data, and the arguments of its loader."""
        rng = self.rng
        depth, world_size = rng.randint(0, 4), rng.choice([1, 1, 2, 3])
        if rng.random() < 0.35:
            data = self.dataset(depth)
        else:
            data = self.stream(depth, rng.choice([None, None, rng.randint(15, 70)]))
        return data, {
            "batch_size": rng.randint(1, 5),
            "shuffle": rng.random() < 0.6,
            "seed": rng.randrange(9),
            "last": rng.choice(["keep", "fill", "wrap"]),
            "shard": (rng.randrange(world_size), world_size),
            "collate": fl.Collate(pad_value=-1, dtype=np.int64),
            "with_info": True,
        }


def summary(step):
    """All that a step delivers, as one number."""
    batch, info = step
    batch = batch["t"] if isinstance(batch, dict) else batch
    facts = batch.tolist(), info.ids.tolist(), info.valid.tolist(), info.epoch, info.step
    return zlib.crc32(repr(facts).encode())


def at_its_start(state):
    """The state that the release would have saved for the same stream before its first step."""
    zeros = dict.fromkeys(("cycle", "index", "skip", "records", "part", "offset"), 0)
    stream = state["stream"] | zeros | {"first": None, "own": None}
    kept = {key: each for key, each in state.items() if key not in ("steps", "data")}
    return kept | {"epoch": 0, "position": 0, "step": 0, "stream": stream}


def is_as_released(loader, draws_globals):
    """A new run deals its parts afresh, and seeds the maps ahead of a join by themselves."""
    lanes = json.loads(loader.state_dict()["structure"]).get("lanes")
    return lanes is None or (lanes == 1 and not draws_globals)

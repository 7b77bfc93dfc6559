"""IterableDatasets that keep their state in different ways, for the tests of resuming."""

import io
import random

import torch
from torch.utils import data as torch_data


def offset():
    info = torch_data.get_worker_info()
    return 1000 * info.id if info else 0


class Rounds(torch_data.IterableDataset):
    """Its state goes on from pass to pass."""

    round = at = 0

    def __iter__(self):
        while self.at < 6:
            self.at += 1
            yield offset() + 10 * self.round + self.at
        self.round, self.at = self.round + 1, 0

    def state_dict(self):
        return {"round": self.round, "at": self.at}

    def load_state_dict(self, state):
        self.round, self.at = state["round"], state["at"]


class OwnIterator(torch_data.IterableDataset):
    """It has no state until `__iter__`, which starts over."""

    def __iter__(self):
        self.at = 0
        return self

    def __next__(self):
        if self.at == 6:
            raise StopIteration
        self.at += 1
        return offset() + self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class StartsOver(OwnIterator):
    """A generator that ignores the state which was loaded."""

    def __iter__(self):
        for self.at in range(1, 7):
            yield offset() + self.at


class LoadsLate(OwnIterator):
    """It applies a loaded state in the next `__iter__`."""

    at = start = 0

    def __iter__(self):
        start, self.start = self.start, 0
        for self.at in range(start + 1, 7):
            yield offset() + self.at

    def load_state_dict(self, state):
        self.at = self.start = state["at"]


class OpensLate(OwnIterator):
    """Its state is that of a file, which is None until `__iter__`."""

    file = None

    def __iter__(self):
        self.file = io.BytesIO(bytes(range(1, 7)))
        return self

    def __next__(self):
        if not (byte := self.file.read(1)):
            raise StopIteration
        return offset() + byte[0]

    def state_dict(self):
        return {"at": self.file.tell()}

    def load_state_dict(self, state):
        self.file.seek(state["at"])


class CountsPasses(OwnIterator):
    """Each `__iter__` begins another pass, with other records."""

    passes = at = 0

    def __iter__(self):
        self.passes, self.at = self.passes + 1, 0
        return self

    def __next__(self):
        return 10 * self.passes + super().__next__()

    def state_dict(self):
        return {"passes": self.passes, "at": self.at}

    def load_state_dict(self, state):
        vars(self).update(state)


class Shuffled(torch_data.IterableDataset):
    """It has no state, and draws from the global generators as it goes."""

    def __iter__(self):
        for value in torch.randperm(6).tolist():
            yield offset() + value + 10 * random.randrange(100)


KINDS = [Rounds, OwnIterator, StartsOver, LoadsLate, OpensLate, CountsPasses, Shuffled]


def hugging_face_rows(buffer, folder, monkeypatch):
    """24 rows from memory, shuffled if there is a buffer."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(folder))
    import datasets

    rows = datasets.Dataset.from_dict({"i": list(range(24))}).to_iterable_dataset(num_shards=4)
    return rows.shuffle(seed=0, buffer_size=buffer) if buffer else rows


def column(rows):
    return torch.tensor([row["i"] for row in rows])

"""Each loader of tables and text, set up as its documentation advises."""

import itertools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from contenders import Epoch


def read_table(path: Path, batch_size: int, mode: str) -> Epoch:
    import pyarrow.parquet as pq

    rng = np.random.default_rng(0)

    def epoch() -> Iterable[Any]:
        table = pq.read_table(path)
        columns = {name: table[name].to_numpy() for name in table.column_names}
        matrix = np.stack(list(columns.values()), axis=1) if mode == "as one matrix" else None
        order = rng.permutation(table.num_rows)
        for start in range(0, len(order), batch_size):
            ids = order[start : start + batch_size]
            if matrix is None:
                yield {name: column[ids] for name, column in columns.items()}
            else:
                yield dict(zip(columns, matrix[ids].T))

    return epoch


class JsonLines:
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self.offsets = [0, *itertools.accumulate(map(len, file))][:-1]
        self.path, self.file = path, None

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, index: int) -> Any:
        self.file = self.file or self.path.open("rb")
        self.file.seek(self.offsets[index])
        return json.loads(self.file.readline())

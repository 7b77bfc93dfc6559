"""A loader in the Hugging Face `Trainer`'s epochs and checkpoints."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from feedline.engine.saving import shard_of
from feedline.integrations._prepared import PreparedLoader
from feedline.integrations._sampler_order import SamplerOrder
from feedline.loader import Loader

_STATE_FILE = "feedline_state_{}.json"
_RUN = "trainer"
"""The key under which that file says how the batches were trained on. Version 0.2 had none."""


class TrainingLoader(PreparedLoader):
    """The trainer works out its epoch, and the batches left in that, from its count of steps.

    It takes a stream of unknown length for one long epoch, whatever its passes.
    """

    def __init__(self, trainer: Any, loader: Loader) -> None:
        super().__init__(trainer.accelerator, loader)
        self._args, self._turns = trainer.args, trainer.get_sp_size()
        """Under sequence parallelism, a group trains on each of its ranks' batches in turn."""
        self._runs_on = self._turns > 1
        """Whether batches come without end, as the trainer's epochs are not the loader's."""
        self.is_restored = False
        self.turns_taken = 0
        loader._steered()  # A second `train` is meant to begin as the first did.

    def __iter__(self) -> Iterator[Any]:
        return self.steps() if self._runs_on else super().__iter__()

    def set_epoch(self, epoch: int) -> None:
        if self._runs_on:
            return
        if self._length() is None:  # A callback may have ended the last pass, on every rank.
            self.loader.set_epoch(self.loader._current().next_start().epoch)
        else:  # The batch sampler reads a stream through the epochs before.
            steered = self.loader if self._args.ignore_data_skip else self.loader.batch_sampler
            steered.set_epoch(epoch)

    def save(self, folder: Path, turns_left: int) -> None:
        """`turns_left` batches of this rank's group are loaded, but not yet trained on."""
        state = self.loader._state_before_latest() if turns_left else self.loader.state_dict()
        run = self._layout() | {"turns taken": -turns_left % self._turns}
        path = folder / _STATE_FILE.format(self._args.process_index)
        path.write_text(json.dumps(state | {_RUN: run}))

    def load(self, folder: Path, progress: Any, changed: bool) -> None:
        """Without a state, as in another trainer's checkpoint, batches are skipped by count.

        `progress` is the checkpoint's `TrainerState`.
        """
        paths = (folder / _STATE_FILE.format(each) for each in (self._args.process_index, 0))
        path = next(filter(Path.exists, paths), None)
        state = json.loads(path.read_text()) if path else {}
        run, now, length = state.pop(_RUN, None), self._layout(), self._length()
        if run and run["rows"] != now["rows"]:
            raise _other_batch_size(f"{run['rows']} rows, and would now take {now['rows']}")
        # A sampler's order is dealt anew for other ranks, so the state would not know it.
        is_dealt = isinstance(self.loader._current().options.order, SamplerOrder)
        if state and not (is_dealt and run and run["dealt"] != now["dealt"]):
            has_same_ranks = run and run["dealt"] == now["dealt"]
            self._restore(state if has_same_ranks else self._with_all_lanes(folder, state), changed)
            self.turns_taken = run["turns taken"] if run else 0
        if length is None:
            return
        accumulation = self._args.gradient_accumulation_steps
        steps = math.ceil(length * self._turns / accumulation)
        if not (run or changed) and abs(progress.epoch * steps - progress.global_step) >= 1:
            raise _other_batch_size(f"another number of rows than the {now['rows']} it would now")
        if self.is_restored:
            epoch, step = divmod(progress.global_step, steps)
            cursor = self.loader._current().cursor
            left = len(self.loader) - cursor.step
            self._runs_on |= (cursor.epoch, left) != (epoch, length - step * accumulation)

    def _with_all_lanes(self, folder: Path, state: dict[str, Any]) -> Any:
        """On another number of ranks, a stream in lanes needs the state of every earlier rank."""
        paths = sorted(folder.glob(_STATE_FILE.format("*")))
        if len(paths) == self._args.world_size or not shard_of(state):
            return state
        states = [json.loads(path.read_text()) for path in paths]
        return [{key: value for key, value in each.items() if key != _RUN} for each in states]

    def _restore(self, state: Any, changed: bool) -> None:
        try:
            self.loader.load_state_dict(state, changed)
        except ValueError as error:
            raise ValueError(
                f"{error}. With the Trainer, pass changed=True to trainer.train, or start the "
                "epoch again with ignore_data_skip=True"
            ) from error
        self.is_restored = True

    def _length(self) -> int | None:
        position = self.loader._current()
        return position.plan.length(position.cursor)

    def _layout(self) -> dict[str, Any]:
        """The rows of one optimizer step over all ranks, and how they are dealt."""
        batching = self.loader._current().options.batching
        rows = batching.stride * self._args.gradient_accumulation_steps // self._turns
        return {"rows": rows, "dealt": [batching.batch_size, batching.world_size]}


def _other_batch_size(took: str) -> ValueError:
    return ValueError(
        f"the checkpoint has another batch size: its steps took {took}. The trainer would "
        "miscount its epochs. Keep per_device_train_batch_size x gradient_accumulation_steps x "
        "ranks the same, or pass ignore_data_skip=True"
    )

"""The Hugging Face `Trainer` on Feedline's datasets and streams."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from feedline.batch.causal_lm import CausalLM
from feedline.common import checks
from feedline.datasets.dataset import Dataset
from feedline.integrations import _packed_models
from feedline.integrations.accelerate import PreparedLoader
from feedline.loader import Loader
from feedline.streams.stream import Stream

__all__ = ["FeedlineMixin", "Trainer"]  # noqa: F822
_STATE_FILE = "feedline_state_{}.json"


class FeedlineMixin:
    """Put it first among the bases of a `Trainer` subclass, to train on Feedline's data.

    Packed rows get `fl.CausalLM` unless a collator is given, and the model is then checked to keep
    their documents apart. Other kinds of dataset keep the trainer's own loaders.
    """

    args: Any
    accelerator: Any
    callback_handler: Any
    train_dataset: Any
    eval_dataset: Any
    _unchecked_collator: CausalLM | None = None
    _is_model_checked = False

    @property
    def _base(self) -> Any:
        return super()

    def get_train_dataloader(self) -> Any:
        """An `fl.Loader` of this rank's share."""
        data, strategy = self.train_dataset, self.args.train_sampling_strategy
        needs_sampler = strategy not in ("random", "sequential") and isinstance(data, Dataset)
        if needs_sampler or not _is_ours(data):
            return self._base.get_train_dataloader()
        size = vars(self)["_train_batch_size"]
        return self._new_loader(data, size, "training", strategy != "sequential")

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """No batch is skipped where a loader state has been loaded."""
        if isinstance(dataloader, _TrainingLoader) and dataloader.is_restored:
            return dataloader
        return self._base.get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """An `fl.Loader` of this rank's share, in the data's order."""
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        if _is_ours(data):
            return self._new_loader(data, self.args.eval_batch_size, "evaluation", False)
        return self._base.get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """As `get_eval_dataloader`."""
        if _is_ours(test_dataset):
            return self._new_loader(test_dataset, self.args.eval_batch_size, "test", False)
        return self._base.get_test_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *more: Any, **options: Any) -> Any:
        """The predictions for an `fl.Loader` are gathered in the data's order, each once."""
        if not isinstance(dataloader, Loader):
            return self._base.evaluation_loop(dataloader, *more, **options)
        prepared, args = PreparedLoader(self.accelerator, dataloader), self.args
        self.gather_function = lambda data: self.accelerator.gather_for_metrics(
            data, use_gather_object=args.eval_use_gather_object and isinstance(data, list)
        )
        # Each rank's loss is weighted by its rows, so it must be that rank's own mean.
        was, args.average_tokens_across_devices = args.average_tokens_across_devices, False
        try:
            with dataloader:
                return self._base.evaluation_loop(prepared, *more, **options)
        finally:
            args.average_tokens_across_devices = was

    def training_step(self, model: Any, inputs: Any, *more: Any, **options: Any) -> Any:
        """Before the first on packed rows, the model is checked."""
        self._check_model(model)
        return self._base.training_step(model, inputs, *more, **options)

    def prediction_step(self, model: Any, inputs: Any, *more: Any, **options: Any) -> Any:
        """As `training_step`."""
        self._check_model(model)
        return self._base.prediction_step(model, inputs, *more, **options)

    def _check_model(self, model: Any) -> None:
        """It waits for a step, as only then is the model wrapped, sharded and on its device."""
        if self._unchecked_collator and not self._is_model_checked:
            _packed_models.require_documents_apart(self, model, self._unchecked_collator)
            self._is_model_checked = True

    def _expect_packed_rows(self, collator: CausalLM) -> None:
        _packed_models.turn_cache_off(vars(self)["model"])
        self._unchecked_collator = collator

    def _collator_for(self, data: Any, purpose: str) -> Callable[[list[Any]], Any]:
        trainer: Any = self
        if collator := _packed_models.collator_for(trainer, data._node):
            self._expect_packed_rows(collator := collator._as_bare())
            if self.args.remove_unused_columns:
                trainer._set_signature_columns_if_needed()
                collator._wanted = trainer._signature_columns
            return collator
        return _Collator(trainer._get_collator_with_removed_columns(trainer.data_collator, purpose))

    def _new_loader(self, data: Any, size: int, purpose: str, shuffle: bool) -> Loader:
        trainer: Any = self
        args = self.args
        # Processes that share one copy of the model, as in tensor parallelism, load the same rows.
        per_process = trainer._train_batch_size * args.gradient_accumulation_steps
        replicas = trainer.get_total_train_batch_size(args) // per_process
        return Loader(
            data,
            size,
            shuffle=shuffle,
            seed=args.seed if args.data_seed is None else args.data_seed,
            last="drop" if args.dataloader_drop_last and purpose == "training" else "keep",
            collate=self._collator_for(data, purpose),
            shard=(args.process_index * replicas // args.world_size, replicas),
            # Each evaluation has a new loader, and a worker takes seconds to import the collator.
            workers=(args.dataloader_num_workers if purpose == "training" else 0) or "auto",
            framework="torch",
            device=args.device,
        )

    def _validate_args(self) -> None:
        """A stream has no `len`, but its loader has one if it has an `epoch_size`."""
        data = self.train_dataset
        self.train_dataset = None if isinstance(data, Stream) else data
        self._base._validate_args()
        self.train_dataset = data

    def _prepare_for_training(self, max_steps: int, loader: Any, checkpoint: Any) -> Any:
        """Also serves an `fl.Loader` that a subclass's `get_train_dataloader` returns."""
        if isinstance(loader, Loader):
            if isinstance(collator := loader._engine_options.step.collate, CausalLM):
                self._expect_packed_rows(collator)
            loader = _TrainingLoader(self.accelerator, loader)
            loader.may_skip = not self.args.ignore_data_skip
            if checkpoint and loader.may_skip:
                loader.load(Path(checkpoint), self.args.process_index)
        return self._base._prepare_for_training(max_steps, loader, checkpoint)

    def _finalize_training(self, *more: Any, **options: Any) -> Any:
        """The trainer keeps its loader, which would keep its workers."""
        if isinstance(prepared := self.callback_handler.train_dataloader, _TrainingLoader):
            prepared.loader.close()
        return self._base._finalize_training(*more, **options)

    def _save_rng_state(self, output_dir: str) -> None:
        """Every rank calls this for each checkpoint that can be resumed."""
        self._base._save_rng_state(output_dir)
        if isinstance(prepared := self.callback_handler.train_dataloader, _TrainingLoader):
            path = Path(output_dir, _STATE_FILE.format(self.args.process_index))
            path.write_text(json.dumps(prepared.loader.state_dict()))


def _is_ours(data: object) -> bool:
    return isinstance(data, Dataset | Stream)


class _TrainingLoader(PreparedLoader):
    """The trainer takes a stream of unknown length for one long epoch, whatever its passes."""

    is_restored = False
    may_skip = True
    """Whether a stream may be read through the epochs that a checkpoint has behind it."""

    def load(self, folder: Path, rank: int) -> None:
        """Without a state, as in another trainer's checkpoint, batches are skipped by count."""
        paths = (folder / _STATE_FILE.format(each) for each in (rank, 0))
        if path := next(filter(Path.exists, paths), None):
            self.loader.load_state_dict(json.loads(path.read_text()))
            self.is_restored = True

    def set_epoch(self, epoch: int) -> None:
        position = self.loader._current()
        if position.plan.length(position.cursor) is not None:
            (self.loader.batch_sampler if self.may_skip else self.loader).set_epoch(epoch)


class _Collator:
    """Hugging Face's collators tell a value's meaning from its Python type."""

    def __init__(self, collator: Callable[[list[Any]], Any]) -> None:
        self._collator = collator

    def __call__(self, samples: list[Any]) -> Any:
        return self._collator(
            [
                {key: _plain(value) for key, value in each.items()}
                if isinstance(each, Mapping)
                else _plain(each)
                for each in samples
            ]
        )


def _plain(value: Any) -> Any:
    """Numbers and token ids as Python's own. An np.int64 label would be collated as a float."""
    is_ids = isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu"
    return value.tolist() if is_ids or isinstance(value, np.generic) else value


def __getattr__(name: str) -> Any:
    if name != "Trainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    about = {
        "__doc__": "`transformers.Trainer`, taking Feedline's datasets and streams.",
        "__module__": __name__,
    }
    globals()[name] = type(name, (FeedlineMixin, checks.needs("transformers", name).Trainer), about)
    return globals()[name]

"""The Hugging Face `Trainer` on Feedline's datasets and streams."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from feedline.batch.causal_lm import CausalLM
from feedline.common import checks
from feedline.common.generators import BorrowedGenerators
from feedline.datasets.dataset import Dataset
from feedline.integrations import _packed_models
from feedline.integrations._prepared import PreparedLoader
from feedline.integrations._sampler_order import SamplerOrder
from feedline.integrations._training_loader import TrainingLoader
from feedline.loader import Loader
from feedline.streams.stream import Stream

__all__ = ["FeedlineMixin", "Trainer"]  # noqa: F822
# What the mixin overrides or calls. A trainer that lacks an overridden one would just ignore it.
_PARTS_OF_TRAINER = (
    "_get_collator_with_removed_columns",
    "_get_dataloader",
    "_get_eval_sampler",
    "_get_train_sampler",
    "_prepare_for_training",
    "_prepare_inputs",
    "_save_rng_state",
    "_set_signature_columns_if_needed",
    "_validate_args",
    "get_cp_size",
    "get_resumed_dataloader",
    "get_sp_size",
    "get_tp_size",
)


class FeedlineMixin:
    """Put it first among the bases of a `Trainer` subclass, to train on Feedline's data.

    Packed rows get `fl.CausalLM` unless a collator is given, and the model is then checked to keep
    their documents apart. Other kinds of dataset keep the trainer's own loaders.
    """

    args: Any
    accelerator: Any
    callback_handler: Any
    state: Any
    train_dataset: Any
    _training_loader: TrainingLoader | None = None
    _is_data_changed = False
    _unchecked_collator: CausalLM | None = None
    _is_model_checked = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        transformers = checks.needs("transformers", "FeedlineMixin")
        for name in _PARTS_OF_TRAINER:
            if not hasattr(transformers.Trainer, name):
                raise ImportError(
                    f"Feedline needs Trainer.{name}, which transformers {transformers.__version__} "
                    "lacks. It works with transformers 5.27: install that"
                )

    @property
    def _base(self) -> Any:
        return super()

    def train(self, *more: Any, changed: bool = False, **options: Any) -> Any:
        """As the trainer's own.

        more, options: the trainer's own arguments.
        changed: resume on another mix or appended files, as `load_state_dict(changed=True)` does.
        """
        self._is_data_changed = checks.flag("changed", changed)
        try:
            return self._base.train(*more, **options)
        finally:
            if self._training_loader:  # The trainer keeps it, and it would keep its workers.
                self._training_loader.loader.close()

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """No batch is skipped where a loader state has been loaded."""
        if self._training_loader and self._training_loader.is_restored:
            return dataloader
        return self._base.get_resumed_dataloader(dataloader, num_batches)

    def evaluation_loop(self, dataloader: Any, *more: Any, **options: Any) -> Any:
        """The predictions for an `fl.Loader` are gathered in the data's order, each once."""
        if not isinstance(dataloader, Loader):
            return self._base.evaluation_loop(dataloader, *more, **options)
        dataloader._steered()  # Each evaluation is meant to have the same rows.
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

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Callable[[Any], Any] | None = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> Any:
        """Makes the loaders for training, evaluation and prediction, a subclass's too."""
        order = self._order_of(dataset, sampler_fn, is_training)
        if order is None:
            given = description, batch_size, sampler_fn, is_training, dataloader_key
            return self._base._get_dataloader(dataset, *given)
        args, (rank, ranks) = self.args, self._shard()
        size = batch_size // ranks if self.accelerator.split_batches else batch_size
        if self.accelerator.split_batches and batch_size % ranks:
            raise ValueError(
                f"with split_batches, the batch size {batch_size} must be a multiple of the "
                f"{ranks} ranks that share it"
            )
        seed = args.seed if args.data_seed is None else args.data_seed
        # The ranks of a sequence-parallel group gather their batches, which needs equal sizes.
        last: Any = "fill" if is_training and self._base.get_sp_size() > 1 else "keep"
        return Loader(
            dataset,
            size,
            shuffle=order == "random",
            seed=seed,
            order=SamplerOrder(order, seed, size, ranks) if callable(order) else None,
            last="drop" if is_training and args.dataloader_drop_last else last,
            collate=self._collator_for(dataset, description),
            valid=False if is_training else None,
            shard=(rank, ranks),
            # Each evaluation has a new loader, and a worker takes seconds to import the collator.
            workers=(args.dataloader_num_workers if is_training else 0) or "auto",
            framework="torch",
            device=args.device,
        )

    def _shard(self) -> tuple[int, int]:
        """Tensor and context parallelism need the same rows on several ranks.

        Sequence parallelism does not: the ranks of a group take up each other's batches in turn.
        """
        sharing = self._base.get_tp_size() * self._base.get_cp_size()
        return self.args.process_index // sharing, self.args.world_size // sharing

    def _order_of(
        self, data: Any, sampler_fn: Callable[[Any], Any] | None, is_training: bool
    ) -> str | Callable[[], Any] | None:
        """A strategy, or a function that makes the sampler. None asks for the trainer's loader."""
        import transformers
        from torch.utils.data import RandomSampler, SequentialSampler

        strategy = self.args.train_sampling_strategy if is_training else "sequential"
        is_plain = strategy in ("random", "sequential")
        if not (isinstance(data, Stream) or (isinstance(data, Dataset) and is_plain)):
            return None
        stock = transformers.Trainer._get_train_sampler, transformers.Trainer._get_eval_sampler
        usual = "sequential" if strategy == "sequential" else "random"
        if sampler_fn is None or getattr(sampler_fn, "__func__", None) in stock:
            return usual
        if isinstance(data, Stream):
            _require_no_sampler(sampler_fn, data)
            return usual
        with BorrowedGenerators():
            sampler = sampler_fn(data)
        if sampler is None or (type(sampler) is SequentialSampler and len(sampler) == len(data)):
            return "sequential"
        if not is_training:  # Predictions are gathered in the data's order, not in a sampler's.
            return None
        is_shuffle = type(sampler) is RandomSampler and not (
            sampler.replacement or sampler.generator
        )
        if is_shuffle and len(sampler) == len(sampler.data_source) == len(data):
            return "random"
        return functools.partial(sampler_fn, data)

    def _validate_args(self) -> None:
        """A stream has no `len`, but its loader has one if it has an `epoch_size`."""
        data = self.train_dataset
        self.train_dataset = None if isinstance(data, Stream) else data
        self._base._validate_args()
        self.train_dataset = data

    def _prepare_for_training(self, max_steps: int, loader: Any, checkpoint: Any) -> Any:
        """Also serves an `fl.Loader` that a subclass's `get_train_dataloader` returns."""
        self._training_loader = None
        if not isinstance(loader, Loader):
            return self._base._prepare_for_training(max_steps, loader, checkpoint)
        if isinstance(collator := loader._engine_options.step.collate, CausalLM):
            self._expect_packed_rows(collator)
        ours = self._training_loader = TrainingLoader(self, loader)
        if checkpoint and not self.args.ignore_data_skip:
            ours.load(Path(checkpoint), self.state, self._is_data_changed)
        model, batches = self._base._prepare_for_training(max_steps, ours, checkpoint)
        for _ in range(ours.turns_taken):  # These are DeepSpeed's, for sequence parallelism.
            next(batches)
        return model, batches

    def _save_rng_state(self, output_dir: str) -> None:
        """Every rank calls this for each checkpoint that can be resumed."""
        self._base._save_rng_state(output_dir)
        if ours := self._training_loader:
            batches = self.callback_handler.train_dataloader
            ours.save(
                Path(output_dir), len(batches.micro_batches) if self._base.get_sp_size() > 1 else 0
            )


def _require_no_sampler(sampler_fn: Callable[[Any], Any], stream: Stream) -> None:
    try:
        if sampler_fn(stream) is None:
            return
        cause = None
    except TypeError as error:  # A stream has no length.
        cause = error
    raise ValueError(
        f"the trainer chooses its rows with a sampler, in {checks.name_of(sampler_fn)}, and a "
        "stream cannot follow one. Give it a dataset, such as stream.cache()"
    ) from cause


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

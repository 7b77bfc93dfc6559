"""The front door: checks the arguments and wires the parts."""

import dataclasses
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self

from feedline.batch.causal_lm import CausalLM
from feedline.common import checks
from feedline.common.argument_hints import LOADER_HINTS, require_samples, with_hints
from feedline.common.skip import Skip, skip_limit
from feedline.datasets.lengths import Lengths
from feedline.datasets.source import Source
from feedline.datasets.user import UserSource
from feedline.deliver.backend import framework_of
from feedline.deliver.transfer import Delivery
from feedline.engine import refusals, saving
from feedline.engine.engine import EngineOptions, build_engine
from feedline.engine.epochs import Epochs
from feedline.engine.fingerprint import fingerprint
from feedline.engine.passes import Pass
from feedline.engine.planning import PlanOptions
from feedline.engine.samplers import Sampler, StepSampler
from feedline.engine.stats import Stats
from feedline.engine.step import StepOptions
from feedline.execute.context import UserCode
from feedline.execute.options import ExecutorOptions
from feedline.plan import state
from feedline.plan.batching import Batching
from feedline.plan.budget import Budget
from feedline.plan.order import Weighted
from feedline.plan.ranks import Ranks
from feedline.plan.task import StepTask
from feedline.streams.budgeted import Budgeted
from feedline.streams.combine import as_node, as_public
from feedline.streams.factory import Reiterable
from feedline.streams.filter import Filter
from feedline.streams.node import StreamNode
from feedline.streams.packed import Packed


class _Default(int):
    """Tells a number that the user left out from the same one given."""


_SEED = _Default(0)


class Loader:
    """Turns a dataset or a stream into batches. Each `for` loop over it is the next epoch.

    data: a Feedline dataset or stream, an array, anything with `__len__` and `__getitem__`, or an
        iterable.
    batch_size: the rows in each of this rank's batches, or a `Budget` of tokens or seconds. With
        None, each sample is a batch already, or a list of samples for `collate`.
    shuffle: take the rows in a new order every epoch. It is an exact permutation, and needs
        constant memory.
    seed: decides the order and all randomness in your code. Use the same on every rank.
    order: `Weighted(...)`, or a pure function `order(epoch, n, rng)` that returns an epoch's ids.
    last: what to do with a short final batch: "keep" it, "drop" it, "fill" it with copies, or
        "wrap" into the next epoch.
    collate: `Collate(...)`, or any function of a list of samples.
    batch_map: `fn(batch, rng)`, run after collation, in the workers, on NumPy arrays.
    valid: the name of a boolean field to add, which is False on filler rows. A batch without named
        fields gets it appended. False lets an unshuffled pass have filler that nothing marks.
    shard: this process's share of the data: `(rank, world_size)`, a torch process group, or
        "auto" for the job's own, which is looked up as each loop begins. A job of several ranks
        must give one.
    lanes: into how many lanes a stream with an `epoch_size` divides its files or parts. By default
        there is one for each rank. A step holds the same rows on any number of ranks, and if that
        divides the lanes, each rank reads only its own.
    workers: how many workers make batches. With 0, your own thread does. "auto" measures the loop,
        and adds workers while they help.
    executor: where batches are made: "inline", "thread", "process" or "ray". With "auto", workers
        are processes if they run code of yours, and otherwise threads.
    prefetch: the most batches to make ahead of the one delivered.
    worker_init: `fn(worker_id)`, run once in each place that makes batches, inline included.
    framework: whose arrays the batches hold.
    device: the device, or the JAX sharding, to put batches on.
    on_error: `Skip(limit)` puts marked filler in place of samples that raise.
    timeout: the seconds that one batch may take, after which it is an error.
    progress: show a progress bar.
    with_info: yield `(batch, info)`, where `info` has the epoch, the step and the rows' ids.
    """

    # A dataset, or a method's owner, may hold the loader. Workers then get None in its place.
    _left_out_of_workers = True
    # Code that builds one of PyTorch's loaders from this one would take it for 2, and be refused.
    prefetch_factor = None
    _sampler: Any = None
    """An integration's, if its trainer means more by `sampler.set_epoch`."""
    _unsteered_as: object = None
    """The loader's settings, if it has begun to shuffle and the user chose no seed or epoch."""

    @with_hints(LOADER_HINTS)
    def __init__(
        self,
        data: Any,
        batch_size: int | Budget | None,
        *,
        shuffle: bool = False,
        seed: int = _SEED,
        order: Weighted | Callable[[int, int, Any], Any] | None = None,
        last: Literal["keep", "drop", "fill", "wrap"] = "keep",
        collate: Callable[[list[Any]], Any] | None = None,
        batch_map: Callable[[Any, Any], Any] | None = None,
        valid: str | Literal[False] | None = None,
        shard: Any = None,
        lanes: int | None = None,
        workers: int | Literal["auto"] = "auto",
        executor: Literal["auto", "inline", "thread", "process", "ray"] = "auto",
        prefetch: int | Literal["auto"] = "auto",
        worker_init: Callable[[int], object] | None = None,
        framework: Literal["numpy", "torch", "jax", "paddle", "cupy"] = "numpy",
        device: Any = None,
        on_error: Literal["raise"] | Skip = "raise",
        timeout: float | None = None,
        progress: bool = False,
        with_info: bool = False,
    ) -> None:
        is_seeded = seed is not _SEED
        shuffle, seed = checks.flag("shuffle", shuffle), int(checks.whole("seed", seed))
        require_samples(data, batch_size)
        node = as_node(data)
        if isinstance(collate, CausalLM) and "jax" in (framework, framework_of(device)):
            collate = collate._as_bare()  # JAX would compile again for each number of documents.
        step = StepOptions(
            checks.function_or_none("collate", collate, "samples"),
            batch_size is None,
            None if valid is None or valid is False else checks.field_name("valid", valid),
            checks.function_or_none("batch_map", batch_map, "batch", "rng"),
            skip_limit(on_error),
        )
        rule = step.collator._rule if step.collator else None
        delivery = Delivery(framework, device, rule)
        budget, size = (batch_size, 1) if isinstance(batch_size, Budget) else (None, batch_size)
        self._ranks = Ranks(shard, delivery.shard)
        batching = Batching.checked(size, last, self._ranks.shard)
        code = UserCode(
            None if isinstance(node, StreamNode) else data,  # Workers never read a stream.
            self._ranks.shard,
            checks.function_or_none("worker_init", worker_init, "worker_id"),
        )
        where = ExecutorOptions.checked(executor, workers, prefetch, timeout)
        lengths = Lengths(budget, rule) if budget else None
        if budget and lengths and isinstance(node, StreamNode):
            node = Budgeted(node, lengths.measure, budget._window)
        self._data, self._batch_size, self._node = data, batch_size, node
        lanes = None if lanes is None else checks.whole("lanes", lanes, 1)
        options = PlanOptions(batching, budget, seed, shuffle, order, lengths, lanes)
        self._engine_options = EngineOptions(step, code, where, delivery)
        self._shown = checks.flag("with_info", with_info), checks.flag("progress", progress)
        self._allows_filler = valid is not None or with_info
        self._may_repeat = not is_seeded and (shuffle or order is not None)
        """Whether only the defaults decide its shuffle, as they would for any loader like it."""
        self._step_sampler: weakref.ref[StepSampler] | None = None
        self._position = self._new_position(node, options)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._unsteered_as and not is_finalizing() and self._position.cursor[:2] == (1, 0):
            refusals.note_spent(self._data, self._unsteered_as)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _ARGUMENTS and (type(self) is Loader or hasattr(Loader, name)):
            raise AttributeError(
                f"a Loader's {name} cannot be changed. Build another with {name}="
                f"{checks.brief(value)}, and give it this one's state_dict()"
            )
        super().__setattr__(name, value)

    def _new_position(self, node: Source | StreamNode, options: PlanOptions) -> Epochs:
        code = dataclasses.replace(self._engine_options.code, shard=options.batching.shard)
        engine = build_engine(node, self._engine_options._replace(code=code))
        position = Epochs(node, engine, options, *self._shown)
        position.check_task = functools.partial(_compare_with_ranks, self._ranks)
        return position

    def _current(self, will_read: bool = False) -> Epochs:
        """The position, built anew if this process's share has changed."""
        rank, world_size = shard = self._ranks.resolve(will_read)
        old = self._position
        if shard != old.options.batching.shard:
            batching = old.options.batching._replace(rank=rank, world_size=world_size)
            position = self._new_position(old.node, old.options._replace(batching=batching))
            saving.take_over(position, old)
            self._position = position
        return self._position

    def _for_pass(self) -> Epochs:
        """The position, once it is known that a pass from there gives each row as it should."""
        position = self._current(will_read=True)
        self._ranks.require_one_split(self._users_objects)
        saving.require_loaded_rows(position)
        if not self._allows_filler:
            skips = bool(self._engine_options.step.skip_limit)
            if isinstance(self._node, Filter | Packed | Budgeted):
                skips = False  # Bad records are left out there, and nothing can fail after it.
            refusals.require_no_filler(position.plan, position.cursor, position.options, skips)
        if self._may_repeat:
            settings = position.options.batching, self._engine_options.executor
            if refusals.is_spent(self._data, settings):
                raise refusals.same_epoch_again()
            self._may_repeat, self._unsteered_as = False, settings
        return position

    def _steered(self) -> Epochs:
        """The position, for a call which shows that the user keeps count of the epochs."""
        self._may_repeat, self._unsteered_as = False, None
        return self._current()

    def _users_objects(self) -> Iterator[object]:
        for node in self._node.walk():
            if isinstance(node, UserSource | Reiterable):
                yield node.data if isinstance(node, UserSource) else node.iterable

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the position, and no workers. Launchers that spawn ranks send them one."""
        position = self._position
        copied = position.node, position.options, saving.copied(position)
        own = {**vars(self), "_step_sampler": None, "_unsteered_as": None, "_copied": copied}
        del own["_position"]
        own.pop("_sampler", None)
        return own

    @functools.cached_property
    def _position(self) -> Epochs:
        """A copy's is built at first use, as a dataset that holds its loader is not yet whole."""
        node, options, copied = vars(self).pop("_copied")
        position = self._new_position(node, options)
        saving.take_copied(position, copied)
        return position

    def __repr__(self) -> str:
        batching, budget, seed, shuffle, *_ = self._position.options
        epoch, _, step, _ = self._position.cursor
        size = f"Budget({budget._limit})" if budget else self._batch_size
        shard = f", shard={batching.shard}" if batching.world_size > 1 else ""
        return (
            f"<Loader at epoch {epoch}, step {step}, with batch_size={size}, {shuffle=}, "
            f"{seed=}{shard}, of {as_public(self._node)!r}>"
        )

    @property
    def dataset(self) -> Any:
        """The data, as it was given."""
        return self._data

    @property
    def batch_size(self) -> int | None:
        """The rows in each of this rank's batches. None for a `Budget`, or for ready batches."""
        return None if isinstance(self._batch_size, Budget) else self._batch_size

    def __iter__(self) -> Iterator[Any]:
        return Pass(self._for_pass, None)

    def __len__(self) -> int:
        """The number of batches in the whole of the current epoch."""
        return self._current().length()

    def __bool__(self) -> bool:
        return True  # Otherwise Python would ask for a length, which a stream lacks.

    def steps(self, n: int | None = None) -> Iterator[Any]:
        """Batches from where the loader stands, across epochs.

        n: how many. Without it, they never end.
        """
        count = float("inf") if n is None else checks.whole("n", n)
        return Pass(self._for_pass, count)

    def seek(self, step: int, epoch: int | None = None) -> None:
        """Go to a step, forward or back. Call it on every rank.

        A loop that is running goes on from there. No row of indexable data is read on the way.

        step: the step's number, counted from 0 at the start of training.
        epoch: count `step` within this epoch instead, as `info.step` does.
        """
        self._steered().seek(*_checked_step(step, epoch))

    def peek(self, step: int | None = None, epoch: int | None = None) -> Any:
        """A copy of one batch, with its `info` under `with_info`. The loader does not move.

        step, epoch: as for `seek`. Without them, it is the next batch.
        """
        if step is None and epoch is None:
            return self._current(will_read=True).peek()
        return self._current(will_read=True).peek_at(
            *_checked_step(0 if step is None else step, epoch)
        )

    def origin(self, step: int, epoch: int | None = None) -> list[list[tuple[str | None, int]]]:
        """For each row of a step's batch, the `(path, row)` of every record that it was made from.

        The path is None for data in memory. No row is read. Indexable data only.

        step, epoch: as for `seek`.
        """
        return self._current().origin(*_checked_step(step, epoch))

    @property
    def epoch(self) -> int:
        """The epoch that the loader stands in."""
        return self._position.epoch

    def set_epoch(self, n: int, size: int | None = None) -> None:
        """Go to the start of an epoch, unless a state just loaded stands within it.

        n: the epoch's number, from 0.
        size: a stream's `epoch_size` from then on.
        """
        size = None if size is None else checks.whole("size", size, 1)
        self._steered().set_epoch(checks.whole("the epoch", n), size)

    @property
    def sampler(self) -> Any:
        """For training code that calls `loader.sampler.set_epoch(n)`."""
        return self._sampler or Sampler(self.set_epoch)

    @property
    def batch_sampler(self) -> StepSampler:
        """With `collate_fn`, it lets training code skip batches as in PyTorch. It holds no ids."""
        sampler = self._step_sampler() if self._step_sampler else None
        if sampler is None:
            sampler = StepSampler(self._current, self._for_pass)
            self._step_sampler = weakref.ref(sampler)  # A cycle would keep the workers alive.
        return sampler

    @property
    def collate_fn(self) -> Callable[[Any], Any]:
        return self.batch_sampler.next_batch

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered: small and JSON-safe."""
        position = self._current()
        return saving.save(position, position.cursor)

    def _state_before_latest(self) -> dict[str, Any]:
        """For trainers that take a batch before they train on the one before it."""
        task, index = self._position.latest()
        return saving.save(self._position, task.cursor(index))

    def load_state_dict(
        self, state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]], changed: bool = False
    ) -> None:
        """Go on from a saved state. Batch size, ranks and workers may have changed.

        A `Budget` may be lower, and the rest of the epoch is then cut into batches anew.

        state_dict: what `state_dict()` gave, on a loader with the same data, seed and order.
            For a stream in lanes on another number of ranks, the list of every rank's.
        changed: also go on if a `mix` has other weights or sources, each of which goes on where it
            stood, or if files were appended to a `read`, which join it in its next epoch. It also
            vouches that rows whose values have changed are still in their places.
        """
        changed = checks.flag("changed", changed)
        if shard := saving.shard_of(state_dict):
            self._ranks.assume(shard)
        old = self._steered()
        self._position = saving.load(old, self._node, state_dict, changed, self._new_position)

    def refresh(self) -> None:
        """Start the workers and make later batches anew, after a change that the loader misses.

        Records already read from your own iterable are kept.
        """
        self._position.refresh()

    def stats(self) -> Stats:
        """Throughput, waiting, time by stage, faults and advice. It prints as a table."""
        return self._position.stats(self._position.node)

    def close(self) -> None:
        """Stop the workers and free their memory. The position stays; iterating starts new ones."""
        self._position.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


_ARGUMENTS = frozenset(inspect.signature(Loader).parameters)


def _compare_with_ranks(ranks: Ranks, position: Epochs, first: StepTask) -> None:
    """Only this shows a split that is made within `__iter__`, or a seed that differs by rank."""

    def describe() -> dict[str, str]:
        saved = position.plan.save(first.cursor(1))
        record = _first_records(saved["streams"][0]) if saved.get("lanes") == 1 else None
        order = state.fingerprint(position.plan.identity, record)
        return {"order": order, **fingerprint(position.node)}

    batch_size, last, *_ = position.options.batching
    ranks.require_same_data((batch_size, last, position.options.shuffle, first.start[:3]), describe)


def _first_records(saved: Any) -> list[str]:
    """The checksums in a stream's position, at any depth. An iterator's own state may differ."""
    if isinstance(saved, dict) and isinstance(saved.get("first"), str):
        return [saved["first"]]
    inner = saved.values() if isinstance(saved, dict) else saved if isinstance(saved, list) else ()
    return [checksum for each in inner for checksum in _first_records(each)]


def _checked_step(step: Any, epoch: Any) -> tuple[int, int | None]:
    return checks.whole("step", step), None if epoch is None else checks.whole("epoch", epoch)

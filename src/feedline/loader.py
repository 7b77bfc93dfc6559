"""The front door: checks the arguments and wires the parts."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, Self

from feedline import checks
from feedline.batch.collate import Collate
from feedline.batch.compare import same
from feedline.datasets.dataset import as_source
from feedline.deliver import choose_delivery
from feedline.execute.tuning import Choice, Tuner
from feedline.passes import Feed, Pass
from feedline.pipeline import Pipeline
from feedline.plan import state
from feedline.plan.indexed import LAST_POLICIES, IndexedPlan, check_shard
from feedline.plan.order import Weighted, choose_order
from feedline.step import Step


class Loader:
    """Runs a dataset. Each `for` loop over it is the next epoch.

    data: a Feedline dataset, an array, or anything with `__len__` and `__getitem__`.
    batch_size: rows in each of this rank's batches.
    shuffle: a new exact permutation every epoch, in constant memory.
    seed: decides the order and all randomness in user code. Use the same on every rank.
    order: `Weighted(...)`, or a pure function `order(epoch, n, rng)` that returns ids.
    last: the short final batch: "keep" it, "drop" it, "fill" it, or "wrap" into the next epoch.
    collate: `Collate(...)`, or any function of a list of samples.
    batch_map: `fn(batch, rng)`, run after collation, in the workers.
    valid: the name of a boolean field to add, False on filler rows.
    shard: `(rank, world_size)`.
    workers, executor: where batches are made. The default measures, and picks the fastest.
    prefetch: the most batches to make ahead of the one delivered.
    worker_init: `fn(worker_id)`, run once in each place that makes batches, inline included.
    framework: "numpy", or "torch" for tensors over the same memory.
    progress: show a progress bar.
    with_info: yield `(batch, info)`.
    """

    def __init__(
        self,
        data: Any,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        order: Weighted | Callable[[int, int, Any], Any] | None = None,
        last: Literal["keep", "drop", "fill", "wrap"] = "keep",
        collate: Callable[[list[Any]], Any] | None = None,
        batch_map: Callable[[Any, Any], Any] | None = None,
        valid: str | None = None,
        shard: tuple[int, int] | None = None,
        workers: int | Literal["auto"] = "auto",
        executor: Literal["auto", "inline", "thread", "process"] = "auto",
        prefetch: int | Literal["auto"] = "auto",
        worker_init: Callable[[int], object] | None = None,
        framework: Literal["numpy", "torch"] = "numpy",
        progress: bool = False,
        with_info: bool = False,
    ) -> None:
        source = as_source(data)
        batch_size = checks.whole("batch_size", batch_size, 1)
        shuffle, seed = checks.flag("shuffle", shuffle), checks.whole("seed", seed)
        checks.one_of("last", last, LAST_POLICIES)
        ranks, choice = check_shard(shard), Choice.checked(executor, workers)
        step = Step(
            data,
            source,
            ranks,
            Collate() if collate is None else checks.function("collate", collate),
            None if valid is None else checks.field_name("valid", valid),
            None if batch_map is None else checks.function("batch_map", batch_map),
            None if worker_init is None else checks.function("worker_init", worker_init),
        )
        pipeline = Pipeline(
            lambda: Tuner(step, choice, step.user_code, same),
            checks.whole_or_auto("prefetch", prefetch),
        )
        self._structure = state.abridge(source.describe())
        self._feed = Feed(
            source,
            lambda: IndexedPlan(
                choose_order(len(source), seed, shuffle, order), batch_size, last, ranks
            ),
            pipeline,
            choose_delivery(framework),
            with_info=checks.flag("with_info", with_info),
            marks_filler=with_info or valid is not None,
            progress=checks.flag("progress", progress),
        )
        weakref.finalize(self._feed, pipeline.close)

    def __iter__(self) -> Iterator[Any]:
        return Pass(self._feed, None)

    def __len__(self) -> int:
        """The number of batches in the whole of the current epoch."""
        return self._feed.plan.length(self._feed.cursor)

    def steps(self, n: int | None = None) -> Iterator[Any]:
        """`n` more batches from where the loader stands, across epochs. Endless without `n`."""
        return Pass(self._feed, float("inf") if n is None else checks.whole("n", n))

    def peek(self) -> Any:
        """A copy of the next batch. The loader does not move."""
        return self._feed.peek()

    @property
    def epoch(self) -> int:
        """The epoch that the loader stands in."""
        return self._feed.cursor.epoch

    def set_epoch(self, n: int) -> None:
        """Go to the start of epoch `n`, unless a state just loaded stands within it."""
        self._feed.set_epoch(checks.whole("the epoch", n))

    @property
    def sampler(self) -> "_Sampler":
        """For training code that calls `loader.sampler.set_epoch(n)`."""
        return _Sampler(self.set_epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered: small, JSON-safe, the same on every rank."""
        return state.save(self._feed.cursor, self._feed.plan.order, self._structure)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved state. Batch size, ranks and workers may have changed."""
        self._feed.restore(state.load(state_dict, self._feed.plan.order, self._structure))

    def refresh(self) -> None:
        """Take up changes made to the dataset or its functions, dropping what was prefetched."""
        self._feed.refresh()

    def close(self) -> None:
        """Stop the workers and free their memory. The position stays; iterating starts new ones."""
        self._feed.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class _Sampler:
    def __init__(self, set_epoch: Callable[[int], None]) -> None:
        self.set_epoch = set_epoch

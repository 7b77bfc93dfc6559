"""`select`, `concat` and `zip` of streams. They have no state, and resume by reading again."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from feedline.datasets.node import Node
from feedline.plan.randomness import derive
from feedline.streams.iterator import SampleIterator
from feedline.streams.node import PassOptions, Producer, StreamNode


class _Joined(Producer):
    """Reads each input once, unshuffled, with a seed of its own."""

    name = "the stream"

    def __init__(self, inputs: Sequence[Node], structure: str) -> None:
        super().__init__(*inputs)
        producers = [each.producer for each in inputs if isinstance(each, StreamNode)]
        sizes = {producer.epoch_size for producer in producers}
        if len(sizes) > 1:
            shown = sorted(map(str, sizes))
            raise ValueError(f"joined streams need the same epoch_size, not {shown}")
        self.epoch_size, self.window = sizes.pop(), max(each.window for each in producers)
        self.sides: list[tuple[int, ...]] = [(side,) for side in range(len(inputs))]
        """For each input, the numbers from which its seed is derived."""
        self._structure = structure

    def _passes(self, options: PassOptions) -> Iterator[SampleIterator]:
        for each, sides in zip(self.inputs, self.sides):
            seed = functools.reduce(lambda key, n: derive(key, "side", n), sides, options.seed)
            own = options._replace(seed=seed, shuffle=False, shard=(0, 1), part=None)
            yield SampleIterator(each, own)

    def describe(self) -> str:
        return self._structure


class Head(_Joined):
    """The first rows of a stream."""

    def __init__(self, parent: StreamNode, count: int) -> None:
        super().__init__([parent], f"{parent.describe()}.select({count})")
        self._count = count

    def open(self, options: PassOptions) -> Iterator[Any]:
        return itertools.islice(next(self._passes(options)), self._count)


class Concat(_Joined):
    """One input after another. It takes over the inputs of a nested one, so depth costs nothing."""

    def __init__(self, inputs: Sequence[Node]) -> None:
        super().__init__(inputs, _described("concat", inputs))
        flat = [
            (node, (side, *sides))
            for side, each in enumerate(inputs)
            for node, sides in (
                zip(each.inputs, each.sides) if isinstance(each, Concat) else [(each, ())]
            )
        ]
        self.inputs, self.sides = tuple(node for node, _ in flat), [sides for _, sides in flat]

    def open(self, options: PassOptions) -> Iterator[Any]:
        return itertools.chain.from_iterable(self._passes(options))


class Zip(_Joined):
    """Inputs of one length, side by side."""

    def __init__(self, inputs: Sequence[Node]) -> None:
        super().__init__(inputs, _described("zip", inputs))

    def open(self, options: PassOptions) -> Iterator[Any]:
        ended = object()
        rows = itertools.zip_longest(*self._passes(options), fillvalue=ended)
        for count, samples in enumerate(rows):
            if any(sample is ended for sample in samples):
                raise ValueError(
                    "zip needs datasets of one length, but one is shorter, ending after "
                    f"{count} rows. Cut the others with .select(slice({count}))"
                )
            yield samples


def _described(name: str, inputs: Sequence[Node]) -> str:
    return f"{name}({', '.join(each.describe() for each in inputs)})"

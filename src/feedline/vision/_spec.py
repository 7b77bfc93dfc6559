"""An operation as the kernels read it, and what is known of its result beforehand.

A spec is a dict with a `kind` and that kind's arguments, which `native/vision/op.h` reads.
"""

import inspect
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

from feedline.vision import _arguments as arguments

Spec: TypeAlias = dict[str, Any]

_ALWAYS_RANDOM = {
    *("choose", "random_resized_crop", "scale_jitter", "random_shortest_size"),
    *("random_affine", "erase"),
}
_CHANGE_THE_SIZE = {"resize", "scale_jitter", "random_shortest_size", "random_crop"}


class Op:
    """The base of the public operations. It shows itself as it was written.

    Assigning to an attribute with an argument's name changes that argument.
    """

    _spec: Spec
    _given: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *given: Any, **named: Any) -> Self:
        op = super().__new__(cls)
        op._given = given, named
        return op

    def __setattr__(self, name: str, value: Any) -> None:
        kind = type(self)
        if name.startswith("_") or not kind.__module__.startswith("feedline."):
            return super().__setattr__(name, value)
        given, named = self._given
        signature = inspect.signature(kind.__init__)
        if name not in signature.parameters:
            raise AttributeError(f"{kind.__name__} has no argument {name!r} to set")
        changed = dict(zip(list(signature.parameters)[1:], given)) | named | {name: value}
        vars(self).update(vars(kind(**changed)), _given=((), named))
        named.update(changed)  # In place, which is how a loader sees the change.
        return None

    def __repr__(self) -> str:
        given, named = self._given
        shown = [*map(reprlib.repr, given), *(f"{k}={reprlib.repr(v)}" for k, v in named.items())]
        return f"{type(self).__name__}({', '.join(shown)})"


def compose(specs: Sequence[Spec], p: Any = 1.0) -> Spec:
    """All of them in turn, with probability `p`."""
    return {"kind": "compose", "ops": list(specs), "p": arguments.number("p", p, 0, 1)}


def choose(
    specs: Sequence[Spec], count: int = 1, weights: Any = None, replace: bool = True
) -> Spec:
    if not replace and count > len(specs):
        raise ValueError(f"{count} different operations cannot be picked from {len(specs)}")
    shares = (
        [1.0] * len(specs) if weights is None else arguments.numbers("p", weights, [len(specs)])
    )
    return {
        "kind": "choose",
        "ops": list(specs),
        "count": count,
        "weights": shares,
        "replace": replace,
    }


def adjustment(name: str, **how: Any) -> Spec:
    """A change of colour or an affine move. `Amount` in op.h explains how far it goes."""
    moves = name.startswith(("rotate", "shear", "translate"))
    usual = {"scale": 1, "offset": 0, "limits": [-arguments.LARGEST, arguments.LARGEST]}
    level = {} if "levels" in how else {"values": [0]}
    return {"kind": "move" if moves else "adjust", "name": name, **usual, **level, **how}


def walk(spec: Spec) -> Iterator[Spec]:
    yield spec
    for child in spec.get("ops", ()):
        yield from walk(child)


def is_random(spec: Spec) -> bool:
    def draws(each: Spec) -> bool:
        ranges = (each.get(name, ()) for name in ("values", "levels", "sigma"))
        return bool(
            each["kind"] in _ALWAYS_RANDOM
            or (each["kind"] == "random_crop" and each["size"])
            or 0 < each.get("p", 1) < 1
            or each.get("signed")
            or any(len(set(values)) > 1 for values in ranges)
        )

    return any(map(draws, walk(spec)))


class Shape(NamedTuple):
    """What is the same for every image. None stands for what may differ."""

    size: tuple[int, int] | None
    channels: int | None
    dtype: str | None

    @property
    def is_known(self) -> bool:
        return None not in self


def shape_after(spec: Spec, shape: Shape) -> Shape:
    kind = spec["kind"]
    if kind == "compose":
        after = shape
        for child in spec["ops"]:
            after = shape_after(child, after)
        return after if spec["p"] == 1 else _common([shape, after])
    if kind == "choose":
        for _ in range(spec["count"]):
            shape = _common([shape_after(child, shape) for child in spec["ops"]])
        return shape
    if kind in ("to_float", "normalize"):
        return shape._replace(dtype="float32")
    if kind == "to_bytes":
        return shape._replace(dtype="uint8")
    if kind == "set_channels":
        return shape._replace(channels=spec["count"])
    if spec.get("size") or kind in _CHANGE_THE_SIZE or spec.get("expand"):
        return shape._replace(size=spec.get("size"))
    return shape


def _common(shapes: list[Shape]) -> Shape:
    same: list[Any] = [each[0] if len(set(each)) == 1 else None for each in zip(*shapes)]
    return Shape(*same)

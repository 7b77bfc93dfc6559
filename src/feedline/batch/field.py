"""Collation options: `Field` as the user writes it, `Rule` as it applies at one path."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict, Unpack

import numpy as np

from feedline.batch.casting import cast
from feedline.batch.structure import Layout
from feedline.common import checks


class Options(TypedDict, total=False):
    """The keyword arguments of `Field`, which describes each of them."""

    pad_value: Any
    pad_to: int | Sequence[int] | None
    pad_multiple: int | None
    pad_side: Literal["left", "right"]
    axis: int | Sequence[int]
    truncate: bool | Literal["left", "right"]
    mask: str | None
    lengths: str | None
    stack: bool | Literal["ragged"]
    to_device: bool
    dtype: Any
    shape: Sequence[int | None] | None
    optional: bool


class Field:
    """How to collate one field. An option left out is inherited from the enclosing `Collate`.

    pad_value: fills the gaps between samples of different shapes, and must fit the field's dtype.
        By default there is none, and differing shapes are an error.
    pad_to: the length of `axis`, or several allowed lengths, of which the least that fits is used.
    pad_multiple: round the length of `axis` up to a multiple of this. Not together with `pad_to`.
    pad_side: "right" (the default) or "left".
    axis: the sample's axis, or a tuple of axes, that `pad_to`, `pad_multiple`, `pad_side`,
        `truncate`, `mask` and `lengths` apply to. The first by default. Other axes are padded to
        the longest, on the right.
    truncate: True or "right" cuts the end off a sample longer than `pad_to`, and "left" its
        start. Such a sample is otherwise an error.
    mask: the name of a field to add beside this one. It is True where a value is real, and has the
        shape (rows, lengths of `axis`).
    lengths: the name of a field to add beside this one, with each row's length along `axis`.
    stack: False leaves a list. "ragged" gives the named tuple (values, offsets).
    to_device: False leaves the field on the host when the batch goes to a device.
    dtype: cast to this type. A float type may round, and any other change of value is an error.
    shape: one sample's shape, with -1 or None for any length. A sample of another rank is
        reshaped, and one of the same rank must match.
    optional: the field may be absent, or None, in a whole batch. Otherwise a path that matches
        nothing is an error.
    """

    def __init__(self, **options: Unpack[Options]) -> None:
        self._options = check_options(options)

    def __repr__(self) -> str:
        return f"Field({', '.join(f'{k}={v!r}' for k, v in self._options.items())})"


def _integers(name: str, value: Any, minimum: int | None) -> tuple[int, ...]:
    several = value if isinstance(value, Sequence) and not isinstance(value, str) else (value,)
    if not several:
        raise ValueError(f"{name} must not be empty")
    return tuple(checks.whole(name, item, minimum) for item in several)


def _pad_value(name: str, value: Any) -> Any:
    array = np.asarray(value)
    if array.ndim > 0 or array.dtype.hasobject:
        raise TypeError(f"{name} must be one number of at most 64 bits, not {checks.brief(value)}")
    return array[()]


def _truncate(name: str, value: Any) -> bool | str:
    if isinstance(value, str):
        return checks.one_of(name, value, (False, True, "left", "right"))
    return checks.flag(name, value)


def _dtype(name: str, value: Any) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] = np.dtype(
            str(value).removeprefix("torch.") if type(value).__module__ == "torch" else value
        )
    except TypeError:
        raise TypeError(f"{name} must be a NumPy dtype such as 'float32', not {value!r}") from None
    if dtype.kind not in "biufcmM":
        raise TypeError(f"{name} must be a numeric dtype such as 'float32', not {value!r}")
    return dtype.newbyteorder("=")


def _shape(name: str, value: Any) -> tuple[int, ...]:
    sizes = [value] if hasattr(type(value), "__index__") else value
    if not isinstance(sizes, Sequence):
        raise TypeError(f"{name} must be a tuple of lengths, not {checks.brief(value)}")
    return tuple(-1 if size is None else checks.whole(name, size, -1) for size in sizes)


# Each option's default and check. Those whose default is None also accept None.
_OPTIONS: dict[str, tuple[Any, Callable[[str, Any], Any]]] = {
    "pad_value": (None, _pad_value),
    "pad_to": (None, lambda name, value: tuple(sorted(_integers(name, value, 1)))),
    "pad_multiple": (None, lambda name, value: checks.whole(name, value, 1)),
    "pad_side": ("right", lambda name, value: checks.one_of(name, value, ("right", "left"))),
    "axis": ((0,), lambda name, value: _integers(name, value, None)),
    "truncate": (False, _truncate),
    "mask": (None, checks.field_name),
    "lengths": (None, checks.field_name),
    "stack": (True, lambda name, value: checks.one_of(name, value, (True, False, "ragged"))),
    "to_device": (True, checks.flag),
    "dtype": (None, _dtype),
    "shape": (None, _shape),
    "optional": (False, checks.flag),
}
_AXIS_OPTIONS = ("pad_to", "pad_multiple", "mask", "lengths")


def check_options(options: Mapping[str, Any]) -> dict[str, Any]:
    checked = {}
    for name, value in options.items():
        if name not in _OPTIONS:
            raise TypeError(f"{name!r} is not a field option; they are {', '.join(_OPTIONS)}")
        default, check = _OPTIONS[name]
        checked[name] = None if value is None and default is None else check(name, value)
    if checked.get("pad_to") and checked.get("pad_multiple"):
        raise ValueError("give pad_to or pad_multiple, not both: pad_to fixes the length already")
    if checked.get("mask") and checked["mask"] == checked.get("lengths"):
        raise ValueError(f"mask and lengths are both named {checked['mask']!r}; rename one")
    if checked.get("stack", True) is not True:
        for name in ("pad_to", "pad_multiple", "mask"):
            if checked.get(name):
                raise ValueError(
                    f"{name} needs padding, but stack={checked['stack']!r} pads nothing"
                )
    return checked


class Rule:
    """All options in force at one path of the samples, and the rules below it."""

    pad_value: Any
    pad_to: tuple[int, ...] | None
    pad_multiple: int | None
    pad_side: str
    axis: tuple[int, ...]
    truncate: bool | str
    mask: str | None
    lengths: str | None
    stack: bool | str
    to_device: bool
    dtype: np.dtype[Any] | None
    shape: tuple[int, ...] | None
    optional: bool

    def __init__(
        self,
        path: tuple[Any, ...],
        inherited: Mapping[str, Any],
        own: Mapping[str, Any],
        below: Mapping[tuple[Any, ...], Mapping[str, Any]],
    ) -> None:
        self.path = path
        self.own = own
        self._below = below
        self._options = {name: default for name, (default, _) in _OPTIONS.items()}
        self._options.update(inherited)
        if own.get("pad_to") or own.get("pad_multiple"):
            self._options.update(pad_to=None, pad_multiple=None)
        self._options.update(own)
        vars(self).update(self._options)
        self.named_keys = list(dict.fromkeys(below_path[0] for below_path in below))
        self.uses_axis = self.stack is not True or any(map(self._options.get, _AXIS_OPTIONS))
        self.declared = self.dtype is not None or self.shape is not None
        self.only_stacks = not (self.uses_axis or self.declared or own or below)
        self.keeps_lists = any(
            each.get("stack") is False for each in (self._options, *below.values())
        )
        self._pads: dict[np.dtype[Any], bytes] = {}
        self._children: dict[tuple[Any, ...], Rule] = {}

    def __str__(self) -> str:
        if not self.path:
            return "the samples"
        return f"field {self.path[0] if len(self.path) == 1 else self.path!r}"

    def child(self, *names: Any) -> "Rule":
        """The rule of one field. A named tuple's field has two names: its own and its index."""
        if names not in self._children:
            below = {path[1:]: own for path, own in self._below.items() if path[0] in names}
            own = below.pop((), {})
            self._children[names] = Rule((*self.path, names[0]), self._options, own, below)
        return self._children[names]

    def of_fields(self, layout: Layout) -> list["Rule"]:
        """The rule of each field of a sample."""
        if layout.is_named_tuple:
            return list(map(self.child, layout.keys, range(len(layout.keys))))
        return list(map(self.child, layout.keys))

    def children(self, layout: Layout) -> list["Rule"]:
        """The rule of each field of a batch. A mask or lengths uses its source field's rule."""
        owners = {}
        for key in self.named_keys:
            child = self.child(key)
            owners.update({name: child for name in (child.mask, child.lengths) if name})
        return [
            owners[key] if key in owners and key not in self.named_keys else own
            for key, own in zip(layout.keys, self.of_fields(layout))
        ]

    def may_be_absent(self) -> bool:
        return self.optional or (
            not self.own
            and bool(self.named_keys)
            and all(self.child(key).may_be_absent() for key in self.named_keys)
        )

    def own_axis_option(self) -> str | None:
        """The name of an option that needs an axis and is set on this field, not inherited."""
        if self.own.get("stack") == "ragged":
            return "stack='ragged'"
        return next((name for name in _AXIS_OPTIONS if self.own.get(name)), None)

    def axes(self, ndim: int) -> list[int]:
        axes = sorted({axis % ndim for axis in self.axis if -ndim <= axis < ndim})
        if len(axes) < len(self.axis):
            shown = self.axis[0] if len(self.axis) == 1 else self.axis
            raise ValueError(f"{self}: axis={shown} does not fit samples with {ndim} axes")
        return axes

    def width(self, longest: int) -> int:
        """The padded length of the axis, given the length of the batch's longest sample."""
        if self.pad_multiple:
            return longest + -longest % self.pad_multiple
        if not self.pad_to:
            return longest
        if longest > self.pad_to[-1] and not self.truncate:
            raise ValueError(
                f"{self}: a sample of length {longest} exceeds pad_to={self.pad_to[-1]}. "
                "Raise pad_to, or set truncate=True"
            )
        return next((width for width in self.pad_to if width >= longest), self.pad_to[-1])

    def padding(self, dtype: np.dtype[Any]) -> bytes:
        """One element of padding for the native path, or b"" to use the general path."""
        if dtype not in self._pads:
            try:
                usual = self.pad_side == "right" and self.axis == (0,)
                self._pads[dtype] = self.pad_bytes(dtype, True) if usual else b""
            except ValueError:
                self._pads[dtype] = b""
        return self._pads[dtype]

    def pad_bytes(self, dtype: np.dtype[Any], needed: bool) -> bytes:
        """One element of padding. An inherited pad_value is checked only if padding is needed."""
        if self.pad_value is None or not (needed or "pad_value" in self.own):
            return b""
        try:
            return cast(np.asarray(self.pad_value), dtype, self).tobytes()
        except (TypeError, ValueError):
            raise ValueError(
                f"{self}: pad_value={self.pad_value.item()!r} does not fit its dtype {dtype}. "
                "Choose another pad_value, or set a dtype that holds it"
            ) from None


def root_rule(defaults: Mapping[str, Any], fields: Mapping[Any, Field] | None) -> Rule:
    if not isinstance(fields, Mapping | None):
        raise TypeError(f"fields must be a dict of path: fl.Field(...), not {checks.brief(fields)}")
    below = {}
    for path, field in (fields or {}).items():
        if not isinstance(field, Field):
            raise TypeError(f"fields[{path!r}] must be an fl.Field(...), not {checks.brief(field)}")
        keys = path if isinstance(path, tuple) else (path,)
        below[tuple(operator.index(k) if isinstance(k, np.integer) else k for k in keys)] = (
            field._options
        )
    return Rule((), check_options(defaults), below.pop((), {}), below)

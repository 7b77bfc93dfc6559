"""Turns what the user gave as operations into one spec, and finds what must run in Python."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from feedline.common import checks
from feedline.common.errors import unskippable
from feedline.execute.inventory import Inventory
from feedline.execute.reach import reach
from feedline.vision import _timm as timm
from feedline.vision import _torchvision as torchvision
from feedline.vision._spec import Op, Spec, choose, compose, is_random, walk

_CONVERTERS = {"timm": timm.CONVERTERS, "torchvision": torchvision.CONVERTERS}
_MAKE_TENSORS = {"ToTensor", "PILToTensor", "ToImage", "MaybeToTensor", "MaybePILToTensor"}
_NEED_TENSORS = {"ToPILImage", "ToDtype", "ConvertImageDtype", "Normalize", "RandomErasing"}


class RandomApply(Op):
    """Applies all of `transforms` in turn with probability `p`, and otherwise none.

    transforms: a list of operations.
    p: the probability, from 0 to 1.
    """

    def __init__(self, transforms: Iterable[Any], p: float = 0.5) -> None:
        self._transforms, self._p = transforms, p
        self._read()

    def _read(self) -> Spec:
        return compose(spec_of([self._transforms])["ops"], self._p)


class Recipe:
    """The operations that make one result of each image."""

    def __init__(self, ops: Any) -> None:
        specs = list(walk(whole := spec_of([ops])))
        self.is_random = is_random(whole)
        self.in_python = [each["function"] for each in specs if each["kind"] == "python"]
        self.mask_dtype = _last(whole, "mask_dtype")
        self.mask_fills = {each["mask_fill"][0] for each in specs if "mask_fill" in each}
        given = form = _made_for(specs)
        for each in specs:
            form = each.get("form", form)
            if form == "pillow" and each.get("is_foreign") and "antialias" in each:
                each["antialias"] = True  # torchvision ignores the option for Pillow images.
        leading = list(itertools.takewhile(lambda spec: not _has_python(spec), whole["ops"]))
        self.native = compose(leading)
        """The operations before the first that runs in Python."""
        self.form: str = _last(self.native, "form") or given
        self.rest = _staged(compose(whole["ops"][len(leading) :]))


class LiveRecipe:
    """The recipe of the user's operations, which is read again whenever they have changed."""

    made_from: Any = None
    _inventory: Inventory | None = None

    def __init__(self, ops: Any) -> None:
        self.made_from, self._recipe = ops, Recipe(ops)
        self._may_draw, self._may_run_python = self._recipe.is_random, bool(self._recipe.in_python)
        self._watch()

    def __getstate__(self) -> dict[str, Any]:
        """Without the operations, so that a worker need not import their library."""
        return {"_recipe": self.current()}

    def current(self) -> Recipe:
        if self._inventory and self._inventory.has_changed():
            recipe = Recipe(self.made_from)
            # The dataset's traits were found when it was built, and its loaders rely on them.
            if recipe.is_random > self._may_draw or bool(recipe.in_python) > self._may_run_python:
                what = "random" if recipe.is_random > self._may_draw else "Python"
                message = (
                    f"the image operations have gained their first {what} one since the dataset "
                    "was built. Build it again, or give the other dataset a list of its own"
                )
                raise unskippable(ValueError(message))
            self._recipe = recipe
            self._watch()
        return self._recipe

    def _watch(self) -> None:
        self._inventory = Inventory(reach(self.made_from, without=self._recipe.in_python))


def _made_for(specs: list[Spec]) -> str:
    """The type of image that a recipe was made for. The first operation that needs one shows it."""
    may_be_converted = False
    for spec in specs:
        if "given" in spec:
            # A function of the user's may be what makes the tensor for Normalize.
            return "pillow" if may_be_converted and "form" not in spec else str(spec["given"])
        if (function := spec.get("function")) is not None:
            may_be_converted |= type(function).__name__ == "Lambda" or not is_torchs(function)
    return "pillow"


def warn_of_python(recipes: Iterable[Recipe], has_targets: bool = False) -> None:
    functions = [function for recipe in recipes for function in recipe.in_python]
    if names := ", ".join(dict.fromkeys(map(checks.name_of, functions))):
        only_images = has_targets and not all(map(takes_targets, functions))
        checks.warn(
            f"fl.vision has no native form of {names}, which will run in Python, more slowly"
            + ". Only torchvision's v2 transforms get the masks and boxes; any other must leave "
            "the geometry as it is" * only_images
        )


def is_torchs(function: Any) -> bool:
    return any(base.__module__.startswith("torch") for base in type(function).__mro__)


def takes_targets(function: Any) -> bool:
    return any(
        base.__module__.startswith("torchvision.transforms.v2") for base in type(function).__mro__
    )


def spec_of(op: Any) -> Spec:
    if isinstance(op, Op):
        return op._read() if isinstance(op, RandomApply) else op._spec
    # A subclass may do anything, so only the library's own classes count.
    library, name = type(op).__module__.partition(".")[0], type(op).__name__
    if isinstance(op, list | tuple) or (library, name) in [
        ("torch", "Sequential"),
        ("torch", "ModuleList"),
    ]:
        return compose(list(_flattened(op)))
    if isinstance(op, type) or not callable(op):
        hint = f". Pass {op.__name__}(...), not the class" if isinstance(op, type) else ""
        raise TypeError(
            "an operation must be one of fl.vision, a torchvision or timm transform, a function, "
            f"or a list of those; not {checks.brief(op)}{hint}"
        )
    if name in ("MixUp", "CutMix") and library in ("feedline", "torchvision"):
        raise TypeError(f"{name} mixes a batch. Give the Loader batch_map=fl.vision.{name}(...)")
    spec = {"kind": "python", "function": op}
    if library == "torchvision" and name in ("Compose", "RandomApply"):
        return compose(list(_flattened(op.transforms)), getattr(op, "p", 1))
    # An option that has no native form, or a version with other attributes, runs in Python.
    with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
        if library == "torchvision" and name in ("RandomChoice", "RandomOrder"):
            spec = _choice(op, name == "RandomOrder") or spec
        else:
            spec = _CONVERTERS[library][name](op) | {"is_foreign": True}
    if library in _CONVERTERS and name in _MAKE_TENSORS | _NEED_TENSORS:
        spec["given"] = "pillow" if name in _MAKE_TENSORS else "tensor"
    return spec


def _choice(op: Any, takes_all: bool) -> Spec | None:
    specs = list(map(spec_of, op.transforms))
    spec = choose(specs, len(specs), replace=False) if takes_all else choose(specs, 1, op.p)
    return None if _has_python(spec) else spec


def _flattened(ops: Iterable[Any]) -> Iterator[Spec]:
    """How the user has nested lists and `Compose`s makes no difference to the draws."""
    for spec in map(spec_of, ops):
        is_plain_list = spec.keys() == {"kind", "ops", "p"} and spec["p"] == 1
        yield from spec["ops"] if is_plain_list else [spec]


def _has_python(spec: Spec) -> bool:
    return any(each["kind"] == "python" for each in walk(spec))


def _last(spec: Spec, name: str) -> Any:
    return next((each[name] for each in reversed(list(walk(spec))) if name in each), None)


def _staged(spec: Spec) -> Spec:
    """The same operations, with each run of native ones made one spec, whose `form` is its last."""
    if spec["kind"] == "python":
        return spec
    stages: list[Spec] = []
    for has_python, run in itertools.groupby(spec["ops"], _has_python):
        if has_python:
            stages += map(_staged, run)
        else:
            native = compose(list(run))
            stages.append(native | {"form": _last(native, "form")})
    return {"kind": "stages", "ops": stages, "p": spec["p"]}

"""The decoder for films."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar, overload

import numpy as np

from feedline.batch.columns import Columns, DeferredColumn
from feedline.common import checks
from feedline.common.tensors import Array, Ids
from feedline.datasets.dataset import Dataset
from feedline.datasets.decoding import Decode, Decoder, EncodedRows, Keys
from feedline.formats.media.media_file import attempt
from feedline.formats.media.unread import left_unread
from feedline.io import limits
from feedline.streams.combine import as_node, as_public
from feedline.streams.stream import Stream
from feedline.video._film import Frame, opened
from feedline.video._seeking import Clip, frames_of
from feedline.vision._clips import ClipRecipe

T = TypeVar("T")


@overload
def decode(ds: Dataset, field: Any = "video", **options: Any) -> Dataset: ...
@overload
def decode(ds: Stream, field: Any = "video", **options: Any) -> Stream: ...
@overload
def decode(ds: object, field: Any = "video", **options: Any) -> Dataset | Stream: ...
def decode(  # type: ignore[misc]
    ds: Any,
    field: Any = "video",
    *,
    frames: int,
    stride: int = 1,
    clip: Literal["center", "random"] = "center",
    ops: Any = (),
) -> Dataset | Stream:
    """The dataset or stream with one field turned into a clip of frames x C x H x W, lazily.

    ds: the dataset or stream.
    field: a key or tuple index. It holds the bytes or paths of films, or Hugging Face structs.
    frames: how many the clip has. A film that is too short repeats its last frame.
    stride: take every so many frames.
    clip: where in the film the clip lies: "center" or "random".
    ops: operations as `fl.vision.transform` takes them, with one draw for the whole clip.
        The result is uint8 RGB, or float32 after `Normalize`.
    """
    frames, stride = checks.whole("frames", frames, 1), checks.whole("stride", stride, 1)
    is_random = checks.one_of("clip", clip, ("center", "random")) == "random"
    checks.needs("av", "fl.video")
    node = left_unread(as_node(ds), field)
    decoder = _Clips(field, frames, stride, is_random, ops)
    return as_public(node.transformed(Decode(node, decoder)))


class _Clips(Decoder):
    name = "video.decode"

    def __init__(self, field: Any, frames: int, stride: int, is_random: bool, ops: Any) -> None:
        self.fields, self._frames, self._stride, self._is_random = (
            [field],
            frames,
            stride,
            is_random,
        )
        self._recipe = ClipRecipe(ops)
        self.varies = "a random clip" if is_random else self._recipe.varies
        self.user_code = self._recipe.user_code

    def decode(self, encoded: EncodedRows) -> Mapping[Any, Columns]:
        (field,), recipe = self.fields, self._recipe

        def make(function: Callable[..., T], row: EncodedRows, *out: Array) -> T:
            pictures = attempt(row, 0, _pictures, row.values[field][0], self._clip(row.keys))
            return row.attempt(0, function, pictures, row.keys.branch("ops"), *out)

        def write(out: Array, slots: Ids) -> None:
            for row, slot in zip(encoded.singly(), slots.tolist()):
                make(recipe.write, row, out[slot])

        if recipe.frame is None:
            return {field: (make(recipe.apply, row) for row in encoded.singly())}
        shape, dtype = recipe.frame
        return {field: DeferredColumn((len(encoded), self._frames, *shape), dtype, write)}

    def _clip(self, keys: Keys) -> Clip:
        word = keys.words(1).item()

        def place(spare: int) -> int:
            return word * (spare + 1) >> 64 if self._is_random else spare // 2

        return Clip(self._frames, self._stride, place)


def _pictures(value: Any, clip: Clip) -> list[Array]:
    """The clip's frames as upright RGB. All have the first one's size, should that change."""
    from av.video.reformatter import VideoReformatter

    with opened(value) as film:
        limits.require_decodable(3 * clip.frames * film.codec.width * film.codec.height, "the clip")
        frames, convert = frames_of(film, clip), VideoReformatter().reformat
        size, matrix = (frames[0].width, frames[0].height), _display_matrix(frames[0])
        return [
            _upright(convert(f, *size, "rgb24", threads=1).to_ndarray(), matrix) for f in frames
        ]


def _display_matrix(frame: Frame) -> list[int]:
    from av.sidedata.sidedata import SideDataContainer

    # `frame.side_data` makes a cycle, which would keep the frame until the next collection.
    stored = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    matrix: list[int] = np.frombuffer(stored, np.int32)[[0, 1, 3, 4]].tolist() if stored else []
    return matrix or [1, 0, 0, 1]


def _upright(picture: Array, matrix: list[int]) -> Array:
    """The matrix shows the point (x, y) at (ax + cy, bx + dy). It is taken to a quarter turn."""
    a, b, c, d = matrix
    if abs(b) > abs(a):
        picture, a, d = picture.swapaxes(0, 1), c, b
    return picture[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]

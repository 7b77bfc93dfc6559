from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]
_Ids: TypeAlias = NDArray[np.int64]
_Alloc: TypeAlias = Callable[[int], _Array]

def permute(key: int, size: int, positions: _Ids, /) -> _Ids:
    """The entries at `positions` of the permutation of range(size) that `key` selects."""

def permute_runs(keys: Sequence[int], cuts: _Ids, values: _Ids, /) -> tuple[_Ids, _Ids]:
    """range(cuts[0], cuts[-1]) and `values`, with each run between cuts permuted by its key."""

def split_bits(values: _Ids, low_bits: int, /) -> tuple[list[int], _Ids, _Ids]:
    """The distinct high parts of the values, each value's place among those, and its low part."""

def random_words(key: int, epochs: _Ids, positions: _Ids, width: int, /) -> NDArray[np.uint64]:
    """`width` random words for each (epoch, position)."""

def gather(
    arrays: tuple[_Array, ...],
    which: _Ids | None,
    starts: _Ids,
    lengths: _Ids,
    cuts: Sequence[int],
    alloc: _Alloc,
    widths: Sequence[int] | None = None,
    pad: bytes = b"",
    pad_left: bool = False,
    *,
    widen: bool = False,
) -> list[_Array]:
    """Copy `arrays[which][start:start + length]` for each row, into one array per pair of cuts.

    Without `widths` a batch's runs are joined along the first axis. With it, each run is
    padded to its batch's width with the element whose bytes are `pad`. With `widen`, flat
    contiguous integers of up to 32 bits come out as int64.
    """

def gather_strings(
    arrays: tuple[_Array, ...], which: _Ids | None, starts: _Ids, lengths: _Ids, decode: bool
) -> list[Any]:
    """Each run that `gather` would copy, as bytes, or with `decode` as the str of its UTF-8."""

def gather_rows(
    columns: list[tuple[_Array, ...]],
    which: _Ids | None,
    rows: _Ids,
    cuts: Sequence[int],
    alloc: _Alloc,
    widen: Sequence[bool],
) -> list[list[_Array]]:
    """For each column, copy `column[which][row]` for each row, into one array per pair of cuts.

    `widen` has a flag for each column, which means what it does in `gather`.
    """

def copy_columns(sources: tuple[_Array, ...], targets: tuple[_Array, ...], /) -> None:
    """Copies flat arrays of one length a few rows at a time, for targets that share memory."""

def locate(firsts: _Ids, ids: _Ids, /) -> tuple[list[int], _Ids, _Ids]:
    """The blocks that hold these ids; and for each id its block's index among them, and its row.

    Block b holds the ids from `firsts[b]` up to `firsts[b + 1]`.
    """

def shuffle_blocks(
    positions: _Ids,
    lane_starts: _Ids,
    cuts: _Ids,
    firsts: _Ids,
    shifts: _Ids,
    key_of: Callable[[int], int],
    /,
) -> _Ids:
    """The ids at these positions of a `BlockShuffle`.

    The line of blocks is divided into lanes, into windows at `cuts`, and into blocks at `firsts`.
    A window is permuted with `key_of(its start)`. A place plus its block's shift is an id.
    """

def extend_prefetching(samples: list[Any], more: Iterable[Any], /) -> None:
    """`samples.extend(more)`, asking the processor for each sample's arrays as it comes."""

def copy_nested(copy: Callable[[Any], Any], value: Any, /) -> Any:
    """A copy of the arrays, tuples, lists and dicts in a value. `copy` takes other objects."""

def pick_items(lists: Sequence[list[Any]], which: _Ids, rows: _Ids, /) -> list[Any]:
    """`lists[which[i]][rows[i]]` for each i."""

def extend_unshared(
    records: list[Any], iterator: Iterator[Any], count: int, copy: Callable[[Any], Any], /
) -> None:
    """Appends up to `count` records, with a copy of any part that the iterator could still change.

    `copy` is called for values that are not numbers, text, arrays, tuples, lists or dicts.
    """

def stack(values: Sequence[Any], alloc: _Alloc, /) -> _Array | None:
    """Stack numbers of one type, or arrays of one dtype and shape; None for anything else."""

def stack_nested(
    samples: Sequence[Any], alloc: _Alloc, padding: Callable[[np.dtype[Any]], bytes], /
) -> Any:
    """`stack` through plain tuples and dicts, with strings as lists; None if any field fails.

    Arrays of differing shapes are padded on the right with `padding(dtype)`, unless that is empty.
    """

def stack_padded(
    arrays: Sequence[_Array],
    shape: Sequence[int],
    pad: bytes,
    pad_left: Sequence[bool],
    alloc: _Alloc,
    /,
) -> _Array:
    """Stack arrays of one dtype, each padded to `shape`."""

def join_documents(
    data: _Array, starts: _Ids, lengths: _Ids, allowed: _Array, /
) -> tuple[bytes, _Ids]:
    """Some ranges of `data`, each followed by one or more bytes 0xFF, and their numbers.

    They are those that are UTF-8 and not empty, if `allowed[code]` for each character past ASCII.
    """

def map_file(descriptor: int, offset: int, size: int, shared: bool, /) -> NDArray[np.uint8]:
    """Writable bytes of a file; writes stay in this process unless `shared`."""

def make_private(mapping: NDArray[np.uint8], /) -> None:
    """Swaps the pages of a whole mapping for a private copy, at the same address."""

def exit_with_parent(parent: int, /) -> None:
    """Starts a thread that ends this process once it has another parent."""

def punch_hole(descriptor: int, offset: int, size: int, /) -> None:
    """Frees part of a file, which then reads as zeros. On Linux only."""

def address(array: _Array, /) -> int:
    """Where the array's first element lies; ten times quicker than `array.ctypes.data`."""

def file_sizes(paths: Sequence[bytes], /) -> _Ids:
    """Each file's size, or minus the errno of asking for it."""

def read_ranges(
    paths: Sequence[bytes],
    sizes: _Ids,
    which: _Ids,
    starts: _Ids,
    lengths: _Ids,
    /,
    times: _Ids | None = None,
) -> tuple[NDArray[np.uint8], _Ids]:
    """The ranges end to end, and each one's errno: 0 if read, -1 if its file has changed.

    `sizes` and `times` are each file's expected size and time of modification, in nanoseconds.
    """

MOST_PIXELS: int

def jpeg_library() -> str:
    """The name and version of the decoder built in, or "" if there is none."""

def has_avx2() -> bool: ...
def has_neon() -> bool: ...
def jpeg_shape(image: object, exif: bool, /) -> tuple[int, int] | None:
    """The height and width, or None if the native decoder doesn't take this file."""

def render(
    images: list[Any],
    outputs: list[tuple[dict[str, Any], int, Any]],
    epochs: _Ids,
    positions: _Ids,
    slots: _Ids,
    channels: int,
    is_mask: bool,
    tables: _Array | None,
    exif: bool,
    jpeg: int,
    simd: bool,
) -> tuple[list[tuple[int, str]], int]:
    """Applies recipes to files' bytes, or to arrays of shape (height, width, channels).

    An output is a recipe, its key, and either an array whose `slots` get the results, or a function
    that makes an array for a shape and a dtype. `channels` is 1, 3, or 0 to keep them.
    `jpeg` is 0 to decode no file, 1 for the library's entropy decoder, and 2 for our own.

    Returns the rows left undone, each with what is wrong, or "" if it needs another decoder; and
    how many files our own entropy decoder finished.
    """

def move_boxes(
    boxes: NDArray[np.float64],
    recipe: dict[str, Any],
    key: int,
    epoch: int,
    position: int,
    shape: tuple[int, int],
    /,
) -> NDArray[np.bool_]:
    """Moves boxes in place as `render` moves an image of that shape. Says which are left."""

def mix_sources(key: int, quotas: Sequence[int], positions: _Ids, /) -> _Ids:
    """The source at each position."""

def mix_places(key: int, quotas: Sequence[int], positions: _Ids, /) -> tuple[_Ids, _Ids]:
    """The source at each position, and how many of its rows stand before that one."""

def mix_counts(key: int, quotas: Sequence[int], position: int, /) -> _Ids:
    """How many rows of each source stand before the position."""

def best_fit(lengths: _Ids, capacity: int, /) -> tuple[_Ids, _Ids]:
    """The documents that are not empty, row after row, and where each row's begin."""

def pack_numbers(out: _Array, slots: _Ids, spans: _Ids, offsets: _Ids, positions: bool, /) -> None:
    """Writes each token's segment, from 1, or its position there. Padding gets 0.

    `offsets` divides a line into documents. `out[slots[r]]` shows the stretch of it that
    `spans[r]` gives: the first document there, the start and the stop.
    """

def pack_tokens(
    out: _Array,
    slots: _Ids,
    spans: _Ids,
    offsets: _Ids,
    values: _Array,
    starts: _Ids,
    eos: bytes,
    pad: bytes,
    skips: _Ids | None = None,
    ending: int = 0,
    /,
) -> None:
    """Document d is the values from `starts[d]` on, and its last place on the line is `eos`.

    `skips[d]` of its values lie before its place on the line. With `ending` 1 its last place
    repeats its last value, and with 2 it is `eos` unless that value is negative. Narrower integers
    are widened into an int64 `out`.
    """

def find_lines(data: _Array, keep_blank: bool, /) -> tuple[_Ids, _Ids, _Ids]:
    """The lines' starts and lengths, and for each blank one left out, the lines kept before it."""

def find_bad_utf8(data: _Array, starts: _Ids, lengths: _Ids, /) -> list[tuple[int, int]]:
    """For each range that is not UTF-8, its number and the offset in it of the first bad byte."""

def parse_json(
    data: _Array,
    starts: _Ids,
    lengths: _Ids,
    names: Sequence[bytes] | None,
    as_text: bool,
    most_nesting: int,
    /,
) -> tuple[Any, ...]:
    """Parses JSON records into columns. The result is a `formats.text.json_records.Records`."""

def whole_csv_records(data: _Array, dialect: tuple[int, bool, bool, bool], /) -> tuple[int, bool]:
    """Where the whole records end, and whether the rest is only cut off within quotes."""

def survey_csv(
    data: _Array, dialect: tuple[int, bool, bool, bool], keep_blank: bool, has_example: _Array, /
) -> tuple[Any, ...]:
    """Counts what the cells can be. The result is a `formats.text.csv_scan.Survey`."""

def parse_csv(
    pieces: Sequence[tuple[_Array, tuple[int, bool, bool, bool], int, Sequence[int]]],
    types: Sequence[tuple[str, int, bool]],
    keep_blank: bool,
    expected_rows: int,
    /,
) -> tuple[int, list[Any], list[tuple[int, int, str, bool]]]:
    """The number of rows, the columns, and the cells that do not fit their column's type."""

def tar_members(
    data: _Array, base: int, /
) -> tuple[list[tuple[int, int, int, str, str, str]], int, bool]:
    """The members whose headers are in `data`, the next header's offset, and if that is none."""

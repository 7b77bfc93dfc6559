"""The decoder protocol, and the transform that runs a decoder. Images, audio and video share it."""

import abc
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from feedline import _native
from feedline.batch.columns import Columns, DeferredColumn, Record, Slices, samples_of
from feedline.batch.structure import Layout
from feedline.batch.transpose import transpose
from feedline.common.tensors import Array, Ids
from feedline.datasets.node import Node, Transform
from feedline.plan.randomness import derive
from feedline.plan.task import Rows

T = TypeVar("T")


class Keys(NamedTuple):
    """All that the random draws for some rows may depend on."""

    key: int
    epochs: Ids
    positions: Ids

    def words(self, count: int) -> Array:
        """For each row, that many independent random uint64."""
        return _native.random_words(*self, count)

    def pick(self, row: int) -> "Keys":
        return Keys(self.key, self.epochs[row : row + 1], self.positions[row : row + 1])

    def branch(self, name: str) -> "Keys":
        """Keys for the same rows, whose draws are independent of these."""
        return self._replace(key=derive(self.key, name))


@dataclasses.dataclass(slots=True)
class EncodedRows:
    """What a decoder is given."""

    values: dict[Any, list[Any]]
    """For each field that the decoder reads, every row's value. They must not be changed.

    Bytes that lie in an array or a mapped file come as a flat uint8 view of it.
    """
    key: int
    source: Node
    rows: Rows

    def __len__(self) -> int:
        return len(self.rows.ids)

    @property
    def keys(self) -> Keys:
        return Keys(self.key, self.rows.epochs, self.rows.positions)

    def singly(self) -> Iterator["EncodedRows"]:
        for index, row in enumerate(self.rows.singly()):
            values = {field: [each[index]] for field, each in self.values.items()}
            yield EncodedRows(values, self.key, self.source, row)

    def attempt(self, row: int, function: Callable[..., T], *arguments: Any) -> T:
        """Calls the function, and puts the sample and its file into the message if that fails."""
        try:
            return function(*arguments)
        except (ImportError, MemoryError, Warning):
            raise
        except Exception as error:
            raise self.blame(row, error) from None

    def blame(self, row: int, error: Exception) -> Exception:
        """A TypeError stands for the wrong kind of value, and any other error for a bad file."""
        message = f"cannot decode {self.source.name_row(self.rows, row)}: {error}"
        if isinstance(error, TypeError):
            return TypeError(message)
        failure = ValueError(message)
        failure.add_note(  # As a note, to keep it out of the lists of bad samples.
            "To go on without such samples, give the Loader on_error=fl.Skip(n). "
            "`feedline check PATH` lists the files that cannot be read"
        )
        return failure


class Decoder(abc.ABC):
    """Turns the encoded values of some fields, and a key for each row, into arrays."""

    name: str
    """What it adds to the description. It also keys the draws, so it is never reworded."""
    fields: Sequence[Any]
    """Those that it reads. Samples without fields are taken as the first."""
    varies: str | None = None
    """Names what is random about it, if anything is."""
    user_code = False
    splits = False
    """Whether its first field becomes a `Record`, whose fields take that one's place in a dict."""

    @abc.abstractmethod
    def decode(self, encoded: EncodedRows) -> Mapping[Any, Columns]:
        """The new column for each of its fields.

        Where the shape is known beforehand, a `DeferredColumn` writes straight into the batch.
        Otherwise an iterator decodes each row when it is wanted.
        """

    def hint(self) -> str:
        """Ends the message about a field that the samples lack."""
        return ""


class Decode(Transform):
    """Runs a decoder. Its stage, the count of random ones before it, keeps their draws apart."""

    decodes = True

    def __init__(self, parent: Node, decoder: Decoder) -> None:
        self._decoder = decoder
        self.name, self.varies, self.user_code = decoder.name, decoder.varies, decoder.user_code
        if len(decoder.fields) == 1 and not decoder.splits:
            self.writes = decoder.fields[0]
        self._stage = sum(t.name == self.name and bool(t.varies) for t in parent.transforms())

    def apply(self, parent: Node, rows: Rows) -> Columns:
        decoder, columns = self._decoder, parent.take(rows)
        first, *others = decoder.fields
        if not isinstance(columns, Record | Slices | DeferredColumn):
            samples = list(columns)
            columns = transpose(samples, self.name, True) or samples
        record = columns if isinstance(columns, Record) and first is not None else None
        if record:
            fields = dict(zip(record.layout.keys, record.fields))
        else:  # Bare samples are the field, unless its name was surely meant as something else.
            fields = {} if others or decoder.hint() else {first: columns}
        for name in decoder.fields:
            if name not in list(fields):  # A list, as the name may not be hashable.
                found = f"the fields are {list(fields)}" if record else "the samples have no fields"
                raise KeyError(f"{self.name} has field={name!r}, but {found}{decoder.hint()}")
        values = {name: _values(fields[name]) for name in decoder.fields}
        key = derive(rows.draw_seed, self.name, self._stage)
        fields.update(decoder.decode(EncodedRows(values, key, parent, rows)))
        if record is None:
            return fields[first]
        if decoder.splits and issubclass(record.layout.kind, Mapping):
            fields = _spliced(fields, first)
        return Record(Layout(record.layout.kind, tuple(fields)), [*fields.values()], record.count)


def _spliced(fields: dict[Any, Columns], name: Any) -> dict[Any, Columns]:
    """The fields, with those of the record in field `name` in its place."""
    items, parts = list(fields.items()), fields[name]
    assert isinstance(parts, Record)
    if taken := [key for key in parts.layout.keys if key in fields and key != name]:
        raise KeyError(f"the samples have a field {taken[0]!r} already. Give the view another name")
    place = list(fields).index(name)
    return dict([*items[:place], *zip(parts.layout.keys, parts.fields), *items[place + 1 :]])


def _values(column: Columns) -> list[Any]:
    """Views where the values lie in arrays, since no decoder changes them."""
    if isinstance(column, Record):
        return list(column.layout.build_each(list(map(_values, column.fields)), column.count))
    if not isinstance(column, Slices) or column.form in ("str", "python"):
        return list(samples_of(column))
    which = [0] * len(column) if column.which is None else column.which.tolist()
    places = zip(map(column.arrays.__getitem__, which), column.starts.tolist())
    if column.lengths is None:
        return [array[start] for array, start in places]
    return [a[start : start + n] for (a, start), n in zip(places, column.lengths.tolist())]

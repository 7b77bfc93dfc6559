"""Writes the files that the tests of `fl.read` share."""

import gzip
import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image


def plain(value):
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(plain, value))
    return value.tolist() if hasattr(value, "tolist") else value


def rows(data):
    return list(map(plain, data))


def write(path, content):
    data = content.encode() if isinstance(content, str) else content
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(data, 1) if path.suffix.lower() == ".gz" else data)
    return path


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def tar(members):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return stream.getvalue()


def encoded(image, format="JPEG", **options):
    stream = io.BytesIO()
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(stream, format, **options)
    return stream.getvalue()


def flat_colour(level, format="PNG"):
    return encoded(np.full((12, 16, 3), level, np.uint8), format)


def saved(save, *arrays, **named):
    stream = io.BytesIO()
    save(stream, *arrays, **named)
    return stream.getvalue()


def idx(array):
    code = {"uint8": 8, "int32": 12, "float32": 13}[array.dtype.name]
    shape = np.array(array.shape, ">u4").tobytes()
    return (
        bytes([0, 0, code, array.ndim]) + shape + array.astype(f">{array.dtype.str[1:]}").tobytes()
    )


def arrow(table, new, rows=7, **options):
    sink = pa.BufferOutputStream()
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)
    return sink.getvalue().to_pybytes()


def parquet(table, rows=7, **options):
    return saved(lambda stream: pq.write_table(pa.table(table), stream, rows, **options))


def _csv(ids, delimiter=","):
    return f"id{delimiter}word\n" + "".join(f"{i}{delimiter}w{i}\n" for i in ids)


def _lines(ids):
    return "".join(f"{i}\n" for i in ids)


def _tar(ids):
    return tar((f"s{i}.{k}", str(i).encode()) for i in ids for k in ("cls", "txt"))


def _json(ids):
    return json_lines({"id": i, "tokens": [i] * 2} for i in ids)


# A file name, the column that holds each row's number, and the contents for given numbers.
FORMATS = {
    "a.npy": ("data", lambda ids: saved(np.save, np.array(ids))),
    "a.npy.gz": ("data", lambda ids: saved(np.save, np.array(ids))),
    "a.npz": ("id", lambda ids: saved(np.savez, id=ids, x=np.ones((len(ids), 2)))),
    "z.npz": ("id", lambda ids: saved(np.savez_compressed, id=ids, x=np.ones((len(ids), 2)))),
    "a-labels-idx1-ubyte": ("label", lambda ids: idx(np.array(ids, np.int32))),
    "a-labels-idx1-ubyte.gz": ("label", lambda ids: idx(np.array(ids, np.int32))),
    "a.parquet": ("id", lambda ids: parquet({"id": ids, "word": list(map(str, ids))})),
    "a.arrow": ("id", lambda ids: arrow(pa.table({"id": ids}), pa.ipc.new_stream)),
    "a.feather": (
        "id",
        lambda ids: arrow(pa.table({"id": ids}), pa.ipc.new_file, compression="lz4"),
    ),
    "a.csv": ("id", _csv),
    "A.CSV.GZ": ("id", _csv),
    "a.tsv": ("id", lambda ids: _csv(ids, "\t")),
    "a.jsonl": ("id", _json),
    "a.jsonl.gz": ("id", _json),
    "a.txt": ("text", _lines),
    "a.txt.gz": ("text", _lines),
    "a.tar": ("cls", _tar),
    "a.tar.gz": ("cls", _tar),
}


def shards(folder, name, sizes):
    """Rows numbered from 0, in one file for each size. Gives the column of the numbers."""
    column, make = FORMATS[name]
    for shard, (start, size) in enumerate(zip(np.cumsum([0, *sizes]).tolist(), sizes)):
        write(folder / f"{shard:02}{name}", make(list(range(start, start + size))))
    return column


def numbers_in(batches, column):
    return [int(value) for batch in batches for value in batch[column]]

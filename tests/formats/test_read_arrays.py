"""Token files, HDF5, and files that are mapped."""

import os
import pickle
import struct
import tracemalloc

import fsspec
import h5py
import numpy as np
import pytest
from support import descriptors, on_each_executor

import feedline as fl

DOCUMENTS = [[5, 6, 7], [], list(range(100, 123)), [65535], [8, 9]]


def llmc(path, tokens, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = *((20240520, 1) if dtype == "<u2" else (20240801, 7)), len(tokens)
    path.write_bytes(header.tobytes() + np.array(tokens, dtype).tobytes())
    return path


def megatron(prefix, documents, dtype="<u2"):
    lengths, count = np.array(list(map(len, documents)), "<i4"), len(documents)
    pointers = (lengths.cumsum() - lengths) * np.dtype(dtype).itemsize
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, {"<u2": 8, "<i4": 4}[dtype], count, count + 1)
    parts = lengths, pointers.astype("<i8"), np.arange(count + 1, dtype="<i8")
    prefix.with_suffix(".idx").write_bytes(header + b"".join(part.tobytes() for part in parts))
    prefix.with_suffix(".bin").write_bytes(
        b"".join(np.array(d, dtype).tobytes() for d in documents)
    )


def tokens(data):
    return [row["tokens"].tolist() for row in data]


def uploaded(folder):
    url = f"memory://{os.urandom(4).hex()}"
    for path in folder.iterdir():
        fsspec.filesystem("memory").pipe_file(f"{url}/{path.name}", path.read_bytes())
    return url


def test_raw_token_files_need_a_dtype(tmp_path):
    values = [0x8B1F, 8, 3]  # Their bytes begin as a gzip file's do.
    np.array(values, np.uint16).tofile(tmp_path / "train.bin")
    (tmp_path / "meta.pkl").write_bytes(b"odd")
    for path in tmp_path, tmp_path / "train.bin":
        data = fl.read(path, dtype="uint16")
        assert tokens(data) == [values] and data[0]["tokens"].dtype == np.uint16
    for options, message in [
        ({"format": "tokens"}, "dtype='uint16'"),
        ({"dtype": np.uint32}, "6 bytes, which is no whole number of uint32"),
        ({"dtype": "float32"}, "must be an integer type"),
    ]:
        with pytest.raises(ValueError, match=message):
            fl.read(tmp_path / "train.bin", **options)
    np.array([1, 2], np.uint16).tofile(tmp_path / "val.bin")
    with pytest.raises(ValueError, match="Raw token files need dtype="):
        fl.read(tmp_path / "val.bin")
    with pytest.warns(UserWarning, match="train.bin and val.bin"):
        fl.read(tmp_path, dtype="uint16")


@pytest.mark.parametrize(("dtype", "largest"), [("<u2", 50256), ("<u4", 128255)])
def test_llmc_files_are_known_by_their_header(tmp_path, dtype, largest):
    llmc(tmp_path / "a_0.bin", [1, largest], dtype)
    path = llmc(tmp_path / "a_1.bin", [4, 5, 6], dtype)
    assert tokens(fl.read(tmp_path)) == [[1, largest], [4, 5, 6]]
    with pytest.raises(ValueError, match="dtype is int8, but .* Leave dtype out"):
        fl.read(path, dtype="int8")
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(ValueError, match="a_1.bin is truncated"):
        fl.read(path)


@pytest.mark.parametrize("dtype", ["<u2", "<i4"])
def test_megatron_pairs_give_their_sequences(tmp_path, dtype):
    megatron(tmp_path / "a", DOCUMENTS, dtype)
    megatron(tmp_path / "b", DOCUMENTS[::-1], dtype)
    for name in "a.bin", "a.idx", "a.*":
        assert tokens(fl.read(tmp_path / name)) == DOCUMENTS
    for path in tmp_path, tmp_path / "*.bin", uploaded(tmp_path):
        assert tokens(fl.read(path)) == DOCUMENTS + DOCUMENTS[::-1]
    for name in "a.bin", "b.idx":
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-4])
        with pytest.raises(ValueError, match=f"{name} is truncated"):
            fl.read(tmp_path / name)


@pytest.mark.parametrize("eos", [None, 1])
@pytest.mark.parametrize(("length", "strategy"), [(1, "concat"), (4, "concat"), (24, "fit")])
def test_token_files_pack_as_their_documents_do(tmp_path, eos, length, strategy):
    megatron(tmp_path / "a", DOCUMENTS)
    megatron(tmp_path / "b", DOCUMENTS)
    plain = fl.arrays(fl.Ragged.from_list([np.array(d, np.uint16) for d in DOCUMENTS * 2]))
    got, expected = (
        [
            {key: value.tolist() for key, value in batch.items()}
            for batch in fl.Loader(data.pack(length, None, strategy, eos), 3, shuffle=True)
        ]
        for data in (fl.read(tmp_path), plain)
    )
    assert got == expected


def test_packs_and_windows_copy_no_whole_file(tmp_path):
    for number in range(2):
        llmc(tmp_path / f"{number}.bin", np.arange(2**22) % 1000 + 1000 * number)
    data = fl.read(tmp_path)
    fl.Loader(fl.windows(fl.arrays(np.ones((1, 2))), 1).pack(1), 1).peek()
    tracemalloc.start()
    try:
        for rows in data.pack(1024), fl.windows(data, 1024, 1024):
            batch = fl.Loader(rows.select([1, 4097]), 2, workers=0).peek()["tokens"]
            assert batch[:, :2].tolist() == [[24, 25], [1024, 1025]]
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@on_each_executor
def test_windows_stay_within_each_row_of_a_dataset(tmp_path, how):
    megatron(tmp_path / "a", DOCUMENTS)
    expected = [d[n : n + 3] for d in DOCUMENTS for n in range(0, len(d) - 2, 2)]
    data = fl.read(tmp_path)
    with fl.Loader(fl.windows(data, 3, 2), 5, **how) as loader:
        assert [row for batch in loader for row in batch["tokens"].tolist()] == expected
    bare = fl.windows(data.map(lambda row: row["tokens"].tolist()), 3, 2)
    assert [row.tolist() for row in bare] == expected


def test_workers_map_the_file_itself(tmp_path):
    path = llmc(tmp_path / "a.bin", np.arange(5000))

    def is_mapped(row):
        with open("/proc/self/maps") as maps:
            return str(path) in maps.read()

    data = fl.windows(fl.read(path), 4999).map(is_mapped)
    with fl.Loader(data, 2, workers=1, executor="process") as loader:
        assert [batch.tolist() for batch in loader] == [[True, True]]


def npy(path, size, value):
    with open(path, "wb") as file:
        np.save(file, np.full(size, value))
    return fl.read(path)


def npz(path, size, value):
    with open(path, "wb") as file:
        np.savez(file, x=np.full(size, value))
    return fl.read(path)


def packed(path, size, value):
    return fl.read(llmc(path, [value] * size)).pack(1)


def cached(path, size, value):
    other = path.with_name(f"{size}-{value}")
    fl.arrays(x=np.full(size, value)).cache(other)
    path.write_bytes(other.read_bytes())
    return fl.arrays(x=np.full(size, value)).cache(path)


def h5(path, size, value):
    with h5py.File(path, "w") as file:
        file["x"] = np.full(size, value)
    return fl.read(path)


@pytest.mark.parametrize("size", [9000, 2])
@pytest.mark.parametrize("write", [npy, npz, packed, cached, h5])
def test_a_mapped_file_that_changes_is_an_error(tmp_path, write, size):
    path = tmp_path / "a"
    data, good = write(path, 9000, 0), write(tmp_path / "b", 1, 0)
    assert not next(iter(data[8999].values()))
    write(path, size, 1)
    os.utime(path, (1, 1))
    with pytest.raises(RuntimeError, match="a has changed since it was opened"):
        data[8999]
    with pytest.raises(RuntimeError, match="a has changed since it was opened"):
        both = fl.concat(good, data.select([0]))
        next(iter(fl.Loader(both, 2, on_error=fl.Skip(100), valid=False, workers=0)))


def test_a_worker_notices_a_change_to_even_a_small_file(tmp_path):
    data = npy(tmp_path / "a.npy", 10, 0)
    with fl.Loader(data, 5, workers=1, executor="process", prefetch=0) as loader:
        assert sum(batch["data"].sum() for batch in loader) == 0
        npy(tmp_path / "a.npy", 11, 1)
        with pytest.raises(RuntimeError, match="a.npy has changed"):
            for batch in loader.steps(10_000):
                assert not batch["data"].any()
    with pytest.raises(RuntimeError, match="a.npy has changed"):
        list(fl.Loader(data, 5, workers=1, executor="process"))


def test_only_the_files_that_are_used_are_checked(tmp_path):
    for number in range(2):
        np.save(tmp_path / f"{number}.npy", [number])
    data = fl.read(tmp_path)
    np.save(tmp_path / "other.npy", [7])
    os.replace(tmp_path / "other.npy", tmp_path / "0.npy")
    assert data[1]["data"] == 1
    with pytest.raises(RuntimeError, match="0.npy has changed"):
        data[0]


def test_a_deleted_file_and_a_replaced_cache_keep_their_rows(tmp_path):
    data = fl.zip(npy(tmp_path / "a.npy", 9000, 3), cached(tmp_path / "b", 9000, 4))
    (tmp_path / "a.npy").unlink()
    cached(tmp_path / "c", 10, 5)
    os.replace(tmp_path / "c", tmp_path / "b")
    with fl.Loader(data, 9000, workers=1, executor="process") as loader:
        ((a, b),) = loader
    assert (a["data"] == 3).all() and (b["x"] == 4).all()
    assert pickle.loads(pickle.dumps(data))[5] == ({"data": 3}, {"x": 4})


@pytest.mark.parametrize("write", [npy, npz, h5])
def test_shards_hold_no_descriptors(tmp_path, write):
    for number in range(30):
        write(tmp_path / f"{number:02}", 1, number)
    before, data = descriptors(), fl.read(tmp_path)
    assert [value for row in data for value in row.values()] == list(range(30))
    assert descriptors() <= before


@pytest.mark.filterwarnings("ignore:Stored array in format 2.0")
def test_a_record_array_may_have_20000_fields(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(20_000).view([(f"c{n}", int) for n in range(20_000)]))
    assert list(fl.read(tmp_path / "a.npy")[0].values()) == list(range(20_000))


@pytest.mark.parametrize(("descr", "shape"), [("<i4", (10**30, 0)), ("<U0", (10**12,))])
def test_an_empty_array_of_a_vast_shape_is_refused(tmp_path, descr, shape):
    with open(tmp_path / "a.npy", "wb") as file:
        header = {"descr": descr, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(ValueError, match="a.npy is damaged"):
        fl.read(tmp_path / "a.npy")


def write_hdf5(path, ids, **layout):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=np.tile(ids[:, None], 600).astype(np.float32), **layout)
        file["meta/id"], file["version"] = ids, 3
        file["text"] = np.array([f"é{i}" for i in ids], h5py.string_dtype())
        file["pair"] = np.array([(i, i / 2) for i in ids], [("a", "i2"), ("b", "f8")])
        lists = file.create_dataset("list", len(ids), h5py.vlen_dtype(np.int32))
        for row, i in enumerate(ids):
            lists[row] = np.full(i % 3, i)


@pytest.mark.parametrize("layout", [{}, {"chunks": (8, 600), "compression": "gzip"}])
def test_hdf5_datasets_are_columns(tmp_path, layout):
    write_hdf5(tmp_path / "0.h5", np.arange(30), **layout)
    write_hdf5(tmp_path / "1.h5", np.arange(30, 50), **layout)
    for path in tmp_path, uploaded(tmp_path):
        data, collate = fl.read(path), fl.Collate(pad_value=-1)
        for batch, info in fl.Loader(data, 16, shuffle=True, collate=collate, with_info=True):
            ids = info.ids
            assert list(batch) == ["list", "meta/id", "pair", "text", "x"]
            assert (batch["x"] == ids[:, None]).all() and batch["x"].dtype == np.float32
            assert (batch["meta/id"] == ids).all() and (batch["pair"]["b"] == ids / 2).all()
            assert batch["text"] == [f"é{i}" for i in ids]
            assert (batch["list"] == ids[:, None]).sum(1).tolist() == (ids % 3).tolist()
        assert data.column("meta/id").tolist() == list(range(50))


def test_hdf5_that_does_not_fit_names_the_fix(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["x"], file["y"] = np.arange(4), np.arange(3)
        file.create_dataset("z", (4, 2**33), "u1", chunks=(1, 64))
        file.create_dataset("zz", (10**13,), "i8", chunks=(4096,), compression="gzip")
    with pytest.raises(ValueError, match=r"'y' has 3 rows.*columns=\['x', 'z'\]"):
        fl.read(path)
    with pytest.raises(ValueError, match="a row of 'z' .* 8.0 GiB"):
        fl.read(path, columns=["z"])
    with pytest.raises(ValueError, match="compressed chunks, and the limit"):
        fl.read(path, columns=["zz"])
    assert fl.read(path, columns=["y"])[2] == {"y": 2}
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(ValueError, match="a.h5 is truncated, or no HDF5 file"):
        fl.read(path)


def test_a_damaged_hdf5_chunk_fails_only_its_own_rows(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        x = file.create_dataset("x", data=np.arange(12), chunks=(4,), compression="gzip")
        x.id.write_direct_chunk((4,), b"not deflated")
    loader = fl.Loader(fl.read(path), 12, on_error=fl.Skip(4), valid="valid", workers=0)
    (batch,) = loader
    assert batch["x"][batch["valid"]].tolist() == [0, 1, 2, 3, 8, 9, 10, 11]
    assert "a.h5, row 4" in loader.stats().skipped[0].path


@on_each_executor
def test_large_hdf5_data_stays_in_its_file(tmp_path, how):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        x = file.create_dataset("x", (2**30, 1024), "i4", chunks=(1, 1024))  # 4 TiB
        for row in range(0, 60, 3):
            x[row] = row
        given = fl.arrays(x=x)
        assert given[9]["x"][5] == 9
    data = fl.zip(given, fl.read(tmp_path / "a.h5")).select([*range(0, 60, 3), 3])
    with fl.Loader(data, 4, shuffle=True, with_info=True, **how) as loader:
        for (one, other), info in loader:
            expected = np.where(info.ids < 20, 3 * info.ids, 3)[:, None]
            assert (one["x"] == expected).all() and (other["x"] == expected).all()


def test_a_state_passes_from_an_array_to_its_hdf5_dataset(tmp_path):
    values = np.arange(2**22 + 2048, dtype=np.int32).reshape(-1, 1024)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = values
    first = fl.Loader(fl.arrays(values), 3, shuffle=True, workers=0)
    list(first.steps(1))
    with h5py.File(tmp_path / "a.h5") as file:
        second = fl.Loader(data := fl.arrays(file["x"]), 3, shuffle=True, workers=0)
    second.load_state_dict(first.state_dict())
    assert (second.peek() == first.peek()).all()
    os.utime(tmp_path / "a.h5", (1, 1))
    with pytest.raises(RuntimeError, match="a.h5 has changed"):
        data[0]

import errno
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save

from specrace.checkpoints.tensors import list_tensors
from specrace.errors import SpecraceError

MATRIX = np.arange(60, dtype=np.float32).reshape(20, 3) - 7.5  # exact in all three formats
BF16_BITS = (MATRIX.view(np.uint32) >> 16).astype(np.uint16)
FILE = save({"before": np.ones(5, np.float32), "w": MATRIX}, metadata={"format": "pt"})


def by_hand(dtype, shape, data):
    """A file with one tensor, `w`. The library can't write bfloat16 from NumPy, nor a header that lies."""
    header = json.dumps({"w": {"dtype": dtype, "shape": shape, "data_offsets": [0, len(data)]}}).encode()
    return len(header).to_bytes(8, "little") + header + data


@pytest.fixture
def load(tmp_path):
    def load(data):
        (tmp_path / "w.safetensors").write_bytes(data)
        return list_tensors(tmp_path / "w.safetensors")

    return load


@pytest.mark.parametrize(("dtype", "stored"), [("F32", MATRIX), ("F16", MATRIX.astype("f2")), ("BF16", BF16_BITS)])
def test_rows_come_as_stored_and_floats_as_float32(load, dtype, stored):
    tensor = load(by_hand(dtype, stored.shape, stored.tobytes()))["w"]
    assert (tensor.name, tensor.dtype, tensor.shape) == ("w", dtype, (20, 3))
    rows = tensor.read_rows(4, 9)
    np.testing.assert_array_equal(rows, stored[4:9], strict=True)
    assert rows.flags.c_contiguous and rows.flags.writeable and rows.flags.owndata
    np.testing.assert_array_equal(tensor.read_floats(), MATRIX, strict=True)


@pytest.mark.parametrize(("start", "stop"), [(0, 20), (19, 20), (16, 32), (5, 5), (9, 3), (25, 30)])
def test_rows_are_bounded_like_a_slice(load, start, stop):
    tensors = load(FILE)
    assert tensors.keys() == {"before", "w"}
    np.testing.assert_array_equal(tensors["w"].read_rows(start, stop), MATRIX[start:stop], strict=True)


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 0), (2, 1, 2)])
def test_any_shape_reads_whole(load, shape):
    ones = np.ones(shape, np.float32)
    tensor = load(by_hand("BF16", shape, b"\x80\x3f" * ones.size))["w"]
    np.testing.assert_array_equal(tensor.read_floats(), ones, strict=True)


def test_threads_read_at_once(load):
    matrix = np.arange(256 * 4096, dtype=np.float32).reshape(256, 4096)
    tensor = load(save({"w": matrix}))["w"]
    with ThreadPoolExecutor(8) as pool:
        parts = list(pool.map(lambda start: tensor.read_rows(start, start + 4), range(0, 256, 4)))
    np.testing.assert_array_equal(np.concatenate(parts), matrix)


def test_other_dtypes_are_listed_but_not_read(load):
    tensor = load(save({"w": np.ones((2, 2), np.int8)}))["w"]
    for read in (tensor.read_floats, lambda: tensor.read_rows(0, 1)):
        with pytest.raises(SpecraceError, match="stored as I8; use a model with BF16"):
            read()


@pytest.mark.parametrize(
    "data",
    [b"", FILE[:5], FILE[:30], FILE[:-1], FILE + b"x", b"<html>Sign in</html>", by_hand("F32", [9, 9], bytes(8))],
    ids=["empty", "cut in length", "cut in header", "cut in data", "too long", "web page", "wrong shape"],
)
def test_a_damaged_file_is_named(load, data):
    with pytest.raises(SpecraceError, match=r"w\.safetensors is truncated or corrupt"):
        load(data)


def test_a_git_lfs_pointer_is_recognised(load):
    with pytest.raises(SpecraceError, match=r"w\.safetensors is a Git LFS pointer.*git lfs pull"):
        load(b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n")


def test_a_file_that_shrinks_or_vanishes_after_the_check(load):
    tensor = load(FILE)["w"]
    os.truncate(tensor.path, len(FILE) - 1)
    with pytest.raises(SpecraceError, match="ends inside w"):
        tensor.read_rows(10, 20)
    tensor.path.unlink()
    with pytest.raises(SpecraceError, match="cannot read"):
        tensor.read_floats()


def test_an_unreadable_file_is_named(monkeypatch):
    def refuse(*args, **kwargs):  # file modes would not stop root
        raise PermissionError(errno.EACCES, "Permission denied")

    with monkeypatch.context() as patch, pytest.raises(SpecraceError, match=r"w\.safetensors \(Permission denied\)"):
        patch.setattr(Path, "open", refuse)
        list_tensors(Path("w.safetensors"))

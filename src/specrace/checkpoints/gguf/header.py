"""A GGUF file's header: its metadata, and where its tensors lie."""

import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGUFReader, GGUFValueType
from numpy.typing import DTypeLike, NDArray

from specrace.checkpoints.gguf.file_names import MAGIC
from specrace.checkpoints.gguf.tensors import GgufTensor
from specrace.checkpoints.layout import unreadable
from specrace.checkpoints.tensors import damaged, refuse_lfs_pointer
from specrace.errors import SpecraceError

_VERSIONS = (2, 3)
_LIST_START = struct.Struct("<IQ")  # the items' type, and their number
_STRING_START = struct.Struct("<Q")  # its length


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: list[GgufTensor]


def read_header(path: Path) -> Header:
    try:
        _check_start(path)
        with np.errstate(over="raise"):  # in a damaged size or offset
            reader = _Reader(path)
        metadata = {name: _value(field.types[0], field.parts[-1]) for name, field in reader.fields.items()}
    except OSError as error:
        raise unreadable(path, error) from None
    except (EOFError, struct.error):
        raise damaged(path, "it is shorter than its header says") from None
    except (ValueError, KeyError, IndexError, ArithmeticError) as error:
        if "GGMLQuantizationType" in str(error):
            raise SpecraceError(
                f"{path} has a tensor of an unknown type ({error}); use a file such as Q4_K_M or Q8_0"
            ) from None
        raise damaged(path, str(error)) from None
    tensors = [
        GgufTensor(each.name, each.tensor_type.name, tuple(reversed(each.shape.tolist())), path, each.data_offset)
        for each in reader.tensors
    ]
    return Header(metadata, tensors)


def _check_start(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(64)
    refuse_lfs_pointer(path, start)
    if not MAGIC.startswith(start[:4]):
        raise SpecraceError(f"{path} is not a GGUF file (it starts with {start[:12]!r}); download the model again")
    [version] = struct.unpack_from("<I", start, len(MAGIC))
    if version not in _VERSIONS:
        kind = "big-endian" if int.from_bytes(start[4:8], "big") in _VERSIONS else f"of GGUF version {version}"
        raise SpecraceError(f"{path} is {kind}; use a little-endian file of version 2 or 3")


def _value(kind: GGUFValueType, part: NDArray[Any]) -> Any:
    if kind == GGUFValueType.ARRAY:
        return part.tolist()
    if kind == GGUFValueType.STRING:
        return part.tobytes().decode(errors="replace")
    # Through its shortest decimal form, a float32 gives back the 0.6 that was written, not 0.6000000238.
    return float(str(part[0])) if kind == GGUFValueType.FLOAT32 else part[0].item()


class _Reader(GGUFReader):
    """The package's reader makes two arrays per item of a list, which costs seconds for a vocabulary. This makes one
    per list, and notices the end of the file."""

    def _get(self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        if int(offset) + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise EOFError
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        item_type, count = _LIST_START.unpack_from(self.data.data, orig_offs)
        start = orig_offs + _LIST_START.size
        if item_type == GGUFValueType.STRING:
            items, end = self._strings(start, count)
        else:
            items = self._get(start, self.gguf_scalar_to_np[item_type], count)
            end = start + items.nbytes
        return end - orig_offs, [items], [0], [GGUFValueType.ARRAY]

    def _strings(self, offset: int, count: int) -> tuple[NDArray[Any], int]:
        data, strings = self.data.data, []
        for _ in range(count):
            start = offset + _STRING_START.size
            offset = start + _STRING_START.unpack_from(data, offset)[0]
            if offset > len(data):
                raise EOFError
            strings.append(str(data[start:offset], "utf-8", "replace"))
        return np.array(strings, object), offset

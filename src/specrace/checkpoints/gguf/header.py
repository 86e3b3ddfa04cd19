"""Reads a GGUF file's header, even from the hub, and its tensors a few rows at a time.

The header is parsed here because the gguf package's reader makes two NumPy arrays for each item of a list, which takes
seconds for a vocabulary.
"""

import itertools
import math
import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType
from numpy.typing import NDArray

from specrace.checkpoints.gguf.blocks import BLOCK_DECODERS, Bytes, QuantizedRows
from specrace.checkpoints.gguf.ollama import from_ollama
from specrace.checkpoints.gguf.types import is_decodable, loaded_bytes
from specrace.checkpoints.layout import GGUF_MAGIC, Folder, reporting_unreadable
from specrace.checkpoints.tensors import NUMPY_DTYPES, StoredTensor, damaged, refuse_lfs_pointer, unique_keys
from specrace.errors import SpecraceError

_NOT_MODELS = "clip", "dflash", "eagle3", "gemma4-assistant"
_LONG_LIST = re.compile(r"tokenizer\.ggml\.(tokens|merges|scores)")
_VERSIONS = (2, 3)
_FIRST_READ_BYTES = 2**20
_MAX_HEADER_BYTES = 2**28  # The largest vocabularies take a tenth of this or less.
_STRUCT_CODES = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))  # The keys are GGUFValueType's numbers.


@dataclass(frozen=True)
class GgufTensor(StoredTensor):
    """A tensor in a GGUF file. Until its `folder` has downloaded the file, each read is a request to the hub."""

    folder: Folder

    def read_rows(self, start: int, stop: int) -> NDArray[Any]:
        """Return float rows as they are stored, and quantised rows as float32."""
        if self.dtype in NUMPY_DTYPES:
            return super().read_rows(start, stop)
        data = self._row_bytes(start, stop)
        with np.errstate(all="ignore"):  # A non-finite weight is reported when it reaches the logits.
            return gguf.dequantize(data, GGMLQuantizationType[self.dtype])

    def read_quantized(self, start: int, stop: int) -> QuantizedRows:
        data, (_, block_bytes) = self._row_bytes(start, stop), gguf.GGML_QUANT_SIZES[GGMLQuantizationType[self.dtype]]
        rows = BLOCK_DECODERS[self.dtype](data.reshape(-1, block_bytes))
        return rows._replace(quants=rows.quants.reshape(len(data), -1))

    def _row_bytes(self, start: int, stop: int) -> Bytes:
        if not is_decodable(self.dtype) or len(self.shape) < 2:
            raise SpecraceError(f"{self.path} stores {self.name} as {self.dtype}; use a file that has it as floats")
        row_shape = gguf.quant_shape_to_byte_shape(self.shape[1:], GGMLQuantizationType[self.dtype])
        return self._read(start, stop, row_shape, "u1")

    def _read_into(self, array: NDArray[Any], first_byte: int) -> None:
        file, start = self.path.relative_to(self.folder.path).as_posix(), self.offset_bytes + first_byte
        if not self.folder.on_hub([file]):
            super()._read_into(array, first_byte)
            return
        data = self.folder.read(file, start, start + array.nbytes)
        if len(data) != array.nbytes:
            raise SpecraceError(f"the hub sent only a part of {self.name} in {file}; try again")
        array.reshape(-1)[:] = np.frombuffer(data, array.dtype)


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: list[GgufTensor]


def read_header(folder: Folder, file: str) -> Header:
    """Return a file's metadata as plain Python values, and its tensors, all of which lie apart within the file."""
    try:
        with reporting_unreadable(folder.path / file):
            return _Parser(folder, file).header()
    except (EOFError, struct.error, ValueError) as error:
        cause = str(error) if isinstance(error, ValueError) else "it is shorter than its header says"
        if folder.on_hub([file]):
            fault = f"{folder.name}:{file} is truncated or corrupt on the hub ({cause})"
            raise SpecraceError(f"{fault}; use another file") from None
        raise damaged(folder.path / file, cause) from None


class _Parser:
    """Parses a file's header, and reads in a few steps only as much as it needs."""

    def __init__(self, folder: Folder, file: str) -> None:
        self._folder, self._file, self._size = folder, file, folder.size(file)
        self._name = f"{folder.name}:{file}" if folder.on_hub([file]) else str(folder.path / file)
        self._data, self._offset = bytearray(), len(GGUF_MAGIC) + 4

    def header(self) -> Header:
        self._check_start()
        num_tensors, num_keys = self._numbers("QQ")
        metadata = unique_keys((self._strings(1)[0], self._value()) for _ in range(num_keys))
        entries = unique_keys((self._strings(1)[0], self._tensor_entry()) for _ in range(num_tensors))
        alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() > 1:
            raise ValueError("general.alignment is not a power of two")
        start, tensors, extents = self._offset + -self._offset % alignment, [], []
        for name, (shape, kind, offset) in entries.items():
            dtype, size = f"the unknown type {kind}", 0  # GgufCheckpoint refuses it, after faults that matter more.
            if kind in gguf.GGML_QUANT_SIZES:
                dtype = (known := GGMLQuantizationType(kind)).name
                size = math.prod(gguf.quant_shape_to_byte_shape(shape or (1,), known))
            if start + offset + size > self._size:
                raise EOFError
            if offset % alignment:
                raise ValueError(f"{name} does not start at a multiple of {alignment} bytes")
            tensors.append(GgufTensor(name, dtype, shape, self._folder.path / self._file, start + offset, self._folder))
            extents.append((offset, offset + size, name))
        for (_, end, first), (offset, _, second) in itertools.pairwise(sorted(extents)):
            if offset < end:
                raise ValueError(f"the tensors {first} and {second} overlap")
        return Header(metadata, tensors)

    def settings(self) -> dict[str, Any]:
        """Return the keys before the vocabulary, which takes long to read. The model's own keys come first."""
        self._check_start()
        _, num_keys = self._numbers("QQ")
        keys = (self._strings(1)[0] for _ in range(num_keys))
        return {key: self._value() for key in itertools.takewhile(lambda key: not _LONG_LIST.match(key), keys)}

    def _check_start(self) -> None:
        self._read_up_to(min(64, self._size))
        start = bytes(self._data[:64])
        refuse_lfs_pointer(Path(self._name), start)
        if not GGUF_MAGIC.startswith(start[:4]):
            raise SpecraceError(
                f"{self._name} is not a GGUF file (it starts with {start[:12]!r}); download the model again"
            )
        [version] = struct.unpack_from("<I", start, len(GGUF_MAGIC))
        if version not in _VERSIONS:
            kind = "big-endian" if int.from_bytes(start[4:8], "big") in _VERSIONS else f"of GGUF version {version}"
            raise SpecraceError(f"{self._name} is {kind}; use a little-endian file of version 2 or 3")

    def _read_up_to(self, end: int) -> None:
        if len(self._data) < end <= self._size:
            if end > _MAX_HEADER_BYTES:
                raise ValueError(f"its header claims more than {_MAX_HEADER_BYTES >> 20} MB")
            stop = max(end, 4 * len(self._data), _FIRST_READ_BYTES)
            self._data += self._folder.read(self._file, len(self._data), min(stop, self._size, _MAX_HEADER_BYTES))
        if end > len(self._data):
            raise EOFError

    def _tensor_entry(self) -> tuple[tuple[int, ...], int, int]:
        [num_dimensions] = self._numbers("I")
        if num_dimensions > 4:
            raise ValueError(f"a tensor has {num_dimensions} dimensions")
        *sizes, kind, offset = self._numbers(f"{num_dimensions}QIQ")
        return tuple(reversed(sizes)), kind, offset

    def _value(self) -> Any:
        [kind] = self._numbers("I")
        if kind == GGUFValueType.ARRAY:
            return self._values(*self._numbers("IQ"))
        [value] = self._values(kind, 1)
        # Through its shortest decimal form, a float32 gives back the 0.6 that was written, not 0.6000000238.
        return float(str(np.float32(value))) if kind == GGUFValueType.FLOAT32 else value

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind not in (*_STRUCT_CODES, GGUFValueType.STRING):
            raise ValueError(f"a value has the unsupported type {kind}")
        return self._numbers(f"{count}{_STRUCT_CODES[kind]}") if kind in _STRUCT_CODES else self._strings(count)

    def _numbers(self, codes: str) -> list[Any]:
        start = self._offset
        self._offset += struct.calcsize(f"<{codes}")
        self._read_up_to(self._offset)
        return list(struct.unpack_from(f"<{codes}", self._data, start))

    def _strings(self, count: int) -> list[str]:
        data, read_length, strings = self._data, struct.Struct("<Q").unpack_from, []
        for _ in range(count):
            start = self._offset + 8
            if start > len(data):
                self._read_up_to(start)
            self._offset = start + read_length(data, self._offset)[0]
            if self._offset > len(data):
                self._read_up_to(self._offset)
            strings.append(data[start : self._offset].decode("utf-8", "replace"))
        return strings


def memory_for(folder: Folder, parts: Sequence[str]) -> int | None:
    """Return the bytes that a model's weights would take, or None if its headers show no model of types that we run."""
    first = read_header(folder, parts[0])
    if not _is_model(first.metadata):
        return None
    headers = [first, *(read_header(folder, part) for part in parts[1:])]
    _, tensors = from_ollama(first.metadata, {tensor.name: tensor for header in headers for tensor in header.tensors})
    return loaded_bytes(tensors.values())


def writes_text(path: Path) -> bool:
    """Return whether the start of a file's header shows a causal language model, as opposed to an encoder."""
    try:
        settings = _Parser(Folder(path.name, path.parent, ()), path.name).settings()
    except (EOFError, struct.error, ValueError):
        return False
    own = {key.removeprefix(f"{settings.get('general.architecture')}."): value for key, value in settings.items()}
    is_encoder = own.get("pooling_type") or own.get("attention.causal") is False or "decoder_start_token_id" in own
    return _is_model(settings) and "block_count" in own and not is_encoder


def _is_model(metadata: Mapping[str, Any]) -> bool:
    """A file may instead hold an adapter, calibration data, an image encoder or a draft head."""
    return metadata.get("general.type", "model") == "model" and metadata.get("general.architecture") not in _NOT_MODELS

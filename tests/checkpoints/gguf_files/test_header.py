"""Our parser reads a header as the gguf package's own reader does."""

import gguf
import numpy as np
import pytest
from gguf import GGUFValueType as Type

from specrace.checkpoints.gguf.header import read_header
from specrace.checkpoints.layout import Folder

VALUES = {Type[f"UINT{bits}"]: 2**bits - 2 for bits in (8, 16, 32, 64)}
VALUES |= {Type[f"INT{bits}"]: 1 - 2 ** (bits - 1) for bits in (8, 16, 32, 64)}
VALUES |= {Type.FLOAT32: -0.75, Type.FLOAT64: 0.1, Type.BOOL: True, Type.STRING: "naïve 語"}


@pytest.mark.parametrize("alignment", [None, 8, 256])
def test_every_type_of_value_and_every_tensor_matches(tmp_path, alignment):
    writer = gguf.GGUFWriter(file := tmp_path / "file.gguf", "test")
    if alignment:
        writer.add_custom_alignment(alignment)
    for kind, value in VALUES.items():
        writer.add_key_value(f"one.{kind.name}", value, kind)
        writer.add_key_value(f"list.{kind.name}", [value] * 3, Type.ARRAY, sub_type=kind)
    for shape in (3,), (5, 7), (2, 3, 1, 5):
        writer.add_tensor(f"{len(shape)} dimensions", np.ones(shape, np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    (metadata, tensors), reader = read_header(Folder.listed("", file.parent), file.name), gguf.GGUFReader(file)
    expected = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    assert repr(metadata) == repr(expected)  # This also tells True from 1.
    assert [(each.name, each.dtype, each.shape, each.offset_bytes) for each in tensors] == [
        (each.name, each.tensor_type.name, each.data.shape, each.data_offset) for each in reader.tensors
    ]

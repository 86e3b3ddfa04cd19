"""Which types of tensors a GGUF file may have, and how much memory they take.

The kernels hold most types exactly. Any other that the gguf package decodes is converted to Q8_0. That takes up to five
times its size in the file, so only a small share of the weights may need it.
"""

import functools
import math
from collections.abc import Collection

import gguf
import numpy as np

from specrace import _native
from specrace.checkpoints.tensors import StoredTensor, bytes_of

_MAX_CONVERTED_SHARE = 0.1


@functools.cache
def is_decodable(dtype: str) -> bool:
    """The gguf package has no public list of the types that it decodes, so it is given a block to try."""
    try:
        kind = gguf.GGMLQuantizationType[dtype]
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except (KeyError, NotImplementedError):
        return False
    return True


def refused_types(tensors: Collection[StoredTensor]) -> dict[str, str]:
    """Return each type among a model's tensors that cannot be loaded, with a clause that says why."""
    without_kernels = [tensor for tensor in tensors if not tensor.has_supported_type]
    share = _num_weights(without_kernels) / max(1, _num_weights(tensors))
    limit = f"at most {_MAX_CONVERTED_SHARE:.0%} of the weights may be converted"
    too_many = f"which has no kernel ({limit}, and {math.ceil(100 * share)}% would have to be)"
    return {
        dtype: too_many if is_decodable(dtype) else "which is unsupported"
        for dtype in {tensor.dtype for tensor in without_kernels}
        if share > _MAX_CONVERTED_SHARE or not is_decodable(dtype)
    }


def loaded_bytes(tensors: Collection[StoredTensor]) -> int | None:
    """Return the memory that a model's tensors take with `--weights stored`, or None if their types are refused."""
    if refused_types(tensors):
        return None
    return sum(bytes_of(math.prod(tensor.shape), _native.Format[tensor.loaded_dtype.lower()]) for tensor in tensors)


def _num_weights(tensors: Collection[StoredTensor]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors)

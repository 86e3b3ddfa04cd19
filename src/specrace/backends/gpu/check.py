"""Shows that a device's kernels give the CPU's bits. These functions run in a child process."""

import hashlib
from collections.abc import Callable, Iterator
from typing import cast

import numpy as np
from numpy.typing import NDArray

from specrace import _native
from specrace._native import Format
from specrace.backends.base import ForwardInput
from specrace.backends.gpu.assembly import assemble
from specrace.backends.gpu.child import InconclusiveError
from specrace.backends.gpu.drivers import open_runtime
from specrace.backends.gpu.gpu_backend import GpuBackend
from specrace.backends.gpu.head_ops import DeviceLinear
from specrace.backends.gpu.miniature import MadeUp, Miniature, random_values
from specrace.backends.gpu.placement import Placement, Stage
from specrace.backends.gpu.recording import Gpu
from specrace.backends.gpu.runtime import Runtime
from specrace.backends.gpu.variants import Tuning
from specrace.backends.gpu.weights import upload_matrices
from specrace.backends.native import assembly
from specrace.backends.native.head_ops import HostLinear
from specrace.backends.native.native_backend import NativeBackend
from specrace.backends.native.spec_backend import SpecBackend
from specrace.backends.native.weights import WeightLoader, matrix_bytes
from specrace.errors import DeviceError
from specrace.sampling.host_logits import HostLogits
from specrace.utils.isa import chosen_isa

Floats = NDArray[np.float32]
# What `digest_of_products` gives for each format, under the arithmetic of docs/arithmetic.md.
DIGESTS = {
    "f32": "36646b9d566e45fc",
    "f16": "122484ded82513fd",
    "bf16": "f3b33b650f6c0c9b",
    "q8_0": "5d42b7edc2ca41c8",
    "q4_0": "d62894971480e08c",
    "q4_1": "667c4261ed111e70",
    "q5_0": "d84dfded754ffdb0",
    "q5_1": "d54b59d262a124bf",
    "q2_k": "f737462d8fcaebb6",
    "q3_k": "2e8715ec268d366f",
    "q4_k": "92576229ebb78bb7",
    "q5_k": "4a4e5a639d402817",
    "q6_k": "8910588a837a6245",
    "iq4_nl": "3b9fd1f5fa65813d",
    "iq4_xs": "27d192ec1a45aa42",
    "mxfp4": "b5de66480b215e9b",
    "iq3_s": "2083247fe0e11f04",
    "iq3_xxs": "51979428fcc0b52d",
    "iq2_s": "701e36886a77770a",
    "iq2_xs": "701e36886a77770a",
    "iq2_xxs": "80b86c1c16fc2b9b",
}
# There are more rows than a tile has, more outputs than a panel, and more inputs than one round of a relay takes.
_ROWS, _OUTPUTS, _INPUTS = 70, 40, 2304


def opened(name: str) -> Runtime:
    try:
        return open_runtime(name)
    except DeviceError as error:  # Another process may hold the device, or a library may be missing.
        raise InconclusiveError(str(error)) from None


def check_model(name: str, miniature: Miniature, tuning: Tuning) -> Iterator[None]:
    """Raise DeviceError if a bit differs. Yield after each step, so that a slow device does not seem to hang."""
    runtime = opened(name)
    for format in sorted(set(miniature.formats.values()), key=str):
        check_products(Gpu(runtime, tuning), format)
        check_look_up(Gpu(runtime, tuning), format)
        yield
    for model in miniature, miniature.unrounded():
        backend = on_device(model, runtime, tuning)
        yield
        if logits_of(backend).tobytes() != logits_of(on_cpu(model)).tobytes():
            raise DeviceError("its logits differ from the CPU's")
        yield


def check_products(gpu: Gpu, format: Format) -> None:
    def multiply(matrix: _native.Matrix, rows: Floats) -> Floats:
        return DeviceLinear(gpu, upload_matrices(gpu, [matrix]), _OUTPUTS, _INPUTS)(rows)

    if digest_of_products(format, multiply) != DIGESTS[format.name]:
        raise DeviceError(f"its products in {format.name} differ from the CPU's")


def check_look_up(gpu: Gpu, format: Format) -> None:
    matrix, rows = MadeUp.of("looked up", format, (_OUTPUTS, _INPUTS)).as_matrix([]), [0, 31, _OUTPUTS - 1]
    expected = HostLinear(matrix, _native.RowOperations(chosen_isa(), _native.ThreadPool(1), _INPUTS)).look_up(rows)
    found = DeviceLinear(gpu, upload_matrices(gpu, [matrix]), _OUTPUTS, _INPUTS).look_up(rows)
    if found.tobytes() != expected.tobytes():
        raise DeviceError(f"it reads weights in {format.name} otherwise than the CPU")


def digest_of_products(format: Format, multiply: Callable[[_native.Matrix, Floats], Floats]) -> str:
    """The tiny values have so few digits that no result rounds up to 2^-126, which processors treat differently."""
    rows = random_values("rows", (_ROWS, _INPUTS), "<i4") / 2**31
    ties = random_values("ties", (3, _INPUTS), "i1") // 2 + 0.5
    ties[:, ::32] = 127  # A block's step is then a power of two, and its other values lie halfway between two steps.
    rows[:3] = ties * [[1], [2**-104], [2**-127]]
    rows[3] = 1 + (random_values("ties of bf16", (_INPUTS,), "u1") | 1) / 256
    rows[6] = ties[0] * 0.7  # Quantising makes ties of these only if it rounds its product before its sum.
    rows[4, 40], rows[5, 70] = np.inf, -np.inf
    bias = [output / 7 * (output >= 32) for output in range(_OUTPUTS)]
    matrix = MadeUp.of("pinned", format, (_OUTPUTS, _INPUTS), has_edges=True).as_matrix(bias)
    results = multiply(matrix, rows.astype(np.float32))
    return hashlib.sha256(np.where(np.isnan(results), 1, results.view("<u4")).tobytes()).hexdigest()[:16]


def on_device(miniature: Miniature, runtime: Runtime, tuning: Tuning) -> GpuBackend:
    (spec, formats), pool = miniature, _native.ThreadPool(1)
    placement, tunings = Placement([Stage(runtime, range(len(spec.layers)), 0, 0)]), {runtime.info.name: tuning}
    stages = assemble(spec, miniature.tensors(), formats, placement, tunings, chosen_isa(), pool, lambda share: None)
    return GpuBackend(spec, stages, matrix_bytes(spec, formats))


def on_cpu(miniature: Miniature) -> NativeBackend:
    (spec, formats), loader, isa = miniature, WeightLoader(), chosen_isa()
    [model] = assembly.assemble(spec, miniature.tensors(), formats, loader)
    loader.fill(isa, 1, lambda share: None)
    return NativeBackend(spec, assembly.Runtime(model, isa, _native.ThreadPool(1)), matrix_bytes(spec, formats))


def logits_of(backend: SpecBackend) -> Floats:
    """Read a text that crosses a segment, score a tree beside a fork of it, keep one branch, and go on from there."""
    tokens, cache = (random_values("tokens", (270,), "u1") % backend.vocab_size).tolist(), backend.new_cache()

    def score(*inputs: ForwardInput) -> list[Floats]:
        outputs = zip(inputs, backend.forward(inputs), strict=True)
        return [cast(HostLogits, own.logits).row(row).copy() for given, own in outputs for row in range(len(given[3]))]

    rows = score(ForwardInput(cache, tokens[:261], range(-1, 260), range(0, 261, 4), 261))
    tree = ForwardInput(cache, tokens[261:268], [260, 261, 261, 262, 263, 263, 266], range(7))
    rows += score(tree, ForwardInput(cache.fork(), tokens[268:], [260, 261], [1]))
    cache.keep(267)
    return np.stack(rows + score(ForwardInput(cache, tokens[:1], [len(cache) - 1], [0])))

"""Run one case of test_oclgrind.py. Oclgrind interprets every thread, so the models and the texts are very small."""

import functools
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyopencl
from support import gpu
from support.family_configs import CONV, FULL, LINEAR, SLIDING
from support.family_models import write_family
from support.gguf_models import write_gguf
from support.native import load, make_input, score_together

from specrace.backends.gpu import runtime
from specrace.backends.gpu.variants import Tuning

SMALL = {"hidden_size": 24, "intermediate_size": 24, "vocab_size": 33, "num_hidden_layers": 1, "head_dim": 16}
SMALL |= {"num_attention_heads": 3, "num_key_value_heads": 1}
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": [FULL, FULL]}
FAMILIES = {
    "qwen3_5_moe_text": TWO_LAYERS
    | {"layer_types": [LINEAR, FULL], "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
    "gemma4_text": TWO_LAYERS
    | {
        "num_kv_shared_layers": 1,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 33,
        "global_head_dim": 32,
    },
    "lfm2_moe": TWO_LAYERS | {"layer_types": [CONV, CONV], "moe_intermediate_size": 8},
    "gpt_oss": {"layer_types": [SLIDING], "sliding_window": 3},
    "granite": {},
}


def rounds(backend, prompt):
    """Return the logits of a prompt, a batch with a tree, and a step after a fork and a kept branch."""
    cache, end = backend.new_cache(), len(prompt)
    score_together(backend, [make_input(cache, prompt, None, [], end - 1)])
    tree = make_input(cache, [1, 2, 3], [end - 1, end - 1, end + 1], [0, 2])
    rows = score_together(backend, [tree, make_input(backend.new_cache(), [4])])
    cache.keep(end + 2)
    ((logits, hidden),) = backend.forward([make_input(cache.fork(), [5])], taps=[0, backend.num_layers])
    return np.concatenate([*(part.ravel() for part in rows), logits.row(0), hidden.ravel()])


def long_cache(backend):
    """A cache of zeros reaches the kernel for early segments without a prompt that would take minutes."""
    return backend._runner.blank_cache(270)


def without_freeze(program):
    """Oclgrind cannot follow uninitialised values through LLVM's freeze, so each becomes a plain copy."""

    def convert(flag, code):
        command = ["clang", "-w", "-target", "spir64", "-emit-llvm", flag, "-x", "ir", "-", "-o", "-"]
        return subprocess.run([*command, "-Xclang", "-disable-llvm-passes"], input=code, stdout=-1, check=True).stdout

    text = re.sub(rb"= freeze (<.+?>|\S+) ([^,\n]+)", rb"= bitcast \1 \2 to \1", convert("-S", program.binaries[0]))
    return pyopencl.Program(program.context, program.devices, [convert("-c", text)]).build()


class Programs(dict):
    def __setitem__(self, key, program):
        super().__setitem__(key, without_freeze(program))


def allocate(device, num_bytes, is_zeroed=False, kept=[]):  # noqa: B006
    """Oclgrind loses track of a buffer once the host has written only its first byte, or if its address is reused."""
    kept.append(buffer := pyopencl.Buffer(device._context, pyopencl.mem_flags.READ_WRITE, num_bytes))
    if is_zeroed:
        device.write(buffer, np.zeros(num_bytes, np.uint8))
    return buffer


def main(folder, name, variant, threads, *edit):
    if edit:
        read = runtime._read
        assert edit[1] in read(edit[0])
        runtime._read = lambda file: read(file).replace(*edit[1:]) if file == edit[0] else read(file)
    device = gpu.require_device("opencl:0")
    device._programs, device.allocate = Programs(), functools.partial(allocate, device)
    prompt, weights = [6, 7], "q4" if name == "granite" else "stored"
    if name == "gguf":
        sizes = SMALL | {"hidden_size": 32, "head_dim": 32, "intermediate_size": 256, "num_attention_heads": 1}
        write_gguf(path := folder / "model.gguf", "Q5_1", types={"ffn_down": "Q6_K", "attn_v": "F16"}, **sizes)
    else:
        path = write_family(folder, name, "BF16", **SMALL | FAMILIES[name], max_position_embeddings=1024)
    backend = gpu.load(path, weights, Tuning.of(variant, int(threads)), "opencl:0")
    assert "Oclgrind" in backend.stages.stacks[0].gpu.runtime.info.label
    np.testing.assert_array_equal(rounds(backend, prompt), rounds(load(path, weights), prompt))
    if name == "granite":
        assert np.isfinite(score_together(backend, [make_input(long_cache(backend), [1, 2])])).all()
    if name == "gguf":
        layer = backend.head_ops("stored").output_layer
        assert np.isfinite(layer(layer.look_up([3, 32]), np.array([1], np.int32))).all()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), *sys.argv[1:])

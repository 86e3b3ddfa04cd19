"""The kernels' CUDA dialect gives the native back end's bits on a simulated driver, with and without tensor cores."""

import gc

import numpy as np
import pytest

pytest.importorskip("cuda.bindings")

from support import gpu, native
from support.family_models import write_family
from support.gguf_models import FACTORS, WHOLE_BLOCKS, write_gguf
from support.native import assert_same_bits, score, some_tokens
from support.simulated_cuda import simulated, variable
from test_known_bits import DENORMAL_LOGITS, denormal_case, digest

from specrace.backends.gpu.variants import VARIANTS, Tuning
from specrace.errors import OutOfMemoryError

WITH_TENSOR_CORES = [name for name, variant in VARIANTS.items() if variant.uses_tensor_cores]
DEVICES = "cuda:0", "cuda:1"  # These have different instructions for their tensor cores.


def logits(backend, num_tokens):
    """Score a prompt, and then a tree."""
    cache, last = backend.new_cache(), num_tokens - 1
    prompt = score(backend, cache, some_tokens(num_tokens))
    return np.concatenate([prompt, score(backend, cache, [3, 4, 5], [last, last, last + 1])])


def compare(path, weights, variant, device, num_tokens=19):
    before = variable("num_mmas").value
    found = logits(gpu.load(path, weights, Tuning.of(variant), device), num_tokens)
    assert_same_bits(found, logits(native.load(path, weights), num_tokens))
    assert (variable("num_mmas").value > before) == (variant in WITH_TENSOR_CORES)


@pytest.mark.parametrize(("turn", "dtype"), list(enumerate(FACTORS)))
@simulated
def test_each_quantised_format_on_tensor_cores(tmp_path, turn, dtype):
    """The devices take turns, so each meets every variant and every format."""
    write_gguf(tmp_path / "model.gguf", dtype, **WHOLE_BLOCKS)
    for index, variant in enumerate(WITH_TENSOR_CORES):
        compare(tmp_path / "model.gguf", "stored", variant, DEVICES[(turn + index) % 2])


@simulated
def test_every_variant_with_two_formats_and_more_than_one_tile_and_round(tmp_path):
    write_gguf(tmp_path / "model.gguf", "Q4_K", types={"attn_v": "Q6_K"}, **WHOLE_BLOCKS | {"intermediate_size": 1280})
    for name, variant in VARIANTS.items():
        compare(tmp_path / "model.gguf", "stored", name, "cuda:0", variant.tile_rows + 1)


@pytest.mark.parametrize(
    ("family", "weights", "variant"),
    [
        ("qwen3_5_moe_text", "q4", WITH_TENSOR_CORES[0]),
        ("lfm2_moe", "q4", WITH_TENSOR_CORES[0]),
        ("gemma4_e", "q8", WITH_TENSOR_CORES[-1]),
        ("gpt_oss", "stored", "relay 4x8"),
    ],
)
@simulated
def test_families_that_use_the_other_kernels(tmp_path, family, weights, variant):
    compare(write_family(tmp_path, family, "BF16"), weights, variant, "cuda:0")


@pytest.mark.parametrize(("where", "format"), DENORMAL_LOGITS)
@simulated
def test_denormals_give_the_known_logits(tmp_path, where, format):
    path, weights, text = denormal_case(tmp_path, where, format)
    backend = gpu.load(path, weights, Tuning.of(WITH_TENSOR_CORES[0]), "cuda:0")
    assert digest(native.score_text(backend, text)) == DENORMAL_LOGITS[where, format]


@simulated
def test_a_model_works_after_a_pass_that_ran_out_of_memory_and_frees_all_when_it_is_dropped(tmp_path):
    path = write_family(tmp_path, "granite", "BF16")
    backend = gpu.load(path, device="cuda:0")
    capacity, room = variable("capacity"), variable("capacity").value
    capacity.value = variable("used").value
    with pytest.raises(OutOfMemoryError, match="cuda:0"):
        logits(backend, 40)
    capacity.value = room
    assert_same_bits(logits(backend, 40), logits(native.load(path), 40))
    del backend
    gc.collect()
    assert [variable(name).value for name in ("used", "num_pinned", "num_graphs")] == [0, 0, 0]

"""A GGUF file gives the logits of the model that it was made from."""

import gguf
import numpy as np
import pytest
from support.engines import native_loader
from support.gguf_models import CONVERTED, FACTORS, WHOLE_BLOCKS, random_blocks, write_gguf
from support.native import ISAS, assert_same_bits, load, score, score_text, some_tokens
from support.tiny import write_model

from specrace import _native
from specrace.backends.native.head_ops import HostLinear
from specrace.backends.native.weights import EXACT_FORMATS
from specrace.checkpoints.gguf.gguf_checkpoint import GgufCheckpoint
from specrace.checkpoints.gguf.header import GgufTensor
from specrace.checkpoints.layout import Folder
from specrace.models.families import gguf_layouts

TEXT = some_tokens(40)
Q4_K_M = {"attn_v": "Q6_K", "ffn_down": "Q6_K", "attn_k": "Q5_0", "ffn_up": "Q8_0", "output.": "Q6_K"}
FAMILIES = {
    "llama": {"rope_theta": 500.0},
    "tied llama with biases": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3", "head_dim": 20},
}


def twins(folder, dtype, as_dtype="F32", *, gguf=(), **changes):
    """A GGUF file, and a safetensors model with the values that the gguf package reads from it."""
    values = write_gguf(folder / "model.gguf", dtype, **dict(gguf), **changes)
    twin = write_model(folder / "twin", dtype=as_dtype, edit=lambda tensors: tensors.update(values), **changes)
    return folder / "model.gguf", twin


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("dtype", ["F32", "F16", "BF16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_floats_give_the_bits_of_the_safetensors_model(tmp_path, family, dtype):
    file, twin = twins(tmp_path, dtype, dtype, **FAMILIES[family])
    assert_same_bits(score_text(load(file), TEXT), score_text(load(twin), TEXT))


@pytest.mark.parametrize("biased", [["q_proj", "k_proj", "v_proj"], ["k_proj"], ["o_proj", "down_proj"]], ids=str)
def test_a_file_may_have_any_of_the_biases(tmp_path, biased):
    def is_left_out(name):
        return name.endswith("bias") and name.split(".")[-2] not in biased

    both = {"attention_bias": True, "mlp_bias": True}
    values = write_gguf(tmp_path / "model.gguf", without=is_left_out, **both)
    values = {name: 0 * each if is_left_out(name) else each for name, each in values.items()}
    twin = write_model(tmp_path / "twin", dtype="F32", edit=lambda tensors: tensors.update(values), **both)
    assert_same_bits(score_text(load(tmp_path / "model.gguf"), TEXT), score_text(load(twin), TEXT))


def test_a_bias_of_the_output_layer_is_added_to_the_logits(tmp_path):
    bias = np.arange(64) / 8
    file, twin = twins(tmp_path, "F32", gguf={"extra": {"output.bias": bias}})
    np.testing.assert_allclose(score_text(load(file), TEXT), score_text(load(twin), TEXT) + bias, atol=1e-5)


def test_a_sliding_window_in_a_llama_file_is_mistrals(tmp_path):
    values = write_gguf(tmp_path / "model.gguf", metadata={"llama.attention.sliding_window": 8})
    mistral = {"model_type": "mistral", "sliding_window": 8}
    twin = write_model(tmp_path / "twin", dtype="F32", edit=lambda tensors: tensors.update(values), **mistral)
    assert_same_bits(score_text(load(tmp_path / "model.gguf"), TEXT), score_text(load(twin), TEXT))


def test_heads_that_straddle_the_slices_of_a_matrix_are_put_back(tmp_path, monkeypatch):
    monkeypatch.setattr("specrace.backends.native.weights._SLICE_WEIGHTS", 1)
    file, twin = twins(tmp_path, "F32", head_dim=20)
    assert_same_bits(score_text(load(file), TEXT), score_text(load(twin), TEXT))


@pytest.mark.parametrize(
    ("stated", "scaling"),
    [
        ({"type": "linear", "factor": 4.0}, {"rope_type": "linear", "factor": 4.0}),
        ({"factor": 4.0}, {"rope_type": "linear", "factor": 4.0}),
        ({"type": "none", "factor": 4.0}, None),
        (
            {"type": "yarn", "factor": 4.0, "original_context_length": 128},
            {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
        ),
    ],
)
def test_rope_scaling_is_read_from_the_metadata(tmp_path, stated, scaling):
    metadata = {f"llama.rope.scaling.{key}": value for key, value in stated.items()}
    file, twin = twins(tmp_path, "F32", gguf={"metadata": metadata}, rope_scaling=scaling)
    assert_same_bits(score_text(load(file), TEXT), score_text(load(twin), TEXT))


def test_llama_3s_scaling_is_read_from_its_tensor(tmp_path):
    scaling = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    turns = 512 * 10000 ** -(np.arange(6) / 6) / (2 * np.pi)
    kept = np.clip((turns - 1) / 3, 0, 1)
    extra = {"rope_freqs.weight": 1 / (kept + (1 - kept) / 8)}
    file, twin = twins(tmp_path, "F32", gguf={"extra": extra}, rope_scaling=scaling)
    assert relative_error(score_text(load(file), TEXT), score_text(load(twin), TEXT)) < 1e-5


def multiply(tensor, inputs, isa):
    """Whole numbers up to 127 times a tensor, through a decoder whose layer adds nothing and whose norm is exact."""
    width = tensor.shape[1]

    def matrix(values):
        result = _native.Matrix(_native.Arena(), _native.Format.f32, *values.shape, [])
        result.fill(isa, 0, _native.Format.f32, values.astype(np.float32))
        return result

    head = _native.Matrix(_native.Arena(), EXACT_FORMATS[tensor.dtype], *tensor.shape, [])
    head.fill_quantized(0, *tensor.read_quantized(0, tensor.shape[0]))
    narrowing, widening = matrix(np.zeros((2, width))), matrix(np.zeros((width, 2)))
    norm, no_norm = _native.RmsNorm([1] * width, 0), _native.RmsNorm([], 0)
    attention = _native.Attention(*[narrowing] * 3, widening, no_norm, no_norm, _native.Rope([1], 1), 2, 1, 1)
    half = _native.FeedForward(norm, _native.Mlp(narrowing, narrowing, widening), _native.RmsNorm([], 0), 1)
    layer = _native.Layer(norm, attention, half)
    model = _native.Model(matrix(inputs), [layer], norm, head)
    decoder, rows = _native.Decoder(model, isa, _native.ThreadPool(1)), range(len(inputs))
    logits = np.empty((len(inputs), decoder.logits_stride), np.float32)
    decoder.forward([(decoder.new_cache(), rows, [row - 1 for row in rows], rows, 0)], logits.reshape(-1))
    return logits[:, : tensor.shape[0]] * np.sqrt(np.mean(inputs**2.0, axis=1, keepdims=True))


@pytest.fixture(scope="module", params=FACTORS)
def quantised(request, tmp_path_factory):
    return twins(tmp_path_factory.mktemp("model"), request.param, **WHOLE_BLOCKS)


@pytest.mark.parametrize("isa", ISAS)
def test_products_use_the_value_of_every_weight(quantised, isa):
    tensor = GgufCheckpoint(quantised[0], gguf_layouts()).tensors()["blk.0.ffn_down.weight"]
    values = tensor.read_floats()
    np.testing.assert_allclose(multiply(tensor, np.eye(512), isa), values.T, rtol=1e-5, atol=1e-7)
    extremes = np.array([[127] * 512, [-127] * 512, [127, -127] * 256])  # these would overflow a short sum
    np.testing.assert_allclose(multiply(tensor, extremes, isa), extremes @ values.T, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("isa", ISAS)
def test_mxfp4_scales_have_their_whole_range_but_for_denormals(tmp_path, isa):
    blocks = random_blocks("MXFP4", (240, 32), "range")
    blocks[:, 0] = [0, 1, *range(7, 245)]  # Beyond these, the product with the input leaves the range of floats.
    blocks.tofile(tmp_path / "blocks")
    tensor = GgufTensor("weight", "MXFP4", (240, 32), tmp_path / "blocks", 0, Folder.listed("", tmp_path))
    found, values = multiply(tensor, np.eye(32), isa).T, tensor.read_floats()
    np.testing.assert_allclose(found[2:], values[2:], rtol=1e-6)
    assert 0 < np.abs(values[:2]).max() < 1e-37 and not found[:2].any()


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("dtype", FACTORS)
def test_embeddings_keep_every_bit(tmp_path, dtype, isa):
    sizes = WHOLE_BLOCKS | {"intermediate_size": 8, "head_dim": 2}
    file, twin = twins(tmp_path, "F32", gguf={"types": {"token_embd": dtype}}, **sizes)
    assert_same_bits(score_text(load(file, isa=isa), range(77)), score_text(load(twin), range(77)))


def test_quantised_logits_differ_only_by_the_rounding_of_activations(quantised):
    found, expected = (score_text(load(model), TEXT) for model in quantised)
    assert relative_error(found, expected) < 0.05


@pytest.mark.parametrize("isa", ISAS)
def test_quantised_rows_have_the_same_bits_in_any_company(quantised, isa):
    alone, backend = load(quantised[0]), load(quantised[0], isa=isa, threads=2)
    text, cache = some_tokens(105), alone.new_cache()
    expected = np.concatenate([score(alone, cache, [token]) for token in text])
    cache = backend.new_cache()
    found = [score(backend, cache, text[len(cache) : len(cache) + size]) for size in range(1, 15)]
    assert_same_bits(np.concatenate(found), expected)


def test_memory_stays_near_the_size_of_the_file_and_is_known_before_loading(quantised):
    matrices = [tensor for tensor in gguf.GGUFReader(quantised[0]).tensors if len(tensor.shape) == 2]
    dtype, num_bytes = matrices[0].tensor_type.name, load(quantised[0]).weight_bytes
    limit = 1.25 if dtype == "IQ3_S" else 1.5 if dtype.startswith(("IQ2", "IQ3")) else 1.2
    assert 1 <= num_bytes / sum(tensor.n_bytes for tensor in matrices) < limit
    assert list(native_loader(quantised[0], "stored").memory().values()) == [num_bytes]


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("dtype", [dtype for dtype in FACTORS if dtype.startswith(("IQ2", "IQ3"))])
def test_every_grid_point_and_every_factor_keeps_its_value(tmp_path, dtype, isa):
    """The blocks have every 13th finite fp16 as their factor, and enough indices to reach all of the largest grid."""
    factors = np.arange(0, 2**16, 13, dtype="<u2")
    factors = factors[np.isfinite(factors.view("<f2"))]
    blocks = random_blocks(dtype, (len(factors), 256), "all")
    blocks[:, :2] = factors[:, None].view(np.uint8)
    blocks.tofile(tmp_path / "blocks")
    tensor = GgufTensor("weight", dtype, (len(blocks), 256), tmp_path / "blocks", 0, Folder.listed("", tmp_path))
    matrix = _native.Matrix(_native.Arena(), EXACT_FORMATS[dtype], *tensor.shape, [])
    matrix.fill_quantized(0, *tensor.read_quantized(0, len(blocks)))
    found = HostLinear(matrix, _native.RowOperations(isa, _native.ThreadPool(1), 32)).look_up(range(len(blocks)))
    assert_same_bits(found, gguf.dequantize(blocks, gguf.GGMLQuantizationType[dtype]))


@pytest.mark.parametrize("weights", ["stored", "q4"])
@pytest.mark.parametrize("dtype", CONVERTED)
def test_a_small_part_in_a_type_without_kernels_is_converted(tmp_path, dtype, weights):
    types = {"attn_k": dtype, "token_embd": dtype}
    values = write_gguf(file := tmp_path / "model.gguf", types=types, **WHOLE_BLOCKS)
    twin = write_model(tmp_path / "twin", dtype="F32", edit=lambda tensors: tensors.update(values), **WHOLE_BLOCKS)
    if weights == "stored":  # Only those two matrices are in q8_0.
        num_converted = values["model.embed_tokens.weight"].size + values["model.layers.0.self_attn.k_proj.weight"].size
        assert load(twin).weight_bytes - load(file).weight_bytes == num_converted * (32 - 8.5) / 8
        weights = "q8"
    assert_same_bits(score_text(load(file, weights), TEXT), score_text(load(twin, weights), TEXT))


@pytest.mark.parametrize("types", [Q4_K_M, {"attn_k": "F16", "ffn_up": "BF16", "ffn_down": "BF16"}], ids=str)
def test_matrices_that_share_inputs_may_differ_in_type(tmp_path, types):
    file, twin = twins(tmp_path, "Q4_K", gguf={"types": types}, **WHOLE_BLOCKS)
    assert relative_error(score_text(load(file), TEXT), score_text(load(twin), TEXT)) < 0.05


@pytest.mark.parametrize(("dtype", "weights"), [("Q8_0", "q8"), ("Q6_K", "q8"), ("Q4_K", "q4"), ("Q2_K", "q4")])
def test_weights_are_not_quantised_again_to_no_gain(tmp_path, dtype, weights):
    write_gguf(file := tmp_path / "model.gguf", dtype, **WHOLE_BLOCKS)
    assert native_loader(file, weights).memory() == native_loader(file, "stored").memory()
    assert_same_bits(score_text(load(file, weights), TEXT), score_text(load(file), TEXT))


@pytest.mark.parametrize(("dtype", "weights"), [("BF16", "q8"), ("Q8_0", "q4"), ("Q6_K", "q4")])
def test_larger_weights_are_quantised_as_their_values_would_be(tmp_path, dtype, weights):
    file, twin = twins(tmp_path, dtype, gguf={"types": {"token_embd": "F32", "output.": "F32"}}, **WHOLE_BLOCKS)
    assert_same_bits(score_text(load(file, weights), TEXT), score_text(load(twin, weights), TEXT))

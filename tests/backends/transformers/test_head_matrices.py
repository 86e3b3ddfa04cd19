"""The embedding and the output layer that a target lends to its heads, however it holds them."""

import numpy as np
import pytest
import torch
from accelerate import cpu_offload, dispatch_model
from support.families import random_prompt, tiny_model

from specrace import Engine
from specrace.backends.base import ForwardInput
from specrace.backends.head_ops import head_ops_of
from specrace.engine.api import core_of

TOKENS = [3, 69, 3, 0]


def backend_of(model):
    return core_of(Engine(model, "none")).target.backend


def offload(model):
    cpu_offload(model, torch.device("cpu"))


def wrap(model):
    """Like an adapter's or a quantised layer, the wrappers have no weights to read."""
    model.lm_head = torch.nn.Sequential(model.lm_head)
    model.set_input_embeddings(torch.nn.Sequential(model.get_input_embeddings()))


@pytest.mark.parametrize("change", [lambda model: None, offload, wrap])
def test_they_are_the_targets_own_without_its_scales(change):
    model, rows = tiny_model("gemma3", vocab_size=70), torch.randn(3, 32)
    embedding, output = model.get_input_embeddings().weight.detach().clone(), model.lm_head.weight.detach().clone()
    change(model)
    ops = head_ops_of(backend_of(model), "q8")
    torch.testing.assert_close(ops.embedding.look_up(TOKENS), embedding[TOKENS])
    torch.testing.assert_close(ops.output_layer.look_up(TOKENS), output[TOKENS])
    scores = rows @ output.T
    torch.testing.assert_close(ops.output_layer(rows, None, 3, 2), 2 * torch.tanh(1.5 * scores))
    for panels in [0], [0, 2], [1, 2], [0, 1, 2]:
        is_wanted = np.isin(np.arange(70) // 32, panels)
        torch.testing.assert_close(ops.output_layer(rows, np.array(panels, np.int32)), scores[:, is_wanted])


def test_they_are_not_copied():
    ops = head_ops_of(backend_of(model := tiny_model("llama")), "q8")
    model.get_input_embeddings().weight.data[5] = model.lm_head.weight.data[5] = 7
    assert ops.embedding.look_up([5]).tolist() == ops.output_layer.look_up([5]).tolist() == [[7] * 32]
    assert ops.weight_bytes == 0


@pytest.mark.parametrize("family", ["llama", "phi3-longrope", "qwen3.5", "gpt2"])
def test_the_last_tap_is_what_the_output_layer_reads(family):
    backend = backend_of(tiny_model(family))
    chain = ForwardInput(backend.new_cache(), random_prompt(20), range(-1, 19), [3, 19])
    ((logits, hidden),) = backend.forward([chain], taps=[backend.num_layers])
    scores = head_ops_of(backend, "q8").output_layer(hidden[[3, 19], 0])
    np.testing.assert_allclose(scores, [logits.row(0), logits.row(1)], rtol=0, atol=1e-5)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two CUDA devices")
def test_an_output_layer_on_another_gpu_answers_on_the_heads():
    expected = (model := tiny_model("llama")).lm_head(rows := torch.randn(2, 32)).detach()
    ops = head_ops_of(backend_of(dispatch_model(model, {"model": 0, "lm_head": 1})), "q8")
    torch.testing.assert_close(ops.output_layer(rows.to("cuda:0")), expected.to("cuda:0"))

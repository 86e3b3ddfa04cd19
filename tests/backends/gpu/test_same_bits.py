"""Trees, batches, forks and rollbacks give the CPU's logits and hidden states, however a model is split."""

import itertools

import numpy as np
import pytest
from support import gpu
from support.family_configs import FULL, SLIDING
from support.family_gguf import MIXED, write_family_gguf
from support.family_models import FAMILY_CONFIGS, family_tensors, write_family
from support.gguf_models import write_gguf
from support.native import assert_same_bits, load, make_input, score, score_text, score_together, some_tokens
from support.random_trees import random_batches
from support.tiny import write_model

from specrace.backends.gpu import runner
from specrace.backends.gpu.runtime import Launch
from specrace.backends.gpu.variants import PLAIN, Tuning

TWO_DEVICES = "opencl:0,opencl:1"


def assert_as_on_the_cpu(backend, cpu, seed, num_batches=12):
    taps = [cpu.num_layers, 0, *range(cpu.num_layers)]
    assert (backend.cache_size[:3], backend.weight_bytes) == (cpu.cache_size[:3], cpu.weight_bytes)
    pairs = zip(random_batches(backend, seed), random_batches(cpu, seed), strict=True)
    for index, ((inputs, _), (cpu_inputs, _)) in enumerate(itertools.islice(pairs, num_batches)):
        own_taps = taps if index % 2 else []
        outputs = zip(backend.forward(inputs, taps=own_taps), cpu.forward(cpu_inputs, taps=own_taps), strict=True)
        for given, cpu_given, (found, expected) in zip(inputs, cpu_inputs, outputs, strict=True):
            assert (len(given.cache), given.cache.min_slots) == (len(cpu_given.cache), cpu_given.cache.min_slots)
            for row in range(len(given.logits_indices)):
                assert_same_bits(found.logits.row(row), expected.logits.row(row))
            if own_taps:
                assert_same_bits(found.hidden, expected.hidden)


@pytest.fixture(autouse=True)
def uncompressed(monkeypatch):
    monkeypatch.setenv("SPECRACE_COMPRESS", "0")  # The sizes of the weights are compared too.


@pytest.mark.parametrize(("dtype", "weights"), [("F32", "stored"), ("BF16", "stored"), ("BF16", "q4")])
@pytest.mark.parametrize("name", FAMILY_CONFIGS)
def test_each_family(tmp_path, name, dtype, weights):
    """Only f32 shows a fault in the last bit of any kernel, as the other formats round their inputs."""
    path = write_family(tmp_path, name, dtype)
    assert_as_on_the_cpu(gpu.load(path, weights), load(path, weights), name + weights)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4_moe"])
def test_types_that_differ_among_matrices_with_the_same_inputs(tmp_path, name):
    write_family_gguf(path := tmp_path / "model.gguf", name, "Q4_K", MIXED, whole_blocks=True)
    assert_as_on_the_cpu(gpu.load(path), load(path), name, 6)


@pytest.mark.parametrize(
    ("name", "placement"),
    [
        ("granite", gpu.split(1, 2)),
        ("phi3_longrope", gpu.split(1, 2)),
        ("gemma3_text", gpu.split(2, 5, has_host_output=True)),
        ("gemma4_e", gpu.split(0, 1)),
        ("gemma4_moe", gpu.split(0, 2, host_experts=[0, 3])),
        ("qwen3_5_moe", gpu.split(1, 3, host_experts=[1, 2, 3])),
        ("lfm2_moe", gpu.split(1, 3, host_experts=[2])),
        ("granitemoeshared", gpu.split(1, 2, host_experts=[2])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_split_over_two_devices_and_the_cpu(tmp_path, name, placement):
    has_few_layers = FAMILY_CONFIGS[name].get("num_hidden_layers", 4) < 3
    path = write_family(tmp_path, name, "BF16", **({"num_hidden_layers": 3} if has_few_layers else {}))
    backend = gpu.load(path, device=TWO_DEVICES, placement=placement)
    assert [stack.gpu.runtime.info.name for stack in backend.stages.stacks] == TWO_DEVICES.split(",")
    assert_as_on_the_cpu(backend, load(path), name)


@pytest.mark.parametrize("tuning", [gpu.USUAL, Tuning.of(PLAIN)], ids=["side by side", "in turn"])
def test_trees_far_into_a_text_and_across_the_end_of_a_segment(tmp_path, tuning):
    layers = {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL], "sliding_window": 600}
    path = write_family(tmp_path, "gpt_oss", "BF16", max_position_embeddings=2048, head_dim=32, **layers)
    text, results = some_tokens(1100), []
    for backend in gpu.load(path, tuning=tuning), load(path):
        cache, other = backend.new_cache(), backend.new_cache()
        score_together(backend, [make_input(cache, text[:1021], None, [], 1000), make_input(other, text[:9], None, [])])
        tree = make_input(cache, text[:8], [1020, 1021, 1021, 1023, 1022, 1024, 1026, 1027])
        rows = score_together(backend, [make_input(other, text[:2]), tree])
        cache.keep(1028)
        results.append(np.concatenate([*rows, score(backend, cache, text[:1]), score(backend, cache, text[:70])]))
    assert_same_bits(*results)


def test_a_nan_in_a_sigmoid_score_is_not_hidden_by_choosing_other_experts(tmp_path):
    tensors = family_tensors(FAMILY_CONFIGS["lfm2_moe"])
    tensors["model.layers.3.feed_forward.gate.weight"][5, 0] = np.nan
    assert np.isnan(score_text(gpu.load(write_family(tmp_path, "lfm2_moe", tensors=tensors)), some_tokens(3))).all()


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4_moe", "gpt_oss", "lfm2_moe"])
def test_a_nan_in_a_rejected_branch_harms_no_other_row(tmp_path, name):
    tensors, poison, text = family_tensors(FAMILY_CONFIGS[name]), 70, some_tokens(9)
    tensors["model.embed_tokens.weight"][poison, 0] = np.nan
    backend = gpu.load(write_family(tmp_path, name, tensors=tensors))
    expected, cache = score_text(load(tmp_path), text)[:, :poison], backend.new_cache()
    score(backend, cache, text[:5])
    tree = score(backend, cache, [poison, text[5], 5, text[6], poison], [4, 4, 5, 6, 8])[:, :poison]
    assert np.isnan(tree[[0, 2, 4]]).all()
    assert_same_bits(tree[[1, 3]], expected[5:7])
    cache.keep(8)
    assert_same_bits(score(backend, cache, text[7:])[:, :poison], expected[7:])


def test_the_router_breaks_ties_as_the_cpu_does(tmp_path):
    tensors, text = family_tensors(FAMILY_CONFIGS["mixtral"]), some_tokens(9)
    for name, values in tensors.items():
        if name.endswith("moe.gate.weight"):
            values[1:] = values[0]
    path = write_family(tmp_path, "mixtral", tensors=tensors)
    assert_same_bits(score_text(gpu.load(path), text), score_text(load(path), text))


@pytest.mark.parametrize("has_host_output", [False, True])
def test_some_panels_of_the_output_layer(tmp_path, has_host_output):
    path, panels = write_model(tmp_path, vocab_size=150), np.array([1, 4, 9], np.int32)
    rows = []
    for backend in gpu.load(path, placement=gpu.split(0, has_host_output=has_host_output)), load(path):
        inputs = [make_input(backend.new_cache(), [1, 2, 3], None, [0, 2]), make_input(backend.new_cache(), [4])]
        (first, _), (second, _) = backend.forward_panels(inputs, 150, panels)
        rows.append(np.array([first.row(0), first.row(1), second.row(0)]))
    assert_same_bits(*rows)
    assert np.isfinite(rows[0]).sum() == 3 * (32 + 22)


def test_of_many_rows_of_logits_only_those_that_are_used_are_copied(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "_EAGER_BYTES", 0)
    backend, text, runtime = gpu.load(write_model(tmp_path)), some_tokens(12), gpu.require_device()
    expected, reads, read = score_text(load(tmp_path), text), [], runtime.read
    monkeypatch.setattr(runtime, "read", lambda buffer, *rest: (reads.append(rest[0].size), read(buffer, *rest)))
    (short, _), (logits, _) = backend.forward([make_input(backend.new_cache(), own) for own in (text[:2], text)], 60)
    found = [short.row(0), logits.row(0), logits.row(7), logits.from_row(5).row(2), logits.from_row(5).row(4)]
    assert_same_bits(np.array(found), expected[[0, 0, 7, 7, 9], :60])
    assert reads == [64] * 4
    assert_same_bits(logits.reindexed(np.array([5, 3])).row(11), expected[11, [5, 3]])


@pytest.mark.parametrize(("num_old_tokens", "num_rows"), [(0, 200), (10, 1), (600, 1), (600, 16)])
def test_a_layer_takes_eight_launches_and_a_pass_one_wait(tmp_path, monkeypatch, num_old_tokens, num_rows):
    """The model has the blocks and the types of a Llama 3 at Q4_K_M, in which the values have a type of their own."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "num_key_value_heads": 2}
    types = {"attn_v": "Q6_K", "ffn_down": "Q6_K"}
    write_gguf(tmp_path / "m.gguf", "Q4_K", types=types, num_hidden_layers=3, max_position_embeddings=1024, **sizes)
    backend, runtime = gpu.load(tmp_path / "m.gguf"), gpu.require_device()
    cache, (stack,) = backend.new_cache(), backend.stages.stacks
    for count in filter(None, [num_old_tokens, num_rows]):
        score(backend, cache, some_tokens(count))
    cache.trim(num_old_tokens)
    calls, recording, wait = [], stack.recording, runtime.wait
    monkeypatch.setattr(stack, "recording", lambda *key: calls.append(recording(*key)) or calls[-1])
    monkeypatch.setattr(runtime, "wait", lambda: calls.append(wait()))
    score(backend, cache, some_tokens(num_rows))
    replayed, *waits = calls
    assert all(isinstance(step, Launch) for step in replayed.steps)
    assert (len(replayed.steps), len(waits)) == (8 * 3 + 2, 1)  # The final norm and the output layer are two more.

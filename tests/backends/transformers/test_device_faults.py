"""What goes wrong on real devices, acted out on a CPU: layers on several devices, cuDNN, and running out of memory."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from support.families import greedy_tokens, random_prompt, tiny_model
from support.tiny import write_model
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM

from specrace import Engine, SamplingParams, SpecraceError
from specrace.backends.transformers.device_logits import DeviceSampler
from specrace.engine.api import core_of
from specrace.errors import OutOfMemoryError

PROMPTS = [random_prompt(length, seed=length) for length in (5, 8, 20)]
GREEDY = SamplingParams(temperature=0, max_tokens=12, trace=True)
# The beginnings of the messages that torch's allocators give.
OUT_OF_MEMORY = {
    "cuda": (torch.OutOfMemoryError, "CUDA out of memory. Tried to allocate 2.00 GiB."),
    "cuda driver": (RuntimeError, "CUDA error: out of memory"),
    "cublas": (RuntimeError, "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    "mps": (RuntimeError, "MPS backend out of memory (MPS allocated: 9.00 GiB"),
    "mps buffer": (RuntimeError, "Invalid buffer size: 20.00 GiB"),
    "python": (MemoryError, ""),
}


def run_out_of_memory(kind):
    if kind == "cpu":
        torch.empty(2**60, dtype=torch.uint8)  # which no machine can address
    error_type, message = OUT_OF_MEMORY[kind]
    raise error_type(message)


def assert_verifies_trees(engine, expected):
    dones = engine.generate_many(PROMPTS, GREEDY)
    assert [done.token_ids for done in dones] == expected
    assert [done.trace[0].parents for done in dones] == [[0, 0, 0, 0]] * 3


@pytest.mark.parametrize("family", ["llama", "gemma4", "gpt2"])
def test_a_model_whose_last_layer_is_on_another_device_takes_trees(family):
    """accelerate moves every argument to the first device. Here "meta" is that, for those that go to the last layer."""
    model = tiny_model(family)
    expected = [greedy_tokens(model, prompt, 12) for prompt in PROMPTS]
    for_the_layers = ["input_ids", "position_ids", "attention_mask", "cache"]  # which have hooks that move them on
    add_hook_to_module(model, AlignDevicesHook("meta", skip_keys=for_the_layers))
    assert_verifies_trees(Engine(model, tiny_model(family, blur=0.01), tree="batch:3"), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two CUDA devices")
def test_a_model_on_two_gpus_takes_trees(tmp_path):
    model = tiny_model("llama")
    model.save_pretrained(tmp_path)
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], 0)
    places |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], 1)
    spread = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=places)
    engine = Engine(spread, tiny_model("llama", blur=0.01).cuda(), tree="batch:3")
    assert_verifies_trees(engine, [greedy_tokens(model, prompt, 12) for prompt in PROMPTS])


def test_a_fallback_to_chains_is_a_warning_with_its_cause(caplog):
    def refusing_masks(_, args, kwargs):
        if kwargs.get("attention_mask") is not None:
            raise KeyError("cuda:1")

    model = tiny_model("llama")
    model.register_forward_pre_hook(refusing_masks, with_kwargs=True)
    with caplog.at_level(logging.DEBUG, "specrace"):
        engine = Engine(model, "lookup")
    warnings = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert warnings == ["Running LlamaForCausalLM without draft trees: KeyError: 'cuda:1'"]
    assert "in refusing_masks" in caplog.text  # the traceback
    assert engine.generate(PROMPTS[0], GREEDY).token_ids == greedy_tokens(tiny_model("llama"), PROMPTS[0], 12)


def test_a_fallback_to_no_cache_is_a_warning_with_its_cause(caplog):
    def refusing_caches(_, args, kwargs):
        if kwargs["use_cache"]:
            raise ValueError("no cache here")

    model = tiny_model("llama")
    model.register_forward_pre_hook(refusing_caches, with_kwargs=True)
    with caplog.at_level(logging.WARNING, "specrace"):
        engine = Engine(model, "none")
    assert "without a cache" in caplog.messages[-1] and caplog.messages[-1].endswith("ValueError: no cache here")
    assert "cannot be rolled back (ValueError: no cache here)" in engine.generate(PROMPTS[0], GREEDY).stats.plan


def test_a_limit_of_the_architecture_is_only_a_notice(caplog):
    with caplog.at_level(logging.INFO, "specrace"):
        Engine(tiny_model("bloom"), "lookup")
    notice = "Running BloomForCausalLM without draft trees: it takes no positions"
    assert caplog.record_tuples == [("specrace", logging.INFO, notice)]


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_cudnn_attention_is_off_during_our_calls_only(family):
    model, states = tiny_model(family), set()
    model.register_forward_hook(lambda *_: states.add(torch.backends.cuda.cudnn_sdp_enabled()))
    Engine(model, "lookup").generate(PROMPTS[0], GREEDY)
    assert states == {False} and torch.backends.cuda.cudnn_sdp_enabled()
    with sdpa_kernel([SDPBackend.MATH]):
        Engine(model, "lookup").generate(PROMPTS[0], GREEDY)
        assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_a_caller_who_needs_cudnn_attention_keeps_it():
    model, states = tiny_model("bloom"), set()
    model.register_forward_hook(lambda *_: states.add(torch.backends.cuda.cudnn_sdp_enabled()))
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION]):
        Engine(model, "none").generate(PROMPTS[0], GREEDY)
    assert states == {True}


def test_calls_that_overlap_on_two_threads_leave_cudnn_attention_as_it_was():
    """The first call to begin is also the first to end."""
    models, states = [tiny_model("llama"), tiny_model("llama")], []
    first, second = (Engine(model, "none") for model in models)
    first_began, second_began = threading.Event(), threading.Event()
    one_token = SamplingParams(temperature=0, max_tokens=1)

    def in_first(*_):
        first_began.set()
        assert second_began.wait(60)

    def in_second(*_):
        second_began.set()
        first_call.result()
        states.append(torch.backends.cuda.cudnn_sdp_enabled())

    models[0].register_forward_hook(in_first)
    models[1].register_forward_hook(in_second)
    with ThreadPoolExecutor() as executor:
        first_call = executor.submit(first.generate, PROMPTS[0], one_token)
        assert first_began.wait(60)
        second.generate(PROMPTS[0], one_token)
    assert states == [False] and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
def test_a_gpu_runs_no_cudnn_attention():
    engine = Engine(tiny_model("llama", head_dim=64).to("cuda", torch.float16), "lookup")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        engine.generate(PROMPTS[2], GREEDY)
    attention = {event.name for event in profile.events() if "scaled_dot_product" in event.name}
    assert attention and not any("cudnn" in name for name in attention)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
def test_a_gpu_has_finished_a_call_before_its_time_is_taken(monkeypatch):
    model, was_idle = tiny_model("llama").cuda(), []
    engine = Engine(model, "none")
    model.register_forward_hook(lambda *_: torch.cuda._sleep(10**8))
    backend = core_of(engine).target.backend
    forward = backend.forward

    def noting(*arguments, **options):
        logits = forward(*arguments, **options)
        was_idle.append(torch.cuda.current_stream().query())
        return logits

    monkeypatch.setattr(backend, "forward", noting)
    engine.generate(PROMPTS[0], GREEDY)
    assert was_idle == [True] * 12


@pytest.mark.parametrize("kind", [*OUT_OF_MEMORY, "cpu"])
def test_running_out_of_memory_in_a_reply_is_named_and_loses_nothing(kind):
    model = tiny_model("llama")
    engine = Engine(model, tiny_model("llama", blur=0.01), tree="batch:3")
    stream = engine.stream(PROMPTS[0], GREEDY)
    next(stream)
    failing = model.model.layers[0].register_forward_hook(lambda *_: run_out_of_memory(kind))
    with pytest.raises(OutOfMemoryError, match="out of memory; use a shorter text"):
        list(stream)
    failing.remove()
    assert_verifies_trees(engine, [greedy_tokens(model, prompt, 12) for prompt in PROMPTS])


def test_running_out_of_memory_while_sampling_is_named(monkeypatch):
    sampler = DeviceSampler(torch.device("cpu"), compile=False)
    monkeypatch.setattr("specrace.backends.transformers.torch_backend.sampler_for", lambda *_, **__: sampler.logits)
    monkeypatch.setattr(sampler, "truncated", lambda *_: run_out_of_memory("mps"))
    with pytest.raises(OutOfMemoryError):
        Engine(tiny_model("llama"), "none").generate(PROMPTS[0], SamplingParams(temperature=1, top_k=5))


@pytest.mark.parametrize("num_good_calls", [0, 1])
def test_running_out_of_memory_in_a_trial_is_not_taken_for_a_limit_of_the_model(num_good_calls):
    model, calls = tiny_model("llama"), []

    def failing_once(*_):
        calls.append(None)
        if len(calls) == num_good_calls + 1:
            run_out_of_memory("mps")

    model.register_forward_hook(failing_once)
    with pytest.raises(OutOfMemoryError, match="use a smaller model"):
        Engine(model, "none")


def test_running_out_of_memory_while_loading_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *_, **__: run_out_of_memory("mps"))
    with pytest.raises(SpecraceError, match=r"^out of memory while loading"):
        Engine(write_model(tmp_path / "model"), "none", backend="transformers")


def test_other_errors_are_not_taken_for_a_lack_of_memory():
    model = tiny_model("llama")
    engine = Engine(model, "none")
    model.register_forward_hook(lambda *_: torch.ones(2) + torch.ones(3))
    with pytest.raises(RuntimeError, match="must match the size"):
        engine.generate(PROMPTS[0], GREEDY)

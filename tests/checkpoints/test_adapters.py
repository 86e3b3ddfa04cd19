"""A LoRA adapter gives the model that merging it by hand gives, or is refused by name."""

import json
import shutil

import numpy as np
import pytest
from support.adapters import Q_PROJ, factors, lora_tensors, write_adapter
from support.tiny import CONFIG, LETTERS, random_tensors, random_values, write_model, write_tokenizer

from specrace import Engine, SamplingParams, SpecraceError

PROMPT = list(range(1, 64, 3))
CHAT = [{"role": "user", "content": "hello"}]
DOWN_PROJ, EMBEDDING = "model.layers.1.mlp.down_proj", "model.embed_tokens"
TIED = {"tie_word_embeddings": True}


def logprobs(model, backend="native", prompt=PROMPT, **options):
    engine = Engine(model, "none", backend=backend, threads=1, **options)
    completion = engine.generate(prompt, SamplingParams(max_tokens=1, prompt_logprobs=True))
    return np.array([each.logprob for each in completion.prompt_logprobs])


def delta(module, scale, rank=2, shape=None):
    a, b = factors(module, rank, shape)
    return scale * b.astype(float) @ a


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("base"), dtype="F32")


WEIGHTS = random_tensors(CONFIG)
Q, DOWN, ROWS = (WEIGHTS[f"{module}.weight"] for module in (Q_PROJ, DOWN_PROJ, EMBEDDING))
LENGTHS, NEW_ROWS = 1.5 + 0.2 * random_values((48,), "lengths"), random_values((70, 48), "rows") / 4
MERGED_Q = Q + delta(Q_PROJ, 2)
EMBEDDING_A, EMBEDDING_B = factors(EMBEDDING, shape=(48, 64))
EMBEDDING_LORA = {f"{EMBEDDING}.lora_embedding_A": EMBEDDING_A, f"{EMBEDDING}.lora_embedding_B": EMBEDDING_B}
# By name: the adapter's settings, its tensors, the merged model's changed tensors, and the base's config.
CASES = {
    "one layer": ({"layers_to_transform": [0]}, lora_tensors(Q_PROJ), {Q_PROJ: MERGED_Q}, {}),
    "rsLoRA": ({"use_rslora": True}, lora_tensors(Q_PROJ), {Q_PROJ: Q + delta(Q_PROJ, 4 / 2**0.5)}, {}),
    "patterns": (
        {"target_modules": r".*\.(q|down)_proj", "rank_pattern": {"down_proj": 5}, "alpha_pattern": {"0.*q_proj": 1}},
        lora_tensors(Q_PROJ) | lora_tensors(DOWN_PROJ, 5),
        {Q_PROJ: Q + delta(Q_PROJ, 1 / 2), DOWN_PROJ: DOWN + delta(DOWN_PROJ, 4 / 5, 5)},
        {},
    ),
    "DoRA": (
        {"use_dora": True},
        lora_tensors(Q_PROJ) | {f"{Q_PROJ}.lora_magnitude_vector": LENGTHS},
        {Q_PROJ: MERGED_Q * (LENGTHS / np.linalg.norm(MERGED_Q, axis=1))[:, None]},
        {},
    ),
    "modules to save": (
        {"modules_to_save": ["norm", "lm_head"]},
        {"model.norm.weight": LENGTHS, "lm_head.weight": NEW_ROWS[:64]},
        {"model.norm": LENGTHS, "lm_head": NEW_ROWS[:64]},
        TIED,
    ),
    "a tied embedding": (
        {"target_modules": ["embed_tokens"]},
        EMBEDDING_LORA | {f"{EMBEDDING}.base_layer.weight": ROWS},
        {EMBEDDING: ROWS + 2 * (EMBEDDING_B @ EMBEDDING_A).T, "lm_head": ROWS},
        TIED,
    ),
    "a tied output layer": (
        {"target_modules": ["lm_head"]},
        lora_tensors("lm_head"),
        {"lm_head": ROWS + delta("lm_head", 2)},
        TIED,
    ),
    "added tokens": (
        {},
        lora_tensors(Q_PROJ) | {f"{EMBEDDING}.weight": NEW_ROWS, "lm_head.weight": NEW_ROWS},
        {Q_PROJ: MERGED_Q, EMBEDDING: NEW_ROWS, "lm_head": NEW_ROWS},
        TIED,
    ),
}


def write_merged(folder, changed, dtype="F32"):
    changed = {f"{module}.weight": values for module, values in changed.items()}
    vocab_size = len(changed.get("lm_head.weight", ROWS))
    return write_model(folder, dtype=dtype, vocab_size=vocab_size, edit=lambda tensors: tensors.update(changed))


@pytest.mark.parametrize("case", CASES)
def test_an_adapter_gives_the_merged_model(tmp_path, backend, case):
    settings, tensors, changed, config = CASES[case]
    base = write_model(tmp_path / "base", dtype="F32", **config)
    stored = (base / "model.safetensors").read_bytes()
    found = logprobs(write_adapter(tmp_path / "adapter", base, tensors, **settings), backend)
    np.testing.assert_allclose(found, logprobs(write_merged(tmp_path / "merged", changed)), atol=1e-4)
    assert np.abs(found - logprobs(base)).max() > 0.01
    assert (base / "model.safetensors").read_bytes() == stored


@pytest.mark.parametrize("place", ["beside its base", "above its base", "in the working folder"])
def test_the_base_is_found(tmp_path, monkeypatch, base, backend, place):
    expected, adapter = logprobs(write_adapter(tmp_path / "usual", base)), tmp_path / "adapter"
    monkeypatch.chdir(tmp_path)
    copies = {"beside its base": adapter, "above its base": adapter / "base", "in the working folder": "base"}
    shutil.copytree(base, copies[place])
    np.testing.assert_allclose(logprobs(write_adapter(adapter, "./base"), backend), expected, atol=1e-4)


def test_slices_of_a_large_matrix_get_their_own_rows(tmp_path, backend):
    shape, up = (24_000, 48), "model.layers.0.mlp.up_proj"
    sizes = {"dtype": "F32", "intermediate_size": shape[0], "num_hidden_layers": 1}

    def merge(tensors):
        tensors[f"{up}.weight"] += delta(up, 2, shape=shape)

    base = write_model(tmp_path / "base", **sizes)
    adapter = write_adapter(tmp_path / "adapter", base, lora_tensors(up, shape=shape), target_modules=["up_proj"])
    expected = logprobs(write_model(tmp_path / "merged", edit=merge, **sizes))
    np.testing.assert_allclose(logprobs(adapter, backend), expected, atol=1e-4)


@pytest.mark.parametrize("weights", ["stored", "q8", "q4"])
def test_merged_weights_are_rounded_and_quantised_like_a_merged_copy(tmp_path, weights):
    def to_bfloat16(values):
        fractions, exponents = np.frexp(values)
        return np.ldexp(np.rint(fractions * 256) / 256, exponents)

    a, b = (np.round(each * 256) / 256 for each in factors(Q_PROJ))  # so that their product is exact
    base = write_merged(tmp_path / "base", {Q_PROJ: to_bfloat16(Q)}, "BF16")
    merged = write_merged(tmp_path / "merged", {Q_PROJ: to_bfloat16(to_bfloat16(Q) + 2 * b @ a)}, "BF16")
    adapter = write_adapter(tmp_path / "adapter", base, {f"{Q_PROJ}.lora_A.weight": a, f"{Q_PROJ}.lora_B.weight": b})
    np.testing.assert_array_equal(logprobs(adapter, weights=weights), logprobs(merged, weights=weights))


def test_gpt2_stores_its_matrices_the_other_way_round(tmp_path):
    torch, families = pytest.importorskip("torch"), pytest.importorskip("support.families")
    model, module = families.tiny_model("gpt2"), "transformer.h.0.attn.c_attn"
    model.save_pretrained(tmp_path / "base")
    write_tokenizer(tmp_path / "base")
    tensors = lora_tensors(module, shape=(96, 32))
    write_adapter(tmp_path / "adapter", tmp_path / "base", tensors, target_modules=["c_attn"], fan_in_fan_out=True)
    model.get_submodule(module).weight.data += torch.from_numpy(delta(module, 2, shape=(96, 32)).T)
    np.testing.assert_allclose(logprobs(tmp_path / "adapter", "auto"), logprobs(model, "auto"), atol=1e-4)


@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer_config.json", "tokenizer.json"])
def test_the_adapters_tokenizer_and_template_override_the_bases(tmp_path, backend, file):
    base = write_model(tmp_path / "base", dtype="F32")
    (base / "chat_template.jinja").write_text("abc")
    adapter = write_adapter(tmp_path / "adapter", base)
    expected = logprobs(adapter, backend, [63, 62, 61] if file == "tokenizer.json" else [24, 25, 26])
    if file == "tokenizer.json":
        write_tokenizer(adapter, LETTERS[::-1])
        (adapter / "tokenizer_config.json").write_text("{}")
    else:
        (adapter / file).write_text("xyz" if file.endswith("jinja") else json.dumps({"chat_template": "xyz"}))
    np.testing.assert_array_equal(logprobs(adapter, backend, CHAT), expected)


def test_a_config_saved_in_training_does_not_make_the_base_quantised(tmp_path, base, backend):
    adapter = write_adapter(tmp_path, base)
    expected = logprobs(adapter, backend)
    (adapter / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": {"load_in_4bit": True}}))
    np.testing.assert_array_equal(logprobs(adapter, backend), expected)


A, B = lora_tensors(Q_PROJ).items()


@pytest.mark.parametrize(
    ("settings", "tensors", "cause"),
    [
        ({"peft_type": "IA3"}, None, "peft_type is 'IA3'"),
        ({"task_type": "SEQ_CLS"}, None, "task_type is 'SEQ_CLS'"),
        ({"init_lora_weights": "pissa_niter_4"}, None, "init_lora_weights is 'pissa_niter_4'"),
        ({"layer_replication": [[0, 2], [0, 2]]}, None, "layer_replication"),
        ({"alora_invocation_tokens": [1]}, None, "alora_invocation_tokens"),
        ({"use_something_new": True}, None, "use_something_new"),
        ({"lora_alpha": "4"}, None, "lora_alpha is '4'"),
        ({"rank_pattern": {"(": 2}}, None, "a pattern in rank_pattern"),
        ({"r": 3}, None, "its rank r is 3"),
        ({"layers_to_transform": [1]}, None, f"tensors for {Q_PROJ}, which"),
        ({"target_modules": ["v_proj"]}, None, f"tensors for {Q_PROJ}, which"),
        ({"use_dora": True}, None, f"lacks {Q_PROJ}.lora_magnitude_vector"),
        ({"use_dora": True, "target_modules": ["embed_tokens"]}, EMBEDDING_LORA, "use_dora .* embedding"),
        ({"base_model_name_or_path": None}, None, "set base_model_name_or_path"),
        ({"base_model_name_or_path": "/no/such/base"}, None, "base model of the adapter .* no folder /no/such/base"),
        ({"base_model_name_or_path": "."}, None, "has an adapter of its own"),
        ({}, {}, "holds no tensors"),
        ({}, dict([A]), f"lacks {Q_PROJ}.lora_B"),
        ({}, dict([A, (B[0], B[1] * np.nan)]), "lora_B.weight .* NaN"),
        ({}, lora_tensors(Q_PROJ, shape=(48, 32)), r"shape \[48, 32\], not \[48, 48\]"),
        ({}, lora_tensors(Q_PROJ.replace("0", "5"), shape=(48, 48)), "layers.5.* which the base model lacks"),
        ({}, dict([A, B]) | {"score.weight": Q}, "score.weight, which the base model lacks"),
        ({}, {f"{EMBEDDING}.weight": NEW_ROWS}, "lm_head.weight"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_adapter_that_cannot_be_merged_is_refused(tmp_path, monkeypatch, base, backend, settings, tensors, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SpecraceError, match=cause):
        logprobs(write_adapter(tmp_path, base, tensors, **settings), backend)


@pytest.mark.parametrize(
    ("file", "renamed", "cause"),
    [
        ("adapter_config.json", "other.json", "but no adapter_config.json"),
        ("adapter_model.safetensors", "other", "but no adapter_model.safetensors"),
        ("adapter_model.safetensors", "adapter_model.bin", "only as pickle weights"),
    ],
)
def test_half_an_adapter_beside_a_model_is_refused(tmp_path, file, renamed, cause):
    (write_adapter(write_model(tmp_path), tmp_path) / file).rename(tmp_path / renamed)
    with pytest.raises(SpecraceError, match=cause):
        logprobs(tmp_path)


def test_weights_that_stay_on_the_disk_cannot_be_changed(tmp_path, base):
    pytest.importorskip("transformers")
    places = dict.fromkeys([EMBEDDING, "model.layers.1", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    with pytest.raises(SpecraceError, match=f"device_map leaves {Q_PROJ}.weight off the devices"):
        logprobs(write_adapter(tmp_path, base), "transformers", device_map=places | {"model.layers.0": "disk"})

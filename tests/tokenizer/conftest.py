"""Small tokenizer folders laid out like each family's real one, and the hub's SmolLM2 and GPT-2."""

import functools
import json
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors, trainers

from specrace.tokenizer import Tokenizer

HUB_MODELS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "gpt2": "openai-community/gpt2",
}
CORPUS = [
    "The quick brown fox jumps over the lazy dog. It's 2024, and we'll stop at 12345.",
    "def add(a, b):\n    return a + b\n\n\nHello world, hello there!  You are the user, I am the assistant.",
    "Un café naïve, 日本語",
] * 3

CHATML = """\
{%- if tools %}
    {{- '<|im_start|>system\\n' }}
    {%- for tool in tools %}{{ tool | tojson }}{% endfor %}
    {{- '<|im_end|>\\n' }}
{%- endif %}
{%- set last = namespace(question=0) %}
{%- for message in messages %}
    {%- if message.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}
{%- endfor %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' }}
    {%- if message.reasoning_content is defined and loop.index0 > last.question %}
        {{- '<think>' + message.reasoning_content + '</think>' }}
    {%- endif %}
    {% generation %}{{ message.content }}{% endgeneration %}
    {%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}{% endfor %}
    {{- eos_token + '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n' }}
    {%- if enable_thinking is false %}<think></think>{% endif %}
{%- endif %}
"""
INST = """\
{{ bos_token }}{% for message in messages %}
  {% if message.role == 'system' %}<<SYS>>{{ message.content }}<</SYS>>{% continue %}{% endif %}
  {% if message.role == 'assistant' %} {{ message.content | trim }}{{ eos_token }}
  {%- else %}[INST] {{ message.content }} [/INST]{% endif %}
{% endfor %}
"""
HEADERS = """\
{{- bos_token }}Year: {{ strftime_now('%Y')[:2] }}
{% if tools is not none %}{{ tools | tojson(indent=4) }}{% endif %}
{% for message in messages %}
<|start_header_id|>{{ message['role'] }}<|end_header_id|>

{{ message['content'] | trim }}<|eot_id|>
{%- endfor %}
{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>{{ '\\n\\n' }}{% endif %}
"""


def train(pre_tokenizer, alphabet=()):
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(vocab_size=len(alphabet) + 130, initial_alphabet=list(alphabet), show_progress=False)
    backend.train_from_iterator(CORPUS, trainer)
    return backend


def byte_level(specials, bos=None):
    backend = train(pre_tokenizers.ByteLevel(add_prefix_space=False), pre_tokenizers.ByteLevel.alphabet())
    # No class in transformers splits this way, so a test can tell whether the stored step was replaced.
    words = pre_tokenizers.Split(tokenizers.Regex(r"\w{1,3}"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    backend.model.ignore_merges = True
    backend.add_special_tokens(specials)
    return with_bos(backend, bos) if bos else backend


def sentencepiece(bos="<s>", normalized=False):
    learnt = json.loads(train(pre_tokenizers.Metaspace()).to_str())["model"]
    specials = ["<unk>", "<s>", "</s>"]
    pieces = specials + [f"<0x{byte:02X}>" for byte in range(256)] + [p for p in learnt["vocab"] if "\n" not in p]
    merges = [tuple(pair) for pair in learnt["merges"] if "\n" not in "".join(pair)]
    vocab = {piece: token_id for token_id, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    backend.add_special_tokens([AddedToken(text, normalized=normalized) for text in specials])
    return with_bos(backend, bos) if bos else backend


def with_bos(backend, bos):
    backend.post_processor = processors.TemplateProcessing(
        f"{bos} $A", special_tokens=[(bos, backend.token_to_id(bos))]
    )
    return backend


def with_decoder(backend, decoder):
    backend.decoder = decoder
    return backend


def padded(backend):
    backend.enable_padding(length=64)
    backend.enable_truncation(4)
    return backend


def listing(backend, *extra):
    """An added_tokens_decoder with the backend's added tokens, then some that only the config knows."""
    entries = {token_id: token.__getstate__() for token_id, token in backend.get_added_tokens_decoder().items()}
    return entries | dict(enumerate(extra, backend.get_vocab_size()))


def llama2(backend=None, model_type="llama", **config):
    roles = {"bos_token": "<s>", "eos_token": {"__type": "AddedToken", "content": "</s>", "normalized": False}}
    config = {"tokenizer_class": "LlamaTokenizer", "chat_template": INST, **roles, **config}
    return backend or sentencepiece(), model_type, config


def llama3(**config):
    specials = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
    backend = byte_level(specials, bos=specials[0])
    roles = {"bos_token": specials[0], "eos_token": specials[-1], "added_tokens_decoder": listing(backend)}
    return backend, "llama", {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": HEADERS, **roles, **config}


def qwen(model_type, *extra, **config):
    backend = byte_level(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    extra = [{"content": text, "special": False, "normalized": False} for text in ["<tool_call>", *extra]]
    roles = {"bos_token": None, "eos_token": "<|im_end|>", "added_tokens_decoder": listing(backend, *extra)}
    return backend, model_type, {"tokenizer_class": "Qwen2Tokenizer", "chat_template": CHATML, **roles, **config}


LAYOUTS = {
    "llama2": lambda: llama2(legacy=False),
    "llama2-legacy": lambda: llama2(legacy=True),
    "llama2-no-prefix-space": lambda: llama2(add_prefix_space=False),
    "llama2-normalized-specials": lambda: llama2(sentencepiece(normalized=True), legacy=True),
    "llama2-bos-only-in-config": lambda: llama2(sentencepiece(bos=None), add_bos_token=True),
    "llama2-bos-off-in-config": lambda: llama2(add_bos_token=False, add_eos_token=True),
    "llama2-new-specials": lambda: llama2(pad_token="<pad>", additional_special_tokens=["<|im_start|>", "[INST]"]),
    "llama2-no-class": lambda: llama2(tokenizer_class=None),
    "llama2-padded": lambda: llama2(padded(sentencepiece())),
    "llama3": llama3,
    "llama3-wrong-class": lambda: llama3(tokenizer_class="LlamaTokenizerFast"),
    "llama3-split-specials": lambda: llama3(split_special_tokens=True),
    "mistral": lambda: llama2(model_type="mistral", legacy=False),
    "mistral-normalized-specials": lambda: llama2(sentencepiece(normalized=True), "mistral"),
    "mistral-tekken": lambda: llama2(byte_level(["<unk>", "<s>", "</s>", "[INST]", "[/INST]"], "<s>"), "mistral"),
    "qwen2": lambda: qwen("qwen2"),
    "qwen2-wrong-class": lambda: qwen("qwen2", tokenizer_class="LlamaTokenizerFast"),
    "qwen3": lambda: qwen("qwen3", "<think>", "</think>", "<｜é ü｜>"),
    "qwen3-no-class": lambda: qwen("qwen3", tokenizer_class=None),
    "qwen3-generic-class": lambda: qwen("qwen3", tokenizer_class="PreTrainedTokenizerFast"),
    "metaspace": lambda: llama2(with_decoder(sentencepiece(), decoders.Metaspace()), tokenizer_class=None),
    "no-decoder": lambda: llama2(with_decoder(sentencepiece(), None), tokenizer_class=None),
}


def pytest_generate_tests(metafunc):
    if "family" in metafunc.fixturenames:
        metafunc.parametrize("family", [*LAYOUTS, "smollm2", "gpt2"])


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    @functools.cache
    def build(name):
        if name in HUB_MODELS:
            files = "config.json", "tokenizer.json", "tokenizer_config.json"
            *_, last = (hf_hub_download(HUB_MODELS[name], file) for file in files)
            return Path(last).parent
        backend, model_type, config = LAYOUTS[name]()
        folder = tmp_path_factory.mktemp(name)
        backend.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
        return folder

    return build


@pytest.fixture(scope="session")
def load(folder_of):
    return functools.cache(lambda name: Tokenizer(folder_of(name), name))


@pytest.fixture(scope="session")
def load_oracle(folder_of):
    """transformers' generic class keeps the steps in tokenizer.json. Those that AutoTokenizer picks replace some."""
    transformers = pytest.importorskip("transformers")
    return functools.cache(lambda name: transformers.PreTrainedTokenizerFast.from_pretrained(folder_of(name)))


@pytest.fixture
def edited(folder_of, tmp_path_factory):
    """Copies a small folder, with some files replaced (by text, bytes or JSON data) or removed (by None)."""

    def copy(name, files=(), **config):
        folder = tmp_path_factory.mktemp("edited")
        contents = {path.name: path.read_bytes() for path in folder_of(name).iterdir()}
        contents["tokenizer_config.json"] = json.loads(contents["tokenizer_config.json"]) | config
        for file, content in (contents | dict(files)).items():
            if content is not None:
                content = content if isinstance(content, str | bytes) else json.dumps(content)
                (folder / file).parent.mkdir(exist_ok=True)
                (folder / file).write_bytes(content.encode() if isinstance(content, str) else content)
        return folder

    return copy

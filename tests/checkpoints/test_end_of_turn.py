"""A chat stops at every end-of-turn token that any of the model's files names. Raw text stops where it does in
transformers."""

import json

import pytest
import tokenizers
from support.adapters import write_adapter
from support.gguf_models import write_gguf
from support.tiny import LETTERS, write_model

from specrace import Engine, SamplingParams

END, END_ID, OTHER, OTHER_ID = "<|end|>", 63, "<|other|>", 62
CHAT = [{"role": "user", "content": "hello"}]
ENDS_AT_ONCE, GOES_ON = ("stop", 1), ("length", 3)


def template(closing):
    return "{% for m in messages %}{{ m.role }}:{{ m.content }}" + closing + "{% endfor %}"


def write_chat_model(folder, *, special=True, **changes):
    """Its tokenizer has END and OTHER, but its files name only the token 0."""
    write_model(folder, dtype="F32", **{"generation": {"eos_token_id": 0}} | changes)
    vocabulary = {token: index for index, token in enumerate(["<eos>", *LETTERS[:-2], OTHER, END])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<eos>"))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_tokens([tokenizers.AddedToken(token, special=special) for token in ("<eos>", OTHER, END)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def add(folder, file, content):
    path = folder / file
    if isinstance(content, dict):
        content = json.dumps((json.loads(path.read_text()) if path.exists() else {}) | content)
    path.write_text(content)


def outcome(engine, prompt=CHAT, token=END_ID, **params):
    """How a reply ends if the model wants to say nothing but this token."""
    completion = engine.generate(prompt, SamplingParams(max_tokens=3, logit_bias={token: 100}, **params))
    return completion.finish_reason, len(completion.token_ids)


NAMINGS = [
    ("config.json", {"eos_token_id": [0, END_ID]}),
    ("tokenizer_config.json", {"eos_token": END}),
    ("tokenizer_config.json", {"eot_token": END}),
    ("special_tokens_map.json", {"eos_token": {"content": END}}),
    ("chat_template.jinja", template(END + "\n")),
]


@pytest.mark.parametrize("where", ["model", "adapter", "base"])
@pytest.mark.parametrize(("file", "content"), NAMINGS, ids=lambda value: str(value)[:24])
def test_any_file_may_name_the_end(tmp_path, backend, where, file, content):
    model = write_chat_model(tmp_path / "model")
    add(model, "tokenizer_config.json", {"added_tokens_decoder": {}})  # this takes precedence over the map
    adapter = write_adapter(tmp_path / "adapter", model)
    add(adapter if where == "adapter" else model, file, content)
    engine = Engine(model if where == "model" else adapter, "none", backend=backend, threads=1)
    assert outcome(engine) == outcome(engine, token=0) == outcome(engine, "raw", token=0) == ENDS_AT_ONCE
    assert outcome(engine, token=OTHER_ID) == outcome(engine, ignore_eos=True) == outcome(engine, "raw") == GOES_ON


@pytest.mark.parametrize(("file", "content"), NAMINGS, ids=lambda value: str(value)[:24])
def test_a_loaded_model_stops_there_too(tmp_path, file, content):
    transformers = pytest.importorskip("transformers")
    add(write_chat_model(tmp_path), file, content)
    engine = Engine(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), "none")
    assert (outcome(engine), outcome(engine, token=OTHER_ID)) == (ENDS_AT_ONCE, GOES_ON)


def test_the_default_of_a_config_class_is_no_end(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = json.loads((write_chat_model(tmp_path) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k != "eos_token_id"}))
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config.eos_token_id == 2
    for model in tmp_path, loaded:
        assert outcome(Engine(model, "none", backend="transformers"), token=2) == GOES_ON


@pytest.mark.parametrize("is_nested", [True, False])
def test_both_configs_of_a_multimodal_model_count(tmp_path, is_nested):
    model = pytest.importorskip("support.families").tiny_multimodal_model()
    (model.config.text_config if is_nested else model.config).eos_token_id = END_ID
    model.generation_config.eos_token_id = 0
    model.save_pretrained(tmp_path / "model")
    tokenizer = write_chat_model(tmp_path / "text")
    for given, backend in (model, "auto"), (tmp_path / "model", "native"), (tmp_path / "model", "transformers"):
        assert outcome(Engine(given, "none", tokenizer=tokenizer, backend=backend)) == ENDS_AT_ONCE


def test_an_adapters_generation_config_adds_to_its_bases(tmp_path, backend):
    adapter = write_adapter(tmp_path / "adapter", write_chat_model(tmp_path / "base", generation={"eos_token_id": 5}))
    add(adapter, "generation_config.json", {"eos_token_id": END_ID})
    engine = Engine(adapter, "none", backend=backend, threads=1)
    assert outcome(engine) == outcome(engine, token=5) == outcome(engine, "raw") == ENDS_AT_ONCE


@pytest.mark.parametrize(
    ("source", "special"),
    [
        (template(f" {END}\n") + OTHER, True),
        (template(f"{END}\n") + OTHER, False),
        (template(f"#{END}{OTHER}"), True),  # the vocabulary lacks "#"
        (template("{% if not loop.last %}" + END + "{% endif %}"), True),
        (template("{{ '" + END + "' if loop.last else '" + OTHER + "' }}"), True),
        ("{% for tool in tools %}{% endfor %}" + template(END), True),
    ],
    ids=["then another", "not special", "after text", "last turn open", "earlier turns differ", "needs tools"],
)
def test_only_the_token_that_closes_a_reply_is_taken_from_a_template(tmp_path, source, special):
    add(write_chat_model(tmp_path, special=special), "chat_template.jinja", source)
    engine = Engine(tmp_path, "none", backend="native", threads=1)
    params = [SamplingParams(max_tokens=3, logit_bias={token: 100}) for token in (END_ID, OTHER_ID)]
    ended, other = engine.generate_many([CHAT, CHAT], params, chat_template_kwargs={"tools": []})
    assert (ended.token_ids, ended.text, other.finish_reason) == ([END_ID], "", "length")


def test_a_gguf_files_template_names_the_end(tmp_path):
    tokens = {"tokens": ["<eos>", *LETTERS[:-1], END], "token_type": [3] + [1] * 62 + [3]}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in tokens.items()}
    write_gguf(tmp_path / "model.gguf", metadata=metadata | {"tokenizer.chat_template": template(END)})
    engine = Engine(tmp_path / "model.gguf", "none", threads=1)
    assert (outcome(engine), outcome(engine, "raw")) == (ENDS_AT_ONCE, GOES_ON)


def test_a_reply_under_a_schema_may_end_with_any_of_them(tmp_path):
    add(write_chat_model(tmp_path), "config.json", {"eos_token_id": END_ID})
    engine = Engine(tmp_path, "none", backend="native", threads=1)
    form = {"type": "json_schema", "json_schema": {"name": "number", "schema": {"type": "integer"}}}
    one = LETTERS.index("1") + 1
    params = SamplingParams(max_tokens=3, logit_bias={END_ID: 100, one: 50}, response_format=form)
    assert engine.generate("raw", params).token_ids == [one] * 3
    assert engine.generate(CHAT, params).token_ids == [one, END_ID]

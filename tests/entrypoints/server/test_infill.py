"""`suffix` and /infill, with the requests that llama.vim and llama.vscode send."""

import json

import pytest
import tokenizers
from support.scripts import write_script
from support.serving import serving
from support.tiny import LETTERS, write_model, write_tokenizer

MARKERS = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<fim_pad>"]
PIECES = [*"ABCDEF", "\n\t ", "G", "\n ", "H", "<fim_pad>", "I"]
SCRIPT = "ABCDEF\n\t G\n H"
AROUND = {"input_prefix": "ab", "input_suffix": "cd"}
GREEDY = AROUND | {"model": "script", "temperature": 0}
EXTRA = [{"text": "some other file, " * 6, "time": [1, 2], "filename": "a.py"}]
TIMINGS = [f"{kind}_{unit}" for kind in ("prompt", "predicted") for unit in ("n", "ms", "per_token_ms", "per_second")]
COMMON = {"id_slot": 0, "model": "", "input_extra": EXTRA, "stream": False, "cache_prompt": True, "t_max_prompt_ms": 1}
WARM_UP = COMMON | {"input_prefix": "", "input_suffix": "", "prompt": "", "n_predict": 0, "temperature": 0.0}
WARM_UP |= {"samplers": [], "t_max_predict_ms": 1, "response_fields": [""]}
KEYSTROKE = COMMON | AROUND | {"prompt": "e", "n_predict": 12, "stop": [], "n_indent": 0, "top_k": 40, "top_p": 0.9}
KEYSTROKE |= {"samplers": ["top_k", "top_p", "infill"], "t_max_predict_ms": 250}


def with_markers(folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<eos>"}))
    return folder


@pytest.fixture(scope="module")
def coders(tmp_path_factory):
    """The default model is random, "script" always says PIECES, and "prose" has no fill-in-the-middle tokens."""
    root = tmp_path_factory.mktemp("coders")
    write_tokenizer(write_model(root / "random"), [*MARKERS, *LETTERS[:-4]])
    write_script(root / "script", PIECES, others=[*MARKERS[:3], *LETTERS[:31]])
    models = with_markers(root / "random"), with_markers(root / "script"), write_model(root / "prose")
    with serving(*models, "--draft=lookup", "--tree=chain:3", "--threads=1", "--device=cpu", name=None) as server:
        yield server
        assert "Traceback" not in server.log and "failed" not in server.log


def ids(text):
    return [5 + LETTERS.index(letter) for letter in text]


def streamed(server, body):
    status, text, _ = server.call("/infill", body | {"stream": True})
    assert status == 200
    return [json.loads(event.removeprefix("data: ")) for event in text.split("\n\n")[:-1]]


@pytest.mark.parametrize(("prefix", "suffix"), [("ab", "cd"), ("", "cd"), ("ab", "")])
def test_both_routes_give_the_reply_to_the_marked_prompt(coders, prefix, suffix):
    common = {"seed": 3, "max_tokens": 12, "ignore_eos": True}
    marked = [1, *ids(prefix), 2, *ids(suffix), 3]
    expected = coders.post("/v1/completions", common | {"prompt": marked, "speculative": False})["choices"][0]["text"]
    reply = coders.post("/infill", common | {"input_prefix": prefix[:1], "prompt": prefix[1:], "input_suffix": suffix})
    assert expected and (reply["content"], reply["tokens_evaluated"]) == (expected, len(marked))
    reply = coders.post("/v1/completions", common | {"prompt": prefix, "suffix": suffix})
    if suffix:
        assert reply["choices"][0]["text"] == expected
    else:  # An empty suffix asks for a plain completion.
        assert reply["usage"]["prompt_tokens"] == len(prefix)


def test_a_marker_ends_the_reply(coders):
    choice = coders.client.completions.create(model="script", prompt="a", suffix="b", temperature=0).choices[0]
    assert (choice.text, choice.finish_reason) == (SCRIPT, "stop")


@pytest.mark.parametrize(
    ("fields", "content", "ending"),
    [
        ({}, SCRIPT, ("eos", "")),
        ({"n_indent": 1}, SCRIPT, ("eos", "")),
        ({"n_indent": 2}, "ABCDEF\n\t G\n ", ("limit", "")),
        ({"n_indent": 3}, "ABCDEF\n\t ", ("limit", "")),
        ({"n_predict": 2}, "AB", ("limit", "")),
        ({"n_predict": 0}, "", ("limit", "")),
        ({"stop": "CD", "n_indent": 1}, "AB", ("word", "CD")),
    ],
)
def test_a_stream_and_a_whole_reply_end_alike(coders, fields, content, ending):
    whole = coders.post("/infill", GREEDY | fields)
    *pieces, last = streamed(coders, GREEDY | fields | {"speculative": False})
    assert whole["content"] == "".join(piece["content"] for piece in pieces) == content
    assert [piece["stop"] for piece in [*pieces, last]] == [False] * len(pieces) + [True]
    assert (whole["stop_type"], whole["stopping_word"]) == (last["stop_type"], last["stopping_word"]) == ending


def test_an_editor_warms_the_cache_and_each_keystroke_reuses_it(coders):
    assert coders.post("/infill", WARM_UP) == {}
    paths = ["content", *(f"timings/{name}" for name in ["cache_n", *TIMINGS]), "truncated", "tokens_cached"]
    typed = KEYSTROKE | {"input_prefix": "a line of code\n" * 8, "response_fields": paths}
    first, second = (coders.post("/infill", typed | {"prompt": prompt}) for prompt in ("e", "ef"))
    assert list(first) == paths
    assert (first["timings/cache_n"], second["timings/cache_n"]) == (96, 224)


def test_several_completions_come_as_a_list_and_follow_the_samplers(coders):
    replies = coders.post("/infill", KEYSTROKE | {"n_cmpl": 3, "seed": 1, "temperature": 0.3})
    assert [reply["index"] for reply in replies] == [0, 1, 2] and len({reply["content"] for reply in replies}) > 1
    settings = {"seed": 1, "temperature": 1, "top_k": 40, "top_p": 0.9, "min_p": 0.5}
    assert settings.items() <= replies[0]["generation_settings"].items()


@pytest.mark.parametrize("field", ["input_prefix", "input_suffix", "input_extra"])
def test_the_surrounding_code_feeds_lookup(coders, field):
    def num_accepted(text):
        given = {field: [{"text": text}] if field == "input_extra" else text}
        return coders.post("/infill", GREEDY | given | {"reuse": False})["timings"]["draft_n_accepted"]

    assert num_accepted("ABCDEF") >= 3 and num_accepted("abcdef") == 0


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/infill", AROUND | {"model": "prose"}, "prose has no fill-in-the-middle tokens"),
        ("/v1/completions", {"model": "prose", "prompt": "a", "suffix": "b"}, "prose has no fill-in-the-middle tokens"),
        ("/v1/completions", {"prompt": [5], "suffix": "b"}, "suffix needs a prompt that is text"),
        ("/v1/completions", {"prompt": "a", "suffix": "b", "echo": True}, "suffix does not go with echo"),
        ("/v1/completions", {"prompt": "a" * 300, "suffix": "b" * 300}, "has 603 tokens"),
        ("/v1/completions", {"prompt": "a", "suffix": "b" * 2**20}, "over 16384 characters"),
        ("/infill", AROUND | {"input_extra": [{"text": "a" * 400}] * 30}, "more than 512 tokens"),
        ("/infill", AROUND | {"input_suffix": "\ud800"}, "surrogate"),
        ("/infill", AROUND | {"samplers": ["best"]}, "samplers[0]"),
        ("/infill", {"input_prefix": "a"}, "input_suffix is missing"),
    ],
)
def test_a_refusal_names_its_cause(coders, path, body, words):
    message = coders.error(path, body)["message"]
    assert words in message and "coders" not in message

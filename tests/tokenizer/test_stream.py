"""Streaming gives the text of decoding all at once, cut at the first stop string, for any ids at all."""

import random
import tracemalloc

import pytest

from specrace.errors import SpecraceError
from specrace.structured.output_processor import OutputProcessor
from specrace.structured.output_spec import OutputSpec, Thinking
from specrace.tokenizer import TextStream
from specrace.tokenizer.stream import StopScanner

FRAGMENTS = ["the", " fox", " ", "\n", "\n\n", "ab", "é", "日本", "🙂", "한", "\ufffd", "<think>", "</s>", "<｜é ü｜>"]


def random_ids(rng, oracle):
    """Real text with tokens missing, between ids drawn at random, some of them past the vocabulary's end."""
    ids = []
    for _ in range(rng.randrange(8)):
        fragment = oracle.encode(rng.choice(FRAGMENTS), add_special_tokens=False)
        ids += [token_id for token_id in fragment if rng.random() < 0.85]
        if rng.random() < 0.3:
            ids += rng.choices(range(rng.choice([260, len(oracle) + 20])), k=rng.randrange(4))
    return ids


def decode(oracle, ids):
    # tokenizers fails to skip a special token that the normaliser rewrites, so those go by id.
    rewritten = {oracle.bos_token_id, oracle.eos_token_id, oracle.unk_token_id}
    ids = [token_id for token_id in ids if token_id not in rewritten]
    return oracle.backend_tokenizer.decode(ids, skip_special_tokens=True)


def pieces(stream, ids):
    return [*map(stream.push, ids), stream.flush()]


def ids_of(tokenizer, text):
    return tokenizer.encode(text)[len(tokenizer.encode("")) :]


def test_a_reply_equals_the_one_shot_decoding(family, load, load_oracle):
    rng, oracle = random.Random(1), load_oracle(family)
    for _ in range(200):
        ids = random_ids(rng, oracle)
        stream = TextStream(load(family), random_ids(rng, oracle), [], continues_prompt=False)
        assert "".join(pieces(stream, ids)) == decode(oracle, ids), ids


def test_a_continuation_completes_the_decoded_prompt(family, load, load_oracle):
    rng, oracle = random.Random(2), load_oracle(family)
    for _ in range(100):
        prompt, ids = oracle.encode(rng.choice(["", "the fox", "a ", "the </s>"])), random_ids(rng, oracle)
        stream = TextStream(load(family), prompt, [], continues_prompt=True)
        assert decode(oracle, prompt) + "".join(pieces(stream, ids)) == decode(oracle, prompt + ids), ids


@pytest.mark.parametrize("name", ["llama2", "mistral", "qwen3", "smollm2"])
def test_the_stream_stops_at_the_token_that_completes_a_stop(name, load, load_oracle):
    rng, oracle = random.Random(3), load_oracle(name)
    num_stopped = 0
    for _ in range(1000):
        ids = random_ids(rng, oracle)
        source = decode(oracle, ids).replace("\ufffd", "") + " \n"
        stops = [source[start : start + rng.randint(1, 5)] for start in rng.choices(range(len(source)), k=2)]
        stream = TextStream(load(name), [], stops, continues_prompt=False)
        shown, expected = "", ""
        for count, token_id in enumerate(ids, 1):
            shown += stream.push(token_id)
            expected = decode(oracle, ids[:count])
            starts = [expected.index(stop) for stop in stops if stop in expected]
            assert stream.stopped == bool(starts), (ids, stops)
            if starts:
                expected = expected[: min(starts)]
                assert "".join(pieces(stream, ids)) == ""
                num_stopped += 1
                break
        assert shown + stream.flush() == expected, (ids, stops)
    assert 200 < num_stopped < 900


def test_the_scanner_holds_back_only_what_may_begin_a_stop():
    rng = random.Random(4)

    def word():
        return "".join(rng.choices("ab", k=rng.randint(1, 6)))

    for _ in range(2000):
        stops = [word() + word(), word() + word()]
        scanner, text, shown = StopScanner(stops, {}), "", ""
        while not scanner.stopped and len(text) < 30:
            piece = word()
            text += piece
            shown += scanner.push(piece)
            matches = [text.index(stop) for stop in stops if stop in text]
            partial = [at for at in range(len(text) + 1) if any(stop.startswith(text[at:]) for stop in stops)]
            assert (shown, scanner.stopped) == (text[: min(matches or partial)], bool(matches))


@pytest.mark.parametrize(("continues_prompt", "text"), [(True, " the fox"), (False, "the fox")])
@pytest.mark.parametrize("prompt", ["over", "over\n", "over🙂"])
def test_only_a_continuation_keeps_its_leading_space(prompt, continues_prompt, text, load):
    tokenizer = load("llama2")
    stream = TextStream(tokenizer, tokenizer.encode(prompt), [], continues_prompt=continues_prompt)
    assert "".join(pieces(stream, ids_of(tokenizer, "the fox"))) == text


def test_a_dropped_leading_space_is_not_a_stop(load):
    space, stray = 3 + 0x20, 3 + 0xFF
    stream = TextStream(load("llama2"), [], [" "], continues_prompt=False)
    assert pieces(stream, [space, stray]) == ["", "", "\ufffd\ufffd"]


def test_a_character_shows_as_soon_as_it_is_whole(load):
    tokenizer = load("qwen3")
    ids = tokenizer.encode("a🙂")
    assert pieces(TextStream(tokenizer, [], [], continues_prompt=True), ids) == ["a", "", "", "", "🙂", ""]
    assert pieces(TextStream(tokenizer, [], [], continues_prompt=True), ids[:-1]) == ["a", "", "", "", "\ufffd"]


def test_a_stop_that_starts_in_the_prompt_does_not_count(load):
    tokenizer = load("qwen3")
    stream = TextStream(tokenizer, tokenizer.encode("a"), ["ab"], continues_prompt=True)
    assert "".join(pieces(stream, tokenizer.encode("b a"))) == "b a"
    assert not stream.stopped


def test_impossible_ids_have_no_text(load):
    assert pieces(TextStream(load("llama2"), [-1], [], continues_prompt=True), [-1, 2**70]) == ["", "", ""]


def test_an_empty_stop_is_refused(load):
    with pytest.raises(SpecraceError, match="empty stop string"):
        TextStream(load("qwen3"), [], [""], continues_prompt=False)


@pytest.mark.parametrize("name", ["llama2", "qwen3"])
@pytest.mark.parametrize("text", ["a", "\n", "🙂"])  # the last token of the emoji is a stray byte
def test_late_tokens_cost_no_more_than_early_ones(name, text, load):
    tokenizer = load(name)
    token_id = tokenizer.encode(text)[-1]
    stream = TextStream(tokenizer, [], ["aaab", "\n\nb"], continues_prompt=False)
    # Going over the text again would allocate in proportion to it, and unlike time, that is the same on every run.
    peaks = []
    tracemalloc.start()
    try:
        for _ in range(200):
            tracemalloc.reset_peak()
            before, _ = tracemalloc.get_traced_memory()
            for _ in range(50):
                stream.push(token_id)
            peaks.append(tracemalloc.get_traced_memory()[1] - before)
    finally:
        tracemalloc.stop()
    assert min(peaks[-40:]) < 2 * max(peaks[:10])  # the least, since a list that grows is moved now and then


@pytest.mark.parametrize("stop", ["\n", None])
def test_a_line_break_that_is_a_byte_token_stops_an_answer_at_once(load, stop):
    tokenizer = load("llama2")
    ids, line_break = tokenizer.encode_fragment("<think>🙂\n a</think>\n b🙂\n\n\n c"), tokenizer.encode("\n")[-1]
    stops, spec = [stop] if stop else [], OutputSpec(thinking=Thinking("<think>", "</think>"))
    stream = TextStream(tokenizer, [], stops, continues_prompt=False)
    processor = OutputProcessor(stream, spec, tokenizer.vocabulary, stops)
    while not processor.is_complete:
        token = ids.pop(0)
        processor.push(token, is_stop_token=not stop and token == line_break)
    assert (processor.reasoning, processor.content, ids.count(line_break)) == ("🙂\n a", "b🙂", 2)

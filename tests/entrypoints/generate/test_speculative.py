"""`model.generate(custom_generate=Speculative(...))` against `model.generate` itself."""

import functools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from scipy.stats import chisquare
from support.families import random_prompt, tiny_model, tiny_multimodal_model
from transformers import DynamicCache, LogitsProcessor, StoppingCriteria, StopStringCriteria, TextIteratorStreamer

from specrace import SpecraceError, Speculative

ONE = {"input_ids": torch.tensor([random_prompt(9)])}
MASK = torch.tensor([[1] * 9, [0] * 4 + [1] * 5, [0] * 7 + [1] * 2])
PADDED = {"input_ids": torch.tensor([random_prompt(9, seed) for seed in range(3)]) * MASK, "attention_mask": MASK}
GREEDY = {"do_sample": False, "max_new_tokens": 24, "pad_token_id": 0}


@pytest.fixture(scope="module")
def model():
    return tiny_model("mistral")


@pytest.fixture(scope="module")
def speculative():
    return Speculative(tiny_model("mistral", blur=0.01), tree="dynamic:8")


class Rotating(LogitsProcessor):
    """Bans other tokens at each call and in each row, so a call too many or a wrong row shows."""

    def __init__(self):
        self.num_calls = 0

    def __call__(self, input_ids, scores):
        self.num_calls += 1
        banned = (torch.arange(64) + self.num_calls + torch.arange(len(scores))[:, None]) % 5 == 0
        return scores.masked_fill(banned, -torch.inf)


class AfterFour(StoppingCriteria):
    def __init__(self):
        self.counts = 0

    def __call__(self, input_ids, scores, **kwargs):
        self.counts += input_ids[:, -1] % 7 == 3
        return self.counts >= 4


class Collector:
    def __init__(self):
        self.values = []

    def put(self, value):
        self.values.append(value.tolist())

    def end(self):
        self.values.append("end")


OPTIONS = {
    "nothing": dict,
    "eos": lambda: {"eos_token_id": list(range(40, 48)), "min_new_tokens": 3},
    "penalties": lambda: {"repetition_penalty": 1.4, "no_repeat_ngram_size": 2, "bad_words_ids": [[5], [7, 9]]},
    "forced end": lambda: {"forced_eos_token_id": 2, "max_new_tokens": None, "max_length": 20},
    "by row": lambda: {"prefix_allowed_tokens_fn": lambda row, ids: list(range(row, 64, 2))},
    "processor": lambda: {"logits_processor": [Rotating()]},
    "criterion": lambda: {"stopping_criteria": [AfterFour()], "eos_token_id": 1},
    "one token": lambda: {"max_new_tokens": 1},
    "top 1": lambda: {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
}


@pytest.mark.parametrize("inputs", [ONE, PADDED], ids=["one", "padded"])
@pytest.mark.parametrize("options", OPTIONS)
def test_it_returns_and_streams_what_generate_does(model, speculative, inputs, options):
    theirs, ours = Collector(), Collector()
    expected = model.generate(**inputs, **GREEDY | OPTIONS[options](), streamer=theirs)
    result = model.generate(**inputs, **GREEDY | OPTIONS[options](), streamer=ours, custom_generate=speculative)
    assert torch.equal(result, expected) and ours.values == theirs.values
    assert options == "one token" or sum(stats.accepted_tokens for stats in speculative.stats)


def test_scores_and_logits_come_back(model, speculative):
    options = GREEDY | {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    expected = model.generate(**PADDED, **options, repetition_penalty=1.3)
    result = model.generate(**PADDED, **options, repetition_penalty=1.3, custom_generate=speculative)
    assert type(result) is type(expected) and torch.equal(result.sequences, expected.sequences)
    torch.testing.assert_close((result.scores, result.logits), (expected.scores, expected.logits), atol=1e-4, rtol=0)


def test_torchs_seed_decides_the_text_and_the_draft_does_not(model):
    speculative = Speculative(model, tree="chain:3")

    def sampled(seed, method):
        torch.manual_seed(seed)
        options = {"do_sample": True, "temperature": 0.8, "top_p": 0.9, "num_return_sequences": 2}
        return model.generate(**ONE, **GREEDY | options, custom_generate=method).tolist()

    first, second = sampled(1, speculative)
    # The noise is shared, so a model's guesses for itself are all accepted.
    assert [0 < stats.accepted_tokens == stats.drafted_tokens for stats in speculative.stats] == [True, True]
    assert first != second and [first, second] == sampled(1, Speculative("none")) != sampled(2, speculative)


def test_samples_follow_the_processed_distribution(model, speculative):
    options = {"do_sample": True, "temperature": 0.7, "top_k": 4, "max_new_tokens": 1, "pad_token_id": 0}
    scores = model.generate(**ONE, **options, return_dict_in_generate=True, output_scores=True).scores[0][0]
    torch.manual_seed(0)
    drawn = model.generate(**ONE, **options, num_return_sequences=300, custom_generate=Speculative("none"))[:, -1]
    counts, top = Counter(drawn.tolist()), scores.double().softmax(0).topk(4)
    assert chisquare([counts[token] for token in top.indices.tolist()], 300 * top.values).pvalue > 0.001


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states"),
        ({"cache": DynamicCache()}, "a cache of your own"),
        ({"inputs_embeds": torch.zeros(1, 9, 32)}, "inputs_embeds"),
        ({"position_ids": torch.arange(2, 11)[None]}, "position_ids"),
        ({"attention_mask": torch.tensor([[1] * 8 + [0]])}, "only on the left"),
        ({"assistant_model": tiny_model("llama")}, r"Speculative\(draft=...\)"),
    ],
)
def test_what_it_cannot_honour_raises_and_ends_the_stream(model, speculative, options, cause):
    streamer = Collector()
    with pytest.raises(SpecraceError, match=cause):
        model.generate(**ONE, **GREEDY, **options, streamer=streamer, custom_generate=speculative)
    assert streamer.values[-1] == "end"


def with_a_streamer_of_its_own(method):
    def generate(*args, **kwargs):
        streamer = Collector()
        result = method(*args, **kwargs)
        assert streamer.values == []
        return result

    return generate


def on_another_thread(method):
    def wrapper(*args, **kwargs):
        with ThreadPoolExecutor() as executor:
            return executor.submit(method, *args, **kwargs).result()

    return wrapper


WRAPPERS = {
    "lambda": lambda method: lambda *args, **kwargs: method(*args, **kwargs),
    "partial": functools.partial,
    "decorator": torch.inference_mode(),
    "nested": lambda method: functools.partial(lambda *args, **kwargs: torch.no_grad()(method)(*args, **kwargs)),
    "names the streamer": lambda method: lambda *args, streamer=None, **rest: method(*args, streamer=streamer, **rest),
    "has a streamer": with_a_streamer_of_its_own,
    "thread": on_another_thread,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_behind_a_wrapper_it_still_feeds_and_ends_the_streamer(model, speculative, wrapper):
    wrapped, theirs, ours = WRAPPERS[wrapper](speculative), Collector(), Collector()
    model.generate(**PADDED, **GREEDY, streamer=theirs)
    model.generate(**PADDED, **GREEDY, streamer=ours, custom_generate=wrapped)
    assert ours.values == theirs.values and len(ours.values) == 1 + 24 + 1

    refused = Collector()
    with pytest.raises(SpecraceError, match="assistant_model"):
        model.generate(**ONE, **GREEDY, assistant_model=model, streamer=refused, custom_generate=wrapped)
    assert refused.values == [ONE["input_ids"].tolist(), "end"]


def test_a_wrapper_may_pass_a_streamer_itself(model, speculative):
    streamer = Collector()
    result = model.generate(**ONE, **GREEDY, custom_generate=functools.partial(speculative, streamer=streamer))
    assert streamer.values == [*([token] for token in result[0, 9:].tolist()), "end"]


def test_a_call_within_another_leaves_the_outer_streamer_alone(model, speculative):
    def generating(input_ids, scores):
        model.generate(**ONE, **GREEDY | {"max_new_tokens": 2}, custom_generate=WRAPPERS["lambda"](speculative))
        return scores

    theirs, ours, short = Collector(), Collector(), GREEDY | {"max_new_tokens": 3}
    model.generate(**ONE, **short, streamer=theirs)
    model.generate(**ONE, **short, streamer=ours, logits_processor=[generating], custom_generate=Speculative("none"))
    assert ours.values == theirs.values


def test_it_sees_weights_that_changed_between_calls():
    model, speculative = tiny_model("llama"), Speculative("lookup")
    model.generate(**ONE, **GREEDY, custom_generate=speculative)
    model.load_state_dict(tiny_model("llama", blur=0.2).state_dict())
    assert torch.equal(model.generate(**ONE, **GREEDY, custom_generate=speculative), model.generate(**ONE, **GREEDY))


def test_a_multimodal_model_takes_text():
    model, inputs = tiny_multimodal_model(), ONE | {"token_type_ids": torch.zeros_like(ONE["input_ids"])}
    result = model.generate(**inputs, **GREEDY, custom_generate=Speculative(model, tree="fanout:2x2"))
    assert torch.equal(result, model.generate(**inputs, **GREEDY))


def test_the_callers_modes_do_not_reach_the_caches(model):
    expected = model.generate(**ONE, **GREEDY)
    for mode in (torch.inference_mode, lambda: torch.autocast("cpu")):
        speculative = Speculative(model, tree="chain:2")
        for each in (mode, torch.enable_grad, mode):
            with each():
                assert torch.equal(model.generate(**ONE, **GREEDY, custom_generate=speculative), expected)
            assert speculative.stats[0].accepted_tokens


def test_running_past_the_context_raises():
    with pytest.raises(SpecraceError, match="limit of 20 tokens"):
        tiny_model("llama", max_position_embeddings=20).generate(**ONE, **GREEDY, custom_generate=Speculative("none"))


def test_an_iterator_streamer_gets_real_text():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    inputs, streamer = tokenizer("One, two, three,", return_tensors="pt"), TextIteratorStreamer(tokenizer, timeout=60)
    options = {**inputs, **GREEDY, "max_new_tokens": 12}
    options["stopping_criteria"] = [StopStringCriteria(tokenizer, [" six"])]
    speculating = options | {"streamer": streamer, "custom_generate": Speculative("lookup")}
    threading.Thread(target=model.generate, kwargs=speculating).start()
    assert "".join(streamer) == tokenizer.decode(model.generate(**options)[0])

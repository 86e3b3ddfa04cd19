"""A draft model whose tokenizer is not the target's."""

import dataclasses
import itertools
import json
import math
import random

import numpy as np
import pytest
import tokenizers
from support.clock import where_drafting_pays
from support.engines import engine_of, load, visible
from support.enumeration import exact_law
from support.native import make_input, score, score_together, some_tokens
from support.tables import TableBackend
from support.tiny import LETTERS, TEMPLATE, write_model, write_tokenizer
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from specrace import SamplingParams, SpecraceError
from specrace.backends.translated import TranslatedBackend
from specrace.tokenizer import Tokenizer

PROMPT = [5, 9, 40, 41, 2, 60, 33]
SAMPLING = SamplingParams(temperature=1, seed=3, max_tokens=41, ignore_eos=True)
# In place of the tiny tokenizer's capitals and digits.
WORDS = ["".join(letters) for letters in itertools.product("ab", repeat=5)] + ["c" * 40]


@pytest.fixture(scope="module")
def tokenizer_of(tmp_path_factory):
    """Makes a tokenizer whose tokens are EOS and then these."""

    def make(pieces):
        folder = tmp_path_factory.mktemp("tokenizer")
        write_tokenizer(folder, pieces)
        return Tokenizer(folder, "tiny")

    return make


@pytest.fixture(scope="module")
def wordy(target, tokenizer_of):
    """The tiny target, with tokens that take the tiny tokenizer several to spell."""
    return dataclasses.replace(target, tokenizer=tokenizer_of([*LETTERS[:30], *WORDS]))


def translated(inner, target, draft_tokenizer):
    return TranslatedBackend(inner, draft_tokenizer, target.tokenizer, target.backend.vocab_size)


def hashed(vocab_size):
    """Logits that depend on all of the text."""
    return lambda text: np.random.default_rng([len(text), *text]).normal(size=vocab_size)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("tree", ["chain:3", "batch:4", "dynamic:9", "auto"])
def test_races_keep_the_text(wordy, good, tree, temperature):
    engine = engine_of(wordy, translated(good.backend, wordy, good.tokenizer), tree=tree)
    params = dataclasses.replace(SAMPLING, temperature=temperature, repetition_penalty=1.1, top_k=20)
    prompts = [PROMPT, [*PROMPT, 7, 8], some_tokens(300)]  # the last is too long for the draft, once it is spelt
    with where_drafting_pays(engine):
        found = engine.generate_many(prompts, params)
    assert list(map(visible, found)) == list(map(visible, engine_of(wordy).generate_many(prompts, params)))
    assert 0 < sum(each.stats.accepted_tokens for each in found) < sum(each.stats.drafted_tokens for each in found)


@pytest.mark.parametrize("rule", ["race", "rejection"])
def test_the_target_with_its_ids_shuffled_is_always_accepted(target, tmp_path, rule):
    order = [0, *random.Random(0).sample(range(1, 64), 63)]

    def shuffle(tensors):
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            tensors[name] = tensors[name][order]

    write_tokenizer(write_model(tmp_path, edit=shuffle), [LETTERS[token - 1] for token in order[1:]])
    draft = load(tmp_path)
    engine = engine_of(target, translated(draft.backend, target, draft.tokenizer), rule, "chain:4")
    assert engine.generate(PROMPT, SAMPLING).stats.target_calls == 40 / 5
    assert engine_of(target, draft, rule, "chain:4").generate(PROMPT, SAMPLING).stats.target_calls > 25


@pytest.mark.parametrize("max_positions", [20, 6], ids=["with room", "running out of room"])
@pytest.mark.parametrize(("rule", "tree"), [("rejection", "chain:2"), ("block", "chain:2"), ("spectr", "batch:2")])
def test_rejection_keeps_the_law(table_model, tokenizer_of, rule, tree, max_positions):
    def logits_after(text):
        return hashed(3)(text) if len(text) > 2 else [-np.inf, -np.inf, 0]  # the first token is never drafted

    def chance(text, token):
        weights = np.exp(logits_after((1, 2, 2, *text)))
        return weights[token] / weights.sum()

    target = dataclasses.replace(table_model(logits_after, max_positions=6), tokenizer=tokenizer_of(["a", "ab"]))
    draft = translated(TableBackend(hashed(4), max_positions), target, tokenizer_of("bca"))
    engine, params = engine_of(target, draft, rule, tree), SamplingParams(temperature=1, seed=0, max_tokens=4)
    law = exact_law(lambda: tuple(engine.generate([1, 2], params).token_ids[1:]))
    for text in itertools.product(range(3), repeat=3):
        assert law[text] == pytest.approx(math.prod(chance(text[:at], text[at]) for at in range(3)), abs=1e-6)


@pytest.mark.parametrize("max_positions", [1, 9, 30, 4096])
def test_each_slot_sees_its_own_text_whatever_happens_to_the_cache(wordy, target, max_positions):
    backend = translated(TableBackend(hashed(64), max_positions), wordy, target.tokenizer)
    dice, cache, texts = random.Random(0), backend.new_cache(), []
    for _ in range(150):
        for _ in range(dice.randint(1, 4)):
            token, parent = dice.randrange(1, 63), dice.randrange(len(texts)) if texts else -1
            texts.append((*(texts[parent] if texts else ()), token))
            spelt = tuple(target.tokenizer.encode("".join(map(wordy.tokenizer.token_text, texts[-1]))))
            expected = [*hashed(64)(spelt)[:31], *[-np.inf] * 33] if len(spelt) <= max_positions else np.zeros(64)
            np.testing.assert_array_equal(score(backend, cache, [token], [parent])[0], np.float32(expected))
        original, cache, slot = cache, cache.fork(), dice.randrange(len(texts))
        original.trim(0)
        if dice.random() < 0.5:
            cache.keep(slot)
            texts = [texts[slot][:length] for length in range(1, len(texts[slot]) + 1)]
        elif dice.random() < 0.3:
            cache.trim(slot)
            del texts[slot:]
        assert len(cache) == len(texts)


@pytest.mark.parametrize("rule", ["race", "rejection"])
def test_a_text_may_outgrow_the_drafts_context(wordy, target, rule, caplog):
    inner = TableBackend(hashed(64), max_positions=40)
    engine = engine_of(wordy, translated(inner, wordy, target.tokenizer), rule, "chain:3")
    assert engine.generate(PROMPT, SAMPLING).stats.new_tokens == 41
    assert inner.rows_per_call and "non-finite" not in caplog.text


def test_a_chain_stays_a_chain(wordy, target):
    class ChainsOnly(TableBackend):
        draft_support = "chains"

        def forward(self, feeds, vocab_size=None, *, taps=()):
            for cache, tokens, parents, *_ in feeds:
                assert parents == list(range(len(cache) - 1, len(cache) - 1 + len(tokens)))
            return super().forward(feeds, vocab_size)

    draft = translated(ChainsOnly(hashed(64)), wordy, target.tokenizer)
    assert draft.draft_support == "chains"
    assert engine_of(wordy, draft, tree="chain:3").generate(PROMPT, SAMPLING).stats.drafted_tokens


def test_more_rows_than_a_native_call_takes(wordy, good):
    backend = translated(good.backend, wordy, good.tokenizer)
    texts = [[token] * 100 for token in range(31, 41)]
    together = score_together(backend, [make_input(backend.new_cache(), text, logits_indices=[99]) for text in texts])
    alone = [score(backend, backend.new_cache(), text, logits_indices=[99]) for text in texts]
    np.testing.assert_array_equal(together, alone)
    bush = score(backend, backend.new_cache(), [63] * 300, [-1] + [0] * 299)
    assert np.ptp(bush[:, :31], axis=1).all()


def saved(folder, backend, **config):
    folder.mkdir()
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return Tokenizer(folder, folder.name)


@pytest.fixture
def families(tmp_path):
    """The tokens and the tokenizer of a SentencePiece chat model with BOS, and of a byte-level base model without."""
    pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "é", "▁ba"]
    one = tokenizers.Tokenizer(models.BPE({t: i for i, t in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    one.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    one.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    one.add_special_tokens(pieces[:2])
    one.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])

    spans = ["<end>", "<a>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġa", "ab", "ba", "aÃ"]
    other = tokenizers.Tokenizer(models.BPE({t: i for i, t in enumerate(spans)}, [("b", "a"), ("Ġ", "a"), ("a", "b")]))
    other.pre_tokenizer, other.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    other.add_special_tokens(spans[:2])
    return {
        "pieces": (pieces, saved(tmp_path / "pieces", one, eos_token="</s>", chat_template=TEMPLATE)),
        "bytes": (spans, saved(tmp_path / "bytes", other, eos_token="<end>")),
    }


@pytest.mark.parametrize(
    ("ours", "theirs", "text", "read_as", "matches"),
    [
        (
            "bytes",
            "pieces",
            "Ġa ab aÃ © <a> <end>",
            "<s> ▁a a b a <0xC3> <0xA9> <0x3C> a <0x3E> </s>",
            {"Ġa": "▁a", "a": "a", "Ċ": "<0x0A>", "<end>": "</s>", "ab": None, "<a>": None},
        ),
        (
            "pieces",
            "bytes",
            "<s> ▁a ▁ba é <0x0A> <0x61> </s>",
            "<end> Ġa Ġ ba Ã © Ċ a < / s >",
            {"▁a": "Ġa", "a": "a", "<0x0A>": "Ċ", "</s>": "<end>", "<0x61>": None, "é": None},
        ),
        ("pieces", "pieces", "<s> a <0x61>", "<s> a <0x61>", {"a": "a", "<0x61>": "<0x61>", "<s>": "<s>"}),
    ],
)
def test_sentencepiece_and_byte_level_tokens_meet_by_their_bytes(families, ours, theirs, text, read_as, matches):
    (our_tokens, our_tokenizer), (their_tokens, their_tokenizer) = families[ours], families[theirs]
    inner = TableBackend(lambda text: np.arange(len(their_tokens)))
    backend = TranslatedBackend(inner, their_tokenizer, our_tokenizer, len(our_tokens) + 3)
    cache = backend.new_cache()
    logits = score(backend, cache, [our_tokens.index(token) for token in text.split()])
    assert [their_tokens[token] for token in cache.inner.texts[-1]] == read_as.split()
    for token, match in matches.items():
        assert logits[-1, our_tokens.index(token)] == (-np.inf if match is None else their_tokens.index(match))
    assert (score(backend, cache, [len(our_tokens)])[0, -3:] == -np.inf).all()  # the embedding's padding


def test_vocabularies_with_next_to_nothing_in_common_are_refused(target, tokenizer_of):
    with pytest.raises(SpecraceError, match=r"only 1 of the 63 tokens .* more similar tokenizer"):
        translated(TableBackend(hashed(5)), target, tokenizer_of("aβδλ"))

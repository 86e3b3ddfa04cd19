"""Every back end keeps the contract in `backends/base.py`. To test a new one, add a line to `BACKENDS`.

The rule is that a token's results depend only on its path. So each test compares them with those of a plain call over
that path alone, and one test compares those with a reference that does not go through the back end.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pytest
from support import gpu
from support.family_models import write_family
from support.tables import TableBackend, table_hidden_states
from support.tiny import LETTERS, random_values, write_model, write_tokenizer

from specrace import Engine, SamplingParams
from specrace.backends.base import ForwardInput
from specrace.backends.native.spec_backend import SpecBackend
from specrace.backends.translated import TranslatedBackend
from specrace.engine.api import core_of
from specrace.speculation.drafters.registry import NAMED_SOURCES
from specrace.speculation.drafters.source import LookupSource
from specrace.tokenizer import Tokenizer

TEXT = [5, 9, 40, 41, 2, 60, 33, 7, 7, 21, 50, 3, 12, 44]  # Its trees cross the windows and LongRoPE's threshold.
WORDS = [*LETTERS[29::-1], *(f"a{letter}" for letter in LETTERS[:30]), "the", "and", "then"]


class Subject(NamedTuple):
    backend: Any
    reference: Callable  # It maps a text to its last token's logits, and to its hidden states as [tap, hidden_size].
    tolerance: float  # The back end may differ from the reference by this share of the largest value.


def reference_of(model):
    torch = pytest.importorskip("torch")

    def reference(text):
        with torch.no_grad():
            output = model(torch.tensor([text]), output_hidden_states=True)
        return output.logits[0, -1].numpy(), np.array([states[0, -1].numpy() for states in output.hidden_states])

    return reference


def reference_of_folder(folder):
    """transformers is imported only when the reference is used, so the other native tests also run without it."""

    @functools.cache
    def load():
        return reference_of(pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(folder))

    return lambda text: load()(text)


def backend_of(model, **options):
    return core_of(Engine(model, "none", threads=1, **options)).target.backend


def from_folder(folder, tolerance=1e-4, **options):
    return Subject(backend_of(write_model(folder, dtype="F32"), **options), reference_of_folder(folder), tolerance)


def native_long_rope(folder):
    write_family(folder, "phi3_longrope")
    return Subject(backend_of(folder, backend="native"), reference_of_folder(folder), 1e-4)


def on_gpu(folder, **options):
    return Subject(gpu.load(folder, **options), reference_of_folder(folder), 1e-4)


def with_a_layer_on_disk(folder):
    pytest.importorskip("transformers")
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    return from_folder(folder, device_map=places | {"model.layers.1": "disk"})


def of_family(family, drafts):
    model = pytest.importorskip("support.families").tiny_model(family)
    backend = backend_of(model)
    assert backend.draft_support == drafts
    return Subject(backend, reference_of(model), 1e-4)


def logits_after(text):
    return random_values(64, *text).astype(np.float32)


def table(folder):
    return Subject(TableBackend(logits_after), lambda text: (logits_after(text), table_hidden_states(text)), 0)


def translated(folder):
    """The target has 30 of the draft's letters in the opposite order, and words that the draft has to spell."""
    for name, pieces in ("draft", LETTERS), ("target", WORDS):
        (folder / name).mkdir()
        write_tokenizer(folder / name, pieces)

    def reference(text):
        logits = logits_after([1 + LETTERS.index(letter) for token in text for letter in WORDS[token - 1]])
        return np.array([logits[0], *logits[30:0:-1], *[-np.inf] * 33]), None

    tokenizers = [Tokenizer(folder / name, name) for name in ("draft", "target")]
    return Subject(TranslatedBackend(TableBackend(logits_after), *tokenizers, 64), reference, 0)


BACKENDS = {
    "native f32": lambda folder: from_folder(folder, backend="native"),
    "native q8": lambda folder: from_folder(folder, 0.05, backend="native", weights="q8"),
    "native with LongRoPE": native_long_rope,
    "gpu": lambda folder: on_gpu(write_model(folder, dtype="F32")),
    "gpu with LongRoPE": lambda folder: on_gpu(write_family(folder, "phi3_longrope")),
    "gpu beside the CPU": lambda folder: on_gpu(write_model(folder, dtype="F32"), placement=gpu.split(1)),
    "transformers trees": lambda _: of_family("gemma3", "trees"),
    "transformers trees with LongRoPE": lambda _: of_family("phi3-longrope", "trees"),
    "transformers trees with a device map": with_a_layer_on_disk,
    "transformers chains": lambda _: of_family("bloom", "chains"),
    "transformers recurrent chains": lambda _: of_family("qwen3.5", "chains"),
    "transformers without rollback": lambda _: of_family("rwkv", "none"),
    "translated": translated,
    "table": table,
}


@pytest.fixture(scope="module", params=BACKENDS)
def subject(request, tmp_path_factory):
    return BACKENDS[request.param](tmp_path_factory.mktemp("model"))


@pytest.fixture
def backend(subject):
    return subject.backend


@pytest.fixture(params=[False, True], ids=["logits", "hidden states"])
def taps(request, backend):
    """The taps come in any order, and may repeat. A translated back end only drafts, so it has none."""
    return [2, 0, 1, 2] if request.param and not isinstance(backend, TranslatedBackend) else []


def test_only_our_own_arithmetic_has_a_version(backend):
    assert backend.arithmetic_version == (2 if isinstance(backend, SpecBackend) else None)


def chain(cache, tokens, logits_indices=None):
    parents = range(len(cache) - 1, len(cache) - 1 + len(tokens))
    return ForwardInput(cache, tokens, parents, range(len(tokens)) if logits_indices is None else logits_indices)


def prefilled(backend, tokens):
    backend.forward([chain(cache := backend.new_cache(), tokens, [])])
    return cache


def plain(backend, text, taps=()):
    """Return the logits and the hidden states of a text's last token, from a call that has nothing else."""
    ((logits, hidden),) = backend.forward([chain(backend.new_cache(), text, [len(text) - 1])], taps=taps)
    return logits.row(0).copy(), np.asarray(hidden[-1]).copy() if taps else None


def assert_close(found, expected, tolerance):
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected[np.isfinite(expected)]).max())


def check(backend, taps, *inputs_and_paths):
    """Run the inputs in one call. Each comes with the whole text that leads to each of its tokens."""
    inputs = [each for each, _ in inputs_and_paths]
    lengths = [len(each.cache) + len(each.tokens) for each in inputs]
    results = []
    for each, (logits, hidden) in zip(inputs, backend.forward(inputs, taps=taps), strict=True):
        assert hidden.shape == (len(each.tokens), len(taps), backend.hidden_size) if taps else hidden is None
        rows = {index: logits.row(row).copy() for row, index in enumerate(each.logits_indices)}
        results.append((rows, np.asarray(hidden).copy() if taps else None))
    assert [len(each.cache) for each in inputs] == lengths

    for (_, paths), (rows, hidden) in zip(inputs_and_paths, results, strict=True):
        for index, path in enumerate(paths):
            expected_logits, expected_hidden = plain(backend, path, taps)
            if index in rows:
                assert_close(rows[index], expected_logits, backend.logit_tolerance)
            if taps:
                assert_close(hidden[index], expected_hidden, backend.logit_tolerance)


def continuing(cache, text, tokens, logits_indices=None):
    """Return a chain for a cache that should hold `text`, with the paths of its tokens."""
    assert len(cache) == len(text)
    return chain(cache, tokens, logits_indices), [[*text, *tokens[: count + 1]] for count in range(len(tokens))]


def branching(cache, logits_indices=range(6)):
    """Return a tree for a cache that holds TEXT, with the paths of its tokens. The last starts from an earlier slot."""
    paths = [[*TEXT, *path] for path in ([1], [1, 2], [1, 2, 63], [1, 4], [1, 4, 35])] + [[*TEXT[:11], 6]]
    return ForwardInput(cache, [1, 2, 63, 4, 35, 6], [13, 14, 15, 14, 17, 10], logits_indices), paths


@pytest.mark.parametrize("text", [TEXT[:1], TEXT, TEXT * 2], ids=len)
def test_a_plain_call_agrees_with_the_reference(subject, text):
    backend, (logits, hidden) = subject.backend, subject.reference(text)
    assert logits.shape == (backend.vocab_size,)
    assert_close(plain(backend, text)[0], logits, subject.tolerance)
    if hidden is not None:
        assert hidden.shape == (backend.num_layers + 1, backend.hidden_size)
        for tap, expected in enumerate(hidden):
            assert_close(plain(backend, text, [tap])[1][0], expected, subject.tolerance)
        assert_close(plain(backend, text, [2, 0, 2])[1], hidden[[2, 0, 2]], subject.tolerance)


def test_a_text_may_come_in_chunks_of_any_size(backend, taps):
    cache, text = backend.new_cache(), TEXT + TEXT[:6]
    for start, end, logits_indices in (0, 5, []), (5, 6, [0]), (6, 19, []), (19, 20, [0]):
        check(backend, taps, continuing(cache, text[:start], text[start:end], logits_indices))


@pytest.mark.parametrize("logits_indices", [range(6), [1, 4], []], ids=str)
def test_each_node_of_a_tree_gets_the_results_of_its_own_chain(backend, taps, logits_indices):
    check(backend, taps, branching(prefilled(backend, TEXT), logits_indices))


def test_a_tree_may_grow_over_several_calls(backend, taps):
    backend.forward([branching(cache := prefilled(backend, TEXT))[0]])
    paths = [[*TEXT, 1, 2, 63, 8], [*TEXT, 1, 4, 9]]
    check(backend, taps, (ForwardInput(cache, [8, 9], [16, 17], [0, 1]), paths))


@pytest.mark.parametrize("node", range(6))
def test_keep_leaves_one_path(backend, node):
    tree, paths = branching(cache := prefilled(backend, TEXT))
    backend.forward([tree])
    cache.keep(len(TEXT) + node)
    check(backend, [], continuing(cache, paths[node], [11, 52]))


@pytest.mark.parametrize("length", [0, 3, 14, 16])
def test_trim_leaves_the_first_slots(backend, length):
    backend.forward([branching(cache := prefilled(backend, TEXT))[0]])
    cache.trim(length)
    check(backend, [], continuing(cache, [*TEXT, 1, 2][:length], [11, 52]))


def test_forks_change_independently_and_outlive_the_original(backend, taps):
    original = prefilled(backend, TEXT)
    first, second = original.fork(), original.fork()
    original.trim(3)
    check(backend, taps, continuing(original, TEXT[:3], [8, 9]))
    del original
    check(backend, taps, continuing(first, TEXT, [1, 2, 3]))
    check(backend, taps, continuing(second, TEXT, [4]))
    check(backend, taps, continuing(first, [*TEXT, 1, 2, 3], [5]))


def test_the_inputs_of_a_batch_do_not_affect_each_other(backend, taps):
    cache = prefilled(backend, TEXT)
    check(
        backend,
        taps,
        continuing(backend.new_cache(), [], TEXT[:4], []),
        branching(cache.fork()),
        continuing(backend.new_cache(), [], TEXT[::-1], [2, 13]),
        continuing(cache, TEXT, [9]),
    )


@pytest.mark.parametrize("vocab_size", [20, 64, 100])
def test_logits_are_cut_to_the_vocabulary_asked_for(backend, vocab_size):
    expected = plain(backend, TEXT)[0][:vocab_size]
    ((logits, _),) = backend.forward([chain(backend.new_cache(), TEXT, [13])], vocab_size)
    assert_close(logits.row(0), expected, backend.logit_tolerance)
    assert logits.top_k(0, 1)[0] == [expected.argmax()]


def test_a_bad_tap_is_refused_and_changes_no_cache(backend):
    cache = prefilled(backend, TEXT)
    for tap in (-1, backend.num_layers + 1, *[0] * isinstance(backend, TranslatedBackend)):
        with pytest.raises(ValueError, match=r"a tap must be from 0 to the number of layers|only drafts"):
            backend.forward([chain(cache, [1])], taps=[0, tap])
    check(backend, [], continuing(cache, TEXT, [2]))


@pytest.mark.parametrize("name", ["native", "transformers"])
def test_each_draft_source_gets_its_own_taps_through_the_engine(tmp_path, monkeypatch, name):
    pytest.importorskip("transformers")
    observed = []

    class Late(LookupSource):
        taps = (2, 1)

        def observe(self, state, step):
            observed.append((self.taps, step, np.asarray(step.output.hidden).copy()))

    class Early(Late):
        taps = (0,)

    monkeypatch.setitem(NAMED_SOURCES, "tapping", [Late, Early])
    folder = write_model(tmp_path, dtype="F32")
    engine = Engine(folder, f"tapping+{folder}", backend=name, tree="fanout:2x2", threads=1)
    engine.generate_many([TEXT * 18, TEXT[:3]], SamplingParams(seed=1, max_tokens=8, ignore_eos=True))

    reference, kinds = reference_of_folder(folder), set()
    for taps, step, hidden in observed:
        assert hidden.shape == (len(step.tokens), len(taps), 48)
        before = list(step.request.tokens[: step.start])
        if step.tree is None:
            paths = {index: before + list(step.tokens[: index + 1]) for index in (0, len(step.tokens) - 1)}
        else:
            paths = {0: [*before, step.tokens[0]]}
            for node in range(1, len(step.tree)):
                paths[node] = [*paths[step.tree.parents[node]], step.tokens[node]]
        for index, path in paths.items():
            assert_close(hidden[index], reference(path)[1][list(taps)], 1e-4)
        kinds.add((taps, "round" if step.was_drafted else "later chunk" if step.start and not step.tree else "other"))
    assert kinds == {(taps, kind) for taps in ((2, 1), (0,)) for kind in ("round", "later chunk", "other")}

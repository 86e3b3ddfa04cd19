"""Every accepted guess says which source it came from."""

from dataclasses import replace

import pytest
from support.drafters import Oracle
from support.engines import engine_of

from specrace import Engine, SamplingParams
from specrace.speculation.drafters.registry import NAMED_SOURCES
from specrace.speculation.drafters.source import LookupSource
from specrace.speculation.planner.acceptance_model import Feature

PARAMS = SamplingParams(seed=1, temperature=0.5, max_tokens=60, ignore_eos=True, trace=True)


@pytest.fixture(scope="module")
def plain(target):
    return engine_of(target).generate("hello", PARAMS)


def sources_of(engine, params=PARAMS, prompt="hello"):
    """Return each token's source, after checking that the chunks, the trace and the counts agree."""
    chunks = list(engine.stream(prompt, params))
    done, sources = chunks[-1].completion, [chunk.source for chunk in chunks]
    assert [chunk.drafted for chunk in chunks] == [source is not None for source in sources]
    assert [None, *(source for each in done.trace for source in each.sources)] == sources
    assert len(sources) - sources.count(None) == done.stats.accepted_tokens
    return sources


@pytest.mark.parametrize(("rule", "tree"), [("race", "chain:3"), ("race", "dynamic:6"), ("spectr", "fanout:2x2")])
def test_a_draft_model_is_named(target, good, rule, tree):
    assert set(sources_of(engine_of(target, good, rule, tree))) == {None, "model"}


def test_a_users_drafter_is_named_by_its_class(target, plain):
    sources = sources_of(engine_of(target, Oracle(plain.token_ids), tree="chain:3"))
    assert sources[:6] == [None, "Oracle", "Oracle", "Oracle", None, "Oracle"]


def test_a_copy_is_lookups_and_a_familiar_pair_is_recyclings(table_model):
    def counting(text):
        return [9.0 * (token == (text[-1] + 1) % 40) for token in range(64)]

    engine, greedy = engine_of(table_model(counting), tree="dynamic:4", lookup=True), replace(PARAMS, temperature=0)
    assert set(sources_of(engine, greedy, [*range(40), *range(8)])) == {None, "lookup"}
    engine._core._drafter._sources[0].clear()  # Only the n-grams of the first reply are forgotten.
    assert set(sources_of(engine, replace(greedy, max_tokens=20), [5])) == {None, "recycling"}


def test_the_source_with_the_best_evidence_gets_the_credit(folders, plain):
    engine = Engine(folders["target"], f"lookup+{folders['bad']}", tree="dynamic:6", threads=1)
    sources = sources_of(engine, replace(PARAMS, prediction=plain.text))
    assert sources.count("prediction") > 0.8 * (len(sources) - sources.count(None)) > 20
    engine = Engine(folders["target"], f"lookup+{folders['good']}", tree="dynamic:6", threads=1)
    sources = sources_of(engine)
    assert sources.count("model") > 0.7 * (len(sources) - sources.count(None)) > 20


@pytest.mark.parametrize("draft", ["lookup+citing", "citing+lookup+{good}"])
def test_a_citation_goes_first_and_is_asked_for_only_when_accepted(folders, plain, monkeypatch, draft):
    asked = []

    class Citing(LookupSource):
        name, features = "citing", (Feature(weight=0.01, weight_beside_model=0.01, deviation=0.001),)

        def index(self, node):
            return len(node.request.tokens) - node.request.num_prompt_tokens + node.tree.depths[node.id]

        def suggest(self, state, node, evidence):
            evidence.setdefault(plain.token_ids[self.index(node)], []).append((self.features[0], 1))

        def origin(self, state, node, token):
            asked.append(index := self.index(node))
            return f"notes.txt:{index}" if index >= 30 else self.name

    monkeypatch.setitem(NAMED_SOURCES, "citing", [Citing])
    engine = Engine(folders["target"], draft.format(**folders), tree="dynamic:6", threads=1)
    sources = sources_of(engine, replace(PARAMS, prediction=plain.text))
    assert asked == [index for index, source in enumerate(sources) if source]
    assert all(sources[index] == f"notes.txt:{index}" for index in asked if index >= 30) and asked[-1] > 50
    assert "prediction" in sources[:30]

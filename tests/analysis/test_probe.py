"""For drafters other than a single model, too, what `analyze` finds is what the engine does."""

import dataclasses

import numpy as np
import pytest
from support.head_checkpoints import write_pair
from support.tables import TableBackend, random_table

from specrace import Drafter, SamplingParams, TokenTree
from specrace.analysis.analyze.analyzer import Analyzer
from specrace.config import EngineConfig
from specrace.engine.api import engine_over
from specrace.engine.core import EngineCore
from specrace.speculation.drafters.ngram_lookup import NgramLookup
from specrace.speculation.drafters.registry import NAMED_SOURCES
from specrace.speculation.drafters.source import LookupSource
from specrace.speculation.planner.acceptance_model import Feature
from specrace.speculation.speculative_config import LoadedModels

PROMPTS = [[1, 2], [2, 3], [3, 1]]
PARAMS = SamplingParams(temperature=0.7, seed=10, max_tokens=100)
TABLE = random_table(6, 0, spread=2)


def likeliest(text):
    return np.argsort(-TABLE(text)).tolist()


class Fading(LookupSource):
    """Like a head, it guesses well at the root and worse further down. A rank per token would overrate it."""

    features = (Feature(1, 1, 1e-6),)

    def suggest(self, state, node, evidence):
        ranking = likeliest(node.suffix) if node.tree.depths[node.id] < 2 else likeliest(node.suffix)[::-1]
        evidence.update({token: [(self.features[0], -rank)] for rank, token in enumerate(ranking[:3])})


class TwoChains(Drafter):
    def propose(self, requests, budgets):
        trees = [TokenTree(request.tokens[-1]) for request in requests]
        for request, tree in zip(requests, trees, strict=True):
            for first in likeliest(request.tokens)[:2]:
                tree.add_chain([first, likeliest((*request.tokens, first))[0], 1])
        return trees


def compare(models, trees, params=PARAMS, least=1.3):
    """Return the tokens per call of each tree, as analyzed and as decoded."""
    (found,) = Analyzer([models], list(enumerate(PROMPTS)), params).run(12, 1, {}, lambda outcome: None).drafts
    race, analyzed, decoded = found.rules["race"], [], []
    for shape, size in trees:
        config = EngineConfig(tree=f"{shape}:{size}", acceptance=race.acceptance if shape == "optimal" else None)
        each = [dataclasses.replace(params, seed=params.seed + index) for index in range(len(PROMPTS))]
        stats = [done.stats for done in engine_over(EngineCore(models, config)).generate_many(PROMPTS, each)]
        analyzed.append(race.shapes[shape][size - 1].measured.value)
        decoded.append(sum(each.new_tokens - 1 for each in stats) / sum(each.target_calls for each in stats))
    assert list(found.rules) == ["race"] and found.kl_bits is None and min(decoded) > least
    return analyzed, decoded, race


def test_a_source_that_fades_with_depth_gets_exactly_the_engines_figures(table_model, monkeypatch):
    monkeypatch.setitem(NAMED_SOURCES, "fading", [Fading])
    models = LoadedModels(table_model(TABLE), "fading", source_names=("fading",))
    analyzed, decoded, race = compare(models, [("chain", 1), ("chain", 12), ("batch", 2), ("optimal", 12)])
    assert analyzed == decoded
    assert race.shapes["chain"][-1].predicted.value > 1.2 * analyzed[1]


def test_a_users_drafter_gets_exactly_the_engines_figures_for_each_budget(table_model):
    models = LoadedModels(table_model(TABLE), "own", user_drafter=TwoChains())
    analyzed, decoded, _ = compare(models, [("dynamic", size) for size in (1, 2, 4, 12)])
    assert analyzed == decoded == sorted(set(decoded))


def test_ngram_lookup_with_a_model_is_close_to_the_engine(table_model, monkeypatch):
    """Token recycling would come out too low, as it learns from verified guesses and a replay verifies none."""
    monkeypatch.setitem(NAMED_SOURCES, "lookup", [NgramLookup])
    draft = TableBackend(random_table(6, 1, spread=0.7, like=TABLE))
    models = LoadedModels(table_model(TABLE), "both", (draft,), ("lookup",))
    analyzed, decoded, _ = compare(models, [("chain", 3), ("chain", 12), ("optimal", 8)])
    assert analyzed == pytest.approx(decoded, rel=0.15)


@pytest.mark.parametrize("kind", ["mtp", "assistant_ordered", "dflash_sliding", "dspark", "pard"])
def test_a_head_gets_exactly_the_engines_figures(tmp_path, kind):
    target, draft = write_pair(tmp_path, kind)
    models = EngineCore.load(EngineConfig(model=target, draft=draft, threads=1)).models
    hot = dataclasses.replace(PARAMS, temperature=4, max_tokens=30, ignore_eos=True)  # Random heads then guess well.
    analyzed, decoded, _ = compare(models, [("chain", 12), ("optimal", 8)], hot, least=1.1)
    assert analyzed == decoded

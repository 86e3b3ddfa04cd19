"""Sources combine in one tree, and a new one needs only a class and a line in the registry."""

import pytest
from support.engines import visible

from specrace import Engine, SamplingParams, SpecraceError
from specrace.speculation.drafters.registry import NAMED_SOURCES
from specrace.speculation.drafters.source import LookupSource
from specrace.speculation.planner.acceptance_model import Feature

PARAMS = SamplingParams(seed=1, temperature=0.5, max_tokens=80, ignore_eos=True)


@pytest.fixture(scope="module")
def plain(folders):
    return Engine(folders["target"], "none", threads=1).generate("hello", PARAMS)


def run(folders, draft, params=PARAMS, **options):
    engine = Engine(folders["target"], draft.format(**folders), threads=1, **{"tree": "dynamic:6"} | options)
    return engine.generate("hello", params)


@pytest.mark.parametrize("tree", ["dynamic:6", "chain:3"])
def test_a_model_and_lookup_each_add_to_the_tree(folders, plain, tree):
    predicting = SamplingParams(**vars(PARAMS) | {"prediction": plain.text})
    both, model = run(folders, " Lookup + {bad}", predicting, tree=tree), run(folders, "{bad}", tree=tree)
    assert visible(both) == visible(model) == visible(plain)
    assert both.stats.tokens_per_call > 2 * model.stats.tokens_per_call
    assert run(folders, "{good}+lookup", tree=tree).stats.tokens_per_call > 1.5 * model.stats.tokens_per_call


@pytest.mark.parametrize("draft", ["{bad}+{good}", "{good}+{bad}+lookup", "self+lookup"])
def test_the_better_of_several_models_is_believed(folders, plain, draft):
    done = run(folders, draft)
    assert visible(done) == visible(plain)
    assert done.stats.tokens_per_call > 1.5 * run(folders, "{bad}").stats.tokens_per_call


def test_the_name_lists_the_parts_and_a_folder_may_have_a_plus(folders, tmp_path):
    assert Engine(folders["target"], f"LOOKUP+{folders['good']}").draft == f"lookup+{folders['good']}"
    (tmp_path / "c++").symlink_to(folders["good"])
    assert Engine(folders["target"], str(tmp_path / "c++")).draft == str(tmp_path / "c++")
    assert Engine(folders["target"], f"lookup+{tmp_path}/c++").draft == f"lookup+{tmp_path}/c++"


@pytest.mark.parametrize(
    ("draft", "options", "cause"),
    [
        ("lookup+", {}, 'joined by "\\+"'),
        ("auto+lookup", {}, "without auto or none"),
        ("lookup+{good}", {"rule": "rejection", "tree": "auto"}, "only one source"),
    ],
)
def test_a_bad_combination_is_refused(folders, draft, options, cause):
    with pytest.raises(SpecraceError, match=cause):
        run(folders, draft, **options)


def test_a_registered_source_is_named_and_learns_its_weight(folders, plain, monkeypatch):
    class Cheat(LookupSource):
        features = (Feature(weight=-2, weight_beside_model=-2, deviation=2),)

        def suggest(self, state, node, evidence):
            index = len(node.request.tokens) - node.request.num_prompt_tokens + node.tree.depths[node.id]
            evidence.setdefault(plain.token_ids[index], []).append((self.features[0], 1))

    monkeypatch.setitem(NAMED_SOURCES, "cheat", [Cheat])
    for draft in ("cheat", "cheat+{bad}"):
        done = run(folders, draft)
        assert visible(done) == visible(plain) and done.stats.tokens_per_call > 3


def test_a_source_sees_every_token_and_its_state_is_reused_with_the_prefix(folders, monkeypatch):
    prefixes = []

    class Recorder(LookupSource):
        def open(self, request, prefix):
            prefixes.append(prefix)
            return []

        def observe(self, state, step):
            state.append((step.start, len(step.tokens), step.tree is None))

        def close(self, state, request):
            return state

    monkeypatch.setitem(NAMED_SOURCES, "recorder", [Recorder])
    engine = Engine(folders["target"], "recorder", tree="chain:0", threads=1)
    for _ in range(2):
        engine.generate([1] * 300, SamplingParams(max_tokens=3, ignore_eos=True))
    engine.clear_cache()
    engine.generate([1] * 300, SamplingParams(max_tokens=1))
    assert prefixes == [None, [(0, 240, True), (240, 60, True), (300, 1, False), (301, 1, False)], None]


@pytest.mark.parametrize("draft", ["wild", "wild+{good}"])
def test_guesses_outside_the_vocabulary_are_dropped(folders, monkeypatch, draft):
    class Wild(LookupSource):
        features = (Feature(weight=5, weight_beside_model=5, deviation=0.01),)

        def suggest(self, state, node, evidence):
            for token in (-1, 64, 2**40):
                evidence.setdefault(token, []).append((self.features[0], 1))

    monkeypatch.setitem(NAMED_SOURCES, "wild", [Wild])
    params = SamplingParams(**vars(PARAMS) | {"repetition_penalty": 1.2})
    assert visible(run(folders, draft, params)) == visible(run(folders, "none", params))


def test_a_feature_that_its_source_does_not_list_is_named(folders, monkeypatch):
    class Forgetful(LookupSource):
        def suggest(self, state, node, evidence):
            evidence[1] = [(Feature(weight=1, weight_beside_model=0, deviation=1), 1)]

    monkeypatch.setitem(NAMED_SOURCES, "forgetful", [Forgetful])
    with pytest.raises(SpecraceError, match="add it to the source's `features`"):
        run(folders, "forgetful")

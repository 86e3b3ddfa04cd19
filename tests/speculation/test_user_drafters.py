"""What a user's drafter can see of the target, and say about its guesses."""

import dataclasses
import gc
import json
import weakref

import numpy as np
import pytest
from support.drafters import Oracle
from support.engines import engine_of, visible
from support.head_checkpoints import write_pair
from support.tables import random_table, table_hidden_states

from specrace import Drafter, DraftRequest, Engine, SamplingParams, SpecraceError, TokenTree

PARAMS = SamplingParams(seed=1, temperature=0.8, max_tokens=40, ignore_eos=True)
TABLE = random_table(16, seed=0, spread=2)


class Watcher(Oracle):
    """Keeps the hidden states of the text, and the logits of every node."""

    target_layers = (-1, 1)

    def start(self, request):
        self.hidden, self.logits = [], {}

    def observe_target(self, request, output):
        assert output.start == len(self.hidden)
        self.hidden += list(output.hidden[output.kept])
        for node in range(len(output.tree)):
            self.logits[*request.tokens[: output.start + 1], *output.tree.path(node)] = output.logits(node)


@pytest.mark.parametrize("tree", ["chain:3", "chain:0"])
def test_it_sees_the_states_of_the_whole_text_and_the_logits_of_rejected_guesses(table_model, tree):
    model, prompt = table_model(TABLE), [index % 16 for index in range(300)]
    output = engine_of(model).generate(prompt, PARAMS).token_ids
    engine = engine_of(model, watcher := Watcher(output, wrong_at=range(0, 40, 3)), tree=tree)
    for _ in range(2):  # The prefix cache must not hide the prompt from it.
        done, text = engine.generate(prompt, PARAMS), prompt + output
        expected = [table_hidden_states(text[:end])[[2, 1]] for end in range(1, len(text))]
        assert done.token_ids == output and np.array_equal(watcher.hidden, expected)
    rows = {key: row for key, row in watcher.logits.items() if row is not None}
    assert len(rows) == done.stats.target_calls + done.stats.drafted_tokens
    assert all(np.array_equal(row, TABLE(key).astype(np.float32)) for key, row in rows.items())


def test_both_back_ends_give_the_same_arrays(folders):
    watchers = [Watcher([5] * 40), Watcher([5] * 40)]
    for watcher, options in zip(watchers, [{}, {"backend": "transformers", "dtype": "float32"}], strict=True):
        engine = Engine(folders["target"], watcher, tree="chain:2", threads=1, **options)
        engine.generate("hello", dataclasses.replace(PARAMS, max_tokens=3))
    native, torch = (np.array(watcher.hidden) for watcher in watchers)
    assert native.dtype == torch.dtype == np.float32 and native.shape[:2] == (7, 2)
    assert np.allclose(native, torch, atol=0.03 * np.abs(native).max())


class Racer(Drafter):
    """Runs the race on a table's logits."""

    def __init__(self, logits_after, count=1):
        self.logits_after, self.count = logits_after, count

    def propose(self, requests, budgets):
        trees = [TokenTree(request.tokens[-1]) for request in requests]
        for request, tree in zip(requests, trees, strict=True):
            node = 0
            while tree.depths[node] < 3:
                path = tree.path(node)
                ranking = request.race(self.logits_after((*request.tokens, *path)), path, self.count)
                node, *_ = [tree.add(node, token, chance=chance) for token, chance in ranking.items()]
        return trees


@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 0}, {"top_p": 0.7, "repetition_penalty": 1.5, "logit_bias": {3: 2.0}}], ids=str
)
def test_with_the_targets_logits_the_race_guesses_every_token(table_model, settings):
    engine = engine_of(table_model(TABLE), Racer(TABLE), tree="chain:3")
    params = [dataclasses.replace(PARAMS, seed=seed, **settings) for seed in range(3)]
    for done in engine.generate_many([[1, 2]] * 3, params):
        assert done.stats.accepted_tokens == done.stats.drafted_tokens == 29


class Decoy(Drafter):
    """Guesses a wrong token first and the right one second, in turn with the other order."""

    def __init__(self, output, *, with_chances):
        self.output, self.chances = output, (0.9, 0.05) if with_chances else (None, None)

    def propose(self, requests, budgets):
        (request,), tree = requests, TokenTree(requests[0].tokens[-1])
        right = self.output[len(request.tokens) - request.num_prompt_tokens]
        guesses = [(right, self.chances[0], "sure"), ((right + 1) % 16, self.chances[1], "unsure")]
        for token, chance, source in guesses[:: 1 if len(request.tokens) % 4 < 2 else -1]:
            tree.add(0, token, chance=chance, source=source)
        return [tree]


def test_chances_decide_which_guesses_are_worth_a_row(table_model):
    model, params = table_model(TABLE), dataclasses.replace(PARAMS, temperature=0)
    output, weights = engine_of(model).generate([1, 2], params).token_ids, {True: [], False: []}
    for with_chances, seen in weights.items():
        engine = engine_of(model, Decoy(output, with_chances=with_chances), tree="batch:2")
        engine._core._runner._planner.prune = lambda trees, seen=seen: seen.append(trees[0].weights[1:]) or trees
        assert {chunk.source for chunk in engine.stream([1, 2], params)} == {None, "sure"}
    assert sorted(weights[True][0]) == pytest.approx([0.05, 0.9])
    assert min(map(max, weights[True])) > 0.89 and np.mean(list(map(max, weights[False]))) < 0.7


@pytest.mark.parametrize("tree", ["dynamic:6", "chain:4", "auto"])
@pytest.mark.parametrize("others", [["lookup"], ["lookup+{bad}"]])
def test_it_joins_other_sources_in_one_tree(folders, others, tree):
    """The drafter knows only the second half of the reply, and the prediction only the first."""
    params = dataclasses.replace(PARAMS, max_tokens=60)
    plain = Engine(folders["target"], "none", threads=1).generate("hello", params)
    draft = [*(each.format(**folders) for each in others), Oracle(plain.token_ids, wrong_at=range(30))]
    engine = Engine(folders["target"], draft, tree=tree, threads=1)
    chunks = list(engine.stream("hello", dataclasses.replace(params, prediction=plain.text[:30])))
    assert visible(chunks[-1].completion) == visible(plain)
    assert engine.draft.startswith("lookup+") and engine.draft.endswith("+Oracle")
    if tree != "auto":  # How much that drafts depends on the clock.
        sources = [chunk.source for chunk in chunks]
        assert sources[:30].count("prediction") > 15 and sources[30:].count("Oracle") > 12


def test_beside_a_head_it_gets_its_own_layers(tmp_path):
    target, head = write_pair(tmp_path, "eagle3_specforge")
    output = Engine(target, "none", threads=1).generate([1, 2], PARAMS).token_ids
    alone, joined = Watcher(output), Watcher(output)
    for draft in (alone, [head, joined]):
        assert Engine(target, draft, tree="dynamic:4", threads=1).generate([1, 2], PARAMS).token_ids == output
    assert len(alone.hidden) == 41 and np.array_equal(alone.hidden, joined.hidden)


@pytest.mark.parametrize(
    ("draft", "options", "cause"),
    [
        ([], {}, "draft is"),
        (["lookup", 3], {}, "draft is"),
        (["auto", Oracle([])], {}, "without auto or none"),
        ([Oracle([]), Oracle([])], {}, "only one Drafter"),
        (["lookup", Oracle([])], {"rule": "rejection"}, "only one source"),
    ],
)
def test_a_bad_list_of_drafts_is_refused(folders, draft, options, cause):
    with pytest.raises(SpecraceError, match=cause):
        Engine(folders["target"], draft, threads=1, **options)


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda request, output: output.hidden, "set its target_layers"),
        (lambda request, output: output.logits(99), "node is 99"),
        (lambda request, output: request.race([[1.0, 2.0]]), "a row of logits"),
        (lambda request, output: request.race([1.0, np.nan]), "a row of logits"),
        (lambda request, output: request.race("abc"), "a row of logits"),
        (lambda request, output: request.race([1.0], count=0), "count is 0"),
        (lambda request, output: request.race([1.0], [-1]), "a token of path"),
        (lambda request, output: DraftRequest(0, (1,), 1, ()).race([1.0]), "one that the engine made"),
        (lambda request, output: TokenTree(0).add(0, 1, chance=1.5), "chance is 1.5"),
        (lambda request, output: TokenTree(0).add_chain([1], source=7), "source is 7"),
    ],
)
def test_a_misuse_names_its_cause(table_model, misuse, cause):
    drafter = Oracle([])
    drafter.observe_target = misuse
    with pytest.raises(SpecraceError, match=cause):
        engine_of(table_model(TABLE), drafter).generate([1, 2], PARAMS)


@pytest.mark.parametrize("layers", [-1, [3], [-4], "0", [1.0]], ids=str)
def test_layers_that_the_target_lacks_are_refused(table_model, layers):
    drafter = Oracle([])
    drafter.target_layers = layers
    with pytest.raises(SpecraceError, match="target_layers"):
        engine_of(table_model(TABLE), drafter)


def test_a_request_lasts_as_plain_data_and_an_output_does_not(table_model):
    drafter, seen = Oracle([]), []
    drafter.observe_target = lambda *arguments: seen.append(arguments)
    done = engine_of(table_model(TABLE), drafter).generate([1, 2], PARAMS)
    request, output = seen[0]
    assert list(request.race(TABLE(request.tokens))) == done.token_ids[1:2]
    assert json.loads(json.dumps(dataclasses.asdict(request)))["tokens"] == [1, 2, done.token_ids[0]]
    with pytest.raises(SpecraceError, match="after observe_target"):
        output.logits(0)


@pytest.mark.parametrize(("tree", "rule"), [("chain:3", "race"), ("dynamic:3", "race"), ("batch:3", "rejection")])
def test_alone_it_chooses_the_shape_and_a_fixed_tree_only_limits_the_size(table_model, tree, rule):
    class Fork(Drafter):
        def propose(self, requests, budgets):
            proposal = TokenTree(requests[0].tokens[-1])
            unlikely = proposal.add(0, 5, chance=0)
            proposal.add(0, 6, chance=0.9)
            proposal.add_chain([7, 8], unlikely)
            return [proposal]

    engine = engine_of(table_model(TABLE), Fork(), tree=tree, rule=rule)
    first, *_ = engine.generate([1, 2], dataclasses.replace(PARAMS, trace=True)).trace
    assert (list(first.tokens[1:]), list(first.parents[1:])) == ([5, 6, 7], [0, 0, 1])


def test_a_round_leaves_no_cycle_that_keeps_the_drafter_in_memory(table_model):
    drafter = Oracle([5] * 40)
    alive, engine = weakref.ref(drafter), engine_of(table_model(TABLE), drafter, tree="chain:2")
    del drafter
    gc.disable()
    try:
        engine.generate([1, 2], PARAMS)
        del engine
        assert alive() is None
    finally:
        gc.enable()

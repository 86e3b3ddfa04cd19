"""What a user's rule can see of the two models."""

import dataclasses

import numpy as np
import pytest
from support.engines import engine_of, load
from support.family_models import write_family
from support.head_checkpoints import write_pair
from support.native import some_tokens
from support.tables import TableBackend, random_table

from specrace import Engine, Rule, SamplingParams, SpecraceError

PARAMS = SamplingParams(seed=1, temperature=0.7, top_k=5, repetition_penalty=1.3, max_tokens=20, ignore_eos=True)
TARGET = random_table(16, seed=0, spread=2)
DRAFT = random_table(16, seed=1, like=TARGET)


class Looking(Rule):
    """Calls `look` at every node of the tree, with the path to it."""

    def __init__(self, look):
        self.look, self.output = look, []

    def visit(self, node, text):
        self.look(node, text)
        for guess in node.guesses:
            self.visit(node.child(guess), (*text, guess))

    def verify(self, node):
        self.visit(node, tuple(self.output))
        while node is not None:
            self.output.append(token := node.choose(node.target))
            yield token
            node = node.child(token)


@pytest.mark.parametrize("temperature", [0, 0.7])
@pytest.mark.parametrize("tree", ["chain:3", "fanout:2x2", "chain:0"])
def test_every_node_has_both_models_raw_logits(table_model, tree, temperature):
    prompt, params, seen = (
        [index % 15 for index in range(300)],
        dataclasses.replace(PARAMS, temperature=temperature),
        [],
    )

    def look(node, text):
        seen.append(text)
        text = (*prompt, *text)
        assert np.array_equal(node.target_logits, TARGET(text).astype(np.float32))
        assert np.array_equal(node.probabilities(node.target_logits), node.target)
        # The draft lacks token 15, and reads it as token 0.
        narrower = DRAFT(tuple(token % 15 for token in text))[:15].astype(np.float32)
        assert np.array_equal(node.draft_logits, [*narrower, -np.inf])

    def run(look):
        draft = TableBackend(lambda text: DRAFT(text)[:15])
        return engine_of(table_model(TARGET), draft, Looking(look), tree).generate(prompt, params)

    done = run(look)
    assert len(seen) == 1 + done.stats.target_calls + done.stats.drafted_tokens
    assert done.token_ids == run(lambda node, text: None).token_ids and not done.stats.lossy


def test_only_a_node_without_guesses_costs_a_draft_call(table_model):
    def num_calls(look):
        draft = TableBackend(DRAFT)
        done = engine_of(table_model(TARGET), draft, Looking(look), "chain:3").generate([1, 2], PARAMS)
        return len(draft.rows_per_call), done.stats.target_calls

    usual, num_rounds = num_calls(lambda node, text: None)
    assert num_calls(lambda node, text: node.guesses and node.draft_logits)[0] == usual
    # Each round has one leaf. The first token takes a call too, and splits the prompt's in two.
    assert num_calls(lambda node, text: node.draft_logits)[0] == usual + num_rounds + 2


@pytest.mark.parametrize("max_positions", [None, 6])
def test_there_are_no_draft_logits_without_a_model_or_past_its_context(table_model, max_positions):
    draft, seen = max_positions and TableBackend(DRAFT, max_positions), {}
    rule = Looking(lambda node, text: seen.update({2 + len(text): node.draft_logits is not None}))
    engine_of(table_model(TARGET), draft, rule, "chain:3", lookup=True).generate([1, 2], PARAMS)
    assert len(seen) >= 20 and seen == {length: length <= (max_positions or 0) for length in seen}


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_a_draft_that_forgets_can_be_called_in_the_middle_of_a_round(tmp_path, family):
    """The draft is a second copy of the target, so it has the same bits."""
    folder, same = write_family(tmp_path, family, "BF16"), []
    rule = Looking(lambda node, text: same.append(np.array_equal(node.draft_logits, node.target_logits)))
    engine_of(load(folder), load(folder), rule, "fanout:2x1").generate(some_tokens(70), PARAMS)
    assert len(same) > 30 and all(same)


@pytest.mark.parametrize("kind", ["eagle3_specforge", "pard"])
def test_a_head_on_the_targets_states_has_logits_only_where_it_guessed(tmp_path, kind):
    seen = set()
    rule = Looking(lambda node, text: seen.add((bool(node.guesses), node.draft_logits is not None)))
    Engine(*write_pair(tmp_path, kind), rule=rule, tree="chain:2", threads=1).generate(some_tokens(9), PARAMS)
    assert seen == {(True, True), (False, kind == "pard")}


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_real_back_ends_give_logits_and_embeddings(folders, backend):
    from safetensors.torch import load_file

    table = load_file(f"{folders['target']}/model.safetensors")["model.embed_tokens.weight"].float().numpy()
    seen = []

    def look(node, text):
        assert np.allclose(node.draft_logits, node.target_logits, atol=1e-3)  # The draft is the target itself.
        assert np.array_equal(node.embeddings([7, 0, 63]), table[[7, 0, 63]])
        seen.append(text)

    options = {"backend": backend, "draft_weights": "stored", "threads": 1}
    options |= {"dtype": "float32"} if backend == "transformers" else {}
    engine = Engine(folders["target"], folders["target"], rule=Looking(look), tree="fanout:2x1", **options)
    engine.generate("hello", dataclasses.replace(PARAMS, max_tokens=6))
    assert len(seen) > 10


@pytest.mark.parametrize(
    ("look", "cause"),
    [
        (lambda node, text: node.probabilities([1.0, 2.0]), "2 logits; it takes 64"),
        (lambda node, text: node.probabilities(node.target_logits - np.inf), "not all -inf"),
        (lambda node, text: node.embeddings([64]), "from 0 to 63"),
        (lambda node, text: node.embeddings(5), "a list of token ids"),
        (lambda node, text: node.embeddings([1.5]), "a list of token ids"),
    ],
)
def test_a_misuse_names_its_cause(target, look, cause):
    with pytest.raises(SpecraceError, match=cause):
        engine_of(target, rule=Looking(look)).generate("hello", PARAMS)

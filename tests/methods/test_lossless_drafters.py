"""Each drafter in examples/methods/ follows its paper, and keeps the text."""

import ast
import threading
import time
from dataclasses import replace

import numpy as np
import pytest
from support.engines import engine_of
from support.methods import METHODS, method
from support.tables import random_table

import specrace
from specrace import SamplingParams, SpecraceError

Lookahead, Amusd = method("lookahead", "Lookahead"), method("amusd", "Amusd")
GREEDY = SamplingParams(temperature=0, max_tokens=60, trace=True)
TARGET = random_table(12, seed=0, spread=2)


@pytest.mark.parametrize("file", sorted(METHODS.glob("*.py")), ids=lambda file: file.name)
def test_a_method_imports_only_public_names(file):
    nodes = [node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.ImportFrom)]
    (ours,) = (node for node in nodes if node.module.startswith("specrace"))
    assert ours.module == "specrace" and {each.name for each in ours.names} <= set(specrace.__all__)
    assert "._" not in file.read_text()


def test_lookahead_verifies_the_window_and_the_ngrams_of_its_paper(table_model):
    """The reference keeps the window by iteration, and finds what each token sees from the paper's mask."""
    prompt, (width, ngram, pool_size) = list(range(12)), (4, 4, 2)
    drafter = Lookahead()
    drafter.width, drafter.ngram, drafter.pool_size = width, ngram, pool_size
    done = engine_of(table_model(TARGET), drafter, tree="dynamic:17").generate(prompt, GREEDY)
    text, levels, ngrams, num_pooled = prompt + done.token_ids, np.array(prompt[::-1]).reshape(4, 3).T, [], 0

    for traced in (each for each in done.trace if each.position + 8 < len(text)):  # Later trees are cut to max_tokens.
        levels[0, 0] = root = text[traced.position - 1]
        seen = {(row, at): (*levels[0, 1 : at + 1], *levels[1 : row + 1, at]) for row, at in np.ndindex(levels.shape)}
        pooled = [each[1:] for each in dict.fromkeys(reversed(ngrams)) if each[0] == root][:pool_size]
        paths = [()]
        for token, parent in zip(traced.tokens[1:], traced.parents[1:], strict=True):
            paths.append((*paths[parent], token))
        assert set(paths) == {*seen.values(), *(each[:end] for each in pooled for end in range(ngram))}
        newest = [TARGET((*text[: traced.position], *seen[ngram - 2, at])).argmax() for at in range(width)]
        ngrams += map(tuple, np.vstack([levels, newest]).T.tolist())
        levels, num_pooled = np.vstack([levels[1:], newest]), num_pooled + traced.sources.count("pool")
    assert num_pooled > 15 and not drafter.windows


@pytest.mark.parametrize("tree", ["dynamic:55", "chain:5", "auto"])
@pytest.mark.parametrize("temperature", [0, 0.7])
def test_lookahead_keeps_the_texts_of_a_batch(table_model, tree, temperature):
    model, prompts, params = table_model(TARGET), [[3], [1, 2, 5]], replace(GREEDY, temperature=temperature, seed=0)
    texts = [
        engine.generate_many(prompts, params) for engine in (engine_of(model, Lookahead(), tree=tree), engine_of(model))
    ]
    assert [done.token_ids for done in texts[0]] == [done.token_ids for done in texts[1]]


def counting(text, skip=None):
    return 9.0 * (np.arange(64) == (text[-1] + 1 + (text[-1] == skip)) % 64)


def test_amusd_drafts_during_the_targets_calls_and_rolls_back_after_a_miss(table_model):
    """Each call of the target lasts until the draft is 6 tokens ahead, which it never is if the two take turns."""
    drafter = Amusd(engine_of(table_model(lambda text: counting(text, skip=20))))
    model, num_threads = table_model(counting), threading.active_count()
    forward = model.backend.forward

    def slow_forward(inputs, **options):
        (writer,), deadline = drafter.writers.values(), time.monotonic() + 20
        while len(writer.tokens) < len(inputs[0].cache) + len(inputs[0].tokens) + 6:
            assert time.monotonic() < deadline
            time.sleep(0.001)
        return forward(inputs, **options)

    model.backend.forward = slow_forward
    done = engine_of(model, drafter, tree="chain:4").generate([0], replace(GREEDY, max_tokens=40))
    assert done.token_ids == list(range(1, 41))
    rounds = {each.tokens[0]: each.tokens[1:] for each in done.trace}
    assert [rounds[root] for root in (1, 6, 11, 16)] == [list(range(root + 1, root + 5)) for root in (1, 6, 11, 16)]
    # Its 22 in place of 21 is never verified, as the target's own token shows the miss. It then goes on from 21.
    assert all(guesses == list(range(root + 1, root + 1 + len(guesses))) for root, guesses in rounds.items())
    assert done.stats.target_calls <= 9 and threading.active_count() <= num_threads


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_amusd_keeps_the_texts_of_a_batch(table_model, temperature):
    model, prompts, params = table_model(TARGET), [[3], [1, 2, 5]], replace(GREEDY, temperature=temperature, seed=0)
    drafter = Amusd(engine_of(table_model(random_table(12, seed=1, like=TARGET))))
    texts = [
        engine.generate_many(prompts, params)
        for engine in (engine_of(model, drafter, tree="chain:8"), engine_of(model))
    ]
    assert [done.token_ids for done in texts[0]] == [done.token_ids for done in texts[1]] and not drafter.writers


def test_amusd_reports_an_error_of_its_draft(table_model):
    drafter, model = Amusd(engine_of(table_model(counting, max_positions=4))), table_model(counting)
    forward = model.backend.forward

    def after_the_draft(inputs, **options):
        next(iter(drafter.writers.values())).writing.exception(timeout=20)
        return forward(inputs, **options)

    model.backend.forward = after_the_draft
    with pytest.raises(SpecraceError, match="context"):
        engine_of(model, drafter, tree="chain:4").generate([0] * 9, GREEDY)

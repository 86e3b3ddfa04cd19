"""Records a head's draft logits inside a running engine, and compares them with its reference implementation's.

A random head is hardly ever right. So the recorder notes what the head returns, and gives the engine scripted guesses
instead. The rounds then include rejections at each depth, and acceptances along first and second branches.
"""

import json
from pathlib import Path
from unittest import mock

import numpy as np
from support.head_configs import VOCAB_SIZE

from specrace import SamplingParams
from specrace.engine.api import core_of
from specrace.sampling.host_logits import HostLogits
from specrace.utils.isa import chosen_isa, sampler_kernels

PROMPT = [11, 42, 7, 63, 25, 30]
WIDTHS = (2, 2, 1)
TREE = "fanout:" + "x".join(map(str, WIDTHS))
# For each round, this is the rank of the right token among the guesses of each depth, as long as it is among them.
ROUNDS = [(0, 0, 0), (), (1,), (1, 1, 0), (0, 1), ()]
NUM_NEW_TOKENS = 1 + sum(1 + len(ranks) for ranks in ROUNDS) + len(WIDTHS)
EXPECTED = Path(__file__).parents[1] / "speculation/heads/reference_logits.json"


def scripted_guesses(text):
    """Return the guesses for each depth, by the length of the text at the start of the round."""
    script, length = {}, len(PROMPT) + 1
    for ranks in ROUNDS:
        script[length] = [
            [
                (text[length + depth] + 17 * (rank + 1) * (ranks[depth : depth + 1] != (rank,))) % VOCAB_SIZE
                for rank in range(width)
            ]
            for depth, width in enumerate(WIDTHS)
        ]
        length += 1 + len(ranks)
    return script


def node_name(length, path):
    return " ".join(map(str, [f"{length}:", *path]))


def record_logits(engine, text, num_prompt_tokens):
    """Decode `text` again on an engine whose tree is TREE. Return the head's logits by `node_name`."""
    script, recorded = scripted_guesses(text), {}
    source = core_of(engine)._drafter._models[0]
    expand, rows_of = source.expand, source.rows

    def record_and_steer(frontiers):
        (frontier,), (logits,) = frontiers, expand(frontiers)
        if (guesses := script.get(len(frontier.text))) is None:
            return [logits]
        rows = rows_of(frontier)
        steered = np.zeros((1 + max(rows), VOCAB_SIZE), np.float32)
        for node, row in zip(frontier.nodes, rows, strict=True):
            path = frontier.tree.path(node)
            recorded[node_name(len(frontier.text), path)] = np.array(logits.row(row))
            steered[row, guesses[len(path)]] = 9 - np.arange(WIDTHS[len(path)])
        return [HostLogits(steered, sampler_kernels(chosen_isa()))]

    with mock.patch.object(source, "expand", record_and_steer):
        params = SamplingParams(temperature=0, max_tokens=len(text) - num_prompt_tokens, ignore_eos=True)
        reply = engine.generate(text[:num_prompt_tokens], params)
    assert list(reply.token_ids) == text[num_prompt_tokens:]
    return recorded


def assert_matches_reference(engine, kind, tolerance=2e-3, first_round=0):
    """For each node, the file has the two best tokens, their logits, and the log-sum-exp of all logits.

    The text of the rounds before `first_round` is part of the prompt.
    """
    expected = json.loads(EXPECTED.read_text())[kind.partition("_gguf")[0]]
    length = list(scripted_guesses(expected["text"]))[first_round]
    recorded = record_logits(engine, expected["text"], length - 1)
    nodes = {name: numbers for each in expected["rounds"][first_round:] for name, numbers in each.items()}
    assert recorded.keys() == nodes.keys()
    for name, (first, second, *numbers) in nodes.items():
        row = recorded[name]
        ours = [row[first], row[second], np.logaddexp.reduce(row)]
        np.testing.assert_allclose(ours, numbers, rtol=0, atol=tolerance, err_msg=f"{kind}, at node {name}")

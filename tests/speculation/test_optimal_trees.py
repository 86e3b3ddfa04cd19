import functools
import random

import pytest
from support.enumeration import expected_tokens

from specrace.speculation.trees.fixed import FixedShape, batch, chain
from specrace.speculation.trees.optimal import by_priority_queue, by_subtree_sizes, optimal
from specrace.speculation.trees.shape_names import shape_for

ACCEPTANCE = [0.6, 0.2, 0.1, 0.05, 0.03, 0.02]


@functools.cache
def all_shapes(size):
    if size == 0:
        return {frozenset()}
    return {
        nodes | {(*parent, 1 + sum(node[:-1] == parent for node in nodes))}
        for nodes in all_shapes(size - 1)
        for parent in [(), *nodes]
    }


@pytest.mark.parametrize("seed", range(40))
def test_the_optimal_tree_equals_brute_force(seed):
    rng = random.Random(seed)
    weights = [rng.random() ** 3 * (rng.random() < 0.85) for _ in range(rng.randint(1, 6))]
    acceptance = [weight / (sum(weights) + 0.1) for weight in (sorted(weights, reverse=True) if seed % 2 else weights)]
    for size in range(7):
        shape = optimal(size, acceptance)
        best = max(expected_tokens(FixedShape(nodes), acceptance) for nodes in all_shapes(size))
        assert frozenset(shape.nodes) in all_shapes(size)
        assert expected_tokens(shape, acceptance) == pytest.approx(best)


@pytest.mark.parametrize(
    ("size", "of_batch", "of_chain", "of_optimal"),
    [
        (1, 1.6, 1.6, 1.6),
        (4, 1.95, 2.3056, 2.376),
        (16, 2, 2.4996, 3.356),
        (64, 2, 2.5, 4.4682),
        (1024, 2, 2.5, 6.7832),
    ],
)
def test_tokens_per_call_have_their_known_values(size, of_batch, of_chain, of_optimal):
    shapes = batch(size), chain(size), by_priority_queue(size, ACCEPTANCE), by_subtree_sizes(size, ACCEPTANCE)
    found = [expected_tokens(shape, ACCEPTANCE) for shape in shapes]
    assert found == pytest.approx([of_batch, of_chain, of_optimal, of_optimal], abs=5e-5)


def test_the_queue_takes_the_heaviest_nodes_in_order():
    assert optimal(5, ACCEPTANCE).nodes == [(1,), (1, 1), (1, 1, 1), (2,), (1, 1, 1, 1)]


def test_the_queue_alone_would_miss_a_heavy_late_rank():
    acceptance = [0.35, 0.05, 0.6]
    assert expected_tokens(by_priority_queue(3, acceptance), acceptance) == pytest.approx(1.52, abs=0.005)
    assert sorted(optimal(3, acceptance).nodes) == [(1,), (2,), (3,)]


def test_a_fanout_counts_every_level():
    assert shape_for("fanout:4x2x2").size == 4 + 8 + 16

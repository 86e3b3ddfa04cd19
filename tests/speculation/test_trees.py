"""Seeded property tests of trees and shapes."""

import itertools
import math
import random

import pytest

from specrace.speculation.tree import DraftCall, DraftTree
from specrace.speculation.trees.dynamic import DynamicShape
from specrace.speculation.trees.shape_names import shape_for


def random_tree(rng):
    tree = DraftTree(0)
    for _ in range(rng.randrange(40)):
        tree.add(rng.randrange(len(tree)), rng.randrange(4))
    return tree


def paths(tree):
    return [tuple(tree.path(node)) for node in range(1, len(tree))]


def grow(shape, chances_after, max_depth=99):
    """The tree, when a node's candidates are the tokens 0, 1, ... with these chances; and the number of draft calls."""
    builder, num_calls = shape.builder(7, max_depth), 0
    while wanted := builder.frontier(DraftCall(coverage=1, cost=0)):
        num_calls += 1
        for node, count in wanted:
            chances = chances_after(tuple(builder.tree.path(node)))[:count]
            builder.extend(node, range(len(chances)), chances)
    return builder.result(), num_calls


@pytest.mark.parametrize("seed", range(30))
def test_a_tree_holds_each_path_once(seed):
    tree = random_tree(random.Random(seed))
    assert len(set(paths(tree))) == len(tree) - 1
    for node, path in enumerate(paths(tree), 1):
        assert tree.parents[node] < node
        assert tree.depths[node] == len(path)
        assert tree.add_chain(path) == node


@pytest.mark.parametrize("seed", range(30))
def test_a_subtree_keeps_the_nodes_whose_ancestors_are_all_kept(seed):
    rng = random.Random(seed)
    tree = random_tree(rng)
    tree.samples = {node: tuple(tree.path(node)) for node in range(len(tree))}
    nodes = [node for node in range(1, len(tree)) if rng.random() < 0.8]
    chosen = [tuple(tree.path(node)) for node in nodes]
    subtree = tree.subtree(nodes)
    assert paths(subtree) == [path for path in chosen if all(path[:n] in chosen for n in range(1, len(path)))]
    assert subtree.samples == dict(enumerate([(), *paths(subtree)]))


@pytest.mark.parametrize(
    ("name", "max_depth", "expected", "expected_calls"),
    [
        ("chain:3", 9, [(0,), (0, 0), (0, 0, 0)], 3),
        ("chain:3", 2, [(0,), (0, 0)], 2),
        ("batch:3", 9, [(0,), (1,), (2,)], 1),
        ("batch:9", 9, [(0,), (1,), (2,), (3,)], 1),  # the drafter has no more
        ("fanout:2x1x2", 2, [(0,), (1,), (0, 0), (1, 0)], 2),
        ("fanout:1x3", 9, [(0,), (0, 0), (0, 1), (0, 2)], 2),
        ("chain:0", 9, [], 0),
        ("dynamic:0", 9, [], 0),
        ("dynamic:5", 0, [], 0),
    ],
)
def test_named_shapes(name, max_depth, expected, expected_calls):
    tree, num_calls = grow(shape_for(name), lambda path: [0.4, 0.3, 0.2, 0.1], max_depth)
    assert (paths(tree), num_calls) == (expected, expected_calls)


@pytest.mark.parametrize("seed", range(20))
def test_a_fixed_shape_grows_exactly_its_nodes(seed):
    rng, nodes = random.Random(seed), []
    for _ in range(rng.randrange(20)):
        parent = rng.choice([(), *nodes])
        nodes.append((*parent, sum(node[:-1] == parent for node in nodes) + 1))
    tree, _ = grow(shape_for(nodes), lambda path: [0.0] * 20)
    assert sorted(paths(tree)) == sorted(tuple(rank - 1 for rank in node) for node in nodes)


def test_a_dynamic_tree_goes_deep_when_sure_and_wide_when_torn():
    sure, _ = grow(shape_for("dynamic:4"), lambda path: [1.0, 0.0])
    torn, _ = grow(shape_for("dynamic:4"), lambda path: [0.25] * 4)
    assert (max(sure.depths), max(torn.depths)) == (4, 1)


@pytest.mark.parametrize("seed", range(40))
def test_a_dynamic_tree_holds_the_heaviest_nodes(seed):
    def chances_after(path):
        rng = random.Random(f"{seed} {path}")
        weights = sorted((rng.random() ** 6 for _ in range(3)), reverse=True)
        return [weight / sum(weights) for weight in weights]

    def weight(path):
        return math.prod(chances_after(path[:depth])[token] for depth, token in enumerate(path))

    size, max_depth = seed % 12 + 1, 4
    tree, _ = grow(shape_for(f"dynamic:{size}"), chances_after, max_depth)
    everything = [path for depth in range(max_depth) for path in itertools.product(range(3), repeat=depth + 1)]
    best = sum(sorted(map(weight, everything), reverse=True)[:size])
    assert len(tree) == size + 1
    assert max(tree.depths) <= max_depth
    assert sum(map(weight, paths(tree))) == pytest.approx(best)
    assert tree.weights[1:] == pytest.approx(list(map(weight, paths(tree))))


@pytest.mark.parametrize(("chances", "is_called"), [([0.3, 0.25, 0.2], True), ([0.5], True), ([0.97], False)])
def test_only_a_likely_guess_of_lookup_saves_a_draft_call(chances, is_called):
    builder = DynamicShape([0.3] * 4).builder(7, 1, lambda node: (range(len(chances)), chances))
    assert bool(builder.frontier(DraftCall(coverage=0.8, cost=0.25))) == is_called

"""The programs in examples/methods/, and drafters of one's own, through the command line."""

import json

import pytest
from support.methods import METHODS

ASK = "hello", "--seed=1", "--temperature=0.7", "--max-tokens=40", "--ignore-eos"
WITH_ARGUMENTS = """
from specrace import Drafter, TokenTree

class Constant(Drafter):
    def __init__(self, tokens, times):
        self.guesses = tokens * times

    def propose(self, requests, budgets):
        trees = [TokenTree(request.tokens[-1]) for request in requests]
        for tree in trees:
            tree.add_chain(self.guesses)
        return trees

def fan(width):
    return [(rank,) for rank in range(1, width + 1)]
"""


def test_a_drafter_in_a_file_joins_lookup(cli, tmp_path):
    (folder := tmp_path / "c++").symlink_to(METHODS)
    plain = json.loads(cli("generate", *ASK, "--json").out)
    draft = f"--draft=lookup+{folder}/lookahead.py:SmallLookahead"
    done = json.loads(cli("generate", *ASK, draft, "--tree=dynamic:24", "--json", "--trace").out)
    assert done["token_ids"] == plain["token_ids"] and not done["stats"]["lossy"]
    sources = {source for each in done["trace"] for source in each["sources"]}
    assert sources & {"window", "pool"} and sources & {"lookup", "recycling"}


def test_a_drafter_and_a_tree_in_a_file_take_arguments(cli, tmp_path, draft):
    (own := tmp_path / "own.py").write_text(WITH_ARGUMENTS)

    def first_tree(*flags):
        return json.loads(cli("generate", *ASK, *flags, "--json", "--trace").out)["trace"][0]

    assert first_tree("--draft", f"{own}:Constant([3, 4], times=2)", "--tree=dynamic:9")["tokens"][1:] == [3, 4, 3, 4]
    assert first_tree("--draft", draft, "--tree", f"{own}:fan(width=3)")["parents"] == [0, 0, 0, 0]


def test_a_missing_file_among_the_parts_is_named(cli):
    result = cli("generate", *ASK, "--draft=lookup+missing.py:Mine")
    assert result.status != 0 and "--draft names missing.py, which is not a file" in result.err


@pytest.mark.parametrize(
    "rule", ["bild.py:Bild", "contrastive.py:Contrastive", "lantern.py:Lantern", "specdec.py:Relaxed"]
)
def test_the_closing_line_says_that_a_rule_is_lossy(cli, draft, rule):
    result = cli("generate", *ASK, "--draft", draft, "--rule", METHODS / rule)
    assert result.status == 0 and "lossy rule" in result.err.splitlines()[-1]
    assert "lossy" not in cli("generate", *ASK, "--draft", draft, "--rule", "rejection").err


def test_what_is_no_drafter_is_named_as_it_was_given(cli, tmp_path):
    (own := tmp_path / "own.py").write_text("number = 3")
    assert (
        "own.py:number, which is of type int; name a model or a Drafter"
        in cli("generate", *ASK, f"--draft={own}:number").err
    )

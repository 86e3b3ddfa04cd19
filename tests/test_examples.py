import itertools
import math
import re
import runpy
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

EXAMPLES = Path(__file__).parent.parent / "examples"
rejection = SimpleNamespace(**runpy.run_path(str(EXAMPLES / "speculative_sampling.py")))
races = SimpleNamespace(**runpy.run_path(str(EXAMPLES / "exponential_races.py")))

# Each model gives no chance to some token that the other allows.
TARGET = races.markov([[0.2, 0.5, 0.3], [0.4, 0.0, 0.6], [0.5, 0.3, 0.2]])
DRAFT = races.markov([[0.5, 0.2, 0.3], [0.2, 0.3, 0.5], [0.0, 0.4, 0.6]])
STUBBORN_DRAFT = races.markov([[0.0, 1.0, 0.0]] * 3)

# A pair whose acceptance rates are known exactly. Their total variation distance is 0.4.
TOY_TARGET = races.markov([[0.5, 0.3, 0.15, 0.05]] * 4)
TOY_DRAFT = races.markov([[0.2, 0.2, 0.3, 0.3]] * 4)


def assert_follows_the_target(texts):
    counts = Counter(map(tuple, texts))
    law = {
        text: math.prod(TARGET((before,))[token] for before, token in itertools.pairwise((0, *text)))
        for text in itertools.product(range(3), repeat=len(texts[0]))
    }
    possible = [text for text in law if law[text] > 0]
    assert counts.keys() <= set(possible)
    expected = [law[text] * len(texts) for text in possible]
    assert stats.chisquare([counts[text] for text in possible], expected).pvalue > 0.001


def assert_rate(accepted, rate):
    assert stats.binomtest(sum(accepted), len(accepted), rate).pvalue > 0.001


def run(script):
    return subprocess.check_output([sys.executable, EXAMPLES / script], text=True).splitlines()


@pytest.mark.parametrize("draft", [DRAFT, STUBBORN_DRAFT], ids=["fair", "stubborn"])
def test_rejection_gives_whole_texts_the_targets_law(draft):
    rng = np.random.default_rng(0)
    assert_follows_the_target([rejection.generate(TARGET, draft, [0], 4, 2, rng)[0] for _ in range(4000)])


def test_races_give_whole_texts_the_targets_law():
    assert_follows_the_target([races.generate(TARGET, DRAFT, (0,), 4, [2, 1], seed)[0] for seed in range(4000)])


def test_rejection_accepts_all_but_the_total_variation():
    rng = np.random.default_rng(0)
    assert_rate([len(rejection.speculate(TOY_TARGET, TOY_DRAFT, [0], 1, rng)) == 2 for _ in range(10_000)], 0.6)


@pytest.mark.parametrize(("width", "rate"), [(1, 0.562834), (2, 0.826911)])
def test_races_accept_at_the_exact_rate(width, rate):
    texts = [races.speculate(TOY_TARGET, TOY_DRAFT, (0,), [width], seed) for seed in range(10_000)]
    assert_rate([len(text) == 3 for text in texts], rate)


@pytest.mark.parametrize("draft", [TARGET, DRAFT, STUBBORN_DRAFT], ids=["perfect", "fair", "stubborn"])
@pytest.mark.parametrize("widths", [[], [1, 1, 1], [3], [2, 2, 1]], ids=str)
def test_the_draft_never_changes_a_races_text(draft, widths):
    for seed in range(10):
        tokens, _ = races.generate(TARGET, draft, (2, 0), 25, widths, seed)
        assert tokens == races.generate_plainly(TARGET, (2, 0), 25, seed)


def test_a_perfect_draft_is_always_accepted():
    assert rejection.generate(TARGET, TARGET, [0], 40, 3, np.random.default_rng(0))[1] == 10
    assert races.generate(TARGET, TARGET, (0,), 40, [1, 1, 1], 0)[1] == 10


def test_the_rejection_script_shows_a_gain_from_guessing():
    tokens_per_call = [float(line.split()[1]) for line in run("speculative_sampling.py")[2:]]
    assert tokens_per_call == sorted(tokens_per_call)
    assert tokens_per_call[0] == 1 and tokens_per_call[-1] > 3


def test_the_race_script_prints_one_text_five_times():
    texts = [line.split()[-1] for line in run("exponential_races.py")[1:]]
    assert texts == [texts[0]] * 5
    assert re.fullmatch("[012]{48}", texts[0])

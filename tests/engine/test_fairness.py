"""No caller waits for the end of another's work, whether that fills the batch, the prefill or the memory."""

import itertools
import random

import pytest
from support.engines import engine_of, visible
from support.native import some_tokens
from support.tables import random_table

from specrace import SamplingParams
from specrace.engine.api import core_of
from specrace.engine.scheduler import Caller

TARGET = random_table(16, seed=0, spread=2)


def params(max_tokens):
    return SamplingParams(seed=1, max_tokens=max_tokens)


@pytest.fixture
def make(table_model):
    """A core whose budget is in tokens, since a table model takes a byte for each."""
    return lambda budget=None, **options: core_of(
        engine_of(table_model(TARGET, max_positions=30_000), cache_gb=budget and (budget + 0.5) / 1e9, **options)
    )


def add(core, lengths, max_tokens, caller=None, seeds=itertools.count()):  # noqa: B008
    group = [core.make_request(some_tokens(length, 16, next(seeds)), params(max_tokens)) for length in lengths]
    core.add(group, caller)
    return group


def run(core, num_steps):
    for _ in range(num_steps):
        core.advance(())


def steps_until(core, is_done, most=2000):
    for num_steps in range(most):
        if is_done():
            return num_steps
        run(core, 1)
    raise AssertionError("it starves")


def steps_to_finish(core, group):
    return steps_until(core, lambda: all(request.is_finished for request in group))


@pytest.mark.parametrize("lengths", [[[10] * 128], [[10]] * 40, [[10] * 16] * 5], ids=["one", "forty", "five"])
@pytest.mark.parametrize("budget", [None, 6000])
def test_a_small_request_passes_large_ones(make, lengths, budget):
    core = make(budget)
    for each in lengths:
        add(core, each, 200)
    run(core, 20)
    assert steps_to_finish(core, add(core, [5], 1)) <= 1 + len(lengths) // 16  # Each other caller may have a turn.


def test_a_reply_flows_at_full_speed_beside_a_large_call(make):
    core = make()
    large = add(core, [10] * 128, 200)
    run(core, 5)
    assert steps_to_finish(core, add(core, [5], 50)) == 50
    assert sum(request.stats.new_tokens > 0 for request in large) == 16


def test_a_stream_passes_a_generate_many_in_the_library(table_model):
    engine = engine_of(model := table_model(TARGET))
    core = core_of(engine)
    large = core.run([core.make_request([index % 16, 1], params(200))] for index in range(128))
    next(large)
    engine.generate([3], params(1))
    assert len(model.backend.rows_per_call) == 2


def test_accounts_share_the_batch_however_many_callers_each_has(make):
    core = make(max_batch=4)
    for _ in range(40):
        add(core, [5], 200, Caller("many"))
    run(core, 20)
    assert steps_to_finish(core, add(core, [5, 5], 30, Caller("one"))) == 30


@pytest.mark.parametrize(("num_long", "length", "most_steps"), [(1, 300, 3), (20, 300, 4), (1, 1200, 10)])
def test_a_shorter_prompt_passes_long_ones(make, num_long, length, most_steps):
    core = make(max_batch=32)
    for _ in range(num_long):
        add(core, [4000], 1)
    run(core, 2)
    assert steps_to_finish(core, add(core, [length], 1)) <= most_steps


def steps_beside_looping_clients(core, victim, num_clients, length, account=""):
    """Each client sends a new request as soon as its last one has finished."""
    clients = [None] * num_clients

    def is_done():
        for index, group in enumerate(clients):
            if group is None or group[0].is_finished:
                clients[index] = add(core, [length], 1, Caller(account))
        return victim[0].is_finished

    return steps_until(core, is_done)


@pytest.mark.parametrize(
    ("num_clients", "length", "account", "most_steps"), [(2, 200, "", 20), (12, 70, "", 20), (32, 200, "a", 40)]
)
def test_a_long_prompt_is_read_although_short_ones_keep_coming(make, num_clients, length, account, most_steps):
    core = make()
    assert steps_beside_looping_clients(core, add(core, [2400], 1), num_clients, length, account) <= most_steps


@pytest.mark.parametrize(("num_clients", "most_steps"), [(15, 50), (16, 55), (47, 150)])
def test_a_reply_gets_its_share_although_new_callers_keep_coming(make, num_clients, most_steps):
    core = make()
    assert steps_beside_looping_clients(core, add(core, [2], 50), num_clients, 2) <= most_steps


def test_accounts_take_turns_for_a_single_place(make):
    core = make(max_batch=1)
    for _ in range(40):
        add(core, [5], 200, Caller("many"))
    assert steps_to_finish(core, add(core, [5], 20, Caller("one"))) == 40


def test_a_crowd_computes_its_shared_prefix_once(make):
    core, opening = make(), some_tokens(2048, 16)
    requests = [core.make_request([*opening, 1 + index % 15, 1 + index // 15], params(1)) for index in range(100)]
    for request in requests:
        core.add([request])
    steps_to_finish(core, requests)
    assert sum(core.target.backend.rows_per_call) == 2048 + 2 * 100


def test_a_crowd_of_tiny_requests_leaves_the_prefix_cache_alone(make):
    core = make(8000)
    (first,) = group = add(core, [3000], 1)
    steps_to_finish(core, group)
    steps_to_finish(core, [request for _ in range(128) for request in add(core, [10], 4)])
    (second,) = group = [core.make_request(first.tokens, params(1))]
    list(core.stream(group))
    assert second.stats.cached_tokens == 3000


def test_an_account_gets_memory_although_another_has_filled_it(make):
    core = make(4000)
    for _ in range(100):
        add(core, [50], 1000, Caller("many"))
    run(core, 200)
    assert steps_to_finish(core, add(core, [500], 1, Caller("one"))) <= 15


def test_a_request_that_needs_most_of_the_memory_gets_it_although_small_ones_keep_coming(make):
    core = make(2000)
    add(core, [10], 20)
    run(core, 1)
    (large,) = add(core, [1800], 1)
    assert steps_until(core, lambda: add(core, [10], 20) and large.is_finished) <= 30


def test_a_small_request_passes_one_that_waits_for_memory(make):
    core = make(2000)
    add(core, [1000], 500)
    run(core, 10)
    (waiting,) = add(core, [1900], 1)
    run(core, 1)
    assert steps_to_finish(core, add(core, [5], 1)) == 1 and not waiting.is_finished


@pytest.mark.parametrize("seed", range(8))
def test_any_mix_of_callers_finishes_within_the_budget_with_its_own_texts(make, seed):
    rng, core, requests = random.Random(seed), make(1200, max_batch=4), []
    opening = some_tokens(300, 16)

    def within_budget():
        held = [request.sequence for request in requests if request.sequence is not None]
        assert sum(len(sequence.target.cache) for sequence in held) <= 1200 and len(core.scheduler.running) <= 4
        return all(request.is_finished for request in requests)

    for _ in range(12):
        prompts = [
            opening[: rng.randrange(300)] + some_tokens(rng.choice([1, 20, 600]), 16, rng.randrange(3))
            for _ in range(rng.choice([1, 1, 5]))
        ]
        requests += (group := [core.make_request(prompt, params(rng.choice([1, 30, 150]))) for prompt in prompts])
        core.add(group, Caller(rng.choice("ab")))
        run(core, rng.randrange(10))
    steps_until(core, within_budget, most=10_000)
    alone = engine_of(core.target, reuse=False)
    for request in requests:
        prompt = request.tokens[: request.stats.prompt_tokens]
        assert visible(request.completion) == visible(alone.generate(prompt, request.params))

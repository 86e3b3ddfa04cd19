"""However the work is cut up for the threads, and wherever attention's segments end, the bits are the same."""

import random

import numpy as np
import pytest
from support.family_models import write_family
from support.native import ISAS, ODD, assert_same_bits, load, make_input, score, score_together, some_tokens
from support.tiny import write_model

TEXT = some_tokens(600)
LONG = {"max_position_embeddings": 1024}
MODELS = {
    "full and sliding": lambda folder: write_model(folder, dtype="BF16", **ODD | LONG | {"sliding_window": 300}),
    "sinks": lambda folder: write_family(folder, "gpt_oss", "BF16", **LONG),
    "convolutions": lambda folder: write_family(folder, "lfm2_moe", "BF16", **LONG),
    "delta rule and experts": lambda folder: write_family(folder, "qwen3_5_moe_text", "BF16", **LONG),
    "per-layer embeddings": lambda folder: write_family(folder, "gemma4_e", "BF16", **LONG),
}


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    return MODELS[request.param](tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module", params=["stored", "q4"])
def weights(request):
    return request.param


@pytest.fixture(scope="module")
def alone(folder, weights):
    """A back end with one thread, and its logits when each token is scored alone."""
    backend = load(folder, weights)
    cache = backend.new_cache()
    rows = [score_together(backend, [make_input(cache, [token], num_committed=1)])[0] for token in TEXT]
    return backend, np.concatenate(rows)


@pytest.mark.parametrize(("isa", "threads"), [(ISAS[0], 1), (ISAS[0], 2), (ISAS[0], 64), ("portable", 16)])
def test_chunks_that_straddle_segments_equal_rows_alone(folder, weights, alone, isa, threads):
    backend = load(folder, weights, isa, threads)
    cache = backend.new_cache()
    found = [score(backend, cache, TEXT[len(cache) : end]) for end in [100, 255, 256, 257, 500, 501, 530, 600]]
    assert_same_bits(np.concatenate(found), alone[1])


@pytest.mark.parametrize("threads", [1, 16])
@pytest.mark.parametrize("length", [245, 256, 508])
def test_a_tree_whose_slots_and_positions_lie_in_different_segments_equals_rows_alone(
    folder, weights, alone, length, threads
):
    rng, tokens, paths, parents = random.Random(length), some_tokens(40, seed=1), {length - 1: []}, []
    for slot, token in enumerate(tokens, length):
        parents.append(rng.choice(list(paths)[-3:]))
        paths[slot] = [*paths[parents[-1]], token]

    def prefilled(backend):
        cache = backend.new_cache()
        score_together(backend, [make_input(cache, TEXT[:length], logits_indices=[], num_committed=length)])
        return cache

    backend, trunk = load(folder, weights, threads=threads), prefilled(alone[0])
    expected = [score(alone[0], trunk.fork(), path)[-1] for path in list(paths.values())[1:]]
    assert_same_bits(score(backend, prefilled(backend), tokens, parents), np.array(expected))


def traced_jobs(backend, cache, tokens):
    backend._runtime.pool.start_trace()
    try:
        score(backend, cache, tokens)
    finally:
        jobs = backend._runtime.pool.stop_trace()
    return jobs


def test_one_token_shares_each_heads_context_among_the_threads(tmp_path):
    backend = load(write_model(tmp_path, **ODD | LONG | {"use_sliding_window": False}), threads=16)
    cache = backend.new_cache()
    score(backend, cache, TEXT)
    counts = [len(job.item_seconds) for job in traced_jobs(backend, cache, [1]) if job.name == "attention"]
    assert counts == [ODD["num_key_value_heads"] * 3] * backend.num_layers


def test_a_small_job_takes_only_the_threads_that_repay_their_joining(tmp_path):
    backend = load(write_model(tmp_path, dtype="BF16", **ODD), threads=16)
    one, many = (traced_jobs(backend, backend.new_cache(), TEXT[:count]) for count in (1, 200))
    assert max(job.num_threads for job in one) < 16 == max(job.num_threads for job in many)
    assert sum(job.num_threads > 1 for job in one) < sum(job.num_threads > 1 for job in many)

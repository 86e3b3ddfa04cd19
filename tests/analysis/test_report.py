from dataclasses import asdict, replace

import pytest

from specrace import Stats
from specrace.analysis.bench import Run, summarize, summarize_categories


def run(index, mode, repeat, new_tokens, target_calls, decode_s):
    times = {"prefill_s": 0.5, "decode_s": decode_s, "draft_s": 0.2 * decode_s, "target_s": 0.7 * decode_s}
    stats = Stats(prompt_tokens=100, new_tokens=new_tokens, target_calls=target_calls, **times)
    return Run(index, f"p{index}", ["short", "long"][index], mode, repeat, stats, [index] * new_tokens)


RUNS = [
    run(0, "plain", 0, 11, 10, 2.0),
    run(1, "plain", 0, 91, 90, 8.0),
    run(0, "plain", 1, 11, 10, 2.0),
    run(1, "plain", 1, 91, 90, 18.0),
    run(0, "speculative", 0, 11, 5, 1.0),
    run(1, "speculative", 0, 91, 20, 7.0),
    run(0, "speculative", 1, 11, 5, 0.5),
    run(1, "speculative", 1, 91, 20, 1.5),
]


def test_rates_are_totals_over_totals():
    summary = summarize(RUNS, weight_bytes=1400)
    speeds = asdict(summary.speculative)
    assert speeds.pop("tokens_per_s_spread") == (100 / 8, 100 / 2)
    assert speeds == pytest.approx(
        {
            "tokens_per_s": 200 / 10,
            "tokens_per_s_with_prompt": 204 / 12,
            "prompt_tokens_per_s": 200,
            "first_token_s": 0.5,
            "tokens_per_call": 4,
            "round_s": 0.2,
            "draft_share": 0.2,
            "target_share": 0.7,
            "rest_share": 0.1,
            "weight_bytes_per_s": 1400 * 50 / 7,
        }
    )
    assert (summary.speed_up, summary.speed_up_with_prompt) == pytest.approx((30 / 10, 32 / 12))
    assert (summary.num_prompts, summary.identical) == (2, True)


def test_categories_keep_their_order_and_their_own_runs():
    speed_ups = [(name, summary.speed_up) for name, summary in summarize_categories(RUNS, 1).items()]
    assert speed_ups == [("short", pytest.approx(4 / 1.5)), ("long", pytest.approx(26 / 8.5))]


def test_one_repeat_has_no_spread():
    assert summarize([each for each in RUNS if each.repeat == 0], 1).plain.tokens_per_s_spread is None


def test_replies_of_one_token_have_no_decoding_figures():
    summary = summarize(
        [run(0, mode, repeat, 1, 0, 0.0) for mode in ("plain", "speculative") for repeat in range(2)], 1
    )
    known = {name for name, value in asdict(summary.plain).items() if value is not None}
    assert known == {"tokens_per_s_with_prompt", "prompt_tokens_per_s", "first_token_s"}
    assert (summary.speed_up, summary.speed_up_with_prompt) == (None, 1)


@pytest.mark.parametrize("odd", range(len(RUNS)))
def test_a_difference_in_any_run_is_found(odd):
    runs = list(RUNS)
    runs[odd] = replace(runs[odd], token_ids=[*runs[odd].token_ids[:-1], 9])
    summary = summarize(runs, 1)
    assert (summary.identical, summary.differing_prompt_ids) == (False, [runs[odd].prompt_id])


def test_prompts_may_share_an_id():
    summary = summarize([replace(each, prompt_id=7) for each in RUNS], 1)
    assert (summary.num_prompts, summary.identical) == (2, True)

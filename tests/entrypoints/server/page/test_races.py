"""A race claims only what it has measured."""

import re

import pytest
from playwright.sync_api import expect
from support.pages import HOLD_REPLIES, PHONE, HeldReply, answered, ask, button, change_settings, expect_status
from support.serving import serving

TEXT = "abcde"


def race(page, *, text=TEXT, plain_text=TEXT, plain_s=0.02, plain_stats=None, **stats):
    """With drafts, each round writes two tokens in 25 ms. Return the verdict."""
    ask(page, "hello", "Control+Enter")
    HeldReply(page).write(*text, per_round=2, round_s=0.025).end(**{"prefill_s": 0.1} | stats)
    HeldReply(page).write(*plain_text, round_s=plain_s).end(prefill_s=0.1, **plain_stats or {})
    expect_status(page)
    return page.locator(".verdict").last.text_content()


def test_a_race_runs_one_seed_twice_without_reuse_and_compares_the_texts(visit, writer):
    page, bodies = visit(writer), []
    page.on("request", lambda request: request.post_data and bodies.append(request.post_data_json))
    answered(page, lambda: ask(page, "hello", "Control+Enter"))
    expect(page.locator(".verdict")).to_contain_text(re.compile(r"[\d.]+. the speed.*The texts are identical"))
    drafted, undrafted = bodies
    assert drafted["reuse"] is False and undrafted == drafted | {"speculative": False, "seed": undrafted["seed"]}
    expect(page.locator(".race .figures").first).to_contain_text(f"seed {undrafted['seed']}")


def test_the_verdict_is_the_ratio_of_the_lanes_speeds_even_if_their_lengths_differ(held):
    verdict = race(held, plain_text="abx")
    expect(held.locator(".figures strong:first-child")).to_have_text(["80.0 tokens/s", "50.0 tokens/s"])
    assert verdict == "1.60× the speed (1.56× with the prompt). ✗ The texts differ from token 3 on."


def test_no_speed_up_is_claimed_where_drafts_cannot_account_for_it(held):
    idle = {"drafted_tokens": 0, "plan": "plain decoding: a target call takes 3 ms, and 5 ms with 11 guesses"}
    for options, words in [
        ({"shared_calls": 2}, "The machine was shared with other requests in 2 calls."),
        ({"plain_stats": {"shared_calls": 3}}, "The machine was shared with other requests in 3 calls."),
        (idle, "the drafter had no guess that was worth checking"),
        ({"accepted_tokens": 0}, "The target checked 2 guesses and accepted none."),
        ({"text": "a", "plain_text": "a"}, "Too short to time."),
    ]:
        verdict = race(held, **options)
        assert words in verdict and "×" not in verdict
    assert "Drafts explain at most 2.00×" in race(held, plain_s=0.05)


def test_a_server_without_a_drafter_says_that_nothing_was_drafted_and_why(visit, folders):
    with serving("--model", folders[0], "--draft=none", "--threads=1") as server:
        page = visit(server)
        change_settings(page, max_tokens=5, seed=1)
        answered(page, lambda: ask(page, "hello", "Control+Enter"))
        expect(page.locator(".verdict")).to_have_text(re.compile("^Nothing was drafted[^×]*there is no drafter[^×]*$"))


@pytest.mark.parametrize(
    ("temperature", "lossy", "words"),
    [
        (1, False, "on. This server's rule keeps the distribution but not the text."),
        (1, True, "on. This server's rule is lossy"),
        (0, False, "✗ The texts differ"),
    ],
)
def test_texts_may_differ_under_other_rules_unless_they_are_greedy(held, writer, temperature, lossy, words):
    card = writer.client.models.list().data[0].to_dict() | {"keeps_text": False}
    held.route("**/v1/models", lambda route: route.fulfill(json={"data": [card]}))
    change_settings(held, temperature=temperature)
    assert words in race(held, plain_text="abx", lossy=lossy)


def test_a_race_that_is_retried_and_stopped_stays_as_a_version(held):
    verdict = race(held)
    button(held, "Retry").click()
    HeldReply(held).write("x", "y")
    expect(held.locator(".text").first).to_contain_text("xy")
    held.keyboard.press("Escape")
    expect(held.locator(".verdict")).to_have_text("The race was not finished.")
    button(held, "Previous version").click()
    expect(held.locator(".verdict")).to_have_text(verdict)


def test_a_race_plays_within_a_phones_screen_in_light_and_in_dark(visit, writer):
    colours, lines = set(), [f"line {'x' * 80} {number}\n\n" for number in range(9)]
    for scheme in "light", "dark":
        page = visit(writer, scripts=[HOLD_REPLIES], viewport=PHONE, color_scheme=scheme)
        race(page, text=lines, plain_text=lines)
        for _ in range(2):
            for part in page.locator(".lanes h3, .lanes progress, .lanes .text, .verdict").all():
                expect(part).to_be_in_viewport(ratio=0.99)
            button(page, "Replay").click()
        for part in "html", "#scroller":
            assert page.locator(part).evaluate("node => node.scrollWidth") <= PHONE["width"]
        colours.add(page.locator("body").evaluate("node => getComputedStyle(node).color"))
    assert len(colours) == 2

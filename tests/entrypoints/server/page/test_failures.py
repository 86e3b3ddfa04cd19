"""A reply that ends early says why, and blames the right party."""

import re

import pytest
from playwright.sync_api import expect
from support.pages import (
    HeldReply,
    after_frames,
    answered,
    ask,
    button,
    change_settings,
    composer,
    exchange,
    expect_status,
)
from support.scripts import write_script
from support.serving import eventually, serving


def test_a_reply_that_is_cut_off_keeps_its_text_and_names_the_cause(visit, tmp_path):
    with serving(
        "--model", write_script(tmp_path, ["on ", "and ", "on.\n\n"], is_endless=True), "--threads=1"
    ) as talker:
        page = visit(talker)
        for act, note in [
            (lambda: page.keyboard.press("Escape"), "You stopped this reply."),
            (page.reload, "This reply was cut off when its page was reloaded or closed."),
            (talker.process.kill, "The connection to the server broke before the reply was complete."),
        ]:
            eventually(lambda: talker.metric("replies_running") == 0)
            button(page, "New chat").click()
            ask(page, "hello")
            expect(page.locator(".reply")).to_contain_text("on and on.")
            act()
            expect(page.locator(".note")).to_have_text(note)
            expect(page.locator(".reply")).to_contain_text("on and on.")
        ask(page, "again")
        expect(page.locator(".note").last).to_have_text("The server cannot be reached.")


def test_a_full_chat_says_so(visit, writer):
    page = visit(writer)
    answered(page, lambda: ask(page, "x" * 290))
    expect(page.locator(".note")).to_contain_text("This chat is full")
    ask(page, "go on")
    expect(page.locator(".note").nth(1)).to_contain_text(
        "This chat is full: it has outgrown the model's context of 300"
    )


@pytest.mark.parametrize(
    ("settings", "note"),
    [
        ({"max_tokens": 3}, "The reply reached its limit of tokens."),
        ({"system": "x" * 400}, "The system prompt leaves"),
    ],
)
def test_a_setting_at_fault_is_not_reported_as_a_full_chat(visit, writer, settings, note):
    page = visit(writer)
    change_settings(page, **settings)
    ask(page, "hello")
    expect(page.locator(".note")).to_contain_text(note)


def test_a_refused_document_says_that_follow_ups_leave_it_out(visit, writer):
    page = visit(writer)
    ask(page, "x" * 400)
    note = re.compile("This message is too long.*follow-ups leave it out")
    expect_status(page, re.compile("too long"))
    assert answered(page, lambda: ask(page, "sum it up"))["messages"] == [{"role": "user", "content": "sum it up"}]
    page.reload()
    expect(page.locator(".note").first).to_have_text(note)


def test_a_message_that_got_no_answer_is_still_part_of_follow_ups(held):
    ask(held, "a document")
    HeldReply(held)
    held.keyboard.press("Escape")
    expect_status(held, "Stopped.")
    assert exchange(held, "sum it up", "A").messages == ["a document\n\nsum it up"]


def test_retrying_a_message_that_got_no_answer_leaves_no_empty_version(visit, writer):
    page = visit(writer)
    page.route("**/chat/completions", lambda route: route.abort(), times=1)
    ask(page, "one")
    answered(page, button(page, "Retry").click)
    expect(page.locator(".reply")).to_contain_text("Some bold text")
    expect(page.locator(".versions")).to_be_hidden()


def test_a_second_click_on_send_or_on_stop_does_nothing(held):
    composer(held).fill("one")
    button(held, "Send").dblclick()
    HeldReply(held).write("A")
    composer(held).fill("unsent")
    button(held, "Stop").click()
    expect_status(held, "Stopped.")
    held.mouse.down()
    held.mouse.up()
    after_frames(held)
    expect(composer(held)).to_have_value("unsent")
    expect(held.locator(".turn")).to_have_count(1)

"""Whatever the user has typed or been told stays within reach: through retries, edits, reloads and other tabs."""

import json
from pathlib import Path

from playwright.sync_api import expect
from support.pages import (
    HOLD_REPLIES,
    PIECES,
    HeldReply,
    answer_with,
    answered,
    ask,
    button,
    change_settings,
    composer,
    delete_chat,
    edit,
    exchange,
    expect_status,
    expect_turns,
    second_tab,
)

VERSION_1 = json.loads((Path(__file__).parent / "chats_v1.json").read_text())  # The released page stored these.
STORE_VERSION_1 = """(stores) => new Promise((resolve) => {
  const opening = indexedDB.open("specrace", 1);
  opening.onupgradeneeded = () => Object.entries(stores).forEach(([name, records]) => {
    const store = opening.result.createObjectStore(name, { keyPath: "id" });
    records.forEach((record) => store.put(record));
  });
  opening.onsuccess = () => resolve(void (window.database = opening.result));
})"""
STORED_TURNS = """() => new Promise((resolve) => {
  indexedDB.open("specrace").onsuccess = ({ target }) => {
    const reading = target.result.transaction("turns").objectStore("turns").getAll();
    reading.onsuccess = () => resolve(reading.result);
  };
})"""


def test_settings_and_chats_outlast_a_reload(visit, writer):
    page = visit(writer)
    change_settings(page, system="be brief", temperature=0.5, seed=3)
    answered(page, lambda: ask(page, "one"))
    page.reload()
    expect(page.locator(".reply")).to_contain_text("Some bold text")
    body = answered(page, lambda: ask(page, "two"))
    assert [message["content"] for message in body["messages"]] == ["be brief", "one", "".join(PIECES), "two"]
    assert (body["temperature"], body["seed"]) == (0.5, 3)
    delete_chat(page, "one")
    expect(page.locator("#chat-list li, .turn")).to_have_count(0)
    assert page.evaluate(STORED_TURNS) == []


def test_a_retry_that_is_stopped_keeps_the_whole_reply_as_a_version(held):
    first = exchange(held, "one", "A whole", " reply")
    button(held, "Retry").click()
    assert HeldReply(held).write("Two", " tokens").body == first.body
    expect_turns(held, "one", "Two tokens")
    button(held, "Stop").click()
    expect_status(held, "Stopped.")
    held.reload()
    expect(held.locator(".versions")).to_contain_text("2/2")
    button(held, "Previous version").click()
    expect(held.locator(".versions")).to_contain_text("1/2")
    assert exchange(held, "two", "B").messages == ["one", "A whole reply", "two"]
    held.reload()
    expect_turns(held, "one", "A whole reply", "two", "B")


def test_a_retry_that_is_stopped_before_its_first_token_keeps_the_version_that_is_shown(held):
    exchange(held, "one", "A")
    button(held, "Retry").click()
    answer_with(held, "B")
    for num_moves, shown in (0, "B"), (2, "A"):
        button(held, "Retry").click()
        HeldReply(held)
        for _ in range(num_moves):
            button(held, "Previous version").click()
        button(held, "Stop").click()
        expect(button(held, "Stop")).to_be_hidden()
        expect_turns(held, "one", shown)
    held.reload()
    expect_turns(held, "one", "A")


def test_an_earlier_edit_stays_in_its_chat_and_each_version_keeps_its_follow_ups(held):
    exchange(held, "one", "A")
    exchange(held, "two", "B")
    edit(held, "three", turn=0)
    assert answer_with(held, "C").messages == ["three"]
    exchange(held, "four", "D")
    held.reload()
    expect(held.locator("#chat-list li")).to_have_count(1)
    expect_turns(held, "three", "C", "four", "D")
    button(held, "Previous version").click()
    expect_turns(held, "one", "A", "two", "B")
    held.keyboard.press("Enter")  # The focus has moved to the arrow that is left.
    expect_turns(held, "three", "C", "four", "D")


def test_an_edit_that_fails_stays_in_its_editor_above_the_old_reply(visit, writer):
    page = visit(writer)
    answered(page, lambda: ask(page, "one"))
    composer(page).fill("unsent")
    page.route("**/chat/completions", lambda route: route.abort())
    edit(page, "two")
    expect(page.get_by_role("alert")).to_have_text("The server cannot be reached. The earlier reply stays.")
    expect(page.get_by_label("Edited message")).to_be_focused()
    for _ in range(2):
        expect(page.get_by_label("Edited message")).to_have_value("two")
        expect(composer(page)).to_have_value("unsent")
        expect(page.locator(".reply")).to_contain_text("Some bold text")
        expect(page.locator(".versions")).to_be_hidden()
        page.reload()
    page.unroute("**/chat/completions")
    answered(page, button(page, "Send edit").click)
    button(page, "Previous version").click()
    expect(page.locator(".prompt")).to_have_text("one")


def test_unsent_text_stays_with_its_chat_through_a_reload_and_a_closed_tab(held):
    exchange(held, "one", "A")
    composer(held).fill("for one")
    button(held, "New chat").click()
    expect(composer(held)).to_have_value("")
    composer(held).fill("for a new chat")
    held.reload()
    expect(composer(held)).to_have_value("for a new chat")
    button(held, "one").click()
    expect(composer(held)).to_have_value("for one")
    tab = second_tab(held)
    expect(composer(tab)).to_have_value("for one")
    composer(tab).fill("from the second tab")
    held.reload()
    expect(composer(held)).to_have_value("for one")
    exchange(tab, "two", "B")
    tab.reload()
    expect_turns(tab, "one", "A", "two", "B")
    expect(composer(tab)).to_have_value("")


def test_a_reload_keeps_all_of_a_reply_that_had_arrived(held):
    ask(held, "one")
    reply = HeldReply(held).write("A long reply. " * 6000)  # Chromium writes a record of this size in several steps.
    expect(held.locator(".reply")).to_contain_text("A long reply.")
    reply.write("end")
    held.reload()
    expect(held.locator(".reply")).to_contain_text("reply. end")


def test_a_tab_that_streams_keeps_the_messages_of_another(held):
    ask(held, "one")
    streaming = HeldReply(held).write("A")
    tab = second_tab(held)
    expect(tab.locator(".note")).to_have_text("This reply is running in another tab.")
    exchange(tab, "two", "B")
    streaming.write(" and more").end()
    expect_status(held)
    for page in held, tab:
        expect_turns(page, "one", "A and more", "two", "B")
        page.reload()
        expect_turns(page, "one", "A and more", "two", "B")


def test_two_tabs_that_retry_one_turn_at_once_keep_their_own_versions(held):
    exchange(held, "one", "A")
    pages, replies = [held, second_tab(held)], []
    for page in pages:
        button(page, "Retry").click()
        replies.append(HeldReply(page))
    for reply, text in zip(replies, "BC", strict=True):
        reply.write(text).end()
    for page, text, count in zip(pages, "BC", ("2/3", "3/3"), strict=True):
        expect(page.locator(".versions")).to_contain_text(count)
        expect_turns(page, "one", text)


def test_a_chat_that_is_deleted_stays_deleted_though_another_tab_streams_into_it(held):
    ask(held, "one")
    HeldReply(held).write("A")
    composer(held).fill("unsent")
    tab = second_tab(held)
    delete_chat(tab, "one")
    expect(held.get_by_role("alert")).to_have_text("The chat was deleted in another tab.")
    expect_status(held, "Stopped.")
    for page in held, tab:
        page.reload()
        expect(composer(page)).to_have_value("unsent")
        expect(page.locator("#chat-list li, .turn")).to_have_count(0)
    assert held.evaluate(STORED_TURNS) == []


def test_a_reply_that_runs_in_another_chat_is_shown_and_goes_on(held):
    ask(held, "one")
    streaming = HeldReply(held).write("A")
    button(held, "New chat").click()
    expect(held.get_by_text("A reply is running in “one”")).to_be_visible()
    expect(held.locator("#chat-list li", has_text="one").get_by_title("A reply is running")).to_be_visible()
    held.keyboard.press("Escape")
    exchange(held, "two", "B")
    button(held, "Show").click()
    streaming.write(" and more").end()
    expect_turns(held, "one", "A and more")
    expect(held.locator(".running-mark:visible, #running-elsewhere p")).to_have_count(0)


def test_a_chat_that_cannot_be_saved_says_so_and_is_saved_whole_later(held):
    held.evaluate("""() => {
      window.put = IDBObjectStore.prototype.put;
      IDBObjectStore.prototype.put = () => { throw new DOMException("No room.", "QuotaExceededError") };
    }""")
    for prompt in "one", "two":
        exchange(held, prompt, prompt.upper())
        expect(held.get_by_role("alert")).to_have_text("The browser could not save this chat: No room.")
    held.evaluate("() => { IDBObjectStore.prototype.put = put }")
    exchange(held, "three", "THREE")
    held.reload()
    expect_turns(held, "one", "ONE", "two", "TWO", "three", "THREE")


def test_chats_of_version_1_open_whole(visit, writer):
    old_tab = visit(writer, path="/health", scripts=[HOLD_REPLIES])
    old_tab.evaluate(STORE_VERSION_1, VERSION_1)
    page = old_tab.context.new_page()
    page.goto(writer.root)
    expect(page.get_by_role("alert")).to_contain_text("Close or reload the other tabs")
    old_tab.close()

    expect(page.locator("#chat-list li")).to_have_count(len(VERSION_1["summaries"]))
    stored = page.evaluate(STORED_TURNS)
    for turn in stored:
        del turn["reply"]["isRefused"]
    kept = [{name: turn[name] for name in ("prompt", "reply", "plain") if name in turn} for turn in stored]
    assert kept == [turn for chat in VERSION_1["chats"] for turn in chat["turns"]]

    button(page, "one").click()
    expect_turns(page, "one", "a你😀b", "x" * 200, "", "race", "a你😀b", "a你😀b")
    expect(page.locator(".verdict")).to_contain_text("The texts are identical")
    expect(page.locator(".turn").nth(1)).to_contain_text("follow-ups leave it out")
    button(page, "Rounds").first.click()
    expect(page.locator("#tree .accepted text, #tree .own text")).to_have_text(["…", "你", "…"])
    page.keyboard.press("Escape")
    assert exchange(page, "more", "B").messages == ["one", "a你😀b", "race", "a你😀b", "more"]

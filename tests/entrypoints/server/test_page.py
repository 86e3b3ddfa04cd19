"""The chat page, in headless Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support.scripts import write_script
from support.serving import PATIENCE_S, eventually, serving

CODE = 'print("<b>")\nexit()'
MARKUP = "<script>window.ran = 1</script><img src=x onerror='window.ran = 1'><style>* { display: none }</style>"
PIECES = [
    *("Some **bo", "ld** text", " and [a link](https://example.org/).", "\n\n```py\n", f"{CODE}\n", "```\n\n"),
    *(MARKUP, " [click](javascript:window.ran=1)", " ![picture](https://example.org/a.png)"),
]

expect.set_options(timeout=PATIENCE_S * 1000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:  # Without a Chromium on the path, run `playwright install chromium`.
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser):
    """Opens a server's page in a new profile. No script may fail, and no request may go elsewhere."""
    contexts, faults = [], []

    def visit(server, **options):
        contexts.append(browser.new_context(permissions=["clipboard-read"], **options))
        page = contexts[-1].new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(server.root) or faults.append(request.url))
        page.goto(server.root)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    folder = write_script(tmp_path_factory.mktemp("writer"), PIECES)
    with serving("--model", folder, "--draft", folder, "--tree=fanout:2x1", "--threads=1") as server:
        yield server


@pytest.fixture
def talker(tmp_path):
    with serving(
        "--model", write_script(tmp_path, ["on ", "and ", "on.\n\n"], is_endless=True), "--threads=1"
    ) as server:
        yield server


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def ask(page, text, key="Enter"):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press(key)


def answered(page, act):
    """Do something that starts a reply, wait for its end, and return the body of the first request."""
    with page.expect_request("**/chat/completions") as caught:
        act()
    expect(page.get_by_role("status")).to_have_text("The reply is complete.")
    return caught.value.post_data_json


def change_settings(page, **values):
    button(page, "Settings").click()
    for name, value in values.items():
        page.locator(f"[name={name}]").fill(str(value))
    button(page, "Done").click()


def test_markdown_is_rendered_and_can_be_copied(visit, writer):
    page = visit(writer)
    answered(page, lambda: ask(page, "hello"))
    expect(page.locator(".markdown strong")).to_have_text("bold")
    expect(page.get_by_role("link", name="a link")).to_have_attribute("rel", "noopener noreferrer")
    for name, expected in ("Copy code", CODE), ("Copy", "".join(PIECES)):
        button(page, name).click()
        assert page.evaluate("navigator.clipboard.readText()") == expected


def test_markup_from_the_model_and_from_the_user_stays_text(visit, writer):
    page = visit(writer)
    answered(page, lambda: ask(page, MARKUP))
    for _ in range(2):
        for place in ".prompt", ".reply":
            expect(page.locator(place)).to_contain_text(MARKUP)
        expect(page.locator("#chat-list")).to_contain_text(MARKUP[:40])
        button(page, "Rounds").click()
        for _ in range(2):
            page.keyboard.press("ArrowRight")
        expect(page.locator("#tree")).to_contain_text("<script>")
        assert page.locator("main, nav, dialog").locator("script, img, style, [href^=javascript]").count() == 0
        assert page.evaluate("window.ran") is None
        page.reload()


def test_the_policy_forbids_inline_scripts_and_other_origins(writer):
    policy = writer.call("/")[2]["Content-Security-Policy"]
    assert policy.startswith("default-src 'none';")
    assert set(re.findall(r"-src ([^;]+)", policy)) == {"'none'", "'self'"}


def test_guessed_tokens_are_tinted_and_a_click_draws_their_round(visit, writer):
    page = visit(writer)
    answered(page, lambda: ask(page, "hello"))
    guessed, own = (page.locator(f".markdown [data-token='{index}']") for index in (1, 0))
    assert (guessed.all_text_contents(), own.all_text_contents()) == (["ld", " text"], ["Some ", "bo"])
    colours = [each.first.evaluate("node => getComputedStyle(node).backgroundColor") for each in (guessed, own)]
    assert colours[0] != colours[1]
    expect(page.locator(".figures")).to_contain_text(re.compile(r"[\d.]+ tokens/s.*3\.00 tokens per call"))
    page.locator(".markdown [data-token='4']").click()
    expect(page.locator("#round-title")).to_have_text("Round 2 of 3")
    assert page.locator("#tree g.accepted").all_text_contents() == ['print("<b>")↵exit()↵', "```↵↵"]
    assert [page.locator(f"#tree g.{role}").count() for role in ("root", "rejected", "own")] == [1, 2, 1]


def test_a_race_runs_one_seed_twice_without_reuse_and_compares_the_texts(visit, server):
    page, bodies = visit(server), []
    page.on("request", lambda request: request.post_data and bodies.append(request.post_data_json))
    change_settings(page, max_tokens=30, top_k=2)
    answered(page, lambda: ask(page, "hello", "Control+Enter"))
    expect(page.locator(".verdict")).to_contain_text(re.compile(r"[\d.]+. the speed.*The texts are identical"))
    drafted, undrafted = bodies
    assert drafted["reuse"] is False and undrafted == drafted | {"speculative": False, "seed": undrafted["seed"]}
    expect(page.locator(".race .figures").first).to_contain_text(f"seed {undrafted['seed']}")


def test_a_race_reports_texts_that_differ(visit, server):
    page = visit(server)
    change_settings(page, max_tokens=30, seed=1)

    def change_seed(route):
        body = route.request.post_data_json
        route.continue_(post_data=body | {"seed": 2} if "speculative" in body else body)

    page.route("**/chat/completions", change_seed)
    answered(page, lambda: ask(page, "hello", "Control+Enter"))
    expect(page.locator(".verdict")).to_contain_text("The texts differ from token")


def test_settings_and_chats_outlast_a_reload(visit, writer):
    page = visit(writer)
    change_settings(page, system="be brief", temperature=0.5, seed=3)
    answered(page, lambda: ask(page, "one"))
    page.reload()
    expect(page.locator(".reply")).to_contain_text("Some bold text")
    body = answered(page, lambda: ask(page, "two"))
    assert [message["content"] for message in body["messages"]] == ["be brief", "one", "".join(PIECES), "two"]
    assert (body["temperature"], body["seed"]) == (0.5, 3)
    page.on("dialog", lambda dialog: dialog.accept())
    button(page, "Delete the chat one").click()
    expect(page.locator("#chat-list li, .turn")).to_have_count(0)


def test_retry_replaces_the_last_turn_and_an_earlier_edit_keeps_the_old_chat(visit, writer):
    page = visit(writer)
    for text in "one", "two":
        sent = answered(page, lambda text=text: ask(page, text))
    assert answered(page, button(page, "Retry").last.click) == sent
    expect(page.locator(".prompt")).to_have_text(["one", "two"])
    button(page, "Edit").first.click()
    page.get_by_label("Edited message").fill("three")
    assert answered(page, lambda: page.keyboard.press("Enter"))["messages"] == [{"role": "user", "content": "three"}]
    button(page, "one").click()
    expect(page.locator(".prompt")).to_have_text(["one", "two"])


def test_an_edit_that_fails_loses_neither_the_old_reply_nor_the_new_message(visit, writer):
    page = visit(writer)
    answered(page, lambda: ask(page, "one"))
    page.route("**/chat/completions", lambda route: route.abort())
    button(page, "Edit").click()
    page.get_by_label("Edited message").fill("two")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("The server cannot be reached. The earlier reply stays.")
    expect(page.get_by_label("Message", exact=True)).to_have_value("two")
    for _ in range(2):
        expect(page.locator(".prompt")).to_have_text("one")
        expect(page.locator(".reply")).to_contain_text("Some bold text")
        page.reload()


def test_reasoning_is_folded(visit, thinker):
    page = visit(thinker)
    answered(page, lambda: ask(page, "x"))
    thought = page.locator(".reasoning").get_by_text("a", exact=True)
    expect(thought).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(thought).to_be_visible()


def test_escape_stops_the_reply_on_the_server_too(visit, talker):
    page = visit(talker)
    ask(page, "hello")
    expect(page.locator(".reply")).to_contain_text("on and on.")
    page.keyboard.press("Escape")
    expect(page.locator(".note")).to_have_text("You stopped this reply.")
    eventually(lambda: talker.metric("replies_running") == 0)


def test_a_server_that_goes_away_leaves_the_text_so_far_and_a_message(visit, talker):
    page = visit(talker)
    ask(page, "hello")
    expect(page.locator(".reply")).to_contain_text("on and on.")
    talker.process.kill()
    expect(page.locator(".note")).to_have_text("The server went away before the reply was complete.")
    expect(page.locator(".reply")).to_contain_text("on and on.")
    ask(page, "again")
    expect(page.locator(".note").last).to_have_text("The server cannot be reached.")


def test_the_page_asks_for_the_key(visit, flags):
    with serving(*flags, "--api-key=secret") as server:
        page = visit(server)
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type("secret\n")
        expect(page.locator("#model")).to_contain_text("m, drafted by")
        answered(page, lambda: ask(page, "hello"))


def test_a_race_fits_a_phone_in_light_and_in_dark(visit, writer):
    colours = set()
    for scheme in "light", "dark":
        page = visit(writer, viewport={"width": 360, "height": 640}, color_scheme=scheme)
        answered(page, lambda page=page: ask(page, "x" * 200, "Control+Enter"))
        for part in "html", "#scroller":
            assert page.locator(part).evaluate("node => node.scrollWidth") <= 360
        colours.add(page.locator("body").evaluate("node => getComputedStyle(node).color"))
    assert len(colours) == 2

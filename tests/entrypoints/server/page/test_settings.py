"""Settings mean what was typed, are shared between tabs, and show what is sent."""

from playwright.sync_api import expect
from support.pages import LAPTOP, PHONE, answered, ask, button, change_settings, composer, exchange, second_tab
from support.serving import serving
from support.tiny import write_model

IS_UNCOVERED = """(node) => {
  const { left, right, top, bottom } = node.getBoundingClientRect();
  return [top + 2, bottom - 2].every((y) => document.elementFromPoint((left + right) / 2, y) === node);
}"""


def test_the_conversational_default_is_shown_and_sent_until_the_user_sets_a_value(held):
    expect(held.locator("#sampling")).to_have_text("temperature 0.8, top-p 0.95, top-k 40, min-p 0.05")
    body = exchange(held, "one", "A").body
    assert [body[name] for name in ("temperature", "top_p", "top_k", "min_p")] == [0.8, 0.95, 40, 0.05]
    change_settings(held, top_k=0, seed=5)
    expect(held.locator("#sampling")).to_have_text("temperature 0.8, top-p 0.95, min-p 0.05, seed 5")
    assert exchange(held, "two", "B").body["top_k"] == 0


def test_a_decimal_comma_is_a_point(held):
    button(held, "Settings").click()
    held.get_by_label("Temperature").press_sequentially("0,7")
    held.get_by_label("Top-p").press_sequentially(",9")
    button(held, "Done").click()
    body = exchange(held, "one", "A").body
    assert (body["temperature"], body["top_p"]) == (0.7, 0.9)


def test_a_value_that_is_no_valid_number_is_never_sent(held):
    button(held, "Settings").click()
    for name, text in ("temperature", "0 7"), ("top_p", "1,5"), ("seed", "9" * 17), ("max_tokens", "1,000"):
        held.locator(f"[name={name}]").fill(text)
        expect(held.locator(f"[name={name}]:invalid")).to_be_attached()
    held.reload()
    ask(held, "one")
    expect(held.get_by_label("Temperature")).to_be_focused()
    expect(composer(held)).to_have_value("one")
    expect(held.locator(".turn")).to_have_count(0)


def test_a_change_in_one_tab_keeps_the_settings_of_another(held):
    tab = second_tab(held)
    change_settings(held, system="be brief")
    button(tab, "Settings").click()
    expect(tab.get_by_label("System prompt")).to_have_value("be brief")
    tab.get_by_label("Theme").select_option("dark")
    expect(held.locator("html")).to_have_attribute("data-theme", "dark")
    held.reload()
    assert exchange(held, "one", "A").messages == ["be brief", "one"]


def test_a_wrong_key_is_reported_beside_its_field_and_the_models_own_sampling_is_kept(visit, tmp_path):
    folder = write_model(tmp_path, generation={"temperature": 0.6})
    with serving("--model", folder, "--threads=1", "--api-key=secret") as server:
        for viewport in PHONE, LAPTOP:
            page = visit(server, viewport=viewport)
            for message, key in ("This server needs an API key.", "wrong ключ"), ("The API key is wrong.", "secret"):
                expect(page.locator("#key-error")).to_have_text(message)
                expect(page.get_by_label("API key")).to_be_focused()
                for part in page.get_by_label("API key"), page.locator("#key-error"), button(page, "Done"):
                    assert part.evaluate(IS_UNCOVERED)
                page.keyboard.type(f"{key}\n")
            expect(page.locator("#sampling")).to_have_text("temperature 0.6")
            expect(page.get_by_role("alert")).to_be_hidden()
            body = answered(page, lambda page=page: ask(page, "hello"))
            assert (body["temperature"], body["top_k"]) == (0.6, 0)

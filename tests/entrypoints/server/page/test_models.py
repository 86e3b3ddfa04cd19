"""The choice among several served models."""

from playwright.sync_api import expect
from support.pages import ask, expect_status, expect_turns
from support.scripts import write_script
from support.serving import serving


def test_the_chosen_model_is_loaded_raced_and_remembered(visit, tmp_path):
    for name in ("first", "second"):
        write_script(tmp_path / name, [f"I am {name}", "!"])
    (tmp_path / "config.toml").write_text('model = "first"\n[models.second]')  # The second is loaded on demand.
    with serving("--config", tmp_path / "config.toml", "--threads=1", name=None) as server:
        page = visit(server)
        picker, held = page.get_by_label("Model", exact=True), []
        expect(picker).to_have_value("first")
        picker.select_option("second")
        expect(page.locator("#model")).to_have_text("not loaded yet")

        # The race's first run is held back, and the second must not follow a choice that is made meanwhile.
        page.route("**/chat/completions", lambda route: held.append(route), times=1)
        with page.expect_request("**/chat/completions"):
            ask(page, "who", "Control+Enter")
        expect(page.locator(".note").first).to_have_text("Waiting for second to load…")
        picker.select_option("first")
        held[0].continue_()
        expect_status(page)
        expect_turns(page, "who", "I am second!", "I am second!")

        picker.select_option("second")
        page.reload()
        expect(picker).to_have_value("second")
        expect(page.locator("#model")).to_contain_text("drafted by")

        first, second = server.client.models.list().to_dict()["data"]
        page.route("**/v1/models", lambda route: route.fulfill(json={"data": [first, second | {"task": "embedding"}]}))
        ask(page, "and now")
        expect_turns(page, "who", "I am second!", "I am second!", "and now", "I am first!")
        expect(picker).to_be_hidden()

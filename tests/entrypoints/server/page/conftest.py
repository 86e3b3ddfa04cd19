"""The chat page's tests run in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import sync_playwright
from support.pages import HOLD_REPLIES, PIECES
from support.scripts import write_script
from support.serving import serving


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:  # Without a Chromium on the path, run `playwright install chromium`.
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser):
    """Opens a server's page in a new profile. No script may fail in any tab, and no request may go elsewhere."""
    contexts, faults = [], []

    def visit(server, *, path="", scripts=(), **options):
        contexts.append(context := browser.new_context(permissions=["clipboard-read"], **options))
        context.on("weberror", lambda event: faults.append(event.error))
        context.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
        context.on("request", lambda request: request.url.startswith(server.root) or faults.append(request.url))
        for script in scripts:
            context.add_init_script(script)
        page = context.new_page()
        page.goto(server.root + path)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture(scope="package")
def writer(tmp_path_factory):
    """A model that always says PIECES, in a context of 300 tokens. Each letter of a prompt is a token."""
    folder = write_script(tmp_path_factory.mktemp("writer"), PIECES)
    flags = "--tree=fanout:2x1", "--threads=1", "--max-model-len=300"
    with serving("--model", folder, "--draft", folder, *flags) as server:
        yield server


@pytest.fixture
def held(visit, writer):
    """A page whose replies the test writes, through HeldReply."""
    return visit(writer, scripts=[HOLD_REPLIES])

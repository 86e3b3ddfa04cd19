"""A reply shows the characters that the model wrote, each with its own token."""

import re

from playwright.sync_api import expect
from support.pages import (
    CODE,
    MARKUP,
    PIECES,
    HeldReply,
    after_frames,
    answered,
    ask,
    button,
    change_settings,
    exchange,
    expect_status,
    press,
)
from support.scripts import write_byte_script
from support.serving import serving

# Renders each text with a token for each character, and returns every shown character with its token's index.
RENDER = """async (texts) => {
  const { MarkdownView } = await import("./page/markdown.js");
  return texts.map((text) => {
    const view = new MarkdownView("content");
    const tokens = [...text].map((content) => ({ content }));
    tokens.forEach((_, index) => view.update(tokens.slice(0, index + 1)));
    const spans = [...view.node.querySelectorAll("[data-token]")];
    const tags = [...view.node.querySelectorAll(":not(div, span, p)")];
    return {
      text: view.node.textContent.trim(),
      tags: tags.map((node) => node.localName + (node.value || "")).join(" "),
      owners: spans.flatMap((span) => [...span.textContent].map((character) => [character, +span.dataset.token])),
    };
  });
}"""
# What the page must show is between « and ». An entity shows as one character, which belongs to its ampersand.
MARKED_TEXTS = [
    "«a&»amp;«amp&»lt;«b» «lt» «&»#x4F60;«你&nosuch;»",
    "1. «1»\n2. «2» «apples»\n10. «10» «1»",
    "- «-1»\n  1. «1»\n     «1»\n- **«1»**\n\n«1»",
    "| «-» | «a» |\n|---|:-:|\n| «-» | «:» |\n| «a»\\«|a» | `«a»` |\n| | «a» |",
    "[«http»](https://a.example/a) «a» ![«a»](https://a.example) «a» <«https://a.example»>",
    "```py\n«py»\n«`»\n```\n«py»",
    "> «a»\n> ```\n> «>>>» «a»\n> ```\n> > «a»",
    "# «#a» #\n«a»\n===\n***«a»*** ~~«a»~~ \\«*» `` «`» ``",
    "1. «a»\n\n   ```a\n   «a»\n   \t«a»\n   ```\n\n2. «😀a»\r\n\t«a»",
]
LITERAL_TEXTS = [
    *("2*3*4", "x**2 + y**2", "(a+b)*c*(d+e)", "2*π*r and a[i]*b", "__init__ and a_b_c", "5~10 or 20~30"),
    *(r"\(a_1 * b_1\) and \[x^*, y^*\]", r"$\{a\}[i](j)$ and $a*(b)*c$", r"\( x \in \{1\}", r"\\host\share"),
    *("\\[\na\n- b\n=\nc \\\\\n\\]", "$$\n\\left[ x \\right]_1 * y_2 *z*\n$$", "f[x](y)", "[1]: a-source"),
    *("(1+2)*(3+4)*(5+6)", "SELECT COUNT(*), SUM(*)", "长*宽*高", "src/*.c, lib/*.h", "x^{*}, y^{*}", "*.c, *.h or a*"),
    *(r"\frac{a}{b}*\frac{c}{d}*\frac{e}{f}", "(*a)*(*b)", "(a)**(b)**(c)", "src/**/*.c, lib/**/*.h", "a*, b*, 长*宽*"),
    *(r"C:\Users\me\.ssh\_keys", r"\d+\.\d+", r"grep \.txt", r"a\<b\&amp;", r"a\*b\*c"),
]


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
    change_settings(page, top_p=1, min_p=0)  # Otherwise only one token is possible, and none is guessed in vain.
    answered(page, lambda: ask(page, "hello"))
    guessed, own = (page.locator(f".markdown [data-token='{index}']") for index in (1, 0))
    assert (guessed.all_text_contents(), own.all_text_contents()) == (["ld", " text"], ["Some ", "bo"])
    colours = [part.first.evaluate("node => getComputedStyle(node).backgroundColor") for part in (guessed, own)]
    assert colours[0] != colours[1]
    expect(page.locator(".figures")).to_contain_text(re.compile(r"[\d.]+ tokens/s.*3\.00 tokens per call"))
    page.locator(".markdown [data-token='4']").click()
    expect(page.locator("#round-title")).to_have_text("Round 2 of 3")
    assert page.locator("#tree g.accepted").all_text_contents() == ['print("<b>")↵exit()↵', "```↵↵"]
    assert [page.locator(f"#tree g.{role}").count() for role in ("root", "rejected", "own")] == [1, 2, 1]


def test_reasoning_is_folded(visit, thinker):
    page = visit(thinker)
    answered(page, lambda: ask(page, "x"))
    thought = page.locator(".reasoning").get_by_text("a", exact=True)
    expect(thought).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(thought).to_be_visible()


def test_every_shown_character_belongs_to_the_token_that_wrote_it(held):
    sources = [re.sub("[«»]", "", marked) for marked in MARKED_TEXTS]
    for marked, rendered in zip(MARKED_TEXTS, held.evaluate(RENDER, sources), strict=True):
        parts = re.split("[«»]", marked)
        is_shown = [index % 2 == 1 for index, part in enumerate(parts) for _ in part]
        expected = [index for index, shown in enumerate(is_shown) if shown]
        assert [owner for character, owner in rendered["owners"] if character.strip()] == expected, marked


def test_arithmetic_and_formulas_keep_every_character(held):
    assert [rendered["text"] for rendered in held.evaluate(RENDER, LITERAL_TEXTS)] == LITERAL_TEXTS


def test_markdown_that_is_meant_as_such_still_counts(held):
    expected = {
        "*so 2*3 is* **2*3*4** 是**重点**啊": ("so 2*3 is 2*3*4 是重点啊", "em strong strong"),
        '*a*, *"b"* (*c*) *(d)* *e!* *f*\'s—*g*': ('a, "b" (c) (d) e! f\'s—g', "em em em em em em em"),
        "*重点*是，*这个*。他说“*好*”": ("重点是，这个。他说“好”", "em em em"),
        "*see lib/*.h* *`a`* ***b*** **c *d*** *e **f***": (
            "see lib/*.h a b c d e f",
            "em em code em strong strong em em strong",
        ),
        "**a**(b) **c:** _d_ \\*e": ("a(b) c: d *e", "strong strong em"),
        "$5 or **$6**, `$a` and `$b`": ("$5 or $6, $a and $b", "strong code code"),
        "3. a\n2. b": ("a\nb", "ol li3 li2"),
        "1. a\n1. b": ("a\nb", "ol li li"),
        "a|b\n-|-\n1|2|3": ("Copy codea|b\n-|-\n1|2|3", "button pre code"),
    }
    assert [(shown["text"], shown["tags"]) for shown in held.evaluate(RENDER, list(expected))] == list(
        expected.values()
    )


def test_buttons_and_tokens_take_clicks_while_their_block_streams(held):
    ask(held, "hello")
    reply = HeldReply(held).write("```\n", "first\n", "second\n")

    def click_while_streaming(locator):
        press(held, locator)
        reply.write(*["more\n"] * 60)
        after_frames(held)
        held.mouse.up()
        after_frames(held)

    click_while_streaming(button(held, "Copy code"))
    assert held.evaluate("navigator.clipboard.readText()") == "first\nsecond"
    assert held.evaluate("document.activeElement.parentNode.className") == "code-bar"
    click_while_streaming(held.locator("[data-token='2']"))
    expect(held.locator("#round-title")).to_contain_text("Round 2 of")


def test_the_round_view_shows_characters_that_span_several_tokens(visit, tmp_path):
    folder = write_byte_script(tmp_path, [b"a", b"\xe4\xbd", b"\xa0", b"\xf0\x9f", b"\x98\x80", b"b"])
    with serving("--model", folder, "--draft", folder, "--tree=chain:2", "--threads=1") as server:
        page = visit(server)
        answered(page, lambda: ask(page, "x"))
    button(page, "Rounds").click()
    expect(page.locator("#tree text")).to_have_text(["a", "<E4><BD>", "你", "<F0><9F>"])
    expect(page.locator("#round-summary")).to_contain_text('The round added "你".')
    expect(page.locator("#round-omissions")).to_be_empty()
    page.keyboard.press("ArrowRight")
    expect(page.locator("#tree text")).to_contain_text(["<F0><9F>", "😀", "b"])


def test_the_round_view_says_when_it_lacks_guesses(held):
    ask(held, "hello")
    HeldReply(held).write(*"abcde", per_round=2).end(drafted_tokens=7)
    expect_status(held)
    button(held, "Rounds").click()
    expect(held.locator("#round-omissions")).to_contain_text("show 2 of the 7 guesses that were checked")


def test_text_that_nests_too_deeply_is_shown_as_it_is(held):
    exchange(held, "hello", "> " * 5000 + "a")
    expect(held.locator(".markdown").last).to_contain_text("> > a")

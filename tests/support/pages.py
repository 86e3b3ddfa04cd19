"""Drives the chat page in a browser, against a real server or with replies that the test writes piece by piece."""

from dataclasses import asdict

from playwright.sync_api import expect
from support.serving import PATIENCE_S

from specrace.outputs import Stats

CODE = 'print("<b>")\nexit()'
MARKUP = "<script>window.ran = 1</script><img src=x onerror='window.ran = 1'><style>* { display: none }</style>"
PIECES = [
    *("Some **bo", "ld** text", " and [a link](https://example.org/).", "\n\n```py\n", f"{CODE}\n", "```\n\n"),
    *(MARKUP, " [click](javascript:window.ran=1)", " ![picture](https://example.org/a.png)"),
]
PHONE, LAPTOP = {"width": 375, "height": 667}, {"width": 1366, "height": 625}

expect.set_options(timeout=PATIENCE_S * 1000)

# With this script, each chat completion stays in the page as a stream in `window.held`, which the test then feeds.
HOLD_REPLIES = """
const queue = new TransformStream();
const requests = queue.writable.getWriter();
window.held = queue.readable.getReader();
const realFetch = fetch;
window.fetch = async (path, options) => {
  if (!path.endsWith("chat/completions")) return realFetch(path, options);
  return new Response(new ReadableStream({ start(stream) {
    requests.write({ body: JSON.parse(options.body), stream });
    options.signal.onabort = () => stream.error(options.signal.reason);
  } }));
};
"""
_NEXT_REQUEST = """(seconds) => new Promise((resolve, reject) => {
  held.read().then(({ value }) => resolve(value));
  setTimeout(() => reject(new Error("the page made no request")), 1000 * seconds);
})"""
_FEED = """(request, events) => events.forEach((event) => request.stream.enqueue(
  new TextEncoder().encode(`data: ${event === "[DONE]" ? event : JSON.stringify(event)}\\n\\n`)))"""


class HeldReply:
    """The next request of a page that runs HOLD_REPLIES. A token's id is the code of its first character."""

    def __init__(self, page):
        self._request = page.evaluate_handle(_NEXT_REQUEST, PATIENCE_S)
        self.body = self._request.evaluate("request => request.body")
        self.messages = [message["content"] for message in self.body["messages"]]
        self._stats = Stats()

    def write(self, *texts, per_round=1, round_s=0.001):
        """Send a token for each text. After the reply's first, each round has `per_round` of them."""
        tokens = [{"id": ord(text[0]), "content": text, "reasoning": "", "source": None} for text in texts]
        rounds, stats = [], self._stats
        for start in range(0 if stats.new_tokens else 1, len(tokens), per_round):
            *guesses, _ = output = tokens[start : start + per_round]
            for token in guesses:
                token["source"] = "model"
            ids, labels, sources = ([token[name] for token in output] for name in ("id", "content", "source"))
            tree = {"tokens": [0, *ids[:-1]], "parents": [0, *range(len(guesses))], "labels": ["", *labels[:-1]]}
            times = {"elapsed_s": round_s, "draft_s": 0, "target_s": round_s}
            outcome = {"start": stats.new_tokens + start, "output": ids, "output_labels": labels, "sources": sources}
            rounds.append(tree | times | outcome)
            stats.drafted_tokens = stats.accepted_tokens = stats.accepted_tokens + len(guesses)
        stats.new_tokens += len(tokens)
        self._request.evaluate(_FEED, [_event(tokens, rounds)])
        return self

    def end(self, **stats):
        self._request.evaluate(_FEED, [_event([], [], asdict(self._stats) | stats, "stop"), "[DONE]"])
        return self


def _event(tokens, rounds, stats=None, finish_reason=None):
    trace = {"tokens": tokens, "rounds": rounds, "stats": stats}
    return {"seed": 1, "choices": [{"trace": trace, "finish_reason": finish_reason}]}


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def composer(page):
    return page.get_by_label("Message", exact=True)


def ask(page, text, key="Enter"):
    composer(page).fill(text)
    page.keyboard.press(key)


def edit(page, text, turn=-1):
    button(page, "Edit").nth(turn).click()
    page.get_by_label("Edited message").fill(text)
    page.keyboard.press("Enter")


def expect_status(page, text="The reply is complete."):
    expect(page.get_by_role("status")).to_have_text(text)


def answered(page, act):
    """Do something that starts a real reply, wait for its end, and return the body of the first request."""
    with page.expect_request("**/chat/completions") as caught:
        act()
    expect_status(page)
    return caught.value.post_data_json


def answer_with(page, *texts, **options):
    """Answer the next held request whole."""
    reply = HeldReply(page).write(*texts, **options).end()
    expect_status(page)
    return reply


def exchange(page, prompt, *texts, **options):
    ask(page, prompt)
    return answer_with(page, *texts, **options)


def expect_turns(page, *texts):
    """The texts are the shown messages and replies, in turn."""
    expect(page.locator(".prompt, .text > .markdown")).to_have_text(list(texts))


def change_settings(page, **values):
    button(page, "Settings").click()
    for name, value in values.items():
        page.locator(f"[name={name}]").fill(str(value))
    button(page, "Done").click()


def delete_chat(page, title):
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, f"Delete the chat {title}").click()


def second_tab(page):
    tab = page.context.new_page()
    tab.goto(page.url)
    return tab


def press(page, locator):
    """Hold the mouse's button down on an element."""
    locator.hover()
    page.mouse.down()


def after_frames(page):
    """Let the page draw whatever it is going to."""
    page.evaluate("async () => { for (let i = 0; i < 3; i++) await new Promise(requestAnimationFrame) }")

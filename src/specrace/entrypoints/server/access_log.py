"""One line for each request, once it has ended. The line never has a prompt, a reply, a key or a query string."""

import re
import time
from collections.abc import Callable, Sequence
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specrace.outputs import Stats

STATS_KEY = "specrace.stats"  # Under this key of its scope, a request for text leaves the Stats of each choice.


class AccessLogMiddleware:
    def __init__(self, app: ASGIApp, write: Callable[[str], None]) -> None:
        self._app = app
        self._write = write

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started_s, status, is_whole = time.monotonic(), "-", False

        async def send_watched(message: Message) -> None:
            nonlocal status, is_whole
            status = str(message.get("status", status))
            is_whole = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, send_watched)
        finally:
            # Whoever knows the id of a stored response may be able to read it, so that is left out.
            path = re.sub(r"resp_\w+", "ID", quote(scope["path"][:100], errors="replace"))
            client = (scope.get("client") or ["-"])[0]
            line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {client} {scope['method'][:20]} {path} {status}"
            outcome = f"{'in' if is_whole else 'broken off after'} {time.monotonic() - started_s:.3f} s"
            self._write(f"{line} {outcome}{_token_counts(scope.get(STATS_KEY, ()))}")
        return None


def _token_counts(all_stats: Sequence[Stats]) -> str:
    if not all_stats:
        return ""
    prompt, cached, new, calls = (
        sum(getattr(stats, name) for stats in all_stats)
        for name in ("prompt_tokens", "cached_tokens", "new_tokens", "target_calls")
    )
    return f": {prompt} prompt tokens ({cached} cached), {new} new tokens, {calls} target calls"

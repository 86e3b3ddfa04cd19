"""Serves the chat page. Its files are read once, at the start, so no request's path ever reaches the file system."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response

_FOLDER = Path(__file__).parent / "page"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types dompurify"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def page_endpoints() -> dict[str, Callable[[Request], Awaitable[Response]]]:
    """Return the endpoint for each path of the page."""
    files = {f"/page/{file.relative_to(_FOLDER).as_posix()}": file for file in _FOLDER.rglob("*.*")}
    files["/"] = files.pop("/page/index.html")
    return {path: _endpoint(file.read_bytes(), _TYPES.get(file.suffix, "text/plain")) for path, file in files.items()}


def _endpoint(data: bytes, media_type: str) -> Callable[[Request], Awaitable[Response]]:
    async def send_file(request: Request) -> Response:
        return Response(data, headers=_HEADERS, media_type=media_type)

    return send_file

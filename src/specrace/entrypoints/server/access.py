"""Who may use the server: the holders of its API keys or, if it has none, the programs on this machine.

Any web page can make a browser send requests to a loopback address. A page can also point its own domain at that
address, and is then allowed to read the replies (DNS rebinding). The browser still names the page in the `Host` or the
`Origin` header, so a server without a key refuses names that it does not know.
"""

import hashlib
import hmac
import ipaddress
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from specrace.entrypoints.server.api_errors import ApiError

ACCOUNT_KEY = "specrace.account"  # Under this key of its scope, a request has the account of its API key.


class Access:
    def __init__(self, api_keys: Sequence[str], hosts: Sequence[str], origins: Sequence[str]) -> None:
        """Beside loopback, a server without keys answers to these hosts and origins. "*" stands for all."""
        self.origins = origins
        self._key_digests = [_digest(key.encode()) for key in api_keys]
        self._hosts = {host_name(host) for host in hosts}

    def account(self, headers: Headers) -> str:
        """Return a name for the request's API key, which is empty if the server has none."""
        if not self._key_digests:
            return ""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for key in bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""):
            given = _digest(key.strip().encode("latin-1"))
            if any(hmac.compare_digest(given, digest) for digest in self._key_digests):
                return given
        message = "the API key is missing or wrong; send it as Authorization: Bearer KEY, or as x-api-key: KEY"
        raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})

    def check_site(self, headers: Headers) -> None:
        """Refuse what a foreign web page may have sent. Such a page has no key, so a server with keys is safe."""
        if self._key_digests:
            return
        if not self._knows(headers.get("host", "localhost")):
            message = "the Host header names another machine; start the server with --allow-host NAME, or with a key"
            raise ApiError(403, message, code="host_not_allowed")
        origin = headers.get("origin")
        if origin is not None and not self._knows(origin) and {origin, "*"}.isdisjoint(self.origins):
            remedy = "start the server with --allow-origin URL for that page, or --allow-host NAME for a proxy"
            raise ApiError(403, f"the Origin header names another site; {remedy}", code="origin_not_allowed")

    def _knows(self, address: str) -> bool:
        host = host_name(address)
        with suppress(ValueError):
            if ipaddress.ip_address(host).is_loopback:
                return True
        return host == "localhost" or not self._hosts.isdisjoint([host, "*"])


def host_name(address: str) -> str:
    """Return the host of a URL, or of a name with or without a port. It is empty if the address is malformed."""
    with suppress(ValueError):
        return str(ipaddress.ip_address(address))
    with suppress(ValueError):
        return (urlsplit(address if "//" in address else f"//{address}").hostname or "").removesuffix(".")
    return ""


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()  # Comparing digests keeps even the key's length from showing in the time.

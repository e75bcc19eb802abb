"""Who may call the server: API keys, web pages and host names. It is middleware, so that no route can be forgotten."""

import hashlib
import hmac
import ipaddress
import re
import socket
from collections.abc import Collection

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from sdjax.serve.errors import Refusal
from sdjax.serve.options import ServeOptions
from sdjax.text.prompts import Client

_CLIENT = "sdjax.client"


def guard(app: Starlette, options: ServeOptions) -> None:
    """What is added last runs first. A preflight has no key."""
    if keys := options.api_keys():
        app.add_middleware(_RequireKey, keys=keys)
    if options.allowed_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=options.allowed_origins, allow_methods=["*"], allow_headers=["*"]
        )
    app.add_middleware(_RefuseForeigners, options=options)


def client_of(scope: Scope) -> Client:
    return scope.get(_CLIENT, Client())


class _RequireKey:
    def __init__(self, app: ASGIApp, keys: Collection[str]) -> None:
        self._app = app
        self._digests = [hashlib.sha256(key.encode()).hexdigest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] != "/health":
            digest = self._matching_digest(Headers(scope=scope))
            if digest is None:
                return await Refusal(401, "the API key is missing or wrong").response(scope)(scope, receive, send)
            scope[_CLIENT] = Client(digest)
        await self._app(scope, receive, send)

    def _matching_digest(self, headers: Headers) -> str | None:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for key in (headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""):
            digest = hashlib.sha256(key.strip().encode("latin-1")).hexdigest()
            if any(hmac.compare_digest(digest, known) for known in self._digests):
                return digest
        return None


class _RefuseForeigners:
    """A browser sends a page's simple POST to any address, and CORS only hides the reply. So the request is refused.

    A page can also point its own name at 127.0.0.1, and then only `Host` gives it away. Starlette's check of that
    answers 400 in plain text, and cannot tell by which address a request came in.
    """

    def __init__(self, app: ASGIApp, options: ServeOptions) -> None:
        self._app = app
        self._origins = options.allowed_origins or []
        self._hosts = {_name_in(host) for host in [options.host, socket.gethostname(), *(options.allowed_hosts or [])]}
        self._always_checks_host = options.allowed_hosts is not None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (cause := self._objection(scope)):
            return await Refusal(403, cause).response(scope)(scope, receive, send)
        await self._app(scope, receive, send)

    def _objection(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        origin = headers.get("origin")
        if origin is not None and origin not in self._origins and "*" not in self._origins:
            return f"the origin {origin[:200]!r} may not call this server; name it in --allowed-origins"
        host = _name_in(headers.get("host", "localhost"))
        address = _address(scope["server"][0])
        checks_host = self._always_checks_host or (address is not None and address.is_loopback)
        if checks_host and not self._is_own(host):
            return f"this server does not go by the name {host[:200]!r}; name it in --allowed-hosts"
        return None

    def _is_own(self, host: str) -> bool:
        """No page can change where an address leads, or where localhost does."""
        is_local = host == "localhost" or host.endswith(".localhost")
        return is_local or _address(host) is not None or not self._hosts.isdisjoint({host, "*"})


def _name_in(host: str) -> str:
    """Returns it without its port, and without the brackets around an IPv6 address."""
    name = host if _address(host) else re.sub(r":\d*$", "", host)
    return name.strip("[]").removesuffix(".").lower()


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None

"""Who may call the server: API keys, web pages and host names. It is middleware, so that no route can be forgotten."""

import dataclasses
import functools
import hashlib
import hmac
import ipaddress
import re
import socket
from collections.abc import Callable

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from sdjax.serve.errors import Refusal
from sdjax.serve.options import ServeOptions
from sdjax.text.prompts import Client

_CLIENT = "sdjax.client"


def guard(app: Starlette, options: ServeOptions) -> None:
    """Adds the checks to the app. What is added last runs first, so a CORS preflight is answered without a key."""
    if digests := [hashlib.sha256(key.encode()).hexdigest() for key in options.api_keys()]:
        app.add_middleware(_Check, functools.partial(_check_key, digests))
    if origins := options.allowed_origins:
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])
    hosts = {_name_in(host) for host in [options.host, socket.gethostname(), *(options.allowed_hosts or [])]}
    app.add_middleware(_Check, functools.partial(_check_origin_and_host, options, hosts))
    if prefix := options.root_path.rstrip("/"):
        app.add_middleware(_WithoutPrefix, prefix)


def client_of(scope: Scope) -> Client:
    """Returns who has sent the request, as far as its API key tells."""
    return scope.get(_CLIENT, Client())


@dataclasses.dataclass
class _Check:
    """Middleware that passes a request on unless `objection` returns a refusal for it."""

    app: ASGIApp
    objection: Callable[[Scope], Refusal | None]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self.objection(scope) if scope["type"] == "http" else None
        respond = refusal.response(scope) if refusal else self.app
        await respond(scope, receive, send)


@dataclasses.dataclass
class _WithoutPrefix:
    """Middleware that takes a prefix off a request's path, so that the checks see the route's own."""

    app: ASGIApp
    prefix: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path", "").startswith(f"{self.prefix}/"):
            scope = {**scope, "path": scope["path"].removeprefix(self.prefix)}
        await self.app(scope, receive, send)


def _check_key(digests: list[str], scope: Scope) -> Refusal | None:
    """Refuses a request without a known key, as `x-api-key` or as a bearer token. It notes the key in the scope."""
    headers = Headers(scope=scope)
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    for key in (headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""):
        digest = hashlib.sha256(key.strip().encode("latin-1")).hexdigest()
        if any(hmac.compare_digest(digest, known) for known in digests):
            scope[_CLIENT] = Client(digest)
            return None
    return None if scope["path"] == "/health" else Refusal(401, "the API key is missing or wrong")


def _check_origin_and_host(options: ServeOptions, hosts: set[str], scope: Scope) -> Refusal | None:
    """Refuses a request from a web page that is not allowed, or to a name that is not among the server's `hosts`.

    A browser sends a page's simple POST to any address, and CORS only hides the reply, so CORS is not enough.
    A page can also point its own name at 127.0.0.1, and then only `Host` gives it away. Starlette's check of that
    answers 400 in plain text, and cannot tell by which address a request came in.
    """
    headers = Headers(scope=scope)
    origin = headers.get("origin")
    if origin is not None and {origin, "*"}.isdisjoint(options.allowed_origins or []):
        return Refusal(403, f"the origin {origin[:200]!r} may not call this server; name it in --allowed-origins")

    address = _address(scope["server"][0])
    checks_host = options.allowed_hosts is not None or (address is not None and address.is_loopback)
    host = _name_in(headers.get("host", "localhost"))
    # No page can change where an address leads, or where localhost does.
    is_fixed = host == "localhost" or host.endswith(".localhost") or _address(host) is not None
    if checks_host and not is_fixed and hosts.isdisjoint({host, "*"}):
        return Refusal(403, f"this server does not go by the name {host[:200]!r}; name it in --allowed-hosts")
    return None


def _name_in(host: str) -> str:
    """Returns the host's name without its port, and without the brackets around an IPv6 address."""
    name = host if _address(host) else re.sub(r":\d*$", "", host)
    return name.strip("[]").removesuffix(".").lower()


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None

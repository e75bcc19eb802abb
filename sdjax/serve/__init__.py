"""An HTTP server over an `LLM`. It needs the `serve` extra, which is imported only with `Server`."""

from typing import TYPE_CHECKING, Any

from sdjax.serve.options import ServeOptions

if TYPE_CHECKING:
    from sdjax.serve.server import Server

__all__ = ["ServeOptions", "Server"]


def __getattr__(name: str) -> Any:
    if name != "Server":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from sdjax.serve.server import Server

    return Server

"""Decides which requests share cached pages, and which share what drafters learn from text."""

import hashlib
import json
import secrets

from sdjax.config import Options
from sdjax.core.messages import Adapter, Scope
from sdjax.text.prompts import Prompt


def page_salt(options: Options, prompt: Prompt, adapter: Adapter | None, choices: int) -> bytes | None:
    """Returns the salt of a request's pages. Sequences share pages if their salts are equal, and none if it is None."""
    if not options.enable_prefix_caching:  # The choices still share their prompt among themselves.
        return secrets.token_bytes(20) if choices > 1 else None
    return _digest(prompt.client, prompt.cache_salt, adapter.digest.hex() if adapter else None)


def draft_scope(options: Options, prompt: Prompt, request_number: int) -> Scope:
    """Returns the scope within which drafters may learn from a request's text.

    A drafter's speed betrays what it has learned, so a server's clients share only under a salt that they state.
    """
    shares = options.speculative_config.share_between_requests if options.speculative_config else None
    if shares or (shares is None and prompt.client is None):
        return _digest(prompt.client, prompt.cache_salt)
    if shares is None and prompt.client and prompt.cache_salt is not None:
        return _digest(prompt.client.key, prompt.cache_salt)
    return request_number


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(json.dumps(parts).encode()).digest()

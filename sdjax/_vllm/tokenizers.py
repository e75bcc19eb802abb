"""Loads a tokenizer, as lm-eval does beside its engine."""

from typing import Any

from sdjax._utils.checks import check_bool, check_switched_off
from sdjax.models import Checkpoint


def get_tokenizer(
    tokenizer_name: str,
    *,
    tokenizer_mode: str | None = None,
    trust_remote_code: bool = False,
    revision: str | None = None,
    add_bos_token: bool | None = None,
    **unsupported: Any,
) -> Any:
    """Returns the tokenizer that an `LLM` would load. As there, the mode and the trust have no effect."""
    check_switched_off(unsupported, {}, "argument")
    tokenizer = Checkpoint(tokenizer_name, revision).tokenizer()
    if add_bos_token is not None:
        tokenizer.add_bos_token = check_bool("add_bos_token", add_bos_token)
    return tokenizer

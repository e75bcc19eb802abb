"""Refuses TRL's server mode. TRL imports that mode's helpers in any mode, so their names have to exist."""

from typing import Any, NoReturn


def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
    raise NotImplementedError("sdjax cannot send weights to a server over NCCL; in TRL, use vllm_mode='colocate'")

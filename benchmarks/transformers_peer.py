"""transformers as contenders: plain, assisted by a draft model, and with prompt lookup."""

import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from sdjax.bench import Contender, Timing

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Clock:
    """A streamer: `generate` hands it the prompt, then each step's tokens."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def contenders(model_name: str, draft_name: str | None, max_tokens: int) -> dict[str, Contender]:
    dtype = _fastest_dtype(model_name)
    model, label = _load(model_name, dtype), f"transformers {str(dtype).removeprefix('torch.')}"
    # On a GPU, a static cache makes `generate` compile its decode step. Speculation cannot use one.
    plain = {"cache_implementation": "static"} if _DEVICE == "cuda" else {}
    modes: dict[str, dict[str, Any]] = {label: plain, f"{label}, lookup": {"prompt_lookup_num_tokens": 4}}
    if draft_name:
        modes[f"{label}, assisted"] = {"assistant_model": _load(draft_name, dtype)}
    return {name: _contender(model, max_tokens, options) for name, options in modes.items()}


def _contender(model: Any, max_tokens: int, options: dict[str, Any]) -> Contender:
    def once(prompt: list[int]) -> Timing:
        tokens, clock = torch.tensor([prompt], device=_DEVICE), Clock()
        settings = {"attention_mask": torch.ones_like(tokens), "max_new_tokens": max_tokens, "do_sample": False}
        output = model.generate(tokens, streamer=clock, **settings, **options)[0, len(prompt) :].tolist()
        start, first, last = clock.times[0], clock.times[1], clock.times[-1]
        return Timing(len(prompt), first - start, last - first, [output], len(clock.times) - 2)

    def run(prompts: list[list[int]]) -> Timing:
        (prompt,) = prompts
        if "cache_implementation" in options:
            once(prompt)  # compiles for this length, off the clock
        return once(prompt)

    return run


def _load(name: str, dtype: torch.dtype) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(_DEVICE).eval()


def _fastest_dtype(name: str) -> torch.dtype:
    """By decode speed. On a CPU it depends on the instruction set."""

    def seconds_per_token(dtype: torch.dtype) -> float:
        timing = _contender(_load(name, dtype), 8, {"min_new_tokens": 8})([list(range(100, 108))])
        return timing.decode_seconds

    return (
        torch.bfloat16
        if _DEVICE == "cuda"
        else min((torch.bfloat16, torch.float16, torch.float32), key=seconds_per_token)
    )

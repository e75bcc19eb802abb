"""Measures speed-up against draft length and against batch size, in the form that `sdjax.plot.speedups` draws.

The baseline is a second engine with no drafter, which takes turns with the one that has it.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sdjax._utils.checks import check_int
from sdjax.bench.comparison import compare_contenders
from sdjax.bench.prompts import BenchPrompt, read_prompts
from sdjax.bench.speed import checked_params, time_llm, tokenize
from sdjax.config import Name, SpeculativeConfig, speculative_keys
from sdjax.llm import LLM
from sdjax.sampling_params import SamplingParams
from sdjax.spec import Proposer

_Config = Mapping[str, Any] | str
_GPU_SHARE = 0.45  # Each of the two engines gets this.


def speedup_by_draft_length(
    model: Name,
    speculative_config: _Config,
    lengths: Iterable[int] = (1, 2, 4, 6),
    prompts: Sequence[BenchPrompt | str] | None = None,
    params: SamplingParams | None = None,
    use_tqdm: bool = True,
    **options: Any,
) -> dict[int, float]:
    """Returns the speed-up of a lone request at each draft length.

    Args:
        model: The target.
        speculative_config: As for `LLM`.
        lengths: Each becomes the drafter's depth.
        prompts: By default they are sdjax's own.
        params: By default they are greedy, with 96 tokens.
        use_tqdm: Whether to show progress.
        **options: Keywords of `LLM`.

    Example:
        bench.speedup_by_draft_length(model, {"model": draft_model}, [2, 4])
    """
    configs = {length: _checked(speculative_config, length) for length in _sizes("lengths", lengths)}
    texts, params = _prompts(prompts), checked_params(params)
    speedups = {}
    with _engine(model, None, 1, options) as plain:
        for length, config in configs.items():
            with _engine(model, config, 1, options) as speculative:
                speedups[length] = _speedup(plain, speculative, texts, params, 1, use_tqdm)
    return speedups


def speedup_by_batch_size(
    model: Name,
    speculative_config: _Config,
    sizes: Iterable[int] = (1, 2, 3, 6),
    prompts: Sequence[BenchPrompt | str] | None = None,
    params: SamplingParams | None = None,
    use_tqdm: bool = True,
    **options: Any,
) -> dict[int, float]:
    """Returns the speed-up at each batch size.

    Args:
        model: The target.
        speculative_config: As for `LLM`.
        sizes: Each runs as many whole batches as the prompts fill.
        prompts: By default they are sdjax's own.
        params: By default they are greedy, with 96 tokens.
        use_tqdm: Whether to show progress.
        **options: Keywords of `LLM`.

    Example:
        bench.speedup_by_batch_size(model, "auto", [1, 2])
    """
    sizes = _sizes("sizes", sizes)
    texts, params = _prompts(prompts), checked_params(params)
    if max(sizes) > len(texts):  # A drafter that remembers would know the answer to a repeated one.
        raise ValueError(f"a batch of {max(sizes)} needs that many prompts, but there are {len(texts)}; give more")
    config = _checked(speculative_config)
    with (
        _engine(model, config, max(sizes), options) as speculative,
        _engine(model, None, max(sizes), options) as plain,
    ):
        return {size: _speedup(plain, speculative, texts, params, size, use_tqdm) for size in sizes}


def _engine(model: Name, config: _Config | None, rows: int, options: Mapping[str, Any]) -> LLM:
    defaults: dict[str, Any] = {"max_num_seqs": rows, "gpu_memory_utilization": _GPU_SHARE}
    return LLM(model, speculative_config=config, **{**defaults, **options})


def _speedup(
    plain: LLM, speculative: LLM, prompts: list[BenchPrompt], params: SamplingParams, size: int, use_tqdm: bool
) -> float:
    contenders = {"plain": time_llm(plain, params), "speculative": time_llm(speculative, params)}
    report = compare_contenders(contenders, tokenize(plain, prompts[: len(prompts) // size * size]), size, use_tqdm)
    without, with_it = (report.summary(name).tokens_per_second for name in contenders)
    if not without:
        raise ValueError("every answer ended with its first token, so there is no decoding to time; raise max_tokens")
    return with_it / without


def _checked(config: _Config, depth: int | None = None) -> dict[str, Any]:
    """Returns the config as a dict with this depth. A bad one is refused here, before any model is loaded."""
    if (keys := speculative_keys({"speculative_config": config})) is None:
        raise ValueError(f"speculative_config must be a method's name or a dict, not {config!r}")
    if depth and isinstance(keys.get("proposer"), Proposer):
        keys["proposer"] = dataclasses.replace(keys["proposer"], depth=depth)
    if depth and (not keys.get("proposer") or keys.get("method")):
        keys["num_speculative_tokens"] = depth
    SpeculativeConfig.parse(keys)
    return keys


def _sizes(name: str, sizes: Iterable[int]) -> list[int]:
    if not isinstance(sizes, Iterable) or not (checked := [check_int(f"each of {name}", size, 1) for size in sizes]):
        raise ValueError(f"{name} must be a list of at least one integer, not {sizes!r}")
    return checked


def _prompts(prompts: Sequence[BenchPrompt | str] | None) -> list[BenchPrompt]:
    prompts = read_prompts() if prompts is None else [prompts] if isinstance(prompts, str) else prompts
    if (
        not isinstance(prompts, Sequence)
        or not prompts
        or not all(isinstance(prompt, str | BenchPrompt) for prompt in prompts)
    ):
        raise ValueError("prompts must be a list of at least one text, or what `read_prompts` returns")
    return [BenchPrompt("other", prompt) if isinstance(prompt, str) else prompt for prompt in prompts]

"""`LLM`: vLLM's offline interface."""

import contextlib
import copy
import itertools
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from sdjax.config import Name, Options
from sdjax.engine.building import build_engine
from sdjax.engine.detokenizer import Detokenizer
from sdjax.engine.engine import Engine
from sdjax.engine.progress import Progress
from sdjax.engine.prompts import Prompt, PromptReader
from sdjax.engine.request import Request
from sdjax.models import Checkpoint
from sdjax.outputs import CompletionOutput, RequestOutput, SpecStats
from sdjax.params import SamplingParams
from sdjax.spec.setup import length_limit

_Params = SamplingParams | Sequence[SamplingParams] | None
_Bar = bool | Callable[..., Any]

_GENERATION_FIELDS = {name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")} | {
    "max_new_tokens": "max_tokens"
}


class LLM:
    """A model, an optional drafter, and the engine that runs them.

    `model` is a hub id or a folder. The keywords are vLLM's; `sdjax.config.Options` lists them.

        llm = LLM("HuggingFaceTB/SmolLM2-1.7B-Instruct",
                  speculative_config={"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "num_speculative_tokens": 4})
        print(llm.generate("The future of AI is")[0].outputs[0].text)
    """

    def __init__(self, model: Name, tokenizer: Name | None = None, **keywords: Any) -> None:
        options = Options.parse({"model": model, "tokenizer": tokenizer, **keywords})
        checkpoint = Checkpoint(model, options.revision)
        config = checkpoint.config()
        self._eos_ids, self._defaults = _read_generation_config(checkpoint, options.generation_config)
        self._tokenizer = None
        if not options.skip_tokenizer_init:
            revision = options.tokenizer_revision or (None if tokenizer else options.revision)
            self._tokenizer = Checkpoint(tokenizer or model, revision).tokenizer()
            self._eos_ids |= {self._tokenizer.eos_token_id} - {None}
        self._live_engine: Engine | None = build_engine(options, checkpoint, config, self._tokenizer)
        self._vocab_size = config.vocab_size
        self._reader = PromptReader(self._tokenizer, config.vocab_size, self._engine.limits.max_model_len)
        self._seeds = random.Random(None if options.seed is None else int(options.seed))
        self._request_ids = itertools.count()

    def generate(
        self, prompts: Any, sampling_params: _Params = None, use_tqdm: _Bar = True, *, lora_request: None = None
    ) -> list[RequestOutput]:
        """Completes one prompt or a list: each a string, {"prompt": ...} or {"prompt_token_ids": [...]}."""
        _refuse_lora(lora_request)
        several = isinstance(prompts, Sequence) and not isinstance(prompts, str | bytes)
        return self._run(
            _each(self._reader.read, prompts if several else [prompts], "prompt"), sampling_params, use_tqdm
        )

    def chat(
        self,
        messages: Any,
        sampling_params: _Params = None,
        use_tqdm: _Bar = True,
        *,
        lora_request: None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Replies to one conversation or a list of them, through the model's chat template."""
        _refuse_lora(lora_request)
        template = {
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            **(chat_template_kwargs or {}),
        }
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        prompts = _each(
            lambda one: self._reader.read_chat(one, **template), messages if several else [messages], "conversation"
        )
        return self._run(prompts, sampling_params, use_tqdm)

    def warmup(self, use_tqdm: bool = True) -> int:
        """Compiles every program that later requests can need. Returns how many the engine then has."""
        engine = self._awake_engine
        engine.runner.compiler.show_progress = False
        engine.warmup(use_tqdm)
        return len(engine.runner.compiler)

    def sleep(self, level: int = 1) -> None:
        """Moves the weights of target and drafter to host memory, and frees all else on the device."""
        if level != 1:
            raise ValueError(f"sleep level={level!r} is not supported; use level=1")
        self._engine.sleep()

    def wake_up(self, tags: None = None) -> None:
        if tags is not None:
            raise ValueError(f"wake_up tags={tags!r} is not supported; call wake_up() to wake everything")
        self._engine.wake_up()

    def is_sleeping(self) -> bool:
        return self._engine.asleep

    def reset_prefix_cache(self) -> bool:
        """Requests share no cached prefixes, so there is nothing to clear."""
        return True

    def get_tokenizer(self) -> Any:
        return self._reader.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What `sampling_params=None` means: the values of the model's generation config."""
        try:
            return SamplingParams(**self._defaults)
        except ValueError as error:
            raise ValueError(f"in the model's generation config, {error}, by passing sampling_params") from error

    def spec_stats(self, reset: bool = False) -> SpecStats:
        """Totals since construction or the last reset."""
        stats = copy.copy(self._engine.stats)
        if reset:
            self._engine.stats = SpecStats()
        return stats

    def shutdown(self) -> None:
        """Frees the weights, the caches and the compiled programs. So does dropping the last reference."""
        engine, self._live_engine = self._live_engine, None
        if engine:
            engine.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    @property
    def _engine(self) -> Engine:
        if self._live_engine is None:
            raise RuntimeError("this LLM has been shut down; create a new one")
        return self._live_engine

    @property
    def _awake_engine(self) -> Engine:
        if self._engine.asleep:
            raise RuntimeError("the engine is asleep; call wake_up() first")
        return self._engine

    def _run(self, prompts: list[Prompt], sampling_params: _Params, use_tqdm: _Bar) -> list[RequestOutput]:
        engine = self._awake_engine
        all_params = self._params_for(len(prompts), sampling_params)
        requests = [self._request(prompt, params) for prompt, params in zip(prompts, all_params, strict=True)]
        engine.runner.compiler.show_progress = bool(use_tqdm)
        with contextlib.closing(Progress(len(requests), use_tqdm)) as progress:
            try:
                for request in requests:
                    engine.add(request)
                for request in requests:
                    while not request.finished:
                        progress.update(engine.step())
            finally:
                engine.abort(requests)
        return [self._output(prompt, request) for prompt, request in zip(prompts, requests, strict=True)]

    def _params_for(self, count: int, given: _Params) -> list[SamplingParams]:
        if not isinstance(given, list | tuple):
            return [self._checked(self.get_default_sampling_params() if given is None else given)] * count
        if len(given) != count:
            raise ValueError(f"there are {count} prompts but {len(given)} sampling_params; give one, or one per prompt")
        return _each(self._checked, given, "sampling_params")

    def _checked(self, params: Any) -> SamplingParams:
        if not isinstance(params, SamplingParams):
            raise ValueError(f"sampling_params must be sdjax.SamplingParams, not {type(params).__name__}")
        params = params.clone()
        if outside := [token for token in params.stop_token_ids or () if token >= self._vocab_size]:
            raise ValueError(f"stop_token_ids {outside[:5]} are outside the vocabulary of {self._vocab_size}")
        return params

    def _request(self, prompt: Prompt, params: SamplingParams) -> Request:
        length, eos_ids = len(prompt.token_ids), frozenset() if params.ignore_eos else self._eos_ids
        limit = length_limit(length, params.max_tokens, self._engine.limits.max_model_len)
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        return Request(
            list(prompt.token_ids), length, limit, params, seed, eos_ids, eos_ids.union(params.stop_token_ids or ())
        )

    def _output(self, prompt: Prompt, request: Request) -> RequestOutput:
        text, ids = "", request.output_ids
        if self._tokenizer is not None and request.params.detokenize:
            detokenizer = Detokenizer(self._tokenizer, prompt.token_ids, request.params)
            detokenizer.add(ids[:-1] if request.finish_reason == "stop" else ids, last=True)
            text = detokenizer.text
        completion = CompletionOutput(0, text, ids, None, None, request.finish_reason, request.stop_reason)
        return RequestOutput(
            str(next(self._request_ids)), prompt.text, prompt.token_ids, None, [completion], True, request.metrics
        )


def _each(read: Callable[[Any], Any], items: Sequence[Any], noun: str) -> list[Any]:
    """Names the place of a bad item in a list."""
    results = []
    for index, item in enumerate(items):
        try:
            results.append(read(item))
        except ValueError as error:
            if len(items) == 1:
                raise
            raise ValueError(f"{noun} {index}: {error}") from error
    return results


def _refuse_lora(lora_request: Any) -> None:
    if lora_request is not None:
        raise ValueError("lora_request is not supported; merge the adapter into the checkpoint")


def _read_generation_config(checkpoint: Checkpoint, choice: Name) -> tuple[frozenset[int], dict[str, Any]]:
    """The EOS ids and the default sampling values. "vllm" keeps only the former; a folder overrides both."""
    fields = checkpoint.generation_config()
    eos = fields["eos_token_id"]
    if choice not in ("auto", "vllm"):
        fields = Checkpoint(choice).generation_config(required=True)
        eos = eos if fields["eos_token_id"] is None else fields["eos_token_id"]
    ids = [] if eos is None else eos if isinstance(eos, list) else [eos]
    if not all(type(token) is int and 0 <= token < 2**31 for token in ids):
        raise ValueError(f"eos_token_id={eos!r} in the generation config must be a token id or a list of them")
    values = {ours: fields[theirs] for theirs, ours in _GENERATION_FIELDS.items() if fields.get(theirs) is not None}
    return frozenset(ids), {} if choice == "vllm" else values

"""The server's own options. Each is also a flag."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field, SkipValidation

from sdjax._utils.fields import Dictionary, documented, items, validate
from sdjax.chat.dialect import check_parser_names
from sdjax.lora.request import LoRARequest

_Text = Annotated[str, Field(min_length=1)]
_Names = Annotated[list[str], items(2**16)]


@documented
@dataclasses.dataclass(frozen=True, kw_only=True)
class ServeOptions:
    """The keywords of `Server`, and the flags of `sdjax serve` that are not the engine's.

    Example:
        Server(llm, port=8080, api_key="secret", lora_modules=["sql=my-adapter"])
    """

    host: _Text = "127.0.0.1"
    """The address to listen on. There is no TLS, so put a proxy in front for other hosts."""
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    """The port to listen on. 0 takes a free one."""
    root_path: Annotated[str, Field(pattern="^(/[^/?#]+)*/?$")] = ""
    """A prefix such as "/llm" under which the routes are found too, for a proxy that passes it on."""
    api_key: SkipValidation[str | Sequence[str] | None] = dataclasses.field(default=None, repr=False)
    """One or more keys, which guard every route but `/health`, as a bearer token or as `x-api-key`. Clients with
    different keys share nothing. The command also reads `SDJAX_API_KEY`, or else `VLLM_API_KEY`; `Server` does not."""
    served_model_name: _Text | Annotated[list[_Text], items(2**16)] | None = None
    """One or more names that clients use, if not the model's own. Any other name gets a 404."""
    lora_modules: Annotated[list[Any], items(2**16)] | None = None
    """[Adapters](lora.md) to serve beside the base, each as `NAME=FOLDER`. vLLM's JSON form works too."""
    allow_runtime_lora_updating: bool = False
    """Lets clients [load and unload adapters](lora.md#in-a-running-server), from any folder that the server can read or
    from the hub. The command also reads `VLLM_ALLOW_RUNTIME_LORA_UPDATING`."""
    chat_template: _Text | None = None
    """A Jinja template to use in place of the tokenizer's, as a file or as text."""
    default_chat_template_kwargs: Dictionary | None = None
    """Variables of the chat template, such as `{"enable_thinking": false}`, for requests that do not set them."""
    tool_call_parser: str | None = None
    """[The format of tool calls](agents.md#formats), if the one that is detected is wrong."""
    reasoning_parser: str | None = None
    """[The format of reasoning](agents.md#formats), if the one that is detected is wrong."""
    enable_auto_tool_choice: bool = False
    """Has no effect, since tools and reasoning need no flag."""
    enable_prompt_tokens_details: bool = False
    """Has no effect, since usage always counts the cached tokens."""
    exclude_tools_when_tool_choice_none: bool = False
    """With `tool_choice="none"`, the model is not shown the tools."""
    enable_force_include_usage: bool = False
    """Every chunk of a completion's or chat's stream has the usage so far, whatever `stream_options` says."""
    enable_per_request_metrics: bool = False
    """A completion or chat with one choice has [its times](#a-requests-times) beside its usage."""
    return_tokens_as_token_ids: bool = False
    """Logprobs name their tokens as "token_id:7", unless the request sets the field of this name to false."""
    trust_request_mm_kwargs: bool = False
    """Lets a request have its own [`mm_processor_kwargs`](images.md#in-a-prompt)."""
    allowed_origins: _Names | None = None
    """The web origins whose pages may call the server, such as `["*"]`. Any other `Origin` is refused."""
    allowed_hosts: _Names | None = None
    """The names under which the server may be reached, beside `localhost`, the machine's name and any IP address.
    `Host` is checked on loopback, and everywhere once this is given. A proxy that passes its own name on needs it."""
    warmup: bool = True
    """Compiles every program before `/health` turns green. Without it, the server is ready at once, and
    [compiles programs as they are needed](compiling.md)."""
    sleep_after_idle: Annotated[float, Field(gt=0, le=10**9)] | None = None
    """After this many seconds with no request, the engine sleeps at level 1, and wakes for the next. After `/sleep`,
    only `/wake_up` wakes it."""
    max_queued_requests: Annotated[int, Field(ge=0)] = 1024
    """How many requests may wait while `max_num_seqs` run. Each of a request's `n` choices counts."""
    max_body_bytes: Annotated[int, Field(ge=1)] = 2**24
    """The size of the largest request."""
    max_stored_bytes: Annotated[int, Field(ge=0)] = 2**26
    """The memory, for each API key, that keeps [recent responses](agents.md#stored-responses). 0 keeps none."""
    client_timeout: Annotated[float, Field(gt=0, le=10**6)] = 30.0
    """The seconds in which a request's headers have to arrive, and for which a client may stop sending or reading."""
    drain_timeout: Annotated[float, Field(ge=0, le=10**6)] = 60.0
    """After SIGTERM, Ctrl-C or `close()`, running requests get this many seconds, and are then aborted. During the
    warm-up, a signal ends the server at once."""

    def __post_init__(self) -> None:
        validate(self)
        check_parser_names(self.tool_call_parser, self.reasoning_parser)
        self.lora_requests()
        self.api_keys()

    def api_keys(self) -> list[str]:
        """Returns the keys, stripped: one from a file often ends in a newline, which no header can hold."""
        if self.api_key is None:
            return []
        keys: Sequence[Any] = self.api_key if isinstance(self.api_key, list | tuple) else [self.api_key]
        if not keys or not all(isinstance(key, str) and key.strip() for key in keys):
            raise ValueError("api_key must be a string that is not empty and more than white space, or a list of such")
        return [key.strip() for key in keys]

    def model_names(self) -> list[str]:
        """Returns the names in `served_model_name`."""
        given = self.served_model_name or []
        return [given] if isinstance(given, str) else given

    def lora_requests(self) -> list[LoRARequest]:
        """Returns a request for each adapter in `lora_modules`."""
        return [_lora_request(one, number) for number, one in enumerate(self.lora_modules or (), 1)]


def _lora_request(given: Any, number: int) -> LoRARequest:
    """Reads a `LoRARequest`, or either of vLLM's forms: NAME=FOLDER, or JSON with name, path and base_model_name."""
    if isinstance(given, LoRARequest):
        return given
    try:
        if not given.lstrip().startswith("{"):
            name, path = given.split("=", 1)
            return LoRARequest(name, number, path)
        fields = json.loads(given)
        return LoRARequest(fields.pop("name"), number, fields.pop("path"), **fields)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"each of lora_modules must be NAME=FOLDER, or JSON with a name and a path, not {given!r}"
        ) from error

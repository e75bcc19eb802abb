"""The server's own options. Each is also a flag."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from sdjax._utils.checks import check_bool, check_float, check_int, option
from sdjax.chat.dialect import check_parser_names
from sdjax.lora.request import LoRARequest


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServeOptions:
    """The keywords of `Server`, and the flags of `sdjax serve` that are not the engine's.

    Example:
        Server(llm, port=8080, api_key="secret", lora_modules=["sql=my-adapter"])
    """

    host: str = option("127.0.0.1", "the address to listen on")
    port: int = option(8000, "the port to listen on; 0 takes a free one")
    api_key: str | Sequence[str] | None = option(
        None,
        "one or more keys, which guard every route but /health; the command also reads SDJAX_API_KEY or VLLM_API_KEY",
        is_secret=True,
    )
    served_model_name: str | None = option(None, "the name that clients use, if not the model's own")
    lora_modules: tuple[Any, ...] | None = option(None, "adapters to serve beside the base, each as NAME=FOLDER")
    chat_template: str | None = option(None, "a file with a Jinja template to use in place of the tokenizer's")
    tool_call_parser: str | None = option(None, "the format of tool calls, if the one that is detected is wrong")
    reasoning_parser: str | None = option(None, "the format of reasoning, if the one that is detected is wrong")
    enable_auto_tool_choice: bool = option(False, "split the reasoning off every chat's reply; tools work without it")
    exclude_tools_when_tool_choice_none: bool = option(False, 'hide the tools from the model if tool_choice is "none"')
    allowed_origins: list[str] | None = option(None, 'the web origins whose pages may call the server, such as ["*"]')
    allowed_hosts: list[str] | None = option(None, 'other host names of the server, such as ["llm.example.com"]')
    warmup: bool = option(True, "compile every program before /health turns green")
    sleep_after_idle: float | None = option(None, "sleep after this many idle seconds, until the next request")
    max_queued_requests: int = option(1024, "how many requests may wait beside those that run; each choice counts")
    max_body_bytes: int = option(2**24, "the size of the largest request")
    client_timeout: float = option(30.0, "the seconds for which a client may stop sending or reading")
    drain_timeout: float = option(60.0, "the seconds that running requests get to finish at a shutdown")

    def __post_init__(self) -> None:
        check_int("port", self.port, 0, 65535)
        check_int("max_queued_requests", self.max_queued_requests, 0)
        check_int("max_body_bytes", self.max_body_bytes, 1)
        for name in ("warmup", "enable_auto_tool_choice", "exclude_tools_when_tool_choice_none"):
            check_bool(name, getattr(self, name))
        check_parser_names(self.tool_call_parser, self.reasoning_parser)
        check_float("client_timeout", self.client_timeout, 0, 10**6, open_below=True)
        check_float("drain_timeout", self.drain_timeout, 0, 10**6)
        if self.sleep_after_idle is not None:
            check_float("sleep_after_idle", self.sleep_after_idle, 0, 10**9, open_below=True)
        self.lora_requests()
        for name, example in (("allowed_origins", "https://example.com"), ("allowed_hosts", "example.com")):
            value = [] if getattr(self, name) is None else getattr(self, name)
            if not isinstance(value, list | tuple) or not all(isinstance(one, str) for one in value):
                raise ValueError(f'{name} must be a list such as ["{example}"], not {value!r}')
        for name in ("host", "served_model_name", "chat_template"):
            value = getattr(self, name)
            if (value is not None or name == "host") and (not isinstance(value, str) or not value):
                raise ValueError(f"{name} must be a string that is not empty")
        self.api_keys()

    def api_keys(self) -> list[str]:
        """Returns the keys, stripped: one from a file often ends in a newline, which no header can hold."""
        if self.api_key is None:
            return []
        keys: Sequence[Any] = self.api_key if isinstance(self.api_key, list | tuple) else [self.api_key]
        if not keys or not all(isinstance(key, str) and key.strip() for key in keys):
            raise ValueError("api_key must be a string that is not empty and more than white space, or a list of such")
        return [key.strip() for key in keys]

    def lora_requests(self) -> list[LoRARequest]:
        """Returns a request for each adapter in `lora_modules`."""
        if not isinstance(self.lora_modules, list | tuple | None):
            raise ValueError(f'lora_modules must be a list such as ["sql=my-adapter"], not {self.lora_modules!r}')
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

"""The tools of a request, and which of them it lets the model call."""

import inspect
import re
import reprlib
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from sdjax._utils.checks import check_bool, did_you_mean
from sdjax.structured import schema_text

MAX_TOOLS = 1024
_NAME = re.compile(r"[\w.:/-]{1,256}")  # These characters mean nothing in any format.


class Tool(NamedTuple):
    """A function that the model may be asked to call. If it is `strict`, its arguments have to fit `parameters`."""

    name: str
    description: str
    parameters: dict[str, Any]
    strict: bool

    def for_template(self) -> dict[str, Any]:
        """Returns the tool in OpenAI's shape, which chat templates take."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


class ToolUse(NamedTuple):
    """A request's tools, and whether the model may or must call them."""

    tools: tuple[Tool, ...] = ()  # The model is shown these.
    mode: Literal["auto", "none", "required"] = "none"
    allowed: tuple[Tool, ...] = ()  # It may call these.
    parallel: bool = True

    @classmethod
    def read(cls, given: Any, choice: Any = None, parallel: Any = None) -> "ToolUse":
        """Checks OpenAI's `tools`, `tool_choice` and `parallel_tool_calls`. A tool may also be a Python function."""
        given = [] if given is None else given
        if not isinstance(given, list | tuple) or len(given) > MAX_TOOLS:
            raise ValueError(f"tools must be a list of at most {MAX_TOOLS} tools, not {reprlib.repr(given)}")
        tools: dict[str, Tool] = {}
        for index, one in enumerate(given):
            try:
                tool = _read_tool(one)
            except ValueError as error:
                raise ValueError(f"tools[{index}]: {error}") from error
            if tools.setdefault(tool.name, tool) is not tool:
                raise ValueError(f"tools has two that are named {tool.name!r}")
        parallel = parallel is None or check_bool("parallel_tool_calls", parallel)
        return cls(tuple(tools.values()), *_read_choice(choice, tools, parallel))

    @property
    def needs_grammar(self) -> bool:
        """Whether the model has to be kept from writing something that it might."""
        is_free = self.mode == "auto" and self.parallel and self.allowed == self.tools
        return bool(self.tools) and (not is_free or any(tool.strict for tool in self.tools))


def _read_tool(given: Any) -> Tool:
    if inspect.isroutine(given):
        from transformers.utils import get_json_schema

        try:
            given = get_json_schema(given)
        except Exception as error:  # Its errors share no base class.
            raise ValueError(f"the function cannot be described: {error}") from error
    if not isinstance(given, Mapping):
        raise ValueError(f"a tool is an object with a 'type' and a 'function', not {reprlib.repr(given)}")
    if given.get("type", "function") != "function":
        raise ValueError(f"the type {reprlib.repr(given['type'])} is not supported; only 'function' is")
    function = given.get("function", given)
    name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(f"a function's name is 1 to 256 letters, digits or any of _-.:/, not {reprlib.repr(name)}")
    description = function.get("description") or ""
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    if not isinstance(description, str):
        raise ValueError(f"the description of {name} must be a string, not {reprlib.repr(description)}")
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise ValueError(f"the parameters of {name} must be the JSON schema of an object")
    schema_text(parameters)
    return Tool(name, description, parameters, check_bool("strict", function.get("strict") or False))


def _read_choice(choice: Any, tools: dict[str, Tool], parallel: bool) -> tuple[Any, tuple[Tool, ...], bool]:
    """Returns the `mode`, `allowed` and `parallel` that a `tool_choice` stands for."""
    if choice == "none" or (choice in (None, "auto") and not tools):
        return "none", (), parallel
    if not tools:
        raise ValueError(f"tool_choice={reprlib.repr(choice)} needs tools")
    if choice in (None, "auto", "required"):
        return choice or "auto", tuple(tools.values()), parallel
    kind = choice.get("type") if isinstance(choice, Mapping) else None
    if kind == "function":
        return "required", (_named(choice, tools),), False
    subset = choice.get("allowed_tools", choice) if kind == "allowed_tools" else None
    if isinstance(subset, Mapping) and subset.get("mode") in ("auto", "required"):
        names = subset.get("tools")
        if isinstance(names, list) and 0 < len(names) <= len(tools):
            return subset["mode"], tuple(_named(one, tools) for one in names), parallel
    raise ValueError(
        "tool_choice must be 'auto', 'none', 'required', {'type': 'function', 'function': {'name': ...}} "
        f"or of the type allowed_tools, not {reprlib.repr(choice)}"
    )


def _named(given: Any, tools: dict[str, Tool]) -> Tool:
    """Returns the tool that a part of `tool_choice` names."""
    function = given.get("function", given) if isinstance(given, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(name, str) or name not in tools:
        advice = did_you_mean(str(name)[:256], tools)
        raise ValueError(f"tool_choice names {reprlib.repr(name)}, which is not among tools{advice}")
    return tools[name]

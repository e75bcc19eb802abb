"""The tools of /v1/responses, as the plain functions that a model is shown.

A tool in a namespace is named `namespace__tool`. A custom tool, which takes free text, is a function of one string.
A search for more tools, which the client runs, is the function `tool_search`.
"""

import json
import re
from collections.abc import Iterator
from typing import Annotated, NamedTuple

from pydantic import Field, SkipValidation

from sdjax.chat.tools import MAX_TOOLS
from sdjax.serve.api.translation import Item, note_skipped_tool
from sdjax.serve.encoding import Json

SEARCH = "tool_search"  # This is the tool's type, and its name as a function.

_CUSTOM_ARGUMENT = "input"
_BEFORE_TEXT = f'{{"{_CUSTOM_ARGUMENT}": "'
_WITHIN_STRING = re.compile(r'(?:[^"\\\n]++|\\.)*+')
# A search that the client does not describe is shown as this function.
_PLAIN_SEARCH = {
    "description": "Finds more tools. Those that it finds can then be called.",
    "parameters": {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]},
}


class _CustomFormat(Item):
    syntax: str = ""
    definition: str = ""


class _Member(Item):
    type: str = "function"
    name: str = ""
    description: str = ""
    parameters: SkipValidation[Json | None] = None
    strict: bool = False
    execution: str = "server"
    format: _CustomFormat = _CustomFormat()


class Tool(_Member):
    """A function, a custom tool, a namespace of those, or a tool that only OpenAI's servers run."""

    tools: list[_Member] = Field([], max_length=MAX_TOOLS)


Tools = Annotated[list[Tool], Field(max_length=MAX_TOOLS)]


class Offered(NamedTuple):
    """A tool that the model may call, and the namespace in which the client knows it."""

    tool: _Member
    namespace: str = ""

    @property
    def is_custom(self) -> bool:
        """Whether it takes free text."""
        return self.tool.type == "custom"

    @property
    def is_search(self) -> bool:
        """Whether it is a search for more tools that the client runs."""
        return self.tool.type == SEARCH and self.tool.execution == "client"

    @property
    def function_name(self) -> str:
        """The name by which the model calls it."""
        return SEARCH if self.is_search else function_name(self.namespace, self.tool.name)

    def function(self) -> Json:
        """Returns the function that the model is shown. A custom tool's grammar is described, and not enforced."""
        tool = self.tool
        described = {"name": self.function_name, "description": tool.description, "strict": tool.strict}
        if self.is_search and tool.parameters is None:
            return described | _PLAIN_SEARCH | ({"description": tool.description} if tool.description else {})
        if not self.is_custom:
            return described | {"parameters": tool.parameters}
        text = {"type": "string"}
        if tool.format.definition:
            text["description"] = f"It follows this {tool.format.syntax} grammar:\n{tool.format.definition}"
        schema = {"type": "object", "properties": {_CUSTOM_ARGUMENT: text}, "required": [_CUSTOM_ARGUMENT]}
        return described | {"parameters": schema}


def offered(tools: list[Tool]) -> Iterator[Offered]:
    """Yields the tools that a model can call, and logs the types of the others."""
    for tool in tools:
        members = [Offered(member, tool.name) for member in tool.tools] if tool.type == "namespace" else [Offered(tool)]
        for one in members:
            if one.tool.type in ("function", "custom") or one.is_search:
                yield one
            else:
                note_skipped_tool(one.tool.type)


def search_result(found: list[Tool]) -> str:
    """Returns what the model is told of a search. The tools themselves join those that it is shown."""
    names = [one.function_name for one in offered(found)]
    return f"These tools can now be called: {', '.join(names)}." if names else "No tool was found."


def function_name(namespace: str, name: str) -> str:
    """Returns the name by which the model knows a tool."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def custom_arguments(text: str) -> str:
    """Returns the arguments of a call that gives a custom tool this text."""
    return json.dumps({_CUSTOM_ARGUMENT: text}, ensure_ascii=False)


def custom_text(arguments: str) -> str:
    """Returns the text that a call gives a custom tool. If the model wrote other arguments, the tool gets them all."""
    parsed = json.loads(arguments or "{}")
    text = parsed.get(_CUSTOM_ARGUMENT)
    return text if isinstance(text, str) and len(parsed) == 1 else arguments


class CustomTextStream:
    """Gives a custom tool's text piece by piece, while the arguments that hold it are being written."""

    def __init__(self) -> None:
        self._given = len(_BEFORE_TEXT)  # The text up to this place in the arguments has been given.

    def new_text(self, arguments: str, is_whole: bool) -> str:
        """Returns what the arguments so far add to the text."""
        if is_whole and self._given == len(_BEFORE_TEXT):
            return custom_text(arguments)
        found = _WITHIN_STRING.match(arguments, self._given)
        if not found or not arguments.startswith(_BEFORE_TEXT):
            return ""
        self._given = found.end()
        return str(json.loads(f'"{found[0]}"'))

"""How each kind of model writes its reasoning and its tool calls. This is only data.

A format's `field` is a field of a response template, as transformers' `ResponseParser` takes it.
"""

import dataclasses
from typing import Any, Literal

NAME, KEY = "$NAME", "$KEY"  # These stand for a tool's name and for an argument's.


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Format:
    """A way of writing one part of a reply, and how to tell that a model uses it."""

    names: tuple[str, ...]  # These are vLLM's names for its parser.
    signs: tuple[str, ...]  # A chat template that has all of these uses it.
    families: tuple[str, ...] = ()  # If the template has no signs, a model_type that starts with one of these does.
    field: dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ReasoningFormat(Format):
    """Reasoning is written as: opening text closing after."""

    opening: str
    closing: str
    after: str = ""  # This stands between the reasoning and the rest of the reply.
    effort_variable: str = "reasoning_effort"  # The chat template reads it.


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class CallFormat(Format):
    """Calls are written as: marker before head arguments tail (between head arguments tail)* after."""

    marker: str
    before: str = ""
    head: str
    tail: str
    between: str | None  # With None, a reply has at most one call.
    after: str = ""
    # Arguments are a JSON object, a pair of `tags` around each one, or JSON with bare keys and a `quote` of its own.
    arguments: Literal["json", "tags", "bare"] = "json"
    tags: tuple[str, str] = ("", "")
    quote: str = ""
    whole_body: str | None = None  # If the field's parser would skip damaged text, a sound call matches this regex.
    is_marked: bool = True  # Otherwise a call is told from an answer in JSON only by the name of a tool.
    follows_text: bool = True  # Otherwise a reply is either calls or text.
    text_opening: str = ""  # A reply that is text begins with this.
    text_field: dict[str, Any] = dataclasses.field(default_factory=dict)
    # These say what its chat templates take.
    id_length: int | None = None  # A call's id has this many letters and digits.
    alternates: bool = False  # A user's message may not follow another, or a tool's.
    text_beside_calls: bool = True  # Otherwise a past reply that has both would end the model's turn.


def _tagged(opening: str, closing: str, padding: str, end: str) -> tuple[dict[str, Any], str]:
    """Returns a field's keys for arguments between tags, and `whole_body`. A value loses only its `padding`."""
    next_tag = opening.partition(KEY)[0]

    def argument(key: str, value: str) -> str:
        start = opening.replace(KEY, rf'({key}[^>"\n]+)')
        return rf"{start}{padding}({value}.*?){padding}{closing}(?=\s*(?:{next_tag}|{end}))"

    whole_body = rf"(?>\s*{argument('?:', '?:')})*\s*{end}\s*"
    return {"content": "xml-inline", "content_args": {"tag_pattern": argument("?P<key>", "?P<value>")}}, whole_body


_WHOLE = {"transform": {"function": "{content}"}, "content": "json"}
_NAMED = {"transform": {"function": {"name": "{name}", "arguments": "{content}"}}}
_JSON_HEAD = f'{{"name": "{NAME}", "arguments": '
_QWEN_TAGS, _QWEN_BODY = _tagged(f"<parameter={KEY}>", "</parameter>", r"\n?", "</function>")
_MUSE_TAGS, _MUSE_BODY = _tagged(f'<atem:parameter name="{KEY}">', "</atem:parameter>", "", "</atem:invoke>")
_MUSE_START = r"(?:<\|eom\|>)?(?:<\|start\|>assistant)? ?to="

HERMES = CallFormat(
    names=("hermes", "granite4"),
    signs=("<tool_call>",),
    field={"open": "<tool_call>", "close": "</tool_call>", **_WHOLE},
    marker="<tool_call>",
    head="\n" + _JSON_HEAD,
    tail="}\n</tool_call>",
    between="\n<tool_call>",
)
_MISTRAL = CallFormat(
    names=("mistral",),
    signs=("[TOOL_CALLS]", "[ARGS]"),
    field={
        "open_pattern": r"\[TOOL_CALLS\](?P<name>[^\s\[]+)(?:\[CALL_ID\]\w+)?\[ARGS\]",
        "close_pattern": r"(?=\[TOOL_CALLS\])",
        "content": "json",
        **_NAMED,
    },
    marker="[TOOL_CALLS]",
    head=f"{NAME}[ARGS]",
    tail="",
    between="[TOOL_CALLS]",
    id_length=9,
    alternates=True,
)

# The first one whose signs a chat template has is taken. A model that matches none gets HERMES.
CALL_FORMATS = (
    CallFormat(
        names=("qwen3_xml", "qwen3_coder"),
        signs=("<tool_call>", "<parameter="),
        families=("qwen3_5",),
        field={
            "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
            "close": "</tool_call>",
            **_QWEN_TAGS,
            **_NAMED,
        },
        whole_body=_QWEN_BODY,
        marker="<tool_call>",
        head=f"\n<function={NAME}>\n",
        tail="</function>\n</tool_call>",
        between="\n<tool_call>",
        arguments="tags",
        tags=(f"<parameter={KEY}>\n", "\n</parameter>\n"),
    ),
    HERMES,
    CallFormat(
        names=("gemma4",),
        signs=("<|tool_call>",),
        families=("gemma4",),
        field={
            "open_pattern": r"<\|tool_call>call:(?P<name>[^\s{<]+)",
            "close": "<tool_call|>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            **_NAMED,
        },
        marker="<|tool_call>",
        head=f"call:{NAME}",
        tail="<tool_call|>",
        between="<|tool_call>",
        arguments="bare",
        quote='<|"|>',
        text_beside_calls=False,
    ),
    CallFormat(
        names=("muse_glimmer",),
        signs=("<atem:invoke",),
        families=("muse_glimmer",),
        field={
            "open_pattern": _MUSE_START
            + r'[^\s<]+<\|message\|>\s*<atem:function_calls>\s*<atem:invoke name="(?P<name>[^"\n]+)">',
            "close": "</atem:function_calls>",
            **_MUSE_TAGS,
            **_NAMED,
        },
        whole_body=_MUSE_BODY,
        marker=" to=",
        head=f'{NAME}<|message|><atem:function_calls>\n<atem:invoke name="{NAME}">\n',
        tail="</atem:invoke>\n</atem:function_calls>",
        between="<|eom|><|start|>assistant to=",
        arguments="tags",
        tags=(f'<atem:parameter name="{KEY}">', "</atem:parameter>\n"),
        follows_text=False,
        text_opening=" to=user<|message|>",
        text_field={"close_pattern": _MUSE_START + r"user<\|message\|>"},
    ),
    dataclasses.replace(_MISTRAL, signs=("[CALL_ID]", "[ARGS]"), head=f"{NAME}[CALL_ID]call00001[ARGS]"),
    _MISTRAL,
    CallFormat(
        names=("mistral",),
        signs=("[TOOL_CALLS]",),
        families=("mistral",),
        field={"open": "[TOOL_CALLS]", **_WHOLE},
        marker="[TOOL_CALLS]",
        before="[",
        head=_JSON_HEAD,
        tail="}",
        between=", ",
        after="]",
        id_length=9,
        alternates=True,
    ),
    CallFormat(
        names=("granite",),
        signs=("<|start_of_role|>",),
        families=("granite",),
        field={"open": "<|tool_call|>", **_WHOLE},
        marker="<|tool_call|>",
        before="[",
        head=_JSON_HEAD,
        tail="}",
        between=", ",
        after="]",
    ),
    CallFormat(
        names=("llama3_json",),
        signs=("<|start_header_id|>",),
        field={
            "open_pattern": r"(?:\A|(?<=</think>))\s{0,8}(?:<\|python_tag\|>\s{0,8})?"
            r'(?=\{\s{0,16}(?:"type": ?"function",\s{0,16})?"name"\s?:)',
            **_WHOLE,
        },
        marker='{"name":',
        head=f' "{NAME}", "parameters": ',
        tail="}",
        between=None,
        is_marked=False,
        follows_text=False,
    ),
)

# Reasoning comes first in a reply. Its marker is ordinary text anywhere else.
REASONING_FORMATS = (
    ReasoningFormat(
        names=("qwen3", "deepseek_r1", "nemotron_v3"),
        signs=("</think>",),
        families=("qwen3", "smollm3"),
        field={"open_pattern": r"\A\s*<think>", "close": "</think>"},
        opening="<think>",
        closing="</think>",
    ),
    ReasoningFormat(
        names=("gemma4",),
        signs=("<channel|>",),
        families=("gemma4",),
        field={"open_pattern": r"\A\s*<\|channel>thought", "close": "<channel|>"},
        opening="<|channel>thought",
        closing="<channel|>",
    ),
    ReasoningFormat(
        names=("muse_glimmer",),
        signs=("to=self",),
        families=("muse_glimmer",),
        field={"open_pattern": _MUSE_START + r"self<\|message\|>", "close": "<|eom|>"},
        opening=" to=self<|message|>",
        closing="<|eom|>",
        after="<|start|>assistant",
        effort_variable="reasoning_strength",
    ),
    ReasoningFormat(
        names=("mistral",),
        signs=("[/THINK]",),
        field={"open_pattern": r"\A\s*\[THINK\]", "close": "[/THINK]"},
        opening="[THINK]",
        closing="[/THINK]",
    ),
)

# These name the checkpoint's own response template, which is what sdjax takes by default.
OWN_TEMPLATE_NAMES = ("hf", "openai", "openai_gptoss")

"""How each kind of model writes its reasoning and its tool calls. This is only data.

A `field` is a field of a response template, as transformers' `ResponseParser` takes it.
"""

import dataclasses
from typing import Any, Literal, NamedTuple

NAME, KEY = "$NAME", "$KEY"  # These stand for a tool's name and for an argument's.


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Format:
    """A way of writing one part of a reply, and how to tell that a model uses it."""

    names: tuple[str, ...]  # These are vLLM's names for its parser.
    signs: tuple[str, ...]  # A chat template that has all of these uses it.
    families: tuple[str, ...] = ()  # If the template has no signs, a model_type that starts with one of these does.


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ReasoningFormat(Format):
    """Reasoning is written as: opening text closing after."""

    field: dict[str, Any]
    opening: str
    closing: str
    after: str = ""  # This stands between the reasoning and the rest of the reply.
    effort_variable: str = "reasoning_effort"  # The chat template reads it.
    efforts: tuple[str, ...] = ()  # If there are any, the model knows only these, whatever its template takes.


class Spelling(NamedTuple):
    """The regexes around a call's arguments. If `opening` has no group `name`, the whole call is JSON."""

    opening: str
    closing: str = ""
    is_slip: bool = False  # The model was not asked to write this, and a grammar does not take it for a call.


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
    verbatim: tuple[str, str] = ("", "")  # A value between tags may also stand between these.
    # These say how a reply is read.
    start: str  # A call begins at this regex.
    spellings: tuple[Spelling, ...]  # The first is the proper one.
    is_marked: bool = True  # Otherwise a call is told from an answer in JSON only by the name of a tool.
    follows_text: bool = True  # Otherwise a reply is either calls or text.
    text_opening: str = ""  # A reply that is text begins with this.
    text_field: dict[str, Any] = dataclasses.field(default_factory=dict)
    preamble: tuple[str, str] | None = None  # Text between these two may come before the calls, or before the answer.
    # These say what its chat templates take.
    id_length: int | None = None  # A call's id has this many letters and digits.
    alternates: bool = False  # A user's message may not follow another, or a tool's.

    @property
    def closing(self) -> str:
        """The regex of the marker that closes a call, which is empty if there is none."""
        return self.spellings[0].closing


_NAME = r'(?P<name>[^\s<>"\[\]{}\ud800-\udfff]{1,256})'
_JSON_HEAD = f'{{"name": "{NAME}", "arguments": '
_JSON_CALL = r'(?=\{\s{0,16}(?:"type": ?"function",\s{0,16})?"name"\s?:)'
_PYTHON_TAG = r"(?:<\|python_tag\|>\s{0,8})?"
_MUSE_START = r"(?:<\|eom\|>)?(?:<\|start\|>assistant)? ?to="
_MUSE_CALL = _MUSE_START + r"(?!(?:user|self)<)[^\s<]{1,256}<\|message\|>"
_FUNCTIONARY_CALL = rf"(?:\A|>>>)(?!all\n){_NAME}\n(?=\{{)"
_HARMONY_START = r"(?:<\|end\|>)?(?:<\|start\|>assistant)?"
_HARMONY_CHANNEL = r"<\|channel\|>(?:commentary|analysis)"
# A call names its recipient after its channel, or before it.
_HARMONY_CALL = _HARMONY_START + rf"(?:{_HARMONY_CHANNEL} to=| to=(?=functions\.))"
_HARMONY_TYPE = r"\s*(?:<\|constrain\|>\s*)?\w{0,16}\s*<\|message\|>"
_HARMONY_HEAD = rf"{_NAME}(?=[\s<])\s*(?:{_HARMONY_CHANNEL})?{_HARMONY_TYPE}"
_DEEPSEEK = "<\uff5ctool▁{}\uff5c>".format

HERMES = CallFormat(
    names=("hermes", "granite4"),
    signs=("<tool_call>",),
    marker="<tool_call>",
    head="\n" + _JSON_HEAD,
    tail="}\n</tool_call>",
    between="\n<tool_call>",
    start="<tool_call>",
    spellings=(
        Spelling(r"<tool_call>(?=\s*[{\[])", "</tool_call>"),
        Spelling(_JSON_CALL, "</tool_call>", is_slip=True),
    ),
)
_MISTRAL = CallFormat(
    names=("mistral",),
    signs=("[TOOL_CALLS]", "[ARGS]"),
    marker="[TOOL_CALLS]",
    head=f"{NAME}[ARGS]",
    tail="",
    between="[TOOL_CALLS]",
    start=r"\[TOOL_CALLS\]",
    spellings=(Spelling(rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]"),),
    id_length=9,
    alternates=True,
)

# The first one whose signs a chat template has is taken. A model that matches none gets HERMES.
CALL_FORMATS = (
    CallFormat(
        names=("qwen3_xml", "qwen3_coder"),
        signs=("<tool_call>", "<parameter="),
        families=("qwen3_5",),
        marker="<tool_call>",
        head=f"\n<function={NAME}>\n",
        tail="</function>\n</tool_call>",
        between="\n<tool_call>",
        arguments="tags",
        tags=(f"<parameter={KEY}>\n", "\n</parameter>\n"),
        start="<tool_call>",
        spellings=(
            Spelling(rf"<tool_call>\s*<function={_NAME}>", "</tool_call>"),
            Spelling(f"<function={_NAME}>", "</tool_call>", is_slip=True),
            HERMES.spellings[0]._replace(is_slip=True),
        ),
    ),
    CallFormat(
        names=("minicpm5",),
        signs=('<function name="', '<param name="'),
        marker="<function",
        head=f' name="{NAME}">',
        tail="</function>",
        between="\n<function",
        arguments="tags",
        tags=(f'<param name="{KEY}">', "</param>"),
        verbatim=("<![CDATA[", "]]>"),
        start='<function name="',
        spellings=(Spelling(f'<function name="{_NAME}">'),),
    ),
    HERMES,
    CallFormat(
        names=("gemma4",),
        signs=("<|tool_call>",),
        families=("gemma4",),
        marker="<|tool_call>",
        head=f"call:{NAME}",
        tail="<tool_call|>",
        between="<|tool_call>",
        arguments="bare",
        quote='<|"|>',
        start=r"<\|tool_call>",
        spellings=(
            Spelling(rf"<\|tool_call>\s*call:{_NAME}(?=\s*\{{)", r"<tool_call\|>"),
            Spelling(rf"\bcall:{_NAME}(?=\{{)", r"<tool_call\|>", is_slip=True),
        ),
    ),
    CallFormat(
        names=("muse_glimmer",),
        signs=("<atem:invoke",),
        families=("muse_glimmer",),
        marker=" to=",
        head=f'{NAME}<|message|><atem:function_calls>\n<atem:invoke name="{NAME}">\n',
        tail="</atem:invoke>\n</atem:function_calls>",
        between="<|eom|><|start|>assistant to=",
        arguments="tags",
        tags=(f'<atem:parameter name="{KEY}">', "</atem:parameter>\n"),
        start=_MUSE_CALL,
        spellings=(
            Spelling(rf'{_MUSE_CALL}\s*<atem:function_calls>\s*<atem:invoke name="{_NAME}">', "</atem:function_calls>"),
        ),
        follows_text=False,
        text_opening=" to=user<|message|>",
        text_field={"close_pattern": _MUSE_START + r"user<\|message\|>"},
    ),
    dataclasses.replace(_MISTRAL, signs=("[CALL_ID]", "[ARGS]"), head=f"{NAME}[CALL_ID]call00001[ARGS]"),
    _MISTRAL,
    dataclasses.replace(
        _MISTRAL,
        signs=("[TOOL_CALLS]",),
        families=("mistral",),
        before="[",
        head=_JSON_HEAD,
        tail="}",
        between=", ",
        after="]",
        spellings=(Spelling(r"\[TOOL_CALLS\](?=\s*[{\[])"),),
    ),
    CallFormat(
        names=("granite",),
        signs=("<|start_of_role|>",),
        families=("granite",),
        marker="<|tool_call|>",
        before="[",
        head=_JSON_HEAD,
        tail="}",
        between=", ",
        after="]",
        start=r"<\|tool_call\|>",
        spellings=(Spelling(r"<\|tool_call\|>"),),
    ),
    CallFormat(
        names=("functionary",),
        signs=("<|start_header_id|>", "<function="),
        marker="<function=",
        head=f"{NAME}>",
        tail="</function>",
        between="<function=",
        start="<function=",
        spellings=(Spelling(f"<function={_NAME}>", "</function>"),),
    ),
    CallFormat(  # Its prompts end with the first `>>>`.
        names=("functionary",),
        signs=("<|start_header_id|>", ">>>all"),
        marker="",
        head=f"{NAME}\n",
        tail="",
        between=">>>",
        start=_FUNCTIONARY_CALL,
        spellings=(Spelling(_FUNCTIONARY_CALL),),
        follows_text=False,
        text_opening="all\n",
        text_field={"close_pattern": r"(?:\A|>>>)all\n"},
    ),
    CallFormat(
        names=("firefunction",),
        signs=("<|start_header_id|>", "functools["),
        marker="functools[",
        head=_JSON_HEAD,
        tail="}",
        between=", ",
        after="]",
        start=r"functools\[",
        spellings=(Spelling(r"functools(?=\[)"),),
    ),
    CallFormat(
        names=("harmony",),
        signs=("<|channel|>commentary",),
        families=("gpt_oss",),
        marker="<|channel|>commentary to=functions.",
        head=f"{NAME} <|constrain|>json<|message|>",
        tail="",
        between="<|end|><|start|>assistant<|channel|>commentary to=functions.",
        start=_HARMONY_CALL,
        spellings=(
            Spelling(rf"{_HARMONY_CALL}functions\.{_HARMONY_HEAD}"),
            Spelling(_HARMONY_CALL + _HARMONY_HEAD, is_slip=True),
        ),
        follows_text=False,
        text_opening="<|channel|>final<|message|>",
        text_field={"close_pattern": _HARMONY_START + r"<\|channel\|>(?:final|commentary)" + _HARMONY_TYPE},
        preamble=("<|channel|>commentary<|message|>", "<|end|><|start|>assistant"),
    ),
    CallFormat(
        names=("llama3_json",),
        signs=("<|start_header_id|>",),
        marker='{"name":',
        head=f' "{NAME}", "parameters": ',
        tail="}",
        between=None,
        start=r"(?:\A|(?<=</think>))\s{0,8}" + _PYTHON_TAG + _JSON_CALL,
        spellings=(Spelling(_PYTHON_TAG + r'(?=\{"name":)'), Spelling(_PYTHON_TAG + _JSON_CALL, is_slip=True)),
        is_marked=False,
        follows_text=False,
    ),
    # The templates of DeepSeek's distilled models show no tools, so those are asked for HERMES. Their own form is read.
    dataclasses.replace(
        HERMES,
        signs=(_DEEPSEEK("sep"), "```json"),
        spellings=(
            *HERMES.spellings,
            Spelling(
                rf"(?:{_DEEPSEEK('calls▁begin')})?{_DEEPSEEK('call▁begin')}function{_DEEPSEEK('sep')}{_NAME}\s*```json",
                rf"```\s*{_DEEPSEEK('call▁end')}\s*(?:{_DEEPSEEK('calls▁end')}|(?={_DEEPSEEK('call▁begin')}))",
                is_slip=True,
            ),
        ),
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
        names=("harmony",),
        signs=("<|channel|>analysis",),
        families=("gpt_oss",),
        field={"open_pattern": _HARMONY_START + r"<\|channel\|>analysis<\|message\|>", "close": "<|end|>"},
        opening="<|channel|>analysis<|message|>",
        closing="<|end|>",
        after="<|start|>assistant",
        efforts=("low", "medium", "high"),
    ),
    ReasoningFormat(
        names=("mistral",),
        signs=("[/THINK]",),
        field={"open_pattern": r"\A\s*\[THINK\]", "close": "[/THINK]"},
        opening="[THINK]",
        closing="[/THINK]",
    ),
)

# A reply in Harmony ends with one of these. Some generation configs lack the second, which follows a call.
HARMONY_ENDS = ("<|return|>", "<|call|>")

# These name the checkpoint's own response template, which is what sdjax takes by default.
OWN_TEMPLATE_NAMES = ("hf", "openai", "openai_gptoss")

"""Harmony as gpt-oss writes it, and a template that has the habits of gpt-oss's own."""

import functools
import json
from pathlib import Path

import pytest
import transformers

from sdjax import LLM, SamplingParams
from tests.support.chats import TOOLS, USER, Script, pairs, scripted_folder, tool
from tests.support.fake_core import fake_cores
from tests.support.follower import Follower

pytestmark = pytest.mark.quick

# It writes one call of a message, takes text beside a call for reasoning, and refuses to have both.
TEMPLATE = """effort={{ reasoning_effort }} tools={{ tools | tojson }}
{%- for m in messages %}<|start|>{{ m.role }}
  {%- if m.tool_calls %}
    {%- if m.content and m.thinking %}{{ raise_exception("text and reasoning") }}{% endif %}
    {%- if m.content or m.thinking %}<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>{% endif %}
    {%- set call = m.tool_calls[0].function %} to=functions.{{ call.name }}<|channel|>commentary json<|message|>
    {{- call.arguments | tojson }}<|call|>
  {%- else %}<|message|>{{ m.content }}<|end|>{% endif %}
{%- endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"""
NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
PREAMBLE = f"<|channel|>commentary<|message|>I will look.{NEXT}"
CALL = '<|channel|>commentary to=functions.read <|constrain|>json<|message|>{"path": "a"}'
READ = [tool("read", {"path": {"type": "string"}})]


@functools.cache
def gpt_oss():
    """Returns an engine whose config names neither of Harmony's ends, and its script."""
    folder = Path(scripted_folder(TEMPLATE))
    script = Script()
    script.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    script.tokenizer.add_tokens(["<|return|>", "<|call|>"], special_tokens=True)
    script.tokenizer.save_pretrained(folder)
    with fake_cores(script=script, stride=3):
        return LLM(str(folder)), script


def chat(reply, messages=USER, **keywords):
    llm, script = gpt_oss()
    script.reply = reply
    return llm.chat(messages, SamplingParams(max_tokens=400), use_tqdm=False, **keywords)[0].outputs[0]


@pytest.mark.parametrize("thought", ["", THOUGHT])
@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.read <|constrain|>json",
        "<|channel|>commentary to=functions.read<|constrain|>json",
        "<|channel|>commentary to=functions.read json",
        "<|channel|>commentary to=functions.read",
        "<|channel|>analysis to=functions.read code",
        "<|channel|>commentary to=functions.read<|channel|>commentary",
        "<|channel|>commentary to=read <|constrain|>json",
        " to=functions.read<|channel|>commentary json",
        " to=functions.read<|channel|>commentary <|constrain|>json",
        " to=functions.read<|channel|>analysis",
    ],
)
def test_a_call_is_read_under_each_header_and_ends_the_reply(header, thought):
    got = chat(f'{thought}{header}<|message|>{{"path": "a"}}<|call|>The result is made up.', tools=READ)
    assert (got.reasoning, got.content) == ("Hm." if thought else None, None)
    assert pairs(got.tool_calls) == [("read", {"path": "a"})]


@pytest.mark.parametrize("tools", [None, READ])
@pytest.mark.parametrize(
    ("reply", "reasoning", "content"),
    [
        (f"{THOUGHT}<|channel|>final<|message|>Go to=functions.read now", "Hm.", "Go to=functions.read now"),
        (f"{THOUGHT}<|channel|>final <|constrain|>json<|message|>{{}}", "Hm.", "{}"),
        (f"{THOUGHT}{THOUGHT}<|channel|>final<|message|>Yes", "Hm.\nHm.", "Yes"),
        (f"{THOUGHT}{PREAMBLE}<|channel|>final<|message|>Yes", "Hm.", "I will look.\nYes"),
        (f"{PREAMBLE}{THOUGHT}<|channel|>final<|message|>Yes", "Hm.", "I will look.\nYes"),
        ("<|channel|>final<|message|>Yes", None, "Yes"),
    ],
)
def test_each_channel_goes_to_its_field(reply, reasoning, content, tools):
    got = chat(f"{reply}<|return|>More", tools=tools)
    assert (got.reasoning, got.content, pairs(got.tool_calls)) == (reasoning, content, [])


def test_a_recipient_outside_the_tools_is_no_call():
    got = chat(f'{THOUGHT}<|channel|>analysis to=browser.search code<|message|>{{"query": "a"}}<|call|>', tools=READ)
    assert not got.tool_calls and '{"query": "a"}' in got.content


def test_a_reply_with_reasoning_a_preamble_and_a_call_goes_back_in_the_templates_own_form():
    got = chat(f"{THOUGHT}{PREAMBLE}{CALL}<|call|>", tools=READ)
    assert (got.reasoning, got.content, pairs(got.tool_calls)) == ("Hm.", "I will look.", [("read", {"path": "a"})])
    calls = [{"id": "1", "function": {"name": "read", "arguments": json.dumps({"path": "a"})}}]
    said = {"role": "assistant", "reasoning": got.reasoning, "content": got.content, "tool_calls": calls}
    chat("", [*USER, said, {"role": "tool", "tool_call_id": "1", "content": "Text"}], tools=READ)
    assert gpt_oss()[1].prompt.endswith(
        "<|channel|>analysis<|message|>Hm.\nI will look.<|end|>"
        ' to=functions.read<|channel|>commentary json<|message|>{"path": "a"}<|call|>'
        f"<|start|>tool<|message|>Text{NEXT}"
    )


@pytest.mark.parametrize(("asked", "given"), [("none", "low"), ("medium", "medium"), ("xhigh", "high")])
def test_an_effort_becomes_one_that_the_model_knows(asked, given):
    chat("", reasoning_effort=asked)
    assert gpt_oss()[1].prompt.startswith(f"effort={given} ")


@pytest.mark.parametrize("has_markers", [True, False])
def test_a_grammar_lets_a_preamble_come_before_a_call(has_markers):
    follower = Follower("harmony", has_markers, tools=[*READ, *TOOLS], parallel_tool_calls=False)
    assert follower.takes(THOUGHT + PREAMBLE + CALL)
    assert follower.takes(f"{PREAMBLE}<|channel|>final<|message|>Yes")
    assert not follower.takes(THOUGHT + PREAMBLE + CALL.replace("read", "other"))

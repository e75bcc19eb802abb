"""Models that call tools: a tokenizer with every format's markers, and a reply in each format."""

import functools
import json
import tempfile
from pathlib import Path

import transformers

from sdjax import LLM
from tests.support.fake_core import fake_cores
from tests.support.helpers import (
    FOLDER,
    copy_of,
    draft,
    ngram,
    shared_llm,
    timed_as_a_large_model,
    tiny,
    with_tokenizer,
)

ORDINARY = ["<think>", "</think>", "<tool_call>", "</tool_call>"]  # Qwen's and SmolLM3's are added, but not special.
SPECIAL = [
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|message|>", "<|eom|>", "<|start|>"),
    *("[TOOL_CALLS]", "[ARGS]", "<|tool_call|>", "<|python_tag|>", "<|other|>"),
    *("<|channel|>", "<|constrain|>", "<|end|>"),
]
VOCAB_SIZE = 288
# Each returns an engine for `chat_model` with one kind of drafter.
DRAFTING = {
    "chain": lambda: shared_llm(chat_model(), ngram(4)),
    "auto": lambda: timed_as_a_large_model(shared_llm(chat_model(), "auto")),
    "async tree": lambda: shared_llm(
        chat_model(),
        draft(tiny(noise=0.1, vocab_size=VOCAB_SIZE, max_position_embeddings=1024), num_tree_nodes=8),
        True,
    ),
}
TEMPLATE = (
    "<s>{% if tools %}tools: {{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}{{ m.role }}:{% if m.reasoning_content %} ({{ m.reasoning_content }}){% endif %}"
    " {{ m.content }}{% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}"
    "{% endfor %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}bot:{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


def tool(name, properties, strict=False, **keywords):
    parameters = {"type": "object", "properties": properties, "required": list(properties), **keywords}
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


CODE = '    if a < b:\n        print("é")\n'
EDIT = {"code": CODE, "line": 3, "tags": ["x", "7"], "title": "12"}
TOOLS = [
    tool(
        "edit",
        {
            "code": {"type": "string"},
            "line": {"type": "integer"},
            "tags": {"type": "array"},
            "title": {"type": "string"},
        },
    ),
    tool("get-time", {}),
]
CALLS = [("edit", EDIT), ("get-time", {})]
USER = [{"role": "user", "content": "Go"}]

_JSON = json.dumps(EDIT, ensure_ascii=False)
_LIST = f'[{{"name": "edit", "arguments": {_JSON}}}, {{"name": "get-time", "arguments": {{}}}}]'
_MUSE_END = "</atem:invoke>\n</atem:function_calls>"
# Each has what a chat template of that format holds, and CALLS as that template writes them.
FORMATS = {
    "hermes": (
        "<tool_call>",
        f'<tool_call>\n{{"name": "edit", "arguments": {_JSON}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "get-time", "arguments": {}}\n</tool_call>',
    ),
    "qwen3_xml": (
        "<tool_call><parameter=",
        f"<tool_call>\n<function=edit>\n<parameter=code>\n{CODE}\n</parameter>\n<parameter=line>\n3\n</parameter>\n"
        '<parameter=tags>\n["x", "7"]\n</parameter>\n<parameter=title>\n12\n</parameter>\n</function>\n</tool_call>\n'
        "<tool_call>\n<function=get-time>\n</function>\n</tool_call>",
    ),
    "gemma4": (
        "<|tool_call><channel|>",
        f'<|tool_call>call:edit{{code:<|"|>{CODE}<|"|>,line:3,tags:[<|"|>x<|"|>,<|"|>7<|"|>],title:<|"|>12<|"|>}}'
        "<tool_call|><|tool_call>call:get-time{}<tool_call|>",
    ),
    "muse_glimmer": (
        "<atem:invoke to=self",
        ' to=edit<|message|><atem:function_calls>\n<atem:invoke name="edit">\n'
        f'<atem:parameter name="code">{CODE}</atem:parameter>\n<atem:parameter name="line">3</atem:parameter>\n'
        '<atem:parameter name="tags">["x", "7"]</atem:parameter>\n<atem:parameter name="title">12</atem:parameter>\n'
        f"{_MUSE_END}<|eom|><|start|>assistant to=get-time<|message|>"
        f'<atem:function_calls>\n<atem:invoke name="get-time">\n{_MUSE_END}',
    ),
    "mistral": ("[TOOL_CALLS][ARGS]", f"[TOOL_CALLS]edit[ARGS]{_JSON}[TOOL_CALLS]get-time[ARGS]{{}}"),
    "older mistral": ("[TOOL_CALLS]", f"[TOOL_CALLS]{_LIST}"),
    "granite": ("<|start_of_role|>", f"<|tool_call|>{_LIST}"),
    "minicpm5": (
        '<function name="<param name="',
        f'<function name="edit"><param name="code"><![CDATA[{CODE}]]></param><param name="line">3</param>'
        '<param name="tags">["x", "7"]</param><param name="title">12</param></function>\n'
        '<function name="get-time"></function>',
    ),
    "functionary": (
        "<|start_header_id|><function=",
        f"<function=edit>{_JSON}</function><function=get-time>{{}}</function>",
    ),
    "functionary 3.2": ("<|start_header_id|>>>>all", f"edit\n{_JSON}>>>get-time\n{{}}"),
    "firefunction": ("<|start_header_id|>functools[", f"functools{_LIST}"),
    "harmony": (
        "<|channel|>commentary<|channel|>analysis",
        f"<|channel|>commentary to=functions.edit <|constrain|>json<|message|>{_JSON}<|end|><|start|>assistant"
        "<|channel|>commentary to=functions.get-time <|constrain|>json<|message|>{}",
    ),
    "llama3_json": ("<|start_header_id|>", f'{{"name": "edit", "parameters": {_JSON}}}'),
}
_THOUGHTS = {
    "gemma4": "<|channel>thought\nLet me see.\n<channel|>",
    "muse_glimmer": " to=self<|message|>Let me see.<|eom|><|start|>assistant",
    "harmony": "<|channel|>analysis<|message|>Let me see.<|end|><|start|>assistant",
    "functionary 3.2": "",
}
TEXT_OPENINGS = {
    "muse_glimmer": " to=user<|message|>",
    "harmony": "<|channel|>final<|message|>",
    "functionary 3.2": "all\n",
}


def thought(form):
    return _THOUGHTS.get(form, "<think>\nLet me see.\n</think>\n\n")


def expected_calls(form):
    return CALLS[:1] if form == "llama3_json" else CALLS


def template_of(form):
    signs = "{% set signs = '" + FORMATS[form][0] + "' %}"
    return signs + (TEMPLATE.replace("<think></think>", "") if form in _THOUGHTS else TEMPLATE)


def pairs(calls):
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls or ()]


@functools.cache
def chat_tokenizer(has_markers=True):
    tokenizer = transformers.AutoTokenizer.from_pretrained(with_tokenizer(tiny()))
    if has_markers:
        tokenizer.add_tokens(ORDINARY)
        tokenizer.add_special_tokens({"additional_special_tokens": SPECIAL})
    tokenizer.chat_template = template_of("hermes")
    return tokenizer


@functools.cache
def chat_model(family="llama"):
    """It has random weights."""
    folder = copy_of(
        tiny(family, vocab_size=VOCAB_SIZE, max_position_embeddings=1024), tempfile.mkdtemp(dir=FOLDER.name)
    )
    chat_tokenizer().save_pretrained(folder)
    return folder


def scripted_folder(form="hermes", has_markers=True, model_type="llama", **tokenizer_config):
    folder = Path(tempfile.mkdtemp(dir=FOLDER.name))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, "vocab_size": VOCAB_SIZE}))
    chat_tokenizer(has_markers).save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(template_of(form) if form in FORMATS else form)
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | tokenizer_config))
    return str(folder)


class Script:
    """A model that writes `reply`, which is text, tokens or a function of the prompt. It keeps what it was asked."""

    def __init__(self, reply="", has_markers=True):
        self.reply = reply
        self.tokenizer = chat_tokenizer(has_markers)

    def __call__(self, sequence):
        self.sequence = sequence
        self.prompt = self.tokenizer.decode(list(sequence.prompt))
        reply = self.reply(self.prompt) if callable(self.reply) else self.reply
        return [*(self.encode(reply) if isinstance(reply, str) else reply), self.tokenizer.eos_token_id]

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def spelled(self, text):
        return [token for character in text for token in self.encode(character)]


def scripted(form="hermes", has_markers=True, stride=3, options=None, **settings):
    script = Script(has_markers=has_markers)
    with fake_cores(script=script, stride=stride):
        return LLM(scripted_folder(form, has_markers, **settings), **options or {}), script

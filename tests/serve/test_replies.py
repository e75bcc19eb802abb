"""Logprobs' offsets and bytes against the text of the reply, for each kind of tokenizer. No model runs."""

import json

import pytest

from sdjax.serve import Server
from tests.support.fake_core import fake_llm
from tests.support.helpers import core_of
from tests.support.serving import ask
from tests.support.tokenizer_kinds import KINDS

pytestmark = pytest.mark.quick

PROMPT = "猫と犬  the <think>cat"
OUTPUT = " the 🐢<|im_end|> é</s>ab\ufffd the"


@pytest.fixture(scope="module", params=KINDS)
def served(request):
    llm = fake_llm(request.param, {"chat_template": "{{ messages[0].content }}"})
    with Server(llm, port=0) as server:
        yield llm, server


@pytest.fixture
def tokenizer(served):
    return served[0].get_tokenizer()


def following(tokenizer, text):
    """Its tokens as they follow others."""
    before = tokenizer.encode("t", add_special_tokens=False)
    return tokenizer.encode("t" + text, add_special_tokens=False)[len(before) :]


def reply(served, route, body, output, step=None):
    """The choice of each chunk, for a model that writes `output` in steps of that many tokens, or all at once."""
    llm, server = served
    core_of(llm).script, core_of(llm).stride = lambda _: output, step or len(output)
    _, events = ask(server, route, body | {"stream": True, "max_tokens": len(output), "ignore_eos": True})
    return [json.loads(event.removeprefix("data: "))["choices"][0] for event in events.split("\n\n")[:-2]]


def completion(served, prompt, output, step=None, **fields):
    return reply(served, "/v1/completions", {"prompt": prompt, "echo": True, "logprobs": 0} | fields, output, step)


@pytest.mark.parametrize("step", [None, 1, 3])
@pytest.mark.parametrize("as_text", [True, False])
def test_offsets_cut_the_text_into_its_tokens(served, tokenizer, as_text, step):
    prompt, output = tokenizer.encode(PROMPT), following(tokenizer, OUTPUT)
    choices = completion(served, PROMPT if as_text else prompt, output, step)
    text = "".join(choice["text"] for choice in choices)
    tokens, offsets = (
        [one for choice in choices for one in choice["logprobs"][key]] for key in ("tokens", "text_offset")
    )
    echo = PROMPT if as_text else tokenizer.decode(prompt)
    assert text.startswith(echo)
    assert (offsets[0], offsets[len(prompt)], offsets) == (0, len(echo), sorted(offsets))
    spans = [text[start:end] for start, end in zip(offsets, [*offsets[1:], len(text)], strict=True)]
    for place, (token, span) in enumerate(zip(tokens, spans, strict=True)):
        if "\ufffd" in token:  # The last piece of a character gets all of it.
            assert span in ("", *"猫と犬🐢é\ufffd")
        elif token in tokenizer.all_special_tokens:
            assert span == (token if place < len(prompt) and not as_text else "")
        else:  # SentencePiece puts a space before a text.
            assert span == token or (place, token, span) == (0, " ", "")


@pytest.mark.parametrize("served", ["bytes"], indirect=True)
def test_an_offset_skips_bytes_that_are_no_text_and_never_passes_a_stop(served, tokenizer):
    output = following(tokenizer, "é")[:1] + following(tokenizer, "xyz")
    (choice,) = completion(served, "p", output, stop="yz")
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("p\ufffdx", [0, 0, 1, 2, 3, 3])


def test_the_bytes_of_a_chats_tokens_join_to_its_text(served, tokenizer):
    body = {"messages": [{"role": "user", "content": PROMPT}], "logprobs": True, "skip_special_tokens": False}
    (choice,) = reply(served, "/v1/chat/completions", body, following(tokenizer, OUTPUT))
    assert choice["delta"]["content"] == OUTPUT
    assert b"".join(bytes(token["bytes"]) for token in choice["logprobs"]["content"]) == OUTPUT.encode()

"""Logprobs' offsets and bytes against the text of the reply, for each kind of tokenizer. No model runs."""

import pytest

from sdjax import Logprob, SamplingParams
from sdjax.config import Options
from sdjax.frontend.inputs import Intake
from sdjax.serve.reading import Order
from sdjax.serve.writing import Chat, Completion
from sdjax.text.detokenizer import Vocabulary
from sdjax.text.prompts import PromptReader
from tests.tokenizer_kinds import KINDS, tokenizer_of

pytestmark = pytest.mark.quick

PROMPT = "猫と犬  the <think>cat"
OUTPUT = " the 🐢<|im_end|> é</s>ab\ufffd the"


@pytest.fixture(params=KINDS)
def tokenizer(request):
    return tokenizer_of(request.param)


def following(tokenizer, text):
    """Its tokens as they follow others."""
    before = tokenizer.encode("t", add_special_tokens=False)
    return tokenizer.encode("t" + text, add_special_tokens=False)[len(before) :]


def reply(kind, tokenizer, prompt, output, step=None, **values):
    """The choice of each chunk, for a model that writes `output` in steps of that many tokens, or all at once."""
    vocabulary, reader = Vocabulary(tokenizer), PromptReader(tokenizer, len(tokenizer), 512)
    intake = Intake(Options(model="any"), reader, vocabulary, frozenset(), ())
    params = SamplingParams(max_tokens=len(output), logprobs=0, prompt_logprobs=0, **values)
    checked = intake.check(params)
    job = intake.job(reader.read(prompt), checked)
    (request,) = job.requests
    request.prompt_logprobs += [{token: Logprob(-1.0)} for token in job.prompt.token_ids[1:]]
    request.logprobs += [{token: Logprob(-1.0)} for token in output]
    order = Order([job.prompt], checked, True, False, False, False, False, echo=kind is Completion)
    writer = kind(order, "any", vocabulary)
    choices = []
    while not request.finished:
        request.append(output[len(request.output_ids) :][:step], 1.0)
        choices += [chunk["choices"][0] for chunk in writer.chunks([(0, job.news())])]
    return choices


@pytest.mark.parametrize("step", [None, 1, 3])
@pytest.mark.parametrize("as_text", [True, False])
def test_offsets_cut_the_text_into_its_tokens(tokenizer, as_text, step):
    prompt, output = tokenizer.encode(PROMPT), following(tokenizer, OUTPUT)
    choices = reply(Completion, tokenizer, PROMPT if as_text else {"prompt_token_ids": prompt}, output, step)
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


def test_an_offset_skips_bytes_that_are_no_text_and_never_passes_a_stop():
    tokenizer = tokenizer_of("bytes")
    output = following(tokenizer, "é")[:1] + following(tokenizer, "xyz")
    (choice,) = reply(Completion, tokenizer, "p", output, stop="yz")
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("p\ufffdx", [0, 0, 1, 2, 3, 3])


def test_the_bytes_of_a_chats_tokens_join_to_its_text(tokenizer):
    (choice,) = reply(Chat, tokenizer, PROMPT, following(tokenizer, OUTPUT), skip_special_tokens=False)
    assert choice["delta"]["content"] == OUTPUT
    assert b"".join(bytes(token["bytes"]) for token in choice["logprobs"]["content"]) == OUTPUT.encode()

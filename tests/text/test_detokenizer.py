"""Text as it arrives, against the tokenizer's decoding of the whole. No model runs."""

import random
from unittest import mock

import pytest

from sdjax import SamplingParams
from sdjax.core.messages import NewSequence
from sdjax.frontend.choice import Choice
from sdjax.text.detokenizer import Detokenizer, Vocabulary
from tests.support.fake_core import FakeCore
from tests.support.tokenizer_kinds import KINDS, tokenizer_of

pytestmark = pytest.mark.quick

PIECES = ["a", "b", " ", " the", "é", "漢", "字", "🙂", "\n", "\ufffd", "</s>"]


@pytest.fixture(params=KINDS)
def tokenizer(request):
    return tokenizer_of(request.param)


def feed(tokenizer, prompt, output, rng, **values):
    """The finished output, and its text after each run of tokens. The core finds stops, and the front end decodes."""
    given = NewSequence(0, prompt, len(prompt + output), SamplingParams(max_tokens=None, **values), 0)
    core, choice, texts = (
        FakeCore(Vocabulary(tokenizer), lambda _: output),
        Choice(given, Vocabulary(tokenizer), ()),
        [],
    )
    core.add(given)
    while not choice.finish:
        if rng.random() < 0.1:  # This is what follows an interrupt.
            core.add(choice.resumed())
        core.stride = rng.randint(1, 6)
        choice.apply(*core.step(False), 1.0, 0)
        result = choice.make_output(only_new=False)
        texts.append(result.text)
    assert all(texts[-1].startswith(text) for text in texts)
    return result, texts


def random_tokens(tokenizer, rng):
    """A prompt and an output, which meet between two characters."""
    prompt, output = ("a" + "".join(rng.choices(PIECES, k=rng.randint(0, 60))) for _ in range(2))
    whole, length = tokenizer.encode(prompt + rng.choice(["", " "]) + output), len(tokenizer.encode(prompt))
    return whole[:length], whole[length:]


def test_the_pieces_add_up_to_the_whole_text(tokenizer):
    rng = random.Random(0)
    for _ in range(200):
        (prompt, output), skip = random_tokens(tokenizer, rng), rng.random() < 0.5
        whole, before = (tokenizer.decode(tokens, skip_special_tokens=skip) for tokens in (prompt + output, prompt))
        assert feed(tokenizer, prompt, output, rng, skip_special_tokens=skip)[1][-1] == whole.removeprefix(before)


def test_bytes_that_are_no_text_are_shown_as_the_tokenizer_shows_them():
    tokenizer, rng = tokenizer_of("bytes"), random.Random(0)
    for low in [2, 130] * 100:
        output = rng.choices(range(low, 256), k=100)
        assert feed(tokenizer, [0, 70], output, rng)[1][-1] == tokenizer.decode(output)


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
@pytest.mark.parametrize("stream", ["invalid", "one bad byte", "unfinished", "mixed"])
def test_a_stream_that_never_ends_on_a_character_takes_linear_time(kind, stream):
    tokenizer, rng = tokenizer_of(kind), random.Random(0)
    vocabulary = Vocabulary(tokenizer)
    by_byte = {vocabulary.bytes_of(token): token for token in range(len(tokenizer))}
    data = {
        "invalid": b"\x80" * 3000,
        "one bad byte": b"\x80" + "漢".encode() * 1000,
        "unfinished": b"\xe6\xbc" * 1500,
        "mixed": b"\x80" + bytes(rng.choices(b"\x80\xbc\xe6\xf0\x9f", k=3000)),
    }[stream]
    output, decode, decoded = [by_byte[bytes([byte])] for byte in data], vocabulary.decode, []
    vocabulary.decode = lambda tokens, *spaces: decoded.append(len(tokens)) or decode(tokens, *spaces)
    detokenizer = Detokenizer(vocabulary, vocabulary.anchor, SamplingParams())
    for place, token in enumerate(output, 1):
        detokenizer.add([token], last=place == len(output))
    assert detokenizer.text == tokenizer.decode(output)
    assert max(decoded) < 100


def test_tokens_that_all_end_inside_a_character_take_linear_time():
    pieces = {0: b"a", 1: b"\xe6", 2: b"\xbc\xa2\xe6", 3: b"\xbc\xa2"}
    decoded = []

    def decode(tokens, spaces):
        decoded.append(len(tokens))
        return b"".join(map(pieces.get, tokens)).decode(errors="replace")

    detokenizer = Detokenizer(mock.Mock(decode=decode, special_ids=()), [0], SamplingParams())
    for token in [1, *[2] * 1000, 3]:
        detokenizer.add([token], last=token == 3)
    assert (detokenizer.text, max(decoded) < 100) == ("漢" * 1001, True)


def test_a_character_that_the_prompt_began_belongs_to_the_output(tokenizer):
    tokens = tokenizer.encode("a🙂b")
    assert feed(tokenizer, tokens[:-3], tokens[-3:], random.Random(0))[1][-1] == "🙂b"


def test_a_character_cut_off_at_the_end_spoils_no_other(tokenizer):
    tokens = tokenizer.encode("a漢字🙂")
    detokenizer = Detokenizer(Vocabulary(tokenizer), tokens[:-10], SamplingParams())
    detokenizer.add(tokens[-10:-1], last=True)
    text = detokenizer.text
    assert text.rstrip("\ufffd") == "漢字" != text
    assert feed(tokenizer, tokens[:-10], tokens[-10:-1], random.Random(0))[1][-1] == text


@pytest.mark.parametrize("include", [False, True])
def test_the_first_stop_string_ends_the_text_and_none_of_it_leaks(tokenizer, include):
    rng, reasons = random.Random(0), set()
    for _ in range(200):
        prompt, output = random_tokens(tokenizer, rng)
        stops = ["".join(rng.choices(PIECES[:8], k=rng.randint(1, 3))) for _ in range(2)]
        request, texts = feed(tokenizer, prompt, output, rng, stop=stops, include_stop_str_in_output=include)
        before = tokenizer.decode(prompt, skip_special_tokens=True)
        for count in range(1, len(output) + 1):
            text = tokenizer.decode(prompt + output[:count], skip_special_tokens=True)[len(before) :]
            start, stop = min(((text.index(stop), stop) for stop in stops if stop in text), default=(len(text), None))
            if stop:
                break
        expected = text[:start] + (stop or "") * include
        assert (texts[-1], request.stop_reason, request.token_ids) == (expected, stop, output[:count])
        reasons.add(request.finish_reason)
    assert reasons == {"stop", "length"}


def test_a_stop_string_does_not_count_before_min_tokens(tokenizer):
    tokens = tokenizer.encode("eebebebe")
    request, texts = feed(tokenizer, tokens[:-7], tokens[-7:], random.Random(0), stop="b", min_tokens=4)
    assert (texts[-1], len(request.token_ids)) == ("ebebe", 6)


@pytest.mark.parametrize("include", [False, True])
@pytest.mark.parametrize(
    ("stop", "before", "shown"), [("</s>", "b\n", ""), ("\n</s>", "b", "\n"), ("</s>e", "b\n", "e"), ("s>", None, "")]
)
def test_a_stop_string_that_names_a_hidden_special_token_stops_there(tokenizer, stop, before, shown, include):
    """A part of its spelling does not, since the text does not show that."""
    prompt = tokenizer.encode("t")
    output = tokenizer.encode("tb\n</s>e the")[len(prompt) :]
    request, texts = feed(tokenizer, prompt, output, random.Random(0), stop=stop, include_stop_str_in_output=include)
    expected = (before + shown * include, stop) if before else ("b\ne the", None)
    assert (texts[-1], request.stop_reason) == expected


def test_a_token_is_spelled_with_its_leading_space():
    tokenizer = tokenizer_of("sentencepiece")
    assert Vocabulary(tokenizer).spell(tokenizer.convert_tokens_to_ids("▁the")) == " the"

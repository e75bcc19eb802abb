"""`Logprob.decoded_token` where characters split over tokens. No model runs."""

import pytest
import tokenizers
import transformers

from sdjax import Logprob, SamplingParams
from sdjax.core.messages import NewSequence, SequenceUpdate, Start
from sdjax.frontend.choice import Choice
from sdjax.text.detokenizer import Vocabulary
from tests.support.tokenizer_kinds import KINDS, tokenizer_of

pytestmark = pytest.mark.quick


def spelled(tokenizer, prompt, steps, others=()):
    """The prompt's and the output's entries, as texts by token. Each entry also has the tokens `others`."""

    def entries(tokens):
        return [{one: Logprob(0.0) for one in (token, *others)} for token in tokens]

    choice = Choice(NewSequence(0, prompt, 99, SamplingParams(logprobs=1), 0), Vocabulary(tokenizer), ())
    start = Start(0.0, 0, [None, *entries(prompt[1:])])
    for tokens in steps:
        choice.apply(SequenceUpdate(0, tokens, True, 0, 0, len(tokens), start=start, logprobs=entries(tokens)), 0.0, 0)
    found = [*start.prompt_logprobs[1:], *choice.make_output(only_new=False).logprobs]
    return [{token: one.decoded_token for token, one in entry.items()} for entry in found]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("step", [1, 2, 20])
def test_a_characters_last_token_has_its_text_in_prompt_and_output(kind, step):
    tokenizer = tokenizer_of(kind)
    tokens = Vocabulary(tokenizer).encode_within_text("你好a🙂\ufffd")
    for cut in range(len(tokens)):
        steps = [tokens[start : start + step] for start in range(cut, len(tokens), step)]
        texts = [text for entry in spelled(tokenizer, [0, *tokens[:cut]], steps) for text in entry.values()]
        assert texts == ["", "", "你", "", "", "好", "a", "", "", "", "🙂", "", "", "\ufffd"]


def test_other_tokens_are_spelled_after_the_chosen_ones():
    tokenizer = tokenizer_of("bytes")
    chosen, other = (tokenizer.encode(text, add_special_tokens=False) for text in "你佡")
    entries = spelled(tokenizer, [0], [chosen], others=other[-1:])
    assert [entry[other[-1]] for entry in entries] == ["", "", "佡"]


def test_tokens_that_straddle_characters_lose_no_text():
    bytewise = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    ((letters, _),) = bytewise.pre_tokenize_str(" 你好!")
    pieces = ["<s>", letters[:2], letters[2:5], letters[5:]]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    assert spelled(tokenizer, [0], [[1], [2], [3]]) == [{1: ""}, {2: ""}, {3: " 你好!"}]

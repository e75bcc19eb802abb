"""Prompts and chats with images reach the core with transformers' tokens, and with each image at its place."""

import asyncio
import functools
from unittest import mock

import numpy as np
import pytest

from sdjax import AsyncLLM, SamplingParams
from sdjax.config import Options
from sdjax.errors import PromptTooLongError
from sdjax.text import image_decoding, image_reader
from tests.support.fake_core import fake_llm
from tests.support.helpers import core_of
from tests.support.pictures import PNG, data_url, digests, hosting, noise, saved, seeing_llm
from tests.support.vision import PLACEHOLDERS, reference_inputs, tiny_vision

FIRST, SECOND = noise(1), noise(2, 16, 32)
IMAGE = PLACEHOLDERS["qwen3_5"]
CALL = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look", "arguments": "{}"}}]}
REPLY = {"role": "assistant", "content": "Seen."}
# It takes only parts, and writes a message that begins with an image differently, as SmolVLM's does.
ONLY_PARTS = (
    "{% for m in messages %}{{ m.role }}{{ ':' if m.content[0].type == 'image' else ': ' }}{% for p in m.content %}"
    "{% if p.type == 'text' %}{{ p.text }}{% elif p.type == 'image' %}IMAGE{% endif %}{% endfor %}|{% endfor %}"
).replace("IMAGE", IMAGE)
ONLY_TEXT = "{% for m in messages %}{{ m.role + ': ' + m.content }}|{% endfor %}"

shared = functools.cache(seeing_llm)


def parts(*items):
    return [
        {"type": "text", "text": one} if isinstance(one, str) else {"type": "image_pil", "image_pil": one}
        for one in items
    ]


def user(*items):
    return {"role": "user", "content": parts(*items)}


def result(*items):
    return {"role": "tool", "tool_call_id": "1", "content": parts(*items)}


def run(text, images, params=None, family="qwen3_5", **keywords):
    llm, sequences = shared(family)
    llm.generate({"prompt": text, "multi_modal_data": {"image": images}}, params, use_tqdm=False, **keywords)
    return sequences[-1]


def chat(messages, engine=None, **keywords):
    llm, sequences = engine or shared("qwen3_5")
    return llm.chat(messages, use_tqdm=False, **keywords)[0].prompt, sequences[-1]


def digests_of(*images):
    return [digests(run(IMAGE, image))[0] for image in images]


def assert_as_in_transformers(sequence, family, text, images, **options):
    folder = tiny_vision(family)
    expected = reference_inputs(folder, text, images, **options)["input_ids"][0].numpy()
    assert list(sequence.prompt) == expected.tolist()
    placeholder = shared(family)[0].llm_engine.inputs.reader.images.processor.image_token_id
    positions = np.concatenate([placed.positions for placed in sequence.images])
    np.testing.assert_array_equal(positions, np.flatnonzero(expected == placeholder))


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5", "gemma4"])
def test_a_prompt_and_a_chat_have_the_tokens_of_transformers(family):
    text = "A{0}and{0}{0}?".format(PLACEHOLDERS[family])
    images = [FIRST, SECOND, FIRST]
    sequence = run(text, images, family=family)
    assert_as_in_transformers(sequence, family, text, images)
    assert digests(sequence)[0] == digests(sequence)[2] != digests(sequence)[1]

    llm, sequences = shared(family)
    llm.generate({"prompt_token_ids": sequence.prompt, "multi_modal_data": {"image": images}}, use_tqdm=False)
    assert_as_in_transformers(sequences[-1], family, text, images)

    written, sequence = chat([user("A", FIRST, "and", SECOND, FIRST, "?")], shared(family))
    assert written == f"<s>user: {text}\nbot:"
    assert_as_in_transformers(sequence, family, written, images, add_special_tokens=False)


def test_each_form_of_an_image_and_of_a_prompt_gives_the_same_sequence():
    llm, sequences = shared("qwen3_5")
    expected = run(IMAGE, FIRST)
    url = data_url(saved(FIRST))
    found = [run(IMAGE, form) for form in ([FIRST], np.asarray(FIRST), np.asarray(FIRST)[None], saved(FIRST), url)]
    prompt = {"prompt_token_ids": llm.get_tokenizer().encode(IMAGE), "multi_modal_data": {"image": FIRST}}

    async def through_asyncio():
        engine = AsyncLLM(llm.llm_engine)
        async for _ in engine.generate(prompt, SamplingParams(n=2), "0"):
            pass
        engine.close()

    asyncio.run(through_asyncio())
    assert [sequence.choice for sequence in sequences[-2:]] == [0, 1]
    for sequence in found + sequences[-2:]:
        assert (sequence.prompt, digests(sequence)) == (expected.prompt, digests(expected))

    forms = [{"type": "image", key: url} for key in ("image", "url", "base64")]
    forms += [{"type": "image", "image": FIRST}, {"image_url": url}, {"type": "image_url", "image_url": {"url": url}}]
    assert digests(chat([{"role": "user", "content": forms}])[1]) == digests(expected) * len(forms)
    assert not run("a", []).images


def test_a_sequence_keeps_its_images_when_the_core_starts_again():
    llm, sequences = seeing_llm()
    engine = llm.llm_engine
    engine.add_request("0", {"prompt": IMAGE, "multi_modal_data": {"image": FIRST}}, SamplingParams())
    engine.step()
    with mock.patch.object(core_of(llm), "step", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        engine.step()
    engine.step()
    assert sequences[1].output and digests(sequences[1]) == digests_of(FIRST)


def test_the_processors_settings_come_from_the_prompt_the_call_or_the_engine():
    whole = {"do_image_splitting": False}
    sequence = run("<image>", FIRST, family="idefics3", mm_processor_kwargs=whole)
    assert_as_in_transformers(sequence, "idefics3", "<image>", [FIRST], **whole)
    llm, sequences = seeing_llm("idefics3", mm_processor_kwargs=whole)
    prompt = {"prompt": "<image>", "multi_modal_data": {"image": FIRST}}
    llm.generate([prompt, prompt | {"mm_processor_kwargs": {"do_image_splitting": True}}], use_tqdm=False)
    assert sequences[0].prompt == sequence.prompt != sequences[1].prompt
    assert digests(chat([user(FIRST)], shared("idefics3"), mm_processor_kwargs=whole)[1]) == digests(sequence)
    with pytest.raises(ValueError, match="no_such"):
        seeing_llm("idefics3", mm_processor_kwargs={"no_such": 1})


@pytest.mark.parametrize(
    ("text", "data", "message"),
    [
        ("a", {"image": FIRST}, "0 image placeholders but 1 images"),
        (IMAGE * 2, {"image": FIRST}, "2 image placeholders but 1 images"),
        (IMAGE * 2, {"image": [b"junk", FIRST]}, "image 1 of 2 is refused: it is broken"),
        (IMAGE, {"image": [b"junk"] * 101}, "101 images, more than the limit of 100"),
        (IMAGE, {"image": "cat.png"}, "allowed_local_media_path"),
        (IMAGE, {"video": [FIRST]}, "'video' is not supported"),
        (IMAGE, FIRST, "multi_modal_data must be"),
    ],
    ids=lambda value: value[-24:] if isinstance(value, str) else "",
)
def test_a_bad_prompt_is_refused(text, data, message):
    with pytest.raises(ValueError, match=message):
        shared("qwen3_5")[0].generate({"prompt": text, "multi_modal_data": data})


def test_no_image_is_read_once_the_prompt_is_too_long():
    with pytest.raises(PromptTooLongError, match="with its images"):
        run(IMAGE + "a" * 4080 + IMAGE, [b"junk", FIRST])


@pytest.mark.parametrize("side", [None, "left", "right"])
def test_a_cut_keeps_an_image_whole_or_not_at_all(side):
    text, images = "ab<image>cd<image>ef", [FIRST, SECOND]
    whole = run(text, images, family="idefics3")
    counts = set()
    for limit in range(2, len(whole.prompt) + 2):
        kwargs = {"truncate_prompt_tokens": limit, "truncation_side": side}
        sequence = run(text, images, family="idefics3", tokenization_kwargs=kwargs)
        tokens = sequence.prompt[1:] if side == "left" else sequence.prompt  # That side spares the BOS.
        assert tokens == (whole.prompt[: len(tokens)] if side == "right" else whole.prompt[-len(tokens) :])
        assert len(sequence.prompt) <= limit
        placeholders = np.flatnonzero(np.array(sequence.prompt) == whole.prompt[whole.images[0].start])
        assert placeholders.tolist() == [place for placed in sequence.images for place in placed.positions]
        assert all(len(placed.positions) == placed.image.num_tokens for placed in sequence.images)
        counts.add(len(sequence.images))
    assert counts == {0, 1, 2} and sequence.prompt == whole.prompt
    huge = run(f"<image>{'a' * 10**6}<image>", images, family="idefics3", tokenization_kwargs=kwargs)
    assert digests(huge) == [digests(whole)[side != "right"]]


@pytest.mark.parametrize("template", [None, ONLY_PARTS, ONLY_TEXT], ids=["either", "parts", "text"])
def test_text_that_spells_the_placeholder_stays_text(template):
    messages = [user("<|image_pad|>?", FIRST), CALL, result("a <|image_pad|>", SECOND, "<|image_pad|>")]
    text, sequence = chat(messages, chat_template=template)
    assert digests(sequence) == digests_of(FIRST, SECOND)
    tokenizer = shared("qwen3_5")[0].get_tokenizer()
    rows = np.flatnonzero(np.array(sequence.prompt) == tokenizer.convert_tokens_to_ids("<|image_pad|>"))
    assert rows.tolist() == [place for placed in sequence.images for place in placed.positions]
    assert "<|image_pad|>?" in tokenizer.decode(sequence.prompt[: sequence.images[0].start], skip_special_tokens=True)
    assert text.count("<|image_pad|>") == 5 and "sdjax" not in text


def test_a_template_that_needs_parts_gets_them():
    messages = [{"role": "system", "content": "Be brief."}, user(FIRST, "What?"), REPLY, user("Why?", "And how?")]
    expected = "system: Be brief.|user{}What?|assistant: Seen.|user: Why?\nAnd how?|"
    assert chat(messages, chat_template=ONLY_PARTS)[0] == expected.format(":" + IMAGE)
    messages[1] = user("What?")
    assert chat(messages, chat_template=ONLY_PARTS)[0] == expected.format(": ")


def test_a_tools_image_is_shown_though_the_template_writes_only_a_users():
    template = ONLY_PARTS.replace("p.type == 'image' %}", "p.type == 'image' and m.role == 'user' %}")
    text, sequence = chat([user(FIRST), CALL, result("Here", SECOND)], chat_template=template)
    assert text.startswith(f"user:{IMAGE}|") and f"Here{IMAGE}" in text
    assert digests(sequence) == digests_of(FIRST, SECOND)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (fake_llm, "this model takes no images"),
        (lambda: seeing_llm(language_model_only=True)[0], "language_model_only"),
        (lambda: seeing_llm(limit_mm_per_prompt={"image": 0, "video": 0})[0], "limit_mm_per_prompt"),
    ],
    ids=["text model", "language_model_only", "limit"],
)
def test_a_conversation_goes_on_with_a_model_that_cannot_see(make, reason):
    llm = make()
    with pytest.raises(ValueError, match=f"'image_pil' is not supported, since {reason}"):
        llm.chat([user("What?", FIRST)])
    with pytest.raises(ValueError, match=f"multi_modal_data is not supported, since {reason}"):
        llm.generate({"prompt": "a", "multi_modal_data": {"image": FIRST}})
    for later in ([user(FIRST), user("Then not.")], [user("Go."), CALL, result(FIRST)], [CALL, result(), user(FIRST)]):
        assert "[image_pil left out]" in llm.chat(later, use_tqdm=False)[0].prompt


def test_a_long_history_loses_its_oldest_images_several_at_a_time():
    engine = seeing_llm(limit_mm_per_prompt={"image": {"count": 8}})
    images = [noise(seed, 16, 16) for seed in range(11)]
    messages = [user("Go.")]
    shown = []
    for image in images:
        messages += [CALL, result(image)]
        text, sequence = chat(messages, engine)
        shown.append(len(sequence.images))
    assert shown == [1, 2, 3, 4, 5, 6, 7, 8, 7, 8, 7]
    assert digests(sequence) == digests_of(*images[4:]) and text.count("left out") == 4
    assert digests(chat([*messages, REPLY, user(*images[:8])], engine)[1]) == digests_of(*images[:8])
    with pytest.raises(ValueError, match="9 images, more than the limit of 8"):
        chat([user(*images[:9])], engine)


def test_recent_images_are_decoded_once_for_each_salt(monkeypatch):
    (placed,) = run(IMAGE, FIRST).images
    monkeypatch.setattr(image_reader, "_CACHE_BYTES", 2 * image_reader._bytes_of(placed.image))
    llm, _ = seeing_llm()
    counts = []
    with mock.patch.object(image_decoding, "decode", wraps=image_decoding.decode) as decode:
        for seed, salt in [(1, None), (2, None), (1, None), (1, "other"), (2, None)]:
            prompt = {"prompt": IMAGE, "multi_modal_data": {"image": saved(noise(seed))}, "cache_salt": salt}
            llm.generate(prompt, use_tqdm=False)
            counts.append(decode.call_count)
    assert counts == [1, 2, 2, 3, 4]


def test_the_library_fetches_from_any_host_unless_some_are_listed():
    with hosting() as host, hosting() as other:
        messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": f"{host.url}/a"}}]}]
        assert digests(chat(messages)[1]) == digests_of(PNG)
        with pytest.raises(ValueError, match="allowed_media_domains"):
            chat(messages, seeing_llm(allowed_media_domains=[other.host]))
        assert host.paths == ["/a"]


@pytest.mark.parametrize(
    "options",
    [
        {"limit_mm_per_prompt": {"images": 1}},
        {"limit_mm_per_prompt": {"image": -1}},
        {"allowed_media_domains": ["https://example.com"]},
        {"allowed_media_domains": "example.com"},
        {"allowed_local_media_path": __file__},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Options.parse({"model": "any", **options})

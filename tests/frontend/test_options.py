"""Options that act before the core sees a request."""

import jax.numpy as jnp
import pytest

from sdjax import SamplingParams
from tests.support.fake_core import fake_llm

pytestmark = pytest.mark.quick

MESSAGES = [{"role": "user", "content": "hi"}]


@pytest.mark.parametrize("as_file", [False, True])
def test_a_chat_template_is_text_or_a_file_and_a_calls_own_wins(as_file, tmp_path):
    template = "[{{ messages[0].content }}]"
    (tmp_path / "template.jinja").write_text(template, "utf-8-sig")
    llm = fake_llm(options={"chat_template": tmp_path / "template.jinja" if as_file else template})
    assert llm.chat(MESSAGES, use_tqdm=False)[0].prompt == "[hi]"
    assert llm.chat(MESSAGES, use_tqdm=False, chat_template="{{ messages[0].content }}!")[0].prompt == "hi!"


def test_override_generation_config_sets_the_defaults():
    llm = fake_llm(options={"override_generation_config": {"temperature": 0.25, "max_new_tokens": 3}})
    assert llm.get_default_sampling_params() == SamplingParams(temperature=0.25, max_tokens=3)
    assert llm.generate("ab", use_tqdm=False)[0].outputs[0].text == "aba"


def test_hf_overrides_change_the_config():
    llm = fake_llm(options={"hf_overrides": {"eos_token_id": 70}}, script=lambda sequence: [69, 70, 71])
    (output,) = llm.generate("a", use_tqdm=False)[0].outputs
    assert (output.token_ids, output.finish_reason) == ([69, 70], "stop")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chat_template": "no/such/file"}, "cannot read the chat template"),
        ({"override_generation_config": {"top_p": 2}}, "in override_generation_config, top_p"),
        ({"hf_overrides": lambda config: config}, "hf_overrides must be a dict"),
        ({"hf_token": b"secret"}, "hf_token must be a string, True or False, not a bytes$"),
    ],
)
def test_a_bad_one_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        fake_llm(options=options)


def test_the_token_is_not_shown():
    assert "secret" not in repr(fake_llm(options={"hf_token": "secret", "max_model_len": "auto"}).llm_engine.options)


@pytest.mark.parametrize(("length", "keep", "kept"), [(10, 3, 3), (2, 3, 3), (5000, -1, 4096), (10**6, 7, 7)])
def test_a_truncated_prompt_keeps_its_last_tokens(length, keep, kept):
    llm = fake_llm()
    text = ("abcdefghij" * length)[:length]
    tokens = llm.get_tokenizer().encode(text[-5000:])
    params = SamplingParams(truncate_prompt_tokens=keep, max_tokens=1)
    for result in llm.generate(
        [text, {"prompt_token_ids": tokens}, {"prompt_token_ids": jnp.array(tokens)}], params, use_tqdm=False
    ):
        assert result.prompt_token_ids == tokens[-kept:]
        assert result.prompt in (None, text if length < kept else None)


def test_a_conversation_is_truncated_too():
    llm = fake_llm()
    (result,) = llm.chat(MESSAGES, SamplingParams(truncate_prompt_tokens=4), use_tqdm=False)
    assert llm.get_tokenizer().decode(result.prompt_token_ids) == "bot:"

import json

import anthropic
import openai
import pytest

from sdjax.cli import main
from sdjax.lora.request import LoRARequest
from sdjax.serve import Server
from tests.support.adapters import adapter
from tests.support.helpers import greedy, shared_llm, tiny, with_tokenizer
from tests.support.serving import client

USER = [{"role": "user", "content": "Hello"}]


def engine():
    return shared_llm(with_tokenizer(tiny()), enable_lora=True)


def reply(folder):
    lora = folder and LoRARequest("any", 1, folder)
    return engine().chat(USER, greedy(16), use_tqdm=False, lora_request=lora)[0].outputs[0].text


def test_the_server_lists_its_adapters_and_every_route_runs_the_one_that_is_named():
    folders = {"base": None, "one": adapter(tiny()), "two": adapter(tiny(), 1)}
    expected = {name: reply(folder) for name, folder in folders.items()}
    assert len(set(expected.values())) == 3
    modules = [f"one={folders['one']}", json.dumps({"name": "two", "path": folders["two"]})]
    with Server(engine(), port=0, served_model_name="base", lora_modules=modules) as server:
        api, messages = client(server), anthropic.Anthropic(base_url=server.url, api_key="none").messages
        cards = [(card.id, getattr(card, "parent", None)) for card in api.models.list()]
        assert cards == [("base", None), ("one", "base"), ("two", "base")]
        assert api.models.retrieve("two").id == "two"
        for name, text in expected.items():
            chat = api.chat.completions.create(model=name, messages=USER, temperature=0, max_tokens=16)
            assert (chat.model, chat.choices[0].message.content) == (name, text)
            response = api.responses.create(model=name, input="Hello", temperature=0, max_output_tokens=16)
            assert (response.model, response.output_text) == (name, text)
            message = messages.create(model=name, messages=USER, max_tokens=16, extra_body={"temperature": 0})
            assert (message.model, message.content[0].text) == (name, text)
        with pytest.raises(openai.NotFoundError, match="'base', 'one', 'two'"):
            api.completions.create(model="three", prompt="a")


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        (["one"], "NAME=FOLDER"),
        (['{"name": "a"}'], "NAME=FOLDER"),
        ("a=b", "must be a list"),
        (["base=b"], "two models"),
    ],
)
def test_bad_modules_are_refused_at_the_start(modules, message):
    with pytest.raises(ValueError, match=message):
        Server(engine(), port=0, served_model_name="base", lora_modules=modules)


@pytest.mark.matrix
def test_a_batch_file_runs_under_an_adapter_on_two_replicas(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    body = {"model": "one", "messages": USER, "temperature": 0, "max_tokens": 16}
    lines = [json.dumps({"custom_id": name, "url": "/v1/chat/completions", "body": body}) for name in "abc"]
    (tmp_path / "in").write_text("\n".join(lines))
    flags = ["-dp", "2", "--max-num-seqs", "2", "--max-model-len", "64", "--lora-modules", f"one={adapter(tiny())}"]
    assert (
        main(["run-batch", with_tokenizer(tiny()), "-i", str(tmp_path / "in"), "-o", str(tmp_path / "out"), *flags])
        == 0
    )
    records = map(json.loads, (tmp_path / "out").read_text().splitlines())
    texts = [record["response"]["body"]["choices"][0]["message"]["content"] for record in records]
    assert texts == [reply(adapter(tiny()))] * 3

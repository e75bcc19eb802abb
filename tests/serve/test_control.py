"""What a trainer does to a running server: pausing it, and changing its adapters."""

import argparse
import concurrent.futures
import shutil

import openai
import pytest

from sdjax.cli import serve
from sdjax.serve import Server, models
from tests.serve.test_adapters import USER, engine, reply
from tests.support.adapters import adapter
from tests.support.fake_core import fake_llm
from tests.support.helpers import tiny
from tests.support.serving import ask, client, eventually

EIGHT_TOKENS = {"prompt": "abcd", "max_tokens": 8}


@pytest.fixture
def held():
    """A server whose model takes a step only when the semaphore allows it."""
    llm = fake_llm(options={"enable_sleep_mode": True})
    core = llm.llm_engine._core
    with Server(llm, port=0, drain_timeout=0) as server, concurrent.futures.ThreadPoolExecutor() as pool:
        steps = core.hold()
        running = pool.submit(ask, server, "/v1/completions", EIGHT_TOKENS)
        eventually(lambda: core.sequences)
        yield server, core, steps, running, pool
        steps.release(100)
        ask(server, "/resume")


def is_paused(server):
    return ask(server, "/is_paused", method="GET")[1]["is_paused"]


def test_a_pause_aborts_requests_and_refuses_new_ones_until_the_resume(held):
    server, core, steps, running, _ = held
    assert ask(server, "/pause") == (200, {"status": "paused"})
    assert running.result()[0] == 503 and is_paused(server) and "reset_prefix_cache" in core.calls
    status, refusal = ask(server, "/v1/completions", EIGHT_TOKENS)
    assert status == 503 and "/resume" in refusal["error"]["message"]
    assert ask(server, "/health", method="GET")[0] == 200
    assert ask(server, "/resume") == (200, {"status": "resumed"})
    steps.release(100)
    assert ask(server, "/v1/completions", EIGHT_TOKENS)[0] == 200 and not is_paused(server)


def test_a_pause_can_wait_for_requests_and_spare_the_cache(held):
    server, core, steps, running, pool = held
    pausing = pool.submit(ask, server, "/pause?mode=wait&clear_cache=False")
    eventually(lambda: is_paused(server))
    assert ask(server, "/v1/completions", EIGHT_TOKENS)[0] == 503 and not pausing.done()
    steps.release(100)
    assert pausing.result()[0] == 200 and running.result()[1]["usage"]["completion_tokens"] == 8
    assert "reset_prefix_cache" not in core.calls


def test_a_pause_can_keep_requests_and_queue_new_ones(held):
    server, core, steps, running, _ = held
    assert ask(server, "/pause?mode=keep")[0] == 200
    steps.release(100)
    queued = client(server).completions.create(model="", stream=True, **EIGHT_TOKENS)
    assert core.steps == 0 and len(core.sequences) == 1
    ask(server, "/resume")
    assert running.result()[1]["choices"][0]["text"] == "".join(chunk.choices[0].text for chunk in queued) != ""


def test_a_bad_pause_changes_nothing(held):
    server, _, _, running, _ = held
    for query, name in [("mode=later", "mode"), ("clear_cache=maybe", "clear_cache"), ("level=1", "level")]:
        status, refusal = ask(server, f"/pause?{query}")
        assert (status, refusal["error"]["param"]) == (400, name)
    assert not is_paused(server) and not running.done()


def test_pausing_and_changing_adapters_need_their_flags():
    with Server(fake_llm(), port=0) as server:
        for path in ("/pause", "/resume", "/v1/load_lora_adapter", "/v1/unload_lora_adapter"):
            assert ask(server, path, {"lora_name": "a", "lora_path": "/a"})[0] == 404


@pytest.mark.parametrize(
    ("variable", "flags", "allowed"),
    [("True", [], True), ("0", [], False), ("1", ["--no-allow-runtime-lora-updating"], False)],
)
def test_the_command_reads_vllms_variable_for_changing_adapters(monkeypatch, variable, flags, allowed):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", variable)
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    assert serve.server_keywords(parser.parse_args(flags))["allow_runtime_lora_updating"] is allowed


def updatable(**options):
    return Server(engine(), port=0, served_model_name="base", warmup=False, allow_runtime_lora_updating=True, **options)


def load(server, name, folder, key="none", **more):
    body = {"lora_name": name, "lora_path": str(folder), **more}
    return client(server, key).post("load_lora_adapter", cast_to=str, body=body)


def unload(server, name, key="none"):
    return client(server, key).post("unload_lora_adapter", cast_to=str, body={"lora_name": name})


def chat(server, name, key="none", **more):
    return client(server, key).chat.completions.create(model=name, messages=USER, temperature=0, max_tokens=16, **more)


def test_a_name_that_is_loaded_again_gets_the_new_values_and_none_of_the_old_prefixes(tmp_path):
    old, new = adapter(tiny()), adapter(tiny(), 1)

    def cached_tokens():
        usage = client(server).completions.create(model="policy", prompt=list(range(3, 50)), max_tokens=1).usage
        return usage.prompt_tokens_details.cached_tokens

    with updatable() as server:
        load(server, "policy", shutil.copytree(old, tmp_path, dirs_exist_ok=True))
        card = client(server).models.retrieve("policy")
        assert (card.root, card.parent) == (str(tmp_path), "base")
        assert cached_tokens() == 0 < cached_tokens()
        shutil.copytree(new, tmp_path, dirs_exist_ok=True)
        assert chat(server, "policy").choices[0].message.content == reply(old)
        load(server, "policy", tmp_path, load_inplace=True)
        assert cached_tokens() == 0
        assert chat(server, "policy").choices[0].message.content == reply(new) != reply(old)


def test_a_request_keeps_its_adapter_when_that_is_unloaded():
    with updatable(lora_modules=[f"policy={adapter(tiny())}"]) as server:
        with engine().llm_engine._lock:  # No step runs meanwhile.
            pool = concurrent.futures.ThreadPoolExecutor()
            running = pool.submit(chat, server, "policy")
            eventually(lambda: server._admission._load)
            unload(server, "policy")
        assert running.result().choices[0].message.content == reply(adapter(tiny()))
        with pytest.raises(openai.NotFoundError):
            chat(server, "policy")


def test_a_key_changes_only_its_own_adapters():
    with updatable(api_key=["a", "b"], lora_modules=[f"shared={adapter(tiny())}"]) as server:
        load(server, "own", adapter(tiny(), 1), key="a")
        unload(server, "shared", key="a")
        assert [card.id for card in client(server, "a").models.list()] == ["base", "own"]
        assert [card.id for card in client(server, "b").models.list()] == ["base", "shared"]
        with pytest.raises(openai.NotFoundError):
            chat(server, "own", key="b")


def test_a_change_that_is_refused_names_the_cause_and_leaves_the_adapters_as_they_were(tmp_path, monkeypatch):
    monkeypatch.setattr(models, "MAX_ADAPTERS", 1)
    folder = adapter(tiny())
    with updatable(lora_modules=[f"one={folder}"]) as server:
        for status, cause, change in [
            (400, "already been loaded", lambda: load(server, "one", folder)),
            (400, "base model", lambda: load(server, "base", folder, load_inplace=True)),
            (400, "limit", lambda: load(server, "two", folder)),
            (400, "lora_name", lambda: load(server, "", folder)),
            (400, "adapter_config.json", lambda: load(server, "one", tmp_path, load_inplace=True)),
            (400, "neither a folder", lambda: load(server, "one", "a" * 300, load_inplace=True)),
            (400, "neither a folder", lambda: load(server, "one", "~no such user/a", load_inplace=True)),
            (400, "name too long", lambda: load(server, "one", "/dev/.." * 584, load_inplace=True)),
            (404, "no folder", lambda: load(server, "one", tmp_path / "gone", load_inplace=True)),
            (404, "no adapter", lambda: unload(server, "two")),
            (404, "no adapter", lambda: unload(server, "base")),
        ]:
            with pytest.raises(openai.APIStatusError, match=cause) as refusal:
                change()
            assert refusal.value.status_code == status
        assert [card.id for card in client(server).models.list()] == ["base", "one"]
        assert chat(server, "one").choices[0].message.content == reply(folder)

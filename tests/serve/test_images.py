"""The official clients send images on each route, to an engine with a real processor and no model."""

import base64
import concurrent.futures
import json

import anthropic
import openai
import pytest

from sdjax import cli
from sdjax.serve import Server
from sdjax.text import image_reader
from tests.support.fake_core import fake_cores, fake_llm
from tests.support.pictures import PNG, data_url, digests, hosting, noise, png_header, saved, seeing_llm
from tests.support.serving import ask, client, eventually
from tests.support.vision import tiny_vision

OTHER = saved(noise(3), "JPEG")


def serving(llm, **options):
    return Server(llm, port=0, served_model_name="m", **options)


@pytest.fixture(scope="module")
def running():
    llm, sequences = seeing_llm()
    with serving(llm) as server:
        yield server, sequences


def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, timeout=60).messages


def chat_messages(url):
    image = {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}
    return [{"role": "user", "content": [image, {"type": "text", "text": "What?"}]}]


def input_image(url):
    return {"type": "input_image", "image_url": url, "detail": "auto"}


def image_block(url):
    if not url.startswith("data:"):
        return {"type": "image", "source": {"type": "url", "url": url}}
    return {"type": "image", "source": {"type": "base64", "media_type": "image/gif", "data": url.partition(",")[2]}}


def by_chat(server, url):
    counted = ask(server, "/v1/chat/completions/input_tokens", {"messages": chat_messages(url)})[1]
    reply = client(server).chat.completions.create(model="m", messages=chat_messages(url))
    return reply.usage.prompt_tokens, counted["input_tokens"]


def by_responses(server, url):
    items = [{"role": "user", "content": [input_image(url), {"type": "input_text", "text": "What?"}]}]
    responses = client(server).responses
    reply = responses.create(model="m", input=items)
    return reply.usage.input_tokens, responses.input_tokens.count(model="m", input=items).input_tokens


def by_messages(server, url):
    messages = [{"role": "user", "content": [image_block(url), {"type": "text", "text": "What?"}]}]
    reply = claude(server).create(model="m", max_tokens=9, messages=messages)
    return reply.usage.input_tokens, claude(server).count_tokens(model="m", messages=messages).input_tokens


ROUTES = [by_chat, by_responses, by_messages]
REFUSED = (openai.BadRequestError, anthropic.BadRequestError)


def test_each_route_gives_the_same_prompt_and_counts_its_images(running):
    server, sequences = running
    url = data_url(PNG)
    counts = [route(server, url) for route in ROUTES]
    first = sequences[-1]
    assert len(first.images) == 1 and counts == [(len(first.prompt),) * 2] * 3
    assert all((one.prompt, digests(one)) == (first.prompt, digests(first)) for one in sequences[-3:])
    assert ask(server, "/tokenize", {"messages": chat_messages(url)})[1]["tokens"] == list(first.prompt)

    both = [chat_messages(data_url(OTHER)), chat_messages(base64.encodebytes(PNG).decode())]
    assert ask(server, "/v1/chat/completions/batch", {"messages": both})[0] == 200
    assert digests(sequences[-2]) != digests(sequences[-1]) == digests(first)


def agents_turns(server):
    """Yields after each way in which an agent sends the screenshot that a tool has taken."""
    url, go = data_url(PNG), {"role": "user", "content": "Go."}
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [image_block(url)], "is_error": True}
    with claude(server).stream(model="m", max_tokens=9, messages=[go, use, {"role": "user", "content": [result]}]) as s:
        yield s.get_final_message()

    call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "1", "output": [input_image(url)]}
    yield client(server).responses.create(model="m", input=[go, call, output])

    calls = [{"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}]
    history = [go, {"role": "assistant", "tool_calls": calls}, {"role": "tool", "tool_call_id": "1", "content": "Done"}]
    yield client(server).chat.completions.create(model="m", messages=history + chat_messages(url))


def test_a_tools_screenshot_is_shown(running):
    server, sequences = running
    by_chat(server, data_url(PNG))
    expected = digests(sequences[-1])
    assert [digests(sequences[-1]) for _ in agents_turns(server)] == [expected] * 3


def test_a_model_that_cannot_see_refuses_only_the_users_own_image():
    prompts = []
    llm = fake_llm(script=lambda sequence: prompts.append(sequence.prompt) or [1])
    with serving(llm) as server:
        assert all("left out]" in llm.get_tokenizer().decode(prompts[-1]) for _ in agents_turns(server))
        for route, kind in zip(ROUTES, ["image_url", "input_image", "image"], strict=True):
            with pytest.raises(REFUSED, match=f"{kind}.*is not supported, since this model takes no images"):
                route(server, data_url(PNG))


def test_a_stored_response_keeps_its_images(running):
    server, sequences = running
    create = client(server).responses.create
    first = create(model="m", input=[{"role": "user", "content": [input_image(data_url(PNG))]}])
    items = [{"role": "user", "content": [input_image(data_url(OTHER))]}]
    second = create(model="m", input=items, previous_response_id=first.id)
    create(model="m", input="And now?", previous_response_id=second.id)
    one, two, three = map(digests, sequences[-3:])
    assert two == three and two[:1] == one and len(set(two)) == 2


@pytest.mark.parametrize("route", ROUTES)
def test_a_bad_or_forbidden_image_gets_a_400(running, route, tmp_path):
    server, _ = running
    (tmp_path / "a.png").write_bytes(PNG)
    with hosting() as host:
        causes = {
            data_url(PNG[:200]): "broken",
            data_url(png_header(9000, 9000)): "9000 x 9000 pixels",
            "data:image/png;base64,***": "base64",
            f"{host.url}/a.png": "--allowed-media-domains",
            (tmp_path / "a.png").as_uri(): "--allowed-local-media-path",
            str(tmp_path / "a.png"): "--allowed-local-media-path",
        }
        for url, cause in causes.items():
            with pytest.raises(REFUSED, match=cause):
                route(server, url)
        assert not host.paths


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url"},
        {"type": "image_url", "image_url": {"url": 7}},
        {"type": "image_url", "image_url": [[1]]},
        {"type": "image_url", "image_url": "\ud800"},
        {"type": "image", "source": {"type": "file", "file_id": "1"}},
        {"type": "image", "source": {"type": "base64", "data": {}}},
        {"type": "input_image", "file_id": "1"},
    ],
    ids=ascii,
)
def test_a_part_that_holds_no_image_gets_a_400(running, part):
    messages = [{"role": "user", "content": [part]}]
    for path, key in [("/v1/chat/completions", "messages"), ("/v1/responses", "input"), ("/v1/messages", "messages")]:
        status, body = ask(running[0], path, {key: messages})
        assert status == 400 and body["error"]["message"].startswith("the image")


def test_the_flags_allow_urls_files_and_a_requests_settings(running, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    body = {"messages": chat_messages(data_url(PNG)), "mm_processor_kwargs": {"do_image_splitting": False}}
    assert "--trust-request-mm-kwargs" in ask(running[0], "/v1/chat/completions", body)[1]["error"]["message"]
    with hosting() as host:
        llm, sequences = seeing_llm("idefics3", allowed_media_domains=[host.host], allowed_local_media_path=tmp_path)
        with serving(llm, trust_request_mm_kwargs=True) as server:
            for url in (data_url(PNG), f"{host.url}/a.png", (tmp_path / "a.png").as_uri()):
                for route in ROUTES:
                    route(server, url)
            assert len({tuple(digests(sequence)) for sequence in sequences}) == 1
            assert ask(server, "/v1/chat/completions", body)[0] == 200
            assert len(sequences[-1].prompt) < len(sequences[0].prompt)


def test_a_slow_host_holds_up_no_other_request():
    with hosting() as host, concurrent.futures.ThreadPoolExecutor(40) as threads:
        llm, _ = seeing_llm(allowed_media_domains=[host.host])
        with serving(llm) as server:
            body = {"messages": chat_messages(f"{host.url}/held")}
            waiting = [threads.submit(ask, server, "/v1/chat/completions", body) for _ in range(40)]
            eventually(lambda: len(host.paths) >= 4)
            assert ask(server, "/v1/completions", {"prompt": "An image"})[0] == 200
            assert not any(one.done() for one in waiting)
            host.release.set()
            assert {one.result()[0] for one in waiting} == {200}


def test_a_batch_file_has_images(tmp_path):
    folder = tmp_path / "images"
    folder.mkdir()
    (folder / "a.png").write_bytes(PNG)
    requests, results = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    with hosting() as host, fake_cores(takes_images=True):
        urls = {"data": data_url(PNG), "file": (folder / "a.png").as_uri(), "url": f"{host.url}/a.png"}
        lines = [
            {
                "custom_id": name,
                "url": "/v1/chat/completions",
                "body": {"messages": chat_messages(url), "max_tokens": 2},
            }
            for name, url in urls.items()
        ]
        requests.write_text("\n".join(map(json.dumps, lines)))
        flags = ["--allowed-local-media-path", str(folder), "--limit-mm-per-prompt.image", "2"]
        assert cli.main(["run-batch", tiny_vision("qwen3_5"), "-i", str(requests), "-o", str(results), *flags]) == 0
    records = map(json.loads, results.read_text().splitlines())
    assert {one["custom_id"]: one["response"]["status_code"] for one in records} == {
        "data": 200,
        "file": 200,
        "url": 400,
    }


def test_a_request_has_one_allowance_of_pixels_for_its_new_images(running, monkeypatch):
    server, _ = running
    pictures = [noise(seed) for seed in (101, 102, 103)]
    monkeypatch.setattr(image_reader, "MAX_REQUEST_PIXELS", 2 * pictures[0].width * pictures[0].height)
    messages = [message for picture in pictures for message in chat_messages(data_url(saved(picture, "PNG")))]
    create = client(server).chat.completions.create
    with pytest.raises(openai.BadRequestError, match="new images have more than"):
        create(model="m", messages=messages, max_tokens=1)
    assert create(model="m", messages=messages, max_tokens=1).choices  # Two of them are no longer new.

import concurrent.futures
import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import types
from unittest import mock

import openai
import pytest

from benchmarks.server_soak import soak
from sdjax.bench import serving
from sdjax.cli import main
from sdjax.serve import Server
from sdjax.text.grammar_compiler import GrammarCompiler
from tests.support.helpers import assert_idle, core_of, ids
from tests.support.serving import ENDLESS, address, ask, client, eventually, folder, sample, send_raw, served_llm


def endless_stream(server):
    stream = client(server).completions.create(
        model="tiny", prompt="Go", max_tokens=4000, stream=True, extra_body={"ignore_eos": True}
    )
    return stream, [next(stream) for _ in range(3)]


def assert_ends_as_aborted(stream):
    reasons = []
    with pytest.raises(openai.APIError, match="was aborted"):
        reasons.extend(chunk.choices[0].finish_reason for chunk in stream)
    assert reasons[-1] == "abort"


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages(serve, stream):
    server, key = serve(api_key="k"), {"Authorization": "Bearer k"}
    aborted = sample(server, "vllm:request_success_total", key, finished_reason="abort")
    with send_raw(server, ENDLESS | {"n": 2, "stream": stream}, "Authorization: Bearer k\r\n"):
        eventually(lambda: sample(server, "vllm:num_requests_running", key) == 2)
    eventually(lambda: sample(server, "vllm:kv_cache_usage_perc", key) == 0)
    assert sample(server, "vllm:request_success_total", key, finished_reason="abort") == aborted + 2


def test_a_client_that_stops_reading_or_sending_is_dropped(serve):
    server = serve(client_timeout=0.3)
    server._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    aborted = sample(server, "vllm:request_success_total", finished_reason="abort")
    with send_raw(server, ENDLESS | {"n": 8, "stream": True, "logprobs": 20}):
        eventually(lambda: sample(server, "vllm:request_success_total", finished_reason="abort") == aborted + 8)
        assert sample(server, "vllm:kv_cache_usage_perc") == 0
    with send_raw(server, ENDLESS, length=1000) as connection:
        assert b" 408 " in connection.recv(100)


@pytest.mark.parametrize("sent", [b"", b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nX-Slow: "])
def test_a_client_that_stalls_before_its_headers_end_is_dropped(serve, sent):
    with socket.create_connection(address(serve(client_timeout=0.3)), timeout=30) as connection:
        connection.sendall(sent)
        assert connection.recv(100) == b""


def test_a_connection_may_rest_between_requests_but_not_drip_their_headers(serve):
    with contextlib.closing(http.client.HTTPConnection(*address(serve(client_timeout=1)), timeout=30)) as connection:
        for rest in (1.5, 0):
            connection.request("GET", "/version")
            assert b"version" in connection.getresponse().read()
            time.sleep(rest)
        connection.sock.sendall(b"GET /version HTTP/1.1\r\nX-Slow: ")
        with pytest.raises(ConnectionError):
            eventually(lambda: connection.sock.sendall(b"a"), 30)


def with_properties(count, prefix="p"):
    schema = {"type": "object", "properties": {f"{prefix}{index}": {"type": "string"} for index in range(count)}}
    return {"prompt": "a", "structured_outputs": {"json": schema}}


@pytest.fixture
def slow_compiler():
    """Large constraints are noted, and take until `go_on` is set."""
    seen = types.SimpleNamespace(submitted=[], begun=[], go_on=threading.Event())
    submit, compile_now = GrammarCompiler.submit, GrammarCompiler._compile

    def noting(self, source):
        seen.submitted.append(submit(self, source))
        return seen.submitted[-1]

    def slowly(self, source):
        if source.is_large:
            seen.begun.append(source)
            assert seen.go_on.wait(120)
        return compile_now(self, source)

    with mock.patch.multiple(GrammarCompiler, submit=noting, _compile=slowly):
        yield seen
        seen.go_on.set()


def test_large_constraints_delay_no_other_request_and_abandoned_ones_are_not_compiled(server, slow_compiler):
    with contextlib.ExitStack() as clients:
        for index in range(16):
            clients.enter_context(send_raw(server, with_properties(400, f"left{index}_")))
        eventually(lambda: len(slow_compiler.submitted) == 16)
        assert ask(server, "/v1/completions", with_properties(400, "one too many"))[0] == 429
        status, reply = ask(server, "/v1/completions", {"prompt": "a", "structured_outputs": {"choice": ["yes"]}})
        assert (status, reply["choices"][0]["text"]) == (200, "yes")
    eventually(lambda: sum(future.cancelled() for future in slow_compiler.submitted[:16]) == 15)
    slow_compiler.go_on.set()
    assert ask(server, "/v1/completions", with_properties(400, "later"))[0] == 200
    assert len(slow_compiler.begun) == 2


def test_requests_with_the_same_large_constraint_compile_it_once(server, slow_compiler):
    with concurrent.futures.ThreadPoolExecutor(20) as pool:
        replies = [pool.submit(ask, server, "/v1/completions", with_properties(400, "same")) for _ in range(20)]
        eventually(lambda: len(slow_compiler.submitted) == 20)
        slow_compiler.go_on.set()
        assert all(reply.result()[1]["choices"][0]["text"].startswith("{") for reply in replies)
    assert len(slow_compiler.begun) == 1


def test_a_huge_list_is_refused_by_its_length(server):
    """Each item is wrong as well, so a message about the length shows that none was looked at."""
    many, message = [None] * 600_000, {"role": "user", "content": "a"}
    cases = [
        ("completions", {"prompt": many}, "600000 tokens"),
        ("completions", {"prompt": "a", "stop_token_ids": many}, "stop_token_ids has 600000 items"),
        ("completions", {"prompt": "a", "allowed_token_ids": many}, "allowed_token_ids has 600000 items"),
        ("completions", {"prompt": "a", "logit_bias": dict.fromkeys(range(600_000))}, "600000 token ids"),
        ("completions", {"prompt": "a", "structured_outputs": {"choice": many}}, "choice has 600000 items"),
        ("completions", with_properties(12_000), "12000 properties"),
        ("chat/completions", {"messages": many}, "600000 messages"),
        ("chat/completions", {"messages": [message | {"content": many}]}, "600001 messages"),
        ("chat/completions", {"messages": [message | {"tool_calls": many}]}, "600001 messages"),
    ]
    for route, body, cause in cases:
        status, reply = ask(server, f"/v1/{route}", body)
        assert status == 400
        assert cause in reply["error"]["message"]


def test_the_server_recovers_when_the_weights_do(server):
    llm, body = served_llm(), {"prompt": "a", "temperature": 0}
    before = ask(server, "/v1/completions", body)[1]["choices"]
    stream, _ = endless_stream(server)
    with mock.patch.object(core_of(llm).runner.target, "_load", side_effect=OSError), pytest.raises(OSError):
        llm.collective_rpc("reload_weights")
    with pytest.raises(openai.APIError, match="weights"):
        list(stream)
    assert ask(server, "/v1/completions", body)[0] == 503
    assert ask(server, "/wake_up")[0] == 200  # This reads the checkpoint again.
    assert ask(server, "/v1/completions", body)[1]["choices"] == before
    assert ask(server, "/health", method="GET")[0] == 200
    assert_idle(llm)


def test_a_long_body_and_a_full_queue_are_refused_at_once(serve):
    server = serve(max_body_bytes=1000, max_queued_requests=1)
    with send_raw(server, {}, length=10**9) as connection:  # though the body never comes
        assert b" 413 " in connection.recv(100)
    assert ask(server, "/v1/completions", iter([b" " * 600] * 2))[0] == 413
    with send_raw(server, ENDLESS | {"n": 5}):
        eventually(lambda: sample(server, "vllm:num_requests_waiting") == 1)
        with pytest.raises(openai.RateLimitError):
            client(server).completions.create(model="tiny", prompt="a")
        assert sample(server, "vllm:num_requests_running") == 4
    eventually(lambda: ask(server, "/v1/completions", {"prompt": "a"})[0] == 200)


def test_sleep_ends_streams_refuses_requests_and_forgets_prefixes(server):
    def complete():
        return client(server).completions.create(model="tiny", prompt=ids(60), temperature=0)

    before, (stream, _) = complete(), endless_stream(server)
    assert ask(server, "/sleep?level=1")[0] == 200
    assert_ends_as_aborted(stream)
    for tag in ("weights", "kv_cache"):
        assert ask(server, "/is_sleeping", method="GET")[1] == {"is_sleeping": True}
        with pytest.raises(openai.InternalServerError, match=r"503.*asleep"):
            complete()
        assert ask(server, f"/wake_up?tags={tag}")[0] == 200
    after = complete()
    assert (after.choices[0].text, after.usage.prompt_tokens_details.cached_tokens) == (before.choices[0].text, 0)


def test_a_failed_sleep_is_a_503_and_health_tells(serve):
    server = serve()
    with mock.patch.object(core_of(served_llm()), "sleep", side_effect=MemoryError):
        status, body = ask(server, "/sleep")[:2]
    assert status == 503 and "MemoryError" in body["error"]["message"]
    assert ask(server, "/health", method="GET")[0] == 503


def test_an_idle_server_sleeps_and_the_next_request_wakes_it(serve):
    server, body = serve(sleep_after_idle=0.1), {"prompt": "a", "temperature": 0}
    before = ask(server, "/v1/completions", body)[1]["choices"]
    eventually(lambda: ask(server, "/is_sleeping", method="GET")[1]["is_sleeping"])
    assert ask(server, "/health", method="GET")[0] == 200
    with mock.patch.object(core_of(served_llm()), "wake_up", side_effect=MemoryError):
        assert ask(server, "/v1/completions", body)[0] == 503
    assert ask(server, "/v1/completions", body)[1]["choices"] == before
    eventually(served_llm().is_sleeping)
    ask(server, "/sleep")  # which only /wake_up ends
    assert ask(server, "/v1/completions", body)[0] == 503


def test_health_turns_green_after_the_warm_up():
    llm, go_on = served_llm(), threading.Event()
    with mock.patch.object(core_of(llm), "warmup", lambda use_tqdm: go_on.wait(60)):
        server = Server(llm, port=0)
        assert ask(server, "/health", method="GET")[0] == ask(server, "/v1/completions", {"prompt": "a"})[0] == 503
        go_on.set()
        with server:
            assert ask(server, "/health", method="GET")[0] == 200
            with pytest.raises(ValueError, match="cannot listen"):
                Server(llm, port=int(server.url.rpartition(":")[2]))


def test_a_dead_engine_fails_its_requests(server):
    stream, _ = endless_stream(server)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        whole = pool.submit(ask, server, "/v1/completions", ENDLESS)
        eventually(lambda: sample(server, "vllm:num_requests_running") == 2)
        with mock.patch.object(core_of(served_llm()).runner, "execute_model", side_effect=MemoryError):
            assert whole.result(60)[0] == 503
    with pytest.raises(openai.APIError, match="has died"):
        list(stream)
    assert ask(server, "/health", method="GET")[0] == ask(server, "/v1/completions", {"prompt": "a"})[0] == 503
    assert ask(server, "/sleep")[0] == 503
    served_llm().sleep()


def test_what_outlasts_the_drain_is_aborted():
    with Server(served_llm(), port=0, served_model_name="tiny", drain_timeout=0) as server:
        stream, _ = endless_stream(server)
    assert_ends_as_aborted(stream)
    assert_idle(served_llm())


def test_the_command_binds_to_loopback_and_drains_on_sigterm():
    flags = ["--port", "0", "--no-warmup", "--max-num-seqs", "1", "--max-num-batched-tokens", "1"]
    command = [sys.executable, "-m", "sdjax", "serve", folder(), "--served-model-name", "tiny", *flags]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | {"SDJAX_API_KEY": "k"}
    ) as process:
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://127.0.0.1:\d+", line)))
            server = types.SimpleNamespace(url=url)
            eventually(lambda: ask(server, "/health", method="GET")[0] == 200)
            assert ask(server, "/sleep")[0] == 401
            assert ask(server, "/sleep", Authorization="Bearer k")[0] == 404
            stream = client(server, "k").completions.create(
                model="tiny", prompt="Go", max_tokens=1000, stream=True, extra_body={"ignore_eos": True}
            )
            next(stream)
            process.send_signal(signal.SIGTERM)
            assert [chunk.choices[0].finish_reason for chunk in stream][-1] == "length"
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_a_mixed_load_loses_nothing(server):
    """benchmarks/server_soak.py runs the same for longer."""
    seen = soak(server.url, requests=160, clients=16)
    assert all(seen[kind] for kind in ("finished", "left early", "malformed", "sleep cycles")), seen
    assert_idle(served_llm())


def test_bench_serve_counts_what_the_server_counts(server, capsys):
    before = sample(server, "vllm:generation_tokens_total")
    flags = ["--num-prompts", "8", "--request-rate", "50", "--max-tokens", "30", "--ignore-eos", "--json"]
    assert main(["bench", "serve", "--base-url", f"{server.url}/v1/", *flags]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["completed"], report["output_tokens"]) == (8, 240)
    assert sample(server, "vllm:generation_tokens_total") == before + 240
    assert main(["bench", "serve", "--base-url", server.url, "--model", "other", "--endpoint", "completions"]) == 2
    assert "HTTP 404" in capsys.readouterr().err


def test_latencies_follow_their_definitions():
    exchanges = [serving.Exchange(1.0, [3.0, 4.0, 7.0], tokens=9), serving.Exchange(0.0, [1.0], error="cut")]
    report = serving.summarize(exchanges, 10.0)
    assert (report.time_to_first_token, report.time_per_output_token) == ((2, 2), (0.5, 0.5))
    assert report.inter_token_latency == pytest.approx((2, 2.98))
    assert "0.9 output tokens/s" in str(report)
    assert "1 failed" in str(report)

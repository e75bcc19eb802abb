"""Ways to talk to a server of our own on loopback."""

import http.client
import json
import socket
import time
import urllib.parse

import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.support.helpers import draft, shared_llm, tiny, with_tokenizer

ENDLESS = {"prompt": "Go", "max_tokens": 4000, "ignore_eos": True}


def folder():
    return with_tokenizer(tiny(max_position_embeddings=4096))


def served_llm():
    config = draft(tiny(max_position_embeddings=4096), 5)
    return shared_llm(folder(), config, enable_sleep_mode=True, num_gpu_blocks_override=1100)


def client(server, key="none"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0, timeout=120)


def address(server):
    url = urllib.parse.urlsplit(server.url)
    return url.hostname, url.port


def ask(server, path, body=None, method="POST", **headers):
    """The status and the JSON or text."""
    connection = http.client.HTTPConnection(*address(server), timeout=120)
    try:
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
        reply = connection.getresponse()
        text = reply.read().decode()
        return reply.status, json.loads(text) if reply.getheader("content-type") == "application/json" else text
    finally:
        connection.close()


def send_raw(server, body, headers="", length=None):
    """A connection with a request sent, and nothing read."""
    connection, data = socket.socket(), json.dumps(body).encode()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(60)
    connection.connect(address(server))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n{headers}Content-Length: {length or len(data)}\r\n\r\n"
    connection.sendall(head.encode() + data)
    return connection


def sample(server, name, headers=None, **labels):
    _, text = ask(server, "/metrics", method="GET", **headers or {})
    found = [one for family in text_string_to_metric_families(text) for one in family.samples if one.name == name]
    assert found, name
    return sum(one.value for one in found if labels.items() <= one.labels.items())


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)

"""A file counts as absent only if the hub says so, or in offline mode. The hub here is a server on loopback."""

import http.server
import json
import shutil
import threading

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

from sdjax.config import Options
from sdjax.models import Checkpoint
from sdjax.replicas import _pinned

pytestmark = pytest.mark.quick

FILES = {"config.json": {"eos_token_id": 1}, "generation_config.json": {"eos_token_id": [1, 2]}}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        name = self.path.rpartition("/")[2]
        self.server.authorization = self.headers["Authorization"]
        self.server.paths.append(self.path)
        if name != "config.json" and self.server.status is None:
            raise ConnectionAbortedError
        status = 200 if name == "config.json" else self.server.status
        body = json.dumps(FILES.get(name)).encode()
        self.send_response(status)
        headers = {"X-Repo-Commit": "a" * 40, "ETag": name.replace(".", ""), "Content-Length": len(body)}
        for key, value in (headers | (self.server.not_found if status == 404 else {})).items():
            self.send_header(key, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths = []
        server.handle_error = lambda *_: None
        server.not_found = {"X-Error-Code": "EntryNotFound"}
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)  # It would wait before it tries again.
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("status", [403, 429, 500, 503])
def test_an_error_of_the_hub_does_not_cost_the_generation_config(hub, status):
    hub.status = status
    with pytest.raises(ValueError, match=rf"(?s)generation_config\.json cannot be had.*{status}"):
        Checkpoint("some/model").eos_ids()
    hub.status = 200
    assert Checkpoint("some/model").eos_ids() == {1, 2}


def test_a_file_that_the_hub_lacks_stays_absent_when_the_hub_fails(hub):
    for hub.status in (404, 503):
        assert Checkpoint("some/model").eos_ids() == {1}


def test_an_error_of_the_hub_does_not_keep_a_plain_model_from_loading(hub):
    hub.status = 503
    assert not Checkpoint("some/model").is_prequantized


def test_a_mirrors_plain_404_means_absent(hub):
    hub.status, hub.not_found = 404, {}
    assert Checkpoint("some/model").eos_ids() == {1}


def test_later_files_come_from_the_commit_of_the_config_and_cached_ones_are_not_asked_for(hub):
    hub.status = 200
    for asked in ({"main/config.json", "a" * 40 + "/generation_config.json"}, {"main/config.json"}):
        hub.paths.clear()
        checkpoint = Checkpoint("some/model")
        assert checkpoint.fields() and checkpoint.eos_ids() == {1, 2}
        assert {path.partition("/resolve/")[2] for path in hub.paths if "/resolve/" in path} == asked


def test_offline_the_cache_answers(hub, monkeypatch):
    assert Checkpoint("some/model").fields() == FILES["config.json"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Checkpoint("some/model").eos_ids() == {1}


def test_the_token_and_the_folder_serve_the_drafter_too_and_overrides_do_not(hub, tmp_path):
    given = {"hf_token": "mine", "download_dir": tmp_path / "chosen", "hf_overrides": {"eos_token_id": 5}}
    target = Checkpoint.of(Options.parse({"model": "some/model", **given}))
    for checkpoint, eos in ((target, 5), (target.beside("some/drafter"), 1)):
        hub.authorization = None
        assert checkpoint.fields() == {"eos_token_id": eos}
        assert hub.authorization == "Bearer mine"
    assert [path.name for path in tmp_path.iterdir()] == ["chosen"]
    assert len(list((tmp_path / "chosen").glob("models--some--*"))) == 2


def test_a_connection_that_fails_does_not_cost_the_generation_config(hub):
    hub.status = None
    with pytest.raises(ValueError, match=r"(?s)generation_config\.json cannot be had.*HF_HUB_OFFLINE"):
        Checkpoint("some/model").eos_ids()


def test_a_cached_index_is_found_though_the_hub_cannot_be_asked_for_a_whole_file(hub, tmp_path):
    hub.status = None
    checkpoint = Checkpoint("some/model")
    checkpoint.fields()
    (snapshot,) = tmp_path.glob("models--*/snapshots/*")
    (snapshot / "model.safetensors.index.json").write_text('{"weight_map": {"a": "one.safetensors"}}')
    shutil.copy(snapshot / "config.json", snapshot / "one.safetensors")
    assert checkpoint.weight_files() == [snapshot / "one.safetensors"]


def test_replicas_get_the_commit_and_the_token_of_the_front_end(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "mine")
    options = _pinned(Options.parse({"model": "some/model", "speculative_config": {"model": "some/drafter"}}))
    assert (options.revision, options.speculative_config.revision, options.hf_token) == ("a" * 40, "a" * 40, "mine")
    assert Checkpoint("some/model").fingerprint() == "some/model@" + "a" * 40

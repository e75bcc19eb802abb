"""Replicas that die or hang are found, ended and replaced. They are real processes, around cores with no model."""

import concurrent.futures
import os
import signal
import time
from unittest import mock

import pytest

from sdjax import LLM, SamplingParams
from sdjax.core.compilation import compile_threads
from sdjax.errors import EngineAsleepError, EngineDeadError
from sdjax.frontend import llm_engine
from sdjax.replicas import actors, keeper, watch
from sdjax.replicas.history import History
from sdjax.serve import Server
from tests.support.fake_core import FakeCore, fake_folder
from tests.support.helpers import core_of, generate, run
from tests.support.replicas import assert_ends, by_replica, process_of
from tests.support.serving import ask, eventually, sample

CRASH, HANG, COMPILE = 200, 201, 202  # A prompt that begins with one of these makes its replica do that.
PARAMS = SamplingParams(max_tokens=40, ignore_eos=True)


def replicas(count, marks, **options):
    """Only the first to get such a prompt hangs. None can start while the folder `marks` has a file "broken"."""

    def build(options):
        if (marks / "broken").exists():
            raise ValueError("there is no memory")
        time.sleep(1 if (marks / "slow").exists() else 0)

        def script(sequence):
            if sequence.prompt[0] == HANG and not (marks / "hung").exists():
                (marks / "hung").touch()
                time.sleep(3600)
            if sequence.prompt[0] == COMPILE:
                compile_threads.URGENT.submit(lambda: time.sleep(4)).result()
            return [sequence.prompt[-1]] * sequence.limit

        def crashes(sequence):
            if sequence.tokens[0] == CRASH and len(sequence.output) > len(sequence.given.output) + 2:
                os.kill(os.getpid(), signal.SIGKILL)

        core = FakeCore(None, script, seconds=0.01, fails=crashes)
        core.count_calls = core.calls.count
        return core

    with mock.patch.object(llm_engine, "_build_replica", build):
        return LLM(fake_folder(), data_parallel_size=count, **options)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setattr(keeper, "_BACKOFF", 0)


def health(server):
    return ask(server, "/health", method="GET")[0]


def test_a_stopped_replica_holds_nobody_up_and_is_replaced(tmp_path):
    with replicas(2, tmp_path, data_parallel_timeout=600) as llm, Server(llm, port=0) as server:
        stopped, link = process_of(llm, 0), core_of(llm)._group.replicas[0].link
        stopped.suspend()
        with concurrent.futures.ThreadPoolExecutor() as pool:
            body = {"prompt": [[5, number] for number in range(10, 18)], "max_tokens": 9, "return_token_ids": True}
            reply = pool.submit(ask, server, "/v1/completions", body)
            eventually(lambda: sample(server, "vllm:generation_tokens_total") >= 4 * 9)
            assert (ask(server, "/reset_prefix_cache")[0], health(server)) == (200, 200)
            assert link.cause is None  # All that has not waited for its end.
            link._timeout = 1
            eventually(lambda: sample(server, "sdjax:replica_alive", engine="0") == 0)
            assert [choice["token_ids"] for choice in reply.result(60)[1]["choices"]] == [
                [n] * 9 for n in range(10, 18)
            ]
        assert_ends([stopped])
        eventually(lambda: sample(server, "sdjax:replica_restarts_total") == 1)
        assert sample(server, "sdjax:replica_alive") == 2


def test_health_tells_the_truth_when_all_die_and_one_that_keeps_dying_is_given_up(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(keeper, "_MOST_DEATHS", 3)
    with replicas(2, tmp_path) as llm, Server(llm, port=0) as server:
        for process in [process_of(llm, 0), process_of(llm, 1)]:
            process.kill()
        eventually(lambda: sample(server, "sdjax:replica_alive") == 0)
        assert health(server) == 503
        assert ask(server, "/v1/completions", {"prompt": "a"})[0] == 200  # It has waited.
        eventually(lambda: sample(server, "sdjax:replica_alive") == 2)
        assert health(server) == 200

        (tmp_path / "broken").touch()
        for process in [process_of(llm, 0), process_of(llm, 1)]:
            process.kill()
        assert ask(server, "/v1/completions", {"prompt": "a"})[0] == health(server) == 503
        assert caplog.text.count("is given up, after dying 3 times: there is no memory") == 2
        with pytest.raises(EngineDeadError, match="given up"):
            generate(llm, [[5]], PARAMS)


@pytest.mark.matrix
def test_a_step_that_never_ends_is_a_hang_and_a_long_compile_is_none(tmp_path, monkeypatch):
    with replicas(2, tmp_path) as llm:
        for replica in core_of(llm)._group.replicas:
            replica.link._timeout = 20
        with monkeypatch.context() as patch:
            patch.setattr(watch, "_STEP_PATIENCE", 0.1)
            assert generate(llm, [[COMPILE, 7]], PARAMS) == [[7] * 40]
            assert by_replica(llm, "sdjax:replica_alive") == [1, 1]
        link = core_of(llm)._group.replicas[0].link
        link._timeout = 0.5
        assert generate(llm, [[HANG, 8]], PARAMS) == [[8] * 40]
        assert "with nothing compiling" in link.cause


@pytest.mark.matrix
def test_a_request_that_crashes_every_process_is_aborted_alone_and_the_engine_lives(tmp_path, monkeypatch):
    """It writes a token in each life. Its three deaths would have one of the replicas given up, if they counted."""
    monkeypatch.setattr(keeper, "_MOST_DEATHS", 4)
    with replicas(2, tmp_path) as llm:
        for _ in range(2):
            killer, *others = (
                result.outputs[0] for result in run(llm, [[CRASH], *([n] for n in range(5, 12))], PARAMS)
            )
            assert killer.finish_reason == "abort"
            assert killer.error.startswith("3 replicas have died while they ran it")
            assert [output.token_ids for output in others] == [[n] * 40 for n in range(5, 12)]
        eventually(lambda: by_replica(llm, "sdjax:replica_alive") == [1, 1])


@pytest.mark.matrix
def test_while_the_engine_sleeps_no_new_replica_takes_a_gpu(tmp_path):
    with replicas(2, tmp_path) as llm:
        own = core_of(llm)._group.replicas[0].keeper
        own._engine = own._engine._replace(on_cpu=False)
        (tmp_path / "slow").touch()
        process_of(llm, 0).kill()
        eventually(lambda: own._is_building)
        llm.sleep()  # It waits for the start that has begun.
        assert isinstance(own.offer.status.not_ready, EngineAsleepError)
        (tmp_path / "slow").unlink()
        eventually(lambda: by_replica(llm, "sdjax:replica_restarts") == [1, 0])
        first = own.link
        process_of(llm, 0).kill()
        eventually(lambda: own.link is not first)
        own.link.call("drop_staged").result()
        time.sleep(0.5)
        assert own.link.call("drop_staged").result().status.files == ()  # Nothing has been built.
        llm.wake_up()
        eventually(lambda: by_replica(llm, "sdjax:replica_restarts") == [2, 0])


@pytest.mark.quick
def test_the_history_keeps_each_tensors_latest_values_and_the_order_of_events():
    history = History()
    history.commit(history.state.after_update({"a": b"1", "b": b"1"}, draft=False))
    history.commit(history.state.after_update({"a": b"2"}, draft=True))
    seen = history.state.serial
    history.commit(history.state.after_sleep(2, was_updated=True))
    history.commit(history.state.after_wake_up(["weights"]))
    history.commit(history.state.after_update({"a": b"3"}, draft=False))

    def calls(serial):
        return [call for call in history.state.calls_after(serial) if call[0] in ("stage", "drop_weights")]

    assert calls(0) == [("stage", "b", b"1"), ("stage", "a", b"2"), ("drop_weights", True), ("stage", "a", b"3")]
    assert calls(seen) == calls(0)[2:]
    assert list(history.state.calls_after(0))[-2:] == [("sleep", 1), ("wake_up", ["weights"])]
    history.commit(history.state.after_reload())
    assert calls(0) == []


def test_control_calls_reach_every_replica_and_each_change_takes_one_serial(tmp_path):
    with replicas(2, tmp_path) as llm:
        group = core_of(llm)._group
        llm.llm_engine.finish_compiling()  # The router has no method for this call.
        assert group.ask_all("count_calls", "finish_compiling") == [1, 1]
        serial = group.history.state.serial
        llm.sleep()
        llm.wake_up()
        assert group.history.state.serial == serial + 2

        llm.llm_engine.add_request("r", {"prompt_token_ids": [5]}, PARAMS)
        eventually(llm.llm_engine.step)
        llm.wake_up()  # It is awake, so no sequence has to be taken back.
        assert not group.lost
        llm.sleep(mode="keep")
        assert len(group.lost) == 1


def cluster(*gpus):
    return mock.Mock(nodes=lambda: [{"Alive": True, "Resources": {"CPU": 8, "GPU": count}} for count in gpus])


@pytest.mark.quick
def test_on_ray_the_cpus_are_never_taken_silently(monkeypatch, caplog):
    assert actors._needs(cluster(4), 2, 1)[0] == 0
    assert not caplog.text  # That was asked for.
    monkeypatch.delenv("JAX_PLATFORMS")
    assert actors._needs(cluster(0), 2, 1)[0] == 0
    assert "run on CPUs; set JAX_PLATFORMS=cuda" in caplog.text
    assert actors._needs(cluster(0, 4), 2, 2) == (2, {"JAX_PLATFORMS": "cuda,cpu"})
    with pytest.raises(ValueError, match=r"hold 2 replicas.*JAX_PLATFORMS=cuda"):
        actors._needs(cluster(0, 4), 3, 2)
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    assert actors._needs(cluster(0), 3, 2) == (2, {"JAX_PLATFORMS": "cuda,cpu"})


@pytest.mark.quick
def test_actors_get_the_hubs_settings_but_no_token_among_them(monkeypatch):
    ray = cluster(0)
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:1")
    monkeypatch.setenv("HF_TOKEN", "secret")
    with mock.patch.dict("sys.modules", ray=ray), actors.actor_starters(2, 1):
        variables = ray.remote.call_args.kwargs["runtime_env"]["env_vars"]
    assert variables["HF_ENDPOINT"] == "http://127.0.0.1:1"
    assert "secret" not in variables.values()


@pytest.mark.quick
def test_nothing_starts_ray_again_after_the_user_has_shut_it_down():
    ray, remote = cluster(0), mock.Mock()
    actor = actors._Actor(ray, remote)
    ray.is_initialized = lambda: False
    remote.reset_mock()
    assert all(isinstance(future.exception(), ConnectionError) for future in (actor.pulse(), actor.call("restart")))
    with pytest.raises(ConnectionError, match="Ray has been shut down"):
        actors._Actor(ray, remote)
    assert not remote.mock_calls

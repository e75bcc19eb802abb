import functools
import json
import os
import time

import pytest

from sdjax.bench.steps import Case
from sdjax.cli import main
from sdjax.core.compilation.tuning import Winner
from sdjax.doctor import checks, examination
from sdjax.doctor.checks import Check
from tests.support.broken_kernels import crash, run_broken
from tests.support.helpers import ngram, tiny


def doctor(tmp_path):
    status = main(["doctor", "--json", str(tmp_path / "report.json")])
    report = json.loads((tmp_path / "report.json").read_text())
    return status, report, {check["name"]: check for check in report["checks"]}


@pytest.mark.matrix
def test_doctor_passes_with_no_network(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(examination, "_TIMING_SECONDS", 0)
    status, report, found = doctor(tmp_path)
    assert (status, report["passed"]) == (0, True), capsys.readouterr().out
    assert {"jax", "triton", "python"} <= report["versions"].keys()
    assert {check["status"] for name, check in found.items() if not name.startswith(("step", "memory", "speed"))} == {
        "passed"
    }
    assert found['engine: "auto"']["details"]["accepted"]
    assert "sleep and wake" in capsys.readouterr().out


def test_doctor_goes_on_after_a_broken_kernel_and_a_crash_and_exits_1(tmp_path, monkeypatch):
    def faulty(on_gpu):
        *_, norm = (check for check in real(on_gpu) if check.name.endswith("kernel: add and norm"))
        return [
            Check("broken", functools.partial(run_broken, "add and norm", norm.run)),
            Check("crash", crash),
            Check("sound", norm.run),
            Check("no time", functools.partial(time.sleep, 600), is_timing=True),
        ]

    real = checks.checks_for
    monkeypatch.setattr(checks, "checks_for", faulty)
    monkeypatch.setattr(examination, "_TIMING_SECONDS", 0)
    status, report, found = doctor(tmp_path)
    assert (status, report["passed"]) == (1, False)
    assert [check["status"] for check in found.values()] == ["passed", "failed", "failed", "passed", "skipped"]
    assert "differs from the reference" in found["broken"]["summary"]
    assert "check_kernel" in found["broken"]["details"]["traceback"]
    assert "crashed" in found["crash"]["summary"]


def test_a_check_that_hangs_fails_and_its_process_ends(monkeypatch):
    monkeypatch.setattr(examination, "_EXIT_SECONDS", 0.1)
    worker = examination._Worker()
    pid = worker._started().submit(os.getpid).result()
    assert worker.run(Check("hang", functools.partial(time.sleep, 600), is_timing=True), 0.1).status == "failed"
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


@pytest.mark.matrix
def test_a_step_is_timed_and_one_that_does_not_fit_is_skipped(monkeypatch):
    _, details = checks.step_cost(Case(tiny(), 1, 3, 16))
    assert details["ms"] > details["floor_ms"] > 0
    for pages in (1, 20):  # The second pool holds one of the requests, but not all.
        with monkeypatch.context() as patch, pytest.raises(checks.Skipped, match="does not fit"):
            patch.setattr(checks, "step_costs", functools.partial(checks.step_costs, num_gpu_blocks_override=pages))
            checks.step_cost(Case(tiny(), 8, 3, 16))


@pytest.mark.matrix
def test_a_step_is_timed_with_auto_in_four_bits():
    model = tiny(max_position_embeddings=4096)
    summary, details = checks.step_cost(Case(model, 1, 64, 16, "auto", quantization="int4"))
    assert details["ms"] > details["floor_ms"] > 0
    assert summary.endswith(f"with {details['nodes']:.0f} nodes to a draft")


def test_the_tilings_that_a_card_has_chosen_are_reported(monkeypatch):
    with pytest.raises(checks.Skipped, match="only for the Triton kernels"):
        checks.tilings(tiny(), "int4")
    winners = [Winner("product", (16, 64, 4, 3, 4), 1.2), Winner("attention", (16, 8, 256, 32, 4, 3), 1)]
    monkeypatch.setattr(checks, "choose_tilings", lambda *_: winners)
    summary, details = checks.tilings(tiny(), "int4")
    assert summary.endswith("1 have a better tiling than their default; product: (16, 64, 4, 3, 4), 1.2 times as fast")
    assert details["attention"]["tiling"] == winners[1].tiling


def test_the_largest_step_is_run_beside_the_pool():
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "num_gpu_blocks_override": 64}
    _, details = checks.largest_step(tiny(), speculative_config=ngram(), **sizes)
    assert (details["kv_cache_tokens"], details["max_num_seqs"]) == (1024, 4)


@pytest.mark.quick
def test_a_report_that_cannot_be_written_is_refused_before_any_check(tmp_path, capsys):
    assert main(["doctor", "--json", str(tmp_path / "missing" / "report.json")]) == 2
    assert "report.json cannot be written" in capsys.readouterr().err


@pytest.mark.quick
@pytest.mark.parametrize("text", ["My notes", '{"checks": []}', "[1]"])
def test_only_an_earlier_report_is_replaced(tmp_path, monkeypatch, capsys, text):
    monkeypatch.setattr(examination, "examine", lambda: (finding for finding in ()))
    report, own = tmp_path / "report.json", tmp_path / "own.json"
    own.write_text(text)
    assert [main(["doctor", "--json", str(path)]) for path in (report, report, own)] == [0, 0, 2]
    assert own.read_text() == text
    assert "is no earlier report" in capsys.readouterr().err

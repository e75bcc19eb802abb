"""Memory and threads follow the limits of a process's control groups, of Slurm, and of other engines' pools."""

import os
import subprocess
import sys
import tempfile
import types

import jax
import psutil
import pytest

from sdjax.platform import claims, host_limits, memory
from tests.support.helpers import small_llm, tiny

pytestmark = pytest.mark.quick

GIB = 2**30
V2 = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"


def v1(top):
    line = "33 25 0:29 {} /sys/fs/cgroup/{} rw,nosuid - cgroup cgroup rw,{}\n"
    return "".join(line.format(top, name, name) for name in ("memory", "cpu,cpuacct", "cpuset"))


# Each allows 1 GiB, of which a quarter is used by more than cached files, and two and a half cores.
MACHINES = {
    "a container under v2": {
        "proc/self/cgroup": "0::/\n",
        "proc/self/mountinfo": V2,
        "memory.max": GIB,
        "memory.current": GIB // 4,
        "cpu.max": "250000 100000",
    },
    "Slurm's nested groups under v2": {
        "proc/self/cgroup": "0::/system.slice/job_7/step_0/task_0\n",
        "proc/self/mountinfo": V2,
        "system.slice/job_7/memory.max": GIB,
        "system.slice/job_7/memory.current": GIB,
        "system.slice/job_7/memory.stat": f"anon 1\nactive_file {GIB // 2}\ninactive_file {GIB // 4}\n",
        "system.slice/job_7/step_0/task_0/memory.max": "max",
        "system.slice/job_7/step_0/memory.max": 4 * GIB,
        "system.slice/job_7/step_0/memory.current": GIB // 8,
        "system.slice/cpu.max": "250000 100000",
        "system.slice/job_7/cpu.max": "max 100000",
    },
    "nested groups under v1": {
        "proc/self/cgroup": "5:cpuset:/\n4:memory:/slurm/job_7/step_0\n3:cpu,cpuacct:/slurm\n0::/\n",
        "proc/self/mountinfo": v1("/"),
        "memory/memory.limit_in_bytes": 9223372036854771712,
        "memory/slurm/job_7/memory.limit_in_bytes": GIB,
        "memory/slurm/job_7/memory.usage_in_bytes": GIB // 2,
        "memory/slurm/job_7/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB // 4}\n",
        "cpu,cpuacct/cpu.cfs_quota_us": -1,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
        "cpu,cpuacct/slurm/cpu.cfs_quota_us": 250000,
        "cpu,cpuacct/slurm/cpu.cfs_period_us": 100000,
    },
    "a container under v1": {
        "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n",
        "proc/self/mountinfo": v1("/docker/abc"),
        "memory/memory.limit_in_bytes": GIB,
        "memory/memory.usage_in_bytes": GIB // 4,
        "cpu,cpuacct/cpu.cfs_quota_us": 250000,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
    },
}


@pytest.fixture(autouse=True)
def large_machine(tmp_path, monkeypatch):
    """It has 64 cores and 20 GiB free, no limits, and no other engines."""
    monkeypatch.setattr(host_limits, "_ROOT", tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(128))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=20 * GIB))
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)


def write(root, files):
    for name, text in files.items():
        path = root / (name if name.startswith("proc") else f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}")


def default_pool():
    return memory.room(jax.devices("cpu")[:1], 0.9, 0).bytes


@pytest.mark.parametrize("machine", MACHINES)
def test_the_least_limit_of_a_group_and_its_parents_holds(machine, tmp_path):
    assert (host_limits.free_bytes(), host_limits.cores()) == (20 * GIB, 64)
    write(tmp_path, MACHINES[machine])
    assert (host_limits.free_bytes(), host_limits.cores()) == (3 * GIB // 4, 3)
    assert default_pool() == 3 * GIB // 16


def test_slurms_grant_holds_where_no_group_enforces_it(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "6")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "2048")
    assert host_limits.cores() == 6
    assert host_limits.free_bytes() == pytest.approx(12 * GIB - psutil.Process().memory_info().rss, rel=0.05)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "2")
    assert host_limits.cores() == 2


def test_another_groups_pools_count_only_against_the_machine(tmp_path):
    write(tmp_path, MACHINES["nested groups under v1"])
    write(tmp_path, {"proc/7/cgroup": "4:memory:/slurm/job_7/step_1\n", "proc/8/cgroup": "4:memory:/slurm/job_8\n"})
    assert host_limits.free_bytes({7: GIB // 4, 8: 10 * GIB}) == GIB // 2
    assert host_limits.free_bytes({8: 20 * GIB - 5}) == 5


def test_default_pools_never_add_up_to_more_than_there_is():
    held, sizes = [], []
    for _ in range(12):
        sizes.append(default_pool())
        held.append(claims.Claim(sizes[-1]))
    assert sizes[:3] == [4 * GIB] * 3
    assert sum(sizes) < 20 * GIB
    held.clear()
    assert default_pool() == 4 * GIB


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a pool in the host's memory is claimed")
def test_an_engine_holds_its_claim_until_it_is_shut_down():
    with small_llm(tiny()) as llm:
        assert claims.promised() == {os.getpid(): llm.llm_engine.info.kv_cache_tokens * 2 * 2 * 2 * 16 * 4}
    assert claims.promised() == {}


def test_another_processes_claim_counts_until_it_is_touched_or_killed(tmp_path, monkeypatch):
    script = (
        "import mmap, runpy, sys\n"
        "claim = runpy.run_path(sys.argv[1])['Claim'](2**28)\n"
        "pool = mmap.mmap(-1, 2**28, mmap.MAP_PRIVATE); print(flush=True); input()\n"
        "pool[::4096] = bytes(2**16); print(flush=True); input()"
    )
    command, pipe = [sys.executable, "-c", script, claims.__file__], subprocess.PIPE
    monkeypatch.setattr(claims, "_SETTLING", 0)
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, env=os.environ | {"TMPDIR": str(tmp_path)}, bufsize=0
    ) as other:
        other.stdout.readline()
        assert claims.promised() == {other.pid: 2**28}
        other.stdin.write(b"\n")
        other.stdout.readline()
        assert claims.promised()[other.pid] < 2**26
        other.kill()
    assert claims.promised() == {}

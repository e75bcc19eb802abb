"""Each kind of release installs into a clean environment, and runs there with no checkout, torch or compiler."""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import sdjax
from sdjax.ops.cpu import native
from tests.support.helpers import backend_or_skip, reference_greedy, repetitive, tiny

pytestmark = [pytest.mark.full, pytest.mark.download]

ROOT = Path(__file__).parents[2]
UV = sys.executable, "-m", "uv"
PROMPT = repetitive(12)

JOB = """
import importlib.metadata, importlib.util, json, sys
import sdjax

assert importlib.util.find_spec("torch") is None and sdjax.__file__.startswith(sys.prefix)
llm = sdjax.LLM(sys.argv[1], skip_tokenizer_init=True, max_num_seqs=1, num_speculative_tokens=3,
                speculative_model=sys.argv[1])
params = sdjax.SamplingParams(temperature=0, max_tokens=9)
print(llm.generate({"prompt_token_ids": json.loads(sys.argv[2])}, params, use_tqdm=False)[0].outputs[0].token_ids)
assert llm.spec_stats().tokens_per_step == 4
print(importlib.metadata.version("sdjax"), llm.llm_engine.info.kernels)
"""


def call(*command, cwd, **environment):
    unwanted = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "CC", "CXX")
    inherited = {name: value for name, value in os.environ.items() if name not in unwanted}
    done = subprocess.run(command, cwd=cwd, env=inherited | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def files_of(package):
    files = (path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(package): path.read_bytes() for path in files if path.name != "CMakeLists.txt"}


class Environment:
    """A virtual environment with sdjax's dependencies, whose PATH has git and no compiler, make or cmake."""

    def __init__(self, folder):
        self.folder, self.python = folder, folder / "bin/python"
        call(*UV, "venv", "--python", sys.executable, folder, cwd=ROOT)
        call(*UV, "pip", "install", "--python", self.python, "-c", "constraints.txt", "-r", "pyproject.toml", cwd=ROOT)
        if git := shutil.which("git"):
            (folder / "bin/git").symlink_to(git)
        (self.packages,) = folder.glob("lib/*/site-packages")

    def call(self, *command):
        own = {"PATH": str(self.folder / "bin"), "SDJAX_CACHE_DIR": str(self.folder / "cache"), "JAX_PLATFORMS": "cpu"}
        return call(*command, cwd=self.folder, **own)

    def install(self, release):
        pip = sys.executable, "-m", "pip", "--python", self.python
        self.call(*pip, "install", "--no-compile", "--no-deps", "--force-reinstall", release)
        assert files_of(self.packages / "sdjax") == files_of(ROOT / "sdjax")
        assert list(self.packages.glob("sdjax-*.dist-info/licenses/LICENSE"))
        assert (self.folder / "bin/sdjax").is_file()

    def generate(self):
        """Runs speculative decoding, checks its tokens, and returns the kernels' name and the log."""
        done = self.call(self.python, "-c", JOB, tiny(), str(PROMPT))
        tokens, last = done.stdout.splitlines()
        version, kernels = last.split()
        assert (tokens, version) == (str(reference_greedy(tiny(), PROMPT, 9)), sdjax.__version__)
        return kernels, done.stderr


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("environment"))


def test_a_wheel_runs_on_its_own_kernels_with_no_compiler(environment, tmp_path):
    backend_or_skip("portable")
    # The Makefile has compiled the kernels in that folder already.
    call(*UV, "build", "--wheel", "--python", sys.executable, "-C", "build-dir=build/kernels", "-o", tmp_path, cwd=ROOT)
    (wheel,) = tmp_path.glob("sdjax-*-py3-none-*.whl")
    assert not wheel.name.endswith("-any.whl")
    environment.install(wheel)
    libraries = {path.name for path in (environment.packages / "sdjax_kernels").glob("*.so")}
    for name in native.installed():
        assert {f"kernels_{name}.so", f"block_kernels_{name.replace('avx512_bf16', 'avx512_vnni')}.so"} <= libraries
    kernels, log = environment.generate()
    assert kernels == next(name for name in native.preferred() if name in native.installed())
    assert "CPU kernels" not in log
    assert "generate" in environment.call(environment.folder / "bin/sdjax", "--help").stdout


def test_an_sdist_with_no_compiler_runs_on_the_reference_and_says_so_once(environment, tmp_path):
    call(*UV, "build", "--sdist", "--python", sys.executable, "-o", tmp_path, cwd=ROOT)
    (sdist,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {
        "sdjax/ops/cpu/csrc/CMakeLists.txt",
        "Makefile",
        "constraints.txt",
        "tests/conftest.py",
        "docs/api.md",
    } <= names
    assert not [name for name in names if name.startswith((".venv", "build"))]
    environment.install(sdist)
    kernels, log = environment.generate()
    assert (kernels, log.count("without its CPU kernels")) == ("reference", 1)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_git_url_with_no_compiler_runs_on_the_reference_and_says_so_once(environment, tmp_path):
    source = tmp_path / "source"
    ignored = (pattern.rstrip("/") for pattern in (ROOT / ".gitignore").read_text().split())
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".git", *ignored))
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm test"):
        call("git", *command.split(), cwd=source, GIT_CONFIG_GLOBAL=os.devnull)
    environment.install(f"git+{source.as_uri()}")
    kernels, log = environment.generate()
    assert (kernels, log.count("without its CPU kernels")) == ("reference", 1)

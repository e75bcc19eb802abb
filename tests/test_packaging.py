"""Each kind of release installs into a clean environment, and runs there with no checkout, torch or compiler."""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.helpers import reference_greedy, repetitive, tiny

ROOT = Path(__file__).parents[1]

JOB = """
import importlib.util, json, sys
import sdjax

assert importlib.util.find_spec("torch") is None and sdjax.__file__.startswith(sys.prefix)
llm = sdjax.LLM(sys.argv[1], skip_tokenizer_init=True, max_num_seqs=1, num_speculative_tokens=3,
                speculative_model=sys.argv[1])
params = sdjax.SamplingParams(temperature=0, max_tokens=9)
print(llm.generate({"prompt_token_ids": json.loads(sys.argv[2])}, params, use_tqdm=False)[0].outputs[0].token_ids)
assert llm.spec_stats().tokens_per_step == 4
"""


def call(*command, cwd, **environment):
    unwanted = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "CC", "CXX")
    inherited = {name: value for name, value in os.environ.items() if name not in unwanted}
    done = subprocess.run(command, cwd=cwd, env=inherited | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def files_of(package):
    files = (path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(package): path.read_bytes() for path in files}


@pytest.mark.download
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_wheel_an_sdist_and_a_git_url_each_install_and_run(tmp_path):
    source, scripts = tmp_path / "source", tmp_path / "env/bin"
    ignored = (pattern.rstrip("/") for pattern in (ROOT / ".gitignore").read_text().split())
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".git", *ignored))
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm test"):
        call("git", *command.split(), cwd=source, GIT_CONFIG_GLOBAL=os.devnull)
    call(sys.executable, "-m", "build", "--outdir", tmp_path, cwd=source)
    (wheel,), (sdist,) = tmp_path.glob("*-py3-none-any.whl"), tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert {"LICENSE", "tests/conftest.py", "docs/api.md"} <= {
            name.partition("/")[2] for name in archive.getnames()
        }

    call(sys.executable, "-m", "venv", scripts.parent, cwd=tmp_path)
    (scripts / "git").symlink_to(shutil.which("git"))
    bare = {"cwd": scripts.parent, "PATH": str(scripts), "SDJAX_CACHE_DIR": str(tmp_path / "cache")}
    prompt = repetitive(12)
    job = scripts / "python", "-c", JOB, tiny(), str(prompt)
    for release in (wheel, sdist, f"git+{source.as_uri()}"):
        call(scripts / "pip", "uninstall", "-y", "sdjax", **bare)
        call(scripts / "pip", "install", "--no-compile", release, **bare)
        (package,) = scripts.parent.glob("lib/*/site-packages/sdjax")
        assert files_of(package) == files_of(ROOT / "sdjax")
        assert list(package.parent.glob("sdjax-*.dist-info/licenses/LICENSE"))
        assert (scripts / "sdjax").is_file()

    # All three installed the same bytes, so one of them is run.
    assert "generate" in call(scripts / "sdjax", "--help", **bare).stdout
    done = call(*job, **bare, JAX_PLATFORMS="cpu")
    assert done.stdout == f"{reference_greedy(tiny(), prompt, 9)}\n"
    assert done.stderr.count("CPU kernels could not be built") == 1

    if shutil.which("c++"):  # the installed sources build
        done = call(*job, **bare | {"PATH": os.environ["PATH"]}, JAX_PLATFORMS="cpu")
        assert done.stdout == f"{reference_greedy(tiny(), prompt, 9)}\n"
        assert list((tmp_path / "cache/kernels").glob("*.so"))

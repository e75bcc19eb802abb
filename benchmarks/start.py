"""Times new processes, with empty caches and then warm: the first token, the gaps in a reply, and steady decoding.

Each contender is a Python that has some release of sdjax. They take turns. A warm cache is one after `warmup()`.

    python benchmarks/start.py MODEL --speculative-config auto new=.venv/bin/python old=../old/.venv/bin/python
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

_PROMPTS = (
    "Explain to a child why the sky is blue.",
    "Write a Python function that merges two sorted lists.",
    "Give me five tips for a long train journey.",
)

# It uses only what every release has. Its one argument is a JSON object.
_PROCESS = """
import json, sys, time
from sdjax import LLM, SamplingParams

job = json.loads(sys.argv[1])
llm = LLM(job["model"], speculative_config=job["speculative_config"])
loaded = time.time()
params = SamplingParams(temperature=0, max_tokens=job["max_tokens"], ignore_eos=True)

def reply(text):
    turn = [{"role": "user", "content": text}]
    prompt = llm.get_tokenizer().apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
    return [(time.time(), list(chunk.outputs[0].token_ids)) for chunk in llm.stream(prompt, params)]

first = reply(job["prompt"])
if job["warmup"]:
    llm.warmup(use_tqdm=False)
print(json.dumps([loaded, first, [reply(text) for text in job["steady"]]]))
"""


def measure(python: str, cache: str, job: dict[str, object]) -> tuple[dict[str, float], list[int]]:
    """Runs one process. Returns its figures, and the tokens of its first reply."""
    environment = os.environ | {"SDJAX_CACHE_DIR": cache}
    began = time.time()
    command = [python, "-P", "-c", _PROCESS, json.dumps(job)]
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    loaded, first, steady = json.loads(printed)
    times = [moment for moment, _ in first]
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    figures = {
        "first token, s": times[0] - began,
        "first token after LLM(), s": times[0] - loaded,
        "whole reply, s": times[-1] - began,
        "longest gap, s": max(gaps),
        "longest gap, in median gaps": max(gaps) / statistics.median(gaps),
    }
    if steady:
        tokens = sum(len(ids) for reply in steady for _, ids in reply[1:])
        figures["steady tokens/s"] = tokens / sum(reply[-1][0] - reply[0][0] for reply in steady)
    return figures, [token for _, ids in first for token in ids]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("contenders", nargs="*", metavar="name=python", default=[f"sdjax={sys.executable}"])
    parser.add_argument("--speculative-config", type=lambda text: text if text == "auto" else json.loads(text))
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--cold-rounds", type=int, default=2)
    parser.add_argument("--warm-rounds", type=int, default=3)
    args = parser.parse_intermixed_args()
    pythons = dict(contender.split("=", 1) for contender in args.contenders)
    job = {"model": args.model, "speculative_config": args.speculative_config, "max_tokens": args.max_tokens}
    job |= {"prompt": _PROMPTS[0], "warmup": False, "steady": ()}

    results: dict[tuple[str, str, str], list[float]] = {}
    texts = set()

    def take_turns(start: str, folder: str, **changes: object) -> None:
        for name, python in pythons.items():
            figures, tokens = measure(python, f"{folder}/{name}", job | changes)
            texts.add(tuple(tokens))
            for figure, value in figures.items():
                results.setdefault(("" if "steady" in figure else start, figure, name), []).append(value)

    with tempfile.TemporaryDirectory() as scratch:
        steady = {"warmup": True, "steady": _PROMPTS[1:]}
        for turn in range(args.cold_rounds):
            take_turns("cold", f"{scratch}/{turn}", **steady if turn == 0 else {})
        for turn in range(args.warm_rounds):
            take_turns("warm", f"{scratch}/0", **steady if turn == 0 else {})
    for (start, figure, name), values in sorted(results.items()):
        each = " ".join(f"{value:.2f}" for value in values)
        print(f"{start:4}  {figure:28} {name:8} {statistics.median(values):6.2f}  ({each})")
    print("Every first reply had the same tokens." if len(texts) == 1 else "The first replies differ.")


if __name__ == "__main__":
    main()

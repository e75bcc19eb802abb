"""Writes `stored/`. It has to run on the release, commit 55b998b, and never on the code under test:

git worktree add /tmp/release 55b998b && cp -r tests/compatibility /tmp/release/tests
cd /tmp/release && python -m tests.compatibility.record
"""

import json
import re
import shutil

import torch

from sdjax.train import train
from tests.compatibility import programs, surface
from tests.compatibility.programs import MODEL, STORED
from tests.support.helpers import copy_of, reference_model, tiny, with_tokenizer


def write_model():
    folder = with_tokenizer(tiny(hidden_size=16, intermediate_size=32, num_attention_heads=2, num_key_value_heads=1))
    copy_of(folder, MODEL)
    model = reference_model(folder, torch.bfloat16)
    model.lm_head.weight.data *= 4  # Its logits then lie far apart, so rounding decides no token.
    model.save_pretrained(MODEL)


def write_runs():
    for method in programs.METHODS:
        options = {"method": method, "steps": programs.STORED_STEPS, "passes": 16, "data": STORED / "data"}
        train(MODEL, STORED / method, **options, **programs.TRAINING)
        config = STORED / method / "config.json"
        config.write_text(config.read_text().replace(MODEL, "model"))
    for lock in STORED.rglob(".lock"):
        lock.unlink()


def names():
    described = {path: surface.describe(path) for path in surface.public_names()}
    for path, members in described.items():
        if chosen := surface.MEMBERS.get(path.rpartition(".")[2]):
            described[path] = {name: members[name] for name in chosen}
    return described


def write_json(name, value):
    """With each innermost list or object on one line."""
    text = re.sub(
        r"[\[{]\n[^\[\]{}]*\n *[\]}]", lambda found: re.sub(r"\n *", " ", found[0]), json.dumps(value, indent=1)
    )
    assert json.loads(text) == json.loads(json.dumps(value))
    (STORED / name).write_text(text + "\n")


if __name__ == "__main__":
    shutil.rmtree(STORED, ignore_errors=True)
    write_model()
    write_runs()
    write_json("names.json", names())
    write_json("flags.json", {command: surface.arguments(command) for command in surface.COMMANDS})
    results = {
        "texts": programs.texts()[0],
        "own proposer": programs.own_proposer(),
        "by hand": programs.by_hand(),
        "served": programs.served(),
        "gradient": programs.gradient(),
        "drafts": {method: programs.stored_drafter(method) for method in programs.METHODS},
    }
    write_json("results.json", results)

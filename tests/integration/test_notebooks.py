"""Each notebook runs at small settings, which follow its cell tagged "parameters"."""

import json
import re
from pathlib import Path

import peft
import pytest
import torch
import transformers

from tests.support.helpers import MODEST_MACHINE, shallow_smol

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"

pytestmark = [pytest.mark.full, pytest.mark.download, pytest.mark.apart]


def execute(name, folder, **settings):
    """Returns the text that it shows, its HTML, and how many pictures."""
    import nbclient
    import nbformat

    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "notebooks are stored without outputs"
    (cell,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    assert all(re.search(rf"\b{key}\b", cell.source) for key in settings)
    cell.source += "".join(f"\n{key} = {value!r}" for key, value in settings.items())
    notebook.cells.insert(0, nbformat.v4.new_code_cell(MODEST_MACHINE))
    nbclient.execute(notebook, timeout=1200, cwd=folder)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = [output.get("data") or {"text/plain": output.get("text", "")} for output in outputs]
    text, html = ("".join(data.get(kind, "") for data in shown) for kind in ("text/plain", "text/html"))
    return text, html, sum("image/png" in data for data in shown)


def test_quick_start(tmp_path):
    sweeps = {"DRAFT_LENGTHS": [2], "BATCH_SIZES": [1]}
    models = {"TARGET": shallow_smol(), "DRAFT": shallow_smol(), "DTYPE": "float32"}
    text, html, pictures = execute("quick_start", tmp_path, MAX_TOKENS=12, **models, **sweeps)
    assert "The first 12 of 12 tokens" in text
    assert "drafted by DraftModel" in html
    assert pictures == 4


def test_one_step_by_hand(tmp_path):
    text, html, _ = execute("one_step_by_hand", tmp_path, TARGET=shallow_smol(), DRAFT=shallow_smol(), MAX_TOKENS=16)
    assert "kept ['" in text
    assert "Same text: True" in text
    assert re.search("num_accepted_tokens=[1-9]", text)
    assert "drafted by Followers" in html


def test_training_a_drafter(tmp_path):
    settings = {"TARGET": shallow_smol(), "OPTIONS": {"steps": 12, "max_length": 64}, "MAX_TOKENS": 48}
    text, html, pictures = execute("training_a_drafter", tmp_path, **settings)
    assert "my-drafter: 12 steps" in text
    assert "drafted by Eagle" in html
    assert pictures == 2


def test_rollouts(tmp_path):
    """So shallow a model earns no reward. `test_lora_training.py` has a loop that learns."""
    text, _, pictures = execute("rollouts", tmp_path, MODEL=shallow_smol(), ROUNDS=3, QUESTIONS=1)
    first, *later = map(int, re.findall(r"(\d+) programs compiled", text))
    assert first > 0
    assert later == [0, 0]
    engine, trainer = map(float, re.search(r"(\S+) by the engine, (\S+) by the trainer", text).groups())
    tokens = json.loads(text.rpartition("Tokens:")[2])
    base = transformers.AutoModelForCausalLM.from_pretrained(shallow_smol(), dtype=torch.float32)
    with torch.no_grad():
        logits = peft.PeftModel.from_pretrained(base, tmp_path / "adder")(input_ids=torch.tensor([tokens])).logits
    logprobs = logits[0].log_softmax(1).numpy()
    saved = sum(logprobs[place - 1, tokens[place]] for place in range(-10, 0))
    assert [engine, trainer] == pytest.approx([saved, saved], abs=0.005)
    assert pictures == 1


def test_try_an_idea(tmp_path):
    text, html, pictures = execute("try_an_idea", tmp_path, TARGET=shallow_smol(), MAX_TOKENS=16)
    assert re.search("num_accepted_tokens=[1-9]", text)
    assert "Projected, not measured" in text
    assert "Same text: True\nSame counts: True" in text
    assert "hedge" in html
    assert pictures == 1

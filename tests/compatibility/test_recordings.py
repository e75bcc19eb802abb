"""A stored recording of each format loads, and replays to the counts that the live engine had when it was made.

`python -m tests.compatibility.test_recordings` adds the files of a new format. Those of earlier ones never change.
"""

import dataclasses
import json

import pytest

from sdjax import LLM, SamplingParams, bench
from sdjax.bench.recording import FORMAT
from tests.compatibility.programs import MODEL, PROMPT, SMALL, STORED

RECORDINGS = STORED.parent / "recordings"
PARAMS = [
    SamplingParams(temperature=0, max_tokens=20),
    SamplingParams(seed=2**40 + 7, n=2, top_k=3, repetition_penalty=1.1, logit_bias={70: 4.0}, stop=["a"]),
]
DRAFTERS = {
    "ngram": {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2},
    "medusa": {"model": str(STORED / "medusa"), "num_speculative_tokens": 2, "num_tree_nodes": 7},
}


@pytest.mark.parametrize("name", DRAFTERS)
@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_stored_recording_replays_to_the_counts_of_its_day(number, name):
    recording = bench.Recording.load(RECORDINGS / f"format-{number}.safetensors")
    counts = json.loads((RECORDINGS / f"format-{number}.json").read_text())[name]
    assert counts["num_accepted_tokens"]
    assert counts.items() <= dataclasses.asdict(bench.replay(recording, DRAFTERS[name], model=MODEL)).items()
    assert [answer.choice for answer in recording.answers] == [0, 0, 1]
    assert recording.answers[2].params == dataclasses.replace(PARAMS[1], n=1)


if __name__ == "__main__":
    live = {}
    for name, config in DRAFTERS.items():
        with LLM(MODEL, speculative_config=config, **SMALL) as llm:
            llm.generate([PROMPT] * 2, PARAMS)
            live[name] = {key: value for key, value in vars(llm.spec_stats()).items() if key.startswith("num_")}
            made = bench.record(llm, [PROMPT] * 2, PARAMS, feature_layers=[2])
    with (RECORDINGS / f"format-{FORMAT}.json").open("x") as file:
        file.write(json.dumps(live, indent=1) + "\n")
    target = made.target.model_copy(update={"model": "model"})
    dataclasses.replace(made, target=target).save(RECORDINGS / f"format-{FORMAT}.safetensors")

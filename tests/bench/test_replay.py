"""A replay counts what the live engine counts, and refuses what it cannot."""

import dataclasses
import functools
import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

from sdjax import SamplingParams, bench, spec
from sdjax.bench.recording import Recording
from sdjax.bench.shapes import SHAPES
from tests.support.assistants import with_mtp_head
from tests.support.heads import head
from tests.support.helpers import core_of, draft, greedy, ids, ngram, reference_model, small_llm, tiny, with_tokenizer
from tests.support.proposers import Bigram, Bushy, Lookup
from tests.support.vision import drawn, tiny_vision

VOCAB = 8  # Even random heads are then often right.
CONTEXT = 128
LAYERS = range(-1, 6)


def folder(noise=0.0):
    return tiny(vocab_size=VOCAB, num_hidden_layers=5, noise=noise, eos_token_id=7)


def engine(config=None, **options):
    return small_llm(folder(), config, max_model_len=CONTEXT, **{"max_num_batched_tokens": 64} | options)


@functools.cache
def plain():
    return engine()


def workload(seed, count=10):
    """Random requests. The last two reach the end of the context."""
    random = np.random.default_rng(seed)
    choices = {
        "temperature": [0, 0, 0.6, 1.0],
        "top_k": [0, 0, 4],
        "top_p": [1.0, 1.0, 0.8],
        "repetition_penalty": [1.0, 1.0, 1.3],
        "frequency_penalty": [0.0, 0.0, 0.2],
        "logit_bias": [None, None, {2: 1.5}],
        "allowed_token_ids": [None, None, None, [0, 1, 2, 3, 7]],
        "min_tokens": [0, 12],
        "max_tokens": [12, 25, 40],
        "stop_token_ids": [None, None, [3]],
        "ignore_eos": [False, True, True],
        "n": [1, 1, 2],
    }
    lengths = [*random.integers(1, 50, count - 2), CONTEXT - 20, CONTEXT]
    prompts = [{"prompt_token_ids": random.integers(VOCAB, size=length).tolist()} for length in lengths]
    drawn = [{name: values[random.integers(len(values))] for name, values in choices.items()} for _ in prompts]
    drawn[0] |= {"max_tokens": 1, "min_tokens": 0}
    drawn[-2] |= {"max_tokens": None, "ignore_eos": True, "stop_token_ids": None}
    return prompts, [SamplingParams(**values, seed=int(random.integers(2**40))) for values in drawn]


@functools.cache
def recorded(seed):
    return bench.record(plain(), *workload(seed), feature_layers=LAYERS)


def head_config(method, layout, **keys):
    return draft(head(method, layout, folder()).folder, **keys)


DRAFTERS = {
    "ngram": lambda: ngram(),
    "host chain": lambda: {"proposer": Lookup()},
    "host tree": lambda: {"proposer": Lookup(4), "num_speculative_tokens": 3, "num_tree_nodes": 7},
    "host without bonus": lambda: {"proposer": Lookup(2), "disable_bonus_tokens": True, "max_model_len": 60},
    "own tree without bonus": lambda: {"proposer": Bushy(3), "disable_bonus_tokens": True},
    "draft model": lambda: draft(folder(0.3)),
    "draft model tree": lambda: draft(folder(0.3), num_tree_nodes=7, max_model_len=50),
    "eagle3 tree": lambda: head_config("eagle3", "authors", num_tree_nodes=7),
    "eagle": lambda: head_config("eagle", "authors"),
    "medusa": lambda: head_config("medusa", "shared"),
    "mlp_speculator": lambda: head_config("mlp_speculator", "tied"),
    "dflash": lambda: head_config("dflash", "authors"),
    "dspark": lambda: head_config("dspark", "speculators"),
    "suffix": lambda: {"method": "suffix", "num_speculative_tokens": 4},
    "suffix tree apart": lambda: {"method": "suffix", "adaptive": False, "share_between_requests": False},
    "own learner": lambda: {"proposer": Bigram(3, VOCAB)},
}


@pytest.mark.parametrize("name", DRAFTERS)
@pytest.mark.matrix_except("ngram", "host tree", "eagle3 tree")
def test_a_replay_counts_what_the_live_engine_does(name):
    config = DRAFTERS[name]()
    learns = name.startswith(("suffix", "own learner"))
    with engine(config, max_num_seqs=1 if learns else 4) as llm:
        for seed in (0, 1):
            llm.reset_draft_history()
            results = llm.generate(*workload(seed), use_tqdm=False)
            outputs = [output.token_ids for result in results for output in result.outputs]
            assert outputs == [answer.output.tolist() for answer in recorded(seed).answers]
            live = llm.spec_stats(reset=True)
            assert 0 < live.num_accepted_tokens < live.num_draft_tokens
            assert bench.replay(recorded(seed), config) == live
            if name == "own learner":  # It cannot forget.
                break


def mtp_of_a_hybrid():
    return with_mtp_head("qwen3_5")[0], {"method": "mtp", "num_speculative_tokens": 2}, {}


def shortlist_of_a_rounded_target():
    return folder(), head_config("eagle", "authors", shortlist_size=4), {"dtype": "bfloat16", "quantization": "int8"}


@pytest.mark.parametrize("case", [mtp_of_a_hybrid, shortlist_of_a_rounded_target])
@pytest.mark.matrix
def test_a_head_borrows_what_it_would_in_the_engine(case, tmp_path):
    target, config, options = case()
    with small_llm(target, config, max_model_len=CONTEXT, max_num_seqs=1, **options) as llm:
        llm.generate(*workload(2, 6), use_tqdm=False)
        live = llm.spec_stats()
        bench.record(llm, *workload(2, 6), tmp_path / "file", core_of(llm).runner.programs.feature_layers)
    assert live.num_accepted_tokens
    assert bench.replay(tmp_path / "file", config) == live
    assert bench.replay(tmp_path / "file", config, card="l4").projected_speedup > 0


@pytest.mark.matrix
def test_stop_strings_and_drawn_seeds_are_replayed():
    target = with_tokenizer(tiny())
    config = draft(tiny(noise=0.1), 4)
    texts = ["Hello there", "The future of AI is"]
    with small_llm(target, config) as llm:
        whole = llm.generate(texts, SamplingParams(max_tokens=30, seed=3), use_tqdm=False)
        stops = [result.outputs[0].text[12:13] for result in whole]
        recording = bench.record(llm, texts, [SamplingParams(max_tokens=30, seed=3, stop=stop) for stop in stops])
        unseeded = bench.record(llm, texts, SamplingParams(max_tokens=9))
        assert all(len(answer.output) < 30 for answer in recording.answers)
        for one in (recording, unseeded):
            llm.spec_stats(reset=True)
            llm.generate(texts, [answer.params for answer in one.answers], use_tqdm=False)
            assert llm.spec_stats().num_accepted_tokens
            assert bench.replay(one, config) == llm.spec_stats()


def test_the_hidden_states_are_those_of_transformers():
    import torch

    answer = recorded(0).answers[3]
    tokens = torch.tensor(answer.tokens[None, : answer.length], dtype=torch.long)
    states = reference_model(folder())(tokens, output_hidden_states=True).hidden_states
    expected = torch.cat(states, 2)[0].detach().numpy()
    np.testing.assert_allclose(answer.features[:, 64:], expected, atol=2e-3)


def test_a_saved_recording_replays_the_same_with_no_checkpoint(tmp_path):
    target = recorded(0).target.model_copy(update={"model": str(tmp_path / "gone")})
    dataclasses.replace(recorded(0), target=target).save(tmp_path / "file")
    for name in ("ngram", "host chain"):
        assert bench.replay(tmp_path / "file", DRAFTERS[name]()) == bench.replay(recorded(0), DRAFTERS[name]())
    loaded = Recording.load(tmp_path / "file")
    assert [answer.params for answer in loaded.answers] == [answer.params for answer in recorded(0).answers]

    config = DRAFTERS["eagle3 tree"]()
    with pytest.raises(ValueError, match=r"Eagle3? borrows the target's embedding .* as model="):
        bench.replay(loaded, config)
    # Only the tensors outside the layers are read.
    shutil.copytree(folder(), tmp_path / "moved")
    with safe_open(tmp_path / "moved/model.safetensors", "np") as file:
        kept = {name: file.get_tensor(name) for name in list(file.keys()) if ".layers." not in name}
    save_file(kept, tmp_path / "moved/model.safetensors")
    assert bench.replay(loaded, config, model=tmp_path / "moved") == bench.replay(recorded(0), config)


@dataclasses.dataclass(frozen=True)
class Attending(spec.Ngram):
    reads_cache = True


@dataclasses.dataclass(frozen=True)
class Seeing(spec.Ngram):
    sees_images = True


@dataclasses.dataclass(frozen=True)
class Peeking(Bigram):
    def observe(self, table, requests, accepted, logits):
        return table.at[0].set(jnp.argmax(logits[0]))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (lambda: {"method": "recycle"}, "Recycle learns from the target's logits"),
        (lambda: {"proposer": Peeking(2, VOCAB)}, "Peeking learns from the target's logits"),
        (lambda: "auto", "its Recycle learns from the target's logits"),
        (lambda: {"proposer": Attending(2)}, "Attending attends to the target's KV cache"),
        (lambda: {"proposer": Seeing(2)}, "Seeing looks at the prompts' images"),
        (DRAFTERS["medusa"], r"Medusa reads the target's hidden states.*record with feature_layers=\(5,\)"),
        (lambda: draft(folder(), rejection_sample_method="standard"), "'standard' cannot be replayed"),
        (lambda: None, "give a speculative_config"),
    ],
)
def test_a_drafter_that_needs_more_than_was_recorded_is_refused_by_name(config, message):
    answers = [dataclasses.replace(recorded(0).answers[1], features=None, has_images=True)]
    with pytest.raises(ValueError, match=message):
        bench.replay(Recording(recorded(0).target, answers), config())


def test_what_cannot_be_replayed_is_not_recorded(tmp_path):
    prompt = {"prompt_token_ids": ids(5, vocab=VOCAB)}
    for arguments, message in [
        ((prompt, SamplingParams(bad_words=["a"])), "with bad_words cannot be replayed"),
        ((prompt, SamplingParams(thinking_token_budget=0)), "with thinking_token_budget cannot be replayed"),
        (([],), "at least one prompt"),
        (([prompt], [greedy(), greedy()]), "1 prompts but 2 params"),
        ((prompt, greedy(), tmp_path / "no" / "file"), "a folder that exists"),
        ((prompt, greedy(), None, [6]), "each of feature_layers"),
    ]:
        with pytest.raises(ValueError, match=message):
            bench.record(plain(), *arguments)
    with pytest.raises(ValueError, match="'standard' the text depends on the drafter"):
        bench.record(engine(draft(folder(), rejection_sample_method="standard")), prompt)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda notes, tensors: notes.update(format=2), "format 2.*upgrade"),
        (lambda notes, tensors: notes["target"].pop("dtype"), "target.dtype in its notes is wrong"),
        (lambda notes, tensors: notes["target"].update(config={}), "model_type"),
        (lambda notes, tensors: notes.update(answers=[]), "no answers"),
        (lambda notes, tensors: notes["answers"][0].update(output=5), "its tokens should be"),
        (lambda notes, tensors: notes["answers"][1]["params"].update(temperature=-1), "temperature"),
        (lambda notes, tensors: notes["answers"][1]["params"].update(logit_bias={"99": 1}), "outside the vocabulary"),
        (lambda notes, tensors: notes["target"].update(max_model_len=999), "should have an overrun of 63"),
        (lambda notes, tensors: tensors["tokens"].put(3, VOCAB), "answer 0 has token ids outside"),
        (lambda notes, tensors: tensors.pop("features.2"), "features.2"),
        (lambda notes, tensors: notes.update(feature_layers=[1]), "answer 0 should have floats of shape"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(damage, message, tmp_path):
    recorded(0).save(tmp_path / "file")
    with safe_open(tmp_path / "file", "np") as file:
        notes = json.loads(file.metadata()["sdjax.recording"])
        tensors = {name: file.get_tensor(name).copy() for name in list(file.keys())}
    damage(notes, tensors)
    save_file(tensors, tmp_path / "file", {"sdjax.recording": json.dumps(notes)})
    with pytest.raises(ValueError, match=f"cannot read the recording .*{message}"):
        Recording.load(tmp_path / "file")


def test_other_files_are_no_recordings(tmp_path):
    (tmp_path / "text").write_text("not a recording at all")
    for path in (tmp_path / "text", tmp_path / "missing", tmp_path, f"{folder()}/model.safetensors"):
        with pytest.raises(ValueError, match="cannot read the recording"):
            Recording.load(path)


def test_the_projection_follows_the_cards_bandwidth_and_the_drafters_cost():
    shape = SHAPES["Llama-3.1-8B"]
    target = recorded(0).target.model_copy(update={"config": shape, "dtype": "bfloat16"})
    recording = Recording(target, [dataclasses.replace(one, features=None) for one in recorded(0).answers])
    stats = bench.replay(recording, {"proposer": Lookup()}, card="H100")
    steps = stats.projected_steps
    assert steps.plain_ms == pytest.approx(5.38, rel=0.05)  # `sdjax estimate --compile` gives this.
    assert steps.plain_ms < steps.drafting_ms < 1.1 * steps.plain_ms
    assert 1 < stats.projected_speedup < stats.tokens_per_step
    assert "Projected, not measured" in repr(stats)
    with pytest.raises(ValueError, match="card must be one of"):
        bench.replay(recording, ngram(), card="abacus")


class Memory(spec.HostProposer):
    """Drafts only what has followed the very same tokens before."""

    def __init__(self):
        self.texts = []

    def reset(self):
        self.texts = []

    def propose(self, tokens):
        known = [text[len(tokens) :] for text in self.texts if text[: len(tokens)] == tokens]
        self.texts.append(tokens)
        return max(known, key=len, default=[])


def test_a_proposer_that_learns_is_never_scored_on_answers_that_it_has_seen():
    memory, params = Memory(), SamplingParams(temperature=0, max_tokens=12)
    prompt = {"prompt_token_ids": [5, 6, 7]}
    llm = small_llm(tiny(), {"proposer": memory})
    recording = bench.record(llm, [prompt], params)
    llm.generate(prompt, params, use_tqdm=False)
    assert llm.spec_stats().num_accepted_tokens  # It knows the answer by now.
    assert bench.replay(recording, {"proposer": memory}).num_accepted_tokens == 0
    report = bench.compare({"memory": llm}, [("all", [5, 6, 7])], params=params, turns=2, use_tqdm=False)
    assert {row["tokens_per_step"] for row in report.rows} == {1}


def test_a_conversation_with_an_image_is_recorded_as_chat_sends_it():
    llm, params = small_llm(tiny_vision()), SamplingParams(temperature=0, max_tokens=4)
    messages = [{"role": "user", "content": [{"type": "image_pil", "image_pil": drawn()}]}]
    (answer,) = bench.record(llm, [messages], params).answers
    (expected,) = llm.chat(messages, params, use_tqdm=False)
    assert answer.has_images
    assert (answer.prompt.tolist(), answer.output.tolist()) == (
        expected.prompt_token_ids,
        expected.outputs[0].token_ids,
    )

import functools
import itertools
import json
import re
import shutil
import tempfile
from unittest import mock

import jax
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from sdjax.cli import main
from sdjax.models import Checkpoint, load_model
from sdjax.ops.backend import Backend
from sdjax.platform import memory
from sdjax.train import budget, files, run, train
from sdjax.train.openings import Opening, Openings
from sdjax.train.options import METHODS
from sdjax.train.students import STUDENTS
from sdjax.train.students.base import Sample, TrainingBatch
from sdjax.train.teacher import Teacher
from tests.support.drafts import run_checking_drafts
from tests.support.heads import Target
from tests.support.helpers import (
    FOLDER,
    copy_of,
    generate,
    greedy,
    ids,
    reference_greedy,
    small_llm,
    tiny,
    with_tokenizer,
)

LENGTH, CHECKPOINT = 64, "training/checkpoint.safetensors"
SMALL = {"max_length": LENGTH, "batch_size": 8, "depth": 3, "draft_vocab_size": 240, "use_tqdm": False}


@functools.cache
def target():
    """A random model with weak attention: its text depends on the context, but mostly on the last token."""
    folder = copy_of(with_tokenizer(tiny()), tempfile.mkdtemp(dir=FOLDER.name))
    tensors = load_file(f"{folder}/model.safetensors")
    weakened = {name: value * 0.01 for name, value in tensors.items() if "o_proj" in name}
    save_file(tensors | weakened, f"{folder}/model.safetensors", {"format": "pt"})
    return folder


def students_own_logits(method, folder):
    """What the training code predicts from the checkpoint's raw parameters and transformers' hidden states."""
    stored, model = load_file(folder / CHECKPOINT), Target(target())
    params = {name.removeprefix("params/"): value for name, value in stored.items() if name.startswith("params/")}
    student = STUDENTS[method](Checkpoint(target()).config(), 3, Backend("cpu", "reference"))
    predict, known = jax.jit(lambda inputs: student.predict(params, inputs, thin=False)), stored["frozen/vocabulary"]
    last = Checkpoint(target()).config().num_layers
    layers = [-1 if layer == last else layer for layer in student.feature_layers]  # `Target` has the normed state last.

    def reference(text, path):
        features = model.features(text, layers) / stored["frozen/scales"]
        features, place = np.pad(features, ((1, LENGTH - len(text)), (0, 0))), np.arange(LENGTH)
        embedded = model.embedding[np.resize(text + path, LENGTH)]
        inputs = TrainingBatch(features[None], embedded[None], place[None], np.minimum(place - 1, 0)[None])
        logits = model.head @ np.asarray(predict(inputs)[len(path)][0, len(text) - 1])
        return np.where(np.isin(np.arange(256), known), logits, logits[known].mean() if "mlp" in method else -np.inf)

    return reference


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.matrix_except("medusa")
def test_training_lifts_acceptance_and_the_saved_drafter_drafts_as_it_was_trained(method, tmp_path):
    options = SMALL | {"method": method, "temperature": 0, "data": tmp_path / "data"}
    trained = train(target(), tmp_path / "trained", steps=120, **options)
    untrained = train(target(), tmp_path / "untrained", steps=0, **options)
    assert (trained.steps, len(trained.acceptance)) == (120, 3)
    assert trained.acceptance[0] > trained.acceptance[2] > 0.25 > 0.05 > untrained.acceptance[0]

    llm = small_llm(target(), {"model": trained.folder, "num_speculative_tokens": 3}, max_model_len=LENGTH)
    prompts = [ids(12, seed) for seed in range(4)]
    assert generate(llm, prompts, greedy(30, ignore_eos=True)) == [reference_greedy(target(), p, 30) for p in prompts]
    rate = llm.spec_stats(reset=True).draft_acceptance_rate
    run_checking_drafts(llm, students_own_logits(method, trained.folder), [ids(9)], greedy(12, ignore_eos=True))

    fresh = load_file(untrained.folder / "model.safetensors")
    llm.update_weights({name: value for name, value in fresh.items() if value.dtype.kind == "f"}, draft=True)
    llm.spec_stats(reset=True)
    generate(llm, prompts, greedy(30, ignore_eos=True))
    assert rate > 0.4 > 0.05 > llm.spec_stats().draft_acceptance_rate


class Killed(BaseException):
    pass


def test_a_run_that_is_killed_while_it_writes_resumes_to_the_same_weights(tmp_path):
    options, writes = SMALL | {"method": "medusa", "steps": 12, "checkpoint_minutes": 1e-9}, []

    def die_halfway(tensors, path, metadata):
        save_file(tensors, path, metadata)
        writes.extend([path] * ("frozen/scales" in tensors))
        if len(writes) == 6:
            path.write_bytes(path.read_bytes()[:1000])
            raise Killed

    whole = train(target(), tmp_path / "whole", **options)
    with mock.patch.object(files, "save_file", die_halfway), mock.patch.object(shutil, "rmtree"), pytest.raises(Killed):
        train(target(), tmp_path / "cut", **options)
    with safe_open(tmp_path / "cut" / CHECKPOINT, "np") as file:
        notes, names = json.loads(file.metadata()["sdjax"]), set(file.keys())
    # Format 1, which every later release has to open.
    assert (notes["format"], notes["step"]) == (1, 5)
    assert notes.keys() == {"format", "settings", "step", "seconds", "seconds_before_learning"}
    assert notes["settings"].keys() == {"target", "prompts", "max_length", "method", "depth", "draft_vocab_size"}
    assert {"params/lm_heads.0.weight", "mu/lm_heads.0.weight", "nu/blocks.0.layers.0.bias", "frozen/scales"} < names

    resumed = train(target(), tmp_path / "cut", **options)
    assert resumed.acceptance == whole.acceptance
    np.testing.assert_equal(*(load_file(one.folder / "model.safetensors") for one in (resumed, whole)))
    with pytest.raises(ValueError, match="depth=3, not 2"):
        train(target(), tmp_path / "cut", **options | {"depth": 2})
    with pytest.raises(ValueError, match="made with target="):
        train(with_tokenizer(tiny()), tmp_path / "other", data=tmp_path / "cut" / "data", **options)
    with pytest.raises(ValueError, match="lack layers"):
        train(target(), tmp_path / "other", data=tmp_path / "cut" / "data", **options | {"method": "eagle3"})
    (tmp_path / "cut" / CHECKPOINT).write_bytes(b"\0" * 50)
    with pytest.raises(ValueError, match=r"checkpoint\.safetensors is damaged"):
        train(target(), tmp_path / "cut", **options)


def test_an_interrupted_first_writing_is_kept_and_finished_and_a_diverged_run_can_resume(tmp_path):
    options, calls = SMALL | {"method": "medusa", "steps": 100, "passes": 4}, itertools.count()

    def interrupt(*args, **figures):
        if next(calls) == 90:
            raise KeyboardInterrupt

    with mock.patch.object(run._Run, "_show", interrupt), pytest.raises(KeyboardInterrupt):
        train(target(), tmp_path, **options)
    assert len(list((tmp_path / "data").glob("shard-*"))) == 1
    with pytest.raises(ValueError, match="not finite at step 1"):
        train(target(), tmp_path, **options | {"learning_rate": 1e30, "checkpoint_minutes": 1e-9})
    assert max((tmp_path / "data").glob("shard-*")).name >= "shard-0000000190"
    assert train(target(), tmp_path, **options).acceptance[0] > 0.2


def test_the_data_on_disk_stay_within_their_limit_while_more_is_written(tmp_path):
    result = train(target(), tmp_path, method="medusa", steps=40, passes=1, max_data_gb=4e-4, **SMALL)
    kept = sum(path.stat().st_size for path in (tmp_path / "data").glob("shard-*"))
    assert 1e5 < kept < 4.1e5 < result.tokens_written * 128 / 4


def test_the_command_trains_on_a_file_within_its_time(tmp_path, capsys, caplog, monkeypatch):
    """The run's clock gains 5 ms whenever it is read, so the machine's speed decides nothing."""
    readings = itertools.count(step=0.005)
    for module in (run, budget):
        monkeypatch.setattr(module, "time", mock.Mock(monotonic=lambda: next(readings)))
    (tmp_path / "p.txt").write_text("".join(f"Question {i}?\r\n\r\n" for i in range(20)), "utf-16")
    flags = "--method medusa --max-length 64 --batch-size 8 --depth 3 --draft-vocab-size 240 --steps 200000"
    arguments = ["train", target(), str(tmp_path / "out"), "--prompts", str(tmp_path / "p.txt"), *flags.split()]
    assert main([*arguments, "--minutes", "0.03"]) == 0
    assert 1.8 <= next(readings) < 1.9
    assert "untrained" not in caplog.text
    assert "held-out acceptance by depth" in capsys.readouterr().out
    tokenizer = Checkpoint(target()).tokenizer()
    held_out, learned = (
        "".join(tokenizer.decode(load_file(path)["tokens"].reshape(-1)) for path in (tmp_path / "out/data").glob(name))
        for name in ("held-out*", "shard-*")
    )
    assert [f"user: Question {i}?" in held_out for i in range(3)] == [True, True, False]
    assert [f"user: Question {i}?" in learned for i in range(3)] == [False, False, True]
    assert main(arguments[:3]) == 2
    assert "give a budget" in capsys.readouterr().err


def openings(path, room=48):
    return Openings(Checkpoint(target()).tokenizer(), 256, {1}, path, room)


def test_prompts_come_as_text_turns_or_messages_and_go_round_without_the_held_out(tmp_path):
    chat = [{"role": "system", "content": "s"}, {"role": "user", "content": "c"}, {"role": "assistant", "content": "x"}]
    records = [{"prompt": "a"}, {"turns": ["b", "x"]}, {"messages": chat}, {"text": "d" + "-" * 99 + "e"}]
    (tmp_path / "p").write_text("\n".join(map(json.dumps, records)))
    source, tokenizer = openings(tmp_path / "p"), Checkpoint(target()).tokenizer()
    texts = [tokenizer.decode(one.tokens) for one, _ in zip(source.starting_at(0), range(8), strict=False)]
    assert texts[:3] == ["<s>user: a\nbot:", "<s>user: b\nbot:", "<s>system: s\nuser: c\nbot:"]
    assert texts[3] == "<s>user: d" + "-" * 34 + "e\nbot:"
    assert texts[4:] == [*texts[1:4], texts[1]]
    assert tokenizer.decode(next(source.starting_at(6)).tokens) == texts[6]
    (tmp_path / "p").write_text('{"prompt": "one line"}')
    with pytest.raises(ValueError, match="has changed"):
        next(source.starting_at(1))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"prompt": "a"}\n{"messages": [{"content": "b"}]}', "line 2: a message is a dict"),
        ('{"prompt": "a"}\n\n{"prompt": "\\ud800"}', "line 3: .*not valid Unicode"),
        ('{"prompt": "one"}\n', "at least two"),
        ("\n \n", "holds no prompts"),
    ],
)
def test_a_bad_prompt_file_is_refused_at_once(content, message, tmp_path):
    (tmp_path / "p").write_text(content)
    with pytest.raises(ValueError, match=message):
        train(target(), tmp_path / "out", prompts=tmp_path / "p", steps=1, **SMALL)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "dflash"}, "method must be"),
        ({"minutes": float("nan")}, "minutes"),
        ({"step": 3}, "did you mean 'steps'"),
        ({"max_length": 1024}, "context of 512"),
        ({"draft_vocab_size": 257}, "exceeds"),
    ],
)
def test_a_bad_option_is_refused(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(target(), tmp_path, **SMALL | {"steps": 1} | options)


def test_a_model_is_never_overwritten_and_a_folder_has_one_run(tmp_path):
    shutil.copytree(target(), tmp_path / "model")
    with pytest.raises(ValueError, match="holds a model"):
        train(target(), tmp_path / "model", steps=1, **SMALL)
    with files.claimed(tmp_path / "busy/training"), pytest.raises(ValueError, match="another training run"):
        train(target(), tmp_path / "busy", steps=1, **SMALL)


@pytest.mark.parametrize(
    ("family", "method"),
    [("granitemoe", "eagle3"), ("gemma4_e", "eagle3"), ("muse_glimmer", "medusa"), ("qwen3_5", "eagle3")],
)
@pytest.mark.matrix
def test_a_drafter_learns_from_other_families_and_loads_as_it_was_trained(family, method, tmp_path):
    """Their attention is weakened, as in `target`."""
    folder = copy_of(with_tokenizer(tiny(family)), tmp_path / "target")
    tensors = load_file(f"{folder}/model.safetensors")
    last = "post_attention_layernorm" if family in ("gemma4_e", "muse_glimmer") else r"(o|out)_proj"
    offset = -1 if family == "muse_glimmer" else 0
    weakened = {name: value * 0.01 + offset for name, value in tensors.items() if re.search(last, name)}
    save_file(tensors | weakened, f"{folder}/model.safetensors", {"format": "pt"})
    trained = train(folder, tmp_path / "drafter", steps=100, **SMALL | {"method": method, "temperature": 0})
    llm = small_llm(folder, {"model": trained.folder, "num_speculative_tokens": 1}, max_model_len=LENGTH)
    prompts = [ids(12, seed) for seed in range(4)]
    assert generate(llm, prompts, greedy(30, ignore_eos=True)) == [reference_greedy(folder, p, 30) for p in prompts]
    assert min(trained.acceptance[0], llm.spec_stats().draft_acceptance_rate) > 0.25


def test_eagle3_starts_out_copying_what_followed_a_token_before():
    """The features here are those of a target that only embeds its tokens, and its head is not tied."""
    rng, config = np.random.default_rng(0), Checkpoint(tiny(hidden_size=384, num_attention_heads=6)).config()
    embedding, head = rng.normal(size=(2, 256, 384)).astype(np.float32)
    student = STUDENTS["eagle3"](config, 1, Backend("cpu", "reference"))
    seen = embedding[rng.integers(256, size=2000)]
    params = student.init(rng, Sample(np.ones(384, np.float32), np.tile(seen, 3), seen, embedding, head))

    text = np.tile(rng.permutation(256)[:32], 2)
    features, place = np.tile(embedding[np.roll(text, 1)], 3), np.arange(64)
    inputs = TrainingBatch(features[None], embedding[text][None], place[None], np.minimum(place - 1, 0)[None])
    guesses = (student.predict(params, inputs, thin=False)[0][0] @ head.T).argmax(1)
    assert np.mean(guesses[:31] == text[1:32]) < 0.1 < 0.7 < np.mean(guesses[32:63] == text[33:])


def test_the_target_is_also_given_tasks_that_come_with_a_text():
    tokenizer = Checkpoint(target()).tokenizer()
    source = Openings(tokenizer, 256, {1}, None, 384)
    tasks = [one for one in itertools.islice(source.starting_at(0), 60) if one.turn_lengths]
    leads = " ".join(tokenizer.decode(one.tokens) for one in tasks)
    assert len(tasks) == 30
    assert all(word in leads for word in ("English", "summary", "to answer"))
    teacher = Teacher(load_model(target()), (2,), range(128), 512, 0)  # Many tokens would end a turn.
    written = list(teacher.write(iter(tasks[:4]), 1, lambda _: False))
    for task in tasks[:4]:
        (own,) = (one for one in written if one.tokens[: len(task.tokens)].tolist() == task.tokens)
        least, most = task.turn_lengths
        assert least - 1 <= own.answer - len(task.handover) <= most


@pytest.mark.matrix
def test_a_recurrent_teacher_counts_its_states_in_the_memory_and_writes_the_targets_text():
    folder = tiny("qwen3_5")
    teacher, room = Teacher(load_model(folder), (2,), (), 32, 0), mock.Mock(bytes=200_000)
    with mock.patch.object(memory, "room", return_value=room):
        rows, _ = teacher._sizes()
        (written,) = teacher.write(iter([Opening(0, ids(9), 0)]), 0, lambda _: False)
    assert room.bytes / 2 < memory.bytes_of(teacher.model.make_cache(teacher._paging(rows))) <= room.bytes
    assert written.tokens[9:29].tolist() == reference_greedy(folder, ids(9), 20)

"""The calls that lm-eval, TRL and vLLM's examples make, in their shapes, without those packages."""

import json
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.support.helpers import (
    generate,
    greedy,
    ids,
    reference_greedy,
    reference_logits,
    reference_model,
    small_llm,
    tiny,
    with_tokenizer,
)

pytestmark = pytest.mark.usefixtures("as_vllm")

PROMPT = ids(9)


def reference_scores(folder, tokens, temperature=1.0):
    """transformers' logprob of each token but the first."""
    logprobs = torch.tensor(reference_logits(folder, tokens[:-1]) / temperature).log_softmax(-1)
    return logprobs[range(len(tokens) - 1), tokens[1:]].tolist()


def test_lm_evals_calls_give_transformers_loglikelihoods():
    from vllm import SamplingParams, TokensPrompt
    from vllm.renderers.hf import resolve_chat_template
    from vllm.tokenizers import get_tokenizer

    folder = with_tokenizer(tiny())
    unstated = dict.fromkeys(["revision", "tokenizer", "tokenizer_revision", "max_model_len", "quantization"])
    loading = {"tokenizer_mode": "auto", "trust_remote_code": False}
    llm = small_llm(folder, enable_lora=False, max_lora_rank=16, seed=1234, **unstated, **loading)
    tokenizer = get_tokenizer(folder, revision=None, **loading)
    keywords = {"chat_template": None, "tools": None, "model_config": llm.llm_engine.model_config}
    assert resolve_chat_template(tokenizer=tokenizer, **keywords) == llm.get_tokenizer().chat_template
    tokenizer.chat_template = None
    assert resolve_chat_template(tokenizer=tokenizer, **keywords) is None

    tokens = tokenizer("Bees make honey").input_ids
    assert get_tokenizer(folder, add_bos_token=False)("Bees make honey").input_ids == tokens[1:]
    params = SamplingParams(temperature=0, prompt_logprobs=1, max_tokens=1, detokenize=False)
    prompts = [TokensPrompt(prompt_token_ids=tokens)]
    (result,) = llm.generate(prompts, sampling_params=[params], use_tqdm=False, lora_request=None)
    scores = [entry[token].logprob for entry, token in zip(result.prompt_logprobs[1:], tokens[1:], strict=True)]
    assert scores == pytest.approx(reference_scores(folder, tokens), abs=1e-4)


def lent(tensors):
    """Yields each tensor as a sharded trainer does: its memory is spoilt once the next is asked for."""
    for name, tensor in tensors:
        gathered = tensor.detach().clone()
        yield name, gathered
        gathered.fill_(torch.nan)


def test_trls_rollouts_come_from_the_trainers_latest_weights():
    from vllm import SamplingParams

    colocated = {"model_impl": "vllm", "distributed_executor_backend": "external_launcher"}
    llm = small_llm(tiny(), enable_sleep_mode=True, logprobs_mode="processed_logprobs", **colocated)
    runner = llm.llm_engine.model_executor.driver_worker.model_runner
    params = SamplingParams(n=1, temperature=0.7, top_p=1.0, top_k=0, min_p=0.0, max_tokens=8, logprobs=0)

    def as_newer_releases(tensors):
        runner.reload_weights(weights_iterator=tensors, is_checkpoint_format=True)

    def as_older_releases(tensors):
        for name, tensor in tensors:
            runner.model.load_weights([(name, tensor)])

    for send, policy in [(as_newer_releases, tiny(seed=1)), (as_older_releases, tiny())]:
        llm.sleep(level=2)
        llm.wake_up(tags=["weights"])
        send(lent(reference_model(policy).named_parameters()))
        llm.reset_prefix_cache()
        llm.llm_engine.reset_encoder_cache()
        llm.wake_up(tags=["kv_cache"])
        (result,) = llm.generate([{"prompt_token_ids": PROMPT}], sampling_params=params, use_tqdm=False)
        (output,) = result.outputs
        scores = [entry[token].logprob for entry, token in zip(output.logprobs, output.token_ids, strict=True)]
        expected = reference_scores(policy, PROMPT + output.token_ids, 0.7)[len(PROMPT) - 1 :]
        assert scores == pytest.approx(expected, abs=1e-4)
    with pytest.raises(ValueError, match="is_checkpoint_format=False"):
        runner.reload_weights(weights_iterator=[], is_checkpoint_format=False)


def test_trl_may_send_experts_one_by_one():
    llm, policy = small_llm(tiny("qwen3_moe")), tiny("qwen3_moe", seed=1)
    tensors = load_file(f"{policy}/model.safetensors")
    assert "model.layers.0.mlp.experts.1.up_proj.weight" in tensors
    llm.llm_engine.model_executor.driver_worker.model_runner.reload_weights(lent(sorted(tensors.items())))
    assert generate(llm, [PROMPT], greedy(8)) == [reference_greedy(policy, PROMPT, 8)]


def test_trls_server_mode_is_refused_only_when_it_is_used():
    from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerSendWeightsArgs, NCCLWeightTransferEngine
    from vllm.utils.network_utils import get_ip

    for call in (get_ip, NCCLTrainerSendWeightsArgs, NCCLWeightTransferEngine.trainer_init):
        with pytest.raises(NotImplementedError, match="vllm_mode='colocate'"):
            call()


def samples(*flags):
    from vllm.benchmarks.datasets import add_dataset_parser, get_samples
    from vllm.tokenizers import get_tokenizer
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    add_dataset_parser(parser)
    found = get_samples(parser.parse_args(list(map(str, flags))), get_tokenizer(with_tokenizer(tiny())))
    assert {sample.multi_modal_data for sample in found} == {None}
    return [sample.prompt for sample in found]


def test_the_speculation_example_gets_its_prompts(tmp_path):
    rows = [{"turns": [text, "again"], "category": "qa" if text in "ab" else "math"} for text in "abcdef"]
    path = tmp_path / "questions.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    from_file = "--dataset-name", "spec_bench", "--dataset-path", path
    chats = samples(*from_file, "--num_prompts", 3, "--spec-bench-category", "qa", "--disable-shuffle")
    assert chats == [f"<s>user: {text}\nbot:" for text in "aba"]
    shuffled = samples(*from_file, "--no-oversample", "--skip-chat-template")
    assert shuffled != sorted(shuffled) == list("abcdef")

    with mock.patch("datasets.load_dataset", return_value=rows[:1]) as load:
        assert samples("--dataset-name", "hf", "--dataset-path", "a/b", "--num-prompts", 1) == chats[:1]
    load.assert_called_once_with("a/b", None, split="train")

    random = samples("--num-prompts", 2, "--random-input-len", 40)
    assert len(np.unique(random)) == 2
    assert all(20 <= len(text) <= 40 for text in random)

    with pytest.raises(ValueError, match="needs a --dataset-path"):
        samples("--dataset-name", "custom")
    with pytest.raises(ValueError, match="no prompt of the category 'code'"):
        samples(*from_file, "--spec-bench-category", "code")

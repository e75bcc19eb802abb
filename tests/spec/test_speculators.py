"""Checkpoints that the `speculators` package writes, against its own logits. `make test` installs it."""

from unittest import mock

import numpy as np
import pytest
import torch
import transformers

from tests.support.drafts import run_checking_drafts
from tests.support.heads import Target
from tests.support.helpers import draft, greedy, ids, small_llm, tiny

speculators = pytest.importorskip("speculators")

LAYERS = [1, 2, 4]


def written(method, folder, family, target, layer_fields, **fields):
    from speculators.proposals.greedy import GreedyTokenProposalConfig

    kind = speculators.SpeculatorModel.registry[method]
    layers = transformers.AutoConfig.for_model(**target.layer_config(family, 2, **layer_fields))
    layers._attn_implementation = "eager"
    common = speculators.SpeculatorsConfig(
        algorithm=method,
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=3)],
        default_proposal_method="greedy",
        verifier=speculators.VerifierConfig.from_pretrained(target.folder),
    )
    size = len(target.some_ids)
    model = kind(
        kind.config_class(transformer_layer_config=layers, draft_vocab_size=size, speculators_config=common, **fields)
    )
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        weight.data = 0.15 * torch.randn_like(weight) + (weight.ndim == 1 and "norm" in name)
    model.embed_tokens.weight.data = torch.tensor(target.embedding)
    model.d2t, model.t2d = (torch.tensor(target.vocabulary_tensors()[name]) for name in ("d2t", "t2d"))
    model.save_pretrained(folder)
    return model.eval()


def check(folder, target, reference, depth=3):
    llm = small_llm(target.folder, draft(folder, depth, num_tree_nodes=7), max_model_len=64)
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        run_checking_drafts(llm, reference, [ids(35, vocab=8), ids(3, vocab=8)], greedy(16))
        assert run_checking_drafts(llm, reference, [ids(35, vocab=8)], greedy(4))[0].num_cached_tokens == 32
    assert llm.spec_stats().num_drafts > 10  # each was compared with the reference


def padded_features(target, text, length):
    features = target.features(text, LAYERS)
    return torch.tensor(np.pad(features, ((0, length - len(features)), (0, 0))), dtype=torch.float32)[None]


@pytest.mark.parametrize(
    ("flags", "layer_fields"),
    [
        ([], {}),
        (["norm_before_residual", "norm_before_fc"], {}),
        (["fc_norm", "norm_output"], {}),
        ([], {"layer_types": ["sliding_attention"] * 2, "sliding_window": 9}),
    ],
    ids=str,
)
@pytest.mark.matrix
def test_eagle3(flags, layer_fields, tmp_path):
    target, logits = Target(tiny(vocab_size=8, num_hidden_layers=5)), []
    model = written(
        "eagle3",
        tmp_path,
        "llama",
        target,
        layer_fields,
        eagle_aux_hidden_state_layer_ids=LAYERS,
        **dict.fromkeys(flags, True),
    )
    model.lm_head.register_forward_hook(lambda _, inputs, output: logits.append(output))

    def reference(text, path):
        tokens = torch.tensor([text[1:] + path])
        model(padded_features(target, text, tokens.shape[1]), tokens, torch.zeros_like(tokens), ttt_steps=len(path) + 1)
        return target.spread(logits[-1][0, len(text) - 2].numpy())

    # In training, `speculators` leaves the window where it was at a draft's first token. sdjax moves it on.
    check(tmp_path, target, reference, depth=1 if layer_fields else 3)


@pytest.mark.matrix
def test_eagle3_with_a_partial_rope(tmp_path):
    """The rope is as `speculators` trains with it when told to keep Qwen3.5's, and as vLLM runs it."""
    from speculators.models.eagle3 import rotary_partial

    target, logits = Target(tiny(vocab_size=8, num_hidden_layers=5)), []
    rope = {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.25, "mrope_section": [1, 1, 0]}
    fields = {"rope_theta": 50.0, "rope_parameters": rope}
    model = written("eagle3", tmp_path, "llama", target, fields, eagle_aux_hidden_state_layer_ids=LAYERS)
    model.rotary_emb.inv_freq = 50.0 ** -torch.tensor([0, 0.5])
    model.lm_head.register_forward_hook(lambda _, inputs, output: logits.append(output))

    def reference(text, path):
        tokens = torch.tensor([text[1:] + path])
        model(padded_features(target, text, tokens.shape[1]), tokens, torch.zeros_like(tokens), ttt_steps=len(path) + 1)
        return target.spread(logits[-1][0, len(text) - 2].numpy())

    turn = rotary_partial.partial_neox_apply_rotary_pos_emb
    with mock.patch("transformers.models.llama.modeling_llama.apply_rotary_pos_emb", turn):
        check(tmp_path, target, reference)


@pytest.mark.matrix
def test_dflash(tmp_path):
    """With full attention: in training, `speculators` starts a window at the block, and sdjax at each token."""
    target, block = Target(tiny(vocab_size=8, num_hidden_layers=5)), 5
    fields = {"aux_hidden_state_layer_ids": LAYERS, "block_size": block, "mask_token_id": 3}
    model = written("dflash", tmp_path, "qwen3", target, {}, **fields)

    def reference(text, path):
        tokens = torch.tensor([text + [0] * block])
        features, anchor = (
            padded_features(target, text, tokens.shape[1]),
            torch.arange(tokens.shape[1])[None] == len(text) - 1,
        )
        outputs = model._backbone_forward(features, tokens, anchor, features[..., :64], 0 * tokens, max_anchors=1)
        return target.spread(outputs[1][0, 1 + len(path)].numpy())

    check(tmp_path, target, reference)


@pytest.mark.parametrize(("kind", "from_anchor"), [("vanilla", True), ("rnn", False)])
@pytest.mark.matrix_except("rnn-False")
def test_dspark(kind, from_anchor, tmp_path):
    target, block = Target(tiny(vocab_size=8, num_hidden_layers=5)), 4
    fields = {"aux_hidden_state_layer_ids": LAYERS, "block_size": block, "mask_token_id": 3}
    fields |= {"markov_rank": 12, "markov_head_type": kind, "sample_from_anchor": from_anchor}
    model = written("dspark", tmp_path, "qwen3", target, {}, **fields)
    scored = []

    def reference(text, path):
        tokens = torch.tensor([text + path + [0] * (block - len(path))])
        features = padded_features(target, text, tokens.shape[1])
        anchor = torch.arange(tokens.shape[1])[None] == len(text) - 1
        with mock.patch("speculators.models.dspark.core.compute_metrics", lambda *args, **_: (scored.append(args), 0)):
            model(features, tokens, anchor, features[..., :64], 0 * tokens, max_anchors=1)
        return target.spread(scored.pop()[0][0, len(path) + (not from_anchor)].numpy())

    check(tmp_path, target, reference)


def test_dflash2(tmp_path):
    target, block = Target(tiny(vocab_size=8, num_hidden_layers=5)), 5
    target.some_ids = np.arange(8)
    fields = {"aux_hidden_state_layer_ids": LAYERS, "block_size": block, "mask_token_id": 3}
    fields |= {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": 12, "selector_top_k": 5}
    model = written("dflash2", tmp_path, "qwen3", target, {}, **fields)
    model.lm_head.weight.data = torch.tensor(target.head)  # With the whole vocabulary, it saves none of its own.

    def reference(text, path):
        tokens = torch.tensor([text + [0] * block])
        features = padded_features(target, text, tokens.shape[1])
        anchor = torch.arange(tokens.shape[1])[None] == len(text) - 1
        outputs = model._backbone_forward(features, tokens, anchor, features[..., :64], 0 * tokens, max_anchors=1)
        hidden, logits = (output[0, 1 + len(path)] for output in outputs[:2])
        candidates, scores = model.candidate_selector.select(logits, hidden, torch.tensor((text + path)[-1]))
        return torch.full((8,), -torch.inf).scatter(0, candidates, scores).numpy()

    check(tmp_path, target, reference)

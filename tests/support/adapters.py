"""Random LoRA adapters that PEFT saves, and its own logits under them."""

import copy
import functools
import json
import tempfile

import peft
import torch

from tests.support.helpers import FOLDER, reference_model


def adapter(base, seed=0, **config):
    """Returns an adapter's folder. By default it has rank 4, on every linear layer."""
    return _adapted(base, seed, json.dumps(config, sort_keys=True))[0]


def peft_logits(base, folder, tokens):
    """Returns the logits for each token but the first. With no folder they are the base's."""
    model = _MODELS[folder] if folder else reference_model(base)
    with torch.no_grad():
        return model(input_ids=torch.tensor([tokens])).logits[0, :-1]


def peft_logprobs(base, folder, tokens):
    """Returns the logprob of each token but the first."""
    scores = peft_logits(base, folder, tokens).log_softmax(-1)
    return scores.gather(1, torch.tensor(tokens[1:])[:, None])[:, 0].tolist()


_MODELS = {}


@functools.cache
def _adapted(base, seed, config):
    model = copy.deepcopy(reference_model(base))
    linear = [name for name, one in model.named_modules() if type(one) is torch.nn.Linear and name != "lm_head"]
    fields = {"r": 4, "lora_alpha": 8, "target_modules": linear} | json.loads(config)
    model = peft.get_peft_model(model, peft.LoraConfig(**fields)).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.data = 0.1 * torch.randn(weight.shape, generator=generator)
    folder = tempfile.mkdtemp(dir=FOLDER.name)
    model.save_pretrained(folder)
    _MODELS[folder] = model
    return folder, model

"""The drafters that have been published for well-known targets."""

import dataclasses
import logging
import os
import re

from sdjax.config import Name, Options

logger = logging.getLogger(__name__)

# A target that has an MTP head needs no entry, since "auto" finds that in its checkpoint.
PUBLISHED_DRAFTERS = {
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "meta-llama/Meta-Llama-3-8B-Instruct": "yuhuili/EAGLE-LLaMA3-Instruct-8B",
    "meta-llama/Llama-3.1-8B-Instruct": "RedHatAI/Llama-3.1-8B-Instruct-speculator.eagle3",
    "Qwen/Qwen3-4B": "z-lab/Qwen3-4B-DFlash-b16",
    "Qwen/Qwen3-8B": "RedHatAI/Qwen3-8B-speculator.eagle3",
    "google/gemma-4-E4B-it": "google/gemma-4-E4B-it-assistant",
    "google/gemma-4-31B-it": "google/gemma-4-31B-it-assistant",
    "meta-models/Muse-Glimmer-30B": "meta-models/Muse-Glimmer-30B-assistant",
    "openai/gpt-oss-20b": "RedHatAI/gpt-oss-20b-speculator.eagle3",
}

# What may follow a model's name in that of a quantised copy. Any other suffix may be a different model's.
_FORMATS = r"gguf|awq|gptq|int[48]|fp8|nvfp4|mxfp4|b?f16|dynamic|quantized|w\d+a\d+|ud|i?q\d\w*"
_QUANTISED = re.compile(rf"([-.:]({_FORMATS}))+$")


def published_drafter(target: Name) -> str | None:
    """Returns the drafter for a target's hub id, or for a folder, file or quantised copy that is named after it."""
    drafters = {_bare_name(name): drafter for name, drafter in PUBLISHED_DRAFTERS.items()}
    return drafters.get(_bare_name(target))


def with_published_drafter(options: Options) -> Options:
    """Returns the options with the published drafter for the model "auto". The method "auto" alone only names it."""
    given = options.speculative_config
    if given is None or not given.is_auto or given.proposer is not None:
        return options
    drafter = published_drafter(options.model)
    if given.model is None and drafter:
        logger.info('%s can draft for this target; to fetch it, give speculative_config the model "auto"', drafter)
    if given.model != "auto":
        return options
    if drafter:
        logger.info("%s drafts for the target", drafter)
    else:
        logger.warning('No published drafter is known for %s, so "auto" runs without one', options.model)
    return dataclasses.replace(options, speculative_config=dataclasses.replace(given, model=drafter))


def _bare_name(model: Name) -> str:
    """Returns a model's name in lower case, without its owner and its format."""
    path = os.fspath(model).lower().rstrip("/")
    in_hub_cache = re.search(r"/models--[^/]+?--([^/]+)/snapshots/", path)
    name = in_hub_cache[1] if in_hub_cache else os.path.basename(path)
    return _QUANTISED.sub("", name).removeprefix("meta-")

"""What PEFT's files mean: the names of their tensors, and the fields of their config. Errors speak of "it"."""

import math
import re
from collections.abc import Mapping
from typing import Any

from sdjax._utils.checks import check_float, check_int

CONFIG_FILE, TENSOR_FILE = "adapter_config.json", "adapter_model.safetensors"
FACTOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<half>[AB])(?:\.default)?\.weight")
# Beside an adapter of lm_head, PEFT saves the base's own head and embedding.
BASE_COPY = re.compile(r"(?:base_model\.model\.)?(?P<module>.*(?:lm_head|embed_tokens))(?:\.base_layer)?\.weight")
# With any of these, PEFT computes something else than the base's product plus a scaled B A x.
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "modules_to_save", "target_parameters"),
    *("trainable_token_indices", "layer_replication", "alora_invocation_tokens", "arrow_config"),
)
# Other starts, such as PiSSA, rewrite the base.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


def tensor_name(module: str, half: str) -> str:
    """Returns the name of a module's factor "A" or "B"."""
    return f"base_model.model.{module}.lora_{half}.weight"


def check_is_plain(config: Mapping[str, Any]) -> None:
    """Refuses every variant of LoRA that is not the base's product plus a scaled B A x."""
    if config.get("peft_type", "LORA") != "LORA":
        raise ValueError(f"its peft_type is {config['peft_type']!r}, and only 'LORA' is supported")
    for name in _VARIANTS:
        if config.get(name):
            raise ValueError(f"its {name} is not supported; merge the adapter into its base")
    if (start := config.get("init_lora_weights")) not in _PLAIN_STARTS:
        raise ValueError(
            f"its init_lora_weights={start!r} may have changed the base; have PEFT convert it to a plain LoRA"
        )


def scale_of(module: str, rank: int, config: Mapping[str, Any]) -> float:
    """Returns what a module's B A is multiplied by. Raises if the config states another rank."""
    stated_rank = check_int("its r", _setting(config, module, "rank_pattern", config.get("r", rank)))
    if stated_rank != rank:
        raise ValueError(f"its {module} has rank {rank}, but its config says r={stated_rank}")
    alpha = _setting(config, module, "alpha_pattern", config.get("lora_alpha", rank))
    return check_float("its lora_alpha", alpha, -math.inf) / (rank**0.5 if config.get("use_rslora") else rank)


def _setting(config: Mapping[str, Any], module: str, name: str, default: Any) -> Any:
    """Returns a module's value in `rank_pattern` or `alpha_pattern`, whose keys are regexes for the end of its name."""
    patterns = config.get(name) or {}
    try:
        return next((value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module)), default)
    except (AttributeError, re.error) as error:
        raise ValueError(f"its {name} must map regular expressions to numbers: {error}") from error

"""Makes, saves and loads an adapter that is trained in JAX."""

import json
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from sdjax._utils.checks import check_float, check_int
from sdjax._utils.files import replacing
from sdjax.lora.adapter import Adapter, Factors, Target
from sdjax.lora.peft_format import BASE_COPY, CONFIG_FILE, FACTOR, TENSOR_FILE, check_is_plain

logger = logging.getLogger(__name__)

jax.tree_util.register_dataclass(Adapter, data_fields=["factors"], meta_fields=["settings"])


@runtime_checkable
class Adaptable(Protocol):
    """What `init` needs of a `Decoder`."""

    @property
    def name(self) -> str | None: ...

    def lora_targets(self) -> list[Target]: ...


def init(
    model: Adaptable, rank: int, targets: str | Sequence[str] = "all-linear", alpha: float | None = None, seed: int = 0
) -> Adapter:
    """Returns a new adapter in float32, under which the model is still unchanged.

        adapter = sdjax.lora.init(model, rank=8, targets=["q_proj", "v_proj"])

    Args:
        model: The base, from `load_model`.
        rank: The rank of each layer's update.
        targets: As PEFT's `target_modules`: a list of the ends of layers' names, or a regex for whole names.
            "all-linear" is every linear layer but `lm_head` and the routers of experts, and may stand in the list too.
        alpha: The update is scaled by alpha / rank. By default it is the rank.
        seed: It decides each `a`, which is drawn as PEFT draws it. Each `b` is zero.
    """
    if not isinstance(model, Adaptable):
        raise ValueError(f"model must come from sdjax.models.load_model, not be a {type(model).__name__}")
    rank = check_int("rank", rank, 1)
    alpha = rank if alpha is None else check_float("alpha", alpha, 0)
    random = np.random.default_rng(check_int("seed", seed, 0))
    factors = {}
    for target in _chosen(model.lora_targets(), targets):
        bound = target.inputs**-0.5
        a = random.uniform(-bound, bound, (rank, target.inputs)).astype(np.float32)
        factors[target.name] = Factors(a, np.zeros((target.outputs, rank), np.float32))
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model.name,
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": sorted(factors),
    }
    return _on_device(factors, config)


def save(adapter: Adapter, folder: str | os.PathLike[str]) -> None:
    """Writes the two files that PEFT, vLLM, `LoRARequest` and `load` read. Each is replaced whole."""
    if not isinstance(adapter, Adapter):
        raise ValueError(f"adapter must come from sdjax.lora.init or load, not be a {type(adapter).__name__}")
    tensors = {name: np.ascontiguousarray(matrix) for name, matrix in adapter.tensors().items()}
    folder = Path(folder).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / CONFIG_FILE) as config_file, replacing(folder / TENSOR_FILE) as tensor_file:
            config_file.write_text(json.dumps(adapter.peft_config, indent=2) + "\n")
            safetensors.numpy.save_file(tensors, tensor_file, metadata={"format": "pt"})
    except (OSError, SafetensorError) as error:
        raise ValueError(f"cannot save the adapter in {folder}: {error}") from error


def load(folder: str | os.PathLike[str]) -> Adapter:
    """Returns the adapter in a folder that `save` or PEFT has written, in float32, to go on training it."""
    folder = Path(folder).expanduser()
    try:
        config = json.loads((folder / CONFIG_FILE).read_text())
        if not isinstance(config, dict):
            raise ValueError(f"its {CONFIG_FILE} holds no object")
        check_is_plain(config)
        adapter = _on_device(_factors_in(safetensors.numpy.load_file(folder / TENSOR_FILE)), config)
        adapter.scales()  # This checks the ranks against the config.
    except (OSError, ValueError, SafetensorError) as error:
        raise ValueError(f"cannot load the adapter in {folder}: {error}") from error
    return adapter


def _chosen(available: list[Target], targets: Any) -> list[Target]:
    """Returns the layers that `targets` names. Raises if any of its entries names none."""
    is_regex = isinstance(targets, str) and targets != "all-linear"
    entries = [targets] if isinstance(targets, str) else targets
    if not isinstance(entries, list | tuple | set) or not entries or not all(isinstance(one, str) for one in entries):
        raise ValueError(f"targets must be a list of names, a regex or 'all-linear', not {targets!r}")

    def matches(entry: str, target: Target) -> bool:
        if entry == "all-linear":
            return target.is_usual
        try:
            return bool(re.fullmatch(entry, target.name)) if is_regex else f".{target.name}".endswith(f".{entry}")
        except re.error as error:
            raise ValueError(f"targets={entry!r} is no regular expression: {error}") from error

    for entry in entries:
        if not any(matches(entry, target) for target in available):
            ends = ", ".join(sorted({target.name.rpartition(".")[2] for target in available}))
            hint = "; a string is a regex for whole names, so put these in a list" if is_regex else ""
            raise ValueError(f"the target {entry!r} names no layer that can be adapted; the model has {ends}{hint}")
    return [target for target in available if any(matches(entry, target) for entry in entries)]


def _factors_in(tensors: dict[str, np.ndarray]) -> dict[str, Factors]:
    halves: dict[str, dict[str, np.ndarray]] = {}
    for name, tensor in tensors.items():
        if found := FACTOR.fullmatch(name):
            halves.setdefault(found["module"], {})[found["half"]] = tensor.astype(np.float32)
        elif BASE_COPY.fullmatch(name):  # PEFT saves one beside an adapter of the head, whether or not it has changed.
            logger.warning(
                "The adapter's copy of %s is left out, and `save` will not write it; the model's own is used", name
            )
        else:
            raise ValueError(f"its tensor {name} is no lora_A or lora_B of a linear layer")
    if not halves:
        raise ValueError("it adapts no layer")
    for module, pair in halves.items():
        if len(pair) < 2:
            raise ValueError(f"its {module} has lora_{min(pair)} alone")
    return {module: Factors(pair["A"], pair["B"]) for module, pair in halves.items()}


def _on_device(factors: dict[str, Factors], config: dict[str, Any]) -> Adapter:
    return Adapter(jax.tree.map(jnp.asarray, factors), json.dumps(config, sort_keys=True))

"""What makes two commands one run: the model, and the settings that decide the text beyond rounding.

Drafters, sizes and the dtype are not among them, so a run can be resumed on another machine, or in a wider type.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from sdjax.config import Options, speculative_keys
from sdjax.models import Checkpoint
from sdjax.models.loading.fingerprints import fingerprint
from sdjax.text.conversations import read_template

Run = dict[str, Any]

_DECIDING = (
    *("hf_overrides", "quantization", "kv_cache_dtype", "generation_config", "override_generation_config", "seed"),
    *("tokenizer_revision", "skip_tokenizer_init", "tool_call_parser", "reasoning_parser", "logprobs_mode"),
    *("structured_outputs_config", "mm_processor_kwargs"),
)
_LONGEST = 120  # A value of more characters is stored as its digest.


def describe_run(
    model: str, engine: Mapping[str, Any], own: Mapping[str, Any], adapters: Mapping[str, Any] = {}
) -> Run:
    """Returns the description of a run that each of its results holds.

    `engine` has the keywords of `LLM`, `own` the command's settings, and `adapters` a folder for each name.
    """
    checkpoint = Checkpoint(
        model, engine.get("revision"), token=engine.get("hf_token"), download_dir=engine.get("download_dir")
    )
    speculative = speculative_keys(engine)
    settings = {
        "model": checkpoint.fingerprint(),
        "tokenizer": engine.get("tokenizer"),
        "chat_template": read_template(engine.get("chat_template")),
        "load_format": "dummy" if engine.get("load_format") == "dummy" else None,
        "lora_modules": {name: _adapter_fingerprint(checkpoint.beside(folder)) for name, folder in adapters.items()},
        **{name: engine[name] for name in _DECIDING if engine.get(name) not in (None, getattr(Options, name))},
        **own,
    }
    if speculative and speculative.get("rejection_sample_method") not in (None, "coupled"):
        settings["speculative_config"] = speculative  # Under any other rule the drafter decides a seed's text.
    return {
        name: _shortened(value) for name, value in settings.items() if value is not False and value not in (None, {})
    }


def check_same_run(place: str, earlier: Any, now: Run) -> None:
    """Raises if the result at `place` describes another run than this one, and names the first difference."""
    earlier = earlier if isinstance(earlier, dict) else {}
    for name in dict.fromkeys([*now, *earlier]):
        if earlier.get(name) != now.get(name):
            raise ValueError(
                f"{place}: this result was made with {name}={earlier.get(name)!r}, not {now.get(name)!r}; "
                "--resume needs the same model and settings, so give those, or name another --output"
            )


def _adapter_fingerprint(adapter: Checkpoint) -> str:
    return fingerprint(adapter.adapter_files()[1:])


def _shortened(value: Any) -> Any:
    """Returns a value as JSON would read it back, or its digest if it is long."""
    text = json.dumps(value, sort_keys=True)
    return json.loads(text) if len(text) <= _LONGEST else f"sha256:{hashlib.sha256(text.encode()).hexdigest()[:16]}"

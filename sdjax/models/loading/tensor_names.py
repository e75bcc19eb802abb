"""The names that training tools and other versions of transformers give a checkpoint's tensors."""

import re

_TOWERS = "visual|vision_tower|audio_tower|multi_modal_projector|embed_vision|embed_audio"
# Each pattern is replaced in turn.
_RULES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        # These wrap any module: torch.compile, activation checkpointing, FSDP and PEFT.
        (r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|base_layer)\.", ""),
        # These wrap a whole model: DDP and DeepSpeed, Lightning, and PEFT.
        (r"^((module|_forward_module|base_model\.model)\.)+", ""),
        # transformers has had the parts of a multimodal model in either order, and has saved some prefixes twice.
        (r"^(model\.)?(language_model\.)+(model\.)*", "model.language_model."),
        (r"^model\.language_model\.(?=(lm_head|mtp)\.)", ""),
        (rf"^(model\.language_model\.)?(?=({_TOWERS})\.)", "model."),
        (r"(?<=\.experts\.)(gate_up_proj|down_proj)\.weight$", r"\1"),
    )
]
_IN_BODY = ("embed_tokens", "layers.", "norm.", "per_layer_")
_BUFFERS = ("inv_freq", ".cos_cached", ".sin_cached", ".causal_mask", "._extra_state")


def usual_name(name: str) -> str:
    """Returns the name that today's transformers gives the tensor."""
    for pattern, replacement in _RULES:
        name = pattern.sub(replacement, name)
    return name


def with_body_prefix(name: str) -> str:
    """Returns the name in a whole language model, for a tensor of one that was saved without its head."""
    return f"model.{name}" if name.startswith(_IN_BODY) else name


def is_buffer(name: str) -> bool:
    """Returns whether the tensor holds nothing that was learned, though some versions and tools save it."""
    return name.endswith(_BUFFERS)

"""What Ollama's own converter writes differently from llama.cpp's. Each function returns llama.cpp's form."""

from typing import Any


def usual_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    usual = dict(metadata)
    for architecture in ("qwen35", "qwen35moe"):
        key = f"{architecture}.attention.head_count_kv"
        counts = metadata.get(key)
        if isinstance(counts, list) and len(heads := set(counts) - {0}) == 1:  # A recurrent layer has none.
            usual[key] = heads.pop()
            usual[f"{architecture}.attention.recurrent_layers"] = [count == 0 for count in counts]
    if metadata.get("tokenizer.ggml.pre") == "gemma4" and "tokenizer.ggml.merges" in metadata:
        usual["tokenizer.ggml.model"] = "gemma4"
    return usual


def usual_tensor_name(name: str) -> str:
    return f"{name}.bias" if name.endswith(".ssm_dt") else name

"""The drafters that are stored as GGUF files, and the checkpoints from which llama.cpp's own converter wrote them.

`python -m tests.gguf_files.drafters [NAME ...]` stores them again, with the packages that record.py needs.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.gguf_files import STORED
from tests.support.assistants import gemma_assistant, gemma_dspark, small_vocabulary
from tests.support.heads import Random, head
from tests.support.helpers import FOLDER, copy_of, tiny

NAMES = ("eagle3", "dflash2", "dspark", "dspark_gemma4", "mtp_gemma4")


def file_of(name):
    return STORED / "drafters" / f"{name}.gguf"


def original(name):
    """Returns the folders of a drafter's target and of its checkpoint."""
    folder = tempfile.mkdtemp(dir=FOLDER.name)
    if name.endswith("gemma4"):
        target = small_vocabulary("gemma4")
        if name == "mtp_gemma4":
            return target, gemma_assistant("gemma4", 8)
        return target, copy_of(gemma_dspark()[0], folder, final_logit_softcapping=None)  # The converter refuses a cap.
    target = tiny(vocab_size=8, num_hidden_layers=5)
    if name == "eagle3":
        return target, copy_of(head(name, "speculators", target).folder, folder, architectures=["Eagle3Speculator"])
    if name == "dspark":
        return target, head(name, "speculators", target).folder

    own = {"target_layer_ids": [0, 1], "mask_token_id": 3, "output_multiplier": 0.5, "final_logit_softcapping": 4.0}
    own |= {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 32, "selector_top_k": 5}
    fields = {"architectures": ["DFlash2DraftModel"], "dflash_config": own, "partial_rotary_factor": 0.5}
    fields |= {"use_sliding_window": True, "sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
    copy_of(head("dflash", "authors", target).folder, folder, **fields)
    more = Random()
    for module in (f"layers.{index}.{part}_conv" for index in range(2) for part in ("attention", "mlp")):
        more(f"{module}.base_kernel", 2, 2, 64)
        more(f"{module}.kernel_projection.weight", 16, 64)
    more("candidate_selector.predecessor_codebook", 8, 32)
    more("candidate_selector.hidden_projection.weight", 32, 64)
    more("candidate_selector.successor_codebook", 8, 32)
    save_file(load_file(f"{folder}/model.safetensors") | more, f"{folder}/model.safetensors")
    return target, folder


def record(name):
    import gguf
    from conversion import get_model_class

    target, folder = original(name)
    folder = Path(copy_of(folder, tempfile.mkdtemp(dir=FOLDER.name)))
    fields = json.loads((folder / "config.json").read_text())
    # Gemma's converter cuts the embedding to the size of the tokenizer.
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": np.arange(8).tolist()}, "added_tokens": []}))
    converter = get_model_class(fields["architectures"][0])
    # The targets have no tokenizer. The mask's id is all that a drafter adds to it.
    converter.set_vocab = lambda self: "mtp" in name or name == "eagle3" or self.gguf_writer.add_mask_token_id(3)
    options = {"model_name": name, "target_model_dir": Path(target)}
    if name == "dspark_gemma4":  # The converter needs keys that transformers' config object has renamed.
        options["hparams"] = fields
    converter(folder, gguf.LlamaFileType.MOSTLY_BF16, file_of(name), **options).write()


if __name__ == "__main__":
    file_of("any").parent.mkdir(exist_ok=True)
    for one in sys.argv[1:] or NAMES:
        record(one)

"""Saves the float32 logits of a model in Transformers. Runs in an environment without JAX.

python transformers_logits.py NAME_OR_FOLDER TEXT OUT.npz
"""

import sys

import numpy as np
import torch
import transformers

if __name__ == "__main__":
    source, text, out = sys.argv[1:]
    transformers.logging.disable_progress_bar()
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, use_safetensors=True, output_loading_info=True
    )
    if problems := {kind: found for kind, found in loading.items() if found}:
        sys.exit(f"{source} does not load cleanly: {problems}")
    tokens = transformers.AutoTokenizer.from_pretrained(source)(text, return_tensors="pt").input_ids
    with torch.no_grad():
        np.savez(out, tokens=tokens.numpy(), logits=model(tokens).logits.numpy())

"""Saves the float32 logits of a model in Transformers. Runs in an environment without JAX.

python transformers_logits.py NAME_OR_FOLDER TEXT OUT.npz [--adapter FOLDER [--create SETTINGS]]
"""

import argparse
import json
import sys
import warnings

import numpy as np
import peft
import torch
import transformers


def load(source):
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, use_safetensors=True, output_loading_info=True
    )
    problems = {kind: found for kind, found in loading.items() if found}
    if problems:
        sys.exit(f"{source} does not load cleanly: {problems}")
    return model


def with_adapter(model, folder):
    with warnings.catch_warnings():
        # PEFT only warns of a missing key, or of a wrong fan_in_fan_out.
        warnings.simplefilter("error", UserWarning)
        return peft.PeftModel.from_pretrained(model, folder)


def by_its_own_config(folder):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return peft.AutoPeftModel.from_pretrained(folder, dtype=torch.float32)


def with_new_adapter(model, folder, settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", **settings)
    adapted = peft.get_peft_model(model, config)
    for name, parameter in adapted.named_parameters():
        if ".lora_B." in name:  # It starts at zero, which would change nothing.
            torch.nn.init.normal_(parameter, std=0.05)
    adapted.save_pretrained(folder)
    return adapted


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("source", "text", "out"):
        parser.add_argument(name)
    parser.add_argument("--adapter", help="the folder of a PEFT adapter")
    parser.add_argument("--create", type=json.loads, help="write that adapter, from a LoraConfig")
    parser.add_argument("--auto", action="store_true", help="load it with AutoPeftModel")
    args = parser.parse_args()

    transformers.logging.disable_progress_bar()
    if args.auto:
        model = by_its_own_config(args.adapter)
    elif args.create:
        model = with_new_adapter(load(args.source), args.adapter, args.create)
    elif args.adapter:
        model = with_adapter(load(args.source), args.adapter)
    else:
        model = load(args.source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.source)
    tokens = tokenizer(args.text, return_tensors="pt").input_ids
    with torch.no_grad():
        np.savez(args.out, tokens=tokens.numpy(), logits=model.eval()(tokens).logits.numpy())

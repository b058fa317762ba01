"""Published weights: mappings, safetensors, PEFT, FP8 and exports."""

from schemagen import Frozen, Lora, Options, OptState, Params, Schema, Step
from schemas.gpt2 import HF

ATTN = "model/blocks/{l}/attn/{p}"
ADAPTERS = Lora(ATTN + "/kernel", a=ATTN + "/lora/lora_a", b=ATTN + "/lora/lora_b")


class Gpt2Lora(Schema):
    """A fine-tune of distilbert/distilgpt2. A step holds the adapters, and the base's checksums."""

    options = Options(factory="examples.finetune:make_state", mappings={"hf": [*HF, ADAPTERS]})

    adapters: Params = Params("nnx.LoRAParam", under="model")
    base: Frozen = Frozen("nnx.Param", under="model")
    opt_state: OptState = OptState(under="optimizer/opt_state")
    step: Step = Step(under="optimizer/step")

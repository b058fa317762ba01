from schemagen import Options, Params, Schema, Tensor

LAYER, ATTN = "model.layers.{l}", "model/blocks/attn"
NORMS = {"input": "attn_norm", "post_attention": "mlp_norm"}

# No path has an {l}, so the layers are stacked.
HF = [
    Tensor("model.embed_tokens.weight", "model/embed/embedding"),
    Tensor(LAYER + ".{n}_layernorm.weight", "model/blocks/{n}/scale", "d -> l d", n=NORMS),
    Tensor(
        LAYER + ".self_attn.{p}_proj.weight",
        ATTN + "/{p}/kernel",
        "(heads two half) d -> l d heads (half two)",  # Rotary pairs: from halves to neighbours.
        p={"q": "query", "k": "key"},
        two=2,
    ),
    Tensor(LAYER + ".self_attn.v_proj.weight", ATTN + "/value/kernel", "(h k) d -> l d h k"),
    Tensor(LAYER + ".self_attn.o_proj.weight", ATTN + "/out/kernel", "d (h k) -> l h k d"),
    Tensor(LAYER + ".mlp.{p}_proj.weight", "model/blocks/mlp/{p}/kernel", "o i -> l i o"),
    Tensor("model.norm.weight", "model/norm/scale"),
]


class Llama(Schema):
    """The weights of HuggingFaceTB/SmolLM2-135M-Instruct, in scanned layers."""

    options = Options(factory="examples.published.llama:make_state", mappings={"hf": HF})

    params: Params = Params("nnx.Param", under="model")

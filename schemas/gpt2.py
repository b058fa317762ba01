from schemagen import Options, Params, Schema, Skip, Tensor

H, BLOCK = "transformer.h.{l}", "model/blocks/{l}"
QKV = ["query", "key", "value"]
LINEAR, NORM = {"weight": "kernel", "bias": "bias"}, {"weight": "scale", "bias": "bias"}

# GPT-2 stores its kernels as (in, out), so none is transposed.
HF = [
    Tensor("transformer.wte.weight", "model/embed/embedding"),
    Tensor("transformer.wpe.weight", "model/positions/embedding"),
    Tensor(H + ".ln_{n}.{w}", BLOCK + "/{n}/{w}", n={"1": "attn_norm", "2": "mlp_norm"}, w=NORM),
    Tensor(H + ".attn.c_attn.weight", BLOCK + "/attn/{p}/kernel", "i (p o) -> i o", p=QKV),
    Tensor(H + ".attn.c_attn.bias", BLOCK + "/attn/{p}/bias", "(p o) -> o", p=QKV),
    Tensor(H + ".attn.c_proj.{w}", BLOCK + "/attn/out/{w}", w=LINEAR),
    Tensor(H + ".mlp.c_{p}.{w}", BLOCK + "/{p}/{w}", p={"fc": "up", "proj": "down"}, w=LINEAR),
    Tensor("transformer.ln_f.{w}", "model/norm/{w}", w=NORM),
    Skip(H + ".attn.bias"),  # The causal mask.
]


class Gpt2(Schema):
    """The weights of distilbert/distilgpt2, whose attention is fused."""

    options = Options(factory="examples.published.gpt2:make_state", mappings={"hf": HF})

    params: Params = Params("nnx.Param", under="model")

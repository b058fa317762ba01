from schemagen import Aux, Options, Params, Schema, Skip, Tensor

LAYER, BLOCK = "layer{s}.{b}", "model/stage{s}/{b}"
CONV = "o i h w -> h w i o"
NORM = {"weight": "scale", "bias": "bias", "running_mean": "mean", "running_var": "var"}
ORDINAL = {"1": "first", "2": "second"}

HF = [
    Tensor("conv1.weight", "model/stem/conv/kernel", CONV),
    Tensor("bn1.{v}", "model/stem/norm/{v}", v=NORM),
    Tensor(LAYER + ".conv{n}.weight", BLOCK + "/{n}/conv/kernel", CONV, n=ORDINAL),
    Tensor(LAYER + ".bn{n}.{v}", BLOCK + "/{n}/norm/{v}", n=ORDINAL, v=NORM),
    Tensor(LAYER + ".downsample.0.weight", BLOCK + "/shortcut/conv/kernel", CONV),
    Tensor(LAYER + ".downsample.1.{v}", BLOCK + "/shortcut/norm/{v}", v=NORM),
    Tensor("fc.weight", "model/head/kernel", "o i -> i o"),
    Tensor("fc.bias", "model/head/bias"),
    Skip("bn1.num_batches_tracked"),
    Skip(LAYER + ".bn{n}.num_batches_tracked"),
    Skip(LAYER + ".downsample.1.num_batches_tracked"),
]


class Resnet(Schema):
    """The weights and batch statistics of timm/resnet18.a1_in1k."""

    options = Options(factory="examples.published.resnet:make_state", mappings={"hf": HF})

    params: Params = Params("nnx.Param", under="model")
    batch_stats: Aux = Aux("nnx.BatchStat", under="model")

from schemagen import Aux, Ephemeral, Options, OptState, Params, Schema, Step


class Pretrain(Schema):
    """State of the pre-training job."""

    options = Options(factory="examples.train:make_state")

    params: Params = Params("nnx.Param", under="model")
    opt_state: OptState = OptState(under="optimizer/opt_state")
    step: Step = Step(under="optimizer/step")
    nnx_aux: Aux = Aux(under="model")
    caches: Ephemeral = Ephemeral("nnx.Cache", "nnx.Intermediate", under="model")

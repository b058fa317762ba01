from schemagen import *


class Job(Schema):
    options = Options(factory="tests.release.state:make", config="tests.release.state:default_config")
    params: Params = Params("nnx.Param", under="model")
    opt_state: OptState = OptState(under="optimizer/opt_state")
    step: Step = Step(under="optimizer/step")
    nnx_aux: Aux = Aux(under="model")
    caches: Ephemeral = Ephemeral("nnx.Cache", "nnx.Intermediate", under="model")
    rest: Aux = Aux(under="teacher")
    epoch: Extra[int] = Extra(default=0)

from schemagen import *


class Job(Schema):
    options = Options(factory={'small': 'tests.release.state:make', 'large': 'tests.release.state:make'})
    params: Params = Params("nnx.Param", under="model")
    opt_state: OptState = OptState(under="optimizer/opt_state")
    step: Step = Step(under="optimizer/step")
    nnx_aux: Aux = Aux(under="model")
    caches: Ephemeral = Ephemeral("nnx.Cache", "nnx.Intermediate", under="model")
    teacher: Frozen = Frozen(under="teacher")
    n: Aux = Aux("tests.support.states.Counter", under="model")

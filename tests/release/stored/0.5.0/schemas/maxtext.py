from schemagen import *


class Job(Schema):
    options = Options(layout="maxtext", factory="tests.release.state:make", version=2, migrations={2: [Rename("model/average", "model/mean")]}, mappings={"hf": [Tensor("h.{l}", "model/layers/{l}/kernel", "o i -> i o"), Add("teacher")]})
    params: Params = Params("nnx.Param", under="model")
    opt_state: OptState = OptState(under="optimizer/opt_state")
    step: Step = Step(under="optimizer/step")
    nnx_aux: Aux = Aux(under="model")
    caches: Ephemeral = Ephemeral("nnx.Cache", "nnx.Intermediate", under="model")
    teacher: Frozen = Frozen(under="teacher")
    n: Aux = Aux("tests.support.states.Counter", under="model")

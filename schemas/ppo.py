from schemagen import Aux, Ephemeral, Options, OptState, Params, Schema, Step


class Ppo(Schema):
    """A state that is not NNX: a dataclass of plain arrays, a key and a NumPy generator."""

    options = Options(factory="examples.ppo:make_state")

    policy: Params = Params(under="params/policy")
    value: Params = Params(under="params/value")
    opt_state: OptState = OptState(under="optimizer_state")
    step: Step = Step(under="updates")
    aux: Aux = Aux(under=["normalizer", "key", "environment"])
    rollout: Ephemeral = Ephemeral(under="rollout")

from schemagen import Aux, Options, OptState, Params, Schema, Step


class Gan(Schema):
    """A GAN with two optimizers and an EMA. The generator's optimizer counts the steps."""

    options = Options(factory="examples.gan:make_state")

    generator: Params = Params(under="generator")
    critic: Params = Params(under="critic")
    ema: Params = Params(under="ema")
    gen_opt: OptState = OptState(under="gen_opt", of="generator")
    disc_opt: OptState = OptState(under="disc_opt", of="critic")
    step: Step = Step(under="gen_opt/step")
    noise: Aux = Aux("nnx.RngState", under="noise")

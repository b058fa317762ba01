from schemagen import Extra, Options
from schemas.pretrain import Pretrain


class Example(Pretrain):
    """The run of examples/train.py: its state, its config and its extras."""

    options = Options(config="examples.train:make_config")

    tokens: Extra[int] = Extra(default=0)
    data: Extra = Extra()

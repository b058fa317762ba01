from schemagen import Options
from schemas.pretrain import Pretrain


class Linen(Pretrain):
    """The same collections, in the tree that a Linen TrainState restores."""

    options = Options(layout="linen")

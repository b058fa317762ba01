from schemagen import Options
from schemas.pretrain import Pretrain


class MaxText(Pretrain):
    """The same collections, in the tree that MaxText reads and writes."""

    options = Options(layout="maxtext")

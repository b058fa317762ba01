"""The choice between full inputs and, with `BENCH_TINY=1`, tiny ones that only test the code."""

import os
from typing import TypeVar

T = TypeVar("T")

IS_TINY = os.environ.get("BENCH_TINY") == "1"


def sized(full: T, tiny: T) -> T:
    return tiny if IS_TINY else full

"""Any order of summation is right, so a sum of K terms has the error of many roundings.

Adding one constant again and again rounds the same way each time, so that error grows with K and
not only with its root.
"""

import math
from typing import Final

_LONGEST_CHAIN: Final = 4096  # no kernel chains more additions than this in one register
_CHAIN_ERROR: Final = 1 / 16  # roundings per term; eight standard deviations cover the worst drift


def roundings(terms: int) -> float:
    return math.sqrt(terms) + min(terms - 1, _LONGEST_CHAIN) * _CHAIN_ERROR

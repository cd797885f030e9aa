"""Let kernels call the methods of any loss in `_kernels/loss.py`, as in `value(loss, r)`.

Numba picks the code by the loss's type, at no cost at run time.
"""

from .. import elementwise
from ..loss import bisquare_root_weight
from .jit import compile_as, helper, method_named


def _clip(value: float, low: float, high: float) -> float:
    value = low if low > value else value
    return high if high < value else value


# The losses call these array functions, and kernels get a scalar version of each. The versions
# avoid the built-in `min` and `max`, each use of which Numba compiles as a function.
compile_as(elementwise.minimum, lambda a, b: b if b < a else a)
compile_as(elementwise.maximum, lambda a, b: b if b > a else a)
compile_as(elementwise.clip, _clip)
compile_as(elementwise.where, lambda test, if_true, if_false: if_true if test else if_false)
helper(elementwise.square)
helper(bisquare_root_weight)

value = method_named("value")
derivative = method_named("derivative")
curvature = method_named("curvature")
difference = method_named("difference")
fenchel_gap = method_named("fenchel_gap")
infeasibility = method_named("infeasibility")
newton_weight = method_named("newton_weight")

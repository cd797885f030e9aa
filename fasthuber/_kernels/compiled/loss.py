"""The methods of any loss in `_kernels/loss.py`, as functions that kernels can call.

Numba picks the code by the loss's type, at no cost at run time.
"""

from .. import elementwise
from ..loss import bisquare_root_weight
from .jit import compile_as, helper, method_named

compile_as(elementwise.minimum, lambda a, b: min(a, b))
compile_as(elementwise.maximum, lambda a, b: max(a, b))
compile_as(elementwise.clip, lambda value, low, high: min(max(value, low), high))
compile_as(elementwise.where, lambda test, if_true, if_false: if_true if test else if_false)
helper(bisquare_root_weight)

value = method_named("value")
derivative = method_named("derivative")
curvature = method_named("curvature")
difference = method_named("difference")
fenchel_gap = method_named("fenchel_gap")
infeasibility = method_named("infeasibility")
newton_weight = method_named("newton_weight")

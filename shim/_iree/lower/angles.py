"""Take whole turns off the angle of `sin`, `cos` and `tan`, in one short kernel for each call.

IREE's polynomials lose a digit for each one that the angle has. So its whole part is cut into three
digits. Each of those stands for a known angle, and those angles are summed exactly in integers.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

from iree.compiler import ir

from ..._patches.steps import step
from . import mlir, tensors

_FUNCTIONS = ("torch.aten.sin", "torch.aten.cos", "torch.aten.tan")
_TURN = 2**64  # so that a sum of angles in int64 wraps around where the circle does
# The digits count these powers of 2. Each has its angle, `2**exponent * _TURN / (2 * pi) % _TURN`.
_ANGLES = {86: 0x7D1F534DDC0DB629, 43: 0x882A53F84EAFA3EA, 0: 0x28BE60DB9391054A}


@step("awkward-values")
def reduce_in(function: ir.Operation) -> None:
    """Replace each of these functions whose result is at most as wide as float32."""
    for operation in mlir.operations_in(function, *_FUNCTIONS):
        if mlir.dtype_of(operation.results[0]) in ("f16", "bf16", "f32"):
            mlir.replace(operation, _within_one_turn)


def _within_one_turn(call: ir.Operation) -> ir.Value:
    x = tensors.cast(call.operands[0], "f32")
    loops = [f"d{at}" for at in range(len(mlir.shape_of(x)))]
    head = tensors.elementwise(loops)
    result = tensors.linalg(head, [x], x, _body(call.name.rpartition(".")[2]))
    return tensors.cast(result, mlir.dtype_of(call.results[0]))


@functools.cache
def _body(name: str) -> str:
    # IREE's results are off by 2e-8 just below 0, so compute on the magnitude.
    return f"""{{ ^body(%rest0: f32, %old: f32):
        %turned0 = arith.constant 0 : i64
        {" ".join(_digits())}
        %step = arith.constant {2 * math.pi / _TURN:.17e} : f32
        %steps = arith.sitofp %turned3 : i64 to f32
        %whole = arith.mulf %steps, %step : f32
        %angle = arith.addf %rest3, %whole : f32
        %magnitude = math.absf %angle : f32
        %even = math.{name} %magnitude : f32
        %zero = arith.constant 0.0 : f32
        %is_negative = arith.cmpf olt, %angle, %zero : f32
        %negated = arith.negf %even : f32
        %odd = arith.select %is_negative, %negated, %even : f32
        linalg.yield %{"even" if name == "cos" else "odd"} : f32
    }}"""


def _digits() -> Iterator[str]:
    """Yield the operations that move each digit from the rest of an angle into the sum."""
    for at, (exponent, angle) in enumerate(_ANGLES.items()):
        yield f"""
        %unit{at} = arith.constant {2.0**exponent:.17e} : f32
        %inverse{at} = arith.constant {2.0**-exponent:.17e} : f32
        %angle{at} = arith.constant {angle} : i64
        %scaled{at} = arith.mulf %rest{at}, %inverse{at} : f32
        %digit{at} = arith.fptosi %scaled{at} : f32 to i64
        %float{at} = arith.sitofp %digit{at} : i64 to f32
        %part{at} = arith.mulf %float{at}, %unit{at} : f32
        %rest{at + 1} = arith.subf %rest{at}, %part{at} : f32
        %turn{at} = arith.muli %digit{at}, %angle{at} : i64
        %turned{at + 1} = arith.addi %turned{at}, %turn{at} : i64"""

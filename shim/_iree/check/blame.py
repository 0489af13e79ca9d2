"""Find the first operator that IREE gets wrong.

The program is compiled once more, with every tensor as a result. Each operator then runs in eager
on the inputs that IREE gave it, so that neither rounding nor a tie carries over to the next one.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils import _pytree as pytree

from ..._calls.graph.nodes import NodeInfo, value_of
from ..._calls.trials import tolerance
from ..._verify.identical import same_values
from ..lower.rules import overloads_of
from ..lower.spellings.ordering import POOLS
from ..run.entry import as_array, as_tensor
from ..run.machine import Array, Invocation
from . import exposing
from .comparing import TOLERANCE, Mismatch, Reference, descendants

_PICKS_AMONG_TIES = overloads_of(
    "argmax argmin argsort sort topk max min median kthvalue mode cummax cummin"
)
_TAKEN = torch.Tensor | torch.SymInt  # a constant is no argument of the compiled function
_UNDEFINED = overloads_of("empty empty_like empty_strided empty_permuted new_empty")


class Cause(NamedTuple):
    """Why results differ."""

    reason: str
    culprit: str = ""  # the name of the first node that is wrong, if one is


def explain(
    program: ExportedProgram,
    mismatch: Mismatch,
    run: Callable[[ExportedProgram, Invocation], list[Array]],
) -> Cause | None:
    """Say why the results differ. None if it is rounding or a tie. `run` compiles and calls."""
    nodes = exposing.tensor_nodes(program)
    placeholders = zip(program.graph.nodes, mismatch.inputs, strict=False)
    taken = [each for node, each in placeholders if isinstance(value_of(node), _TAKEN)]
    try:
        invocation = Invocation("main", list(map(as_array, taken)))
        arrays = run(exposing.giving(program, nodes), invocation)
    except Exception as error:
        return Cause(f"The operator could not be looked for: {str(error).strip()[:300]}")
    values = {x: as_tensor(each, value_of(x).dtype) for x, each in zip(nodes, arrays, strict=True)}
    steps = _Steps(program, values)
    try:
        steps.results(mismatch.inputs)
    except Exception as error:
        return steps.fault or Cause(f"The operator could not be looked for: {error}")
    by_ties = descendants(steps.unsteady)
    for path, node in mismatch.producers.items():
        if node not in by_ties and _has_vanished(mismatch, path, values.get(node)):
            return Cause(
                "The fault vanishes when the result of each operator is looked at, so it lies in "
                "how IREE fuses them, or in how it stores a weight or a write."
            )
    return None


def _has_vanished(mismatch: Mismatch, path: str, looked_at: torch.Tensor | None) -> bool:
    """Return whether most of a result's error is gone in the program that gives every tensor."""
    actual = mismatch.actual.get(path)
    expected = mismatch.expected[path]
    if looked_at is None or actual is None or actual.shape != expected.shape:
        return True
    before, now = (tolerance.largest_error(each, expected) for each in (actual, looked_at))
    return not (before <= 10 * now or math.isnan(now))


class _Steps(Reference):
    """Runs each operator on IREE's inputs. At the first wrong one it sets `fault`, and raises."""

    def __init__(self, program: ExportedProgram, values: Mapping[Node, torch.Tensor]) -> None:
        super().__init__(program)
        self.garbage_collect_values = False
        self.values = values
        self.unsteady: set[Node] = set()  # whose results a tie or a rounding may change
        self.fault: Cause | None = None

    def run_node(self, n: Node) -> Any:
        expected = super().run_node(n)
        if n not in self.values:
            return expected
        is_item = n.target is operator.getitem
        call = n.all_input_nodes[0] if is_item else n
        if call not in self.random and call.target not in _UNDEFINED:
            inputs = self.fetch_args_kwargs_from_env(call)

            def again(change: Callable[[Any], Any]) -> Any:
                args, kwargs = pytree.tree_map(change, inputs)
                result = NodeInfo(call).target(*args, **kwargs)
                return result[n.args[1]] if is_item else result

            text = self._judge(n, call, expected, again)
            if text:
                given = [x for x in pytree.tree_leaves(inputs) if torch.is_tensor(x)]
                line = NodeInfo(call).line
                at = f" at {line}" if line else ""
                self.fault = Cause(
                    f"The first operator that goes wrong is {call.target}{at}, given "
                    f"{', '.join(map(tolerance.outline, given)) or 'no tensor'}: {text}",
                    call.name,
                )
                raise ArithmeticError(self.fault)
        return self.values[n]

    def _judge(self, n: Node, call: Node, expected: Any, again: Callable[..., Any]) -> str | None:
        actual = self.values[n]
        is_discrete = not tolerance.is_inexact(expected)
        if is_discrete and any(not torch.equal(each, expected) for each in _nudged(again)):
            self.unsteady.add(n)

        def run_in_float64() -> dict[str, Any]:
            return {"": again(tolerance.in_float64)}

        found = TOLERANCE.differences({"": actual}, {"": expected}, run_in_float64)
        text = dict(found).get("")
        if text is None or actual.shape != expected.shape:
            return text
        if self._is_a_tie(call, actual, expected) or _is_within(actual, expected, _nudged(again)):
            self.unsteady.add(n)
            return None
        return text

    def _is_a_tie(self, call: Node, actual: torch.Tensor, expected: torch.Tensor) -> bool:
        """Return whether both pick equal values, where torch leaves open which or in what order."""
        if call.target in POOLS:
            return actual.dtype == torch.int64 and self._pools_alike(call, actual, expected)
        if call.target not in _PICKS_AMONG_TIES:
            return False
        arguments = NodeInfo(call).arguments
        values = self.env[arguments["self"]]
        axis = arguments.get("dim")
        if axis is None:
            values = values.flatten()
            axis = 0
        picks = [x if x.dim() == values.dim() else x.unsqueeze(axis) for x in (actual, expected)]
        if actual.dtype == torch.int64 and "dim" in arguments:
            picks = [x.reshape(-1) if values.dim() == 1 else x for x in picks]
            if ((picks[0] < 0) | (picks[0] >= values.shape[axis])).any():
                return False
            picks = [values.gather(axis, each) for each in picks]
        if not arguments.get("sorted", True):
            picks = [each.sort(axis).values for each in picks]
        return same_values(*picks)

    def _pools_alike(self, call: Node, actual: torch.Tensor, expected: torch.Tensor) -> bool:
        """Return whether the indices of a max pool point at equal values in each window."""
        image, *options = self.fetch_args_kwargs_from_env(call)[0]
        first = image.dim() - POOLS[call.target]
        values = image.flatten(first)
        ours, theirs = (each.flatten(first) for each in (actual, expected))
        if ((ours < 0) | (ours >= values.shape[-1])).any():
            return False
        if not same_values(values.gather(-1, ours), values.gather(-1, theirs)):
            return False
        # A pool of the coordinates along an axis gives the ends of each window.
        axes = torch.meshgrid(*map(torch.arange, image.shape[first:]), indexing="ij")
        for signed in (sign * axis.double() for axis in axes for sign in (1, -1)):
            ends = NodeInfo(call).target(signed[None], *options, **call.kwargs)[0]
            if (signed.flatten()[actual] > ends[0]).any():
                return False
        return True


def _nudged(again: Callable[..., Any]) -> Iterator[torch.Tensor]:
    """Compute the result with each float input moved up and down by about its rounding."""
    for sign in (1, -1):
        generator = torch.Generator().manual_seed(0)

        def nudge(value: Any, sign: int = sign, generator: torch.Generator = generator) -> Any:
            if not (torch.is_tensor(value) and value.is_floating_point()):
                return value
            step = sign * max(1e-6, torch.finfo(value.dtype).eps)
            noise = torch.rand(value.shape, generator=generator, dtype=torch.float64) * 2 - 1
            return (value * (1 + step * noise.to(value.device))).to(value.dtype)

        yield again(nudge)


def _is_within(
    actual: torch.Tensor, expected: torch.Tensor, nudged: Iterator[torch.Tensor]
) -> bool:
    """Return whether a result lies among the nudged ones, as a fused operator's may."""
    others: Sequence[torch.Tensor] = [expected, *nudged]
    if not tolerance.is_inexact(expected):
        return bool(torch.stack([actual == each for each in others]).any(0).all())
    actual, expected, *others = map(tolerance.in_float64, (actual, *others))
    spread = torch.stack([(each - expected).abs() for each in others]).amax(0).nan_to_num(0, 0, 0)
    rtol, atol = TOLERANCE.limits_for(expected)
    allowed = atol + rtol * expected.abs() + spread + 4 * spread.square().mean().sqrt()
    is_same = (actual == expected) | (actual.isnan() & expected.isnan())
    return bool((is_same | (expected.isfinite() & ((actual - expected).abs() <= allowed))).all())

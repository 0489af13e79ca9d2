"""Find the first operator that IREE gets wrong.

The program is compiled once more, with every tensor as a result. Each operator then runs in eager
on the inputs that IREE gave it, so that neither rounding nor a tie carries over to the next one.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export import graph_signature as signatures
from torch.fx import Node
from torch.utils import _pytree as pytree

from ... import _compat
from ..._graph.editing import names_a_device, value_of
from ..._graph.rewriting import editable
from ..._sizes.lines import line_of
from ..._verify import tolerance
from ..run.entry import as_array, as_tensor
from ..run.machine import Array, Call
from .checking import SIDES, TOLERANCE, Finding, Reference, descendants

_PICKS_AMONG_TIES = "argmax argmin argsort sort topk max min median kthvalue mode cummax cummin"
_TAKEN = torch.Tensor | torch.SymInt  # a constant is no argument of the compiled function
_UNDEFINED = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty")


def explain(
    program: ExportedProgram, finding: Finding, run: Callable[[ExportedProgram, Call], list[Array]]
) -> str | None:
    """None if rounding or a tie accounts for the difference. `run` compiles and calls."""
    exposed, nodes = _exposed(program)
    placeholders = zip(program.graph.nodes, finding.inputs, strict=False)
    taken = [each for node, each in placeholders if isinstance(value_of(node), _TAKEN)]
    try:
        arrays = run(exposed, Call("main", list(map(as_array, taken))))
    except Exception as error:
        return f"The operator could not be looked for: {str(error).strip()[:300]}"
    values = {x: as_tensor(each, value_of(x).dtype) for x, each in zip(nodes, arrays, strict=True)}
    steps = _Steps(program, values)
    try:
        steps.results(finding.inputs)
    except Exception as error:
        return steps.fault or f"The operator could not be looked for: {error}"
    by_ties = descendants(steps.unsteady)
    for path, node in finding.producers.items():
        if node not in by_ties and _has_vanished(finding, path, values.get(node)):
            return (
                "The fault vanishes when the result of each operator is looked at, so it lies in "
                "how IREE fuses them, or in how it stores a weight or a write."
            )
    return None


def _exposed(program: ExportedProgram) -> tuple[ExportedProgram, list[Node]]:
    """A copy that gives every tensor, takes its weights as inputs, and runs on one device."""
    nodes = [
        node
        for node in program.graph.nodes
        if node.op == "call_function" and torch.is_tensor(value_of(node)) and node.users
    ]
    copy = editable(program)
    copied, signature = {node.name: node for node in copy.graph.nodes}, copy.graph_signature
    for node in filter(names_a_device, copy.graph.nodes):
        node.target, node.args = torch.ops.aten.clone.default, node.args[1:]
    list(copy.graph.nodes)[-1].args = (tuple(copied[node.name] for node in nodes),)
    signature.input_specs = [
        signatures.InputSpec(signatures.InputKind.USER_INPUT, spec.arg, None)
        for spec in signature.input_specs
    ]
    signature.output_specs = [
        signatures.OutputSpec(signatures.OutputKind.USER_OUTPUT, argument, None)
        for argument in (signatures.TensorArgument(node.name) for node in nodes)
    ]
    return copy, nodes


def _has_vanished(finding: Finding, path: str, looked_at: torch.Tensor | None) -> bool:
    actual, expected = finding.actual.get(path), finding.expected[path]
    if looked_at is None or actual is None or actual.shape != expected.shape:
        return True
    before, now = (tolerance.largest_error(each, expected) for each in (actual, looked_at))
    return not before <= 10 * now and now == now


class _Steps(Reference):
    """Raises at the first operator that is wrong, and leaves the words in `fault`."""

    def __init__(self, program: ExportedProgram, values: Mapping[Node, torch.Tensor]) -> None:
        super().__init__(program)
        self.garbage_collect_values = False
        self.values, self.unsteady, self.fault = values, set[Node](), ""

    def run_node(self, n: Node) -> Any:
        expected = super().run_node(n)
        if n not in self.values:
            return expected
        is_item = n.target is operator.getitem
        call: Any = n.args[0] if is_item else n
        if call not in self.random and _compat.name_of_function(call.target) not in _UNDEFINED:
            inputs = self.fetch_args_kwargs_from_env(call)

            def again(change: Callable[[Any], Any]) -> Any:
                args, kwargs = pytree.tree_map(change, inputs)
                result = call.target(*args, **kwargs)
                return result[n.args[1]] if is_item else result

            if text := self._judge(n, call, expected, again):
                given = [x for x in pytree.tree_leaves(inputs) if torch.is_tensor(x)]
                at = f" at {line}" if (line := line_of(call)) else ""
                self.fault = (
                    f"The first operator that goes wrong is {call.target}{at}, given "
                    f"{', '.join(map(tolerance.outline, given)) or 'no tensor'}: {text}"
                )
                raise ArithmeticError(self.fault)
        return self.values[n]

    def _judge(self, n: Node, call: Node, expected: Any, again: Callable[..., Any]) -> str | None:
        actual = self.values[n]
        is_discrete = not tolerance.is_inexact(expected)
        if is_discrete and any(not torch.equal(each, expected) for each in _nudged(again)):
            self.unsteady.add(n)

        def run_widened() -> dict[str, Any]:
            return {"": again(tolerance.widened)}

        found = dict(
            tolerance.differences({"": actual}, {"": expected}, TOLERANCE, run_widened, SIDES)
        )
        is_comparable = found and actual.shape == expected.shape
        if is_comparable and (
            self._is_a_tie(call, actual, expected) or _is_within(actual, expected, _nudged(again))
        ):
            self.unsteady.add(n)
            return None
        return found.get("")

    def _is_a_tie(self, call: Node, actual: torch.Tensor, expected: torch.Tensor) -> bool:
        """Whether both pick equal values, where torch leaves open which or in what order."""
        name = _compat.name_of_function(call.target)
        if name.endswith("with_indices"):  # of a pool, whose values are judged beside them
            return actual.dtype == torch.int64
        if name not in _PICKS_AMONG_TIES.split():
            return False
        arguments = _compat.arguments_of(call)
        values, axis = self.env[arguments["self"]], arguments.get("dim")
        if axis is None:
            values, axis = values.flatten(), 0
        picks = [x if x.dim() == values.dim() else x.unsqueeze(axis) for x in (actual, expected)]
        if actual.dtype == torch.int64 and "dim" in arguments:
            picks = [x.reshape(-1) if values.dim() == 1 else x for x in picks]
            if ((picks[0] < 0) | (picks[0] >= values.shape[axis])).any():
                return False
            picks = [values.gather(axis, each) for each in picks]
        if not arguments.get("sorted", True):
            picks = [each.sort(axis).values for each in picks]
        return torch.equal(*picks)


def _nudged(again: Callable[..., Any]) -> Iterator[torch.Tensor]:
    """The result, with each float of the inputs off by about its rounding, in both directions."""
    for sign in (1, -1):
        generator = torch.Generator().manual_seed(0)

        def nudge(value: Any, sign: int = sign, generator: Any = generator) -> Any:
            if not (torch.is_tensor(value) and value.is_floating_point()):
                return value
            step = sign * max(1e-6, torch.finfo(value.dtype).eps)
            noise = torch.rand(value.shape, generator=generator, dtype=torch.float64) * 2 - 1
            return (value * (1 + step * noise.to(value.device))).to(value.dtype)

        yield again(nudge)


def _is_within(
    actual: torch.Tensor, expected: torch.Tensor, nudged: Iterator[torch.Tensor]
) -> bool:
    """IREE may keep more digits between fused operators than it returns."""
    others: Sequence[torch.Tensor] = [expected, *nudged]
    if not tolerance.is_inexact(expected):
        return bool(torch.stack([actual == each for each in others]).any(0).all())
    actual, expected, *others = map(tolerance.widened, (actual, *others))
    spread = torch.stack([(each - expected).abs() for each in others]).amax(0).nan_to_num(0, 0, 0)
    rtol, atol = tolerance.limits_for(expected, TOLERANCE)
    allowed = atol + rtol * expected.abs() + spread + 4 * spread.square().mean().sqrt()
    is_same = (actual == expected) | (actual.isnan() & expected.isnan())
    return bool((is_same | (expected.isfinite() & ((actual - expected).abs() <= allowed))).all())

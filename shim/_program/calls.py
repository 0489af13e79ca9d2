"""Check a call of a program: repair its containers, and refuse what the program would get wrong."""

from __future__ import annotations

import logging
import uuid
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from .. import _torch
from .._arguments.call import Arguments
from .._arguments.conform import conform_or_raise, is_opaque
from .._arguments.errors import CallError, Problems, SizeError, SizeWarning, a
from .._arguments.outline import Outline, collect
from .._arguments.tree import Kind, Node, build
from .._sizes import watch
from .._sizes.collect import collect as collect_contract
from .._sizes.expressions import Shapes
from .._sizes.judge import Judge, Verdict, example_of
from .aliases import Aliases
from .inputs import exported_call, torch_bounds, traced_inputs
from .record import record_of

_log = logging.getLogger("shim")

_CHECKS: weakref.WeakValueDictionary[str, CallCheck] = weakref.WeakValueDictionary()


class CallCheck:
    def __init__(self, program: ExportedProgram, *, needs_contract: bool = False) -> None:
        """`needs_contract` is for a caller that torch's own size checks do not stand behind."""
        from torch._dynamo.comptime import comptime

        self.program = program
        self.signature, contract = record_of(program)
        if contract is None and needs_contract:
            inputs = traced_inputs(program)
            contract = collect_contract(inputs, torch_bounds(program, inputs), watch.Watch())
        self.call = call = exported_call(program, self.signature)
        self.in_spec = program.call_spec.in_spec
        self.count, self.keywords = len(call.arguments) - len(call.keywords), list(call.keywords)
        self.outline = Outline(Node("", Kind.SEQUENCE, children=call.arguments, type=tuple))
        self.leaves = call.leaves()
        self.judge = None
        # A module among the inputs is opened only by torch, and only while the program runs.
        self.is_whole = not any(map(is_opaque, call.nodes()))
        if contract and self.is_whole:
            paths = [leaf.path for leaf in self.leaves]
            self.judge = Judge(contract, paths, traced_inputs(program), program.graph_module)
        self.aliases = Aliases(program)
        self.sized = [leaf.kind is Kind.TENSOR for leaf in self.leaves]
        self.constants = [
            (number, leaf.value)
            for number, leaf in enumerate(self.leaves)
            if self.is_whole and (leaf.value is None or (self.judge and _is_literal(leaf.value)))
        ]
        self.key, self.comptime = uuid.uuid4().hex, comptime
        _CHECKS[self.key] = self
        self.outside_dynamo = _torch.outside_dynamo(self.check)
        _torch.only_inline(_passes_while_compiling)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any], sizes: bool) -> Arguments:
        if torch.compiler.is_dynamo_compiling() and _passes_while_compiling(
            self, args, kwargs, sizes
        ):
            return args, kwargs
        return self.outside_dynamo(args, kwargs, sizes)

    def check(self, args: tuple[Any, ...], kwargs: dict[str, Any], sizes: bool = True) -> Arguments:
        """The arguments as the program takes them."""
        leaves = self.leaves_of(args, kwargs)
        if leaves is None or not self._are_plain(leaves):
            args, kwargs = conform_or_raise(self.call, args, kwargs)
            if leaves is None:
                _log.debug("brought a call into the structure of the exported program")
            leaves = [leaf.value for leaf in build((args, kwargs), "").leaves()]
            if any(isinstance(leaf, torch.fx.Proxy) for leaf in leaves):
                return args, kwargs
            if sizes:
                self._check_kinds(leaves)
        if sizes:
            self.check_leaves(leaves)
        return args, kwargs

    def leaves_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | None:
        """None unless the call has exactly the exported containers."""
        leaves: list[Any] = []
        if len(args) != self.count or list(kwargs) != self.keywords:
            return None
        return leaves if collect(self.outline, (*args, *kwargs.values()), leaves) else None

    def check_leaves(self, leaves: Sequence[Any]) -> None:
        if self.aliases.written and self.is_whole:
            self._check_aliases(leaves)
        if self.judge and not torch.jit.is_tracing():
            refusal, warning = self._verdict(self.judge, self.shapes_of(leaves))
            if refusal:
                raise SizeError(refusal)
            if warning:
                warnings.warn(warning, SizeWarning, stacklevel=_torch.frames_to_caller())

    def shapes_of(self, leaves: Sequence[Any]) -> Shapes:
        if not self.constants:
            try:
                return tuple([leaf.shape for leaf in leaves])
            except AttributeError:
                pass
        return tuple(map(_shape, self.leaves, leaves))

    def _verdict(self, judge: Judge, shapes: Shapes) -> Verdict:
        try:
            return judge.verdict(shapes)
        except TypeError:  # a symbolic size cannot be hashed
            pass
        if outer := watch.current.get():
            outer.called.append((judge.contract, shapes))
        example = example_of(shapes)
        if any(None in shape for shape in example):
            return Verdict()
        return judge.verdict(example if outer else judge.guard(shapes))

    def _are_plain(self, leaves: list[Any]) -> bool:
        """Whether tensors and constants stand where they did, so that only sizes can be wrong."""
        if not self.is_whole:
            return False
        if not self.constants:
            return all([issubclass(cls, torch.Tensor) for cls in set(map(type, leaves))])  # noqa: C419
        return self._has_constants(leaves) and all(
            isinstance(leaf, torch.Tensor)
            or (type(leaf) is int and not torch.is_tensor(node.value))
            for leaf, node in zip(leaves, self.leaves, strict=True)
            if node.kind is Kind.TENSOR
        )

    def _has_constants(self, leaves: list[Any]) -> bool:
        for number, value in self.constants:
            if type(leaves[number]) is not type(value) or leaves[number] != value:
                return False
        return True

    def _check_kinds(self, leaves: Sequence[Any]) -> None:
        problems = Problems()
        for node, leaf in zip(self.leaves, leaves, strict=False) if self.judge else ():
            if torch.is_tensor(node.value):
                if not (torch.is_tensor(leaf) or (node.value.dim() == 0 and _is_number(leaf))):
                    problems.add(node.path, f"the program takes a tensor, the call has {a(leaf)}")
            elif _is_literal(node.value) and not _equals(leaf, node.value):
                problems.add(node.path, f"was {node.value!r} at export, the call has {leaf!r}")
        problems.raise_any(f"the call does not fit {self.call.title}", SizeError)

    def _check_aliases(self, leaves: Sequence[Any]) -> None:
        problems = Problems()
        for written, other in self.aliases.conflicts(leaves):
            problems.add(
                self.leaves[written].path,
                f"is written to, and is the same tensor as {self.leaves[other].path}; pass a copy",
            )
        problems.raise_any(f"the call does not fit {self.call.title}", CallError)


def _shape(node: Node, leaf: Any) -> Any:
    if isinstance(node.value, torch.SymInt):
        return (leaf,)
    return getattr(leaf, "shape", ()) if node.kind is Kind.TENSOR else ()


def _is_literal(value: object) -> bool:
    return isinstance(value, int | float | str)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | torch.SymInt | torch.SymFloat)


def _equals(given: Any, traced: Any) -> bool:
    is_same = given == traced or (given != given and traced != traced)  # NaN
    return bool(is_same)


def _passes_while_compiling(
    check: CallCheck, args: tuple[Any, ...], kwargs: dict[str, Any], sizes: bool
) -> bool:
    """Dynamo traces this. After a graph break it runs as it is, and leaves the call to `check`."""
    if not torch.compiler.is_dynamo_compiling():
        return False
    leaves = check.leaves_of(args, kwargs)
    if leaves is None or not check._has_constants(leaves):
        return False
    if sizes and check.is_whole:
        key = check.key  # noqa: F841
        sized = [leaf if check.sized[number] else None for number, leaf in enumerate(leaves)]  # noqa: F841
        check.comptime(_check_traced_leaves)
    return True


def _check_traced_leaves(frame: Any) -> None:
    """Runs once for each compilation, on dynamo's fake tensors, and reads its caller's locals."""
    check = _CHECKS[frame.get_local("key").as_python_constant()]
    leaves = [
        each.node.meta["example_value"] if isinstance(each, torch.fx.Proxy) else each
        for each in frame.get_local("sized").as_proxy()
    ]
    try:
        check.check_leaves(leaves)
    except (SizeError, CallError, SizeWarning) as refusal:
        frame.graph_break(str(refusal))

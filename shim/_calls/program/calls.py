"""Check a call of a program: repair its containers, and refuse what the program would get wrong."""

from __future__ import annotations

import functools
import logging
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from ... import _compat
from ..._errors import (
    CallError,
    Problems,
    SizeError,
    StructureError,
    with_article,
    with_torchs_words,
)
from ..._patches import is_in_force
from ..._specs.arguments.call import Arguments
from ..._specs.arguments.conform import conform_or_raise, given_by_path, is_opaque
from ..._specs.arguments.outline import Outline, collect
from ..._specs.arguments.tree import Kind, TreeNode, leaf_paths
from ..._specs.programs.inputs import exported_call, traced_inputs, user_inputs
from .. import fields
from ..graph.nodes import NodeInfo
from ..sizes import capture
from ..sizes.check import SizeCheck
from ..sizes.shape_env import Symbols
from . import groups, internals, meta_weights, refills
from .aliases import Aliases
from .record import Record
from .tensors import TensorCheck

_log = logging.getLogger("shim")


class CallCheck:
    """Checks the calls of one program: their containers, constants, aliases and sizes."""

    def __init__(self, program: ExportedProgram, *, needs_contract: bool = False) -> None:
        """Prepare the check. With `needs_contract`, one is made up for a program that has none."""
        self._lacks_weights = bool(meta_weights.device_for(program))
        program = internals.without_tensors(program)
        self.program = program
        self.signature, contract, self.rank, self.reads, *_ = Record.of(program)
        inputs = traced_inputs(program)
        if contract is None and needs_contract:
            contract = SizeCheck.declared_by_torch(program, inputs)
        call = exported_call(program, self.signature)
        self.call = call
        self.in_spec = program.call_spec.in_spec
        self.count = len(call.arguments) - len(call.keywords)
        self.keywords = list(call.keywords)
        self.outline = Outline(TreeNode("", Kind.SEQUENCE, children=call.arguments, type=tuple))
        self.leaves = call.leaves()
        self.placeholders = user_inputs(program)  # one for each leaf
        # The numbers of the leaves that are no constants, which is all that compiled code takes.
        self.taken = [at for at, leaf in enumerate(self.leaves) if leaf.kind is Kind.TENSOR]
        # A module among the inputs is opened only by torch, and only while the program runs.
        self.is_whole = not any(map(is_opaque, call.nodes()))
        self.sizes = None
        if contract and self.is_whole:
            paths = [leaf.path for leaf in self.leaves]
            self.sizes = SizeCheck(contract, paths, inputs, program.graph_module)
        self.replaces_torch_checks = bool(
            self.sizes
            and is_in_force("size-contract")
            and not self.sizes.contract.needs_torch_guards
        )
        self.aliases = Aliases(program)
        self.tensors = TensorCheck(program, self.leaves, self.reads) if self.is_whole else None
        self.repairs_layouts = is_in_force("strided-inputs")
        self.constants = [
            (number, leaf.value)
            for number, leaf in enumerate(self.leaves)
            if self.is_whole and (leaf.value is None or _is_literal(leaf.value))
        ]

    def check(
        self,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        sizes: bool = True,
        torch_check: Callable[..., object] | None = None,
        module: torch.nn.Module | None = None,
    ) -> Arguments:
        """Return the arguments as the program takes them.

        `torch_check(module, args, kwargs)` is asked only for its words, when ours refuses.
        """
        if self.reads.changed and not _is_being_traced(pytree.tree_leaves((args, kwargs))):
            self._refuse_lost_changes()
        unfilled = module if self._lacks_weights else None
        if unfilled is not None and not _is_being_traced(pytree.tree_leaves((args, kwargs))):
            meta_weights.refuse_to_run(unfilled)
        if self.rank and not _is_being_traced(pytree.tree_leaves((args, kwargs))):
            if module is None:
                groups.find(self.rank)
            else:
                groups.attach(module, self.rank)
        if self.reads.fields:
            self._refuse_dropped_fields(args, kwargs)
        leaves = self.leaves_of(args, kwargs)
        try:
            is_plain = leaves is not None and self._are_plain(leaves)
            if leaves is None or not is_plain:
                args, kwargs = conform_or_raise(self.call, args, kwargs, self.reads.containers)
                if leaves is None:
                    _log.debug("brought a call into the structure of the exported program")
                leaves = [leaf.value for leaf in TreeNode.of((args, kwargs), "").leaves()]
                if has_proxy(leaves):
                    return args, kwargs
            self.check_aliases(leaves)
            if sizes:
                self.check_leaves(leaves, is_plain)
        except StructureError as refusal:
            if torch_check is None:
                raise
            ask_torch = functools.partial(torch_check, module, args, kwargs)
            raise self.with_torchs_words(refusal, ask_torch, leaves or ()) from None
        repairs = self.tensors.repairs(leaves) if self.tensors and self.repairs_layouts else None
        if repairs:
            tree = TreeNode.of((args, kwargs), "")
            nodes = tree.leaves()
            args, kwargs = tree.replace({nodes[at]: copy for at, copy in repairs.items()})
        return args, kwargs

    def checked_leaves(self, args: tuple[object, ...], kwargs: dict[str, object]) -> list[Any]:
        """Check a call, and return its leaves as the program takes them."""
        return [leaf.value for leaf in TreeNode.of(self.check(args, kwargs), "").leaves()]

    @functools.cached_property
    def symbols(self) -> Symbols:
        """The graph's symbolic sizes, in terms of the axes of a call."""
        return Symbols(traced_inputs(self.program))

    @functools.cached_property
    def result_paths(self) -> list[str]:
        return leaf_paths(self.program.call_spec.out_spec, "output")

    def refill(self, args: tuple[object, ...], kwargs: dict[str, object], result: object) -> None:
        """After a call, make the model's changes to the containers that the caller has passed."""
        values = [*args, *kwargs.values()]
        if len(args) != self.count or list(kwargs) != self.keywords:
            given = given_by_path(self.call, args, kwargs)
            values = [given[node.path] for node in self.call.arguments]
        if not has_proxy(values):
            refills.apply(self.reads.refills, values, result)

    def _refuse_dropped_fields(self, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        """Refuse a node with a field that the model reads, and that the program would not see."""
        if _is_being_traced(pytree.tree_leaves((args, kwargs))):
            return
        problems = Problems()
        given = given_by_path(self.call, args, kwargs)
        for node in fields.outermost_nodes(map(TreeNode.of, given.values(), given)):
            for each in fields.lost_fields(node):
                if each.name in self.reads.fields:
                    problems.add(each.path, f"{each}, which is all that the program sees")
        headline = f"the call does not fit {self.call.title}"
        problems.raise_any(headline, CallError, patch="dropped-fields")

    def _refuse_lost_changes(self) -> None:
        """Refuse any call from Python, whose caller would see a container unchanged."""
        problems = Problems()
        for path in self.reads.changed:
            problems.add(path, "is changed by the model; change a copy, or return what it gets")
        headline = "an exported program can put only its inputs and results into a container"
        problems.raise_any(headline, patch="lost-writes")

    def with_torchs_words(
        self, refusal: Exception, torch_check: Callable[[], object], leaves: Sequence[object]
    ) -> Exception:
        """Add the words of torch's check, or else of the graph's own assertions on sizes."""

        def ask_torch() -> None:
            torch_check()
            _assert_sizes(self.program, leaves)

        return with_torchs_words(refusal, ask_torch)

    def leaves_of(self, args: tuple[object, ...], kwargs: dict[str, object]) -> list[Any] | None:
        """Return the leaves of a call, or None unless it has exactly the exported containers."""
        leaves: list[Any] = []
        if len(args) != self.count or list(kwargs) != self.keywords:
            return None
        return leaves if collect(self.outline, (*args, *kwargs.values()), leaves) else None

    def check_leaves(self, leaves: Sequence[object], is_plain: bool = False) -> None:
        """Raise unless the leaves have the traced kinds, and sizes and dtypes that it takes."""
        if self.is_whole and not (is_plain or self._are_plain(leaves)):
            self._check_kinds(leaves)
        if self.sizes and not torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            self.sizes(self.shapes_of(leaves))
        if self.tensors and self.tensors.is_needed:
            problems = Problems()
            self.tensors.add_problems(leaves, problems)
            headline = f"the call does not fit {self.call.title}"
            problems.raise_any(headline, SizeError, patch="read-inputs")

    def shapes_of(self, leaves: Sequence[Any]) -> tuple[Any, ...]:
        if not self.constants:
            try:
                return tuple([leaf.shape for leaf in leaves])
            except AttributeError:
                pass
        return tuple(map(_shape, self.leaves, leaves))

    def has_constants(self, leaves: Sequence[Any]) -> bool:
        """Return whether each constant has the value that it was exported with."""
        for number, value in self.constants:
            if type(leaves[number]) is not type(value) or leaves[number] != value:
                return False
        return True

    def _are_plain(self, leaves: Sequence[object]) -> bool:
        """Return whether tensors and constants are in their places, so only sizes can differ."""
        if not self.is_whole:
            return False
        if not self.constants:
            return all([issubclass(cls, torch.Tensor) for cls in set(map(type, leaves))])  # noqa: C419
        return self.has_constants(leaves) and all(
            isinstance(leaf, torch.Tensor) if torch.is_tensor(node.value) else type(leaf) is int
            for leaf, node in zip(leaves, self.leaves, strict=True)
            if node.kind is Kind.TENSOR
        )

    def _check_kinds(self, leaves: Sequence[object]) -> None:
        problems = Problems()
        is_retraced = any(map(_compat.is_traced, leaves))
        for node, leaf in zip(self.leaves, leaves, strict=False):
            if is_retraced and type(node.value) is bool and leaf in (0, 1):
                leaf = bool(leaf)  # decomposing passes it as an int
            if torch.is_tensor(node.value):
                if not (torch.is_tensor(leaf) or (node.value.dim() == 0 and _is_number(leaf))):
                    problems.add(
                        node.path, f"the program takes a tensor, the call has {with_article(leaf)}"
                    )
            elif isinstance(node.value, torch.SymInt):
                if _kind(leaf) is not int:
                    problems.add(
                        node.path, f"the program takes an int, the call has {with_article(leaf)}"
                    )
            elif _is_literal(node.value) and not _is_same(leaf, node.value):
                problems.add(node.path, f"was {node.value!r} at export, the call has {leaf!r}")
        problems.raise_any(f"the call does not fit {self.call.title}", SizeError)

    def check_aliases(self, leaves: Sequence[object]) -> None:
        """Raise if a written input is also passed as one that would miss the write."""
        if not (self.aliases.written and self.is_whole):
            return
        problems = Problems()
        for written, other in self.aliases.conflicts(leaves):
            problems.add(
                self.leaves[written].path,
                f"is written to, and shares memory with {self.leaves[other].path}; pass a copy",
            )
        problems.raise_any(f"the call does not fit {self.call.title}", CallError)


def has_proxy(values: Sequence[object]) -> bool:
    return any([issubclass(cls, torch.fx.Proxy) for cls in set(map(type, values))])  # noqa: C419


def _is_being_traced(leaves: Sequence[object]) -> bool:
    """Return whether the call is a trace, which starts no collective and may be done anywhere."""
    return bool(capture.current.get()) or any(map(_compat.is_traced, leaves)) or has_proxy(leaves)


def _shape(node: TreeNode, leaf: object) -> Any:
    if isinstance(node.value, torch.SymInt):
        return (leaf,)
    return getattr(leaf, "shape", ()) if node.kind is Kind.TENSOR else ()


def _is_literal(value: object) -> bool:
    return isinstance(value, int | float | str)


def _is_number(value: object) -> bool:
    return _kind(value) in (bool, int, float)


def _kind(value: object) -> type:
    """Return what decides the dtype of a result. A numpy scalar counts as Python's."""
    if isinstance(value, bool | torch.SymBool):
        return bool
    if isinstance(value, numbers.Integral | torch.SymInt):
        return int
    if isinstance(value, numbers.Real | torch.SymFloat):
        return float
    return str if isinstance(value, str) else type(value)


def _is_same(given: object, traced: object) -> bool:
    if _kind(given) is not _kind(traced):
        return False
    # NaN does not equal itself, and yet a traced NaN must match a given one.
    return bool(given == traced or (given != given and traced != traced))


def _assert_sizes(program: ExportedProgram, leaves: Sequence[Any]) -> None:
    """Run those assertions of the graph that need nothing but arithmetic on its inputs."""
    values = dict(zip(user_inputs(program), leaves, strict=False))
    for node in program.graph.nodes:
        is_assertion = node.target is torch.ops.aten._assert_scalar.default
        is_wanted = is_assertion or NodeInfo(node).is_arithmetic
        if is_wanted and all(each in values for each in node.all_input_nodes):
            call: Any = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*call[0], **call[1])

"""Read a node of an exported graph."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from ... import _compat
from ..._specs.programs.symbols import settled_size, static_size
from ..sizes.lines import line_of

if TYPE_CHECKING:
    import sympy

# The arguments of one call of an operator, by the names in its schema.
NamedArguments = dict[str, Any]

COLLECTIVE_NAMESPACES = (
    "c10d",
    "c10d_functional",
    "_c10d_functional",
    "_c10d_functional_autograd",
    "_dtensor",
)


@dataclass(frozen=True, slots=True)
class NodeInfo:
    """What a node calls, with which arguments, and for which line of the model."""

    node: Node

    def __str__(self) -> str:
        """Return its operator and the model's line, for a message."""
        name = str(self.target) if self.is_operator else self.name
        return f"{name}, at {self.line}" if self.line else name

    @property
    def target(self) -> Any:
        """What it calls, without fx's type, which knows nothing of operators."""
        return self.node.target

    @property
    def name(self) -> str:
        """The bare name of what it calls: `view` for each overload of `aten.view`."""
        return _compat.name_of_function(self.target)

    @property
    def namespace(self) -> str | None:
        return getattr(self.target, "namespace", None)

    @property
    def schema(self) -> torch.FunctionSchema:
        return _compat.schema_of(self.target)

    @property
    def arguments(self) -> NamedArguments:
        """The arguments of its operator, with the defaults of the schema."""
        parameters = self.schema.arguments
        defaults = {each.name: each.default_value for each in parameters}
        by_position = dict(zip(defaults, self.node.args, strict=False))
        return defaults | by_position | dict(self.node.kwargs)

    @property
    def line(self) -> str:
        """The model's file and line. Empty if torch has not kept them."""
        return line_of(self.node)

    @property
    def shape(self) -> list[int | sympy.Expr]:
        """The sizes of its tensor: a number for each static axis, and else an expression."""
        shape = value_of(self.node).shape
        return [settled_size(x) if static_size(x) is None else static_size(x) for x in shape]

    @property
    def group_name(self) -> str | None:
        """Torch's name for the process group, if it is a collective that names one."""
        name = self.arguments.get("group_name") if self.is_collective else None
        return name if isinstance(name, str) else None

    @property
    def is_operator(self) -> bool:
        """Whether it calls an operator that has a schema."""
        return isinstance(self.target, _compat.OpOverload)

    @property
    def is_higher_order(self) -> bool:
        """Whether it calls a subgraph, as `cond` does."""
        return isinstance(self.target, _compat.HigherOrderOperator)

    @property
    def is_block(self) -> bool:
        """Whether it runs a subgraph under `no_grad` or `autocast`. Decomposing inlines those."""
        return self.node.op == "call_function" and self.name.startswith("wrap_with_")

    @property
    def is_collective(self) -> bool:
        """Whether it is an operator of torch.distributed, which includes waiting for a result."""
        return self.namespace in COLLECTIVE_NAMESPACES

    @property
    def is_view(self) -> bool:
        """Whether its schema declares the result a view."""
        return getattr(self.target, "is_view", False)

    @property
    def is_arithmetic(self) -> bool:
        """Whether it computes a number. Once loaded, a test that always holds gives `True`."""
        numbers = torch.SymInt | torch.SymFloat | torch.SymBool | bool
        return self.node.op == "call_function" and isinstance(value_of(self.node), numbers)

    @property
    def gives_tensors(self) -> bool:
        return any(map(torch.is_tensor, pytree.tree_leaves(value_of(self.node))))

    def has_tag(self, tag: torch.Tag) -> bool:
        return tag in getattr(self.target, "tags", ())


def value_of(argument: object) -> Any:
    """Return the traced value of a node, or a plain argument itself."""
    return argument.meta.get("val") if isinstance(argument, Node) else argument

"""The private names of torch that only this folder needs."""

from __future__ import annotations

import copy
import importlib
import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.export import ExportedProgram

if TYPE_CHECKING:
    pass

from .._compat import RELEASE, tensors_of


def with_weights(
    program: ExportedProgram, change: Callable[[torch.Tensor], torch.Tensor]
) -> ExportedProgram:
    """A copy in which tied weights are still one."""
    changed = {id(each): change(each) for each in tensors_of(program).values()}
    copied = copy.copy(program)
    copied._state_dict, copied._constants = (
        {name: changed.get(id(each), each) for name, each in holder.items()}
        for holder in (program.state_dict, program.constants)
    )
    return copied


def serialize(program: ExportedProgram) -> Any:
    """Without its example, which would be pickled."""
    from torch._export.serde import serialize

    copied = copy.copy(program)
    copied._example_inputs = ((), {})
    return serialize.serialize(copied)


def deserialize_artifact(artifact: Any) -> ExportedProgram:
    from torch._export.serde import serialize

    return serialize.deserialize(artifact)


def holds_constant(value: object) -> bool:
    """Whether a file can hold this argument of a node, which is no plain number or name."""
    is_operator = isinstance(value, torch._ops.OperatorBase | torch.SymInt)
    return is_operator or (isinstance(value, complex) and RELEASE >= (2, 9))


def register_higher_order_operators() -> None:
    """Each is registered when its module is imported, which tracing does and `load` does not."""
    import torch._higher_order_ops as package

    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)


def schema_version() -> tuple[int, int]:
    from torch._export.serde.schema import SCHEMA_VERSION

    major, minor = SCHEMA_VERSION
    return major, minor


def deserialize(
    graph: bytes, weights: bytes, constants: bytes, examples: bytes, opsets: dict[str, int] | None
) -> ExportedProgram:
    """Load a program from the entries of an archive, on 2.4 or later."""
    from torch._export.serde import serialize

    artifact = serialize.SerializedArtifact(graph, weights, constants, examples)
    return serialize.deserialize(artifact, opsets)

"""The private names of torch that only this folder needs."""

from __future__ import annotations

import copy
import importlib
import pkgutil
from typing import Any

import torch
from torch.export import ExportedProgram

from .._compat import RELEASE
from .._patches.steps import step


def serialize(program: ExportedProgram) -> Any:
    """Serialise a program without its example, which would be pickled."""
    from torch._export.serde import serialize

    copied = copy.copy(program)
    copied._example_inputs = ((), {})
    return serialize.serialize(copied)


def deserialize_artifact(artifact: Any) -> ExportedProgram:
    from torch._export.serde import serialize

    return serialize.deserialize(artifact)


def holds_constant(value: object) -> bool:
    """Return whether a file can hold this argument of a node, which is no plain number or name."""
    is_operator = isinstance(value, torch._ops.OperatorBase | torch.SymInt)
    return is_operator or (isinstance(value, complex) and RELEASE >= (2, 9))


@step("loaded-blocks")
def register_higher_order_operators() -> None:
    """Import the modules that register them, which tracing does and `load` does not."""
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

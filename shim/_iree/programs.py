"""Bring a file, a program or several of them into one module, in which they share their weights."""

from __future__ import annotations

import os
from collections.abc import Mapping

import torch
from iree.turbine import aot
from iree.turbine.aot.compiled_module import ExportTargetDef
from torch.export import ExportedProgram

from .._calls.program.weights import Weights
from .._calls.trials.tolerance import outline
from .._errors import Problems, with_article
from .._files.devices import portable
from .._progress import phase
from .._verify.identical import same_values
from .run.archives import File
from .run.module import Module

Program = ExportedProgram | File
_HEADLINE = "cannot compile these programs as one module"
_RULE_FOR_NAMES = (
    "use letters, digits and underscores, begin with a letter, and avoid `binary` and `save`"
)


def loaded(programs: Program | Mapping[str, Program]) -> dict[str, ExportedProgram]:
    """Load each program, by the name of its entry point. Weights of one name become one tensor."""
    named = programs if isinstance(programs, Mapping) else {"main": programs}
    problems = Problems()
    for name, each in named.items():
        if not _can_be_an_attribute(name):
            problems.add(repr(name), f"cannot name an entry point; {_RULE_FOR_NAMES}")
        if not isinstance(each, ExportedProgram | str | os.PathLike):
            problems.add(str(name), f"is {with_article(each)}, and no exported program or path")
    if not named:
        problems.add("", "there are none")
    problems.raise_any(_HEADLINE)
    with phase("loading"):
        return _sharing({name: portable(x) for name, x in named.items()})


def imported(programs: Mapping[str, ExportedProgram]) -> Module:
    """Import programs into one module, with an entry point for each."""
    holder = aot.FxPrograms()
    holder.programs = {name: ExportTargetDef(each) for name, each in programs.items()}
    with phase("importing"):
        return Module.of(aot.export(holder))


def _can_be_an_attribute(name: object) -> bool:
    is_word = isinstance(name, str) and name.isascii() and name.isidentifier()
    return is_word and not str(name).startswith("_") and name not in ("binary", "save")


def _sharing(programs: dict[str, ExportedProgram]) -> dict[str, ExportedProgram]:
    if len(programs) == 1:
        return programs
    problems = Problems()
    first: dict[str, tuple[str, torch.Tensor]] = {}  # by name: the first program that has it
    same_as: dict[torch.Tensor, torch.Tensor] = {}  # a tensor hashes by its identity

    def shared(tensor: torch.Tensor) -> torch.Tensor:
        return shared(same_as[tensor]) if tensor in same_as else tensor

    for entry, program in programs.items():
        # The name of a constant, such as `lifted_tensor_0`, says nothing of what it is.
        constants = set(program.graph_signature.lifted_tensor_constants)
        for name, tensor in Weights(program).items():
            owner, theirs = first.setdefault(name, (entry, tensor))
            if shared(tensor) is shared(theirs):
                continue
            difference = _difference(theirs, tensor)
            if difference is None:
                same_as[shared(tensor)] = shared(theirs)
            elif name not in constants:
                problems.add(name, f"has {difference} in {owner} and in {entry}")
    problems.raise_any(_HEADLINE)
    return {entry: Weights(program).program_with(shared) for entry, program in programs.items()}


def _difference(one: torch.Tensor, other: torch.Tensor) -> str | None:
    if outline(one) != outline(other):
        return f"different types, {outline(one)} and {outline(other)},"
    if _marks(one) != _marks(other):
        return "different devices or external names"
    # The values of such a weight come from an archive or a checkpoint, by its name.
    is_external = aot.ExternalTensorTrait.get(one) is not None or (one.is_meta and other.is_meta)
    return None if is_external or same_values(one, other) else "different values"


def _marks(tensor: torch.Tensor) -> tuple[object, ...]:
    return aot.DeviceTensorTrait.get(tensor), aot.ExternalTensorTrait.get(tensor)

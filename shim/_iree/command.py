"""`python -m shim compile`: from saved programs to IREE's own files."""

from __future__ import annotations

import contextlib
import logging
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from iree.turbine import aot
from iree.turbine.support.conversions import TORCH_DTYPE_TO_IREE_TYPE_ASM as _ASM
from torch.export import ExportedProgram

from .. import _compat
from .._errors import StructureError
from .._explain.explain import explain
from .._files import commands
from .._files.targets import drafted, raise_if_full
from . import pipeline, programs
from .run.archives import Archives
from .run.compiler import PORTABLE, Compiler, expanded, names_a_target, require_one_release
from .run.entry import Entry
from .run.progress import log, phase


def run(files: Sequence[str], output: str, weights: str | None, flags: Sequence[str]) -> None:
    """Compile and check. Nothing is written unless the code is right, or cannot be run here."""
    require_one_release()
    flags = expanded(flags)
    flags = flags if names_a_target(flags) else [*PORTABLE, *flags]
    if weights and not weights.endswith(".irpa"):
        raise StructureError(f"{weights}: IREE knows an archive by the suffix .irpa")
    by_name = _by_entry_point(files)
    commands.check_paths(by_name.values(), [output, weights] if weights else [output])
    with _progress_shown(), contextlib.ExitStack() as drafts:
        binary = Path(drafts.enter_context(drafted(output)))
        archive = Path(drafts.enter_context(drafted(weights))) if weights else None
        with phase("loading"):
            loaded = programs.loaded(by_name)
        if archive:
            _externalize(loaded, archive)
        with phase("importing"):
            module = programs.imported(loaded, flags)
        is_read = archive and any(each.external for each in module.globals)
        archives = Archives(archive if archive and is_read else (), module.globals)
        # Only a module with accessors shows its state, so such a one is checked first.
        opened = module.with_accessors()
        modules = [opened, module] if opened.accessible else [module]
        for each in modules:
            compiler = Compiler(each.mlir, each.programs, flags)
            built = pipeline.build(pipeline.Job(each, compiler, archives, True), compiler.targets())
        binary.write_bytes(built.binary)
    for entry in module.entries:
        print(f"{entry.name}: {explain(entry.program)}\n")
        print(shlex.join(_command_for(entry, output, weights, compiler.devices)), end="\n\n")


def _by_entry_point(files: Sequence[str]) -> dict[str, str]:
    """A file without a name is `main` if it is alone, and otherwise has its own stem."""
    found = {}
    for text in files:
        name, equals, file = text.partition("=")
        if not equals or os.path.exists(text):
            name = "main" if len(files) == 1 else Path(text).stem
            file = text
        if name in found:
            raise StructureError(f"two files are called {name!r}; give each as NAME=FILE")
        found[name] = file
    return found


def _externalize(loaded: Mapping[str, ExportedProgram], archive: Path) -> None:
    """Mark each weight and buffer as external, and save it once, under its first name."""
    builder = aot.ParameterArchiveBuilder()
    for program in loaded.values():
        signature = program.graph_signature
        tensors = _compat.tensors_of(program)
        for name in (*signature.parameters, *signature.buffers):
            tensor = tensors[name]
            # The importer copies a tensor of bools, which loses the mark.
            if aot.ExternalTensorTrait.get(tensor) is None and tensor.dtype != torch.bool:
                aot.ExternalTensorTrait(external_scope="model", external_name=name).set(tensor)
                builder.add_tensor(name, tensor)
    try:
        builder.save(archive)
    except Exception:
        raise_if_full(archive)
        raise


def _command_for(entry: Entry, output: str, weights: str | None, devices: int) -> Iterator[str]:
    """The words of a command that runs the function on zeros, at the sizes of its trace."""
    yield from ("iree-run-module", f"--module={output}", f"--function={entry.name}")
    yield from ["--device=local-task"] * devices
    if weights:
        yield f"--parameters=model={weights}"
    assert entry.check.sizes
    for at in entry.taken:
        traced = entry.check.leaves[at].value
        shape = entry.check.sizes.contract.example[at]
        if torch.is_tensor(traced):
            yield f"--input={'x'.join([*map(str, shape), _ASM[traced.dtype]])}=0"
        else:
            yield f"--input={shape[0]}"


@contextlib.contextmanager
def _progress_shown() -> Iterator[None]:
    handler = logging.StreamHandler()
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.setLevel(level)
        log.removeHandler(handler)

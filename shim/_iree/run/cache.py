"""Keep compiled code in a folder, under a digest of all that it depends on."""

from __future__ import annotations

import hashlib
import json
import platform
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch.export import ExportedProgram

from ..._files.targets import drafted
from ..._patches import VERSION
from ..._patching.changes import installed
from ..._progress import log
from ..targets import Target, features_here
from .archives import Archives, File
from .compiler import Compiler

_DAMAGE = (OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error)


class Built(NamedTuple):
    """A binary, and what is known of it."""

    is_tuned: bool
    binary: bytes
    cannot_run: str = ""  # why this machine cannot run it
    is_right: bool = False  # whether the check has shown that, for every entry point


def path_of(
    folder: File,
    compiler: Compiler,
    programs: Sequence[ExportedProgram],
    target: Target,
    archives: Archives,
) -> Path:
    """Return where the entry for this build is, or is to be."""
    digest = hashlib.sha256()
    compiler.mlir.write_bytecode(SimpleNamespace(write=digest.update))
    # The programs count too, since the check compared the code with them.
    for program in programs:
        digest.update(str(program.graph).encode())
    for files in archives.files.values():
        for name in files:
            with open(name, "rb") as file:
                while chunk := file.read(2**24):
                    digest.update(chunk)
    releases = VERSION, torch.__version__, installed("iree-base-compiler")
    flags = compiler.all_flags(target)
    digest.update(
        repr((releases, flags, list(archives.files), platform.machine(), features_here())).encode()
    )
    return Path(folder, f"{digest.hexdigest()}.zip")


def look_up(path: Path) -> Built | None:
    """Read an entry. None if it is missing, or fails the checksums of its zip file."""
    try:
        with zipfile.ZipFile(path) as entry:
            about = json.loads(entry.read("about.json"))
            binary = entry.read("model.vmfb")
            return Built(about["is_tuned"], binary, about["cannot_run"], about["is_right"])
    except _DAMAGE as error:
        log.info("compile_iree finds no whole entry in its cache: %s", error)
        return None


def write(path: Path, built: Built) -> None:
    """Write an entry beside its place and rename it, so that a reader sees all of it or none."""
    about = {"is_tuned": built.is_tuned, "cannot_run": built.cannot_run, "is_right": built.is_right}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with drafted(path) as draft, zipfile.ZipFile(draft, "w") as entry:
            entry.writestr("about.json", json.dumps(about))
            entry.writestr("model.vmfb", built.binary)
    except OSError as error:
        log.warning("compile_iree cannot write to its cache: %s", error)

"""`save` and `load`, and the same for packages: torch's archive, with a record for each program."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch.export import ExportedProgram

from .. import _compat
from .._calls.program import record
from .._errors import LoadError, StructureError, joined, made_by
from .._patches import VERSION, is_in_force, patcher
from .._patches.steps import no_context, step
from .._patching.changes import release_of
from . import (
    arithmetic,
    container,
    custom_operators,
    devices,
    graphs,
    internals,
    migration,
    parsing,
    refusals,
    targets,
    weights,
)
from .container import MAIN, Archive, File
from .vetting import libraries
from .vetting.loading import TRUST, Loading, Unsafe, vetted

Programs = Mapping[str, ExportedProgram]
_Result = TypeVar("_Result")

# Set within `save` and `load`, which call the functions for packages that we wrap too.
_is_nested = ContextVar("is_nested", default=False)

# Other callers need these three whether or not the patch is in force.
_needs_migration = step("older-files")(migration.is_needed)
_checksums_checked = step("damaged-files", otherwise=no_context)(Archive.checksums_checked)
_why_it_is_no_program = step("other-files")(container.why_it_is_no_program)


def save(write: Callable[..., Any], ep: ExportedProgram, f: File, **options: object) -> None:
    """Save a program with its record."""
    if not isinstance(ep, ExportedProgram):
        write(ep, f, **options)
    else:
        _save(lambda target, programs: write(programs[MAIN], target, **options), f, {MAIN: ep})


def package(
    write: Callable[..., Any], f: File, *, exported_programs: object = None, **options: object
) -> object:
    """Save a package, with a record for each of its programs."""
    given = exported_programs
    programs = {MAIN: given} if isinstance(given, ExportedProgram) else given
    if _is_nested.get() or not (programs and isinstance(programs, dict)):
        return write(f, exported_programs=given, **options)
    _save(lambda target, each: write(target, exported_programs=each, **options), f, programs)
    return os.fspath(f) if isinstance(f, os.PathLike) else f


def load(read: Callable[..., Any], f: File, **options: Any) -> ExportedProgram:
    """Load a program with its record, and migrate it if its schema is an earlier one."""

    def read_or_migrate() -> ExportedProgram:
        with container.opened(f) as archive:
            if archive and _needs_migration(archive.entries):
                return migration.load(archive.entries, **options)
        program: ExportedProgram = read(f, **options)
        return program

    return _load(read_or_migrate, f, lambda program: {MAIN: program}, Loading())


def load_package(read: Callable[..., Any], f: File, **options: object) -> object:
    """Load a package, with the record of each of its programs, and none of its libraries yet."""
    if _is_nested.get():
        return read(f, **options)

    def load_libraries() -> Mapping[str, object]:
        with _nested(), vetted(Loading(state.has_contracts, hides_libraries=False)):
            runners: Mapping[str, object] = read(f, **options).aoti_runners
        return runners

    state = Loading()
    contents = _load(functools.partial(read, f, **options), f, lambda x: x.exported_programs, state)
    if state.libraries:
        contents.aoti_runners = libraries.Runners(state.libraries, load_libraries)
    return contents


def _save_in_place(write: Callable[[File, Programs], object], f: File, programs: Programs) -> None:
    with _nested():
        write(f, programs)


@step("whole-files", otherwise=_save_in_place)
def _save(write: Callable[[File, Programs], object], f: File, programs: Programs) -> None:
    """Write programs through torch's `write`, and add their records to the archive."""
    records = _records_of(programs)
    with graphs.lock:
        programs = {name: _storable(each) for name, each in programs.items()}
    with targets.written_whole(f) as target:
        try:
            with graphs.lock, _nested(), parsing.without_sorting(programs.values()):
                write(target, programs)
        except Exception as error:
            targets.raise_if_full(target)
            _refuse_unheld(programs, error)
            raise
        is_rewound = not isinstance(target, str | os.PathLike) and target.tell() == 0
        with targets.opened_for_update(target) as file, zipfile.ZipFile(file, "a") as entries:
            for name, text in records.items():
                Archive(entries).add_record(name, text)
        if is_rewound and not isinstance(target, str | os.PathLike):
            target.seek(0)


def _storable(program: ExportedProgram) -> ExportedProgram:
    """Return the program, or a copy that this release can write and read back."""
    program = arithmetic.storable(program)
    program = devices.without_traits(program)
    program = weights.with_plain_values(program)
    _rehearse(program)
    return program


@step("unheld-programs")
def _refuse_unheld(programs: Programs, error: Exception) -> None:
    """After a failed write, raise an error that names what a file cannot hold, if there is any."""
    for program in programs.values():
        refusal = refusals.for_writing(program, error)
        if refusal is not error:
            raise refusal from error


@step("unheld-programs")
def _rehearse(program: ExportedProgram) -> None:
    """Refuse a graph that torch writes and cannot read. One that it cannot write fails later."""
    if refusals.is_ordinary(program):
        return
    try:
        artifact = internals.serialize(weights.without_values(program))
    except Exception as error:
        # Torch reads back what it has serialised, and asserts that it could.
        if isinstance(error, AssertionError):
            raise joined(refusals.for_reading_back(program, error), error) from error
        return
    try:
        internals.deserialize_artifact(artifact)
    except Exception as error:
        raise refusals.for_reading_back(program, error) from error


@step("saved-record", otherwise=lambda _: {})
def _records_of(programs: Programs) -> dict[str, bytes]:
    shared = weights.shared_between(programs)
    return {name: _record_of(each, shared[name]) for name, each in programs.items()}


def _record_of(program: ExportedProgram, shared: weights.Shared) -> bytes:
    extra = {
        "shim": VERSION,
        "weights": weights.describe(program, shared),
        "devices": devices.describe(program),
    }
    text = record.as_text(record.Record.of(program), **extra).encode()
    try:
        record.within_limits(text)
    except ValueError as error:
        raise StructureError(f"the program's record could not be loaded again: {error}") from None
    return text


def _load(
    read: Callable[[], _Result], f: File, programs_in: Callable[[_Result], Programs], state: Loading
) -> _Result:
    """Read a file through torch's `read`, and restore the record of each program in it."""
    patcher.run_probes()
    internals.register_higher_order_operators()
    is_path = isinstance(f, str | os.PathLike)
    with container.opened(f) as archive, contextlib.ExitStack() as stack:
        texts = {name: archive.record_of(name) for name in archive.graphs()} if archive else {}
        if archive:
            custom_operators.register(archive, texts.values())
        state.has_contracts = bool(texts) and all(map(_replaces_guards, texts.values()))
        if archive and texts:
            stack.enter_context(_checksums_checked(archive, meanwhile=is_path))
        if not isinstance(f, str | os.PathLike) and archive:
            f.seek(archive.position)
        try:
            with _nested(), patcher.hooked("slow-loading"), vetted(state):
                result = read()
        except Unsafe as error:
            raise LoadError(
                f"{container.name_of(f)} is refused, since {error}. For a file that you trust, "
                f"{TRUST}=1 switches these checks off.\n{made_by('inert-files')}"
            ) from None
        except Exception as error:
            reason = _why_unreadable(f, archive, error)
            if reason:
                refusal = LoadError(f"{container.name_of(f)} {reason}")
                raise joined(refusal, error) from error
            raise
    programs = programs_in(result)
    for name, program in programs.items():
        graphs.restore_deques(program)
        graphs.restore_bools(program)
        text = texts.get(name)
        if text is not None:
            _restore_record(program, text, container.record_entry(name))
    if len(programs) > 1:
        records = {name: json.loads(text) for name, text in texts.items() if text}
        weights.share(programs, {name: x.get("weights") or {} for name, x in records.items()})
    return result


def _replaces_guards(text: bytes | None) -> bool:
    """Return whether a record leaves no work for torch's guards. A damaged one is refused later."""
    return bool(text and b'"needs_torch_guards": false' in text and is_in_force("size-contract"))


def _why_unreadable(f: File, archive: Archive | None, error: Exception) -> str | None:
    """Say why a file has failed to load, if the shim can tell."""
    is_damaged = archive and type(error) is zipfile.BadZipFile
    # These errors name their cause already.
    if isinstance(error, StructureError | OSError) or is_damaged:
        return None
    reason = _why_it_is_no_program(f)
    if reason or not archive:
        return reason
    device = devices.missing_in(archive)
    if device:
        return (
            f"holds tensors on {device}, which this machine lacks. Load it on one that has it, "
            "move it with torch.export.passes.move_to_device_pass, and save it again."
        )
    writer = _later_writer(archive)
    if writer:
        return (
            f"was saved by torch {writer}, and torch {torch.__version__} cannot load it. "
            f"Load it with torch {writer} or later, or export the model again on this one."
        )
    operators = custom_operators.missing_in(archive)
    if operators:
        return (
            f"calls {operators[0]!r:.200}, which no library has registered. Import the one that "
            "defines it first; the shim's commands take --import MODULE."
        )
    return None


@step("saved-record")
def _restore_record(program: ExportedProgram, text: bytes, entry: str) -> None:
    try:
        found = record.from_file(text, program)
        about = json.loads(text)
        if about.get("weights"):
            weights.restore(program, about["weights"])
        if about.get("devices"):
            devices.restore(program, about["devices"])
    except StructureError as error:
        raise LoadError(f"the file's record, {entry}, is newer than this shim: {error}") from None
    except Exception as error:
        raise LoadError(f"the file's record, {entry}, is refused as damaged: {error!r}") from error
    if any(each is not None for each in found):
        found.store_in(program)


@step("newer-files")
def _later_writer(archive: Archive) -> str | None:
    """Return the release that saved the file, if it is later than this one."""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        for entry in archive.graphs().values():
            writer = migration.writer_of(json.loads(archive.read(entry)))
            return writer if release_of(writer) > _compat.RELEASE else None
    return None


@contextlib.contextmanager
def _nested() -> Iterator[None]:
    token = _is_nested.set(True)
    try:
        yield
    finally:
        _is_nested.reset(token)

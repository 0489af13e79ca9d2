"""A save leaves the old file or a new one, and a command loses none."""

import contextlib
import os
import resource
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

import pytest
import torch
from torch.export import export

from shim.__main__ import main

from ..support import assert_runs, module, t


def weighted(value):
    return export(module(lambda self, x: x * self.w, w=torch.full((300_000,), value)), (t(1),))


def value_in(file):
    return torch.export.load(file).state_dict["w"].unique().item()


@pytest.fixture
def path(tmp_path):
    torch.export.save(weighted(1.0), tmp_path / "model.pt2")
    return tmp_path / "model.pt2"


@pytest.mark.mends("whole-files", fails="yesterday")
def test_a_failed_save_leaves_the_file_whole(tmp_path):
    path = tmp_path / "model.pt2"
    path.write_bytes(b"yesterday's program")
    with pytest.raises((AttributeError, TypeError, AssertionError)):
        torch.export.save(weighted(1.0), path, extra_files={"note": object()})
    assert path.read_bytes() == b"yesterday's program"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_an_interrupted_save_leaves_the_old_file(path, step, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    program = weighted(2.0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(os, step, interrupt)
        torch.export.save(program, path)
    assert (value_in(path), list(path.parent.iterdir())) == (1, [path])


def test_a_symbolic_link_and_the_mode_stay_and_a_hard_link_keeps_the_old_file(path):
    hard, soft = path.with_name("hard.pt2"), path.with_name("soft.pt2")
    path.chmod(0o640)
    os.link(path, hard)
    soft.symlink_to(path)
    with open(path, "rb") as reader:
        torch.export.save(weighted(2.0), soft)
        assert value_in(reader) == 1
    assert (value_in(path), value_in(hard)) == (2, 1)
    assert sorted(path.parent.iterdir()) == [hard, path, soft]
    assert (soft.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o640)


def test_an_empty_file_is_written_in_place():
    for name in (lambda file: file.name, lambda file: f"/dev/fd/{file.fileno()}"):
        with tempfile.NamedTemporaryFile(suffix=".pt2") as file:
            torch.export.save(weighted(1.0), name(file))
            assert value_in(BytesIO(file.read())) == 1


def test_a_pipe_is_written_in_place(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.pt2")
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(pipe.read_bytes)
        torch.export.save(weighted(1.0), pipe)
    assert value_in(BytesIO(received.result())) == 1
    assert pipe.is_fifo()


@pytest.mark.parametrize("exists", [False, True])
def test_saves_that_race_leave_one_whole_file(tmp_path, exists):
    programs = [weighted(1.0), weighted(2.0)]
    for number in range(5):
        path = tmp_path / f"{number}.pt2"
        if exists:
            path.write_bytes(b"old")
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(torch.export.save, programs, [path, path]))
        assert value_in(path) in (1, 2)
    assert len(list(tmp_path.iterdir())) == 5


@contextlib.contextmanager
def room_for(size):
    """As on a full disk, a write beyond this size fails."""
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_is_named_and_leaves_the_old_file(path):
    program = weighted(2.0)
    with pytest.raises(OSError, match=r"File too large: .*model.pt2'$"), room_for(500_000):
        torch.export.save(program, path)
    assert (value_in(path), list(path.parent.iterdir())) == (1, [path])


def test_where_no_draft_can_be_made_only_an_open_file_is_written(path, monkeypatch):
    def refuse(folder, *_):
        raise PermissionError(13, "Permission denied", folder)

    program = weighted(2.0)
    monkeypatch.setattr(os, "mkdir", refuse)
    with pytest.raises(PermissionError, match=r"pass an open file: .*model.pt2"):
        torch.export.save(program, path)
    assert value_in(path) == 1
    with open(path, "wb") as file:
        torch.export.save(program, file)
    assert_runs(torch.export.load(path), lambda x: x * torch.full((300_000,), 2.0), t(1))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("compile model.pt2 -o model.pt2", "is an input too"),
        ("compile main=model.pt2 -o ./alias.pt2", "is an input too"),
        ("link model.pt2 -o model.pt2", "is an input too"),
        ("compile model.pt2 -o m.irpa --weights m.irpa", "for two outputs"),
        ("compile absent.pt2 -o m.vmfb", "absent.pt2 cannot be read: No such file"),
        ("explain absent.pt2", "absent.pt2 cannot be read: No such file"),
        ("link . -o out.pt2", "Is a directory"),
        ("link model.pt2 -o .", "is a folder"),
        ("compile model.pt2 -o absent/m.vmfb", "there is no folder"),
    ],
)
def test_a_command_refuses_bad_paths_in_one_line(path, command, message, monkeypatch, capsys):
    monkeypatch.chdir(path.parent)
    path.with_name("alias.pt2").symlink_to(path)
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert (value_in(path), len(list(path.parent.iterdir()))) == (1, 2)


def test_a_binary_is_no_program(tmp_path, capsys):
    program, binary = str(tmp_path / "m.pt2"), str(tmp_path / "m.vmfb")
    torch.export.save(export(torch.nn.ReLU(), (t(3),)), program)
    assert main(["compile", program, "-o", binary]) == 0
    assert main(["explain", binary]) == 1
    assert capsys.readouterr().err.endswith("Run it with iree-run-module.\n")

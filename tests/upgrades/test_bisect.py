"""`bisect` finds the smallest setting with which a command passes."""

import sys

import pytest

from shim.__main__ import main

from ..support import ROOT


def bisected(condition, capsys, monkeypatch):
    """The command passes if the condition holds for `on`, the patches that are not left out."""
    monkeypatch.chdir(ROOT)
    code = "import shim, sys; found = shim.status()\n"
    code += "on = {x.id for x in found.patches if found.active and x.state != 'left out'}\n"
    exit_code = main(["bisect", "--", sys.executable, "-c", f"{code}sys.exit(not ({condition}))"])
    return exit_code, capsys.readouterr().out.splitlines()


@pytest.mark.parametrize(
    ("condition", "setting"),
    [
        ("{'named-axes', 'threads'} <= on", "named-axes,threads"),
        ("'small-sizes' not in on", "-small-sizes"),
    ],
)
def test_the_last_line_is_the_setting(condition, setting, capsys, monkeypatch):
    exit_code, lines = bisected(condition, capsys, monkeypatch)
    assert (exit_code, lines[-1]) == (0, f"TORCH_EXPORT_SHIM={setting}")


@pytest.mark.parametrize(("condition", "verb"), [("True", "passes"), ("False", "fails")])
def test_a_command_that_does_not_depend_on_the_shim(condition, verb, capsys, monkeypatch):
    exit_code, lines = bisected(condition, capsys, monkeypatch)
    assert exit_code == 1
    assert f"{verb} with the shim and without it" in lines[0]


def test_a_flaky_command(tmp_path, capsys, monkeypatch):
    grows = f"open({str(tmp_path / 'count')!r}, 'a')"
    exit_code, lines = bisected(
        f"(f := {grows}).write('x') and f.flush() or f.tell() % 2", capsys, monkeypatch
    )
    assert exit_code == 1
    assert "flaky" in lines[0]

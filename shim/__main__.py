"""The command line: `python -m shim --help` lists its commands."""

from __future__ import annotations

import argparse
import gc
import importlib
import json
import os
import runpy
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

from . import StructureError, __version__, _patches, status
from ._upgrades import bisecting


def main(argv: list[str]) -> int:
    """Run one command, and return its exit code."""
    match argv:  # what follows the script is the script's, even --help or --
        case ["matrix", *args]:
            return _run_matrix(args)
        case ["run", "-m", module, *args]:
            sys.argv = [module, *args]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
            return 0
        case ["run", script, *args] if not script.startswith("-") and os.path.exists(script):
            sys.argv = [script, *args]
            if not getattr(sys.flags, "safe_path", False):
                sys.path[0] = os.path.dirname(os.path.realpath(script))
            runpy.run_path(script, run_name="__main__")
            return 0
    options = _parse(argv)
    if options.command == "status":
        return _show_status()
    commands: dict[str, Callable[[argparse.Namespace], int | None]]
    commands = {"explain": _explain, "link": _link, "compile": _compile, "diff": _diff}
    # So that no compiler is left running, and no draft of a file stays behind.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        if options.command == "bisect":
            return bisecting.run(options.words)
        # Torch comes first, since our hook on its import loads some of the modules below.
        for module in "torch", *options.modules:
            importlib.import_module(module)
        return commands[options.command](options) or 0
    except (StructureError, RuntimeError, OSError, ImportError) as error:
        print(error, file=sys.stderr)
        return 2 if options.command == "diff" else 1


def _parse(argv: list[str]) -> argparse.Namespace:
    """Read the command line, or exit with its usage. A `run` that gets here is a wrong one."""
    parser = argparse.ArgumentParser(prog="python -m shim")
    parser.add_argument("--version", action="version", version=f"torch-export-shim {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("status", help="show the versions found and the state of each patch")
    explain = commands.add_parser("explain", help="show what a saved program takes and gives")
    explain.add_argument("file")
    explain.add_argument("--json", action="store_true", help="the same as data")
    link = commands.add_parser("link", help="join the saved programs of all ranks into one")
    link.add_argument("files", nargs="+", metavar="FILE")
    link.add_argument("-o", "--output", required=True, metavar="FILE")
    for flag, example in ("--shard", "cache=1"), ("--shard-output", "output[1]=1"):
        text = f"what is sharded along which axis, as in {example}; on a 2-D mesh, as in x=0,none"
        link.add_argument(flag, action="append", default=[], metavar="PATH=AXIS", help=text)
    compile = commands.add_parser("compile", help="compile saved programs for IREE, and check them")
    compile.add_argument("files", nargs="+", metavar="[NAME=]FILE")
    compile.add_argument("-o", "--output", required=True, metavar="FILE.vmfb")
    compile.add_argument(
        "--weights", metavar="FILE.irpa", help="keep the weights out of the binary"
    )
    text = "the whole model's safetensors file or folder, which fills the archive"
    compile.add_argument("--checkpoint", metavar="PATH", help=text)
    text = "host, generic, a CPU such as x86-64-v3, hip:gfx942, cuda:sm_80, vulkan:rdna3 or metal"
    compile.add_argument("--target", help=text)
    text = "check the code even if the free memory seems too little, or ship it unchecked"
    compile.add_argument("--check", action=argparse.BooleanOptionalAction, help=text)
    compile.add_argument("--flag", action="append", default=[], help="one for iree-compile")
    compile.add_argument("--cache", metavar="FOLDER", help="keep what is compiled and checked")
    diff = commands.add_parser("diff", help="compare two saved programs; exit 1 if it matters")
    diff.add_argument("old")
    diff.add_argument("new")
    diff.add_argument("--json", action="store_true", help="the same as data")
    for each in explain, link, compile, diff:
        text = "import this first, for the classes or operators that a file has, such as torchao"
        each.add_argument(
            "--import", dest="modules", action="append", default=[], metavar="MODULE", help=text
        )
    bisect = commands.add_parser("bisect", help="find the patches that a command needs")
    bisect.add_argument("words", nargs="+", metavar="COMMAND", help="after --")
    run = commands.add_parser(
        "run",
        help="run a script or a module with the shim active",
        usage="python -m shim run (SCRIPT | -m MODULE) [ARGS ...]",
    )
    commands.add_parser("matrix", help="run this repository's tests on real torch releases")

    match argv:
        case ["run", script, *_] if not script.startswith("-"):
            run.error(f"no such file: {script}")
    options = parser.parse_args(_with_flags_attached(argv))
    if options.command == "run":
        run.error("give a script, or -m and a module")
    return options


def _with_flags_attached(argv: list[str]) -> list[str]:
    """Write `--flag --x` as `--flag=--x`, since argparse would take `--x` for an option of ours."""
    if argv[:1] != ["compile"]:
        return argv
    rest = iter(argv)
    return [f"--flag={next(rest, '')}" if each == "--flag" else each for each in rest]


def _run_matrix(argv: list[str]) -> int:
    """Hand over to the runner, which a wheel has inside this package and a clone beside it."""
    here = os.path.dirname(os.path.abspath(__file__))
    if os.path.isdir(os.path.join(here, "_matrix")):
        runner = importlib.import_module("._matrix.__main__", __package__)
    else:
        sys.path.insert(0, os.path.dirname(here))
        runner = importlib.import_module("matrix.__main__")
    return int(runner.main(argv, command="python -m shim matrix"))


def _explain(options: argparse.Namespace) -> None:
    from . import explain

    report = explain(options.file)
    print(json.dumps(report.as_data(), indent=2) if options.json else report)


def _diff(options: argparse.Namespace) -> int:
    from . import diff

    found = diff(options.old, options.new)
    print(json.dumps(found.as_data(), indent=2) if options.json else found)
    return int(found.is_noticeable)


def _link(options: argparse.Namespace) -> None:
    import torch

    from ._files.commands import check_paths
    from ._progress import phase, shown
    from ._ranks.link.linking import link
    from ._ranks.link.splits import ByPath

    check_paths(options.files, [options.output])
    placements = ByPath.parse(options.shard)
    output_placements = ByPath.parse(options.shard_output)
    with shown():
        program = link(options.files, placements=placements, output_placements=output_placements)
        with phase("saving"):
            torch.export.save(program, options.output)


def _compile(options: argparse.Namespace) -> None:
    from ._iree import command

    command.run(options)


def _show_status() -> int:
    # A patch waits for its target, and only applying it shows whether it fails.
    for module in _patches.patcher.modules():
        with suppress(Exception):
            importlib.import_module(module)
    if _patches.patcher.active:
        _patches.patcher.run_probes()
    found = status()
    print(found)
    return int(any(patch.state == "failed" for patch in found.patches))


if __name__ == "__main__":
    if sys.argv[1:2] in (["link"], ["compile"]):
        # A large graph has millions of objects, which Python would keep searching for cycles.
        gc.set_threshold(100_000)
    sys.exit(main(sys.argv[1:]))

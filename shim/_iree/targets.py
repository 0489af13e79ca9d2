"""The machine that code is for: its name in one word, and the flags that tell it to IREE."""

from __future__ import annotations

import functools
import platform
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from iree import _runtime_libs
from iree.compiler.tools.binaries import find_tool

from .._errors import Problems, StructureError
from .releases import HAS_LOCAL_DEVICE, NAMES_ROCM

_CPU = "local" if HAS_LOCAL_DEVICE.has_installed_iree() else "llvm-cpu"
_CPU_FLAG = "--iree-llvmcpu-target-cpu"
_DEVICE_FLAG = "--iree-hal-target-device"
_BACKEND_FLAG = "--iree-hal-local-target-device-backends"
# For each kind of GPU: the flag for its architecture, and an example if it needs one.
_GPUS = {
    "hip": (f"--iree-{'rocm' if NAMES_ROCM.has_installed_iree() else 'hip'}-target", "gfx942"),
    "cuda": ("--iree-cuda-target", "sm_80"),
    "vulkan": ("--iree-vulkan-target", ""),
    "metal": ("--iree-metal-target-platform", ""),
}
# IREE's words for each kind of device, in the names and values of flags.
_KINDS = {
    **dict.fromkeys(("local", "llvm-cpu", "llvmcpu", "vmvx"), _CPU),
    **dict.fromkeys(("hip", "rocm", "amdgpu"), "hip"),
    **{name: kind for kind in ("cuda", "vulkan", "metal") for name in (kind, f"{kind}-spirv")},
}
_NAMES = "host, generic, a CPU such as x86-64-v3, hip:gfx942, cuda:sm_80, vulkan or metal"


class Target(NamedTuple):
    """A kind of machine. It has one device for each rank."""

    name: str
    device: str  # as IREE's compiler calls it
    flags: tuple[str, ...]
    is_tuned: bool = True  # false for the slower code that is tried if the quick code fails

    @classmethod
    def named(cls, name: str) -> Target:
        kind, _, architecture = name.partition(":")
        if kind not in _GPUS and re.fullmatch(r"\w[\w.-]*", name):
            return cls(name, _CPU, (f"{_CPU_FLAG}={name}",))
        if kind not in _GPUS or not re.fullmatch(r"[\w.-]*", architecture):
            raise StructureError(f"there is no target {name!r}; name {_NAMES}")
        flag, example = _GPUS[kind]
        if example and not architecture:
            raise StructureError(f"the target {kind} needs its GPU, as in {kind}:{example}")
        return cls(name, kind, (f"{flag}={architecture}",) if architecture else ())

    @property
    def is_cpu(self) -> bool:
        return self.device == _CPU

    @property
    def driver(self) -> str:
        """What IREE's runtime calls the device."""
        return "local-task" if self.is_cpu else self.device

    def flags_for(self, devices: int) -> list[str]:
        each_device = [f"{_DEVICE_FLAG}={self.device}[{at}]" for at in range(devices)]
        backend = [f"{_BACKEND_FLAG}=llvm-cpu"] if self.device == "local" else []
        return [*each_device, *backend, *self.flags]

    def features(self) -> frozenset[str]:
        """The extensions of the instruction set that a CPU's code may use, such as `avx2`."""
        return _features(tuple(self.flags_for(1)))

    def why_not_here(self) -> str | None:
        """Why the code cannot be run from Python on this machine, if that is known beforehand."""
        if not self.is_cpu:
            return f"it is for {self.name}, and the shim runs code only on CPUs"
        if self.name in ("host", "generic") and len(self.flags) == 1:
            return None
        missing = sorted(each for each in self.features() if not features_here().get(each, True))
        return f"this processor lacks {', '.join(missing)}, of {self.name}" if missing else None


GENERIC = Target.named("generic")
HOST = Target.named("host")
SHIPPED = Target.named("x86-64-v3") if platform.machine() in ("x86_64", "AMD64") else GENERIC


def chosen(name: str | None, flags: Sequence[str]) -> Target | None:
    """The target that a user has named, by a word or by flags. Raise if they disagree."""
    target = _from_flags(flags) if name is None else Target.named(name)
    device = target.device if target else _CPU
    ours = {*target.flags_for(1), f"{_DEVICE_FLAG}={device}"} if target else set()
    problems = Problems()
    for flag in flags:
        kind = _kind_of(flag)
        if kind and kind != device:
            ask = f"contradicts the target {name}" if name else "names only half of a target"
            problems.add(flag, f"{ask}; name one with `target` or --target: {_NAMES}")
        elif name and flag not in ours and _names_the_machine(flag):
            problems.add(flag, f"contradicts the target {name}; leave one of them out")
    problems.raise_any("the flags do not fit the target")
    if target and target.is_cpu:
        further = [x for x in flags if x.startswith("--iree-llvmcpu-target-") and x not in ours]
        target = target._replace(flags=(*target.flags, *further))
        target.features()  # raises for a CPU that IREE does not know
    return target


def for_any_machine(flags: Sequence[str]) -> list[str]:
    """The flags that say nothing of the machine."""
    return [flag for flag in flags if not _kind_of(flag)]


def _from_flags(flags: Sequence[str]) -> Target | None:
    values = {flag.partition("=")[0]: flag.partition("=")[2] for flag in flags}
    device = _kind_of(f"{_DEVICE_FLAG}={values.get(_DEVICE_FLAG)}")
    if device in _GPUS:
        return Target(device, device, ())
    if _CPU_FLAG in values:
        return Target.named(values[_CPU_FLAG])
    is_named = any(
        flag.startswith(("--iree-llvmcpu-target-", "--iree-hal-local-target-")) for flag in flags
    )
    return GENERIC if is_named else None


def _kind_of(flag: str) -> str | None:
    """The kind of device that a flag says the code is for, if it says so."""
    name, _, value = flag.partition("=")
    if name.startswith("--iree-hal-") and "target-" in name:
        return _KINDS.get(re.sub(r".*=|\[.*", "", value))
    found = re.match(r"--iree-(\w+)-target", name)
    return _KINDS.get(found[1]) if found else None


def _names_the_machine(flag: str) -> bool:
    name = flag.partition("=")[0]
    of_devices = name.startswith(("--iree-hal-target-", "--iree-hal-local-target-", _CPU_FLAG))
    return of_devices or name.endswith("-target")


@functools.cache
def _features(flags: tuple[str, ...]) -> frozenset[str]:
    command = [find_tool("iree-compile"), "-", "--compile-to=preprocessing", *flags]
    done = subprocess.run(
        command, input="module {}", capture_output=True, encoding="utf-8", check=False
    )
    if done.returncode or "not a recognized processor" in done.stderr:
        reason = done.stderr.strip().partition("\n")[0][:300]
        raise StructureError(f"IREE does not know this target: {reason}\nName {_NAMES}")
    listed = re.search(r'cpu_features = "(.*?)"', done.stdout)
    return frozenset(re.findall(r"\+([^,]+)", listed[1] if listed else ""))


@functools.cache
def features_here() -> dict[str, bool]:
    """Whether this processor has each of the features that IREE's runtime looks for."""
    tool = Path(_runtime_libs.__file__).with_name("iree-cpuinfo")
    lines = subprocess.check_output([tool], encoding="utf-8").splitlines()
    return {line.split()[0]: line.split()[-1] != "0" for line in lines if line.strip()}

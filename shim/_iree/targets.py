"""The machine that code is for: its name in one word, and the flags that tell it to IREE."""

from __future__ import annotations

import functools
import os
import platform
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from iree import _runtime_libs
from iree.compiler.tools.binaries import find_tool

from .._errors import Problems, StructureError
from .releases import HAS_LOCAL_DEVICE, NAMES_ROCM

_CPU = "local" if HAS_LOCAL_DEVICE.has_installed_iree() else "llvm-cpu"
_CPU_FLAG = "--iree-llvmcpu-target-cpu"
_TRIPLE_FLAG = "--iree-llvmcpu-target-triple"
_ARM_CPU = re.compile("(apple|cortex|neoverse|ampere|exynos|thunderx|a64fx|grace|oryon)")
_DEVICE_FLAG = "--iree-hal-target-device"
_BACKEND_FLAG = "--iree-hal-local-target-device-backends"
# For each kind of GPU: the flag for its architecture, and an example if it needs one.
_GPUS = {
    "hip": (f"--iree-{'rocm' if NAMES_ROCM.has_installed_iree() else 'hip'}-target", "gfx942"),
    "cuda": ("--iree-cuda-target", "sm_80"),
    "vulkan": ("--iree-vulkan-target", "rdna3"),
    "metal": ("--iree-metal-target-platform", ""),
}
# IREE's words for each kind of device, in the names and values of flags.
_KINDS = {
    **dict.fromkeys(("local", "llvm-cpu", "llvmcpu", "vmvx"), _CPU),
    **dict.fromkeys(("hip", "rocm", "amdgpu"), "hip"),
    **{name: kind for kind in ("cuda", "vulkan", "metal") for name in (kind, f"{kind}-spirv")},
}
# The GPUs that a refusal offers, as far as the installed IREE knows them.
_EXAMPLES = {
    "hip": "gfx908 gfx90a gfx942 gfx950 gfx1030 gfx1100 gfx1101 gfx1150 gfx1200 gfx1201",
    "cuda": "sm_60 sm_70 sm_75 sm_80 sm_86 sm_89 sm_90 sm_100 sm_120",
    "vulkan": "rdna2 rdna3 rdna4 turing ampere ada adreno valhall4 llvmpipe",
    "metal": "macos ios",
}
_ONE_KERNEL = """func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = arith.negf %x : tensor<4xf32>
  return %y : tensor<4xf32>
}"""
_SOFTWARE_GPU = "llvmpipe"
_NAMES = "host, generic, a CPU such as x86-64-v3, hip:gfx942, cuda:sm_80, vulkan:rdna3 or metal"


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
            is_foreign = _ARM_CPU.match(name) and platform.machine() not in ("arm64", "aarch64")
            triple = [f"{_TRIPLE_FLAG}=aarch64-unknown-linux-gnu"] if is_foreign else []
            return cls(name, _CPU, (f"{_CPU_FLAG}={name}", *triple))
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
        """Return the extensions of the instruction set that the code may use, such as `avx2`."""
        return _features(tuple(self.flags_for(1)))

    def gpu_here(self) -> int | None:
        """Return the number of a device here that may run the code, if the runtime has one."""
        # Mesa's software device says nothing about the code for a real GPU.
        is_for_software = _SOFTWARE_GPU in self.name
        names = _devices_of(self.driver)
        return next(
            (at for at, x in enumerate(names) if (_SOFTWARE_GPU in x) == is_for_software), None
        )

    def why_not_here(self, devices: int = 1) -> str | None:
        """Say why Python cannot run the code on this machine, if that is known beforehand."""
        if not self.is_cpu:
            if devices > 1:
                return f"it is for {devices} GPUs, and the shim runs code only on one"
            return (
                None if self.gpu_here() is not None else f"it is for {self.name}, which is not here"
            )
        if any(_TRIPLE_FLAG in each for each in self.flags) and _ARM_CPU.match(self.name):
            return f"it is for {self.name}, which is an Arm CPU"
        if self.name in ("host", "generic") and len(self.flags) == 1:
            return None
        missing = sorted(each for each in self.features() if not features_here().get(each, True))
        return f"this processor lacks {', '.join(missing)}, of {self.name}" if missing else None


GENERIC = Target.named("generic")
HOST = Target.named("host")
SHIPPED = Target.named("x86-64-v3") if platform.machine() in ("x86_64", "AMD64") else GENERIC


def chosen(name: str | None, flags: Sequence[str]) -> Target | None:
    """Return the target that a user has named, by a word or by flags. Raise if they disagree."""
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
        own = [
            x for x in target.flags if not any(y.startswith(x.split("=")[0] + "=") for y in further)
        ]
        target = target._replace(flags=(*own, *further))
        target.features()  # raises for a CPU that IREE does not know
    elif target and name:
        _require_known_gpu(target)
    return target


def for_any_machine(flags: Sequence[str]) -> list[str]:
    """Return the flags that say nothing of the machine."""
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
    """Return the kind of device that a flag says the code is for, if it says so."""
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
    """Return whether this processor has each of the features that IREE's runtime looks for."""
    tool = Path(_runtime_libs.__file__).with_name("iree-cpuinfo")
    lines = subprocess.check_output([tool], encoding="utf-8").splitlines()
    return {line.split()[0]: line.split()[-1] != "0" for line in lines if line.strip()}


@functools.cache
def _devices_of(driver: str) -> list[str]:
    """List a driver's devices. A new process asks, since a driver may crash or linger."""
    code = "import iree.runtime, sys\n"
    code += (
        "for x in iree.runtime.get_driver(sys.argv[1]).query_available_devices(): print(x['name'])"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(_runtime_libs.__file__).parents[2])}
    command = [sys.executable, "-c", code, driver]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    return done.stdout.splitlines()


def _require_known_gpu(target: Target) -> None:
    if not _compiles_for(target):
        examples = (Target.named(f"{target.device}:{x}") for x in _EXAMPLES[target.device].split())
        known = ", ".join(each.name for each in examples if _compiles_for(each))
        raise StructureError(f"IREE does not know the target {target.name}. It knows {known}")


@functools.cache
def _compiles_for(target: Target) -> bool:
    command = [find_tool("iree-compile"), "-", "-o", os.devnull, *target.flags_for(1)]
    done = subprocess.run(command, input=_ONE_KERNEL, capture_output=True, text=True, check=False)
    return done.returncode == 0

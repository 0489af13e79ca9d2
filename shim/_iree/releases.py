"""What each release of IREE can do. Beside the table of patches, nothing else names one."""

from .._patching.changes import Releases

SWEPT = ("3.9", "3.14")  # those on which each operator is measured
FUSES_MASKS = Releases("3.9")  # before, lowering spells out attention that has a mask
HAS_LOCAL_DEVICE = Releases("3.2")
HAS_AFFINITY_SOLVER = Releases("3.5")
IMPORTS_CONSTANTS = Releases("3.9")

NAMES_ROCM = Releases("3.11")  # in its flags, where it said `hip`
RAISES_LARGE_NUMBERS = Releases("3.9")  # before, a power may square its base, which overflows
TAKES_LONG_INTS = Releases("3.13")
TILES_RIGHT = Releases("3.14")  # on 3.9, tiling gets Qwen2 and Gemma2 wrong

"""The releases that the shim is proven on. A test holds tox.ini to this table."""

from __future__ import annotations

from dataclasses import dataclass

LAST_TURBINE = "3.9.0"  # which goes with every later IREE
IREE_RELEASES = tuple(f"3.{minor}.0" for minor in range(1, 15))


@dataclass(frozen=True)
class Release:
    torch: str
    iree: str  # of iree-base-compiler and iree-base-runtime
    python: str = "3.11"
    models: tuple[str, ...] = ()  # suites in tests/models, which also run on it
    other_iree: str | None = None  # with which the tests of IREE's patches run once more
    runs_all_tests: bool = False  # in a run of the whole matrix too

    @property
    def minor(self) -> str:
        return self.torch.rpartition(".")[0]

    @property
    def model_environments(self) -> list[str]:
        again = [f"iree{self.other_iree[:-2].replace('.', '')}"] if self.other_iree else []
        return [f"{suite}-{self.torch}" for suite in (*self.models, *again)]


# The releases of IREE that the extra installs are spread over torch's. A few earlier ones stand
# beside them. All tests run on the founding pair of 2.5.1 and 3.1, and on the extra's two ends.
RELEASES = (
    Release("2.3.1", iree="3.1.0"),
    Release("2.4.1", iree="3.9.0", python="3.10", models=("sharktank",), other_iree="3.2.0"),
    Release("2.5.0", iree="3.14.0"),
    Release(
        "2.5.1",
        iree="3.1.0",
        models=("sharktank", "transformers"),
        other_iree="3.9.0",
        runs_all_tests=True,
    ),
    Release("2.6.0", iree="3.12.0", models=("sharktank",)),
    Release("2.7.1", iree="3.10.0", other_iree="3.3.0"),
    Release("2.8.0", iree="3.11.0"),
    Release("2.9.1", iree="3.9.0", python="3.13", models=("sharktank",), runs_all_tests=True),
    Release("2.10.0", iree="3.13.0", other_iree="3.8.0"),
    Release("2.11.0", iree="3.10.0"),
    Release("2.12.1", iree="3.11.0"),
    Release("2.13.0", iree="3.9.0", other_iree="3.6.0"),
    Release("2.14.1", iree="3.12.0"),
    Release("2.15.0", iree="3.13.0"),
    Release(
        "2.16.0",
        iree="3.14.0",
        models=(
            *("sharktank", "transformers", "architectures", "iree39-architectures"),
            *("libraries", "published", "upgrade"),
        ),
        runs_all_tests=True,
    ),
)

UNSUPPORTED = "unsupported-2.2.2"  # the environment that shows an older torch left alone


def torch_of(environment: str) -> str:
    """Return the release of torch in a tox environment, which is named after it."""
    return environment.rpartition("-")[2]


def choose(names: str) -> list[Release]:
    """Return the releases in a list such as `2.5,2.16.0`. A minor stands for its newest patch."""
    known = {name: release for release in RELEASES for name in (release.torch, release.minor)}
    wanted = [name.strip() for name in names.split(",")]
    if unknown := [name for name in wanted if name not in known]:
        listed = ", ".join(release.torch for release in RELEASES)
        raise ValueError(f"no release {', '.join(map(repr, unknown))}; the table has {listed}")
    return [release for release in RELEASES if release in {known[name] for name in wanted}]


def iree_requirements(name: str) -> list[str]:
    """Return the requirements for a release of IREE such as `3.14`."""
    known = {each: release for release in IREE_RELEASES for each in (release, release[:-2])}
    if name not in known:
        raise ValueError(f"no IREE release {name!r}; there are {', '.join(IREE_RELEASES)}")
    turbine = min(known[name], LAST_TURBINE, key=IREE_RELEASES.index)
    parts = (f"iree-base-{part}=={known[name]}" for part in ("compiler", "runtime"))
    return [f"iree-turbine=={turbine}", *parts]

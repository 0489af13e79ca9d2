"""The releases that the shim is proven on. A test holds tox.ini to this table."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Release:
    torch: str
    iree: str  # of iree-turbine, iree-base-compiler and iree-base-runtime alike
    python: str = "3.11"
    models: tuple[str, ...] = ()  # the suites in tests/models that also run on it

    @property
    def minor(self) -> str:
        return self.torch.rpartition(".")[0]

    @property
    def model_environments(self) -> list[str]:
        return [f"{suite}-{self.torch}" for suite in self.models]


RELEASES = (
    Release("2.3.1", iree="3.1.0"),
    Release("2.4.1", iree="3.1.0", python="3.10", models=("sharktank",)),
    Release("2.5.0", iree="3.1.0"),
    Release("2.5.1", iree="3.1.0", models=("sharktank", "transformers")),
    Release("2.6.0", iree="3.9.0", models=("sharktank",)),
    Release("2.7.1", iree="3.9.0"),
    Release("2.8.0", iree="3.9.0"),
    Release("2.9.1", iree="3.9.0", python="3.13", models=("sharktank",)),
    Release("2.10.0", iree="3.9.0"),
    Release("2.11.0", iree="3.9.0"),
    Release("2.12.1", iree="3.9.0"),
    Release("2.13.0", iree="3.9.0"),
    Release("2.14.1", iree="3.9.0"),
    Release("2.15.0", iree="3.9.0"),
    Release("2.16.0", iree="3.9.0", models=("sharktank", "transformers", "llama")),
)

UNSUPPORTED = "unsupported-2.2.2"  # the environment that shows an older torch left alone


def choose(names: str) -> list[Release]:
    """The releases in a list such as `2.5,2.16.0`. A minor stands for its newest patch."""
    known = {name: release for release in RELEASES for name in (release.torch, release.minor)}
    wanted = [name.strip() for name in names.split(",")]
    if unknown := [name for name in wanted if name not in known]:
        listed = ", ".join(release.torch for release in RELEASES)
        raise ValueError(f"no release {', '.join(map(repr, unknown))}; the table has {listed}")
    return [release for release in RELEASES if release in {known[name] for name in wanted}]

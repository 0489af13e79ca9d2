import configparser
import itertools
import re
from subprocess import CompletedProcess

import pytest

from matrix import __main__ as command
from matrix import grid, pages, runner
from matrix.releases import IREE_RELEASES, RELEASES, choose, iree_requirements
from shim._patches import NEWEST_TESTED, SUPPORTED

from ..support import ROOT, slow

TOX = configparser.ConfigParser(interpolation=None)
TOX.read(ROOT / "tox.ini")


def setting(section, key, environment):
    """The lines of a tox setting whose factors hold for an environment."""
    factors, found = environment.split("-"), []
    for line in TOX[section][key].strip().splitlines():
        condition, _, value = line.rpartition(": ")
        alternatives = [each.split("-") for each in condition.split(",")]
        if not condition or any(
            all((factor.lstrip("!") in factors) != factor.startswith("!") for factor in each)
            for each in alternatives
        ):
            found.append(value)
    return found


def test_tox_has_the_environments_of_the_table():
    listed = []
    for line in TOX["tox"]["env_list"].split():
        prefix, releases = re.fullmatch(r"([^{]*)\{?([^}]*)\}?", line).groups()
        listed += [prefix + release for release in releases.split(",")]
    assert sorted(listed) == sorted(pages.ENVIRONMENTS)


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.torch)
def test_tox_has_the_pins_of_the_table(release):
    assert setting("testenv", "base_python", release.torch) == [f"python{release.python}"]
    (turbine,), (iree,) = (setting("iree", key, release.torch) for key in ("turbine", "release"))
    assert iree_requirements(release.iree)[:2] == [
        f"iree-turbine=={turbine}",
        f"iree-base-compiler=={iree}",
    ]
    for environment in release.model_environments:
        assert f"torch=={release.torch}" in setting("models", "deps", environment)


def test_with_reaches_every_environment():
    for name, section in TOX.items():
        if name.startswith(("testenv", "models")):
            assert re.search(r"\{env:MATRIX_WITH:\}|\{\[.+\]deps\}", section["deps"]), name


def test_the_table_has_every_supported_minor():
    minors = list(dict.fromkeys(release.minor for release in RELEASES))
    assert minors[0] == SUPPORTED.first
    assert NEWEST_TESTED in minors
    for (_, earlier), (_, later) in itertools.pairwise(minor.split(".") for minor in minors):
        assert int(later) in (int(earlier) + 1, 0)


def test_choosing_releases():
    assert [each.torch for each in choose("2.16, 2.5,2.5.0")] == ["2.5.0", "2.5.1", "2.16.0"]
    with pytest.raises(ValueError, match=r"no release '2\.1'"):
        choose("2.1")


def test_choosing_an_iree_release(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plan = runner.Plan(["2.5.1"], tests=["."], iree=iree_requirements("3.14"))
    (tmp_path / ".tox/matrix/2.5.1").mkdir(parents=True)
    assert "UV_OVERRIDE" in runner.Runner(plan)._variables("2.5.1")
    overrides = (tmp_path / ".tox/matrix/2.5.1/overrides.txt").read_text()
    assert "iree-turbine==3.9.0\niree-base-compiler==3.14.0" in overrides
    with pytest.raises(ValueError, match="no IREE release"):
        iree_requirements("2.9")


JUNIT = """<testsuite>
<testcase classname="a" name="test_shards[strict]"/>
<testcase classname="a" name="test_shards[nonstrict]"><failure/></testcase>
<testcase classname="a" name="test_two_words[shim]"/>
<testcase classname="a" name="test_two_words[unpatched]"><failure/></testcase>
<testcase classname="a" name="test_opens[from 2.3.1]"/>
<testcase classname="a" name="test_onnx"><skipped/></testcase>
</testsuite>"""


def test_reading_a_report(tmp_path):
    (tmp_path / "report.xml").write_text(JUNIT)
    found = grid.read_junit(tmp_path / "report.xml", qualified=False)
    assert found == {
        "shards": "fail",
        "two words": "pass",
        "opens from 2.3.1": "pass",
        "onnx": "skip",
    }
    assert "a.test_shards" in grid.read_junit(tmp_path / "report.xml", qualified=True)


def test_the_grid_as_a_table_and_as_json(tmp_path):
    results = {
        "2.5.1": grid.Result("passed", {"shards": {"stock": "fail", "shim": "pass"}}),
        "2.6.0": grid.Result("not installed"),
    }
    assert grid.as_markdown(results).splitlines()[2:] == [
        "| behaviour              | 2.5.1  | 2.6.0         |",
        "| ---------------------- | ------ | ------------- |",
        "| shards                 | ✗✓     |               |",
        "| the run, with the shim | passed | not installed |",
    ]
    grid.dump(results, tmp_path / "grid.json")
    assert grid.load(tmp_path / "grid.json") == results


def test_a_release_that_fails_to_install_is_a_failure(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runner.subprocess, "run", lambda *_, **__: CompletedProcess([], 1))
    monkeypatch.setattr(command.importlib.util, "find_spec", lambda name: name)
    assert command.main(["--releases", "2.5", "--", str(tmp_path)]) == 1
    assert capsys.readouterr().out.endswith("0 passed, 1 failed\n")
    assert grid.load(tmp_path / ".tox/matrix/grid.json") == {"2.5.1": grid.Result("not installed")}
    assert not (tmp_path / ".tox/matrix/2.5.1").exists()


def test_the_grid_says_where_the_slow_tests_were_off(tmp_path):
    skipped = f'<skipped message="{slow.kwargs["reason"]}"/>'
    report = tmp_path / "report.xml"
    report.write_text(f'<a><testcase classname="a" name="test_one">{skipped}</testcase></a>')
    assert grid.read_junit(report, qualified=False) == {}
    results = {"2.5.1": grid.Result("passed", is_quick=True), "2.6.0": grid.Result("passed")}
    assert grid.as_markdown(results).split()[-6:] == ["tests", "|", "off", "|", "on", "|"]


def test_stocks_outcomes_are_kept_while_the_tests_and_releases_are_the_same(tmp_path, monkeypatch):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test_one.py").write_text("first")
    monkeypatch.setattr(runner.source, "ROOT", tmp_path)
    monkeypatch.setattr(runner.Runner, "_wait_for_files", lambda *_: True)
    monkeypatch.setattr(runner.Runner, "_tox", lambda *_: True)
    passes = []

    def run_pytest(self, environment, shim, *arguments):
        passes.append(shim)
        return True, {"row": "pass" if shim == "on" else "fail"}

    def run(earlier, *releases):
        passes.clear()
        return {"2.5.1": runner.Runner(runner.Plan(releases), earlier).run("2.5.1")}

    monkeypatch.setattr(runner.Runner, "_pytest", run_pytest)
    first = run({}, "2.5.1")
    assert (run(first, "2.5.1"), passes) == (first, ["on"])
    run(first, "2.4.1", "2.5.1")
    assert passes == ["off", "on"]
    (tmp_path / "tests/test_one.py").write_text("second")
    run(first, "2.5.1")
    assert passes == ["off", "on"]


def test_the_environments_of_a_release_share_its_downloads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    both = ["2.5.1", "sharktank-2.5.1"]
    running = runner.Runner(runner.Plan(["2.5.1"], tests=["."], environments=both))
    (folder,) = {running._downloads(each) for each in both}
    folder.mkdir()
    running._clean_up(both[0])
    assert folder.exists()
    running._clean_up(both[1])
    assert not folder.exists()


def test_all_tests_run_on_the_founding_pair_and_at_both_ends_of_the_extra():
    whole = [(each.minor, each.iree) for each in RELEASES if each.runs_all_tests]
    assert whole == [("2.5", "3.1.0"), ("2.9", "3.9.0"), (NEWEST_TESTED, IREE_RELEASES[-1])]

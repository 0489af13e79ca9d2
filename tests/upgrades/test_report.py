"""What a repository's tests export is kept, and compared with what they exported before."""

from matrix import differences

from ..support import python

CHECKS = """
import os, torch

class Scaled(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * int(os.environ["FACTOR"])

def test_same():
    torch.export.export(torch.nn.Linear(2, 2), (torch.ones(3, 2),), dynamic_shapes={0: "rows"})

def test_scaled():
    torch.export.export(Scaled(2, 2), (torch.ones(3, 2),))
"""


def test_two_runs_are_compared_by_test_whatever_their_random_weights(tmp_path, monkeypatch):
    (tmp_path / "test_mine.py").write_text(CHECKS)
    for factor in "12":
        (tmp_path / factor).mkdir()
        folders = {"SHIM_TEST_KEPT": tmp_path / factor, "SHIM_TEST_KEPT_FIRST": tmp_path / "1"}
        variables = {name: str(each) for name, each in folders.items()}
        plugins = "-p", "shim", "-p", "shim._upgrades.keeping", "-p", "no:cacheprovider"
        done = python("-m", "pytest", *plugins, str(tmp_path), FACTOR=factor, **variables)
        assert not done.returncode, done.stdout
    found = differences.read(tmp_path / "2")
    assert [(x.test.split("::")[1], x.is_noticeable) for x in found] == [
        ("test_same", False),
        ("test_scaled", True),
    ]
    assert "1 of 2 programs differ" in differences.as_text("2.5.1", {"2.16.0": found})


def test_a_name_stays_text_in_the_summary_of_a_job(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary"))
    differences.add_to_summary("test[</pre><b>]")
    assert (tmp_path / "summary").read_text() == "\n<pre>\ntest[&lt;/pre&gt;&lt;b&gt;]\n</pre>\n"

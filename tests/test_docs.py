"""The manual's Python runs, and prints what the `text` block after it shows."""

import re
import sys
import types

import pytest

from matrix import pages

from .support import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))],
    ids=lambda page: page.name,
)
def test_the_code_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    script = types.ModuleType("models")
    monkeypatch.setitem(sys.modules, "models", script)
    for number, (code, shown) in enumerate(BLOCK.findall(page.read_text("utf-8"))):
        source = tmp_path / f"block{number}.py"  # dynamo reads the file of what it traces
        source.write_text(code, "utf-8")
        exec(compile(code, str(source), "exec"), vars(script))
        printed = capsys.readouterr().out
        assert printed == shown or not shown


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_page_of_patches_is_up_to_date():
    assert (pages.DOCS / "patches.md").read_text("utf-8") == pages.patches_page()

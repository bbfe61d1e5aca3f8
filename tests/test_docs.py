"""The documentation's examples run."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from lipsense import cli

ROOT = Path(__file__).parents[1]


def examples(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if examples(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_examples(page, monkeypatch):
    """Each page's examples hold their own assertions."""
    monkeypatch.chdir(ROOT)
    code = "\n".join(examples(page))
    assert "assert " in code
    exec(code, {})


def test_the_example_backend_plugs_in(tmp_path):
    (tmp_path / "my_backend.py").write_text(examples(ROOT / "docs/backends.md")[-1])
    options = ["--backend", "my_backend:Shallow", "--limit", "100", "--out", "out"]
    subprocess.run(
        [sys.executable, ROOT / "experiments/certify_l2.py", *options], cwd=tmp_path, check=True
    )
    rows = json.loads((tmp_path / "out/results.json").read_text())["rows"]
    assert rows[-1]["backend"] == "my_backend:Shallow"
    assert rows[-1]["certified"] > 0.7


def test_the_command_line_examples(tmp_path, monkeypatch, capsys):
    page = ROOT / "docs/commands.md"
    monkeypatch.chdir(tmp_path)
    Path("s.toml").write_text(*examples(page, "toml"))
    lines = "".join(examples(page, "sh")).splitlines()
    for line in *lines, "lipsense train --config s.toml --epochs 0.2 --limit 20":
        cli.main(line.split()[1:])
    assert capsys.readouterr().out.count("Saved in") == len(lines) + 1 == 3


def test_every_link_leads_to_a_page_and_a_heading():
    for page in ROOT / "README.md", *ROOT.glob("docs/*.md"):
        for name, anchor in re.findall(r"\]\(([\w/.-]*)#?([\w-]*)\)", page.read_text("utf-8")):
            target = (page.parent / name if name else page).read_text("utf-8", "replace").lower()
            headings = [re.sub(r"[^\w -]", "", h) for h in re.findall(r"(?m)^#+ (.*)", target)]
            assert not anchor or anchor in [h.replace(" ", "-") for h in headings], (page, anchor)

"""The documentation's examples run."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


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

"""The logic of experiments/on_gpu, with small programs in place of its steps."""

import importlib.machinery
import sys
import types
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses process groups")


@pytest.fixture
def script(monkeypatch):
    module = types.ModuleType("on_gpu")
    module.__file__ = str(Path(__file__).parents[2] / "experiments/on_gpu")
    importlib.machinery.SourceFileLoader("on_gpu", module.__file__).exec_module(module)
    monkeypatch.setattr(module, "DEVICE", "print('a card')")
    return module


def outcomes(folder):
    lines = (folder / "report.md").read_text().splitlines()
    cells = [line.strip("| ").split(" | ") for line in lines if line.startswith("|")]
    return [(row[0], row[3]) for row in cells if row[2].isdigit()]


def test_it_goes_on_past_every_kind_of_failure(script, tmp_path, monkeypatch):
    def step(code, minutes=1, needs=()):
        return [script.Step("step", [sys.executable, "-S", "-c", code], minutes, needs)]

    plan = {
        "fails": step("raise SystemExit('broken')"),
        "hangs": step("import time; time.sleep(600)", 0.002),
        "module": step("", needs=["os", "no_such_module"]),
        "program": [script.Step("step", ["no-such-program"], 1)],
        "works": step("import importlib.util as u; print(u.find_spec('lipkernels').name)"),
    }
    monkeypatch.setattr(script, "stages", lambda options: plan)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    assert script.main(["--report", str(tmp_path)]) == 1
    assert script.main(["--report", str(tmp_path), "--stages", "works"]) == 0
    assert outcomes(tmp_path) == [
        ("device", "passed: a card"),
        ("fails", "failed with exit code 1: broken"),
        ("hangs", "stopped at its time limit"),
        ("module", "skipped: needs no_such_module"),
        ("program", "skipped: needs no-such-program"),
        ("works", "passed: lipkernels"),
        ("device", "passed: a card"),
        ("works", "passed: lipkernels"),
    ]
    assert (tmp_path / "report.md").read_text().count("these wheels: no_such_module\n") == 1
    assert "broken" in (tmp_path / "fails.log").read_text()


@pytest.mark.parametrize(
    ("options", "outcome"),
    [([], "failed with exit code 1: no GPU"), (["--minutes", "0"], "skipped: no time left")],
)
def test_nothing_runs_without_a_gpu_or_without_time(script, tmp_path, options, outcome):
    script.DEVICE = "raise SystemExit('no GPU')"
    assert script.main(["--report", str(tmp_path), *options]) == 1
    assert outcomes(tmp_path) == [("device", outcome)]


def test_other_options_reach_both_training_runs_last(script, tmp_path):
    steps = []
    script.run = lambda step, *_: steps.append(step) or "passed"
    assert script.main(["--dataset", "mnist", "--report", str(tmp_path)]) == 0
    assert [step for step in steps if "mnist" in step.command] == steps[-2:]
    for step in steps[-2:]:
        assert Path(step.command[1]).is_file()
        assert step.command[-2:] == ("--dataset", "mnist")

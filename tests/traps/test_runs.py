"""Runs cannot harm each other, and a resumed run never reports stale or missing work."""

import importlib.metadata
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import lipsense
from commands import refused
from lipsense import cli

BACKEND = """
import torch
from lipsense.backends import Backend, Recipe

hooks = []

class Net(Backend):
    def __init__(self, task):
        network = torch.nn.Sequential(torch.nn.Linear(task.input_shape[0], task.sensors))
        super().__init__(task, network, "interval", Recipe(600, learning_rate=0.1))

    def loss(self, x, goal_at, progress):
        from mine.parts.scale import SCALE
        while hooks:
            hooks.pop()()
        z = SCALE * self.network(x)
        return torch.nn.functional.binary_cross_entropy_with_logits(z, goal_at(z).truth)
"""
COMMAND = ["train", "d.npz", "--backend", "mine.net:Net"]
OUT = [*COMMAND, "--out", "out"]


@pytest.fixture(autouse=True)
def hooks(tmp_path, monkeypatch):
    """Functions that run once, in the middle of training."""
    monkeypatch.chdir(tmp_path)
    x = np.random.default_rng(0).normal(size=(100, 2)).astype(np.float32)
    np.savez("d.npz", x=x, y=x.argmax(1))
    Path("mine/parts").mkdir(parents=True)
    Path("mine/net.py").write_text(BACKEND)
    Path("mine/parts/scale.py").write_text("from local_constant import SCALE")
    Path("local_constant.py").write_text("SCALE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)  # for speed
    yield importlib.import_module("mine.net").hooks
    for name in [n for n in sys.modules if n.split(".")[0] in ("mine", "local_constant")]:
        del sys.modules[name]


def interrupt():
    raise KeyboardInterrupt


def hidden_files():
    return list(Path().rglob(".*"))


def test_the_same_command_at_once_is_refused_one_folder(hooks, capsys):
    said = []
    hooks.append(lambda: said.append(refused(capsys, cli.main, OUT)))
    cli.main(OUT)
    assert "another run is using out" in said[0]
    assert not hidden_files()


def test_the_same_command_at_once_takes_two_folders(hooks):
    hooks.append(lambda: cli.main(COMMAND))
    cli.main(COMMAND)
    assert len(list(Path().glob("runs/*/model.safetensors"))) == 2


@pytest.mark.parametrize("edited", ["mine/net.py", "mine/parts/scale.py", "local_constant.py"])
def test_edited_code_does_not_continue_a_run(edited, hooks, capsys):
    for command in OUT, COMMAND:
        hooks.append(interrupt)
        refused(capsys, cli.main, command, code=130)
    Path(edited).write_text(Path(edited).read_text() + "\nSCALE = 2\n")
    assert "code of mine.net:Net" in refused(capsys, cli.main, OUT)
    cli.main(COMMAND)
    assert len(list(Path("runs").iterdir())) == 2


def test_missing_files_are_made_again():
    def content():
        rows = json.loads(Path("out/results.json").read_text())["rows"]
        weights = [lipsense.load(f"out/{r['model']}").network[-1].weight.tolist() for r in rows]
        samples = [Path("out", row["certificates"]).read_text() for row in rows]
        return weights, samples, len(Path("out/table.csv").read_text().splitlines())

    cli.main(command := [*OUT, "--seed", "1", "2"])
    whole = content()
    for pattern in "model*_2.*", "certificates/*_1.csv", "table.csv":
        next(Path("out").glob(pattern)).unlink()
        cli.main(command)
        assert content() == whole


def test_damaged_files_are_named(capsys):
    cli.main(OUT)
    for pattern in "model.safetensors", "certificates/*", "results.json":
        whole = (path := next(Path("out").glob(pattern))).read_bytes()
        if path.suffix == ".json":
            path.write_bytes(whole.replace(b'"clean"', b'"clear"'))
        else:
            path.write_bytes(whole[:-3] + bytes([whole[-3] ^ 1]) + whole[-2:])
        assert path.name in refused(capsys, cli.main, OUT)
        path.write_bytes(whole)


def test_no_metadata_is_needed(monkeypatch):
    def discover(real=importlib.metadata.Distribution.discover, **query):
        return iter(()) if query.get("name") == "lipsense" else real(**query)

    monkeypatch.setattr(importlib.metadata.Distribution, "discover", discover)
    cli.main(OUT)
    assert Path("out/table.md").exists()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="kills a forked process")
def test_no_draft_outlives_the_next_run():
    """A process is killed at the first write of a run, at later ones, and in `save`."""
    code = f"""if True:
        import os, torch, lipsense, matplotlib.figure, torch._dynamo
        from lipsense import cli
        from lipsense.experiment import runner
        matplotlib.figure.Figure.savefig = lambda *_, **__: None
        jobs = [(lambda: cli.main({COMMAND}), writes) for writes in (1, 2, 4)]
        for job, last in [*jobs, (lambda: lipsense.save(torch.nn.Linear(2, 2), "a"), 1)]:
            if not os.fork():
                seen = []
                os.fsync = lambda _: seen.append(1) or len(seen) < last or os.kill(os.getpid(), 9)
                job()
                os._exit(0)
            assert os.wait()[1] == 9
    """
    subprocess.run([sys.executable, "-c", code], check=True)
    assert hidden_files()
    cli.main(COMMAND)
    lipsense.save(torch.nn.Linear(2, 2), "b")
    assert not hidden_files()
    assert len(list(Path("runs").iterdir())) == 1


def test_shared_stages_follow_the_users_code_and_mend_damage(monkeypatch):
    from rome_bridge import cli as bridge
    from rome_bridge.presets import PRESETS

    small = replace(
        PRESETS["quick"],
        baseline=replace(PRESETS["quick"].baseline, samples=100, expert_width=2),
        **dict.fromkeys(["sensor_samples", "detector_samples", "generator_samples"], 100),
    )
    monkeypatch.setitem(PRESETS, "quick", small)
    monkeypatch.setattr("rome_bridge.training.system.balance", lambda *_: interrupt())
    np.savez("iq.npz", x=np.exp(1j * np.arange(240.0)).reshape(120, 2), y=np.arange(120) % 2)
    flat = "torch.nn.Flatten(), torch.nn.Linear(4,"
    source = BACKEND.replace("torch.nn.Linear(task.input_shape[0],", flat)
    Path("mine/radio.py").write_text(source)

    def stages(out):
        options = "--dataset iq.npz --backend mine.radio:Net --certifier radius --stages s --out"
        with pytest.raises(SystemExit, match="130"):
            bridge.jamming("", [*options.split(), out])
        return {path.name: path.read_bytes() for path in Path("s").iterdir()}

    first = stages("a")
    (damaged := next(Path("s").glob("baseline*"))).write_bytes(first[damaged.name][:-4] + b"flip")
    Path("mine/radio.py").write_text(source.replace("SCALE *", "2 * SCALE *"))
    second = stages("b")
    assert second[damaged.name][-4:] == first[damaged.name][-4:]
    assert len(second) == 2 * len(first) - 1  # only the baseline is shared

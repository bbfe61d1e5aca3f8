"""Runs that are stopped, and runs that several processes share."""

import errno
import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch

import lipsense
from commands import refused
from lipsense import cli
from lipsense.experiment import evaluation
from lipsense.training import loop


def outcome(folder):
    """Everything but the times."""
    rows = json.loads((folder / "results.json").read_text())["rows"]
    weights = lipsense.load(folder / "model.safetensors").state_dict()
    files = [(folder / row["certificates"]).read_text() for row in rows]
    return [tensor.tolist() for tensor in weights.values()], files


def counted(monkeypatch, owner, name, fail_at, error):
    real, calls = getattr(owner, name), []

    def call(*args, **named):
        calls.append(name)
        if len(calls) == fail_at:
            raise error
        return real(*args, **named)

    monkeypatch.setattr(owner, name, call)
    return calls


@pytest.mark.parametrize(
    "backend", ["sortnet", "groupsort", "orthogonal", "interval-net", "cnn-ibp"]
)
def test_ctrl_c_in_training_changes_no_bit(request, folder, tmp_path, monkeypatch, capsys, backend):
    if backend == "cnn-ibp":
        request.getfixturevalue("lirpa")
    monkeypatch.chdir(tmp_path)
    command = ["train", str(folder), "--backend", backend, "--epochs", "8", "--shift", "1"]
    cli.main([*command, "--out", "whole"])
    monkeypatch.setattr(loop, "SAVE_SECONDS", 0)
    steps = counted(monkeypatch, torch.optim.AdamW, "zero_grad", 5, KeyboardInterrupt)
    refused(capsys, cli.main, command, code=130)
    cli.main(command)
    (resumed,) = Path("runs").iterdir()
    assert outcome(resumed) == outcome(Path("whole"))
    assert len(steps) == 8 + 1
    assert not (resumed / "unfinished").exists()


def test_a_full_disk_at_any_write_loses_nothing(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(loop, "SAVE_SECONDS", 0)
    monkeypatch.setattr("lipsense.data.samples._CHUNK_ROWS", 10)
    command = ["train", str(folder), "--backend", "groupsort", "--epochs", "2", "--out"]
    everything = counted(monkeypatch, os, "fsync", None, None)
    cli.main([*command, str(tmp_path / "whole")])
    writes = len(everything)
    for fail_at in 1, 3, 4, 6, 8, 10, writes:
        with monkeypatch.context() as patch:
            counted(patch, os, "fsync", fail_at, OSError(errno.ENOSPC, "No space left on device"))
            chunks = counted(patch, evaluation, "ModelCertifier", None, None)
            out = tmp_path / str(fail_at)
            assert "make room" in refused(capsys, cli.main, [*command, str(out)], code=1)
            cli.main([*command, str(out)])
        assert outcome(out) == outcome(tmp_path / "whole")
        assert len(chunks) <= 3 + 1


def test_kill_9(folder, tmp_path):
    command = ["train", str(folder), "--epochs", "6", "--out"]
    code = """if True:
        import os, sys
        from lipsense import cli
        from lipsense.training import loop
        loop.SAVE_SECONDS, writes = 0, []
        os.fsync = lambda _: writes.append(1) or len(writes) < 5 or os.kill(os.getpid(), 9)
        cli.main(sys.argv[1:])
    """
    killed = subprocess.run([sys.executable, "-c", code, *command, tmp_path / "killed"])
    assert killed.returncode == -signal.SIGKILL
    for out in "killed", "whole":
        cli.main([*command, str(tmp_path / out)])
    assert outcome(tmp_path / "killed") == outcome(tmp_path / "whole")
    assert not list(tmp_path.rglob("*.tmp"))


def torchrun(*arguments, cwd):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    places = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    quiet = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    command = [*launcher, *places, *map(str, arguments)]
    return subprocess.check_output(command, cwd=cwd, env=os.environ | quiet, text=True, timeout=300)


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes_train_and_their_certificates_equal_those_of_one(tmp_path):
    x = np.random.default_rng(0).normal(size=(12_000, 6)).astype(np.float32)
    np.savez(data := tmp_path / "d.npz", x=x, y=x[:, :3].argmax(1))
    options = "--backend", "linf-dist", "--epochs", 1, "--out", "two"
    assert torchrun("-m", "lipsense", "train", data, *options, cwd=tmp_path).count("Saved in") == 1
    cli.main(
        [
            "certify",
            str(tmp_path / "two/model.safetensors"),
            str(data),
            "--out",
            str(tmp_path / "one"),
        ]
    )
    assert outcome(tmp_path / "two") == outcome(tmp_path / "one")
    (row,) = json.loads((tmp_path / "two/results.json").read_text())["rows"]
    assert row["samples"] == 2400
    assert row["certified"] > 0.5


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_a_shared_batch_has_the_gradient_of_a_whole_one(tmp_path):
    """Without agreed batch means, the two would differ by far more than rounding."""
    script = """
        import torch
        from lipsense import backends, data, distributed, rules
        from lipsense.training import trainer
        from lipsense.backends import sparse_relu

        sparse_relu.training_dtype = lambda device: torch.float32
        torch.manual_seed(0)
        split = data.Split(torch.rand(32, 1, 6, 6), torch.arange(32) % 2)
        samples = data.Dataset("d", split, split, ["a", "b"])
        reasoner = rules.reasoner_for("ab", None)
        task = trainer.task_for(samples, reasoner, "linf", 0.1, "quick")

        def gradients(name):
            torch.manual_seed(1)
            trainer.train(backend := backends.create(name, task), samples, reasoner, epochs=1)
            return torch.cat([p.grad.flatten() for p in backend.parameters()])

        names = "linf-dist", "interval-net"
        alone = list(map(gradients, names))
        with distributed.joined():
            for name, whole in zip(names, alone):
                print(f" {(gradients(name) - whole).norm() / whole.norm()} ", flush=True)
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    errors = list(map(float, torchrun("script.py", cwd=tmp_path).split()))
    assert len(errors) == 4
    assert max(errors) < 1e-3

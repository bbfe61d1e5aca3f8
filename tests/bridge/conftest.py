from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import rome_bridge
from rome_bridge import Ensemble, Link
from rome_bridge.models.recorded import Recorded
from rome_bridge.presets import PRESETS
from rome_bridge.training import context


@pytest.fixture
def bpsk(tmp_path, monkeypatch):
    """A saved link that takes the sign of four repeated symbols, and a file of such symbols."""
    labels, phases = np.arange(40) % 2, np.random.default_rng(0).uniform(-1, 1, (40, 4))
    np.savez(tmp_path / "bpsk.npz", x=np.exp(1j * phases) * (1 - 2 * labels[:, None]), y=labels)
    layer = nn.Linear(8, 2, bias=False)
    layer.weight.data = torch.tensor([[1.0, 0] * 4, [0] * 8])
    parts = Recorded((2, 2, 2)), Ensemble([nn.Sequential(nn.Flatten(), layer)])
    settings = {"domain": None, "layout": {"symbols": True}}
    rome_bridge.save(Link(*parts, (8, 1, 1), "01", settings), tmp_path / "link.safetensors")
    short = replace(PRESETS["quick"], generator_samples=200, attack_steps=4, attack_restarts=1)
    monkeypatch.setitem(PRESETS, "quick", short)
    monkeypatch.setattr(context, "_LEAST_SIGNALS", 100)
    return tmp_path / "link.safetensors", tmp_path / "bpsk.npz"

"""The contest's table and plot, where a slow certifier had only some of the samples."""

from types import SimpleNamespace

import pytest

from rome_bridge.experiment import contest

LINK = {"backend": "b", "encoder": "frozen", "receiver": "ensemble", "scrambled": False}
SAME = LINK | {"snr_db": 13, "psr_db": -10, "seed": 0, "confidence": None, "clean": 1}


def rows_with(crown):
    """The 20 samples are easier than the 500."""
    cells = [("radius", 500, 0.7, 0.75), ("radius", 20, 0.9, 1), ("crown", 20, crown, 1)]
    names = "certifier", "samples", "certified", "attacked"
    times = {"expert_seconds": 1, "certify_seconds": 1}
    return [SAME | times | dict(zip(names, cell, strict=True)) for cell in cells]


def test_each_set_of_samples_has_its_own_line_of_attacks():
    lines = contest.table(rows_with(0.8)).lines
    attacked = [(e["samples"], e["-10 dB"]) for e in lines if e["certifier"] == "(attacked)"]
    assert attacked == [("500", "75.0"), ("20", "100.0")]


@pytest.mark.parametrize(
    ("crown", "best"), [(0.8, "b: radius"), (0.9, "b: radius"), (0.95, "b: crown, 20 samples")]
)
def test_the_plotted_certifier_is_the_best_on_the_same_samples(crown, best, monkeypatch):
    monkeypatch.setattr(contest, "certified_curve", lambda *_: [])
    monkeypatch.setattr(contest, "draw", lambda points, *_: {"series": points[0]["series"]})
    results = SimpleNamespace(rows=rows_with(crown), run={"data": ""})
    assert contest.files(results)["series"] == best

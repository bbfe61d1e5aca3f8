"""`certify_jamming.py --snr` with several values."""

import json

import pytest
from matplotlib.figure import Figure

from commands import refused
from rome_bridge import cli
from rome_bridge.experiment.runner import Jamming
from rome_bridge.experiment.settings import parse_figures, parse_jamming


def test_each_snr_gives_the_rows_of_its_own_run_and_resumes(bpsk, tmp_path, monkeypatch, capsys):
    figures, trial = [], Jamming._trial
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))

    def run(out, *snrs):
        options = "--checkpoint", bpsk[0], "--dataset", bpsk[1], "--out", tmp_path / out
        options += "--certifier", "radius", "--psr", -5, "--snr", *snrs
        cli.jamming("", list(map(str, options)))
        return json.loads((tmp_path / out / "results.json").read_text())["rows"]

    def stop_at_the_second(self, link, system, channel):
        if channel.snr_db == -6:
            raise KeyboardInterrupt
        return trial(self, link, system, channel)

    alone = run("alone", 30)
    with monkeypatch.context() as patch:
        patch.setattr(Jamming, "_trial", stop_at_the_second)
        assert "SNR dB" not in capsys.readouterr().out
        refused(capsys, run, "both", 30, -6, 30, code=130)
    rows = run("both", 30, -6, 30)
    assert "SNR dB" in capsys.readouterr().out
    assert len({row["certificates"] for row in rows}) == len(rows) == 2 * len(alone)
    quiet, noisy = (row for row in rows if row["receiver"] == "ensemble")
    assert (quiet["snr_db"], noisy["snr_db"]) == (30, -6)
    assert quiet["certified"] > noisy["certified"] + 0.2
    files = tmp_path / "alone" / alone[0]["certificates"], tmp_path / "both" / quiet["certificates"]
    assert files[0].read_text() == files[1].read_text()
    (plot,) = {f.axes[0] for f in figures if f.axes[0].get_xlabel() == "SNR (dB)"}
    expected = [[-6, 100 * noisy["certified"]], [30, 100 * quiet["certified"]]]
    assert plot.lines[1].get_xydata().tolist() == expected


@pytest.mark.parametrize(
    ("parse", "text", "snrs"),
    [(parse_jamming, "13", [13]), (parse_jamming, "[7, -3]", [7, -3]), (parse_figures, "-3", [-3])],
)
def test_a_settings_file_gives_one_snr_or_several(parse, text, snrs, tmp_path):
    (tmp_path / "s.toml").write_text(f"snr = {text}")
    assert parse("", ["--config", str(tmp_path / "s.toml")]).snr == snrs

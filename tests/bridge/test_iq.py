"""I/Q arrays [N, 2, T]: each symbol's two parts stay together."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from lipsense import InputError
from lipsense.data import load_dataset
from lipsense.data.arrays import SymbolReading
from lipsense.model import Classifier
from rome_bridge import Channel, Ensemble, Link, Reception, certify
from rome_bridge.attack import fooled
from rome_bridge.channel import as_symbols, normalise_power
from rome_bridge.experiment.runner import Jamming
from rome_bridge.experiment.settings import JammingSettings
from rome_bridge.models.recorded import Recorded, encoded
from rome_bridge.presets import PRESETS
from rome_bridge.threat import PEAK
from rome_bridge.training.system import sensor_backend

SHAPE = 1, 5, 2
ROWS = pytest.mark.parametrize("rows", [(2, 5), (1, 2, 5), (2, 1, 5), (2, 5, 1)])


def rows_of(symbols):
    return torch.stack([symbols.real, symbols.imag], 1)


def saved(tmp_path, x):
    np.savez(tmp_path / "iq.npz", x=x, y=np.arange(len(x)) % 2)
    return tmp_path / "iq.npz"


def expert(backend):
    built = sensor_backend(backend, 2, -20, SHAPE, PEAK, PRESETS["quick"]).eval()
    return Classifier(built.finish(torch.randn(4, *SHAPE)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16])
def test_rows_of_i_and_q_are_read_as_symbols(dtype, tmp_path):
    x = np.random.default_rng(0).integers(-99, 99, (20, 2, 5)).astype(dtype)
    data = load_dataset(saved(tmp_path, x), reading=SymbolReading())
    assert data.layout.symbols
    assert np.array_equal(as_symbols(data.whole.x), x[:, 0] + 1j * x[:, 1])
    assert load_dataset(tmp_path / "iq.npz").train.shape == (1, 2, 5)  # outside the bridge


def test_unsigned_samples_are_refused(tmp_path):
    with pytest.raises(InputError, match="subtract their offset"):
        load_dataset(saved(tmp_path, np.ones((9, 2, 5), np.uint8)), reading=SymbolReading())


def test_iq_arrays_get_convolutional_experts_by_default(tmp_path):
    symbols = torch.randn(20, 5, dtype=torch.complex64)
    contest = ["orthogonal", "dense-ibp", "dense-crown"]
    for x, backends in (rows_of(symbols), ["conv1d", "resnet"]), (symbols, contest):
        settings = JammingSettings(dataset=str(saved(tmp_path, x)), certifier=["radius"])
        assert Jamming(settings).cells[:-1] == [(backend, "frozen") for backend in backends]


def test_crown_is_no_default_on_iq_arrays(tmp_path, lirpa):
    settings = JammingSettings(
        dataset=str(saved(tmp_path, torch.randn(20, 2, 4))), backend=["conv1d"]
    )
    assert Jamming(settings).certifiers["conv1d"] == ["radius", "ibp"]


@pytest.mark.parametrize("stored", [SHAPE, (10, 1, 1)])
def test_links_and_recordings_take_both_forms(stored):
    sent = normalise_power(torch.randn(3, *SHAPE))
    link = Link(Recorded(SHAPE), Ensemble([expert("conv1d")]), stored, "01", {"domain": None})
    for given in as_symbols(sent), rows_of(as_symbols(sent)):
        assert_close(link.encode(given), sent)
        assert torch.equal(Reception.recorded(given, SHAPE).received, sent)
    with pytest.raises(InputError, match="shape"):
        link.encode(torch.ones(3, 2, 6))


@pytest.mark.parametrize("backend", ["conv1d", "orthogonal"])
def test_experts_convolve_over_i_and_q_and_are_certified(backend):
    model, sent = expert(backend), normalise_power(torch.randn(12, *SHAPE))
    assert torch.equal(model.network[:3](sent), rows_of(as_symbols(sent)))
    assert any(isinstance(layer, torch.nn.Conv2d) for layer in model.network)
    reception = Channel("rayleigh", 20, 5, 0.01)(sent)
    cert = certify(model, reception, -70, threat="peak")
    assert cert.certified.sum() > 8
    how = Ensemble([model]), reception, cert.prediction, PEAK, cert.max_psr_db
    assert not fooled(*how, steps=8, restarts=1).any()


@ROWS
def test_rows_are_never_taken_for_adjacent_pairs(rows):
    sent = normalise_power(torch.randn(3, *SHAPE))
    symbols, gains = as_symbols(sent), torch.tensor([[10, 0.1, 0.1, 0.1, 0.1]])
    given = rows_of(symbols).reshape(3, *rows)
    assert torch.equal(Reception.recorded(given, SHAPE, gains).received, sent)
    assert torch.equal(Reception.recorded(given, rows).received, given)
    for call in (
        lambda: Reception.recorded(given, rows, gains),  # the first Q would get a gain of 0.1
        lambda: Channel("rayleigh", subcarriers=5)(given),
        lambda: Reception.recorded(symbols, rows),
        lambda: Reception.recorded(sent, rows),
    ):
        with pytest.raises(InputError, match="rows of I and Q"):
            call()


@ROWS
def test_an_own_encoder_may_return_rows(rows, tmp_path):
    data = load_dataset(saved(tmp_path, torch.randn(20, 2, 5)))
    sent = encoded(data, lambda x: x.reshape(-1, *rows), torch.device("cpu")).test.x
    assert torch.equal(rows_of(as_symbols(sent)), data.test.x[:, 0])


def test_folded_symbols_never_look_like_rows():
    for count in range(1, 140):
        sent = Recorded.fitting((2 * count, 1, 1))(torch.randn(2, 2 * count))
        assert len(Channel("rayleigh", subcarriers=2, estimate_mse=0.01)(sent)) == 2

"""The benchmark compares like with like. Nothing here asserts a speed."""

import functools
import importlib
from dataclasses import replace
from unittest import mock

import pytest
import torch

from lipsense import InputError, backends
from lipsense.cli import bench
from lipsense.cli.bench import kernels
from lipsense.data import Split, named

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    "case", kernels.cases((3, 20, 5), CPU, lambda form: form), ids=lambda case: case.name
)
def test_peers_compute_what_we_compute(case):
    x, w = torch.randn(1, 20, requires_grad=True), torch.randn(5, 20, requires_grad=True)
    ours, eager = case.ours(x, w), case.eager(x, w)
    torch.testing.assert_close(case.compiled(x, w), ours)
    if case.backward:
        pair = (torch.autograd.grad(y.sum(), (x, w)) for y in (ours, case.compiled(x, w)))
        torch.testing.assert_close(*pair, atol=1e-4, rtol=1e-4)
    if isinstance(eager, list):
        torch.testing.assert_close(eager[0], ours)
    else:  # torch.cdist overflows from about p = 64
        torch.testing.assert_close(eager.where(eager.isfinite(), ours), ours)


def test_a_shape_that_the_peers_cannot_hold_is_refused():
    with pytest.raises(InputError, match="fit in memory"):
        kernels.cases((4096, 5120, 5120), CPU)


@pytest.mark.parametrize("multiprocessors", [28, 108, 132])
def test_the_default_shape_fills_a_gpu_and_fits_the_peers(multiprocessors, monkeypatch):
    card = mock.Mock(multi_processor_count=multiprocessors)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    batch, inputs, outputs = shape = kernels.default_shape(torch.device("cuda"))
    assert min(shape) ** 2 / 64**2 >= 8 * multiprocessors
    samples = kernels._peers_batch(shape, torch.device("cuda"))
    assert samples <= batch
    assert kernels.MAX_PAIRS / 2 < samples * inputs * outputs <= kernels.MAX_PAIRS


@pytest.fixture
def tiny(monkeypatch, digits):
    """Shrinks a suite's sizes and data, and stands plain functions in for torch.compile."""

    def patch(module, **values):
        for name, value in values.items():
            monkeypatch.setattr(
                importlib.import_module(f"lipsense.cli.bench.{module}"), name, value
            )

    parts = {name: getattr(digits, name)[::25] for name in ("train", "test")}
    small = {n: Split(part.x[:, :, 10:18, 10:18].contiguous(), part.y) for n, part in parts.items()}
    monkeypatch.setattr(named, "_mnist_5k", lambda: replace(digits, **small))
    patch("timing", _SECONDS=0)
    plain = functools.partial(kernels.distance_case, compiler=lambda form: form)
    patch("kernels", compile_static=lambda form: form)
    patch("kernels", cases=functools.partial(kernels.cases, compiler=lambda form: form))
    patch("kernels", distance_case=lambda name, p, backward, *_: plain(name, p, backward))
    patch("shapes", SHAPES=[(1, 3, 2), (5, 7, 3)])
    patch("trained", _EPOCHS=1, _STEPS=1, _IMAGES=4)
    patch("training", _SECONDS=0.01)
    patch("certifiers", _BATCHES=[2], _ATTACK_STEPS=1, _IMAGES={"radius": 2, "crown": 1})
    patch("commands", _COUNTS=[8], _TABLE_ROWS=20)


@pytest.mark.parametrize(
    ("suite", "rows"),
    [
        ("kernels", [12, 2]),
        ("shapes", [2]),
        ("trained", [1, 2]),
        ("training", [len(backends.BACKENDS), 1, 2]),
        ("certifiers", [4, 2, 2, 4]),
        ("reasoning", [3, 3, 6]),
        ("commands", [3, 4]),
        ("rome_bridge.bench:tables", [4]),
    ],
)
def test_every_suite_prints_its_tables(suite, rows, tiny, capsys):
    bench.report([suite], (2, 12, 4), "cpu")
    tables = [part for part in capsys.readouterr().out.split("\n\n") if part.startswith("|")]
    assert [len(table.splitlines()) - 2 for table in tables] == rows
    assert not any(" nan " in table or " inf " in table for table in tables)


def test_another_package_adds_a_suite(tmp_path, monkeypatch, capsys):
    with pytest.raises(InputError, match="unknown suite 'mine'; choose from kernels"):
        bench.report(["mine"])
    (metadata := tmp_path / "my_suite-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: my-suite\nVersion: 1")
    (metadata / "entry_points.txt").write_text("[lipsense.bench]\nmine = my_suite:tables")
    (tmp_path / "my_suite.py").write_text("def tables(device): yield 'Mine', [{'seconds': 42}]")
    monkeypatch.syspath_prepend(tmp_path)
    bench.report(["mine"], device="cpu")
    assert "42" in capsys.readouterr().out.partition("Mine")[2]
